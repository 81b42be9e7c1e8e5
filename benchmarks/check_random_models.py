"""Take saved models to another Keras, and compare its predictions with their writer's.

    python benchmarks/check_random_models.py FOLDER [READER] [--only NAME ...]

FOLDER is from `random_models.py` or `application_models.py`. Without READER, each model is
repaired for the installed Keras. READER is the Python of another Keras, or a `node_modules` folder
with TensorFlow.js, and each model is converted for that. It fails if any result is wrong.
"""

import argparse
import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "jax")

import numpy as np

from keras_file_editor import KerasFileEditor, RepairError

HERE = Path(__file__).parent


class InstalledKeras:
    def predict(self, editor, scratch, x):
        import keras

        editor.repair()
        editor.save(scratch / "m.keras")
        return np.asarray(keras.saving.load_model(scratch / "m.keras")(x, training=False))


class OtherReader:
    """One process that loads model after model, with nothing of this project in it."""

    def __init__(self, reader, environment):
        command = ["node", HERE / "read_models.js"]
        if not reader.is_dir():
            command = [reader, HERE / "read_models.py"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        environment = {**os.environ, "NODE_PATH": str(reader), **environment}
        self.process = subprocess.Popen(command, text=True, env=environment, **pipes)
        self.name, self.options = "model.json", {}
        if not reader.is_dir():
            version = self.process.stdout.readline().strip()
            self.name = "m.h5" if version.startswith("2") else "m.keras"
            self.options = {"keras_version": version}

    def predict(self, editor, scratch, x):
        target = scratch / self.name
        editor.save(target, **self.options)
        np.save(f"{target}.x.npy", x)
        Path(f"{target}.x.json").write_text(json.dumps(x.tolist()))
        print(target, file=self.process.stdin, flush=True)
        result = next(line for line in self.process.stdout if line.startswith("result:"))
        if result != "result: ok\n":
            raise RuntimeError(f"the reader's {result}")
        if self.options:
            return np.load(f"{target}.y.npy")
        return np.array(json.loads(Path(f"{target}.y.json").read_text()), float)


def outcome(path, reader, scratch):
    held = np.load(path.with_suffix(".npz"))
    try:
        with KerasFileEditor(path) as editor:
            got = reader.predict(editor, scratch, held["x"])
    except RepairError as error:
        return "refused", error.reason
    except Exception as error:
        return "wrong", repr(error)
    if got.shape != held["y"].shape:
        return "wrong", f"the shape is {got.shape}, not {held['y'].shape}"
    error = np.abs(got.astype(float) - held["y"]).max()
    is_equal = error <= held["tolerance"] * max(np.abs(held["y"]).max(), 0.1)
    return "equal" if is_equal else "wrong", f"by {error:.2g}"


def check(folder, reader_path=None, only=None, **environment):
    """How many are equal, refused and wrong."""
    reader = OtherReader(reader_path.absolute(), environment) if reader_path else InstalledKeras()
    counts = Counter()
    for path in sorted([*folder.glob("*.h5"), *folder.glob("*.keras")]):
        if not path.with_suffix(".npz").exists() or (only and path.stem not in only):
            continue
        with (
            tempfile.TemporaryDirectory() as scratch,
            contextlib.redirect_stderr(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
        ):
            verdict, detail = outcome(path, reader, Path(scratch))
        counts[verdict] += 1
        if verdict != "equal":
            print(f"{path.name} {verdict}: {' '.join(detail.split())[:600]}", flush=True)
    if reader_path:
        reader.process.communicate()
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("reader", type=Path, nargs="?")
    parser.add_argument("--only", nargs="+")
    arguments = parser.parse_args()
    counts = check(arguments.folder, arguments.reader, arguments.only)
    print(dict(counts))
    sys.exit(counts["wrong"] > 0 or not counts["equal"])

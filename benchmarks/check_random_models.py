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
import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "tensorflow")  # Only that backend takes text.

import numpy as np

from keras_file_editor import KerasFileEditor, RepairError

HERE = Path(__file__).parent
# TensorFlow lacks these kernels for a CPU, some with TF_ENABLE_ONEDNN_OPTS=0 and some without.
NO_KERNEL = (
    "(supports|supports the|supported for) NHWC|Input dims must be <= 5|do not yet support dilation"
)


class InstalledKeras:
    def predict(self, editor, architecture, scratch, inputs):
        from read_models import keras, predict

        # The weights of an `add_loss` branch are lost, which needs the user's consent.
        try:
            editor.repair(architecture)
        except RepairError as error:
            if "only `add_loss`" not in error.reason:
                raise
            editor.repair(architecture, allow="drop")
        editor.save(scratch / "m.keras")
        return predict(keras.saving.load_model(scratch / "m.keras"), inputs)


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

    def predict(self, editor, architecture, scratch, inputs):
        target = scratch / self.name
        editor.save(target, reference_model=architecture, **self.options)
        np.savez(f"{target}.x.npz", *inputs)
        Path(f"{target}.x.json").write_text(json.dumps([x.tolist() for x in inputs]))
        print(target, file=self.process.stdin, flush=True)
        result = next(line for line in self.process.stdout if line.startswith("result:"))
        if result != "result: ok\n":
            raise RuntimeError(f"the reader's {result}")
        if self.options:
            return list(np.load(f"{target}.y.npz").values())
        return [np.array(y, float) for y in json.loads(Path(f"{target}.y.json").read_text())]


def outcome(record, reader, scratch):
    """`record` has the model's file name, its inputs and its writer's outputs."""
    held, architecture = np.load(record), record.with_suffix(".json")
    inputs, wanted = ([held[key] for key in sorted(held) if key[0] == side] for side in "xy")
    try:
        with KerasFileEditor(record.with_name(str(held["name"]))) as editor:
            outputs = reader.predict(
                editor, architecture if architecture.exists() else None, scratch, inputs
            )
    except RepairError as error:
        return "refused", error.reason
    except Exception as error:
        verdict = "not run" if re.search(NO_KERNEL, str(error)) else "wrong"
        return verdict, f"{type(error).__name__}: {error}"
    if (shapes := [y.shape for y in outputs]) != [y.shape for y in wanted]:
        return "wrong", f"the shapes are {shapes}, not {[y.shape for y in wanted]}"
    for got, y in zip(outputs, wanted):
        error = np.abs(got.astype(float) - y).max()
        if not error <= held["tolerance"] * max(np.abs(y).max(), 0.1):
            return "wrong", f"by {error:.2g}"
    return "equal", ""


def check(folder, reader_path=None, only=None, **environment):
    """How many are equal, refused, wrong, wrong but warned of, and not run for want of a kernel."""
    reader = OtherReader(reader_path.absolute(), environment) if reader_path else InstalledKeras()
    counts = Counter()
    for path in sorted(folder.glob("*.npz")):
        if only and path.stem not in only:
            continue
        with (
            tempfile.TemporaryDirectory() as scratch,
            contextlib.redirect_stderr(io.StringIO()),
            warnings.catch_warnings(record=True, action="always") as caught,
        ):
            verdict, detail = outcome(path, reader, Path(scratch))
        if verdict == "wrong" and any("may differ" in str(each.message) for each in caught):
            verdict = "warned" if detail.startswith("by ") else verdict
        counts[verdict] += 1
        if verdict != "equal":
            print(
                f"{np.load(path)['name']} {verdict}: {' '.join(detail.split())[:600]}", flush=True
            )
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
    print(json.dumps(counts))
    sys.exit(counts["wrong"] > 0 or not counts["equal"])

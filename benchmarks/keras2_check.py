"""Repair the models of `keras2_graphs.py`, and compare stock Keras 3 with Keras 2.

    python benchmarks/keras2_check.py FOLDER

It fails if any result is wrong.
"""

import contextlib
import io
import os
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras
import numpy as np

from keras_file_editor import KerasFileEditor, RepairError


def outcome(path, scratch):
    try:
        with KerasFileEditor(path) as editor:
            editor.repair()
            editor.save(scratch / "fixed.keras")
    except RepairError as error:
        return "refused", " ".join(str(error).split())
    held = np.load(path.with_suffix(".npz"))
    got = keras.saving.load_model(scratch / "fixed.keras")(held["x"], training=False)
    error = np.abs(keras.ops.convert_to_numpy(got) - held["y"]).max()
    return "equal" if error <= 1e-3 * max(np.abs(held["y"]).max(), 0.1) else "wrong", f"{error:.2g}"


def main(folder):
    warnings.simplefilter("ignore")
    counts = Counter()
    for held in sorted(folder.glob("*.npz")):
        (path,) = set(folder.glob(f"{held.stem}.*")) - {held}
        with (
            tempfile.TemporaryDirectory() as scratch,
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            try:
                verdict, detail = outcome(path, Path(scratch))
            except Exception as error:
                verdict, detail = "wrong", " ".join(repr(error).split())
        counts[verdict] += 1
        if verdict != "equal":
            print(f"{path.name} {verdict}: {detail[:400]}", flush=True)
    print(dict(counts))
    return counts["wrong"] > 0 or not counts["equal"]


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))

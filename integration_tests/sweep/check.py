"""Repair each file that write.py saved, load it in stock Keras, and compare predictions.

python check.py FOLDER [WORD ...]    # in the project's environment, with TensorFlow
"""

import collections
import os
import sys
import tempfile
import warnings
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "tensorflow")  # The text layers need it.

import keras
import numpy as np

from keras_file_editor import KerasFileEditor, RepairError

# docs/old-files.md says why these have no exact repair.
REFUSED = ("Lambda", "RandomCrop", "LocallyConnected", "RandomHeight", "RandomWidth")


def outcome(path, fixed):
    editor = KerasFileEditor(path)
    try:
        editor.repair()
    except RepairError as error:
        return "refused" if path.name.startswith(REFUSED) else f"FAILED: {error}"
    editor.save(fixed)
    x, y = np.load(path.with_suffix(".npz")).values()
    got = np.asarray(keras.saving.load_model(fixed)(keras.ops.convert_to_tensor(x), training=False))
    if got.shape != y.shape:
        return f"FAILED: shape {got.shape}, not {y.shape}"
    error = np.abs(got - y).max() / np.abs(y).max()
    return (
        "equal"
        if error < (1e-3 if path.name.startswith("app-") else 1e-5)
        else f"FAILED: off by {error:.1e}"
    )


def main(folder, words):
    tally = collections.Counter()
    for path in sorted([*folder.glob("*.h5"), *folder.glob("*.keras")]):
        if all(word in path.name for word in words):
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    result = outcome(path, Path(scratch, "fixed.keras"))
                except Exception as error:
                    result = f"FAILED: {error!r}"
            tally[result.partition(":")[0]] += 1
            if result != "equal":
                print(path.name, " ".join(result.split())[:300], flush=True)
    print(f"{tally['equal']} equal, {tally['refused']} refused, {tally['FAILED']} failed")
    return tally["FAILED"] > 0 or not tally


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))

"""Repair each file that a sweep saved, load it in stock Keras, and compare predictions.

python check.py FOLDER [WORD ...]    # in the project's environment, with TensorFlow
"""

import collections
import contextlib
import io
import logging
import os
import re
import sys
import tempfile
import warnings
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "tensorflow")  # The text layers need it.

import keras
import numpy as np

from keras_file_editor import KerasFileEditor, KerasFileWarning, RepairError

# docs/old-files.md says why these have no exact repair.
REFUSED = "Lambda|RandomCrop|LocallyConnected|RandomHeight|RandomWidth"
REFUSED_FROM = {
    "1": "ConvLSTM|Deconvolution|Highway|Maxout|Merge-cos|Parametric|PReLU-shared|SReLU"
    r"|\w+Pooling\dD-same|Convolution3D-same2",
    "theano": r"\w+(Pooling\dD|Transpose)-same|(Depthwise|Separable)\w+-same2|ConvLSTM.*2$"
    "|UpSampling2D-bilinear",
}


def may_refuse(path, metadata):
    writers = metadata.get("keras_version", "")[:1], metadata.get("backend")
    patterns = [REFUSED, *(REFUSED_FROM[writer] for writer in writers if writer in REFUSED_FROM)]
    return re.match("|".join(patterns), path.stem)


def assert_predicts(model, path, what):
    x, y = np.load(path.with_name(path.name.partition(".")[0] + ".npz")).values()
    got = np.asarray(model(keras.ops.convert_to_tensor(x), training=False))
    assert got.shape == y.shape, f"{what} gives the shape {got.shape}, not {y.shape}"
    error, limit = np.abs(got - y).max() / np.abs(y).max(), 1e-3 if "app-" in path.name else 1e-5
    assert error < limit, f"{what} is off by {error:.1e}"


def is_passed(editor):
    try:
        return editor.compare().ok
    except ValueError:
        return False


def whole_model(path, fixed):
    editor = KerasFileEditor(path)
    if is_passed(editor):
        assert_predicts(keras.saving.load_model(path), path, "what `compare` passed")
    try:
        editor.repair()
    except RepairError:
        if may_refuse(path, editor.metadata):
            return "refused"
        raise
    editor.save(fixed)
    assert_predicts(keras.saving.load_model(fixed), path, "the repaired model")
    return "equal"


def weights_only(path, fixed):
    """Into the model that the whole file of the same name was repaired to."""
    model = keras.saving.load_model(fixed)
    model.set_weights([np.ones_like(weight) for weight in model.get_weights()])
    editor = KerasFileEditor(path)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", KerasFileWarning)
        # The vocabulary and its weights are not carried over from a TensorFlow checkpoint.
        allow = ("drop", "initialize") if path.name == "TextVectorization.index" else ()
        try:
            editor.repair(model, allow=allow)
        except RepairError:
            # Weights alone do not say how such a kernel becomes that of an EinsumDense.
            if path.name.startswith("LocallyConnected"):
                return "refused"
            raise
        editor.load_into(model)
    try:
        assert_predicts(model, path, "the repaired weights file")
    except AssertionError:
        if not any("may differ" in str(warning.message) for warning in said):
            raise
        return "warned"
    return "equal"


def attempt(check, path, fixed):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        try:
            result = check(path, fixed)
        except Exception as error:
            result = f"FAILED: {error!r}"
    if result != "equal":
        print(path.name, " ".join(result.split())[:300], flush=True)
    return check.__name__, result.partition(":")[0]


def main(folder, words):
    tally = collections.Counter()
    for recorded in sorted(folder.glob("*.npz")):
        if all(word in recorded.name for word in words):
            with tempfile.TemporaryDirectory() as scratch:
                fixed = Path(scratch, "fixed.keras")
                for suffix, check in CHECKS.items():
                    path = recorded.with_suffix(suffix)
                    if path.exists() and (check is whole_model or fixed.exists()):
                        tally[attempt(check, path, fixed)] += 1
    print(", ".join(f"{kind} {result}: {n}" for (kind, result), n in sorted(tally.items())))
    return not tally or any(result == "FAILED" for _, result in tally)


CHECKS = {
    **dict.fromkeys((".h5", ".keras"), whole_model),
    **dict.fromkeys((".hdf5", ".weights.h5", ".index"), weights_only),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))

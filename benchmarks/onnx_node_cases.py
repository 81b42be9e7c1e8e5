"""Runs ONNX's own test cases for single operators through `repair`, and counts the outcomes.

    python benchmarks/onnx_node_cases.py [WORD ...]

Each case's first input stays an input. The others become initializers, as they are in a real model.
"""

import collections
import contextlib
import io
import os
import sys
import tempfile
import warnings

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras
import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from keras_file_editor import KerasFileEditor, KerasFileError


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def agrees(got, wanted):
    got, wanted = np.asarray(got, "float64"), np.asarray(wanted, "float64")
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-3)
    return got.shape == wanted.shape and np.allclose(got, wanted, 2e-3, 2e-3 * scale, True)


def outcome_of(case, folder):
    inputs, outputs = ([*map(as_array, each)] for each in case.data_sets[0])
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for declared, value in zip(model.graph.input[1:], inputs[1:]):
        if isinstance(value, np.ndarray | np.generic):
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(np.asarray(value), declared.name)
            )
    onnx.save(model, f"{folder}/case.onnx")
    try:
        with KerasFileEditor(f"{folder}/case.onnx") as editor:
            editor.repair()
            editor.save(f"{folder}/case.keras")
    except KerasFileError as error:
        return "refused", error.reason
    result = keras.saving.load_model(f"{folder}/case.keras")(keras.ops.convert_to_tensor(inputs[0]))
    got = [*map(keras.ops.convert_to_numpy, keras.tree.flatten(result))]
    return ("right" if all(map(agrees, got, outputs)) else "WRONG"), ""


def main(words):
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    # An "expanded" case is another case once more, with its operator written out.
    cases = [case for case in collect_testcases() if "expanded" not in case.name]
    for case in (case for case in cases if not words or any(word in case.name for word in words)):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
            try:
                outcome, reason = outcome_of(case, folder)
            except Exception as error:
                outcome, reason = "CRASHED", repr(error)
        counts[outcome] += 1
        if outcome != "right":
            print(outcome, case.name, " ".join(reason.split())[:260], flush=True)
    print(dict(counts))
    return int(bool(counts["WRONG"] or counts["CRASHED"]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

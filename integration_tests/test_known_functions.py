"""Each function that a Lambda may call, under each of its names and on each dtype that it takes.

TensorFlow and tf_keras are the oracle. Another result is a fault. So is a function of which
every call is refused.
"""

import functools

import keras
import numpy as np
import pytest

from keras_file_editor.model.provenance import Provenance
from keras_file_editor.ops.known import KnownFunctions, canonical
from keras_file_editor.versions.passes.functions import UNTRANSLATABLE

tf = pytest.importorskip("tensorflow")
tf_keras = pytest.importorskip("tf_keras")

DTYPES = ("float32", "float16", "int32", "uint8", "bool")
NAMESPACES = [
    f"tensorflow{version}{inner}"
    for version in ("", ".compat.v1", ".compat.v2")
    for inner in ("", ".math", ".nn", ".linalg", ".dtypes", ".image", ".bitwise")
]
X, Y = object(), object()  # These stand for the first and the second tensor.
# The ways to call a function. Each is tried, and those that TensorFlow takes are compared.
CALLS = [
    ([X], {}),
    ([X, Y], {}),
    ([[X, Y]], {}),
    ([X, 2], {}),
    ([X], {"axis": 1}),
    ([X], {"axis": -1, "keepdims": True}),
    ([X, Y], {"adjoint_b": True, "a_is_sparse": True}),
    ([X, [0, 2, 1, 3]], {"conjugate": True}),
    ([[X, Y], 1], {}),
    ([X, 2, 1], {}),
    ([X, 1, 3], {}),
    ([X, [1, 2]], {}),
    ([X, [2, 2]], {}),
    ([X, [0, 2, 1, 3]], {}),
    ([X, [-1, 8, 8]], {}),
    ([X, [1, 2, 1, 1]], {}),
    ([X, [[0, 0], [1, 0], [0, 2], [0, 0]]], {}),
    ([X, [0, 1, 0, 0], [-1, 2, -1, -1]], {}),
    ([X, 2, 2, "VALID"], {}),
    ([X, "float32"], {}),
    ([X, "int32"], {}),
    ([X, Y, Y], {}),
]
GIVE_NO_TENSOR = {"dtype", "int_shape", "ndim", "rank", "shape", "size"}
# These take a matrix or a fixed kernel, and the calls above give them a batch of images.
NEED_OTHER_OPERANDS = {"batch_dot", "cholesky", "convolution", "dot", "embedding_lookup"}
DRAW_AT_RANDOM = {"dropout"}  # No call here gives it a rate. See `test_keras_2_files.py`.


def values(dtype, seed):
    random = np.random.default_rng(seed)
    if dtype in ("bool", "uint8"):
        return random.integers(0, 2 if dtype == "bool" else 200, (2, 4, 4, 4)).astype(dtype)
    return (random.normal(size=(2, 4, 4, 4)) * 3).astype(dtype)


def exported_names():
    """{a dotted name as an author would write it: the real function}"""
    known = KnownFunctions(Provenance(version=(2, 15)))._functions
    modules = {"keras.backend": tf_keras.backend, "keras.activations": tf_keras.activations}
    for dotted in NAMESPACES:
        modules[dotted] = functools.reduce(getattr, dotted.split(".")[1:], tf)
    found = {}
    for dotted, module in modules.items():
        for name in dir(module):
            key = canonical(f"{dotted}.{name}")
            if key in known or key.replace(".v1.", ".") in known:
                # One name is enough for each real function that we take for the same one.
                real = getattr(module, name)
                found.setdefault((key.replace(".v1.", "."), id(real)), (f"{dotted}.{name}", real))
    return dict(found.values())


FUNCTIONS = exported_names()


def called(function, call, first, second):
    given = {id(X): first, id(Y): second}
    arguments = [
        [given.get(id(item), item) for item in each]
        if isinstance(each, list)
        else given.get(id(each), each)
        for each in call[0]
    ]
    return function(*arguments, **call[1])


def ours(name, call, arrays):
    """None if it is refused, or if Keras cannot run what it gives, which `repair` also refuses."""
    inputs = [keras.Input(array.shape[1:], dtype=array.dtype.name) for array in arrays]
    try:
        result = called(KnownFunctions(Provenance(version=(2, 15))).find(name), call, *inputs)
        outputs = keras.tree.flatten(result)
        if not all(isinstance(each, keras.KerasTensor) for each in outputs):
            return None
        used = keras.Function(inputs, [*outputs, *map(keras.ops.copy, inputs)])
        return [np.asarray(each) for each in used([*map(keras.ops.convert_to_tensor, arrays)])[:-2]]
    except UNTRANSLATABLE:
        return None


def faults_of(name, translated):
    """Adds to `translated` whether we take each call that TensorFlow takes."""
    # Given tensors with four axes, this one ends the process in place of raising an error.
    for dtype in () if name.endswith("conv3d_transpose") else DTYPES:
        arrays = values(dtype, 0), values(dtype, 1)
        for call in CALLS:
            try:
                result = called(FUNCTIONS[name], call, *map(tf.constant, arrays))
                wanted = [np.asarray(each) for each in tf.nest.flatten(result)]
            except Exception:  # TensorFlow does not take this call.
                continue
            got = ours(name, call, arrays)
            translated.setdefault(name, []).append(got is not None)
            if got is None:
                continue
            shown = f"{name}{call} on {dtype}".replace(repr(X), "x").replace(repr(Y), "y")
            if [(a.shape, a.dtype.kind) for a in got] != [(b.shape, b.dtype.kind) for b in wanted]:
                yield f"{shown} gives {got[0].dtype}{got[0].shape}, and not {wanted[0].dtype}"
                continue
            tolerance = 2e-2 if dtype == "float16" else 1e-4
            pairs = ((a.astype(float), b.astype(float)) for a, b in zip(got, wanted))
            if not all(np.allclose(a, b, tolerance, tolerance, equal_nan=True) for a, b in pairs):
                yield f"{shown} gives other values"


@pytest.mark.parametrize("part", range(4))
@pytest.mark.sweep
def test_each_function_computes_what_tensorflow_does(part):
    assert len(FUNCTIONS) > 200
    names, translated = sorted(FUNCTIONS)[part::4], {}
    assert [fault for name in names for fault in faults_of(name, translated)] == []
    assert len(translated) > 0.7 * len(names)
    refused = {name.rpartition(".")[2] for name in translated if not any(translated[name])}
    assert refused <= GIVE_NO_TENSOR | NEED_OTHER_OPERANDS | DRAW_AT_RANDOM


def test_a_rare_keyword_is_translated_or_refused_by_its_name():
    arrays = values("float32", 0), values("float32", 1)
    (got,) = ours("tensorflow.matmul", ([X, Y], {"adjoint_b": True}), arrays)
    np.testing.assert_allclose(got, tf.matmul(*arrays, adjoint_b=True), atol=1e-4)
    resize = KnownFunctions(Provenance(version=(2, 15))).find("tensorflow.image.resize")
    with pytest.raises(UNTRANSLATABLE, match="`antialias=True`"):
        resize(keras.Input((4, 4, 1)), [2, 2], antialias=True)

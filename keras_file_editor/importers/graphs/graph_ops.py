"""TensorFlow's graph operations, as calls of the handlers that Lambdas and op layers use.

A handler here gets the operation, for its attributes, and then its inputs. Each input is a symbolic
tensor, a constant, a `Size`, or a list with sizes in it.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ...base import names
from ...model.trace import Table, TracedOp
from ...ops import creating, images, windows
from ...ops.handlers import Handler, Handlers
from ...ops.operands import fixed, is_tensor, keras_ops
from ...ops.sizes import UnsupportedError, as_numbers
from ...ops.tables import TENSORFLOW
from ...ops.tf_graph_ops import strided_index
from ...runtime.keras_internals import import_keras

GRAPH_OPS = Handlers()

# These take their inputs in the order of the function of the same name, and have no attributes.
_SAME_AS_FUNCTION = """
    Abs Acos Acosh Add Asin Asinh Atan Atan2 Atanh BroadcastTo Ceil Cholesky ClipByValue Cos Cosh
    Cross Elu Equal Erf Erfc Erfinv Exp ExpandDims Expm1 Fill Floor FloorDiv Greater GreaterEqual
    IsFinite IsInf IsNan Less LessEqual Log Log1p LogSoftmax LogicalAnd LogicalNot LogicalOr Maximum
    Minimum Mul Neg NotEqual OnesLike Pad Pow Range Rank Reciprocal Relu Relu6 Reshape Rint Roll
    Round Rsqrt Selu Shape Sigmoid Sign Sin Sinh Size Slice Softmax Softplus Softsign Sqrt Square
    SquaredDifference StopGradient Sub Tan Tanh Tile Transpose Xdivy Xlog1py Xlogy ZerosLike
    GatherNd
"""
_FUNCTIONS = {
    **{op: names.class_key(op) for op in _SAME_AS_FUNCTION.split()},
    **{"AddV2": "add", "RealDiv": "divide", "FloorMod": "floormod", "MulNoNan": "multiply_no_nan"},
    "DivNoNan": "divide_no_nan",
    **{"SelectV2": "where", "Select": "v1.where", "ReverseV2": "reverse", "Gather": "gather"},
    **{"MatrixBandPart": "band_part", "MatrixDeterminant": "det", "Invert": "bitwise.invert"},
    **{f"Bitwise{name}": f"bitwise.bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
}
_UNCHANGED = """
    Identity Snapshot ReadVariableOp EnsureShape CheckNumerics CheckNumericsV2 PreventGradient
    PlaceholderWithDefault
"""


def _as_function(function: Handler, op: TracedOp, *inputs: Any) -> Any:
    return function(*inputs)


for _op, _function in _FUNCTIONS.items():
    GRAPH_OPS.handles(_op)(functools.partial(_as_function, TENSORFLOW[_function]))


@GRAPH_OPS.handles(*_UNCHANGED.split())
def _unchanged(op: TracedOp, x: Any) -> Any:
    return x


@GRAPH_OPS.handles("IdentityN")
def _all_unchanged(op: TracedOp, *inputs: Any) -> Any:
    return inputs


@GRAPH_OPS.handles("ShapeN")
def _shapes(op: TracedOp, *inputs: Any) -> Any:
    return tuple(map(TENSORFLOW["shape"], inputs))


@GRAPH_OPS.handles("Mean", "Sum", "Max", "Min", "Prod", "All", "Any")
def _reduce(op: TracedOp, x: Any, axes: Any) -> Any:
    if fixed(axes) == []:
        return x
    x = x if op.type == "Prod" else as_numbers(x)
    return TENSORFLOW[f"reduce_{op.type.lower()}"](x, axes, op.attributes.get("keep_dims"))


@GRAPH_OPS.handles("ArgMax", "ArgMin")
def _place_of_extreme(op: TracedOp, x: Any, axis: Any) -> Any:
    return TENSORFLOW[op.type.lower()](x, axis)


@GRAPH_OPS.handles("Cumsum", "Cumprod")
def _cumulative(op: TracedOp, x: Any, axis: Any) -> Any:
    return TENSORFLOW[op.type.lower()](
        x, axis, op.attributes["exclusive"], op.attributes["reverse"]
    )


@GRAPH_OPS.handles("Cast")
def _cast(op: TracedOp, x: Any) -> Any:
    return x if getattr(x, "dtype", None) == op.dtypes[0] else TENSORFLOW["cast"](x, op.dtypes[0])


@GRAPH_OPS.handles("ComplexAbs", "Real")
def _of_a_real_number(op: TracedOp, x: Any) -> Any:
    if "complex" in str(x.dtype):
        raise UnsupportedError("Keras has no complex numbers")
    return TENSORFLOW["abs"](x) if op.type == "ComplexAbs" else x


@GRAPH_OPS.handles("AddN")
def _add_n(op: TracedOp, *inputs: Any) -> Any:
    return TENSORFLOW["add_n"](inputs)


@GRAPH_OPS.handles("L2Loss")
def _l2_loss(op: TracedOp, x: Any) -> Any:
    return keras_ops().sum(keras_ops().square(x)) / 2


@GRAPH_OPS.handles("BiasAdd")
def _bias_add(op: TracedOp, x: Any, bias: Any) -> Any:
    return TENSORFLOW["bias_add"](x, bias, op.attributes.get("data_format"))


@GRAPH_OPS.handles("HardSwish")
def _hard_swish(op: TracedOp, x: Any) -> Any:
    return keras_ops().hard_silu(x)


@GRAPH_OPS.handles("Gelu")
def _gelu(op: TracedOp, x: Any) -> Any:
    return TENSORFLOW["gelu"](x, bool(op.attributes["approximate"]))


@GRAPH_OPS.handles("PRelu")
def _prelu(op: TracedOp, x: Any, slopes: Any) -> Any:
    return keras_ops().relu(x) - TENSORFLOW["multiply"](keras_ops().relu(-x), slopes)


@GRAPH_OPS.handles("LeakyRelu")
def _leaky_relu(op: TracedOp, x: Any) -> Any:
    return keras_ops().leaky_relu(x, float(f"{op.attributes['alpha']:.7g}"))


@GRAPH_OPS.handles("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _matmul(op: TracedOp, a: Any, b: Any) -> Any:
    keys = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    return TENSORFLOW["matmul"](a, b, *(op.attributes.get(key) for key in keys))


@GRAPH_OPS.handles("Einsum")
def _einsum(op: TracedOp, *inputs: Any) -> Any:
    return TENSORFLOW["einsum"](op.attributes["equation"], *inputs)


@GRAPH_OPS.handles("MatrixInverse", "MatrixSolve")
def _solve(op: TracedOp, matrix: Any, *right_side: Any) -> Any:
    matrix = TENSORFLOW["matrix_transpose"](matrix) if op.attributes.get("adjoint") else matrix
    return TENSORFLOW["solve" if right_side else "inv"](matrix, *right_side)


@GRAPH_OPS.handles("MatrixDiagPartV3")
def _diag_part(op: TracedOp, x: Any, k: Any, padding: Any) -> Any:
    return TENSORFLOW["diag_part"](x, k)


@GRAPH_OPS.handles("MatrixDiagV3")
def _diag(op: TracedOp, x: Any, *options: Any) -> Any:
    if fixed(list(options)) != [0, -1, -1, 0]:
        raise UnsupportedError("it fills another diagonal than the main one of a square matrix")
    return TENSORFLOW["diag"](x)


@GRAPH_OPS.handles("MatrixSetDiagV3")
def _set_diag(op: TracedOp, x: Any, diagonal: Any, k: Any) -> Any:
    if fixed(k):
        raise UnsupportedError("it sets another diagonal than the main one")
    return TENSORFLOW["set_diag"](x, diagonal)


@GRAPH_OPS.handles("ConcatV2")
def _concat(op: TracedOp, *inputs: Any) -> Any:
    return TENSORFLOW["concat"](_as_tensors_if_any_is(inputs[:-1]), inputs[-1])


@GRAPH_OPS.handles("Pack")
def _pack(op: TracedOp, *inputs: Any) -> Any:
    return TENSORFLOW["stack"](_as_tensors_if_any_is(inputs), op.attributes.get("axis", 0))


def _as_tensors_if_any_is(parts: tuple[Any, ...]) -> list[Any]:
    return [*map(as_numbers, parts)] if any(map(is_tensor, parts)) else list(parts)


@GRAPH_OPS.handles("Unpack")
def _unpack(op: TracedOp, x: Any) -> Any:
    return tuple(TENSORFLOW["unstack"](x, op.attributes["num"], op.attributes.get("axis", 0)))


@GRAPH_OPS.handles("Split")
def _split_evenly(op: TracedOp, axis: Any, x: Any) -> Any:
    return tuple(TENSORFLOW["split"](x, len(op.dtypes), axis)) if op.dtypes[1:] else x


@GRAPH_OPS.handles("SplitV")
def _split(op: TracedOp, x: Any, sizes: Any, axis: Any) -> Any:
    return tuple(TENSORFLOW["split"](x, sizes, fixed(axis))) if op.dtypes[1:] else x


@GRAPH_OPS.handles("Squeeze")
def _squeeze(op: TracedOp, x: Any) -> Any:
    """Without axes, the run against the trace shows whether keeping the free ones matters."""
    fixed_ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    return TENSORFLOW["squeeze"](x, op.attributes.get("squeeze_dims") or fixed_ones)


def _listed(sizes: Any) -> list[Any]:
    return sizes if isinstance(sizes, list) else list(fixed(sizes))


@GRAPH_OPS.handles("StridedSlice")
def _strided_slice(op: TracedOp, x: Any, begin: Any, end: Any, strides: Any) -> Any:
    bounds = {"begin": _listed(begin), "end": _listed(end), "strides": _listed(strides)}
    return TENSORFLOW["getitem"](x, list(strided_index({**op.attributes, **bounds})))


@GRAPH_OPS.handles("GatherV2", "ResourceGather")
def _gather(op: TracedOp, table: Any, indices: Any, axis: Any = None) -> Any:
    batch_dims = op.attributes.get("batch_dims", 0)
    return TENSORFLOW["gather"](table, as_numbers(indices), axis=axis, batch_dims=batch_dims)


@GRAPH_OPS.handles("PadV2")
def _pad_with(op: TracedOp, x: Any, widths: Any, value: Any) -> Any:
    return TENSORFLOW["pad"](x, widths, constant_values=value)


@GRAPH_OPS.handles("MirrorPad")
def _mirror_pad(op: TracedOp, x: Any, widths: Any) -> Any:
    return TENSORFLOW["pad"](x, widths, op.attributes["mode"])


@GRAPH_OPS.handles("OneHot")
def _one_hot(op: TracedOp, indices: Any, depth: Any, on: Any, off: Any) -> Any:
    return TENSORFLOW["one_hot"](indices, depth, on, off, op.attributes["axis"], op.dtypes[0])


@GRAPH_OPS.handles("TopKV2")
def _top_k(op: TracedOp, x: Any, k: Any) -> Any:
    return tuple(TENSORFLOW["top_k"](x, k))


@GRAPH_OPS.handles("Bucketize")
def _bucketize(op: TracedOp, x: Any) -> Any:
    is_past = keras_ops().greater_equal(x[..., None], np.float32(op.attributes["boundaries"]))
    return keras_ops().sum(keras_ops().cast(is_past, "int32"), axis=-1)


def _bound(op: TracedOp, kind: str) -> tuple[int, TracedOp] | None:
    """For a `Minimum` or a `Maximum` of a number and a tensor, the number and the other."""
    if op.type == kind:
        for number, other in op.inputs, op.inputs[::-1]:
            if number.op.constant:
                return int(number.op.constant()), other.op
    return None


def _number_of_bins(size: TracedOp) -> int:
    """`bincount(ids, minlength=5, maxlength=5)` has `min(5, max(5, largest id + 1))` bins: five."""
    upper = _bound(size, "Minimum")
    lower = upper and _bound(upper[1], "Maximum")
    if not upper or not lower or lower[0] < upper[0]:
        raise UnsupportedError("its number of bins depends on the values that it counts")
    return upper[0]


@GRAPH_OPS.handles("DenseBincount")
def _count(op: TracedOp, ids: Any, size: Any, weights: Any) -> Any:
    if is_tensor(weights) or np.size(weights):
        raise UnsupportedError("it counts with weights")
    if is_tensor(size):
        size = _number_of_bins(op.inputs[1].op)
    counts = TENSORFLOW["one_hot"](ids, size, dtype=op.dtypes[0])
    return (keras_ops().max if op.attributes["binary_output"] else keras_ops().sum)(counts, axis=-2)


@GRAPH_OPS.handles("StringToHashBucketFast", "StringToHashBucketStrong")
def hash_buckets(op: TracedOp, x: Any) -> Any:
    salt = op.attributes.get("key")
    return import_keras().layers.Hashing(op.attributes["num_buckets"], salt=salt)(x)


@GRAPH_OPS.handles("RandomStandardNormal")
def _random_normal(op: TracedOp, zeros: Any) -> Any:
    """`translation.py` gives it zeros of its shape, which need a tensor to be made from."""
    return creating.standard_normal(zeros)


def _window(op: TracedOp) -> tuple[Any, ...]:
    padding = op.attributes["padding"]
    if padding == "EXPLICIT":
        padding = np.reshape(op.attributes["explicit_paddings"], (-1, 2))
    return op.attributes["strides"], padding, *map(op.attributes.get, ("data_format", "dilations"))


@GRAPH_OPS.handles("Conv2D", "Conv3D")
def _convolution(op: TracedOp, x: Any, kernel: Any) -> Any:
    return windows.convolution(x, kernel, *_window(op))


@GRAPH_OPS.handles("DepthwiseConv2dNative")
def _depthwise_convolution(op: TracedOp, x: Any, kernel: Any) -> Any:
    return windows.depthwise_convolution(x, kernel, *_window(op))


@GRAPH_OPS.handles("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def _transposed_convolution(op: TracedOp, shape: Any, kernel: Any, x: Any) -> Any:
    return windows.transposed_convolution(x, kernel, shape, *_window(op))


@GRAPH_OPS.handles("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D")
def _pool(op: TracedOp, x: Any) -> Any:
    kind = "Max" if op.type.startswith("Max") else "Average"
    return windows.pooled(kind, x, op.attributes["ksize"], *_window(op)[:3])


@GRAPH_OPS.handles("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def _fused_batch_norm(op: TracedOp, x: Any, *statistics: Any) -> Any:
    """Keras 2 also computes a LayerNormalization with this, in its training mode."""
    rank = len(x.shape)
    axis = 1 if windows.has_channels_first(op.attributes.get("data_format")) else rank - 1
    along = (slice(None), *[None] * (rank - 1 - axis))
    scale, offset, mean, variance = (each[along] if along[1:] else each for each in statistics)
    if op.attributes.get("is_training"):
        others = [each for each in range(rank) if each != axis]
        mean, variance = TENSORFLOW["moments"](x, others, keepdims=True)
    epsilon = op.attributes["epsilon"]
    return TENSORFLOW["batch_normalization"](x, mean, variance, offset, scale, epsilon)


@GRAPH_OPS.handles("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars")
@GRAPH_OPS.handles("FakeQuantWithMinMaxVarsPerChannel")
def _fake_quantize(op: TracedOp, x: Any, *limits: Any) -> Any:
    """Round to evenly spaced levels between two limits, which move so that zero is a level."""
    ops = keras_ops()
    low, high = limits or (op.attributes["min"], op.attributes["max"])
    first, last = float(op.attributes["narrow_range"]), 2.0 ** op.attributes["num_bits"] - 1
    step = ops.divide(ops.subtract(high, low), last - first)
    zero = ops.floor(ops.clip(ops.subtract(first, ops.divide_no_nan(low, step)), first, last) + 0.5)
    level = ops.clip(ops.floor(ops.divide_no_nan(x, step) + zero + 0.5), first, last)
    return x + ops.stop_gradient((level - zero) * step - x)


@GRAPH_OPS.handles("LRN")
def _lrn(op: TracedOp, x: Any) -> Any:
    return TENSORFLOW["lrn"](x, *map(op.attributes.get, ("depth_radius", "bias", "alpha", "beta")))


@GRAPH_OPS.handles("DepthToSpace", "SpaceToDepth")
def _move_blocks(op: TracedOp, x: Any) -> Any:
    options = op.attributes["block_size"], op.attributes.get("data_format", "NHWC")
    return TENSORFLOW[names.class_key(op.type)](x, *options)


@GRAPH_OPS.handles("ExtractImagePatches")
def _patches(op: TracedOp, x: Any) -> Any:
    options = (op.attributes[key] for key in ("ksizes", "strides", "rates", "padding"))
    return windows.extract_patches(x, *options)


@GRAPH_OPS.handles("ResizeBilinear", "ResizeNearestNeighbor")
def _resize(op: TracedOp, x: Any, size: Any) -> Any:
    grid = "centres" if op.attributes.get("half_pixel_centers") else "origin"
    grid = "corners" if op.attributes.get("align_corners") else grid
    method = "bilinear" if op.type == "ResizeBilinear" else "nearest"
    return images.resize(x, _listed(size), method, grid)


@GRAPH_OPS.handles("HashTableV2")
def _table(op: TracedOp) -> Any:
    if "table" not in op.attributes:
        raise UnsupportedError("its contents are not in the graph")
    return (op.attributes["table"],)


@GRAPH_OPS.handles("LookupTableSizeV2")
def _table_size(op: TracedOp, table: Table) -> Any:
    return len(table.keys)


@GRAPH_OPS.handles("LookupTableFindV2")
def _look_up(op: TracedOp, table: Table, keys: Any, default: Any) -> Any:
    """First each key's place in the table, counted from 1 and with 0 for none, then its value."""
    layers, ops = import_keras().layers, keras_ops()
    if table.keys.dtype.hasobject:
        words = [key.decode() for key in table.keys]
        unknown = "[UNK]" + "_" * max(map(len, words), default=0)  # It is longer than any key.
        places = layers.StringLookup(vocabulary=words, oov_token=unknown)(keys)
    else:  # An IntegerLookup would run only on TensorFlow.
        is_key = ops.cast(ops.equal(keys[..., None], table.keys), "int32")
        places = ops.sum(is_key * np.arange(1, len(table.keys) + 1, dtype="int32"), axis=-1)
    if not table.values.dtype.hasobject:
        return ops.take(np.array([fixed(default), *table.values], table.values.dtype), places)
    words = [value.decode() for value in table.values]
    return layers.StringLookup(vocabulary=words, oov_token=fixed(default).decode(), invert=True)(
        places
    )

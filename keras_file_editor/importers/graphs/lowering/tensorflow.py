"""TensorFlow's operations in terms of ours. The TFLite reader speaks this dialect too."""

from __future__ import annotations

import functools
import re
from typing import Any

import numpy as np

from ....model import elementwise
from ....model.trace import TracedOp
from ....ops.handlers import Handlers
from ....ops.sizes import UnsupportedError
from ....ops.tf_graph_ops import strided_index
from .. import ir
from ..control.lists import TensorList
from ..ir import IrValue
from . import (
    tensorflow_complex,
    tensorflow_control,
    tensorflow_rare,
    tensorflow_text,
    tensorflow_windows,
)
from .lowerer import Dialect
from .tensorflow_dropout import as_dropout

HANDLERS = Handlers()
_UNCHANGED = (
    *("Identity", "Snapshot", "ReadVariableOp", "EnsureShape", "CheckNumerics", "CheckNumericsV2"),
    *("PreventGradient", "PlaceholderWithDefault"),
)
# The scopes that TensorFlow's own functions open inside a layer's.
_FUNCTION_SCOPE = re.compile(
    r"(Tensordot|Conv1D|convolution|depthwise|embedding_lookup|batchnorm|einsum|moments"
    r"|(Stateful)?PartitionedCall|while|cond|body|)(_\d+)?"
)
_OTHER_NAMES = {"Add": "add", "Rint": "round"}
_EPSILON_LIMIT = 0.1  # A positive number below this may be the epsilon of a normalization.


@HANDLERS.handles(*_UNCHANGED)
def _unchanged(op: TracedOp, x: Any) -> Any:
    return x


@HANDLERS.handles("IdentityN")
def _all_unchanged(op: TracedOp, *inputs: IrValue) -> Any:
    return list(inputs)


@HANDLERS.handles(*elementwise.BY_TENSORFLOW_NAME.keys() - {"RealDiv", "Mul"}, "Add", "Rint")
def _elementwise(op: TracedOp, *inputs: IrValue) -> IrValue:
    name = _OTHER_NAMES.get(op.type) or elementwise.BY_TENSORFLOW_NAME[op.type].name
    x = inputs[0]
    if op.type == "StopGradient" and not isinstance(x, IrValue):
        return x.without_gradient() if isinstance(x, TensorList) else x
    if name == "add" and x.weight and x.rank > 0:
        addend = inputs[1].number
        if x.is_float and addend is not None and 0 < addend < _EPSILON_LIMIT:
            # This may be `variance + epsilon` in a frozen graph. A pattern needs to see the two
            # apart, and `ir.apply` would fold them into one constant.
            return x.graph.add(name, inputs, x.shape, x.dtype)
    return ir.apply(name, *inputs)


@HANDLERS.handles("RealDiv", "Div", "TruncateDiv")
def _divide(op: TracedOp, x: IrValue, y: IrValue) -> IrValue:
    return ir.divide(x, y)


@HANDLERS.handles("Mul")
def _multiply(op: TracedOp, x: IrValue, y: IrValue) -> IrValue:
    return as_dropout(x, y) or ir.multiply(x, y)


def _is_a_guarded_range(condition: IrValue, x: IrValue, y: IrValue) -> bool:
    """Whether this is `range(n) if n > 1 else 0`, as `vectorized_map` writes `range(n)`."""
    if condition.op != "greater" or x.op != "arange" or y.number != 0:
        return False
    left, right = condition.inputs
    (n,) = x.shape
    return left.number == n and right.number == 1


@HANDLERS.handles("SelectV2", "Select")
def _select(op: TracedOp, condition: IrValue, x: IrValue, y: IrValue) -> IrValue:
    if op.type == "Select" and condition.rank == 1:  # TensorFlow 1's takes a vector for the rows.
        condition = ir.expand_dims(condition, *range(1, x.rank))
    if _is_a_guarded_range(condition, x, y):
        return x
    # A dropout is `where(uniform >= rate, x * scale, 0)`.
    if y.number == 0 and (dropout := as_dropout(x, condition)):
        return dropout
    return ir.where(condition, x, y)


@HANDLERS.handles("AddN")
def _add_n(op: TracedOp, *inputs: IrValue) -> IrValue:
    return functools.reduce(ir.add, inputs)


@HANDLERS.handles("BiasAdd")
def _bias_add(op: TracedOp, x: IrValue, bias: IrValue) -> IrValue:
    if tensorflow_windows.has_channels_first(op):  # For an image, (C,) becomes (C, 1, 1).
        bias = ir.expand_dims(bias, *range(1, x.rank - 1))
    return ir.add(x, bias)


@HANDLERS.handles("SquaredDifference")
def _squared_difference(op: TracedOp, x: IrValue, y: IrValue) -> IrValue:
    return ir.apply("square", ir.subtract(x, y))


@HANDLERS.handles("L2Loss")
def _l2_loss(op: TracedOp, x: IrValue) -> IrValue:
    return ir.divide(ir.reduce("sum", ir.apply("square", x), range(x.rank), keepdims=False), 2)


@HANDLERS.handles("ClipByValue")
def _clip(op: TracedOp, x: IrValue, low: IrValue, high: IrValue) -> IrValue:
    return ir.clip(x, low, high)


@HANDLERS.handles("Gelu")
def _gelu(op: TracedOp, x: IrValue) -> IrValue:
    return ir.apply("gelu", x, approximate=bool(op.attributes["approximate"]))


@HANDLERS.handles("PRelu")
def _prelu(op: TracedOp, x: IrValue, slopes: IrValue) -> IrValue:
    return ir.apply("prelu", x, slopes)


@HANDLERS.handles("LeakyRelu")
def _leaky_relu(op: TracedOp, x: IrValue) -> IrValue:
    slope = float(f"{op.attributes['alpha']:.7g}")  # 0.2, and not float32's 0.20000000298.
    return ir.apply("leaky_relu", x, negative_slope=slope)


@HANDLERS.handles("Softmax", "LogSoftmax")
def _softmax(op: TracedOp, x: IrValue) -> IrValue:
    return ir.along_axis("softmax" if op.type == "Softmax" else "log_softmax", x, -1)


@HANDLERS.handles("Cast")
def _cast(op: TracedOp, x: IrValue) -> IrValue:
    return ir.cast(x, op.dtypes[0])


@HANDLERS.handles("Mean", "Sum", "Max", "Min", "Prod", "All", "Any", "ArgMax", "ArgMin")
def _reduce(op: TracedOp, x: IrValue, axes: IrValue) -> IrValue:
    return ir.reduce(op.type.lower(), x, ir.sizes_in(axes), bool(op.attributes.get("keep_dims")))


@HANDLERS.handles("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _matmul(op: TracedOp, x: IrValue, y: IrValue) -> IrValue:
    x_flag, y_flag = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    if op.attributes.get(x_flag):
        x = ir.swap_last_axes(x)
    if op.attributes.get(y_flag):
        y = ir.swap_last_axes(y)
    return ir.matmul(x, y)


@HANDLERS.handles("Einsum")
def _einsum(op: TracedOp, *inputs: IrValue) -> IrValue:
    return ir.einsum(*inputs, equation=op.attributes["equation"])


# Sizes, and tensors that are made from them


@HANDLERS.handles("Shape", "ShapeN")
def _shape(op: TracedOp, *inputs: IrValue) -> list[IrValue]:
    return [*map(ir.shape_of, inputs)]


@HANDLERS.handles("Size", "Rank")
def _size(op: TracedOp, x: IrValue) -> IrValue:
    return x.graph.constant(x.rank if op.type == "Rank" else ir.dims.product_of(x.shape), "int32")


@HANDLERS.handles("BroadcastArgs")
def _broadcast_shape(op: TracedOp, *shapes: IrValue) -> IrValue:
    graph = shapes[0].graph
    shape = ir.broadcast_shapes(graph, *(tuple(ir.sizes_in(given)) for given in shapes))
    return graph.constant(np.array(shape, object), "int32")


@HANDLERS.handles("Fill")
def _fill(op: TracedOp, shape: IrValue, value: IrValue) -> IrValue:
    return ir.broadcast_to(value, ir.sizes_in(shape))


@HANDLERS.handles("ZerosLike", "OnesLike")
def _fill_like(op: TracedOp, x: IrValue) -> IrValue:
    return ir.full(x.graph, x.shape, 1 if op.type == "OnesLike" else 0, x.dtype)


@HANDLERS.handles("Range")
def _range(op: TracedOp, start: IrValue, stop: IrValue, step: IrValue) -> IrValue:
    return ir.counting(start, stop, step)


@HANDLERS.handles("OneHot")
def _one_hot(op: TracedOp, indices: IrValue, depth: IrValue, on: IrValue, off: IrValue) -> IrValue:
    return ir.move_axis(ir.one_hot(indices, depth.array.item(), on, off), -1, op.attributes["axis"])


@HANDLERS.handles("MatrixBandPart")
def _band_part(op: TracedOp, x: IrValue, lower: IrValue, upper: IrValue) -> IrValue:
    """Keeps `lower` diagonals below the main one and `upper` above it, and zeroes the rest.

    A negative count keeps that whole triangle.
    """
    offsets, tests = ir.diagonal_offsets(x), []
    if lower.array >= 0:
        tests.append(ir.apply("greater_equal", offsets, -lower.number))
    if upper.array >= 0:
        tests.append(ir.apply("less_equal", offsets, upper.number))
    if not tests:
        return x
    is_in_the_band = functools.reduce(functools.partial(ir.apply, "logical_and"), tests)
    return ir.where(is_in_the_band, x, x.graph.constant(0, x.dtype))


def _require_main_diagonal(k: IrValue) -> None:
    """Raises unless `k`, which is TensorFlow's offset from the main diagonal, is 0."""
    if k.number != 0:
        raise UnsupportedError("it is about another diagonal than the main one")


@HANDLERS.handles("MatrixDiagV3")
def _diagonal_matrix(
    op: TracedOp, x: IrValue, k: IrValue, rows: IrValue, columns: IrValue, padding: IrValue
) -> IrValue:
    """A square matrix with `x` on its diagonal, and `padding` elsewhere."""
    _require_main_diagonal(k)
    square_sizes = (-1, x.shape[-1])  # A size of -1 stands for the diagonal's length.
    if rows.number not in square_sizes or columns.number not in square_sizes:
        raise UnsupportedError("its matrix is not square")
    column = ir.expand_dims(x, -1)
    square = ir.broadcast_to(column, (*x.shape, x.shape[-1]))
    return ir.where(ir.apply("equal", ir.diagonal_offsets(square), 0), column, padding)


@HANDLERS.handles("MatrixSetDiagV3")
def _set_diagonal(op: TracedOp, x: IrValue, diagonal: IrValue, k: IrValue) -> IrValue:
    """Replaces the main diagonal of each matrix in `x`."""
    _require_main_diagonal(k)
    # The new diagonal is broadcast over the matrix: as a column if it has an entry for each row.
    new_axis = -1 if diagonal.shape[-1] == x.shape[-2] else -2
    if diagonal.number is None:
        spread = ir.expand_dims(diagonal, new_axis)
    else:  # All its entries are the same.
        spread = x.graph.constant(diagonal.number, x.dtype)
    return ir.where(ir.apply("equal", ir.diagonal_offsets(x), 0), spread, x)


@HANDLERS.handles("MatrixDiagPartV3")
def _diagonal(op: TracedOp, x: IrValue, k: IrValue, padding: IrValue) -> IrValue:
    """The main diagonal of each matrix: all else is zeroed, and the longer axis is summed over."""
    _require_main_diagonal(k)
    kept = ir.where(ir.apply("equal", ir.diagonal_offsets(x), 0), x, x.graph.constant(0, x.dtype))
    rows, columns = x.shape[-2:]
    longer_axis = -2 if ir.dims.minimum(rows, columns) == columns else -1
    return ir.reduce("sum", kept, [longer_axis], keepdims=False)


# Rearranging


@HANDLERS.handles("Reshape")
def _reshape(op: TracedOp, x: IrValue, shape: IrValue) -> IrValue:
    """Reshapes `x`. A size that the file declares as fixed wins over one that is computed."""
    sizes = ir.sizes_in(shape)
    declared = op.shapes[0] if op.shapes else None
    if declared and len(declared) == len(sizes):
        sizes = [fixed or computed for fixed, computed in zip(declared, sizes)]
    return ir.reshape(x, sizes)


@HANDLERS.handles("Transpose")
def _transpose(op: TracedOp, x: IrValue, axes: IrValue) -> IrValue:
    return ir.transpose(x, ir.sizes_in(axes))


@HANDLERS.handles("ExpandDims")
def _expand_dims(op: TracedOp, x: IrValue, axis: IrValue) -> IrValue:
    return ir.expand_dims(x, *ir.sizes_in(axis))


@HANDLERS.handles("Squeeze")
def _squeeze(op: TracedOp, x: IrValue) -> IrValue:
    return ir.squeeze(x, op.attributes.get("squeeze_dims") or None)


@HANDLERS.handles("ConcatV2")
def _concat(op: TracedOp, *inputs: IrValue) -> IrValue:
    *parts, axis = inputs
    return ir.concatenate(*parts, axis=axis.number)


@HANDLERS.handles("Concat")
def _old_concat(op: TracedOp, axis: IrValue, *parts: IrValue) -> IrValue:
    return ir.concatenate(*parts, axis=axis.number)


@HANDLERS.handles("Pack")
def _pack(op: TracedOp, *inputs: IrValue) -> IrValue:
    return ir.stack(*inputs, axis=op.attributes.get("axis", 0))


@HANDLERS.handles("Unpack")
def _unpack(op: TracedOp, x: IrValue) -> list[IrValue]:
    axis = op.attributes.get("axis", 0)
    return [ir.squeeze(ir.entry(x, axis, n), [axis]) for n in range(op.attributes["num"])]


@HANDLERS.handles("Split")
def _split_evenly(op: TracedOp, axis: IrValue, x: IrValue) -> list[IrValue]:
    count = len(op.dtypes)  # One part for each output.
    return ir.split(x, [x.shape[axis.number] // count] * count, axis.number)


@HANDLERS.handles("SplitV")
def _split(op: TracedOp, x: IrValue, sizes: IrValue, axis: IrValue) -> list[IrValue]:
    return ir.split(x, ir.sizes_in(sizes), axis.number)


@HANDLERS.handles("Slice")
def _slice(op: TracedOp, x: IrValue, begin: IrValue, size: IrValue) -> IrValue:
    """Takes `size` elements from `begin` along each axis. A size of -1 takes all the rest."""
    bounds = zip(ir.sizes_in(begin), ir.sizes_in(size), strict=True)
    return ir.getitem(x, [slice(start, None if n == -1 else start + n) for start, n in bounds])


@HANDLERS.handles("StridedSlice")
def _strided_slice(op: TracedOp, x: IrValue, *bounds: IrValue) -> IrValue:
    """An index such as `x[..., 1:, None, 0]`. `bounds` are its begins, ends and strides.

    Each item cuts its axis, and one reshape then adds and drops the axes of size 1.
    """
    given = dict(zip(("begin", "end", "strides"), map(ir.sizes_in, bounds)))
    index = [_as_python_item(item) for item in strided_index({**op.attributes, **given})]
    if Ellipsis not in index:
        index.append(Ellipsis)
    indexed_axes = len([item for item in index if item not in (None, Ellipsis)])
    skipped_axes = x.rank - indexed_axes  # Those that the `...` stands for.
    shape: list[ir.dims.Dim] = []
    axis = 0
    for item in index:
        if item is None:
            shape.append(1)
        elif item is Ellipsis:
            shape += x.shape[axis : axis + skipped_axes]
            axis += skipped_axes
        elif isinstance(item, slice):
            x = ir.getitem(x, [slice(None)] * axis + [item])
            shape.append(x.shape[axis])
            axis += 1
        else:  # A single index. Its axis is left out of `shape`.
            x = ir.entry(x, axis, item)
            axis += 1
    return ir.reshape(x, shape)


def _as_python_item(item: Any) -> Any:
    """An item of `strided_index`, with a slice or `...` in place of the dict that describes it."""
    if not isinstance(item, dict):
        return item
    if "class_name" in item:  # It is {"class_name": "__ellipsis__"}.
        return Ellipsis
    return slice(item["start"], item["stop"], item["step"])


def _gather_in_each_sample(x: IrValue, indices: IrValue, axis: int, batch_dims: int) -> IrValue:
    """A gather where the first `batch_dims` axes count samples, each with indices of its own."""
    samples = ir.batch_places(x.graph, x.shape[:batch_dims], indices.rank)
    taken = ir.take_places(ir.move_axis(x, axis, batch_dims), [*samples, indices])
    # `taken` has the axes of the indices before those that `x` had between its batch and `axis`.
    # TensorFlow has them the other way round.
    of_indices = range(batch_dims, indices.rank)
    between = range(indices.rank, indices.rank + axis - batch_dims)
    leading = [*range(batch_dims), *between, *of_indices]
    return ir.transpose(taken, [*leading, *range(len(leading), taken.rank)])


@HANDLERS.handles("Gather", "GatherV2", "ResourceGather")
def _gather(op: TracedOp, x: IrValue, indices: IrValue, axis: IrValue | None = None) -> IrValue:
    """Takes from `x` along the axis. By default, that is the first after any `batch_dims`."""
    is_a_list_of_words = x.dtype == "string" and x.is_constant and x.rank == 1
    if is_a_list_of_words and not indices.is_constant:  # `keras.ops.take` has no strings.
        return tensorflow_rare.words_at(x.array, indices)
    batch_dims = op.attributes.get("batch_dims", 0)
    if batch_dims < 0:
        batch_dims += indices.rank
    gathered_axis = (batch_dims if axis is None else axis.number) % x.rank
    if batch_dims:
        return _gather_in_each_sample(x, indices, gathered_axis, batch_dims)
    return ir.take(x, indices, gathered_axis)


@HANDLERS.handles("GatherNd")
def _gather_nd(op: TracedOp, x: IrValue, indices: IrValue) -> IrValue:
    return ir.take_places(x, ir.coordinates_in(indices))


@HANDLERS.handles("Pad", "PadV2", "MirrorPad")
def _pad(op: TracedOp, x: IrValue, widths: IrValue, value: IrValue | None = None) -> IrValue:
    sizes, mode = ir.sizes_in(widths), op.attributes.get("mode", "constant").lower()
    fill = 0 if value is None else value.array.item()
    befores, afters = sizes[::2], sizes[1::2]  # `sizes` is the flattened (before, after) pairs.
    return ir.pad(x, list(zip(befores, afters)), mode, fill)


@HANDLERS.handles("Tile")
def _tile(op: TracedOp, x: IrValue, repeats: IrValue) -> IrValue:
    return ir.tile(x, ir.sizes_in(repeats))


@HANDLERS.handles("BroadcastTo")
def _broadcast_to(op: TracedOp, x: IrValue, shape: IrValue) -> IrValue:
    return ir.broadcast_to(x, ir.sizes_in(shape))


@HANDLERS.handles("ReverseV2")
def _reverse(op: TracedOp, x: IrValue, axes: IrValue) -> IrValue:
    return functools.reduce(ir.flip, ir.sizes_in(axes), x)


def _layer_name(op: TracedOp) -> str | None:
    """The innermost scope of the operation that is a layer's, and not one of TensorFlow's own."""
    scope = [name for name in op.scope if not _FUNCTION_SCOPE.fullmatch(name)]
    return scope[-1] if scope else None


HANDLERS |= tensorflow_windows.HANDLERS | tensorflow_rare.HANDLERS
# The handlers so far take only real numbers. Wrap them, before the special ones are added.
for name, handler in HANDLERS.items():
    HANDLERS[name] = tensorflow_text.with_words(tensorflow_complex.with_complex_numbers(handler))
HANDLERS |= tensorflow_complex.HANDLERS | tensorflow_control.HANDLERS | tensorflow_text.HANDLERS
DIALECT = Dialect(HANDLERS, _layer_name, has_folded_statistics=True, has_layer_scopes=True)

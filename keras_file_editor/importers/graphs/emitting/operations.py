"""How each of the graph's operations is written in Keras.

A handler gets the emitter, for sizes and for tensors, and the value that it is to make.
"""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from ....ops import rearranging, windows
from ....ops.handlers import Handlers
from ....ops.operands import is_tensor, keras_ops
from ....ops.sizes import NO_AXIS, Size, positions
from ....ops.tables import ELEMENTWISE, TENSORFLOW
from ....runtime.keras_internals import import_keras
from .. import ir
from ..ir import IrValue, dims
from ..ir.dims import Dim, Shape

EMITTERS = Handlers()


class Context(Protocol):
    def operand(self, value: IrValue) -> Any:
        """A symbolic tensor, or an array for a constant."""

    def tensor(self, value: IrValue) -> Any:
        """A symbolic tensor, even for a constant."""

    def size(self, dim: Dim) -> Any: ...

    def tensor_of_shape(self, shape: Shape) -> Any: ...


def _layer(class_name: str, x: Any, *arguments: Any, **settings: Any) -> Any:
    """Calls a new Keras layer on `x`. It gets the dtype of `x`, or it would cast floats."""
    dtype = {"dtype": x.dtype} if "float" in x.dtype else {}
    return getattr(import_keras().layers, class_name)(*arguments, **settings, **dtype)(x)


def _plain_number(scalar: np.ndarray) -> Any:
    """The shortest number that is the same float32: 1e-07, and not 1.0000000116860974e-07."""
    return float(str(scalar.ravel()[0])) if scalar.dtype == np.float32 else scalar.item()


def _tensors_and_arrays(context: Context, y: IrValue) -> list[Any]:
    """The operands of `y`. If all are constants, the first is made a tensor."""
    operands = [context.operand(x) for x in y.inputs]
    if not any(map(is_tensor, operands)):
        operands[0] = context.tensor(y.inputs[0])
    return operands


def _operands(context: Context, y: IrValue) -> list[Any]:
    """As `_tensors_and_arrays`, with a plain number for each array of one element.

    A plain number keeps the dtype of the tensor that it meets.
    """
    operands = _tensors_and_arrays(context, y)
    rank = max(len(x.shape) for x in operands if is_tensor(x))

    def is_a_number(x: Any) -> bool:
        # An array with more axes than any tensor adds axes to the result. `object` is for texts.
        return not is_tensor(x) and x.size == 1 and x.ndim <= rank and x.dtype != object

    return [_plain_number(x) if is_a_number(x) else x for x in operands]


@EMITTERS.handles(*ir.ELEMENTWISE_OPS)
def _elementwise(context: Context, y: IrValue) -> Any:
    return ELEMENTWISE[y.op](*_operands(context, y), *y.node.attributes.values())


@EMITTERS.handles(*ir.REDUCTIONS)
def _reduction(context: Context, y: IrValue) -> Any:
    axis = y["axes"] if len(y["axes"]) > 1 else y["axes"][0]
    function = getattr(keras_ops(), y.op)
    return function(context.tensor(y.inputs[0]), axis=axis, keepdims=y["keepdims"])


@EMITTERS.handles(*ir.ALONG_AN_AXIS, "flip")
def _along_an_axis(context: Context, y: IrValue) -> Any:
    axis = -1 if y["axis"] == y.rank - 1 else y["axis"]
    return getattr(keras_ops(), y.op)(context.tensor(y.inputs[0]), axis=axis)


@EMITTERS.handles("concatenate", "stack")
def _join(context: Context, y: IrValue) -> Any:
    return getattr(keras_ops(), y.op)(_tensors_and_arrays(context, y), axis=y["axis"])


@EMITTERS.handles("matmul")
def _matmul(context: Context, y: IrValue) -> Any:
    return keras_ops().matmul(*_tensors_and_arrays(context, y))


@EMITTERS.handles("einsum")
def _einsum(context: Context, y: IrValue) -> Any:
    return keras_ops().einsum(y["equation"], *_tensors_and_arrays(context, y))


@EMITTERS.handles("take")
def _take(context: Context, y: IrValue) -> Any:
    return keras_ops().take(*_tensors_and_arrays(context, y), axis=y["axis"])


@EMITTERS.handles("call")
def _call(context: Context, y: IrValue) -> Any:
    """Calls the node's own function. Only its first argument must be a tensor; see `ir.call`."""
    x, *others = y.inputs
    return y["function"](context.tensor(x), *map(context.operand, others))


@EMITTERS.handles("conv_by_tensor")
def _convolution(context: Context, y: IrValue) -> Any:
    function = windows.depthwise_convolution if y["is_depthwise"] else windows.convolution
    strides, rates = list(y["window"].strides), list(y["window"].rates)
    x, kernel = context.tensor(y.inputs[0]), context.operand(y.inputs[1])
    return function(x, kernel, strides=strides, padding=y["padding"], dilations=rates)


@EMITTERS.handles("transpose")
def _transpose(context: Context, y: IrValue) -> Any:
    """A Permute layer if the batch stays first, for floats or an input. Else `ops.transpose`."""
    x, axes = context.tensor(y.inputs[0]), y["axes"]
    keeps_the_batch = axes[0] == 0 and y.depends_on_inputs
    if keeps_the_batch and (y.is_float or y.inputs[0].op == "input"):
        return _layer("Permute", x, list(axes[1:]))  # It is not given the batch axis.
    return keras_ops().transpose(x, axes)


def _index_for_unit_axes(old: Shape, new: Shape) -> tuple[Any, ...]:
    """The index that turns one shape into another, if they differ only in axes of size 1.

    From (n, m, 1) to (n, 1, m), that is `[:, None, :, 0]`.
    """
    index: list[Any] = []
    remaining = list(old)
    for dim in new:
        while remaining and remaining[0] == 1 and dim != 1:
            remaining.pop(0)
            index.append(0)  # Drop an old axis of size 1.
        if remaining and remaining[0] == dim:
            remaining.pop(0)
            index.append(slice(None))  # Keep the axis.
        else:
            index.append(None)  # Add a new axis of size 1.
    return (*index, *[0] * len(remaining))  # Any old axes that are left have size 1.


def _as_flatten_or_permute(x: Any, y: IrValue) -> Any | None:
    """Calls one of these layers on `x`, if it does what the reshape `y` does to each sample."""
    old, new = y.inputs[0].shape, y.shape
    # Keras may have None for a size that is fixed in our graph. A Flatten would pass that on.
    is_known_to_keras = all(
        size is not None for size, dim in zip(x.shape, old) if isinstance(dim, int)
    )
    if len(new) == 2 and dims.is_fixed(old[1:]) and is_known_to_keras:
        return _layer("Flatten", x)
    if len(old) > 2:
        # For an image with one channel, moving that axis was simplified to this reshape.
        # At an input of the model: (N, 1, H, W) to (N, H, W, 1).
        if old[1] == 1 and y.inputs[0].op == "input" and new[1:] == (*old[2:], 1):
            return _layer("Permute", x, [*range(2, y.rank), 1])
        # At an output, which is what `graph.end` uses: (N, H, W, 1) to (N, 1, H, W).
        if old[-1] == 1 and y.graph.end in y.uses and new[1:] == (1, *old[1:-1]):
            return _layer("Permute", x, [y.rank - 1, *range(1, y.rank - 1)])
    return None


@EMITTERS.handles("reshape")
def _reshape(context: Context, y: IrValue) -> Any:
    """The plainest call for it: Flatten, Permute, an index, Reshape, or else `ops.reshape`."""
    x, old, new = context.tensor(y.inputs[0]), y.inputs[0].shape, y.shape
    keeps_the_batch = len(old) > 1 and len(new) > 1 and old[0] == new[0] and y.depends_on_inputs
    if keeps_the_batch and y.is_float and (result := _as_flatten_or_permute(x, y)) is not None:
        return result
    numbers = [dim if isinstance(dim, int) else -1 for dim in new]
    has_several_free = numbers.count(-1) > 1  # A plain reshape can leave only one size open.
    only_changes_unit_axes = ir.without_units(old) == ir.without_units(new)
    if only_changes_unit_axes and (has_several_free or y.rank == 0):
        return x[_index_for_unit_axes(old, new)]
    # A Reshape layer leaves the batch open, and one size more. For a tensor that is not of floats,
    # it is used only where that is needed.
    sample_shape = numbers[1:]
    if keeps_the_batch and sample_shape.count(-1) <= 1 and (y.is_float or has_several_free):
        return _layer("Reshape", x, sample_shape)
    if not has_several_free:
        return keras_ops().reshape(x, numbers)
    sizes = [context.size(dim) for dim in new]
    return rearranging.reshape(x, [_as_no_axis(size) for size in sizes])


def _as_no_axis(size: Any) -> Any:
    """The size, without the record of which axis it was read from.

    `rearranging.reshape` would take the size of any tensor's axis 0 for that of the batch.
    """
    if not isinstance(size, Size):
        return size
    return Size(NO_AXIS, make_ruler=size.make_ruler, make_number=size.make_number)


def _positions_of_slice(context: Context, y: IrValue, axis: int) -> Any:
    """A tensor with the indices that the `getitem` takes along this axis."""
    item = y["index"][axis]
    start = item.start or 0
    is_always_negative = dims.lowest(-start) > 0
    if is_always_negative:  # It counts from the end.
        start = y.inputs[0].shape[axis] + start
    indices = positions(context.size(y.shape[axis]))
    if item.step != 1:
        indices = indices * item.step
    if start != 0:
        indices = TENSORFLOW["add"](indices, context.size(start))
    return indices


@EMITTERS.handles("getitem")
def _getitem(context: Context, y: IrValue) -> Any:
    """Indexes the tensor. Keras takes only numbers in a slice, so a free bound needs a `take`."""
    x, index = context.operand(y.inputs[0]), list(y["index"])
    for axis, item in enumerate(index):
        if isinstance(item, slice) and not dims.is_fixed([item.start, item.stop]):
            x = keras_ops().take(x, _positions_of_slice(context, y, axis), axis=axis)
            index[axis] = slice(None)
        elif isinstance(item, slice) and item.step == 1:
            index[axis] = slice(item.start, item.stop)  # `2:5:1` is written `2:5`.
    while index and index[-1] == slice(None):  # `x[:, 0, :]` is written `x[:, 0]`.
        index.pop()
    return x[tuple(index)] if index else x


@EMITTERS.handles("pad")
def _pad(context: Context, y: IrValue) -> Any:
    x, widths = context.tensor(y.inputs[0]), y["widths"]
    spatial_rank = y.rank - 2  # The batch comes first and the channels last.
    pads_only_spatial_axes = 1 <= spatial_rank <= 3 and widths[0] == widths[-1] == (0, 0)
    if pads_only_spatial_axes and y.is_float and (y["mode"], y["value"]) == ("constant", 0):
        spatial_widths = widths[1:-1]
        padding = spatial_widths[0] if spatial_rank == 1 else spatial_widths
        return _layer(f"ZeroPadding{spatial_rank}D", x, padding)
    if y["mode"] in ("edge", "wrap"):  # Not every backend has these.
        for axis, (before, after) in enumerate(widths):
            x = _padded_by_slices(x, axis, before, after, y["mode"])
        return x
    return TENSORFLOW["pad"](x, widths, y["mode"], y["value"])


def _padded_by_slices(x: Any, axis: int, before: int, after: int, mode: str) -> Any:
    """Pads one axis: "edge" repeats the outermost entries, and "wrap" takes the other end's."""

    def cut(start: int | None, stop: int | None) -> Any:
        return x[(*[slice(None)] * axis, slice(start, stop))]

    if mode == "edge":
        parts = [cut(None, 1)] * before + [x] + [cut(-1, None)] * after
    else:
        tail, head = cut(-before, None), cut(None, after)
        parts = [x]
        if before:
            parts.insert(0, tail)
        if after:
            parts.append(head)
    return keras_ops().concatenate(parts, axis) if len(parts) > 1 else x


@EMITTERS.handles("tile")
def _tile(context: Context, y: IrValue) -> Any:
    return keras_ops().tile(context.tensor(y.inputs[0]), y["repeats"])


@EMITTERS.handles("arange")
def _arange(context: Context, y: IrValue) -> Any:
    return positions(context.size(y.shape[0]))


@EMITTERS.handles("broadcast_to")
def _broadcast_to(context: Context, y: IrValue) -> Any:
    """`zeros_like` or `ones_like` if there is a tensor of that shape, and otherwise a `tile`."""
    like, x = context.tensor_of_shape(y.shape), y.inputs[0]
    if like is not None and isinstance(y.number, int | float) and y.number in (0, 1):
        fill_like = keras_ops().ones_like if y.number else keras_ops().zeros_like
        return fill_like(like, y.dtype)
    repeats = [context.size(new) if old == 1 else 1 for old, new in zip(x.shape, y.shape)]
    has_free_size = any(isinstance(count, Size) for count in repeats)
    # A free size brings a tensor into the call, so `x` may then stay a constant array.
    return rearranging.tile(context.operand(x) if has_free_size else context.tensor(x), repeats)

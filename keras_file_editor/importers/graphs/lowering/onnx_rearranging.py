"""ONNX's operators that move elements, or make a tensor from sizes."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from ....model.trace import TracedOp
from ....ops.handlers import Handlers
from ....ops.operands import keras_ops
from ....ops.sizes import UnsupportedError
from ....tensors.tensor import dtype_name
from .. import ir
from ..control.lists import TensorList
from ..ir import IrValue, dims
from ..passes.indices import ramp_of
from ..rules import MissError
from .onnx_arguments import listed

HANDLERS = Handlers()
Parts = tuple[IrValue, ...]  # What ONNX calls a sequence. A list would be several outputs.


@HANDLERS.handles("Shape")
def _shape(op: TracedOp, x: IrValue) -> IrValue:
    sizes = x.shape[op.attributes.get("start") : op.attributes.get("end")]
    return x.graph.constant(np.array(sizes, object), "int64")


@HANDLERS.handles("Size")
def _size(op: TracedOp, x: IrValue) -> IrValue:
    return x.graph.constant(dims.product_of(x.shape), "int64")


@HANDLERS.handles("ConstantOfShape")
def _fill(op: TracedOp, shape: IrValue) -> IrValue:
    value = op.attributes.get("value", np.float32(0))
    return ir.full(shape.graph, ir.sizes_in(shape), value.item(), dtype_name(value.dtype))


@HANDLERS.handles("Range")
def _range(op: TracedOp, start: IrValue, stop: IrValue, step: IrValue) -> IrValue:
    return ir.counting(start, stop, step)


@HANDLERS.handles("Expand")
def _expand(op: TracedOp, x: IrValue, shape: IrValue) -> IrValue:
    return ir.broadcast_to(x, ir.sizes_in(shape))


@HANDLERS.handles("Tile")
def _tile(op: TracedOp, x: IrValue, repeats: IrValue) -> IrValue:
    return ir.tile(x, ir.sizes_in(repeats))


@HANDLERS.handles("Reshape")
def _reshape(op: TracedOp, x: IrValue, shape: IrValue) -> IrValue:
    """A size of 0 stands for the one that the axis had."""
    sizes, copies = enumerate(ir.sizes_in(shape)), not op.attributes.get("allowzero")
    return ir.reshape(x, [x.shape[axis] if copies and size == 0 else size for axis, size in sizes])


@HANDLERS.handles("Flatten")
def _flatten(op: TracedOp, x: IrValue) -> IrValue:
    axis = op.attributes.get("axis", 1)
    return ir.reshape(x, (dims.product_of(x.shape[:axis]), dims.product_of(x.shape[axis:])))


@HANDLERS.handles("Squeeze")
def _squeeze(op: TracedOp, x: IrValue, axes: IrValue | None = None) -> IrValue:
    return ir.squeeze(x, listed(op, "axes", axes) or None)


@HANDLERS.handles("Unsqueeze")
def _unsqueeze(op: TracedOp, x: IrValue, axes: IrValue | None = None) -> IrValue:
    return ir.expand_dims(x, *listed(op, "axes", axes))


@HANDLERS.handles("Transpose")
def _transpose(op: TracedOp, x: IrValue) -> IrValue:
    return ir.transpose(x, op.attributes.get("perm") or range(x.rank)[::-1])


@HANDLERS.handles("Concat")
def _concat(op: TracedOp, *parts: IrValue) -> IrValue:
    return ir.concatenate(*parts, axis=op.attributes["axis"])


@HANDLERS.handles("Split")
def _split(op: TracedOp, x: IrValue, given: IrValue | None = None) -> list[IrValue]:
    axis, count = op.attributes.get("axis", 0), len(op.dtypes)
    even = [*[(x.shape[axis] + count - 1) // count] * (count - 1), -1]
    return ir.split(x, listed(op, "split", given) or even, axis)


@HANDLERS.handles("Slice")
def _slice(op: TracedOp, x: IrValue, *given: IrValue | None) -> IrValue:
    keys = "starts", "ends", "axes", "steps"
    starts, ends, axes, steps = (listed(op, *each) for each in zip(keys, [*given, *[None] * 4]))
    index = [slice(None)] * x.rank
    for place, axis in enumerate(axes or range(len(starts))):
        start, step = starts[place], steps[place] if steps else 1
        if step < 0 and isinstance(start, int) and start < -1:
            # Going backwards from before the first entry, ONNX still takes that. NumPy does not.
            start = dims.maximum(x.shape[axis] + start, 0)
        index[axis] = slice(start, ends[place], step)
    return ir.getitem(x, index)


@HANDLERS.handles("Pad")
def _pad(
    op: TracedOp,
    x: IrValue,
    pads: IrValue | None = None,
    value: IrValue | None = None,
    axes: IrValue | None = None,
) -> IrValue:
    """ONNX lists the widths in front for all axes, and then all those at the end."""
    sizes, widths = listed(op, "pads", pads), [(0, 0)] * x.rank
    for place, axis in enumerate(listed(op, "axes", axes) or range(x.rank)):
        widths[axis] = sizes[place], sizes[place + len(sizes) // 2]
    number = value.array.item() if value and value.array.size else op.attributes.get("value", 0)
    return ir.pad(x, widths, op.attributes.get("mode", "constant"), number)


@HANDLERS.handles("Trilu")
def _triangle(op: TracedOp, x: IrValue, offset: IrValue | None = None) -> IrValue:
    test = "greater_equal" if op.attributes.get("upper", 1) else "less_equal"
    is_kept = ir.apply(test, ir.diagonal_offsets(x), ir.reshape(offset, ()) if offset else 0)
    if x.dtype == "bool":
        return ir.apply("logical_and", is_kept, x)
    return ir.where(is_kept, x, x.graph.constant(0, x.dtype))


# Indices


def _from_the_start(indices: IrValue, size: dims.Dim) -> IrValue:
    """An index below 0 counts from the end."""
    with contextlib.suppress(MissError):
        ramp = ramp_of(indices)
        if all(dims.lowest(each) >= 0 for each in (ramp.start, *ramp.steps.values())):
            return indices
    return ir.apply("mod", indices, size)


@HANDLERS.handles("Gather")
def _gather(op: TracedOp, x: IrValue, indices: IrValue) -> IrValue:
    return ir.take(x, indices, op.attributes.get("axis", 0))


@HANDLERS.handles("GatherElements")
def _gather_elements(op: TracedOp, x: IrValue, indices: IrValue) -> IrValue:
    axis = op.attributes.get("axis", 0)
    return ir.take_along_axis(x, _from_the_start(indices, x.shape[axis]), axis)


@HANDLERS.handles("GatherND")
def _gather_nd(op: TracedOp, x: IrValue, indices: IrValue) -> IrValue:
    count = op.attributes.get("batch_dims", 0)
    places = map(_from_the_start, ir.coordinates_in(indices), x.shape[count:])
    return ir.take_places(
        x, [*ir.batch_places(x.graph, x.shape[:count], indices.rank - 1), *places]
    )


@HANDLERS.handles("ScatterND")
def _scatter_nd(op: TracedOp, x: IrValue, indices: IrValue, updates: IrValue) -> IrValue:
    """PyTorch writes `x[:, :2] = y` like this."""
    if op.attributes.get("reduction", "none") != "none":
        raise UnsupportedError("it combines its updates with what was there")
    if all(each.is_constant for each in (x, indices, updates)):
        result = x.array.copy()
        result[tuple(np.moveaxis(indices.array, -1, 0))] = updates.array
        return x.graph.constant(result, x.dtype)
    places = [*map(_from_the_start, ir.coordinates_in(indices), x.shape)]
    flat, rest = places[0], x.shape[len(places) :]
    for size, place in zip(x.shape[1:], places[1:]):
        flat = ir.add(ir.multiply(flat, size), place)
    rows = ir.reshape(x, (-1, *rest))
    flat = ir.reshape(ir.broadcast_to(flat, indices.shape[:-1]), (-1, 1))
    operands = rows, flat, ir.reshape(updates, (-1, *rest))
    (updated,) = ir.call(keras_ops().scatter_update, *operands, result=(rows.shape, x.dtype))
    return ir.reshape(updated, x.shape)


@HANDLERS.handles("OneHot")
def _one_hot(op: TracedOp, indices: IrValue, depth: IrValue, values: IrValue) -> IrValue:
    (count,), indices = ir.sizes_in(depth), ir.cast(indices, "int32")
    indices = ir.where(ir.apply("less", indices, 0), ir.add(indices, count), indices)
    off, on = (values.graph.constant(each, values.dtype) for each in values.array)
    return ir.move_axis(ir.one_hot(indices, count, on, off), -1, op.attributes.get("axis", -1))


# Sequences of tensors, whose length no input decides


@HANDLERS.handles("SplitToSequence")
def _split_to_sequence(op: TracedOp, x: IrValue, given: IrValue | None = None) -> Parts:
    """`given` is the size of each part, or one size for all. Without it, each has a size of 1."""
    axis = op.attributes.get("axis", 0)
    sizes: list[Any] = ir.sizes_in(given) if given else [1]
    if not given or not given.rank:
        (count,) = dims.fixed([(x.shape[axis] + sizes[0] - 1) // sizes[0]])
        sizes = [*sizes * (count - 1), -1]
    parts = ir.split(x, sizes, axis)
    keeps_the_axis = given or op.attributes.get("keepdims", 1)
    return tuple(part if keeps_the_axis else ir.squeeze(part, [axis]) for part in parts)


@HANDLERS.handles("SequenceConstruct")
def _sequence(op: TracedOp, *parts: IrValue) -> Parts:
    return parts


@HANDLERS.handles("SequenceAt")
def _sequence_at(op: TracedOp, parts: Parts | TensorList, place: IrValue) -> IrValue:
    if isinstance(parts, TensorList):  # That is what a loop makes of a sequence.
        number = place.array.item()
        return parts.item(number + parts.length if ir.dims.lowest(number) < 0 else number)
    return parts[place.array.item()]


@HANDLERS.handles("ConcatFromSequence")
def _concat_sequence(op: TracedOp, parts: Parts | TensorList) -> IrValue:
    if isinstance(parts, TensorList):
        steps, axis = parts.as_tensor(), op.attributes["axis"]
        if op.attributes.get("new_axis"):
            return ir.move_axis(steps, 0, axis)
        axis %= steps.rank - 1
        moved = ir.move_axis(steps, 0, axis)
        before, (count, size), after = (
            moved.shape[:axis],
            moved.shape[axis : axis + 2],
            moved.shape[axis + 2 :],
        )
        return ir.reshape(moved, (*before, count * size, *after))
    join = ir.stack if op.attributes.get("new_axis") else ir.concatenate
    return join(*parts, axis=op.attributes["axis"])


@HANDLERS.handles("SequenceEmpty")
def _empty_sequence(op: TracedOp) -> Parts:
    return ()


@HANDLERS.handles("SequenceInsert")
def _sequence_with(
    op: TracedOp, parts: Parts | TensorList, part: IrValue, place: IrValue | None = None
) -> Parts | TensorList:
    if isinstance(parts, TensorList):
        if place:
            raise UnsupportedError("it inserts into the middle of a loop's list")
        return parts.appended(part)
    index = place.array.item() if place else len(parts)
    return (*parts[:index], part, *parts[index:])

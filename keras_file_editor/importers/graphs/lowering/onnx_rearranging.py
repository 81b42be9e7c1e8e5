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
from .onnx_arguments import list_argument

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
    """A size of 0 stands for the one that the axis had, unless `allowzero` is set."""
    sizes = ir.sizes_in(shape)
    if not op.attributes.get("allowzero"):
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    return ir.reshape(x, sizes)


@HANDLERS.handles("Flatten")
def _flatten(op: TracedOp, x: IrValue) -> IrValue:
    axis = op.attributes.get("axis", 1)
    return ir.reshape(x, (dims.product_of(x.shape[:axis]), dims.product_of(x.shape[axis:])))


@HANDLERS.handles("Squeeze")
def _squeeze(op: TracedOp, x: IrValue, axes: IrValue | None = None) -> IrValue:
    return ir.squeeze(x, list_argument(op, "axes", axes) or None)


@HANDLERS.handles("Unsqueeze")
def _unsqueeze(op: TracedOp, x: IrValue, axes: IrValue | None = None) -> IrValue:
    return ir.expand_dims(x, *list_argument(op, "axes", axes))


@HANDLERS.handles("Transpose")
def _transpose(op: TracedOp, x: IrValue) -> IrValue:
    reversed_axes = range(x.rank)[::-1]
    return ir.transpose(x, op.attributes.get("perm") or reversed_axes)


@HANDLERS.handles("Concat")
def _concat(op: TracedOp, *parts: IrValue) -> IrValue:
    return ir.concatenate(*parts, axis=op.attributes["axis"])


@HANDLERS.handles("Split")
def _split(op: TracedOp, x: IrValue, sizes: IrValue | None = None) -> list[IrValue]:
    """Without sizes, the parts are equal, except that the last one may be shorter."""
    axis = op.attributes.get("axis", 0)
    count = len(op.dtypes)  # One part for each output.
    part_size = (x.shape[axis] + count - 1) // count
    equal_sizes = [part_size] * (count - 1) + [-1]  # The -1 takes what is left.
    return ir.split(x, list_argument(op, "split", sizes) or equal_sizes, axis)


@HANDLERS.handles("Slice")
def _slice(op: TracedOp, x: IrValue, *given: IrValue | None) -> IrValue:
    """`given` has the starts, ends, axes and steps, of which the last ones may be missing."""
    names = "starts", "ends", "axes", "steps"
    inputs = dict(zip(names, given))
    starts, ends, axes, steps = (list_argument(op, name, inputs.get(name)) for name in names)
    index = [slice(None)] * x.rank
    for place, axis in enumerate(axes or range(len(starts))):
        start = starts[place]
        step = steps[place] if steps else 1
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
    sizes = list_argument(op, "pads", pads)
    half = len(sizes) // 2
    widths = [(0, 0)] * x.rank
    for place, axis in enumerate(list_argument(op, "axes", axes) or range(x.rank)):
        widths[axis] = sizes[place], sizes[half + place]
    # An empty tensor stands for a missing input. Older opsets have an attribute instead.
    fill = value.array.item() if value and value.array.size else op.attributes.get("value", 0)
    return ir.pad(x, widths, op.attributes.get("mode", "constant"), fill)


@HANDLERS.handles("Trilu")
def _triangle(op: TracedOp, x: IrValue, offset: IrValue | None = None) -> IrValue:
    """Keeps the upper or the lower triangle of each matrix, and sets the rest to zero."""
    test = "greater_equal" if op.attributes.get("upper", 1) else "less_equal"
    is_kept = ir.apply(test, ir.diagonal_offsets(x), ir.reshape(offset, ()) if offset else 0)
    if x.dtype == "bool":
        return ir.apply("logical_and", is_kept, x)
    return ir.where(is_kept, x, x.graph.constant(0, x.dtype))


# Indices


def _from_the_start(indices: IrValue, size: dims.Dim) -> IrValue:
    """The indices, with each negative one counted from the start: -1 becomes `size - 1`."""
    # Indices that only count up from 0 or more are left alone, so that a pass still knows them.
    with contextlib.suppress(MissError):  # `ramp_of` raises unless they rise evenly.
        ramp = ramp_of(indices)
        is_never_negative = all(dims.lowest(n) >= 0 for n in (ramp.start, *ramp.steps.values()))
        if is_never_negative:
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
    """With `batch_dims`, each sample has indices of its own."""
    batch_dims = op.attributes.get("batch_dims", 0)
    coordinates = ir.coordinates_in(indices)
    coordinate_rank = indices.rank - 1  # The last axis of the indices lists the coordinates.
    samples = ir.batch_places(x.graph, x.shape[:batch_dims], coordinate_rank)
    places = map(_from_the_start, coordinates, x.shape[batch_dims:])
    return ir.take_places(x, [*samples, *places])


def _with_rows_replaced(rows: Any, row_numbers: Any, new_rows: Any) -> Any:
    if new_rows.dtype != rows.dtype:  # Keras counts in int32, and TensorFlow wants one dtype here.
        new_rows = keras_ops().cast(new_rows, rows.dtype)
    return keras_ops().scatter_update(rows, row_numbers, new_rows)


@HANDLERS.handles("ScatterND")
def _scatter_nd(op: TracedOp, x: IrValue, indices: IrValue, updates: IrValue) -> IrValue:
    """`x`, with `updates` written at the indices. PyTorch exports `x[:, :2] = y` as this."""
    if op.attributes.get("reduction", "none") != "none":
        raise UnsupportedError("it combines its updates with what was there")
    if x.is_constant and indices.is_constant and updates.is_constant:
        result = x.array.copy()
        coordinates = tuple(np.moveaxis(indices.array, -1, 0))  # One array for each indexed axis.
        result[coordinates] = updates.array
        return x.graph.constant(result, x.dtype)
    # The indexed axes are flattened into one, so that each update replaces one row.
    places = list(map(_from_the_start, ir.coordinates_in(indices), x.shape))
    flat_index = ir.flat_index(places, x.shape)
    row_shape = x.shape[len(places) :]
    rows = ir.reshape(x, (-1, *row_shape))
    row_numbers = ir.reshape(ir.broadcast_to(flat_index, indices.shape[:-1]), (-1, 1))
    new_rows = ir.reshape(updates, (-1, *row_shape))
    (updated,) = ir.call(
        _with_rows_replaced, rows, row_numbers, new_rows, result=(rows.shape, x.dtype)
    )
    return ir.reshape(updated, x.shape)


@HANDLERS.handles("ScatterElements")
def _scatter_elements(op: TracedOp, x: IrValue, indices: IrValue, updates: IrValue) -> IrValue:
    """Writes each update to its own place, but along `axis` to the place that `indices` has.

    PyTorch undoes a sorting with that, and spreads the top k scores of a gate over all experts.
    """
    axis = op.attributes.get("axis", 0) % x.rank
    places = [
        indices if number == axis else ir.arange_along(x.graph, size, number, x.rank)
        for number, size in enumerate(indices.shape)
    ]
    columns = (ir.broadcast_to(ir.cast(each, "int32"), indices.shape) for each in places)
    return _scatter_nd(op, x, ir.stack(*columns, axis=x.rank), updates)


@HANDLERS.handles("OneHot")
def _one_hot(op: TracedOp, indices: IrValue, depth: IrValue, values: IrValue) -> IrValue:
    """A negative index counts from the end, and `values` is [off, on]."""
    (count,) = ir.sizes_in(depth)
    signed = ir.cast(indices, "int32")
    classes = ir.where(ir.apply("less", signed, 0), ir.add(signed, count), signed)
    off, on = (values.graph.constant(number, values.dtype) for number in values.array)
    return ir.move_axis(ir.one_hot(classes, count, on, off), -1, op.attributes.get("axis", -1))


# Sequences of tensors, whose length no input decides


@HANDLERS.handles("SplitToSequence")
def _split_to_sequence(op: TracedOp, x: IrValue, given: IrValue | None = None) -> Parts:
    """`given` is the size of each part, or one size for all. Without it, each has a size of 1."""
    axis = op.attributes.get("axis", 0)
    sizes: list[Any] = ir.sizes_in(given) if given else [1]
    if given is None or given.rank == 0:
        (part_size,) = sizes
        (count,) = dims.fixed([(x.shape[axis] + part_size - 1) // part_size])
        sizes = [part_size] * (count - 1) + [-1]  # The -1 takes what is left.
    parts = ir.split(x, sizes, axis)
    # ONNX ignores `keepdims` if sizes are given.
    keeps_the_axis = given is not None or op.attributes.get("keepdims", 1)
    return tuple(part if keeps_the_axis else ir.squeeze(part, [axis]) for part in parts)


@HANDLERS.handles("SequenceConstruct")
def _sequence(op: TracedOp, *parts: IrValue) -> Parts:
    return parts


@HANDLERS.handles("SequenceAt")
def _sequence_at(op: TracedOp, parts: Parts | TensorList, place: IrValue) -> IrValue:
    if isinstance(parts, TensorList):  # That is what a loop makes of a sequence.
        index = place.array.item()  # A number, or a formula in the loop's step.
        is_from_the_end = dims.lowest(index) < 0
        return parts.item(index + parts.length if is_from_the_end else index)
    return parts[place.array.item()]


@HANDLERS.handles("ConcatFromSequence")
def _concat_sequence(op: TracedOp, parts: Parts | TensorList) -> IrValue:
    """Concatenates the items of a sequence, or with `new_axis` stacks them."""
    stacks = op.attributes.get("new_axis")
    if not isinstance(parts, TensorList):
        join = ir.stack if stacks else ir.concatenate
        return join(*parts, axis=op.attributes["axis"])
    items, axis = parts.as_tensor(), op.attributes["axis"]
    if stacks:
        return ir.move_axis(items, 0, axis)
    # Move the items' axis in front of the one to join along, and merge the two.
    item_rank = items.rank - 1
    axis %= item_rank
    moved = ir.move_axis(items, 0, axis)
    count, size = moved.shape[axis : axis + 2]
    return ir.reshape(moved, (*moved.shape[:axis], count * size, *moved.shape[axis + 2 :]))


@HANDLERS.handles("SequenceEmpty")
def _empty_sequence(op: TracedOp) -> Parts:
    return ()


@HANDLERS.handles("SequenceInsert")
def _sequence_with(
    op: TracedOp, parts: Parts | TensorList, part: IrValue, place: IrValue | None = None
) -> Parts | TensorList:
    """The sequence with `part` inserted at `place`, or by default at the end."""
    if isinstance(parts, TensorList):
        if place is not None:
            raise UnsupportedError("it inserts into the middle of a loop's list")
        return parts.appended(part)
    index = place.array.item() if place else len(parts)
    return (*parts[:index], part, *parts[index:])

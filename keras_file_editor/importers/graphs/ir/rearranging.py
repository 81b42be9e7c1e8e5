"""The operations that move elements, and compute nothing.

Each function gives the operation's result, with its shape. On constants and sizes it gives a
constant, and on a weight it gives that weight with one more step in its recipe.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....base import limits
from ....model.trace import TracedWeight
from ....ops.sizes import UnsupportedError
from ....tensors import recipes
from . import dims
from .dims import Dim, Formula, Shape
from .graph import LARGEST_CONSTANT, IrGraph, IrValue

_FAR = 2**30  # An exporter writes the largest whole number for "to the end".


def without_units(shape: Shape) -> Shape:
    """The shape without its axes of size 1."""
    return tuple(dim for dim in shape if dim != 1)


def inverse(axes: Sequence[int]) -> tuple[int, ...]:
    """The axes of the transpose that undoes a transpose by `axes`."""
    return tuple(np.argsort(axes).tolist())


def _has_an_array(x: IrValue) -> bool:
    """Whether `x.array` can be read now: `x` is a constant, sizes, or a constant weight."""
    return x.known is not None or x.is_constant


def _rearranged(
    op: str,
    x: IrValue,
    result_shape: Shape,
    on_array: Callable[[np.ndarray], Any],
    on_recipe: Callable[[Any], Any] | None,
    /,
    **attributes: Any,
) -> IrValue:
    """Applies `op` to `x`. A constant is rearranged at once, and anything else gets a node.

    Args:
        on_array: Does the operation to the elements of a constant.
        on_recipe: Does it to the recipe of a weight. None if no recipe can.
    """
    is_fixed = dims.is_fixed(result_shape)
    weight = x.weight.rewritten(on_recipe) if x.weight and on_recipe and is_fixed else None
    if weight and weight.is_constant:
        return x.graph.weight(weight)
    if x.op == "broadcast_to" and x.number is not None:  # One number fills it, in any arrangement.
        return full(x.graph, result_shape, x.number, x.dtype)
    slices = attributes.get("index", ())  # Only a `getitem` has any.
    is_foldable = is_fixed and dims.is_fixed(_bounds_in(slices))
    if is_foldable and _has_an_array(x):
        return x.graph.constant(on_array(x.array), x.dtype)
    result = x.graph.add(op, [x], result_shape, x.dtype, **attributes)
    # A variable keeps its node. The result carries the rearranged weight, for a layer to own.
    result.weight = weight
    return result


def _bounds_in(index: Sequence[slice]) -> list[Any]:
    return [bound for item in index for bound in (item.start, item.stop)]


def transpose(x: IrValue, axes: Sequence[int]) -> IrValue:
    """Permutes the axes. Two transposes become one, and moving only axes of size 1 is a reshape."""
    axes = tuple(axis % x.rank for axis in axes)
    if sorted(axes) != list(range(x.rank)):
        raise UnsupportedError(f"its axes {axes} are not those of a tensor with {x.rank}")
    if x.op == "transpose":
        return transpose(x.inputs[0], [x["axes"][axis] for axis in axes])
    shape = tuple(x.shape[axis] for axis in axes)
    wide_axes = [axis for axis in axes if x.shape[axis] != 1]
    if wide_axes == sorted(wide_axes):
        return reshape(x, shape)
    step = functools.partial(recipes.Transposed, axes=axes)
    return _rearranged("transpose", x, shape, lambda a: a.transpose(axes), step, axes=axes)


def swap_last_axes(x: IrValue) -> IrValue:
    return transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def move_axis(x: IrValue, source: int, destination: int) -> IrValue:
    axes = [axis for axis in range(x.rank) if axis != source % x.rank]
    axes.insert(destination % x.rank, source % x.rank)
    return transpose(x, axes)


def _with_rest_filled_in(old: Shape, new: Sequence[Dim]) -> Shape:
    """The new shape, with its -1 worked out: (batch, 4, 6) to (batch, -1, 3) is (batch, 8, 3)."""
    if -1 not in new:
        return tuple(new)
    # Sizes that both shapes have cancel first, since dividing formulas is not always exact.
    remaining, divisors = list(old), []
    for dim in new:
        if dim == -1:
            continue
        if dim in remaining:
            remaining.remove(dim)
        else:
            divisors.append(dim)
    rest = dims.product_of(remaining) // dims.product_of(divisors)
    return tuple(rest if dim == -1 else dim for dim in new)


def reshape(x: IrValue, shape: Sequence[Dim]) -> IrValue:
    """Gives `x` this shape, in which one size may be -1. Two reshapes in a row become one."""
    shape = _with_rest_filled_in(x.shape, shape)
    if dims.is_fixed([*shape, *x.shape]) and dims.product_of(shape) != dims.product_of(x.shape):
        raise UnsupportedError(f"it reshapes {x.shape} to {shape}")
    if shape == x.shape:
        return x
    if x.op == "reshape":
        return reshape(x.inputs[0], shape)

    def step(recipe: recipes.Recipe) -> recipes.Recipe:
        return recipes.Reshaped(recipe, dims.fixed(shape))

    return _rearranged("reshape", x, shape, lambda a: a.reshape(shape), step, shape=shape)


def expand_dims(x: IrValue, *axes: int) -> IrValue:
    """Adds axes of size 1 at these places of the result: 0 and 2 turn (5,) into (1, 5, 1)."""
    shape = list(x.shape)
    for axis in sorted(axis % (x.rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return reshape(x, shape)


def squeeze(x: IrValue, axes: Sequence[int] | None = None) -> IrValue:
    """Drops these axes, or by default all whose size is fixed at 1.

    By default a free size stays, though it may be 1. The check of the model shows if that matters.
    """
    if axes is None:
        return reshape(x, without_units(x.shape))
    dropped = {axis % x.rank for axis in axes}
    return reshape(x, [dim for axis, dim in enumerate(x.shape) if axis not in dropped])


def with_rank(x: IrValue, rank: int) -> IrValue:
    """Adds axes of size 1 in front, as broadcasting does, until `x` has this rank."""
    return reshape(x, (*[1] * (rank - x.rank), *x.shape))


def broadcast_shapes(graph: IrGraph, *shapes: Shape) -> Shape:
    """The shape that these broadcast to. They line up at their ends, and a size of 1 gives way."""
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, dim in enumerate(shape, start=rank - len(shape)):
            if dim != 1:
                result[axis] = dim if result[axis] == 1 else graph.same_size(result[axis], dim)
    return tuple(result)


def broadcast_to(x: IrValue, shape: Sequence[Dim]) -> IrValue:
    """Broadcasts `x` and `shape` together. Two broadcasts in a row become one."""
    shape = broadcast_shapes(x.graph, tuple(shape), x.shape)
    source = x.inputs[0] if x.op == "broadcast_to" else x
    source = with_rank(source, len(shape))
    if shape == source.shape:
        return source
    limits.check_tensor(shape)
    if source.known is not None and dims.is_fixed(shape):
        sizes = dims.fixed(shape)
        if math.prod(sizes) <= LARGEST_CONSTANT:  # A larger one would be saved as a weight.
            return x.graph.constant(np.broadcast_to(source.known, sizes), source.dtype)
    return x.graph.add("broadcast_to", [source], shape, source.dtype, shape=shape)


def full(graph: IrGraph, shape: Sequence[Dim], number: Any, dtype: str) -> IrValue:
    return broadcast_to(graph.constant(number, dtype), shape)


def _simplest_bound(bound: Dim | None, size: Dim, at_the_end: int | None) -> Dim | None:
    """A bound of a slice as a plain number where it can be one, such as -1 for `size - 1`.

    The bound `size` itself gives `at_the_end`. A formula that is always negative is counted from
    the start instead: `-n` gives `size - n`.
    """
    if not isinstance(bound, Formula):
        return bound
    from_the_end = bound - size
    if isinstance(from_the_end, int):
        return from_the_end if from_the_end < 0 else at_the_end
    is_negative = dims.lowest(-bound) > 0
    return size + bound if is_negative else bound


def _length_of_slice(start: Dim, stop: Dim | None, step: int, size: Dim) -> Dim:
    """How many of `size` elements a slice takes. A negative number counts from the end."""
    begin: Dim = start
    if isinstance(start, int) and start < 0:
        begin = size - dims.minimum(size, -start)
    if stop is None:
        end = size
    elif isinstance(stop, int) and stop < 0:
        end = size + stop
    else:
        end = dims.minimum(stop, size)
    return (end - begin + step - 1) // step  # It is rounded up.


def _simplest_slice(item: slice, size: Dim) -> tuple[slice, Dim]:
    """Returns (the slice in its simplest form, its length). Its step must not be negative.

    A bound at either end of the axis becomes None: `0:size` gives `slice(None, None, 1)`.
    """
    step = item.step or 1
    start = _simplest_bound(item.start, size, at_the_end=_FAR) or 0
    stop = _simplest_bound(item.stop, size, at_the_end=None)
    if isinstance(size, int) and isinstance(start, int) and not isinstance(stop, Formula):
        taken = range(size)[start:stop:step]  # All are plain numbers, so Python can work it out.
        stop = taken.stop if taken.stop < size else None
        return slice(taken.start or None, stop, step), len(taken)
    if isinstance(stop, int) and stop >= _FAR:
        stop = None
    if isinstance(start, int) and start <= -_FAR:
        start = 0
    return slice(start or None, stop, step), _length_of_slice(start, stop, step, size)


def _backwards(item: slice, size: Dim) -> slice:
    """For a slice with a negative step, the slice that takes the same from the flipped axis."""

    def mirrored(bound: Any) -> Any:
        if isinstance(bound, Formula):
            return size - 1 - bound
        # Index i from one end is -1 - i from the other, so a plain number needs no size.
        return None if bound is None else -1 - bound

    return slice(mirrored(item.start), mirrored(item.stop), -item.step)


def _note_a_bound_that_may_wrap(x: IrValue, item: slice, size: Dim) -> None:
    """`x[len(x) - 3 :]` becomes `x[-3:]`. For two steps the first is `x[-1:]`, and so differs."""
    for bound in (each for each in (item.start, item.stop) if isinstance(each, Formula)):
        steps = size - bound
        if isinstance(steps, int) and steps > 2 and dims.lowest(bound) < 0:
            x.graph.notes.append(
                f"A slice has the bound `size - {steps}`. For a size below {steps}, that was "
                "negative, and the source counted it from the end. The model takes it for 0."
            )


def getitem(x: IrValue, index: Sequence[slice]) -> IrValue:
    """`x[index]`, with one slice for each of the leading axes. A bound may be a size."""
    slices = list(index) + [slice(None)] * (x.rank - len(index))
    for axis, item in enumerate(slices):
        if (item.step or 1) < 0:
            x = flip(x, axis)
            slices[axis] = _backwards(item, x.shape[axis])
        else:
            _note_a_bound_that_may_wrap(x, item, x.shape[axis])
    simplified = [_simplest_slice(item, size) for item, size in zip(slices, x.shape)]
    simplest = tuple(item for item, _ in simplified)
    shape: tuple[Any, ...] = tuple(length for _, length in simplified)
    cut_axes = [axis for axis, item in enumerate(simplest) if item != slice(None, None, 1)]
    if not cut_axes:
        return x

    def sliced(recipe: Any) -> Any:
        for axis in cut_axes:
            start = simplest[axis].start or 0
            recipe = recipes.Sliced(recipe, axis, start, start + shape[axis])
        return recipe

    # A recipe can only cut out consecutive elements, between fixed bounds.
    is_consecutive = all(item.step == 1 for item in simplest)
    on_recipe = sliced if is_consecutive and dims.is_fixed(_bounds_in(simplest)) else None
    return _rearranged("getitem", x, shape, lambda a: a[simplest], on_recipe, index=simplest)


def slice_along(x: IrValue, axis: int, start: Dim | None, stop: Dim | None) -> IrValue:
    return getitem(x, [*[slice(None)] * (axis % x.rank), slice(start, stop)])


def entry(x: IrValue, axis: int, place: Dim) -> IrValue:
    """Takes one place along the axis, and keeps that axis with a size of 1."""
    axis %= x.rank
    is_first_or_last = place in (0, -1)  # Even a free axis is certain to have these.
    if dims.is_fixed([x.shape[axis], place]) or is_first_or_last:
        stop = None if place == -1 else place + 1
        return slice_along(x, axis, place, stop)
    start = _simplest_bound(place, x.shape[axis], at_the_end=_FAR) or 0
    if isinstance(start, Formula):
        return take(x, x.graph.constant([start]), axis)
    # `getitem` cannot know that a free axis is long enough, so it would not give a size of 1.
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    index = [slice(None, None, 1)] * x.rank
    index[axis] = slice(start, None if start == -1 else start + 1, 1)
    return x.graph.add("getitem", [x], shape, x.dtype, index=tuple(index))


def split(x: IrValue, sizes: Sequence[Dim], axis: int) -> list[IrValue]:
    """Cuts `x` into parts of these sizes along the axis. A size of -1 takes what is left."""
    rest = x.shape[axis] - sum(size for size in sizes if size != -1)
    parts: list[IrValue] = []
    start: Dim = 0
    for number, size in enumerate(sizes):
        stop = start + (rest if size == -1 else size)
        is_last = number == len(sizes) - 1
        parts.append(slice_along(x, axis, start, None if is_last else stop))
        start = stop
    return parts


def source_axis(y: IrValue, axis: int) -> int | None:
    """Where an axis was before a transpose, or before a reshape that only moves axes of size 1.

    None if another operation made `y`, or if the reshape's axis has a size of 1 itself.
    """
    if y.op == "transpose":
        return int(y["axes"][axis])
    if y.op != "reshape" or y.shape[axis] == 1:
        return None
    old_shape = y.inputs[0].shape
    if without_units(old_shape) != without_units(y.shape):
        return None
    # The axes whose size is not 1 keep their order: the third of them is still the third.
    old_wide_axes = [place for place, dim in enumerate(old_shape) if dim != 1]
    wide_axes_before = len(without_units(y.shape[:axis]))
    return old_wide_axes[wide_axes_before]


def flip(x: IrValue, axis: int) -> IrValue:
    """Reverses the axis. The flip goes ahead of whatever only moves axes, so that two cancel."""
    axis %= x.rank
    if x.shape[axis] == 1:
        return x
    if x.op == "flip" and x["axis"] == axis:
        return x.inputs[0]
    old_axis = source_axis(x, axis) if x.depends_on_inputs else None
    if old_axis is not None:  # `x` is a transpose or a reshape, which is repeated after the flip.
        flipped = flip(x.inputs[0], old_axis)
        return transpose(flipped, x["axes"]) if x.op == "transpose" else reshape(flipped, x.shape)
    return _rearranged("flip", x, x.shape, lambda a: np.flip(a, axis), None, axis=axis)


def joined_weight(weights: Sequence[TracedWeight], axis: int) -> TracedWeight:
    """The weights, concatenated. The result has the first one's path, and trains if that does."""
    return weights[0].rewritten(
        lambda *parts: recipes.Concatenated(list(parts), axis), *weights[1:]
    )


def common_dtype(operands: Sequence[IrValue]) -> str:
    """The dtype of the first operand whose elements are not known, or else of the very first."""
    return next((x.dtype for x in operands if x.known is None), operands[0].dtype)


def _concatenated_shape(parts: Sequence[IrValue], axis: int) -> Shape:
    shape = []
    for number, sizes in enumerate(zip(*(part.shape for part in parts), strict=True)):
        if number == axis:
            shape.append(sum(sizes))
        else:
            shape.append(functools.reduce(parts[0].graph.same_size, sizes))
    return tuple(shape)


def concatenate(*parts: IrValue, axis: int) -> IrValue:
    """Joins those parts that are not empty. Constants give a constant, and slices of one weight
    give a weight.
    """
    filled_parts = tuple(part for part in parts if 0 not in part.shape)
    parts = filled_parts or parts[:1]  # If all are empty, the first stands for the result.
    if len(parts) == 1:
        return parts[0]
    graph = parts[0].graph
    axis %= parts[0].rank
    shape = _concatenated_shape(parts, axis)
    limits.check_tensor(shape)
    weights = [part.weight for part in parts if part.weight]
    are_all_weights = len(weights) == len(parts)
    if are_all_weights and all(weight.is_constant for weight in weights):
        return graph.weight(joined_weight(weights, axis))
    if all(map(_has_an_array, parts)):
        return graph.constant(np.concatenate([part.array for part in parts], axis), parts[0].dtype)
    result = graph.add("concatenate", parts, shape, common_dtype(parts), axis=axis)
    are_of_one_weight = are_all_weights and len({weight.path for weight in weights}) == 1
    result.weight = joined_weight(weights, axis) if are_of_one_weight else None
    return result


def stack(*parts: IrValue, axis: int) -> IrValue:
    return concatenate(*(expand_dims(part, axis) for part in parts), axis=axis)


def _start_of_count(x: IrValue) -> int | None:
    """`n`, if the elements are n, n + 1, n + 2 and so on."""
    if x.op == "reshape":
        return _start_of_count(x.inputs[0])
    if x.op == "add":
        count, shift = x.inputs
        if shift.rank == 0 and isinstance(shift.number, int):
            start = _start_of_count(count)
            return None if start is None else start + shift.number
    return 0 if x.op == "arange" else None


def take(x: IrValue, indices: IrValue, axis: int) -> IrValue:
    """As `np.take`. With constant indices, the result may be a constant or a slice.

    Rows of a weight stay a `take`, which a pattern turns into an Embedding.
    """
    axis %= x.rank
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    is_an_embedding = x.weight is not None and x.rank == 2 and axis == 0 and indices.rank > 0
    if indices.is_constant and not is_an_embedding:
        if _has_an_array(x):
            limits.check_tensor(shape)
            return x.graph.constant(np.take(x.array, indices.array, axis), x.dtype)
        if indices.array.size == 1:
            return reshape(entry(x, axis, indices.number), shape)
    if x.number is not None:  # All its elements are the same.
        return full(x.graph, shape, x.number, x.dtype)
    if indices.op == "arange" and shape == x.shape:  # It takes every element, in order.
        return x
    # `range(start, stop)[index]` is `start + index`, unless the index may count from the end.
    index = indices.number
    is_a_vector = without_units(x.shape) == (x.shape[axis],)  # All its other axes have size 1.
    if is_a_vector and isinstance(index, Formula) and dims.lowest(index) >= 0:
        start = _start_of_count(x)
        if start is not None:
            return full(x.graph, shape, index + start, x.dtype)
    return x.graph.add("take", [x, indices], shape, x.dtype, axis=axis)


def _padded_by_free_widths(
    x: IrValue, widths: Sequence[Sequence[Dim]], padded_shape: Shape, value: Any
) -> IrValue:
    """Pads with `value`, axis by axis, where a width is a formula. A `pad` takes only numbers."""
    for axis, (before, after) in enumerate(widths):
        most_after = -dims.lowest(-after)  # An upper bound of `after`, or infinity.
        if before == 0 and 0 < most_after < math.inf:
            # As when audio is padded to whole frames: pad by the most that it can be, then cut.
            widest = [(0, 0)] * x.rank
            widest[axis] = (0, int(most_after))
            x = slice_along(pad(x, widest, value=value), axis, 0, padded_shape[axis])
        else:
            front, back = (
                full(x.graph, (*x.shape[:axis], width, *x.shape[axis + 1 :]), value, x.dtype)
                for width in (before, after)
            )
            x = concatenate(front, x, back, axis=axis)
    return x


def pad(
    x: IrValue, widths: Sequence[Sequence[Dim]], mode: str = "constant", value: Any = 0
) -> IrValue:
    """Pads each axis by its (before, after). A negative width cuts off. `mode` is as in NumPy."""
    all_widths = [width for pair in widths for width in pair]
    are_fixed = dims.is_fixed(all_widths)
    if are_fixed and any(width < 0 for width in dims.fixed(all_widths)):
        numbers = [dims.fixed(pair) for pair in widths]
        # The widths (-1, -2) cut `[1:-2]`, and (3, 0) cut `[0:None]`, which is nothing.
        cuts = [slice(max(-before, 0), min(after, 0) or None) for before, after in numbers]
        positive_widths = np.maximum(numbers, 0).tolist()
        return pad(getitem(x, cuts), positive_widths, mode, value)
    if all(width == 0 for width in all_widths):
        return x
    pairs = tuple(map(tuple, widths))
    shape = tuple(dim + before + after for dim, (before, after) in zip(x.shape, pairs, strict=True))
    limits.check_tensor(shape)
    if not are_fixed:
        if mode != "constant":
            raise UnsupportedError("it mirrors its edges by a width that only a run will tell")
        return _padded_by_free_widths(x, pairs, shape, value)
    if _has_an_array(x):
        options = {"constant_values": value} if mode == "constant" else {}
        return x.graph.constant(np.pad(x.array, pairs, mode, **options), x.dtype)  # type: ignore[call-overload]
    return x.graph.add("pad", [x], shape, x.dtype, widths=pairs, mode=mode, value=value)


def tile(x: IrValue, repeats: Sequence[Dim]) -> IrValue:
    """As `np.tile`, but a number of repeats may be a free size, such as the batch's."""
    x = with_rank(x, len(repeats))
    pairs = list(zip(x.shape, repeats, strict=True))
    # Repeating an axis of size 1 is only a broadcast, so those axes come first.
    x = broadcast_to(x, [count if dim == 1 else dim for dim, count in pairs])
    counts = tuple(1 if dim == 1 else count for dim, count in pairs)
    if all(count == 1 for count in counts):
        return x
    shape = tuple(dim * count for dim, count in zip(x.shape, counts))
    limits.check_tensor(shape)
    if not dims.is_fixed(counts):
        # With the repeats (m, n): (a, b) -> (1, a, 1, b) -> (m, a, n, b) -> (m * a, n * b).
        apart = expand_dims(x, *range(0, 2 * x.rank, 2))
        wanted = [size for pair in zip(counts, x.shape) for size in pair]
        return reshape(broadcast_to(apart, wanted), shape)
    if x.known is not None:
        return x.graph.constant(np.tile(x.known, dims.fixed(counts)), x.dtype)
    return x.graph.add("tile", [x], shape, x.dtype, repeats=counts)


def arange(graph: IrGraph, count: Dim) -> IrValue:
    if isinstance(count, int):
        limits.check_tensor((count,))
        return graph.constant(np.arange(count), "int32")
    return graph.add("arange", [graph.constant(count)], (count,), "int32")


def arange_along(graph: IrGraph, count: Dim, axis: int, rank: int) -> IrValue:
    """`range(count)` along one axis. For axis 1 and rank 3, its shape is (1, count, 1)."""
    shape = [count if number == axis % rank else 1 for number in range(rank)]
    return reshape(arange(graph, count), shape)


def shape_of(x: IrValue) -> IrValue:
    return x.graph.constant(np.array(x.shape, object), "int32")


def sizes_in(value: IrValue) -> list[Any]:
    """The elements of a vector that no input's values decide, such as a shape or a list of axes."""
    return [
        size if isinstance(size, Formula) else math.trunc(size)
        for size in value.array.ravel().tolist()
    ]


def is_zero(x: IrValue) -> bool:
    """Whether `x` is certain to be all zeros: a constant of zeros, perhaps rearranged."""
    while x.op in ("broadcast_to", "getitem", "reshape", "tile", "transpose"):
        x = x.inputs[0]
    return x.is_constant and not np.any(x.array)

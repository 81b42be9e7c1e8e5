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
    return tuple(dim for dim in shape if dim != 1)


def inverse(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(np.argsort(axes).tolist())


def _rearranged(
    op: str,
    x: IrValue,
    result_shape: Shape,
    fold: Callable[[np.ndarray], Any],
    step: Callable[[Any], Any] | None,
    /,
    **attributes: Any,
) -> IrValue:
    """`fold` does it to an array, and `step` to a recipe."""
    is_fixed = dims.is_fixed(result_shape)
    weight = x.weight.rewritten(step) if x.weight and step and is_fixed else None
    if weight and weight.is_constant:
        return x.graph.weight(weight)
    if x.op == "broadcast_to" and x.number is not None:
        return full(x.graph, result_shape, x.number, x.dtype)
    is_foldable = is_fixed and dims.is_fixed(_bounds_in(attributes.get("index", ())))
    if is_foldable and (x.known is not None or x.is_constant):
        return x.graph.constant(fold(x.array), x.dtype)
    result = x.graph.add(op, [x], result_shape, x.dtype, **attributes)
    result.weight = weight
    return result


def _bounds_in(index: Sequence[slice]) -> list[Any]:
    return [bound for item in index for bound in (item.start, item.stop)]


def transpose(x: IrValue, axes: Sequence[int]) -> IrValue:
    """Two in a row become one, and one that moves only axes of size 1 is a reshape."""
    axes = tuple(axis % x.rank for axis in axes)
    if sorted(axes) != list(range(x.rank)):
        raise UnsupportedError(f"its axes {axes} are not those of a tensor with {x.rank}")
    if x.op == "transpose":
        return transpose(x.inputs[0], [x["axes"][axis] for axis in axes])
    shape = tuple(x.shape[axis] for axis in axes)
    moved = [axis for axis in axes if x.shape[axis] != 1]
    if moved == sorted(moved):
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
    """A size of -1 takes what the others leave."""
    if -1 not in new:
        return tuple(new)
    remaining, divisors = list(old), []
    for dim in (dim for dim in new if dim != -1):
        if dim in remaining:
            remaining.remove(dim)
        else:
            divisors.append(dim)
    rest = dims.product_of(remaining) // dims.product_of(divisors)
    return tuple(rest if dim == -1 else dim for dim in new)


def reshape(x: IrValue, shape: Sequence[Dim]) -> IrValue:
    """One size may be -1. Two reshapes in a row become one."""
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
    """Without axes, those go that are fixed at 1. A run shows if keeping a free one matters."""
    if axes is None:
        return reshape(x, without_units(x.shape))
    dropped = {axis % x.rank for axis in axes}
    return reshape(x, [dim for axis, dim in enumerate(x.shape) if axis not in dropped])


def with_rank(x: IrValue, rank: int) -> IrValue:
    """With axes of size 1 in front, as broadcasting adds them."""
    return reshape(x, (*[1] * (rank - x.rank), *x.shape))


def broadcast_shapes(graph: IrGraph, *shapes: Shape) -> Shape:
    """The shapes line up at their ends, and a size of 1 gives way to any other."""
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, dim in enumerate(shape, rank - len(shape)):
            if dim != 1:
                result[axis] = dim if result[axis] == 1 else graph.same_size(result[axis], dim)
    return tuple(result)


def broadcast_to(x: IrValue, shape: Sequence[Dim]) -> IrValue:
    shape = broadcast_shapes(x.graph, tuple(shape), x.shape)
    x = with_rank(x.inputs[0] if x.op == "broadcast_to" else x, len(shape))
    if shape == x.shape:
        return x
    limits.check_tensor(shape)
    if (
        x.known is not None
        and dims.is_fixed(shape)
        and math.prod(dims.fixed(shape)) <= LARGEST_CONSTANT
    ):
        return x.graph.constant(np.broadcast_to(x.known, dims.fixed(shape)), x.dtype)
    return x.graph.add("broadcast_to", [x], shape, x.dtype, shape=shape)


def full(graph: IrGraph, shape: Sequence[Dim], number: Any, dtype: str) -> IrValue:
    return broadcast_to(graph.constant(number, dtype), shape)


def _bound(bound: Dim | None, size: Dim, at_the_end: int | None) -> Dim | None:
    """A bound of a slice as a plain number where it can be one, such as -1 for `size - 1`.

    `at_the_end` is what stands for the end of the axis.
    """
    if not isinstance(bound, Formula):
        return bound
    from_the_end = bound - size
    if isinstance(from_the_end, int):
        return from_the_end if from_the_end < 0 else at_the_end
    return size + bound if dims.lowest(-bound) > 0 else bound


def _simplest_slice(item: slice, size: Dim) -> tuple[slice, Dim]:
    """(a slice with a step above 0 in its simplest form, its length)"""
    step = item.step or 1
    start, stop = _bound(item.start, size, _FAR) or 0, _bound(item.stop, size, None)
    if isinstance(size, int) and isinstance(start, int) and not isinstance(stop, Formula):
        taken = range(size)[start:stop:step]
        stop = taken.stop if taken.stop < size else None
        return slice(taken.start or None, stop, step), len(taken)
    if isinstance(stop, int) and stop >= _FAR:
        stop = None
    if isinstance(start, int) and start <= -_FAR:
        start = 0
    first: Dim = start
    if isinstance(start, int) and start < 0:
        first = size - dims.minimum(size, -start)
    if stop is None:
        end = size
    elif isinstance(stop, int) and stop < 0:
        end = size + stop
    else:
        end = dims.minimum(stop, size)
    return slice(start or None, stop, step), (end - first + step - 1) // step


def _backwards(item: slice, size: Dim) -> slice:
    """What `item`, whose step is negative, takes of the axis once that is flipped."""

    def mirrored(bound: Any) -> Any:
        if isinstance(bound, Formula):
            return size - 1 - bound
        # Index i from one end is -1 - i from the other, so a plain number needs no size.
        return None if bound is None else -1 - bound

    return slice(mirrored(item.start), mirrored(item.stop), -item.step)


def getitem(x: IrValue, index: Sequence[slice]) -> IrValue:
    """One slice for each axis. A bound may be a size."""
    index = [*index, *[slice(None)] * (x.rank - len(index))]
    for axis, item in enumerate(index):
        if (item.step or 1) < 0:
            x, index[axis] = flip(x, axis), _backwards(item, x.shape[axis])
    simplest, shape = zip(*map(_simplest_slice, index, x.shape)) if index else ((), ())
    cut = [axis for axis, item in enumerate(simplest) if item != slice(None, None, 1)]
    if not cut:
        return x

    def step(recipe: Any) -> Any:
        for axis in cut:
            start = simplest[axis].start or 0
            recipe = recipes.Sliced(recipe, axis, start, start + shape[axis])
        return recipe

    is_plain = all(item.step == 1 for item in simplest) and dims.is_fixed(_bounds_in(simplest))
    return _rearranged(
        "getitem", x, shape, lambda a: a[simplest], step if is_plain else None, index=simplest
    )


def slice_along(x: IrValue, axis: int, start: Dim | None, stop: Dim | None) -> IrValue:
    return getitem(x, [*[slice(None)] * (axis % x.rank), slice(start, stop)])


def entry(x: IrValue, axis: int, place: Dim) -> IrValue:
    """`x[:, place]` for the axis 1, but with that axis kept."""
    axis %= x.rank
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    if dims.is_fixed([x.shape[axis], place]) or place in (0, -1):
        return slice_along(x, axis, place, place + 1 or None)
    place = _bound(place, x.shape[axis], _FAR) or 0
    if isinstance(place, Formula):
        return take(x, x.graph.constant([place]), axis)
    index = [slice(None, None, 1)] * x.rank
    index[axis] = slice(place, place + 1 or None, 1)
    return x.graph.add("getitem", [x], shape, x.dtype, index=tuple(index))


def split(x: IrValue, sizes: Sequence[Dim], axis: int) -> list[IrValue]:
    """One of the sizes may be -1."""
    rest = x.shape[axis] - sum(size for size in sizes if size != -1)
    parts: list[IrValue] = []
    start: Dim = 0
    for number, size in enumerate(sizes, 1):
        stop = start + (rest if size == -1 else size)
        parts.append(slice_along(x, axis, start, None if number == len(sizes) else stop))
        start = stop
    return parts


def source_axis(y: IrValue, axis: int) -> int | None:
    """Where an axis was before a transpose, or before a reshape that only moves axes of size 1."""
    if y.op == "transpose":
        return int(y["axes"][axis])
    if y.op != "reshape" or y.shape[axis] == 1:
        return None
    old = y.inputs[0].shape
    if without_units(old) != without_units(y.shape):
        return None
    return [place for place, dim in enumerate(old) if dim != 1][len(without_units(y.shape[:axis]))]


def flip(x: IrValue, axis: int) -> IrValue:
    """It goes ahead of whatever only moves axes, so that two flips meet and cancel."""
    axis %= x.rank
    if x.shape[axis] == 1:
        return x
    if x.op == "flip" and x["axis"] == axis:
        return x.inputs[0]
    if x.depends_on_inputs and (before := source_axis(x, axis)) is not None:
        flipped = flip(x.inputs[0], before)
        return transpose(flipped, x["axes"]) if x.op == "transpose" else reshape(flipped, x.shape)
    return _rearranged("flip", x, x.shape, lambda a: np.flip(a, axis), None, axis=axis)


def joined_weight(weights: Sequence[TracedWeight], axis: int) -> TracedWeight:
    return weights[0].rewritten(
        lambda *parts: recipes.Concatenated(list(parts), axis), *weights[1:]
    )


def concatenate(*parts: IrValue, axis: int) -> IrValue:
    """Empty parts are left out. Constants give a constant, and slices of one weight a weight."""
    parts = tuple(part for part in parts if 0 not in part.shape) or parts[:1]
    first, graph = parts[0], parts[0].graph
    if len(parts) == 1:
        return first
    axis %= first.rank
    shape = [
        sum(sizes) if number == axis else functools.reduce(graph.same_size, sizes)
        for number, sizes in enumerate(zip(*(part.shape for part in parts), strict=True))
    ]
    limits.check_tensor(tuple(shape))
    weights = [part.weight for part in parts if part.weight]
    is_one_weight = len(weights) == len(parts) and len({each.path for each in weights}) == 1
    if len(weights) == len(parts) and all(each.is_constant for each in weights):
        return graph.weight(joined_weight(weights, axis))
    if all(part.known is not None or part.is_constant for part in parts):
        return graph.constant(np.concatenate([part.array for part in parts], axis), first.dtype)
    dtype = next((part.dtype for part in parts if part.known is None), first.dtype)
    result = graph.add("concatenate", parts, shape, dtype, axis=axis)
    result.weight = joined_weight(weights, axis) if is_one_weight else None
    return result


def stack(*parts: IrValue, axis: int) -> IrValue:
    return concatenate(*(expand_dims(part, axis) for part in parts), axis=axis)


def _start_of_count(x: IrValue) -> int | None:
    """`n`, if the elements are n, n + 1, n + 2 and so on."""
    if x.op == "reshape":
        return _start_of_count(x.inputs[0])
    if x.op == "add" and x.inputs[1].rank == 0 and isinstance(x.inputs[1].number, int):
        start = _start_of_count(x.inputs[0])
        return None if start is None else start + x.inputs[1].number
    return 0 if x.op == "arange" else None


def take(x: IrValue, indices: IrValue, axis: int) -> IrValue:
    """With constant indices it may be a constant or a slice. Rows of a weight stay a `take`,
    which a pattern turns into an Embedding.
    """
    axis %= x.rank
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    is_a_table = x.weight is not None and x.rank == 2 and axis == 0 and indices.rank > 0
    if indices.is_constant and not is_a_table:
        if x.known is not None or x.is_constant:
            limits.check_tensor(shape)
            return x.graph.constant(np.take(x.array, indices.array, axis), x.dtype)
        if indices.array.size == 1:
            return reshape(entry(x, axis, indices.number), shape)
    if x.number is not None:
        return full(x.graph, shape, x.number, x.dtype)
    if indices.op == "arange" and shape == x.shape:
        return x
    is_a_place = isinstance(indices.number, Formula) and dims.lowest(indices.number) >= 0
    start = _start_of_count(x) if without_units(x.shape) == (x.shape[axis],) else None
    if is_a_place and start is not None:
        return full(x.graph, shape, indices.number + start, x.dtype)
    return x.graph.add("take", [x, indices], shape, x.dtype, axis=axis)


def pad(
    x: IrValue, widths: Sequence[Sequence[Dim]], mode: str = "constant", value: Any = 0
) -> IrValue:
    """A negative width cuts off. `mode` is as in NumPy."""
    flat = [width for pair in widths for width in pair]
    if dims.is_fixed(flat) and min(dims.fixed(flat), default=0) < 0:
        numbers = [*map(dims.fixed, widths)]
        cuts = [slice(max(-before, 0), min(after, 0) or None) for before, after in numbers]
        return pad(getitem(x, cuts), np.maximum(numbers, 0).tolist(), mode, value)
    if not any(width != 0 for width in flat):
        return x
    pairs = tuple(map(tuple, widths))
    shape = tuple(dim + before + after for dim, (before, after) in zip(x.shape, pairs, strict=True))
    limits.check_tensor(shape)
    if not dims.is_fixed(flat):
        if mode != "constant":
            raise UnsupportedError("it mirrors its edges by a width that only a run will tell")
        for axis, pair in enumerate(pairs):
            most = -dims.lowest(-pair[1])
            if pair[0] == 0 and 0 < most < math.inf:  # As when audio is padded to whole frames.
                widest = [(0, int(most) if n == axis else 0) for n in range(x.rank)]
                x = slice_along(pad(x, widest, mode, value), axis, 0, shape[axis])
                continue
            before, after = (
                full(x.graph, (*x.shape[:axis], width, *x.shape[axis + 1 :]), value, x.dtype)
                for width in pair
            )
            x = concatenate(before, x, after, axis=axis)
        return x
    if x.known is not None or x.is_constant:
        more = {"constant_values": value} if mode == "constant" else {}
        return x.graph.constant(np.pad(x.array, pairs, mode, **more), x.dtype)  # type: ignore[call-overload]
    return x.graph.add("pad", [x], shape, x.dtype, widths=pairs, mode=mode, value=value)


def tile(x: IrValue, repeats: Sequence[Dim]) -> IrValue:
    """As `np.tile`, but a number of repeats may be a free size, such as the batch's."""
    x = with_rank(x, len(repeats))
    pairs = list(zip(x.shape, repeats, strict=True))
    # Repeating an axis of size 1 is only a broadcast, so those axes come first.
    x = broadcast_to(x, [count if dim == 1 else dim for dim, count in pairs])
    counts = tuple(1 if dim == 1 else count for dim, count in pairs)
    if set(counts) <= {1}:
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
    return reshape(arange(graph, count), [count if n == axis % rank else 1 for n in range(rank)])


def shape_of(x: IrValue) -> IrValue:
    return x.graph.constant(np.array(x.shape, object), "int32")


def sizes_in(value: IrValue) -> list[Any]:
    """The elements of a vector that no input's values decide, such as a shape or a list of axes."""
    return [
        size if isinstance(size, Formula) else math.trunc(size)
        for size in value.array.ravel().tolist()
    ]


def is_zero(x: IrValue) -> bool:
    while x.op in ("broadcast_to", "getitem", "reshape", "tile", "transpose"):
        x = x.inputs[0]
    return x.is_constant and not np.any(x.array)

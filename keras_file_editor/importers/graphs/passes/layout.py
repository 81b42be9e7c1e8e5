"""Moving transposes towards the outputs, until they meet and cancel.

A convolution with its channels first is lowered as `transpose, conv, transpose`. A transpose moves
behind an operation if that needs no new one for another operand:

1. It passes what works element by element, or along axes that can be renumbered.
2. It passes a reshape that only splits and joins neighbouring axes.
3. It passes a layer that works along the last axis, if it leaves that axis alone.
4. Before a flattening and a Dense, it becomes another order of the kernel's rows.

What is left stands at the model's ends. `at_the_input` then puts it right next to the input.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ....tensors import recipes
from .. import ir
from ..ir import IrValue, dims
from ..ir.dims import Dim, Shape
from ..rules import MissError, again, has_one_use, require, require_input, rule


def _is_a_transpose(value: IrValue) -> bool:
    return value.op == "transpose" and value.depends_on_inputs


def _transposed_for_free(x: IrValue, axes: Sequence[int]) -> IrValue:
    """`x` in another order of axes. It misses if the model would have to run a new transpose.

    Constants and weights are transposed ahead of time, and two transposes may cancel.
    """
    if set(x.shape) <= {1}:  # One number fits any layout.
        return x
    if x.op == "broadcast_to":
        shape = ir.with_rank(x, len(axes)).shape
        return ir.broadcast_to(_transposed_for_free(x.inputs[0], axes), [shape[a] for a in axes])
    result = ir.transpose(ir.with_rank(x, len(axes)), axes)
    # A transpose that has uses is not new: the graph had an equal one, and runs that anyway.
    require(not _is_a_transpose(result) or result.uses, "another operand has another layout")
    return result


@rule(*ir.ELEMENTWISE_OPS, "dropout", "concatenate")
def through_elementwise(y: IrValue) -> IrValue:
    """`transpose(a) + transpose(b)` becomes `transpose(a + b)`."""
    transposes = [x for x in y.inputs if _is_a_transpose(x) and x.rank == y.rank]
    require(transposes, "no operand is transposed")
    axes = transposes[0]["axes"]  # The first sets the layout, and the other operands must follow.
    # A concatenation does not broadcast, so each of its operands needs all the axes.
    least_rank = y.rank if y.op == "concatenate" else 0
    inputs = [
        _transposed_for_free(ir.with_rank(x, max(x.rank, least_rank)), ir.inverse(axes))
        for x in y.inputs
    ]
    changes = {"axis": axes[y["axis"]]} if y.op == "concatenate" else {}
    return ir.transpose(again(y, inputs, **changes), axes)


@rule(*ir.REDUCTIONS, *ir.ALONG_AN_AXIS, "flip", "pad", "getitem", "tile", "take")
def through_renumbered_axes(y: IrValue) -> IrValue:
    """`sum(transpose(x), axis)` becomes `transpose(sum(x, where that axis was))`."""
    x = require_input(y, "transpose")
    require(x.depends_on_inputs and x.rank == y.rank, "its axes change")
    source, axes = x.inputs[0], x["axes"]
    if y.op == "getitem":
        # Such as (0, 3, 1, 2), from channels last to channels first. Any other transpose stays
        # in front if several slices share it.
        only_moves_channels = axes == (0, x.rank - 1, *range(1, x.rank - 1))
        require(only_moves_channels or has_one_use(x), "each part would need one")
        return ir.transpose(_sliced_like(y, source, axes), axes)
    attributes = y.node.attributes
    changes: dict[str, object] = {}
    if "axis" in attributes:
        changes["axis"] = axes[y["axis"]]
    if "axes" in attributes:
        changes["axes"] = [axes[axis] for axis in y["axes"]]
    for key in attributes.keys() & {"widths", "repeats"}:  # These have an entry for each axis.
        changes[key] = [y[key][axis] for axis in ir.inverse(axes)]
    return ir.transpose(again(y, [source, *y.inputs[1:]], **changes), axes)


def _sliced_like(y: IrValue, source: IrValue, axes: Sequence[int]) -> IrValue:
    """The slice that `y` takes of `transpose(source, axes)`, taken of `source` itself.

    Its shape comes from `y`, which knows it better than a new slice of a free size would.
    """
    back = ir.inverse(axes)
    index = tuple(y["index"][axis] for axis in back)
    shape = [y.shape[axis] for axis in back]
    return y.graph.add("getitem", [source], shape, y.dtype, index=index)


def _wide_axes(shape: Shape) -> list[int]:
    """The axes whose size is not 1."""
    return [axis for axis, dim in enumerate(shape) if dim != 1]


def _shortest_equal_starts(old_sizes: list[Dim], new_sizes: list[Dim]) -> tuple[int, int]:
    """How many sizes to take from the start of each list, so that their products are equal."""
    counts = itertools.product(range(1, len(old_sizes) + 1), range(1, len(new_sizes) + 1))
    for old_count, new_count in sorted(counts, key=sum):
        if dims.product_of(old_sizes[:old_count]) == dims.product_of(new_sizes[:new_count]):
            return old_count, new_count
    raise MissError("its sizes do not line up")


def _groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the runs of axes that hold the same elements before and after a reshape.

    From (2, 3, 4) to (2, 12), those are ([0], [0]) and ([1, 2], [1]). Axes of size 1 are in none.
    """
    old_axes, new_axes = _wide_axes(old), _wide_axes(new)
    while old_axes or new_axes:
        old_count, new_count = _shortest_equal_starts(
            [old[axis] for axis in old_axes], [new[axis] for axis in new_axes]
        )
        yield old_axes[:old_count], new_axes[:new_count]
        old_axes, new_axes = old_axes[old_count:], new_axes[new_count:]


@rule("reshape")
def through_reshape(y: IrValue) -> IrValue:
    """`reshape(transpose(x))` becomes `transpose(reshape(x))`.

    For an image (N, H, W, C) that was moved to (N, C, H, W) and then reshaped to (N, C, H * W),
    H and W are one run of axes. So it is reshaped to (N, H * W, C) first, and transposed after.
    """
    x = require_input(y, "transpose")
    require(x.depends_on_inputs, "it is a weight")
    source = x.inputs[0]
    source_axes = _wide_axes(source.shape)
    runs = []  # (where a run starts in the source, its axes in `y`)
    for old_axes, new_axes in _groups(x.shape, y.shape):
        # Where the run's axes were before the transpose. They must have been neighbours in order.
        places = [source_axes.index(x["axes"][axis]) for axis in old_axes]
        start = places[0]
        require(places == list(range(start, start + len(places))), "it joins axes that lay apart")
        runs.append((start, new_axes))
    # The axes of `y` in the source's order. Those of size 1 stay where they are.
    moved = (axis for _, new_axes in sorted(runs) for axis in new_axes)
    order = [axis if dim == 1 else next(moved) for axis, dim in enumerate(y.shape)]
    return ir.transpose(ir.reshape(source, [y.shape[axis] for axis in order]), ir.inverse(order))


def works_along_last_axis(y: IrValue) -> bool:
    return y["layer"].settings.get("axis", -1) == -1


@rule("dense", "layer_norm", "rms_norm")
def through_layer(y: IrValue) -> IrValue:
    """`dense(transpose(x))` becomes `transpose(dense(x))`, if the last axis stays last."""
    x = require_input(y, "transpose")
    require(works_along_last_axis(y) and x["axes"][-1] == x.rank - 1, "the last axis has moved")
    return ir.transpose(ir.with_input(y, x.inputs[0]), x["axes"])


def _row_order(transposed: IrValue) -> tuple[int, ...]:
    """For each element of one sample before the transpose, its flat position after it."""
    sample_shape = dims.fixed(transposed.shape[1:])
    positions = np.arange(math.prod(sample_shape)).reshape(1, *sample_shape)  # A batch of one.
    return tuple(positions.transpose(ir.inverse(transposed["axes"])).ravel().tolist())


@rule("dense")
def into_kernel_rows(y: IrValue) -> IrValue:
    """`dense(flatten(transpose(x)))` becomes `dense(flatten(x))`, with the rows reordered."""
    flat = y.inputs[0]
    dropouts: list[IrValue] = []  # Any between the flattening and the Dense, in their order.
    while flat.op == "dropout" and has_one_use(flat):
        dropouts.insert(0, flat)
        flat = flat.inputs[0]
    require(flat.op == "reshape" and flat.rank == 2, "nothing is flattened")
    x = require_input(flat, "transpose")
    source = x.inputs[0]
    sample_shape = source.shape[1:]
    _batch, feature_count = flat.shape
    require(x["axes"][0] == 0 and dims.is_fixed(sample_shape), "its batch has moved")
    require(dims.product_of(sample_shape) == feature_count, "it is flattened only in part")
    reordered = functools.partial(recipes.Reordered, axis=0, order=_row_order(x))
    features = ir.reshape(source, flat.shape)
    for dropout in dropouts:
        features = ir.with_input(dropout, features)
    spec = y["layer"].changed({"kernel": y["layer"].weights["kernel"].rewritten(reordered)})
    return ir.layer("dense", spec, [features], y.shape)


def _only_prepares_an_input(y: IrValue) -> bool:
    """Whether `y` is one input after nothing but padding and elementwise steps with constants."""
    while y.op in (*ir.ELEMENTWISE_OPS, "pad") and has_one_use(y):
        tensors = [x for x in y.inputs if x.depends_on_inputs]
        if len(tensors) != 1 or tensors[0].rank != y.rank:
            return False
        y = tensors[0]
    return y.op == "input"


@rule("transpose")
def at_the_input(y: IrValue) -> IrValue:
    """`transpose(input / 255)` becomes `transpose(input) / 255`."""
    x, axes = y.inputs[0], y["axes"]
    require(x.op != "input" and _only_prepares_an_input(x), "more than preprocessing comes first")
    inputs = [
        ir.transpose(given, axes) if given.depends_on_inputs else _transposed_for_free(given, axes)
        for given in x.inputs
    ]
    changes = {"widths": [x["widths"][axis] for axis in axes]} if x.op == "pad" else {}
    return again(x, inputs, **changes)


RULES = (
    through_elementwise,
    through_renumbered_axes,
    through_reshape,
    through_layer,
    into_kernel_rows,
)

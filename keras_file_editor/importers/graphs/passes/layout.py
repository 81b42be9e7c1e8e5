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
from collections.abc import Iterator, Sequence

import numpy as np

from ....tensors import recipes
from .. import ir
from ..ir import IrValue, dims
from ..ir.dims import Shape
from ..rules import MissError, again, has_one_use, operand, require, rule


def _is_a_transpose(value: IrValue) -> bool:
    return value.op == "transpose" and value.depends_on_inputs


def _transposed_for_free(x: IrValue, axes: Sequence[int]) -> IrValue:
    """`x` in another order of axes, which must not take a new transpose when the model runs."""
    if set(x.shape) <= {1}:
        return x
    if x.op == "broadcast_to":
        shape = ir.with_rank(x, len(axes)).shape
        return ir.broadcast_to(_transposed_for_free(x.inputs[0], axes), [shape[a] for a in axes])
    result = ir.transpose(ir.with_rank(x, len(axes)), axes)
    require(not _is_a_transpose(result) or result.uses, "another operand has another layout")
    return result


@rule(*ir.ELEMENTWISE_OPS, "dropout", "concatenate")
def through_elementwise(y: IrValue) -> IrValue:
    """`transpose(a) + transpose(b)` becomes `transpose(a + b)`."""
    transposes = [x for x in y.inputs if _is_a_transpose(x) and x.rank == y.rank]
    axes = require(transposes, "no operand is transposed")[0]["axes"]
    rank_of = y.rank if y.op == "concatenate" else 0
    inputs = [
        _transposed_for_free(ir.with_rank(x, max(x.rank, rank_of)), ir.inverse(axes))
        for x in y.inputs
    ]
    changes = {"axis": axes[y["axis"]]} if y.op == "concatenate" else {}
    return ir.transpose(again(y, inputs, **changes), axes)


@rule(*ir.REDUCTIONS, *ir.ALONG_AN_AXIS, "flip", "pad", "getitem", "tile", "take")
def through_renumbered_axes(y: IrValue) -> IrValue:
    """`sum(transpose(x), axis)` becomes `transpose(sum(x, where that axis was))`."""
    x = operand(y, "transpose")
    require(x.depends_on_inputs and x.rank == y.rank, "its axes change")
    axes, attributes = x["axes"], y.node.attributes
    only_moves_channels = axes == (0, x.rank - 1, *range(1, x.rank - 1))
    require(only_moves_channels or has_one_use(x) or y.op != "getitem", "each part would need one")
    changes: dict[str, object] = {}
    if "axis" in attributes:
        changes["axis"] = axes[y["axis"]]
    if "axes" in attributes:
        changes["axes"] = [axes[axis] for axis in y["axes"]]
    for key in attributes.keys() & {"widths", "index", "repeats"}:
        changes[key] = [y[key][axis] for axis in ir.inverse(axes)]
    inputs = [x.inputs[0], *y.inputs[1:]]
    if y.op == "getitem":  # Its shape is known better than a slice of a free size would tell.
        return ir.transpose(_sliced_like(y, x.inputs[0], axes), axes)
    return ir.transpose(again(y, inputs, **changes), axes)


def _sliced_like(y: IrValue, source: IrValue, axes: Sequence[int]) -> IrValue:
    back = ir.inverse(axes)
    index, shape = tuple(y["index"][a] for a in back), [y.shape[a] for a in back]
    return y.graph.add("getitem", [source], shape, y.dtype, index=index)


def _groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The runs of axes that hold the same elements before and after a reshape."""
    ours, theirs = ([axis for axis, dim in enumerate(shape) if dim != 1] for shape in (old, new))
    while ours or theirs:
        counts = sorted(
            ((a, b) for a in range(1, len(ours) + 1) for b in range(1, len(theirs) + 1)), key=sum
        )
        for a, b in counts:
            sizes = [old[n] for n in ours[:a]], [new[n] for n in theirs[:b]]
            if dims.product_of(sizes[0]) == dims.product_of(sizes[1]):
                yield ours[:a], theirs[:b]
                ours, theirs = ours[a:], theirs[b:]
                break
        else:
            raise MissError("its sizes do not line up")


@rule("reshape")
def through_reshape(y: IrValue) -> IrValue:
    """`reshape(transpose(x))` becomes `transpose(reshape(x))`.

    For an image (N, H, W, C) that was moved to (N, C, H, W) and then reshaped to (N, C, H * W),
    H and W are one run of axes. So it is reshaped to (N, H * W, C) first, and transposed after.
    """
    x = operand(y, "transpose")
    require(x.depends_on_inputs, "it is a weight")
    source = x.inputs[0]
    wide = [axis for axis, dim in enumerate(source.shape) if dim != 1]
    runs = []
    for old, new in _groups(x.shape, y.shape):
        places = [wide.index(x["axes"][axis]) for axis in old]
        require(
            places == list(range(places[0], places[0] + len(old))), "it joins axes that lay apart"
        )
        runs.append((places[0], new))
    moved = (axis for _, new in sorted(runs) for axis in new)
    order = [axis if dim == 1 else next(moved) for axis, dim in enumerate(y.shape)]
    return ir.transpose(ir.reshape(source, [y.shape[axis] for axis in order]), ir.inverse(order))


def works_along_last_axis(y: IrValue) -> bool:
    return y["layer"].settings.get("axis", -1) == -1


@rule("dense", "layer_norm", "rms_norm")
def through_layer(y: IrValue) -> IrValue:
    x = operand(y, "transpose")
    require(works_along_last_axis(y) and x["axes"][-1] == x.rank - 1, "the last axis has moved")
    return ir.transpose(ir.with_input(y, x.inputs[0]), x["axes"])


@rule("dense")
def into_kernel_rows(y: IrValue) -> IrValue:
    """`dense(flatten(transpose(x)))` becomes `dense(flatten(x))`, with the rows reordered."""
    flat = y.inputs[0]
    dropouts: list[IrValue] = []
    while flat.op == "dropout" and has_one_use(flat):
        flat, dropouts = flat.inputs[0], [flat, *dropouts]
    require(flat.op == "reshape" and flat.rank == 2, "nothing is flattened")
    x = operand(flat, "transpose")
    source, axes = x.inputs[0], x["axes"]
    require(axes[0] == 0 and dims.is_fixed(source.shape[1:]), "its batch has moved")
    require(dims.product_of(source.shape[1:]) == flat.shape[1], "it is flattened only in part")
    rows = np.arange(*dims.fixed(flat.shape[1:])).reshape(1, *dims.fixed(x.shape[1:]))
    rows = rows.transpose(ir.inverse(axes))
    reordered = functools.partial(recipes.Reordered, axis=0, order=tuple(rows.ravel().tolist()))
    given = ir.reshape(source, flat.shape)
    for dropout in dropouts:
        given = ir.with_input(dropout, given)
    spec = y["layer"].changed({"kernel": y["layer"].weights["kernel"].rewritten(reordered)})
    return ir.layer("dense", spec, [given], y.shape)


def _only_prepares_an_input(y: IrValue) -> bool:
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
        ir.transpose(each, axes) if each.depends_on_inputs else _transposed_for_free(each, axes)
        for each in x.inputs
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

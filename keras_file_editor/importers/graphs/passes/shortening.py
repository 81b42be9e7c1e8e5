"""The last rules, which give a shorter call where patterns needed the plain form."""

from __future__ import annotations

from .. import ir
from ..ir import IrValue
from ..rules import has_one_use, require, require_input, rule


@rule("reshape")
def without_keepdims(y: IrValue) -> IrValue:
    """`sum(x, axis, keepdims=True)` without that axis becomes `sum(x, axis)`."""
    x = require_input(y, *ir.REDUCTIONS)
    kept = tuple(dim for axis, dim in enumerate(x.shape) if axis not in x["axes"])
    require(has_one_use(x) and x["keepdims"] and y.shape == kept, "other axes go")
    return y.graph.add(x.op, x.inputs, kept, y.dtype, axes=x["axes"], keepdims=False)


@rule("reshape")
def as_an_index(y: IrValue) -> IrValue:
    """`x[:, 3:4]` without that axis becomes `x[:, 3]`."""
    x = require_input(y, "getitem")
    index, source = list(x["index"]), x.inputs[0]
    require(has_one_use(x) and len(index) == x.rank, "the slice is needed as it is")
    for axis, item in enumerate(index):
        is_cut = x.shape[axis] == 1 and source.shape[axis] != 1
        start = item.start or 0
        if is_cut and isinstance(start, int):  # A free size cannot be an index.
            index[axis] = start
    kept = tuple(dim for dim, item in zip(x.shape, index) if isinstance(item, slice))
    require(y.shape == kept, "other axes go")
    return y.graph.add("getitem", [source], kept, y.dtype, index=tuple(index))


@rule("concatenate")
def as_a_stack(y: IrValue) -> IrValue:
    """`concatenate([a[:, None], b[:, None]], 1)` is `stack([a, b], 1)`."""
    axis = y["axis"]
    without_axis = (*y.shape[:axis], *y.shape[axis + 1 :])
    are_expanded = all(x.op == "reshape" and x.inputs[0].shape == without_axis for x in y.inputs)
    require(are_expanded and y.depends_on_inputs, "its parts had that axis")
    return y.graph.add("stack", [x.inputs[0] for x in y.inputs], y.shape, y.dtype, axis=axis)


RULES = (without_keepdims, as_an_index, as_a_stack)

"""Plain forms for arithmetic, so that patterns need to know only one.

1. Reshapes, transposes and slices that have come together become one.
2. Adding 0 and multiplying by 1 go, and two factors in a row become one.
3. A broadcast moves behind the operation that uses it, which often does it anyway.
4. A negated comparison becomes the opposite one.
"""

from __future__ import annotations

from .. import ir
from ..ir import IrValue
from ..rules import MissError, again, either_order, is_about, operand, require, rule, scalar

_NEUTRAL = {"add": 0, "multiply": 1, "logical_and": True, "logical_or": False}
_NEUTRAL_ON_THE_RIGHT = {"subtract": 0, "true_divide": 1, "power": 1, "floor_divide": 1}
_OPPOSITES = {"equal": "not_equal", "not_equal": "equal"}


@rule("reshape", "transpose")
def merge_rearrangements(y: IrValue) -> IrValue:
    require(y.inputs[0].op == y.op or y.inputs[0].number is not None, "there is only one")
    return again(y, y.inputs)


@rule(*_NEUTRAL, *_NEUTRAL_ON_THE_RIGHT)
def drop_neutral_operand(y: IrValue) -> IrValue:
    neutral = (_NEUTRAL | _NEUTRAL_ON_THE_RIGHT)[y.op]
    require(y.op != "floor_divide" or not y.is_float, "it rounds")
    for x, other in either_order(y)[: 2 if y.op in _NEUTRAL else 1]:
        # A weight of one element may be a bias that happens to be 0.
        if other.number == neutral and x.dtype == y.dtype and not (other.weight and other.rank):
            return ir.broadcast_to(x, y.shape)
    raise MissError("neither operand is neutral")


@rule("multiply")
def merge_factors(y: IrValue) -> IrValue:
    """`x * 4 * 0.25` is `x`."""
    for inner, outer in either_order(y):
        factor = scalar(outer)
        for x, other in either_order(inner) if inner.op == "multiply" and factor else ():
            if factor and y.is_float and is_about(scalar(other), 1 / factor) and x.shape == y.shape:
                return x
    raise MissError("its factors do not cancel")


@rule("power", "multiply")
def as_square(y: IrValue) -> IrValue:
    x, other = y.inputs
    require(x is other if y.op == "multiply" else scalar(other) == 2, "it is no square")
    return ir.broadcast_to(ir.apply("square", x), y.shape)


@rule(*ir.ELEMENTWISE_OPS)
def sink_broadcast(y: IrValue) -> IrValue:
    require(any(x.op == "broadcast_to" for x in y.inputs), "no operand is broadcast")
    inputs = [x.inputs[0] if x.op == "broadcast_to" else x for x in y.inputs]
    return ir.broadcast_to(again(y, inputs), y.shape)


@rule("reshape")
def sink_broadcast_through_unit_axes(y: IrValue) -> IrValue:
    """`broadcast_to(x)[:, None]` becomes `broadcast_to(x[:, None])`."""
    broadcast = operand(y, "broadcast_to")
    require(ir.without_units(y.shape) == ir.without_units(broadcast.shape), "it regroups axes")
    sizes = (old for old, dim in zip(broadcast.inputs[0].shape, broadcast.shape) if dim != 1)
    smaller = ir.reshape(broadcast.inputs[0], [1 if dim == 1 else next(sizes) for dim in y.shape])
    return ir.broadcast_to(smaller, y.shape)


@rule("logical_not")
def as_opposite(y: IrValue) -> IrValue:
    x = operand(y, "logical_not", *_OPPOSITES)
    return x.inputs[0] if x.op == "logical_not" else ir.apply(_OPPOSITES[x.op], *x.inputs)


RULES = (
    merge_rearrangements,
    drop_neutral_operand,
    merge_factors,
    as_square,
    sink_broadcast,
    sink_broadcast_through_unit_axes,
    as_opposite,
)

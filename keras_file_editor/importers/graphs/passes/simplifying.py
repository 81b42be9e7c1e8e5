"""Plain forms for arithmetic, so that patterns need to know only one.

1. Reshapes, transposes and slices that have come together become one.
2. Adding 0 and multiplying by 1 go, and two factors in a row become one.
3. A broadcast moves behind the operation that uses it, which often does it anyway.
4. A negated comparison becomes the opposite one.
"""

from __future__ import annotations

from .. import ir
from ..ir import IrValue
from ..rules import MissError, again, either_order, is_about, require, require_input, rule, scalar

_NEUTRAL = {"add": 0, "multiply": 1, "logical_and": True, "logical_or": False}
_NEUTRAL_ON_THE_RIGHT = {"subtract": 0, "true_divide": 1, "power": 1, "floor_divide": 1}
_OPPOSITES = {"equal": "not_equal", "not_equal": "equal"}


@rule("reshape", "transpose")
def merge_rearrangements(y: IrValue) -> IrValue:
    """Makes a reshape or a transpose anew, which merges it with one before it or with a fill."""
    x = y.inputs[0]
    # `x.number` is set for a fill, which has the same number everywhere.
    require(x.op == y.op or x.number is not None, "there is only one")
    return again(y, y.inputs)


@rule(*_NEUTRAL, *_NEUTRAL_ON_THE_RIGHT)
def drop_neutral_operand(y: IrValue) -> IrValue:
    """`x + 0`, `1 * x`, `x / 1` and the like become `x`."""
    require(y.op != "floor_divide" or not y.is_float, "it rounds")  # `2.5 // 1` is not 2.5.
    if y.op in _NEUTRAL:
        neutral, orders = _NEUTRAL[y.op], either_order(y)
    else:
        neutral, orders = _NEUTRAL_ON_THE_RIGHT[y.op], [(y.inputs[0], y.inputs[1])]
    for x, other in orders:
        # A weight of one element may be a bias that happens to be 0.
        may_be_a_bias = other.weight and other.rank
        if other.number == neutral and x.dtype == y.dtype and not may_be_a_bias:
            return ir.broadcast_to(x, y.shape)
    raise MissError("neither operand is neutral")


@rule("multiply")
def merge_factors(y: IrValue) -> IrValue:
    """`x * 4 * 0.25` is `x`."""
    for inner, outer in either_order(y):
        factor = scalar(outer)
        if not factor or inner.op != "multiply" or not y.is_float:
            continue
        for x, other in either_order(inner):
            if is_about(scalar(other), 1 / factor) and x.shape == y.shape:
                return x
    raise MissError("its factors do not cancel")


@rule("power", "multiply")
def as_square(y: IrValue) -> IrValue:
    """`x * x` and `x ** 2` become `square(x)`."""
    x, other = y.inputs
    is_square = (x is other) if y.op == "multiply" else (scalar(other) == 2)
    require(is_square, "it is no square")
    return ir.broadcast_to(ir.apply("square", x), y.shape)


@rule(*ir.ELEMENTWISE_OPS)
def sink_broadcast(y: IrValue) -> IrValue:
    """`f(broadcast_to(x))` becomes `broadcast_to(f(x))`."""
    require(any(x.op == "broadcast_to" for x in y.inputs), "no operand is broadcast")
    inputs = [x.inputs[0] if x.op == "broadcast_to" else x for x in y.inputs]
    return ir.broadcast_to(again(y, inputs), y.shape)


@rule("reshape")
def sink_broadcast_through_unit_axes(y: IrValue) -> IrValue:
    """`broadcast_to(x)[:, None]` becomes `broadcast_to(x[:, None])`."""
    broadcast = require_input(y, "broadcast_to")
    require(ir.without_units(y.shape) == ir.without_units(broadcast.shape), "it regroups axes")
    x = broadcast.inputs[0]
    # What `x` has along the axes that the reshape keeps. They go between its new axes of size 1.
    sizes = (size for size, dim in zip(x.shape, broadcast.shape) if dim != 1)
    smaller = ir.reshape(x, [1 if dim == 1 else next(sizes) for dim in y.shape])
    return ir.broadcast_to(smaller, y.shape)


@rule("logical_not")
def as_opposite(y: IrValue) -> IrValue:
    """`not (a == b)` becomes `a != b`, and `not not x` becomes `x`."""
    x = require_input(y, "logical_not", *_OPPOSITES)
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

"""Reading a product or a polynomial, in whichever order its author multiplied."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from numpy.polynomial import Polynomial

from .. import ir
from ..ir import IrValue
from ..rules import MissError, require, scalar

_MOST_PARTS = 12


@dataclass
class Product:
    """`number * factors / divisors`. `parts` also has the products on the way to those."""

    number: float = 1
    factors: list[IrValue] = field(default_factory=list)
    divisors: list[IrValue] = field(default_factory=list)
    parts: list[IrValue] = field(default_factory=list)

    def times(self, value: IrValue, without: Sequence[IrValue], number: float = 1) -> IrValue:
        """`value * number`, times all of this product but for those factors and divisors."""
        factors, divisors = list(self.factors), list(self.divisors)
        for each in without:
            (factors if each in factors else divisors).remove(each)
        result = functools.reduce(
            ir.divide, divisors, functools.reduce(ir.multiply, factors, value)
        )
        is_one = abs(self.number * number - 1) < 1e-5
        return result if is_one else ir.multiply(result, self.number * number)


def product_of(y: IrValue, whole: Sequence[IrValue] = ()) -> Product:
    """The values in `whole` are not taken apart, even if they are products themselves."""
    found, pending = Product(), [(y, False)]
    for value, is_divisor in pending:
        number = None if value.weight and value.rank else scalar(value)
        if number:
            found.number *= 1 / number if is_divisor else number
            continue
        found.parts.append(value)
        is_open = value not in whole and len(pending) < _MOST_PARTS
        if value.op in ("multiply", "true_divide") and is_open:
            turns = value.op == "true_divide"
            pending += [(value.inputs[0], is_divisor), (value.inputs[1], is_divisor != turns)]
        elif value.op == "reciprocal" and is_open:
            pending.append((value.inputs[0], not is_divisor))
        else:
            (found.divisors if is_divisor else found.factors).append(value)
    return found


def polynomial_in(x: IrValue, y: IrValue, depth: int = 8) -> Polynomial:
    """`y` as a polynomial in `x`, such as `x + 0.044715 * x ** 3`. It misses if it is none."""
    if y is x:
        return Polynomial([0, 1])
    if (number := scalar(y)) is not None:
        return Polynomial([number])
    is_arithmetic = y.op in ("add", "subtract", "multiply", "true_divide", "square", "power")
    require(depth and is_arithmetic, "it is no polynomial")
    first, *others = (polynomial_in(x, each, depth - 1) for each in y.inputs)
    if y.op in ("square", "multiply"):
        return first * (others[0] if others else first)
    if y.op in ("add", "subtract"):
        return first + others[0] if y.op == "add" else first - others[0]
    number = others[0].coef[0]
    if others[0].degree() == 0 and y.op == "true_divide" and number:
        return first / number
    if others[0].degree() == 0 and y.op == "power" and number in (2, 3):
        return first ** int(number)
    raise MissError("it is no polynomial")

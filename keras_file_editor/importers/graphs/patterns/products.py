"""Reading a product or a polynomial, in whichever order its author multiplied."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from numpy.polynomial import Polynomial

from .. import ir
from ..ir import IrValue
from ..rules import MissError, require, scalar

_MOST_PARTS = 12


@dataclass
class Product:
    """`number * factors / divisors`

    `parts` has the whole product, and then each tensor met in taking it apart.
    """

    number: float = 1
    factors: list[IrValue] = field(default_factory=list)
    divisors: list[IrValue] = field(default_factory=list)
    parts: list[IrValue] = field(default_factory=list)

    @property
    def inner_parts(self) -> list[IrValue]:
        """The `parts`, without the whole product."""
        return self.parts[1:]

    def substitute(self, terms: Sequence[IrValue], by: IrValue, number: float = 1) -> IrValue:
        """Makes the product anew, with `by * number` in place of these factors and divisors."""
        factors, divisors = list(self.factors), list(self.divisors)
        for term in terms:
            if term in factors:
                factors.remove(term)
            else:
                divisors.remove(term)
        result = by
        for factor in factors:
            result = ir.multiply(result, factor)
        for divisor in divisors:
            result = ir.divide(result, divisor)
        is_one = abs(self.number * number - 1) < 1e-5
        return result if is_one else ir.multiply(result, self.number * number)


def product_of(y: IrValue, unsplit: Sequence[IrValue] = ()) -> Product:
    """Takes `y` apart: `a * (2 * b) / c` has the number 2, the factors a and b, and the divisor c.

    The values in `unsplit` are not taken apart, even if they are products themselves.
    """
    product = Product()
    pending = [(y, False)]
    for value, is_divisor in pending:  # The list grows on the way.
        # A weight of one element stays a factor, as it may be a layer's.
        number = None if value.weight and value.rank else scalar(value)
        if number:  # A 0 stays a term, as nothing can be divided by it.
            product.number *= 1 / number if is_divisor else number
            continue
        product.parts.append(value)
        may_take_apart = value not in unsplit and len(pending) < _MOST_PARTS
        if may_take_apart and value.op == "multiply":
            pending += [(value.inputs[0], is_divisor), (value.inputs[1], is_divisor)]
        elif may_take_apart and value.op == "true_divide":
            pending += [(value.inputs[0], is_divisor), (value.inputs[1], not is_divisor)]
        elif may_take_apart and value.op == "reciprocal":
            pending.append((value.inputs[0], not is_divisor))
        elif is_divisor:
            product.divisors.append(value)
        else:
            product.factors.append(value)
    return product


def polynomial_in(x: IrValue, y: IrValue, depth: int = 8) -> Polynomial:
    """`y` as a polynomial in `x`, such as `x + 0.044715 * x ** 3`. It misses if it is none."""
    if y is x:
        return Polynomial([0, 1])  # 0 + 1 * x
    if (number := scalar(y)) is not None:
        return Polynomial([number])
    is_arithmetic = y.op in ("add", "subtract", "multiply", "true_divide", "square", "power")
    require(depth and is_arithmetic, "it is no polynomial")
    operands = [polynomial_in(x, given, depth - 1) for given in y.inputs]
    if y.op == "square":
        return operands[0] * operands[0]
    left, right = operands
    if y.op == "multiply":
        return left * right
    if y.op == "add":
        return left + right
    if y.op == "subtract":
        return left - right
    if right.degree() == 0:  # A divisor or an exponent must not depend on `x`.
        constant = right.coef[0]
        if y.op == "true_divide" and constant:
            return left / constant
        if y.op == "power" and constant in (2, 3):
            return left ** int(constant)
    raise MissError("it is no polynomial")

"""One gate of a recurrent cell, and the weights that Keras has for a row of gates."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ....model import elementwise
from ....model.trace import TracedWeight
from ....tensors import recipes
from .. import ir
from ..ir import IrValue, dims
from ..rules import either_order, is_about, require, scalar
from .affine import Affine, Term, affine, columns_of, plain


class Gate(NamedTuple):
    activation: str
    argument: Affine

    def complement(self) -> Gate:
        """`1 - gate`"""
        require(self.activation in ("sigmoid", "hard_sigmoid"), "its gate is not symmetric")
        return Gate(self.activation, self.argument.times(-1))


def _bounds(value: IrValue) -> tuple[IrValue, float, float]:
    """(x, low, high), for any spelling of `clip(x, low, high)`."""
    value, low, high = plain(value), -math.inf, math.inf
    if value.op == "clip":
        return value.inputs[0], value["x_min"], value["x_max"]
    if value.op in ("relu", "relu6"):
        value, low, high = (
            _bounds(value.inputs[0]) if value.op == "relu" else (value.inputs[0], low, 6)
        )
        return value, max(low, 0), high
    for x, other in either_order(value) if value.op in ("minimum", "maximum") else ():
        if (bound := scalar(other)) is not None:
            x, low, high = _bounds(x)
            return (
                (x, low, min(high, bound)) if value.op == "minimum" else (x, max(low, bound), high)
            )
    return value, low, high


def activation_of(value: IrValue) -> tuple[str, IrValue]:
    """(the name of the activation that gave the value, what it was applied to)"""
    value = plain(value)
    record = elementwise.BY_NAME.get(value.op)
    return (
        (value.op, plain(value.inputs[0])) if record and record.is_activation else ("linear", value)
    )


def gate_of(value: IrValue) -> Gate:
    """Keras's `hard_sigmoid(y)` is `clip(y / 6 + 0.5, 0, 1)`, so any such clip is one."""
    value = plain(value)
    if value.op == "getitem":  # TensorFlow 1 activates a GRU's two gates before it splits them.
        gates = gate_of(value.inputs[0])
        if argument := columns_of(gates.argument, value):
            return Gate(gates.activation, argument)
    whole = affine(value)
    if len(whole.terms) == 1 and not whole.offset:
        ((clipped, weight, factor),) = whole.terms
        x, low, high = _bounds(clipped) if clipped and not weight else (value, -math.inf, 0)
        if low == 0 and is_about(high * factor, 1):
            return Gate("hard_sigmoid", affine(x).times(6 * factor).plus(Affine(offset=-3)))
    name, x = activation_of(value)
    return Gate(name, affine(x))


def _summed(terms: Sequence[Term]) -> TracedWeight:
    weights = []
    for _, value, factor in terms:
        weight = require(value.graph.as_weight(value) if value else None, "a term has no weight")
        if not is_about(factor, 1):
            weight = weight.rewritten(functools.partial(recipes.Calculated, "*", right=factor))
        weights.append(weight)
    total, *others = require(weights, "a gate does not read all that the others do")
    for other in others:
        total = total.rewritten(functools.partial(recipes.Calculated, "+"), other)
    return total


def kernel_for(sources: Sequence[IrValue], arguments: Sequence[Affine]) -> TracedWeight:
    """The gates lie side by side, and the sources one below the other."""

    def joined(weights: list[TracedWeight], axis: int) -> TracedWeight:
        require(len({each.trains for each in weights}) == 1, "only a part of a kernel trains")
        return ir.joined_weight(weights, axis) if weights[1:] else weights[0]

    rows = [
        joined([_summed([t for t in each.terms if t.source is source]) for each in arguments], 1)
        for source in sources
    ]
    return joined(rows, 0)


def has_a_bias(argument: Affine) -> bool:
    return abs(argument.offset) > 1e-6 or any(term.source is None for term in argument.terms)


def bias_for(arguments: Sequence[Affine], kernel: TracedWeight) -> TracedWeight:
    """A number that is added, such as TensorFlow 1's `forget_bias`, goes into the bias."""
    units, parts = kernel.tensor.shape[1] // len(arguments), []
    for argument in arguments:
        terms = [term for term in argument.terms if term.source is None]
        bias = _summed(terms) if terms else ir.filled_weight(kernel, (units,), 0)
        require(dims.fixed(bias.tensor.shape) == (units,), "one bias serves several units")
        if abs(argument.offset) > 1e-6:
            bias = bias.rewritten(functools.partial(recipes.Calculated, "+", right=argument.offset))
        parts.append(bias)
    return ir.joined_weight(parts, 0) if parts[1:] else parts[0]

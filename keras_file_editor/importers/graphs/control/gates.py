"""One gate of a recurrent cell, and the weights that Keras has for a row of gates."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ....model import elementwise
from ....model.graph import Component, built_in
from ....model.trace import TracedWeight
from ....tensors import recipes
from .. import ir
from ..ir import IrValue, dims
from ..rules import either_order, is_about, require, scalar
from .affine import Affine, Term, affine, columns_of, skip_no_ops

_NEGLIGIBLE_OFFSET = 1e-6  # Rounding can leave this much of numbers that should cancel.
_CLIPS: dict[tuple[float, float], str] = {
    (0, math.inf): "relu",
    (0, 6): "relu6",
    (-1, 1): "hard_tanh",
}


class Rectifier(NamedTuple):
    """An activation that has no name in Keras, so that a cell takes it as a `ReLU` layer."""

    negative_slope: float = 0
    max_value: float | None = None


Activation = str | Rectifier


def as_setting(activation: Activation) -> str | Component:
    if isinstance(activation, str):
        return activation
    return built_in("ReLU", name="activation", **activation._asdict())


class Gate(NamedTuple):
    """`activation(argument)`, such as `sigmoid(x @ W + h @ U + b)`."""

    activation: Activation
    argument: Affine

    def complement(self) -> Gate:
        """`1 - gate`, as a gate: `1 - sigmoid(y)` is `sigmoid(-y)`."""
        require(self.activation in ("sigmoid", "hard_sigmoid"), "its gate is not symmetric")
        return Gate(self.activation, self.argument.times(-1))


def _as_clip(value: IrValue) -> tuple[IrValue, float, float]:
    """Returns (x, low, high), for any spelling of `clip(x, low, high)`.

    `minimum(relu(x), 1)` gives (x, 0, 1). A side without a bound gives infinity.
    """
    value = skip_no_ops(value)
    if value.op == "clip":
        return value.inputs[0], value["x_min"], value["x_max"]
    if value.op == "relu6":
        return value.inputs[0], 0, 6
    if value.op == "relu":
        x, low, high = _as_clip(value.inputs[0])
        return x, max(low, 0), high
    if value.op in ("minimum", "maximum"):
        for operand, other in either_order(value):
            if (bound := scalar(other)) is not None:
                x, low, high = _as_clip(operand)
                if value.op == "minimum":
                    return x, low, min(high, bound)
                return x, max(low, bound), high
    return value, -math.inf, math.inf


def activation_of(value: IrValue) -> tuple[Activation, IrValue]:
    """Returns (the activation that gave the value, its input), or else ("linear", the value)."""
    value = skip_no_ops(value)
    record = elementwise.BY_NAME.get(value.op)
    if record and record.is_activation:
        return value.op, skip_no_ops(value.inputs[0])
    if value.op == "leaky_relu" and (slope := value["negative_slope"]) > 0:
        has_keras_slope = is_about(slope, 0.2)
        return value.op if has_keras_slope else Rectifier(slope), skip_no_ops(value.inputs[0])
    x, low, high = _as_clip(value)
    if (low, high) in _CLIPS:
        return _CLIPS[low, high], skip_no_ops(x)
    if low == 0 and high > 0:
        return Rectifier(max_value=float(high)), skip_no_ops(x)
    return "linear", value


def _as_hard_sigmoid(value: IrValue) -> Gate | None:
    """The value as a `hard_sigmoid`, if it is a clip that is scaled to lie between 0 and 1.

    Keras's `hard_sigmoid(y)` is `clip(y / 6 + 0.5, 0, 1)`, so `clip(x, 0, 1)` has `y = 6 * x - 3`.
    """
    terms, offset = affine(value)
    if len(terms) != 1 or offset:
        return None
    clipped, weight, factor = terms[0]
    if clipped is None or weight is not None:  # The term is a bias, or a product with a weight.
        return None
    x, low, high = _as_clip(clipped)
    if low != 0 or not is_about(high * factor, 1):  # `relu6(x) / 6` passes too.
        return None
    return Gate("hard_sigmoid", affine(x).times(6 * factor).plus(Affine(offset=-3)))


def gate_of(value: IrValue) -> Gate:
    """Reads the value as an activation of an affine sum. The activation may be "linear"."""
    value = skip_no_ops(value)
    if value.op == "getitem":  # TensorFlow 1 activates a GRU's two gates before it splits them.
        gates = gate_of(value.inputs[0])
        if argument := columns_of(gates.argument, value):
            return Gate(gates.activation, argument)
    if gate := _as_hard_sigmoid(value):
        return gate
    activation, x = activation_of(value)
    return Gate(activation, affine(x))


def _summed(terms: Sequence[Term]) -> TracedWeight:
    """The sum of the terms' weights, each times its factor, as one weight."""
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


def _joined_kernels(kernels: list[TracedWeight], axis: int) -> TracedWeight:
    require(len({kernel.trains for kernel in kernels}) == 1, "only a part of a kernel trains")
    return ir.joined_weight(kernels, axis) if len(kernels) > 1 else kernels[0]


def kernel_for(sources: Sequence[IrValue], arguments: Sequence[Affine]) -> TracedWeight:
    """Keras's kernel from the concatenated sources to the gates that have these arguments.

    It has a block of rows for each source, and a block of columns for each gate.
    """
    rows = []
    for source in sources:
        blocks = []
        for argument in arguments:
            blocks.append(_summed([term for term in argument.terms if term.source is source]))
        rows.append(_joined_kernels(blocks, axis=1))
    return _joined_kernels(rows, axis=0)


def has_a_bias(argument: Affine) -> bool:
    """Whether a number or a vector is added. Such a vector is a term without a source."""
    has_an_offset = abs(argument.offset) > _NEGLIGIBLE_OFFSET
    return has_an_offset or any(term.source is None for term in argument.terms)


def bias_for(arguments: Sequence[Affine], kernel: TracedWeight) -> TracedWeight:
    """Keras's bias for the gates that have these arguments. A gate without a bias gets zeros.

    A number that is added, such as TensorFlow 1's `forget_bias`, goes into the bias.
    """
    units = kernel.tensor.shape[1] // len(arguments)  # The kernel is (inputs, gates * units).
    parts = []
    for argument in arguments:
        bias_terms = [term for term in argument.terms if term.source is None]
        bias = _summed(bias_terms) if bias_terms else ir.filled_weight(kernel, (units,), 0)
        require(dims.fixed(bias.tensor.shape) == (units,), "one bias serves several units")
        if abs(argument.offset) > _NEGLIGIBLE_OFFSET:
            bias = bias.rewritten(functools.partial(recipes.Calculated, "+", right=argument.offset))
        parts.append(bias)
    return ir.joined_weight(parts, axis=0) if len(parts) > 1 else parts[0]

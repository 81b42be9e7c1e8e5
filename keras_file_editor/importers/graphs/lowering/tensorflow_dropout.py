"""Dropout that is written out with a random draw, in each of TensorFlow's spellings.

where(uniform >= rate, x * scale, 0)
x * scale * cast(uniform >= rate)
x / keep_prob * floor(keep_prob + uniform)
"""

from __future__ import annotations

import math

from .. import ir
from ..control.affine import affine
from ..ir import IrValue


def _shift_of_a_draw(value: IrValue, shape: ir.dims.Shape) -> float | None:
    """Returns `shift` if the value is `random_uniform(shape) + shift`, and otherwise None."""
    terms, shift = affine(value)
    if len(terms) != 1:
        return None
    draw, weight, factor = terms[0]
    # The term must be a tensor as it is: no bias, no product with a weight, and not scaled.
    if draw is None or weight is not None or factor != 1:
        return None
    return shift if draw.op == "random_uniform" and draw.shape == shape else None


def _rate_of(is_kept: IrValue, shape: ir.dims.Shape) -> float | None:
    """The rate of dropout, if `is_kept` is `uniform >= rate` or `floor(keep_prob + uniform)`."""
    is_kept = is_kept.inputs[0] if is_kept.op == "cast" else is_kept
    if is_kept.op == "greater_equal":
        draw, rate = is_kept.inputs
        if _shift_of_a_draw(draw, shape) == 0:
            return rate.number
    if is_kept.op == "floor" and (keep_prob := _shift_of_a_draw(is_kept.inputs[0], shape)):
        return 1 - keep_prob
    return None


def as_dropout(scaled: IrValue, is_kept: IrValue) -> IrValue | None:
    """`scaled * is_kept` as a Dropout layer, or None if that product is no dropout.

    With a rate above 0, the layer acts in predictions too, as for Monte Carlo estimates.
    """
    rate = _rate_of(is_kept, scaled.shape)
    if rate is None or not 0 <= rate < 1:
        return None
    x, scale = scaled, 1.0
    if scaled.op in ("multiply", "true_divide"):
        unscaled, operand = scaled.inputs
        if number := operand.number:
            x = unscaled
            scale = number if scaled.op == "multiply" else 1 / number
    # Keras's layer scales what it keeps by `1 / (1 - rate)`, so the graph must do the same.
    if not math.isclose(scale * (1 - rate), 1, rel_tol=1e-3):
        return None
    return ir.dropout(x, rate, always=rate > 0)

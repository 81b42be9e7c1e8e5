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


def _draw_and_shift(value: IrValue) -> tuple[IrValue, float] | None:
    """Returns (draw, shift) if the value is `random_uniform(...) + shift`, and otherwise None."""
    terms, shift = affine(value)
    if len(terms) != 1:
        return None
    draw, weight, factor = terms[0]
    # The term must be a tensor as it is: no bias, no product with a weight, and not scaled.
    if draw is None or weight is not None or factor != 1 or draw.op != "random_uniform":
        return None
    return draw, shift


def _draw_and_rate(is_kept: IrValue) -> tuple[IrValue, float] | None:
    """For `uniform >= rate` or `floor(keep_prob + uniform)`, the draw and the rate of dropout."""
    is_kept = is_kept.inputs[0] if is_kept.op == "cast" else is_kept
    found = _draw_and_shift(is_kept.inputs[0]) if is_kept.op in ("greater_equal", "floor") else None
    if found is None:
        return None
    draw, shift = found
    if is_kept.op == "floor":
        return draw, 1 - shift
    rate = is_kept.inputs[1].number
    return (draw, rate) if shift == 0 and rate is not None else None


def as_dropout(scaled: IrValue, is_kept: IrValue) -> IrValue | None:
    """`scaled * is_kept` as a Dropout layer, or None if that product is no dropout.

    With a rate above 0, the layer acts in predictions too, as for Monte Carlo estimates.
    """
    found = _draw_and_rate(is_kept)
    if found is None or not 0 <= found[1] < 1:
        return None
    draw, rate = found
    sizes = list(zip(draw.shape, scaled.shape))
    if draw.rank != scaled.rank or any(drawn not in (1, size) for drawn, size in sizes):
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
    if rate == 0:
        x.graph.notes.append(
            "A Dropout has the rate 0, as in a prediction. To train with the rate that the source "
            "had then, set it with `update_layer`."
        )
    if draw.shape == scaled.shape:
        return ir.dropout(x, rate, always=rate > 0)
    # One draw serves a whole axis, as in a SpatialDropout.
    noise_shape = [None if drawn == size else 1 for drawn, size in sizes]
    return ir.dropout(x, rate, always=rate > 0, noise_shape=noise_shape)

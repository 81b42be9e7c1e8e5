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
    """For `uniform + shift`, with one draw for each element."""
    terms, shift = affine(value)
    if len(terms) != 1 or terms[0].source is None or terms[0][1:] != (None, 1):
        return None
    return (
        shift if (terms[0].source.op, terms[0].source.shape) == ("random_uniform", shape) else None
    )


def _rate_of(is_kept: IrValue, shape: ir.dims.Shape) -> float | None:
    is_kept = is_kept.inputs[0] if is_kept.op == "cast" else is_kept
    if is_kept.op == "greater_equal" and _shift_of_a_draw(is_kept.inputs[0], shape) == 0:
        return is_kept.inputs[1].number
    if is_kept.op == "floor" and (share := _shift_of_a_draw(is_kept.inputs[0], shape)):
        return 1 - share
    return None


def as_dropout(scaled: IrValue, is_kept: IrValue) -> IrValue | None:
    """With a rate above 0 it acts in predictions too, as for Monte Carlo estimates."""
    rate = _rate_of(is_kept, scaled.shape)
    if rate is None or not 0 <= rate < 1:
        return None
    x, scale = scaled, 1.0
    if scaled.op in ("multiply", "true_divide") and (number := scaled.inputs[1].number):
        x, scale = scaled.inputs[0], number if scaled.op == "multiply" else 1 / number
    if not math.isclose(scale * (1 - rate), 1, rel_tol=1e-3):
        return None
    return ir.dropout(x, rate, always=rate > 0)

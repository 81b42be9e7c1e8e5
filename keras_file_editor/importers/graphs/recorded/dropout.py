"""Recognising `tf.nn.dropout` among a trace's operations.

It is `where(uniform >= rate, x * scale, 0)`, and in older releases `x * scale * cast(uniform >=
rate)`, with a scale of `1 / (1 - rate)`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ....model.graph import Component, built_in
from ....model.trace import Port, TracedOp, constant_at, without_identities


class Dropout(NamedTuple):
    given: Port
    rate: float

    def layer(self) -> Component:
        return built_in("Dropout", rate=self.rate, dtype=self.given.dtype)


def _scaled_and_kept(op: TracedOp) -> tuple[TracedOp, TracedOp] | None:
    """(the operation that scales the input, the one that says which elements are kept)"""
    if op.type == "SelectV2":  # `where(is_kept, scaled, 0)`
        is_kept, scaled, otherwise = op.inputs[0], op.inputs[1], op.inputs[2]
        if constant_at(otherwise) == 0:
            return scaled.op, is_kept.op
    if op.type == "Mul":  # `scaled * cast(is_kept)`
        scaled, mask = op.inputs[0], op.inputs[1]
        if mask.op.type == "Cast":
            return scaled.op, mask.op.inputs[0].op
    return None


def _draws_for_each_element(draw: TracedOp, given: Port) -> bool:
    """Whether the draw has the shape of `given`. With a `noise_shape`, it is smaller."""
    shape = draw.inputs[0]  # A RandomUniform takes only the shape to draw.
    if shape.op.type == "Shape":  # It is `tf.shape` of some tensor, and else a constant.
        return without_identities(shape.op.inputs[0]) == without_identities(given)
    return given.shape is not None and constant_at(shape) == list(given.shape)


def dropout_ending_in(op: TracedOp) -> Dropout | None:
    """The dropout whose last operation is `op`, if there is one."""
    parts = _scaled_and_kept(op)
    if parts is None:
        return None
    scaled, is_kept = parts
    if scaled.type != "Mul" or is_kept.type != "GreaterEqual":
        return None
    # `scaled` is `given * scale`, and `is_kept` is `draw >= rate`.
    given, scale = scaled.inputs[0], constant_at(scaled.inputs[1])
    draw, rate = is_kept.inputs[0].op, constant_at(is_kept.inputs[1])
    if draw.type != "RandomUniform" or not _draws_for_each_element(draw, given):
        return None
    if not isinstance(rate, float) or not isinstance(scale, float):
        return None
    if not math.isclose(scale * (1 - rate), 1, rel_tol=1e-3):
        return None
    return Dropout(given, float(f"{rate:.6g}"))

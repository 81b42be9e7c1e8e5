"""Reading the arguments of ONNX operators, which have moved between opsets."""

from __future__ import annotations

from typing import Any

from ....model.trace import TracedOp
from .. import ir
from ..ir import IrValue


def listed(op: TracedOp, attribute: str, given: IrValue | None) -> list[Any]:
    """A list that was an attribute in older opsets and is an input now. Empty if there is none."""
    return ir.sizes_in(given) if given else list(op.attributes.get(attribute, []))


def number(op: TracedOp, attribute: str, default: float) -> float:
    """As its author wrote it: 0.01, and not the 0.009999999776 that float32 makes of that."""
    return float(f"{op.attributes.get(attribute, default):.7g}")


def channels_last(x: IrValue) -> IrValue:
    return ir.move_axis(x, 1, -1) if x.rank > 2 else x


def channels_first(x: IrValue) -> IrValue:
    return ir.move_axis(x, -1, 1) if x.rank > 2 else x

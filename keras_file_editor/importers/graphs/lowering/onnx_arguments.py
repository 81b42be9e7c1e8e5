"""Reading the arguments of ONNX operators, which have moved between opsets."""

from __future__ import annotations

from typing import Any

from ....model.trace import TracedOp
from .. import ir
from ..ir import IrValue


def list_argument(op: TracedOp, attribute: str, given: IrValue | None) -> list[Any]:
    """Reads a list from the input `given`, or else from the attribute that older opsets have.

    It is empty if the operator has neither.
    """
    return ir.sizes_in(given) if given else list(op.attributes.get(attribute, []))


def float_attribute(op: TracedOp, attribute: str, default: float) -> float:
    """Reads a float attribute as its author wrote it: 0.01, and not float32's 0.009999999776."""
    return float(f"{op.attributes.get(attribute, default):.7g}")


def channels_last(x: IrValue) -> IrValue:
    """From ONNX's (batch, channels, *sizes) to Keras's (batch, *sizes, channels)."""
    return ir.move_axis(x, 1, -1) if x.rank > 2 else x


def channels_first(x: IrValue) -> IrValue:
    """From Keras's (batch, *sizes, channels) to ONNX's (batch, channels, *sizes)."""
    return ir.move_axis(x, -1, 1) if x.rank > 2 else x

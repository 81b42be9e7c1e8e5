"""The ONNX dialect, from opset 7 on. An optional input that is left out arrives as None."""

from __future__ import annotations

from ....ops.handlers import Handlers
from . import (
    onnx_computing,
    onnx_control,
    onnx_quantized,
    onnx_rearranging,
    onnx_recurrent,
    onnx_windows,
)
from .lowerer import Dialect

HANDLERS = Handlers(
    onnx_computing.HANDLERS
    | onnx_rearranging.HANDLERS
    | onnx_windows.HANDLERS
    | onnx_recurrent.HANDLERS
    | onnx_quantized.HANDLERS
    | onnx_control.HANDLERS
)


DIALECT = Dialect(HANDLERS, layer_name=lambda op: "".join(op.scope) or None)

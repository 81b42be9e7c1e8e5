"""The ONNX dialect, from opset 7 on. An optional input that is left out arrives as None."""

from __future__ import annotations

import shlex

from ....model.trace import Port, Trace, TracedOp, upstream
from ....ops.handlers import Handlers
from . import onnx_computing, onnx_quantized, onnx_rearranging, onnx_recurrent, onnx_windows
from .lowerer import Dialect

HANDLERS = Handlers(
    onnx_computing.HANDLERS
    | onnx_rearranging.HANDLERS
    | onnx_windows.HANDLERS
    | onnx_recurrent.HANDLERS
    | onnx_quantized.HANDLERS
)


def _name_of(port: Port) -> str:
    return port.op.definition.output[port.number]


def _how_to_cut_off(unknown: list[TracedOp], trace: Trace) -> str:
    """Name the last tensors that can be computed, or else the first ones after the gap."""
    if trace.source == "the module":  # Its export is no file of the user's.
        return ""
    behind, computed = set(unknown), set(trace.input_ops)
    last: list[Port] = []
    for op in upstream(trace.output_ports):
        sources = {port.op for port in op.inputs}
        if op in behind or sources & behind:
            behind.add(op)
            last += op.inputs
        elif sources & computed and op.type != "Shape":
            computed.add(op)
    usable = computed - set(trace.input_ops)
    names = [_name_of(port) for port in (*last, *trace.output_ports) if port.op in usable]
    side, part = "outputs", "before"
    if not names:
        ports = (Port(op, number) for op in unknown for number in op.attributes["used_outputs"])
        names = [_name_of(port) for port in ports if port not in trace.output_ports]
        side, part = "inputs", "after"
    if not names:
        return ""
    names = list(dict.fromkeys(names))
    return (
        f" To get the part {part} that, call `extract({side}={names})` first "
        f"(`edit --extract-{side} {shlex.quote(','.join(names))}`)."
    )


DIALECT = Dialect(HANDLERS, lambda op: "".join(op.scope) or None, how_to_cut_off=_how_to_cut_off)

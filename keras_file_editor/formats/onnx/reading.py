"""Opening an ONNX file. Its initializers and its large constants are the weights."""

from __future__ import annotations

import functools
import re
from collections import Counter
from typing import TYPE_CHECKING, Any

from ...base.errors import missing_extra
from ...model.checkpoint import Checkpoint, Weight
from ...model.export import Export
from ...model.provenance import Layout
from ...model.selection import Selection
from ...model.trace import Trace
from .. import exported
from ..interface import Format, Probe

if TYPE_CHECKING:
    from .onnx_model import OnnxModel

# A model starts with the version of the format, and then its producer, its graph or its opsets.
_START = re.compile(rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")


def _facts(model: OnnxModel) -> dict[str, str]:
    from .onnx_model import declared_type, type_of

    def listed(ends: Any) -> str:
        return "; ".join("{} {} {}".format(each.name, *declared_type(each)) for each in ends)

    proto = model.proto
    producer = f"{proto.producer_name} {proto.producer_version}".strip() or "an unnamed producer"
    counts = Counter(map(type_of, proto.graph.node))
    return {
        "Graph": f"{len(proto.graph.node)} nodes, opset {model.opset}, from {producer}",
        "Inputs": listed(model.inputs),
        "Outputs": listed(proto.graph.output),
        "Operators": ", ".join(f"{name} {count}" for name, count in counts.items()),
    }


def _export(model: OnnxModel, paths: dict[str, str]) -> Export:
    from . import onnx_run, onnx_trace

    def read_trace(signature: str | None, selection: Selection) -> Trace:
        return onnx_trace.read(model.selected(selection), paths)

    snap = functools.partial(onnx_run.snap, model)
    return Export(_facts(model), functools.cache(model.operators), run=snap).traced_by(read_trace)


def read(probe: Probe) -> Checkpoint:
    try:
        from .onnx_model import OnnxModel
    except ImportError:
        raise missing_extra("It is an ONNX model. Reading it", "onnx") from None
    with exported.parsing("ONNX"):
        model = OnnxModel.read(probe)
        weights = {name: Weight(tensor) for name, tensor in model.weights.items()}
        root = exported.tree_of(weights)
        paths = exported.paths_in(root)
        export = _export(model, {name: paths[id(weight)] for name, weight in weights.items()})
        return Checkpoint(root, export=export)


FORMAT = Format(
    "onnx",
    "ONNX",
    recognises=lambda probe: bool(_START.match(probe.head)),
    read=read,
    layout=Layout.EXPORT,
)

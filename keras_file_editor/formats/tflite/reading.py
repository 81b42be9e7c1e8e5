"""TFLite models."""

from __future__ import annotations

import functools
from typing import Any

from ...base.errors import missing_extra
from ...model.checkpoint import Checkpoint
from ...model.export import Export
from ...model.provenance import Layout
from ...storage.windows import Window
from .. import exported
from ..interface import Format
from . import tflite_trace
from .tflite_model import TfliteModel, listed, text_of


def _schema() -> Any:
    try:
        from ai_edge_litert import schema_py_generated
    except ImportError:
        raise missing_extra("It is a TFLite model. Reading it", "tflite") from None
    return schema_py_generated


def custom_operators(window: Window) -> list[str]:
    schema = _schema()
    with exported.parsing("TFLite"):
        codes = listed(TfliteModel(window, schema).model.operatorCodes)
        return [text_of(each.customCode) for each in codes if each.customCode]


def read(window: Window) -> Checkpoint:
    schema_py_generated = _schema()
    with exported.parsing("TFLite"):
        model = TfliteModel(window, schema_py_generated)
        weights = model.weights()
        root = exported.tree_of(weights)
        paths = exported.paths_in(root)
        constants = {name: (paths[id(weight)], weight.tensor) for name, weight in weights.items()}
        export = Export(
            model.facts(),
            functools.cache(model.graph),
            kernels_start_with_outputs=True,
            signatures=list(tflite_trace.signatures_of(model)),
        )
        return Checkpoint(
            root, export=export.traced_by(functools.partial(tflite_trace.read, model, constants))
        )


FORMAT = Format(
    "tflite",
    "TFLite",
    recognises=lambda probe: probe.head[4:8] == b"TFL3",
    read=lambda probe: read(probe.window),
    layout=Layout.EXPORT,
)

"""TensorFlow.js saves a DepthwiseConv2D's dilation, and computes the layer without it."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.graph import Component
from ..interface import Migration, Note, Pass
from ..pass_tools import per_axis


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    if layer.class_name != "DepthwiseConv2D" or layer.is_replaced:
        return
    is_dilated = max(per_axis(layer.settings.get("dilation_rate") or 1, 2)) > 1
    if is_dilated and migration.source.is_from_javascript:
        layer.settings["dilation_rate"] = [1, 1]
        yield Note("TensorFlow.js ignored this layer's dilation, so it is taken out.", "silent")


PASS = Pass("javascript_dilation", _rewrite)

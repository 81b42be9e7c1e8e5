"""Keeping the gradient of `sqrt(maximum(x, 0))` finite.

The root's gradient is infinite at 0. TensorFlow's `maximum` drops that for a negative `x`. JAX's
`maximum`, and TensorFlow's `relu`, multiply it by 0, which turns every weight to NaN. Only a
`where` drops it on every backend.
"""

from __future__ import annotations

from typing import Any

from ..model.graph import Graph, Value
from .operands import keras_ops
from .rewriting import Rewriter


def _at_least_zero(x: Any) -> Any:
    return keras_ops().where(keras_ops().less_equal(x, 0.0), 0.0, x)


def _before_the_clamp(value: Value) -> Value | None:
    """`x`, if the value is `maximum(x, 0)`, `relu(x)` or `clip(x, 0, inf)`."""
    layer, call = value.layer, value.producer
    if call is None or not layer.is_operation or len(call.inputs) != 1:
        return None
    numbers = [each for each in call.args if isinstance(each, int | float)]
    bounds = layer.settings.get("x_min"), layer.settings.get("x_max")
    is_clamp = {"Maximum": numbers == [0], "Relu": True, "Clip": bounds == (0, float("inf"))}
    return call.inputs[0] if is_clamp.get(layer.class_name) else None


def guard(graph: Graph, rewriter: Rewriter) -> None:
    """Rewrite each `sqrt(maximum(x, 0))` in the graph as `sqrt(where(x <= 0, 0, x))`."""
    roots = [layer for layer in graph.layers if layer.is_operation and layer.class_name == "Sqrt"]
    for call in (call for root in roots for call in root.calls):
        if x := _before_the_clamp(call.inputs[0]):
            call.args = [rewriter.call(graph, "clamp", _at_least_zero, x)]
    graph.drop_unused_layers()

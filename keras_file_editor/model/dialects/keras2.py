"""The wiring of Keras 1 and 2: each call lists its tensors as [layer, call, output, keywords]."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..entries import is_tensor_reference
from ..graph import (
    TF_OP_LAYERS,
    Call,
    Component,
    Constant,
    Dialect,
    Graph,
    Value,
    map_nested,
    name_in_graph,
)

_CONSTANT = ["_CONSTANT_VALUE", -1]


def _is_constant(item: Any) -> bool:
    return isinstance(item, list) and len(item) in (3, 4) and item[:2] == _CONSTANT


def read(
    graph: Graph, nodes: Mapping[Component, list[Any]], named: Mapping[str, Component]
) -> None:
    """Give each layer its calls, and make `Value`s of the graph's inputs and outputs."""
    numbers: dict[Component, list[int]] = {}

    def is_reference(item: Any) -> bool:
        return is_tensor_reference(item) and item[0] in named

    def note(item: Any) -> Any:
        if is_reference(item):
            numbers.setdefault(named[item[0]], []).append(item[1])
        if (is_reference(item) or _is_constant(item)) and len(item) == 4:
            graph.dialect = Dialect.KERAS2
        return item

    def tensor(item: Any, keywords: dict[str, Any]) -> Any:
        if not is_reference(item) and not _is_constant(item):
            return item
        if len(item) == 4 and isinstance(item[3], dict):
            keywords.update(map_nested(lambda inner: tensor(inner, {}), item[3]))
        if _is_constant(item):
            return Constant(item[2])
        return Value(named[item[0]], item[1] - named[item[0]].first_call_number, item[2])

    def call(layer: Component, node: Any) -> Call:
        keywords: dict[str, Any] = {}
        first = map_nested(lambda item: tensor(item, keywords), node)
        if isinstance(first, list) and len(first) == 1 and layer.class_name not in TF_OP_LAYERS:
            (first,) = first
        return Call([first], keywords)

    graph.dialect = Dialect.EARLY
    map_nested(note, [*nodes.values(), graph.outputs])
    for layer, used in numbers.items():
        # Some versions count a nested model's own input as its first call.
        if layer.graph or layer.is_replaced:
            layer.first_call_number = min(used)
    for layer, listed in nodes.items():
        layer.calls = [call(layer, node) for node in listed]
    graph.inputs, graph.outputs = map_nested(lambda i: tensor(i, {}), [graph.inputs, graph.outputs])


def write_end(item: Any) -> Any:
    if isinstance(item, Constant):
        return [*_CONSTANT, item.value]
    if not isinstance(item, Value):
        return item
    number = item.call_number + item.layer.first_call_number
    return [name_in_graph(item.layer), number, item.output_number]


def write_call(layer: Component, call: Call, *, has_keywords: bool = True) -> Any:
    keywords = [map_nested(write_end, call.kwargs)] if has_keywords or call.kwargs else []

    def tensor(item: Any) -> Any:
        return [*write_end(item), *keywords] if isinstance(item, Value | Constant) else item

    first = call.args[0]
    if isinstance(first, Value | Constant) and layer.class_name not in TF_OP_LAYERS:
        first = [first]
    return map_nested(tensor, first)

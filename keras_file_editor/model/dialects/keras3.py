"""Keras 3's wiring: each call has `args` and `kwargs`, with `__keras_tensor__`s in them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..entries import is_entry, is_tensor_reference, options_of
from ..graph import Call, Component, Constant, Graph, Value, map_nested, name_in_graph

_UNDESCRIBED = {"shape": [], "dtype": "float32"}  # Keras works both out again when it loads.


def is_call(node: Any) -> bool:
    return (
        isinstance(node, dict)
        and node.keys() == {"args", "kwargs"}
        and isinstance(node["args"], list)
        and isinstance(node["kwargs"], dict)
    )


def _is_functional(layer: Component) -> bool:
    return layer.graph is not None and not layer.graph.is_sequential


def _first_number_as_output(layer: Component) -> int:
    """In a list of outputs, and only there, a Functional model's calls count from 1."""
    return 1 if _is_functional(layer) else layer.first_call_number


def read(
    graph: Graph, nodes: Mapping[Component, list[Any]], named: Mapping[str, Component]
) -> None:
    """Give each layer its calls, and make `Value`s of the graph's inputs and outputs."""

    def tensor(item: Any) -> Any:
        if not is_entry(item) or item["class_name"] != "__keras_tensor__":
            return item
        described = dict(options_of(item))
        history = described.pop("keras_history", None)
        if not is_tensor_reference(history) or history[0] not in named:
            return item
        return Value(named[history[0]], history[1], history[2], described)

    def end(item: Any) -> Any:
        if not is_tensor_reference(item) or item[0] not in named:
            return item
        layer = named[item[0]]
        return Value(layer, item[1] - _first_number_as_output(layer), item[2])

    def note_first_number(item: Any) -> Any:
        # A subclass of Functional, such as a KerasHub backbone, shows only by its numbers.
        layer = named.get(item[0]) if is_tensor_reference(item) else None
        if layer and not _is_functional(layer) and item[1] == len(layer.calls) > 0:
            layer.first_call_number = 1
        return item

    for layer, listed in nodes.items():
        layer.calls = [Call(**map_nested(tensor, node)) for node in listed]
    map_nested(note_first_number, graph.outputs)
    graph.inputs, graph.outputs = map_nested(end, [graph.inputs, graph.outputs])


def write_call(layer: Component, call: Call) -> Any:
    def tensor(item: Any) -> Any:
        if isinstance(item, Constant):
            return item.value
        if not isinstance(item, Value):
            return item
        history = [name_in_graph(item.layer), item.call_number, item.output_number]
        described = _UNDESCRIBED if item.described is None else item.described
        return {"class_name": "__keras_tensor__", "config": {**described, "keras_history": history}}

    return map_nested(tensor, {"args": call.args, "kwargs": call.kwargs})


def write_end(value: Value) -> list[Any]:
    number = value.call_number + _first_number_as_output(value.layer)
    return [name_in_graph(value.layer), number, value.output_number]

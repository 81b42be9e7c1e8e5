"""Reading a config into `Component`s, and writing them back.

Reading never fails: a model whose wiring makes no sense gets no graph, and Keras will say why.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .dialects import keras2, keras3
from .entries import Entry, is_entry, options_of
from .graph import Call, Component, Dialect, Graph, Value, map_nested, name_in_graph

_ENDS = ("input_layers", "output_layers")


def _is_component(value: Any) -> bool:
    """Tuples, arrays, slices and tensors are serialized alike, under names that start with `__`."""
    return is_entry(value) and not value["class_name"].startswith("__")


def read_nested(value: Any) -> Any:
    return map_nested(lambda item: read_config(item) if _is_component(item) else item, value)


def _read_wiring(members: list[Entry], inputs: Any, outputs: Any) -> Graph | None:
    listed = [member.get("inbound_nodes") or [] for member in members]
    if not all(isinstance(nodes, list) for nodes in listed):
        return None
    forms = {keras3.is_call(node) for nodes in listed for node in nodes}
    if len(forms) > 1:
        return None
    layers = [read_config({k: v for k, v in m.items() if k != "inbound_nodes"}) for m in members]
    graph, named = Graph(layers, inputs, outputs), {name_in_graph(each): each for each in layers}
    (keras2 if forms == {False} else keras3).read(graph, dict(zip(layers, listed)), named)
    return graph


def _read_graph(entry: Entry) -> Graph | None:
    options = options_of(entry)
    members = options.get("layers")
    if not isinstance(members, list) or not all(map(_is_component, members)):
        return None
    if "output_layers" in options:
        return _read_wiring(members, options.get("input_layers"), options["output_layers"])
    if entry["class_name"] != "Sequential":
        return None
    dialect = Dialect.EARLY if isinstance(entry["config"], list) else Dialect.KERAS3
    return Graph.sequential([*map(read_config, members)], dialect)


def read_config(entry: Entry) -> Component:
    graph = _read_graph(entry)
    settings = {
        key: read_nested(value)
        for key, value in options_of(entry).items()
        if not (graph and key in ("layers", *_ENDS))
    }
    fields = {k: read_nested(v) for k, v in entry.items() if k not in ("class_name", "config")}
    return Component(entry["class_name"], settings, fields, graph)


def write_nested(value: Any) -> Any:
    """Settings, or any part of them, as the config has them."""
    return map_nested(
        lambda item: write_config(item) if isinstance(item, Component) else item, value
    )


def _write_wiring(graph: Graph) -> dict[str, Any]:
    write_call: Callable[[Component, Call], Any] = keras3.write_call
    write_end: Callable[[Value], Any] = keras3.write_end
    if graph.dialect is not Dialect.KERAS3:
        has_keywords = graph.dialect is Dialect.KERAS2
        write_call = functools.partial(keras2.write_call, has_keywords=has_keywords)
        write_end = keras2.write_end
    layers = [
        {
            **write_config(layer),
            "name": name_in_graph(layer),
            "inbound_nodes": write_nested([write_call(layer, call) for call in layer.calls]),
        }
        for layer in graph.layers
    ]
    ends = map_nested(
        lambda item: write_end(item) if isinstance(item, Value) else item,
        [graph.inputs, graph.outputs],
    )
    return {"layers": layers, **dict(zip(_ENDS, ends))}


def write_config(component: Component) -> Entry:
    graph = component.graph
    config: Any = {key: write_nested(value) for key, value in component.settings.items()}
    if graph and graph.is_sequential:
        layers = [*map(write_config, graph.layers)]
        config = layers if graph.dialect is Dialect.EARLY else {**config, "layers": layers}
    elif graph:
        config |= _write_wiring(graph)
    return {"class_name": component.class_name, "config": config, **write_nested(component.fields)}

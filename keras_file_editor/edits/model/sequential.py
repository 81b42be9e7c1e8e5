"""Turning a Sequential into a Functional model, which can branch, and back where that is
possible.
"""

from __future__ import annotations

from ...base.errors import KerasFileError
from ...model.graph import Component, Dialect, Graph, Value, built_in, functional, name_in_graph
from ...model.layer_facts import acts_in_training
from .finding import free_name


def add_input_layer(model: Component, shape: list[int | None] | None = None) -> Component:
    """A Sequential's InputLayer. One that has none gets one, of the shape that it was built for."""
    graph = model.graph
    assert graph
    source = graph.input_values[0].layer
    if source in graph.layers:
        return source
    shape = shape or (model.fields.get("build_config") or {}).get("input_shape")
    if not shape:
        raise KerasFileError(
            f"the config does not say what input {model.name!r} takes. Give that first, with "
            "`set_input_shape`."
        )
    name = free_name(f"{model.name}_input", set(map(name_in_graph, graph.layers)))
    source.replace_with(built_in("InputLayer", name=name, batch_shape=shape, dtype="float32"))
    graph.layers.insert(0, source)
    return source


def _become(model: Component, other: Component) -> None:
    kept = {key: model.fields[key] for key in model.fields.keys() & {"compile_config"}}
    other.settings |= {key: model.settings[key] for key in model.settings.keys() & {"trainable"}}
    model.replace_with(other)
    model.fields |= kept


def as_functional(model: Component, dialect: Dialect = Dialect.KERAS3) -> Graph:
    graph = model.graph
    assert graph
    if graph.is_sequential:
        add_input_layer(model)
        graph.is_sequential, graph.dialect = False, dialect
        _become(model, functional(model.name, graph))
    return graph


def as_sequential_if_possible(model: Component) -> None:
    """It is possible for one chain of layers, each called once on nothing but the last output."""
    graph = model.graph
    assert graph
    if not isinstance(graph.inputs, Value) or not isinstance(graph.outputs, Value):
        return
    chain, last = [graph.inputs.layer], graph.inputs
    for layer, number in graph.calls_in_order():
        call = layer.calls[number]
        has_keywords = any(value not in (None, False) for value in call.kwargs.values())
        # `training=False` keeps a backbone's BatchNormalization from learning during `fit`.
        has_keywords |= call.kwargs.get("training") is False and acts_in_training(layer)
        if layer.is_operation or len(layer.calls) > 1 or call.args != [last] or has_keywords:
            return
        chain.append(layer)
        last = Value(layer)
    if last == graph.outputs:
        sequence = built_in("Sequential", "keras", name=model.name)
        sequence.graph = Graph.sequential(chain)
        for layer in chain:
            layer.rename(name_in_graph(layer))
            layer.fields.pop("name", None)
        _become(model, sequence)

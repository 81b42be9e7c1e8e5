"""Graphs that the first releases of Keras 3 could build and save, but could not load again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...model.graph import Call, Component, Graph, Value, built_in, map_nested
from ...versions.interface import Migration, Note, Pass


def _called_too_early(graph: Graph) -> Component | None:
    """The first shared layer that the loader would call before all its inputs exist, if any.

    Before 3.7, the loader makes all calls of a layer at once, and cannot wait for an input.
    """
    places = {layer: i for i, layer in enumerate(graph.layers_as_keras_lists_them())}
    for layer, place in places.items():
        if len(layer.calls) < 2:
            continue
        # At an equal place, the layer reads its own output, as in `dense(dense(x))`.
        if any(places.get(producer, 0) >= place for producer in graph.producers(layer)):
            return layer
    return None


def _unshared_copy(layer: Component) -> Component:
    copied = layer.copy()
    copied.stop_sharing()
    return copied


def _unshare(model: Component, shared: Component, migration: Migration) -> None:
    """Replace a shared layer by one copy for each of its calls."""
    graph = model.graph
    assert graph
    copies = [_unshared_copy(shared) for _ in shared.calls]
    for call, layer in zip(shared.calls, copies):
        layer.calls = [call]
    graph.layers[graph.layers.index(shared)] = copies[0]
    for layer in copies[1:]:
        migration.rewriter.add(graph, layer, str(shared.name))

    def moved(value: Value) -> Value:
        if value.layer is not shared:
            return value
        return replace(value, layer=copies[value.call_number], call_number=0)

    graph.replace_values(moved)


def _end_in_layers(graph: Graph, migration: Migration) -> None:
    """Put an Identity layer after each output that a nested model gives.

    Before 3.3, the loader cannot find an output that a nested Functional model gives.
    """

    def through_a_layer(item: object) -> object:
        if not isinstance(item, Value) or not item.layer.graph:
            return item
        layer = built_in("Identity", name="", autocast=False)
        layer.calls = [Call([item])]
        return Value(migration.rewriter.add(graph, layer, f"{item.layer.name}_output"))

    graph.outputs = map_nested(through_a_layer, graph.outputs)


def _rewrite(model: Component, migration: Migration) -> Iterator[Note]:
    """Rearrange a graph so that Keras 3.0 to 3.6 can load it."""
    graph, reader = model.graph, migration.reader
    if not graph or reader.is_before(3) or not reader.is_before(3, 7):
        return
    if reader.is_before(3, 3) and any(layer.graph for layer in graph.layers):
        migration.rewriter.open_up(model)  # A Sequential would pass a list of one tensor on.
        _end_in_layers(graph, migration)
    while shared := _called_too_early(graph):
        _unshare(model, shared, migration)
        if shared.owns_data:
            yield Note(f"the sharing of {shared.name!r}, whose calls get a copy each", "left out")


PASS = Pass("call_order", _rewrite)

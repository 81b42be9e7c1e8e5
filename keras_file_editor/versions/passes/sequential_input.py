"""Keras 3 builds a Sequential from an InputLayer and a `build_config`. Old files lack both."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...model.graph import Component, Dialect, Graph, built_in
from ...model.provenance import Layout
from ..interface import Migration, Note, Pass


def _first_settings(model: Component) -> dict[str, Any]:
    """Those of the layer that says what the model's input is."""
    first = model.layers[0]
    return _first_settings(first) if first.layers else first.settings


def _sequential_input(layer: Component, migration: Migration) -> Iterator[Note]:
    """Give an old Sequential an InputLayer, from the shape that its first layer or its build
    recorded.
    """
    if not layer.graph or not layer.graph.is_sequential or not layer.layers:
        return
    if layer.graph.dialect is Dialect.EARLY:
        layer.graph.dialect = Dialect.KERAS3
        layer.settings["name"] = layer.fields.get("name", "sequential")
        yield Note("Up to Keras 2.1 a Sequential's config is a bare list.")
    built_for = layer.settings.pop("build_input_shape", None)
    if layer.layers[0].class_name == "InputLayer":
        return
    first = _first_settings(layer)
    shape = first.get("batch_input_shape") or first.get("batch_shape") or built_for
    if isinstance(shape, list) and (migration.crosses(layer, 3) or built_for):
        dtype = first.get("input_dtype") or first.get("dtype")
        source = built_in(
            "InputLayer",
            name=f"{layer.layers[0].name}_input",
            batch_shape=shape,
            dtype=dtype if isinstance(dtype, str) else None,
        )
        layer.graph = Graph.sequential([source, *layer.layers])
        is_legacy = migration.source.layout is Layout.FLAT
        if is_legacy and "batch_input_shape" in first and not _is_in_a_graph(layer):
            yield Note("Keras 3 takes the first layer's batch size for one more axis.", "silent")


def _is_in_a_graph(layer: Component) -> bool:
    """Only a Functional model lists its layers with their names, and builds them by its calls."""
    return bool(layer.calls) and "name" in layer.fields


def _starts_with_embedding(layer: Component) -> bool:
    classes = [each.class_name for each in layer.layers[:2]]
    return bool(layer.graph and layer.graph.is_sequential) and classes == [
        "InputLayer",
        "Embedding",
    ]


def _has_a_fixed_batch(model: Component) -> bool:
    inputs = model.graph.input_values if model.graph else ()
    return any((value.layer.settings.get("batch_shape") or [None])[0] for value in inputs)


def _sequential_build(layer: Component, migration: Migration) -> Iterator[Note]:
    """See that Keras 3 builds a Sequential on loading, and that a nested one takes what it is
    called on.
    """
    shape = layer.layers[0].settings.get("batch_shape") if layer.layers else None
    if shape and layer.graph and layer.graph.is_sequential and not _is_in_a_graph(layer):
        layer.fields.setdefault("build_config", {"input_shape": shape})
    elif shape and layer.graph and migration.crosses(layer, 3):
        # Keras 3 refuses to call a Sequential on a narrower shape than its input's.
        if None not in shape[1:] and not _has_a_fixed_batch(migration.model):
            return iter(())
        if _starts_with_embedding(layer):
            layer.graph = Graph.sequential(layer.layers[1:])
        else:
            migration.rewriter.open_up(layer)
    return iter(())


def _reverse(layer: Component, migration: Migration) -> Iterator[Note]:
    """Keras 2 counts a nested model's calls by whether it has an InputLayer. So each gets one."""
    rewriter, inner = migration.rewriter, layer.innermost
    if not inner.graph or (inner is layer and not layer.calls and layer is not migration.model):
        return
    given = layer.calls[0].inputs if layer.calls else []
    rewriter.enter(inner, given if inner is layer else [*map(rewriter.one_step, given[:1])])
    if not inner.graph.is_sequential or inner.graph.input_values[0].layer in inner.layers:
        return
    built_for = (inner.fields.get("build_config") or {}).get("input_shape")
    if built_for and not given:
        inner.graph.input_values[0].layer.settings["batch_shape"] = built_for
    rewriter.declare_input(inner)
    yield Note("A Sequential starts with an InputLayer.")


SEQUENTIAL_INPUT = Pass("sequential_input", _sequential_input, reverse=_reverse)
SEQUENTIAL_BUILD = Pass("sequential_build", _sequential_build)

"""Keras 3 builds a Sequential from an InputLayer and a `build_config`. Old files lack both."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...model.graph import Component, Dialect, Graph, built_in
from ...model.provenance import Layout
from ..interface import Migration, Note, Pass


def _first_settings(model: Component) -> dict[str, Any]:
    """The settings of the first layer, through any nested models, which describe the input."""
    first = model.layers[0]
    return _first_settings(first) if first.layers else first.settings


def _sequential_input(layer: Component, migration: Migration) -> Iterator[Note]:
    """Give an old Sequential an InputLayer, with the shape from its first layer or its build."""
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
    # A Sequential from Keras 3 gets one only for a `build_input_shape`, which was just removed.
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
        # Keras 3 would load such a file without an error, and with a wrong input shape.
        if is_legacy and "batch_input_shape" in first and not _is_in_a_graph(layer):
            yield Note("Keras 3 takes the first layer's batch size for one more axis.", "silent")


def _is_in_a_graph(layer: Component) -> bool:
    """Whether the layer is called in a Functional model.

    Only such a model lists its layers with their names, and builds them by its calls.
    """
    return bool(layer.calls) and "name" in layer.fields


def _starts_with_embedding(layer: Component) -> bool:
    is_sequential = layer.graph is not None and layer.graph.is_sequential
    first_classes = [member.class_name for member in layer.layers[:2]]
    return is_sequential and first_classes == ["InputLayer", "Embedding"]


def _has_a_fixed_batch(model: Component) -> bool:
    """Whether any input of the model gives a batch size, the first entry of its shape."""
    inputs = model.graph.input_values if model.graph else ()
    return any((value.layer.settings.get("batch_shape") or [None])[0] for value in inputs)


def _sequential_build(layer: Component, migration: Migration) -> Iterator[Note]:
    """See that Keras 3 builds a Sequential on loading, and that a nested one accepts its input."""
    # A Sequential's first layer is its InputLayer, if it has one.
    shape = layer.layers[0].settings.get("batch_shape") if layer.layers else None
    if not shape or not layer.graph:
        return iter(())
    if layer.graph.is_sequential and not _is_in_a_graph(layer):
        layer.fields.setdefault("build_config", {"input_shape": shape})
    elif migration.crosses(layer, 3) and (None in shape[1:] or _has_a_fixed_batch(migration.model)):
        # Keras 3 refuses to call a Sequential on a narrower shape than its input's: one with a
        # number where the input has None, for the batch or another axis. So the model loses its
        # InputLayer, which an Embedding can do without, or becomes a Functional one.
        if _starts_with_embedding(layer):
            layer.graph = Graph.sequential(layer.layers[1:])
        else:
            migration.rewriter.open_up(layer)
    return iter(())


def _reverse(layer: Component, migration: Migration) -> Iterator[Note]:
    """Give each Sequential an InputLayer, also one inside a TimeDistributed.

    Keras 2 counts a nested model's calls by whether it has an InputLayer.
    """
    rewriter, inner = migration.rewriter, layer.innermost
    # A model inside a TimeDistributed has no calls of its own. It is handled with that wrapper.
    is_uncalled = inner is layer and not layer.calls and layer is not migration.model
    if not inner.graph or is_uncalled:
        return
    given = layer.calls[0].inputs if layer.calls else []
    if inner is layer:
        rewriter.enter(inner, given)
    else:
        rewriter.enter(inner, [rewriter.one_step(value) for value in given[:1]])
    if not inner.graph.is_sequential or inner.graph.input_values[0].layer in inner.layers:
        return  # It has an InputLayer already.
    built_for = (inner.fields.get("build_config") or {}).get("input_shape")
    if built_for and not given:
        inner.graph.input_values[0].layer.settings["batch_shape"] = built_for
    rewriter.declare_input(inner)
    yield Note("A Sequential starts with an InputLayer.")


SEQUENTIAL_INPUT = Pass("sequential_input", _sequential_input, reverse=_reverse)
SEQUENTIAL_BUILD = Pass("sequential_build", _sequential_build)

"""Activations that a reader lacks. Each becomes a layer of its own, or a few operations."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...base import names
from ...model import layer_facts
from ...model.graph import Component, Graph, Value, built_in
from ...model.mask_rules import makes_a_mask
from ...model.provenance import Reader
from ...runtime.keras_internals import import_keras
from ...versions import readers
from ...versions.interface import Migration, Note, Pass, inexpressible
from ..keras_ops import spelled_out

_SETTINGS = ("activation", "recurrent_activation")
_OTHER_NAMES = {"silu": "swish", "hard_swish": "hard_silu"}
_AS_LAYERS: dict[str, tuple[str, dict[str, Any]]] = {
    "relu6": ("ReLU", {"max_value": 6.0}),
    "leaky_relu": ("LeakyReLU", {"negative_slope": 0.2}),
}


def _under_its_name(value: Any, reader: Reader) -> Any:
    """An activation by the name that the reader knows it by, such as `swish` for `silu`."""
    # A function is saved as a dict, with its name as the "config".
    if isinstance(value, dict) and str(value.get("module")).startswith("keras."):
        # Only for `gelu` do `keras.ops` and `keras.activations` have other defaults.
        is_same = value["config"] != "gelu" or "activations" in value["module"]
        value = value["config"] if is_same else value
    if isinstance(value, str) and not readers.has_activation(reader, value):
        return _OTHER_NAMES.get(value, value)
    return value


def _is_missing(value: Any, reader: Reader) -> bool:
    """Whether the reader cannot take this value as an `activation`."""
    if isinstance(value, str):
        return not readers.has_activation(reader, value)
    if isinstance(value, Component):  # A layer.
        return reader.is_before(3, 10)
    return value is not None and reader.is_before(3)  # A function that is saved as a dict.


def _applies_it_last(layer: Component) -> bool:
    return layer.class_name == "Activation" or layer_facts.of(layer.class_name).ends_with_activation


def _as_operations(name: str) -> Any:
    """The activation's function, from `keras.ops` where that has the same one.

    Some of `keras.activations` take no symbolic tensor.
    """
    keras = import_keras()
    if name == "mish":
        return lambda x: spelled_out.formulas()["Mish"](x, {})
    is_same = name != "gelu" and hasattr(keras.ops, name)  # `ops.gelu` approximates by default.
    return getattr(keras.ops, name) if is_same else keras.activations.get(name)


def _take_out_missing(graph: Graph, reader: Reader) -> dict[Component, Any]:
    """Make each layer linear whose activation the reader lacks and can apply afterwards.

    Returns {layer: the activation that it had, as a name or as a layer}.
    """
    taken = {}
    for layer in graph.layers:
        inner = layer.innermost
        activation = inner.settings.get("activation")
        is_known = isinstance(activation, str) and hasattr(import_keras().activations, activation)
        # An activation that is a layer, such as PReLU, moves into the graph as it is. That works
        # for one call only, and not from inside a TimeDistributed.
        is_a_movable_layer = (
            isinstance(activation, Component) and inner is layer and len(layer.calls) == 1
        )
        can_split = _applies_it_last(inner) and (is_known or is_a_movable_layer)
        if can_split and _is_missing(activation, reader):
            taken[layer] = activation
            inner.settings["activation"] = "linear"
    return taken


def _input_of_activation(layer: Component, call_number: int, migration: Migration) -> Value:
    """The layer's output, or for an Activation layer that no longer does anything, its input.

    A linear Activation still does something if it casts its input to another dtype.
    """
    output, describe = Value(layer, call_number), migration.rewriter.describe
    if layer.class_name == "Activation" and "float" in describe(output)["dtype"]:
        (source,) = layer.calls[call_number].inputs
        if describe(source)["dtype"] == describe(output)["dtype"]:
            return source
    return output


def _move_weights(layer: Component, activation: Component) -> None:
    """Hand an activation such as PReLU its weights, which the layer around it has owned."""
    for path in [path for path in layer.objects if names.is_within(path, "activation")]:
        activation.objects[path.removeprefix("activation").lstrip("/")] = layer.objects.pop(path)


def _split_off(model: Component, migration: Migration) -> bool:
    """Take the activations that the reader lacks out of a model's layers, and apply each after its
    layer. Returns whether there were any.
    """
    graph, rewriter = model.graph, migration.rewriter
    assert graph
    has_masks = any(map(makes_a_mask, migration.model.walk()))
    taken = _take_out_missing(graph, migration.reader)

    def make(layer: Component, number: int) -> Any:
        if layer not in taken:
            return None
        activation, name = taken[layer], f"{layer.name}_activation"
        x = _input_of_activation(layer, number, migration)
        if isinstance(activation, Component):
            added = activation
            _move_weights(layer, added)
        elif activation in _AS_LAYERS:
            class_name, settings = _AS_LAYERS[activation]
            added = built_in(class_name, dtype=layer.settings.get("dtype"), **settings)
        elif has_masks:  # As a layer, it is known to have passed its mask on.
            added = built_in("Activation", name=name, activation=activation)
            rewriter.become_model(added, _as_operations(str(activation)), x)
        else:
            return rewriter.call(graph, name, _as_operations(str(activation)), x)
        migration.saved_classes[added] = "Activation"
        return rewriter.add_call(graph, name, added, x)

    rewriter.replace_calls(model, make)
    return bool(taken)


def _rewrite(model: Component, migration: Migration) -> Iterator[Note]:
    """Rename or split off each activation that the reader lacks, and refuse those that are left."""
    if model is not migration.model:  # A pass gets every component. This does all from the top.
        return
    reader = migration.reader
    for layer in model.walk():
        for key in layer.settings.keys() & _SETTINGS:
            layer.settings[key] = _under_its_name(layer.settings[key], reader)
    for each in [each for each in model.walk() if each.graph]:
        if _split_off(each, migration):
            yield Note(f"The activations that {reader} lacks are layers of their own.")
    for layer in model.walk():
        for value in map(layer.settings.get, _SETTINGS):
            is_custom = isinstance(value, dict) and not str(value.get("module")).startswith(
                "keras."
            )
            if is_custom or _is_missing(value, reader):
                shown = value["config"] if isinstance(value, dict) else value  # A function's name.
                shown = shown.class_name if isinstance(shown, Component) else shown
                yield inexpressible(
                    f"Its layer {layer.name!r} has the activation {shown}, which {reader} lacks."
                )


PASS = Pass("missing_activation", _rewrite)

"""The private layers of `keras.applications`, known by their class, name and arguments."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...model.graph import Component, Value, built_in
from ...tensors import recipes
from ..interface import Migration, Note, Pass

_APPLICATION_LAYERS: dict[str, tuple[str, str, set[str]]] = {
    "LayerScale": ("convnext", "convnext_", {"init_values", "projection_dim"}),
    "StochasticDepth": ("convnext", "convnext_", {"drop_path_rate"}),
    "CustomScaleLayer": ("inception_resnet_v2", "custom_scale_layer", {"scale"}),
}


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Name the module of a private class, so that Keras finds it."""
    kind = layer.class_name.removeprefix("Custom>")
    module, in_name, arguments = _APPLICATION_LAYERS.get(kind, ("", "", set()))
    is_same = layer.settings.keys() - {"name", "trainable", "dtype"} == arguments
    if (
        module
        and is_same
        and in_name in layer.settings.get("name", "")
        and kind not in migration.custom
    ):
        layer.class_name = kind
        layer.fields.update(module=f"keras.src.applications.{module}", registered_name=kind)
        yield Note(f"{kind} is private to keras.applications, and must be named with its module.")


def _kind(layer: Component) -> str:
    is_private = str(layer.fields.get("module")).startswith("keras.src.applications.")
    return layer.class_name if is_private else ""


def _reverse(model: Component, migration: Migration) -> Iterator[Note]:
    """No stock loader but Keras 3's finds these, so built-in layers take their place."""
    graph, rewriter = model.graph, migration.rewriter
    if graph is None or not any(map(_kind, graph.layers)):
        return
    for layer in graph.layers:
        kept: dict[str, Any] = {key: layer.settings.get(key) for key in ("name", "dtype")}
        if _kind(layer) == "StochasticDepth":
            if layer.settings["drop_path_rate"]:
                yield Note("StochasticDepth, which only acts in training", "left out")
            layer.replace_with(built_in("Activation", activation="linear", **kept))
        elif _kind(layer) == "LayerScale":
            (gamma,) = layer.weights()
            shape = (1, 1, gamma.tensor.size, 1)
            kernel = gamma.rewritten(functools.partial(recipes.Reshaped, shape=shape))
            layer.set_weights([replace(kernel, role="kernel")])
            layer.replace_with(built_in("DepthwiseConv2D", kernel_size=1, use_bias=False, **kept))

    def make(layer: Component, number: int) -> Value | None:
        if _kind(layer) != "CustomScaleLayer":
            return None
        (kept, added), name = layer.calls[number].inputs, str(layer.name)
        scaling = built_in("Rescaling", scale=layer.settings["scale"], offset=0.0)
        scaled = rewriter.add_call(graph, name, scaling, added)
        return rewriter.add_call(graph, name, built_in("Add"), [kept, scaled])

    rewriter.replace_calls(model, make)
    yield Note("Built-in layers take the place of those that are private to keras.applications.")


PASS = Pass("application_layer", _rewrite, reverse=_reverse)

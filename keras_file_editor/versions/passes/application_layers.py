"""The private layers of `keras.applications`, known by their class, name and arguments."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...model.graph import Component, Value, built_in
from ...tensors import recipes
from ..interface import Migration, Note, Pass

# {class: (its module, a part of each such layer's name, its own arguments)}
_APPLICATION_LAYERS: dict[str, tuple[str, str, set[str]]] = {
    "LayerScale": ("convnext", "convnext_", {"init_values", "projection_dim"}),
    "StochasticDepth": ("convnext", "convnext_", {"drop_path_rate"}),
    "CustomScaleLayer": ("inception_resnet_v2", "custom_scale_layer", {"scale"}),
}


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Name the module of a private class, so that Keras finds it."""
    kind = layer.class_name.removeprefix("Custom>")
    if kind not in _APPLICATION_LAYERS:
        return
    module, name_part, arguments = _APPLICATION_LAYERS[kind]
    # A user's class of the same name would have other arguments, or other layer names.
    if layer.settings.keys() - {"name", "trainable", "dtype"} != arguments:
        return
    if name_part in layer.settings.get("name", "") and kind not in migration.custom:
        layer.class_name = kind
        layer.fields.update(module=f"keras.src.applications.{module}", registered_name=kind)
        yield Note(f"{kind} is private to keras.applications, and must be named with its module.")


def _private_class(layer: Component) -> str:
    """The layer's class if that is private to `keras.applications`, and otherwise ''."""
    is_private = str(layer.fields.get("module")).startswith("keras.src.applications.")
    return layer.class_name if is_private else ""


def _reverse(model: Component, migration: Migration) -> Iterator[Note]:
    """Replace the model's private layers by built-in ones, since only Keras 3 can load them."""
    graph, rewriter = model.graph, migration.rewriter
    if graph is None or not any(map(_private_class, graph.layers)):
        return
    for layer in graph.layers:
        kept: dict[str, Any] = {key: layer.settings.get(key) for key in ("name", "dtype")}
        if _private_class(layer) == "StochasticDepth":
            if layer.settings["drop_path_rate"]:
                yield Note("StochasticDepth, which only acts in training", "left out")
            layer.replace_with(built_in("Activation", activation="linear", **kept))
        elif _private_class(layer) == "LayerScale":
            # It scales each channel, as a depthwise convolution with a window of 1 x 1 does.
            (gamma,) = layer.weights()
            shape = (1, 1, gamma.tensor.size, 1)
            kernel = gamma.rewritten(functools.partial(recipes.Reshaped, shape=shape))
            layer.set_weights([replace(kernel, role="kernel")])
            layer.replace_with(built_in("DepthwiseConv2D", kernel_size=1, use_bias=False, **kept))

    def as_scaled_sum(layer: Component, number: int) -> Value | None:
        """Add `shortcut + scale * branch` for a call of a CustomScaleLayer. None for others."""
        if _private_class(layer) != "CustomScaleLayer":
            return None
        shortcut, branch = layer.calls[number].inputs
        name = str(layer.name)
        scaling = built_in("Rescaling", scale=layer.settings["scale"], offset=0.0)
        scaled = rewriter.add_call(graph, name, scaling, branch)
        return rewriter.add_call(graph, name, built_in("Add"), [shortcut, scaled])

    rewriter.replace_calls(model, as_scaled_sum)
    yield Note("Built-in layers take the place of those that are private to keras.applications.")


PASS = Pass("application_layer", _rewrite, reverse=_reverse)

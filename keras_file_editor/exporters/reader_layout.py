"""A model's weights as another reader looks for them: by path, in flat lists, or by name."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..base import names
from ..base.errors import RepairError
from ..model import layer_facts, owners
from ..model.checkpoint import Node, Weight
from ..model.graph import Component
from ..model.placement import placed_layers, sublayers

FlatLayers = dict[str, dict[str, Weight]]  # {layer name: {stored name: weight}}


def tree(model: Component) -> Node:
    """The weights in Keras 3's layout, for the model as the passes have left it."""
    objects = {path: o for path, o in owners.place(model).items() if not o.is_training_state}
    for path, (layer, _, _) in placed_layers(model).items():
        roles = layer_facts.configured_roles(layer.class_name, layer.settings)
        weights = objects[path].weights
        if len(weights) < len(roles):
            raise RepairError(
                f"the weights of the layer {layer.name!r} cannot be found, which is a gap in "
                "keras-file-editor."
            )
        named = {key: replace(each, role=role) for (key, each), role in zip(weights.items(), roles)}
        name = None if layer.implied_by else layer.name  # The config does not name an LSTM's cell.
        objects[path] = replace(objects[path], name=name, weights={**weights, **named})
    return owners.tree_of(objects)


def _scopes(layer: Component, scope: str, path: str = "") -> Iterator[tuple[str, str]]:
    """(path, the start of its weights' names) of a layer and its sublayers, as in TensorFlow.js."""
    yield path, scope
    for number, (relative, inner) in enumerate(sublayers(layer)):
        inner_scope = scope
        if layer.graph:
            inner_scope = str(inner.name)
        elif layer_facts.of(layer.class_name).directions:  # As in `bidirectional/forward_lstm`.
            direction = relative.removesuffix("_layer")
            inner_scope = f"{scope}/{direction}_{layer.settings['layer'].name}"
        elif layer.class_name == "StackedRNNCells":
            inner_scope = f"{scope}/RNNCell_{number}"
        elif layer.class_name in layer_facts.ATTENTION:
            projection_names = layer_facts.projections(layer.class_name, layer.settings)
            inner_scope = f"{scope}/{projection_names[relative]}"  # As in `attention/query`.
        yield from _scopes(inner, inner_scope, names.join(path, relative))


def _flat_list(layer: Component, layer_path: str, root: Node) -> dict[str, Weight]:
    """By stored name, the weights of one top-level layer: first those that train, then the rest."""
    placed = placed_layers(layer, as_in_keras_2=True)
    trainable, frozen = [], []
    for path, scope in _scopes(layer, str(layer.name)):
        inner, _, trains = placed[path]
        for key, weight in root[names.join(layer_path, path)].weights.items():
            role = weight.role or f"weight_{key}"
            if role == "kernel" and inner.class_name.startswith("Depthwise"):
                role = "depthwise_kernel"
            if trains and role not in layer_facts.STATISTICS:
                trainable.append((f"{scope}/{role}", weight))
            else:
                frozen.append((f"{scope}/{role}", weight))
    return dict(trainable + frozen)


def flat_lists(model: Component, root: Node) -> FlatLayers:
    """Each layer's weights as a legacy file lists them."""
    return {str(layer.name): _flat_list(layer, path, root) for path, layer in sublayers(model)}

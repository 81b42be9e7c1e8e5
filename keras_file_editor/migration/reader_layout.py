"""A model's weights as another reader looks for them: by path, in flat lists, or by name."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..base import names
from ..base.errors import RepairError
from ..model import layer_facts
from ..model.checkpoint import Checkpoint, Node, Weight, assemble
from ..model.graph import Component
from ..model.placement import placed_layers, sublayers
from .interface import Migration
from .passes import hard_sigmoid

FlatLayers = dict[str, dict[str, Weight]]  # {layer name: {stored name: weight}}


def _listed(layer: Component) -> dict[str, Component]:
    """The sublayers that the config lists, and that a pass may therefore move or replace."""
    return {path: inner for path, inner in sublayers(layer) if not inner.implied_by}


def has_weights(layer: Component) -> bool:
    inner = (placed.layer.class_name for placed in placed_layers(layer).values())
    return not layer_facts.WITH_WEIGHTS.isdisjoint(inner)


def by_layer(model: Component, current: Checkpoint) -> dict[Component, Node]:
    """What `current` stores for each layer of `model`. The two have the same layer names."""
    held: dict[Component, Node] = {}
    shared: dict[object, Node] = {}

    def visit(ours: Component, theirs: Component, node: Node) -> None:
        if key := theirs.fields.get("shared_object_id"):  # Keras stores a shared layer once.
            node = shared.setdefault(key, node) if node.holds_data() else shared.get(key, node)
        members = _listed(theirs)
        by_name = {inner.name: path for path, inner in members.items()}
        for path, inner in _listed(ours).items():
            place = by_name.get(inner.name) if ours.graph else path
            if place in members:
                visit(inner, members[place], node.get(place) or Node())
        own = {path.partition("/")[0] for path in members}
        children = {} if ours.graph else {k: c for k, c in node.children.items() if k not in own}
        held[ours] = replace(node, children=children)

    assert current.architecture
    visit(model, current.architecture, current.root)
    return held


def tree(migration: Migration) -> Node:
    """The weights in Keras 3's layout, for the model as the passes have left it."""
    nodes: dict[str, Node] = {}
    for path, (layer, _, _) in placed_layers(migration.model).items():
        for place, node in migration.held.get(layer, Node()).walk(path):
            nodes.setdefault(place, replace(node, children={}))
        node = nodes.get(path, Node())
        roles = layer_facts.configured_roles(layer.class_name, layer.settings)
        if len(node.weights) < len(roles):
            raise RepairError(
                f"the weights of the layer {layer.name!r} cannot be found, which is a gap in "
                "keras-file-editor."
            )
        factors = migration.column_factors.get(layer.implied_by or layer)
        weights = {
            key: hard_sigmoid.scaled(replace(weight, role=role), factors)
            for (key, weight), role in zip(node.weights.items(), roles)
        }
        node = replace(node, weights={**node.weights, **weights}, groups={"vars": {}})
        nodes[path] = node.named(None if layer.implied_by else layer.name)
    return assemble(nodes)


def _scopes(layer: Component, scope: str, path: str = "") -> Iterator[tuple[str, str]]:
    """(path, the start of its weights' names) of a layer and its sublayers, as in TensorFlow.js."""
    yield path, scope
    for number, (relative, inner) in enumerate(sublayers(layer)):
        own = scope
        if layer.graph:
            own = str(inner.name)
        elif layer.class_name == "Bidirectional":
            own = f"{scope}/{relative.removesuffix('_layer')}_{layer.settings['layer'].name}"
        elif layer.class_name == "StackedRNNCells":
            own = f"{scope}/RNNCell_{number}"
        elif layer.class_name in layer_facts.ATTENTION:
            own = f"{scope}/{layer_facts.projections(layer.class_name, layer.settings)[relative]}"
        yield from _scopes(inner, own, names.join(path, relative))


def flat_lists(model: Component, root: Node) -> FlatLayers:
    """Each layer's weights as a legacy file lists them: those that train come first."""
    layers: FlatLayers = {}
    for top, layer in sublayers(model):
        placed, listed = placed_layers(layer), []
        for path, scope in _scopes(layer, str(layer.name)):
            inner, _, trains = placed[path]
            for key, weight in root[names.join(top, path)].weights.items():
                role = weight.role or f"weight_{key}"
                if role == "kernel" and inner.class_name.startswith("Depthwise"):
                    role = "depthwise_kernel"
                is_frozen = not trains or role in layer_facts.STATISTICS
                listed.append((is_frozen, f"{scope}/{role}", weight))
        listed.sort(key=lambda item: item[0])
        layers[str(layer.name)] = {name: weight for _, name, weight in listed}
    return layers

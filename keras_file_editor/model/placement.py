"""Which layer of a config Keras stores at which path."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ..base import names
from . import layer_facts
from .checkpoint import Layer, Node, Weight, chosen_name
from .graph import Component, find_all
from .old_keys import current_paths


class Placed(NamedTuple):
    layer: Component
    position: int  # Among its siblings.
    trains: bool


def stored_class(layer: Component) -> str:
    """Older Keras 3 writes one class under the name that it is exported by."""
    return layer_facts.usual_name(layer.class_name)


def _keyed(members: Iterable[Component], prefix: str) -> Iterator[tuple[str, Component]]:
    seen: Counter[str] = Counter()
    for member in members:
        stem = names.class_key(stored_class(member))
        yield f"{prefix}/{names.numbered(stem, seen[stem])}", member
        seen[stem] += 1


def _implied(class_name: str, source: Component, **more: Any) -> Component:
    settings = {key: value for key, value in source.settings.items() if key != "name"}
    return Component(class_name, settings | more, implied_by=source.implied_by or source)


def sublayers(layer: Component) -> Iterator[tuple[str, Component]]:
    """(relative path, layer) of what a built-in layer or model holds, in the order it is built."""
    class_name, settings = stored_class(layer), layer.settings
    held = {key: value for key, value in settings.items() if isinstance(value, Component)}
    if layer.graph:
        members = [member for member in layer.layers if not member.is_operation]
        if layer.graph.is_sequential:
            members = [member for member in members if member.class_name != "InputLayer"]
        yield from _keyed(members, "layers")
    elif cell := layer_facts.of(class_name).cell:
        yield "cell", _implied(cell, layer)
    elif class_name in layer_facts.ATTENTION:
        bias_axes = "" if settings.get("use_bias", True) else None
        for key in layer_facts.projections(class_name, settings):
            yield key, _implied("EinsumDense", layer, bias_axes=bias_axes)
    elif (directions := layer_facts.of(class_name).directions) and "layer" in held:
        for key in directions:
            source = held.get(key, held["layer"])
            yield key, _implied(source.class_name, source)
    elif class_name == "StackedRNNCells":
        yield from _keyed(find_all(Component, settings.get("cells")), "cells")
    elif class_name in layer_facts.WRAPPERS:
        yield from ((key, held[key]) for key in ("layer", "cell") if key in held)


def placed_layers(model: Component | None, *, as_in_keras_2: bool = False) -> dict[str, Placed]:
    """The model and every layer in it, by path.

    In Keras 3 a layer's own flag says whether it trains, so one layer of a frozen backbone can. In
    Keras 2, and in the order of any legacy file, a frozen layer freezes all that is inside it.
    """
    placed: dict[str, Placed] = {}

    def visit(path: str, layer: Component, position: int, may_train: bool) -> None:
        trains = may_train and bool(layer.settings.get("trainable", True))
        placed[path] = Placed(layer, position, trains)
        for index, (relative, held) in enumerate(sublayers(layer)):
            visit(names.join(path, relative), held, index, trains or not as_in_keras_2)

    if model:
        visit("", model, 0, True)
    return placed


def freeze_as_keras_2_does(model: Component) -> set[Component]:
    """Mark each layer inside a frozen one as frozen itself, which is how Keras 3 says the same.

    Returns the layers that were not marked before.
    """
    marked = set()
    for layer, _, trains in placed_layers(model, as_in_keras_2=True).values():
        if not trains and layer.class_name != "InputLayer" and layer.settings.get("trainable", 1):
            (layer.implied_by or layer).settings["trainable"] = False
            marked.add(layer)
    return marked


def _with_roles(node: Node, layer: Component, trains: bool) -> Mapping[str, Weight]:
    roles = layer_facts.configured_roles(layer.class_name, layer.settings)
    if list(node.weights) != [str(index) for index in range(len(roles))]:
        return node.weights
    # Which weights of a quantized or LoRA layer train is not for the config to say.
    plain = not (layer_facts.quantization_mode(layer.settings) or layer.settings.get("lora_rank"))
    return {
        key: replace(
            weight,
            role=weight.role or role,
            trainable=(trains and role not in layer_facts.STATISTICS) if plain else None,
        )
        for (key, weight), role in zip(node.weights.items(), roles)
    }


def annotate(root: Node, model: Component | None) -> Node:
    """The tree with the names, classes and weight names that its config gives."""
    placed, current = placed_layers(model), current_paths(root)

    def describe(path: str, node: Node) -> Node:
        place = current[path]
        if place not in placed:  # Keras 2 stores attention's sublayers as `_query_dense`.
            parent, key = names.split(place)
            place = names.join(parent, key.removeprefix("_"))
        if place not in placed:
            return node
        described, position, trains = placed[place]
        if node.layer and node.layer.position is not None:
            position = node.layer.position
        layer = Layer(
            stored_class(described).rpartition(">")[2], described.settings, position, place
        )
        node = replace(node, layer=layer, weights=_with_roles(node, described, trains))
        # A chosen name stored beside the weights outranks the config: it moved with them.
        return replace(node, name=chosen_name(path, node) or described.name or node.name)

    return root.mapped(describe)


def reannotate(root: Node, old: Component | None, new: Component | None) -> Node:
    """The tree after its config was edited: each object follows the layer that described it."""
    before, after = placed_layers(old), placed_layers(new)

    def describe(path: str, node: Node) -> Node:
        place = node.layer.config_path if node.layer else None
        if not node.layer or place not in before or place not in after:
            return node
        was, now = before[place], after[place]
        if now.layer.class_name != was.layer.class_name:
            return node
        layer = replace(node.layer, options=now.layer.settings)
        # Weights keep their names: the new config does not change what they are.
        if now.trains != was.trains:
            node = replace(node, weights=_with_roles(node, now.layer, now.trains))
        is_renamed = now.layer.name != was.layer.name
        return replace(node.named(now.layer.name) if is_renamed else node, layer=layer)

    return root.mapped(describe)


def owning_layers(placed: Mapping[str, Placed]) -> dict[str, Component]:
    """Those of the placed layers that the config lists in their own right, by path.

    An LSTM's cell is only implied, and so are the two directions of a Bidirectional with all that
    is in them. Their weights belong to the LSTM and to the Bidirectional.
    """
    implied = {path for path, each in placed.items() if each.layer.implied_by}
    return {
        path: each.layer
        for path, each in placed.items()
        if not implied or implied.isdisjoint(names.ancestors(path))
    }


def owner_of(path: str, owners: Mapping[str, Component]) -> tuple[Component, str]:
    """(the layer that owns the object at `path`, the object's path below that layer's)"""
    home = path
    while home not in owners:
        home = names.split(home)[0]
    return owners[home], path[len(home) :].lstrip("/")


def owned_parts(layer: Component) -> dict[str, Component]:
    """The layer and the sublayers that it implies, by the paths that `layer.objects` uses."""
    if layer.graph:
        return {"": layer}
    placed = placed_layers(layer)
    owners = owning_layers(placed)
    return {path: each.layer for path, each in placed.items() if owner_of(path, owners)[0] is layer}

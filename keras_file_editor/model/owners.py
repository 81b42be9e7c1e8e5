"""Handing stored objects to the layers of a graph, and giving them their paths again afterwards.

Keras stores a layer's weights under its class and its place in the model. If a Dense is put in
front of these two, the same weights need other paths:

    layers/dense    (encoder)        layers/dense      (new)
    layers/dense_1  (head)      ->   layers/dense_1    (encoder)
                                     layers/dense_2    (head)

So `attach` takes the paths off, passes and edits change the graph, and `place` works them out anew.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from ..base import names
from ..tensors import recipes
from . import layer_facts
from .checkpoint import Node, Weight, assemble
from .graph import Component
from .old_keys import current_paths
from .owned import OwnedObject, OwnedWeight
from .placement import owner_of, owning_layers, placed_layers, stored_class

Objects = dict[str, OwnedObject]  # By path.


def saved_weight(path: str, weight: Weight) -> OwnedWeight:
    return OwnedWeight(recipes.Saved(path), weight.tensor, weight.role)


def objects_of(root: Node) -> Objects:
    """The objects of a tree in Keras 3's layout, under the paths that Keras 3 uses today."""
    current, objects = current_paths(root), {}
    for path, node in root.walk():
        if node.is_object:
            weights = {k: saved_weight(names.join(path, k), w) for k, w in node.weights.items()}
            objects[current[path]] = OwnedObject("", node.name, path, weights, node.assets)
    return objects


def sharing_key(layer: Component) -> object | None:
    """Equal for the entries that a config has for one layer which several models share."""
    number = layer.fields.get("shared_object_id")
    return (number, layer.class_name, layer.name) if isinstance(number, int) else None


def _restore_sharing(layers: Iterable[Component]) -> None:
    """Give the first entry of a shared layer the number that only its later entries have.

    Keras numbers a layer when it meets it again. By then a Sequential has copied the first entry.
    """
    unnumbered: dict[tuple[str, str | None], Component] = {}
    numbers_seen = set()
    for layer in layers:
        key = sharing_key(layer)
        if key is None:
            unnumbered.setdefault((layer.class_name, layer.name), layer)
        elif key not in numbers_seen:
            numbers_seen.add(key)
            first = unnumbered.get((layer.class_name, layer.name))
            if first and first.owns_data and not layer.owns_data:
                first.fields["shared_object_id"] = layer.fields["shared_object_id"]


def attach(model: Component, objects: Mapping[str, OwnedObject]) -> None:
    """Give each object to the innermost layer that the config lists at or above its path."""
    placed = placed_layers(model)
    owners = owning_layers(placed)
    for path, stored in objects.items():
        if path not in placed:  # Keras 2 stores attention's `query_dense` as `_query_dense`.
            parent, key = names.split(path)
            usual = names.join(parent, key.removeprefix("_"))
            path = usual if usual in placed and usual not in objects else path
        layer, relative = owner_of(path, owners)
        layer.objects[relative] = stored
    _restore_sharing(owners.values())
    first_entries: dict[object, Component] = {}
    for layer in owners.values():  # Keras stores a shared layer once, where it first meets it.
        first = first_entries.setdefault(sharing_key(layer) or layer, layer)
        if first is not layer and not layer.owns_data:
            for own, shared in zip(layer.walk(), first.walk()):
                own.objects = dict(shared.objects)


def stored_layers(model: Component) -> Iterator[tuple[str, Component, bool]]:
    """(path, layer, whether it trains) for each layer that Keras will store, in its order."""
    seen: set[object] = set()
    repeats: set[str] = set()
    for path, (layer, _, trains) in placed_layers(model).items():
        key = sharing_key(layer)
        if key in seen:
            repeats.add(path)
        elif not repeats or repeats.isdisjoint(names.ancestors(path)):
            seen |= {key} if key else set()
            yield path, layer, trains


def place(model: Component) -> Objects:
    """What the model's layers own, under the paths where Keras will look for it.

    This also puts the layers of each graph in Keras's order, which those paths depend on.
    """
    for each in placed_layers(model).values():
        if each.layer.graph:
            each.layer.graph.sort_as_keras_does()
    objects: Objects = {}
    for path, layer, _ in stored_layers(model):
        for relative, owned in layer.objects.items():
            objects[names.join(path, relative)] = owned
        own = objects.get(path, OwnedObject())
        roles = layer_facts.configured_roles(layer.class_name, layer.settings)
        if [*own.weights] == [str(number) for number in range(len(roles))]:
            with_roles = zip(own.weights.items(), roles)
            own = replace(
                own, weights={k: replace(w, role=w.role or r) for (k, w), r in with_roles}
            )
        objects[path] = replace(own, class_name=stored_class(layer), name=layer.name or own.name)
    return objects


def tree_of(objects: Mapping[str, OwnedObject]) -> Node:
    nodes = {}
    for path, owned in objects.items():
        weights = {key: Weight(each.tensor, each.role) for key, each in owned.weights.items()}
        nodes[path] = Node(weights, groups={"vars": {}}, assets=owned.assets).named(owned.name)
    return assemble(nodes)

"""From a TensorFlow checkpoint's object graph to a tree of layers."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..base import names
from ..edits.owned_slots import StoredOptimizer
from ..formats.keras_files.legacy import key_for
from ..model import layer_facts
from ..model.automatic_names import class_behind
from ..model.checkpoint import Checkpoint
from ..model.export import GraphObject
from ..model.graph import Component
from ..model.owned import OwnedObject, OwnedWeight
from ..model.owners import saved_weight
from ..model.placement import sublayers
from ..tensors import recipes
from . import old_weights, optimizer_state
from .legacy_layout import LayerTree

_LISTED = re.compile(r"layer_with_weights-(\d+)")
# Other ways to the same variables, and what is not the model's.
_ASIDE = re.compile(
    r"layer-\d+|(trainable_|non_trainable_|_all_)?variables|keras_api|signatures|save_counter"
    r"|regularization_losses|(layer_)?metrics|_?optimizer|layers|token_counts|_?seed_generator"
    r"|_random_generator|_rng"
)
_KERAS3 = {"_all_variables", "_operations", "_layers", "_functional"}
_NOT_WEIGHTS = re.compile(
    r"optimizer(?!/_trainable_variables)|\.OPTIMIZER_SLOT|save_counter|global_step|seed_generator|_metric|_loss_tracker|/Adam(_1)?$|beta\d_power"
)


def _layer_name(scope: str, known: set[str | None]) -> str | None:
    """The layer's name in a variable's scope, such as `dense` in `model/dense`.

    A name may hold slashes itself, for which Keras 3 has underscores, so the longest end of the
    scope that is a `known` name wins.
    """
    keys = re.sub(r"/\w*_cell(_\d+)?$", "", scope).split("/")
    ends = ["_".join(keys[start:]) for start in range(len(keys))]
    name = next((end for end in ends if end in known), ends[-1])
    return None if class_behind(name) in layer_facts.WRAPPERS else name or None


def unfold(saved: Checkpoint, tree: LayerTree, config: Component, start: int = 0) -> None:
    """Add the checkpoint's variables to the tree, by following its graph of objects.

    With a config, each layer is found by its name. Without one, attributes keep their names and
    lists their order. A checkpoint with no usable graph goes by its variables' names.
    `start` is the
    object that `config` describes, if that is one layer and not the whole model.
    """
    graph = saved.export.objects
    weights = saved.root.all_weights()
    if not graph or any(_KERAS3 & item.children.keys() for item in graph):
        return _by_stored_names(saved, tree)
    seen = {0}

    def members(item: GraphObject) -> tuple[list[OwnedWeight], list[tuple[str, GraphObject]]]:
        """Its own variables and the objects that it holds, but for those already seen."""
        own, inner = [], []
        children = item.children
        if {"vector_u", "layer"} <= children.keys():  # It shares its layer's kernel.
            children = graph[children["layer"]].children | {"vector_u": children["vector_u"]}
        for key, index in children.items():
            child = graph[index]
            if (
                index in seen
                or _ASIDE.fullmatch(key)
                or child.slots
                or "_iterations" in child.children
            ):
                continue
            seen.add(index)
            if len(child.values) == 1 and (stored := next(iter(child.values))) in weights:
                scope = child.values[stored].rpartition("/")[0]
                own.append(
                    OwnedWeight(recipes.Saved(stored), weights[stored].tensor, key, scope=scope)
                )
            else:
                inner.append((key, child))
        return own, inner

    def visit(item: GraphObject, path: str, position: int | None) -> None:
        own, inner = members(item)
        name = _layer_name(own[0].scope, tree.model_names) if own and not inner else None
        is_list = bool(inner) and all(key.isdecimal() for key, _ in inner)
        if own:
            tree.add_layer(path, own, old_weights.class_from_roles(own), {}, name, position)
        elif not is_list or position is not None:
            tree.objects[path] = OwnedObject("", position=position)
        for key, child in inner:
            if listed := _LISTED.fullmatch(key):
                visit(child, names.join(path, "layers", key), int(listed[1]))
            elif is_list:
                visit(
                    child,
                    names.join(path, "layers" if position is not None else "", f"item-{key}"),
                    int(key),
                )
            else:
                visit(child, names.join(path, key_for(key)), None)

    def visit_lookup(item: GraphObject, path: str, layer: Component) -> None:
        """Its vocabulary is in the config. Keras 3 wants the idf weights in the file as well."""
        inner = item.children.get("_lookup_layer")
        variable = (item if inner is None else graph[inner]).children.get("idf_weights")
        held = {}
        if variable is not None:
            stored = next(iter(graph[variable].values))
            held["idf_weights"] = saved_weight(stored, weights[stored])
        tree.objects[path] = OwnedObject(layer.class_name, layer.name, weights=held)
        if held and inner is not None:
            tree.objects[names.join(path, "_lookup_layer")] = OwnedObject("", weights=held)

    def visit_layer(item: GraphObject, path: str, layer: Component) -> None:
        seen.intersection_update({0})  # A config describes a shared layer in each of its places.
        if layer.class_name in layer_facts.LOOKUPS:
            visit_lookup(item, path, layer)
            return
        if not layer.graph and layer.class_name not in layer_facts.BUILT_IN_CLASSES:
            visit(item, path, None)
            placed = tree.objects.get(path, OwnedObject(""))
            tree.objects[path] = replace(placed, class_name=layer.class_name, name=layer.name)
            return
        tree.add_layer(path, members(item)[0], layer.class_name, layer.settings, layer.name)
        held = (graph[index] for key, index in item.children.items() if key.startswith("layer-"))
        by_name = {child.name: child for child in held if child.name}
        for position, (relative, member) in enumerate(sublayers(layer)):
            if layer.graph:
                child = by_name.get(member.name or "")
            else:
                child = _attribute(graph, item, relative, position)
            if child is not None:
                visit_layer(child, names.join(path, relative), member)

    if start or (config.graph and any(item.name for item in graph)):
        visit_layer(graph[start], "", config)
    else:
        visit(graph[0], "", None)


def _attribute(
    graph: Sequence[GraphObject], item: GraphObject, relative: str, position: int
) -> GraphObject | None:
    """The sublayer that Keras 3 stores at `relative`. Keras 2 numbered those in a list."""
    name, _, in_list = relative.lstrip("_").partition("/")
    index = item.children.get(name, item.children.get(f"_{name}"))
    if index is not None and in_list:
        index = graph[index].children.get(str(position))
    return None if index is None else graph[index]


def stored_optimizer(
    saved: Checkpoint, model: Component, objects: Mapping[str, OwnedObject]
) -> StoredOptimizer | None:
    """None if it cannot be carried over, or if some of its slots have no weight."""
    graph, weights = saved.export.objects, saved.root.all_weights()
    old = optimizer_state.optimizer_of(model)
    if not graph or "optimizer" not in graph[0].children or old is None:
        return None
    optimizer = graph[graph[0].children["optimizer"]]
    paths = {index: next(iter(item.values), "") for index, item in enumerate(graph)}
    stored = {index: saved_weight(p, weights[p]) for index, p in paths.items() if p in weights}
    if "_variables" in optimizer.children:  # From Keras 2.11 on, it lists them in order.
        listed = graph[optimizer.children["_variables"]].children.values()
        if not stored.keys() >= {*listed}:
            return None
        product = stored.get(optimizer.children.get("_u_product", -1))
        variables = optimizer_state.in_keras_3_order([stored[n] for n in listed], old, product)
        return StoredOptimizer(old.name, variables) if variables else None
    # An older optimizer says for each slot which weight it is for.
    slots = {(paths.get(owner), name): stored.get(slot) for owner, name, slot in optimizer.slots}
    owners = {
        weight.recipe.sources()[0]: names.join(path, key)
        for path, owned in objects.items()
        for key, weight in owned.weights.items()
    }
    with_slots = {source for source, _ in slots}
    trained = [source for source in owners if source in with_slots]
    wanted = [(source, name) for run in old.slot_runs for source in trained for name in run]
    found = [slot for key in wanted if (slot := slots.get(key))]
    steps = stored.get(optimizer.children.get("iter", -1))
    if (
        steps is None
        or not len(found) == len(slots) == len(wanted)
        or (old.slot_runs and not found)
    ):
        return None
    variables = [*optimizer_state.counters(steps, old.settings), *found]
    return StoredOptimizer(old.name, variables, trained=tuple(owners[each] for each in trained))


def _by_stored_names(saved: Checkpoint, tree: LayerTree) -> None:
    """Keras 3 and TensorFlow 1 leave only each variable's name to go by."""
    layers: dict[str, list[OwnedWeight]] = {}
    seen = set()
    for path, weight in saved.root.all_weights().items():
        name = weight.stored_name or path
        if not _NOT_WEIGHTS.search(f"{path} {name}") and (name not in seen or "/" not in name):
            seen.add(name)  # An export holds each variable twice.
            old = old_weights.of_stored(path, name, weight.tensor, False)
            scope = old.scope or names.split(path)[0]
            layers.setdefault(scope, []).append(replace(old, scope=scope))
    tree.is_by_order = True
    tree.objects[""] = OwnedObject("")
    tree.add_sublayers("", list(layers.values()))

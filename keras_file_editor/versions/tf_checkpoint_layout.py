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
_SKIPPED_KEYS = re.compile(
    r"layer-\d+|(trainable_|non_trainable_|_all_)?variables|keras_api|signatures|save_counter"
    r"|regularization_losses|(layer_)?metrics|_?optimizer|layers|token_counts|_?seed_generator"
    r"|_random_generator|_rng"
)
_KEYS_OF_KERAS_3 = {"_all_variables", "_operations", "_layers", "_functional"}
_NOT_WEIGHTS = re.compile(
    r"optimizer(?!/_trainable_variables)|\.OPTIMIZER_SLOT|save_counter|global_step|seed_generator|_metric|_loss_tracker|/Adam(_1)?$|beta\d_power"
)


def _layer_name(scope: str, known: set[str | None]) -> str | None:
    """The layer's name in a variable's scope, such as `dense` in `model/dense`.

    A name may hold slashes itself, for which Keras 3 has underscores, so the longest end of the
    scope that is a `known` name wins.
    """
    # A cell goes by its layer's name: `lstm/lstm_cell_1` is `lstm`.
    keys = re.sub(r"/\w*_cell(_\d+)?$", "", scope).split("/")
    ends = ["_".join(keys[start:]) for start in range(len(keys))]
    name = next((end for end in ends if end in known), ends[-1])
    # A name such as `time_distributed` is the wrapper's, and not that of the layer with the
    # weights.
    return None if class_behind(name) in layer_facts.WRAPPERS else name or None


def unfold(saved: Checkpoint, tree: LayerTree, config: Component, start: int = 0) -> None:
    """Add the checkpoint's variables to the tree, by following its graph of objects.

    With a config, each layer is found by its name. Without one, attributes keep their names and
    lists their order. A checkpoint with no usable graph goes by its variables' names.

    `start` is the object that `config` describes, if that is one layer and not the whole model.
    """
    graph = saved.export.objects
    is_from_keras_3 = any(_KEYS_OF_KERAS_3 & item.children.keys() for item in graph)
    if not graph or is_from_keras_3:
        _by_stored_names(saved, tree)
    elif start or (config.graph and any(item.name for item in graph)):
        # A config is of use for a whole model only if the graph has names to find its layers by.
        _ObjectWalk(saved, tree).add_described(graph[start], "", config)
    else:
        _ObjectWalk(saved, tree).add_undescribed(graph[0], "", None)


class _ObjectWalk:
    """Goes through a checkpoint's graph of objects, and adds each object to a `LayerTree`."""

    def __init__(self, saved: Checkpoint, tree: LayerTree) -> None:
        self.graph, self.weights = saved.export.objects, saved.root.all_weights()
        self.tree = tree
        self.seen = {0}  # Indices in the graph. 0 is the root, the model itself.

    def take_members(
        self, item: GraphObject
    ) -> tuple[list[OwnedWeight], list[tuple[str, GraphObject]]]:
        """The object's own variables, and (key, object) for the other objects that it holds.

        All are marked as seen, and those that were seen before are left out.
        """
        variables, inner = [], []
        children = item.children
        if {"vector_u", "layer"} <= children.keys():
            # A SpectralNormalization shares its layer's kernel.
            children = self.graph[children["layer"]].children | {"vector_u": children["vector_u"]}
        for key, index in children.items():
            child = self.graph[index]
            is_optimizer = child.slots or "_iterations" in child.children
            if index in self.seen or _SKIPPED_KEYS.fullmatch(key) or is_optimizer:
                continue
            self.seen.add(index)
            # A variable is an object with one value, {its path in the file: its own name}.
            if len(child.values) == 1 and (path := next(iter(child.values))) in self.weights:
                scope = child.values[path].rpartition("/")[0]
                tensor = self.weights[path].tensor
                variables.append(OwnedWeight(recipes.Saved(path), tensor, key, scope=scope))
            else:
                inner.append((key, child))
        return variables, inner

    def add_undescribed(self, item: GraphObject, path: str, position: int | None) -> None:
        """Add an object that no config describes, and all below it.

        `position` is its place in a list, if it is in one.
        """
        variables, inner = self.take_members(item)
        # TensorFlow stores a list as an object with the keys `0`, `1` and so on.
        is_list = bool(inner) and all(key.isdecimal() for key, _ in inner)
        if variables:
            # The variables' scope is taken for the layer's name only if it has no sublayers.
            name = None if inner else _layer_name(variables[0].scope, self.tree.model_names)
            kind = old_weights.class_from_roles(variables)
            self.tree.add_layer(path, variables, kind, {}, name, position)
        elif not is_list or position is not None:
            # A list is no object in Keras 3, unless it is itself a member of a list.
            self.tree.objects[path] = OwnedObject("", position=position)
        for key, child in inner:
            if listed := _LISTED.fullmatch(key):  # A model's layer, as `layer_with_weights-2`.
                layer_number = int(listed[1])
                self.add_undescribed(child, names.join(path, "layers", key), layer_number)
            elif is_list:
                container = "" if position is None else "layers"
                self.add_undescribed(child, names.join(path, container, f"item-{key}"), int(key))
            else:
                self.add_undescribed(child, names.join(path, key_for(key)), None)

    def add_lookup(self, item: GraphObject, path: str, layer: Component) -> None:
        """Add a lookup layer with its idf weights, which Keras 3 wants in the file.

        Its vocabulary is in the config.
        """
        # A TextVectorization has its lookup inside it. Its weights are then stored for both.
        inner = item.children.get("_lookup_layer")
        lookup = item if inner is None else self.graph[inner]
        variable = lookup.children.get("idf_weights")
        weights = {}
        if variable is not None:
            stored = next(iter(self.graph[variable].values))
            weights["idf_weights"] = saved_weight(stored, self.weights[stored])
        self.tree.objects[path] = OwnedObject(layer.class_name, layer.name, weights=weights)
        if weights and inner is not None:
            self.tree.objects[names.join(path, "_lookup_layer")] = OwnedObject("", weights=weights)

    def add_described(self, item: GraphObject, path: str, layer: Component) -> None:
        """Add the object that the config describes as `layer`, and its sublayers."""
        graph, tree = self.graph, self.tree
        self.seen = {0}  # A config describes a shared layer in each of its places.
        if layer.class_name in layer_facts.LOOKUPS:
            self.add_lookup(item, path, layer)
            return
        if not layer.graph and layer.class_name not in layer_facts.BUILT_IN_CLASSES:
            # A custom layer. The config gives its class and name, but not what is inside it.
            self.add_undescribed(item, path, None)
            placed = tree.objects.get(path, OwnedObject(""))
            tree.objects[path] = replace(placed, class_name=layer.class_name, name=layer.name)
            return
        variables, _ = self.take_members(item)
        tree.add_layer(path, variables, layer.class_name, layer.settings, layer.name)
        listed = (graph[index] for key, index in item.children.items() if key.startswith("layer-"))
        by_name = {child.name: child for child in listed if child.name}
        for position, (relative, member) in enumerate(sublayers(layer)):
            if layer.graph:
                child = by_name.get(member.name or "")
            else:
                child = _attribute(graph, item, relative, position)
            if child is not None:
                self.add_described(child, names.join(path, relative), member)


def _attribute(
    graph: Sequence[GraphObject], item: GraphObject, relative: str, position: int
) -> GraphObject | None:
    """The object of the sublayer that Keras 3 stores at `relative` below `item`, or None.

    Keras 2 may have `_` before the attribute's name. It numbered the members of a list, so for
    `cells/lstm_cell` the key is `position`.
    """
    name, _, in_list = relative.lstrip("_").partition("/")
    index = item.children.get(name, item.children.get(f"_{name}"))
    if index is not None and in_list:
        index = graph[index].children.get(str(position))
    return None if index is None else graph[index]


def stored_optimizer(
    saved: Checkpoint, model: Component, objects: Mapping[str, OwnedObject]
) -> StoredOptimizer | None:
    """The checkpoint's optimizer, with its variables in Keras 3's order.

    Returns None if it cannot be carried over, or if some of its slots have no weight.
    """
    graph, weights = saved.export.objects, saved.root.all_weights()
    old = optimizer_state.optimizer_of(model)
    if not graph or "optimizer" not in graph[0].children or old is None:
        return None
    # `graph[0]` is the model.
    optimizer = graph[graph[0].children["optimizer"]]
    # By its index in the graph, each variable's path in the file, and then its weight.
    paths = {index: next(iter(item.values), "") for index, item in enumerate(graph)}
    stored = {
        index: saved_weight(path, weights[path]) for index, path in paths.items() if path in weights
    }
    if "_variables" not in optimizer.children:
        return _from_named_slots(optimizer, old, paths, stored, objects)
    # From Keras 2.11 on, an optimizer lists its variables in order.
    listed = graph[optimizer.children["_variables"]].children.values()
    if any(index not in stored for index in listed):
        return None
    product = stored.get(optimizer.children.get("_u_product", -1))  # Only Nadam has one.
    variables = optimizer_state.in_keras_3_order([stored[index] for index in listed], old, product)
    return StoredOptimizer(old.name, variables) if variables else None


def _from_named_slots(
    optimizer: GraphObject,
    old: optimizer_state.OldOptimizer,
    paths: Mapping[int, str],
    stored: Mapping[int, OwnedWeight],
    objects: Mapping[str, OwnedObject],
) -> StoredOptimizer | None:
    """`stored_optimizer` for one from before Keras 2.11, which says whose each slot is.

    `paths` and `stored` have each variable's path in the file and its weight, by its index in the
    graph of objects.
    """
    # {(a weight's path in the file, a slot's name such as `m`): that slot}
    slots = {(paths.get(owner), name): stored.get(slot) for owner, name, slot in optimizer.slots}
    # {a weight's path in the file: its path in Keras 3}. Each has one source, as none is rewritten.
    new_paths = {
        weight.recipe.sources()[0]: names.join(path, key)
        for path, owned in objects.items()
        for key, weight in owned.weights.items()
    }
    with_slots = {source for source, _ in slots}
    trained = [source for source in new_paths if source in with_slots]
    expected = [(source, name) for run in old.slot_runs for source in trained for name in run]
    ordered = [slot for key in expected if (slot := slots.get(key))]
    steps = stored.get(optimizer.children.get("iter", -1))  # No object has the index -1.
    is_complete = len(ordered) == len(slots) == len(expected)
    lacks_its_slots = old.slot_runs and not ordered
    if steps is None or not is_complete or lacks_its_slots:
        return None
    variables = [*optimizer_state.counters(steps, old.settings), *ordered]
    trained_paths = tuple(new_paths[source] for source in trained)
    return StoredOptimizer(old.name, variables, trained=trained_paths)


def _by_stored_names(saved: Checkpoint, tree: LayerTree) -> None:
    """Add the checkpoint's variables to the tree, grouped into layers by their names.

    Checkpoints from Keras 3 and from TensorFlow 1 leave nothing else to go by.
    """
    layers: dict[str, list[OwnedWeight]] = {}
    seen = set()
    for path, weight in saved.root.all_weights().items():
        name = weight.stored_name or path
        is_repeat = name in seen and "/" in name  # An export holds each variable twice.
        if _NOT_WEIGHTS.search(f"{path} {name}") or is_repeat:
            continue
        seen.add(name)
        old = old_weights.of_stored(path, name, weight.tensor, is_keras1=False)
        scope = old.scope or names.split(path)[0]  # Without one, the path of its parent.
        layers.setdefault(scope, []).append(replace(old, scope=scope))
    tree.is_by_order = True
    tree.objects[""] = OwnedObject("")
    tree.add_sublayers("", list(layers.values()))

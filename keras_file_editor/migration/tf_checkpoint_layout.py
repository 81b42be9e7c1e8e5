"""From a TensorFlow checkpoint's object graph to a tree of layers."""

from __future__ import annotations

import re

from ..base import names
from ..edits.rebuild import PlacedObject
from ..formats.legacy import key_for
from ..model import layer_facts
from ..model.automatic_names import class_behind
from ..model.checkpoint import Checkpoint
from ..model.export import GraphObject
from ..tensors import recipes
from . import old_weights
from .legacy_layout import LayerTree
from .old_weights import OldWeight

_LISTED = re.compile(r"layer_with_weights-(\d+)")
# Other ways to the same variables, and what is not the model's.
_ASIDE = re.compile(
    r"layer-\d+|(trainable_|non_trainable_|_all_)?variables|keras_api|signatures|save_counter"
    r"|regularization_losses|(layer_)?metrics|_?optimizer|layers|token_counts|_?seed_generator"
)
_KERAS3 = {"_all_variables", "_operations", "_layers", "_functional"}
_NOT_WEIGHTS = re.compile(
    r"optimizer(?!/_trainable_variables)|\.OPTIMIZER_SLOT|save_counter|global_step|seed_generator|_metric|_loss_tracker|/Adam(_1)?$|beta\d_power"
)


def _layer_name(scope: str, known: set[str | None]) -> str | None:
    """The end of a scope. A name may hold slashes itself, for which Keras 3 has underscores."""
    keys = re.sub(r"/\w*_cell(_\d+)?$", "", scope).split("/")
    ends = ["_".join(keys[start:]) for start in range(len(keys))]
    name = next((end for end in ends if end in known), ends[-1])
    return None if class_behind(name) in layer_facts.WRAPPERS else name or None


def unfold(saved: Checkpoint, tree: LayerTree) -> None:
    graph = saved.export.objects
    weights = saved.root.all_weights()
    if not graph or any(_KERAS3 & item.children.keys() for item in graph):
        return _by_stored_names(saved, tree)
    seen = {0}

    def visit(item: GraphObject, path: str, position: int | None) -> None:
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
                    OldWeight(recipes.Saved(stored), key, scope, weights[stored].tensor.shape)
                )
            else:
                inner.append((key, child))
        name = _layer_name(own[0].scope, tree.model_names) if own and not inner else None
        is_list = bool(inner) and all(key.isdecimal() for key, _ in inner)
        if own:
            tree.unit(path, own, old_weights.class_from_roles(own), {}, name, position)
        elif not is_list or position is not None:
            tree.objects[path] = PlacedObject("", position=position)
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

    visit(graph[0], "", None)


def _by_stored_names(saved: Checkpoint, tree: LayerTree) -> None:
    """Keras 3 and TensorFlow 1 leave only each variable's name to go by."""
    layers: dict[str, list[OldWeight]] = {}
    seen = set()
    for path, weight in saved.root.all_weights().items():
        name = weight.stored_name or path
        if not _NOT_WEIGHTS.search(f"{path} {name}") and (name not in seen or "/" not in name):
            seen.add(name)  # An export holds each variable twice.
            old = old_weights.of_stored(path, name, weight.tensor.shape, False)
            layers.setdefault(old.scope or names.split(path)[0], []).append(
                old._replace(scope=old.scope or names.split(path)[0])
            )
    tree.is_by_order = True
    tree.objects[""] = PlacedObject("")
    tree.members("", list(layers.values()))

"""Telling optimizer and metric state from a model's own weights."""

from __future__ import annotations

from typing import Literal

from ..base import names
from ..tensors.tensor import Shape
from .checkpoint import Node
from .layer_facts import OPTIMIZERS

_OPTIMIZER_KEYS = {names.class_key(name) for name in OPTIMIZERS}


def is_optimizer(path: str, node: Node) -> bool:
    if node.layer:
        return "Optimizer" in (node.layer.built_in_class, node.layer.class_name)
    key = names.split(path)[1]
    first = node.weights.get("0")
    counts_steps = first is not None and not first.tensor.shape and first.tensor.dtype.kind in "iu"
    stems = {names.split_counter(names.class_key(text))[0] for text in (key, node.name or "")}
    return path == "optimizer" or (
        counts_steps and bool(path) and ("optimizer" in key or bool(stems & _OPTIMIZER_KEYS))
    )


def training_state(root: Node) -> dict[str, Literal["optimizer", "metrics"]]:
    """The topmost paths that hold optimizer or metric state rather than model weights."""
    found: dict[str, Literal["optimizer", "metrics"]] = {}

    def visit(path: str, node: Node) -> None:
        for key, child in node.children.items():
            place = names.join(path, key)
            owner = key.rpartition("\\")[0].rpartition("\\")[2] or key
            if child.layer is None and not child.weights and key in ("metrics", "_metrics"):
                if not child.is_object:
                    found[place] = "metrics"
                    continue
            elif owner == "metrics" and "\\" in key:
                found[place] = "metrics"
                continue
            if key == ".OPTIMIZER_SLOT" or is_optimizer(place, child):
                found[place] = "optimizer"
            else:
                visit(place, child)

    visit("", root)
    return found


def without_state(root: Node) -> Node:
    for path in training_state(root):
        root = root.with_node(path, None)
    return root


def weight_places(root: Node) -> dict[str, tuple[str | None, Shape]]:
    """Which model weight is where, and its shape."""
    weights = without_state(root).all_weights()
    return {path: (weight.origin, weight.tensor.shape) for path, weight in weights.items()}

"""Telling optimizer and metric state from a model's own weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from ..base import names
from ..tensors.tensor import Shape
from . import optimizer_facts
from .checkpoint import Checkpoint, Node
from .graph import Component
from .optimizer_facts import OPTIMIZERS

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


def optimizer_at(checkpoint: Checkpoint, path: str) -> tuple[str | None, Mapping[str, Any]]:
    """An optimizer's class and settings, as far as the model, the config or its name tells."""
    node, model = checkpoint.root.get(path) or Node(), checkpoint.architecture
    if node.layer and node.layer.built_in_class == "Optimizer":
        return node.layer.class_name, node.layer.options
    compiled = model.fields.get("compile_config") if model and path == "optimizer" else None
    described = compiled.get("optimizer") if isinstance(compiled, dict) else None
    if isinstance(described, Component):
        name = described.class_name.rpartition(">")[2]
        return optimizer_facts.class_called(name) or name, described.settings
    return optimizer_facts.class_called(
        described if isinstance(described, str) else node.name or ""
    ), {}


def other_optimizer(saved: Checkpoint, path: str, model: Checkpoint, model_path: str) -> str | None:
    """Why the saved state is not for the model's optimizer, if their classes differ."""
    ours, theirs = optimizer_at(saved, path)[0], optimizer_at(model, model_path)[0]
    if ours and theirs and ours != theirs:
        return f"it is {ours}'s, and the model has {theirs}"
    return None

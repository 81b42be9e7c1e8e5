"""LoRA factors that are stored beside their kernel.

Keras merges them into the kernel when it writes a `.keras` or a `.weights.h5`, and its loader
expects that. A legacy file and an Orbax checkpoint have the kernel and both factors apart.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ..model import layer_facts
from ..model.checkpoint import Checkpoint
from ..model.graph import Component
from ..model.owned import OwnedWeight
from ..model.owners import Objects
from ..model.placement import placed_layers
from ..tensors import recipes


def adapted_role(roles: Collection[str | None], settings: Mapping[str, Any]) -> str | None:
    """`kernel` or `embeddings`, if `roles` has that weight and both its LoRA factors. Else None."""
    for role in ("kernel", "embeddings"):
        if settings.get("lora_rank") and {role, *factor_roles(role)} <= {*roles}:
            return role
    return None


def factor_roles(role: str) -> tuple[str, str]:
    return f"lora_{role}_a", f"lora_{role}_b"


def merged(parts: list[recipes.Recipe], settings: Mapping[str, Any]) -> recipes.Recipe:
    """The recipe for `kernel + alpha / rank * (a @ b)`, where `parts` are the kernel, a and b."""
    kernel, first, second = parts
    factor = (settings.get("lora_alpha") or settings["lora_rank"]) / settings["lora_rank"]
    return recipes.LowRankSum(kernel, first, second, factor)


def has_unmerged_adapters(saved: Checkpoint) -> bool:
    """Whether any layer is stored with its LoRA factors beside its kernel."""
    return any(
        adapted_role([weight.role for weight in node.weights.values()], node.layer.options)
        for _, node in saved.root.walk()
        if node.layer and len(node.weights) > 2  # At least a kernel and two factors.
    )


def merge_adapters(objects: Objects, model: Component) -> None:
    """In `objects`, replace each kernel and its two LoRA factors by the merged kernel."""
    for path, (layer, _, _) in placed_layers(model).items():
        if path not in objects:
            continue
        by_role = {weight.role: weight for weight in objects[path].weights.values()}
        adapted = adapted_role(by_role.keys(), layer.settings)
        if adapted is None:
            continue
        parts = [by_role.pop(role) for role in (adapted, *factor_roles(adapted))]
        # The values for this file, and the recipe that makes them from any file.
        tensor = merged([recipes.Value(part.tensor) for part in parts], layer.settings).build({})
        recipe = merged([part.recipe for part in parts], layer.settings)
        by_role[adapted] = OwnedWeight(recipe, tensor, adapted)
        order = layer_facts.configured_roles(layer.class_name, layer.settings)
        if by_role.keys() == set(order):  # A layer with other weights than that stays as it is.
            weights = {str(number): by_role[role] for number, role in enumerate(order)}
            objects[path] = replace(objects[path], weights=weights)

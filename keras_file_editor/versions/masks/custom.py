"""The masks that a ported custom layer makes by its own `compute_mask`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...model.graph import Component, Value, find_all
from ...model.mask_rules import Mask, Masks
from ...runtime import symbolic, trial_layer
from ...runtime.keras_internals import import_keras
from ...runtime.screening import supplied_objects
from ..interface import Migration


def may_make_a_mask(layer: Component, custom: Mapping[str, Any]) -> bool:
    """Whether the user has supplied the layer's class, and the class overrides `compute_mask`."""
    if layer.is_built_in or layer.graph:
        return False
    supplied = supplied_objects(custom)
    kind = supplied.get(layer.fields.get("registered_name") or "") or supplied.get(layer.class_name)
    method = getattr(kind, "compute_mask", None)
    return method is not None and method is not import_keras().Layer.compute_mask


def own_mask(layer: Component, args: Any, migration: Migration) -> Masks:
    """The masks after a custom layer with its own `compute_mask`, whose inputs have no mask."""
    values = tuple(find_all(Value, args[:1]))  # `compute_mask` gets only the first argument.
    if not values or _gives_no_mask(layer, values, migration):
        return Masks()
    mask = Mask("own", (layer, *values))
    return Masks(mask, mask)


def _gives_no_mask(layer: Component, values: tuple[Value, ...], migration: Migration) -> bool:
    """Whether the layer's `compute_mask` returns None when its inputs, `values`, have no mask.

    That is the usual case, because most custom layers only pass on the mask that they get.
    """
    described = [migration.rewriter.describe(value) for value in values]
    with symbolic.tracing():
        tensors = [symbolic.placeholder(each["shape"], each["dtype"]) for each in described]
        instance = trial_layer.unbuilt(layer, migration.custom)
        try:
            mask = instance.compute_mask(tensors if len(tensors) > 1 else tensors[0], None)
        except Exception:  # The user's code may need real values.
            return False
    return all(each is None for each in import_keras().tree.flatten(mask))

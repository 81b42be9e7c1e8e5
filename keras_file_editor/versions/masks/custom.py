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
    """Whether the user has supplied its class, and that has a `compute_mask` of its own."""
    if layer.is_built_in or layer.graph:
        return False
    supplied = supplied_objects(custom)
    kind = supplied.get(layer.fields.get("registered_name") or "") or supplied.get(layer.class_name)
    method = getattr(kind, "compute_mask", None)
    return method is not None and method is not import_keras().Layer.compute_mask


def own_mask(layer: Component, args: Any, migration: Migration) -> Masks:
    """The mask after such a layer, when it is given none."""
    values = tuple(find_all(Value, args[:1]))
    if not values or _gives_no_mask(layer, values, migration):
        return Masks()
    mask = Mask("own", (layer, *values))
    return Masks(mask, mask)


def _gives_no_mask(layer: Component, values: tuple[Value, ...], migration: Migration) -> bool:
    """Most such layers only pass on the mask that they get, and here they get none."""
    described = [migration.rewriter.describe(value) for value in values]
    with symbolic.tracing():
        tensors = [symbolic.placeholder(each["shape"], each["dtype"]) for each in described]
        made = trial_layer.unbuilt(layer, migration.custom)
        try:
            mask = made.compute_mask(tensors if tensors[1:] else tensors[0], None)
        except Exception:  # The user's code may need real values.
            return False
    return all(each is None for each in import_keras().tree.flatten(mask))

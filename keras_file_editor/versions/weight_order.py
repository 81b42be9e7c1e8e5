"""One old layer's weights under Keras 3's names, order and shapes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ..base.errors import RepairError
from ..model import layer_facts
from ..model.owned import OwnedWeight
from ..model.provenance import Provenance
from . import lora
from .passes import cudnn, keras1_weights, theano_kernels


def _usual_order(held: Collection[str]) -> tuple[str, ...]:
    """The order of the built-in class that has the most of these weights."""
    orders = (facts.roles for facts in layer_facts.LAYERS.values())
    return max(orders, key=lambda roles: sum(role in held for role in roles))


def _with_lora_merged(weights: list[OwnedWeight], options: Mapping[str, Any]) -> list[OwnedWeight]:
    """The weights with a kernel's two LoRA factors added into it, if they are among them."""
    by_role = {str(weight.role): weight for weight in weights}
    role = lora.adapted_role(by_role.keys(), options)
    if role is None or len(by_role) < len(weights):
        return weights
    factors = [by_role.pop(each) for each in lora.factor_roles(role)]
    by_role[role] = by_role[role].rewritten(
        lambda *parts: lora.merged(list(parts), options), *factors
    )
    return list(by_role.values())


def in_keras3_form(
    weights: list[OwnedWeight], kind: str, options: Mapping[str, Any], source: Provenance
) -> list[OwnedWeight]:
    """A layer's weights with Keras 3's roles, order and axes.

    `kind` is its class, or empty if that is not known.
    """
    weights = _with_lora_merged(weights, options)
    roles = layer_facts.configured_roles(kind, options)
    renames = {"kernel": "embeddings"} if kind == "Embedding" else {"depthwise_kernel": "kernel"}
    if "pointwise_kernel" not in {weight.role for weight in weights}:
        weights = [
            replace(weight, role=renames.get(str(weight.role), weight.role)) for weight in weights
        ]
    held = {str(weight.role): weight for weight in weights}
    if len(roles) == len(weights) and not held.keys() & layer_facts.KNOWN_ROLES:
        weights = [replace(weight, role=role) for weight, role in zip(weights, roles)]  # `param_0`
    elif kind in layer_facts.WITH_WEIGHTS or held.keys() <= layer_facts.KNOWN_ROLES:
        order = roles if {*roles} == held.keys() else _usual_order(held.keys())
        weights = sorted(
            weights, key=lambda w: order.index(w.role) if w.role in order else len(order)
        )
    if not weights or weights[0].role != "kernel" or len(weights[0].shape) < 3:
        return cudnn.from_cudnn_layout(weights, kind)
    if source.is_before(2):
        if kind not in ("", "Conv1D", "Conv2D", "Conv3D"):
            raise RepairError(f"A {kind} from Keras 1 has no known exact conversion.")
        weights[0] = keras1_weights.with_keras3_axes(weights[0], held.get("bias"), kind, options)
    return theano_kernels.turned_round(weights, kind) if source.is_theano else weights

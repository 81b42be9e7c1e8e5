"""One old layer's weights under Keras 3's names, order and shapes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..base.errors import RepairError
from ..model import layer_facts
from ..model.owned import OwnedWeight
from ..model.provenance import Provenance
from . import lora
from .passes import cudnn, keras1_weights, theano_kernels


def _usual_order(stored_roles: Collection[str]) -> tuple[str, ...]:
    """The order of the weights in the built-in class that has the most of these roles."""
    orders = (facts.roles for facts in layer_facts.LAYERS.values())
    return max(orders, key=lambda roles: sum(role in stored_roles for role in roles))


def _with_lora_merged(weights: list[OwnedWeight], options: Mapping[str, Any]) -> list[OwnedWeight]:
    """The weights with a kernel's two LoRA factors added into it, if they are among them."""
    by_role = {str(weight.role): weight for weight in weights}
    role = lora.adapted_role(by_role.keys(), options)
    has_repeated_roles = len(by_role) < len(weights)
    if role is None or has_repeated_roles:
        return weights
    factors = [by_role.pop(factor) for factor in lora.factor_roles(role)]
    by_role[role] = by_role[role].rewritten(
        lambda *parts: lora.merged(list(parts), options), *factors
    )
    return list(by_role.values())


def _with_new_roles(weights: list[OwnedWeight], kind: str) -> list[OwnedWeight]:
    """The weights with the roles renamed that Keras 3 has renamed.

    An Embedding's `kernel` is `embeddings`. A `depthwise_kernel` is `kernel`, except in a separable
    convolution.
    """
    if any(weight.role == "pointwise_kernel" for weight in weights):
        return weights
    renames = {"kernel": "embeddings"} if kind == "Embedding" else {"depthwise_kernel": "kernel"}
    return [replace(weight, role=renames.get(str(weight.role), weight.role)) for weight in weights]


def _in_order(weights: list[OwnedWeight], kind: str, roles: Sequence[str]) -> list[OwnedWeight]:
    """The weights in Keras 3's order. `roles` are those that the layer's config calls for.

    Weights whose names say nothing, such as `param_0`, get their roles by position. A custom layer
    with roles of its own keeps its order.
    """
    stored_roles = {str(weight.role) for weight in weights}
    if len(roles) == len(weights) and stored_roles.isdisjoint(layer_facts.KNOWN_ROLES):
        return [replace(weight, role=role) for weight, role in zip(weights, roles)]
    if kind in layer_facts.WITH_WEIGHTS or stored_roles.issubset(layer_facts.KNOWN_ROLES):
        order = roles if set(roles) == stored_roles else _usual_order(stored_roles)
        # A weight whose role is not in that order comes last.
        return sorted(weights, key=lambda w: order.index(w.role) if w.role in order else len(order))
    return weights


def in_keras3_form(
    weights: list[OwnedWeight], kind: str, options: Mapping[str, Any], source: Provenance
) -> list[OwnedWeight]:
    """A layer's weights with Keras 3's roles, order and axes.

    `kind` is its class, or empty if that is not known.
    """
    renamed = _with_new_roles(_with_lora_merged(weights, options), kind)
    ordered = _in_order(renamed, kind, layer_facts.configured_roles(kind, options))
    # A convolution's first weight is its kernel, of the shape (*window, inputs, filters).
    is_convolution = ordered and ordered[0].role == "kernel" and len(ordered[0].shape) >= 3
    if not is_convolution:
        return cudnn.from_cudnn_layout(ordered, kind)
    if source.is_before(2):
        if kind not in ("", "Conv1D", "Conv2D", "Conv3D"):
            raise RepairError(f"A {kind} from Keras 1 has no known exact conversion.")
        bias = {weight.role: weight for weight in renamed}.get("bias")
        ordered[0] = keras1_weights.with_keras3_axes(ordered[0], bias, kind, options)
    return theano_kernels.with_windows_mirrored(ordered, kind) if source.is_theano else ordered

"""Classes and weight names to show for a KerasHub model, whose config lists no layers."""

from __future__ import annotations

from dataclasses import replace

from ..base import names
from ..tensors.tensor import is_float
from . import layer_facts
from .automatic_names import class_behind
from .checkpoint import Layer, Node

# KerasHub's layers use these attribute names throughout.
_ATTRIBUTES = {
    "token_embedding": "ReversibleEmbedding",
    "position_embedding": "PositionEmbedding",
}
_ROLES = {
    "PositionEmbedding": ("embeddings",),
    "ReversibleEmbedding": ("embeddings", "reverse_embeddings"),
    **dict.fromkeys(("Dense", "EinsumDense", "Conv2D"), ("kernel", "bias")),
}


def _class(path: str, node: Node, in_list: bool) -> str | None:
    key, tensors = names.split(path)[1].lstrip("_"), [w.tensor for w in node.weights.values()]
    if in_list:
        stem = names.split_counter(key)[0]
        return class_behind(stem) or "".join(word.title() for word in stem.split("_"))
    if key.endswith("_dense") and tensors and tensors[0].ndim > 1:
        is_plain = tensors[0].ndim == 2
        return "Dense" if is_plain else "EinsumDense"
    if key.endswith(("layer_norm", "layernorm")) and len(tensors) == 2:
        return "LayerNormalization"
    return _ATTRIBUTES.get(key)


def described(root: Node) -> Node:
    def describe(path: str, node: Node) -> Node:
        if not path or not node.is_object:
            return node
        in_list = not root[names.split(path)[0]].is_object
        kind = node.layer.class_name if node.layer else _class(path, node, in_list)
        roles = _ROLES.get(kind or "") or layer_facts.of(kind).roles
        weights = node.weights
        is_clear = len(weights) == len(roles) or kind in _ROLES
        if (
            is_clear
            and len(weights) <= len(roles)
            and all(is_float(w.tensor.dtype) for w in weights.values())
        ):
            weights = {k: replace(w, role=w.role or r) for (k, w), r in zip(weights.items(), roles)}
        return replace(node, weights=weights, layer=node.layer or (Layer(kind) if kind else None))

    return root.mapped(describe)

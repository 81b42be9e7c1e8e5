"""What KerasHub's models do beyond Keras's own saving and loading."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..base import names
from ..model.checkpoint import Checkpoint, Node, Weight, assemble
from ..model.live import Link, LiveLayer, LiveModel
from ..tensors.tensor import Tensor, as_dtype
from .keras_internals import import_keras


def is_task(model: Any) -> bool:
    return hasattr(model, "load_task_weights") and getattr(model, "backbone", None) is not None


def takes_adapters(model: Any) -> bool:
    return hasattr(model, "load_lora_weights")


def _adapted_layers(backbone: Any) -> dict[int, Any]:
    """The layers that have LoRA or would get it, by the number that an adapter file gives them."""
    layers = [layer for layer in backbone._flatten_layers(include_self=False) if layer.weights]
    if enabled := getattr(backbone, "_lora_enabled_layers", None):
        return {number: layers[number] for number in enabled}
    wanted = backbone.default_lora_layer_names()
    return {
        number: layer
        for number, layer in enumerate(layers)
        if layer.name in wanted and hasattr(layer, "enable_lora")
    }


def _rank(saved: Checkpoint) -> int:
    return int(saved.root["lora"].weights["rank"].tensor[()])


def describe_adapter(backbone: Any, saved: Checkpoint) -> LiveModel:
    """The backbone as `load_lora_weights` sees it. Without LoRA yet, it takes the file's rank."""
    rank = backbone._lora_rank if getattr(backbone, "_lora_enabled_layers", None) else _rank(saved)
    nodes = {}
    for number, layer in _adapted_layers(backbone).items():
        if getattr(layer, "lora_enabled", False):
            shapes = tuple(layer.lora_kernel_a.shape), tuple(layer.lora_kernel_b.shape)
        else:
            shapes = (*layer.kernel.shape[:-1], rank), (rank, layer.kernel.shape[-1])
        weights = {
            key: Weight(Tensor(shape, as_dtype(layer.variable_dtype)), key)
            for key, shape in zip(("lora_kernel_a", "lora_kernel_b"), shapes)
        }
        nodes[f"lora/{number}"] = Node(weights, layer=LiveLayer("Adapter"))
    links = tuple(Link(names.split(path)[1], path, path) for path in nodes)
    nodes["lora"] = Node(saved.root["lora"].weights, layer=LiveLayer("Adapter", links=links))
    nodes[""] = Node(layer=LiveLayer("Adapter", links=(Link("lora", "lora", "lora"),)))
    return LiveModel(assemble(nodes)).rebased()


def load_adapter(backbone: Any, saved: Checkpoint) -> None:
    if not getattr(backbone, "_lora_enabled_layers", None):
        backbone.enable_lora(_rank(saved))
    for number, layer in _adapted_layers(backbone).items():
        for key, weight in saved.root[f"lora/{number}"].weights.items():
            getattr(layer, key).assign(np.asarray(weight.tensor))


def loads_other_shapes(layer: Any, saved: Node) -> bool:
    """Whether one of KerasHub's layers takes these weights, as DINOv2 does a table of another size.

    The layer is tried on zeros, in a scope that keeps its variables as they are.
    """
    if not getattr(type(layer), "load_own_variables", type).__module__.startswith("keras_hub."):
        return False
    zeros = {key: np.zeros(w.tensor.shape, w.tensor.dtype) for key, w in saved.weights.items()}
    try:
        with import_keras().StatelessScope():
            layer.load_own_variables(zeros)
    except Exception:  # Each backend has errors of its own.
        return False
    return True

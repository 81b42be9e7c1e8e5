"""From a node's `LayerSpec` to a component that owns its weights."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ....base import names
from ....model import layer_facts
from ....model.graph import Component, built_in, find_all
from ....model.owned import OwnedWeight
from ....model.trace import TracedWeight
from ....tensors import recipes
from ....tensors.tensor import dtype_name, is_float
from .. import ir
from ..ir import IrGraph, IrNode, LayerSpec

_STORED_ORDER = (
    "kernel",
    "depthwise_kernel",
    "pointwise_kernel",
    "recurrent_kernel",
    "bias",
    "gamma",
    "beta",
    "moving_mean",
    "moving_variance",
)


def _place_in_layer(role: str) -> int:
    return _STORED_ORDER.index(role) if role in _STORED_ORDER else 0


def identity_of(spec: LayerSpec) -> str | None:
    """Equal for two calls of one layer. A layer without weights is never shared."""
    weights = {role: (weight.path, weight.recipe) for role, weight in spec.weights.items()}
    return repr([spec.class_name, spec.settings, weights]) if weights else None


def component_for(spec: LayerSpec, dtype: str) -> Component:
    """The layer with its weights, in the order in which Keras stores them.

    It is frozen if it has parameters and none of them trains.
    """
    layer = built_in(spec.class_name, **spec.settings)
    by_part: dict[str, list[OwnedWeight]] = {}
    for key in sorted(spec.weights, key=lambda key: _place_in_layer(names.split(key)[1])):
        (part, role), weight = names.split(key), spec.weights[key]
        if is_float(weight.tensor.dtype):
            weight = weight.as_dtype(dtype)
        by_part.setdefault(part, []).append(OwnedWeight(weight.recipe, weight.tensor, role))
    for part, weights in by_part.items():
        layer.set_weights(weights, part)
    parameters = [w for key, w in spec.weights.items() if key not in layer_facts.STATISTICS]
    for each in layer, *find_all(Component, layer.settings):
        each.settings["trainable"] = any(weight.trains for weight in parameters) or not parameters
        if dtype != "float32":
            each.settings["dtype"] = dtype
    if spec.name:
        layer.settings["name"] = spec.name
    return layer


def holder_for(weight: TracedWeight) -> Component:
    """A weight that no layer owns is the one row of an Embedding, in its own dtype."""
    size, is_a_float = math.prod(weight.tensor.shape), is_float(weight.tensor.dtype)
    dtype = dtype_name(weight.tensor.dtype)
    if dtype == "bool":
        weight, dtype = weight.as_dtype("float32"), "float32"
    settings = {"input_dim": 1, "output_dim": size, "embeddings_initializer": "zeros"}
    name = names.for_a_layer(names.split(weight.path)[1].removeprefix("module."))
    spec = LayerSpec(
        "Embedding", settings, {"embeddings": ir.reshaped_weight(weight, 1, size)}, name
    )
    holder = component_for(spec, dtype)
    holder.settings["trainable"] = weight.trains and is_a_float
    return holder


def _uses_of_weights(node: IrNode) -> Iterator[tuple[TracedWeight, str | None]]:
    """(a weight, the identity of the layer that owns it here, or None for a plain operation)"""
    if node.op == "weight":
        yield node.attributes["weight"], None
    elif isinstance(spec := node.attributes.get("layer"), LayerSpec):
        yield from ((weight, identity_of(spec)) for weight in spec.weights.values())


def _cuts(weight: TracedWeight) -> list[tuple[int, int, int]]:
    steps = weight.recipe.walk()
    return [(s.axis, s.start, s.stop) for s in steps if isinstance(s, recipes.Sliced)]


def contested_weights(graph: IrGraph) -> set[str]:
    """The paths of those that several layers would each have a copy of, and train apart.

    Layers may have different slices of one weight. And a converter stores equal constants once,
    such as two biases of zeros, so of constants only a table that is also a kernel counts.
    """
    uses: dict[str, list[tuple[TracedWeight, str | None]]] = {}
    tables = set()
    for node in graph.nodes():
        for weight, owner in _uses_of_weights(node):
            uses.setdefault(weight.path, []).append((weight, owner))
            tables |= {weight.path} if node.op == "embedding" else set()
    contested = set()
    for path, found in uses.items():
        owners = {owner: _cuts(weight) for weight, owner in found}
        are_apart = all(owners.values()) and len({*map(tuple, owners.values())}) == len(owners)
        is_one_weight = not found[0][0].is_constant or path in tables
        if len(owners) > 1 and is_one_weight and not are_apart:
            contested.add(path)
    return contested

"""What the graph says about where a layer's input comes from."""

from __future__ import annotations

from collections.abc import Mapping

from ..analysis.dataflow import Dataflow, Op
from ..model import layer_facts

_FEATURE_MAKERS = [name for name, facts in layer_facts.LAYERS.items() if facts.makes_features]


def packed_layers(flow: Dataflow) -> dict[str, bool]:
    """For each layer with weights, whether its input comes from a Flatten or the like."""
    packs: dict[Op, bool] = {}
    found = {}
    for op in flow.ops:
        is_packed = any(packs[port.op] for port in op.inputs)
        facts = layer_facts.of(op.kind)
        # A user's class goes by its name, as in `MaskedConv2D`.
        is_like_one = op.is_custom and any(name in op.kind for name in _FEATURE_MAKERS)
        makes_features = facts.makes_features or is_like_one
        packs[op] = facts.packs_features or (is_packed and not makes_features)
        if op.has_weights and op.path:
            found[op.path] = is_packed
    return found


def feeding_inputs(flow: Dataflow, labels: Mapping[Op, str]) -> dict[str, frozenset[str]]:
    """For each layer with weights, the labels of the inputs that lead to it."""
    fed: dict[Op, frozenset[str]] = {op: frozenset([label]) for op, label in labels.items()}
    found: dict[str, frozenset[str]] = {}
    for op in flow.ops:
        fed.setdefault(op, frozenset().union(*(fed[port.op] for port in op.inputs)))
        if op.has_weights and op.path:
            found[op.path] = found.get(op.path, frozenset()) | fed[op]
    return found

"""Which of two modules comes first, and which of two layers, where anything says so.

The order of a state dict is that in which `__init__` made the modules, which need not be the order
in which `forward` calls them. Only numbers in their names say that: `conv1` is before `conv2`, and
`layers.0.fc` before `layers.1.fc`. Of two Keras layers, one is first if it feeds the other.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...analysis.dataflow import Dataflow, Op
from ...base import names
from ...model.checkpoint import Node
from ...model.live import live
from .modules import Module
from .places import Place

# Names that say which role a module has, in the order of those roles.
USUAL_ORDERS = (
    ("embeddings", "encoder", "transformer", "pooler", "pre_classifier", "classifier"),
    ("attention", "intermediate", "output"),
    ("input_layernorm", "post_attention_layernorm"),
    ("sa_layer_norm", "output_layer_norm"),
    ("self_attn_layer_norm", "encoder_attn_layer_norm", "final_layer_norm"),
    ("layernorm_before", "layernorm_after"),
    ("h", "ln_f"),
)
_NUMBER = re.compile(r"(\d{1,6})")


def without_numbers(name: str) -> str:
    """`layers.0.fc` and `layers.1.fc` give the same."""
    return _NUMBER.sub("#", name)


def _is_key_before(first: str, second: str) -> bool:
    if without_numbers(first) == without_numbers(second):
        return names.natural(first) < names.natural(second)
    orders = (order for order in USUAL_ORDERS if first in order and second in order)
    return any(order.index(first) < order.index(second) for order in orders)


def _first_difference(first: Sequence[str], second: Sequence[str]) -> int | None:
    return next((n for n, keys in enumerate(zip(first, second)) if keys[0] != keys[1]), None)


def is_module_before(first: Module, second: Module) -> bool:
    keys = first.name.split("."), second.name.split(".")
    depth = _first_difference(*keys)
    return depth is not None and _is_key_before(keys[0][depth], keys[1][depth])


class LayerOrder:
    """`flow` is None for a model whose config has no graph."""

    def __init__(self, root: Node, flow: Dataflow | None) -> None:
        self._root = root
        self._first_calls: dict[str, Op] = {}
        self._users: dict[Op, list[Op]] = {}
        self._fed_by: dict[Op, int] = {}  # The ops that lead to each, as bits by their numbers.
        self._bits: dict[Op, int] = {}
        for number, op in enumerate(flow.ops if flow else ()):
            self._bits[op], self._fed_by[op] = 1 << number, 0
            for source in (port.op for port in op.inputs):
                self._fed_by[op] |= self._fed_by.get(source, 0) | self._bits.get(source, 0)
                self._users.setdefault(source, []).append(op)
            if op.path:
                self._first_calls.setdefault(op.path, op)

    def _call_of(self, place: Place) -> Op | None:
        """The call of the layer, or of the custom layer or the wrapper that it lies in."""
        paths = reversed(names.ancestors(place.path))
        return next((self._first_calls[p] for p in paths if p in self._first_calls), None)

    def _is_numbered_before(self, first: Place, second: Place) -> bool:
        """Inside custom code there is no graph, so the rule is that for modules."""
        keys = first.path.split("/"), second.path.split("/")
        depth = _first_difference(*keys)
        if depth is None:
            return False
        holder = self._root.get("/".join(keys[0][: max(depth - 1, 0)]))
        if (
            depth
            and holder
            and live(holder).base == "Functional"
            and keys[0][depth - 1] == "layers"
        ):
            return False  # Keras numbers parallel branches too.
        # Keras stores the members of a list as `dense`, `dense_1` and so on.
        counted = [names.split_counter(each[depth]) for each in keys]
        if counted[0][0] == counted[1][0]:
            return counted[0][1] < counted[1][1]
        return _is_key_before(keys[0][depth], keys[1][depth])

    def is_before(self, first: Place, second: Place) -> bool:
        calls = self._call_of(first), self._call_of(second)
        if calls[0] and calls[1] and calls[0] is not calls[1]:
            return bool(self._fed_by[calls[1]] & self._bits[calls[0]])
        return self._is_numbered_before(first, second)

    def paths_fed_directly_by(self, place: Place) -> set[str]:
        """Those of the layers that take this one's output, with or without an activation."""
        call = self._call_of(place) if "Conv" in place.base else None
        if call and "Conv" not in call.kind:  # It lies inside a custom layer.
            return set()
        pending, found = list(self._users.get(call, ())) if call else [], set()
        for op in pending:
            if op.has_weights and op.path:
                found.add(op.path)
            elif len(op.inputs) == 1:
                pending += self._users.get(op, ())
        return found

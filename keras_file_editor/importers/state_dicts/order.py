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
    """Replaces each number by `#`, so `layers.0.fc` and `layers.1.fc` both give `layers.#.fc`."""
    return _NUMBER.sub("#", name)


def _numbers_by_pattern(listed: Sequence[str]) -> dict[str, set[tuple[int, ...]]]:
    """`{"fc#": {(1,), (2,)}}` for the names `fc1` and `fc2`."""
    found: dict[str, set[tuple[int, ...]]] = {}
    for name in listed:
        found.setdefault(without_numbers(name), set()).add(tuple(map(int, _NUMBER.findall(name))))
    return found


def numbered_from_another_start(first: Sequence[str], second: Sequence[str]) -> set[str]:
    """The names that one side counts from 0 and the other from 1, with `#` for the number.

    For `fc0, fc1` against `fc1, fc2`, that is `{"fc#"}`.
    """
    ours, theirs = _numbers_by_pattern(first), _numbers_by_pattern(second)
    shifted = set()
    for pattern in ours.keys() & theirs.keys():
        for place in range(min(map(len, ours[pattern] | theirs[pattern]))):
            starts = {min(each[place] for each in side[pattern]) for side in (ours, theirs)}
            if starts == {0, 1} and len(ours[pattern]) == len(theirs[pattern]):
                shifted.add(pattern)
    return shifted


def _is_key_before(first: str, second: str) -> bool:
    """Whether two parts of names are in order, by their numbers or by one of `USUAL_ORDERS`."""
    if without_numbers(first) == without_numbers(second):
        return names.natural(first) < names.natural(second)
    orders = (order for order in USUAL_ORDERS if first in order and second in order)
    return any(order.index(first) < order.index(second) for order in orders)


def _first_difference(first: Sequence[str], second: Sequence[str]) -> int | None:
    """The first index at which the two differ. None if one is the start of the other."""
    for index, (first_key, second_key) in enumerate(zip(first, second)):
        if first_key != second_key:
            return index
    return None


def is_module_before(first: Module, second: Module) -> bool:
    """Whether the names show that `first` comes earlier. False if they show no order."""
    first_keys, second_keys = first.name.split("."), second.name.split(".")
    depth = _first_difference(first_keys, second_keys)
    return depth is not None and _is_key_before(first_keys[depth], second_keys[depth])


class LayerOrder:
    """Says which of two Keras layers comes first. `flow` is None if the config has no graph."""

    def __init__(self, root: Node, flow: Dataflow | None) -> None:
        self._root = root
        self._first_calls: dict[str, Op] = {}
        self._users: dict[Op, list[Op]] = {}
        # Each op has one bit in `_bits`. `_fed_by` has the bits of all the ops that lead to it.
        self._fed_by: dict[Op, int] = {}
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
        paths = reversed(names.ancestors(place.path))  # Its own path first, and then outwards.
        return next((self._first_calls[p] for p in paths if p in self._first_calls), None)

    def _lists_layers_of_a_functional(self, keys: list[str]) -> bool:
        """Whether the path with these keys is the `layers` of a Functional model."""
        if not keys or keys[-1] != "layers":
            return False
        holder = self._root.get("/".join(keys[:-1]))
        return holder is not None and live(holder).base == "Functional"

    def _is_numbered_before(self, first: Place, second: Place) -> bool:
        """Orders two layers by their paths, as modules are ordered by their names.

        This is for layers inside custom code, where there is no graph to go by.
        """
        first_keys, second_keys = first.path.split("/"), second.path.split("/")
        depth = _first_difference(first_keys, second_keys)
        if depth is None:
            return False
        if self._lists_layers_of_a_functional(first_keys[:depth]):
            return False  # Keras numbers parallel branches too.
        # Keras stores the members of a list as `dense`, `dense_1` and so on.
        first_stem, first_count = names.split_counter(first_keys[depth])
        second_stem, second_count = names.split_counter(second_keys[depth])
        if first_stem == second_stem:
            return first_count < second_count
        return _is_key_before(first_keys[depth], second_keys[depth])

    def is_before(self, first: Place, second: Place) -> bool:
        """Whether `first` feeds `second`. Where the graph cannot tell, their paths decide."""
        first_call, second_call = self._call_of(first), self._call_of(second)
        if first_call and second_call and first_call is not second_call:
            return bool(self._fed_by[second_call] & self._bits[first_call])
        return self._is_numbered_before(first, second)

    def paths_fed_directly_by(self, place: Place) -> set[str]:
        """The paths of the layers with weights that take a convolution's output.

        An activation may lie between the two. The set is empty for any other kind of layer.
        """
        call = self._call_of(place) if "Conv" in place.base else None
        if call is None or "Conv" not in call.kind:  # The call may be that of a custom layer.
            return set()
        paths = set()
        pending = list(self._users.get(call, ()))
        for op in pending:  # The list grows on the way.
            if op.has_weights and op.path:
                paths.add(op.path)
            elif len(op.inputs) == 1:  # Look past an activation or the like, but not past a merge.
                pending += self._users.get(op, ())
        return paths

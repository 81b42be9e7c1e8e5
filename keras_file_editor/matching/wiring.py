"""Pairing layers by their place in the graph, where both sides have one.

A layer's place is the set of paired layers and inputs that lead to it, and the set that it leads
to. Layers of one class and shape that are alone in their place are paired, which narrows the
places of the others, and so on. Look-alikes in one place are told apart by their order along a
path, their settings, the ops around them, and last by the order in which they were made.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..analysis import op_kinds
from ..analysis.dataflow import Dataflow, Op, pair_inputs
from ..model.automatic_names import creation_number
from .named_pairs import NamedPairs
from .parts import Part, by_path

Group = tuple[list["_Layer"], list["_Layer"]]  # Saved layers, and the model's.


@dataclass(eq=False, repr=False)
class _Layer:
    """A layer with weights, or an input. `before` and `after` are sets of layers, as bits."""

    ops: list[Op]
    part: Part | None
    number: int
    before: int = 0
    after: int = 0
    outputs: frozenset[int] = frozenset()  # The positions of the outputs that it feeds.


def _described(op: Op) -> Hashable:
    return op.kind, "" if op.kind == "Input" else repr(sorted(op.settings.items()))


class _WiredGraph:
    def __init__(self, flow: Dataflow, parts: Mapping[str, Part]) -> None:
        self.flow = flow
        self.users: dict[Op, list[tuple[Op, int]]] = {op: [] for op in flow.ops}
        layers: dict[object, _Layer] = {}
        self.layer_of: dict[Op, _Layer] = {}
        for op in flow.ops:
            is_unordered = op_kinds.is_commutative(op.kind)
            for slot, port in enumerate(op.inputs):
                self.users[port.op].append((op, 0 if is_unordered else slot))
            part = parts.get(op.path or "") if op.has_weights else None
            if part or op.kind == "Input":
                self.layer_of[op] = layers.setdefault(part or op, _Layer([], part, len(layers)))
                self.layer_of[op].ops.append(op)
        self.layers = list(layers.values())
        self._trace()
        self.places = np.zeros(len(self.layers), np.uint64)  # Equal for layers in the same place.

    def _trace(self) -> None:
        """Give each layer the set of layers before it, the set after it, and the outputs that it
        feeds.
        """
        before: dict[Op, int] = {}
        after: dict[Op, int] = {}
        outputs: dict[Op, set[int]] = {op: set() for op in self.flow.ops}
        own = {op: 1 << layer.number for op, layer in self.layer_of.items()}
        for position, port in enumerate(self.flow.outputs):
            outputs[port.op].add(position)
        for op in self.flow.ops:
            before[op] = 0
            for port in op.inputs:
                before[op] |= before[port.op] | own.get(port.op, 0)
        for op in reversed(self.flow.ops):
            after[op] = 0
            for user, _ in self.users[op]:
                after[op] |= after[user] | own.get(user, 0)
                outputs[op] |= outputs[user]
        for op, layer in self.layer_of.items():
            layer.before, layer.after = layer.before | before[op], layer.after | after[op]
            layer.outputs |= outputs[op]

    def mark(self, layer: _Layer, marks: tuple[int, int]) -> None:
        """Change the `places` of the layers before and after one that has just been paired.

        Each pair has two random `marks`, the same on both sides. XOR makes a place a hash of the
        set of paired layers around it.
        """
        for bits, mark in zip((layer.before, layer.after), marks):
            packed = np.frombuffer(bits.to_bytes(len(self.layers) // 8 + 1, "little"), np.uint8)
            chosen = np.unpackbits(packed, count=len(self.layers), bitorder="little")
            self.places[chosen.view(bool)] ^= np.uint64(mark)

    def settings(self, layer: _Layer, *, own_only: bool = False) -> Hashable:
        """Its settings, and its activation: its own, or else one that alone follows it."""
        users = [user for user, _ in self.users[layer.ops[0]]]
        follows = len(users) == 1 and users[0].kind in ("Activation", "Softmax")
        has_activation = follows and (users[0].is_substep or not own_only)
        return _described(layer.ops[0]), has_activation and _described(users[0])

    @functools.cached_property
    def whole_surroundings(self) -> tuple[dict[Op, int], dict[Op, int]]:
        """For each op, a hash of all that leads to it, and one of all that follows it."""
        up: dict[Op, int] = {}
        down: dict[Op, int] = {}
        for op in self.flow.ops:
            up[op] = self._hash_up(op, up.__getitem__)
        for op in reversed(self.flow.ops):
            down[op] = self._hash_down(op, down.__getitem__)
        return up, down

    def _hash_up(self, op: Op, further: Callable[[Op], int]) -> int:
        """A hash of the op and of what feeds it. `further` gives the hashes of those ops."""
        inputs = [(further(port.op), port.output) for port in op.inputs]
        return hash(
            (_described(op), *(sorted(inputs) if op_kinds.is_commutative(op.kind) else inputs))
        )

    def _hash_down(self, op: Op, further: Callable[[Op], int]) -> int:
        """A hash of the op, of the names of the outputs that it gives, and of the ops that
        use it.
        """
        keys = zip(self.flow.output_names or (), self.flow.outputs)
        named = (*(key for key, port in keys if port.op is op), *op.output_names)
        return hash(
            (_described(op), named, *sorted((further(u), slot) for u, slot in self.users[op]))
        )

    def surroundings(self, layer: _Layer, depth: int, is_upward: bool) -> Hashable:
        """A hash of the ops within `depth` steps of the layer, on one side of it."""
        step = self._hash_up if is_upward else self._hash_down

        @functools.cache
        def within(op: Op, left: int) -> int:
            return step(op, lambda other: within(other, left - 1) if left else 0)

        return tuple(sorted(within(op, depth) for op in layer.ops))


def _split(group: Group, labels: Sequence[Sequence[Hashable]]) -> list[Group]:
    """Divide a group's layers by their labels.

    Each new group has both sides' layers with one label.
    """
    parts: dict[Hashable, Group] = {}
    for side in 0, 1:
        for layer, label in zip(group[side], labels[side]):
            parts.setdefault(label, ([], []))[side].append(layer)
    return list(parts.values())


def _are_even(groups: list[Group]) -> bool:
    """Whether each group has as many layers of the file as of the model."""
    return all(len(first) == len(second) for first, second in groups)


def _singles(groups: list[Group]) -> list[tuple[_Layer, _Layer]]:
    """The pairs from the groups that have exactly one layer on each side."""
    return [(first[0], second[0]) for first, second in groups if len(first) == len(second) == 1]


def _as_created(layers: list[_Layer]) -> list[_Layer] | None:
    """The layers in the order of the numbers in their automatic names.

    None unless all have such names of one class.
    """
    given = (None if layer.part and layer.part.names else layer.ops[0].name for layer in layers)
    numbers = [number for number in map(creation_number, given) if number]
    if len({*numbers}) < len(layers) or len({stem for stem, _ in numbers}) > 1:
        return None
    return [layer for _, layer in sorted(zip(numbers, layers), key=lambda item: item[0])]


class _Search:
    """
    Attributes:
        met_conflict: Whether two kinds of evidence disagreed. `is_second_try` says which won.
    """

    def __init__(
        self,
        flows: tuple[Dataflow, Dataflow],
        roots: tuple[Part, Part],
        known: NamedPairs,
        is_second_try: bool,
    ) -> None:
        self.roots, self.known = roots, known
        self.is_second_try, self.met_conflict = is_second_try, False
        self.sides = [_WiredGraph(flow, by_path(root)) for flow, root in zip(flows, roots)]
        self.pairs: dict[_Layer, _Layer] = {}
        self._marks = random.Random(0)
        self.free = [
            {layer: None for layer in side.layers if layer.part and known.is_open(layer.part)}
            for side in self.sides
        ]
        by_part = {layer.part: layer for layer in self.sides[1].layers}
        for layer in self.sides[0].layers:
            if layer.part and (partner := known.partner.get(layer.part)) and partner in by_part:
                self._mark(layer, by_part[partner])
        self._pair_inputs()

    def _mark(self, saved: _Layer, wanted: _Layer) -> None:
        marks = self._marks.getrandbits(64), self._marks.getrandbits(64)
        for side, layer in zip(self.sides, (saved, wanted)):
            side.mark(layer, marks)

    def _choose_side_of_conflict(self, first: list[Any], second: list[Any]) -> list[Any]:
        """Where two kinds of evidence give different pairs: the first, or on the second try the
        second.

        `pair_by_wiring` then runs the search both ways, and calls it a tie if the results differ.
        """
        self.met_conflict |= {*first} != {*second}
        return second if self.is_second_try else first

    def _pair_inputs(self) -> None:
        """Mark the inputs as paired, so that the layers behind different inputs get different
        places.
        """
        found, is_certain = pair_inputs(self.sides[0].flow, self.sides[1].flow)
        pairs = [(self.sides[0].layer_of[a], self.sides[1].layer_of[b]) for a, b in found.items()]
        saved, wanted = (_as_created([pair[side] for pair in pairs]) for side in (0, 1))
        if not is_certain and saved and wanted:
            pairs = self._choose_side_of_conflict(pairs, list(zip(saved, wanted)))
        for pair in pairs:
            self._mark(*pair)

    def _likeness(self, layer: _Layer, side: int, with_shapes: bool) -> Hashable:
        """What two layers must share to be paired here: the class, the first weights' shapes or
        ranks, and the paired holders.
        """
        assert layer.part
        units = (part for part in layer.part.walk() if not part.members)
        first_weights = (w for unit in units for w in list(unit.node.weights.values())[:1])
        shapes = sorted(w.tensor.shape if with_shapes else (w.tensor.ndim,) for w in first_weights)
        holders = self.known.scope(layer.part, self.roots[side])
        return (
            layer.ops[0].kind,
            tuple(shapes),
            frozenset(h for h in holders if not isinstance(h, str)),
        )

    def _split_by(
        self, group: Group, label: Callable[[_WiredGraph, _Layer], Hashable]
    ) -> list[Group]:
        return _split(group, [[label(side, x) for x in xs] for side, xs in zip(self.sides, group)])

    def _by_order_on_a_path(self, group: Group) -> list[Group]:
        """Divide a group by how many of its own layers come before each one, and how many after."""
        inside = [sum(1 << layer.number for layer in layers) for layers in group]
        depths = [
            [((x.before & bits).bit_count(), (x.after & bits).bit_count()) for x in layers]
            for layers, bits in zip(group, inside)
        ]
        return _split(group, depths)

    def _pair_twins(self, group: Group) -> list[tuple[_Layer, _Layer]]:
        """Pair some of the look-alikes that lie on parallel branches in the same place.

        They are told apart by all that surrounds them, their settings, their nearer surroundings,
        the outputs that they feed, and last by the order in which they were made.
        """
        tests: list[Callable[[_WiredGraph, _Layer], Hashable]] = [
            lambda side, x: tuple(hashes[x.ops[0]] for hashes in side.whole_surroundings),
            _WiredGraph.settings,
            *(
                functools.partial(_WiredGraph.surroundings, depth=depth, is_upward=is_upward)
                for depth in (8, 4, 2, 1)
                for is_upward in (True, False)
            ),
        ]
        for test in tests:
            if len(parts := self._split_by(group, test)) > 1 and _are_even(parts):
                return _singles(parts) or self._pair_twins(parts[0])
        by_output = self._split_by(group, lambda side, layer: layer.outputs)
        fed = _singles(by_output) if _are_even(by_output) else []
        saved, wanted = map(_as_created, group)
        if saved and wanted:
            made = list(zip(saved, wanted))
            return made if {*fed} <= {*made} else self._choose_side_of_conflict(fed, made)
        are_interchangeable = len(self._split_by(group, tests[0])) == 1
        return fed or (list(zip(*group)) if are_interchangeable else [])

    def _pair_group(self, group: Group) -> list[tuple[_Layer, _Layer]]:
        """Pair what can be paired among look-alikes that share one place in the graph."""
        by_settings = self._split_by(group, _WiredGraph.settings)
        if len(group[0]) != len(group[1]):
            # Some were added or removed. Settings say which, if the rest have kept theirs.
            by_own = self._split_by(group, functools.partial(_WiredGraph.settings, own_only=True))
            smaller = int(len(group[1]) < len(group[0]))
            if any(len(part[smaller]) > len(part[1 - smaller]) for part in by_settings):
                return []
            return [pair for pair in _singles(by_settings) if pair in _singles(by_own)]
        if not _are_even(parts := self._by_order_on_a_path(group)):
            return []
        if not (pairs := _singles(parts)):
            return self._pair_twins(parts[0])
        if _are_even(by_settings) and len(pairs) == len(group[0]):
            # Either the layers changed places, or their settings did.
            return self._choose_side_of_conflict(
                pairs, [p for part in by_settings for p in zip(*part)]
            )
        return pairs

    def _take(self, pairs: Iterable[tuple[_Layer, _Layer]]) -> None:
        for saved, wanted in pairs:
            self.pairs[saved] = wanted
            del self.free[0][saved], self.free[1][wanted]
            self._mark(saved, wanted)

    def _place(self, side: _WiredGraph, layer: _Layer) -> int:
        return int(side.places[layer.number])

    def run(self, with_shapes: bool) -> None:
        """Pair layers until a whole round finds no new pair. Each pair narrows the places of the
        others.

        Without `with_shapes`, layers of different sizes count as alike.
        """
        looks = {
            x: self._likeness(x, side, with_shapes) for side in (0, 1) for x in self.free[side]
        }
        numbers = {look: number for number, look in enumerate(dict.fromkeys(looks.values()))}
        kinds = {layer: numbers[look] for layer, look in looks.items()}
        count = None
        while count != len(self.pairs):
            count, free = len(self.pairs), (list(self.free[0]), list(self.free[1]))
            groups = self._split_by(free, lambda side, x: (kinds[x], self._place(side, x)))
            self._take(_singles(groups))
            # Larger groups wait for the surer pairs, and uneven ones wait longest.
            for is_even in True, False:
                for group in groups if count == len(self.pairs) else ():
                    if (
                        all(group)
                        and _are_even([group]) == is_even
                        and len(self._split_by(group, self._place)) == 1
                    ):
                        self._take(self._pair_group(group))

    def result(self) -> dict[Part, Part]:
        """Pair the layers of equal shapes first, and then those that may have been resized."""
        self.run(with_shapes=True)
        is_whole = not any(self.free) and len(self.sides[0].layers) == len(self.sides[1].layers)
        left = [{self._likeness(x, side, True) for x in self.free[side]} for side in (0, 1)]
        if not left[0] & left[1]:  # No layer is resized while another would fit as it is.
            self.run(with_shapes=False)
        found = {}
        for first, second in self.pairs.items():
            assert first.part and second.part
            scopes = [
                self.known.scope(x, root) for x, root in zip((first.part, second.part), self.roots)
            ]
            has_name = first.part.names or second.part.names
            # A name that only one side has may mean another layer, unless all else is as it was.
            if is_whole or not (has_name or (scopes[0] - scopes[1] and scopes[1] - scopes[0])):
                found[first.part] = second.part
        return found


def pair_by_wiring(
    flows: tuple[Dataflow, Dataflow], roots: tuple[Part, Part], known: NamedPairs
) -> list[dict[Part, Part]]:
    """The pairs that the graphs settle besides the known ones. Two answers mean a tie."""
    search = _Search(flows, roots, known, is_second_try=False)
    found = search.result()
    if search.met_conflict and (other := _Search(flows, roots, known, True).result()) != found:
        return [found, other]
    return [found]

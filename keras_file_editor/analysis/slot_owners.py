"""Which weight each of an optimizer's variables belongs to.

An optimizer stores a few counters and then runs of slots. Each run goes through the trainable
weights in order, with one or more slots for each. The file records neither the order nor the
runs, so both are worked out from the config and the shapes, and used only if one answer fits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from ..base import names
from ..model import layer_facts
from ..model.checkpoint import Checkpoint, Node, Weight, class_of
from ..model.training_state import without_state
from ..tensors.tensor import Shape, is_float

_MOST_SLOTS = 5  # Adam with amsgrad, a moving average and gradient accumulation.
_SEARCH_STEPS = 300_000

Owners = tuple[str, ...] | None  # None where there are several answers.
SiblingOrder = Callable[[str], Mapping[str, int] | None]


class Slots(NamedTuple):
    counters: int
    runs: tuple[int, ...]  # Slots per weight, in each run.
    owners: tuple[str, ...]

    def keys(self) -> dict[tuple[str, int], str]:
        """{(owner, slot number): key in the optimizer}, in stored order."""
        found: dict[tuple[str, int], str] = {}
        first = 0
        for width in self.runs:
            for owner in self.owners:
                for slot in range(first, first + width):
                    found[owner, slot] = str(self.counters + len(found))
            first += width
        return found


class _TooManyWays(Exception):
    pass


def _compositions(total: int) -> Iterator[tuple[int, ...]]:
    """Every way to write `total` as an ordered sum: for 3, (1, 1, 1), (1, 2), (2, 1) and (3,)."""
    if not total:
        yield ()
    for first in range(1, total + 1):
        yield from ((first, *rest) for rest in _compositions(total - first))


def _layouts(shapes: list[Shape], counters: range) -> Iterator[tuple[Slots, list[Shape]]]:
    """Each way to read the variables' shapes as counters and runs of slots, with the shapes of the
    weights that it implies.
    """
    for skipped in counters:
        slots = shapes[skipped:]
        for total in (n for n in range(1, _MOST_SLOTS + 1) if slots and len(slots) % n == 0):
            for runs in _compositions(total):
                each = slots[: runs[0] * len(slots) // total : runs[0]]
                if slots == [shape for width in runs for shape in each for _ in range(width)]:
                    yield Slots(skipped, runs, ()), each


def _sublayers(path: str, node: Node) -> Iterator[tuple[str, Node]]:
    """The objects directly below a node, including those inside its lists."""
    for key, child in node.children.items():
        place = names.join(path, key)
        if child.is_object or child.layer:
            yield place, child
        else:
            yield from _sublayers(place, child)


class _OrderSearch:
    """Finds the orders of a tree's trainable weights that give a list of shapes."""

    def __init__(self, shapes: list[Shape], may_freeze: bool, sibling_order: SiblingOrder) -> None:
        self.shapes, self.may_freeze, self.sibling_order = shapes, may_freeze, sibling_order
        self.known: dict[tuple[str, int], dict[int, Owners]] = {}
        self.steps = 0

    def chains(self, path: str, node: Node) -> list[list[tuple[str, Node]]]:
        """The sublayers that hold weights, in groups within each of which the order of training is
        known.
        """
        members = [(p, child) for p, child in _sublayers(path, node) if child.holds_data()]
        kind = class_of(path, node) or ""
        built = layer_facts.of(kind).projections or ("forward_layer", "backward_layer")
        ranks = {names.join(path, key): rank for rank, key in enumerate(built)}
        for order in (
            {p: c.layer.position for p, c in members if c.layer and c.layer.position is not None},
            ranks,
            self.sibling_order(path) or {},
        ):
            if all(place in order for place, _ in members):
                return [sorted(members, key=lambda member: order[member[0]])]
        groups: dict[tuple[str, str], list[tuple[str, Node]]] = {}
        for place, child in members:
            parent, key = names.split(place)
            stem = names.split_counter(key)[0] if parent != path else key
            groups.setdefault((parent, stem), []).append((place, child))
        return list(groups.values())

    def own(self, path: str, node: Node, start: int) -> dict[int, Owners]:
        """{where the slots end: their owners} for each choice of the object's own weights that
        could have trained.

        The slots would begin at `start`. Keras stores the weights that train before those that do
        not.
        """
        floats = [(k, w) for k, w in node.weights.items() if is_float(w.tensor.dtype)]
        kind = class_of(path, node)
        statistics = [
            weight.role
            for weight in layer_facts.of(kind).weights
            if not weight.trains and weight.exists(node.layer.options if node.layer else {})
        ]
        trains = floats[: len(floats) - len(statistics)] if len(statistics) < len(floats) else []
        if all(weight.trainable is not None for _, weight in floats) and not self.may_freeze:
            choices = [[(key, weight) for key, weight in floats if weight.trainable]]
        elif kind in layer_facts.WITH_WEIGHTS or names.split(path)[1] == "cell":
            choices = [trains, []] if self.may_freeze else [trains]
        else:  # Any of a custom layer's last weights may be statistics.
            choices = [floats[:n] for n in range(len(floats) + 1)] if self.may_freeze else [floats]
        return {
            start + len(chosen): tuple(names.join(path, key) for key, _ in chosen)
            for chosen in choices
            if self.shapes[start : start + len(chosen)] == [w.tensor.shape for _, w in chosen]
        }

    def ways(self, path: str, node: Node, start: int) -> dict[int, Owners]:
        """{where the slots of an object and its sublayers end: their owners}, if they begin at
        `start`.

        It tries every way to interleave the groups of `chains`. The owners are None if two ways end
        at the same place.
        """
        if (path, start) in self.known:
            return self.known[path, start]
        chains = self.chains(path, node) if node.children else []
        frontier = {
            ((0,) * len(chains), at): got for at, got in self.own(path, node, start).items()
        }
        for _ in range(sum(map(len, chains))):
            following: dict[tuple[tuple[int, ...], int], Owners] = {}
            for (cursors, at), owners in frontier.items():
                for index, (chain, cursor) in enumerate(zip(chains, cursors)):
                    if cursor == len(chain):
                        continue
                    self.steps += 1
                    if self.steps > _SEARCH_STEPS:
                        raise _TooManyWays
                    moved = (*cursors[:index], cursor + 1, *cursors[index + 1 :])
                    for end, more in self.ways(*chain[cursor], at).items():
                        found = None if owners is None or more is None else owners + more
                        if following.setdefault((moved, end), found) != found:
                            following[moved, end] = None
            frontier = following
        self.known[path, start] = {at: owners for (_, at), owners in frontier.items()}
        return self.known[path, start]


def attribute(
    checkpoint: Checkpoint, state: Mapping[str, Weight], sibling_order: SiblingOrder
) -> Slots | None:
    """How the top-level optimizer's state maps onto the baseline, or None if that is unclear."""
    if list(state) != [str(index) for index in range(len(state))]:
        return None
    shapes = [weight.tensor.shape for weight in state.values()]
    scalars = next((index for index, shape in enumerate(shapes) if shape), len(shapes))
    layouts = list(_layouts(shapes, range(1, min(scalars, 3) + 1)))
    root = without_state(checkpoint.baseline)
    if checkpoint.trainable is not None:
        weights = root.all_weights()
        known = [weights[path].tensor.shape for path in checkpoint.trainable]
        fitting = [s._replace(owners=checkpoint.trainable) for s, each in layouts if each == known]
        if fitting:
            return _only(fitting)
    # Layers are taken as frozen against the config only if nothing else explains the shapes.
    for may_freeze in (False, True):
        fitting = []
        for slots, each in layouts:
            try:
                ways = _OrderSearch(each, may_freeze, sibling_order).ways("", root, 0)
            except _TooManyWays:
                return None
            if len(each) in ways:
                if (owners := ways[len(each)]) is None:
                    return None
                fitting.append(slots._replace(owners=owners))
        if fitting:
            return _only(fitting)
    return None


def _only(fitting: list[Slots]) -> Slots | None:
    return fitting[0] if len(fitting) == 1 else None

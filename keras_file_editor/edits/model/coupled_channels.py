"""Which channels of a model can only be deleted together.

Each layer that makes channels labels them, and `analysis.channels` follows the labels through the
model. Labels that meet, as in a sum, are joined into one *set*. Layers that share a set form a
*group*. A set that reaches something which cannot be followed is blocked.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ...analysis import channels
from ...analysis.channels import UNLABELLED, Channels, Labels, NotFollowedError, Passage
from ...analysis.dataflow import Dataflow, Op, Port
from ...analysis.dataflow_builder import DataflowBuilder
from ...base.errors import KerasFileError
from ...model import layer_facts, owners
from ...model.checkpoint import Checkpoint, Node, Weight
from ...model.graph import Component
from ...model.placement import annotate

_HOLD_A_WIDTH = ("Reshape", "Flatten", "GetItem", "Split")


class Source(NamedTuple):
    """A layer that makes channels, with a label for each."""

    op: Op
    labels: Labels


class Passed(NamedTuple):
    """One op that labelled channels go through, or come out of."""

    op: Op
    inputs: list[Channels | None]
    way: Passage


def _may_make_channels(op: Op) -> bool:
    facts = layer_facts.of(op.kind)
    return op.is_custom or facts.is_recurrent or bool(facts.wraps)


def dataflow_of(model: Component) -> tuple[Node, Dataflow]:
    """(the model's weights as a tree, what the model computes)"""
    tree = annotate(owners.tree_of(owners.place(model)), model)
    flow = DataflowBuilder(Checkpoint(tree), model, {}).build(model)
    if flow is None:
        raise KerasFileError("its config's wiring cannot be read.")
    return tree, flow


def weights_of(op: Op, tree: Node) -> Mapping[str, Weight]:
    return tree[op.path].all_weights(op.path) if op.has_weights and op.path else {}


class CoupledChannels:
    """
    Attributes:
        sources: By the layer's path.
        weight_axes: For (a weight's path, one of its axes), the label of each entry.
        outputs: The labels that reach the model's outputs, by the place of the output.
        without_labels: The layers that make channels in a way that we cannot narrow.
    """

    def __init__(self, model: Component) -> None:
        self.tree, flow = dataflow_of(model)
        self.sources: dict[str, Source] = {}
        self.passed: list[Passed] = []
        self.weight_axes: dict[tuple[str, int], Labels] = {}
        self._leaders: list[int] = []  # For each label, another of its set, or itself.
        self._obstacles: list[tuple[Labels, str]] = []
        self._given: dict[Op, list[Channels]] = {}
        for op in flow.ops:
            self._follow(op)
        self._couple_calls_of_shared_layers(flow.ops)
        at_outputs = enumerate(map(self.at, flow.outputs))
        self.outputs = {place: each.labels for place, each in at_outputs if each}
        self.without_labels = [
            op.name
            for op in flow.ops
            if op.has_weights and op.path not in self.sources and _may_make_channels(op)
        ]
        # The last entry serves for `UNLABELLED`, which is -1.
        self._sets = np.array([*map(self._leader, range(len(self._leaders))), UNLABELLED])
        self._blocked: dict[int, str] = {}
        for labels, reason in reversed(self._obstacles):
            self._blocked |= dict.fromkeys(self.sets_of(labels).tolist(), reason)

    def weights_of(self, op: Op) -> Mapping[str, Weight]:
        return weights_of(op, self.tree)

    def at(self, port: Port) -> Channels | None:
        given = self._given.get(port.op, [])
        return given[port.output] if port.output < len(given) else None

    def _leader(self, label: int) -> int:
        while self._leaders[label] != label:
            self._leaders[label] = self._leaders[self._leaders[label]]
            label = self._leaders[label]
        return label

    def _couple(self, first: Labels, second: Labels, op: Op) -> None:
        is_known = (first != UNLABELLED) & (second != UNLABELLED)
        for ours, theirs in zip(first[is_known].tolist(), second[is_known].tolist()):
            self._leaders[self._leader(ours)] = self._leader(theirs)
        if not is_known.all():
            reason = f"in {op.name!r} they meet a model's input, or other channels that must stay"
            self._obstacles.append((np.maximum(first, second)[~is_known], reason))

    def _labels_made_by(self, op: Op) -> Labels | None:
        path = op.path or ""
        if path not in self.sources and (count := channels.count_made(op, self.weights_of(op))):
            labels = np.arange(len(self._leaders), len(self._leaders) + count)
            self._leaders += labels.tolist()
            self.sources[path] = Source(op, labels)
        return self.sources[path].labels if op.has_weights and path in self.sources else None

    def _follow(self, op: Op) -> None:
        inputs, made = [*map(self.at, op.inputs)], self._labels_made_by(op)
        if made is None and not any(inputs):
            return
        try:
            way = channels.passage(op, inputs, self.weights_of(op), made)
        except NotFollowedError as error:
            reached = [each.labels for each in inputs if each] + ([] if made is None else [made])
            reason = f"they cannot be followed through {op.name!r}, because {error}"
            self._obstacles.append((np.concatenate(reached), reason))
            return
        self._given[op] = way.outputs
        self.passed.append(Passed(op, inputs, way))
        for first, second in way.coupled:
            self._couple(first, second, op)
        for path, axis, labels in way.weight_axes:
            key = path, axis % self.weights_of(op)[path].tensor.ndim
            self._couple(self.weight_axes.setdefault(key, labels), labels, op)

    def _couple_calls_of_shared_layers(self, ops: Iterable[Op]) -> None:
        """A layer has one set of weights and settings, so each of its calls must lose the same."""

        def identity(op: Op) -> object:
            if op.has_weights:
                return op.path
            return op.layer if op.kind in _HOLD_A_WIDTH or channels.constants_of(op) else None

        counts = Counter(map(identity, ops))
        calls: dict[object, list[Passed]] = {}
        for each in self.passed:
            if (key := identity(each.op)) is not None and counts[key] > 1:
                calls.setdefault(key, []).append(each)
        for key, listed in calls.items():
            for number in range(max(len(each.inputs) for each in listed)):
                given = [
                    each.inputs[number] if number < len(each.inputs) else None for each in listed
                ]
                known = [each.labels for each in given if each]
                is_whole = len(known) == counts[key] and len(set(map(len, known))) == 1
                for labels in known:
                    self._couple(
                        labels,
                        known[0] if is_whole else np.full_like(labels, UNLABELLED),
                        listed[0].op,
                    )

    def sets_of(self, labels: Labels) -> np.ndarray:
        return self._sets[labels]

    def obstacle_for(self, labels: Labels) -> str | None:
        """Why one of these channels cannot be deleted, if one cannot."""
        return next(filter(None, map(self._blocked.get, self.sets_of(labels).tolist())), None)

    def groups(self) -> list[list[Source]]:
        groups: list[tuple[set[int], list[Source]]] = []
        for source in self.sources.values():
            sets, members = set(self.sets_of(source.labels).tolist()), [source]
            for other in [each for each in groups if not sets.isdisjoint(each[0])]:
                groups = [each for each in groups if each is not other]
                sets, members = sets | other[0], other[1] + members
            groups.append((sets, members))
        return [members for _, members in groups]

"""Features that reach a layer in another order than they did, and the rows to move for that.

A Concatenate with its inputs in another order, or a Flatten over another order of axes, shuffles
the last axis. That passes through whatever treats each feature on its own, and ends at a kernel.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from ..model.checkpoint import Node
from ..tensors.tensor import is_float
from . import channels
from .channels import Channels, Passage
from .dataflow import Op, Port
from .findings import Finding
from .model_changes import ModelChanges


class Shuffle(NamedTuple):
    """The model's feature `i` is the saved model's feature `order[i]`."""

    order: np.ndarray
    cause: str


class Reordering(NamedTuple):
    axis: int
    shuffle: Shuffle


def _concatenated(op: Op, slots: list[int], inner: list[Shuffle | None]) -> np.ndarray | None:
    """The order of a Concatenate's features. `slots` says which saved input each input is.

    `inner` has the shuffle within each input. None if it joins another axis, or a width is not
    known.
    """
    widths = [port.shape[-1] if port.shape else None for port in op.inputs]
    if op.settings.get("axis") != -1 or None in widths:
        return None
    sizes = [width or 0 for width in widths]
    starts = np.cumsum([0, *(size for _, size in sorted(zip(slots, sizes)))])
    parts = (np.arange(size) if each is None else each.order for size, each in zip(sizes, inner))
    return np.concatenate([starts[slot] + part for slot, part in zip(slots, parts)])


def _flattened(saved: Port, wanted: Port, inner: Shuffle | None) -> np.ndarray | None:
    """The order of a Flatten's features, where it now reads the axes in another order.

    None if a size is not known.
    """
    shape = wanted.untransposed().shape
    if not shape or None in shape[1:] or len(saved.axes or shape) != len(shape):
        return None
    sizes = [1, *(size or 0 for size in shape[1:])]
    old, new = (port.axes or range(len(shape)) for port in (saved, wanted))
    # Number the elements as the saved model read them, then read them as this one does.
    numbers = np.arange(math.prod(sizes)).reshape([sizes[axis] for axis in old])
    numbers = numbers.transpose(np.argsort(old))
    return (numbers[..., inner.order] if inner else numbers).transpose(new).ravel()


class FeatureOrder:
    """
    Attributes:
        reorderings: By the path of the model's weight.
        findings: A `graph` warning for each shuffle that no moving of rows undoes.
        shuffled: The model's ops whose outputs are in another order than the saved ones'.
    """

    def __init__(self, changes: ModelChanges, saved: Node, model: Node) -> None:
        self._saved, self._model = saved, model
        self.reorderings: dict[str, Reordering] = {}
        self.findings: list[Finding] = []
        self._calls = Counter(op.path for op in changes.wanted.ops if op.has_weights)
        shuffles: dict[tuple[Op, Op] | None, Shuffle] = {}
        for pair in sorted(changes.matches, key=lambda pair: (pair[1].number, pair[0].number)):
            match = changes.matches[pair]
            if found := self._follow(*pair, match.slots, [*map(shuffles.get, match.inputs)]):
                shuffles[pair] = found
        for shuffle in filter(None, map(shuffles.get, changes.outputs)):
            self._give_up(shuffle.cause, "an output")
        self.shuffled = {pair[1] for pair in shuffles if pair}

    def _give_up(self, cause: str, reaching: str) -> None:
        message = f"{cause}, and no moving of weights undoes that for {reaching}."
        self.findings.append(Finding("graph", "", message))

    def _follow(
        self, saved: Op, op: Op, slots: list[int], inner: list[Shuffle | None]
    ) -> Shuffle | None:
        """The shuffle of the op's output, given those of its inputs."""
        first = next(filter(None, inner), None)
        if op.kind == "Concatenate" and slots != sorted(slots):
            cause = f"the inputs of {op.name!r} are concatenated in another order"
            order = _concatenated(op, slots, inner)
        elif op.kind == saved.kind == "Flatten" and saved.inputs[0].axes != op.inputs[0].axes:
            cause = f"{op.name!r} flattens its axes in another order"
            order = _flattened(saved.inputs[0], op.inputs[0], first)
        elif first is None:
            return None
        elif op.kind == "Concatenate" and op.settings.get("axis") == -1:
            cause, order = first.cause, _concatenated(op, slots, inner)
        elif op.kind == "Flatten":
            cause, order = first.cause, _flattened(saved.inputs[0], op.inputs[0], first)
        else:
            return self._pass_through(saved, op, inner, first.cause)
        if order is None:
            self._give_up(cause, repr(op.name))
            return None
        return None if np.array_equal(order, np.arange(len(order))) else Shuffle(order, cause)

    def _pass_through(
        self, saved: Op, op: Op, inner: list[Shuffle | None], cause: str
    ) -> Shuffle | None:
        """Note the rows to move in the op's weights. Returns the shuffle that is left after it."""
        weights = self._model[op.path].all_weights(op.path) if op.has_weights and op.path else {}
        try:
            given = [each and Channels(each.order) for each in inner]
            way = channels.passage(op, given, weights)
        except channels.NotFollowedError:
            way = None
        if way is None or not self._can_undo(saved, op, way):
            self._give_up(cause, repr(op.name))
            return None
        for path, axis, order in way.weight_axes:
            self.reorderings[path] = Reordering(axis, Shuffle(order, cause))
        return Shuffle(way.outputs[0].labels, cause) if way.outputs else None

    def _can_undo(self, saved: Op, op: Op, way: Passage) -> bool:
        """Whether the op does the same in both models once its rows have moved."""
        if way.axis_in_constants is not None:  # Those stay in the model's order.
            return False
        orders = [each.labels for each in way.weight_axes] + [each.labels for each in way.outputs]
        are_shuffles = all(sorted(order) == list(range(len(order))) for order in orders)
        stays_last = [each.axis for each in way.outputs] in ([], [-1])
        if not (are_shuffles and stays_last and way.couples_only_equals):
            return False
        if not op.has_weights:
            return bool(way.outputs)
        if self._calls[op.path] != 1 or not saved.path or saved.kind != op.kind:
            return False
        held = [weight.tensor for weight in self._saved[saved.path].all_weights().values()]
        wanted = self._model[op.path or ""].all_weights(op.path or "")
        float_shapes = {tensor.shape for tensor in held if is_float(tensor.dtype)}
        return all(wanted[each.path].tensor.shape in float_shapes for each in way.weight_axes)

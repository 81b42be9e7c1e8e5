"""Features that reach a layer in another order than they did, and the rows to move for that.

A Concatenate with its inputs in another order, or a Flatten over another order of axes, shuffles
the last axis. That passes through whatever treats each feature on its own, and ends at a kernel.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from ..model import layer_facts
from ..model.checkpoint import Node
from ..tensors.tensor import is_float
from . import op_kinds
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
        elif op.has_weights and not any(inner[1:]) and self._move_rows(saved, op, first):
            return first if layer_facts.of(op.kind).keeps_features else None
        else:
            is_alike = all(each and np.array_equal(each.order, first.order) for each in inner)
            passes = (
                op_kinds.is_elementwise(op.kind, op.settings) or layer_facts.of(op.kind).is_spatial
            )
            passes = passes or op.kind in ("Softmax", "Concatenate")
            cause, order = first.cause, first.order if is_alike and passes else None
        if order is None:
            self._give_up(cause, repr(op.name))
            return None
        return None if np.array_equal(order, np.arange(len(order))) else Shuffle(order, cause)

    def _move_rows(self, saved: Op, op: Op, shuffle: Shuffle) -> bool:
        """Note the rows to move in the op's weights, if that undoes the shuffle."""
        settings, facts = op.settings, layer_facts.of(op.kind)
        direction = settings.get("layer", {}).get("class") if facts.directions else None
        cell = layer_facts.of(direction).cell or facts.cell
        mixes_groups = settings.get("groups", 1) != 1 or settings.get("depth_multiplier", 1) != 1
        if self._calls[op.path] != 1 or not saved.path or not op.path or saved.kind != op.kind:
            return False
        if mixes_groups or settings.get("axis", -1) != -1 or "data_format" in settings:
            return False
        if op.kind in ("GroupNormalization", "Normalization"):
            return False
        axes = {w.role: w.input_axis for w in layer_facts.of(cell or op.kind).weights}
        weights = self._model[op.path].all_weights(op.path)
        held = self._saved[saved.path].all_weights().values()
        if not all(is_float(weight.tensor.dtype) for weight in (*weights.values(), *held)):
            return False
        found = {
            path: Reordering(axis, shuffle)
            for path, weight in weights.items()
            if (axis := axes.get(weight.role or "")) is not None
        }
        saved_shapes = {weight.tensor.shape for weight in held}
        for path, (axis, _) in found.items():
            shape = weights[path].tensor.shape
            if shape[axis] != len(shuffle.order) or shape not in saved_shapes:
                return False
        self.reorderings |= found
        return bool(found)

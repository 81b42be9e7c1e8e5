"""Where an input's new channels go, and whether they leave the results for the old ones alone.

Zeros in the kernels only see to that if nothing reads across the channels before a kernel does, as
`x - mean(x)` or a LayerNormalization would. And the zeros must be in the right rows: after a
Flatten, a fourth channel is every fourth entry.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...analysis import channels
from ...analysis.channels import Channels, NotFollowedError, Passage
from ...analysis.channels.weightless import index_of
from ...analysis.dataflow import Op, Port
from ...model.graph import Component
from .coupled_channels import dataflow_of

_FIRST_NEW_LABEL = 1 << 30


class ChangedAxis(NamedTuple):
    """An axis of an input, counted from the end, and its two sizes."""

    axis: int
    before: int
    after: int

    def labels(self) -> Channels:
        places = np.arange(self.after)
        return Channels(
            np.where(places < self.before, places, _FIRST_NEW_LABEL + places), self.axis
        )


def _picks_an_old_channel(op: Op, given: Channels) -> bool:
    """Whether an index takes one channel that the input had before, as `x[:, 0, 0, 0]` does."""
    key = index_of(op.settings.get("argument 1"))
    if not isinstance(key, tuple) or None in key or ... in key:
        return False
    port = op.inputs[0]
    if port.shape is None or len(key) != len(port.shape):
        return False
    axis = given.axis % len(key)
    place = key[port.axes.index(axis) if port.axes else axis]
    return isinstance(place, int) and 0 <= place == given.labels[place]


def _passage(op: Op, inputs: Sequence[Channels | None], first: Channels) -> Passage:
    """What cannot be followed counts as reading across the channels."""
    if op.kind in ("Normalization", "Rescaling"):  # These may have their values in the config.
        return Passage([first])
    if op.kind == "RNN" and op.layer and all(part.is_built_in for part in op.layer.walk()):
        return Passage()  # Only the kernels of its first cell read them.
    try:
        if op.kind == "GetItem" and _picks_an_old_channel(op, first):
            return Passage()
        return channels.passage_by_settings(op, inputs)
    except NotFollowedError:
        return Passage(mixes=True)


class NewChannels:
    """Follows the changed axes from the inputs to the first kernels.

    It reads the layers' settings and shapes, so it works before their weights are resized.

    Attributes:
        first_to_read_across: A layer whose old results may change with the new channels, by name.
        new_features: For each layer with weights that they reach, which of its input's features
            are new.
    """

    def __init__(self, model: Component, changed_inputs: Mapping[str, ChangedAxis]) -> None:
        self.first_to_read_across: str | None = None
        self.new_features: dict[Component, np.ndarray] = {}
        self._labelled: dict[Op, list[Channels]] = {}
        _tree, flow = dataflow_of(model)
        for op in flow.inputs:
            if op.name in changed_inputs:
                self._labelled[op] = [changed_inputs[str(op.name)].labels()]
        calls: dict[Component, list[Channels | None]] = {}
        for op in flow.ops:
            inputs = [self._at(port) for port in op.inputs]
            if op.has_weights and op.layer and not op.is_substep:
                calls.setdefault(op.layer.innermost, []).append(inputs[0])
            if any(inputs):
                self._follow(op, inputs)
        for layer, given in calls.items():
            self._note_new_features(layer, given)

    def _at(self, port: Port) -> Channels | None:
        outputs = self._labelled.get(port.op, [])
        return outputs[port.output] if port.output < len(outputs) else None

    def _follow(self, op: Op, inputs: Sequence[Channels | None]) -> None:
        first = next(filter(None, inputs))
        way = _passage(op, inputs, first)
        # A slice that counts from the end, or a split into halves, now takes other channels.
        is_a_cut = op.kind in ("GetItem", "Split") and way.outputs
        if is_a_cut and not np.array_equal(way.outputs[0].labels, first.labels):
            way = Passage(mixes=True)
        if way.mixes and not self.first_to_read_across:
            self.first_to_read_across = op.name
        self._labelled[op] = way.outputs

    def _note_new_features(self, layer: Component, given: list[Channels | None]) -> None:
        """`given` has the channels of each call's input. All the calls of a layer must agree."""
        known = [each.labels >= _FIRST_NEW_LABEL for each in given if each and each.axis == -1]
        if len(known) == len(given) and all(np.array_equal(known[0], each) for each in known):
            self.new_features[layer] = known[0]

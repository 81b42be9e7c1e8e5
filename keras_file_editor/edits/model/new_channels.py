"""Whether an input's new channels leave the results for the old ones alone.

Zeros in the kernels only see to that if nothing reads across the channels before a kernel does, as
`x - mean(x)` or a LayerNormalization would.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ...analysis import channels
from ...analysis.channels import Channels, NotFollowedError
from ...analysis.dataflow import Op, Port
from ...model import layer_facts
from ...model.graph import Component
from .coupled_channels import dataflow_of, weights_of


def _only_its_kernels_read_them(op: Op, given: Channels) -> bool:
    """Whether the op is a layer such as a Dense or an LSTM, which takes the channels last."""
    if op.layer is None or op.is_substep or given.axis != -1 or len(op.inputs) > 1:
        return False
    facts, settings = layer_facts.of(op.layer.class_name), op.layer.settings
    is_plain = settings.get("data_format") != "channels_first" and settings.get("groups", 1) == 1
    has_kernels = (facts.makes_features and not facts.takes_ids) or bool(facts.directions)
    return op.layer.is_built_in and is_plain and has_kernels


def first_to_read_across(model: Component, grown: Mapping[str, tuple[int, int]]) -> str | None:
    """The name of a layer whose old results may change with the new channels, if there is one.

    Args:
        grown: For each input's name, (the axis that has grown, from the end; its new size).
    """
    tree, flow = dataflow_of(model)
    labelled: dict[Op, list[Channels]] = {}
    for op in flow.inputs:
        if op.name in grown:
            axis, size = grown[str(op.name)]
            labelled[op] = [Channels(np.arange(size), axis)]

    def channels_at(port: Port) -> Channels | None:
        outputs = labelled.get(port.op, [])
        return outputs[port.output] if port.output < len(outputs) else None

    for op in flow.ops:
        inputs = [channels_at(port) for port in op.inputs]
        first = next(filter(None, inputs), None)
        if first is None or _only_its_kernels_read_them(op, first):
            continue
        if op.kind in ("Normalization", "Rescaling"):  # These may have their values in the config.
            labelled[op] = [first]
            continue
        try:
            way = channels.passage(op, inputs, weights_of(op, tree))
        except NotFollowedError:
            return op.name
        # A slice that counts from the end, or a split into halves, now takes other channels.
        picks = op.kind in ("GetItem", "Split")
        if way.mixes or (picks and not np.array_equal(way.outputs[0].labels, first.labels)):
            return op.name
        labelled[op] = way.outputs
    return None

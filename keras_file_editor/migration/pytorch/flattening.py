"""Dense layers that meet an image's values in another order than they did in PyTorch.

PyTorch has the channels first, so its Flatten gives all of channel 0, then all of channel 1.
Keras's gives all the channels of the first pixel, then those of the second. The rows of the next
kernel have to move accordingly. So do the columns of a Dense whose output is reshaped into an
image.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...analysis import op_kinds
from ...analysis.dataflow import Dataflow, Op, Port
from ...base import names
from ...model import layer_facts
from ...model.checkpoint import Node


class Reordering(NamedTuple):
    """`channels` is how many channels the image has."""

    weight: str
    axis: int
    channels: int

    def order(self, size: int) -> tuple[int, ...]:
        """For each of Keras's entries, which of PyTorch's it is."""
        return tuple(np.arange(size).reshape(self.channels, -1).T.ravel().tolist())


def _keeps_features(op: Op) -> bool:
    return op_kinds.is_elementwise(op.kind, op.settings) or layer_facts.of(op.kind).keeps_features


def _keeps_channels(op: Op) -> bool:
    return _keeps_features(op) or layer_facts.of(op.kind).is_spatial or "Normalization" in op.kind


def _channels_from_a_convolution(port: Port, model: Node) -> int | None:
    """How many channels the tensor has, if a convolution made it and they are still its
    last axis.
    """
    while not port.axes and port.op.inputs:
        op = port.op
        if "Conv" in op.kind and op.path and model[op.path].weights:
            shape = next(iter(model[op.path].weights.values())).tensor.shape
            if "Depthwise" in op.kind:
                return shape[-2] * shape[-1]
            return shape[-2] if "Transpose" in op.kind else shape[-1]
        if op.kind == "Concatenate":
            widths = [_channels_from_a_convolution(each, model) for each in op.inputs]
            return None if None in widths else sum(filter(None, widths))
        if not _keeps_channels(op):
            return None
        port = op.inputs[0]
    return None


class _Search:
    def __init__(self, flow: Dataflow, model: Node) -> None:
        self.model = model
        self.users: dict[Op, list[tuple[Op, Port]]] = {op: [] for op in [*flow.inputs, *flow.ops]}
        for op in flow.ops:
            for port in op.inputs:
                self.users[port.op].append((op, port))
        self.reorderings: list[Reordering] = []
        self.unsure: list[str] = []

    def add(self, op: Op, channels: int, is_output: bool = False) -> None:
        """A Dense has its inputs along its kernel's rows. Its outputs, and the features of a layer
        such as BatchNormalization, lie along each weight's last axis.
        """
        for key, weight in self.model[op.path or ""].weights.items():
            if is_output or op.kind != "Dense" or weight.role == "kernel":
                axis = weight.tensor.ndim - 1 if is_output else 0
                self.reorderings.append(Reordering(names.join(op.path or "", key), axis, channels))

    def after_flattening(self, flatten: Op, channels: int) -> None:
        pending = [flatten]
        for source in pending:
            for op, _ in self.users[source]:
                if op.kind == "Dense":
                    self.add(op, channels)
                elif (_keeps_features(op) or op.kind == "LayerNormalization") and op not in pending:
                    pending.append(op)
                    if op.has_weights:
                        self.add(op, channels)
                elif op not in pending:
                    self.unsure.append(str(flatten.name))

    def feeds_a_convolution(self, source: Op) -> bool:
        users = [op for op, port in self.users[source] if not port.axes]
        return any(
            "Conv" in op.kind or (_keeps_channels(op) and self.feeds_a_convolution(op))
            for op in users
        )

    def before_unflattening(self, reshape: Op, channels: int) -> None:
        chain = [reshape.inputs[0].op]
        while _keeps_features(chain[-1]) and len(chain[-1].inputs) == 1:
            chain.append(chain[-1].inputs[0].op)
        if chain[-1].kind != "Dense" or any(len(self.users[op]) > 1 for op in chain):
            self.unsure.append(str(reshape.name))
            return
        for op in (op for op in chain if op.has_weights):
            self.add(op, channels, is_output=True)


def _new_shapes(flow: Dataflow) -> Iterator[tuple[Op, list[int]]]:
    """Each op that flattens or reshapes, with the shape that it gives one sample."""
    for op in flow.ops:
        if op.kind == "Flatten":
            yield op, [-1]
        elif op.kind.endswith("Reshape") and "target_shape" in op.settings:
            yield op, list(op.settings["target_shape"])
        elif op.kind.endswith("Reshape") and "newshape" in op.settings:
            yield op, list(op.settings["newshape"])[1:]


def reorderings(flow: Dataflow, model: Node) -> tuple[list[Reordering], list[str]]:
    """(the weights to reorder, the names of the layers whose new order could not be followed)"""
    search = _Search(flow, model)
    for op, shape in _new_shapes(flow):
        channels = _channels_from_a_convolution(op.inputs[0], model)
        if channels and len(shape) == 1:
            search.after_flattening(op, channels)
        elif channels and channels > 1 and shape[-1] != channels:
            # The channels are merged with another axis, in an order that only the code shows.
            search.unsure.append(str(op.name))
        elif not channels and len(shape) > 1 and shape[-1] > 1 and search.feeds_a_convolution(op):
            search.before_unflattening(op, shape[-1])
    return list(dict.fromkeys(search.reorderings)), search.unsure

"""Weights that meet an image's values in another order than they did in PyTorch.

PyTorch has the channels first, so its Flatten gives all of channel 0, then all of channel 1.
Keras's gives all the channels of the first pixel, then those of the second. The rows of the next
kernel have to move accordingly. So do the columns of a Dense whose output is reshaped into an
image.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ...analysis import channels, op_kinds
from ...analysis.channels import Channels
from ...analysis.dataflow import Dataflow, Op, Port
from ...model import layer_facts
from ...model.checkpoint import Node
from ...model.live import live

_MOST_COLOURS = 4


class Reordering(NamedTuple):
    """`order` says for each of Keras's entries along the axis which of PyTorch's it is."""

    weight: str
    axis: int
    order: tuple[int, ...]


def _order_of_an_image(size: int, depth: int) -> np.ndarray:
    """For each element of a flattened image in Keras, its position in PyTorch's flattening.

    With 6 values in 2 channels (`depth`), that is [0, 3, 1, 4, 2, 5].
    """
    return np.arange(size).reshape(depth, -1).T.ravel()


def _is_transposed(port: Port) -> bool:
    """Whether the tensor's axes are permuted on the way from the op that gives it."""
    return bool(port.axes)


def _keeps_features(op: Op) -> bool:
    return op_kinds.is_elementwise(op.kind, op.settings) or layer_facts.of(op.kind).keeps_features


def _keeps_layout(op: Op) -> bool:
    """Whether its output has the channels where its inputs have them."""
    facts = layer_facts.of(op.kind)
    is_merge = facts.is_merge and op.kind != "Dot"  # A Dot sums an axis away.
    return _keeps_features(op) or facts.is_spatial or is_merge or "Normalization" in op.kind


def _new_shape(op: Op) -> list[int] | None:
    """The shape of one sample after a Flatten or a Reshape. None for any other op."""
    if op.kind == "Flatten":
        return [-1]
    if op.kind.endswith("Reshape") and "target_shape" in op.settings:
        return list(op.settings["target_shape"])
    if op.kind.endswith("Reshape") and "newshape" in op.settings:
        return list(op.settings["newshape"])[1:]  # That of `ops.reshape` starts with the batch.
    return None


def _has_channels_last(model_input: Op) -> bool | None:
    """Whether an input is an image with its channels last. None if its shape leaves that open.

    (32, 32, 3) is one. (3, 32, 32) and a sequence are given just as they were in PyTorch.
    """
    _batch, *sizes = model_input.settings["shape"] or [None]
    if len(sizes) < 3:
        return False
    first_may_be_colours = sizes[0] is not None and sizes[0] <= _MOST_COLOURS
    last_may_be_colours = sizes[-1] is not None and sizes[-1] <= _MOST_COLOURS
    if first_may_be_colours != last_may_be_colours:
        return last_may_be_colours
    starts_square = sizes[0] == sizes[1]  # As a board of (8, 8, 12) does.
    ends_square = sizes[-2] == sizes[-1]
    if starts_square != ends_square:
        return starts_square
    return None


def _classes_inside(op: Op, model: Node) -> list[str]:
    """The built-in classes of the layers that a custom layer holds. Empty for any other op."""
    layer = model.get(op.path) if op.is_custom and op.path else None
    return [live(node).base or "" for _, node in layer.walk()] if layer else []


def _works_on_images(class_name: str) -> bool:
    is_a_local_pooling = "Pooling" in class_name and not class_name.startswith("Global")
    return "Conv" in class_name or is_a_local_pooling


def _reduces_only_pixels(op: Op) -> bool:
    """Whether it is an op such as `mean(x, axis=1)`, after which the channels are still last."""
    axis = op.settings.get("axis")
    axes = axis if isinstance(axis, list) else [axis]
    return op.kind in op_kinds.REDUCTIONS and all(isinstance(a, int) and a < -1 for a in axes)


def _ops_that_may_give_images(flow: Dataflow, model: Node, images: set[Op]) -> set[Op]:
    """The ops that we do not know, such as custom layers, if they take or convolve an image.

    Only their code says where their outputs have the channels. A Reshape from (4, 4, 8) to (16, 8)
    counts too, since PyTorch may have had a transpose with it. The same goes for what follows, up
    to a layer such as a Dense or an LSTM, which has its features last in PyTorch too.
    """
    doubtful: set[Op] = set()
    for op in flow.ops:
        facts = layer_facts.of(op.kind)
        sets_the_layout = facts.makes_features or facts.is_recurrent or facts.projections
        is_flat = len(_new_shape(op) or ()) == 1
        if op in images or sets_the_layout or is_flat:
            continue
        sources = {port.op for port in op.inputs if not _is_transposed(port)}
        convolves = any(map(_works_on_images, _classes_inside(op, model)))
        if convolves or sources & images or sources & doubtful:
            doubtful.add(op)
    return doubtful


def _ops_that_give_images(flow: Dataflow) -> set[Op]:
    """The ops whose output has its channels last here, and had them first in PyTorch.

    That is so for what a convolution or a pooling gives or takes, for an input with a height and a
    width, and for all that is joined to those by operations that keep the layout.
    """
    neighbours: dict[Op, list[Op]] = {}
    images = [op for op in flow.inputs if _has_channels_last(op)]
    for op in flow.ops:
        sources = [port.op for port in op.inputs if not _is_transposed(port)]
        if _works_on_images(op.kind):
            images += [op, *sources]
        elif _reduces_only_pixels(op):
            for source in sources:  # Its result says nothing of its input's layout.
                neighbours.setdefault(source, []).append(op)
        elif _keeps_layout(op):
            for source in sources:
                neighbours.setdefault(source, []).append(op)
                neighbours.setdefault(op, []).append(source)
    reached = set(images)
    for op in images:  # The list grows on the way.
        new = [neighbour for neighbour in neighbours.get(op, ()) if neighbour not in reached]
        reached.update(new)
        images += new
    return reached


def _sample_shape(port: Port) -> list[int] | None:
    """The shape of one sample, if all of it is fixed."""
    sizes = [size for size in (port.shape or ())[1:] if size is not None]
    return sizes if port.shape and len(sizes) == len(port.shape) - 1 else None


def _may_be_an_image(port: Port) -> bool:
    """Whether the tensor comes from a model's input whose shape leaves its layout open.

    An input with a last axis of 1 does not count, as its values have one order in both layouts.
    """
    while not _is_transposed(port) and len(port.op.inputs) == 1 and _keeps_layout(port.op):
        port = port.op.inputs[0]
    if _is_transposed(port) or port.op.kind != "Input" or _has_channels_last(port.op) is not None:
        return False
    return bool(port.shape and port.shape[-1] != 1)


def _makes_an_image(given: Port, shape: list[int]) -> bool:
    """Whether a reshape turns a vector into an image with a few colours.

    A decoder does that for its output, where no convolution follows that would show the layout.
    """
    return given.rank == 2 and len(shape) > 2 and 1 < shape[-1] <= _MOST_COLOURS


class _Search:
    """Follows the order of a flattened image's values through the ops, one op at a time.

    Attributes:
        orders: For each op that gives a flat tensor made from images, PyTorch's position of each
            of its values.
        doubtful: The ops whose outputs may or may not be images with their channels last.
        reorderings: The weights to reorder, so far.
        unsure: The names of the ops through which the order could not be followed.
        sequences: The names of the reshapes whose sequence is taken to have had its channels first.
    """

    def __init__(self, flow: Dataflow, model: Node) -> None:
        self.model, self.images = model, _ops_that_give_images(flow)
        self.doubtful = _ops_that_may_give_images(flow, model, self.images)
        self.use_counts: dict[Op, int] = {}
        for port in (port for op in flow.ops for port in op.inputs):
            self.use_counts[port.op] = self.use_counts.get(port.op, 0) + 1
        self.orders: dict[Op, np.ndarray] = {}
        self.reorderings: list[Reordering] = []
        self.unsure: list[str] = []
        self.sequences: list[str] = []

    def follow(
        self, op: Op, orders: list[np.ndarray | None], made: np.ndarray | None = None
    ) -> None:
        """Notes which of the op's weights must be reordered, and the order of its output.

        Args:
            orders: The order of each input, or None for one that is as in PyTorch.
            made: The order that its output must get, for a layer that makes new features.
        """
        weights = self.model[op.path].all_weights(op.path) if op.has_weights and op.path else {}
        given = [None if order is None else Channels(order) for order in orders]
        try:
            way = channels.passage(op, given, weights, made)
        except channels.NotFollowedError:
            way = None
        # The op must use the values up, or give one tensor with them along its last axis. And
        # where it combines tensors entry by entry, as a sum does, they must have the same order.
        gives_one_vector = way and [output.axis for output in way.outputs] in ([], [-1])
        if way is None or not gives_one_vector or not way.couples_only_equals:
            self.unsure.append(str(op.name))
            return
        if way.axis_in_constants is not None:  # Nothing says in whose order the user wrote those.
            self.unsure.append(str(op.name))
            return
        for path, axis, order in way.weight_axes:
            self.reorderings.append(Reordering(path, axis, tuple(order.tolist())))
        if way.outputs:
            self.orders[op] = way.outputs[0].labels

    def follow_reshape(self, op: Op, shape: list[int]) -> None:
        """Follows a Flatten or a Reshape that gives each sample this shape."""
        given = op.inputs[0]
        is_flat = len(shape) == 1
        may_have_pixels = not given.rank or given.rank > 2  # Its rank may be unknown.
        # Such a Flatten moves the channels last itself, which PyTorch's does not.
        turns_an_image = op.layer and op.layer.settings.get("data_format") == "channels_first"
        is_an_image = turns_an_image or (given.op in self.images and not _is_transposed(given))
        if turns_an_image and given.op in self.images and _is_transposed(given):
            self.unsure.append(str(op.name))  # Its image had the channels last already.
        elif is_an_image and may_have_pixels:
            self.follow_reshape_of_an_image(op, shape)
        elif given.op in self.doubtful and not _is_transposed(given) and may_have_pixels:
            self.unsure.append(str(op.name))
        elif given.op in self.orders and is_flat:  # A flattened image stays as it is.
            self.orders[op] = self.orders[given.op]
        elif op in self.images and len(shape) > 1 and shape[-1] > 1:
            # It makes an image. With only one channel, both libraries would have one order.
            self.follow_back_from_an_image(op, depth=shape[-1])
        elif given.op in self.orders or _may_be_an_image(given) or _makes_an_image(given, shape):
            self.unsure.append(str(op.name))

    def follow_reshape_of_an_image(self, op: Op, shape: list[int]) -> None:
        """Notes the order that flattening gives an image's values, unless it is PyTorch's too."""
        image = op.inputs[0]
        depth = image.shape[-1] if image.shape else None
        keeps_the_channels = len(shape) > 1 and shape[-1] == depth
        if depth == 1 or keeps_the_channels:
            return
        sizes = _sample_shape(image)
        if sizes is None or len(shape) > 1:
            # The channels are merged with another axis, in an order that only the code shows.
            self.unsure.append(str(op.name))
        elif math.prod(sizes) > sizes[-1]:  # It has more than one pixel.
            self.orders[op] = _order_of_an_image(math.prod(sizes), sizes[-1])

    def follow_back_from_an_image(self, reshape: Op, depth: int) -> None:
        """Reorders the outputs of the layer whose vector is reshaped into `depth` channels.

        That is most often a Dense. The ops between it and the reshape, such as a normalization,
        get the same order.
        """
        # The ops before the reshape, from last to first, back to the one that makes the features.
        chain = [reshape.inputs[0].op]
        while _keeps_features(chain[-1]) and len(chain[-1].inputs) == 1:
            chain.append(chain[-1].inputs[0].op)
        if chain[-1] in self.orders:  # An image that was flattened is an image again.
            return
        source = chain.pop()
        weights = self.model[source.path].all_weights() if source.path else {}
        size = channels.count_made(source, weights)  # A Dense's units. 0 if it makes no features.
        # Any other user of these ops would get the new order too.
        if not size or any(self.use_counts[op] > 1 for op in (*chain, source)):
            self.unsure.append(str(reshape.name))
        elif size > depth:  # The image has more than one pixel.
            order = _order_of_an_image(size, depth)
            self.follow(source, [None], made=order)
            for op in chain:
                self.follow(op, [order])
            if len(_new_shape(reshape) or ()) == 2:
                self.sequences.append(str(reshape.name))

    def follow_concatenation(self, op: Op) -> None:
        """Notes the order of joined vectors: each keeps its own, shifted by where it starts."""
        parts, start = [], 0
        for port in op.inputs:
            sizes = _sample_shape(port)
            if sizes is None or len(sizes) != 1:
                self.unsure.append(str(op.name))
                return
            (length,) = sizes
            parts.append(start + self.orders.get(port.op, np.arange(length)))
            start += length
        self.orders[op] = np.concatenate(parts)


def reorderings(flow: Dataflow, model: Node) -> tuple[list[Reordering], list[str], list[str]]:
    """The `reorderings`, `unsure` and `sequences` of a whole search."""
    search = _Search(flow, model)
    for op in flow.ops:
        if op in search.doubtful and {"Flatten", "Reshape"} & set(_classes_inside(op, model)):
            search.unsure.append(str(op.name))
        elif (shape := _new_shape(op)) is not None:
            search.follow_reshape(op, shape)
        elif any(port.op in search.orders for port in op.inputs):
            if op.kind == "Concatenate":
                search.follow_concatenation(op)
            else:
                search.follow(op, [search.orders.get(port.op) for port in op.inputs])
    return list(dict.fromkeys(search.reorderings)), search.unsure, search.sequences

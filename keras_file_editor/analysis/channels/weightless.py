"""Channels through a layer or an operation that has no weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...model import layer_facts
from .. import op_kinds
from ..dataflow import Op, Port
from .labels import UNLABELLED, Channels, NotFollowedError, Passage, along_the_last_axis, axes_in

Inputs = Sequence[Channels | None]
_ANY_SIZE = 1 << 20  # It stands for a free size, in an array that takes no memory.
_MOVE_ALONG_AN_AXIS = ("Flip", "Roll", "Repeat", "Cumsum", "Cumprod")


def _is_broadcast(port: Port, axis: int) -> bool:
    return port.shape is not None and (len(port.shape) < -axis or port.shape[axis] == 1)


def _joined(op: Op, inputs: Inputs, first: Channels) -> Passage:
    """For tensors that meet element by element, or that are concatenated along another axis."""
    result = Passage([first])
    for port, channels in zip(op.inputs, inputs):
        is_one_map = channels and channels.axis == first.axis and len(channels.labels) == 1
        if is_one_map and len(first.labels) > 1:
            continue  # It gates all the channels alike.
        if channels and (channels.axis, len(channels.labels)) != (first.axis, len(first.labels)):
            raise NotFollowedError("its inputs have their channels on different axes")
        if channels is not first and not _is_broadcast(port, first.axis):
            result.couple(first.labels, channels)
    return result


def constants_of(op: Op) -> list[list[Any]]:
    """The arrays that an op combines with its input, element by element."""
    if op.kind == "Normalization":
        values = [op.settings.get("mean"), op.settings.get("variance")]
    elif op.kind == "Rescaling" or (op.layer and op.layer.is_operation):
        values = list(op.settings.values()) if op_kinds.is_elementwise(op.kind, {}) else []
    else:
        values = []
    return [value for value in values if isinstance(value, list)]


def _with_constants(result: Passage, op: Op, axis: int) -> Passage:
    """Notes whether the op's constants have a number for each channel along their `axis`."""
    shapes = [np.shape(constant) for constant in constants_of(op)]
    sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
    if sizes - {len(result.outputs[0].labels)}:
        raise NotFollowedError("its constants do not have one number for each channel")
    if sizes:
        result.axis_in_constants = axis
    return result


def _normalized(op: Op, given: Channels) -> Passage:
    """For a Normalization with its statistics in its config. They span only its `axis`."""
    axes = axes_in(op.settings.get("axis", []))
    if given.axis not in axes:
        return Passage([given])
    return _with_constants(Passage([given]), op, axes.index(given.axis) - len(axes))


def _padded(op: Op, given: Channels) -> Passage:
    widths = op.settings.get("pad_width", [])
    is_for_each_axis = np.ndim(widths) == 2 and len(widths) >= -given.axis
    if not is_for_each_axis or np.any(widths[given.axis]):
        raise NotFollowedError("it pads their axis")
    return Passage([given])


def _stacked(op: Op, inputs: Inputs, first: Channels) -> Passage:
    result = Passage([_with_axes_moved(op, first)])
    for channels in inputs:
        if channels and (channels.axis, len(channels.labels)) != (first.axis, len(first.labels)):
            raise NotFollowedError("its inputs have their channels on different axes")
        result.couple(first.labels, channels)
    return result


def _concatenated(op: Op, inputs: Inputs, first: Channels) -> Passage:
    if axes_in(op.settings["axis"]) != [first.axis]:
        return _joined(op, inputs, first)
    parts = []
    for port, channels in zip(op.inputs, inputs):
        width = port.shape[first.axis] if port.shape else None
        if channels and channels.axis == first.axis:
            parts.append(channels.labels)
        elif channels or width is None:
            raise NotFollowedError("the width of one of its inputs is not known")
        else:
            parts.append(np.full(width, UNLABELLED))
    return Passage([Channels(np.concatenate(parts), first.axis)])


def _spread(port: Port, channels: Channels, free_size: int) -> np.ndarray:
    """The label of each element of the tensor, as the op reads it."""
    shape = port.untransposed().shape
    if shape is None or len(shape) < -channels.axis:
        raise NotFollowedError("the shape of its input is not known")
    along_its_axis = channels.labels.reshape(-1, *[1] * (-channels.axis - 1))
    labels = np.broadcast_to(along_its_axis, [size or free_size for size in shape])
    return labels.transpose(port.axes) if port.axes else labels


def _along_one_axis(labels: np.ndarray, axis: int) -> Channels:
    index = tuple(slice(None) if each == axis else 0 for each in range(labels.ndim))
    return Channels(labels[index], axis - labels.ndim)


def _reshaped(op: Op, given: Channels) -> Passage:
    port = op.inputs[0]
    before = _spread(port, given, free_size=1)
    shape = op.settings.get("newshape") or [len(before), *op.settings.get("target_shape", [-1])]
    try:
        after = before.reshape(shape)
    except (TypeError, ValueError):
        raise NotFollowedError("its new shape does not follow from its settings") from None
    varying = [axis for axis in range(after.ndim) if np.diff(after, axis=axis).any()]
    has_free_size = None in (port.shape or ())[1:]
    if not varying or (has_free_size and shape[varying[-1]] == -1):
        raise NotFollowedError("it joins them with an axis of free size")
    result = Passage([_along_one_axis(after, varying[-1])])
    if varying[1:]:  # That is in order only if it splits their axis, as (128,) into (4, 4, 8).
        count = math.prod(after.shape[axis] for axis in varying[:-1])
        if count * after.shape[varying[-1]] != len(given.labels):
            raise NotFollowedError("it spreads them over several axes")
        result.couple_groups(given.labels, count)
    return result


def index_of(saved: Any) -> Any:
    """A GetItem's key as Python has it."""
    if isinstance(saved, list):
        return tuple(map(index_of, saved))
    if isinstance(saved, dict) and saved.get("class_name") == "__slice__":
        return slice(*(saved["config"][part] for part in ("start", "stop", "step")))
    if isinstance(saved, dict) and saved.get("class_name") == "__ellipsis__":
        return ...
    if saved is None or isinstance(saved, int):
        return saved
    raise NotFollowedError("it picks entries by a tensor")


def _indexed(op: Op, given: Channels) -> Passage:
    key = index_of(op.settings.get("argument 1"))
    after = _spread(op.inputs[0], given, _ANY_SIZE)[key]
    varying = [axis for axis, step in enumerate(after.strides) if step]
    if not varying or abs(after.strides[varying[0]]) != given.labels.strides[0]:
        raise NotFollowedError("it picks single channels")
    return Passage([_along_one_axis(after, varying[0])])


def _split(op: Op, given: Channels) -> Passage:
    where = op.settings["indices_or_sections"]
    if axes_in(op.settings["axis"]) == [given.axis]:
        return Passage([Channels(part, given.axis) for part in np.split(given.labels, where)])
    return Passage([given] * (where if isinstance(where, int) else len(where) + 1))


def _reduced(op: Op, given: Channels) -> Passage:
    axes = axes_in(op.settings.get("axis"))
    if given.axis in axes:
        return Passage(mixes=True)
    gone = 0 if op.settings.get("keepdims") else sum(axis > given.axis for axis in axes)
    return Passage([given._replace(axis=given.axis + gone)])


def _with_axes_moved(op: Op, given: Channels) -> Channels:
    if op.kind == "Transpose":
        axes = op.settings.get("axes")
        if not axes:
            raise NotFollowedError("it reverses all its axes")
        order = [axis % len(axes) - len(axes) for axis in axes]
        return given._replace(axis=order.index(given.axis) - len(axes))
    axis = given.axis
    for other in reversed(axes_in(op.settings.get("axis"))):
        if op.kind in ("ExpandDims", "Stack") and other >= axis:
            axis -= 1
        elif op.kind == "Squeeze" and other > given.axis:
            axis += 1
    return given._replace(axis=axis)


def _through_one_input(op: Op, given: Channels) -> Passage:
    facts = layer_facts.of(op.kind)
    if op.kind in ("Flatten", "Reshape"):
        return _reshaped(op, given)
    if op.kind == "GetItem":
        return _indexed(op, given)
    if op.kind == "Split":
        return _split(op, given)
    if op.kind in op_kinds.REDUCTIONS:
        return _reduced(op, given)
    if op.kind in ("Transpose", "ExpandDims", "Squeeze"):
        return Passage([_with_axes_moved(op, given)])
    if op.kind == "Normalization":
        return _normalized(op, given)
    if op.kind == "Pad":
        return _padded(op, given)
    if op.kind in _MOVE_ALONG_AN_AXIS and given.axis not in axes_in(op.settings.get("axis")):
        return Passage([given])
    if facts.is_spatial:
        return Passage([Channels(along_the_last_axis(op.settings, given))])
    if facts.works_along_axis or op.kind in ("LogSoftmax", "Normalize"):
        return Passage([given], mixes=given.axis in axes_in(op.settings.get("axis")))
    if op.kind == "Masking" or op.settings.get("activation") == "log_softmax":
        return Passage([given], mixes=given.axis == -1)
    if facts.outside_training == "returns its input":
        return Passage([given])
    raise NotFollowedError("it does not treat them all alike")


def passage(op: Op, inputs: Inputs) -> Passage:
    first = next(filter(None, inputs))
    widest = max(filter(None, inputs), key=lambda each: len(each.labels))
    if op_kinds.is_elementwise(op.kind, op.settings):
        return _joined(op, inputs, widest)
    if op.kind != "Normalization" and constants_of(op):
        return _with_constants(_joined(op, inputs, widest), op, widest.axis)
    if op.kind == "Stack":
        return _stacked(op, inputs, first)
    if op.kind == "Concatenate":
        return _concatenated(op, inputs, first)
    if any(inputs[1:]):
        raise NotFollowedError("it does not treat them all alike")
    return _through_one_input(op, first)

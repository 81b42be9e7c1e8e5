"""Channels through a layer with weights. The layer table says which axes they index."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...model import layer_facts
from ...model.checkpoint import Weight
from ...model.layer_record import LayerFacts
from ...tensors.tensor import is_float
from ..dataflow import Op
from .labels import (
    Channels,
    Labels,
    NotFollowedError,
    Passage,
    WeightAxis,
    along_the_last_axis,
    axes_in,
)

Weights = Mapping[str, Weight]
Inputs = Sequence[Channels | None]


def _facts_of_weights(op: Op) -> LayerFacts:
    """A recurrent layer's weights are its cell's."""
    facts = layer_facts.of(op.kind)
    if facts.directions:
        sides = {
            op.settings[key]["class"] for key in ("layer", "backward_layer") if key in op.settings
        }
        facts = layer_facts.of(sides.pop() if len(sides) == 1 else None)
    return layer_facts.of(facts.cell) if facts.cell else facts


def _shape_of(role: str, weights: Weights) -> tuple[int, ...]:
    shapes = {weight.tensor.shape for weight in weights.values() if weight.role == role}
    if len(shapes) != 1:
        raise NotFollowedError("its weights are not those of its class")
    return shapes.pop()


def _is_one_group_for_each_channel(op: Op, weights: Weights) -> bool:
    """A Conv2D with `groups` equal to its input's channels is a depthwise one."""
    return op.settings.get("groups", 1) > 1 and _shape_of("kernel", weights)[-2] == 1


def _einsum_letters(op: Op) -> list[str]:
    """Those of the input, the kernel and the output."""
    return op.settings["equation"].replace("->", ",").split(",")


def _of_projection(name: str, weights: Weights) -> Weights:
    """The weights of one of an attention layer's projections, such as "query"."""
    return {path: w for path, w in weights.items() if f"{name}_dense" in path.split("/")[-2]}


def count_made(op: Op, weights: Weights) -> int:
    """How many channels of its own the op makes. A grouped convolution counts one group's."""
    try:
        if op.kind == "EinsumDense":
            given, kernel, output = _einsum_letters(op)
            is_new = output[-1] in kernel and output[-1] not in given
            return _shape_of("kernel", weights)[kernel.index(output[-1])] if is_new else 0
        facts = _facts_of_weights(op)
        if facts.projections and weights:
            # (heads, features of a head, channels), unless an `output_shape` has several axes.
            shape = _shape_of("kernel", _of_projection("output", weights))
            return shape[-1] if len(shape) == 3 else 0
        for weight in facts.weights if weights else ():
            if weight.output_axis is not None and not _is_one_group_for_each_channel(op, weights):
                size = _shape_of(weight.role, weights)[weight.output_axis]
                return size // max(1, len(facts.gates)) // op.settings.get("groups", 1)
    except NotFollowedError:
        return 0
    return 0


def _index(result: Passage, weights: Weights, role: str, axis: int, labels: Labels) -> None:
    """Notes that the labels index this axis of each weight of that role.

    A depthwise convolution with a multiplier of 2 has two entries in its bias for each.
    """
    for path, weight in weights.items():
        if weight.role == role:
            count, rest = divmod(weight.tensor.shape[axis], len(labels))
            if rest or not count:
                raise NotFollowedError(f"its {role} does not have one entry for each channel")
            result.weight_axes.append(WeightAxis(path, axis, np.repeat(labels, count)))


def _index_inputs(result: Passage, op: Op, weights: Weights, labels: Labels) -> None:
    for weight in _facts_of_weights(op).weights:
        if weight.input_axis is not None:
            _index(result, weights, weight.role, weight.input_axis, labels)


def _index_outputs(result: Passage, op: Op, weights: Weights, labels: Labels) -> None:
    facts = _facts_of_weights(op)
    of_all_gates = np.tile(labels, max(1, len(facts.gates)))
    for weight in facts.weights:
        if weight.output_axis is not None:
            _index(result, weights, weight.role, weight.output_axis, of_all_gates)
    _index(result, weights, "bias", -1, of_all_gates)
    _index(result, weights, "recurrent_kernel", -1, of_all_gates)
    _index(result, weights, "recurrent_kernel", -2, labels)


def _through_a_kernel(
    op: Op, given: Channels | None, weights: Weights, made: Labels | None
) -> Passage:
    result, groups = Passage(), op.settings.get("groups", 1)
    if given:
        if layer_facts.of(op.kind).takes_ids:
            raise NotFollowedError("it is an embedding, which cannot lose input features")
        labels = along_the_last_axis(op.settings, given)
        _index_inputs(result, op, weights, result.couple_groups(labels, groups))
    if made is not None:
        result.outputs = [Channels(np.tile(made, groups))]
        along_the_last_axis(op.settings, result.outputs[0])
        _index_outputs(result, op, weights, result.outputs[0].labels)
    return result


def _has_a_softmax(settings: Mapping[str, Any]) -> bool:
    """Whether a recurrent layer, or one that it holds, has a softmax for an activation."""
    activations = settings.get("activation"), settings.get("recurrent_activation")
    held = (each for each in settings.values() if isinstance(each, Mapping))
    is_own = any(each in layer_facts.MIXING_ACTIVATIONS for each in activations)
    return is_own or any(map(_has_a_softmax, held))


def _through_a_recurrent_layer(
    op: Op, inputs: Inputs, weights: Weights, made: Labels | None
) -> Passage:
    """Both directions of a Bidirectional get the same labels, so that they stay equally wide."""
    result = _through_a_kernel(op, inputs[0], weights, made)
    given = op.settings.get("initial_state") or []
    states = inputs[1 : 1 + (len(given) if isinstance(given, list) else 1)]
    if made is None:
        if any(states):
            raise NotFollowedError("it takes them as its initial state")
        return result
    for state in states:
        result.couple(made, state)
    # The next step reads what a softmax gave, so a lost channel changes all the others.
    result.mixes = _has_a_softmax(op.settings)
    result.outputs *= 6  # Each state has the same channels as the output, and no layer gives more.
    if op.settings.get("merge_mode") == "concat":
        result.outputs[0] = Channels(np.tile(made, 2))
    return result


def _through_a_depthwise_kernel(op: Op, given: Channels, weights: Weights) -> Passage:
    result, labels = Passage(), along_the_last_axis(op.settings, given)
    if layer_facts.of(op.kind).keeps_features:
        multiplier = op.settings.get("depth_multiplier", 1)
        _index_inputs(result, op, weights, labels)
    else:  # A grouped convolution's kernel lists the outputs of all its groups.
        multiplier = _shape_of("kernel", weights)[-1] // len(labels)
        _index_outputs(result, op, weights, np.repeat(labels, multiplier))
    result.outputs = [Channels(np.repeat(labels, multiplier))]
    return result


def _through_an_einsum(
    op: Op, given: Channels | None, weights: Weights, made: Labels | None
) -> Passage:
    result = Passage()
    of_input, of_kernel, of_output = _einsum_letters(op)
    if given:
        letter = of_input.rjust(-given.axis, ".")[given.axis]
        if letter not in of_kernel or letter in of_output:
            raise NotFollowedError("its equation does not sum over them")
        _index(result, weights, "kernel", of_kernel.index(letter), given.labels)
    if made is not None:
        _index(result, weights, "kernel", of_kernel.index(of_output[-1]), made)
        biases = {path: w for path, w in weights.items() if w.tensor.shape[-1] == len(made)}
        _index(result, biases, "bias", -1, made)
        result.outputs = [Channels(made)]
    return result


def _through_attention(op: Op, inputs: Inputs, weights: Weights, made: Labels | None) -> Passage:
    """Without an `output_shape`, it gives as many channels as its query has."""
    passed = sorted(
        key
        for key in ("attention_mask", "key", "query", "value")
        if op.settings.get(key) == "<tensor>"
    )
    given, result = dict(zip(passed, inputs)), Passage()
    if given.pop("attention_mask", None):
        raise NotFollowedError("it takes them as its mask")
    for name, channels in given.items():
        if channels:
            labels = along_the_last_axis(op.settings, channels)
            _index(result, _of_projection(name, weights), "kernel", 0, labels)
    if query := given.get("query"):
        _index(result, _of_projection("gate", weights), "kernel", 0, query.labels)
    if made is not None:
        result.outputs = [Channels(made)]
        if op.kind != "MultiHeadAttention":  # Only that class can be given an `output_shape`.
            result.couple(made, query)
    elif query and not op.settings.get("output_shape"):
        result.outputs = [query]
    for output in result.outputs:
        _index(result, _of_projection("output", weights), "kernel", -1, output.labels)
        _index(result, _of_projection("output", weights), "bias", -1, output.labels)
    return result


def _through_weights_for_each_feature(op: Op, given: Channels, weights: Weights) -> Passage:
    """A normalization's weights span the axes that it works along, and a PReLU's span all."""
    result, facts = Passage([given]), layer_facts.of(op.kind)
    spanned = [given.axis]
    if "axis" in op.settings:
        spanned = axes_in(op.settings["axis"])
        has_statistics = any(not weight.trains for weight in facts.weights)
        # A LayerNormalization pools along its axes. A BatchNormalization pools along all others.
        if op.kind == "BatchNormalization":
            result.mixes = given.axis not in spanned
        else:
            result.mixes = given.axis in spanned and not has_statistics
    if "groups" in op.settings:
        if given.axis not in spanned:
            raise NotFollowedError("it has its channels on another axis")
        along_the_last_axis(op.settings, given)
        result.mixes = op.settings["groups"] not in (-1, len(given.labels))
        result.couple_groups(given.labels, op.settings["groups"] if result.mixes else 1)
    if given.axis in spanned:
        axis = spanned.index(given.axis) - len(spanned) if "axis" in op.settings else given.axis
        for path, weight in weights.items():
            if weight.tensor.ndim and weight.tensor.shape[axis] > 1:  # Otherwise all share it.
                _index(result, {path: weight}, str(weight.role), axis, given.labels)
    return result


def passage(op: Op, inputs: Inputs, weights: Weights, made: Labels | None) -> Passage:
    facts, given = _facts_of_weights(op), inputs[0]
    if not all(is_float(each.tensor.dtype) for each in weights.values() if each.tensor.ndim):
        raise NotFollowedError("it is quantized")
    if facts.projections:
        return _through_attention(op, inputs, weights, made)
    if facts.wraps or not {each.role for each in weights.values()} <= set(facts.roles):
        raise NotFollowedError("it is not known which of its weights belong to which channel")
    if op.kind == "EinsumDense":
        return _through_an_einsum(op, given, weights, made)
    if layer_facts.of(op.kind).is_recurrent:
        return _through_a_recurrent_layer(op, inputs, weights, made)
    if "kernel" not in facts.roles and not facts.makes_features:
        return _through_weights_for_each_feature(op, given, weights) if given else Passage()
    if facts.keeps_features or _is_one_group_for_each_channel(op, weights):
        return _through_a_depthwise_kernel(op, given, weights) if given else Passage()
    return _through_a_kernel(op, given, weights, made)

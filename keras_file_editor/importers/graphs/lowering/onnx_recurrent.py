"""ONNX's LSTM, GRU and RNN, as Keras's layers.

ONNX has the steps first, and each weight as (directions, gates * units, inputs). It gives the
sequence as (steps, directions, batch, units), and each last state as (directions, batch, units).
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ....model.graph import built_in
from ....model.trace import TracedOp, TracedWeight
from ....ops.handlers import Handlers
from ....ops.sizes import UnsupportedError
from ....tensors import recipes
from .. import ir
from ..ir import IrValue

HANDLERS = Handlers()
# ONNX has an LSTM's gates as input, output, forget, cell, and Keras as input, forget, cell, output.
_GATES = {"LSTM": (0, 2, 3, 1), "GRU": (0, 1, 2), "RNN": (0,)}
_USUAL_ACTIVATIONS = {
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "RNN": ["Tanh"],
}


_SEQUENCE, _LAST_STATE = 0, 1  # The numbers of ONNX's outputs. An LSTM has its last `c` as a third.


class _OnnxWeights(NamedTuple):
    """Each has the directions as its first axis."""

    kernel: IrValue
    recurrent_kernel: IrValue
    biases: IrValue | None


def _settings(op: TracedOp, directions: int) -> dict[str, Any]:
    """The settings of Keras's layer for the activations, and for a GRU's way to reset."""
    usual = _USUAL_ACTIVATIONS[op.type]
    listed = [name.lower() for name in op.attributes.get("activations") or usual * directions]
    names = listed[: len(usual)]  # Those of the first direction.
    # For each direction, ONNX lists the gates' activation, then the cell's, then the output's.
    # Keras has one `activation` for the last two, and the same settings for both directions.
    is_known = set(names) <= {"sigmoid", "tanh", "relu", "softsign"}
    cell_and_output_agree = len(set(names[1:])) <= 1
    directions_agree = listed[: len(usual) * directions] == names * directions
    if not (is_known and cell_and_output_agree and directions_agree):
        raise UnsupportedError(f"Keras's layer cannot take its activations {listed}")
    if op.attributes.get("clip") or op.attributes.get("input_forget"):
        raise UnsupportedError("it clips its gates, or couples two of them")
    settings: dict[str, Any] = {"activation": names[-1]}
    if op.type != "RNN":
        settings["recurrent_activation"] = names[0]
    if op.type == "GRU":
        settings["reset_after"] = bool(op.attributes.get("linear_before_reset"))
    return settings


def _in_keras_order(op: TracedOp, value: IrValue) -> TracedWeight:
    """The value as a weight, with the gates along its last axis put into Keras's order."""
    weight = value.graph.as_weight(value)
    if weight is None:
        raise UnsupportedError("its weights are computed from the model's inputs")
    gates = _GATES[op.type]
    if list(gates) == sorted(gates):
        return weight
    columns_by_gate = np.arange(weight.tensor.shape[-1]).reshape(len(gates), -1)
    order = columns_by_gate[list(gates)].ravel()
    step = functools.partial(recipes.Reordered, axis=value.rank - 1, order=tuple(order.tolist()))
    return weight.rewritten(step)


def _unstacked(value: IrValue, number: int) -> IrValue:
    """`value[number]`, such as the kernel of one direction."""
    return ir.squeeze(ir.entry(value, 0, number), [0])


def _cell_weights(op: TracedOp, given: _OnnxWeights, direction: int) -> dict[str, TracedWeight]:
    """One direction's weights. ONNX has two biases, which Keras sums unless a GRU resets after."""

    def as_kernel(value: IrValue) -> TracedWeight:
        return _in_keras_order(op, ir.swap_last_axes(_unstacked(value, direction)))

    weights = {
        "kernel": as_kernel(given.kernel),
        "recurrent_kernel": as_kernel(given.recurrent_kernel),
    }
    if given.biases is None:
        return weights
    # Row 0 is the bias of the inputs, and row 1 the recurrent one.
    both = ir.reshape(_unstacked(given.biases, direction), (2, -1))
    if op.attributes.get("linear_before_reset"):  # ONNX's name for `reset_after`.
        return weights | {"bias": _in_keras_order(op, both)}
    bias = _in_keras_order(op, _unstacked(both, 0))
    recurrent_bias = _in_keras_order(op, _unstacked(both, 1))
    if not ir.is_zero(_unstacked(both, 1)):
        bias = bias.rewritten(functools.partial(recipes.Calculated, "+"), recurrent_bias)
    return weights | {"bias": bias}


def _is_zero(state: IrValue | None) -> bool:
    return state is None or ir.is_zero(state)


def _spec(op: TracedOp, given: _OnnxWeights, settings: dict[str, Any]) -> ir.LayerSpec:
    """Keras's layer with these settings. For two directions, a Bidirectional wraps it."""
    class_name = "SimpleRNN" if op.type == "RNN" else op.type
    directions = given.kernel.shape[0]
    if directions == 1:
        cell_weights = _cell_weights(op, given, direction=0)
        weights = {f"cell/{role}": weight for role, weight in cell_weights.items()}
        return ir.LayerSpec(class_name, settings, weights)
    weights = {}
    for direction, side in enumerate(("forward", "backward")):
        for role, weight in _cell_weights(op, given, direction).items():
            weights[f"{side}_layer/cell/{role}"] = weight
    layer = built_in(class_name, name=class_name.lower(), **settings)
    return ir.LayerSpec("Bidirectional", {"layer": layer}, weights)


def _initial_states(
    op: TracedOp, x: IrValue, given: list[IrValue | None], directions: int, units: int
) -> list[IrValue]:
    """Keras's `initial_state`: the forward states, then any backward ones. Empty if all are 0."""
    if all(map(_is_zero, given)):
        return []
    zeros = ir.full(x.graph, (directions, x.shape[0], units), 0, x.dtype)
    directions_axis = 1 if op.attributes.get("layout") else 0  # Layout 1 has the batch first.
    states = [ir.move_axis(state, directions_axis, 0) if state else zeros for state in given]
    return [_unstacked(state, direction) for direction in range(directions) for state in states]


def _mask(lengths: IrValue | None, steps: ir.dims.Dim) -> IrValue | None:
    """Keras's (batch, steps) mask for the samples' lengths. None if all have the full length."""
    if lengths is None or lengths.number == steps:
        return None
    places = ir.arange_along(lengths.graph, steps, axis=1, rank=2)
    return ir.apply("less", places, ir.expand_dims(ir.cast(lengths, "int32"), 1))


def _call_layer(
    spec: ir.LayerSpec,
    x: IrValue,
    initial_states: list[IrValue],
    mask: IrValue | None,
    result_shapes: list[ir.dims.Shape],
) -> list[IrValue]:
    inputs = [x, *initial_states]
    keywords = ["initial_state"] * len(initial_states)
    if mask:
        inputs.append(mask)
        keywords.append("mask")
    spec = replace(spec, name=x.graph.site.name, tensor_keywords=tuple(keywords))
    results = [(shape, x.dtype) for shape in result_shapes]
    return x.graph.add_node("recurrent", inputs, results, layer=spec).outputs


def _as_keras_layer(
    op: TracedOp,
    x: IrValue,
    weights: _OnnxWeights,
    given_states: list[IrValue | None],
    lengths: IrValue | None,
) -> tuple[IrValue, list[IrValue]]:
    """Calls Keras's layer on `x`, which is (batch, steps, features).

    Returns (the layer's output, the last states, each as (batch, directions, units)). The layer
    gives only what the graph reads: the sequence (ONNX's output 0), the last state (output 1), or
    all with `return_state`.
    """
    batch, steps, _ = x.shape
    directions, _, units = ir.dims.fixed(weights.recurrent_kernel.shape)
    used_outputs = op.attributes["used_outputs"]
    returns_sequences = _SEQUENCE in used_outputs
    # Either of the two alone can be the layer's only output.
    returns_state = used_outputs not in ([_SEQUENCE], [_LAST_STATE])
    settings = _settings(op, directions) | {
        "units": units,
        "use_bias": weights.biases is not None,
        "return_sequences": returns_sequences,
        "return_state": returns_state,
        "go_backwards": op.attributes.get("direction") == "reverse",
    }
    initial_states = _initial_states(op, x, given_states, directions, units)
    mask = _mask(lengths, steps)
    if mask:  # ONNX's sequence has zeros past a sample's end, but its last state is the real one.
        settings["zero_output_for_mask"] = returns_sequences

    width, state_count = directions * units, len(given_states)
    shapes: list[ir.dims.Shape] = [(batch, steps, width) if returns_sequences else (batch, width)]
    if returns_state:
        shapes += [(batch, units)] * (directions * state_count)
    output, *states = _call_layer(_spec(op, weights, settings), x, initial_states, mask, shapes)

    if states:  # Keras gives all the forward states, and then all the backward ones.
        last_states = [ir.stack(*states[n::state_count], axis=1) for n in range(state_count)]
    elif returns_sequences:
        last_states = []
    else:  # The output is itself the last state.
        last_states = [ir.reshape(output, (batch, directions, units))]
    # A sample without steps keeps its initial states, which only matters if those are not zeros.
    if lengths and mask and initial_states:
        last_states = _zeros_for_empty_samples(last_states, lengths)
    return output, last_states


def _zeros_for_empty_samples(states: list[IrValue], lengths: IrValue) -> list[IrValue]:
    """Zeroes the last states of a sample without steps, as onnxruntime does and Keras does not."""
    has_steps = ir.expand_dims(ir.apply("greater", lengths, 0), 1, 2)  # (batch, 1, 1)
    return [ir.where(has_steps, state, state.graph.constant(0, state.dtype)) for state in states]


@HANDLERS.handles("LSTM", "GRU", "RNN")
def _recurrent(
    op: TracedOp,
    x: IrValue,
    kernel: IrValue,
    recurrent_kernel: IrValue,
    biases: IrValue | None = None,
    lengths: IrValue | None = None,
    *others: IrValue | None,
) -> list[IrValue]:
    """Converts from ONNX's layout to Keras's, calls Keras's layer, and converts back.

    `others` are the initial states and the peepholes, of which the last ones may be missing.
    """
    initial_h, initial_c, peepholes = [*others, None, None, None][:3]
    if not _is_zero(peepholes):
        raise UnsupportedError("Keras's LSTM has no peepholes")
    has_steps_first = not op.attributes.get("layout")  # Layout 1 has the batch first.
    if has_steps_first:
        x = ir.transpose(x, (1, 0, 2))
    x = ir.reshape(x, (*x.shape[:2], kernel.shape[-1]))  # The features get a fixed size.

    weights = _OnnxWeights(kernel, recurrent_kernel, biases)
    given_states = [initial_h, initial_c] if op.type == "LSTM" else [initial_h]
    output, last_states = _as_keras_layer(op, x, weights, given_states, lengths)

    if _SEQUENCE in op.attributes["used_outputs"]:
        if op.attributes.get("direction") == "reverse":
            output = ir.flip(output, axis=1)  # `go_backwards` leaves the steps reversed.
        batch, steps, _ = x.shape
        directions, _, units = recurrent_kernel.shape
        output = ir.reshape(output, (batch, steps, directions, units))
        if has_steps_first:
            output = ir.transpose(output, (1, 2, 0, 3))  # (steps, directions, batch, units)
    if has_steps_first:
        last_states = [ir.transpose(state, (1, 0, 2)) for state in last_states]
    return [output, *last_states]

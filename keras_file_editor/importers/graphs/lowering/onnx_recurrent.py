"""ONNX's LSTM, GRU and RNN, as Keras's layers.

ONNX has the steps first, and each weight as (directions, gates * units, inputs). It gives the
sequence as (steps, directions, batch, units), and each last state as (directions, batch, units).
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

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


def _settings(op: TracedOp, directions: int) -> dict[str, Any]:
    usual = _USUAL_ACTIVATIONS[op.type]
    listed = [name.lower() for name in op.attributes.get("activations") or usual * directions]
    names = listed[: len(usual)]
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
    """The gates lie along its last axis."""
    weight = value.graph.as_weight(value)
    if weight is None:
        raise UnsupportedError("its weights are computed from the model's inputs")
    gates = _GATES[op.type]
    if list(gates) == sorted(gates):
        return weight
    order = np.arange(weight.tensor.shape[-1]).reshape(len(gates), -1)[list(gates)].ravel()
    step = functools.partial(recipes.Reordered, axis=value.rank - 1, order=tuple(order.tolist()))
    return weight.rewritten(step)


def _of_direction(value: IrValue, number: int) -> IrValue:
    return ir.squeeze(ir.entry(value, 0, number), [0])


def _cell_weights(
    op: TracedOp, given: tuple[IrValue, IrValue, IrValue | None], number: int
) -> dict[str, TracedWeight]:
    """One direction's weights. ONNX has two biases, which Keras sums unless a GRU resets after."""
    kernel, recurrent_kernel, biases = given
    weights = {
        role: _in_keras_order(op, ir.swap_last_axes(_of_direction(value, number)))
        for role, value in (("kernel", kernel), ("recurrent_kernel", recurrent_kernel))
    }
    if biases is None:
        return weights
    both = ir.reshape(_of_direction(biases, number), (2, -1))
    if op.attributes.get("linear_before_reset"):
        return weights | {"bias": _in_keras_order(op, both)}
    first, second = (_in_keras_order(op, _of_direction(both, place)) for place in (0, 1))
    if ir.is_zero(_of_direction(both, 1)):
        return weights | {"bias": first}
    return weights | {"bias": first.rewritten(functools.partial(recipes.Calculated, "+"), second)}


def _is_zero(state: IrValue | None) -> bool:
    return state is None or ir.is_zero(state)


def _spec(
    op: TracedOp, given: tuple[IrValue, IrValue, IrValue | None], settings: dict[str, Any]
) -> ir.LayerSpec:
    """`given` is ONNX's kernel, recurrent kernel and biases."""
    class_name = "SimpleRNN" if op.type == "RNN" else op.type
    directions = given[0].shape[0]
    if directions == 1:
        weights = {f"cell/{role}": each for role, each in _cell_weights(op, given, 0).items()}
        return ir.LayerSpec(class_name, settings, weights)
    weights = {
        f"{side}_layer/cell/{role}": each
        for number, side in enumerate(("forward", "backward"))
        for role, each in _cell_weights(op, given, number).items()
    }
    layer = built_in(class_name, name=class_name.lower(), **settings)
    return ir.LayerSpec("Bidirectional", {"layer": layer}, weights)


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
    """`others` are the initial states and the peepholes. The layer gives only what the graph reads:
    the sequence (output 0), the last state (output 1), or all with `return_state`.
    """
    *starts, peepholes = [*others, None, None, None][:3]
    starts, used = starts[: 2 if op.type == "LSTM" else 1], op.attributes["used_outputs"]
    if not _is_zero(peepholes):
        raise UnsupportedError("Keras's LSTM has no peepholes")
    has_batch_first, is_reversed = (
        op.attributes.get("layout"),
        op.attributes.get("direction") == "reverse",
    )
    x = x if has_batch_first else ir.transpose(x, (1, 0, 2))
    x = ir.reshape(x, (*x.shape[:2], kernel.shape[-1]))
    batch, steps, _ = x.shape
    directions, _, units = ir.dims.fixed(recurrent_kernel.shape)
    settings = _settings(op, directions) | {"units": units, "use_bias": biases is not None}
    settings |= {"return_sequences": 0 in used, "return_state": used not in ([0], [1])}
    settings["go_backwards"] = is_reversed

    inputs, keywords = [x], []
    if not all(map(_is_zero, starts)):
        zeros = ir.full(x.graph, (directions, batch, units), 0, x.dtype)
        states = [
            ir.move_axis(each, int(bool(has_batch_first)), 0) if each else zeros for each in starts
        ]
        inputs += [_of_direction(each, number) for number in range(directions) for each in states]
        keywords += ["initial_state"] * directions * len(states)
    if lengths and lengths.number != steps:
        places = ir.arange_along(x.graph, steps, 1, 2)
        inputs.append(ir.apply("less", places, ir.expand_dims(ir.cast(lengths, "int32"), 1)))
        keywords.append("mask")
        settings["zero_output_for_mask"] = 0 in used

    spec = _spec(op, (kernel, recurrent_kernel, biases), settings)
    spec = replace(spec, name=x.graph.site.name, tensor_keywords=tuple(keywords))
    shapes = [(batch, *[steps] * (0 in used), directions * units)]
    shapes += [(batch, units)] * directions * len(starts) * settings["return_state"]
    node = x.graph.add_node("recurrent", inputs, [(shape, x.dtype) for shape in shapes], layer=spec)
    first, *last_states = node.outputs
    if last_states:  # Keras gives all the forward states, and then all the backward ones.
        ends = [ir.stack(*last_states[n :: len(starts)], axis=1) for n in range(len(starts))]
    else:
        ends = [] if 0 in used else [ir.reshape(first, (batch, directions, units))]
    if lengths and "initial_state" in keywords and "mask" in keywords:
        # For a sample without any step, onnxruntime gives zeros, and Keras the initial state.
        has_steps = ir.expand_dims(ir.apply("greater", lengths, 0), 1, 2)
        ends = [ir.where(has_steps, each, x.graph.constant(0, x.dtype)) for each in ends]
    if 0 in used:
        first = ir.flip(first, 1) if is_reversed else first
        first = ir.reshape(first, (batch, steps, directions, units))
        first = first if has_batch_first else ir.transpose(first, (1, 2, 0, 3))
    return [first, *(each if has_batch_first else ir.transpose(each, (1, 0, 2)) for each in ends)]

"""Finding Keras's three cells in the body of a loop. `h` and `c` are states, and `a` is affine.

SimpleRNN   h' = act(a(x, h))
LSTM        c' = f * c + i * act(a(x, h))      h' = o * act(c')
GRU         h' = z * h + (1 - z) * n           n = act(a(x, r * h)) or act(a(x) + r * a(h))
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ....model.trace import TracedWeight
from .. import ir
from ..ir import IrValue, LayerSpec
from ..rules import MissError, either_order, require
from .affine import Affine, Term, affine, skip_no_ops
from .gates import Gate, activation_of, as_setting, bias_for, gate_of, has_a_bias, kernel_for

_LOG = logging.getLogger(__name__)
Updates = Mapping[IrValue, IrValue]  # For each state, its value after a step that is not masked.


class Cell(NamedTuple):
    """A recurrent cell of a loop's body, with the layer that does the same over all steps.

    Attributes:
        inputs: What it reads in a step, besides its states. Keras's layer gets them concatenated.
        states: In Keras's order. The first is also its output.
    """

    spec: LayerSpec
    inputs: list[IrValue]
    states: list[IrValue]


def _operands(value: IrValue, op: str) -> list[tuple[IrValue, IrValue]]:
    """`[(a, b), (b, a)]` if the value is `op(a, b)`, and otherwise an empty list."""
    value = skip_no_ops(value)
    if value.op != op:
        return []
    return [(skip_no_ops(a), skip_no_ops(b)) for a, b in either_order(value)]


def _cell_weights(
    inputs: Sequence[IrValue],
    h: IrValue,
    arguments: Sequence[Affine],
    recurrent_biases: Sequence[Affine],
) -> dict[str, TracedWeight]:
    """The cell's kernel, recurrent kernel and, if any gate has one, bias. See `cell_of`."""
    kernel = kernel_for(inputs, arguments)
    weights = {"kernel": kernel, "recurrent_kernel": kernel_for([h], arguments)}
    if not any(map(has_a_bias, [*arguments, *recurrent_biases])):
        return weights
    bias = bias_for(arguments, kernel)
    if recurrent_biases:  # Keras keeps the two biases as the rows of one matrix.
        recurrent_bias = bias_for(recurrent_biases, kernel)
        rows = [ir.reshaped_weight(row, 1, row.tensor.size) for row in (bias, recurrent_bias)]
        bias = ir.joined_weight(rows, axis=0)
    return weights | {"bias": bias}


def cell_of(
    class_name: str,
    arguments: Sequence[Affine],
    states: list[IrValue],
    settings: dict[str, Any],
    recurrent_biases: Sequence[Affine] = (),
) -> Cell:
    """Makes a cell, and its weights, from what its gates compute.

    Args:
        arguments: Those of the gates' activations, in Keras's order.
        recurrent_biases: The second bias of each gate, for a GRU with `reset_after`.
    """
    h = states[0]  # The output. An LSTM has `c` after it.
    # The inputs are all else that a gate multiplies by a weight. A bias has None as its source.
    sources = (term.source for argument in arguments for term in argument.terms)
    inputs = list(dict.fromkeys(source for source in sources if source and source is not h))
    require(inputs, "it reads no input")
    weights = _cell_weights(inputs, h, arguments, recurrent_biases)
    units, width = weights["recurrent_kernel"].tensor.shape
    # Keras's recurrent kernel has a square block for each gate.
    require(width == units * len(arguments), "its output is projected")
    spec = LayerSpec(
        class_name,
        {"units": units, **settings, "use_bias": "bias" in weights},
        {f"cell/{role}": weight for role, weight in weights.items()},
    )
    return Cell(spec, inputs, states)


def _activations(gates: Sequence[Gate], candidate: Gate) -> dict[str, Any]:
    """Keras's two settings for the activations. It misses unless all the gates share one."""
    require(len({gate.activation for gate in gates}) == 1, "its gates have different activations")
    return {
        "activation": as_setting(candidate.activation),
        "recurrent_activation": as_setting(gates[0].activation),
    }


def _lstm_gates(c: IrValue, new_c: IrValue) -> Iterator[tuple[IrValue, IrValue, IrValue]]:
    """Yields (i, f, g) for each way to read `new_c` as `f * c + i * g`."""
    for kept, added in _operands(new_c, "add"):
        forget_gates = [gate for gate, state in _operands(kept, "multiply") if state is c]
        if forget_gates:
            for input_gate, candidate in _operands(added, "multiply"):
                yield input_gate, forget_gates[0], candidate


def _lstms(h: IrValue, updates: Updates) -> Iterator[Cell]:
    """Yields a cell for each way to read the update of `h` as an LSTM's `o * act(c')`."""
    for output_gate, activated in _operands(updates[h], "multiply"):
        activation, new_c = activation_of(activated)
        for c in updates:  # Look for the state whose update is `new_c`.
            if skip_no_ops(updates[c]) is not new_c:
                continue
            for input_gate, forget_gate, candidate in _lstm_gates(c, new_c):
                with contextlib.suppress(MissError):
                    i, f, g, o = map(gate_of, (input_gate, forget_gate, candidate, output_gate))
                    require(g.activation == activation, "its output has another activation")
                    arguments = [gate.argument for gate in (i, f, g, o)]
                    yield cell_of("LSTM", arguments, [h, c], _activations([i, f, o], g))


def _is_complement(value: IrValue, gate: IrValue) -> bool:
    """Whether the value is `1 - gate`."""
    value = skip_no_ops(value)
    if value.op != "subtract":
        return False
    left, right = map(skip_no_ops, value.inputs)
    return left.number == 1 and right is gate


def _blends(h: IrValue, new_h: IrValue) -> Iterator[tuple[Gate, IrValue]]:
    """Yields (z, n) for each way to read `new_h` as `z * h + (1 - z) * n`."""
    # Each spelling has the form `summand + gate * gated`.
    for summand, product in _operands(new_h, "add"):
        for gate, gated in _operands(product, "multiply"):
            if gated.op == "subtract":
                left, right = map(skip_no_ops, gated.inputs)
                if left is h and right is summand:  # n + z * (h - n)
                    yield gate_of(gate), summand
                if summand is h and right is h:  # h + (1 - z) * (n - h)
                    yield gate_of(gate).complement(), left
            for gate_on_h, state in _operands(summand, "multiply"):
                if state is h and _is_complement(gate, gate_on_h):  # z * h + (1 - z) * n
                    yield gate_of(gate_on_h), gated
                if state is h and _is_complement(gate_on_h, gate):  # (1 - u) * h + u * n
                    yield gate_of(gate).complement(), gated


def _gru(h: IrValue, z: Gate, r: Gate, n: Gate, reset_term: Term, gated: IrValue) -> Cell:
    """Makes a GRU cell of its update gate `z`, its reset gate `r` and its candidate `n`.

    `reset_term` is the term of `n` whose source is `r * gated`. It is either `(r * h) @ U`, or
    `r * (h @ U + b)`, which Keras calls `reset_after`.
    """
    resets_after = reset_term.weight is None  # No `@ U` follows the product with `r`.
    if resets_after:
        recurrent_part = affine(gated).times(reset_term.factor)
    else:
        recurrent_part = Affine((Term(gated, reset_term.weight, reset_term.factor),))
    recurrent_terms = tuple(term for term in recurrent_part.terms if term.source)  # No biases.
    input_terms = tuple(term for term in n.argument.terms if term is not reset_term)
    require({term.source for term in recurrent_terms} == {h}, "something else is reset")
    require(all(term.source is not h for term in input_terms), "a part is not reset")

    n_without_reset = Affine(input_terms + recurrent_terms, n.argument.offset)
    arguments = [z.argument, r.argument, n_without_reset]
    settings = _activations([z, r], n) | {"reset_after": resets_after}
    if not resets_after:
        return cell_of("GRU", arguments, [h], settings)
    z_argument, z_bias = _split_off_second_bias(z.argument)
    r_argument, r_bias = _split_off_second_bias(r.argument)
    arguments = [z_argument, r_argument, n_without_reset]
    # `bias_for` reads only the `b` of the candidate's `h @ U + b`.
    recurrent_biases = [z_bias, r_bias, recurrent_part]
    return cell_of("GRU", arguments, [h], settings, recurrent_biases)


def _grus(h: IrValue, updates: Updates) -> Iterator[Cell]:
    """Yields a cell for each way to read the update of `h` as a GRU's."""
    for z, candidate in _blends(h, updates[h]):
        n = gate_of(candidate)
        for term in n.argument.terms:  # Look for the term that the reset gate multiplies.
            if term.source is None:  # A bias.
                continue
            for reset_gate, gated in _operands(term.source, "multiply"):
                with contextlib.suppress(MissError):
                    yield _gru(h, z, gate_of(reset_gate), n, term, gated)


def _split_off_second_bias(argument: Affine) -> tuple[Affine, Affine]:
    """Returns (the argument without its last bias, that bias), if it has several biases.

    Keras has two for each gate of a GRU with `reset_after`. Where the source does too, both stay.
    Otherwise the second is empty.
    """
    biases = [term for term in argument.terms if term.source is None]
    if len(biases) < 2:
        return argument, Affine()
    other_terms = tuple(term for term in argument.terms if term is not biases[-1])
    return Affine(other_terms, argument.offset), Affine((biases[-1],))


def _simple_cells(h: IrValue, updates: Updates) -> Iterator[Cell]:
    gate = gate_of(updates[h])
    yield cell_of("SimpleRNN", [gate.argument], [h], {"activation": as_setting(gate.activation)})


def cell_with_output(h: IrValue, updates: Updates) -> Cell | None:
    """The LSTM, GRU or SimpleRNN cell whose output is the state `h`. None if there is none."""
    for find in _lstms, _grus, _simple_cells:
        try:
            if cell := next(find(h, updates), None):
                return cell
        except MissError as miss:
            _LOG.debug("%s misses: %s", find.__name__, miss)
    return None

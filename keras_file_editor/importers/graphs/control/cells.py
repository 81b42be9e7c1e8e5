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

from .. import ir
from ..ir import IrValue, LayerSpec
from ..rules import MissError, either_order, require
from .affine import Affine, Term, affine, plain
from .gates import Gate, activation_of, bias_for, gate_of, has_a_bias, kernel_for

_LOG = logging.getLogger(__name__)
Updates = Mapping[IrValue, IrValue]  # For each state, its value after a step that is not masked.


class Cell(NamedTuple):
    """
    Attributes:
        inputs: What it reads in a step, besides its states. Keras's layer gets them concatenated.
        states: In Keras's order. The first is also its output.
    """

    spec: LayerSpec
    inputs: list[IrValue]
    states: list[IrValue]


def _operands(value: IrValue, op: str) -> list[tuple[IrValue, IrValue]]:
    """`[(a, b), (b, a)]` if the value is `op(a, b)`, and otherwise an empty list."""
    value = plain(value)
    return [(plain(a), plain(b)) for a, b in either_order(value)] if value.op == op else []


def cell_of(
    class_name: str,
    arguments: Sequence[Affine],
    states: list[IrValue],
    settings: dict[str, Any],
    recurrent_biases: Sequence[Affine] = (),
) -> Cell:
    """`arguments` are those of the gates' activations, in Keras's order."""
    sources = (term.source for argument in arguments for term in argument.terms)
    inputs = list(dict.fromkeys(each for each in sources if each and each is not states[0]))
    kernel = kernel_for(require(inputs, "it reads no input"), arguments)
    weights = {"kernel": kernel, "recurrent_kernel": kernel_for(states[:1], arguments)}
    if any(map(has_a_bias, [*arguments, *recurrent_biases])):
        weights["bias"] = bias_for(arguments, kernel)
        if recurrent_biases:
            both = weights["bias"], bias_for(recurrent_biases, kernel)
            weights["bias"] = ir.joined_weight(
                [ir.reshaped_weight(b, 1, b.tensor.size) for b in both], 0
            )
    units, width = weights["recurrent_kernel"].tensor.shape
    require(width == units * len(arguments), "its output is projected")
    settings = {"units": units, **settings, "use_bias": "bias" in weights}
    spec = LayerSpec(class_name, settings, {f"cell/{role}": each for role, each in weights.items()})
    return Cell(spec, inputs, states)


def _activations(gates: Sequence[Gate], candidate: Gate) -> dict[str, Any]:
    require(len({gate.activation for gate in gates}) == 1, "its gates have different activations")
    return {"activation": candidate.activation, "recurrent_activation": gates[0].activation}


def _lstms(h: IrValue, updates: Updates) -> Iterator[Cell]:
    for output_gate, squashed in _operands(updates[h], "multiply"):
        activation, new_c = activation_of(squashed)
        for c in (c for c in updates if plain(updates[c]) is new_c):
            for kept, added in _operands(new_c, "add"):
                forget = next(
                    (gate for gate, state in _operands(kept, "multiply") if state is c), None
                )
                for input_gate, candidate in _operands(added, "multiply") if forget else ():
                    with contextlib.suppress(MissError):
                        i, f, g, o = map(
                            gate_of, (input_gate, require(forget, ""), candidate, output_gate)
                        )
                        require(g.activation == activation, "its output has another activation")
                        arguments = [gate.argument for gate in (i, f, g, o)]
                        yield cell_of("LSTM", arguments, [h, c], _activations([i, f, o], g))


def _is_complement(value: IrValue, gate: IrValue) -> bool:
    return any(one.number == 1 and x is gate for one, x in _operands(value, "subtract")[:1])


def _blends(h: IrValue, new: IrValue) -> Iterator[tuple[Gate, IrValue]]:
    """(z, n) for each way to read `new` as `z * h + (1 - z) * n`."""
    for first, second in _operands(new, "add"):
        for z, other in _operands(second, "multiply"):
            difference = _operands(other, "subtract")[:1]
            if difference == [(h, first)]:  # n + z * (h - n)
                yield gate_of(z), first
            if first is h and difference and difference[0][1] is h:  # h + (1 - z) * (n - h)
                yield gate_of(z).complement(), difference[0][0]
            for share, state in _operands(first, "multiply"):
                if state is h and _is_complement(z, share):
                    yield gate_of(share), other
                if state is h and _is_complement(share, z):
                    yield gate_of(z).complement(), other


def _grus(h: IrValue, updates: Updates) -> Iterator[Cell]:
    for z, new in _blends(h, updates[h]):
        candidate = gate_of(new)
        for term in candidate.argument.terms:
            rest = candidate.argument._replace(
                terms=tuple(t for t in candidate.argument.terms if t is not term)
            )
            for reset, other in _operands(term.source, "multiply") if term.source else ():
                with contextlib.suppress(MissError):
                    r, resets_after = gate_of(reset), term.weight is None
                    if resets_after:
                        inner = affine(other).times(term.factor)
                    else:
                        inner = Affine((Term(other, term.weight, term.factor),))
                    products = tuple(each for each in inner.terms if each.source)
                    require({each.source for each in products} == {h}, "something else is reset")
                    require(all(each.source is not h for each in rest.terms), "a part is not reset")
                    arguments = [z.argument, r.argument, rest.plus(Affine(products))]
                    settings = _activations([z, r], candidate) | {"reset_after": resets_after}
                    biases: list[Affine] = []
                    if resets_after:
                        arguments, biases = _with_two_biases(arguments, inner)
                    yield cell_of("GRU", arguments, [h], settings, biases)


def _with_two_biases(
    arguments: list[Affine], of_candidate: Affine
) -> tuple[list[Affine], list[Affine]]:
    """Keras has two biases for each gate of such a GRU. Where the source does too, both stay."""
    firsts, seconds = [], []
    for argument in arguments[:2]:
        biases = [term for term in argument.terms if term.source is None]
        second = biases[-1:] if biases[1:] else []
        kept = tuple(term for term in argument.terms if not any(term is each for each in second))
        firsts.append(argument._replace(terms=kept))
        seconds.append(Affine(tuple(second)))
    return [*firsts, arguments[2]], [*seconds, of_candidate]


def _simple_cells(h: IrValue, updates: Updates) -> Iterator[Cell]:
    gate = gate_of(updates[h])
    yield cell_of("SimpleRNN", [gate.argument], [h], {"activation": gate.activation})


def cell_with_output(h: IrValue, updates: Updates) -> Cell | None:
    for find in _lstms, _grus, _simple_cells:
        try:
            if cell := next(find(h, updates), None):
                return cell
        except MissError as miss:
            _LOG.debug("%s misses: %s", find.__name__, miss)
    return None

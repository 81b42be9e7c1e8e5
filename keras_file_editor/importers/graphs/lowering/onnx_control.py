"""ONNX's Loop, Scan and If. Their last inputs are the outer tensors that subgraphs read."""

from __future__ import annotations

from typing import Any

from ....model.trace import TracedOp
from ....ops.handlers import Handlers
from ....ops.sizes import UnsupportedError
from .. import ir
from ..control import loops
from ..control.lists import TensorList
from ..ir import IrValue
from . import tensorflow_control
from .lowerer import Inner

HANDLERS = Handlers({"If": tensorflow_control.branch})


def _own_and_outer(op: TracedOp, inputs: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
    """Splits the inputs into those that the file lists, and the outer tensors of the subgraphs."""
    count = len(op.definition.input)  # `definition` is the node as the ONNX file has it.
    return list(inputs[:count]), list(inputs[count:])


@HANDLERS.handles("Loop")
def _loop(op: TracedOp, inner: Inner, *inputs: Any) -> list[Any]:
    """Lowers a Loop, whose outputs are its last states, and then its stacked outputs.

    The body takes (step's number, goes on, *states) and gives (goes on, *states, *items). Our
    variables are the body's arguments, and then a list for each item, in which it is stacked.
    """
    assert op.subgraphs
    body, graph = op.subgraphs()["body"], inner.graph
    (most_steps, may_start, *states), outer = _own_and_outer(op, inputs)
    first_state, first_list = 2, 2 + len(states)  # Places among our variables.

    def condition(number: IrValue, goes_on: IrValue, *others: Any) -> IrValue:
        # A loop that is given no condition ignores the one that its body computes.
        goes_on = graph.constant(True) if may_start is None else ir.reshape(goes_on, ())
        # If one half is the constant False, return that half, so that unrolling can stop there.
        if most_steps is None or goes_on.number is False:
            return goes_on
        is_within = ir.apply("less", number, ir.reshape(most_steps, ()))
        if is_within.number is False:
            return is_within
        return ir.apply("logical_and", is_within, goes_on)

    def step(*variables: Any) -> list[Any]:
        arguments, lists = variables[:first_list], variables[first_list:]
        results = inner.call(body, *arguments, *outer)
        first_item = 1 + len(states)  # After `goes on` and the states.
        carried, items = results[:first_item], results[first_item:]
        step_number = arguments[0]
        next_number = ir.add(step_number, 1)
        return [next_number, *carried, *map(TensorList.appended, lists, items)]

    initial: list[Any] = [graph.constant(0, "int64"), may_start or graph.constant(True)]
    # A state of `()` is an empty sequence, to which the body will append.
    initial += [TensorList(length=0) if state == () else state for state in states]
    initial += [TensorList(length=0) for _ in op.dtypes[len(states) :]]  # The stacked outputs.
    # The body does not give the step's number, so its argument `n` goes with its output `n - 1`.
    unchanged = {n for n in range(1, first_list) if body.passes_on(argument=n, output=n - 1)}
    used = {first_state + output for output in inner.used}
    loop = loops.Loop(initial, condition, step, unchanged, used)
    outputs = loops.lower(graph, loop)[first_state:]
    for n in range(len(states), len(outputs)):
        outputs[n] = outputs[n].as_tensor() if n in inner.used else None
    return outputs


def _scan_setting(op: TracedOp, name: str, number: int) -> int:
    """The axis or the direction of a Scan's input or output with this number. It defaults to 0."""
    return op.attributes[name][number] if name in op.attributes else 0


def _scanned_input(op: TracedOp, x: IrValue, number: int) -> TensorList:
    """The slices of this input of a Scan, in the order in which its steps read them."""
    steps_first = ir.move_axis(x, _scan_setting(op, "scan_input_axes", number), 0)
    if _scan_setting(op, "scan_input_directions", number):  # 1 is backwards.
        steps_first = ir.flip(steps_first, 0)
    return TensorList.of(steps_first)


def _stacked_output(op: TracedOp, items: TensorList, number: int) -> IrValue:
    """Stacks what a Scan's steps gave for this output, along its axis and in its direction."""
    steps_first = items.as_tensor()
    if _scan_setting(op, "scan_output_directions", number):  # 1 is backwards.
        steps_first = ir.flip(steps_first, 0)
    return ir.move_axis(steps_first, 0, _scan_setting(op, "scan_output_axes", number))


@HANDLERS.handles("Scan")
def _scan(op: TracedOp, inner: Inner, *inputs: Any) -> list[Any]:
    """Lowers a Scan, whose outputs are its last states, and then its stacked outputs.

    The body takes (*states, *slices) and gives (*states, *items). Our variables are the step's
    number, the states, and a list for each item, in which it is stacked.
    """
    assert op.subgraphs
    if op.attributes["opset"] < 9:
        raise UnsupportedError("before opset 9 it had another meaning")
    body, graph = op.subgraphs()["body"], inner.graph
    own_inputs, outer = _own_and_outer(op, inputs)
    state_count = len(own_inputs) - op.attributes["num_scan_inputs"]
    sequences = [_scanned_input(op, x, n) for n, x in enumerate(own_inputs[state_count:])]
    length = graph.constant(sequences[0].length, "int32")

    def condition(counter: IrValue, *others: Any) -> IrValue:
        return ir.apply("less", counter, length)

    def step(counter: IrValue, *variables: Any) -> list[Any]:
        states, lists = variables[:state_count], variables[state_count:]
        slices = [sequence.item(counter.number) for sequence in sequences]
        results = inner.call(body, *states, *slices, *outer)
        new_states, items = results[:state_count], results[state_count:]
        return [ir.add(counter, 1), *new_states, *map(TensorList.appended, lists, items)]

    empty_lists = [TensorList(length=0) for _ in op.dtypes[state_count:]]  # The stacked outputs.
    initial = [graph.constant(0, "int32"), *own_inputs[:state_count], *empty_lists]
    # Variable 0 is the counter, so state or output `n` is variable `n + 1`.
    unchanged = {n + 1 for n in range(state_count) if body.passes_on(argument=n, output=n)}
    used = {n + 1 for n in inner.used}
    _counter, *outputs = loops.lower(graph, loops.Loop(initial, condition, step, unchanged, used))
    for n in inner.used:
        if n >= state_count:
            outputs[n] = _stacked_output(op, outputs[n], n - state_count)
    return outputs


@HANDLERS.handles("ReverseSequence")
def _reverse_sequence(op: TracedOp, x: IrValue, lengths: IrValue) -> IrValue:
    batch_axis, step_axis = op.attributes.get("batch_axis", 1), op.attributes.get("time_axis", 0)
    return tensorflow_control.reversed_within(x, lengths, batch_axis, step_axis)

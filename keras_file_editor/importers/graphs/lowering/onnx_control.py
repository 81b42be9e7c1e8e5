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
    count = len(op.definition.input)
    return list(inputs[:count]), list(inputs[count:])


@HANDLERS.handles("Loop")
def _loop(op: TracedOp, inner: Inner, *inputs: Any) -> list[Any]:
    """Our variables are the step's number, whether to go on, the states, and a list for each of
    the outputs that are stacked.
    """
    assert op.subgraphs
    body, graph = op.subgraphs()["body"], inner.graph
    (most, may_start, *states), outer = _own_and_outer(op, inputs)
    first_list = 2 + len(states)

    def condition(number: IrValue, goes_on: IrValue, *others: Any) -> IrValue:
        goes_on = ir.reshape(goes_on, ()) if may_start else graph.constant(True)
        if most is None or goes_on.number is False:
            return goes_on
        is_within = ir.apply("less", number, ir.reshape(most, ()))
        return (
            is_within if is_within.number is False else ir.apply("logical_and", is_within, goes_on)
        )

    def step(*variables: Any) -> list[Any]:
        results = inner.call(body, *variables[:first_list], *outer)
        lists = map(TensorList.appended, variables[first_list:], results[first_list - 1 :])
        return [ir.add(variables[0], 1), *results[: first_list - 1], *lists]

    states = [TensorList(0) if each == () else each for each in states]
    initial = [graph.constant(0, "int64"), may_start or graph.constant(True), *states]
    initial += [TensorList(0) for _ in range(len(op.dtypes) - len(states))]
    unchanged = {n for n in range(1, first_list) if body.passes_on(n, n - 1)}
    final = loops.lower(
        graph, loops.Loop(initial, condition, step, unchanged, {n + 2 for n in inner.used})
    )
    stacked = [
        each.as_tensor() if n in inner.used else None
        for n, each in enumerate(final[first_list:], len(states))
    ]
    return [*final[2:first_list], *stacked]


@HANDLERS.handles("Scan")
def _scan(op: TracedOp, inner: Inner, *inputs: Any) -> list[Any]:
    """Our variables are the step's number, the states, and a list for each stacked output."""
    assert op.subgraphs
    if op.attributes["opset"] < 9:
        raise UnsupportedError("before opset 9 it had another meaning")
    body, graph = op.subgraphs()["body"], inner.graph
    own, outer = _own_and_outer(op, inputs)
    count = len(own) - op.attributes["num_scan_inputs"]

    def setting(name: str, number: int) -> int:
        return op.attributes[name][number] if name in op.attributes else 0

    sequences = []
    for number, x in enumerate(own[count:]):
        x = ir.move_axis(x, setting("scan_input_axes", number), 0)
        sequences.append(
            TensorList.of(ir.flip(x, 0) if setting("scan_input_directions", number) else x)
        )
    length = graph.constant(sequences[0].length, "int32")

    def step(number: IrValue, *variables: Any) -> list[Any]:
        items = [each.item(number.number) for each in sequences]
        results = inner.call(body, *variables[:count], *items, *outer)
        return [
            ir.add(number, 1),
            *results[:count],
            *map(TensorList.appended, variables[count:], results[count:]),
        ]

    initial = [
        graph.constant(0, "int32"),
        *own[:count],
        *(TensorList(0) for _ in op.dtypes[count:]),
    ]
    loop = loops.Loop(
        initial,
        lambda number, *others: ir.apply("less", number, length),
        step,
        unchanged={n + 1 for n in range(count) if body.passes_on(n, n)},
        used={n + 1 for n in inner.used},
    )
    results = loops.lower(graph, loop)[1:]
    for number in (n - count for n in inner.used if n >= count):
        y = results[count + number].as_tensor()
        y = ir.flip(y, 0) if setting("scan_output_directions", number) else y
        results[count + number] = ir.move_axis(y, 0, setting("scan_output_axes", number))
    return results


@HANDLERS.handles("ReverseSequence")
def _reverse_sequence(op: TracedOp, x: IrValue, lengths: IrValue) -> IrValue:
    axes = op.attributes.get("batch_axis", 1), op.attributes.get("time_axis", 0)
    return tensorflow_control.reversed_within(x, lengths, *axes)

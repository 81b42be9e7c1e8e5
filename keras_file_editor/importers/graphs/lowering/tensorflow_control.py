"""TensorFlow's loops, branches and lists, and TFLite's fused recurrent operators."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ....model.trace import TracedOp
from ....ops.handlers import Handlers
from ....ops.sizes import UnsupportedError
from .. import ir
from ..control import branches, loops
from ..control.affine import Affine, Term
from ..control.cells import cell_of
from ..control.lists import TensorList
from ..ir import IrValue, dims
from ..passes.indices import ramp_of
from .lowerer import Inner

HANDLERS = Handlers()


@HANDLERS.handles("While", "StatelessWhile")
def _loop(op: TracedOp, inner: Inner, *initial: Any) -> list[Any]:
    assert op.subgraphs
    test, body = op.subgraphs()["cond"], op.subgraphs()["body"]
    loop = loops.Loop(
        initial,
        condition=lambda *variables: inner.call(test, *variables)[0],  # It has one output.
        body=functools.partial(inner.call, body),
        unchanged={n for n in range(len(initial)) if body.passes_on(argument=n, output=n)},
        used=inner.used,
    )
    return loops.lower(inner.graph, loop)


@HANDLERS.handles("If", "StatelessIf")
def branch(op: TracedOp, inner: Inner, condition: IrValue, *arguments: Any) -> list[Any]:
    """Lowers an If. ONNX's has the same form, and uses this handler too."""
    assert op.subgraphs
    sides = [op.subgraphs()[name] for name in ("then_branch", "else_branch")]
    if_true, if_false = (functools.partial(inner.call, side, wanted=inner.used) for side in sides)
    types = {each.type for side in sides for each in side.ops_for(side.outputs)}
    is_random = any("Random" in each or each in ("Dropout", "TruncatedNormal") for each in types)
    return branches.lower(branches.Branch(condition, arguments, if_true, if_false, is_random))


@HANDLERS.handles("Case", "StatelessCase")
def _case(op: TracedOp, inner: Inner, index: IrValue, *arguments: Any) -> list[Any]:
    """Lowers a Case as a chain of branches: `if index == 0 ... elif index == 1 ... else ...`.

    The last side is also taken for an index that is out of range.
    """
    assert op.subgraphs
    sides = [
        functools.partial(inner.call, side, wanted=inner.used) for side in op.subgraphs().values()
    ]

    def from_side(number: int, *given: Any) -> list[Any]:
        if number == len(sides) - 1:
            return sides[number](*given)
        is_chosen = ir.apply("equal", index, number)
        later_sides = functools.partial(from_side, number + 1)
        return branches.lower(branches.Branch(is_chosen, given, sides[number], later_sides))

    return from_side(0, *arguments)


# Lists


def _scalar_size(value: IrValue) -> Any:
    """A scalar index or length, as a number or a formula. Raises if the data decide it."""
    return ir.sizes_in(value)[0]


@HANDLERS.handles("TensorListFromTensor")
def _list_of(op: TracedOp, x: IrValue, element_shape: IrValue) -> TensorList:
    return TensorList.of(x)


@HANDLERS.handles("TensorListReserve", "EmptyTensorList")
def _new_list(op: TracedOp, element_shape: IrValue, length: IrValue) -> TensorList:
    """An EmptyTensorList starts without items. Its `length` is only the most that it may get."""
    return TensorList(_scalar_size(length) if op.type == "TensorListReserve" else 0)


@HANDLERS.handles("TensorListGetItem")
def _item(op: TracedOp, items: TensorList, place: IrValue, element_shape: IrValue) -> IrValue:
    return items.item(_scalar_size(place))


@HANDLERS.handles("TensorListSetItem")
def _with_item(op: TracedOp, items: TensorList, place: IrValue, item: IrValue) -> TensorList:
    return items.with_item(_scalar_size(place), item)


@HANDLERS.handles("TensorListPushBack")
def _appended(op: TracedOp, items: TensorList, item: IrValue) -> TensorList:
    return items.appended(item)


@HANDLERS.handles("TensorListStack")
def _stacked(op: TracedOp, items: TensorList, element_shape: IrValue) -> IrValue:
    return items.as_tensor()


@HANDLERS.handles("TensorListLength", "TensorArraySizeV3")
def _length(op: TracedOp, *inputs: Any) -> Any:
    """The length of a list, which is the last input."""
    items = inputs[-1]
    any_tensor = items.stacked or next(iter(items.written.values()), None)
    if any_tensor:
        return any_tensor.graph.constant(items.length, "int32")
    # Without a tensor there is no graph at hand. The lowerer makes a constant of an array.
    (length,) = dims.fixed([items.length])
    return np.array(length, "int32")


# TensorFlow 1 has a handle for each list, and orders its changes by a number, the "flow". Here the
# flow is the list itself.


@HANDLERS.handles("TensorArrayV3")
def _new_array(op: TracedOp, length: IrValue) -> list[Any]:
    handle, flow = None, TensorList(_scalar_size(length))
    return [handle, flow]


def _require_every_place(places: IrValue, length: dims.Dim) -> None:
    """Raises unless `places` is `range(length)`."""
    if places.shape != (length,) or ramp_of(places) != ramp_of(ir.arange(places.graph, length)):
        raise UnsupportedError("it reads or writes only some items of a list")


@HANDLERS.handles("TensorArrayScatterV3")
def _filled_array(
    op: TracedOp, handle: None, places: IrValue, x: IrValue, items: TensorList
) -> TensorList:
    _require_every_place(places, x.shape[0])
    return TensorList.of(x)


@HANDLERS.handles("TensorArrayGatherV3")
def _stacked_array(op: TracedOp, handle: None, places: IrValue, items: TensorList) -> IrValue:
    _require_every_place(places, items.length)
    return items.as_tensor()


@HANDLERS.handles("TensorArrayReadV3")
def _array_item(op: TracedOp, handle: None, place: IrValue, items: TensorList) -> IrValue:
    return items.item(_scalar_size(place))


@HANDLERS.handles("TensorArrayWriteV3")
def _with_array_item(
    op: TracedOp, handle: None, place: IrValue, item: IrValue, items: TensorList
) -> TensorList:
    return items.with_item(_scalar_size(place), item)


# Sequences


@HANDLERS.handles("ReverseSequence")
def _reverse_sequence(op: TracedOp, x: IrValue, lengths: IrValue) -> IrValue:
    return reversed_within(x, lengths, op.attributes["batch_dim"], op.attributes["seq_dim"])


def reversed_within(x: IrValue, lengths: IrValue, batch_axis: int, step_axis: int) -> IrValue:
    """Reverses each sample's first `length` steps, and leaves its padding at the end."""
    if lengths.number == x.shape[step_axis]:  # No sample has padding.
        return ir.flip(x, step_axis)
    other_axes = [axis for axis in range(x.rank) if axis not in (batch_axis, step_axis)]
    order = [batch_axis, step_axis, *other_axes]
    batch_first = ir.transpose(x, order)
    length_column = ir.expand_dims(ir.cast(lengths, "int32"), 1)
    samples, steps = ir.batch_places(x.graph, batch_first.shape[:2], rank=2)
    mirrored = ir.subtract(ir.subtract(length_column, 1), steps)
    places = ir.where(ir.apply("less", steps, length_column), mirrored, steps)
    return ir.transpose(ir.take_places(batch_first, [samples, places]), ir.inverse(order))


@HANDLERS.handles("SequenceLSTM", "SequenceRNN")
def _fused_layer(op: TracedOp, x: IrValue, *weights: IrValue) -> IrValue:
    """Lowers TFLite's fused LSTM or RNN, whose states start at zero.

    `weights` has a kernel, a recurrent kernel and a bias for each gate, in Keras's order.
    """
    if op.attributes["time_major"]:
        x = ir.transpose(x, (1, 0, 2))
    kernels, recurrent_kernels, biases = weights[::3], weights[1::3], weights[2::3]
    units = recurrent_kernels[0].shape[0]  # Each is (units, units).
    state = ir.full(x.graph, (1, units), 0, x.dtype)
    # Each gate computes `x @ kernel + state @ recurrent_kernel + bias`.
    gates = [
        Affine((Term(x, kernel), Term(state, recurrent_kernel), Term(None, bias)))
        for kernel, recurrent_kernel, bias in zip(kernels, recurrent_kernels, biases)
    ]
    class_name, states = ("LSTM", [state, state]) if len(gates) > 1 else ("SimpleRNN", [state])
    cell = cell_of(class_name, gates, states, {"activation": op.attributes["activation"]})
    sequence = ir.recurrence(cell.spec, x, states).sequence
    return ir.transpose(sequence, (1, 0, 2)) if op.attributes["time_major"] else sequence


@HANDLERS.handles("DynamicUpdateSlice")
def _update_slice(op: TracedOp, x: IrValue, update: IrValue, starts: IrValue) -> IrValue:
    """Replaces whole rows of `x` with `update`. TFLite sets an item of a list with this."""
    start, *starts_within_a_row = ir.sizes_in(starts)
    if any(starts_within_a_row) or update.shape[1:] != x.shape[1:]:
        raise UnsupportedError("it sets only a part of a row")
    before = ir.slice_along(x, axis=0, start=0, stop=start)
    after = ir.slice_along(x, axis=0, start=start + update.shape[0], stop=None)
    return ir.concatenate(before, update, after, axis=0)

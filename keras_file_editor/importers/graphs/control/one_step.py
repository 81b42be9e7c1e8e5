"""A loop's body, lowered once for any step, and its values for all the steps at once.

The number of the step is a named size, so an index such as `length - 1 - step` stays a formula.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ....base.ordering import inputs_first
from .. import ir
from ..ir import IrGraph, IrNode, IrValue, dims
from ..ir.dims import Dim
from ..rules import MissError, again, require

_ON_A_BATCH = ("conv", "conv_transpose", "pool", "batch_norm", "upsample")


class OneStep:
    """
    Attributes:
        number: Of the step, from 0.
        count: Of the steps. It is set once the loop's condition has been read.
        sequences: For a value of the body, its values in all steps, along a new axis 0.
    """

    def __init__(self, graph: IrGraph) -> None:
        self.graph, self._name = graph, graph.new_name("step")
        self.number: Dim = dims.named(self._name) - 1  # A name stands for at least 1.
        self.count: Dim = 1
        self.sequences: dict[IrValue, IrValue] = {}
        self._varying: set[IrNode] = set()

    def variable_like(self, initial: IrValue) -> IrValue:
        """It stands for what the step before has left."""
        node = self.graph.add_node("loop_variable", [], [(initial.shape, initial.dtype)])
        self._varying.add(node)
        return node.outputs[0]

    def is_in(self, sizes: Iterable[object]) -> bool:
        formulas = (size for size in sizes if isinstance(size, dims.Formula))
        return any(self._name in dims.names_in(each) for each in formulas)

    def _mentions_the_step(self, node: IrNode) -> bool:
        value = node.outputs[0]
        bounds = [
            end for item in node.attributes.get("index", ()) for end in (item.start, item.stop)
        ]
        elements = value.known.flat if value.known is not None and not value.is_constant else ()
        return self.is_in([*value.shape, *bounds, *elements])

    def note_what_varies(self, results: Sequence[IrValue]) -> None:
        for node in inputs_first(
            [each.node for each in results], lambda n: [x.node for x in n.inputs]
        ):
            if any(map(self.varies, node.inputs)) or self._mentions_the_step(node):
                self._varying.add(node)

    def varies(self, value: IrValue) -> bool:
        return value.node in self._varying

    def in_order(self, place: Dim, sequence: IrValue) -> IrValue:
        """For a sequence that is read or written at `place`, which goes forwards or backwards."""
        if place == self.number:
            return sequence
        require(place == self.count - 1 - self.number, "it does not go through the steps in order")
        return ir.flip(sequence, 0)

    def over_all_steps(self, value: IrValue) -> IrValue:
        """Misses if the value depends on a state that no layer accounts for."""
        if not self.varies(value):
            return ir.broadcast_to(ir.expand_dims(value, 0), (self.count, *value.shape))
        if value not in self.sequences:
            require(not self.is_in(value.shape), "a shape changes from step to step")
            self.sequences[value] = self._computed_at_once(value)
        return self.sequences[value]

    def _counted(self, value: IrValue) -> IrValue:
        require(value.array.size == 1, "it makes an index")
        start = value.number - self.number
        require(not self.is_in([start]), "it does not count in ones")
        counted = ir.add(ir.arange(self.graph, self.count), self.graph.constant(start, "int32"))
        return ir.reshape(counted, (self.count, *value.shape))

    def _taken(self, value: IrValue) -> IrValue:
        x, indices = value.inputs
        require(not self.varies(x), "it picks from what changes")
        if indices.known is None:  # As an embedding does, with the ids of one step.
            taken = ir.take(x, self.over_all_steps(indices), value["axis"])
            return ir.move_axis(taken, value["axis"], 0)
        require(indices.array.size == 1, "it reads several steps")
        steps = ir.slice_along(ir.move_axis(x, value["axis"], 0), 0, 0, self.count)
        return ir.reshape(self.in_order(indices.number, steps), (self.count, *value.shape))

    def _computed_at_once(self, value: IrValue) -> IrValue:
        if value.known is not None:
            return self._counted(value)
        if value.op == "take":
            return self._taken(value)
        if value.op in ir.ELEMENTWISE_OPS:
            return again(value, [self._operand(x, value.rank) for x in value.inputs])
        if value.op == "concatenate":
            return ir.concatenate(*map(self.over_all_steps, value.inputs), axis=value["axis"] + 1)
        if value.op == "matmul":
            first, second = value.inputs
            return ir.matmul(self._operand(first, value.rank), self._operand(second, value.rank))
        require(len(value.inputs) == 1, f"it has a {value.op}")
        return self._of_one_input(value, self.over_all_steps(value.inputs[0]))

    def _operand(self, x: IrValue, rank: int) -> IrValue:
        """One that does not change is broadcast over the steps."""
        if not self.varies(x):
            return x
        return ir.reshape(self.over_all_steps(x), (self.count, *[1] * (rank - x.rank), *x.shape))

    def _of_one_input(self, value: IrValue, x: IrValue) -> IrValue:
        shape, attributes = (self.count, *value.shape), value.node.attributes
        if value.op in ("reshape", "broadcast_to"):
            return again(value, [x], shape=shape)
        if value.op == "transpose":
            return ir.transpose(x, [0, *(axis + 1 for axis in value["axes"])])
        if value.op in ir.REDUCTIONS:
            return again(value, [x], axes=[axis + 1 for axis in value["axes"]])
        if value.op in (*ir.ALONG_AN_AXIS, "flip"):
            return again(value, [x], axis=value["axis"] + 1)
        if value.op == "getitem" and not self._mentions_the_step(value.node):
            return ir.getitem(x, [slice(None), *value["index"]])
        if value.op == "dropout":
            return ir.layer("dropout", value["layer"], [x], shape)
        if value.op == "pad":
            return again(value, [x], widths=[(0, 0), *attributes["widths"]])
        if value.op in _ON_A_BATCH:
            batch = self.count * value.shape[0]
            together = ir.reshape(x, (batch, *x.shape[2:]))
            return ir.reshape(
                ir.layer(value.op, value["layer"], [together], (batch, *value.shape[1:])), shape
            )
        raise MissError(f"it has a {value.op}")

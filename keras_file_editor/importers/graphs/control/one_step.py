"""A loop's body, lowered once for any step, and its values for all the steps at once.

The number of the step is a named size, so an index such as `length - 1 - step` stays a formula.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, MutableMapping, Sequence

from ....base.ordering import inputs_first
from .. import ir
from ..ir import IrGraph, IrNode, IrValue, dims
from ..ir.dims import Dim
from ..rules import MissError, again, require

_ON_A_BATCH = ("conv", "conv_transpose", "pool", "batch_norm", "upsample")


class OneStep:
    """Knows which values of a loop's body vary with the step, and computes them for all steps.

    Attributes:
        index: The number of the step, from 0, as a formula.
        count: Of the steps. It is set once the loop's condition has been read.
        sequences: For a value of the body, its values in all steps, along a new axis 0.
    """

    def __init__(self, graph: IrGraph) -> None:
        self.graph, self._name = graph, graph.new_name("step")
        self.index: Dim = dims.named(self._name) - 1  # A name stands for at least 1.
        self.count: Dim = 1
        self.sequences: MutableMapping[IrValue, IrValue] = {}
        self._varying: set[IrNode] = set()

    def variable_like(self, initial: IrValue) -> IrValue:
        """Adds a placeholder for a variable of the loop, as the step before has left it."""
        node = self.graph.add_node("loop_variable", [], [(initial.shape, initial.dtype)])
        self._varying.add(node)
        return node.outputs[0]

    def index_occurs_in(self, sizes: Iterable[object]) -> bool:
        """Whether the number of the step occurs in any of these sizes."""
        formulas = (size for size in sizes if isinstance(size, dims.Formula))
        return any(self._name in dims.names_in(formula) for formula in formulas)

    def _mentions_the_step(self, node: IrNode) -> bool:
        """Whether the step's number is in the node's shape, its slices or its known elements."""
        value = node.outputs[0]
        sizes: list[object] = list(value.shape)
        for item in node.attributes.get("index", ()):  # The slices of a `getitem`.
            sizes += [item.start, item.stop]
        if value.known is not None and not value.is_constant:  # Some elements are formulas.
            sizes.extend(value.known.flat)
        return self.index_occurs_in(sizes)

    def note_what_varies(self, results: Sequence[IrValue]) -> None:
        """Marks each node that leads to these results, and depends on the step or a variable."""
        ends = [result.node for result in results]
        for node in inputs_first(ends, lambda node: [x.node for x in node.inputs]):
            if any(map(self.varies, node.inputs)) or self._mentions_the_step(node):
                self._varying.add(node)

    def varies(self, value: IrValue) -> bool:
        return value.node in self._varying

    def in_step_order(self, place: Dim, sequence: IrValue) -> IrValue:
        """The sequence as it is if `place` counts the steps forwards, and flipped if backwards.

        `place` is where each step reads or writes the sequence. Any other order misses.
        """
        if place == self.index:
            return sequence
        require(place == self.count - 1 - self.index, "it does not go through the steps in order")
        return ir.flip(sequence, 0)

    def over_all_steps(self, value: IrValue) -> IrValue:
        """The value in every step, stacked along a new axis 0.

        Misses if the value depends on a state that no layer accounts for.
        """
        if not self.varies(value):
            return ir.broadcast_to(ir.expand_dims(value, 0), (self.count, *value.shape))
        if value not in self.sequences:
            require(not self.index_occurs_in(value.shape), "a shape changes from step to step")
            self.sequences[value] = self._computed_at_once(value)
        return self.sequences[value]

    def over_all_steps_given(self, value: IrValue, given: dict[IrValue, IrValue]) -> IrValue:
        """As `over_all_steps`, with more sequences. Those that it computes are added to `given`."""
        lasting = self.sequences
        self.sequences = ChainMap(given, lasting)
        try:
            return self.over_all_steps(value)
        finally:
            self.sequences = lasting

    def _counter_over_all_steps(self, value: IrValue) -> IrValue:
        """For a counter, which is `start + the step's number`, its values in all steps."""
        require(value.array.size == 1, "it makes an index")
        start = value.number - self.index
        require(not self.index_occurs_in([start]), "it does not count in ones")
        counted = ir.add(ir.arange(self.graph, self.count), self.graph.constant(start, "int32"))
        return ir.reshape(counted, (self.count, *value.shape))

    def _take_over_all_steps(self, value: IrValue) -> IrValue:
        """For a `take` whose indices vary, such as `x[step]`, its values in all steps."""
        x, indices = value.inputs
        require(not self.varies(x), "it picks from what changes")
        depends_on_the_data = indices.known is None  # As the ids of one step in an embedding do.
        if depends_on_the_data:
            taken = ir.take(x, self.over_all_steps(indices), value["axis"])
            return ir.move_axis(taken, value["axis"], 0)
        # The index is a formula in the step, so the steps read one row of `x` after another.
        require(indices.array.size == 1, "it reads several steps")
        steps_first = ir.move_axis(x, value["axis"], 0)
        steps = ir.slice_along(steps_first, axis=0, start=0, stop=self.count)
        index_formula = indices.number  # Such as `step`, or `count - 1 - step` to go backwards.
        return ir.reshape(self.in_step_order(index_formula, steps), (self.count, *value.shape))

    def _computed_at_once(self, value: IrValue) -> IrValue:
        """Repeats the operation that made the value, on its inputs' values in all steps."""
        if value.known is not None:  # It varies, so it is a formula in the step.
            return self._counter_over_all_steps(value)
        if value.op == "take":
            return self._take_over_all_steps(value)
        if value.op in ir.ELEMENTWISE_OPS:
            return again(value, [self.lined_up_operand(x, value.rank) for x in value.inputs])
        if value.op == "concatenate":
            return ir.concatenate(*map(self.over_all_steps, value.inputs), axis=value["axis"] + 1)
        if value.op == "matmul":
            first, second = value.inputs
            return ir.matmul(
                self.lined_up_operand(first, value.rank),
                self.lined_up_operand(second, value.rank),
            )
        require(len(value.inputs) == 1, f"it has a {value.op}")
        return self._of_one_input(value, self.over_all_steps(value.inputs[0]))

    def lined_up_operand(self, x: IrValue, rank: int) -> IrValue:
        """`x` in all steps, lined up for an operation whose result in one step has this rank.

        An `x` that does not vary is returned as it is, since it broadcasts over the steps.
        """
        if not self.varies(x):
            return x
        added_axes = [1] * (rank - x.rank)
        return ir.reshape(self.over_all_steps(x), (self.count, *added_axes, *x.shape))

    def _of_one_input(self, value: IrValue, x: IrValue) -> IrValue:
        """Repeats the operation that made the value on `x`, its input with the steps as axis 0.

        So each axis that the operation names moves up by one.
        """
        shape = (self.count, *value.shape)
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
            return again(value, [x], widths=[(0, 0), *value["widths"]])
        if value.op in _ON_A_BATCH:  # The layer takes all the steps as one large batch.
            batch = self.count * value.shape[0]
            together = ir.reshape(x, (batch, *x.shape[2:]))  # `x` is (steps, batch, ...).
            result = ir.layer(value.op, value["layer"], [together], (batch, *value.shape[1:]))
            return ir.reshape(result, shape)
        raise MissError(f"it has a {value.op}")

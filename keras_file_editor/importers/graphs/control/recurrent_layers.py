"""The recurrent layers that account for a loop's states, with their masks."""

from __future__ import annotations

import functools
import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ....ops.operands import keras_ops
from .. import ir
from ..ir import IrValue
from ..rules import MissError, require
from .affine import passed_on_by, skip_no_ops
from .cells import Cell, cell_with_output
from .one_step import OneStep

_LOG = logging.getLogger(__name__)


class State(NamedTuple):
    """A variable of a loop: its value before the first step, and what a step makes of it."""

    initial: IrValue
    updated: IrValue


class Masked(NamedTuple):
    """`where(mask, new, otherwise)`. With `is_inverted`, the mask is True for padding."""

    new: IrValue
    mask: IrValue | None = None
    is_inverted: bool = False

    @property
    def which_mask(self) -> tuple[IrValue | None, bool]:
        return self.mask, self.is_inverted


def _without_broadcast(mask: IrValue) -> IrValue:
    """The mask from before it was repeated for each unit, when it had one entry for each sample."""
    while skip_no_ops(mask).op in ("broadcast_to", "tile"):
        mask = skip_no_ops(mask).inputs[0]
    return skip_no_ops(mask)


def _choices(value: IrValue) -> list[tuple[Masked, IrValue]]:
    """Both ways to read a `where` as (a masked value, what a masked step gives instead)."""
    value = skip_no_ops(value)
    if value.op != "where":
        return []
    condition, if_true, if_false = map(skip_no_ops, value.inputs)
    mask = _without_broadcast(condition)
    return [(Masked(if_true, mask), if_false), (Masked(if_false, mask, is_inverted=True), if_true)]


def _update_of(variable: IrValue, state: State) -> Masked:
    """The state's new value, with the mask if the body has `where(mask, new, variable)`."""
    for masked, otherwise in _choices(state.updated):
        if otherwise is variable:
            return masked
    return Masked(skip_no_ops(state.updated))


def _after_its_dropouts(x: IrValue) -> IrValue:
    """What the gates read of a cell's input: `x` after any Dropouts with a rate of 0.

    Cells are recognised as if those were not there. They stay, so that the user can set the rates.
    """
    same_values = [x]
    for value in same_values:  # The list grows, by what only passes one of them on.
        results = (node.outputs[0] for node in value.uses)
        same_values += [result for result in results if passed_on_by(result) is value]
    for value in reversed(same_values):
        is_read_by_gates = any(user.op in ("concatenate", "matmul") for user in value.uses)
        if is_read_by_gates and _has_a_dropout(value):
            return value
    return x


def _has_a_dropout(value: IrValue) -> bool:
    """Whether the value comes from a Dropout with a rate of 0, perhaps by way of a reshape."""
    while source := passed_on_by(value):
        if value.op == "dropout":
            return True
        value = source
    return False


def _drops_its_state(state: State) -> bool:
    """Whether a Dropout lies between the cell and its next state, before or behind a mask."""
    updated = skip_no_ops(state.updated)
    sides = updated.inputs[1:] if updated.op == "where" else []
    return any(map(_has_a_dropout, [state.updated, *sides]))


class RecurrentLayers:
    """Finds the cells in a loop's body, and adds a recurrent layer for each to the graph.

    The layers' outputs go into `step.sequences`.

    Attributes:
        last: For a value of the body, what it is in the last step, where a layer gives that.
        masks: Of each layer. None for one that has none.
        zeroed: The values of the body that are zeros at masked steps.
    """

    def __init__(self, step: OneStep, states: Mapping[IrValue, State]) -> None:
        self._step, self._states = step, states
        self._updates = {
            variable: _update_of(variable, state) for variable, state in states.items()
        }
        # {a mask: {a value of the loop's body: that value in all steps}}. At padded steps a Keras
        # layer gives other numbers than the cell did, so these serve only behind the same mask.
        self._in_real_steps: dict[object, dict[IrValue, IrValue]] = defaultdict(dict)
        self.last: dict[IrValue, IrValue] = {}
        self.masks: list[IrValue | None] = []
        self.zeroed: set[IrValue] = set()
        self._add_all_cells()

    def _add_all_cells(self) -> None:
        new_values = {variable: update.new for variable, update in self._updates.items()}
        cells = [cell_with_output(variable, new_values) for variable in self._states]
        pending = [cell for cell in cells if cell]
        # A stacked cell can only be added after the one whose output it reads, so try in rounds.
        while pending:
            missed = [cell for cell in pending if not self._try_to_add(cell)]
            if len(missed) == len(pending):
                break
            pending = missed

    def _try_to_add(self, cell: Cell) -> bool:
        try:
            self._add(cell)
        except MissError as miss:
            _LOG.debug("a cell misses: %s", miss)
            return False
        return True

    def _with_batch_first(self, sequence: IrValue, batch: ir.dims.Dim) -> IrValue:
        """Turns a sequence of (steps, batch, features) into Keras's (batch, steps, features)."""
        shape = self._step.count, batch, sequence.shape[-1]
        require(
            ir.without_units(sequence.shape) == ir.without_units(shape), "it is no batch of vectors"
        )
        return ir.transpose(ir.reshape(sequence, shape), (1, 0, 2))

    def _mask_of(self, update: Masked, batch: ir.dims.Dim) -> IrValue | None:
        """The update's mask as Keras takes it: (batch, steps), and False for padding."""
        if update.mask is None:
            return None
        is_one_per_sample = ir.without_units(update.mask.shape) == ir.without_units((batch,))
        require(is_one_per_sample, "it masks units")
        mask = ir.reshape(self._step.over_all_steps(update.mask), (self._step.count, batch))
        mask = ir.transpose(mask, (1, 0))
        return ir.apply("logical_not", mask) if update.is_inverted else mask

    def _over_real_steps(self, value: IrValue, masked: Masked) -> IrValue:
        """The value in all steps. It is only right in those that the mask lets through.

        In those steps, the output of a layer with the same mask is the output of its cell.
        """
        if masked.mask is None:
            return self._step.over_all_steps(value)
        return self._step.over_all_steps_given(value, self._in_real_steps[masked.which_mask])

    def _input_sequence(self, x: IrValue, update: Masked, batch: ir.dims.Dim) -> IrValue:
        """An input of a cell, as (batch, steps, features). An earlier layer may have given it."""
        sequence = self._over_real_steps(_after_its_dropouts(x), update)
        return self._with_batch_first(sequence, batch)

    def with_zeros_for_padding(self, item: IrValue) -> IrValue | None:
        """For `item = where(mask, f(a cell's output), 0)`, its values in all steps. Otherwise None.

        TensorFlow 1 has that for a cell in a wrapper, which adds a Dropout or a shortcut.
        """
        item = skip_no_ops(item)
        for (masked, otherwise), chosen in zip(_choices(item), item.inputs[1:]):
            has_a_layers_mask = masked.which_mask in self._in_real_steps
            if not has_a_layers_mask or not ir.is_zero(otherwise):
                continue
            if item in self.zeroed and not _has_a_dropout(chosen):
                return self._step.over_all_steps(item)
            sequence = self._over_real_steps(chosen, masked)
            if item in self.zeroed:  # The layer gives the zeros, and a Dropout keeps them.
                return sequence
            condition = self._step.lined_up_operand(item.inputs[0], item.rank)
            sides = (0, sequence) if masked.is_inverted else (sequence, 0)
            return ir.where(condition, *sides)
        return None

    def _add(self, cell: Cell) -> None:
        """Adds the layer for a cell, and notes which values of the body that layer gives."""
        h = cell.states[0]  # The output. An LSTM has `c` after it.
        update = self._updates[h]
        masks = {self._updates[state].which_mask for state in cell.states}
        require(len(masks) == 1, "its masks differ")
        require(h.rank <= 2, "its state is no batch of vectors")
        batch = ir.with_rank(update.new, 2).shape[-2]  # A state of (units,) is a batch of 1.
        inputs = [self._input_sequence(x, update, batch) for x in cell.inputs]
        mask = self._mask_of(update, batch)
        outputs = self._masked_outputs(update)
        zeroed = [(value, otherwise) for value, otherwise in outputs if ir.is_zero(otherwise)]
        spec = cell.spec.changed(zero_output_for_mask=True) if zeroed else cell.spec
        initial_states = [self._states[variable].initial for variable in cell.states]
        layer = ir.recurrence(spec, ir.concatenate(*inputs, axis=-1), initial_states, mask)

        if any(_drops_its_state(self._states[variable]) for variable in cell.states):
            h.graph.notes.append(
                "The dropout on a recurrent cell's state is left out. Keras's nearest is the "
                "layer's `recurrent_dropout`, which `update_layer` sets."
            )
        real_steps = self._in_real_steps[update.which_mask]
        real_steps[update.new] = self._with_steps_first(layer.sequence, update.new)
        self.masks.append(mask)
        self.zeroed.update(value for value, _ in zeroed)
        if mask is None:
            self._note_output(update.new, layer)
        else:
            # At masked steps a layer gives zeros or its last output, so it serves only one kind.
            for value, otherwise in zeroed or outputs:
                self._note_masked_output(value, otherwise, layer, mask, h)
        for variable, final_state in zip(cell.states, layer.states):
            self.last[skip_no_ops(self._states[variable].updated)] = final_state

    def _masked_outputs(self, update: Masked) -> list[tuple[IrValue, IrValue]]:
        """Lists (output, otherwise) for each `output = where(mask, the cell's output, otherwise)`.

        `otherwise` is zeros, or a variable with the output of the last step that was not masked.
        """
        users = list(update.new.uses)
        for node in users:  # The list grows, by the users behind a reshape or another no-op.
            if passed_on_by(node.outputs[0]):
                users += node.outputs[0].uses
        outputs = []
        for output in (node.outputs[0] for node in users if node.op == "where"):
            for masked, otherwise in _choices(output):
                if masked != update:
                    continue
                holds_the_last_output = self._updates.get(otherwise) == update
                if ir.is_zero(otherwise) or holds_the_last_output:
                    outputs.append((output, otherwise))
        return outputs

    def _with_steps_first(self, sequence: IrValue, value: IrValue) -> IrValue:
        """Turns a layer's sequence, which has the batch first, into one `value` for each step."""
        return ir.reshape(ir.transpose(sequence, (1, 0, 2)), (self._step.count, *value.shape))

    def _note_sequence(self, value: IrValue, sequence: IrValue) -> None:
        """Notes that `sequence`, which has the batch first, holds the value for every step."""
        self._step.sequences[value] = self._with_steps_first(sequence, value)

    def _note_output(self, value: IrValue, layer: ir.Recurrence) -> None:
        """Notes that the layer gives this value of the body, for all steps and for the last."""
        self.last[value] = layer.last_output
        self._note_sequence(value, layer.sequence)

    def _note_masked_output(
        self, value: IrValue, otherwise: IrValue, layer: ir.Recurrence, mask: IrValue, h: IrValue
    ) -> None:
        """As `_note_output`, for `value = where(mask, the new state h, otherwise)`."""
        state = self._states.get(otherwise)  # None if `otherwise` is zeros, and no variable.
        # If all starts from zeros, the layer agrees with the loop even before the first real step.
        if state is None or (ir.is_zero(state.initial) and ir.is_zero(self._states[h].initial)):
            self._note_output(value, layer)
            return
        # Before the first real step, some backends give zeros and others the initial state. The
        # loop gives the first value of `otherwise` there.
        cumsum = functools.partial(keras_ops().cumsum, axis=1)
        (real_steps,) = ir.call(cumsum, ir.cast(mask, "int32"), result=(mask.shape, "int32"))
        has_started = ir.expand_dims(ir.apply("greater", real_steps, 0), -1)
        initial_output = ir.expand_dims(state.initial, -2)  # (batch, 1, units)
        sequence = ir.where(has_started, layer.sequence, initial_output)
        self._note_sequence(value, sequence)

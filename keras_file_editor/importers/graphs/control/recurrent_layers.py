"""The recurrent layers that account for a loop's states, with their masks."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from typing import NamedTuple

from ....ops.operands import keras_ops
from .. import ir
from ..ir import IrValue
from ..rules import MissError, require
from .affine import passed_on_by, plain
from .cells import Cell, cell_with_output
from .one_step import OneStep

_LOG = logging.getLogger(__name__)


class State(NamedTuple):
    initial: IrValue
    updated: IrValue


class Masked(NamedTuple):
    """`where(mask, new, otherwise)`. With `is_inverted`, the mask is True for padding."""

    new: IrValue
    mask: IrValue | None = None
    is_inverted: bool = False


def _without_broadcast(mask: IrValue) -> IrValue:
    while plain(mask).op in ("broadcast_to", "tile"):
        mask = plain(mask).inputs[0]
    return plain(mask)


def _choices(value: IrValue) -> list[tuple[Masked, IrValue]]:
    """Both ways to read a `where` as (a masked value, what a masked step gives instead)."""
    value = plain(value)
    if value.op != "where":
        return []
    mask, first, second = _without_broadcast(value.inputs[0]), *map(plain, value.inputs[1:])
    return [(Masked(first, mask), second), (Masked(second, mask, is_inverted=True), first)]


def _update_of(variable: IrValue, state: State) -> Masked:
    kept = (masked for masked, otherwise in _choices(state.updated) if otherwise is variable)
    return next(kept, Masked(plain(state.updated)))


class RecurrentLayers:
    """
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
        self._outputs: dict[Masked, IrValue] = {}  # For the next of several stacked cells.
        self.last: dict[IrValue, IrValue] = {}
        self.masks: list[IrValue | None] = []
        self.zeroed: set[IrValue] = set()
        new_values = {variable: update.new for variable, update in self._updates.items()}
        pending = [*filter(None, (cell_with_output(variable, new_values) for variable in states))]
        # A stacked cell can only be added after the one whose output it reads.
        while added := [cell for cell in pending if self._try_to_add(cell)]:
            pending = [cell for cell in pending if not any(cell is each for each in added)]

    def _try_to_add(self, cell: Cell) -> bool:
        try:
            self._add(cell)
        except MissError as miss:
            _LOG.debug("a cell misses: %s", miss)
            return False
        return True

    def _with_batch_first(self, sequence: IrValue, batch: ir.dims.Dim) -> IrValue:
        shape = self._step.count, batch, sequence.shape[-1]
        require(
            ir.without_units(sequence.shape) == ir.without_units(shape), "it is no batch of vectors"
        )
        return ir.transpose(ir.reshape(sequence, shape), (1, 0, 2))

    def _mask_of(self, update: Masked, batch: ir.dims.Dim) -> IrValue | None:
        if update.mask is None:
            return None
        require(ir.without_units(update.mask.shape) == ir.without_units((batch,)), "it masks units")
        mask = ir.reshape(self._step.over_all_steps(update.mask), (self._step.count, batch))
        mask = ir.transpose(mask, (1, 0))
        return ir.apply("logical_not", mask) if update.is_inverted else mask

    def _add(self, cell: Cell) -> None:
        update = self._updates[cell.states[0]]
        require(
            all(self._updates[each][1:] == update[1:] for each in cell.states), "its masks differ"
        )
        require(cell.states[0].rank <= 2, "its state is no batch of vectors")
        batch = ir.with_rank(update.new, 2).shape[-2]
        parts = [
            self._outputs.get(update._replace(new=x))
            or self._with_batch_first(self._step.over_all_steps(x), batch)
            for x in cell.inputs
        ]
        mask = self._mask_of(update, batch)
        chosen = self._masked_outputs(update)
        is_zeroed = any(ir.is_zero(otherwise) for _, otherwise in chosen)
        spec = cell.spec.changed(zero_output_for_mask=True) if is_zeroed else cell.spec
        initial = [self._states[variable].initial for variable in cell.states]
        layer = ir.recurrence(spec, ir.concatenate(*parts, axis=-1), initial, mask)

        self._outputs[update] = layer.sequence
        self.masks.append(mask)
        self.zeroed.update(value for value, otherwise in chosen if ir.is_zero(otherwise))
        for value, otherwise in chosen if mask else [(update.new, None)]:
            if not is_zeroed or (otherwise and ir.is_zero(otherwise)):
                self._give(value, layer, otherwise, mask, cell.states[0])
        for variable, final in zip(cell.states, layer.states):
            self.last[plain(self._states[variable].updated)] = final

    def _masked_outputs(self, update: Masked) -> list[tuple[IrValue, IrValue]]:
        """(a `where` of the cell's output, what it gives at a masked step)

        That is zeros, or a variable that holds the output of the last step that was not masked.
        """
        users = list(update.new.uses)
        for node in users:  # The list grows meanwhile.
            if passed_on_by(node.outputs[0]):
                users += node.outputs[0].uses
        return [
            (node.outputs[0], otherwise)
            for node in users
            for masked, otherwise in _choices(node.outputs[0])
            if masked == update and node.op == "where"
            if ir.is_zero(otherwise) or self._updates.get(otherwise) == update
        ]

    def _give(
        self,
        value: IrValue,
        layer: ir.Recurrence,
        otherwise: IrValue | None,
        mask: IrValue | None,
        h: IrValue,
    ) -> None:
        """Note that the layer's outputs are this value's."""
        sequence = layer.sequence
        held = [
            self._states[each].initial for each in (otherwise, h) if each and each in self._states
        ]
        if mask and otherwise in self._states and not all(map(ir.is_zero, held)):
            # Before the first real step, some backends give zeros and others the initial state.
            count = functools.partial(keras_ops().cumsum, axis=1)
            (seen,) = ir.call(count, ir.cast(mask, "int32"), result=(mask.shape, "int32"))
            has_started = ir.expand_dims(ir.apply("greater", seen, 0), -1)
            sequence = ir.where(has_started, sequence, ir.expand_dims(held[0], -2))
        else:
            self.last[value] = layer.last_output
        steps_first = ir.transpose(sequence, (1, 0, 2))
        self._step.sequences[value] = ir.reshape(steps_first, (self._step.count, *value.shape))

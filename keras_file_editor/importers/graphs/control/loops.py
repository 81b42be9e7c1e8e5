"""A loop becomes recurrent layers and operations on all its steps at once, or else is unrolled."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from ....base import limits
from ....base.errors import KerasFileError
from ....base.ordering import inputs_first
from ....ops.sizes import UnsupportedError
from .. import ir
from ..ir import IrGraph, IrValue, dims
from ..ir.dims import Dim
from ..rules import MissError, either_order, require
from .affine import plain
from .lists import TensorList
from .one_step import OneStep
from .recurrent_layers import RecurrentLayers, State

_LOG = logging.getLogger(__name__)
# For a loop with no limit on its steps, an exporter writes a limit such as 2**63 - 1.
_NO_BOUND = 2**30


class Loop(NamedTuple):
    """`while condition(*variables): variables = body(*variables)`

    Attributes:
        initial: The variables' first values. Each is an `IrValue` or a `TensorList`.
        unchanged: The numbers of those that the body only passes on.
        used: The numbers of those whose last values the graph reads.
    """

    initial: Sequence[Any]
    condition: Callable[..., IrValue]
    body: Callable[..., list[Any]]
    unchanged: Collection[int]
    used: Collection[int]


def _is_a_counter(value: Any) -> bool:
    return (
        isinstance(value, IrValue)
        and "int" in value.dtype
        and value.known is not None
        and value.known.size == 1
    )


def _conjuncts(test: IrValue) -> Iterator[IrValue]:
    test = plain(test)
    if test.op == "logical_and":
        yield from (part for each in test.inputs for part in _conjuncts(each))
    elif test.number is not True:
        yield test


class _AllStepsAtOnce:
    """Each method misses unless the loop is of the kind that it describes."""

    def __init__(self, graph: IrGraph, loop: Loop) -> None:
        self.loop, self.step = loop, OneStep(graph)
        self.variables = [self._variable(n, each) for n, each in enumerate(loop.initial)]
        self.updated = loop.body(*self.variables)
        self.states = {
            variable: State(initial, updated)
            for initial, variable, updated in zip(loop.initial, self.variables, self.updated)
            if isinstance(variable, IrValue) and variable is not initial and variable.known is None
        }
        self._require_counters_to_count()
        self.longest_of: list[IrValue] = []
        self.step.count = self._count(loop.condition(*self.variables))
        lists = (each for each in self.updated if isinstance(each, TensorList))
        written = [item for each in lists for item in each.written.values()]
        self.step.note_what_varies([*written, *(state.updated for state in self.states.values())])
        self.layers = RecurrentLayers(self.step, self.states)
        self._require_steps_past_the_end_to_be_masked()

    def _variable(self, number: int, initial: Any) -> Any:
        if number in self.loop.unchanged:
            return initial
        if isinstance(initial, TensorList):
            require(not initial.written, "a list already has items")
            return TensorList(self.step.number if initial.length == 0 else initial.length)
        require(isinstance(initial, IrValue), "a variable is no tensor")
        if _is_a_counter(initial):
            return self.step.graph.constant(
                initial.array.astype(object) + self.step.number, initial.dtype
            )
        return self.step.variable_like(initial)

    def _require_counters_to_count(self) -> None:
        for initial, variable, updated in zip(self.loop.initial, self.variables, self.updated):
            if _is_a_counter(variable) and variable is not initial:
                require(updated.number == variable.number + 1, "it does not count in ones")

    def _bounds_in(self, limit: IrValue) -> list[Dim]:
        """TensorFlow 1 stops at `min(steps, max(1, max(lengths)))`. Later steps are masked."""
        limit = plain(limit)
        if limit.known is not None:
            return [limit.number]
        if limit.op == "minimum":
            return [bound for each in limit.inputs for bound in self._bounds_in(each)]
        for one, other in either_order(limit) if limit.op == "maximum" else ():
            limit = plain(other) if one.number == 1 else limit
        require(limit.op == "max", "its length depends on the data")
        self.longest_of.append(plain(limit.inputs[0]))
        return []

    def _counts_in(self, condition: IrValue, shift: int = 0) -> Iterator[Dim]:
        for test in _conjuncts(condition):
            if test in self.states and not shift:  # The step before has worked it out.
                require(self.states[test].initial.number is True, "it may not start")
                yield from self._counts_in(self.states[test].updated, shift=1)
                continue
            require(test.op in ("less", "greater"), "its condition is no comparison")
            counter, limit = test.inputs if test.op == "less" else test.inputs[::-1]
            require(_is_a_counter(counter), "its condition does not count")
            for bound in self._bounds_in(limit):
                yield bound - (counter.number - self.step.number) + shift

    def _count(self, condition: IrValue) -> Dim:
        counts = [n for n in self._counts_in(condition) if not isinstance(n, int) or n < _NO_BOUND]
        count, *others = require(counts, "it has no bound")
        for other in others:
            count = dims.minimum(count, other)
        require(
            not self.step.is_in([count]) and dims.lowest(count) >= 0 and count != 0,
            "it may not start",
        )
        return count

    def _require_steps_past_the_end_to_be_masked(self) -> None:
        for lengths in self.longest_of:
            for mask in require(self.layers.masks, "its length depends on the data"):
                sources = inputs_first([require(mask, "a layer has no mask")], lambda x: x.inputs)
                require(lengths in sources, "its mask is not made of its lengths")

    def _last(self, value: IrValue) -> IrValue:
        if plain(value) in self.layers.last:
            return ir.reshape(self.layers.last[plain(value)], value.shape)
        return ir.squeeze(ir.entry(self.step.over_all_steps(value), 0, -1), [0])

    def _final_list(self, initial: TensorList, updated: TensorList) -> TensorList:
        require(len(updated.written) == 1, "it does not set one item of a list")
        ((place, item),) = updated.written.items()
        require(not self.longest_of or plain(item) in self.layers.zeroed, "it stops early")
        if place == 0 and initial.length == 1:  # Keras keeps only the last output in this way.
            return TensorList.of(ir.expand_dims(self._last(item), 0))
        require(initial.length in (0, self.step.count), "it fills only a part of a list")
        return TensorList.of(self.step.in_order(place, self.step.over_all_steps(item)))

    def _final_tensor(self, variable: IrValue, updated: IrValue) -> IrValue:
        """TFLite sets an item of a list as `concatenate([list[:i], item, list[i + 1 :]])`."""
        parts = updated.inputs if updated.op == "concatenate" and updated["axis"] == 0 else []
        if len(parts) == 3 and parts[0].inputs == parts[2].inputs == [variable]:
            bounds = parts[0]["index"][0].stop, parts[2]["index"][0].start
            require(bounds == (self.step.number, self.step.number + 1), "it sets another item")
            require(variable.shape[0] == self.step.count, "it fills only a part of a list")
            sequence = self.step.over_all_steps(parts[1])
            return ir.reshape(sequence, (self.step.count, *parts[1].shape[1:]))
        return self._last(updated)

    def final(self, number: int) -> Any:
        initial, variable = self.loop.initial[number], self.variables[number]
        if variable is initial:
            return initial
        if isinstance(initial, TensorList):
            return self._final_list(initial, self.updated[number])
        if _is_a_counter(initial):
            require(not self.longest_of, "its length depends on the data")
            return ir.add(initial, self.step.graph.constant(self.step.count, initial.dtype))
        return self._final_tensor(variable, self.updated[number])


def _unrolled(loop: Loop) -> list[Any]:
    variables = list(loop.initial)
    for _ in range(limits.UNROLLED_STEPS + 1):
        test = loop.condition(*variables)
        if not test.is_constant:
            sources = inputs_first([test], lambda value: value.inputs)
            if any(each.op == "input" for each in sources):
                raise UnsupportedError("its number of steps depends on the data")
            raise UnsupportedError(
                "its body is no LSTM, GRU or SimpleRNN, and its number of steps is free. Export "
                "the model with a fixed length, and the loop is unrolled"
            )
        if not test.number:
            return variables
        variables = loop.body(*variables)
    raise UnsupportedError(
        f"it has more steps than the limit of {limits.UNROLLED_STEPS:,} for unrolling"
    )


def lower(graph: IrGraph, loop: Loop) -> list[Any]:
    """The variables' last values. One that the graph does not read may be None."""
    try:
        at_once = _AllStepsAtOnce(graph, loop)
        return [at_once.final(n) if n in loop.used else None for n in range(len(loop.initial))]
    except (MissError, KerasFileError, UnsupportedError) as miss:
        _LOG.debug("%s is unrolled: %s", graph.site.description, miss)
    return _unrolled(loop)

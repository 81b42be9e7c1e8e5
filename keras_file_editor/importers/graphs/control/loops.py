"""A loop becomes recurrent layers and operations on all its steps at once, or else is unrolled."""

from __future__ import annotations

import functools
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
from .affine import skip_no_ops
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
    """Whether the value is one whole number that no input's values decide, such as 0 or `step`."""
    return (
        isinstance(value, IrValue)
        and "int" in value.dtype
        and value.known is not None
        and value.known.size == 1
    )


def _conjuncts(test: IrValue) -> Iterator[IrValue]:
    """Yields the parts of `a and b and ...`, except for those that are always True."""
    test = skip_no_ops(test)
    if test.op == "logical_and":
        for operand in test.inputs:
            yield from _conjuncts(operand)
    elif test.number is not True:
        yield test


class _AllStepsAtOnce:
    """Turns a loop into recurrent layers and operations on all its steps, or raises `MissError`.

    Attributes:
        variables: What stands for each variable of the loop at the start of any step.
        updated: What the body makes of each.
        states: The tensors among the variables that the body changes, other than counters.
        falling: The numbers of the variables that count down.
        sample_lengths: Tensors with a length for each sample. The loop stops at the longest.
    """

    def __init__(self, graph: IrGraph, loop: Loop) -> None:
        self.loop, self.step = loop, OneStep(graph)
        self.falling: set[int] = set()
        self._lower_the_body()
        # `tf.scan(reverse=True)` counts down, which only the lowered body shows.
        self.falling = {n for n in range(len(loop.initial)) if self._increment_of(n) == -1}
        if self.falling:
            self._lower_the_body()
        self.states: dict[IrValue, State] = {}
        for initial, variable, updated in zip(loop.initial, self.variables, self.updated):
            is_a_changed_tensor = isinstance(variable, IrValue) and variable is not initial
            if is_a_changed_tensor and variable.known is None:  # A counter's value is known.
                self.states[variable] = State(initial, updated)
        self._require_counters_to_count()
        self.sample_lengths: list[IrValue] = []
        self.step.count = self._count(loop.condition(*self.variables))
        self.step.note_what_varies(self._results_of_a_step())
        self.layers = RecurrentLayers(self.step, self.states)
        self._require_steps_past_the_end_to_be_masked()

    def _lower_the_body(self) -> None:
        self.variables = [self._variable(n, initial) for n, initial in enumerate(self.loop.initial)]
        self.updated = self.loop.body(*self.variables)

    def _increment_of(self, number: int) -> Dim | None:
        """What a step adds to this variable. None unless it is a counter that the body changes."""
        variable, updated = self.variables[number], self.updated[number]
        if variable is self.loop.initial[number] or not _is_a_counter(variable):
            return None
        require(_is_a_counter(updated), "the data change a counter")
        return updated.number - variable.number

    def _direction_of(self, number: int) -> int:
        return -1 if number in self.falling else 1

    def _variable(self, number: int, initial: Any) -> Any:
        """What stands for this variable at the start of any step."""
        if number in self.loop.unchanged:
            return initial
        if isinstance(initial, TensorList):
            require(not initial.written, "a list already has items")
            grows = initial.length == 0  # It then has one item for each earlier step.
            return TensorList(self.step.index if grows else initial.length)
        require(isinstance(initial, IrValue), "a variable is no tensor")
        if _is_a_counter(initial):  # Assume that it counts in ones. That is checked afterwards.
            count = initial.array.astype(object) + self.step.index * self._direction_of(number)
            return self.step.graph.constant(count, initial.dtype)
        return self.step.variable_like(initial)

    def _results_of_a_step(self) -> list[IrValue]:
        """The items that the body writes to lists, and the new states."""
        items: list[IrValue] = []
        for updated in self.updated:
            if isinstance(updated, TensorList):
                items += updated.written.values()
        return items + [state.updated for state in self.states.values()]

    def _require_counters_to_count(self) -> None:
        """Misses unless the body changes each counter by 1, if it does not just pass that on."""
        for number in range(len(self.variables)):
            increment = self._increment_of(number)
            require(increment in (None, self._direction_of(number)), "it does not count in ones")

    def _bounds_in(self, limit: IrValue) -> list[Dim]:
        """The sizes whose minimum is a counter's limit. A `max(lengths)` goes to `sample_lengths`.

        TensorFlow 1 stops at `min(steps, max(1, max(lengths)))`, which gives `[steps]`. The steps
        past the longest sample are masked, so it does no harm to run them.
        """
        limit = skip_no_ops(limit)
        if limit.known is not None:
            return [limit.number]
        if limit.op == "minimum":
            return [bound for operand in limit.inputs for bound in self._bounds_in(operand)]
        longest = limit
        if limit.op == "maximum":  # Look past the `max(1, ...)`.
            for one, other in either_order(limit):
                if one.number == 1:
                    longest = skip_no_ops(other)
        # "max" is the reduction over the samples, where "maximum" compares two operands.
        require(longest.op == "max", "its length depends on the data")
        self.sample_lengths.append(skip_no_ops(longest.inputs[0]))
        return []

    def _counts_in(self, condition: IrValue, steps_ahead: int = 0) -> Iterator[Dim]:
        """Yields the number of steps that each `counter < limit` in the condition allows.

        `steps_ahead` is 1 for a condition that the body computes for the next step.
        """
        for test in _conjuncts(condition):
            # The test may be a flag that the step before has set. Then read how the body sets it.
            if test in self.states and steps_ahead == 0:
                require(self.states[test].initial.number is True, "it may not start")
                yield from self._counts_in(self.states[test].updated, steps_ahead=1)
                continue
            if test.op == "greater_equal":  # A counter that falls, as in `while i >= 0`.
                counter, lowest = test.inputs
                require(_is_a_counter(counter) and _is_a_counter(lowest), "it does not count")
                first_value = counter.number + self.step.index
                yield first_value - lowest.number + 1 + steps_ahead
                continue
            require(test.op in ("less", "greater"), "its condition is no comparison")
            counter, limit = test.inputs if test.op == "less" else test.inputs[::-1]
            require(_is_a_counter(counter), "its condition does not count")
            for bound in self._bounds_in(limit):
                first_value = counter.number - self.step.index
                yield bound - first_value + steps_ahead

    def _count(self, condition: IrValue) -> Dim:
        """The number of steps, which is the fewest that any part of the condition allows."""
        counts = [n for n in self._counts_in(condition) if not isinstance(n, int) or n < _NO_BOUND]
        require(counts, "it has no bound")
        count = functools.reduce(dims.minimum, counts)
        is_the_same_in_all_steps = not self.step.index_occurs_in([count])
        is_valid = is_the_same_in_all_steps and dims.lowest(count) >= 0 and count != 0
        require(is_valid, "it may not start")
        return count

    def _require_steps_past_the_end_to_be_masked(self) -> None:
        """If the loop stops at the longest sample, each layer's mask must come from the lengths."""
        for lengths in self.sample_lengths:
            # `masks` has an entry for each layer, so it is empty if the loop has none.
            require(self.layers.masks, "its length depends on the data")
            for layer_mask in self.layers.masks:
                mask = require(layer_mask, "a layer has no mask")
                sources = inputs_first([mask], lambda x: x.inputs)
                require(lengths in sources, "its mask is not made of its lengths")

    def _in_the_last_step(self, value: IrValue) -> IrValue:
        """What a value of the body is in the last step."""
        if skip_no_ops(value) in self.layers.last:  # A recurrent layer gives it directly.
            return ir.reshape(self.layers.last[skip_no_ops(value)], value.shape)
        return ir.squeeze(ir.entry(self.step.over_all_steps(value), axis=0, place=-1), [0])

    def _final_list(self, initial: TensorList, updated: TensorList) -> TensorList:
        """The list after the last step. Each step must set one of its items."""
        require(len(updated.written) == 1, "it does not set one item of a list")
        ((place, item),) = updated.written.items()
        if place == 0 and initial.length == 1:  # Keras keeps only the last output in this way.
            require(not self.sample_lengths, "it stops early")
            return TensorList.of(ir.expand_dims(self._in_the_last_step(item), 0))
        # The list starts empty and grows, or has a place for each step.
        require(initial.length in (0, self.step.count), "it fills only a part of a list")
        items = self.layers.with_zeros_for_padding(item)
        if items is None:
            # A loop that stops at the longest sample leaves zeros after it, and we would not.
            require(not self.sample_lengths, "it stops early")
            items = self.step.over_all_steps(item)
        items = ir.reshape(items, (self.step.count, *item.shape))
        return TensorList.of(self.step.in_step_order(place, items))

    def _final_tensor(self, variable: IrValue, updated: IrValue) -> IrValue:
        """The value of a tensor variable after the last step.

        The tensor may serve as a list: TFLite sets an item as
        `concatenate([list[:i], item, list[i + 1 :]])`.
        """
        if updated.op != "concatenate" or updated["axis"] != 0 or len(updated.inputs) != 3:
            return self._in_the_last_step(updated)
        before, item, after = updated.inputs
        if before.inputs != [variable] or after.inputs != [variable]:
            return self._in_the_last_step(updated)
        rows_before, rows_after = before["index"][0], after["index"][0]  # The slices of axis 0.
        gap = rows_before.stop, rows_after.start
        require(gap == (self.step.index, self.step.index + 1), "it sets another item")
        require(variable.shape[0] == self.step.count, "it fills only a part of a list")
        return ir.reshape(self.step.over_all_steps(item), (self.step.count, *item.shape[1:]))

    def final(self, number: int) -> Any:
        """The value of the loop's variable with this number, after the last step."""
        initial, variable = self.loop.initial[number], self.variables[number]
        if variable is initial:  # The body only passes it on.
            return initial
        if isinstance(initial, TensorList):
            return self._final_list(initial, self.updated[number])
        if _is_a_counter(initial):
            require(not self.sample_lengths, "its length depends on the data")
            change = self.step.count * self._direction_of(number)
            return ir.add(initial, self.step.graph.constant(change, initial.dtype))
        return self._final_tensor(variable, self.updated[number])


def _unrolled(loop: Loop) -> list[Any]:
    """Lowers the body once for each step, and returns the variables' last values."""
    variables = list(loop.initial)
    for _ in range(limits.UNROLLED_STEPS + 1):  # The condition is also tested after the last step.
        test = loop.condition(*variables)
        if not test.is_constant:
            sources = inputs_first([test], lambda value: value.inputs)
            if any(source.op == "input" for source in sources):
                raise UnsupportedError("its number of steps depends on the data")
            raise UnsupportedError(
                "its body is no LSTM, GRU or SimpleRNN, and its number of steps is free. A loop "
                "is unrolled if it is exported with one fixed length for all samples"
            )
        if not test.number:  # The condition is the constant False.
            return variables
        variables = loop.body(*variables)
    raise UnsupportedError(
        f"it has more steps than the limit of {limits.UNROLLED_STEPS:,} for unrolling"
    )


def lower(graph: IrGraph, loop: Loop) -> list[Any]:
    """Lowers a loop, and returns its variables' last values. An unused one may be None."""
    try:
        at_once = _AllStepsAtOnce(graph, loop)
        return [at_once.final(n) if n in loop.used else None for n in range(len(loop.initial))]
    except (MissError, KerasFileError, UnsupportedError) as miss:
        _LOG.debug("%s is unrolled: %s", graph.site.description, miss)
    return _unrolled(loop)

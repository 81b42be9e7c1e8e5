"""Tensors that are steps of a formula, and the loop that evaluates such a formula.

A step does not read its inputs itself. It says which of their elements it needs, and is then given
them. So a formula can have any length, and a value that it uses twice is computed once.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..base.ordering import inputs_first
from .tensor import Shape, Tensor


class Span(NamedTuple):
    """A tensor's elements from `start` to `stop`, in row-major order."""

    tensor: Tensor
    start: int
    stop: int

    @property
    def key(self) -> tuple[int, int, int]:
        return id(self.tensor), self.start, self.stop


class StepTensor(Tensor):
    """One step of a formula. As it stands, it passes its one input's elements on unchanged."""

    def __init__(self, shape: Shape, dtype: np.dtype, inputs: tuple[Tensor, ...]) -> None:
        super().__init__(shape, dtype, inputs)
        self._depth: int = 1 + max(map(_depth_of, inputs))

    def _needs(self, start: int, stop: int) -> list[Span]:
        return [Span(self._inputs[0], start, stop)]

    def _compute(self, start: int, stop: int, given: list[np.ndarray]) -> np.ndarray:
        """`given` has the elements that `_needs` asked for."""
        return given[0]

    def _read(self, start: int, stop: int) -> np.ndarray:
        return _evaluate(Span(self, start, stop))


def _depth_of(tensor: Tensor) -> int:
    return tensor._depth if isinstance(tensor, StepTensor) else 0


def _evaluate(wanted: Span) -> np.ndarray:
    needs: dict[tuple[int, int, int], list[Span]] = {}

    def inputs_of(span: Span) -> list[Span]:
        tensor, start, stop = span
        needs[span.key] = tensor._needs(start, stop) if isinstance(tensor, StepTensor) else []
        # With the longest branch first, few values have to wait in memory.
        return sorted(needs[span.key], key=lambda each: -_depth_of(each.tensor))

    order = inputs_first([wanted], inputs_of, key=lambda span: span.key)
    uses_left = Counter(span.key for listed in needs.values() for span in listed)
    values: dict[tuple[int, int, int], np.ndarray] = {}
    for span in order:
        tensor, start, stop = span
        if start == stop:
            values[span.key] = np.empty(0, tensor.dtype)
        elif isinstance(tensor, StepTensor):
            given = [values[each.key] for each in needs[span.key]]
            values[span.key] = tensor._compute(start, stop, given)
        else:
            values[span.key] = tensor._read(start, stop)
        for used in needs[span.key]:
            uses_left[used.key] -= 1
            if not uses_left[used.key]:
                del values[used.key]
    return values[wanted.key]


Rows = tuple[int, int] | None  # A range of a tensor's first axis. None is the whole tensor.


class RowStep(StepTensor):
    """A step that computes whole rows, which are the entries along its first axis.

    Args:
        rows_needed: For a range of its own rows, the rows that it needs of each input.
        combine: Makes its rows from those, which it gets as arrays of the inputs' shapes. Its first
            two arguments are the range of its own rows.
    """

    def __init__(
        self,
        shape: Shape,
        dtype: np.dtype,
        inputs: tuple[Tensor, ...],
        rows_needed: Callable[[int, int], list[Rows]],
        combine: Callable[..., np.ndarray],
    ) -> None:
        super().__init__(shape, dtype, inputs)
        self._rows_needed, self._combine = rows_needed, combine
        self._row_size = max(1, math.prod(shape[1:]))

    def _covering_rows(self, start: int, stop: int) -> tuple[int, int]:
        return start // self._row_size, -(-stop // self._row_size)

    def _needs(self, start: int, stop: int) -> list[Span]:
        spans = []
        for tensor, rows in zip(self._inputs, self._rows_needed(*self._covering_rows(start, stop))):
            if rows is None:
                spans.append(Span(tensor, 0, tensor.size))
            else:
                size = math.prod(tensor.shape[1:])
                spans.append(Span(tensor, rows[0] * size, rows[1] * size))
        return spans

    def _compute(self, start: int, stop: int, given: list[np.ndarray]) -> np.ndarray:
        first, last = self._covering_rows(start, stop)
        arrays = [
            values.reshape((rows[1] - rows[0], *tensor.shape[1:]) if rows else tensor.shape)
            for values, tensor, rows in zip(given, self._inputs, self._rows_needed(first, last))
        ]
        flat = np.asarray(self._combine(first, last, *arrays), self.dtype).reshape(-1)
        offset = first * self._row_size
        return flat[start - offset : stop - offset]

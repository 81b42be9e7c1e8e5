"""Following the reshapes, transposes and slices that lay a projection out as heads.

There are too many ways to write those for a list. So the elements are numbered, and NumPy moves the
numbers as the graph moves the elements. Where each number ends up shows which head has which of
the kernel's columns. Nothing of the model runs for this.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ....model.trace import TracedWeight
from ....tensors import recipes
from .. import ir
from ..ir import IrValue, dims
from ..ir.dims import Dim
from ..rules import require, scalar

_SMALL_SIZES = (2, 3, 5, 7, 11, 13, 17, 19)
_MOST_NUMBERED = 1 << 26


class Path(NamedTuple):
    """The operations that lead from `start` to a value, and the number that they multiply by."""

    start: IrValue
    steps: list[IrValue]
    factor: float


def _tensor_and_factor(y: IrValue) -> tuple[IrValue, float] | None:
    """`(x, number)`, if `y` is `x * number` or `x / (1 / number)` in the shape of `x`."""
    if y.op not in ("multiply", "true_divide"):
        return None
    left, right = y.inputs
    if (number := scalar(right)) and left.shape == y.shape:
        return left, (number if y.op == "multiply" else 1 / number)
    if (number := scalar(left)) and y.op == "multiply" and right.shape == y.shape:
        return right, number
    return None


def path_to(value: IrValue) -> Path:
    """Walks back from the value, past rearrangements and past factors that are plain numbers."""
    steps, factor = [], 1.0  # The steps are met from last to first.
    while True:
        if value.op in ("reshape", "transpose", "getitem"):
            steps.append(value)
            value = value.inputs[0]
        elif scaled := _tensor_and_factor(value):
            value, number = scaled
            factor *= number
        else:
            return Path(value, steps[::-1], factor)


def size_chooser() -> Callable[[Dim], int]:
    """Makes a function that turns any size into a plain number, so that NumPy can use it.

    Each free size gets a small prime of its own, and always the same one.
    """
    chosen: dict[str, int] = {}

    def number_for(atom: dims.Atom) -> int:
        # `length // 16` would come out as 0, so it gets a prime of its own, as a plain name does.
        key = repr(atom)
        if key not in chosen:
            require(len(chosen) < len(_SMALL_SIZES), "it has too many free sizes")
            chosen[key] = _SMALL_SIZES[len(chosen)]
        return chosen[key]

    def size(dim: Dim) -> int:
        total = 0
        # A size is a sum of terms: `4 * batch * length` has the atoms (batch, length) and factor 4.
        for atoms, factor in dims.terms_of(dim).items():
            total += factor * int(np.prod([number_for(atom) for atom in atoms]))
        return total

    return size


def source_indices(path: Path, size: Callable[[Dim], int]) -> np.ndarray:
    """For each element at the path's end, the flat index that it had at the path's start."""
    shape = [*map(size, path.start.shape)]
    require(min(shape) > 0 and np.prod(shape) <= _MOST_NUMBERED, "it is too large to follow")
    numbers = np.arange(np.prod(shape), dtype="int32").reshape(shape)
    for step in path.steps:
        wanted = tuple(map(size, step.shape))
        if step.op == "transpose":
            numbers = numbers.transpose(step["axes"])
        elif step.op == "getitem":
            bounds = [bound for item in step["index"] for bound in (item.start, item.stop)]
            require(dims.is_fixed(bounds), "it is cut at a free size")
            numbers = numbers[step["index"]]
        require(np.prod(wanted) == numbers.size, "its sizes do not agree")
        numbers = numbers.reshape(wanted)
    return numbers


def has_steps_first(rows: np.ndarray) -> bool:
    """Whether a tensor was laid out as (steps, batch), and not as (batch, steps).

    `rows` is (batch, steps), with the index that each step had among the tensor's rows. It misses
    if they were in neither order.
    """
    in_order = np.arange(rows.size)
    if np.array_equal(rows.ravel(), in_order):
        return False
    require(np.array_equal(rows.T.ravel(), in_order), "samples and steps are mixed up")
    return True


class Projection(NamedTuple):
    """A Dense whose result is laid out as (batch, heads, steps, width).

    Attributes:
        given: What it takes, as (batch, steps, features).
        columns: For each head, which of the kernel's columns it has.
        factor: What its result is multiplied by.
    """

    dense: IrValue
    given: IrValue
    columns: np.ndarray
    factor: float

    @property
    def batch(self) -> Dim:
        return self.given.shape[0]

    @property
    def heads(self) -> int:
        return self.columns.shape[0]

    @property
    def width(self) -> int:
        return self.columns.shape[1]

    def weights(self, factor: float = 1) -> dict[str, TracedWeight]:
        """The Dense's weights times `factor`, with their last axis as (heads, width)."""
        by_role = {}
        for role, weight in self.dense["layer"].weights.items():
            weight = _with_columns(weight, self.columns.ravel().tolist())
            # A kernel (features, heads * width) becomes (features, heads, width).
            weight = ir.reshaped_weight(weight, *weight.tensor.shape[:-1], self.heads, self.width)
            if abs(factor - 1) > 1e-5:
                weight = weight.rewritten(functools.partial(recipes.Calculated, "*", right=factor))
            by_role[role] = weight
        return by_role


def _with_columns(weight: TracedWeight, columns: list[int]) -> TracedWeight:
    """Only these columns of the weight, in this order. They are moved side by side, and cut out."""
    axis, column_count = weight.tensor.ndim - 1, weight.tensor.shape[-1]
    start = columns[0]
    are_side_by_side = columns == list(range(start, start + len(columns)))
    if not are_side_by_side:
        others = sorted(set(range(column_count)) - set(columns))
        reordered = functools.partial(recipes.Reordered, axis=axis, order=(*columns, *others))
        weight = weight.rewritten(reordered)
        start = 0
    if len(columns) == column_count:
        return weight
    stop = start + len(columns)
    return weight.rewritten(functools.partial(recipes.Sliced, axis=axis, start=start, stop=stop))


def _rows_and_columns(path: Path, size: Callable[[Dim], int]) -> tuple[np.ndarray, np.ndarray]:
    """Where the path's end has its elements from, in the Dense's result taken as a matrix.

    Returns the row of each (sample, step), and the column of each (head, place in that head).
    """
    numbers = source_indices(path, size)
    by_head = numbers.reshape(-1, *numbers.shape[-2:])  # (batch * heads, steps, width)
    units = size(path.start.shape[-1])
    rows, columns = np.divmod(by_head, units)
    # Each head has columns of its own, so count the different sets of them at the first step.
    heads = len(np.unique(columns[:, 0], axis=0))
    require(len(rows) % heads == 0, "its samples have unlike numbers of heads")
    shape = (-1, heads, *by_head.shape[1:])  # (batch, heads, steps, width)
    rows, columns = rows.reshape(shape), columns.reshape(shape)
    # All samples and steps must have the same columns, and all heads and places the same rows.
    # So one entry along each of those axes says everything.
    require(np.all(columns == columns[:1, :, :1]), "a head's columns change from step to step")
    require(np.all(rows == rows[:, :1, :, :1]), "a step is made of several rows")
    return rows[:, 0, :, 0], columns[0, :, 0]


def projection_of(value: IrValue, size: Callable[[Dim], int]) -> Projection:
    """Traces a query, a key or a value back to the Dense that made it, or misses.

    `value` ends in (steps, width). The axes before those hold the samples, then the heads.
    """
    path = path_to(value)
    dense = path.start
    require(
        dense.op == "dense" and dims.is_fixed(value.shape[-1:]), "it does not come from a Dense"
    )
    rows, columns = _rows_and_columns(path, size)
    x, heads = dense.inputs[0], len(columns)
    # The leading axes are (batch, heads), or one axis of batch * heads.
    batch, steps = dims.product_of(value.shape[:-2]) // heads, value.shape[-2]
    require(batch * steps == dims.product_of(x.shape[:-1]), "it takes only some of the steps")
    if has_steps_first(rows):
        given = ir.transpose(ir.reshape(x, (steps, batch, x.shape[-1])), (1, 0, 2))
    else:
        given = ir.reshape(x, (batch, steps, x.shape[-1]))
    return Projection(dense, given, columns, path.factor)

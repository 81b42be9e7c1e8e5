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


def path_to(value: IrValue) -> Path:
    """Walks back from the value, past rearrangements and past factors that are plain numbers."""
    steps, factor = [], 1.0
    while True:
        numbers = (
            [scalar(x) for x in value.inputs] if value.op in ("multiply", "true_divide") else []
        )
        if value.op in ("reshape", "transpose", "getitem"):
            steps.append(value)
            value = value.inputs[0]
        elif numbers and numbers[1] and value.inputs[0].shape == value.shape:
            factor *= numbers[1] if value.op == "multiply" else 1 / numbers[1]
            value = value.inputs[0]
        elif (
            numbers
            and numbers[0]
            and value.op == "multiply"
            and value.inputs[1].shape == value.shape
        ):
            factor, value = factor * numbers[0], value.inputs[1]
        else:
            return Path(value, steps[::-1], factor)


def size_chooser() -> Callable[[Dim], int]:
    """Gives each free size a small number of its own, and always the same one."""
    chosen: dict[str, int] = {}

    def size_of(name: str) -> int:
        require(name in chosen or len(chosen) < len(_SMALL_SIZES), "it has too many free sizes")
        return chosen.setdefault(name, _SMALL_SIZES[len(chosen) % len(_SMALL_SIZES)])

    def size(dim: Dim) -> int:
        # A size such as `length // 16` would be 0, so each that is no plain name counts as one.
        terms = dims.terms_of(dim).items()
        return sum(n * int(np.prod([size_of(repr(atom)) for atom in atoms])) for atoms, n in terms)

    return size


def numbered(path: Path, size: Callable[[Dim], int]) -> np.ndarray:
    """For each element at the path's end, which one it was at its start."""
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
    """`rows` is (batch, steps), with the place that each had among the rows of a tensor."""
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

    def weights(self, factor: float = 1) -> dict[str, TracedWeight]:
        """As Keras's attention has them. It multiplies them by `factor` too."""
        found = {}
        for role, weight in self.dense["layer"].weights.items():
            weight = _with_columns(weight, self.columns.ravel().tolist())
            weight = ir.reshaped_weight(weight, *weight.tensor.shape[:-1], *self.columns.shape)
            if abs(factor - 1) > 1e-5:
                weight = weight.rewritten(functools.partial(recipes.Calculated, "*", right=factor))
            found[role] = weight
        return found


def _with_columns(weight: TracedWeight, columns: list[int]) -> TracedWeight:
    """Only these columns of the weight, in this order. They are moved side by side, and cut out."""
    axis, count, start = weight.tensor.ndim - 1, weight.tensor.shape[-1], columns[0]
    if columns != list(range(start, start + len(columns))):
        order, start = (*columns, *sorted(set(range(count)) - set(columns))), 0
        weight = weight.rewritten(functools.partial(recipes.Reordered, axis=axis, order=order))
    if len(columns) == count:
        return weight
    stop = start + len(columns)
    return weight.rewritten(functools.partial(recipes.Sliced, axis=axis, start=start, stop=stop))


def projection_of(value: IrValue, size: Callable[[Dim], int]) -> Projection:
    """`value` ends in (steps, width). The axes before those hold the samples, then the heads."""
    path = path_to(value)
    dense = path.start
    require(
        dense.op == "dense" and dims.is_fixed(value.shape[-1:]), "it does not come from a Dense"
    )
    numbers = numbered(path, size)
    rows, columns = np.divmod(numbers.reshape(-1, *numbers.shape[-2:]), size(dense.shape[-1]))
    heads = len(np.unique(columns[:, 0], axis=0))
    require(len(rows) % heads == 0, "its samples have unlike numbers of heads")
    rows, columns = (each.reshape(-1, heads, *each.shape[1:]) for each in (rows, columns))
    require(np.all(columns == columns[:1, :, :1]), "a head's columns change from step to step")
    require(np.all(rows == rows[:, :1, :, :1]), "a step is made of several rows")
    x = dense.inputs[0]
    batch, steps = dims.product_of(value.shape[:-2]) // heads, value.shape[-2]
    require(batch * steps == dims.product_of(x.shape[:-1]), "it takes only some of the steps")
    if has_steps_first(rows[:, 0, :, 0]):
        given = ir.transpose(ir.reshape(x, (steps, batch, x.shape[-1])), (1, 0, 2))
    else:
        given = ir.reshape(x, (batch, steps, x.shape[-1]))
    return Projection(dense, given, columns[0, :, 0], path.factor)

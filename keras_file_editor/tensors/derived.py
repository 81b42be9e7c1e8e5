"""`Derived`: a value made from weights, which remembers how."""

from __future__ import annotations

import itertools
import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..base.errors import KerasFileError
from . import recipes
from .stepwise import StepTensor
from .surgery import Operator
from .tensor import ArrayTensor, Shape, Tensor, dtype_name, made_from


class Taken(recipes.Value, frozen=True):
    """A weight that `derive` took from `path`. A plan has `Earlier` or a `Value` in its place."""

    path: str = ""


class DerivedTensor(StepTensor):
    """What an edit holds of a `Derived`. `built` is the recipe's tensor, if that is at hand."""

    def __init__(self, recipe: recipes.Recipe, built: Tensor | None = None) -> None:
        if built is None:
            built = recipe.build({})
        super().__init__(built.shape, built.dtype, (built,))
        self.recipe = recipe

    def __repr__(self) -> str:
        paths = dict.fromkeys(part.path for part in self.recipe.walk() if isinstance(part, Taken))
        listed = ", ".join([*map(repr, paths)][:3]) + (", ..." if len(paths) > 3 else "")
        return f"<Derived shape={self.shape} dtype={dtype_name(self.dtype)} from {listed}>"


class Pending(Tensor):
    """What a plan holds of a `Derived`. It gets values once the plan is applied to a file."""

    def __init__(self, recipe: recipes.Recipe) -> None:
        super().__init__((), np.dtype("float32"))
        self.recipe = recipe


def _whole_numbers(given: Sequence[Any], what: str) -> tuple[int, ...]:
    """`reshape(2, 3)` and `reshape((2, 3))` are the same, as in NumPy."""
    try:
        listed = given[0] if len(given) == 1 and isinstance(given[0], Iterable) else given
        return tuple(map(operator.index, listed))
    except TypeError:
        raise KerasFileError(f"Expected whole numbers as {what}. Received: {given!r}") from None


class Derived:
    """A weight from `KerasFileEditor.derive`, or a value made from such weights.

    It takes `+`, `-`, `*`, `/` and `**` with numbers and other such values, and broadcasts as NumPy
    does. Nothing is read until it is saved or given to `np.asarray`. An edit that is given one
    records how it was made, so that a plan replays on each file's own weights.

    Attributes:
        shape: The size of each axis.
        dtype: A numpy dtype. Arithmetic on floats gives at least float32.

    Example:
        >>> q, k, v = editor.derive("qkv/kernel").split(3, axis=-1)
        >>> editor.add_object("layers/query", {"0": q})
    """

    __array_ufunc__ = None  # So that `array * derived` comes here, and reads nothing.

    def __init__(self, recipe: recipes.Recipe, *parts: Derived) -> None:
        # Only the last step is built, so that a formula's cost does not grow with its square.
        ingredients = recipes.Ingredients({})
        ingredients.built = {id(part._tensor.recipe): part._tensor._inputs[0] for part in parts}
        self._tensor: DerivedTensor = DerivedTensor(recipe, recipe.make(ingredients))
        self.shape: Shape = self._tensor.shape
        self.dtype: np.dtype = self._tensor.dtype

    def __repr__(self) -> str:
        return repr(self._tensor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._tensor, dtype)

    def _axis(self, axis: int) -> int:
        (number,), rank = _whole_numbers([axis], "the axis"), len(self.shape)
        if not -rank <= number < rank:
            raise KerasFileError(f"A weight of shape {self.shape} has no axis {number}.")
        return number % rank

    def transpose(self, *axes: int) -> Derived:
        """Put the axes in this order. Without any, reverse them."""
        order = _whole_numbers(axes, "the axes") or range(len(self.shape))[::-1]
        return Derived(recipes.Transposed(self._tensor.recipe, tuple(map(self._axis, order))), self)

    def reshape(self, *shape: int) -> Derived:
        """Give the same elements, in the same order, another shape. One size may be -1."""
        sizes = _whole_numbers(shape, "the shape")
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
            sizes = tuple(self._tensor.size // known if size == -1 else size for size in sizes)
        return Derived(recipes.Reshaped(self._tensor.recipe, sizes), self)

    def split(self, parts: int | Sequence[int], axis: int = -1) -> list[Derived]:
        """Cut it along an axis, as `np.split` does.

        Args:
            parts: How many equal parts, or the indices at which to cut.
            axis: By default the last, which is the output axis of most kernels.
        """
        axis = self._axis(axis)
        size, cuts = self.shape[axis], _whole_numbers([parts], "`parts`")
        if not isinstance(parts, Iterable):
            if cuts[0] < 1 or size % cuts[0]:
                raise KerasFileError(f"Axis {axis} of {self.shape} has no {parts} equal parts.")
            cuts = tuple(size // cuts[0] * number for number in range(1, cuts[0]))
        spans = itertools.pairwise((0, *cuts, size))
        return [Derived(recipes.Sliced(self._tensor.recipe, axis, *span), self) for span in spans]

    @staticmethod
    def concatenate(parts: Iterable[Derived], axis: int = -1) -> Derived:
        """Join values along an axis, by default the last."""
        listed = [_as_derived(part) for part in parts]
        if not listed:
            raise KerasFileError("Expected at least one value to concatenate.")
        joined = [part._tensor.recipe for part in listed]
        return Derived(recipes.Concatenated(joined, listed[0]._axis(axis)), *listed)

    def __add__(self, other: Any) -> Derived:
        return _calculate("+", self, other)

    def __radd__(self, other: Any) -> Derived:
        return _calculate("+", other, self)

    def __sub__(self, other: Any) -> Derived:
        return _calculate("-", self, other)

    def __rsub__(self, other: Any) -> Derived:
        return _calculate("-", other, self)

    def __mul__(self, other: Any) -> Derived:
        return _calculate("*", self, other)

    def __rmul__(self, other: Any) -> Derived:
        return _calculate("*", other, self)

    def __truediv__(self, other: Any) -> Derived:
        return _calculate("/", self, other)

    def __rtruediv__(self, other: Any) -> Derived:
        return _calculate("/", other, self)

    def __pow__(self, other: Any) -> Derived:
        return _calculate("**", self, other)

    def __neg__(self) -> Derived:
        return _calculate("*", self, -1)


def _as_derived(value: Any) -> Derived:
    if isinstance(value, Derived):
        return value
    return Derived(recipes.Value(value if isinstance(value, Tensor) else ArrayTensor(value)))


def _calculate(sign: Operator, *operands: Any) -> Derived:
    parts: list[Derived] = []
    sides: list[Any] = []
    for value in operands:
        if isinstance(value, numbers.Real):
            sides.append(int(value) if isinstance(value, numbers.Integral) else float(value))
        else:
            parts.append(_as_derived(value))
            sides.append(parts[-1]._tensor.recipe)
    return Derived(recipes.Calculated(sign, *sides), *parts)


def is_derived(tensor: Tensor) -> bool:
    return any(isinstance(each, DerivedTensor) for each in made_from(tensor))

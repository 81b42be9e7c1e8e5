"""Sizes that only a run will tell, such as the batch's or a sequence's length.

Keras has no operation that gives a free size as a number to reshape or to count with, and JAX could
not compile one. But a vector of that length can be cut out of any tensor that has the axis. We call
a vector of ones of that length the size's *ruler*. For `x` of the shape (None, None, 8):

    the ruler of axis 1      ones_like(x[0, :, 0])
    the size as a number     sum(ruler)
    range(size)              cumsum(ruler) - 1
    the ruler of size + 2    pad(ruler, (0, 2))
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ..base.errors import KerasFileError
from ..runtime.keras_internals import import_keras

NO_AXIS = -1


NEEDS_A_SIZE = "it needs a size that is only known when the model runs"


class UnsupportedError(KerasFileError):
    """No Keras operations compute the same. The message says why."""


def _ops() -> Any:
    return import_keras().ops


class Formula(NamedTuple):
    """A size that is `value_at(tensor.shape[axis])`."""

    tensor: Any
    axis: int
    value_at: Callable[[int], int]

    def then(self, operation: str, number: int) -> Formula:
        function = SIZE_ARITHMETIC[operation]
        return self._replace(value_at=lambda size: function(self.value_at(size), number))


@dataclass(frozen=True)
class Size:
    """A free size. It takes arithmetic, and makes operations only when it is asked for a tensor.

    Attributes:
        axis: The axis that it is the size of, or `NO_AXIS` for any other formula.
        factor: What that axis's size is multiplied by.
        tensor: The tensor that has that axis.
        formula: How it follows from the size of one axis, if it does.
    """

    axis: int
    factor: int = 1
    tensor: Any = field(default=None, compare=False)
    make_ruler: Callable[[], Any] | None = field(default=None, compare=False)
    make_number: Callable[[], Any] | None = field(default=None, compare=False)
    formula: Formula | None = field(default=None, compare=False)

    @classmethod
    def of(cls, tensor: Any, axis: int) -> Size:
        """The size of this axis of the tensor."""
        # For axis 1 of three, this is `[0, :, 0]`.
        index = tuple(slice(None) if place == axis else 0 for place in range(len(tensor.shape)))

        def ruler() -> Any:
            line = tensor[index] if len(index) > 1 else tensor
            if line.dtype == "string":  # Texts have no ones.
                line = _ops().equal(line, line)
            return _ops().ones_like(line, "int32")

        formula = Formula(tensor, axis, value_at=lambda size: size)
        return cls(axis, tensor=tensor, make_ruler=functools.cache(ruler), formula=formula)

    def ruler(self) -> Any:
        """A vector of ones of this length. Raises for a formula that has none."""
        if self.make_ruler is None:
            raise UnsupportedError(NEEDS_A_SIZE)
        return self.make_ruler()

    def number(self) -> Any:
        """The size as a scalar tensor."""
        return self.make_number() if self.make_number else _ops().sum(self.ruler())

    def _with_ruler(self, operation: str, other: Any, change: Callable[[Any], Any]) -> Size:
        """The size `operation(self, other)`, whose ruler is `change(self.ruler())`.

        Its number does not come from that ruler, because `size - 5` may be below 0.
        """
        number = _as_number_only(operation, self, other).make_number
        ruler = functools.cache(lambda: change(self.ruler()))
        formula = None
        if self.formula and _is_integer(other):
            formula = self.formula.then(operation, int(other))
        return Size(NO_AXIS, make_ruler=ruler, make_number=number, formula=formula)

    def _has_ruler_with(self, other: Any) -> bool:
        """Whether a sum or a product with `other` can have a ruler."""
        return self.make_ruler is not None and (_is_integer(other) or _has_ruler(other))

    def __add__(self, other: Any) -> Size:
        if not self._has_ruler_with(other):
            return _as_number_only("add", self, other)
        if other == 0:
            return self

        def lengthened(ruler: Any) -> Any:
            if isinstance(other, Size):
                return _ops().concatenate([ruler, other.ruler()])
            if other < 0:
                return _cut(ruler, -int(other), None)
            # The padding is zeros, so the result is made ones again.
            return _ops().ones_like(_ops().pad(ruler, [(0, int(other))]))

        return self._with_ruler("add", other, lengthened)

    def __sub__(self, other: Any) -> Size:
        return self + -other if _is_integer(other) else _as_number_only("subtract", self, other)

    def __mul__(self, other: Any) -> Size:
        if not self._has_ruler_with(other) or (_is_integer(other) and other < 1):
            return _as_number_only("multiply", self, other)
        if isinstance(other, Size):  # The ruler is the outer product of the two, flattened.
            return self._with_ruler(
                "multiply",
                other,
                lambda ruler: _ops().reshape(ruler[:, None] * other.ruler()[None, :], [-1]),
            )
        if other == 1:
            return self
        tiled = self._with_ruler("multiply", other, lambda ruler: _ops().tile(ruler, [int(other)]))
        # A multiple remembers its axis, so that `height * 2` can become an upsampling by 2.
        return replace(
            self,
            factor=self.factor * int(other),
            make_ruler=tiled.make_ruler,
            make_number=tiled.make_number,
            formula=tiled.formula,
        )

    def __floordiv__(self, other: Any) -> Size:
        if not self.make_ruler or not _is_integer(other) or other < 1:
            return _as_number_only("floor_divide", self, other)
        # For `size // 3`, the ruler is `ruler[2::3]`: the last one of each full three.
        return self._with_ruler(
            "floor_divide", other, lambda ruler: _cut(ruler, int(other) - 1, None, int(other))
        )

    def __mod__(self, other: Any) -> Size:
        return _as_number_only("mod", self, other)

    def __neg__(self) -> Size:
        return _as_number_only("subtract", 0, self)

    def __rsub__(self, other: Any) -> Size:
        return _as_number_only("subtract", other, self)

    def __rfloordiv__(self, other: Any) -> Size:
        return _as_number_only("floor_divide", other, self)

    def __rmod__(self, other: Any) -> Size:
        return _as_number_only("mod", other, self)

    __radd__, __rmul__ = __add__, __mul__

    def at_most(self, other: Any) -> Size:
        if not self.make_ruler or not _is_integer(other) or other < 1:
            return _as_number_only("minimum", self, other)
        return self._with_ruler("minimum", other, lambda ruler: _cut(ruler, None, int(other)))

    def at_least(self, other: Any) -> Size:
        if not self.make_ruler or not _is_integer(other) or other < 0:
            return _as_number_only("maximum", self, other)
        # Cutting `other` ones off leaves none of a shorter ruler, and then they are put back.
        return self._with_ruler("maximum", other, lambda _: (self + -other + other).ruler())


def _cut(ruler: Any, *bounds: int | None) -> Any:
    """`ruler[start:stop:step]`, where `bounds` are the arguments of `slice`."""
    return ruler[(slice(*bounds),)]  # Keras takes a slice of a symbolic tensor only in a tuple.


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer)


def _has_ruler(value: Any) -> bool:
    return isinstance(value, Size) and value.make_ruler is not None


def _as_number_only(operation: str, *operands: Any) -> Size:
    """`operation(*operands)` as a size without a ruler.

    It can be computed with, but nothing can have it as a size.
    """

    def number() -> Any:
        numbers = [each.number() if isinstance(each, Size) else int(each) for each in operands]
        return getattr(_ops(), operation)(*numbers)

    return Size(NO_AXIS, make_number=functools.cache(number))


def _extreme(pick: Callable[[Any, Any], Any], method: str, first: Any, second: Any) -> Any:
    """The minimum or maximum of two sizes: by `pick` if both are fixed, else by `Size.<method>`."""
    if isinstance(second, Size):
        first, second = second, first
    return getattr(first, method)(second) if isinstance(first, Size) else pick(first, second)


# By the name in `keras.ops`: the operations on sizes and whole numbers that give a size.
SIZE_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "mod": operator.mod,
    "minimum": functools.partial(_extreme, min, "at_most"),
    "maximum": functools.partial(_extreme, max, "at_least"),
}


class Sizes(list[Any]):
    """What `tf.shape` gives. Unlike a list, it takes `+` and `*` for each of its elements."""


def shape_of(tensor: Any) -> list[Any]:
    """The tensor's shape, with a `Size` in the place of each None."""
    return [Size.of(tensor, axis) if n is None else n for axis, n in enumerate(tensor.shape)]


def has_free_size(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(has_free_size, value))
    return isinstance(value, Size)


def as_numbers(value: Any) -> Any:
    """A size, or a list with one, as a tensor to compute with. Anything else stays as it is."""
    if not has_free_size(value):
        return value
    if isinstance(value, Size):
        return value.number()
    # A config holds a plain number in a list as an int, which `stack` does not take.
    # So each fixed number is added to a tensor that is zero.
    first_free = next(filter(has_free_size, value))
    zero = functools.cache(lambda: as_numbers(first_free) * 0)
    return _ops().stack([as_numbers(n) if has_free_size(n) else zero() + int(n) for n in value])


def positions(size: Any) -> Any:
    """`range(size)`."""
    if isinstance(size, Size):
        return _ops().cumsum(size.ruler(), axis=0) - 1
    return np.arange(size, dtype="int32")


def ones_along_free_axes(shape: list[Any]) -> Any:
    """Ones with the free sizes of `shape`, and the size 1 in the place of each fixed one."""
    rulers = []
    for axis, size in enumerate(shape):
        if isinstance(size, Size):
            along = [-1 if place == axis else 1 for place in range(len(shape))]
            rulers.append(_ops().reshape(size.ruler(), along))
    return functools.reduce(_ops().multiply, rulers)


def reshaped_by_gathering(tensor: Any, shape: list[Any]) -> Any:
    """A reshape to several free sizes, which Keras cannot do by itself.

    For (batch, steps, 2, 4), the tensor becomes rows of the shape (2, 4). Those are then gathered
    by a (batch, steps) table of the numbers 0, 1, 2 and so on.
    """
    # The number of leading axes, up to and with the last free one.
    count = 1 + max(axis for axis, size in enumerate(shape) if isinstance(size, Size))
    rows = _ops().reshape(tensor, [-1, *shape[count:]])
    table = positions(shape[0])
    for size in shape[1:count]:
        table = _ops().add(_ops().multiply(table[..., None], as_numbers(size)), positions(size))
    return _ops().take(rows, table, axis=0)

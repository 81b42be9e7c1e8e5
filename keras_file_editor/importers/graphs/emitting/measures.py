"""From a named size to one that Keras operations can use, by finding a tensor that has it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from ....ops.sizes import SIZE_ARITHMETIC, Size
from ..ir import IrValue, dims
from ..ir.dims import Atom, Dim, Shape

Holders = tuple[Any, ...]


def _order_of_adding(term: tuple[dims.Product, int]) -> tuple[bool, bool]:
    """A sort key that puts subtracted terms last, and a constant after the free sizes.

    A `Size` is held as the length of a vector, so no sum on the way may be below 0.
    """
    product, factor = term
    is_subtracted, is_the_constant = factor < 0, not product
    return is_subtracted, is_the_constant


class Measures:
    """Finds the Keras value for each size, in the nested models that `holders` names.

    A size is read from a tensor of the same nested model if possible, and only once in each.

    Args:
        emit_owner: Makes the tensor that a size is named after, if no output depends on that.
    """

    def __init__(self, emit_owner: Callable[[str], None]) -> None:
        self._emit_owner = emit_owner
        # For each free size, a (tensor, axis) that has it: within one nested model, and in any.
        self._axes: dict[tuple[Holders, Dim], tuple[Any, int]] = {}
        self._anywhere: dict[Dim, tuple[Any, int]] = {}
        self._tensors: dict[tuple[Holders, Shape], Any] = {}
        self._sizes: dict[tuple[Holders, Dim], Any] = {}

    def note(self, value: IrValue, tensor: Any, holders: Holders) -> None:
        """Remembers the value's Keras tensor as a source for its shape and its free sizes."""
        if value.dtype != "string":
            self._tensors.setdefault((holders, value.shape), tensor)
        for axis, dim in enumerate(value.shape):
            if not isinstance(dim, int):
                self._axes.setdefault((holders, dim), (tensor, axis))
                self._anywhere.setdefault(dim, (tensor, axis))

    def tensor_of_shape(self, shape: Shape, holders: Holders) -> Any:
        """A noted tensor with this shape in the same nested model, or None."""
        return self._tensors.get((holders, shape))

    def size(self, dim: Dim, holders: Holders) -> Any:
        """A number or a `Size`."""
        if isinstance(dim, int):
            return dim
        if (holders, dim) not in self._sizes:
            self._sizes[holders, dim] = self._measured(dim, holders)
        return self._sizes[holders, dim]

    def _measured(self, dim: Dim, holders: Holders) -> Any:
        """Reads the size off a tensor that has it, or else computes it from the sizes in it."""
        name = dims.name_of(dim)  # None for a formula such as `2 * length`.
        if name and dim not in self._anywhere:
            self._emit_owner(name)
        if source := self._axes.get((holders, dim)) or self._anywhere.get(dim):
            tensor, axis = source
            # Keras may know a number for a size that is free in our graph.
            return tensor.shape[axis] or Size.of(tensor, axis)
        if atom := dims.as_atom(dim):  # Such as `length // 2` or `min(length, 512)`.
            return self._of_atom(atom, holders)
        return self._sum_of_terms(dim, holders)

    def _sum_of_terms(self, dim: Dim, holders: Holders) -> Any:
        """Computes a formula such as `2 * height * width - 1` from the sizes in it."""
        terms = dims.terms_of(dims.without_negative_quotient(dim)).items()
        total: Any = 0
        # In that example, the first term has the product (height, width) and the factor 2.
        for product, factor in sorted(terms, key=_order_of_adding):
            parts = [self.size(dims.of_atom(atom.kind, *atom.parts), holders) for atom in product]
            term = functools.reduce(operator.mul, parts, abs(factor))
            total = total + term if factor > 0 else total - term
        return total

    def _of_atom(self, atom: Atom, holders: Holders) -> Any:
        return SIZE_ARITHMETIC[atom.kind](*(self.size(part, holders) for part in atom.parts))

"""How a repaired weight is made from saved ones. Recipes are data, so a plan can store them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import msgspec
import numpy as np

from ..base import names
from ..base.errors import KerasFileError
from . import surgery, transforms
from .tensor import ArrayTensor, ComputedTensor, RowTensor, Tensor, as_dtype, is_float

Weights = Mapping[str, Tensor]


class Snapshot(Tensor):
    """A model's weight, copied when it is first needed and not affected by the model after that."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.shape, tensor.dtype)
        self._tensor = tensor

    def _taken(self) -> Tensor:
        if not isinstance(self._tensor, ArrayTensor):
            self._tensor = ArrayTensor(self._tensor)
        return self._tensor

    def _read(self, start: int, stop: int) -> np.ndarray:
        return self._taken()._read(start, stop)


class _Recipe(
    msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="make", tag=names.class_key
):
    plan_format: ClassVar[int] = 1  # The first that has it.

    def build(self, weights: Weights) -> Tensor:
        raise NotImplementedError

    def walk(self) -> Iterator[_Recipe]:
        """This recipe and those that it is made from."""
        yield self
        for value in msgspec.structs.astuple(self):
            for part in value if isinstance(value, list) else [value]:
                if isinstance(part, _Recipe):
                    yield from part.walk()

    def mapped(self, change: Callable[[Any], Any]) -> Any:
        """With `change` applied to each recipe in it, innermost first."""

        def inner(value: Any) -> Any:
            if isinstance(value, list):
                return [inner(part) for part in value]
            return value.mapped(change) if isinstance(value, _Recipe) else value

        return change(type(self)(*map(inner, msgspec.structs.astuple(self))))

    def sources(self) -> list[str]:
        """The paths of the saved weights that it uses."""
        return [part.path for part in self.walk() if isinstance(part, Saved)]


class Saved(_Recipe, frozen=True):
    path: str

    def build(self, weights: Weights) -> Tensor:
        if self.path not in weights:
            raise KerasFileError(f"The plan needs the weight {self.path!r}, which the file lacks.")
        return weights[self.path]


class Value(_Recipe, frozen=True):
    tensor: Tensor

    def build(self, weights: Weights) -> Tensor:
        return self.tensor._taken() if isinstance(self.tensor, Snapshot) else self.tensor


class Converted(_Recipe, frozen=True):
    of: Recipe
    dtype: str

    def build(self, weights: Weights) -> Tensor:
        place = repr(", ".join(self.sources()))
        return transforms.cast(self.of.build(weights), as_dtype(self.dtype), place)


class Resized(_Recipe, frozen=True):
    of: Recipe
    rest: Recipe
    gates: int

    def build(self, weights: Weights) -> Tensor:
        return transforms.overlay(self.of.build(weights), self.rest.build(weights), self.gates)


class Dequantized(_Recipe, frozen=True):
    """`of / scale`, with the scale's axes put in the order `axes` and then given `shape`."""

    of: Recipe
    scale: Recipe
    axes: tuple[int, ...]
    shape: tuple[int, ...]

    def build(self, weights: Weights) -> Tensor:
        values, scale = self.of.build(weights), self.scale.build(weights)
        np.broadcast_to(
            np.empty(scale.shape).transpose(self.axes).reshape(self.shape), values.shape
        )

        def rows(start: int, stop: int) -> np.ndarray:
            factors = np.asarray(scale, "float32").transpose(self.axes).reshape(self.shape)
            return values._rows(start, stop) / np.broadcast_to(factors, values.shape)[start:stop]

        return RowTensor(values.shape, np.dtype("float32"), rows, (values, scale))


class Joined(_Recipe, frozen=True):
    """Side by side along the last axis."""

    parts: list[Recipe]

    def build(self, weights: Weights) -> Tensor:
        first, *_ = parts = tuple(part.build(weights) for part in self.parts)
        if not first.ndim or any(part.shape != first.shape for part in parts):
            raise KerasFileError(f"Cannot join {self.sources()}: their shapes differ.")
        shape = (*first.shape[:-1], first.shape[-1] * len(parts))
        return ComputedTensor(
            shape, first.dtype, lambda: np.concatenate([*map(np.asarray, parts)], -1), parts
        )


class Scaled(_Recipe, frozen=True):
    """Each of the last axis's equal blocks times its factor."""

    of: Recipe
    factors: tuple[float, ...]

    def build(self, weights: Weights) -> Tensor:
        source = self.of.build(weights)
        if not source.ndim or source.shape[-1] % len(self.factors):
            raise KerasFileError(f"Cannot split {self.sources()} into {len(self.factors)} gates.")
        factors = np.repeat(self.factors, source.shape[-1] // len(self.factors))

        def rows(start: int, stop: int) -> np.ndarray:
            return source._rows(start, stop) * (
                factors[start:stop] if source.ndim == 1 else factors
            )

        return RowTensor(source.shape, source.dtype, rows, (source,))


class Rearranged(_Recipe, frozen=True):
    """With its axes in the order `axes`, then reshaped, then reversed along `mirrored`."""

    of: Recipe
    axes: tuple[int, ...]
    shape: tuple[int, ...]
    mirrored: tuple[int, ...] = ()

    def build(self, weights: Weights) -> Tensor:
        source = self.of.build(weights)
        np.broadcast_to(0, source.shape).transpose(self.axes).reshape(
            self.shape
        )  # Raises now if ever.
        return ComputedTensor(
            self.shape,
            source.dtype,
            lambda: np.flip(
                np.asarray(source).transpose(self.axes).reshape(self.shape), self.mirrored
            ),
            (source,),
        )


class Reordered(_Recipe, frozen=True):
    """Entry `i` along `axis` is entry `order[i]` of the source."""

    of: Recipe
    axis: int
    order: tuple[int, ...]
    plan_format = 2

    def build(self, weights: Weights) -> Tensor:
        return self.applied_to(self.of.build(weights))

    def applied_to(self, source: Tensor) -> Tensor:
        if sorted(self.order) != list(range(source.shape[self.axis])):
            raise KerasFileError(f"Cannot reorder {self.sources()}: the order does not fit.")
        return ComputedTensor(
            source.shape,
            source.dtype,
            lambda: np.take(np.asarray(source), self.order, self.axis),
            (source,),
        )


class Summed(_Recipe, frozen=True):
    """Over the first axis."""

    of: Recipe

    def build(self, weights: Weights) -> Tensor:
        source = self.of.build(weights)
        if not source.ndim or not is_float(source.dtype):
            raise KerasFileError(f"Cannot sum {self.sources()}: it is no array of floats.")
        return ComputedTensor(
            source.shape[1:], source.dtype, lambda: np.asarray(source).sum(0), (source,)
        )


class LowRankSum(_Recipe, frozen=True):
    """`of + factor * first @ second`, which merges LoRA."""

    of: Recipe
    first: Recipe
    second: Recipe
    factor: float

    def build(self, weights: Weights) -> Tensor:
        base, first, second = parts = tuple(
            r.build(weights) for r in (self.of, self.first, self.second)
        )
        if (*first.shape[:-1], *second.shape[1:]) != base.shape or not is_float(base.dtype):
            raise KerasFileError(f"Cannot merge {self.sources()}: their shapes or types differ.")

        def rows(start: int, stop: int) -> np.ndarray:
            return base._rows(start, stop) + self.factor * (
                first._rows(start, stop) @ np.asarray(second)
            )

        return RowTensor(base.shape, base.dtype, rows, parts)


class Earlier(_Recipe, frozen=True):
    """The weight at `path` as it was after the plan's first `after` edits."""

    path: str
    after: int = 0
    plan_format = 2

    def build(self, weights: Weights) -> Tensor:
        raise KerasFileError(f"The plan uses {self.path!r} where no earlier state is known.")


class Filled(_Recipe, frozen=True):
    shape: tuple[int, ...]
    dtype: str
    value: float
    plan_format = 2

    def build(self, weights: Weights) -> Tensor:
        return transforms.filled(self.shape, as_dtype(self.dtype), self.value)


class Transposed(_Recipe, frozen=True):
    of: Recipe
    axes: tuple[int, ...]
    plan_format = 2

    def build(self, weights: Weights) -> Tensor:
        return surgery.transposed(self.of.build(weights), self.axes)


class Reshaped(_Recipe, frozen=True):
    of: Recipe
    shape: tuple[int, ...]
    plan_format = 2

    def build(self, weights: Weights) -> Tensor:
        return surgery.reshaped(self.of.build(weights), self.shape)


class Sliced(_Recipe, frozen=True):
    of: Recipe
    axis: int
    start: int
    stop: int
    plan_format = 2

    def build(self, weights: Weights) -> Tensor:
        return surgery.sliced(self.of.build(weights), self.axis, self.start, self.stop)


class Concatenated(_Recipe, frozen=True):
    parts: list[Recipe]
    axis: int
    plan_format = 2

    def build(self, weights: Weights) -> Tensor:
        return surgery.concatenated([part.build(weights) for part in self.parts], self.axis)


class Calculated(_Recipe, frozen=True):
    operator: surgery.Operator
    left: Recipe | int | float
    right: Recipe | int | float
    plan_format = 2

    def build(self, weights: Weights) -> Tensor:
        left, right = (
            side.build(weights) if isinstance(side, _Recipe) else side
            for side in (self.left, self.right)
        )
        return surgery.calculated(self.operator, left, right)


Recipe = (
    Calculated
    | Concatenated
    | Converted
    | Dequantized
    | Earlier
    | Filled
    | Joined
    | LowRankSum
    | Rearranged
    | Reordered
    | Reshaped
    | Resized
    | Saved
    | Scaled
    | Sliced
    | Summed
    | Transposed
    | Value
)

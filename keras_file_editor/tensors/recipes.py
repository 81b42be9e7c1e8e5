"""How a repaired weight is made from saved ones. Recipes are data, so a plan can store them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from ..base import names
from ..base.errors import KerasFileError
from ..base.ordering import inputs_first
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


class Ingredients:
    """What a recipe is built from: the saved weights by path, and its parts, already built."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.built: dict[int, Tensor] = {}  # By the `id` of a recipe.

    def __call__(self, part: _Recipe) -> Tensor:
        return self.built[id(part)]


class _Recipe(
    msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="make", tag=names.class_key
):
    """One step in making a tensor. Its fields may hold other recipes, which are its parts.

    Several steps may share a part, as in `w + 0.1 * (v - w)`. The methods here visit it once.
    """

    def make(self, built: Ingredients) -> Tensor:
        """This one step."""
        raise NotImplementedError

    def build(self, weights: Weights) -> Tensor:
        """The lazy tensor that the whole recipe gives for these saved weights."""
        ingredients = Ingredients(weights)
        for step in self.walk():
            ingredients.built[id(step)] = step.make(ingredients)
        return ingredients(self)

    @property
    def parts_used(self) -> list[_Recipe]:
        fields = (x if isinstance(x, list) else [x] for x in msgspec.structs.astuple(self))
        return [part for listed in fields for part in listed if isinstance(part, _Recipe)]

    def walk(self) -> list[_Recipe]:
        """Every step of the recipe, each after its parts."""
        return inputs_first([self], lambda step: step.parts_used)

    def with_parts(self, replace: Callable[[Any], Any]) -> Any:
        """This step, with `replace(part)` in the place of each of its own parts."""

        def field(value: Any) -> Any:
            if isinstance(value, list):
                return [field(part) for part in value]
            return replace(value) if isinstance(value, _Recipe) else value

        return type(self)(*map(field, msgspec.structs.astuple(self)))

    def mapped(self, change: Callable[[Any], Any]) -> Any:
        """The recipe with `change` applied to each of its steps, parts first."""
        changed: dict[int, Any] = {}
        for step in self.walk():
            changed[id(step)] = change(step.with_parts(lambda part: changed[id(part)]))
        return changed[id(self)]

    def sources(self) -> list[str]:
        """The paths of the saved weights that it uses."""
        return [step.path for step in self.walk() if isinstance(step, Saved)]


class Saved(_Recipe, frozen=True):
    path: str

    def make(self, built: Ingredients) -> Tensor:
        if self.path not in built.weights:
            raise KerasFileError(f"The plan needs the weight {self.path!r}, which the file lacks.")
        return built.weights[self.path]


class Value(_Recipe, frozen=True):
    tensor: Tensor

    def make(self, built: Ingredients) -> Tensor:
        return self.tensor._taken() if isinstance(self.tensor, Snapshot) else self.tensor


class Converted(_Recipe, frozen=True):
    of: Recipe
    dtype: str

    def make(self, built: Ingredients) -> Tensor:
        place = repr(", ".join(self.sources()))
        return transforms.cast(built(self.of), as_dtype(self.dtype), place)


class Resized(_Recipe, frozen=True):
    of: Recipe
    rest: Recipe
    gates: int

    def make(self, built: Ingredients) -> Tensor:
        return transforms.overlay(built(self.of), built(self.rest), self.gates)


class Dequantized(_Recipe, frozen=True):
    """`of / scale`, with the scale's axes put in the order `axes` and then given `shape`."""

    of: Recipe
    scale: Recipe
    axes: tuple[int, ...]
    shape: tuple[int, ...]

    def make(self, built: Ingredients) -> Tensor:
        values, scale = built(self.of), built(self.scale)
        np.broadcast_to(
            np.empty(scale.shape).transpose(self.axes).reshape(self.shape), values.shape
        )

        def rows(start: int, stop: int) -> np.ndarray:
            factors = np.asarray(scale, "float32").transpose(self.axes).reshape(self.shape)
            return values._rows(start, stop) / np.broadcast_to(factors, values.shape)[start:stop]

        return RowTensor(values.shape, np.dtype("float32"), rows, (values, scale))


class Scaled(_Recipe, frozen=True):
    """Each of the last axis's equal blocks times its factor."""

    of: Recipe
    factors: tuple[float, ...]

    def make(self, built: Ingredients) -> Tensor:
        source = built(self.of)
        if not source.ndim or source.shape[-1] % len(self.factors):
            raise KerasFileError(f"Cannot split {self.sources()} into {len(self.factors)} gates.")
        factors = np.repeat(self.factors, source.shape[-1] // len(self.factors))

        def rows(start: int, stop: int) -> np.ndarray:
            return source._rows(start, stop) * (
                factors[start:stop] if source.ndim == 1 else factors
            )

        return RowTensor(source.shape, source.dtype, rows, (source,))


class Reordered(_Recipe, frozen=True):
    """Entry `i` along `axis` is entry `order[i]` of the source."""

    of: Recipe
    axis: int
    order: tuple[int, ...]

    def make(self, built: Ingredients) -> Tensor:
        return self.applied_to(built(self.of))

    def applied_to(self, source: Tensor) -> Tensor:
        if sorted(self.order) != list(range(source.shape[self.axis])):
            raise KerasFileError(f"Cannot reorder {self.sources()}: the order does not fit.")
        return ComputedTensor(
            source.shape,
            source.dtype,
            lambda: np.take(np.asarray(source), self.order, self.axis),
            (source,),
        )


class Picked(_Recipe, frozen=True):
    """Only these entries along `axis`, which are in rising order. New in plan format 4."""

    of: Recipe
    axis: int
    entries: tuple[int, ...]

    def make(self, built: Ingredients) -> Tensor:
        source, entries = built(self.of), np.array(self.entries, int)
        axis = range(source.ndim)[self.axis]
        if not entries.size or np.any(np.diff([-1, *entries, source.shape[axis]]) <= 0):
            raise KerasFileError(f"Cannot pick from {self.sources()}: the entries do not fit.")

        def rows(start: int, stop: int) -> np.ndarray:
            if axis:
                return source._rows(start, stop).take(entries, axis)
            first, last = int(entries[start]), int(entries[stop - 1])
            return source._rows(first, last + 1)[entries[start:stop] - first]

        shape = (*source.shape[:axis], len(entries), *source.shape[axis + 1 :])
        return RowTensor(shape, source.dtype, rows, (source,))


class Summed(_Recipe, frozen=True):
    """Over the first axis."""

    of: Recipe

    def make(self, built: Ingredients) -> Tensor:
        source = built(self.of)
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

    def make(self, built: Ingredients) -> Tensor:
        base, first, second = parts = tuple(built(r) for r in (self.of, self.first, self.second))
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

    def make(self, built: Ingredients) -> Tensor:
        raise KerasFileError(f"The plan uses {self.path!r} where no earlier state is known.")


class ResultOf(_Recipe, frozen=True):
    """In a plan file that lists a long formula step by step, the result of an earlier step."""

    step: int

    def make(self, built: Ingredients) -> Tensor:
        raise KerasFileError("The plan refers to a step outside of a list of steps.")


class Filled(_Recipe, frozen=True):
    shape: tuple[int, ...]
    dtype: str
    value: float

    def make(self, built: Ingredients) -> Tensor:
        return transforms.filled(self.shape, as_dtype(self.dtype), self.value)


class Transposed(_Recipe, frozen=True):
    of: Recipe
    axes: tuple[int, ...]

    def make(self, built: Ingredients) -> Tensor:
        return surgery.transposed(built(self.of), self.axes)


class Reshaped(_Recipe, frozen=True):
    of: Recipe
    shape: tuple[int, ...]

    def make(self, built: Ingredients) -> Tensor:
        return surgery.reshaped(built(self.of), self.shape)


class Sliced(_Recipe, frozen=True):
    of: Recipe
    axis: int
    start: int
    stop: int

    def make(self, built: Ingredients) -> Tensor:
        return surgery.sliced(built(self.of), self.axis, self.start, self.stop)


class Concatenated(_Recipe, frozen=True):
    parts: list[Recipe]
    axis: int

    def make(self, built: Ingredients) -> Tensor:
        parts = [built(part) for part in self.parts]
        is_last = self.axis == -1 and parts
        return surgery.concatenated(parts, parts[0].ndim - 1 if is_last else self.axis)


class Calculated(_Recipe, frozen=True):
    operator: surgery.Operator
    left: Recipe | int | float
    right: Recipe | int | float

    def make(self, built: Ingredients) -> Tensor:
        left, right = (
            built(side) if isinstance(side, _Recipe) else side for side in (self.left, self.right)
        )
        return surgery.calculated(self.operator, left, right)


class Nearest(_Recipe, frozen=True):
    """Each value becomes the nearest of `levels`, as weight clustering has it."""

    of: Recipe
    levels: Recipe

    def make(self, built: Ingredients) -> Tensor:
        source, levels = built(self.of), built(self.levels)
        if levels.ndim != 1 or not levels.size or not source.ndim:
            raise KerasFileError(f"Cannot cluster {self.sources()}: the shapes do not fit.")

        def rows(start: int, stop: int) -> np.ndarray:
            values, choices = source._rows(start, stop), np.asarray(levels)
            nearest = np.full_like(values, choices[0])
            for choice in choices[1:]:
                nearest[np.abs(values - choice) < np.abs(values - nearest)] = choice
            return nearest

        return RowTensor(source.shape, source.dtype, rows, (source, levels))


class WeightNormalized(_Recipe, frozen=True):
    """`length * of / norm(of)`, with the norm over the axes on which `length` has the size 1."""

    of: Recipe
    length: Recipe

    def make(self, built: Ingredients) -> Tensor:
        source, length = built(self.of), built(self.length)
        sizes = length.shape or (1,) * source.ndim
        if len(sizes) != source.ndim or any(a not in (1, b) for a, b in zip(sizes, source.shape)):
            raise KerasFileError(f"Cannot normalize {self.sources()}: the shapes do not fit.")
        axes = tuple(axis for axis, size in enumerate(sizes) if size == 1)

        def normalized() -> np.ndarray:
            values = np.asarray(source).astype("float64")
            norms = np.sqrt(np.square(values).sum(axes, keepdims=True))
            return (np.asarray(length).astype("float64") * values / norms).astype(source.dtype)

        return ComputedTensor(source.shape, source.dtype, normalized, (source, length))


class SpectrallyNormalized(_Recipe, frozen=True):
    """`of / (left @ matrix @ right)`, where the matrix has one row for each entry along `axis`."""

    of: Recipe
    left: Recipe
    right: Recipe
    axis: int

    def make(self, built: Ingredients) -> Tensor:
        source, left, right = parts = tuple(built(r) for r in (self.of, self.left, self.right))
        if left.shape != (source.shape[self.axis],) or left.size * right.size != source.size:
            raise KerasFileError(f"Cannot normalize {self.sources()}: the shapes do not fit.")

        def normalized() -> np.ndarray:
            values, u, v = (np.asarray(part).astype("float64") for part in parts)
            matrix = np.moveaxis(values, self.axis, 0).reshape(left.size, -1)
            return (values / (u @ matrix @ v)).astype(source.dtype)

        return ComputedTensor(source.shape, source.dtype, normalized, parts)


Recipe = (
    WeightNormalized
    | SpectrallyNormalized
    | Calculated
    | Concatenated
    | Converted
    | Dequantized
    | Earlier
    | Filled
    | LowRankSum
    | Nearest
    | Picked
    | Reordered
    | Reshaped
    | Resized
    | ResultOf
    | Saved
    | Scaled
    | Sliced
    | Summed
    | Transposed
    | Value
)


def rearranged(
    of: Recipe, axes: Sequence[int], shape: Sequence[int], mirrored: Sequence[int] = ()
) -> Recipe:
    """With its axes in the order `axes`, then reshaped, then reversed along `mirrored`."""
    recipe: Recipe = Reshaped(Transposed(of, tuple(axes)), tuple(shape))
    for axis in mirrored:
        recipe = Reordered(recipe, axis, tuple(reversed(range(shape[axis]))))
    return recipe


# How a plan file holds a recipe. Written out as a tree, a step that two others use is there twice,
# so that a running average would double in size with each step. Such a recipe is written as a list.

_DEEPEST_TREE = 90  # A plan file may be nested 200 deep, and a step can take two levels.
_SMALL_TREE = 200


def fits_in_a_tree(recipe: Recipe) -> bool:
    steps = recipe.walk()
    sizes: dict[int, int] = {}
    depths: dict[int, int] = {}
    for step in steps:
        sizes[id(step)] = 1 + sum(sizes[id(part)] for part in step.parts_used)
        depths[id(step)] = 1 + max((depths[id(part)] for part in step.parts_used), default=0)
        if depths[id(step)] > _DEEPEST_TREE:
            return False
    return sizes[id(recipe)] <= max(_SMALL_TREE, 2 * len(steps))


def as_steps(recipe: Recipe) -> list[Recipe]:
    """`(a + b) * 2` becomes `[a, b, ResultOf(0) + ResultOf(1), ResultOf(2) * 2]`."""
    steps = recipe.walk()
    numbers = {id(step): number for number, step in enumerate(steps)}
    return [step.with_parts(lambda part: ResultOf(numbers[id(part)])) for step in steps]


def from_steps(steps: list[Recipe]) -> Recipe:
    linked: list[Recipe] = []

    def earlier(part: Recipe) -> Recipe:
        if not isinstance(part, ResultOf) or not 0 <= part.step < len(linked):
            raise ValueError("a step does not refer to an earlier one")
        return linked[part.step]

    for step in steps:
        linked.append(step.with_parts(earlier))
    if not linked:
        raise ValueError("a formula has no steps")
    return linked[-1]

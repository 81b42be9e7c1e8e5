"""Telling tensors from constants, and bringing both into the form that `keras.ops` takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base import limits
from ..runtime.keras_internals import import_keras
from .sizes import NEEDS_A_SIZE, Size, UnsupportedError, as_numbers


def keras_ops() -> Any:
    return import_keras().ops


def is_tensor(value: Any) -> bool:
    return isinstance(value, import_keras().KerasTensor)


def is_whole(tensor: Any) -> bool:
    """Whether the tensor has an integer dtype."""
    return "int" in str(tensor.dtype)


def fixed(value: Any) -> Any:
    """An axis, a shape or the like, as plain Python values. Raises if only a run will tell it."""
    if is_tensor(value) or isinstance(value, Size):
        raise UnsupportedError(NEEDS_A_SIZE)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return [*map(fixed, value)] if isinstance(value, list | tuple) else value


def fixed_axes(axis: Any) -> Any:
    """One axis as a number, or several as a tuple. Raises if only a run will tell them."""
    return tuple(fixed(axis)) if isinstance(axis, list | tuple | np.ndarray) else fixed(axis)


def require_small(shape: Sequence[int]) -> Sequence[int]:
    """Raise if a constant of this shape would be too large. Returns the shape."""
    if math.prod(shape) > limits.CONSTANT_ELEMENTS:
        raise UnsupportedError(f"it makes a constant of over {limits.CONSTANT_ELEMENTS:,} elements")
    return shape


def require_few_parts(count: int) -> None:
    if count > limits.TENSOR_PARTS:
        raise UnsupportedError(f"it cuts a tensor into over {limits.TENSOR_PARTS:,} parts")


def operands(*values: Any) -> list[Any]:
    """The values as `keras.ops` takes them together.

    A free size becomes a tensor, and a list becomes an array of the first tensor's dtype. A bare
    number stays weakly typed.
    """
    values = tuple(map(as_numbers, values))
    dtype = next((str(value.dtype) for value in values if is_tensor(value)), None)
    if dtype == "bfloat16":  # NumPy has no such type.
        dtype = "float32"
    converted = []
    for value in values:
        stays = is_tensor(value) or isinstance(value, int | float)
        converted.append(value if stays else np.array(fixed(value), dtype))
    return converted

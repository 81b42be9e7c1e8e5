"""Telling tensors from constants, and bringing both into the form that `keras.ops` takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base import limits
from ..runtime.keras_internals import import_keras
from .sizes import Size, UnsupportedError, as_numbers


def keras_ops() -> Any:
    return import_keras().ops


def is_tensor(value: Any) -> bool:
    return isinstance(value, import_keras().KerasTensor)


def is_whole(tensor: Any) -> bool:
    return "int" in str(tensor.dtype)


def fixed(value: Any) -> Any:
    """An axis, a shape or the like, which must be the same for every run."""
    if is_tensor(value) or isinstance(value, Size):
        raise UnsupportedError("it needs a size that is only known when the model runs")
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return [*map(fixed, value)] if isinstance(value, list | tuple) else value


def fixed_axes(axis: Any) -> Any:
    return tuple(fixed(axis)) if isinstance(axis, list | tuple | np.ndarray) else fixed(axis)


def require_small(shape: Sequence[int]) -> Sequence[int]:
    if math.prod(shape) > limits.CONSTANT_ELEMENTS:
        raise UnsupportedError(f"it makes a constant of over {limits.CONSTANT_ELEMENTS:,} elements")
    return shape


def require_few_parts(count: int) -> None:
    if count > limits.TENSOR_PARTS:
        raise UnsupportedError(f"it cuts a tensor into over {limits.TENSOR_PARTS:,} parts")


def operands(*values: Any) -> list[Any]:
    """The values with lists as arrays of the tensors' dtype. A bare number stays weakly typed."""
    values = tuple(map(as_numbers, values))
    dtype = next((str(value.dtype) for value in values if is_tensor(value)), None)
    dtype = "float32" if dtype == "bfloat16" else dtype
    return [
        value
        if is_tensor(value) or isinstance(value, int | float)
        else np.array(fixed(value), dtype)
        for value in values
    ]

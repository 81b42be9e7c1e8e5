"""What the known functions take besides tensors: constants, and sizes that only a run will tell."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...base import limits
from ...base.errors import KerasFileError
from ...runtime.keras_internals import import_keras


class UnsupportedError(KerasFileError):
    """No Keras operations compute the same. The message says why."""


class Size(NamedTuple):
    """`factor` times the size of an axis that is not fixed, such as the batch's."""

    axis: int
    factor: int = 1


class Sizes(list[Any]):
    """What `tf.shape` gives. Unlike a list, it takes `+` and `*` for each of its elements."""


def keras_ops() -> Any:
    return import_keras().ops


def is_tensor(value: Any) -> bool:
    return isinstance(value, import_keras().KerasTensor)


def is_whole(tensor: Any) -> bool:
    return "int" in str(tensor.dtype)


def shape_of(tensor: Any) -> list[Any]:
    return [Size(axis) if size is None else size for axis, size in enumerate(tensor.shape)]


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
    dtype = next((str(value.dtype) for value in values if is_tensor(value)), None)
    dtype = "float32" if dtype == "bfloat16" else dtype
    return [
        value
        if is_tensor(value) or isinstance(value, int | float)
        else np.array(fixed(value), dtype)
        for value in values
    ]

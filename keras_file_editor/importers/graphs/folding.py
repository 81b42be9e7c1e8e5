"""Operations on constants and sizes, which are worked out at once and leave nothing in the
model.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...model.trace import TracedOp
from ...ops.operands import is_tensor, require_small
from ...ops.sizes import Size, Sizes, has_free_size
from ...runtime.keras_internals import import_keras, to_numpy
from ...tensors.tensor import as_dtype


def _tiled(op: TracedOp, x: np.ndarray, multiples: Any) -> np.ndarray:
    require_small([x.size, *multiples.tolist()])
    return np.tile(x, multiples)


# These only move elements, so NumPy can do them on sizes too. They get arrays.
_REARRANGING: dict[str, Callable[..., Any]] = {
    "Reshape": lambda op, x, shape: x.reshape(shape),
    "ExpandDims": lambda op, x, axis: np.expand_dims(x, axis.item()),
    "Squeeze": lambda op, x: x.squeeze(tuple(op.attributes.get("squeeze_dims", ())) or None),
    "Transpose": lambda op, x, axes: x.transpose(axes),
    "Tile": _tiled,
    "GatherV2": lambda op, x, indices, axis: np.take(x, indices, axis.item()),
    "ReverseV2": lambda op, x, axes: np.flip(x, axes.tolist()),
    "Shape": lambda op, x: np.array(x.shape),
    "Size": lambda op, x: x.size,
    "Rank": lambda op, x: x.ndim,
}


def rearranged(op: TracedOp, inputs: list[Any]) -> Any:
    """The result, if the operation only rearranges constants or sizes. Otherwise None."""
    if op.type not in _REARRANGING or op.attributes.get("batch_dims"):
        return None
    if any(map(is_tensor, inputs)) or has_free_size(inputs[1:]):
        return None
    arrays = [np.array(each, object if has_free_size(each) else None) for each in inputs]
    return _REARRANGING[op.type](op, *arrays)


def _with_plain_numbers(sizes: Any) -> Any:
    if isinstance(sizes, list | tuple):
        return Sizes(map(_with_plain_numbers, sizes))
    return sizes if isinstance(sizes, Size) else int(sizes)


def settled(value: Any, dtype: str) -> Any:
    """A handler's result in the form in which the next handler takes it.

    A constant becomes an array of its traced dtype, and a tensor is cast if Keras chose another
    kind. Whole numbers keep the width that Keras gave them, because JAX has only 32 bits.
    """
    ops = import_keras().ops
    if is_tensor(value):
        are_whole = value.dtype in ("int32", "int64") and dtype in ("int32", "int64")
        return value if are_whole or value.dtype == dtype else ops.cast(value, dtype)
    if dtype in ("resource", "string"):
        return value
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        value = value.tolist()
    if has_free_size(value):
        return _with_plain_numbers(value)
    return np.asarray(to_numpy(value) if ops.is_tensor(value) else value).astype(as_dtype(dtype))

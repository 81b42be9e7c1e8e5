"""Transposes, reshapes, slices, joins and arithmetic that read only what each block needs."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Literal

import numpy as np

from ..base.errors import KerasFileError
from .stepwise import Rows, RowStep, StepTensor
from .tensor import BLOCK_BYTES, RowTensor, Shape, Tensor, is_float, is_number, remembered

Operator = Literal["+", "-", "*", "/", "**"]
_FUNCTIONS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
}
_BAND_BYTES = 64 << 20  # Each band of a transposed tensor takes one pass over its source.


def reshaped(source: Tensor, shape: Shape) -> Tensor:
    if math.prod(shape) != source.size or min(shape, default=0) < 0:
        raise KerasFileError(f"Cannot reshape {source.shape} to {shape}: the sizes differ.")
    return StepTensor(shape, source.dtype, (source,))


def only_regroups(old: Shape, new: Shape) -> bool:
    """Whether a reshape does no more than split axes and merge neighbouring ones."""
    if math.prod(old) != math.prod(new):
        return False
    ours, theirs = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (old, new))
    # Between two edges that both shapes have, only one of them may have more.
    return not any(
        any(low < edge < high for edge in ours) and any(low < edge < high for edge in theirs)
        for low, high in itertools.pairwise(sorted(ours & theirs))
    )


def transposed(source: Tensor, axes: tuple[int, ...]) -> Tensor:
    if sorted(axes) != list(range(source.ndim)):
        raise KerasFileError(f"Expected each axis of {source.shape} once. Received: {axes}")
    if source.ndim < 2:
        return source
    shape, key = tuple(source.shape[axis] for axis in axes), object()
    if source.nbytes <= min(BLOCK_BYTES, _BAND_BYTES):
        return RowStep(
            shape,
            source.dtype,
            (source,),
            lambda first, last: [None],
            lambda first, last, whole: whole.transpose(axes)[first:last],
        )
    height = max(1, _BAND_BYTES * shape[0] // max(1, source.nbytes))

    def band(first: int, stop: int) -> np.ndarray:
        last = min(first + height, shape[0])
        index = (*[slice(None)] * axes[0], slice(first, last))
        values = remembered(
            (key, first), lambda: source[index].transpose(axes), is_last_use=stop >= last
        )
        return values.reshape(last - first, *shape[1:])

    def rows(start: int, stop: int) -> np.ndarray:
        firsts = range(start - start % height, stop, height)
        return np.concatenate([band(f, stop)[max(0, start - f) : stop - f] for f in firsts])

    return RowTensor(shape, source.dtype, rows, (source,))


def sliced(source: Tensor, axis: int, start: int, stop: int) -> Tensor:
    if not 0 <= axis < source.ndim or not 0 <= start <= stop <= source.shape[axis]:
        raise KerasFileError(f"{source.shape} has no range {start}:{stop} along axis {axis}.")
    shape = (*source.shape[:axis], stop - start, *source.shape[axis + 1 :])

    def rows_needed(first: int, last: int) -> list[Rows]:
        return [(start + first, start + last) if axis == 0 else (first, last)]

    def cut(first: int, last: int, rows: np.ndarray) -> np.ndarray:
        return rows if axis == 0 else rows[(*[slice(None)] * axis, slice(start, stop))]

    return RowStep(shape, source.dtype, (source,), rows_needed, cut)


def _common_dtype(dtypes: Sequence[np.dtype]) -> np.dtype:
    if len(set(dtypes)) == 1:
        return dtypes[0]
    return np.result_type(*map(_widened, dtypes))


def concatenated(parts: Sequence[Tensor], axis: int) -> Tensor:
    shapes = [part.shape for part in parts]
    others = {(len(shape), *shape[:axis], *shape[axis + 1 :]) for shape in shapes}
    if len(others) != 1 or not 0 <= axis < len(shapes[0]):
        raise KerasFileError(f"Cannot join {shapes} along axis {axis}: the other axes differ.")
    shape = (*shapes[0][:axis], sum(each[axis] for each in shapes), *shapes[0][axis + 1 :])
    dtype = _common_dtype([part.dtype for part in parts])

    def rows_needed(first: int, last: int) -> list[Rows]:
        needed: list[Rows] = []
        offset = 0
        for part in parts:
            start, stop = (min(max(0, end - offset), len(part)) for end in (first, last))
            needed.append((start, stop))
            if axis == 0:
                offset += len(part)
        return needed

    def join(first: int, last: int, *rows: np.ndarray) -> np.ndarray:
        return np.concatenate([each.astype(dtype, copy=False) for each in rows], axis)

    return RowStep(shape, dtype, tuple(parts), rows_needed, join)


def _widened(dtype: np.dtype) -> np.dtype:
    """A float of under 32 bits as float32, in which a sum neither overflows nor loses much."""
    return np.dtype("float32") if is_float(dtype) and dtype.itemsize < 4 else dtype


def calculated(sign: Operator, left: Tensor | float, right: Tensor | float) -> Tensor:
    """With NumPy's broadcasting. Floats are computed in float32, unless one is float64."""
    tensors = tuple(each for each in (left, right) if isinstance(each, Tensor))
    if not tensors or not all(is_number(tensor.dtype) for tensor in tensors):
        raise KerasFileError(f"`{sign}` needs weights that hold numbers.")
    try:
        shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    except ValueError:
        shapes = " and ".join(str(tensor.shape) for tensor in tensors)
        raise KerasFileError(f"Cannot apply `{sign}` to the shapes {shapes}.") from None
    floats = [_widened(tensor.dtype) for tensor in tensors if is_float(tensor.dtype)]
    is_whole = sign in "+-*" and not any(isinstance(each, float) for each in (left, right))
    dtype = np.result_type(*floats) if floats else np.dtype("int64" if is_whole else "float32")

    def rows_needed(first: int, last: int) -> list[Rows]:
        """An operand that is broadcast along the first axis is needed whole."""
        return [
            (first, last) if shape and each.ndim == len(shape) and len(each) == shape[0] else None
            for each in tensors
        ]

    def calculate(first: int, last: int, *arrays: np.ndarray) -> np.ndarray:
        given = (array.astype(dtype, copy=False) for array in arrays)
        operands = (next(given) if isinstance(x, Tensor) else dtype.type(x) for x in (left, right))
        return _FUNCTIONS[sign](*operands)

    return RowStep(shape, dtype, tensors, rows_needed, calculate)

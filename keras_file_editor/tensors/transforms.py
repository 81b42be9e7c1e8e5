"""Tensors made from other tensors, block by block, when they are read."""

import math

import numpy as np

from ..base.errors import KerasFileError
from .stepwise import StepTensor
from .tensor import RowTensor, Shape, Tensor, dtype_name, is_float


class _Filled(Tensor):
    def __init__(self, shape: Shape, dtype: np.dtype, value: float) -> None:
        super().__init__(shape, dtype)
        self._value = value

    def _read(self, start: int, stop: int) -> np.ndarray:
        return np.full(stop - start, self._value, self.dtype)


class _Cast(StepTensor):
    def __init__(self, source: Tensor, dtype: np.dtype, place: str) -> None:
        super().__init__(source.shape, dtype, (source,))
        self._place = place

    def _compute(self, start: int, stop: int, given: list[np.ndarray]) -> np.ndarray:
        (values,) = given
        with np.errstate(all="ignore"):
            result = values.astype(self.dtype)
            if is_float(self.dtype):
                lost = ~np.isfinite(result)
                lost = lost & np.isfinite(values) if lost.any() else lost
            else:
                lost = result != values
        if lost.any():
            raise KerasFileError(
                f"{self._place} holds {values[lost][0]}, which {dtype_name(self.dtype)} cannot "
                "hold. Undo the cast, or leave this weight out of it."
            )
        return result


def filled(shape: Shape, dtype: np.dtype, value: float = 0) -> Tensor:
    if math.prod(filter(None, shape)) * dtype.itemsize >= 1 << 63:
        raise KerasFileError(f"No file can hold a tensor of shape {shape}.")
    return _Filled(shape, dtype, value)


def cast(source: Tensor, dtype: np.dtype, place: str) -> Tensor:
    """`source` as `dtype`. Rounding is fine; a value out of range raises when it is read."""
    return source if source.dtype == dtype else _Cast(source, dtype, place)


def overlay(source: Tensor, base: Tensor, gates: int = 1) -> Tensor:
    """`base` with `source` over its first corner. The last axis holds `gates` equal blocks."""
    if source.ndim != base.ndim or not source.ndim:
        raise KerasFileError(f"Cannot resize {source.shape} to {base.shape}: the rank differs.")
    if gates < 1 or source.shape[-1] % gates or base.shape[-1] % gates:
        raise KerasFileError(
            f"Cannot resize {source.shape} to {base.shape}: the last axis holds {gates} gates, "
            f"so its size must be a multiple of {gates}."
        )

    def lay(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        result = new.copy()
        old, target = (a.reshape(*a.shape[:-1], gates, a.shape[-1] // gates) for a in (old, result))
        corner = tuple(map(slice, np.minimum(old.shape, target.shape)))
        target[corner] = old[corner]
        return result

    def rows(start: int, stop: int) -> np.ndarray:
        if source.ndim == 1 and gates > 1:
            return lay(np.asarray(source), np.asarray(base))[start:stop]
        kept = min(start, len(source)), min(stop, len(source))
        return lay(source._rows(*kept), base._rows(start, stop))

    return RowTensor(base.shape, base.dtype, rows, (source, base))

"""Lazy tensors: a shape, a dtype, and a way to read any run of elements."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..base.errors import KerasFileError
from ..base.ordering import inputs_first

Shape = tuple[int, ...]
BLOCK_BYTES = 256 << 10  # Fits the processor's cache, which makes diff and statistics fastest.
_READ_ONLY = "Saved tensors are read-only. Change a copy and pass it to `replace_weight`."
_MOST_REMEMBERED = 4  # A diff reads two tensors in turn, and each may be made from two others.
_remembered: dict[Hashable, np.ndarray] = {}


def as_dtype(dtype: Any) -> np.dtype:
    """A numpy dtype, bfloat16 and the float8 types included."""
    if isinstance(dtype, str) and dtype.startswith(("bfloat", "float8", "float4", "int4", "uint4")):
        import ml_dtypes  # noqa: F401  (importing it registers the names)
    try:
        return np.dtype(object if isinstance(dtype, str) and dtype == "string" else dtype)
    except (TypeError, ValueError, SyntaxError):
        raise KerasFileError(
            f"Expected a dtype such as 'float32' or 'bfloat16'. Received: {dtype!r}"
        ) from None


@functools.lru_cache(64)  # NumPy works a dtype's name out anew each time.
def dtype_name(dtype: np.dtype) -> str:
    return "string" if dtype.kind in "OSU" else dtype.name


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def is_number(dtype: np.dtype) -> bool:
    return dtype.kind in "biu" or is_float(dtype)


def casts_exactly(source: np.dtype, target: np.dtype) -> bool:
    return source == target or bool(np.can_cast(source, target, "safe"))


class Tensor(NDArrayOperatorsMixin):
    """A saved tensor that is read only when, and as far as, it is indexed.

    Attributes:
        shape: The size of each axis.
        dtype: A numpy dtype.

    Example:
        >>> kernel = editor.weights["layers/dense/0"]
        >>> first_row, whole = kernel[0], np.asarray(kernel)
    """

    def __init__(self, shape: Shape, dtype: np.dtype, inputs: tuple[Tensor, ...] = ()) -> None:
        self.shape = shape
        self.dtype = dtype
        self._inputs = inputs

    def _read(self, start: int, stop: int) -> np.ndarray:
        """Elements `start` to `stop` in row-major order. The caller must not change them."""
        raise KerasFileError(
            "This weight has no values: its model was built from a config, not allocated."
        )

    def _blocks(self, size: int = BLOCK_BYTES) -> Iterator[np.ndarray]:
        step = max(1, size // max(1, self.dtype.itemsize))
        for start in range(0, self.size, step):
            yield self._read(start, min(start + step, self.size))

    def _rows(self, start: int, stop: int) -> np.ndarray:
        row = math.prod(self.shape[1:])
        return self._read(start * row, stop * row).reshape(stop - start, *self.shape[1:])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A scalar has no length.")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<Tensor shape={self.shape} dtype={dtype_name(self.dtype)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy holds the values, since the open file cannot go along."""
        return ArrayTensor, (np.asarray(self),)

    def __copy__(self) -> Tensor:
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if not self.size:
            return np.empty(self.shape, dtype or self.dtype)
        flat = self._read(0, self.size)
        flat = flat if flat.flags.writeable else flat.copy()
        return flat.reshape(self.shape).astype(dtype or self.dtype, copy=False)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "at" or any(isinstance(out, Tensor) for out in options.get("out", ())):
            raise KerasFileError(_READ_ONLY)
        arrays = [np.asarray(item) if isinstance(item, Tensor) else item for item in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise KerasFileError(_READ_ONLY)

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        simple = all(isinstance(p, slice | np.integer) or type(p) is int for p in parts)
        if not simple or len(parts) > self.ndim or not self.size:
            return np.asarray(self)[key]
        return self._take(0, self.shape, parts)

    def _take(self, offset: int, shape: Shape, key: tuple[Any, ...]) -> Any:
        """Index the sub-tensor at `offset`, holding little more than the result."""
        size = math.prod(shape)
        if not key or size * self.dtype.itemsize <= BLOCK_BYTES:
            return self._read(offset, offset + size).reshape(shape)[key].copy()
        first, rest, row = key[0], key[1:], size // shape[0]
        if not isinstance(first, slice):
            return self._take(
                offset + range(shape[0])[operator.index(first)] * row, shape[1:], rest
            )
        rows = range(shape[0])[first]
        result = np.empty(np.broadcast_to(False, shape)[key].shape, self.dtype)
        batch = BLOCK_BYTES // (row * self.dtype.itemsize * abs(rows.step))
        if batch < 2:
            for place, index in enumerate(rows):
                result[place] = self._take(offset + index * row, shape[1:], rest)
            return result
        for place in range(0, len(rows), batch):
            part = rows[place : place + batch]
            low, high = min(part), max(part) + 1
            block = self._read(offset + low * row, offset + high * row).reshape(-1, *shape[1:])
            result[place : place + batch] = block[(slice(None, None, rows.step), *rest)]
        return result

    def __getattr__(self, name: str) -> Any:
        """`mean`, `T`, `astype` and the rest of an array's reading methods."""
        in_place = ("fill", "sort", "put", "resize", "partition", "flat", "setfield")
        if name.startswith("_") or name in in_place or not hasattr(np.ndarray, name):
            raise AttributeError(f"A lazy tensor has no {name!r}. Read it with np.array(tensor).")
        return getattr(np.asarray(self), name)


class ArrayTensor(Tensor):
    """Values held in memory, copied so that later changes by their owner do not show."""

    def __init__(self, value: Any) -> None:
        try:
            array = np.array(value, order="C")
        except ValueError as error:
            raise KerasFileError(f"Expected an array as a weight: {error}") from None
        if array.dtype.kind == "U":
            array = array.astype(object)
        if array.dtype.kind == "O" and not all(isinstance(v, str | bytes) for v in array.flat):
            raise KerasFileError(f"Expected numbers or strings as a weight. Received: {value!r}")
        if array.dtype.kind in "Mm":
            raise KerasFileError(f"Expected numbers or strings as a weight, not {array.dtype}.")
        super().__init__(array.shape, array.dtype)
        self._flat = array.reshape(-1)
        self._flat.flags.writeable = False

    def _read(self, start: int, stop: int) -> np.ndarray:
        return self._flat[start:stop]


def remembered(
    key: Hashable, compute: Callable[[], np.ndarray], *, is_last_use: bool
) -> np.ndarray:
    """The computed values, flat. They are kept for a reader that goes block by block."""
    values = _remembered.pop(key, None)
    if values is None:
        values = compute().reshape(-1)[...]
        values.flags.writeable = False
    if not is_last_use:
        _remembered[key] = values
        for old in list(_remembered)[:-_MOST_REMEMBERED]:
            _remembered.pop(old, None)
    return values


class ComputedTensor(Tensor):
    """Values that a function gives all at once."""

    def __init__(
        self,
        shape: Shape,
        dtype: np.dtype,
        compute: Callable[[], Any],
        inputs: tuple[Tensor, ...] = (),
    ) -> None:
        super().__init__(shape, dtype, inputs)
        self._compute, self._key = compute, object()

    def _read(self, start: int, stop: int) -> np.ndarray:
        if start == 0:  # A model's variable may have changed since the last reading.
            _remembered.pop(self._key, None)
        return remembered(
            self._key,
            lambda: np.asarray(self._compute(), self.dtype),
            is_last_use=stop == self.size,
        )[start:stop]


class RowTensor(Tensor):
    """Values that a function gives for any range of the first axis."""

    def __init__(
        self,
        shape: Shape,
        dtype: np.dtype,
        rows: Callable[[int, int], np.ndarray],
        inputs: tuple[Tensor, ...] = (),
    ) -> None:
        super().__init__(shape, dtype, inputs)
        self._compute_rows = rows

    def _read(self, start: int, stop: int) -> np.ndarray:
        row = math.prod(self.shape[1:])
        if start == stop:
            return np.empty(0, self.dtype)
        first = start // row
        flat = np.asarray(self._compute_rows(first, -(-stop // row)), self.dtype).reshape(-1)
        return flat[start - first * row : stop - first * row]


def made_from(tensor: Tensor) -> list[Tensor]:
    """Every tensor that goes into this one, each after its own inputs, and last the tensor."""
    return inputs_first([tensor], lambda each: each._inputs)


def leaves(tensor: Tensor) -> Iterator[Tensor]:
    """The tensors that hold the data which `tensor` is made from."""
    if not tensor._inputs:
        return iter([tensor])
    return (each for each in made_from(tensor) if not each._inputs)

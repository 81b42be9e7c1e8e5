"""TensorFlow's functions that make a tensor from sizes: fills, ranges, masks and noise."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..runtime.keras_internals import import_keras
from ..tensors.tensor import as_dtype
from .operands import fixed, is_tensor, keras_ops, require_small
from .rearranging import tile
from .sizes import Size, UnsupportedError, has_free_size, positions, shape_of
from .tables import KERAS_BACKEND, TENSORFLOW

_ALL_DIAGONALS = 2**30  # More than any matrix has, and still an int32.


@TENSORFLOW.handles("fill")
def fill(dims: Any, value: Any, dtype: Any = None) -> Any:
    """`tf.fill`. It gives a constant if the sizes and the value are fixed, and else a tensor."""
    shape = list(dims) if isinstance(dims, list | tuple) else np.ravel(fixed(dims)).tolist()
    if isinstance(value, Size):
        value = value.number()
    if is_tensor(value):
        return tile(keras_ops().reshape(value, [1] * len(shape)), shape)
    dtype = as_dtype(dtype or ("float32" if isinstance(fixed(value), float) else "int32"))
    if has_free_size(shape):
        return tile(np.full([1] * len(shape), value, dtype), shape)
    return np.full(require_small(fixed(shape)), value, dtype)


@TENSORFLOW.handles("zeros")
def _zeros(shape: Any, dtype: Any = None) -> Any:
    return fill(shape, 0, dtype or "float32")


@TENSORFLOW.handles("ones")
def _ones(shape: Any, dtype: Any = None) -> Any:
    return fill(shape, 1, dtype or "float32")


@TENSORFLOW.handles("range")
def _range(start: Any, limit: Any = None, delta: Any = 1, dtype: Any = None) -> Any:
    """`tf.range`. It gives a constant for a fixed `limit`, and a tensor for a free size."""
    if limit is None:
        start, limit = 0, start
    start, delta = fixed(start), fixed(delta)
    if not isinstance(limit, Size):
        # That is about how many numbers the range has.
        require_small([int(abs((fixed(limit) - start) / delta))])
        is_whole = all(isinstance(each, int) for each in (start, fixed(limit), delta))
        dtype = as_dtype(dtype or ("int32" if is_whole else "float32"))
        return np.arange(start, limit, delta, dtype=dtype)
    if not isinstance(start + delta, int) or delta < 1:
        raise UnsupportedError("it counts to a free size, but not upwards in whole numbers")
    # The count is rounded up: `range(0, 5, 2)` has 3 numbers.
    count = limit - start if delta == 1 else (limit - start + (delta - 1)) // delta
    numbers = positions(count) if (start, delta) == (0, 1) else positions(count) * delta + start
    return keras_ops().cast(numbers, dtype) if dtype else numbers


@KERAS_BACKEND.handles("arange")
def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = "int32") -> Any:
    return _range(start, stop, step, dtype)


@TENSORFLOW.handles("sequence_mask")
def _sequence_mask(lengths: Any, maxlen: Any, dtype: Any = "bool") -> Any:
    whole_lengths = keras_ops().cast(keras_ops().expand_dims(lengths, -1), "int32")
    is_inside = keras_ops().less(positions(maxlen), whole_lengths)
    return keras_ops().cast(is_inside, dtype)


def _above_the_diagonal(rows: Any, columns: Any) -> Any:
    """A matrix that says by how much each of its entries lies to the right of the diagonal."""
    if not has_free_size([rows, columns]):
        require_small([rows, columns])
    return TENSORFLOW["subtract"](positions(columns)[None, :], positions(rows)[:, None])


@TENSORFLOW.handles("eye")
def _eye(num_rows: Any, num_columns: Any = None, *, dtype: Any = "float32") -> Any:
    offsets = _above_the_diagonal(num_rows, num_rows if num_columns is None else num_columns)
    return TENSORFLOW["cast"](TENSORFLOW["equal"](offsets, 0), dtype)


@TENSORFLOW.handles("band_part")
def _band_part(input: Any, num_lower: Any, num_upper: Any) -> Any:
    """Zero each matrix outside a band around its diagonal.

    The counts say how many diagonals to keep below and above. A negative one keeps that whole
    triangle.
    """
    offsets = _above_the_diagonal(*shape_of(input)[-2:])
    lower, upper = fixed(num_lower), fixed(num_upper)
    is_inside = TENSORFLOW["logical_and"](
        TENSORFLOW["greater_equal"](offsets, -lower if lower >= 0 else -_ALL_DIAGONALS),
        TENSORFLOW["less_equal"](offsets, upper if upper >= 0 else _ALL_DIAGONALS),
    )
    if not is_tensor(input) and not is_tensor(is_inside):
        return np.where(is_inside, input, np.zeros_like(input))
    return keras_ops().where(is_inside, input, keras_ops().zeros_like(input))


@TENSORFLOW.handles("diag_part")
def _diag_part(input: Any, k: Any = 0, padding_value: Any = 0, align: Any = None) -> Any:
    """The main diagonal of each square matrix, as the row sums once all else is zeroed.

    Any other diagonal, which TensorFlow numbers by `k`, is refused.
    """
    rows, columns = shape_of(input)[-2:]
    if fixed(k) or (rows != columns and not has_free_size([rows, columns])):
        raise UnsupportedError("it takes another diagonal than the main one of a square matrix")
    return keras_ops().cast(keras_ops().sum(_band_part(input, 0, 0), axis=-1), input.dtype)


@TENSORFLOW.handles("diag")
def _diag(diagonal: Any) -> Any:
    identity = _eye(shape_of(diagonal)[-1], dtype=str(diagonal.dtype))
    return TENSORFLOW["multiply"](diagonal[..., None], identity)


@TENSORFLOW.handles("set_diag")
def _set_diag(input: Any, diagonal: Any) -> Any:
    is_on_diagonal = _eye(*shape_of(input)[-2:], dtype="bool")
    return keras_ops().where(is_on_diagonal, diagonal[..., None], input)


def standard_normal(zeros: Any) -> Any:
    """Noise in the shape of `zeros`, which is drawn anew in each call, also outside training."""
    return import_keras().layers.GaussianNoise(1.0, dtype=zeros.dtype)(zeros, training=True)


@TENSORFLOW.handles("random.normal", "random_normal")
@KERAS_BACKEND.handles("random_normal")
def _random_normal(
    shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None
) -> Any:
    zeros = _zeros(shape, dtype)
    if not is_tensor(zeros):
        raise UnsupportedError("it draws noise of a fixed shape, which no input leads to")
    noise = standard_normal(zeros)
    if is_tensor(stddev) or np.any(np.not_equal(stddev, 1)):
        noise = TENSORFLOW["multiply"](noise, stddev)
    return TENSORFLOW["add"](noise, mean) if is_tensor(mean) or np.any(mean) else noise


@TENSORFLOW.handles("dropout")
def _dropout(x: Any, rate: Any, noise_shape: Any = None, seed: Any = None) -> Any:
    """Dropout that acts in predictions too, as people write it for Monte Carlo estimates."""
    if is_tensor(rate) or not 0 <= rate < 1:
        raise UnsupportedError("it calls `dropout` with a rate that is no number below 1")
    sizes = noise_shape and [None if has_free_size([size]) else size for size in noise_shape]
    return import_keras().layers.Dropout(rate, sizes, dtype=x.dtype)(x, training=True)


@TENSORFLOW.handles("v1.dropout")
def _dropout_v1(
    x: Any, keep_prob: Any = None, noise_shape: Any = None, seed: Any = None, *, rate: Any = None
) -> Any:
    return _dropout(x, rate if keep_prob is None else 1 - keep_prob, noise_shape)


@KERAS_BACKEND.handles("dropout")
def _backend_dropout(x: Any, level: Any, noise_shape: Any = None, seed: Any = None) -> Any:
    return _dropout(x, level, noise_shape)

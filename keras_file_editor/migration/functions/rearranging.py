"""TensorFlow's functions that move a tensor's elements, and compute nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...runtime.keras_internals import import_keras
from .operands import (
    Size,
    Sizes,
    UnsupportedError,
    fixed,
    fixed_axes,
    is_tensor,
    keras_ops,
    operands,
    require_few_parts,
    require_small,
    shape_of,
)
from .tables import TENSORFLOW


@TENSORFLOW.handles("getitem")
def _getitem(tensor: Any, slice_spec: Any) -> Any:
    """`tensor[...]` with numbers and slices. It also indexes a list, such as a shape."""
    index = list(slice_spec) if isinstance(slice_spec, list | tuple) else [slice_spec]
    for place, item in enumerate(index):
        if isinstance(item, dict):  # As a config has it.
            item = (
                ...
                if item.get("class_name") == "__ellipsis__"
                else slice(item["start"], item["stop"], item["step"])
            )
        index[place] = (
            slice(*fixed([item.start, item.stop, item.step]))
            if isinstance(item, slice)
            else fixed(item)
        )
    if not all(item is None or item is ... or isinstance(item, int | slice) for item in index):
        raise UnsupportedError("it indexes with something other than numbers and slices")
    if isinstance(tensor, list | tuple):
        (only,) = index
        return type(tensor)(tensor[only]) if isinstance(only, slice) else tensor[only]
    return tensor[tuple(index)]


@TENSORFLOW.handles("reshape")
def reshape(tensor: Any, shape: Any) -> Any:
    """Keras can reshape with one free size, or with two if the first is the batch's."""
    sizes = [
        size if isinstance(size, Size) else fixed(size)
        for size in (fixed(shape) if is_tensor(shape) else shape)
    ]
    is_free = [isinstance(size, Size) or size == -1 for size in sizes]
    numbers = [-1 if free else size for size, free in zip(sizes, is_free)]
    if sum(is_free) <= 1:
        return keras_ops().reshape(tensor, numbers)
    if sum(is_free) == 2 and sizes[0] == Size(0) and tensor.shape[0] is None:
        return import_keras().layers.Reshape(numbers[1:])(tensor)
    raise UnsupportedError("it reshapes by several sizes that are only known when the model runs")


def _has_tensor(values: Any) -> bool:
    return any(map(is_tensor, values))


def _as_arrays(values: Any) -> list[Any]:
    return [value if is_tensor(value) else np.asarray(value) for value in operands(*values)]


def _are_numbers(values: Any) -> bool:
    return all(isinstance(each, Size) or np.ndim(each) == 0 for each in values)


def _joined_constants(join: Callable[..., np.ndarray], values: Any, axis: int) -> np.ndarray:
    require_small([sum(map(np.size, values))])
    return join(values, fixed(axis))


@TENSORFLOW.handles("concat")
def concat(values: Any, axis: int) -> Any:
    """Join tensors, the parts of a shape, or constants."""
    if _has_tensor(values):
        return keras_ops().concatenate(_as_arrays(values), axis=fixed(axis))
    if all(map(_are_numbers, values)):  # Parts of a shape.
        require_small([sum(map(len, values))])
        return Sizes(size for part in values for size in part)
    return _joined_constants(np.concatenate, values, axis)


@TENSORFLOW.handles("stack")
def stack(values: Any, axis: int = 0) -> Any:
    if _has_tensor(values):
        return keras_ops().stack(_as_arrays(values), axis=fixed(axis))
    return Sizes(values) if _are_numbers(values) else _joined_constants(np.stack, values, axis)


@TENSORFLOW.handles("unstack")
def _unstack(value: Any, num: Any = None, axis: int = 0) -> Any:
    if not is_tensor(value):
        return list(value if _are_numbers(value) else np.moveaxis(value, fixed(axis), 0))
    require_few_parts(num or value.shape[fixed(axis)] or 0)
    return keras_ops().unstack(value, num, fixed(axis))


@TENSORFLOW.handles("split")
def _split(value: Any, num_or_size_splits: Any, axis: int = 0, num: Any = None) -> Any:
    """TensorFlow takes a count or the parts' sizes, and Keras a count or the indices at which to
    cut.
    """
    sizes = fixed(num_or_size_splits)
    if isinstance(sizes, list):
        if -1 in sizes[:-1]:
            sizes[sizes.index(-1)] = fixed(shape_of(value)[axis]) - sum(sizes) - 1
        sizes = np.cumsum(sizes[:-1]).tolist()
    else:
        require_few_parts(sizes)
    return keras_ops().split(value, sizes, axis=fixed(axis))


@TENSORFLOW.handles("pad")
def _pad(tensor: Any, paddings: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    widths = [tuple(pair) for pair in fixed(paddings)]
    more = {"constant_values": fixed(constant_values)} if constant_values else {}
    return keras_ops().pad(tensor, widths, mode=mode.lower(), **more)


@TENSORFLOW.handles("squeeze")
def _squeeze(input: Any, axis: Any = None, squeeze_dims: Any = None) -> Any:
    """Without `axis`, it removes every axis that is fixed at the size 1."""
    axis = squeeze_dims if axis is None else axis
    if axis is None:
        axis = [place for place, size in enumerate(input.shape) if size == 1]
    for each in sorted(
        (a % len(input.shape) for a in np.ravel(fixed(axis)).tolist()), reverse=True
    ):
        input = keras_ops().squeeze(input, axis=each)
    return input


@TENSORFLOW.handles("gather")
def _gather(
    params: Any, indices: Any, validate_indices: Any = None, axis: Any = None, batch_dims: int = 0
) -> Any:
    """Take entries along one axis. Either argument may be a constant."""
    if batch_dims:
        raise UnsupportedError("it gathers with `batch_dims`")
    if not is_tensor(params):
        params = np.array(fixed(params))
    indices = indices if is_tensor(indices) else np.array(fixed(indices), "int32")
    return keras_ops().take(params, indices, axis=fixed(axis or 0))


@TENSORFLOW.handles("slice")
def _slice(input_: Any, begin: Any, size: Any) -> Any:
    bounds = zip(fixed(begin), fixed(size), strict=True)
    return input_[tuple(slice(start or None, None if n < 0 else start + n) for start, n in bounds)]


@TENSORFLOW.handles("roll")
def _roll(input: Any, shift: Any, axis: Any) -> Any:
    for steps, each in zip(np.ravel(fixed(shift)), np.ravel(fixed(axis)), strict=True):
        input = keras_ops().roll(input, int(steps), int(each))
    return input


@TENSORFLOW.handles("broadcast_to")
def _broadcast_to(input: Any, shape: Any) -> Any:
    """As a tile, which leaves a free batch size alone."""
    for _ in range(len(shape) - len(input.shape)):
        input = keras_ops().expand_dims(input, 0)
    fixed(shape_of(input)[1:])  # A free axis may turn out to have the size 1.
    repeats = [fixed(wanted) if size == 1 else 1 for size, wanted in zip(input.shape, shape)]
    return keras_ops().tile(input, repeats)


@TENSORFLOW.handles("shape")
def _shape(input: Any, out_type: Any = None) -> Any:
    return Sizes(shape_of(input))


@TENSORFLOW.handles("transpose")
def _transpose(a: Any, perm: Any = None) -> Any:
    return keras_ops().transpose(a, fixed(perm))


@TENSORFLOW.handles("matrix_transpose")
def _matrix_transpose(a: Any) -> Any:
    return keras_ops().swapaxes(a, -1, -2)


@TENSORFLOW.handles("expand_dims")
def _expand_dims(input: Any, axis: Any = None, dim: Any = None) -> Any:
    return keras_ops().expand_dims(input, fixed(dim if axis is None else axis))


@TENSORFLOW.handles("tile")
def _tile(input: Any, multiples: Any) -> Any:
    return keras_ops().tile(input, fixed(multiples))


@TENSORFLOW.handles("repeat")
def _repeat(input: Any, repeats: Any, axis: Any = None) -> Any:
    return keras_ops().repeat(input, fixed(repeats), fixed(axis))


@TENSORFLOW.handles("reverse")
def _reverse(tensor: Any, axis: Any) -> Any:
    return keras_ops().flip(tensor, fixed_axes(axis))

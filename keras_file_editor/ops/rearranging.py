"""TensorFlow's functions that move a tensor's elements, and compute nothing."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..runtime.keras_internals import import_keras
from .operands import (
    fixed,
    fixed_axes,
    is_tensor,
    keras_ops,
    operands,
    require_few_parts,
    require_small,
)
from .sizes import (
    NEEDS_A_SIZE,
    Size,
    Sizes,
    UnsupportedError,
    has_free_size,
    ones_along_free_axes,
    positions,
    reshaped_by_gathering,
    shape_of,
)
from .tables import TENSORFLOW

# A formula such as `size // 2 + 3` may exceed its axis for small sizes only, or for large ones.
_SIZES_TO_TRY = (*range(1, 1025), 2**30)


def _as_index(item: Any) -> Any:
    """One item of an index as Python has it. A config has a slice or an ellipsis as a dict."""
    if not isinstance(item, dict):
        return item
    if item.get("class_name") == "__ellipsis__":
        return ...
    return slice(item["start"], item["stop"], item["step"])


def _has_free_bound(item: Any) -> bool:
    return has_free_size([item.start, item.stop] if isinstance(item, slice) else item)


def _axes_of_items(tensor: Any, index: list[Any]) -> list[int]:
    """For each item of the index, the axis of the tensor at which it starts.

    For `x[:, None, ..., 0]` on four axes, that is `[0, 1, 1, 3]`.
    """
    named_axes = sum(item is not None and item is not ... for item in index)
    axes, axis = [], 0
    for item in index:
        axes.append(axis)
        if item is ...:
            axis += len(tensor.shape) - named_axes
        elif item is not None:
            axis += 1
    return axes


def _within_a_free_axis(stop: Size, tensor: Any, axis: int) -> Size:
    """`min(stop, tensor.shape[axis])`. Keras can save it only if the same one is always less."""
    formula = stop.formula
    if formula and formula.tensor is tensor and formula.axis == axis:
        excesses = [formula.value_at(size) - size for size in _SIZES_TO_TRY]
        if max(excesses) <= 0:
            return stop
        if min(excesses) >= 0:
            return Size.of(tensor, axis)
    raise UnsupportedError("it slices up to a size that may lie past the axis's end")


def _positions_in_slice(tensor: Any, axis: int, item: slice) -> Any:
    """The indices that a slice with a free `stop` takes along this axis of the tensor."""
    start, stop = item.start or 0, item.stop
    if item.step not in (None, 1) or stop is None or fixed(start) < 0:
        raise UnsupportedError("it slices from a place that is only known when it runs")
    size = tensor.shape[axis]  # A slice ends where its axis does.
    stop = _within_a_free_axis(stop, tensor, axis) if size is None else stop.at_most(size)
    return positions(stop - start) + start


def _indexed_by_free_sizes(tensor: Any, index: list[Any]) -> Any:
    """`tensor[index]`, where the index has free sizes in it.

    `table[:, :steps]` gathers `range(steps)` along axis 1. Such axes go first, one by one, and
    the rest of the index is applied afterwards.
    """
    whole, rest = tensor, []
    for item, axis in zip(index, _axes_of_items(tensor, index)):
        if not _has_free_bound(item):
            rest.append(item)
            continue
        if isinstance(item, Size):
            # One position. The axis is kept for now, and the 0 in `rest` removes it.
            indices = keras_ops().expand_dims(item.number(), 0)
            rest.append(0)
        else:
            indices = _positions_in_slice(whole, axis, item)
            rest.append(slice(None))
        tensor = keras_ops().take(tensor, indices, axis=axis)
    is_whole_tensor = all(item is ... or item == slice(None) for item in rest)
    return tensor if is_whole_tensor else _getitem(tensor, rest)


def _without_reversed_slices(tensor: Any, index: list[Any]) -> Any:
    """`tensor[index]`, computed with no negative step, which PyTorch does not take.

    Such an axis is flipped and then sliced forwards.
    """
    forwards = []
    for item, axis in zip(index, _axes_of_items(tensor, index)):
        if isinstance(item, slice) and (item.step or 1) < 0:
            # After the flip, the position `i` is at `-1 - i`.
            start = None if item.start is None else -1 - item.start
            stop = None if item.stop is None else -1 - item.stop
            tensor = keras_ops().flip(tensor, axis)
            forwards.append(slice(start, stop, -item.step))
        else:
            forwards.append(item)
    return tensor[tuple(forwards)]


def _fixed_item(item: Any) -> Any:
    """One item of an index, with plain Python numbers in it."""
    if isinstance(item, slice):
        return slice(*fixed([item.start, item.stop, item.step]))
    return fixed(item)


@TENSORFLOW.handles("getitem")
def _getitem(tensor: Any, slice_spec: Any) -> Any:
    """`tensor[...]` with numbers and slices. It also indexes a list, such as a shape."""
    index = list(slice_spec) if isinstance(slice_spec, list | tuple) else [slice_spec]
    index = [_as_index(item) for item in index]
    if any(map(_has_free_bound, index)):
        return _indexed_by_free_sizes(tensor, index)
    index = [_fixed_item(item) for item in index]
    if not all(item is None or item is ... or isinstance(item, int | slice) for item in index):
        raise UnsupportedError("it indexes with something other than numbers and slices")
    if isinstance(tensor, list | tuple):
        (only,) = index
        return type(tensor)(tensor[only]) if isinstance(only, slice) else tensor[only]
    return _without_reversed_slices(tensor, index) if is_tensor(tensor) else tensor[tuple(index)]


@TENSORFLOW.handles("reshape")
def reshape(tensor: Any, shape: Any) -> Any:
    """`tf.reshape`, where the shape may have free sizes.

    Keras itself can reshape with one free size, or with two if the first is the batch's. Any other
    reshape is done by gathering.
    """
    if is_tensor(shape):
        raise UnsupportedError(NEEDS_A_SIZE)
    sizes = [size if isinstance(size, Size) else fixed(size) for size in shape]
    is_free = [isinstance(size, Size) or size == -1 for size in sizes]
    numbers = [-1 if free else size for size, free in zip(sizes, is_free)]
    if sum(is_free) <= 1:
        return keras_ops().reshape(tensor, numbers)
    if sum(is_free) == 2 and sizes[0] == Size(axis=0) and tensor.shape[0] is None:
        # The first size is the free batch's, which a Reshape layer keeps by itself.
        return import_keras().layers.Reshape(numbers[1:])(tensor)
    if -1 in sizes:
        raise UnsupportedError("it reshapes by a -1 and other sizes that only a run will tell")
    return reshaped_by_gathering(tensor, sizes)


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
    """Split a tensor into a number of equal parts, or into parts of the given sizes.

    In the place of sizes, Keras takes the indices at which to cut.
    """
    sizes = fixed(num_or_size_splits)
    if not isinstance(sizes, list):
        require_few_parts(sizes)
        return keras_ops().split(value, sizes, axis=fixed(axis))
    if -1 in sizes[:-1]:  # That part gets what the others leave. The sum includes its -1.
        sizes[sizes.index(-1)] = fixed(shape_of(value)[axis]) - sum(sizes) - 1
    cuts = np.cumsum(sizes[:-1]).tolist()
    return keras_ops().split(value, cuts, axis=fixed(axis))


@TENSORFLOW.handles("pad")
def _pad(tensor: Any, paddings: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    widths = [tuple(pair) for pair in fixed(paddings)]
    more = {"constant_values": fixed(constant_values)} if constant_values else {}
    return keras_ops().pad(tensor, widths, mode=mode.lower(), **more)


@TENSORFLOW.handles("squeeze")
def _squeeze(input: Any, axis: Any = None, squeeze_dims: Any = None) -> Any:
    """Remove axes of the size 1. Without `axis`, a free size other than the batch's is refused.

    TensorFlow would also remove that free axis whenever its size happens to be 1. What follows
    then works on another axis: a softmax over one step becomes one over the batch.
    """
    axis = squeeze_dims if axis is None else axis
    if axis is None:
        if None in input.shape[1:]:
            raise UnsupportedError(
                "without an axis it also removes a free one whose size is 1, which Keras cannot do"
            )
        axis = [place for place, size in enumerate(input.shape) if size == 1]
    axes = [place % len(input.shape) for place in np.ravel(fixed(axis)).tolist()]
    for place in sorted(axes, reverse=True):
        input = keras_ops().squeeze(input, axis=place)
    return input


def _gather_for_each_sample(params: Any, indices: Any, axis: int | None, batch_dims: int) -> Any:
    """`tf.gather` with `batch_dims`, in which each sample has indices of its own.

    The batch axes and the gathered one are flattened into one, and each sample's indices are moved
    up to where its rows start. For `params` of the shape (2, 5, 8), those starts are 0 and 5.
    """
    rank, shape = len(params.shape), shape_of(params)
    if batch_dims < 0:
        batch_dims += len(indices.shape)
    if axis is not None and axis % rank != batch_dims:
        raise UnsupportedError("it gathers along an axis that does not follow the batch axes")
    rows = keras_ops().reshape(params, [-1, *fixed(shape[batch_dims + 1 :])])
    starts: Any = np.zeros((), "int32")
    # Over the batch axes, and up to the gathered axis, as in `(i * size_1 + j) * size_2`.
    for size, next_size in itertools.pairwise(shape[: batch_dims + 1]):
        sample_numbers = TENSORFLOW["add"](starts[..., None], positions(size))
        starts = TENSORFLOW["multiply"](sample_numbers, next_size)
    # Give the starts an axis of the size 1 for each further axis of the indices.
    starts = starts[(..., *[None] * (len(indices.shape) - batch_dims))]
    return keras_ops().take(rows, keras_ops().add(indices, starts), axis=0)


@TENSORFLOW.handles("gather_nd")
def _gather_nd(params: Any, indices: Any, batch_dims: int = 0) -> Any:
    """`tf.gather_nd`, as a plain gather.

    Each row of `indices` is a place in the leading axes. Those are flattened to one axis.
    """
    if batch_dims:
        raise UnsupportedError("it calls gather_nd with `batch_dims`")
    indices = indices if is_tensor(indices) else np.array(fixed(indices), "int32")
    shape = shape_of(params)
    depth = fixed(shape_of(indices)[-1])  # How many leading axes a place has.
    # The place (i, j) is the row `i * shape[1] + j`.
    places = indices[..., 0]
    for axis in range(1, depth):
        places = TENSORFLOW["add"](TENSORFLOW["multiply"](places, shape[axis]), indices[..., axis])
    rows_shape = [-1, *fixed(shape[depth:])]
    rows = reshape(params, rows_shape) if is_tensor(params) else np.reshape(params, rows_shape)
    return _gather(rows, places)


@TENSORFLOW.handles("embedding_lookup")
def _embedding_lookup(params: Any, ids: Any) -> Any:
    return _gather(params, ids)


@TENSORFLOW.handles("gather")
def _gather(
    params: Any, indices: Any, validate_indices: Any = None, axis: Any = None, batch_dims: int = 0
) -> Any:
    """Take entries along one axis. Either argument may be a constant."""
    if batch_dims:
        return _gather_for_each_sample(params, indices, fixed(axis), batch_dims)
    if isinstance(params, Sizes) and not is_tensor(indices):
        picked = fixed(indices)
        return Sizes(params[i] for i in picked) if isinstance(picked, list) else params[picked]
    if not is_tensor(params):
        params = np.array(fixed(params))
    indices = indices if is_tensor(indices) else np.array(fixed(indices), "int32")
    return keras_ops().take(params, indices, axis=fixed(axis or 0))


@TENSORFLOW.handles("slice")
def _slice(input_: Any, begin: Any, size: Any) -> Any:
    """`tf.slice`, as an index. A size of -1 takes the rest of its axis."""
    index = []
    for start, count in zip(fixed(begin), size, strict=True):
        is_to_the_end = not isinstance(count, Size) and count < 0
        index.append(slice(start or None, None if is_to_the_end else start + count))
    return _getitem(input_, index)


@TENSORFLOW.handles("roll")
def _roll(input: Any, shift: Any, axis: Any) -> Any:
    for steps, one_axis in zip(np.ravel(fixed(shift)), np.ravel(fixed(axis)), strict=True):
        input = keras_ops().roll(input, int(steps), int(one_axis))
    return input


def _broadcast_free_axes(tensor: Any, shape: Any) -> Any:
    """Give each free axis but the batch its wanted size, in case it turns out to be 1.

    For (None, None, 4) and the shape (batch, steps, 4), it multiplies by ones of (1, steps, 1).
    """
    ones_shape: list[int | Size] = [1] * len(shape)
    for axis, wanted in enumerate(shape):
        if axis == 0 or tensor.shape[axis] is not None or wanted == 1:
            continue
        if not isinstance(wanted, Size):
            raise UnsupportedError(NEEDS_A_SIZE)
        ones_shape[axis] = wanted
    if not has_free_size(ones_shape):
        return tensor
    ones = keras_ops().cast(ones_along_free_axes(ones_shape), tensor.dtype)
    spread = keras_ops().logical_and if ones.dtype == "bool" else keras_ops().multiply
    return spread(tensor, ones)


@TENSORFLOW.handles("broadcast_to")
def _broadcast_to(input: Any, shape: Any) -> Any:
    """`tf.broadcast_to`. An axis with the fixed size 1 is tiled."""
    tensor = input if is_tensor(input) else np.asarray(input)
    if missing := len(shape) - len(tensor.shape):
        tensor = tensor[(None,) * missing]  # New axes in front.
    tensor = _broadcast_free_axes(tensor, shape)
    return tile(tensor, [wanted if size == 1 else 1 for size, wanted in zip(tensor.shape, shape)])


@TENSORFLOW.handles("shape")
def _shape(input: Any, out_type: Any = None) -> Any:
    return Sizes(shape_of(input))


@TENSORFLOW.handles("size")
def _size(input: Any, out_type: Any = None) -> Any:
    return TENSORFLOW["reduce_prod"](shape_of(input))


@TENSORFLOW.handles("rank")
def _rank(input: Any) -> Any:
    return len(input.shape)


@TENSORFLOW.handles("transpose")
def _transpose(a: Any, perm: Any = None) -> Any:
    is_in_order = perm is not None and fixed(perm) == list(range(len(a.shape)))
    return a if is_in_order else keras_ops().transpose(a, fixed(perm))


@TENSORFLOW.handles("matrix_transpose")
def _matrix_transpose(a: Any) -> Any:
    return keras_ops().swapaxes(a, -1, -2)


@TENSORFLOW.handles("expand_dims")
def _expand_dims(input: Any, axis: Any = None, dim: Any = None) -> Any:
    return keras_ops().expand_dims(input, fixed(dim if axis is None else axis))


@TENSORFLOW.handles("tile")
def tile(input: Any, multiples: Any) -> Any:
    """`tf.tile`. An axis of the size 1 may be repeated a free number of times, by broadcasting."""
    if not has_free_size(multiples):
        return keras_ops().tile(input, fixed(multiples)) if set(fixed(multiples)) != {1} else input
    tensor = input if is_tensor(input) else np.asarray(input)
    if any(isinstance(n, Size) and size != 1 for n, size in zip(multiples, tensor.shape)):
        raise UnsupportedError("it tiles an axis as often as only a run will tell")
    # NumPy makes a list of floats float64, where TensorFlow makes it float32.
    dtype = "float32" if str(tensor.dtype) == "float64" else str(tensor.dtype)
    ones = keras_ops().cast(ones_along_free_axes(multiples), dtype)
    spread = keras_ops().logical_and if dtype == "bool" else keras_ops().multiply
    # Multiplying by the ones repeats the free axes. Plain tiling then does the fixed ones.
    fixed_multiples = [1 if isinstance(count, Size) else count for count in multiples]
    return tile(spread(*operands(ones, tensor)), fixed_multiples)


@TENSORFLOW.handles("repeat")
def _repeat(input: Any, repeats: Any, axis: Any = None) -> Any:
    return keras_ops().repeat(input, fixed(repeats), fixed(axis))


@TENSORFLOW.handles("reverse")
def _reverse(tensor: Any, axis: Any) -> Any:
    return keras_ops().flip(tensor, fixed_axes(axis))

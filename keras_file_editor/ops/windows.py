"""TensorFlow's functions that slide a window: convolutions, pooling and patches."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from ..runtime.keras_internals import import_keras
from .operands import fixed, keras_ops, operands
from .sizes import UnsupportedError, shape_of
from .tables import TENSORFLOW


def has_channels_first(data_format: str | None) -> bool:
    """Whether TensorFlow's `data_format` is one like "NCHW", as against "NHWC"."""
    return (data_format or "").startswith("NC")


def keras_format(data_format: str | None) -> str:
    return "channels_first" if has_channels_first(data_format) else "channels_last"


def spatial(values: Any, rank: int, data_format: str | None = None) -> list[Any]:
    """One value for each spatial axis. TensorFlow may also give those of the batch and channels."""
    listed = [1] if values is None else fixed(values)
    listed = listed if isinstance(listed, list) else [listed]
    if len(listed) == 1:
        return listed * rank
    if len(listed) == rank:
        return listed
    # It is (batch, channels, *spatial) or (batch, *spatial, channels).
    inner = listed[2:] if has_channels_first(data_format) else listed[1:-1]
    if np.prod(inner) != np.prod(listed):  # The batch's and the channels' values are not both 1.
        raise UnsupportedError("its window moves along the batch or the channels")
    return inner


def _one_if_alike(values: list[int]) -> Any:
    """One number if the values are all the same, and otherwise a tuple of them.

    Keras loads an operation's tuple as a list, which its depthwise convolution fails on.
    """
    return values[0] if len(set(values)) == 1 else tuple(values)


def _convolve(
    name: str, x: Any, kernel: Any, strides: Any, padding: Any, data_format: Any, dilations: Any
) -> Any:
    """`keras.ops.<name>`. A padding that is a list of widths is done first."""
    x, kernel = operands(x, kernel)
    rank = len(kernel.shape) - 2  # The window's axes, without the two for channels.
    if not isinstance(padding, str):
        x, padding = TENSORFLOW["pad"](x, padding), "valid"
    return getattr(keras_ops(), name)(
        x,
        kernel,
        _one_if_alike(spatial(strides, rank, data_format)),
        padding.lower(),
        keras_format(data_format),
        _one_if_alike(spatial(dilations, rank, data_format)),
    )


@TENSORFLOW.handles("conv2d", "conv3d", "convolution")
def convolution(
    input: Any,
    filters: Any,
    strides: Any = None,
    padding: Any = "VALID",
    data_format: Any = None,
    dilations: Any = None,
) -> Any:
    return _convolve("conv", input, filters, strides, padding, data_format, dilations)


@TENSORFLOW.handles("conv1d")
def _conv1d(
    input: Any,
    filters: Any,
    stride: Any,
    padding: Any,
    data_format: Any = None,
    dilations: Any = None,
) -> Any:
    return convolution(input, filters, stride, padding, data_format, dilations)


@TENSORFLOW.handles("depthwise_conv2d")
def depthwise_convolution(
    input: Any,
    filter: Any,
    strides: Any,
    padding: Any,
    data_format: Any = None,
    dilations: Any = None,
) -> Any:
    return _convolve("depthwise_conv", input, filter, strides, padding, data_format, dilations)


@TENSORFLOW.handles("conv1d_transpose", "conv2d_transpose", "conv3d_transpose")
def transposed_convolution(
    input: Any,
    filters: Any,
    output_shape: Any,
    strides: Any,
    padding: Any = "SAME",
    data_format: Any = None,
    dilations: Any = None,
) -> Any:
    """TensorFlow's transposed convolution, as `keras.ops.conv_transpose`.

    Keras takes no output shape. So `output_shape` is refused if a fixed size of the result differs
    from it.
    """
    x, kernel = operands(input, filters)
    rank = len(kernel.shape) - 2  # The window's axes, without the two for channels.
    result = keras_ops().conv_transpose(
        x,
        kernel,
        strides=tuple(spatial(strides, rank, data_format)),
        padding=padding.lower(),
        data_format=keras_format(data_format),
        dilation_rate=tuple(spatial(dilations, rank, data_format)),
    )
    sizes = zip(result.shape[1:], list(output_shape)[1:], strict=True)  # All but the batch's.
    if any(got is not None and got != wanted for got, wanted in sizes):
        raise UnsupportedError("its output has another size than Keras gives such a convolution")
    return result


def pooled(
    kind: str, input: Any, ksize: Any, strides: Any, padding: Any, data_format: Any = None
) -> Any:
    """TensorFlow's pooling, as a Keras pooling layer. `kind` is `Max` or `Average`."""
    rank = len(input.shape) - 2  # Without the batch and the channels.
    if not isinstance(padding, str) or padding.lower() not in ("same", "valid"):
        raise UnsupportedError("it pools with a padding of its own")
    layer = getattr(import_keras().layers, f"{kind}Pooling{rank}D")(
        spatial(ksize, rank, data_format),
        spatial(strides, rank, data_format),
        padding.lower(),
        keras_format(data_format),
        dtype=input.dtype,
    )
    return layer(input)


for _name, _kind in ("max_pool", "Max"), ("avg_pool", "Average"):
    _names = [f"{_name}{ending}" for ending in ("", "1d", "2d", "3d")]
    TENSORFLOW.handles(*_names)(functools.partial(pooled, _kind))


def window_entries(x: Any, sizes: list[int], strides: list[int], rates: list[int]) -> list[Any]:
    """For each place in the window, what it has there as it slides. There is no padding.

    With a window of 3 and a stride of 1, that is `x[:, :-2]`, `x[:, 1:-1]` and `x[:, 2:]`.
    """
    entries = []
    for place in itertools.product(*map(range, sizes)):
        index = [slice(None)]  # The whole batch.
        for offset, size, stride, rate in zip(place, sizes, strides, rates):
            left_at_end = (size - 1 - offset) * rate
            index.append(slice(offset * rate, -left_at_end if left_at_end else None, stride))
        entries.append(x[tuple(index)])
    return entries


@TENSORFLOW.handles("image.extract_patches")
def extract_patches(images: Any, sizes: Any, strides: Any, rates: Any, padding: str) -> Any:
    """`tf.image.extract_patches`: each window's entries, side by side along the channels.

    Patches that tile the image are a reshape. Any others come from a convolution, whose kernel
    copies each entry of the window to a channel of its own.
    """
    height, width = spatial(sizes, 2)
    depth = fixed(shape_of(images)[-1])
    count = height * width * depth
    if spatial(strides, 2) == [height, width] and spatial(rates, 2) == [1, 1]:
        rows, columns = images.shape[1:3]
        # Both sizes must be fixed, and hold a whole number of patches.
        if rows and columns and not rows % height and not columns % width:
            blocks = (-1, rows // height, height, columns // width, width, depth)
            moved = keras_ops().transpose(keras_ops().reshape(images, blocks), (0, 1, 3, 2, 4, 5))
            return keras_ops().reshape(moved, (-1, rows // height, columns // width, count))
    kernel = TENSORFLOW["eye"](count).reshape(height, width, depth, count)
    return convolution(images, kernel, strides, padding, None, rates)


def transposed_by_keras(x: Any, kernel: Any, strides: Any, padding: str, dilation_rate: Any) -> Any:
    """A transposed convolution with Keras's own settings, and the channels last."""
    settings = {
        "strides": tuple(strides),
        "padding": padding,
        "dilation_rate": tuple(dilation_rate),
    }
    return keras_ops().conv_transpose(x, kernel, data_format="channels_last", **settings)

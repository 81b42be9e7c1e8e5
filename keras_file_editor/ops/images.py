"""TensorFlow's image functions, spelled out so that every backend computes them alike."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..runtime.keras_internals import import_keras
from .operands import fixed, is_whole, keras_ops, operands, require_small
from .rearranging import reshape
from .sizes import Size, UnsupportedError, has_free_size, shape_of
from .tables import TENSORFLOW


def _source_positions(old: int, new: int, grid: str) -> np.ndarray:
    """For each pixel of the resized axis, its position among the old pixels, on this grid.

    From 2 pixels to 4, `corners` gives 0, 1/3, 2/3, 1. `origin` gives 0, 0.5, 1, 1.5, and `centres`
    gives -0.25, 0.25, 0.75, 1.25.
    """
    require_small([new])
    steps = np.arange(new, dtype="float32")
    if grid == "corners":
        return steps * np.float32((old - 1) / max(new - 1, 1))
    scale = np.float32(old / new)
    return steps * scale if grid == "origin" else (steps + 0.5) * scale - 0.5


def _resize_free_sizes(images: Any, size: list[Any], method: str, grid: str) -> Any:
    """Resize where the old or the new height and width are only known when the model runs.

    Keras can scale free sizes by whole factors, and resize them to fixed ones bilinearly. Anything
    else is refused.
    """
    layers = import_keras().layers
    # The new sizes that are multiples of the images' own, on the axes 1 and 2: 2 for `height * 2`.
    factors = [
        new.factor
        for axis, new in enumerate(size, 1)
        if isinstance(new, Size) and new.axis == axis and new.tensor is images
    ]
    has_keras_grid = grid == "centres" or (method, grid) == ("nearest", "origin")
    if len(factors) == 2 and has_keras_grid:
        return layers.UpSampling2D(factors, "channels_last", method, dtype=images.dtype)(images)
    if (method, grid) != ("bilinear", "centres"):
        raise UnsupportedError("it resizes images of a free size otherwise than Keras can")
    return keras_ops().image.resize(images, tuple(fixed(size)), data_format="channels_last")


def _resize_axis(images: Any, axis: int, new: int, method: str, grid: str) -> Any:
    """Resize one axis of a fixed size to `new` pixels. `axis` is counted from the end."""
    old = fixed(shape_of(images)[axis])
    positions = _source_positions(old, new, grid)

    def pixels_at(indices: np.ndarray) -> Any:
        return keras_ops().take(images, indices.clip(0, old - 1).astype("int32"), axis=axis)

    if method == "nearest":
        # TensorFlow rounds down on the grid `origin`, and to the nearest pixel on the others.
        return pixels_at(np.floor(positions + (0 if grid == "origin" else 0.5)))
    low = np.floor(positions)
    before, after = pixels_at(low), pixels_at(low + 1)
    # How much of the later pixel goes in, with an axis of the size 1 for each axis after `axis`.
    share = (positions - low).astype("float32").reshape(-1, *[1] * (-axis - 1))
    return before + (after - before) * share


def resize(images: Any, size: Any, method: Any, grid: str) -> Any:
    """Resize images with their channels last to `size`, which is (height, width).

    `grid` is `centres` as in TensorFlow 2, or `origin` or `corners` as in TensorFlow 1.
    """
    if method not in ("bilinear", "nearest"):
        raise UnsupportedError(f"it resizes by the method {method!r}")
    if method == "bilinear" and images.dtype != "float32":
        images = keras_ops().cast(images, "float32")
    old_size = shape_of(images)[-3:-1]  # The axes are (..., height, width, channels).
    if has_free_size([*size, *old_size]):
        return _resize_free_sizes(images, list(size), method, grid)
    for axis, new in zip((-3, -2), fixed(size), strict=True):
        images = _resize_axis(images, axis, new, method, grid)
    return images


def _reshaped(images: Any, *sizes: Any) -> Any:
    """The images reshaped to (batch, *sizes)."""
    # A -1 can stand for the batch only if no other size is free.
    batch = shape_of(images)[0] if has_free_size(sizes) else -1
    return reshape(images, [batch, *sizes])


def _require_channels_last(data_format: str | None) -> None:
    if data_format not in (None, "NHWC"):
        raise UnsupportedError("it has the channels first")


@TENSORFLOW.handles("depth_to_space")
def _depth_to_space(input: Any, block_size: int, data_format: str = "NHWC") -> Any:
    """Spread each pixel's channels over a square of pixels, by a reshape and a transpose."""
    _require_channels_last(data_format)
    _, height, width, depth = shape_of(input)
    if has_free_size([height, width]) and hasattr(keras_ops(), "depth_to_space"):
        return keras_ops().depth_to_space(input, block_size)
    depth = fixed(depth) // block_size**2
    blocks = _reshaped(input, height, width, block_size, block_size, depth)
    moved = import_keras().ops.transpose(blocks, (0, 1, 3, 2, 4, 5))
    return _reshaped(moved, height * block_size, width * block_size, depth)


@TENSORFLOW.handles("space_to_depth")
def _space_to_depth(input: Any, block_size: int, data_format: str = "NHWC") -> Any:
    """Gather each square of pixels into the channels of one, by a reshape and a transpose."""
    _require_channels_last(data_format)
    _, height, width, depth = shape_of(input)
    height, width = height // block_size, width // block_size
    blocks = _reshaped(input, height, block_size, width, block_size, depth)
    moved = import_keras().ops.transpose(blocks, (0, 1, 3, 2, 4, 5))
    return _reshaped(moved, height, width, depth * block_size**2)


@TENSORFLOW.handles("image.rgb_to_grayscale")
def _rgb_to_grayscale(images: Any) -> Any:
    if is_whole(images):
        raise UnsupportedError("it turns whole numbers to grey, which TensorFlow rescales")
    red_green_blue = [[0.2989], [0.5870], [0.1140]]  # TensorFlow's weights for the three colours.
    return import_keras().ops.matmul(*operands(images, red_green_blue))


@TENSORFLOW.handles("lrn", "local_response_normalization")
def _local_response_normalization(
    input: Any, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5
) -> Any:
    """Divide by the sum of squares of nearby channels. A banded matrix makes those sums."""
    ops, depth = import_keras().ops, fixed(shape_of(input)[-1])
    require_small([depth, depth])
    channels = np.arange(depth)
    is_near = np.abs(channels[:, None] - channels) <= depth_radius
    sums = ops.matmul(*operands(ops.square(input), is_near))
    return input / ops.power(sums * float(alpha) + float(bias), float(beta))


@TENSORFLOW.handles("v1.image.resize", "image.resize_images")
def _resize_v1(
    images: Any,
    size: Any,
    method: Any = "bilinear",
    align_corners: bool = False,
    *,
    half_pixel_centers: bool = False,
) -> Any:
    """TensorFlow 1's resize, whose default grid starts at the corner of the first pixel."""
    if align_corners:
        grid = "corners"
    elif half_pixel_centers:
        grid = "centres"
    else:
        grid = "origin"
    methods_by_number = {0: "bilinear", 1: "nearest"}
    return resize(images, size, methods_by_number.get(method, method), grid)


@TENSORFLOW.handles("image.per_image_standardization")
def _standardized(image: Any) -> Any:
    """Give each image the mean 0 and the variance 1, with TensorFlow's floor for the deviation."""
    ops, axes = import_keras().ops, (-3, -2, -1)
    # The floor is 1 / sqrt(height * width * channels).
    least = 1 / math.sqrt(math.prod(fixed(shape_of(image)[-3:])))
    image = ops.cast(image, "float32")
    deviation = ops.maximum(ops.std(image, axes, keepdims=True), least)
    return (image - ops.mean(image, axes, keepdims=True)) / deviation


@TENSORFLOW.handles("image.grayscale_to_rgb")
def _grayscale_to_rgb(images: Any) -> Any:
    return keras_ops().repeat(images, 3, -1)


@TENSORFLOW.handles("image.flip_left_right")
def _flip_left_right(image: Any) -> Any:
    return keras_ops().flip(image, -2)  # The axes are (..., height, width, channels).


@TENSORFLOW.handles("image.flip_up_down")
def _flip_up_down(image: Any) -> Any:
    return keras_ops().flip(image, -3)  # The axes are (..., height, width, channels).


@TENSORFLOW.handles("image.resize")
def _resize_v2(images: Any, size: Any, method: Any = "bilinear") -> Any:
    return resize(images, size, method, "centres")


@TENSORFLOW.handles("image.resize_bilinear")
def _resize_bilinear(images: Any, size: Any, *more: Any, **named: Any) -> Any:
    return _resize_v1(images, size, "bilinear", *more, **named)


@TENSORFLOW.handles("image.resize_nearest_neighbor")
def _resize_nearest_neighbor(images: Any, size: Any, *more: Any, **named: Any) -> Any:
    return _resize_v1(images, size, "nearest", *more, **named)


@TENSORFLOW.handles("image.convert_image_dtype")
def _convert_image_dtype(image: Any, dtype: Any, saturate: bool = False) -> Any:
    """Whole numbers become floats from 0 to 1. Floats only change their dtype."""
    wanted = str(dtype)
    if "float" not in wanted or image.dtype == "bool":
        raise UnsupportedError(f"it converts an image from {image.dtype} to {wanted}")
    floats = keras_ops().cast(image, wanted)
    return floats * (1 / int(np.iinfo(image.dtype).max)) if is_whole(image) else floats

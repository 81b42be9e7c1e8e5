"""TensorFlow's operations on images. Each is lowered with the channels last."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ....base import limits
from ....model.trace import TracedOp
from ....ops import windows
from ....ops.handlers import Handlers
from ....ops.sizes import UnsupportedError
from ....ops.tables import TENSORFLOW
from .. import ir
from ..ir import IrValue

HANDLERS = Handlers()


def has_channels_first(op: TracedOp) -> bool:
    return windows.has_channels_first(op.attributes.get("data_format"))


def _with_channels_last(
    op: TracedOp, x: IrValue, function: Callable[[IrValue], IrValue]
) -> IrValue:
    """Applies a function that needs the channels last, and gives its result in the op's layout."""
    if not has_channels_first(op):
        return function(x)
    return ir.move_axis(function(ir.move_axis(x, 1, -1)), -1, 1)


def _spatial_attribute(op: TracedOp, key: str, x: IrValue) -> list[int]:
    """An attribute such as `strides`, without its entries for the batch and the channels."""
    return windows.spatial(op.attributes.get(key), x.rank - 2, op.attributes.get("data_format"))


def _spatial_entries(op: TracedOp, per_axis: list[Any]) -> list[Any]:
    """A list with an entry for each axis, without those for the batch and the channels."""
    return per_axis[2:] if has_channels_first(op) else per_axis[1:-1]


def _explicit_widths(op: TracedOp) -> list[Any]:
    """The [before, after] of each spatial axis, for the padding "EXPLICIT"."""
    widths = np.reshape(op.attributes["explicit_paddings"], (-1, 2)).tolist()
    return _spatial_entries(op, widths)


@HANDLERS.handles("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def _convolution(op: TracedOp, x: IrValue, kernel: IrValue) -> IrValue:
    def convolved(image: IrValue) -> IrValue:
        padding = op.attributes["padding"].lower()
        if padding == "explicit":
            image, padding = ir.pad_sides(image, _explicit_widths(op)), "valid"
        strides = _spatial_attribute(op, "strides", x)
        rates = _spatial_attribute(op, "dilations", x)
        is_depthwise = op.type == "DepthwiseConv2dNative"
        return ir.conv(image, kernel, strides, rates, padding, is_depthwise=is_depthwise)

    return _with_channels_last(op, x, convolved)


@HANDLERS.handles("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def _transposed_convolution(op: TracedOp, shape: IrValue, kernel: IrValue, x: IrValue) -> IrValue:
    """TensorFlow writes this as a convolution's gradient. The result is cropped to `shape`."""
    strides, rates = _spatial_attribute(op, "strides", x), _spatial_attribute(op, "dilations", x)
    output_sizes = _spatial_entries(op, ir.sizes_in(shape))
    kernel_sizes = ir.dims.fixed(kernel.shape[:-2])  # The kernel is (*sizes, outputs, inputs).
    window = ir.Window(kernel_sizes, tuple(strides), tuple(rates))

    def convolved(image: IrValue) -> IrValue:
        crops = []
        for axis, (size, span, stride) in enumerate(zip(image.shape[1:], window.spans, strides)):
            uncropped = (size - 1) * stride + span + 1
            excess = uncropped - output_sizes[axis]  # Below 0, zeros are added at the end.
            before: ir.dims.Dim = 0
            if op.attributes["padding"] == "SAME":
                before = ir.dims.maximum(excess, 0) // 2
            elif op.attributes["padding"] == "EXPLICIT":
                before, _after = _explicit_widths(op)[axis]
            crops.append((before, excess - before))
        return ir.conv_transpose(image, kernel, strides, rates, crops)

    return _with_channels_last(op, x, convolved)


@HANDLERS.handles("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D")
def _pool(op: TracedOp, x: IrValue) -> IrValue:
    def pooled(image: IrValue) -> IrValue:
        padding = op.attributes["padding"].lower()
        if padding == "explicit":  # Only a MaxPool can have that.
            image, padding = ir.pad_for_maximum(image, _explicit_widths(op)), "valid"
        kind = "Max" if op.type.startswith("Max") else "Average"
        sizes, strides = _spatial_attribute(op, "ksize", x), _spatial_attribute(op, "strides", x)
        return ir.pool(kind, image, sizes, strides, padding)

    return _with_channels_last(op, x, pooled)


@HANDLERS.handles("SpaceToBatchND", "BatchToSpaceND")
def _move_pixels(op: TracedOp, x: IrValue, block: IrValue, margins: IrValue) -> IrValue:
    """Adds a node that only a pattern can remove, since Keras has neither operation.

    The two stand around a dilated convolution. `margins` is what the first pads by, and what the
    second crops.
    """
    rates, flat_widths = tuple(ir.sizes_in(block)), ir.sizes_in(margins)
    widths = tuple(zip(flat_widths[::2], flat_widths[1::2]))  # (before, after) for each axis.
    block_size = ir.dims.product_of(rates)
    per_axis = zip(x.shape[1:], rates, widths)
    if op.type == "SpaceToBatchND":
        name = "space_to_batch"
        batch = x.shape[0] * block_size
        sizes = [(size + before + after) // rate for size, rate, (before, after) in per_axis]
    else:
        name = "batch_to_space"
        batch = x.shape[0] // block_size
        sizes = [size * rate - before - after for size, rate, (before, after) in per_axis]
    untouched_sizes = x.shape[1 + len(sizes) :]  # Such as the channels.
    shape = (batch, *sizes, *untouched_sizes)
    return x.graph.add(name, [x], shape, x.dtype, rates=rates, widths=widths)


@HANDLERS.handles("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def _fused_batch_norm(
    op: TracedOp, x: IrValue, scale: IrValue, offset: IrValue, mean: IrValue, variance: IrValue
) -> IrValue:
    """Normalizes by the given statistics, or with `is_training` by those of `x` itself.

    Keras 2 also computes a LayerNormalization in that second way.
    """
    channel_axis = 1 if has_channels_first(op) else x.rank - 1
    epsilon = op.attributes["epsilon"]
    if op.attributes.get("is_training"):
        other_axes = tuple(axis for axis in range(x.rank) if axis != channel_axis)
        y = ir.standardize(x, other_axes, epsilon)
    else:
        y = _with_channels_last(op, x, lambda image: ir.batch_norm(image, mean, variance, epsilon))
    # With the channels first, (C,) becomes (C, 1, 1). With them last, it stays as it is.
    new_axes = range(1, x.rank - channel_axis)
    scale = ir.expand_dims(ir.cast(scale, x.dtype), *new_axes)
    offset = ir.expand_dims(ir.cast(offset, x.dtype), *new_axes)
    return ir.add(ir.multiply(y, scale), offset)


@HANDLERS.handles("DepthToSpace", "SpaceToDepth")
def _move_blocks(op: TracedOp, x: IrValue) -> IrValue:
    function = ir.depth_to_space if op.type == "DepthToSpace" else ir.space_to_depth
    return _with_channels_last(
        op, x, functools.partial(function, block=op.attributes["block_size"])
    )


@HANDLERS.handles("ResizeBilinear", "ResizeNearestNeighbor")
def _resize(op: TracedOp, x: IrValue, size: IrValue) -> IrValue:
    if op.attributes.get("align_corners"):
        grid = "corners"
    elif op.attributes.get("half_pixel_centers"):
        grid = "centres"
    else:
        grid = "origin"
    if op.type == "ResizeBilinear":
        x = ir.cast(x, "float32")
        how = ir.Sampling("bilinear", grid)
    else:
        how = ir.Sampling("nearest", grid, rounding="floor" if grid == "origin" else "up")
    batch, channels = x.shape[0], x.shape[3]
    return ir.resize(x, (batch, *ir.sizes_in(size), channels), how)


def _resizing_matrix(op: TracedOp, old: int, new: int) -> np.ndarray:
    """The (new, old) matrix that resizes one axis as the op does.

    Resizing is linear, so TensorFlow's own op gives that matrix when it resizes an identity matrix.
    """
    import tensorflow as tf

    limits.check(old * max(old, new), limits.CONSTANT_ELEMENTS, "The size of a resized image")
    # One image of `old` by 1 pixels, with `old` channels. Channel n is 1 at pixel n, and else 0.
    given = {"images": np.eye(old, dtype="float32")[None, :, None], "size": [new, 1]}
    given |= {key: value for key, value in op.attributes.items() if key != "T"}  # T is the dtype.
    if op.type == "ScaleAndTranslate":
        given |= {"scale": [np.float32(new) / np.float32(old), 1.0], "translation": [0.0, 0.0]}
    resized = np.asarray(getattr(tf.raw_ops, op.type)(**given))  # (1, new, 1, old)
    return resized[0, :, 0]


def _resizing_layer(op: TracedOp, image: IrValue, height: int, width: int) -> IrValue:
    """The resize as Keras's Resizing layer. Raises if that has no such method."""
    # Only ScaleAndTranslate names its kernel. A ResizeBicubic is Keras's if it has this flag.
    default_kernel = "bicubic" if op.attributes.get("half_pixel_centers") else ""
    kernel = op.attributes.get("kernel_type", default_kernel)
    method = {"keyscubic": "bicubic", "triangle": "bilinear"}.get(kernel, kernel)
    if method not in ("bilinear", "bicubic", "lanczos3", "lanczos5"):
        raise UnsupportedError("it resizes images of a free size otherwise than Keras can")
    settings = {"height": height, "width": width, "interpolation": method}
    if op.attributes.get("antialias"):
        settings["antialias"] = True
    batch, channels = image.shape[0], image.shape[3]
    shape = (batch, height, width, channels)
    return ir.layer("resizing", ir.LayerSpec("Resizing", settings), [image], shape)


@HANDLERS.handles("ResizeBicubic", "ResizeArea", "ScaleAndTranslate")
def _resize_by_a_kernel(op: TracedOp, x: IrValue, size: IrValue, *placement: IrValue) -> IrValue:
    """Resizes with one matrix product for each axis. `placement` is any (scale, translation).

    Keras's backends differ in these methods, so its layer serves only where a size is free.
    """
    image = ir.cast(x, "float32")
    height, width = ir.dims.fixed(ir.sizes_in(size))
    if placement:
        _scale, translation = placement
        if not ir.is_zero(translation):
            raise UnsupportedError("it shifts the image")
    old_height_and_width = image.shape[1:3]
    if not ir.dims.is_fixed(old_height_and_width):
        return _resizing_layer(op, image, height, width)
    for axis, new_size in (1, height), (2, width):
        (old_size,) = ir.dims.fixed([image.shape[axis]])
        matrix = _resizing_matrix(op, old_size, new_size)
        resized = ir.matmul(ir.move_axis(image, axis, -1), x.graph.constant(matrix.T))
        image = ir.move_axis(resized, -1, axis)
    return image


@HANDLERS.handles("ExtractImagePatches")
def _patches(op: TracedOp, x: IrValue) -> IrValue:
    sizes = _spatial_attribute(op, "ksizes", x)
    strides = _spatial_attribute(op, "strides", x)
    rates = _spatial_attribute(op, "rates", x)
    padding = op.attributes["padding"]
    counts = ir.Window(tuple(sizes), tuple(strides), tuple(rates)).output_sizes(x, padding.lower())
    patch_height, patch_width = sizes
    batch, channels = x.shape[0], x.shape[3]
    shape = (batch, *counts, patch_height * patch_width * channels)  # Each patch is flattened.
    options = {"sizes": sizes, "strides": strides, "rates": rates, "padding": padding}
    function = functools.partial(windows.extract_patches, **options)
    return ir.call(function, x, result=(shape, x.dtype))[0]


@HANDLERS.handles("LRN")
def _local_response_normalization(op: TracedOp, x: IrValue) -> IrValue:
    options = {key: op.attributes[key] for key in ("depth_radius", "bias", "alpha", "beta")}
    return ir.call(functools.partial(TENSORFLOW["lrn"], **options), x, result=(x.shape, x.dtype))[0]

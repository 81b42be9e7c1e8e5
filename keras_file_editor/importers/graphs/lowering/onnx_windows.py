"""ONNX's operators on images. Each stands between two transposes, which a pass then cancels."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import numpy as np

from ....model.trace import TracedOp
from ....ops.handlers import Handlers
from ....ops.sizes import UnsupportedError
from .. import ir
from ..ir import IrValue, dims
from .onnx_arguments import channels_first, channels_last, listed

HANDLERS = Handlers()
Widths = list[tuple[Any, Any]]
_GRIDS = {
    "half_pixel": "centres",
    "pytorch_half_pixel": "centres",
    "asymmetric": "origin",
    "align_corners": "corners",
}
_METHODS = {"nearest": "nearest", "linear": "bilinear", "bilinear": "bilinear", "cubic": "bicubic"}
_ROUNDINGS = {"round_prefer_floor": "down", "round_prefer_ceil": "up"}


def _window(op: TracedOp, sizes: Any) -> ir.Window:
    steps = (tuple(op.attributes.get(key) or [1] * len(sizes)) for key in ("strides", "dilations"))
    return ir.Window(dims.fixed(sizes), *steps)


def _widths(op: TracedOp, image: IrValue, window: ir.Window) -> Widths:
    automatic, count = op.attributes.get("auto_pad", "NOTSET"), len(window.sizes)
    if automatic.startswith("SAME"):
        pairs = window.same_padding(image)
        return pairs if automatic == "SAME_UPPER" else [(after, before) for before, after in pairs]
    pads = op.attributes.get("pads") or [0] * 2 * count
    return list(zip(pads[:count], pads[count:]))


def _as_keras_has_it(kernel: IrValue) -> IrValue:
    return ir.transpose(kernel, [*range(2, kernel.rank), 1, 0])


@HANDLERS.handles("Conv")
def convolution(op: TracedOp, x: IrValue, kernel: IrValue, bias: IrValue | None = None) -> IrValue:
    image, window = channels_last(x), _window(op, kernel.shape[2:])
    groups, kernel = op.attributes.get("group", 1), _as_keras_has_it(kernel)
    image = ir.reshape(image, (*image.shape[:-1], kernel.shape[-2] * groups))
    is_depthwise = groups > 1 and kernel.shape[-2] == 1 and x.rank < 5
    if is_depthwise:
        kernel = ir.reshape(kernel, (*window.sizes, groups, -1))
    # Keras takes no stride beside a dilation, and TensorFlow no unequal strides in a depthwise one.
    is_unequal = is_depthwise and len(set(window.strides)) > 1
    steps_afterwards = is_unequal or (max(window.strides) > 1 and max(window.rates) > 1)
    strides, padding = [1] * len(window.sizes) if steps_afterwards else window.strides, "same"
    if op.attributes.get("auto_pad") != "SAME_UPPER" or steps_afterwards:
        image, padding = ir.pad_sides(image, _widths(op, image, window)), "valid"
    result = ir.conv(image, kernel, strides, window.rates, padding, is_depthwise=is_depthwise)
    result = ir.add(result, bias) if bias else result
    if steps_afterwards:
        result = ir.getitem(result, [slice(None, None, step) for step in (1, *window.strides)])
    return channels_first(result)


@HANDLERS.handles("ConvTranspose")
def _transposed_convolution(
    op: TracedOp, x: IrValue, kernel: IrValue, bias: IrValue | None = None
) -> IrValue:
    """`pads` are cut off the full result, unless `output_shape` or `auto_pad` give its size."""
    image, window = channels_last(x), _window(op, kernel.shape[2:])
    automatic, groups = op.attributes.get("auto_pad", "NOTSET"), op.attributes.get("group", 1)
    extras = op.attributes.get("output_padding") or [0] * len(window.sizes)
    wanted = op.attributes.get("output_shape", [])[-len(window.sizes) :]
    if automatic.startswith("SAME") and not wanted:
        wanted = [size * stride for size, stride in zip(image.shape[1:], window.strides)]
    crops = []
    for axis, (before, after) in enumerate(_widths(op, image, window)):
        if wanted:
            full = (image.shape[axis + 1] - 1) * window.strides[axis] + window.spans[axis] + 1
            total = full + extras[axis] - wanted[axis]
            cut = dims.maximum(total, 0)
            before = cut // 2 if automatic == "SAME_UPPER" else cut - cut // 2
            after = total - before
        crops.append((before, after - extras[axis]))
    # Keras has no groups here, so each gets a layer of its own.
    sizes = [kernel.shape[0] // groups] * groups
    parts = (
        ir.conv_transpose(part, _as_keras_has_it(weights), window.strides, window.rates, crops)
        for part, weights in zip(ir.split(image, sizes, -1), ir.split(kernel, sizes, 0))
    )
    result = ir.concatenate(*parts, axis=-1)
    return channels_first(ir.add(result, bias) if bias else result)


def _rounded_up(image: IrValue, window: ir.Window, widths: Widths) -> Widths:
    """`ceil_mode` pads the end for one more window, unless that would hold nothing but padding."""
    wider = []
    for size, span, stride, (before, after) in zip(
        image.shape[1:], window.spans, window.strides, widths
    ):
        most = max(after, min(after + stride - 1, span))
        unused = (size + before + most - span - 1) % stride
        wider.append((before, max(after, most - unused) if isinstance(unused, int) else most))
    return wider


@HANDLERS.handles("MaxPool", "AveragePool")
def _pool(op: TracedOp, x: IrValue) -> IrValue:
    """A maximum pads with the lowest number. An average may count its padding, or leave it out."""
    image, window = channels_last(x), _window(op, op.attributes["kernel_shape"])
    if max(window.rates) > 1:
        raise UnsupportedError("Keras has no pooling with a dilation")

    def pooled(tensor: IrValue, padding: str = "valid") -> IrValue:
        return ir.pool(op.type.removesuffix("Pool"), tensor, window.sizes, window.strides, padding)

    widths = _widths(op, image, window)
    is_automatic = op.attributes.get("auto_pad", "NOTSET").startswith("SAME")
    rounds_up = op.attributes.get("ceil_mode") and not is_automatic
    wider = _rounded_up(image, window, widths) if rounds_up else widths
    if op.type == "MaxPool":
        if op.attributes.get("auto_pad") == "SAME_UPPER":
            return channels_first(pooled(image, "same"))
        return channels_first(pooled(ir.pad_for_maximum(image, wider)))
    counted = widths if op.attributes.get("count_include_pad") else [(0, 0)] * len(widths)
    result = pooled(ir.pad_sides(image, wider))
    if counted == wider:
        return channels_first(result)
    is_even = all(before == after for before, after in wider)
    if not any(map(any, counted)) and is_even and wider == window.same_padding(image):
        return channels_first(pooled(image, "same"))
    # Divide by the share of each window that counts.
    ones = ir.full(x.graph, (1, *image.shape[1:-1], 1), 1, x.dtype)
    rest = [(a - c, b - d) for (a, b), (c, d) in zip(wider, counted)]
    shares = pooled(ir.pad_sides(ir.pad_sides(ones, counted, 1), rest))
    return channels_first(ir.divide(result, shares))


@HANDLERS.handles("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(op: TracedOp, x: IrValue) -> IrValue:
    return ir.reduce("max" if op.type == "GlobalMaxPool" else "mean", x, range(2, x.rank))


@HANDLERS.handles("DepthToSpace")
def _depth_to_space(op: TracedOp, x: IrValue) -> IrValue:
    """PyTorch's `PixelShuffle` is the mode CRD, in which a pixel's channels lie apart."""
    image, block = channels_last(x), op.attributes["blocksize"]
    if op.attributes.get("mode") == "CRD":
        order = np.arange(*dims.fixed(image.shape[-1:])).reshape(-1, block * block).T.ravel()
        image = ir.take(image, x.graph.constant(order, "int32"), -1)
    return channels_first(ir.depth_to_space(image, block))


@HANDLERS.handles("SpaceToDepth")
def _space_to_depth(op: TracedOp, x: IrValue) -> IrValue:
    if op.attributes.get("mode") == "CRD":
        raise UnsupportedError("it has the mode CRD")
    return channels_first(ir.space_to_depth(channels_last(x), op.attributes["blocksize"]))


def _sampling(op: TracedOp) -> ir.Sampling:
    """How a Resize or an Upsample finds each new pixel among the old ones."""
    attributes, method = op.attributes, _METHODS[op.attributes.get("mode", "nearest")]
    if op.type == "Upsample" or attributes["opset"] < 11:
        return ir.Sampling(method, "origin")
    if attributes.get("antialias") or (attributes.get("exclude_outside") and method == "bicubic"):
        raise UnsupportedError("it has `antialias` or `exclude_outside`")
    if attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnsupportedError("it keeps the aspect ratio")
    grid = attributes.get("coordinate_transformation_mode", "half_pixel")
    rounding = attributes.get("nearest_mode", "round_prefer_floor")
    if (grid, rounding, method) == ("tf_half_pixel_for_nn", "floor", "nearest"):
        # It takes the pixel `floor((i + 0.5) / scale)`. The grid "centres" is 0.5 lower, so
        # rounding that to the nearest pixel, with a tie going up, gives the same one.
        return ir.Sampling(method, "centres", "up")
    sharpness = attributes.get("cubic_coeff_a", -0.75)
    return ir.Sampling(
        method, _GRIDS.get(grid, grid), _ROUNDINGS.get(rounding, rounding), sharpness
    )


@HANDLERS.handles("Resize", "Upsample")
def _resize(op: TracedOp, x: IrValue, *given: IrValue | None) -> IrValue:
    """From opset 11 on, a region comes before the scales, and the sizes after them."""
    has_region = op.type == "Resize" and op.attributes["opset"] >= 11
    factors, sizes = [*given[has_region:], None, None][:2]
    shape: list[Any] = list(x.shape)
    scales: list[float | None] = [None] * x.rank
    for place, axis in enumerate(op.attributes.get("axes") or range(x.rank)):
        if sizes and sizes.array.size:
            shape[axis] = listed(op, "sizes", sizes)[place]
        else:
            scale = float((factors.array if factors else op.attributes["scales"])[place])
            fraction = Fraction(scale).limit_denominator(10_000)
            shape[axis] = shape[axis] * fraction.numerator // fraction.denominator
            scales[axis] = scale
    is_pytorchs = op.attributes.get("coordinate_transformation_mode") == "pytorch_half_pixel"
    if is_pytorchs and any(new == 1 and old != 1 for old, new in zip(x.shape, shape)):
        raise UnsupportedError("it resizes to a single pixel")
    # tf2onnx may leave the channels last. Then the first spatial axis is among those that change.
    has_channels_first = x.rank > 2 and shape[1] == x.shape[1]
    axes = [0, *range(2, x.rank), 1] if has_channels_first else list(range(x.rank))
    resized = ir.resize(
        ir.transpose(x, axes),
        tuple(shape[axis] for axis in axes),
        _sampling(op),
        [scales[axis] for axis in axes],
    )
    return ir.transpose(resized, ir.inverse(axes))

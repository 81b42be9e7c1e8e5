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
from .onnx_arguments import channels_first, channels_last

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
    ones = [1] * len(sizes)
    strides = op.attributes.get("strides") or ones
    rates = op.attributes.get("dilations") or ones
    return ir.Window(dims.fixed(sizes), tuple(strides), tuple(rates))


def _widths(op: TracedOp, image: IrValue, window: ir.Window) -> Widths:
    """The (before, after) that the operator pads each spatial axis by."""
    auto_pad = op.attributes.get("auto_pad", "NOTSET")
    if auto_pad.startswith("SAME"):
        # SAME_UPPER puts an odd pixel at the end, as Keras does. SAME_LOWER puts it in front.
        pairs = window.same_padding(image)
        return pairs if auto_pad == "SAME_UPPER" else [(after, before) for before, after in pairs]
    rank = len(window.sizes)
    # `pads` has every axis's `before`, and then every axis's `after`.
    pads = op.attributes.get("pads") or [0] * (2 * rank)
    return list(zip(pads[:rank], pads[rank:]))


def _as_keras_has_it(kernel: IrValue) -> IrValue:
    """Transposes a kernel from (outputs, inputs, *sizes) to (*sizes, inputs, outputs)."""
    return ir.transpose(kernel, [*range(2, kernel.rank), 1, 0])


@HANDLERS.handles("Conv")
def convolution(op: TracedOp, x: IrValue, kernel: IrValue, bias: IrValue | None = None) -> IrValue:
    """With one input channel for each group, a 1D or 2D convolution becomes a depthwise one."""
    image = channels_last(x)
    window = _window(op, sizes=kernel.shape[2:])  # ONNX's kernel is (outputs, inputs, *sizes).
    kernel = _as_keras_has_it(kernel)
    groups, inputs_per_group = op.attributes.get("group", 1), kernel.shape[-2]
    # The file may leave the number of channels free. The kernel fixes it.
    image = ir.reshape(image, (*image.shape[:-1], inputs_per_group * groups))
    spatial_rank = x.rank - 2
    is_depthwise = groups > 1 and inputs_per_group == 1 and spatial_rank <= 2
    if is_depthwise:  # Such a kernel is (*sizes, channels, outputs for each channel).
        kernel = ir.reshape(kernel, (*window.sizes, groups, -1))

    # Keras takes no stride beside a dilation, and TensorFlow no unequal strides in a depthwise one.
    # Such a convolution runs with strides of 1, and a slice then skips the pixels in between.
    is_unequal = is_depthwise and len(set(window.strides)) > 1
    strides_by_slicing = is_unequal or (max(window.strides) > 1 and max(window.rates) > 1)
    strides = (1,) * len(window.sizes) if strides_by_slicing else window.strides
    if op.attributes.get("auto_pad") == "SAME_UPPER" and not strides_by_slicing:
        padding = "same"
    else:
        padding = "valid"
        image = ir.pad_sides(image, _widths(op, image, window))

    result = ir.conv(image, kernel, strides, window.rates, padding, is_depthwise=is_depthwise)
    if bias:
        result = ir.add(result, bias)
    if strides_by_slicing:
        every_sample = slice(None, None, 1)
        strided = [slice(None, None, stride) for stride in window.strides]
        result = ir.getitem(result, [every_sample, *strided])
    return channels_first(result)


def _crops(op: TracedOp, image: IrValue, window: ir.Window) -> Widths:
    """How much a ConvTranspose cuts off each side of its full result.

    That is `pads`, unless `output_shape` or `auto_pad` give the size of the result.
    """
    auto_pad = op.attributes.get("auto_pad", "NOTSET")
    output_padding = op.attributes.get("output_padding") or [0] * len(window.sizes)
    # Some files have the batch and the channels in front of the spatial sizes.
    output_sizes = op.attributes.get("output_shape", [])[-len(window.sizes) :]
    if auto_pad.startswith("SAME") and not output_sizes:
        output_sizes = [size * stride for size, stride in zip(image.shape[1:], window.strides)]
    crops = []
    for axis, (before, after) in enumerate(_widths(op, image, window)):
        if output_sizes:
            input_size = image.shape[axis + 1]  # The batch comes before the spatial axes.
            full_size = (input_size - 1) * window.strides[axis] + window.spans[axis] + 1
            excess = full_size + output_padding[axis] - output_sizes[axis]
            cut = dims.maximum(excess, 0)
            # An odd pixel is cut off the end for SAME_UPPER, and otherwise off the front.
            before = cut // 2 if auto_pad == "SAME_UPPER" else cut - cut // 2
            after = excess - before
        crops.append((before, after - output_padding[axis]))
    return crops


@HANDLERS.handles("ConvTranspose")
def _transposed_convolution(
    op: TracedOp, x: IrValue, kernel: IrValue, bias: IrValue | None = None
) -> IrValue:
    """Keras's transposed convolutions have no groups, so each group gets a layer of its own."""
    # ONNX's kernel is (inputs, outputs for each group, *sizes).
    image, window = channels_last(x), _window(op, sizes=kernel.shape[2:])
    crops = _crops(op, image, window)
    groups = op.attributes.get("group", 1)
    group_sizes = [kernel.shape[0] // groups] * groups
    images, kernels = ir.split(image, group_sizes, axis=-1), ir.split(kernel, group_sizes, axis=0)
    biases: list[Any] = [None] * groups
    if bias:
        biases = ir.split(bias, [kernel.shape[1]] * groups, axis=0)
    results = [
        ir.conv_transpose(part, _as_keras_has_it(weights), window.strides, window.rates, crops, own)
        for part, weights, own in zip(images, kernels, biases)
    ]
    return channels_first(ir.concatenate(*results, axis=-1))


def _rounded_up(image: IrValue, window: ir.Window, widths: Widths) -> Widths:
    """The widths for `ceil_mode`, which pads each end for one more window.

    It adds no window that would hold nothing but padding.
    """
    wider = []
    per_axis = zip(image.shape[1:], window.spans, window.strides, widths)
    for size, span, stride, (before, after) in per_axis:
        # `stride - 1` more completes any last window. Past `span`, a window could be all padding.
        most_after = max(after, min(after + stride - 1, span))
        past_last_window = (size + before + most_after - span - 1) % stride
        if isinstance(past_last_window, int):  # The size is fixed, so drop what no window reads.
            wider.append((before, max(after, most_after - past_last_window)))
        else:
            wider.append((before, most_after))
    return wider


def _max_pool(op: TracedOp, image: IrValue, window: ir.Window, widths: Widths) -> IrValue:
    if op.attributes.get("auto_pad") == "SAME_UPPER":
        return ir.pool("Max", image, window.sizes, window.strides, "same")
    return ir.pool("Max", ir.pad_for_maximum(image, widths), window.sizes, window.strides, "valid")


def _average_pool(image: IrValue, window: ir.Window, widths: Widths, counted: Widths) -> IrValue:
    """Pools the image padded by `widths`. Of that padding, only `counted` enters the averages."""

    def average(tensor: IrValue, padding: str = "valid") -> IrValue:
        return ir.pool("Average", tensor, window.sizes, window.strides, padding)

    with_all_padding = average(ir.pad_sides(image, widths))
    if counted == widths:
        return with_all_padding
    counts_no_padding = all(pair == (0, 0) for pair in counted)
    is_symmetric = all(before == after for before, after in widths)
    if counts_no_padding and is_symmetric and widths == window.same_padding(image):
        return average(image, "same")  # Keras leaves its own padding out of an average.
    # Divide by the share of each window that counts: pool ones where it does, and zeros elsewhere.
    ones = ir.full(image.graph, (1, *image.shape[1:-1], 1), 1, image.dtype)
    uncounted = [
        (before - counted_before, after - counted_after)
        for (before, after), (counted_before, counted_after) in zip(widths, counted)
    ]
    shares = average(ir.pad_sides(ir.pad_sides(ones, counted, value=1), uncounted))
    return ir.divide(with_all_padding, shares)


@HANDLERS.handles("MaxPool", "AveragePool")
def _pool(op: TracedOp, x: IrValue) -> IrValue:
    image, window = channels_last(x), _window(op, op.attributes["kernel_shape"])
    if max(window.rates) > 1:
        raise UnsupportedError("Keras has no pooling with a dilation")
    declared = _widths(op, image, window)
    is_automatic = op.attributes.get("auto_pad", "NOTSET").startswith("SAME")
    rounds_up = op.attributes.get("ceil_mode") and not is_automatic
    widths = _rounded_up(image, window, declared) if rounds_up else declared
    if op.type == "MaxPool":
        return channels_first(_max_pool(op, image, window, widths))
    # An average may count the declared padding, but never what `ceil_mode` adds.
    counted = declared if op.attributes.get("count_include_pad") else [(0, 0)] * len(declared)
    return channels_first(_average_pool(image, window, widths, counted))


@HANDLERS.handles("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(op: TracedOp, x: IrValue) -> IrValue:
    spatial_axes = range(2, x.rank)  # After the batch and the channels.
    return ir.reduce("max" if op.type == "GlobalMaxPool" else "mean", x, spatial_axes)


@HANDLERS.handles("DepthToSpace")
def _depth_to_space(op: TracedOp, x: IrValue) -> IrValue:
    """In the mode CRD, which is PyTorch's `PixelShuffle`, the channels are reordered first.

    CRD has them as (channel, row, column) of a block, and TensorFlow as (row, column, channel).
    """
    image, block = channels_last(x), op.attributes["blocksize"]
    if op.attributes.get("mode") == "CRD":
        (channels,) = dims.fixed(image.shape[-1:])
        # For 8 channels and a block of 2, this is [0, 4, 1, 5, 2, 6, 3, 7].
        order = np.arange(channels).reshape(-1, block * block).T.ravel()
        image = ir.take(image, x.graph.constant(order, "int32"), axis=-1)
    return channels_first(ir.depth_to_space(image, block))


@HANDLERS.handles("SpaceToDepth")
def _space_to_depth(op: TracedOp, x: IrValue) -> IrValue:
    if op.attributes.get("mode") == "CRD":
        raise UnsupportedError("it has the mode CRD")
    return channels_first(ir.space_to_depth(channels_last(x), op.attributes["blocksize"]))


def _sampling(op: TracedOp) -> ir.Sampling:
    """How a Resize or an Upsample finds each new pixel among the old ones."""
    attributes, method = op.attributes, _METHODS[op.attributes.get("mode", "nearest")]
    if op.type == "Upsample" or attributes["opset"] < 11:  # These have no other attributes.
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
        method,
        _GRIDS.get(grid, grid),
        _ROUNDINGS.get(rounding, rounding),
        sharpness,
        one_pixel_is_the_first=grid == "pytorch_half_pixel",
    )


def _resized_shape(
    op: TracedOp, x: IrValue, given_scales: IrValue | None, given_sizes: IrValue | None
) -> tuple[list[Any], list[float | None]]:
    """Returns (the new shape, each axis's scale). A scale is None unless it decided that size."""
    shape: list[Any] = list(x.shape)
    scales: list[float | None] = [None] * x.rank
    for place, axis in enumerate(op.attributes.get("axes") or range(x.rank)):
        if given_sizes and given_sizes.array.size:  # An empty tensor stands for a missing input.
            shape[axis] = ir.sizes_in(given_sizes)[place]
        else:
            all_scales = given_scales.array if given_scales else op.attributes["scales"]
            scale = float(all_scales[place])
            fraction = Fraction(scale).limit_denominator(10_000)  # A free size takes no floats.
            shape[axis] = shape[axis] * fraction.numerator // fraction.denominator
            scales[axis] = scale
    return shape, scales


def _has_a_free_ratio(old: dims.Dim, new: dims.Dim) -> bool:
    factor = new // old
    is_whole = isinstance(factor, int) and factor * old == new
    return not is_whole and not dims.is_fixed((old, new))


@HANDLERS.handles("Resize", "Upsample")
def _resize(op: TracedOp, x: IrValue, *others: IrValue | None) -> IrValue:
    """`others` is (scales,), or from opset 11 on (region, scales, sizes). Any may be missing."""
    if op.type == "Resize" and op.attributes["opset"] >= 11:
        others = others[1:]  # The region only matters for a grid that is not supported.
    given_scales, given_sizes = [*others, None, None][:2]
    shape, scales = _resized_shape(op, x, given_scales, given_sizes)
    if _sampling(op).method == "nearest" and not op.attributes.get("is_of_a_module"):
        pairs = zip(x.shape, shape, scales)
        if any(not scale and _has_a_free_ratio(old, new) for old, new, scale in pairs):
            x.graph.notes.append(
                "Where a resize finds a position just between two pixels, the model rounds as "
                "PyTorch does. At some sizes, onnxruntime takes the other pixel."
            )
    # tf2onnx may leave the channels last. Axis 1 is then the height, and so changes its size.
    has_channels_first = x.rank > 2 and shape[1] == x.shape[1]
    # This order of the axes has the channels last, as `ir.resize` needs them.
    axes = [0, *range(2, x.rank), 1] if has_channels_first else list(range(x.rank))
    resized = ir.resize(
        ir.transpose(x, axes),
        tuple(shape[axis] for axis in axes),
        _sampling(op),
        [scales[axis] for axis in axes],
    )
    return ir.transpose(resized, ir.inverse(axes))

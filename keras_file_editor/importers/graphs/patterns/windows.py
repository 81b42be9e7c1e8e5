"""What stands around a convolution or a pooling, and is one of its settings in Keras.

conv(pad(x), "valid")                       padding="same" or "causal", where that is the same
reshape(conv(reshape(x)))                   a Conv1D, which was given a height of 1
batch_to_space(conv(space_to_batch(x)))     a dilation_rate
mean(x, axes=(1, 2))                        GlobalAveragePooling2D
"""

from __future__ import annotations

import numpy as np

from .. import ir
from ..ir import IrValue, dims
from ..rules import again, has_one_use, require, require_input, rule

_NEVER_NEGATIVE = ("relu", "relu6", "sigmoid", "abs", "square")
_AS_MINUS_INFINITY = -1e4


def _again_with(
    y: IrValue, x: IrValue, window: ir.Window, padding: str, spec: ir.LayerSpec | None = None
) -> IrValue:
    """The convolution or pooling that made `y`, on `x` and with this window and padding."""
    return ir.sliding(y.op, spec or y["layer"], x, window, padding, y.shape[-1])


@rule("conv", "pool")
def padding_as_a_setting(y: IrValue) -> IrValue:
    """A pad before a "valid" window becomes its `padding`, if Keras would pad just the same."""
    padded, spec, window = require_input(y, "pad"), y["layer"], ir.window_of(y)
    require(spec.settings["padding"] == "valid" and padded["mode"] == "constant", "it pads more")
    if y.op == "conv":
        require(padded["value"] == 0, "it does not pad with zeros")
    else:  # "same" leaves the padding out of an average, which zeros do not.
        require(
            spec.class_name.startswith("Max") and padded["value"] < _AS_MINUS_INFINITY,
            "its padding counts",
        )
    x, (batch, *widths, channels) = padded.inputs[0], padded["widths"]
    require(batch == channels == (0, 0), "it pads the batch or the channels")
    if widths == window.same_padding(x):
        return _again_with(y, x, window, "same")
    # "causal" pads only in front, by as far as the window reaches.
    is_causal = widths == [(window.spans[0], 0)] and spec.class_name == "Conv1D"
    require(is_causal, "Keras has no name for this padding")
    return _again_with(y, x, window, "causal")


@rule("pad")
def zeros_before_a_maximum(y: IrValue) -> IrValue:
    """Before a max pooling, pads with 0 in place of minus infinity, which a ZeroPadding can do.

    The maximum is the same if the input is never negative, as after a ReLU.
    """
    is_never_negative = y.inputs[0].op in _NEVER_NEGATIVE
    require(y["value"] < _AS_MINUS_INFINITY and is_never_negative, "a zero might be the largest")
    require(y["widths"][0] == y["widths"][-1] == (0, 0), "it pads the batch or the channels")
    for node in y.uses:
        is_a_maximum = node.op == "pool" and "Max" in node.attributes["layer"].class_name
        require(is_a_maximum, "more than a max pooling uses it")
        reach = min(ir.window_of(node.outputs[0]).spans)  # A window of 3 reaches 2 further.
        widest_padding = max(map(max, y["widths"]))
        require(widest_padding <= reach, "a window may hold nothing but padding")
    return again(y, y.inputs, value=0)


def _is_reshaped_next(y: IrValue) -> bool:
    """Whether only reshapes use `y`, directly or after elementwise steps such as an activation."""
    while has_one_use(y) and y.uses[0].op in ir.ELEMENTWISE_OPS:
        y = y.uses[0].outputs[0]
    return all(node.op == "reshape" for node in y.uses)


@rule("conv", "conv_by_tensor", "pool")
def without_height(y: IrValue) -> IrValue:
    """A 2D window on a sequence that was given an axis of size 1 is a 1D window."""
    x, window = y.inputs[0], ir.window_of(y)
    expanded = x.inputs[0] if x.op == "transpose" else x
    require(x.rank == 4 and expanded.op == "reshape", "its input was given no axis")
    batch, height, width, channels = x.shape
    # The reshape's input shows a sequence by its three axes, unless an earlier reshape was merged
    # into it. Then a sequence shows in that the result is reshaped again.
    is_a_sequence = expanded.inputs[0].rank == 3 or (width != 1 and _is_reshaped_next(y))
    require(is_a_sequence, "it is no sequence")
    # The window's axis 0 is the height, and 1 the width. One of them goes, and the other is kept.
    sides = height, width
    unit_axes = [axis for axis in (0, 1) if sides[axis] == window.sizes[axis] == 1]
    require(unit_axes, "it has a height")
    dropped = unit_axes[0]
    kept = 1 - dropped
    sequence = ir.reshape(x, (batch, sides[kept], channels))
    window_1d = ir.Window((window.sizes[kept],), (window.strides[kept],), (window.rates[kept],))
    if y.op == "conv_by_tensor":
        _, computed_kernel = y.inputs
        result = ir.conv(
            sequence,
            ir.squeeze(computed_kernel, [dropped]),
            window_1d.strides,
            window_1d.rates,
            y["padding"],
            is_depthwise=y["is_depthwise"],
        )
        return ir.reshape(result, y.shape)
    spec = y["layer"]
    if y.op == "conv":
        kernel = spec.weights["kernel"]
        shape = kernel.tensor.shape  # (height, width, inputs, outputs)
        spec = spec.changed({"kernel": ir.reshaped_weight(kernel, shape[kept], *shape[2:])})
    return ir.reshape(_again_with(y, sequence, window_1d, spec.settings["padding"], spec), y.shape)


@rule("batch_to_space")
def dilation(y: IrValue) -> IrValue:
    """`batch_to_space(conv(space_to_batch(x)))` becomes one convolution with a dilation rate.

    TensorFlow pads the end up to a multiple of the rate, and crops that off again. So the true
    padding is what the first operation pads, less what the last one crops.
    """
    conv = require_input(y, "conv", "conv_by_tensor")
    spread, window = require_input(conv, "space_to_batch"), ir.window_of(conv)
    require(spread["rates"] == y["rates"] and len(y["rates"]) == len(window.sizes), "rates differ")
    require({*window.strides, *window.rates} == {1} and has_one_use(conv), "it has a stride")
    settings = conv["layer"].settings if conv.op == "conv" else conv.node.attributes
    require(settings["padding"] == "valid", "it pads the moved pixels")
    widths = [
        (pad_before - crop_before, pad_after - crop_after)
        for (pad_before, pad_after), (crop_before, crop_after) in zip(spread["widths"], y["widths"])
    ]
    require(dims.is_fixed(width for pair in widths for width in pair), "its padding is not fixed")
    x = ir.pad_sides(spread.inputs[0], widths)
    if conv.op == "conv_by_tensor":
        kernel, is_depthwise = conv.inputs[1], conv["is_depthwise"]
        return ir.conv(x, kernel, window.strides, y["rates"], "valid", is_depthwise=is_depthwise)
    return _again_with(conv, x, window._replace(rates=y["rates"]), "valid")


@rule("mean", "max")
def global_pooling(y: IrValue) -> IrValue:
    """A mean or a maximum over all axes between the batch and the channels is a global pooling."""
    x = y.inputs[0]
    require(x.is_float and 3 <= x.rank <= 5, "it is no sequence and no image")
    require(y["axes"] == tuple(range(1, x.rank - 1)), "it reduces other axes")
    kind = "Average" if y.op == "mean" else "Max"
    spatial_rank = x.rank - 2
    class_name = f"Global{kind}Pooling{spatial_rank}D"
    return ir.layer(
        "global_pool", ir.LayerSpec(class_name, {"keepdims": y["keepdims"]}), [x], y.shape
    )


@rule("conv")
def separable(y: IrValue) -> IrValue:
    """A depthwise convolution, and then one with a window of 1, become a SeparableConv."""
    x = require_input(y, "conv")
    depthwise, pointwise, window = x["layer"], y["layer"], ir.window_of(y)
    require(depthwise.class_name.startswith("Depthwise") and has_one_use(x), "it is none")
    is_plain = pointwise.class_name.startswith("Conv") and pointwise.settings["groups"] == 1
    require(is_plain and {*window.sizes, *window.strides} == {1}, "the second has a window")
    bias = depthwise.weights.get("bias")  # TFLite gives every convolution one.
    adds_nothing = bias is None or (bias.is_constant and not np.any(bias.tensor))
    require(
        adds_nothing and not depthwise.settings.get("activation"), "something lies between the two"
    )
    depthwise_kernel, pointwise_kernel = depthwise.weights["kernel"], pointwise.weights["kernel"]
    require(depthwise_kernel.trains == pointwise_kernel.trains, "only one trains")
    weights = {"depthwise_kernel": depthwise_kernel, "pointwise_kernel": pointwise_kernel}
    if "bias" in pointwise.weights:
        weights["bias"] = pointwise.weights["bias"]
    settings = {key: pointwise.settings.get(key) for key in ("filters", "use_bias", "activation")}
    class_name = depthwise.class_name.replace("Depthwise", "Separable")
    spec = ir.LayerSpec(class_name, {**depthwise.settings, **settings}, weights, pointwise.name)
    return ir.layer("separable_conv", spec, x.inputs, y.shape)


def _offsets_first(spatial_rank: int, other_rank: int) -> list[int]:
    """The order of axes that moves each pixel's offset in its block ahead of the batch.

    For an image, (batch, rows, row offset, columns, column offset, channels) becomes
    (row offset, column offset, batch, rows, columns, channels).
    """
    end = 1 + 2 * spatial_rank  # The batch, then a block axis and an offset axis for each side.
    offset_axes, block_axes = range(2, end, 2), range(1, end, 2)
    return [*offset_axes, 0, *block_axes, *range(end, end + other_rank)]


def _space_to_batch(y: IrValue) -> IrValue:
    """Pads, splits each side into (blocks, offsets), and moves the offsets into the batch."""
    x, rates = y.inputs[0], y["rates"]
    rest = x.shape[1 + len(rates) :]  # What follows the batch and the sides, such as the channels.
    padded = ir.pad(x, [(0, 0), *y["widths"], *[(0, 0)] * len(rest)])
    # For an image: (rows, row rate, columns, column rate), with the rows and columns of `y`.
    blocks_and_offsets = [size for pair in zip(y.shape[1:], rates) for size in pair]
    split = ir.reshape(padded, (padded.shape[0], *blocks_and_offsets, *rest))
    return ir.reshape(ir.transpose(split, _offsets_first(len(rates), len(rest))), y.shape)


def _batch_to_space(y: IrValue) -> IrValue:
    """Takes the offsets out of the batch, joins each with its side, and crops by `widths`."""
    x, rates = y.inputs[0], y["rates"]
    batch = y.shape[0]
    rest = x.shape[1 + len(rates) :]  # What follows the batch and the sides, such as the channels.
    split = ir.reshape(x, (*rates, batch, *x.shape[1:]))
    interleaved = ir.transpose(split, ir.inverse(_offsets_first(len(rates), len(rest))))
    full_sizes = [size * rate for size, rate in zip(x.shape[1:], rates)]
    crops = [slice(before, before + size) for (before, _), size in zip(y["widths"], y.shape[1:])]
    uncropped = ir.reshape(interleaved, (batch, *full_sizes, *rest))
    return ir.getitem(uncropped, [slice(None), *crops])


@rule("space_to_batch", "batch_to_space")
def pixels_moved_by_reshapes(y: IrValue) -> IrValue:
    """Writes either operation as reshapes and a transpose, where it is no part of a dilation.

    The large batch has each offset's samples together.
    """
    return _space_to_batch(y) if y.op == "space_to_batch" else _batch_to_space(y)


RULES = (padding_as_a_setting, without_height, dilation)

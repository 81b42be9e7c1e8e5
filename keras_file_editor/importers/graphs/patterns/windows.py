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
from ..rules import again, has_one_use, operand, require, rule

_NEVER_NEGATIVE = ("relu", "relu6", "sigmoid", "abs", "square")
_AS_MINUS_INFINITY = -1e4


def _again_with(
    y: IrValue, x: IrValue, window: ir.Window, padding: str, spec: ir.LayerSpec | None = None
) -> IrValue:
    return ir.sliding(y.op, spec or y["layer"], x, window, padding, y.shape[-1])


@rule("conv", "pool")
def padding_as_a_setting(y: IrValue) -> IrValue:
    """A pad before a "valid" window becomes its `padding`, if Keras would pad just the same."""
    padded, spec, window = operand(y, "pad"), y["layer"], ir.window_of(y)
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
        reach = min(ir.window_of(node.outputs[0]).spans)
        require(max(map(max, y["widths"])) <= reach, "a window may hold nothing but padding")
    return again(y, y.inputs, value=0)


def _is_reshaped_next(y: IrValue) -> bool:
    while has_one_use(y) and y.uses[0].op in ir.ELEMENTWISE_OPS:
        y = y.uses[0].outputs[0]
    return all(node.op == "reshape" for node in y.uses)


@rule("conv", "conv_by_tensor", "pool")
def without_height(y: IrValue) -> IrValue:
    """A 2D window on a sequence that was given an axis of size 1 is a 1D window."""
    x, window = y.inputs[0], ir.window_of(y)
    made = x.inputs[0] if x.op == "transpose" else x
    require(x.rank == 4 and made.op == "reshape", "its input was given no axis")
    require(
        made.inputs[0].rank == 3 or (x.shape[2] != 1 and _is_reshaped_next(y)), "it is no sequence"
    )
    flat = [axis for axis in (0, 1) if x.shape[axis + 1] == window.sizes[axis] == 1]
    kept = 1 - require(flat, "it has a height")[0]
    sequence = ir.reshape(x, (x.shape[0], x.shape[kept + 1], x.shape[3]))
    narrow = ir.Window(*((values[kept],) for values in window))
    if y.op == "conv_by_tensor":
        tensor = ir.squeeze(y.inputs[1], [1 - kept])
        result = ir.conv(
            sequence,
            tensor,
            narrow.strides,
            narrow.rates,
            y["padding"],
            is_depthwise=y["is_depthwise"],
        )
        return ir.reshape(result, y.shape)
    spec = y["layer"]
    if y.op == "conv":
        kernel = spec.weights["kernel"]
        shape = kernel.tensor.shape
        spec = spec.changed({"kernel": ir.reshaped_weight(kernel, shape[kept], *shape[2:])})
    return ir.reshape(_again_with(y, sequence, narrow, spec.settings["padding"], spec), y.shape)


@rule("batch_to_space")
def dilation(y: IrValue) -> IrValue:
    """TensorFlow pads the end up to a multiple of the rate, and crops that off again."""
    conv = operand(y, "conv", "conv_by_tensor")
    spread, window = operand(conv, "space_to_batch"), ir.window_of(conv)
    require(spread["rates"] == y["rates"] and len(y["rates"]) == len(window.sizes), "rates differ")
    require({*window.strides, *window.rates} == {1} and has_one_use(conv), "it has a stride")
    settings = conv["layer"].settings if conv.op == "conv" else conv.node.attributes
    require(settings["padding"] == "valid", "it pads the moved pixels")
    widths = [(a - c, b - d) for (a, b), (c, d) in zip(spread["widths"], y["widths"])]
    require(dims.is_fixed(width for pair in widths for width in pair), "its padding is not fixed")
    x = ir.pad_sides(spread.inputs[0], widths)
    if conv.op == "conv_by_tensor":
        kernel, is_depthwise = conv.inputs[1], conv["is_depthwise"]
        return ir.conv(x, kernel, window.strides, y["rates"], "valid", is_depthwise=is_depthwise)
    return _again_with(conv, x, window._replace(rates=y["rates"]), "valid")


@rule("mean", "max")
def global_pooling(y: IrValue) -> IrValue:
    x = y.inputs[0]
    require(x.is_float and 3 <= x.rank <= 5, "it is no sequence and no image")
    require(y["axes"] == tuple(range(1, x.rank - 1)), "it reduces other axes")
    class_name = f"Global{'Average' if y.op == 'mean' else 'Max'}Pooling{x.rank - 2}D"
    return ir.layer(
        "global_pool", ir.LayerSpec(class_name, {"keepdims": y["keepdims"]}), [x], y.shape
    )


@rule("conv")
def separable(y: IrValue) -> IrValue:
    """A depthwise convolution that leads straight into one with a window of 1."""
    depthwise, pointwise = operand(y, "conv"), y["layer"]
    first, window = depthwise["layer"], ir.window_of(y)
    require(first.class_name.startswith("Depthwise") and has_one_use(depthwise), "it is none")
    is_plain = pointwise.class_name.startswith("Conv") and pointwise.settings["groups"] == 1
    require(is_plain and {*window.sizes, *window.strides} == {1}, "the second has a window")
    bias = first.weights.get("bias")  # TFLite gives every convolution one.
    is_idle = bias is None or (bias.is_constant and not np.any(bias.tensor))
    require(is_idle and not first.settings.get("activation"), "something lies between the two")
    require(first.weights["kernel"].trains == pointwise.weights["kernel"].trains, "only one trains")
    weights = {
        "depthwise_kernel": first.weights["kernel"],
        "pointwise_kernel": pointwise.weights["kernel"],
    }
    weights |= {role: each for role, each in pointwise.weights.items() if role == "bias"}
    settings = {key: pointwise.settings.get(key) for key in ("filters", "use_bias", "activation")}
    class_name = first.class_name.replace("Depthwise", "Separable")
    spec = ir.LayerSpec(class_name, {**first.settings, **settings}, weights, pointwise.name)
    return ir.layer("separable_conv", spec, depthwise.inputs, y.shape)


@rule("space_to_batch", "batch_to_space")
def pixels_moved_by_reshapes(y: IrValue) -> IrValue:
    """For one that is no part of a dilation. The batch has each offset's samples together."""
    x, rates, count = y.inputs[0], y["rates"], len(y["rates"])
    rest = x.shape[1 + count :]
    # (batch, rows, row offset, columns, column offset) <-> (both offsets, batch, rows, columns)
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2)]
    order += range(len(order), len(order) + len(rest))
    if y.op == "space_to_batch":
        x = ir.pad(x, [(0, 0), *y["widths"], *[(0, 0)] * len(rest)])
        sizes = [size for pair in zip(y.shape[1:], rates) for size in pair]
        return ir.reshape(ir.transpose(ir.reshape(x, (x.shape[0], *sizes, *rest)), order), y.shape)
    x = ir.transpose(ir.reshape(x, (*rates, y.shape[0], *x.shape[1:])), ir.inverse(order))
    whole = [size * rate for size, rate in zip(y.inputs[0].shape[1:], rates)]
    cuts = [slice(before, before + size) for (before, _), size in zip(y["widths"], y.shape[1:])]
    return ir.getitem(ir.reshape(x, (y.shape[0], *whole, *rest)), [slice(None), *cuts])


RULES = (padding_as_a_setting, without_height, dilation)

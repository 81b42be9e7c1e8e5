"""Keras operations as built-in layers, which is all that TensorFlow.js has."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...model.graph import Value
from ...ops.handlers import Handlers
from ...ops.saved_calls import SavedCall, as_json
from ...ops.sizes import UnsupportedError

OPERATIONS = Handlers()  # By the class of the operation.
_ARITHMETIC = ("Add", "Subtract", "Multiply", "Divide", "TrueDivide")
_ACTIVATIONS = {
    **{name: name.lower() for name in ("Relu", "Relu6", "Sigmoid", "Tanh", "Selu", "Mish")},
    **{name: name.lower() for name in ("Softplus", "Softsign", "Elu", "Gelu", "Softmax")},
    "Silu": "swish",
    "LogSoftmax": "log_softmax",
}


def _rescaled(call: SavedCall, x: Value, scale: Any = 1.0, offset: Any = 0.0) -> Value:
    settings = {
        "scale": as_json(scale),
        "offset": as_json(offset),
        "dtype": call.dtype(call.output),
    }
    return call.add_layer("Rescaling", x, **settings)


def is_rescaling(call: SavedCall) -> bool:
    """Whether it adds, subtracts, multiplies by or divides by a constant, and gives floats."""
    tensors = [each for each in call.args if isinstance(each, Value)]
    if call.kind not in _ARITHMETIC or len(call.args) != 2 or len(tensors) != 1:
        return False
    (x,) = tensors
    if "Divide" in call.kind:
        dividend, divisor = call.args
        if dividend is not x or not np.all(divisor):  # `2 / x` and `x / 0` have no scale.
            return False
    is_same_shape = call.shape(x) == call.shape(call.output)  # A constant may broadcast `x`.
    return is_same_shape and call.dtype(call.output) in ("float16", "float32", "float64")


def rescaling(call: SavedCall) -> Value:
    """Arithmetic between a tensor and a constant, as a `Rescaling` layer. See `is_rescaling`."""
    is_tensor_first = isinstance(call.args[0], Value)
    x, operand = call.args if is_tensor_first else call.args[::-1]
    constant = np.asarray(operand, "float64")
    if call.kind == "Add":
        return _rescaled(call, x, offset=constant)
    if call.kind == "Subtract" and is_tensor_first:
        return _rescaled(call, x, offset=-constant)
    if call.kind == "Subtract":
        return _rescaled(call, x, scale=-1.0, offset=constant)
    return _rescaled(call, x, scale=constant if call.kind == "Multiply" else 1 / constant)


def _bounded(call: SavedCall, x: Value, kind: str, bound: float) -> Value:
    """The "Maximum" or "Minimum" of a tensor and a number, as a merge with a tensor of that number.

    `relu(x - c) + c` would be shorter, but for `c = -1e9` it rounds all of `x` away.
    """
    unmasked = _rescaled(call, x)  # Unlike the operation, a merge layer would pass a mask on.
    if bound == (-math.inf if kind == "Maximum" else math.inf):
        return unmasked
    if not math.isfinite(bound):
        raise UnsupportedError("with this bound")
    # Taken from a tanh, the zeros are zeros even where `x` is infinite.
    finite = call.add_layer("Activation", unmasked, activation="tanh")
    return call.add_layer(kind, [unmasked, _rescaled(call, finite, scale=0.0, offset=bound)])


@OPERATIONS.handles(*_ARITHMETIC, "Maximum", "Minimum")
def _merge(call: SavedCall) -> Value:
    """Arithmetic, a maximum or a minimum, as a merge layer or a `Rescaling`."""
    if is_rescaling(call):
        return rescaling(call)
    first, second = call.args
    if call.kind in ("Maximum", "Minimum") and isinstance(second, int | float):
        return _bounded(call, first, call.kind, second)
    if "Divide" in call.kind or not all(isinstance(each, Value) for each in call.args):
        raise UnsupportedError("of these operands")
    if len(call.shape(first)) != len(call.shape(second)):
        raise UnsupportedError("of tensors of different ranks")
    if call.kind == "Subtract":
        return call.add_layer("Add", [first, _rescaled(call, second, scale=-1.0)])
    return call.add_layer(call.kind, [first, second])  # The merge layers have the same names.


@OPERATIONS.handles(*_ACTIVATIONS)
def _activation(call: SavedCall) -> Value:
    """As an `Activation` layer, which has no options."""
    (x,), options = call.args, call.options
    if options.get("alpha", 1) != 1:
        raise UnsupportedError("with this `alpha`")
    if "Softmax" in call.kind:
        normalized_axes, last_axis = call.axes_option(x), len(call.shape(x)) - 1
        if normalized_axes != [last_axis]:
            raise UnsupportedError("over another axis than the last")
    return call.add_layer("Activation", x, activation=_ACTIVATIONS[call.kind])


@OPERATIONS.handles("Clip")
def _clip(call: SavedCall) -> Value:
    x, low, high = call.args[0], call.options["x_min"], call.options["x_max"]
    if not all(isinstance(end, int | float) for end in (low, high)):
        raise UnsupportedError("with these bounds")
    if low == 0 and 0 < high < math.inf:
        return call.add_layer("ReLU", _rescaled(call, x), max_value=high)
    return _bounded(call, _bounded(call, x, "Maximum", low), "Minimum", high)


@OPERATIONS.handles("Cast", "Copy", "StopGradient", "ConvertToTensor")
def _same_values(call: SavedCall) -> Value:
    """As a `Rescaling` by 1, which also casts to the result's dtype if that is a float."""
    if "float" not in call.dtype(call.output):
        raise UnsupportedError(f"to {call.dtype(call.output)}")
    return _rescaled(call, call.args[0])


def reshaped(call: SavedCall, x: Value, shape: list[int | None]) -> Value:
    """Add a `Reshape` layer after `x`. `shape` is without the batch axis."""
    if shape.count(None) > 1:
        raise UnsupportedError("with more than one free axis")
    return call.add_layer("Reshape", x, target_shape=[size or -1 for size in shape])


@OPERATIONS.handles("Reshape", "ExpandDims", "Squeeze")
def _reshape(call: SavedCall) -> Value:
    """As a `Reshape` layer, which cannot touch the batch axis."""
    x = call.args[0]
    before, after = call.shape(x), call.shape(call.output)
    if call.kind == "Reshape":  # The batch axis stays if one sample keeps its number of values.
        old_sizes: list[Any] = before[1:]
        new_sizes: list[Any] = after[1:]
        are_known = all(old_sizes) and all(new_sizes)
        keeps_batch = are_known and math.prod(old_sizes) == math.prod(new_sizes)
    else:
        has_axis = call.options.get("axis") is not None
        # `axis` counts in the tensor that has the extra axes. Axis 0 must not be one of them.
        larger = call.output if call.kind == "ExpandDims" else x
        keeps_batch = has_axis and 0 not in call.axes_option(larger)
    if not keeps_batch:
        raise UnsupportedError("that changes the batch axis")
    return reshaped(call, x, after[1:])


@OPERATIONS.handles("Transpose")
def _transpose(call: SavedCall) -> Value:
    """As a `Permute` layer, which cannot move the batch axis."""
    rank = len(call.shape(call.output))
    axes = call.options.get("axes") or reversed(range(rank))
    first, *others = [axis % rank for axis in axes]
    if first != 0:
        raise UnsupportedError("that moves the batch axis")
    return call.add_layer("Permute", call.args[0], dims=others)


@OPERATIONS.handles("Mean", "Max", "Amax")
def _pool(call: SavedCall) -> Value:
    """A mean or maximum over all steps or pixels, as a global pooling layer."""
    x = call.args[0]
    call.require_unset("initial")
    rank = len(call.shape(x)) - 2  # Without the batch and the channels: 1 for steps, 2 for pixels.
    spatial_axes = list(range(1, rank + 1))
    reduced_axes = call.axes_option(x)
    if rank not in (1, 2) or reduced_axes != spatial_axes:
        raise UnsupportedError("over these axes")
    if call.kind == "Mean":
        # Unlike the operation, the layer would heed a mask. A Rescaling by 1 drops the mask.
        pooled = call.add_layer(f"GlobalAveragePooling{rank}D", _rescaled(call, x))
    else:
        pooled = call.add_layer(f"GlobalMaxPooling{rank}D", x)
    if call.options["keepdims"]:
        return reshaped(call, pooled, call.shape(call.output)[1:])
    return pooled


@OPERATIONS.handles("Concatenate")
def _concatenate(call: SavedCall) -> Value:
    (parts,), axis = call.args, call.options["axis"]
    joins_the_batch_axis = not axis  # An axis of None, which flattens, does so too.
    if len(parts) < 2 or joins_the_batch_axis or not all(isinstance(p, Value) for p in parts):
        raise UnsupportedError("of these operands")
    return call.add_layer("Concatenate", parts, axis=axis)


@OPERATIONS.handles("LeakyRelu")
def _leaky_relu(call: SavedCall) -> Value:
    return call.add_layer("LeakyReLU", call.args[0], negative_slope=call.options["negative_slope"])

"""ONNX's quantized operators, as the floats that they stand for.

A quantized activation keeps its real value, and is not rounded. Only its range stays, as a clip.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ....model.trace import TracedOp
from ....ops.handlers import Handlers
from ....ops.sizes import UnsupportedError
from ....tensors import recipes
from ....tensors.tensor import ArrayTensor
from .. import ir
from ..ir import IrValue
from .onnx_windows import convolution

HANDLERS = Handlers()
_SYMBOLS: dict[str, Any] = {"subtract": "-", "multiply": "*"}


def _applied_along(op: str, x: IrValue, given: IrValue, axis: int) -> IrValue:
    """Subtracts a zero point, or multiplies by a scale. A weight stays a weight.

    `given` is one number, or one for each place along the axis.
    """
    if given.rank > 1:
        raise UnsupportedError("it has a scale for each block of weights")
    shape = []
    if x.rank:
        later_axes = x.rank - 1 - axis % x.rank
        shape = [-1] + [1] * later_axes  # So `given` lines up with the axis, when broadcast.
    operand = ir.reshape(ir.cast(given, x.dtype), shape)
    if not x.weight or not operand.is_constant:
        return ir.apply(op, x, operand)
    right = recipes.Value(ArrayTensor(operand.array))
    step = functools.partial(recipes.Calculated, _SYMBOLS[op], right=right)
    return x.graph.weight(x.weight.rewritten(step))


def _dequantized(x: IrValue, scale: IrValue | None, zero: IrValue | None, axis: int) -> IrValue:
    """The floats that a quantized tensor stands for: `(x - zero) * scale`."""
    if x.is_float:  # An activation, which was never rounded.
        return x
    real = ir.cast(x, scale.dtype if scale else "float32")
    if zero:
        real = _applied_along("subtract", real, zero, axis)
    if scale:
        real = _applied_along("multiply", real, scale, axis)
    return real


def _clipped_to_range(x: IrValue, scale: IrValue, zero: IrValue) -> IrValue:
    """Clips `x` to the floats that this scale and zero point can stand for."""
    integers = np.iinfo(zero.dtype)
    zero_point, step = zero.array.item(), scale.array.item()
    return ir.clip(x, (integers.min - zero_point) * step, (integers.max - zero_point) * step)


@HANDLERS.handles("QuantizeLinear")
def _quantize(op: TracedOp, x: IrValue, scale: IrValue, zero: IrValue | None = None) -> IrValue:
    """Leaves `x` in floats. The lowerer clips it after the DequantizeLinear that follows."""
    return x


@HANDLERS.handles("DequantizeLinear")
def _dequantize(op: TracedOp, x: IrValue, scale: IrValue, zero: IrValue | None = None) -> IrValue:
    return _dequantized(x, scale, zero, op.attributes.get("axis", 1))


@HANDLERS.handles("DynamicQuantizeLinear")
def _quantize_dynamically(op: TracedOp, x: IrValue) -> list[IrValue]:
    """Returns [x, scale, zero point]. As `x` is not rounded, 1 and 0 are as good as any."""
    return [x, x.graph.constant(1, x.dtype), x.graph.constant(0, x.dtype)]


@HANDLERS.handles("MatMulInteger", "ConvInteger")
def _of_whole_numbers(op: TracedOp, x: IrValue, kernel: IrValue, *zeros: IrValue | None) -> IrValue:
    """A product or a convolution of two tensors, each less its zero point, but not scaled.

    The graph multiplies the result by the kernel's scale, which a pattern moves into the kernel.
    """
    x_zero, kernel_zero = [*zeros, None, None][:2]
    is_matrix = op.type == "MatMulInteger"
    # A zero point may be given for each row of `x`, and for each output of the kernel.
    outputs_axis = -1 if is_matrix else 0
    x = _dequantized(x, scale=None, zero=x_zero, axis=-2)
    kernel = _dequantized(kernel, scale=None, zero=kernel_zero, axis=outputs_axis)
    if kernel.weight:
        x.graph.unscaled.add(kernel.weight.path)
    return ir.matmul(x, kernel) if is_matrix else convolution(op, x, kernel)


@HANDLERS.handles("QLinearMatMul", "QLinearConv")
def _between_scales(op: TracedOp, *inputs: IrValue) -> IrValue:
    """A product or a convolution of the real values, clipped to the range of its result."""
    x, x_scale, x_zero, kernel, kernel_scale, kernel_zero, y_scale, y_zero, *biases = inputs
    # A scale may be given for each row of `x`, and for each output of the kernel. Those are the
    # last axis of a matrix, and the first of a convolution's kernel.
    x = _dequantized(x, x_scale, x_zero, axis=-2)
    if op.type == "QLinearMatMul":
        y = ir.matmul(x, _dequantized(kernel, kernel_scale, kernel_zero, axis=-1))
    else:
        # The bias is optional. It has the scale of the product, and no zero point.
        real_biases = [
            _dequantized(bias, ir.multiply(x_scale, kernel_scale), None, axis=0)
            for bias in biases
            if bias
        ]
        real_kernel = _dequantized(kernel, kernel_scale, kernel_zero, axis=0)
        y = convolution(op, x, real_kernel, *real_biases)
    return _clipped_to_range(y, y_scale, y_zero)

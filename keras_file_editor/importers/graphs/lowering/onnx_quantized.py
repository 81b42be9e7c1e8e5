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


def _real(x: IrValue, scale: IrValue | None, zero: IrValue | None, axis: int) -> IrValue:
    """`(x - zero) * scale`. Each of the two is one number, or one for each place along the axis."""
    if x.is_float:
        return x
    x = ir.cast(x, scale.dtype if scale else "float32")
    steps: list[Any] = [("-", "subtract", zero), ("*", "multiply", scale)]
    for symbol, name, given in steps:
        if given is None:
            continue
        if given.rank > 1:
            raise UnsupportedError("it has a scale for each block of weights")
        shape = [-1, *[1] * (x.rank - 1 - axis % x.rank)] if x.rank else []
        operand = ir.reshape(ir.cast(given, x.dtype), shape)
        if x.weight and operand.is_constant:
            right = recipes.Value(ArrayTensor(operand.array))
            x = x.graph.weight(
                x.weight.rewritten(functools.partial(recipes.Calculated, symbol, right=right))
            )
        else:
            x = ir.apply(name, x, operand)
    return x


def _in_range(x: IrValue, scale: IrValue, zero: IrValue) -> IrValue:
    whole = np.iinfo(zero.dtype)
    low, high = (
        (limit - zero.array.item()) * scale.array.item() for limit in (whole.min, whole.max)
    )
    return ir.clip(x, low, high)


@HANDLERS.handles("QuantizeLinear")
def _quantize(op: TracedOp, x: IrValue, scale: IrValue, zero: IrValue | None = None) -> IrValue:
    return x


@HANDLERS.handles("DequantizeLinear")
def _dequantize(op: TracedOp, x: IrValue, scale: IrValue, zero: IrValue | None = None) -> IrValue:
    return _real(x, scale, zero, op.attributes.get("axis", 1))


@HANDLERS.handles("DynamicQuantizeLinear")
def _quantize_dynamically(op: TracedOp, x: IrValue) -> list[IrValue]:
    """Without rounding, a scale of 1 and a zero point of 0 are as good as any."""
    return [x, x.graph.constant(1, x.dtype), x.graph.constant(0, x.dtype)]


@HANDLERS.handles("MatMulInteger", "ConvInteger")
def _of_whole_numbers(op: TracedOp, x: IrValue, kernel: IrValue, *zeros: IrValue | None) -> IrValue:
    """The graph multiplies the result by the kernel's scale, which a pattern moves into it."""
    own_zero, kernel_zero = [*zeros, None, None][:2]
    is_matrix = op.type == "MatMulInteger"
    x, kernel = _real(x, None, own_zero, -2), _real(kernel, None, kernel_zero, -is_matrix)
    x.graph.unscaled |= {kernel.weight.path} if kernel.weight else set()
    return ir.matmul(x, kernel) if is_matrix else convolution(op, x, kernel)


@HANDLERS.handles("QLinearMatMul", "QLinearConv")
def _between_scales(op: TracedOp, *inputs: IrValue) -> IrValue:
    """Each of the two operands comes with its scale and its zero point. The result's follow."""
    x, x_scale, x_zero, kernel, kernel_scale, kernel_zero, scale, zero, *bias = inputs
    x = _real(x, x_scale, x_zero, -2)
    if op.type == "QLinearMatMul":
        return _in_range(ir.matmul(x, _real(kernel, kernel_scale, kernel_zero, -1)), scale, zero)
    biases = [_real(each, ir.multiply(x_scale, kernel_scale), None, 0) for each in bias if each]
    result = convolution(op, x, _real(kernel, kernel_scale, kernel_zero, 0), *biases)
    return _in_range(result, scale, zero)

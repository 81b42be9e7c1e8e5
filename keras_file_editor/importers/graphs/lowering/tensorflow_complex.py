"""Fourier transforms. Keras has no complex numbers, so each such tensor is a pair of real ones."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ....model.trace import TracedOp
from ....ops.handlers import Handlers
from ....ops.operands import keras_ops
from ....ops.sizes import UnsupportedError
from .. import ir
from ..ir import IrValue, dims

HANDLERS = Handlers()
# These do the same to both parts.
_FOR_EACH_PART = (
    *("Add", "AddV2", "Sub", "Neg", "Identity", "Reshape", "Squeeze", "ExpandDims", "Transpose"),
    *("Slice", "StridedSlice", "Pad", "ConcatV2", "Pack", "GatherV2", "Sum", "Mean", "Tile"),
)


class Complex(NamedTuple):
    real: IrValue
    imag: IrValue


def _as_complex(value: Complex | IrValue) -> Complex:
    if isinstance(value, Complex):
        return value
    if "complex" in value.dtype:
        return Complex(
            *(value.graph.constant(part) for part in (value.array.real, value.array.imag))
        )
    return Complex(value, ir.full(value.graph, value.shape, 0, value.dtype))


def _product(first: Complex, second: Complex) -> Complex:
    real = ir.subtract(ir.multiply(first.real, second.real), ir.multiply(first.imag, second.imag))
    return Complex(
        real, ir.add(ir.multiply(first.real, second.imag), ir.multiply(first.imag, second.real))
    )


def with_complex_numbers(handler: Callable[..., Any]) -> Callable[..., Any]:
    """The handler of an operation on real numbers, for complex ones too."""

    def handle(op: TracedOp, *inputs: Any) -> Any:
        if op.type == "Cast" and "complex" in op.dtypes[0]:
            return _as_complex(inputs[0])
        are_complex = [
            isinstance(x, Complex) or "complex" in getattr(x, "dtype", "") for x in inputs
        ]
        if not any(are_complex):
            return handler(op, *inputs)
        given = [_as_complex(x) if is_complex else x for x, is_complex in zip(inputs, are_complex)]
        if op.type in ("Shape", "Cast"):
            return handler(op, given[0].real)
        if op.type == "Mul":
            return _product(*map(_as_complex, given))
        if op.type == "Exp":
            length, angle = ir.apply("exp", given[0].real), given[0].imag
            return Complex(*(ir.multiply(length, ir.apply(name, angle)) for name in ("cos", "sin")))
        if op.type not in _FOR_EACH_PART:
            raise UnsupportedError("Keras has no complex numbers")
        parts = ([x[n] if isinstance(x, Complex) else x for x in given] for n in (0, 1))
        return Complex(*(handler(op, *each) for each in parts))

    return handle


@HANDLERS.handles("Complex")
def _complex(op: TracedOp, real: IrValue, imag: IrValue) -> Complex:
    shape = ir.broadcast_shapes(real.graph, real.shape, imag.shape)
    return Complex(ir.broadcast_to(real, shape), ir.broadcast_to(imag, shape))


@HANDLERS.handles("Real", "Imag", "Conj", "Angle", "ComplexAbs")
def _part(op: TracedOp, x: Complex | IrValue) -> Complex | IrValue:
    real, imag = _as_complex(x)
    if op.type == "ComplexAbs":
        if ir.is_zero(imag):
            return ir.apply("abs", real)
        # The root's gradient is infinite at 0, where silence lies.
        squares = ir.add(ir.apply("square", real), ir.apply("square", imag))
        return ir.apply("sqrt", ir.apply("maximum", squares, 1e-36))
    if op.type == "Conj":
        return Complex(real, ir.apply("negative", imag))
    if op.type == "Angle":
        return ir.apply("arctan2", imag, real)
    return real if op.type == "Real" else imag


def _length(given: IrValue) -> int:
    """TFLite writes a transform along one axis as one along two, the first of size 1."""
    *others, length = dims.fixed(ir.sizes_in(given))
    if set(others) - {1}:
        raise UnsupportedError("it transforms along two axes")
    return length


@HANDLERS.handles("RFFT", "RFFT2D")
def _transform(op: TracedOp, x: IrValue, given: IrValue) -> Complex:
    length = _length(given)
    function = functools.partial(keras_ops().rfft, fft_length=length)
    results = [((*x.shape[:-1], length // 2 + 1), x.dtype)] * 2
    return Complex(*x.graph.add_node("call", [x], results, function=function).outputs)


@HANDLERS.handles("IRFFT")
def _inverse_transform(op: TracedOp, x: Complex, given: IrValue) -> list[IrValue]:
    length = _length(given)

    def inverse(real: Any, imag: Any) -> Any:
        return keras_ops().irfft((real, imag), fft_length=length)

    return ir.call(inverse, *x, result=((*x.real.shape[:-1], length), x.real.dtype))

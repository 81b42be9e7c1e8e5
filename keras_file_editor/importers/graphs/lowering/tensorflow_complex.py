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
_SMALLEST_SQUARE = 1e-36


class Complex(NamedTuple):
    real: IrValue
    imag: IrValue


def _as_complex(value: Complex | IrValue) -> Complex:
    if isinstance(value, Complex):
        return value
    graph = value.graph
    if "complex" in value.dtype:  # A constant of the file.
        return Complex(graph.constant(value.array.real), graph.constant(value.array.imag))
    return Complex(value, ir.full(graph, value.shape, 0, value.dtype))


def _product(first: Complex, second: Complex) -> Complex:
    real = ir.subtract(ir.multiply(first.real, second.real), ir.multiply(first.imag, second.imag))
    imag = ir.add(ir.multiply(first.real, second.imag), ir.multiply(first.imag, second.real))
    return Complex(real, imag)


def _is_complex(value: Any) -> bool:
    return isinstance(value, Complex) or "complex" in getattr(value, "dtype", "")


def _on_complex_inputs(handler: Callable[..., Any], op: TracedOp, inputs: list[Any]) -> Any:
    """Lowers an operation with `Complex` inputs. `handler` does it for real ones."""
    if op.type in ("Shape", "Cast"):  # A cast to a real dtype drops the imaginary part.
        return handler(op, inputs[0].real)
    if op.type == "Mul":
        return _product(*map(_as_complex, inputs))
    if op.type == "Exp":  # exp(a + ib) is exp(a) * (cos(b) + i * sin(b)).
        length, angle = ir.apply("exp", inputs[0].real), inputs[0].imag
        real = ir.multiply(length, ir.apply("cos", angle))
        return Complex(real, ir.multiply(length, ir.apply("sin", angle)))
    if op.type not in _FOR_EACH_PART:
        raise UnsupportedError("Keras has no complex numbers")
    real_inputs = [x.real if isinstance(x, Complex) else x for x in inputs]
    imag_inputs = [x.imag if isinstance(x, Complex) else x for x in inputs]
    return Complex(handler(op, *real_inputs), handler(op, *imag_inputs))


def with_complex_numbers(handler: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the handler of an operation on real numbers, so that it takes complex ones too."""

    def handle(op: TracedOp, *inputs: Any) -> Any:
        casts_to_complex = op.type == "Cast" and "complex" in op.dtypes[0]
        if casts_to_complex:
            return _as_complex(inputs[0])
        if not any(map(_is_complex, inputs)):
            return handler(op, *inputs)
        as_pairs = [_as_complex(x) if _is_complex(x) else x for x in inputs]
        return _on_complex_inputs(handler, op, as_pairs)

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
        # Silent audio gives squares of 0, where the root's gradient is infinite. So stay above 0.
        squares = ir.add(ir.apply("square", real), ir.apply("square", imag))
        return ir.apply("sqrt", ir.apply("maximum", squares, _SMALLEST_SQUARE))
    if op.type == "Conj":
        return Complex(real, ir.apply("negative", imag))
    if op.type == "Angle":
        return ir.apply("arctan2", imag, real)
    return real if op.type == "Real" else imag


def _length(fft_length: IrValue) -> int:
    """The transform's `fft_length`, which must be that of a single axis.

    TFLite writes a transform along one axis as one along two, the first of size 1.
    """
    *others, length = dims.fixed(ir.sizes_in(fft_length))
    if any(size != 1 for size in others):
        raise UnsupportedError("it transforms along two axes")
    return length


@HANDLERS.handles("RFFT", "RFFT2D")
def _transform(op: TracedOp, x: IrValue, fft_length: IrValue) -> Complex:
    length = _length(fft_length)
    function = functools.partial(keras_ops().rfft, fft_length=length)
    frequencies = length // 2 + 1
    part = ((*x.shape[:-1], frequencies), x.dtype)
    results = [part, part]  # The real and the imaginary one.
    return Complex(*x.graph.add_node("call", [x], results, function=function).outputs)


@HANDLERS.handles("IRFFT")
def _inverse_transform(op: TracedOp, x: Complex, fft_length: IrValue) -> list[IrValue]:
    length = _length(fft_length)

    def inverse(real: Any, imag: Any) -> Any:
        return keras_ops().irfft((real, imag), fft_length=length)

    return ir.call(inverse, *x, result=((*x.real.shape[:-1], length), x.real.dtype))

"""Element-wise operations that need more than one or two tensors, such as `clip` and `where`."""

from __future__ import annotations

from typing import Any

from ..runtime.keras_internals import import_keras
from .operands import keras_ops
from .tables import ELEMENTWISE


@ELEMENTWISE.handles("cast")
def _cast(x: Any, dtype: str) -> Any:
    return keras_ops().cast(x, dtype)


@ELEMENTWISE.handles("where")
def _where(condition: Any, first: Any, second: Any) -> Any:
    return keras_ops().where(condition, first, second)


@ELEMENTWISE.handles("clip")
def _clip(x: Any, low: float, high: float) -> Any:
    # Nine digits are enough for a float32, and keep the config short.
    return keras_ops().clip(x, float(f"{low:.9g}"), float(f"{high:.9g}"))


@ELEMENTWISE.handles("gelu")
def _gelu(x: Any, is_approximate: bool) -> Any:
    return keras_ops().gelu(x, is_approximate)


@ELEMENTWISE.handles("leaky_relu")
def _leaky_relu(x: Any, slope: float) -> Any:
    return keras_ops().leaky_relu(x, slope)


@ELEMENTWISE.handles("mish")
def _mish(x: Any) -> Any:
    return import_keras().layers.Activation("mish", dtype=x.dtype)(x)


@ELEMENTWISE.handles("prelu")
def _prelu(x: Any, slopes: Any) -> Any:
    return keras_ops().relu(x) - keras_ops().multiply(keras_ops().relu(-x), slopes)

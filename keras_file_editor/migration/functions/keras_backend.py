"""The functions of Keras 1 and 2's `keras.backend`, with the meanings that they had there."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...runtime.keras_internals import import_keras
from . import rearranging, tensorflow
from .operands import UnsupportedError, fixed, is_tensor, operands, shape_of

_AS_IN_TENSORFLOW = """
    abs exp square sign sin cos tanh round sigmoid softplus softsign stop_gradient identity maximum
    minimum equal not_equal greater less greater_equal less_equal log cast shape zeros_like
    ones_like constant
""".split()
_REDUCTIONS = ("mean", "sum", "max", "min", "prod", "std", "var", "any", "all", "logsumexp")


def _reduce(name: str, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    if x.dtype == "bool" and name in ("mean", "std", "var"):
        x = tensorflow.cast(x, "float32")
    return tensorflow.reduction(name, x, axis, keepdims)


def _dot(x: Any, y: Any) -> Any:
    if len(np.shape(y) if not is_tensor(y) else y.shape) != 2:
        raise UnsupportedError("it calls `dot` with a second tensor that is no matrix")
    return import_keras().ops.matmul(*operands(x, y))


def _batch_dot(x: Any, y: Any, axes: Any = None) -> Any:
    if axes is None:
        axes = len(x.shape) - 1, max(1, len(y.shape) - 2)
    if max(len(x.shape), len(y.shape)) > 3:
        raise UnsupportedError("it calls `batch_dot` above three axes, where versions differ")
    return import_keras().layers.Dot(fixed(axes))([x, y])


def _relu(x: Any, alpha: float = 0, max_value: float | None = None, threshold: float = 0) -> Any:
    return import_keras().layers.ReLU(max_value, alpha, threshold)(x)


def _switch(condition: Any, then_expression: Any, else_expression: Any) -> Any:
    """A condition with fewer axes is about the first ones."""
    for _ in range(len(then_expression.shape) - len(condition.shape)):
        condition = import_keras().ops.expand_dims(condition, -1)
    return import_keras().ops.where(condition, *operands(then_expression, else_expression))


def _resize_images(
    x: Any, height_factor: int, width_factor: int, data_format: str, interpolation: str = "nearest"
) -> Any:
    if interpolation != "nearest":
        raise UnsupportedError("it calls `resize_images` with a method in which versions differ")
    factors = fixed([height_factor, width_factor])
    return import_keras().layers.UpSampling2D(factors, data_format)(x)


def functions() -> dict[str, Callable[..., Any]]:
    ops, tf = import_keras().ops, tensorflow.functions()
    return {
        **{name: tf[name] for name in _AS_IN_TENSORFLOW},
        **{name: functools.partial(_reduce, name) for name in _REDUCTIONS},
        "epsilon": lambda: 1e-7,
        "floatx": lambda: "float32",
        "cast_to_floatx": lambda x: tensorflow.cast(x, "float32"),
        "int_shape": lambda x: tuple(x.shape),
        "ndim": lambda x: len(x.shape),
        "dtype": lambda x: x.dtype,
        "sqrt": lambda x: tf["sqrt"](tf["maximum"](x, 0.0)),  # It clipped at zero first.
        "pow": lambda x, a: tf["pow"](x, a),
        "clip": lambda x, min_value, max_value: tf["clip_by_value"](
            x,
            -math.inf if min_value is None else min_value,
            math.inf if max_value is None else max_value,
        ),
        "relu": _relu,
        "elu": lambda x, alpha=1.0: ops.elu(x, alpha),
        "softmax": lambda x, axis=-1: ops.softmax(x, axis),
        "hard_sigmoid": lambda x: ops.clip(x * 0.2 + 0.5, 0.0, 1.0),
        "l2_normalize": lambda x, axis=None: tensorflow.l2_normalize(x, axis),
        "argmax": lambda x, axis=-1: tf["argmax"](x, axis),
        "argmin": lambda x, axis=-1: tf["argmin"](x, axis),
        "cumsum": tf["cumsum"],
        "dot": _dot,
        "batch_dot": _batch_dot,
        "transpose": lambda x: tf["transpose"](x),
        "permute_dimensions": lambda x, pattern: tf["transpose"](x, pattern),
        "reshape": lambda x, shape: rearranging.reshape(x, shape),
        "flatten": lambda x: rearranging.reshape(x, [-1]),
        "batch_flatten": lambda x: rearranging.reshape(
            x, [shape_of(x)[0], -1] if None in x.shape[1:] else [-1, math.prod(x.shape[1:])]
        ),
        "expand_dims": lambda x, axis=-1, dim=None: tf["expand_dims"](
            x, axis if dim is None else dim
        ),
        "squeeze": lambda x, axis: tf["squeeze"](x, axis),
        "concatenate": lambda tensors, axis=-1: rearranging.concat(tensors, axis),
        "stack": lambda x, axis=0: rearranging.stack(x, axis),
        "repeat_elements": lambda x, rep, axis: tf["repeat"](x, rep, axis),
        "repeat": lambda x, n: tf["repeat"](tf["expand_dims"](x, 1), n, 1),
        "tile": lambda x, n: tf["tile"](x, [n] if isinstance(n, int) else n),
        "reverse": lambda x, axes: tf["reverse"](x, axes),
        "switch": _switch,
        "resize_images": _resize_images,
        "temporal_padding": lambda x, padding=(1, 1): tf["pad"](x, [(0, 0), padding, (0, 0)]),
        "spatial_2d_padding": lambda x, padding=((1, 1), (1, 1)): tf["pad"](
            x, [(0, 0), *padding, (0, 0)]
        ),
        "one_hot": lambda indices, num_classes: tf["one_hot"](indices, num_classes),
    }

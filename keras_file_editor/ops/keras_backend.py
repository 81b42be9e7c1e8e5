"""The functions of Keras 1 and 2's `keras.backend`, with the meanings that they had there."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ..runtime.keras_internals import import_keras
from . import rearranging, tensorflow
from .operands import fixed, is_tensor, keras_ops, operands
from .sizes import UnsupportedError, shape_of
from .tables import KERAS_BACKEND, TENSORFLOW

_AS_IN_TENSORFLOW = """
    abs exp square sign sin cos tanh round sigmoid softplus softsign stop_gradient identity maximum
    minimum equal not_equal greater less greater_equal less_equal log cast shape zeros_like
    ones_like constant cumsum
""".split()
_REDUCTIONS = ("mean", "sum", "max", "min", "prod", "std", "var", "any", "all", "logsumexp")


def _reduce(name: str, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    if x.dtype == "bool" and name in ("mean", "std", "var"):
        x = tensorflow.cast(x, "float32")
    return tensorflow.reduction(name, x, axis, keepdims)


@KERAS_BACKEND.handles("dot")
def _dot(x: Any, y: Any) -> Any:
    if len(np.shape(y) if not is_tensor(y) else y.shape) != 2:
        raise UnsupportedError("it calls `dot` with a second tensor that is no matrix")
    return import_keras().ops.matmul(*operands(x, y))


@KERAS_BACKEND.handles("batch_dot")
def _batch_dot(x: Any, y: Any, axes: Any = None) -> Any:
    """As a `Dot` layer. By default it is a matrix product for each sample."""
    if axes is None:
        # The last axis of `x`, and the one before the last of `y`, unless that is the batch's.
        axes = len(x.shape) - 1, max(1, len(y.shape) - 2)
    if max(len(x.shape), len(y.shape)) > 3:
        raise UnsupportedError("it calls `batch_dot` above three axes, where versions differ")
    return import_keras().layers.Dot(fixed(axes))([x, y])


@KERAS_BACKEND.handles("relu")
def _relu(x: Any, alpha: float = 0, max_value: float | None = None, threshold: float = 0) -> Any:
    return import_keras().layers.ReLU(max_value, alpha, threshold)(x)


@KERAS_BACKEND.handles("switch")
def _switch(condition: Any, then_expression: Any, else_expression: Any) -> Any:
    """`K.switch`, as a `where`. A condition with fewer axes applies to the leading ones."""
    for _ in range(len(then_expression.shape) - len(condition.shape)):
        condition = import_keras().ops.expand_dims(condition, -1)
    return import_keras().ops.where(condition, *operands(then_expression, else_expression))


@KERAS_BACKEND.handles("resize_images")
def _resize_images(
    x: Any, height_factor: int, width_factor: int, data_format: str, interpolation: str = "nearest"
) -> Any:
    if interpolation != "nearest":
        raise UnsupportedError("it calls `resize_images` with a method in which versions differ")
    factors = fixed([height_factor, width_factor])
    return import_keras().layers.UpSampling2D(factors, data_format)(x)


@KERAS_BACKEND.handles("epsilon")
def _epsilon() -> Any:
    return 1e-7


@KERAS_BACKEND.handles("floatx")
def _floatx() -> Any:
    return "float32"


@KERAS_BACKEND.handles("cast_to_floatx")
def _cast_to_floatx(x: Any) -> Any:
    return tensorflow.cast(x, "float32")


@KERAS_BACKEND.handles("int_shape")
def _int_shape(x: Any) -> Any:
    return tuple(x.shape)


@KERAS_BACKEND.handles("ndim")
def _ndim(x: Any) -> Any:
    return len(x.shape)


@KERAS_BACKEND.handles("dtype")
def _dtype(x: Any) -> Any:
    return x.dtype


@KERAS_BACKEND.handles("sqrt")
def _sqrt(x: Any) -> Any:
    # Keras 2's `K.sqrt` gave 0 for a negative number. `roots.py` keeps its gradient finite.
    return TENSORFLOW["sqrt"](TENSORFLOW["relu"](x))


@KERAS_BACKEND.handles("pow")
def _pow(x: Any, a: Any) -> Any:
    return TENSORFLOW["pow"](x, a)


@KERAS_BACKEND.handles("clip")
def _clip(x: Any, min_value: Any, max_value: Any) -> Any:
    return TENSORFLOW["clip_by_value"](
        x,
        -math.inf if min_value is None else min_value,
        math.inf if max_value is None else max_value,
    )


@KERAS_BACKEND.handles("elu")
def _elu(x: Any, alpha: Any = 1.0) -> Any:
    return keras_ops().elu(x, alpha)


@KERAS_BACKEND.handles("softmax")
def _softmax(x: Any, axis: Any = -1) -> Any:
    return keras_ops().softmax(x, axis)


@KERAS_BACKEND.handles("hard_sigmoid")
def _hard_sigmoid(x: Any) -> Any:
    return keras_ops().clip(x * 0.2 + 0.5, 0.0, 1.0)


@KERAS_BACKEND.handles("l2_normalize")
def _l2_normalize(x: Any, axis: Any = None) -> Any:
    return tensorflow.l2_normalize(x, axis)


@KERAS_BACKEND.handles("argmax")
def _argmax(x: Any, axis: Any = -1) -> Any:
    return TENSORFLOW["argmax"](x, axis)


@KERAS_BACKEND.handles("argmin")
def _argmin(x: Any, axis: Any = -1) -> Any:
    return TENSORFLOW["argmin"](x, axis)


@KERAS_BACKEND.handles("transpose")
def _transpose(x: Any) -> Any:
    return TENSORFLOW["transpose"](x)


@KERAS_BACKEND.handles("permute_dimensions")
def _permute_dimensions(x: Any, pattern: Any) -> Any:
    return TENSORFLOW["transpose"](x, pattern)


@KERAS_BACKEND.handles("reshape")
def _reshape(x: Any, shape: Any) -> Any:
    return rearranging.reshape(x, shape)


@KERAS_BACKEND.handles("flatten")
def _flatten(x: Any) -> Any:
    return rearranging.reshape(x, [-1])


@KERAS_BACKEND.handles("batch_flatten")
def _batch_flatten(x: Any) -> Any:
    if None in x.shape[1:]:  # The width is not known, so the -1 cannot stand for the batch.
        return rearranging.reshape(x, [shape_of(x)[0], -1])
    return rearranging.reshape(x, [-1, math.prod(x.shape[1:])])


@KERAS_BACKEND.handles("expand_dims")
def _expand_dims(x: Any, axis: Any = -1, dim: Any = None) -> Any:
    return TENSORFLOW["expand_dims"](x, axis if dim is None else dim)


@KERAS_BACKEND.handles("squeeze")
def _squeeze(x: Any, axis: Any) -> Any:
    return TENSORFLOW["squeeze"](x, axis)


@KERAS_BACKEND.handles("concatenate")
def _concatenate(tensors: Any, axis: Any = -1) -> Any:
    return rearranging.concat(tensors, axis)


@KERAS_BACKEND.handles("stack")
def _stack(x: Any, axis: Any = 0) -> Any:
    return rearranging.stack(x, axis)


@KERAS_BACKEND.handles("repeat_elements")
def _repeat_elements(x: Any, rep: Any, axis: Any) -> Any:
    return TENSORFLOW["repeat"](x, rep, axis)


@KERAS_BACKEND.handles("repeat")
def _repeat(x: Any, n: Any) -> Any:
    """`K.repeat`: from (batch, features) to (batch, n, features)."""
    return TENSORFLOW["repeat"](TENSORFLOW["expand_dims"](x, 1), n, 1)


@KERAS_BACKEND.handles("tile")
def _tile(x: Any, n: Any) -> Any:
    return TENSORFLOW["tile"](x, [n] if isinstance(n, int) else n)


@KERAS_BACKEND.handles("reverse")
def _reverse(x: Any, axes: Any) -> Any:
    return TENSORFLOW["reverse"](x, axes)


@KERAS_BACKEND.handles("temporal_padding")
def _temporal_padding(x: Any, padding: Any = (1, 1)) -> Any:
    return TENSORFLOW["pad"](x, [(0, 0), padding, (0, 0)])


@KERAS_BACKEND.handles("spatial_2d_padding")
def _spatial_2d_padding(x: Any, padding: Any = ((1, 1), (1, 1))) -> Any:
    return TENSORFLOW["pad"](x, [(0, 0), *padding, (0, 0)])


@KERAS_BACKEND.handles("one_hot")
def _one_hot(indices: Any, num_classes: Any) -> Any:
    return TENSORFLOW["one_hot"](indices, num_classes)


for _name in _AS_IN_TENSORFLOW:
    KERAS_BACKEND.handles(_name)(TENSORFLOW[_name])
for _name in _REDUCTIONS:
    KERAS_BACKEND.handles(_name)(functools.partial(_reduce, _name))

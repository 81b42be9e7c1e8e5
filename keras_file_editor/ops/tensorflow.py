"""TensorFlow's functions that compute, under TensorFlow's names for their arguments."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from ..model import elementwise
from ..runtime.keras_internals import import_keras, to_numpy
from ..tensors.tensor import as_dtype
from .operands import fixed, fixed_axes, is_tensor, is_whole, keras_ops, operands, require_small
from .sizes import (
    SIZE_ARITHMETIC,
    Size,
    Sizes,
    UnsupportedError,
    as_numbers,
    has_free_size,
    positions,
)
from .tables import ELEMENTWISE, TENSORFLOW

_OF_ONE_MATRIX = {"inv": "linalg.inv", "det": "linalg.det", "cholesky": "linalg.cholesky"}
_REDUCTIONS = {
    **{
        f"reduce_{name}": name
        for name in ("mean", "sum", "max", "min", "prod", "std", "all", "any")
    },
    **{"reduce_variance": "var", "reduce_logsumexp": "logsumexp"},
}


def _unary(name: str, *arguments: Any, **keywords: Any) -> Any:
    """A function of one tensor, as `keras.ops.<name>`. For a constant it is computed at once."""
    (x,) = (*arguments, *keywords.values())  # The one argument, by position or under any name.
    if name == "erfc" and not hasattr(keras_ops(), name):  # Older releases of Keras 3 lack it.
        return 1 - _unary("erf", x)
    function = operator.attrgetter(name)(keras_ops())
    x = as_numbers(x)
    if not is_tensor(x):
        return np.asarray(to_numpy(function(np.array(fixed(x), "float32"))))
    result = function(x)
    # TensorFlow's relu6 keeps a whole-number type, where Keras's may give floats.
    return keras_ops().cast(result, x.dtype) if name == "relu6" and is_whole(x) else result


def _require_floats(x: Any, what: str) -> None:
    if is_whole(x):
        raise UnsupportedError(f"it takes {what} of whole numbers, which TensorFlow cuts off")


def _binary(name: str, x: Any, y: Any) -> Any:
    """A function of two operands, as `keras.ops.<name>`.

    Each may be a tensor, a constant or a size.
    """
    are_sizes = all(isinstance(each, Size | int) for each in (x, y))
    if are_sizes and has_free_size([x, y]) and name in SIZE_ARITHMETIC:
        return SIZE_ARITHMETIC[name](x, y)
    if isinstance(x, Sizes) and has_free_size(x) and name in SIZE_ARITHMETIC and not is_tensor(y):
        # A whole shape, as in `tf.shape(x) // 2`, is worked out size by size.
        others = y if isinstance(y, list | tuple) else np.broadcast_to(y, len(x)).tolist()
        return Sizes(_binary(name, *pair) for pair in zip(x, others, strict=True))
    x, y = as_numbers(x), as_numbers(y)
    if not is_tensor(x) and not is_tensor(y):  # Sizes and constants are worked out now.
        x, y = fixed(x), fixed(y)
        require_small(np.broadcast_shapes(np.shape(x), np.shape(y)))
        if hasattr(np, name):
            result = getattr(np, name)(x, y)
        else:  # Such as `divide_no_nan`.
            result = to_numpy(getattr(keras_ops(), name)(np.asarray(x), np.asarray(y)))
        return result if result.ndim else result.item()
    x, y = operands(x, y)
    if name == "floor_divide" and any(is_tensor(each) and not is_whole(each) for each in (x, y)):
        # TensorFlow rounds the quotient first, so its `1 // 0.1` is 10. NumPy's is 9.
        return keras_ops().floor(keras_ops().true_divide(x, y))
    return getattr(keras_ops(), name)(x, y)


def reduction(
    name: str,
    input_tensor: Any,
    axis: Any = None,
    keepdims: Any = None,
    reduction_indices: Any = None,
    keep_dims: Any = None,
) -> Any:
    """A sum, mean or the like, as `keras.ops.<name>`.

    The last two arguments are TensorFlow 1's names.
    """
    x, axis = input_tensor, fixed_axes(reduction_indices if axis is None else axis)
    if isinstance(x, list) and name == "prod" and not any(map(is_tensor, x)):
        # This is the product of the sizes in a shape, as in `tf.reduce_prod(x.shape[1:])`.
        return functools.reduce(SIZE_ARITHMETIC["multiply"], x, 1)
    result = getattr(keras_ops(), name)(x, axis=axis, keepdims=bool(keepdims or keep_dims))
    if name in ("any", "all"):
        return result
    # TensorFlow keeps a whole-number type, and so cuts off a mean.
    return keras_ops().cast(result, x.dtype) if is_whole(x) and result.dtype != x.dtype else result


def _transposed_if(matrices: Any, is_asked: bool) -> Any:
    if not is_asked:
        return matrices
    return (keras_ops() if is_tensor(matrices) else np).swapaxes(matrices, -1, -2)


@TENSORFLOW.handles("matmul")
def _matmul(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    a, b = operands(a, b)
    return keras_ops().matmul(_transposed_if(a, transpose_a), _transposed_if(b, transpose_b))


@TENSORFLOW.handles("where")
def _where(condition: Any, x: Any, y: Any, *, picks_rows: bool = False) -> Any:
    """Choose between `x` and `y`, element by element."""
    x, y = operands(x, y)
    if picks_rows and len(condition.shape) == 1:  # TensorFlow 1's takes a vector for the rows.
        for _ in x.shape[1:]:
            condition = keras_ops().expand_dims(condition, -1)
    return keras_ops().where(condition, x, y)


@TENSORFLOW.handles("cast")
def cast(x: Any, dtype: Any) -> Any:
    """Cast a tensor, or convert a constant at once."""
    dtype = {"float": "float32", "int": "int32"}.get(dtype, dtype)
    if has_free_size(x) and dtype in ("int32", "int64"):
        return x  # It stays a size, so that it can still be used in a shape.
    x = as_numbers(x)
    if is_tensor(x):
        return keras_ops().cast(x, dtype)
    if x is None:
        raise UnsupportedError("it casts None")
    array = np.array(fixed(x), as_dtype(dtype))
    return array if array.ndim else array.item()


@TENSORFLOW.handles("constant", "convert_to_tensor")
def constant(value: Any, dtype: Any = None) -> Any:
    """A value as TensorFlow would type it: floats as float32, and whole numbers as int32."""
    if is_tensor(value) or has_free_size(value):
        return value if dtype is None else cast(value, dtype)
    if not dtype:
        kind = np.array(fixed(value)).dtype.kind
        dtype = {"f": "float32", "b": "bool"}.get(kind, "int32")
    return cast(value, dtype)


@TENSORFLOW.handles("l2_normalize")
def l2_normalize(x: Any, axis: Any = None, epsilon: float = 1e-12, dim: Any = None) -> Any:
    squares = keras_ops().sum(
        keras_ops().square(x), axis=fixed_axes(dim if axis is None else axis), keepdims=True
    )
    return x * keras_ops().rsqrt(keras_ops().maximum(squares, epsilon))


@TENSORFLOW.handles("norm")
def _norm(tensor: Any, ord: Any = "euclidean", axis: Any = None, keepdims: Any = None) -> Any:
    """The Euclidean norm, or the sum of absolute values. Other orders are refused."""
    _require_floats(tensor, "a norm")
    # Over two axes, the orders 1 and 2 are matrix norms, which are something else.
    if ord not in ("euclidean", 2, 1) or (isinstance(axis, list | tuple) and ord != "euclidean"):
        raise UnsupportedError(f"it takes a norm of the order {ord!r}")
    if ord == 1:
        return reduction("sum", keras_ops().abs(tensor), axis, keepdims)
    return keras_ops().sqrt(reduction("sum", keras_ops().square(tensor), axis, keepdims))


@TENSORFLOW.handles("bias_add")
def _bias_add(value: Any, bias: Any, data_format: str | None = None) -> Any:
    if (data_format or "").startswith("NC"):  # The channels come first, as in "NCHW".
        shape = (-1, *[1] * (len(value.shape) - 2))  # For images, (channels, 1, 1).
        bias = keras_ops().reshape(bias, shape) if is_tensor(bias) else np.reshape(bias, shape)
    return _binary("add", value, bias)


@TENSORFLOW.handles("one_hot")
def _one_hot(
    indices: Any,
    depth: Any,
    on_value: Any = None,
    off_value: Any = None,
    axis: Any = None,
    dtype: Any = None,
) -> Any:
    if not is_tensor(indices):
        raise UnsupportedError("it calls `one_hot` on something other than a tensor")
    on = 1 if on_value is None else fixed(on_value)
    off = 0 if off_value is None else fixed(off_value)
    if dtype is None and (on_value is not None or off_value is not None):
        # TensorFlow takes the type from the two values, which is an integer if both are.
        dtype = "int32" if isinstance(on + off, int) else "float32"
    is_hot = keras_ops().equal(keras_ops().expand_dims(indices, -1), positions(depth))
    if axis not in (None, -1):
        is_hot = keras_ops().moveaxis(is_hot, -1, axis)
    hot = keras_ops().cast(is_hot, dtype or "float32")
    return hot if (on, off) == (1, 0) else hot * on + (1 - hot) * off


def _cumulative(
    name: str, x: Any, axis: int = 0, exclusive: bool = False, reverse: bool = False
) -> Any:
    """`cumsum` or `cumprod`, with TensorFlow's options that Keras lacks spelled out."""
    ops, axis = keras_ops(), fixed(axis) % len(x.shape)
    if reverse:
        return ops.flip(_cumulative(name, ops.flip(x, axis), axis, exclusive), axis)
    if exclusive:  # Each place gets the total of those before it.
        # So `x` moves one place along the axis, and a 0 or a 1 comes in at the front.
        before = (slice(None),) * axis
        first = x[(*before, slice(1))]
        neutral = ops.zeros_like(first) if name == "cumsum" else ops.ones_like(first)
        x = ops.concatenate([neutral, x[(*before, slice(-1))]], axis)
    return getattr(ops, name)(x, axis)


@TENSORFLOW.handles("tensordot")
def _tensordot(a: Any, b: Any, axes: Any) -> Any:
    """`tf.tensordot`, as an einsum, whose shape Keras can tell for a constant too.

    Each pair of contracted axes gets one letter. For two matrices and `axes=1`, that is
    `ab,bt->at`.
    """
    a, b = operands(a, b)
    axes, rank = fixed(axes), len(a.shape)
    if isinstance(axes, int):  # That many of the last axes of `a`, and of the first of `b`.
        axes = range(rank - axes, rank), range(axes)
    left, right = [*"abcdefgh"[:rank]], [*"stuvwxyz"[: len(b.shape)]]
    for axis_of_a, axis_of_b in zip(*(np.ravel(each).astype(int) for each in axes), strict=True):
        right[axis_of_b] = left[axis_of_a]
    # The result has the letters that only one of the two has.
    kept = [letter for letter in left + right if (letter in left) != (letter in right)]
    equation = f"{''.join(left)},{''.join(right)}->{''.join(kept)}"
    return keras_ops().einsum(equation, a, b)


@TENSORFLOW.handles("moments")
def _moments(x: Any, axes: Any, *, keepdims: bool = False) -> list[Any]:
    _require_floats(x, "the mean and variance")
    return [reduction(name, x, axes, keepdims) for name in ("mean", "var")]


@TENSORFLOW.handles("crelu")
def _crelu(features: Any, axis: int = -1) -> Any:
    return keras_ops().relu(keras_ops().concatenate([features, -features], axis))


@TENSORFLOW.handles("sort")
def _sort(values: Any, axis: int = -1, direction: str = "ASCENDING") -> Any:
    rising = keras_ops().sort(values, fixed(axis))
    return rising if direction == "ASCENDING" else keras_ops().flip(rising, fixed(axis))


@TENSORFLOW.handles("to_float")
def _to_float(x: Any) -> Any:
    return cast(x, "float32")


@TENSORFLOW.handles("zeros_like")
def _zeros_like(input: Any, dtype: Any = None) -> Any:
    return keras_ops().zeros_like(input, dtype)


@TENSORFLOW.handles("ones_like")
def _ones_like(input: Any, dtype: Any = None) -> Any:
    return keras_ops().ones_like(input, dtype)


@TENSORFLOW.handles("atan2")
def _atan2(y: Any, x: Any) -> Any:
    return _binary("arctan2", y, x)


@TENSORFLOW.handles("einsum")
def _einsum(equation: Any, *inputs: Any) -> Any:
    return keras_ops().einsum(equation, *operands(*inputs))


@TENSORFLOW.handles("v1.where")
def _v1_where(condition: Any, x: Any, y: Any) -> Any:
    return _where(condition, x, y, picks_rows=True)


@TENSORFLOW.handles("add_n")
def _add_n(inputs: Any) -> Any:
    return functools.reduce(functools.partial(_binary, "add"), inputs)


@TENSORFLOW.handles("squared_difference")
def _squared_difference(x: Any, y: Any) -> Any:
    return keras_ops().square(_binary("subtract", x, y))


@TENSORFLOW.handles("clip_by_value")
def _clip_by_value(t: Any, clip_value_min: Any, clip_value_max: Any) -> Any:
    return _binary("maximum", _binary("minimum", t, clip_value_max), clip_value_min)


@TENSORFLOW.handles("cumsum")
def _cumsum(x: Any, axis: Any = 0, exclusive: Any = False, reverse: Any = False) -> Any:
    return _cumulative("cumsum", x, axis, exclusive, reverse)


@TENSORFLOW.handles("cumprod")
def _cumprod(x: Any, axis: Any = 0, exclusive: Any = False, reverse: Any = False) -> Any:
    return _cumulative("cumprod", x, axis, exclusive, reverse)


@TENSORFLOW.handles("v1.crelu")
def _v1_crelu(features: Any, name: Any = None, axis: Any = -1) -> Any:
    return _crelu(features, axis)


@TENSORFLOW.handles("reduce_euclidean_norm")
def _reduce_euclidean_norm(input_tensor: Any, axis: Any = None, keepdims: Any = False) -> Any:
    return _norm(input_tensor, "euclidean", axis, keepdims)


@TENSORFLOW.handles("top_k")
def _top_k(input: Any, k: Any = 1, sorted: Any = True) -> Any:
    return list(keras_ops().top_k(input, fixed(k)))


@TENSORFLOW.handles("argmax")
def _argmax(input: Any, axis: Any = 0, output_type: Any = None) -> Any:
    return keras_ops().argmax(input, fixed(axis or 0))


@TENSORFLOW.handles("argmin")
def _argmin(input: Any, axis: Any = 0, output_type: Any = None) -> Any:
    return keras_ops().argmin(input, fixed(axis or 0))


@TENSORFLOW.handles("softmax")
def _softmax(logits: Any, axis: Any = None) -> Any:
    return keras_ops().softmax(logits, -1 if axis is None else axis)


@TENSORFLOW.handles("log_softmax")
def _log_softmax(logits: Any, axis: Any = None) -> Any:
    return keras_ops().log_softmax(logits, -1 if axis is None else axis)


@TENSORFLOW.handles("leaky_relu")
def _leaky_relu(features: Any, alpha: Any = 0.2) -> Any:
    return import_keras().layers.LeakyReLU(alpha)(features)


@TENSORFLOW.handles("gelu")
def _gelu(features: Any, approximate: Any = False) -> Any:
    return keras_ops().gelu(features, approximate)


@TENSORFLOW.handles("multiply_no_nan")
def _multiply_no_nan(x: Any, y: Any) -> Any:
    return keras_ops().where(_binary("equal", y, 0), 0.0, _binary("multiply", x, y))


def _unless_x_is_zero(function: Any, x: Any, y: Any) -> Any:
    """`x * function(y)`, but 0 wherever `x` is 0, even if `function(y)` is not finite there."""
    is_zero = _binary("equal", x, 0)
    if is_tensor(y):  # An infinite factor would make the gradient NaN, though its value is unused.
        y = keras_ops().where(is_zero, 1.0, y)
    return keras_ops().where(is_zero, 0.0, _binary("multiply", x, function(y)))


for _name, _factor in ("xlogy", "log"), ("xlog1py", "log1p"), ("xdivy", "reciprocal"):
    TENSORFLOW.handles(_name)(
        functools.partial(_unless_x_is_zero, functools.partial(_unary, _factor))
    )


@TENSORFLOW.handles("reciprocal_no_nan")
def _reciprocal_no_nan(x: Any) -> Any:
    return keras_ops().divide_no_nan(keras_ops().ones_like(x), x)


@TENSORFLOW.handles("scalar_mul")
def _scalar_mul(scalar: Any, x: Any) -> Any:
    return _binary("multiply", scalar, x)


@TENSORFLOW.handles("count_nonzero")
def _count_nonzero(input: Any, axis: Any = None, keepdims: Any = None, dtype: Any = "int64") -> Any:
    return reduction("sum", cast(keras_ops().not_equal(input, 0), dtype), axis, keepdims)


@TENSORFLOW.handles("argsort")
def _argsort(values: Any, axis: int = -1, direction: str = "ASCENDING", stable: Any = False) -> Any:
    if direction == "ASCENDING":
        return keras_ops().argsort(values, fixed(axis))
    if "int" in str(values.dtype):  # A minus sign would wrap around, as for 0 and 1 in uint8.
        return keras_ops().argsort(keras_ops().bitwise_invert(values), fixed(axis))
    return keras_ops().argsort(-values, fixed(axis))


@TENSORFLOW.handles("clip_by_norm")
def _clip_by_norm(t: Any, clip_norm: Any, axes: Any = None) -> Any:
    if not isinstance(clip_norm, int | float) or clip_norm <= 0:
        raise UnsupportedError("its `clip_norm` is not a plain number above 0")
    return t * clip_norm / _binary("maximum", _norm(t, axis=axes, keepdims=True), clip_norm)


@TENSORFLOW.handles("normalize")
def _normalize(tensor: Any, ord: Any = "euclidean", axis: Any = None) -> Any:
    norm = _norm(tensor, ord, axis, keepdims=True)
    return [tensor / norm, norm]


@TENSORFLOW.handles("matvec")
def _matvec(a: Any, b: Any, transpose_a: bool = False) -> Any:
    a, b = operands(a, b)
    return keras_ops().squeeze(_matmul(a, b[..., None], transpose_a), -1)


@TENSORFLOW.handles("cross")
def _cross(a: Any, b: Any) -> Any:
    return keras_ops().cross(*operands(a, b))


@TENSORFLOW.handles("solve")
def _solve(matrix: Any, rhs: Any) -> Any:
    return keras_ops().solve(*operands(matrix, rhs))


@TENSORFLOW.handles("trace")
def _trace(x: Any) -> Any:
    return keras_ops().cast(keras_ops().sum(TENSORFLOW["diag_part"](x), axis=-1), x.dtype)


@TENSORFLOW.handles("batch_normalization")
def batch_normalization(
    x: Any, mean: Any, variance: Any, offset: Any, scale: Any, variance_epsilon: float
) -> Any:
    factor = _unary("rsqrt", _binary("add", variance, variance_epsilon))
    factor = factor if scale is None else _binary("multiply", factor, scale)
    scaled = _binary("multiply", _binary("subtract", x, mean), factor)
    return scaled if offset is None else _binary("add", scaled, offset)


@TENSORFLOW.handles("sigmoid_cross_entropy_with_logits")
def _sigmoid_cross_entropy(labels: Any, logits: Any) -> Any:
    return keras_ops().softplus(logits) - _binary("multiply", logits, labels)


@TENSORFLOW.handles("softmax_cross_entropy_with_logits")
def _softmax_cross_entropy(labels: Any, logits: Any, axis: int = -1) -> Any:
    return -reduction("sum", _binary("multiply", labels, _log_softmax(logits, axis)), axis)


# Each of these families has one handler, which is told the name of Keras's operation.
for _handler, _records in (_unary, elementwise.UNARY), (_binary, elementwise.BINARY):
    for _record in _records:
        ELEMENTWISE.handles(_record.name)(functools.partial(_handler, _record.name))
        TENSORFLOW.handles(*_record.functions)(ELEMENTWISE[_record.name])
for _name, _keras_name in (_OF_ONE_MATRIX | {"identity": "copy"}).items():
    TENSORFLOW.handles(_name)(functools.partial(_unary, _keras_name))
for _name, _keras_name in _REDUCTIONS.items():
    TENSORFLOW.handles(_name)(functools.partial(reduction, _keras_name))

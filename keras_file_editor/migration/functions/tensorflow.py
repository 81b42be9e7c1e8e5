"""TensorFlow's functions, under TensorFlow's names for their arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...runtime.keras_internals import import_keras, to_numpy
from ...tensors.tensor import as_dtype
from . import images as image_functions
from .operands import (
    Size,
    UnsupportedError,
    fixed,
    is_tensor,
    is_whole,
    operands,
    require_small,
    shape_of,
)

_SAME_NAME = """
    abs exp expm1 log log1p sqrt rsqrt square sign sin cos tan tanh sinh cosh floor ceil round
    negative reciprocal erf relu relu6 elu selu sigmoid softplus softsign silu swish log_sigmoid
    logical_not stop_gradient
""".split()
_UNARY = {
    **{name: name for name in _SAME_NAME},
    **{"neg": "negative", "identity": "copy", "atan": "arctan", "asin": "arcsin", "acos": "arccos"},
}
_BINARY = {
    **{name: name for name in ("add", "subtract", "multiply", "maximum", "minimum", "greater")},
    **{name: name for name in ("less", "equal", "not_equal", "greater_equal", "less_equal")},
    **{name: name for name in ("logical_and", "logical_or", "divide_no_nan")},
    **dict.fromkeys(("truediv", "divide", "realdiv"), "true_divide"),
    **dict.fromkeys(("floordiv", "floor_div"), "floor_divide"),
    **{"pow": "power", "floormod": "mod", "mod": "mod", "eq": "equal", "ne": "not_equal"},
    **{"sub": "subtract", "mul": "multiply", "atan2": "arctan2"},
}
_REDUCTIONS = {
    **{
        f"reduce_{name}": name
        for name in ("mean", "sum", "max", "min", "prod", "std", "all", "any")
    },
    **{"reduce_variance": "var", "reduce_logsumexp": "logsumexp"},
}


def _ops() -> Any:
    return import_keras().ops


def _unary(name: str, *arguments: Any, **keywords: Any) -> Any:
    (x,) = (*arguments, *keywords.values())
    if not is_tensor(x):
        return np.asarray(to_numpy(getattr(_ops(), name)(np.array(fixed(x), "float32"))))
    return getattr(_ops(), name)(x)


def _binary(name: str, x: Any, y: Any) -> Any:
    if isinstance(y, Size) and name == "multiply":
        x, y = y, x
    if isinstance(x, Size) and isinstance(y, int) and name == "multiply":
        return x._replace(factor=x.factor * y)
    if not is_tensor(x) and not is_tensor(y):  # Sizes and constants are worked out now.
        result = getattr(np, name)(fixed(x), fixed(y))
        require_small(result.shape)
        return result if result.ndim else result.item()
    return getattr(_ops(), name)(*operands(x, y))


def _axes(axis: Any) -> Any:
    return tuple(fixed(axis)) if isinstance(axis, list | tuple | np.ndarray) else fixed(axis)


def reduction(
    name: str,
    input_tensor: Any,
    axis: Any = None,
    keepdims: Any = None,
    reduction_indices: Any = None,
    keep_dims: Any = None,
) -> Any:
    x, axis = input_tensor, _axes(reduction_indices if axis is None else axis)
    result = getattr(_ops(), name)(x, axis=axis, keepdims=bool(keepdims or keep_dims))
    # TensorFlow keeps a whole-number type, and so cuts off a mean.
    return _ops().cast(result, x.dtype) if is_whole(x) and result.dtype != x.dtype else result


def _getitem(tensor: Any, slice_spec: Any) -> Any:
    index = list(slice_spec) if isinstance(slice_spec, list | tuple) else [slice_spec]
    for place, item in enumerate(index):
        if isinstance(item, dict):  # As a config has it.
            item = (
                ...
                if item.get("class_name") == "__ellipsis__"
                else slice(item["start"], item["stop"], item["step"])
            )
        index[place] = (
            slice(*fixed([item.start, item.stop, item.step]))
            if isinstance(item, slice)
            else fixed(item)
        )
    if not all(item is None or item is ... or isinstance(item, int | slice) for item in index):
        raise UnsupportedError("it indexes with something other than numbers and slices")
    if isinstance(tensor, list | tuple):
        (only,) = index
        return tensor[only]
    return tensor[tuple(index)]


def reshape(tensor: Any, shape: Any) -> Any:
    sizes = [
        size if isinstance(size, Size) else fixed(size)
        for size in (fixed(shape) if is_tensor(shape) else shape)
    ]
    is_free = [isinstance(size, Size) or size == -1 for size in sizes]
    numbers = [-1 if free else size for size, free in zip(sizes, is_free)]
    if sum(is_free) <= 1:
        return _ops().reshape(tensor, numbers)
    if sum(is_free) == 2 and sizes[0] == Size(0) and tensor.shape[0] is None:
        return import_keras().layers.Reshape(numbers[1:])(tensor)
    raise UnsupportedError("it reshapes by several sizes that are only known when the model runs")


def _has_tensor(values: Any) -> bool:
    return any(map(is_tensor, values))


def _as_arrays(values: Any) -> list[Any]:
    return [value if is_tensor(value) else np.asarray(value) for value in operands(*values)]


def concat(values: Any, axis: int) -> Any:
    if not _has_tensor(values):  # Parts of a shape.
        return [size for part in values for size in part]
    return _ops().concatenate(_as_arrays(values), axis=fixed(axis))


def stack(values: Any, axis: int = 0) -> Any:
    return (
        _ops().stack(_as_arrays(values), axis=fixed(axis)) if _has_tensor(values) else list(values)
    )


def _split(value: Any, num_or_size_splits: Any, axis: int = 0, num: Any = None) -> Any:
    sizes = fixed(num_or_size_splits)
    if isinstance(sizes, list):
        if -1 in sizes[:-1]:
            sizes[sizes.index(-1)] = fixed(shape_of(value)[axis]) - sum(sizes) - 1
        sizes = np.cumsum(sizes[:-1]).tolist()
    else:
        require_small([sizes, 1000])
    return _ops().split(value, sizes, axis=fixed(axis))


def _matmul(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    left, right = "ji" if transpose_a else "ij", "kj" if transpose_b else "jk"
    if (left, right) == ("ij", "jk"):
        return _ops().matmul(*operands(a, b))
    return _ops().einsum(f"...{left},...{right}->...ik", *operands(a, b))


def _where(condition: Any, x: Any, y: Any, *, picks_rows: bool = False) -> Any:
    x, y = operands(x, y)
    if picks_rows and len(condition.shape) == 1:  # TensorFlow 1's takes a vector for the rows.
        for _ in x.shape[1:]:
            condition = _ops().expand_dims(condition, -1)
    return _ops().where(condition, x, y)


def _pad(tensor: Any, paddings: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    widths = [tuple(pair) for pair in fixed(paddings)]
    more = {"constant_values": fixed(constant_values)} if constant_values else {}
    return _ops().pad(tensor, widths, mode=mode.lower(), **more)


def cast(x: Any, dtype: Any) -> Any:
    dtype = {"float": "float32", "int": "int32"}.get(dtype, dtype)
    if is_tensor(x):
        return _ops().cast(x, dtype)
    array = np.array(fixed(x), as_dtype(dtype))
    return array if array.ndim else array.item()


def constant(value: Any, dtype: Any = None) -> Any:
    if is_tensor(value):
        return value if dtype is None else cast(value, dtype)
    return cast(
        value,
        dtype or {"f": "float32", "b": "bool"}.get(np.array(fixed(value)).dtype.kind, "int32"),
    )


def l2_normalize(x: Any, axis: Any = None, epsilon: float = 1e-12, dim: Any = None) -> Any:
    squares = _ops().sum(_ops().square(x), axis=_axes(dim if axis is None else axis), keepdims=True)
    return x * _ops().rsqrt(_ops().maximum(squares, epsilon))


def _norm(tensor: Any, ord: Any = "euclidean", axis: Any = None, keepdims: Any = None) -> Any:
    if ord not in ("euclidean", 2, 1) or (isinstance(axis, list | tuple) and ord != "euclidean"):
        raise UnsupportedError(f"it takes a norm of the order {ord!r}")
    if ord == 1:
        return reduction("sum", _ops().abs(tensor), axis, keepdims)
    return _ops().sqrt(reduction("sum", _ops().square(tensor), axis, keepdims))


def _bias_add(value: Any, bias: Any, data_format: str | None = None) -> Any:
    if (data_format or "").startswith("NC"):
        bias = np.reshape(fixed(bias), (-1, *[1] * (len(value.shape) - 2)))
    return _binary("add", value, bias)


def _squeeze(input: Any, axis: Any = None, squeeze_dims: Any = None) -> Any:
    axis = squeeze_dims if axis is None else axis
    if axis is None:
        axis = [place for place, size in enumerate(input.shape) if size == 1]
    for each in sorted(
        (a % len(input.shape) for a in np.ravel(fixed(axis)).tolist()), reverse=True
    ):
        input = _ops().squeeze(input, axis=each)
    return input


def _resize_v1(
    images: Any,
    size: Any,
    method: Any = "bilinear",
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Any:
    grid = "corners" if align_corners else "centres" if half_pixel_centers else "origin"
    return image_functions.resize(
        images, size, {0: "bilinear", 1: "nearest"}.get(method, method), grid
    )


def functions() -> dict[str, Callable[..., Any]]:
    """By their names without `math.`, `nn.` or `linalg.`. `v1.` marks TensorFlow 1's meaning."""
    ops, layers, partial = _ops(), import_keras().layers, functools.partial
    return {
        **{name: partial(_unary, op) for name, op in _UNARY.items()},
        **{name: partial(_binary, op) for name, op in _BINARY.items()},
        **{name: partial(reduction, op) for name, op in _REDUCTIONS.items()},
        **dict.fromkeys(("constant", "convert_to_tensor"), constant),
        "getitem": _getitem,
        "shape": lambda input, out_type=None: shape_of(input),
        "reshape": reshape,
        "concat": concat,
        "stack": stack,
        "split": _split,
        "unstack": lambda value, num=None, axis=0: ops.unstack(value, num, fixed(axis)),
        "transpose": lambda a, perm=None: ops.transpose(a, fixed(perm)),
        "expand_dims": lambda input, axis=None, dim=None: ops.expand_dims(
            input, fixed(dim if axis is None else axis)
        ),
        "squeeze": _squeeze,
        "tile": lambda input, multiples: ops.tile(input, fixed(multiples)),
        "repeat": lambda input, repeats, axis=None: ops.repeat(input, fixed(repeats), fixed(axis)),
        "reverse": lambda tensor, axis: ops.flip(tensor, _axes(axis)),
        "gather": lambda params, indices, axis=0: ops.take(
            params,
            indices if is_tensor(indices) else np.array(fixed(indices), "int32"),
            axis=fixed(axis or 0),
        ),
        "pad": _pad,
        "cast": cast,
        "to_float": lambda x: cast(x, "float32"),
        "zeros_like": lambda input, dtype=None: ops.zeros_like(input, dtype),
        "ones_like": lambda input, dtype=None: ops.ones_like(input, dtype),
        "one_hot": lambda indices, depth: ops.one_hot(indices, fixed(depth), dtype="float32"),
        "matmul": _matmul,
        "einsum": lambda equation, *inputs: ops.einsum(equation, *operands(*inputs)),
        "where": _where,
        "v1.where": partial(_where, picks_rows=True),
        "add_n": lambda inputs: functools.reduce(partial(_binary, "add"), inputs),
        "squared_difference": lambda x, y: ops.square(_binary("subtract", x, y)),
        "bias_add": _bias_add,
        "clip_by_value": lambda t, clip_value_min, clip_value_max: _binary(
            "maximum", _binary("minimum", t, clip_value_max), clip_value_min
        ),
        "cumsum": lambda x, axis=0: ops.cumsum(x, fixed(axis)),
        "argmax": lambda input, axis=0, output_type=None: ops.argmax(input, fixed(axis or 0)),
        "argmin": lambda input, axis=0, output_type=None: ops.argmin(input, fixed(axis or 0)),
        "softmax": lambda logits, axis=None: ops.softmax(logits, -1 if axis is None else axis),
        "log_softmax": lambda logits, axis=None: ops.log_softmax(
            logits, -1 if axis is None else axis
        ),
        "leaky_relu": lambda features, alpha=0.2: layers.LeakyReLU(alpha)(features),
        "gelu": lambda features, approximate=False: ops.gelu(features, approximate),
        "l2_normalize": l2_normalize,
        "norm": _norm,
        "depth_to_space": lambda input, block_size, data_format="NHWC": (
            image_functions.depth_to_space(input, _if_last(data_format, block_size))
        ),
        "space_to_depth": lambda input, block_size, data_format="NHWC": (
            image_functions.space_to_depth(input, _if_last(data_format, block_size))
        ),
        **dict.fromkeys(
            ("lrn", "local_response_normalization"), image_functions.local_response_normalization
        ),
        "image.rgb_to_grayscale": image_functions.rgb_to_grayscale,
        "image.resize": lambda images, size, method="bilinear": image_functions.resize(
            images, size, method, "centres"
        ),
        **dict.fromkeys(("v1.image.resize", "image.resize_images"), _resize_v1),
        "image.resize_bilinear": lambda images, size, *more, **named: _resize_v1(
            images, size, "bilinear", *more, **named
        ),
        "image.resize_nearest_neighbor": lambda images, size, *more, **named: _resize_v1(
            images, size, "nearest", *more, **named
        ),
    }


def _if_last(data_format: str, value: Any) -> Any:
    if data_format != "NHWC":
        raise UnsupportedError("it has the channels first")
    return value

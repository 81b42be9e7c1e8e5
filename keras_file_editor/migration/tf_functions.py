"""TensorFlow's functions as Keras operations."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..model.graph import Component, Value, built_in, find_all
from .tf_graph_ops import TfCall

Translated = tuple[Component, list[Any]]  # The operation, and what it is called on.
Sources = dict[Component, TfCall]  # What each op layer that is called once computes.

_UNARY = {
    **{
        n: f"numpy.{n.title()}"
        for n in ("abs", "exp", "expm1", "log", "log1p", "sqrt", "square", "sign", "sin", "cos")
    },
    **{
        n: f"numpy.{n.title()}"
        for n in ("tan", "tanh", "floor", "ceil", "round", "negative", "reciprocal", "copy")
    },
    **{
        n: f"nn.{n.title()}"
        for n in ("relu", "relu6", "elu", "selu", "sigmoid", "softplus", "softsign", "silu")
    },
    **{
        "swish": "nn.Silu",
        "log_sigmoid": "nn.LogSigmoid",
        "rsqrt": "math.Rsqrt",
        "erf": "math.Erf",
    },
    **{"neg": "numpy.Negative", "identity": "numpy.Copy", "logical_not": "numpy.LogicalNot"},
    **{
        "zeros_like": "numpy.ZerosLike",
        "ones_like": "numpy.OnesLike",
        "stop_gradient": "core.StopGradient",
    },
}
_BINARY = {
    **{
        n: n.title()
        for n in ("add", "subtract", "multiply", "maximum", "minimum", "greater", "less", "equal")
    },
    **dict.fromkeys(("truediv", "divide", "realdiv"), "TrueDivide"),
    **{
        "pow": "Power",
        "floordiv": "FloorDivide",
        "floormod": "Mod",
        "eq": "Equal",
        "ne": "NotEqual",
    },
    **{"greater_equal": "GreaterEqual", "less_equal": "LessEqual", "not_equal": "NotEqual"},
    **{"logical_and": "LogicalAnd", "logical_or": "LogicalOr", "divide_no_nan": "DivideNoNan"},
}
_REDUCTIONS = {
    **{
        f"reduce_{n}": n.title() for n in ("mean", "sum", "max", "min", "prod", "std", "all", "any")
    },
    "reduce_variance": "Var",
}


class UnsupportedCallError(Exception):
    pass


def _op(path: str, *inputs: Any, **options: Any) -> Translated:
    """`path` is under `keras.src.ops`. Its settings must be fixed, not computed by the model."""
    module, _, class_name = f"keras.src.ops.{path}".rpartition(".")
    if any(find_all(Value, options)):
        raise UnsupportedCallError
    operation = Component(class_name, options, {"module": module, "registered_name": class_name})
    return operation, list(inputs)


def _operand(value: Any) -> Any:
    """A list of numbers as an array; a bare number stays weakly typed."""
    if not isinstance(value, list):
        return value
    if any(find_all(Value, value)):
        raise UnsupportedCallError
    dtype = {"f": "float32", "b": "bool"}.get(np.array(value).dtype.kind, "int32")
    return {"class_name": "__numpy__", "config": {"value": value, "dtype": dtype}}


def _index(item: Any) -> Any:
    if (
        isinstance(item, dict)
        and item.keys() == {"start", "stop", "step"}
        and not any(find_all(Value, item))
    ):
        return {"class_name": "__slice__", "config": item}
    if isinstance(item, dict) and item.get("class_name") == "__ellipsis__":
        return {"class_name": "__ellipsis__", "config": {}}
    if item is None or isinstance(item, int):
        return item
    raise UnsupportedCallError


def _source(value: Any, function: str, sources: Sources) -> TfCall | None:
    """The call that made a tensor, if it is a call of `function`."""
    call = sources.get(value.layer) if isinstance(value, Value) else None
    return call if call and call.function == function else None


def _is_batch_size(size: Any, x: Any, sources: Sources) -> bool:
    """Whether `size` is `tf.shape(x)[0]`."""
    item = _source(size, "getitem", sources)
    shape = (
        item and item.keywords["slice_spec"] in (0, [0]) and _source(item.first, "shape", sources)
    )
    return bool(shape and shape.first == x)


def _reshape(x: Any, shape: Any, sources: Sources) -> Translated:
    if stacked := _source(shape, "stack", sources):
        shape = stacked.first
    sizes = shape if isinstance(shape, list) else [shape] * 2
    dynamic = [size for size in sizes if isinstance(size, Value)]
    if len(dynamic) == 1 and -1 not in sizes:
        return _op(
            "numpy.Reshape", x, newshape=[-1 if isinstance(size, Value) else size for size in sizes]
        )
    if dynamic == sizes[:1] and _is_batch_size(sizes[0], x, sources):
        return built_in("Reshape", target_shape=sizes[1:]), [x]
    return _op("numpy.Reshape", x, newshape=shape)


def _arithmetic(name: str, x: Any, take: Any) -> Translated | None:
    if name in _UNARY:
        return _op(_UNARY[name], x)
    if name in _BINARY:
        return _op(f"numpy.{_BINARY[name]}", _operand(x), _operand(take("y")))
    if name in _REDUCTIONS:
        axis = take("axis", take("reduction_indices", None))
        keep = take("keepdims", None) or take("keep_dims", None)
        return _op(f"numpy.{_REDUCTIONS[name]}", x, axis=axis, keepdims=bool(keep))
    match name:
        case "softmax" | "log_softmax":
            axis = take("axis", None)
            return _op(
                "nn.Softmax" if name == "softmax" else "nn.LogSoftmax",
                x,
                axis=-1 if axis is None else axis,
            )
        case "leaky_relu":
            return built_in("LeakyReLU", negative_slope=take("alpha", 0.2)), [x]
        case "gelu":
            return _op("nn.Gelu", x, approximate=take("approximate", False))
        case "clip_by_value":
            return _op("numpy.Clip", x, x_min=take("clip_value_min"), x_max=take("clip_value_max"))
        case "cast":
            return _op("core.Cast", x, dtype=take("dtype"))
        case "matmul":
            left, right = (
                "ji" if take("transpose_a", 0) else "ij",
                "kj" if take("transpose_b", 0) else "jk",
            )
            operands = _operand(x), _operand(take("b"))
            if (left, right) == ("ij", "jk"):
                return _op("numpy.Matmul", *operands)
            return _op("numpy.Einsum", *operands, subscripts=f"...{left},...{right}->...ik")
        case "where":
            return _op("numpy.Where", x, _operand(take("x")), _operand(take("y")))
        case "cumsum":
            return _op("numpy.Cumsum", x, axis=take("axis", 0))
        case "add_n":
            return built_in("Add"), [x]
    return None


def _rearrangement(name: str, x: Any, take: Any, sources: Sources) -> Translated:
    match name:
        case "reshape":
            return _reshape(x, take("shape"), sources)
        case "transpose":
            return _op("numpy.Transpose", x, axes=take("perm", None))
        case "expand_dims":
            return _op("numpy.ExpandDims", x, axis=take("axis"))
        case "squeeze":
            return _op("numpy.Squeeze", x, axis=take("axis", take("squeeze_dims", None)))
        case "concat":
            return _op("numpy.Concatenate", x, axis=take("axis"))
        case "stack":
            return _op("numpy.Stack", x, axis=take("axis", 0))
        case "unstack":
            return _op("core.Unstack", x, num=take("num", None), axis=take("axis", 0))
        case "tile":
            return _op("numpy.Tile", x, repeats=take("multiples"))
        case "pad" if not take("constant_values", 0):
            return _op(
                "numpy.Pad", x, pad_width=take("paddings"), mode=take("mode", "constant").lower()
            )
        case "split":
            sizes, axis = take("num_or_size_splits"), take("axis", 0)
            if isinstance(sizes, list) and -1 in sizes[:-1]:
                raise UnsupportedCallError
            cuts = np.cumsum(sizes[:-1]).tolist() if isinstance(sizes, list) else sizes
            return _op("numpy.Split", x, indices_or_sections=cuts, axis=axis)
        case "getitem":
            index = take("slice_spec")
            return _op(
                "numpy.GetItem", x, [*map(_index, index if isinstance(index, list) else [index])]
            )
    raise UnsupportedCallError


def translate(call: TfCall, sources: Sources) -> Translated:
    """Raises `UnsupportedCallError`, or what a lookup raises on arguments of another form."""
    name, x, keywords = call.function, call.first, dict(call.keywords)
    found = _arithmetic(name, x, keywords.pop) or _rearrangement(name, x, keywords.pop, sources)
    # A zero is a value, but False is how an option is off.
    if any(v is not None and v is not False for k, v in keywords.items() if k != "name"):
        raise UnsupportedCallError
    return found

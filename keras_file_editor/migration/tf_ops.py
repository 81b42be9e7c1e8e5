"""TensorFlow op layers as Keras operations."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..model import config_tree
from ..model.config_tree import Entry
from ..runtime import built_ins
from . import tf_graph_ops
from .context import Context, Note, built_in, refusal
from .graphs import is_tensor

Call = tuple[Entry, list[Any]]  # The operation, and what it is called on.
Sources = dict[str, tf_graph_ops.Call]  # By the name of the op layer.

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


class _Unsupported(Exception):
    pass


_UNKNOWN_FORM = _Unsupported, KeyError, TypeError, ValueError, IndexError


def _op(path: str, *inputs: Any, **options: Any) -> Call:
    """`path` is under `keras.src.ops`. Its settings must be fixed, not computed by the model."""
    module, _, class_name = f"keras.src.ops.{path}".rpartition(".")
    if any(config_tree.entries(options)):
        raise _Unsupported
    entry = {**built_in(class_name, module, **options), "registered_name": class_name}
    return entry, list(inputs)


def _operand(value: Any) -> Any:
    """A list of numbers as an array; a bare number stays weakly typed."""
    if not isinstance(value, list):
        return value
    if any(config_tree.entries(value)):
        raise _Unsupported
    dtype = {"f": "float32", "b": "bool"}.get(np.array(value).dtype.kind, "int32")
    return {"class_name": "__numpy__", "config": {"value": value, "dtype": dtype}}


def _index(item: Any) -> Any:
    if (
        isinstance(item, dict)
        and item.keys() == {"start", "stop", "step"}
        and not any(config_tree.entries(item))
    ):
        return {"class_name": "__slice__", "config": item}
    if isinstance(item, dict) and item.get("class_name") == "__ellipsis__":
        return {"class_name": "__ellipsis__", "config": {}}
    if item is None or isinstance(item, int):
        return item
    raise _Unsupported


def _source(value: Any, function: str, sources: Sources) -> tf_graph_ops.Call | None:
    """The call that made a tensor, if it is a call of `function`."""
    call = sources.get(value["config"]["keras_history"][0]) if is_tensor(value) else None
    return call if call and call.function == function else None


def _is_batch_size(size: Any, x: Any, sources: Sources) -> bool:
    """Whether `size` is `tf.shape(x)[0]`."""
    item = _source(size, "getitem", sources)
    shape = (
        item and item.keywords["slice_spec"] in (0, [0]) and _source(item.first, "shape", sources)
    )
    return bool(shape and shape.first == x)


def _reshape(x: Any, shape: Any, sources: Sources) -> Call:
    if stacked := _source(shape, "stack", sources):
        shape = stacked.first
    sizes = shape if isinstance(shape, list) else [shape] * 2
    dynamic = [size for size in sizes if is_tensor(size)]
    if len(dynamic) == 1 and -1 not in sizes:
        return _op("numpy.Reshape", x, newshape=[-1 if is_tensor(size) else size for size in sizes])
    if dynamic == sizes[:1] and _is_batch_size(sizes[0], x, sources):
        return built_in("Reshape", target_shape=sizes[1:]), [x]
    return _op("numpy.Reshape", x, newshape=shape)


def _arithmetic(name: str, x: Any, take: Any) -> Call | None:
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


def _rearrangement(name: str, x: Any, take: Any, sources: Sources) -> Call:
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
                raise _Unsupported
            cuts = np.cumsum(sizes[:-1]).tolist() if isinstance(sizes, list) else sizes
            return _op("numpy.Split", x, indices_or_sections=cuts, axis=axis)
        case "getitem":
            index = take("slice_spec")
            return _op(
                "numpy.GetItem", x, [*map(_index, index if isinstance(index, list) else [index])]
            )
    raise _Unsupported


def _function(layer: Entry) -> str:
    options = config_tree.options_of(layer)
    return str(options.get("function") or options.get("node_def", {}).get("op"))


def _calls(layer: Entry) -> Iterator[tf_graph_ops.Call]:
    function = _function(layer)
    for node in layer["inbound_nodes"]:
        if layer["class_name"] == "TensorFlowOpLayer":
            yield tf_graph_ops.as_call(config_tree.options_of(layer), node["args"][0])
        elif any(module in function for module in ("backend", "image", "numpy")):
            raise _Unsupported  # Other functions under the same last name.
        else:
            yield tf_graph_ops.Call(
                function.rpartition(".")[2], node["args"][0], dict(node["kwargs"])
            )


def _convert(layer: Entry, sources: Sources) -> None:
    calls = []
    for name, x, keywords in _calls(layer):
        calls.append(
            _arithmetic(name, x, keywords.pop) or _rearrangement(name, x, keywords.pop, sources)
        )
        # A zero is a value, but False is how an option is off.
        if any(v is not None and v is not False for k, v in keywords.items() if k != "name"):
            raise _Unsupported
    entry = calls[0][0]
    accepted = built_ins.arguments(entry["class_name"], entry["module"])
    if accepted is None or any(other != entry for other, _ in calls):
        raise _Unsupported
    entry["config"].update({"name": layer["name"]} if "name" in accepted else {})
    layer.update(entry, inbound_nodes=[{"args": inputs, "kwargs": {}} for _, inputs in calls])


def _sources(layers: dict[str, Entry]) -> Sources:
    """By name, what each op layer that is called once computes."""
    found = {}
    for name, layer in layers.items():
        with contextlib.suppress(*_UNKNOWN_FORM):
            (found[name],) = _calls(layer)
    return found


def tf_op_layers(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    layers = {layer.get("name", ""): layer for layer in config_tree.layers_of(entry)}
    pending = {
        name: layer
        for name, layer in layers.items()
        if layer["class_name"] in config_tree.OP_LAYERS
    }
    if not pending or "output_layers" not in options:
        return
    sources, failed = _sources(pending), {}
    for name, layer in pending.items():
        function = _function(layer)
        try:
            _convert(layer, sources)
        except _UNKNOWN_FORM:
            failed[name] = function
    # What only computed a size for a reshape is no longer used.
    used, waiting = set(), [*config_tree.feeders(options["output_layers"])]
    for name in waiting:
        if name not in used and name in layers:
            used.add(name)
            waiting += config_tree.feeders(layers[name].get("inbound_nodes"))
    options["layers"] = [
        layer for name, layer in layers.items() if name in used or name not in pending
    ]
    for name in sorted(failed.keys() & used):
        yield refusal(
            f"Its layer {name!r} calls TensorFlow's {failed[name]} in a way that has no "
            f"exact counterpart."
        )
    if pending.keys() - failed.keys():
        yield Note("TensorFlow op layers are gone; Keras operations take their place.")

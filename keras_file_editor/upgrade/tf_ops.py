"""TensorFlow op layers as Keras operations."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import config_tree
from ..config_tree import Entry
from ..reference import built_ins
from .context import Context, Note, built_in, refusal
from .graphs import is_tensor

Call = tuple[Entry, list[Any]]  # The operation, and what it is called on.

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
# TensorFlow 2.0 to 2.3 saved graph ops: {op: (function, the names of its inputs after the first)}
_GRAPH_OPS = {
    **{
        op: (op.lower(), "")
        for op in ("Relu", "Relu6", "Elu", "Selu", "Sigmoid", "Tanh", "Softplus", "Softmax", "Abs")
    },
    **{
        op: (op.lower(), "")
        for op in ("Exp", "Log", "Sqrt", "Rsqrt", "Square", "Neg", "Identity", "Cast", "Squeeze")
    },
    **{op: (op.lower(), "y") for op in ("Add", "Maximum", "Minimum", "Pow", "RealDiv")},
    **{
        "AddV2": ("add", "y"),
        "Sub": ("subtract", "y"),
        "Mul": ("multiply", "y"),
        "BiasAdd": ("add", "y"),
    },
    **{op: (f"reduce_{op.lower()}", "axis") for op in ("Mean", "Sum", "Max", "Min", "Prod")},
    **{
        "Reshape": ("reshape", "shape"),
        "Transpose": ("transpose", "perm"),
        "Pad": ("pad", "paddings"),
    },
    **{
        "ExpandDims": ("expand_dims", "axis"),
        "LeakyRelu": ("leaky_relu", ""),
        "Tile": ("tile", "multiples"),
    },
    **{
        "StridedSlice": ("strided_slice", "begin end strides"),
        "ConcatV2": ("concat", ""),
        "Pack": ("stack", ""),
    },
    "Split": ("split", ""),
}
_GRAPH_DTYPES = {"DT_FLOAT": "float32", "DT_DOUBLE": "float64", "DT_HALF": "float16"}


class _Unsupported(Exception):
    pass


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


def _strided(keywords: dict[str, Any]) -> Iterator[Any]:
    """The index that StridedSlice's bit masks stand for."""
    for axis, (start, stop, step) in enumerate(
        zip(*(keywords.pop(k) for k in ("begin", "end", "strides")))
    ):
        bits = {
            k: keywords.get(f"{k}_mask", 0) >> axis & 1
            for k in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
        }
        if bits["ellipsis"] or bits["new_axis"] or bits["shrink_axis"]:
            yield (
                {"class_name": "__ellipsis__"}
                if bits["ellipsis"]
                else None
                if bits["new_axis"]
                else start
            )
        else:
            yield {
                "start": None if bits["begin"] else start,
                "stop": None if bits["end"] else stop,
                "step": step,
            }


def _reshape(x: Any, shape: Any, batch_of: dict[str, Any]) -> Call:
    sizes = shape if isinstance(shape, list) else [shape] * 2
    dynamic = [size for size in sizes if is_tensor(size)]
    if len(dynamic) == 1 and -1 not in sizes:
        return _op("numpy.Reshape", x, newshape=[-1 if is_tensor(size) else size for size in sizes])
    if dynamic == sizes[:1] and batch_of.get(dynamic[0]["config"]["keras_history"][0]) == x:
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


def _rearrangement(name: str, x: Any, take: Any, batch_of: dict[str, Any]) -> Call:
    match name:
        case "reshape":
            return _reshape(x, take("shape"), batch_of)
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


def _from_graph_op(options: dict[str, Any], tensors: Any) -> tuple[str, Any, dict[str, Any]]:
    """A TensorFlowOpLayer as the function, first argument and keywords of a TFOpLambda."""
    op, inputs = options["node_def"]["op"], list(tensors)
    for index, value in sorted((int(i), v) for i, v in (options.get("constants") or {}).items()):
        inputs.insert(index, value)
    name, rest = _GRAPH_OPS[op]
    keywords = dict(zip(rest.split(), inputs[1:]))
    for key, held in options["node_def"].get("attr", {}).items():
        ((kind, value),) = held.items()
        if key == "DstT":
            keywords["dtype"] = _GRAPH_DTYPES.get(value, value.removeprefix("DT_").lower())
        elif key == "data_format" and value != "TkhXQw==":  # Base64 for NHWC.
            raise _Unsupported
        elif kind in ("i", "b", "f", "list") and key not in ("N", "Truncate"):
            keywords[key] = (
                [*map(int, value.get("i", ()))] or None
                if kind == "list"
                else int(value)
                if kind == "i"
                else value
            )
    if op == "StridedSlice":
        return "getitem", inputs[0], {"slice_spec": [*_strided(keywords)]}
    if op == "Split":
        return name, inputs[1], {"axis": inputs[0], "num_or_size_splits": keywords["num_split"]}
    if op in ("ConcatV2", "Pack"):
        return (
            (name, inputs[:-1], {"axis": inputs[-1]})
            if op == "ConcatV2"
            else (name, inputs, keywords)
        )
    return name, inputs[0], keywords


def _function(layer: Entry) -> str:
    options = config_tree.options_of(layer)
    return str(options.get("function") or options.get("node_def", {}).get("op"))


def _convert(layer: Entry, batch_of: dict[str, Any]) -> None:
    calls = []
    for node in layer["inbound_nodes"]:
        name, x, keywords = (
            _function(layer).rpartition(".")[2],
            node["args"][0],
            dict(node["kwargs"]),
        )
        if layer["class_name"] == "TensorFlowOpLayer":
            name, x, keywords = _from_graph_op(config_tree.options_of(layer), x)
        elif (
            "backend" in _function(layer)
            or "image" in _function(layer)
            or "numpy" in _function(layer)
        ):
            raise _Unsupported  # Other functions under the same last name.
        calls.append(
            _arithmetic(name, x, keywords.pop) or _rearrangement(name, x, keywords.pop, batch_of)
        )
        if any(value not in (None, False) for key, value in keywords.items() if key != "name"):
            raise _Unsupported
    entry = calls[0][0]
    accepted = built_ins.arguments(entry["class_name"], entry["module"])
    if accepted is None or any(other != entry for other, _ in calls):
        raise _Unsupported
    entry["config"].update({"name": layer["name"]} if "name" in accepted else {})
    layer.update(entry, inbound_nodes=[{"args": inputs, "kwargs": {}} for _, inputs in calls])


def _batch_sizes(layers: dict[str, Entry]) -> dict[str, Any]:
    """{layer: the tensor whose batch size it gives}, for `tf.shape(x)[0]`."""
    found = {}
    for name, layer in layers.items():
        for node in layer["inbound_nodes"][:1] if _function(layer).endswith("getitem") else ():
            source = layers.get(next(config_tree.feeders(node["args"]), ""))
            is_shape = source and _function(source).rpartition(".")[2] == "shape"
            if source and is_shape and node["kwargs"].get("slice_spec") == 0:
                found[name] = source["inbound_nodes"][0]["args"][0]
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
    batch_of, failed = _batch_sizes(pending), {}
    for name, layer in pending.items():
        function = _function(layer)
        try:
            _convert(layer, batch_of)
        except (_Unsupported, KeyError, TypeError, ValueError, IndexError):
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

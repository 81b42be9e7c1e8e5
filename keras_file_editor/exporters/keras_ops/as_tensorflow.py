"""Keras operations as the TensorFlow op layers of Keras 2.

Keras promotes dtypes as NumPy does and TensorFlow does not, so each cast is written out.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...model.graph import Component, Value, find_all
from ...ops.handlers import Handlers
from ...ops.saved_calls import SavedCall, as_json
from ...ops.sizes import UnsupportedError
from ...runtime.keras_internals import import_keras

OPERATIONS = Handlers()  # By the class of the operation.
_MATH = (
    "Abs Exp Expm1 Log Log1p Sqrt Rsqrt Square Sign Negative Reciprocal Floor Ceil Sin Cos Tan "
    "Sinh Cosh Tanh Sigmoid Softplus Erf Erfinv"
)
_UNARY = {
    **{name: f"math.{name.lower()}" for name in _MATH.split()},
    **{f"Arc{name}": f"math.a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: f"nn.{name.lower()}" for name in ("Relu", "Relu6", "Selu", "Softsign", "Silu")},
    **dict.fromkeys(("Copy", "Cast", "ConvertToTensor"), "identity"),
    "Absolute": "math.abs",
    "LogicalNot": "math.logical_not",
    "StopGradient": "stop_gradient",
    "ZerosLike": "zeros_like",
    "OnesLike": "ones_like",
}
_ARITHMETIC = {
    **{n: f"math.{n.lower()}" for n in ("Add", "Subtract", "Multiply", "Maximum", "Minimum")},
    **dict.fromkeys(("Divide", "TrueDivide"), "realdiv"),
    **{f"Logical{name}": f"math.logical_{name.lower()}" for name in ("And", "Or", "Xor")},
    "FloorDivide": "math.floordiv",
    "Mod": "math.floormod",
    "Power": "math.pow",
    "DivideNoNan": "math.divide_no_nan",
}
_COMPARISONS = {
    **{name: f"math.{name.lower()}" for name in ("Equal", "Less", "Greater")},
    **{f"{name}Equal": f"math.{name.lower()}_equal" for name in ("Not", "Less", "Greater")},
}
_REDUCTIONS = {
    **{
        n: f"math.reduce_{n.lower()}" for n in "Sum Mean Max Min Prod Std Any All Logsumexp".split()
    },
    "Amax": "math.reduce_max",
    "Amin": "math.reduce_min",
    "Var": "math.reduce_variance",
}


def _tf(call: SavedCall, function: str, first: Any, **keywords: Any) -> Value:
    """Add an op layer that calls `tf.<function>(first, **keywords)`, and return its output."""
    kind = "SlicingOpLambda" if function == "__operators__.getitem" else "TFOpLambda"
    layer = Component(kind, {"function": function})
    arguments = {key: as_json(value) for key, value in keywords.items()}
    return call.rewriter.add_call(call.graph, call.name, layer, first, **arguments)


def _in_dtype(call: SavedCall, operand: Any, dtype: str | None = None) -> Any:
    """A tensor or a constant in `dtype`, which is by default that of the result."""
    dtype = dtype or call.dtype(call.output)
    if not isinstance(operand, Value):
        return np.asarray(operand, "float64" if "float" in dtype else dtype)
    # Keras 2 may have int64 where Keras 3 says int32, so an integer tensor is always cast.
    is_known = call.dtype(operand) == dtype and "int" not in dtype
    return operand if is_known else _tf(call, "cast", operand, dtype=dtype)


def _as_tensor(call: SavedCall, operand: Any, like: Value) -> Value:
    """The operand as a tensor. A constant gets the dtype of `like`, and a shape that fits it."""
    if isinstance(operand, Value):
        return operand
    # An op layer needs a tensor to start from, so a constant becomes `zeros_like(like) + constant`.
    function = "math.logical_or" if operand.dtype == bool else "math.add"
    return _tf(call, function, _tf(call, "zeros_like", like), y=operand)


@OPERATIONS.handles(*_ARITHMETIC, *_COMPARISONS)
def _binary(call: SavedCall) -> Value:
    """Arithmetic or a comparison.

    Both operands are first cast to the dtype that Keras would compute in.
    """
    if call.kind in _ARITHMETIC:
        function, dtype = _ARITHMETIC[call.kind], None  # It computes in its result's dtype.
    else:
        # A comparison gives booleans, so its operands decide. A constant counts as a Python type.
        kinds = (
            call.dtype(x) if isinstance(x, Value) else type(np.ravel(x)[0].item())
            for x in call.args
        )
        function, dtype = _COMPARISONS[call.kind], import_keras().backend.result_type(*kinds)
    first, second = (_in_dtype(call, operand, dtype) for operand in call.args)
    return _tf(call, function, _as_tensor(call, first, like=second), y=second)


@OPERATIONS.handles("Where")
def _where(call: SavedCall) -> Value:
    """`where(condition, x, y)`. Keras saves `x` and `y` as arguments or as options."""
    condition, *others = call.args
    others += [call.options[key] for key in ("x1", "x2") if call.options.get(key) is not None]
    if len(others) != 2 or not isinstance(condition, Value):
        raise UnsupportedError("of these operands")
    x, y = (_in_dtype(call, operand) for operand in others)
    if not isinstance(x, Value):
        like = y if isinstance(y, Value) else _in_dtype(call, condition)
        x = _as_tensor(call, x, like)
    return _tf(call, "where", _in_dtype(call, condition, "bool"), x=x, y=y)


@OPERATIONS.handles(*_REDUCTIONS)
def _reduce(call: SavedCall) -> Value:
    call.require_unset("initial")
    (x,), keepdims = call.args, call.options["keepdims"]
    operand, reduced_axes = _in_dtype(call, x), call.axes_option(x)
    return _tf(call, _REDUCTIONS[call.kind], operand, axis=reduced_axes, keepdims=keepdims)


def _axis(call: SavedCall) -> int:
    if not isinstance(axis := call.options.get("axis"), int):
        raise UnsupportedError("without one `axis`")
    return axis


@OPERATIONS.handles("Argmax", "Argmin")
def _arg_extreme(call: SavedCall) -> Value:
    call.require_unset("keepdims")
    return _tf(
        call, f"math.{call.kind.lower()}", call.args[0], axis=_axis(call), output_type="int32"
    )


def _tensors(call: SavedCall, operands: list[Any]) -> list[Value]:
    """The operands in the result's dtype. None of them may be a constant."""
    if not all(isinstance(operand, Value) for operand in operands):
        raise UnsupportedError("of a constant")
    return [_in_dtype(call, operand) for operand in operands]


@OPERATIONS.handles("Concatenate", "Stack")
def _join(call: SavedCall) -> Value:
    function = "stack" if call.kind == "Stack" else "concat"
    parts = call.args[0]
    return _tf(call, function, _tensors(call, parts), axis=_axis(call))


def _is_plain_key(key: Any) -> bool:
    """Whether it is a whole number, None, `...`, or a slice of those."""
    parts = (key.start, key.stop, key.step) if isinstance(key, slice) else (key,)
    return all(part is None or part is ... or type(part) is int for part in parts)


def _without_ellipsis(keys: list[Any], rank: int) -> list[Any]:
    """For a tensor of rank 3, `[..., 0]` becomes `[:, :, 0]`."""
    if ... not in keys:
        return keys
    place = keys.index(...)
    indexed_axes = [key for key in keys if key not in (None, ...)]
    whole_axes = [slice(None)] * (rank - len(indexed_axes))
    return [*keys[:place], *whole_axes, *keys[place + 1 :]]


def _index(call: SavedCall, x: Value, key: Any) -> Value:
    """`x[key]` as a slicing op layer, which takes only numbers, slices and new axes."""
    keys = key if isinstance(key, list) else [key]
    rank = len(call.shape(x))
    # `x[[0, 2]]` picks rows and `x[0, 2]` does not. Only the saved call tells the two apart.
    saved_key = call.output.layer.calls[call.output.call_number].args[-1]
    was_a_list = isinstance(saved_key, list)
    picks_rows = was_a_list and call.kind == "GetItem" and all(isinstance(k, int) for k in keys)
    if picks_rows or not all(map(_is_plain_key, keys)):
        raise UnsupportedError("with anything but numbers and slices")
    spec = [
        {"start": k.start, "stop": k.stop, "step": k.step} if isinstance(k, slice) else k
        for k in _without_ellipsis(keys, rank)
    ]
    return _tf(call, "__operators__.getitem", x, slice_spec=spec)


@OPERATIONS.handles("Split")
def _split(call: SavedCall) -> list[Value]:
    """Equal parts are TensorFlow's `split`. Parts that are cut at given indices become slices."""
    (x,), cuts = call.args, as_json(call.options["indices_or_sections"])
    if isinstance(cuts, int):
        layer = _tf(call, "split", x, num_or_size_splits=cuts, axis=_axis(call)).layer
        return [Value(layer, output_number=number) for number in range(cuts)]
    split_axis = call.axes_option(x)[0]  # Counted from the front.
    earlier_axes = [slice(None)] * split_axis
    starts, stops = [0, *cuts], [*cuts, None]
    return [_index(call, x, [*earlier_axes, slice(*ends)]) for ends in zip(starts, stops)]


@OPERATIONS.handles("Unstack")
def _unstack(call: SavedCall) -> list[Value]:
    x = call.args[0]
    count = call.options.get("num") or call.shape(x)[_axis(call)]
    layer = _tf(call, "unstack", x, num=count, axis=_axis(call)).layer
    return [Value(layer, output_number=number) for number in range(count or 0)]


@OPERATIONS.handles("ExpandDims")
def _expand(call: SavedCall) -> Value:
    """Keras may add several axes at once, and TensorFlow adds one at a time."""
    x = call.args[0]
    new_axes = call.axes_option(call.output)  # The `axis` option, as rising places in the result.
    for axis in new_axes:
        x = _tf(call, "expand_dims", x, axis=axis)
    return x


@OPERATIONS.handles("Tile")
def _tile(call: SavedCall) -> Value:
    x = call.args[0]
    repeats, rank = np.ravel(call.options["repeats"]).tolist(), len(call.shape(x))
    if len(repeats) > rank:
        raise UnsupportedError("that adds axes")
    # Keras's repeats may be for the last axes only. TensorFlow needs one for each axis.
    return _tf(call, "tile", x, multiples=[1] * (rank - len(repeats)) + repeats)


@OPERATIONS.handles("Pad")
def _pad(call: SavedCall) -> Value:
    x, *other_args = call.args  # Keras saves `constant_values` as an argument or as an option.
    value = other_args[0] if other_args else call.options.get("constant_values")
    mode = call.options["mode"]
    if mode not in ("constant", "reflect", "symmetric") or isinstance(value, list):
        raise UnsupportedError("in this mode")
    # TensorFlow needs a (before, after) for each axis.
    widths = np.broadcast_to(call.options["pad_width"], (len(call.shape(x)), 2))
    filling = _in_dtype(call, value or 0)
    return _tf(call, "pad", x, paddings=widths, mode=mode.upper(), constant_values=filling)


@OPERATIONS.handles("Matmul", "Dot")
def _matmul(call: SavedCall) -> Value:
    """A tensor times a tensor or a constant, each with two axes or more."""
    first, second = (_in_dtype(call, operand) for operand in call.args)
    ranks = [len(call.shape(x)) if isinstance(x, Value) else np.ndim(x) for x in call.args]
    # `dot(a, b)` is the same as `matmul(a, b)` only while `b` is a matrix.
    differs_from_matmul = call.kind == "Dot" and ranks[1] > 2
    if not isinstance(first, Value) or min(ranks) < 2 or differs_from_matmul:
        raise UnsupportedError("of these operands")
    return _tf(call, "linalg.matmul", first, b=second)


@OPERATIONS.handles("Resize")
def _resize(call: SavedCall) -> Value:
    """`tf.image.resize` gives float32, so the result is cast back."""
    call.require_unset("crop_to_aspect_ratio", "pad_to_aspect_ratio")
    options, (x,) = call.options, call.args
    if options.get("data_format") == "channels_first" or "float" not in call.dtype(x):
        raise UnsupportedError("of whole numbers, or with channels first")
    given = {"size": options["size"], "antialias": options["antialias"]}
    resized = _tf(call, "image.resize", x, method=options["interpolation"], **given)
    return _tf(call, "cast", resized, dtype=call.dtype(call.output))


@OPERATIONS.handles("Elu")
def _elu(call: SavedCall) -> Value:
    if call.options["alpha"] != 1:
        raise UnsupportedError("with this `alpha`")
    return _tf(call, "nn.elu", _in_dtype(call, call.args[0]))


def _handler_for(function: str, **names: str) -> Callable[[SavedCall], Value]:
    """A handler that turns an operation on one tensor into a call of `tf.<function>`.

    `names` is {TensorFlow's keyword: Keras's option}.
    """

    def translate(call: SavedCall) -> Value:
        if any(call.options.get(name) is None for name in names.values()):
            raise UnsupportedError(f"without `{'` and `'.join(names.values())}`")
        if any(find_all(Value, [*call.options.values()])):
            raise UnsupportedError("with a setting that is a tensor")
        keywords = {keyword: call.options[name] for keyword, name in names.items()}
        return _tf(call, function, _in_dtype(call, call.args[0]), **keywords)

    return translate


@OPERATIONS.handles("Softmax", "LogSoftmax")
def _softmax(call: SavedCall) -> Value:
    function = "nn.softmax" if call.kind == "Softmax" else "nn.log_softmax"
    return _tf(call, function, _in_dtype(call, call.args[0]), axis=_axis(call))


@OPERATIONS.handles("Round")
def _round(call: SavedCall) -> Value:
    call.require_unset("decimals")
    return _tf(call, "math.round", call.args[0])


@OPERATIONS.handles("OneHot")
def _one_hot(call: SavedCall) -> Value:
    indices, options = _in_dtype(call, call.args[0], "int32"), call.options
    given = {"depth": options["num_classes"], "axis": options["axis"]}
    return _tf(call, "one_hot", indices, dtype=call.dtype(call.output), **given)


@OPERATIONS.handles("GetItem")
def _get_item(call: SavedCall) -> Value:
    return _index(call, *call.args)  # The tensor and the key.


@OPERATIONS.handles("Squeeze")
def _squeeze(call: SavedCall) -> Value:
    return _tf(call, "squeeze", call.args[0], axis=call.options.get("axis"))


@OPERATIONS.handles("Flip")
def _flip(call: SavedCall) -> Value:
    x = call.args[0]
    flipped_axes = call.axes_option(x)  # The `axis` option, or all axes without one.
    return _tf(call, "reverse", x, axis=flipped_axes)


@OPERATIONS.handles("Transpose")
def _transpose(call: SavedCall) -> Value:
    order = [axis % len(call.shape(call.output)) for axis in call.options.get("axes") or ()]
    return _tf(call, "transpose", call.args[0], perm=order or None)  # None reverses the axes.


for _name, _function in _UNARY.items():
    OPERATIONS.handles(_name)(_handler_for(_function))
OPERATIONS.handles("Reshape")(_handler_for("reshape", shape="newshape"))
OPERATIONS.handles("BroadcastTo")(_handler_for("broadcast_to", shape="shape"))
OPERATIONS.handles("Repeat")(_handler_for("repeat", repeats="repeats", axis="axis"))
OPERATIONS.handles("Roll")(_handler_for("roll", shift="shift", axis="axis"))
OPERATIONS.handles("Cumsum")(_handler_for("math.cumsum", axis="axis"))
OPERATIONS.handles("Cumprod")(_handler_for("math.cumprod", axis="axis"))
OPERATIONS.handles("Clip")(
    _handler_for("clip_by_value", clip_value_min="x_min", clip_value_max="x_max")
)
OPERATIONS.handles("LeakyRelu")(_handler_for("nn.leaky_relu", alpha="negative_slope"))
OPERATIONS.handles("Gelu")(_handler_for("nn.gelu", approximate="approximate"))

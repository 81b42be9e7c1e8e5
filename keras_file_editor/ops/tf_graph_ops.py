"""The graph ops that TensorFlow saved up to 2.3, as the Python calls that it saved later."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..base import names
from ..model import elementwise


class TfCall(NamedTuple):
    function: str
    first: Any
    keywords: dict[str, Any]


# {op: its function}, where that is not the op's name in snake case.
_FUNCTIONS = {
    **{op: f"reduce_{op.lower()}" for op in ("Mean", "Sum", "Max", "Min", "Prod", "All", "Any")},
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2"), "matmul"),
    **{
        op: each.functions[0]
        for op, each in elementwise.BY_TENSORFLOW_NAME.items()
        if each.functions
    },
    **{"SelectV2": "where", "MirrorPad": "pad", "BiasAdd": "add"},
    **{"ConcatV2": "concat", "Pack": "stack", "Unpack": "unstack", "SplitV": "split"},
}
# {function: the names of its inputs after the first}. Any other's second input is `y`.
_INPUTS = {
    **{"reshape": "shape", "transpose": "perm", "pad": "paddings", "tile": "multiples"},
    **{"expand_dims": "axis", "cumsum": "axis", "matmul": "b", "where": "x y"},
    **{"strided_slice": "begin end strides", "split": "num_or_size_splits axis"},
    "clip_by_value": "clip_value_min clip_value_max",
}
_ATTRIBUTES = {"adj_x": "transpose_a", "adj_y": "transpose_b"}
_WITHOUT_EFFECT = ("N", "Truncate", "num_split", "incompatible_shape_error")
_DTYPES = {"DT_FLOAT": "float32", "DT_DOUBLE": "float64", "DT_HALF": "float16"}
# A graph op's strings are in base64. These are NHWC, REFLECT and SYMMETRIC.
_TEXTS = {"TkhXQw==": None, "UkVGTEVDVA==": "reflect", "U1lNTUVUUklD": "symmetric"}


def strided_index(keywords: dict[str, Any]) -> Iterator[Any]:
    """The items of the index that StridedSlice's bounds and bit masks stand for.

    A slice and an ellipsis are dicts, as a config has them.
    """

    def is_set(kind: str, axis: int) -> bool:
        return bool(keywords.get(f"{kind}_mask", 0) >> axis & 1)

    bounds = zip(keywords["begin"], keywords["end"], keywords["strides"])
    for axis, (start, stop, step) in enumerate(bounds):
        if is_set("ellipsis", axis):
            yield {"class_name": "__ellipsis__"}
        elif is_set("new_axis", axis):
            yield None
        elif is_set("shrink_axis", axis):
            yield start
        else:
            yield {
                "start": None if is_set("begin", axis) else start,
                "stop": None if is_set("end", axis) else stop,
                "step": step,
            }


def _keywords(attributes: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """A graph op's attributes as the keyword arguments of its Python function."""
    for key, attribute in attributes.items():
        ((kind, value),) = attribute.items()  # Such as {"i": "2"} or {"type": "DT_FLOAT"}.
        if key == "DstT":  # The type that a Cast gives.
            yield "dtype", _DTYPES.get(value, value.removeprefix("DT_").lower())
        elif kind == "list":  # Whole numbers, as {"i": ["1", "2"]}.
            yield key, [*map(int, value.get("i", ()))] or None
        elif kind == "s":  # A string.
            yield key, _TEXTS[value]
        elif kind != "type" and key not in _WITHOUT_EFFECT:
            yield _ATTRIBUTES.get(key, key), int(value) if kind == "i" else value


def as_call(options: dict[str, Any], tensors: list[Any]) -> TfCall:
    """The Python call for a TensorFlowOpLayer with these settings, on these tensors.

    Raises KeyError or ValueError for an op that is not as expected.
    """
    op, attributes = options["node_def"]["op"], options["node_def"].get("attr", {})
    inputs, keywords = list(tensors), dict(_keywords(attributes))
    constants = options.get("constants") or {}  # By their place among the op's inputs.
    for index, value in sorted((int(place), value) for place, value in constants.items()):
        inputs.insert(index, value)
    function = _FUNCTIONS.get(op) or names.class_key(op)
    if op == "ConcatV2":
        return TfCall(function, inputs[:-1], {"axis": inputs[-1]})  # Its last input is the axis.
    if op in ("Pack", "AddN"):  # Their functions take all the inputs as one list.
        return TfCall(function, inputs, keywords)
    if op == "Split":  # The op has (axis, value), and the function (value, count, axis).
        inputs = [inputs[1], int(attributes["num_split"]["i"]), inputs[0]]
    keyword_names = (
        ["axis"] if function.startswith("reduce_") else _INPUTS.get(function, "y").split()
    )
    # The first input goes by position, and the others by name. An op may have only the first.
    keywords |= dict(zip(keyword_names, inputs[1:], strict=len(inputs) > 1))
    if op == "StridedSlice":
        return TfCall("getitem", inputs[0], {"slice_spec": [*strided_index(keywords)]})
    return TfCall(function, inputs[0], keywords)

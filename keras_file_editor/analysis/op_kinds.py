"""One form for the layers and operations that compute the same, and what each form does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..base import names
from ..model import elementwise, layer_facts

Form = tuple[str, dict[str, Any]]  # A kind of op, and its settings.

_ACTIVATION_OPS = {
    *("Relu", "Relu6", "Sigmoid", "Tanh", "Silu", "Selu", "Softplus", "Softsign", "HardSigmoid"),
    *("HardSilu", "LogSigmoid", "Mish"),
}
# Any other, such as `log_softmax`, `glu` or a user's own, may look along an axis.
_ELEMENTWISE_ACTIVATIONS = {
    *map(names.class_key, _ACTIVATION_OPS),
    *("elu", "gelu", "approximate gelu", "celu", "exponential", "leaky_relu", "hard_tanh"),
    *("hard_shrink", "soft_shrink", "tanh_shrink", "squareplus", "sparse_plus", "sparse_sigmoid"),
}
_RENAMED = {"Divide": "TrueDivide", "Abs": "Absolute", "Copy": "Identity"}
_ELEMENTWISE_OPS = {
    *(name.title().replace("_", "") for name in elementwise.BY_NAME),
    *("Absolute", "Clip", "Cast", "LeakyRelu", "Where"),
}
# The `axis` of these is one of their output's, which has one more than their input.
_ADD_AN_AXIS = {"ExpandDims", "Stack", "OneHot"}
REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Amax", "Amin", "Any", "All", "Std", "Var")


def is_commutative(kind: str) -> bool:
    """Whether the order of its inputs does not change its result."""
    return layer_facts.of(kind).is_commutative or kind in ("LogicalAnd", "LogicalOr")


def is_elementwise(kind: str, settings: Mapping[str, Any]) -> bool:
    """Whether each output element is made from the same element of each input, in the same way."""
    if any(isinstance(value, list | dict) for value in settings.values()):
        return False
    if kind == "Activation":
        return settings.get("activation") in _ELEMENTWISE_ACTIVATIONS
    return layer_facts.of(kind).is_elementwise or kind in _ELEMENTWISE_OPS


def treats_steps_alike(kind: str, settings: Mapping[str, Any]) -> bool:
    """Whether it gives the same with and without a TimeDistributed around it."""
    if layer_facts.of(kind).treats_steps_alike or kind == "Identity":
        return True
    if is_elementwise(kind, settings):
        return True
    is_along_features = layer_facts.of(kind).works_along_axis and settings.get("axis") == -1
    return is_along_features and not settings.get("training")


def activation_form(activation: Any) -> Form:
    """The op that an `activation` setting stands for."""
    if activation == "softmax":
        return "Softmax", {"axis": -1}
    if isinstance(activation, dict) and "class" in activation:  # A layer as the activation.
        settings = dict(activation)
        return usual_form(settings.pop("class"), settings)
    return ("Activation", {"activation": activation}) if activation else ("Identity", {})


def usual_form(kind: str, settings: dict[str, Any]) -> Form:
    """For example, `ReLU()` and `keras.ops.relu` both get the form of `Activation("relu")`."""
    dtype = {"dtype": settings["dtype"]} if "dtype" in settings else {}
    if activation := _as_activation(kind, settings):
        kind, settings = activation
        return kind, settings | dtype
    if kind == "Reshape" and len(settings.get("target_shape", ())) == 1:
        return "Flatten", dtype
    if kind == "Permute":
        return "Transpose", {"axes": [0, *settings["dims"]], **dtype}
    if kind == "StopGradient":
        return "Identity", {}
    cell = settings.get("cell")
    if kind == "RNN" and isinstance(cell, dict):
        name = cell["class"].removesuffix("Cell")
        if name in layer_facts.WITH_A_CELL and cell.get("dtype") == settings.get("dtype"):
            joined = settings | cell
            return name, {key: joined[key] for key in joined if key not in ("cell", "class")}
    return _RENAMED.get(kind, kind), settings


def as_rescaling(kind: str, settings: Mapping[str, Any]) -> Form | None:
    """`x / 255`, `x * (1 / 255)` and `Rescaling(1 / 255)` have one form. `x` is float32."""
    scale, *others = [value for key, value in settings.items() if key != "offset"] or [None]
    if others or settings.get("offset") or not isinstance(scale, int | float) or not scale:
        return None
    if kind == "TrueDivide" and "argument 1" in settings:
        scale = 1 / scale
    elif kind not in ("Multiply", "Rescaling"):
        return None
    return "Rescaling", {"scale": float(f"{scale:.7g}"), "offset": 0.0}


def _as_activation(kind: str, settings: Mapping[str, Any]) -> Form | None:
    """The form of a layer or an operation that is just an activation. None for any other."""
    if kind == "Activation":
        return activation_form(settings.get("activation"))
    if kind in _ACTIVATION_OPS:
        return activation_form(names.class_key(kind))
    if kind == "Gelu":
        return activation_form("approximate gelu" if settings.get("approximate") else "gelu")
    if kind in ("LeakyReLU", "LeakyRelu") and settings.get("negative_slope") == 0.2:
        return activation_form("leaky_relu")
    if kind == "ReLU" and not settings.get("negative_slope") and not settings.get("threshold"):
        name = {None: "relu", 6: "relu6"}.get(settings.get("max_value"))
        return activation_form(name) if name else None
    return None


def axis_from_the_end(kind: str, axis: Any, rank: int) -> Any:
    """An op's `axis` setting with 2 as -1, for an input of three axes."""
    if isinstance(axis, list):
        return [axis_from_the_end(kind, each, rank) for each in axis]
    if not isinstance(axis, int) or axis < 0:
        return axis
    return axis - rank - 1 if kind in _ADD_AN_AXIS else axis - rank


def output_rank(kind: str, settings: Mapping[str, Any], rank: int | None) -> int | None:
    """For configs that record no shapes. None where the kind alone does not tell."""
    facts = layer_facts.of(kind)
    is_global_pooling = facts.is_spatial and kind.startswith("Global")
    if kind == "Flatten" or (is_global_pooling and not settings.get("keepdims")):
        return 2
    if kind == "Reshape":
        return len(settings["target_shape"]) + 1 if "target_shape" in settings else None
    if rank is None:
        return None
    if kind in ("Embedding", "RepeatVector"):
        return rank + 1
    if facts.is_recurrent:
        return rank if settings.get("layer", settings).get("return_sequences") else rank - 1
    return rank if facts.keeps_rank or kind in _ELEMENTWISE_OPS else None

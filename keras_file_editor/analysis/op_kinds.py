"""What each built-in layer and operation does to the tensor that flows through it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ..base import names
from ..model import layer_facts
from ..model.graph import Component
from .inference_settings import inference_settings, is_built_in

Form = tuple[str, dict[str, Any]]  # A kind of op, and its settings.

# Outside training these return their input.
_INACTIVE = re.compile(
    r"(Spatial|Alpha|Gaussian)?Dropout(\dD)?|GaussianNoise|ActivityRegularization|Identity|Copy"
    r"|StopGradient|Random(?!Crop)[A-Z]\w+|RandAugment|AugMix|MixUp|CutMix"
)
_ACTIVATION_OPS = {
    *("Relu", "Relu6", "Sigmoid", "Tanh", "Silu", "Selu", "Softplus", "Softsign", "HardSigmoid"),
    *("HardSilu", "LogSigmoid", "Mish"),
}
_RENAMED = {
    "Divide": "TrueDivide",
    "Abs": "Absolute",
    "GroupQueryAttention": "GroupedQueryAttention",
}
# The order of their inputs does not change their result.
COMMUTATIVE = {"Add", "Multiply", "Average", "Maximum", "Minimum"}
_ELEMENTWISE = {
    *COMMUTATIVE,
    *("Subtract", "TrueDivide", "Power", "Negative", "Absolute", "Square", "Sqrt", "Exp", "Log"),
    *("Activation", "ReLU", "LeakyReLU", "ELU", "Rescaling", "Clip", "Cast"),
}
# They work along their `axis` setting, and treat the other axes alike.
ALONG_AXIS = {
    "BatchNormalization",
    "LayerNormalization",
    "RMSNormalization",
    "Concatenate",
    "Softmax",
}
_SPATIAL = re.compile(r"(\w*Pooling|ZeroPadding|Cropping|UpSampling)\dD|Resizing|RepeatVector")
_DROPS_MASK = re.compile(r"\w*Conv\dD\w*|Flatten|Reshape|Permute|Lambda")
# They lay several things side by side on one axis, so a change of size shifts what is on it.
PACKING = {"Flatten", "Reshape", "Concatenate", "Bidirectional"}
# What Keras adds to a graph to work out a mask.
MASK_OPS = {
    *("NotEqual", "Any", "All", "LogicalOr", "LogicalAnd", "ExpandDims", "BroadcastTo", "OnesLike"),
    *("Concatenate", "Cast", "Squeeze", "ConvertToTensor", "ZerosLike"),
}


def is_inactive(kind: str) -> bool:
    return bool(_INACTIVE.fullmatch(kind))


def only_restates(form: Form, producer: Form) -> bool:
    """Whether it does nothing to a lookup's counts, other than give them their dtype or shape."""
    (kind, settings), (before, options) = form, producer
    if before not in layer_facts.LOOKUPS or options.get("output_mode", "int") == "int":
        return False
    if kind == "Rescaling":
        return settings.get("scale") == 1 and not settings.get("offset")
    return kind == "Flatten" and before == "TextVectorization"


def is_elementwise(kind: str, settings: Mapping[str, Any]) -> bool:
    """Whether each output element is made from the same element of each input, in the same way."""
    activation = settings.get("activation")
    if kind == "Activation" and ("max" in str(activation) or activation == "glu"):
        return False  # Such as log_softmax and sparsemax, which look along the last axis.
    return kind in _ELEMENTWISE and not any(isinstance(v, list | dict) for v in settings.values())


def is_spatial(kind: str) -> bool:
    """Whether it moves or pools positions, and treats every feature alike."""
    return bool(_SPATIAL.fullmatch(kind))


def drops_mask(kind: str) -> bool:
    return is_spatial(kind) or bool(_DROPS_MASK.fullmatch(kind))


def activation_form(activation: Any) -> Form:
    if activation == "softmax":
        return "Softmax", {"axis": -1}
    if isinstance(activation, dict) and "class" in activation:  # A layer as the activation.
        settings = dict(activation)
        return _usual_form(settings.pop("class"), settings)
    return ("Activation", {"activation": activation}) if activation else ("Identity", {})


def _usual_form(kind: str, settings: dict[str, Any]) -> Form:
    if kind == "Activation":
        return activation_form(settings.get("activation"))
    if kind in _ACTIVATION_OPS:
        return activation_form(names.class_key(kind))
    if kind == "Gelu" and not settings.get("approximate"):
        return activation_form("gelu")
    if kind == "ReLU" and not settings.get("negative_slope") and not settings.get("threshold"):
        name = {None: "relu", 6: "relu6"}.get(settings.get("max_value"))
        return activation_form(name) if name else (kind, settings)
    if kind == "Reshape" and len(settings.get("target_shape", ())) == 1:
        return "Flatten", {}
    if kind == "Permute":
        return "Transpose", {"axes": [0, *settings["dims"]]}
    wrapped = settings.get("layer" if kind == "TimeDistributed" else "cell")
    if isinstance(wrapped, dict):
        inner = dict(wrapped)
        name = inner.pop("class", "")
        if kind == "TimeDistributed" and (name in ("Dense", "Activation") or is_inactive(name)):
            return _usual_form(name, inner)
        if kind == "RNN" and name.removesuffix("Cell") in layer_facts.RECURRENT:
            own = {key: value for key, value in settings.items() if key != "cell"}
            return name.removesuffix("Cell"), own | inner
    return _RENAMED.get(kind, kind), settings


def form_of(layer: Component) -> Form:
    """Layers and operations that compute the same have the same form."""
    settings = inference_settings(layer)
    if not is_built_in(layer):
        # The prefix keeps a user's own `Add` or `Dropout` from passing for Keras's.
        return f"custom {layer.class_name.rpartition('>')[2]}", settings
    return _usual_form(layer.class_name, settings)


def output_rank(kind: str, settings: Mapping[str, Any], rank: int | None) -> int | None:
    """For configs that record no shapes. None where the kind alone does not tell."""
    if kind == "Flatten" or (kind.startswith("Global") and not settings.get("keepdims")):
        return 2
    if kind == "Reshape":
        return len(settings["target_shape"]) + 1 if "target_shape" in settings else None
    if rank is None:
        return None
    if kind in ("Embedding", "RepeatVector"):
        return rank + 1
    if kind in layer_facts.RECURRENT or kind in ("RNN", "Bidirectional"):
        return rank if settings.get("layer", settings).get("return_sequences") else rank - 1
    keeps = (
        *_ELEMENTWISE,
        *ALONG_AXIS,
        *layer_facts.LAYERS,
        "Masking",
        "Attention",
        "TimeDistributed",
    )
    return rank if kind in keeps or is_spatial(kind) else None

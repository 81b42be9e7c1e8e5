"""The settings of a layer that act at inference, in one spelling for every way to write them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..model import layer_facts
from ..model.graph import Component, map_nested
from ..runtime import built_ins

_TRAINING_ONLY = re.compile(
    r".*(initializer|regularizer|constraint|dropout|drop_path|drop_rate|drop_prob|seed|lora_).*"
    r"|name|trainable|momentum|renorm.*|synchronized|unit_forget_bias"
)
# These pick among equal implementations, or repeat what the input's shape says.
_WITHOUT_EFFECT = {
    *("unroll", "implementation", "use_cudnn", "flash_attention", "autocast", "sparse", "ragged"),
    *("batch_input_shape", "input_length", "input_dtype", "vocabulary_size", "quantization_config"),
    *("query_shape", "key_shape", "value_shape", "has_input_vocabulary", "build_input_shape"),
}
# A change in these shows in the weights, and is reported there.
_SIZES = {"units", "filters", "input_dim", "output_dim", "use_bias", "center", "bias_axes"}
_PER_AXIS = ("kernel_size", "strides", "dilation_rate", "pool_size", "size")
_ALIASES = {"swish": "silu", "hard_swish": "hard_silu", "linear": None}


def is_built_in(layer: Component) -> bool:
    module = layer.fields.get("module") or ""
    return layer.implied_by is not None or str(module).split(".")[0] == "keras"


def _compute_dtype(policy: Any) -> str | None:
    """None for the usual float32. Quantization shows in the weights."""
    name = (
        policy.name or policy.settings.get("source_name")
        if isinstance(policy, Component)
        else policy
    )
    dtype = str(name).rpartition("_")[2]
    return dtype if dtype in ("float16", "bfloat16", "float64") else None


def plain(value: Any) -> Any:
    """A setting's value with functions by name, and tuples and arrays as lists."""

    def simplify(item: Any) -> Any:
        if isinstance(item, Component):
            return {"class": item.class_name, **inference_settings(item)}
        kind = item.get("class_name") if isinstance(item, dict) else None
        if kind == "function":
            return str(item.get("config")).rpartition(">")[2]
        if kind in ("__tuple__", "__numpy__", "__tensor__") and isinstance(
            item.get("config"), dict
        ):
            return plain(item["config"].get("value"))
        return item

    return map_nested(simplify, value)


def inference_settings(layer: Component) -> dict[str, Any]:
    """Settings that are None or False are left out, so that an absent one compares as equal."""
    given, facts = dict(layer.settings), layer_facts.of(layer.class_name)
    ignored = set(_WITHOUT_EFFECT)
    if is_built_in(layer):
        given = (built_ins.defaults(layer.class_name, layer.fields.get("module")) or {}) | given
        ignored |= _SIZES | ({"scale"} if "gamma" in facts.roles else set())
    settings = {
        key: plain(value)
        for key, value in given.items()
        if key not in ignored and not _TRAINING_ONLY.fullmatch(key)
    }
    if layer.class_name != "Cast":
        settings["dtype"] = _compute_dtype(given.get("dtype"))
    if settings.get("data_format") == "channels_last":
        del settings["data_format"]
    if "pool_size" in settings and settings.get("strides") is None:
        settings["strides"] = settings["pool_size"]
    for key, value in settings.items():
        if key.endswith("activation") and isinstance(value, str):
            settings[key] = _ALIASES.get(value, value)
        is_uniform = isinstance(value, list) and value and value == value[:1] * len(value)
        if is_uniform and key in (*_PER_AXIS, "axis"):
            settings[key] = value[0]
    if layer.class_name == "Bidirectional":
        _simplify_directions(settings)
    return {
        key: value for key, value in settings.items() if value is not None and value is not False
    }


def _simplify_directions(settings: dict[str, Any]) -> None:
    """Keras fills in the backward layer and `zero_output_for_mask`, which older ones lack."""
    sides = [
        settings[key] for key in ("layer", "backward_layer") if isinstance(settings.get(key), dict)
    ]
    for side in sides:
        side.pop("zero_output_for_mask", None)
    if len(sides) == 2 and {**sides[0], "go_backwards": 0} == {**sides[1], "go_backwards": 0}:
        del settings["backward_layer"]


def differences(
    saved: Mapping[str, Any], wanted: Mapping[str, Any]
) -> Iterator[tuple[str, Any, Any]]:
    """(setting, its saved value, the model's)"""
    for key in sorted(saved.keys() | wanted.keys()):
        first, second = saved.get(key), wanted.get(key)
        if key in ("vocabulary", "idf_weights") and None in (first, second):
            continue  # One side keeps it with its weights.
        if isinstance(first, dict) and isinstance(second, dict) and "class" in first:
            yield from differences(first, second)
        elif isinstance(first, float) and isinstance(second, float):
            # Keras 2 saved some numbers after rounding them to float32.
            if not math.isclose(first, second, rel_tol=2e-7):
                yield key, first, second
        elif first != second and repr(first) != repr(second):  # NaN equals only by its text.
            yield key, first, second

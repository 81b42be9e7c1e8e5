"""The settings of a layer that bear on its outputs, in one spelling for every way to write them.

A setting counts unless the record of a built-in class says that it is harmless in that call. So
all of a custom layer's settings count, whatever they are called.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..model import layer_facts
from ..model.graph import Component, find_all, map_nested
from ..model.live import ClassSignature
from ..runtime import built_ins
from .bytecode.identity import identity_of

# In front of a name, this keeps a user's `Add` or `relu` from passing for Keras's.
CUSTOM = "custom "
# Every layer takes these from Keras's base class. `trainable` is judged by `acts_in_training`.
_OF_THE_BASE_CLASS = {"name", "trainable", "dtype", "activity_regularizer"}
# These repeat what the layer's input says.
_ABOUT_THE_INPUT = {"batch_input_shape", "input_dtype", "build_input_shape"}
_PER_AXIS = ("kernel_size", "strides", "dilation_rate", "pool_size", "size", "axis")
_ACTIVATION_ALIASES = {"swish": "silu", "hard_swish": "hard_silu", "linear": None}
_USUAL_QUANTIZER = {
    "class": "AbsMaxQuantizer",
    "axis": -1,
    "value_range": [-127, 127],
    "epsilon": 1e-7,
    "output_dtype": "int8",
}


class CallContext(NamedTuple):
    """What decides, beside its config, which of a layer's settings matter.

    Attributes:
        is_training: Whether it is, or may be, called with `training=True`.
        custom_classes: What is known of the user's classes, by name.
    """

    is_training: bool = False
    custom_classes: Mapping[str, ClassSignature] = {}

    def signature(self, layer: Component) -> ClassSignature:
        if layer.is_built_in:
            return built_ins.signature(layer.class_name, layer.fields.get("module"))
        return self.custom_classes.get(layer.class_name.rpartition(">")[2], ClassSignature())


@dataclass(frozen=True, eq=False)
class HeldModel:
    """A model among another layer's settings. `ModelChanges` opens it and compares its graph."""

    model: Component
    is_training: bool

    def __repr__(self) -> str:
        return "<a model>"


def kind_of(layer: Component) -> str:
    if layer.is_built_in:
        return layer_facts.usual_name(layer.class_name)
    return CUSTOM + layer.class_name.rpartition(">")[2]


def compute_dtype(layer: Component) -> str:
    """The dtype that its policy casts floats to: `float16` for `mixed_float16`."""
    policy = layer.settings.get("dtype")
    if isinstance(policy, Component):
        policy = policy.name or policy.settings.get("source_name")
    dtype = policy.rpartition("_")[2] if isinstance(policy, str) else ""
    is_a_dtype = "float" in dtype or "int" in dtype
    if not is_a_dtype or ("int" in dtype and layer_facts.of(layer.class_name).chooses_its_dtype):
        return "float32"
    return dtype


def _function_name(saved: Mapping[str, Any]) -> str:
    """A saved function's name, marked as custom unless it is one of Keras's."""
    name, module = str(saved.get("config")).rpartition(">")[2], str(saved.get("module"))
    if module.split(".")[0] != "keras":
        return CUSTOM + name
    # `keras.ops.gelu` is approximate by default, and the activation of that name is not.
    return "approximate gelu" if name == "gelu" and "activations" not in module else name


def _saved_lambda(config: Mapping[str, Any], context: CallContext) -> list[Any]:
    """[its code, its defaults, the values that it took from the function around it]"""
    parts = config.get("value") or [config.get(key) for key in ("code", "defaults", "closure")]
    code, *values = comparable(parts, context)
    return [identity_of(str(code)), *values]


def comparable(value: Any, context: CallContext) -> Any:
    """A setting's value with functions by name, layers as dicts, and tuples and arrays as lists."""

    def simplify(item: Any) -> Any:
        if isinstance(item, Component):
            if item.graph:
                return HeldModel(item, context.is_training)
            return {"class": kind_of(item), **inference_settings(item, context)}
        kind = item.get("class_name") if isinstance(item, dict) else None
        if kind == "function":
            return _function_name(item)
        if not kind or not isinstance(item.get("config"), dict):
            return item
        if kind == "__lambda__":
            return _saved_lambda(item["config"], context)
        if kind in ("__tuple__", "__numpy__", "__tensor__"):
            return comparable(item["config"].get("value"), context)
        return item

    return map_nested(simplify, value)


def _of_custom_layer(layer: Component, context: CallContext) -> dict[str, Any]:
    """All of a custom layer's settings, but for those that every layer has from Keras's
    base class.
    """
    signature = context.signature(layer)
    # A config without a setting gives the same layer as one that has the setting's default.
    given = {**signature.defaults, **layer.settings}
    inside = context._replace(is_training=context.is_training or signature.may_force_training)
    settings = {
        key: comparable(value, inside)
        for key, value in given.items()
        if key not in _OF_THE_BASE_CLASS and key not in _ABOUT_THE_INPUT
    }
    for key, value in layer.settings.items():
        if isinstance(value, dict) and "class_name" not in value and len(value) > 1:
            settings[f"the order of {key}"] = list(value)  # Its code may go through them in order.
    if context.is_training:
        settings |= {"training": True, "trainable": given.get("trainable", True)}
    return settings


def _of_built_in_layer(layer: Component, context: CallContext) -> dict[str, Any]:
    """A built-in layer's settings, without those that its record calls harmless in this call."""
    facts = layer_facts.of(layer.class_name)
    given = {**context.signature(layer).defaults, **layer.settings}
    acts_as_in_training = context.is_training and facts.acts_in_training(given)
    if facts.outside_training and not acts_as_in_training:
        return {}

    ignored = {*_ABOUT_THE_INPUT, *facts.harmless_settings, *facts.size_settings}
    ignored |= {"name"} if layer.is_operation else _OF_THE_BASE_CLASS
    if not acts_as_in_training:
        ignored.update(facts.training_settings)
    ignored |= {"quantization_config", "autocast"}  # These two are spelled out below.
    if layer.is_operation and isinstance(given.get("dtype"), Component):
        ignored.add("dtype")  # Some releases saved a policy for an operation, and none used it.
    if layer.class_name == "Discretization" and given.get("bin_boundaries") is not None:
        ignored.add("num_bins")  # Only `adapt` reads it.

    settings = {key: comparable(given[key], context) for key in given if key not in ignored}
    if acts_as_in_training:
        settings["training"] = True
    if given.get("autocast") is False and not layer.is_operation:
        settings["autocast"] = "turned off"
    if layer_facts.quantization_mode(given) and "kernel" in facts.roles:
        settings["quantization_config"] = _quantizer_of_inputs(given, context)
    _respell(settings)
    if settings.get("kernel_size") == 1 and "Transpose" not in layer.class_name:
        settings.pop("padding", None)  # Such a window never reaches past the edge.
    if facts.directions:
        _simplify_directions(settings)
    # The defaults are filled in, so whatever is absent now is off.
    return {
        key: value for key, value in settings.items() if value is not None and value is not False
    }


def _quantizer_of_inputs(settings: Mapping[str, Any], context: CallContext) -> Any:
    """What a quantized layer does to its inputs. The rest of its config shows in its weights."""
    config = settings.get("quantization_config")
    if not isinstance(config, Component):
        is_weight_only = layer_facts.quantization_mode(settings) == "int4"
        return "inputs stay floats" if is_weight_only else "inputs are quantized as usual"
    quantizer = comparable(config.settings.get("activation_quantizer"), context)
    if quantizer is None:
        return "inputs stay floats"
    is_usual = isinstance(quantizer, dict) and quantizer.items() <= _USUAL_QUANTIZER.items()
    return "inputs are quantized as usual" if is_usual else quantizer


def _respell(settings: dict[str, Any]) -> None:
    """Write `strides=(2, 2)` as `strides=2`, `swish` as `silu`, and so on."""
    if settings.get("data_format") == "channels_last":
        del settings["data_format"]
    if "pool_size" in settings and settings.get("strides") is None:
        settings["strides"] = settings["pool_size"]
    for key, value in settings.items():
        if key.endswith("activation") and isinstance(value, str):
            settings[key] = _ACTIVATION_ALIASES.get(value, value)
        is_uniform = isinstance(value, list) and value and value == value[:1] * len(value)
        if is_uniform and key in _PER_AXIS:
            settings[key] = value[0]


def _simplify_directions(settings: dict[str, Any]) -> None:
    """Keras fills in the backward layer and `zero_output_for_mask`, which older ones lack."""
    sides = [
        settings[key] for key in ("layer", "backward_layer") if isinstance(settings.get(key), dict)
    ]
    for side in sides:
        side.pop("zero_output_for_mask", None)
    if len(sides) == 2 and {**sides[0], "go_backwards": 0} == {**sides[1], "go_backwards": 0}:
        del settings["backward_layer"]


def inference_settings(layer: Component, context: CallContext) -> dict[str, Any]:
    """The settings to compare for one call of a layer.

    Equal ones mean equal outputs for equal weights.
    """
    if layer.is_built_in:
        settings = _of_built_in_layer(layer, context)
    else:
        settings = _of_custom_layer(layer, context)
    if not layer.is_operation and (dtype := compute_dtype(layer)) != "float32":
        settings["dtype"] = dtype
    return settings


def held_models(settings: Mapping[str, Any]) -> list[HeldModel]:
    return list(find_all(HeldModel, dict(settings)))

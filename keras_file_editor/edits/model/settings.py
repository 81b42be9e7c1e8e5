"""`update_layer` and `merge_lora`: the edits that change layers' settings."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from ...base.errors import KerasFileError
from ...model import layer_facts
from ...model.addressing import suggest
from ...model.config import read_nested
from ...model.graph import Component, Dialect
from ...runtime import built_ins
from . import finding, quantization
from .finding import Found
from .outcome import CHANGED, SAME, Outcome
from .sequential import as_functional

_OF_EVERY_LAYER = {"trainable", "dtype"}
_LORA = ("lora_rank", "lora_alpha")


def _known_settings(layer: Component, custom_objects: Mapping[str, Any]) -> set[str]:
    """Those that the layer's config has, and those that its class takes."""
    known = {*layer.settings} - {"name"}
    if layer.graph or layer.class_name == "InputLayer":
        return known & _OF_EVERY_LAYER | ({"trainable"} if layer.graph else set())
    name = str(layer.fields.get("registered_name") or layer.class_name)
    if custom := custom_objects.get(name, custom_objects.get(layer.class_name)):
        known |= {*inspect.signature(custom).parameters, *_OF_EVERY_LAYER}
    elif layer.is_built_in or "module" not in layer.fields:  # An old file names no modules.
        known |= built_ins.arguments(layer.class_name, layer.fields.get("module")) or set()
    return known - {"self", "name", "kwargs", "args"}


def _layers_with(found: Found, key: str, custom_objects: Mapping[str, Any]) -> list[Component]:
    """The layer if it has this setting. For a wrapper that lacks it, the layers that it applies."""
    if key in _known_settings(found.layer, custom_objects):
        return [found.layer]
    inner = [] if found.layer.graph else finding.held_layers(found.layer)
    held = (Found(layer, (*found.around, found.layer)) for layer in inner)
    return [layer for each in held for layer in _layers_with(each, key, custom_objects)]


def _is_harmless(found: Found, layer: Component, key: str) -> bool:
    facts = layer_facts.of(layer.class_name)
    if key in facts.harmless_settings or key == "activity_regularizer":
        return True
    only_trains = key == "trainable" or key in facts.training_settings or facts.outside_training
    return bool(only_trains) and key != "dtype" and not found.is_forced_to_train


def _require_a_fitting_type(layer: Component, key: str, value: Any) -> None:
    """Keras stores whatever it is given, and the word "no" then counts as true."""
    usual = layer.settings.get(key)
    if usual is None:
        usual = built_ins.default_of(layer.class_name, layer.fields.get("module"), key)
    if isinstance(usual, bool) and value not in (True, False, None):
        expected = "True or False"
    elif isinstance(usual, int | float) and isinstance(value, str):
        expected = "a number"
    else:
        return
    raise KerasFileError(f"Expected {expected} for `{key}` of {layer.name!r}. Received: {value!r}")


def _unfreeze_holders(found: Found) -> None:
    """A frozen model reports no trainable weights. Its other layers keep their own flags."""
    for holder in found.around:
        if holder.settings.get("trainable") is False:
            holder.settings["trainable"] = True


def _notes_on_frozen_attention(layer: Component) -> list[str]:
    """Keras makes an attention's parts after it has read the layer's `trainable`."""
    return [
        f"Keras 3 unfreezes {each.name!r} whenever it loads the model. After loading, set that "
        "layer's `trainable` to False again."
        for each in layer.walk()
        if each.class_name in layer_facts.ATTENTION and not layer.graph
    ]


def _follow_new_policy(layer: Component, quantized_as: str | None) -> list[str]:
    """`quantized_as` is the mode that the layer had before. Returns what is to be said."""
    mode = layer_facts.quantization_mode(layer.settings)
    if mode == quantized_as and layer.settings["dtype"] not in quantization.MODES:
        return []
    if mode or layer.settings["dtype"] in quantization.MODES:
        raise quantization.use_keras_to_quantize(mode or layer.settings["dtype"])
    return [quantization.dequantize(layer, str(quantized_as))]


def _set_training(found: Found, value: Any, dialect: Dialect) -> None:
    if value not in (True, False, None):
        raise KerasFileError(f"Expected True, False or None for `training`. Received: {value!r}")
    if value is not None and found.graph.is_sequential:
        # A Sequential model's config has no place for the arguments of a layer's call.
        as_functional(found.around[-1], dialect)
    for call in found.layer.calls:
        call.kwargs.pop("training", None)
        call.kwargs |= {} if value is None else {"training": value}


def _no_such_setting(
    pattern: str, key: str, chosen: list[Found], custom_objects: Mapping[str, Any]
) -> KerasFileError:
    if key == "name":
        return KerasFileError("To change a layer's name, use `rename_layer`.")
    known = {name for found in chosen for name in _known_settings(found.layer, custom_objects)}
    advice = suggest(key, known, "ls(name)")
    if len(chosen) == 1:
        layer = chosen[0].layer
        return KerasFileError(
            f"the {layer.class_name} {layer.name!r} has no setting {key!r}. {advice}"
        )
    return KerasFileError(f"no layer that matches {pattern!r} has the setting {key!r}. {advice}")


def update_layer(
    model: Component,
    pattern: str,
    settings: Mapping[str, Any],
    remove: Collection[str],
    custom_objects: Mapping[str, Any],
    dialect: Dialect,
) -> Outcome:
    """`settings` are as a config has them. `dialect` is for a Sequential that has to be opened."""
    chosen, outcome = finding.matching(model, pattern), Outcome(SAME)
    for key in [*remove, *settings]:
        if key == "training":
            called = [found for found in chosen if found.layer.calls or len(chosen) == 1]
            for found in (each for each in called if not each.layer.is_operation):
                _set_training(found, settings.get(key), dialect)
            outcome.effect = "the predictions change if the layer acts otherwise in training"
            continue
        targets = [(f, layer) for f in chosen for layer in _layers_with(f, key, custom_objects)]
        if key not in settings:
            targets = [(found, layer) for found, layer in targets if key in layer.settings]
        if not targets:
            raise _no_such_setting(pattern, key, chosen, custom_objects)
        for found, layer in targets:
            is_new = key not in settings or layer.settings.get(key, ...) != settings[key]
            if is_new and not _is_harmless(found, layer, key):
                outcome.effect = (
                    CHANGED
                    if key in settings
                    else f"the predictions change if the layer used `{key}`"
                )
            quantized_as = layer_facts.quantization_mode(layer.settings)
            if key not in settings:
                layer.settings.pop(key, None)
            else:
                _require_a_fitting_type(layer, key, settings[key])
                layer.settings[key] = read_nested(settings[key])
            if key == "trainable" and key in settings:
                # As in Keras, setting `trainable` on a layer sets it on every layer inside it.
                for inner in finding.all_layers(layer):
                    if "trainable" in inner.layer.settings:
                        inner.layer.settings[key] = settings[key]
                if settings[key]:
                    _unfreeze_holders(found)
                else:
                    outcome.notes += _notes_on_frozen_attention(layer)
            if key == "dtype" and key in settings:
                outcome.notes += _follow_new_policy(layer, quantized_as)
            outcome.changed.add(layer)
            outcome.casts_weights |= key == "dtype"
    return outcome


def merge_lora(model: Component) -> Outcome:
    """Only the settings are left to change: reading the file has merged the weights."""
    adapted = [layer for layer in model.walk() if layer.settings.get("lora_rank")]
    if not adapted:
        raise KerasFileError("none of its layers has LoRA turned on, so there is nothing to merge.")
    for layer in adapted:
        for key in _LORA:
            layer.settings.pop(key, None)
    return Outcome(SAME, changed=set(adapted), keeps_shapes=True)

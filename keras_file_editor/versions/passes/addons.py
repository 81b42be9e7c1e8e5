"""The classes and functions of TensorFlow Addons that Keras 3 has now."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from ...model.graph import Component, built_in
from ...runtime import built_ins
from ...runtime.keras_internals import import_keras
from ..interface import Migration, Note, Pass

_CLASSES = {
    "GroupNormalization": "GroupNormalization",
    "InstanceNormalization": "GroupNormalization",
    "AdamW": "AdamW",
    "LAMB": "Lamb",
}


def _convert_weight_decay(
    class_name: str, old: dict[str, Any], new: dict[str, Any]
) -> Iterator[Note]:
    """Set `weight_decay` in the settings `new`, so that Keras decays as Addons did with `old`.

    Addons' AdamW subtracts `weight_decay * w`, and Keras's subtracts that times the learning rate.
    Where no setting decays in the same way, the decay is left out.
    """
    decay, rate = old.get("weight_decay"), old.get("learning_rate")
    if not decay:
        return
    are_numbers = isinstance(decay, int | float) and isinstance(rate, int | float)
    # Dividing by the rate is exact only for a constant one, which a `decay` would lower.
    if class_name == "AdamW" and are_numbers and rate and not old.get("decay"):
        new["weight_decay"] = decay / rate
        yield Note("Keras multiplies AdamW's weight_decay by the rate, so it is divided by that.")
    else:
        new["weight_decay"] = 0.0
        yield Note(
            f"The weight decay of Addons' {class_name} is left out, because Keras's has no "
            "setting that decays the weights in the same way. To train on, compile with your own.",
            "left out",
        )
    if old.get("exclude_from_weight_decay") and new["weight_decay"]:
        yield Note(
            "Keras does not save which weights AdamW spares. To train on, call "
            "`model.optimizer.exclude_from_weight_decay` on a new optimizer.",
            "left out",
        )


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Replace a class or an activation from Addons by Keras's own, unless the user supplies it."""
    for key in "activation", "recurrent_activation":
        if layer.settings.get(key) == "Addons>mish" and "Addons>mish" not in migration.custom:
            layer.settings[key] = "mish"
            yield Note("The activation Addons>mish is Keras's own now.")
    registered = str(layer.fields.get("registered_name") or layer.class_name)
    old = registered.removeprefix("Addons>")
    is_from_addons = old != registered
    if not is_from_addons or {old, registered} & migration.custom.keys():
        return
    if old == "GELU":
        approximate = layer.settings.get("approximate", True)
        gelu = functools.partial(import_keras().ops.gelu, approximate=approximate)
        migration.functions[layer] = gelu  # The `functions` pass puts it in the layer's place.
        migration.saved_classes[layer] = "Activation"  # It passed a mask on, as that does.
    elif old in _CLASSES:
        settings = {k: v for k, v in layer.settings.items() if not k.startswith("exclude_from")}
        if old == "InstanceNormalization":
            settings["groups"] = -1  # One group for each channel.
        if old in ("AdamW", "LAMB"):
            yield from _convert_weight_decay(old, layer.settings, settings)
        layer.replace_with(
            built_in(_CLASSES[old], built_ins.module_of(_CLASSES[old]) or "", **settings)
        )
    else:
        return
    yield Note(f"{registered} is part of Keras now.")


PASS = Pass("addons", _rewrite, changed_in=(3,))

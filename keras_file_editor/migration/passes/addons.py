"""The classes and functions of TensorFlow Addons that Keras 3 has now."""

from __future__ import annotations

import functools
from collections.abc import Iterator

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


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    for key in "activation", "recurrent_activation":
        if layer.settings.get(key) == "Addons>mish" and "Addons>mish" not in migration.custom:
            layer.settings[key] = "mish"
            yield Note("The activation Addons>mish is Keras's own now.")
    registered = str(layer.fields.get("registered_name") or layer.class_name)
    old = registered.removeprefix("Addons>")
    if old == registered or {old, registered} & migration.custom.keys():
        return
    if old == "GELU":
        approximate = layer.settings.get("approximate", True)
        gelu = functools.partial(import_keras().ops.gelu, approximate=approximate)
        migration.functions[layer] = gelu
        migration.saved_classes[layer] = "Activation"
    elif old in _CLASSES:
        settings = {k: v for k, v in layer.settings.items() if not k.startswith("exclude_from")}
        if old == "InstanceNormalization":
            settings["groups"] = -1
        layer.replace_with(
            built_in(_CLASSES[old], built_ins.module_of(_CLASSES[old]) or "", **settings)
        )
    else:
        return
    yield Note(f"{registered} is part of Keras now.")


PASS = Pass("addons", _rewrite, changed_in=(3,))

"""Classes that have another name or module, or that a legacy file gives no module for."""

from __future__ import annotations

from collections.abc import Iterator

from ...model import layer_facts
from ...model.graph import Component
from ...runtime import built_ins
from ..interface import Migration, Note, Pass

_RENAMED_CLASSES = {
    "OrthogonalInitializer": "Orthogonal",
    "BatchNormalizationV1": "BatchNormalization",
    "BatchNormalizationV2": "BatchNormalization",
    "SyncBatchNormalization": "BatchNormalization",
}


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    old = layer.class_name
    if old in migration.custom:
        return
    if layer.graph and old in layer_facts.MODELS:
        new, module = (
            ("Sequential", "keras")
            if old == "Sequential"
            else ("Functional", "keras.src.models.functional")
        )
    else:
        new = _RENAMED_CLASSES.get(
            old, old.removeprefix("Custom>") if "learning_rate" in layer.settings else old
        )
        held = layer.fields.get("module", "keras.")
        is_keras = isinstance(held, str) and held.split(".")[0] in (
            "keras",
            "tf_keras",
            "tensorflow",
        )
        if not is_keras or str(held).startswith("keras.src.ops"):
            return
        module = built_ins.module_of(new) or ""
        if new == old and held in ("keras.losses", "keras.metrics", "keras.initializers", "keras"):
            return
    if not module:
        if "module" not in layer.fields:
            layer.fields.update(module=None, registered_name=old)
        return
    had_module = layer.fields.get("module", module)
    layer.class_name = new
    layer.fields.update(module=module, registered_name=new if new == "Functional" else None)
    if new != old and old != "Model":
        yield Note(f"The class {old} is {new} now.")
    elif had_module != module:
        yield Note(f"{new} has moved from {had_module} to {module}.")


PASS = Pass("renamed_class", _rewrite)

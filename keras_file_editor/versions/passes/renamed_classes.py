"""Classes that have another name or module, or that a legacy file gives no module for."""

from __future__ import annotations

from collections.abc import Iterator

from ...model import layer_facts
from ...model.graph import Component
from ...model.provenance import Reader
from ...runtime import built_ins
from .. import readers
from ..interface import Migration, Note, Pass

_RENAMED_CLASSES = {"OrthogonalInitializer": "Orthogonal"}
_BATCH_NORMALIZATIONS = ("BatchNormalizationV1", "BatchNormalizationV2", "SyncBatchNormalization")


def _batch_normalization(layer: Component, migration: Migration) -> Iterator[Note]:
    old = layer.class_name
    if old in _BATCH_NORMALIZATIONS and old not in migration.custom:
        layer.class_name = migration.saved_classes[layer] = "BatchNormalization"
        yield Note(f"The class {old} is BatchNormalization now.")


def _is_newer_than_the_file(layer: Component, name: str, migration: Migration) -> bool:
    """A class that only Keras 3 has, such as `losses.Dice`, is the user's own in a Keras 2 file."""
    if "module" in layer.fields or not migration.crosses(layer, 3):
        return False
    is_recorded = name.startswith(("layers.", "losses.", "metrics."))
    return is_recorded and readers.arguments(Reader((2, 15)), name) is None


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Give a component the class name and the module by which the installed Keras finds it.

    A class that Keras does not have is marked as the user's, to be looked up among the custom
    objects.
    """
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
        # With the dot, a missing module counts as Keras's, and yet is not `keras` itself.
        saved_module = layer.fields.get("module", "keras.")
        is_keras = isinstance(saved_module, str) and saved_module.split(".")[0] in (
            "keras",
            "tf_keras",
            "tensorflow",
        )
        if not is_keras or str(saved_module).startswith("keras.src.ops"):
            return
        module = built_ins.module_of(new) or ""
        if _is_newer_than_the_file(layer, f"{module.removeprefix('keras.')}.{new}", migration):
            module = ""
        if new == old and saved_module in (
            "keras.losses",
            "keras.metrics",
            "keras.initializers",
            "keras",
        ):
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


def _reverse(layer: Component, migration: Migration) -> Iterator[Note]:
    """Keep only the fields beside the settings that the reader's loader knows."""
    kept = ["name"]  # A legacy file knows a class by its name alone.
    if not migration.reader.is_before(3):
        kept += ["module", "registered_name"]
        if layer.class_name == "Orthogonal" and migration.reader.is_before(3, 7):
            layer.class_name = "OrthogonalInitializer"
        # A layer is built by its call, and each release has its own form for a build's shapes.
        if layer.graph and layer.graph.is_sequential:
            shape = layer.layers[0].settings.get("batch_shape")
            layer.fields["build_config"] = {"input_shape": shape}
            kept += ["build_config"] if layer is migration.model else []
    layer.fields = {key: layer.fields[key] for key in kept if key in layer.fields}
    return iter(())


PASS = Pass("renamed_class", _rewrite, reverse=_reverse)
BATCH_NORMALIZATION = Pass("renamed_class", _batch_normalization)

"""Classes that have another name or module, or that a legacy file gives no module for."""

from __future__ import annotations

from collections.abc import Iterator

from ...model import layer_facts
from ...model.graph import Component
from ...model.provenance import Reader
from ...runtime import built_ins
from .. import readers
from ..interface import Migration, Note, Pass

_RENAMED_CLASSES = {
    "OrthogonalInitializer": "Orthogonal",
    "LossScaleOptimizerV3": "LossScaleOptimizer",
    "Custom>LossScaleOptimizerV3": "LossScaleOptimizer",
}
_KERAS_PACKAGES = ("keras", "tf_keras", "tensorflow")
_UNCHANGED_MODULES = ("keras.losses", "keras.metrics", "keras.initializers", "keras")
_BATCH_NORMALIZATIONS = ("BatchNormalizationV1", "BatchNormalizationV2", "SyncBatchNormalization")


def _batch_normalization(layer: Component, migration: Migration) -> Iterator[Note]:
    old = layer.class_name
    if old in _BATCH_NORMALIZATIONS and old not in migration.custom:
        layer.class_name = migration.saved_classes[layer] = "BatchNormalization"
        yield Note(f"The class {old} is BatchNormalization now.")


def _is_newer_than_the_file(layer: Component, name: str, migration: Migration) -> bool:
    """Whether a Keras 2 file names, without a module, a class that only Keras 3 has.

    Such a class, like `losses.Dice`, is the user's own.
    """
    if "module" in layer.fields or not migration.crosses(layer, 3):
        return False
    # `readers.json` lists the classes of these modules, and 2.15 is the last Keras 2.
    is_recorded = name.startswith(("layers.", "losses.", "metrics."))
    return is_recorded and readers.arguments(Reader((2, 15)), name) is None


def _current_class(layer: Component, migration: Migration) -> tuple[str, str] | None:
    """The component's (class name, module) in the installed Keras. None if it needs no change.

    The module is empty for a class that is not Keras's.
    """
    old = layer.class_name
    if layer.graph and old in layer_facts.MODELS:
        if old == "Sequential":
            return "Sequential", "keras"
        return "Functional", "keras.src.models.functional"
    # Legacy files name no module. Treat that as a submodule of Keras.
    saved_module = layer.fields.get("module", "keras.")
    if not isinstance(saved_module, str) or saved_module.split(".")[0] not in _KERAS_PACKAGES:
        return None
    if saved_module.startswith("keras.src.ops"):
        return None
    # Keras 2 saved some of its own optimizers under names like `Custom>Adam`.
    is_optimizer = "learning_rate" in layer.settings
    new = _RENAMED_CLASSES.get(old, old.removeprefix("Custom>") if is_optimizer else old)
    if new == old and saved_module in _UNCHANGED_MODULES:
        return None
    module = built_ins.module_of(new) or ""
    if _is_newer_than_the_file(layer, f"{module.removeprefix('keras.')}.{new}", migration):
        return new, ""
    return new, module


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Give a component the class name and the module by which the installed Keras finds it.

    A class that Keras does not have is marked as the user's, to be looked up among the custom
    objects.
    """
    old = layer.class_name
    if old in migration.custom:
        return
    current = _current_class(layer, migration)
    if current is None:
        return
    new, module = current
    if not module:  # Keras does not have the class.
        if "module" not in layer.fields:
            layer.fields.update(module=None, registered_name=old)
        return
    old_module = layer.fields.get("module", module)
    layer.class_name = new
    layer.fields.update(module=module, registered_name=new if new == "Functional" else None)
    if old.endswith(f">{new}"):
        yield Note(f"Keras 2 saved its own {new} under the name {old!r}, which Keras 3 lacks.")
    elif new != old and old != "Model":  # That a Model is a Functional needs no note.
        yield Note(f"The class {old} is {new} now.")
    elif old_module != module:
        yield Note(f"{new} has moved from {old_module} to {module}.")


def _reverse(layer: Component, migration: Migration) -> Iterator[Note]:
    """Keep only the fields beside the settings that the reader's loader knows."""
    kept = ["name"]  # A legacy file knows a class by its name alone.
    if not migration.reader.is_before(3):
        kept += ["module", "registered_name"]
        if layer.class_name == "Orthogonal" and migration.reader.is_before(3, 7):
            layer.class_name = "OrthogonalInitializer"
        # A layer is built by its call, and each release has its own form for a build's shapes.
        if layer.graph and layer.graph.is_sequential:
            input_layer = layer.layers[0]
            shape = input_layer.settings.get("batch_shape")
            layer.fields["build_config"] = {"input_shape": shape}
            if layer is migration.model:
                kept.append("build_config")
    layer.fields = {key: layer.fields[key] for key in kept if key in layer.fields}
    return iter(())


PASS = Pass("renamed_class", _rewrite, reverse=_reverse)
BATCH_NORMALIZATION = Pass("renamed_class", _batch_normalization)

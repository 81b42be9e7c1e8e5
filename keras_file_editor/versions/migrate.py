"""Reading a checkpoint's model as a graph, and running the passes over it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..base.errors import KerasFileError, RepairError, about_file
from ..model.checkpoint import Checkpoint
from ..model.config import read_config
from ..model.graph import Component, map_nested
from ..model.live import LiveModel
from ..model.placement import freeze_as_keras_2_does
from ..model.provenance import Layout, Reader
from ..runtime.keras_internals import import_keras
from . import attaching
from .interface import Attached, Change, Migration, Pass
from .pass_order import BEFORE_ATTACHING, PASSES
from .passes import (
    compile_settings,
    library_wrappers,
    sequential_input,
)


def with_plain_lists(value: Any) -> Any:
    """A copy of a legacy config with its marked tuples, shapes and arrays as plain lists.

    `{"class_name": "__tuple__", "items": [3, 3]}` becomes `[3, 3]`.
    """

    def unmarked(item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        if item.keys() == {"type", "value"} and item["type"] == "ndarray":
            return item["value"]
        if item.get("class_name") in ("__tuple__", "TensorShape") and "items" in item:
            return with_plain_lists(item["items"])
        return item

    return map_nested(unmarked, value)


def _run(rule: Pass, component: Component, migration: Migration) -> list[Change]:
    """Run one pass on one component, if the file is from before the pass's change.

    Returns the pass's notes, as `Change`s.
    """
    if rule.changed_in and not migration.crosses(component, *rule.changed_in):
        return []
    name = component.name
    try:
        return [Change(rule.name, name, *note) for note in rule.rewrite(component, migration)]
    except KerasFileError:
        raise
    except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
        raise KerasFileError(
            f"the rule {rule.name} failed on the layer {name!r} ({error!r}). If Keras wrote this "
            "config, please report that as a bug in keras-file-editor."
        ) from error


def run(passes: tuple[Pass, ...], migration: Migration) -> None:
    """Run each pass over the whole model, and add what it says to `migration.changes`."""
    components = list(migration.model.walk())
    for rule in passes:
        changes = [
            change for component in components for change in _run(rule, component, migration)
        ]
        migration.changes += dict.fromkeys(changes)  # Without repeats.
        # A pass may have added components. SEQUENTIAL_INPUT adds an InputLayer without a note.
        if changes or rule is sequential_input.SEQUENTIAL_INPUT:
            components = list(migration.model.walk())


def model_of(checkpoint: Checkpoint) -> Component:
    """A fresh copy of the config's model. A file without one gets a model without layers."""
    if checkpoint.config is None or checkpoint.architecture is None:
        return Component("", {})
    config = checkpoint.config.value
    if checkpoint.provenance.is_old:
        config = with_plain_lists(config)
        training = with_plain_lists(checkpoint.training_config)
        if settings := compile_settings.settings_of(config, training):
            config["compile_config"] = settings
    return read_config(config)


def read_model(
    checkpoint: Checkpoint,
    custom: Mapping[str, Any] | None = None,
    *,
    reader: Reader | None = None,
    wanted: LiveModel | None = None,
) -> Migration:
    """The checkpoint's model as a graph whose layers own their weights. This needs no backend.

    Args:
        reader: The Keras that the model is to be taken on to, if that is not the installed one.
        wanted: The user's model, if the weights are to go into that.
    """
    migration = Migration(model_of(checkpoint), checkpoint.provenance, custom or {}, reader)
    migration.is_for_users_model = wanted is not None
    with about_file(checkpoint.label):
        if attaching.has_keras_paths(checkpoint):  # Its keys are made from the old class names.
            migration.attached = attaching.attach_weights(checkpoint, migration.model, wanted)
        if checkpoint.provenance.is_old:
            run(BEFORE_ATTACHING, migration)
        if checkpoint.provenance.is_before(3):
            migration.frozen_by_a_holder = freeze_as_keras_2_does(migration.model)
        # These layouts get their weights only now, by the class names that the passes have set.
        if checkpoint.provenance.layout in (Layout.FLAT, Layout.TENSORFLOW):
            try:
                migration.attached = attaching.attach_weights(checkpoint, migration.model, wanted)
            except RepairError as error:  # `compare` can still say what is wrong with the config.
                migration.attached = Attached(failure=error)
        if library_wrappers.has_dropped_ranges(migration):
            steps = *migration.attached.steps, library_wrappers.RANGES_DROPPED
            migration.attached = migration.attached._replace(steps=steps)
    return migration


def migrate(
    checkpoint: Checkpoint,
    custom: Mapping[str, Any] | None = None,
    *,
    reader: Reader | None = None,
    wanted: LiveModel | None = None,
    passes: tuple[Pass, ...] = PASSES,
) -> Migration:
    """`read_model`, and then the passes that bring the model to the installed Keras."""
    # All the passes together need a backend. A caller that runs only some may do without.
    if passes is PASSES:
        import_keras()
    migration = read_model(checkpoint, custom, reader=reader, wanted=wanted)
    if checkpoint.architecture:
        with about_file(checkpoint.label):
            run(passes, migration)
    return migration

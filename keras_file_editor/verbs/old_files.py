"""Building an old file's own model, as the installed Keras would have it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from ..analysis.compare import compare
from ..analysis.findings import Finding
from ..base.errors import RepairError
from ..edits.steps import Step
from ..model import layer_facts
from ..model.checkpoint import Checkpoint, Document
from ..model.config import read_config, write_config
from ..model.graph import Component
from ..runtime import trial_run
from ..runtime.reference import Reference
from ..runtime.screening import UnbuildableError
from ..versions import lora
from ..versions.interface import Migration
from ..versions.judging import changed_meanings
from ..versions.migrate import migrate
from ..versions.passes.shared_layers import may_share_between_models
from ..versions.upgrade import Upgrade, upgrade
from . import references
from .refusals import IF_RENAMED, UnrepairableError, obstacles_in, refusal_for


def _keep_lookup_settings(model: Reference, migrated: Component) -> None:
    """Put the file's settings for each lookup layer back into the config in `model.documents`.

    A lookup layer that has not loaded its vocabulary would report the wrong size for it.
    """
    saved = {c.name: c.settings for c in migrated.walk() if c.class_name in layer_facts.LOOKUPS}
    if saved and model.documents:
        config, metadata = model.documents
        written = read_config(config.value)
        for layer in written.walk():
            if layer.class_name in layer_facts.LOOKUPS:
                layer.settings = saved.get(layer.name, layer.settings)
        model.documents = Document.of(write_config(written)), metadata


def _build(
    saved: Checkpoint, migrated: Component, custom_objects: Mapping[str, Any], allocate: bool
) -> tuple[Reference, list[Step]]:
    """Build the migrated model. Returns it with a step for what had to be left out.

    If Keras cannot build it with its compile settings, those are removed from `migrated`.
    """

    # In any other order, Keras goes through all the layers again for each one that has to wait.
    for component in migrated.walk():
        if component.graph:
            component.graph.sort_as_keras_does()

    def attempt() -> Reference:
        candidate = Checkpoint(saved.root, saved.path, config=Document.of(write_config(migrated)))
        return references.of_config(candidate, custom_objects, allocate=allocate)

    try:
        return attempt(), []
    except UnbuildableError as error:
        removed_settings = migrated.fields.pop("compile_config", None)
        if not removed_settings:
            raise
        reason = f"the compile settings are left out: {error.reason}"
        return attempt(), [Step("leave out", None, None, reason)]


def migrated_model(
    saved: Checkpoint, custom_objects: Mapping[str, Any], *, allocate: bool = False
) -> tuple[Migration, Reference, list[Step]]:
    """The model of the file's config as the installed Keras builds it, and what that leaves out."""
    if saved.architecture is None:
        raise RepairError(
            "its config describes no model. Give a reference model.", file=saved.label
        )
    migration = migrate(saved, custom_objects)
    if migration.has_refused:
        raise refusal_for(saved, migration, obstacles_in(migration))
    try:
        model, left_out = _build(saved, migration.model, custom_objects, allocate)
    except UnbuildableError as error:
        reason = error.reason
        if error.cause == "class":  # The config names a class that nobody has supplied.
            reason += IF_RENAMED
        raise refusal_for(saved, migration, [Finding("config", "", reason)]) from None
    if why_not := trial_run.why_not_callable(model.model):
        reason = f"the repaired model would load, but not run: {why_not}"
        raise UnrepairableError(saved, [Finding("config", "", reason)])
    _keep_lookup_settings(model, migration.model)
    return migration, model, left_out


def needs_upgrade(saved: Checkpoint, custom_objects: Mapping[str, Any]) -> bool:
    """Whether the installed Keras would misread its layout, or its config."""
    if saved.provenance.is_old or lora.has_unmerged_adapters(saved):
        return True
    # An "unchecked" finding is only a doubt, and gives nothing to upgrade.
    return any(finding.kind != "unchecked" for finding in changed_meanings(saved, custom_objects))


def own_model(
    saved: Checkpoint, custom_objects: Mapping[str, Any]
) -> tuple[Upgrade | None, Reference]:
    """(the upgrade that the file needs, or None; the model that its config builds)"""
    if saved.config is None:
        raise RepairError(references.why_no_model(saved), file=saved.label)
    if not needs_upgrade(saved, custom_objects):
        with contextlib.suppress(UnbuildableError):
            model = references.of_config(saved, custom_objects)
            # Keras saves a layer that two models share, but often cannot load that again.
            is_shared = saved.architecture and may_share_between_models(saved.architecture)
            if not is_shared or compare(saved, model.checkpoint).ok:
                return None, model
    migration, model, left_out = migrated_model(saved, custom_objects)
    file_upgrade = upgrade(saved, migration)
    file_upgrade.steps += left_out
    if not file_upgrade.steps:
        file_upgrade.steps.append(Step("upgrade", None, None, "the config, as Keras 3 writes it"))
    return file_upgrade, model

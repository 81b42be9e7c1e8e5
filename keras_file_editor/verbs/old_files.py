"""Where the version rules meet `compare` and `repair`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..analysis.compare import compare
from ..analysis.findings import Finding
from ..base import names, text
from ..base.errors import KerasFileError, RepairError
from ..edits.steps import Step
from ..model import layer_facts
from ..model.checkpoint import Checkpoint, Document
from ..model.config import read_config, write_config
from ..model.graph import TF_OP_LAYERS, Component
from ..model.live import live
from ..model.placement import placed_layers
from ..model.provenance import Layout
from ..model.training_state import without_state
from ..runtime import trial_run
from ..runtime.build import UnbuildableError, unknown_names, unknown_names_error
from ..runtime.reference import Reference
from ..versions import lora
from ..versions.interface import Change, Migration
from ..versions.migrate import changed_meanings, migrate
from ..versions.passes.shared_layers import may_share_between_models
from ..versions.upgrade import Upgrade, upgrade
from . import references
from .ways_forward import ways_forward

_MOST_SHOWN = 10
_IF_RENAMED = " If it was renamed, use `rename_class`; or `replace_layer`."


def as_findings(changes: list[Change], *, keras_loads_it: bool) -> list[Finding]:
    """One finding for each message, however many layers it is about."""
    grouped: dict[str, list[Change]] = {}
    for change in changes:
        grouped.setdefault(change.message, []).append(change)
    found = []
    for message, (first, *others) in grouped.items():
        if others:
            message += f" The same holds for {text.count(len(others), 'more layer')}."
        if first.effect == "silent" and keras_loads_it:
            message += " Keras loads this without an error and predicts wrongly."
        kind = "changed_meaning" if first.effect == "silent" else "config"
        found.append(Finding(kind, "", message, layer=first.layer))
    return found


def _keep_lookup_settings(model: Reference, migrated: Component) -> None:
    """A lookup layer that has not loaded its vocabulary would report the wrong size for it."""
    saved = {c.name: c.settings for c in migrated.walk() if c.class_name in layer_facts.LOOKUPS}
    if saved and model.documents:
        written = read_config(model.documents[0].value)
        for layer in written.walk():
            if layer.class_name in layer_facts.LOOKUPS:
                layer.settings = saved.get(layer.name, layer.settings)
        model.documents = Document.of(write_config(written)), model.documents[1]


def _build(
    saved: Checkpoint, migrated: Component, custom_objects: Mapping[str, Any], allocate: bool
) -> tuple[Reference, list[Step]]:
    """The migrated model; without its compile settings, if they are what Keras cannot build."""

    # In any other order, Keras goes through all the layers again for each one that has to wait.
    for each in migrated.walk():
        if each.graph:
            each.graph.sort_as_keras_does()

    def attempt() -> Reference:
        candidate = Checkpoint(saved.root, saved.path, config=Document.of(write_config(migrated)))
        return references.of_config(candidate, custom_objects, allocate=allocate)

    try:
        return attempt(), []
    except UnbuildableError as error:
        if not migrated.fields.pop("compile_config", None):
            raise
        reason = f"the compile settings are left out: {error.reason}"
        return attempt(), [Step("leave out", None, None, reason)]


class UnrepairableError(RepairError):
    """`obstacles` says what stops the load even after every upgrade, each in a sentence or two."""

    def __init__(self, saved: Checkpoint, obstacles: list[Finding], advice: str = "") -> None:
        lines = [
            f"  Layer {each.layer!r}: {each.message}" if each.layer else f"  {each.message}"
            for each in obstacles[:_MOST_SHOWN]
        ]
        message = "\n".join(["it has no exact repair.", *map(names.printable, lines)])
        if len(obstacles) == 1 and obstacles[0].layer is None:
            message = obstacles[0].message
        super().__init__(message + advice, file=saved.label)
        self.obstacles, self.advice = obstacles, advice


def _missing_classes(migration: Migration) -> dict[str, str | None]:
    """{a class or function that nobody has supplied: a layer that uses it}"""
    config = {**write_config(migration.model), "compile_config": None}
    refused_layers = {change.layer for change in migration.changes if change.effect == "refused"}
    # A layer that a pass has refused, or has not reached, still has its old class.
    return {
        name: layer
        for name, layer in unknown_names(config, migration.custom).items()
        if layer not in refused_layers and name not in TF_OP_LAYERS
    }


def _obstacles(migration: Migration) -> list[Finding]:
    """What the passes refused, after the classes that are missing."""
    refused = [change for change in migration.changes if change.effect == "refused"]
    found = as_findings(refused, keras_loads_it=False)
    if unknown := _missing_classes(migration):
        return [Finding("config", "", unknown_names_error(unknown).reason + _IF_RENAMED), *found]
    blocked = [change for change in migration.changes if change.effect == "unknown class"]
    return found or as_findings(blocked, keras_loads_it=False)


def _refusal(saved: Checkpoint, migration: Migration, obstacles: list[Finding]) -> RepairError:
    advice = ways_forward(saved, migration, _missing_classes(migration))
    return UnrepairableError(saved, obstacles, advice)


def not_rebuilt(
    saved: Checkpoint, error: KerasFileError, refusal: RepairError | None, *, has_run: bool
) -> RepairError:
    """The refusal for a file whose trace did not help either. `refusal` is that of its config."""
    why = f"It cannot be rebuilt from its traced graph: {error.reason}"
    if not has_run:
        why += " `repair` may get further, because it may run the graph."
    if refusal is None:
        if saved.provenance.layout is Layout.EXPORT:  # Filling a model needs the rebuilt one too.
            why += " `export` still gives its weights, and hints can place each in your own model."
        else:
            why += " Write the model in Keras, and give it as a reference model (`--model`)."
        return UnrepairableError(saved, [Finding("config", "", why)])
    combined = RepairError(refusal.reason + f"\n{names.printable(why)}", file=saved.label)
    if isinstance(refusal, UnrepairableError):
        obstacles = [*refusal.obstacles, Finding("config", "", why)]
        combined = UnrepairableError(saved, obstacles, refusal.advice)
    return combined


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
        raise _refusal(saved, migration, _obstacles(migration))
    try:
        model, left_out = _build(saved, migration.model, custom_objects, allocate)
    except UnbuildableError as error:
        reason = error.reason
        if error.cause == "class":
            reason += _IF_RENAMED
        raise _refusal(saved, migration, [Finding("config", "", reason)]) from None
    if why_not := trial_run.why_not_callable(model.model):
        reason = f"the repaired model would load, but not run: {why_not}"
        raise UnrepairableError(saved, [Finding("config", "", reason)])
    _keep_lookup_settings(model, migration.model)
    return migration, model, left_out


def needs_upgrade(saved: Checkpoint, custom_objects: Mapping[str, Any]) -> bool:
    """Whether the installed Keras would misread its layout, or its config."""
    if saved.provenance.is_old or lora.has_unmerged_adapters(saved):
        return True
    return any(found.kind != "unchecked" for found in changed_meanings(saved, custom_objects))


def own_model(
    saved: Checkpoint, custom_objects: Mapping[str, Any]
) -> tuple[Upgrade | None, Reference]:
    """The file's own model, and what it takes to bring the file up to it."""
    if saved.config is None:
        raise RepairError(references.why_no_model(saved), file=saved.label)
    if not needs_upgrade(saved, custom_objects):
        with contextlib.suppress(UnbuildableError):
            model = references.of_config(saved, custom_objects)
            is_shared = saved.architecture and may_share_between_models(saved.architecture)
            if not is_shared or compare(saved, model.checkpoint).ok:
                return None, model
    migration, model, left_out = migrated_model(saved, custom_objects)
    found = upgrade(saved, migration)
    found.steps += left_out
    if not found.steps:
        found.steps.append(Step("upgrade", None, None, "the config, as Keras 3 writes it"))
    return found, model


def same_names(saved: Checkpoint, model: Checkpoint) -> dict[str, str]:
    """{saved path: model path}. A model built from a config has even its automatic names."""

    def members(side: Checkpoint) -> dict[tuple[str | None, ...], str]:
        root = without_state(side.root)
        return {
            tuple(root[place].name for place in names.ancestors(path)[1::2]): path
            for path, node in root.walk()
            if path.count("/") % 2
            and set(path.split("/")[::2]) == {"layers"}
            and node.name
            and "layers" not in node.children
            and (node.holds_data() or (live(node).needs_assets))
        }

    theirs = members(model)
    listed = placed_layers(saved.architecture)
    return {
        path: theirs[chain]
        for chain, path in members(saved).items()
        if chain in theirs and path in listed
    }


def without_lost_names(staged: Checkpoint, model: Checkpoint) -> Checkpoint:
    """Where everything fits in order, a name that the model lacks was only renamed."""
    known = {node.name for _, node in model.root.walk()}
    root = staged.root.mapped(
        lambda _, node: node if node.name in known else replace(node, name=None)
    )
    return staged.with_root(root)

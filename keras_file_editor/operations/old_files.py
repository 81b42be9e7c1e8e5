"""Where the version rules meet `compare` and `repair`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..analysis.findings import Finding
from ..analysis.loading import Loading
from ..base import names
from ..base.errors import RepairError
from ..edits.steps import Step
from ..migration import doubts, meanings, rules, upgrade
from ..migration.context import Change
from ..migration.writer import version_of, writer_of
from ..model import config_tree, layer_facts
from ..model.checkpoint import Checkpoint, Document, without_state
from ..runtime.build import UnbuildableError
from ..runtime.reference import Reference
from . import references


def is_old(saved: Checkpoint) -> bool:
    return bool(upgrade.old_layout(saved)) or (version_of(saved) or (3,)) < (3,)


def upgraded(saved: Checkpoint, custom_objects: Mapping[str, Any]) -> rules.Upgraded | None:
    if saved.config is None or not config_tree.is_entry(saved.config.value):
        return None
    return rules.upgrade(saved, frozenset(custom_objects))


def as_findings(changes: list[Change]) -> list[Finding]:
    """One finding for each message, however many layers it is about."""
    grouped: dict[str, list[Change]] = {}
    for change in changes:
        grouped.setdefault(change.message, []).append(change)
    found = []
    for message, (first, *others) in grouped.items():
        message += f" The same holds for {len(others)} more layers." if others else ""
        message += " Keras loads this without an error and predicts wrongly." * (
            first.effect == "silent"
        )
        kind = "changed_meaning" if first.effect == "silent" else "config"
        found.append(
            Finding(kind, "", message, "" if first.effect == "refused" else "repair()", first.layer)
        )
    return found


def changed_meanings(saved: Checkpoint, model: Checkpoint) -> list[Finding]:
    """What changes the result when an old file's weights go into the user's own model."""
    found = dict_order(saved, model)
    kinds = (kind for _, kind, _ in doubts.layers_of(model))
    if writer_of(saved).is_theano and any(map(meanings.theano_mirrors, kinds)):
        found.append(Finding("changed_meaning", "", meanings.MIRROR_CHANGED, "repair(model)"))
    if (version_of(saved) or (3,)) >= (3,) or not doubts.slopes_of(model):
        return found
    if config := upgraded(saved, {}):
        return found + as_findings([c for c in config.changes if c.rule == "hard_sigmoid"])
    return [*found, Finding("changed_meaning", "", meanings.SLOPE_CHANGED, "repair(model)")]


def dict_order(saved: Checkpoint, model: Checkpoint) -> list[Finding]:
    """Keras 2 stores the layers of a dict by key and Keras 3 by insertion, and neither the keys."""
    unsorted = [
        path
        for path, node in model.root.walk()
        if node.layer and node.layer.sublayers != node.layer.sublayers_by_key
    ]
    version = version_of(saved)
    if not unsorted or saved.format == "tf_checkpoint" or (version and version >= (3,)):
        return []
    if version is None:
        # No version is stored, but Keras 3 names its layers, or at least puts them elsewhere.
        sources = Loading(saved, model).sources.items()
        foreign = any(s != t and "container" not in t and model.root[t].weights for t, s in sources)
        if not foreign or any(node.name for _, node in saved.root.walk()):
            return []
    message = (
        "it holds layers in a dict, which Keras 2 stored by key and Keras 3 loads by insertion."
    )
    return [
        Finding("changed_meaning", unsorted[0], message, "create the dict with its keys sorted")
    ]


def _keep_lookup_settings(model: Reference, config: config_tree.Entry) -> None:
    """A lookup layer that has not loaded its vocabulary would report the wrong size for it."""
    lookups = (e for e in config_tree.entries(config) if e["class_name"] in layer_facts.LOOKUPS)
    saved = {config_tree.name_of(entry): entry["config"] for entry in lookups}
    if saved and model.documents:
        written, metadata = model.documents
        for entry in config_tree.entries(written.value):
            if entry["class_name"] in layer_facts.LOOKUPS:
                entry["config"] = saved.get(config_tree.name_of(entry), entry["config"])
        model.documents = Document.of(written.value), metadata


def own_model(
    saved: Checkpoint, custom_objects: Mapping[str, Any]
) -> tuple[upgrade.Stage | None, Reference]:
    """The file's own model, and what it takes to bring the file up to it."""
    if saved.config is None:
        raise RepairError(
            "it holds weights but no config, so there is no model to repair it for. "
            "Give a reference model (`--model` on the command line).",
            file=saved.label,
        )
    if not is_old(saved):
        try:
            return None, references.of_config(saved, custom_objects)
        except UnbuildableError:
            pass
    config = upgraded(saved, custom_objects)
    if config is None:
        raise RepairError(
            "its config describes no model. Give a reference model.", file=saved.label
        )
    if refused := [change for change in config.changes if change.effect == "refused"]:
        lines = (f"  Layer {change.layer!r}: {change.message}" for change in refused[:10])
        raise RepairError(
            "\n".join(["it has no exact repair.", *map(names.printable, lines)]), file=saved.label
        )

    def build() -> Reference:
        candidate = Checkpoint(saved.root, saved.path, config=Document.of(config.config))
        return references.of_config(candidate, custom_objects)

    left_out = []
    try:
        try:
            model = build()
        except UnbuildableError as error:
            if not config.config.pop("compile_config", None):
                raise
            model = build()
            why = error.reason
            left_out = [Step("leave out", None, None, f"the compile settings are left out: {why}")]
    except UnbuildableError as error:
        advice = " If it was renamed, use `rename_class`; or `replace_layer`." * (
            error.cause == "class"
        )
        raise RepairError(error.reason + advice, file=error.file) from None
    _keep_lookup_settings(model, config.config)
    stage = upgrade.stage(saved, config, None)
    stage.steps += left_out or (
        [] if stage.steps else [Step("upgrade", None, None, "the config, as Keras 3 writes it")]
    )
    return stage, model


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
            and (node.holds_data() or (node.layer and node.layer.needs_assets))
        }

    theirs = members(model)
    listed = config_tree.placed_layers(saved.config.value if saved.config else {})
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

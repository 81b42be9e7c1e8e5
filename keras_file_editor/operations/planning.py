"""Working out a repair: the upgrade of an old file, and then the pairing with the model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec

from .. import formats
from ..base import names
from ..base.errors import RepairError
from ..edits.fingerprint import Fingerprint
from ..edits.plan import Plan
from ..edits.rebuild import Rebuild
from ..edits.steps import Step
from ..matching import choice, planner
from ..matching.hints import Hints, expand, with_paths
from ..matching.parts import ByOrder
from ..matching.planner import Repair
from ..matching.stored_names import pair_by_stored_names
from ..migration.architecture_files import whole_model
from ..migration.migrate import changed_masks, judge, migrate
from ..migration.passes import dict_order, hard_sigmoid, resizing
from ..migration.upgrade import Upgrade, upgrade
from ..model import preset
from ..model.checkpoint import Checkpoint
from ..model.provenance import Layout
from ..model.training_state import weight_places
from ..runtime.reference import Reference
from . import fit, old_files, references
from .workspace import Workspace, checkpoint_of, is_saved

CAUTION = "Predictions may differ. "  # Starts each note of a plan that is also a warning.
_TRAINING_ONLY = "no output depends on it; only `add_loss` or `add_metric` used it"


def _for_current_file(
    saved: Checkpoint, model: Reference, hints: Hints, fill: float | None, is_own: bool
) -> Repair:
    pairing = choice.pairing_with(saved, model)
    pairing.fill = fill
    matches = choice.choose(pairing, hints)
    return planner.plan_for(pairing, matches, model, hints, is_own=is_own, is_upgraded=False)


def _holds_only(saved: Checkpoint, path: str | None, layer_names: set[str | None]) -> bool:
    """Whether each weight at or below the path is in one of the named layers."""
    top = saved.root.get(path or "")
    return top is not None and all(
        any(saved.root[above].name in layer_names for above in names.ancestors(weight)[:-1])
        for weight in top.all_weights(path or "")
    )


def _for_old_file(
    saved: Checkpoint,
    first: Upgrade,
    model: Reference,
    hints: Hints,
    fill: float | None,
    is_own: bool,
) -> Repair:
    """The upgrade, and then the plan for the upgraded file."""
    source, upgraded = saved.provenance, first.edit.apply(saved)
    is_flat = source.layout is Layout.FLAT
    # Users never see the upgraded tree, so hints and steps use the paths that the file has.
    stored = first.stored_paths(is_flat)
    by_stored = {old: new for new, old in stored.items()}
    hints = {with_paths(source, by_stored): target for source, target in hints.items()}
    if is_own:
        hints = {**old_files.same_names(upgraded, model.checkpoint), **hints}
    elif is_flat and fit.against_model(saved, model).ok:
        upgraded = old_files.without_lost_names(upgraded, model.checkpoint)
    by_order: ByOrder = "key" if source.is_before(3) else "insertion"
    pairing = choice.pairing_with(upgraded, model, by_order if first.is_by_order else None)
    pairing.stored_paths, pairing.fill = stored, fill
    if first.is_by_order:
        scopes = first.stored_scopes(saved)
        pairing.by_stored_names = pair_by_stored_names(scopes, upgraded.root, model.checkpoint.root)
    has_keras_paths = not first.is_by_order and source.layout is not Layout.TENSORFLOW
    matches = choice.choose(pairing, hints) if has_keras_paths else pairing.matches(hints)
    second = planner.plan_for(pairing, matches, model, hints, is_own=is_own, is_upgraded=True)
    (placing,) = second.plan._edits
    if saved.config is None and source.is_before(3) and isinstance(placing, Rebuild):
        first.steps += hard_sigmoid.scale_by_model(
            first.edit.objects, placing.objects, model.checkpoint
        )

    def as_shown(step: Step) -> Step:
        if step.action == "drop" and _holds_only(upgraded, step.source, first.training_only):
            step = msgspec.structs.replace(step, reason=_TRAINING_ONLY)
        return msgspec.structs.replace(step, source=stored.get(step.source or "", step.source))

    steps = [as_shown(step) for step in second.plan.steps if not (is_own and step.action == "move")]
    steps += [Step("repackage", None, None, problem) for problem in saved.packaging]
    plan = Plan(
        Fingerprint.of(saved),
        [first.edit, placing],
        [*first.steps, *steps],
        second.plan._parameters,
        [*first.notes, *second.plan.notes],
    )
    writer = f"Keras {source.stated_version}" if source.stated_version else "an older Keras"
    causes = [
        f"the file is in the form that {writer} wrote",
        *(second.causes if plan.losses else ()),
    ]
    return second._replace(plan=plan, causes=causes)


def _loses_only_training_layers(plan: Plan) -> bool:
    return all(step.reason == _TRAINING_ONLY for step in plan.steps if step.loss)


def _objection(saved: Checkpoint, plan: Plan, is_own: bool) -> str | None:
    if _loses_only_training_layers(plan):
        return None
    if plan.dropped and not plan.kept:
        return "it would keep none of the file's weights. Check that this is the right model."
    layers = saved.architecture.walk() if saved.architecture else ()
    is_edited = any(layer.is_replaced for layer in layers) or saved.config_source == "user"
    is_edited = is_edited or weight_places(saved.root) != weight_places(saved.baseline)
    if is_own and saved.provenance.is_old and not is_edited and "drop" in plan.losses:
        return (
            "the model that was rebuilt from its config has no place for some of its weights, "
            "which is a gap in keras-file-editor. Give a model from your own code."
        )
    return None


def _as_one_model(saved: Checkpoint, model: Reference) -> Repair | None:
    """The repair of weights whose own architecture file is the model. None for any others."""
    whole = model.architecture_file and whole_model(saved, model.architecture_file)
    if not whole:
        return None
    try:
        found = work_out(whole, None, {}, model.custom_objects)
    except RepairError:  # The architecture may have been edited since, so pair layer by layer.
        return None
    found.plan._fits = Fingerprint.of(saved)
    return found if _loses_only_training_layers(found.plan) else None


def work_out(
    saved: Checkpoint,
    model: Reference | None,
    hints: Hints,
    custom_objects: Mapping[str, Any],
    fill: float | None = None,
) -> Repair:
    """The best repair for the model, or without one, for the installed Keras."""
    is_mapped_export = saved.provenance.layout is Layout.EXPORT and model and hints
    if saved.provenance.layout is not Layout.TENSORFLOW and not is_mapped_export:
        saved.require_writable()
    if model and not hints and (as_one := _as_one_model(saved, model)):
        return as_one
    is_own, first = model is None, None
    if model is None:
        first, model = old_files.own_model(saved, custom_objects)
    elif saved.provenance.is_old:
        first = upgrade(saved, migrate(saved, custom_objects), model.checkpoint)
    if not hints and saved.provenance.layout is not Layout.FLAT:
        for finding in dict_order.find_reordered(saved, model.checkpoint):
            raise RepairError(f"{finding}, or pair its layers with `hints`.", file=saved.label)
    part, model = fit.as_loaded(saved, model)
    hints = expand(hints, part, model.checkpoint)
    if first:
        found = _for_old_file(part, first, model, hints, fill, is_own)
    else:
        found = _for_current_file(part, model, hints, fill, is_own)
    if preset.is_adapter(saved) and found.plan.steps:
        raise RepairError(
            "an adapter knows its layers only by number, so it fits only the backbone, the rank "
            "and the target layers that it was made with.",
            file=saved.label,
        )
    if is_own:
        doubts = [] if first else changed_masks(saved, saved.architecture)
    else:
        doubts = judge(saved, model.checkpoint)
        doubts += changed_masks(saved, model.architecture) if model.has_masks else []
    doubts += resizing.doubts(saved)
    warnings = [*found.warnings, *(doubt for doubt in doubts if doubt.kind == "unchecked")]
    found.plan.notes += (*model.notes, *(f"{CAUTION}{warning}" for warning in warnings))
    return found._replace(warnings=warnings, objection=_objection(saved, found.plan, is_own))


def applied(plan: Plan, saved: Checkpoint) -> Checkpoint:
    for edit in plan._edits:
        saved = edit.apply(saved)
    return saved


def upgraded(saved: Checkpoint, custom_objects: Mapping[str, Any]) -> Checkpoint:
    """An old file as the installed Keras would save it, and any other as it is."""
    if old_files.is_current(saved, custom_objects):
        return saved
    return applied(work_out(saved, None, {}, custom_objects).plan, saved)


def saved_reference(given: Any, custom_objects: Mapping[str, Any]) -> Reference:
    """The model of another file or editor, with that one's values."""
    other = checkpoint_of(given, as_model=True)
    if not formats.named(other.format).holds_weights:
        migration, model, _ = old_files.migrated_model(other, custom_objects, allocate=True)
        model.architecture_file, model.notes = other, migration.left_out
    else:
        model = references.of_file(upgraded(other, custom_objects), custom_objects)
    model.source = other.label
    return model


def reference_for(given: Any, workspace: Workspace) -> Reference:
    if isinstance(given, Reference):
        return given
    if is_saved(given):
        return saved_reference(given, workspace.custom_objects)
    return Reference.of_model(given, workspace.custom_objects, workspace.view)

"""`plan_repair`, `repair` and `apply`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from ..base.errors import KerasFileError, RepairError, warn
from ..edits.fingerprint import Fingerprint
from ..edits.plan import Plan
from ..edits.rebuild import Rebuild
from ..edits.session import Session
from ..edits.steps import LOSSES, Parameters, Step, allow_argument
from ..matching import planner
from ..matching.parts import ByOrder
from ..migration.migrate import judge, migrate
from ..migration.passes import dict_order, hard_sigmoid
from ..migration.upgrade import upgrade
from ..model.checkpoint import Checkpoint
from ..model.provenance import Layout
from ..runtime.reference import Reference
from . import fit, old_files, references
from .workspace import Workspace, checkpoint_of, is_saved

_CAUTION = "Predictions may differ. "


def plan(
    saved: Checkpoint,
    model: Reference | None,
    hints: Mapping[str, str | None],
    custom_objects: Mapping[str, Any],
) -> Plan:
    if saved.provenance.layout is not Layout.TENSORFLOW:
        saved.require_writable()
    is_own, stage = model is None, None
    if model is None:
        stage, model = old_files.own_model(saved, custom_objects)
    elif saved.provenance.is_old:
        stage = upgrade(saved, migrate(saved, custom_objects), model.checkpoint)
    keys_are_lost = (
        []
        if hints or saved.provenance.layout is Layout.FLAT
        else dict_order.find_reordered(saved, model.checkpoint)
    )
    for finding in keys_are_lost:
        raise RepairError(f"{finding}, or pair its layers with `hints`.", file=saved.label)
    cautions = [] if is_own else cautions_about(saved, model)
    if stage is None:
        found = planner.plan_for(saved, model, hints)
        found.notes += tuple(cautions)
        return found
    staged = stage.edit.apply(saved)
    # Users never see the upgraded tree, so hints and steps use the paths that the file has.
    stored = stage.stored_paths(saved.provenance.layout is Layout.FLAT)
    by_stored = {old: new for new, old in stored.items()}
    hints = {by_stored.get(source, source): target for source, target in hints.items()}
    if is_own:
        hints = {**old_files.same_names(staged, model.checkpoint), **hints}
    elif saved.provenance.layout is Layout.FLAT and fit.against_model(saved, model).ok:
        staged = old_files.without_lost_names(staged, model.checkpoint)
    by_order: ByOrder = "key" if saved.provenance.is_before(3) else "insertion"
    found = planner.plan_for(
        staged,
        model,
        hints,
        by_order=by_order if stage.is_by_order else None,
        has_keras_paths=saved.provenance.layout is not Layout.TENSORFLOW,
        stored_paths=stored,
    )
    if saved.config is None and saved.provenance.is_before(3):
        (placing,) = found._edits
        assert isinstance(placing, Rebuild)
        stage.steps += hard_sigmoid.scale_by_model(
            stage.edit.objects, placing.objects, model.checkpoint
        )
    steps = [
        msgspec.structs.replace(step, source=stored.get(step.source or "", step.source))
        for step in found.steps
        if not (is_own and step.action == "move")
    ]
    steps += [Step("repackage", None, None, problem) for problem in saved.packaging]
    parameters = Parameters(found.kept, found.dropped, found.initialized)
    return Plan(
        Fingerprint.of(saved),
        [stage.edit, *found._edits],
        [*stage.steps, *steps],
        parameters,
        [*found.notes, *cautions],
    )


def cautions_about(saved: Checkpoint, model: Reference) -> list[str]:
    return [
        f"{_CAUTION}{finding}"
        for finding in judge(saved, model.checkpoint)
        if finding.kind == "unchecked"
    ]


def upgraded(saved: Checkpoint, custom_objects: Mapping[str, Any]) -> Checkpoint:
    """An old file as the installed Keras would save it, and any other as it is."""
    for edit in plan(saved, None, {}, custom_objects)._edits if saved.provenance.is_old else ():
        saved = edit.apply(saved)
    return saved


def as_keras3(saved: Checkpoint, model: Reference) -> Checkpoint:
    """A legacy file that fits the model, in Keras 3's layout."""
    for edit in plan(saved, model, {}, {})._edits if saved.provenance.layout is Layout.FLAT else ():
        saved = edit.apply(saved)
    return saved


def apply(chosen: Plan, session: Session) -> None:
    chosen._fits.check(session.view)
    try:
        session.record(*chosen._edits)
    except KerasFileError:
        raise
    except (ValueError, KeyError, IndexError, TypeError, ArithmeticError) as error:
        raise KerasFileError(
            f"the plan's steps do not agree with each other ({error!r}), "
            "so it was damaged or changed by hand. Make it again.",
            file=session.view.label,
        ) from None
    for note in chosen.notes:
        if note.startswith(_CAUTION):
            warn(f"{session.view.label}: {note}")


def allowed_losses(allow: str | Iterable[str]) -> set[str]:
    kinds = {allow} if isinstance(allow, str) else set(allow or ())
    if unknown := kinds - {*LOSSES}:
        raise KerasFileError(
            f"Expected `allow` to name kinds among {LOSSES}. Received: {unknown.pop()!r}"
        )
    return kinds


def require_permission(plan: Plan, allowed: set[str], label: str) -> None:
    if not allowed.issuperset(plan.losses):
        raise RepairError(
            f"the best repair is not exact.\n{plan}\n"
            f"To accept that, pass {allow_argument(plan.losses)}.",
            allow=plan.losses,
            file=label,
        )


def reference_for(given: Any, custom_objects: Mapping[str, Any]) -> Reference:
    """A live model, or the model of another file or editor with that one's values."""
    if is_saved(given):
        return references.of_file(upgraded(checkpoint_of(given), custom_objects), custom_objects)
    return Reference.of_model(given, custom_objects)


def plan_view(workspace: Workspace, given: Any, hints: Mapping[str, str | None] | None) -> Plan:
    if not isinstance(hints or {}, Mapping):
        raise KerasFileError(f"Expected `hints` as {{saved path: model path}}. Received: {hints!r}")
    given = workspace.model if given is None else given
    model = None if given is None else reference_for(given, workspace.custom_objects)
    return plan(workspace.view, model, hints or {}, workspace.custom_objects)


def repair_view(
    workspace: Workspace,
    given: Any,
    allow: str | Iterable[str],
    hints: Mapping[str, str | None] | None,
) -> Plan:
    allowed = allowed_losses(allow)
    found = plan_view(workspace, given, hints)
    require_permission(found, allowed, workspace.view.label)
    apply(found, workspace.session)
    if given is not None:
        workspace.repaired_for = given
    return found

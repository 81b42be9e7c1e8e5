"""Planning and applying repairs, and telling a comparison what a repair could do."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from ..analysis import flat
from ..analysis.compare import sort_findings
from ..analysis.findings import Comparison, Finding
from ..checkpoint import Checkpoint
from ..errors import KerasFileError, RepairError, warn
from ..reference import Reference
from ..repair import planner
from ..repair.fingerprint import Fingerprint
from ..repair.parts import ByOrder
from ..repair.plan import LOSSES, Loss, Parameters, Plan, Step
from ..session import Session
from ..tensor import leaves
from ..upgrade import staging
from ..upgrade.doubts import doubts
from ..upgrade.writer import version_of
from . import judging, old_files, references

_CAUTION = "Predictions may differ. "


def plan(
    saved: Checkpoint,
    model: Reference | None,
    hints: Mapping[str, str | None],
    custom_objects: Mapping[str, Any],
) -> Plan:
    if saved.format != "tf_checkpoint":
        saved.require_writable()
    is_own, stage = model is None, None
    if model is None:
        stage, model = old_files.own_model(saved, custom_objects)
    elif old_files.is_old(saved):
        stage = staging.stage(saved, old_files.upgraded(saved, custom_objects), model.checkpoint)
    keys_are_lost = [] if hints or saved.is_flat else old_files.dict_order(saved, model.checkpoint)
    for finding in keys_are_lost:
        raise RepairError(f"{saved.label}: {finding}, or pair its layers with `hints`.")
    cautions = [] if is_own else _cautions(saved, model)
    if stage is None:
        found = planner.plan_for(saved, model, hints)
        found.notes += tuple(cautions)
        return found
    staged = stage.edit.apply(saved)
    # The staged paths are nobody's concern, so hints and steps speak of the file's own.
    stored = stage.stored_paths(saved.is_flat)
    by_stored = {old: new for new, old in stored.items()}
    hints = {by_stored.get(source, source): target for source, target in hints.items()}
    if is_own:
        hints = {**old_files.same_names(staged, model.checkpoint), **hints}
    elif saved.is_flat and judging.against_model(saved, model).ok:
        staged = old_files.without_lost_names(staged, model.checkpoint)
    by_order: ByOrder = "key" if (version_of(saved) or (2,)) < (3,) else "insertion"
    found = planner.plan_for(
        staged, model, hints, by_order=by_order if stage.is_by_order else None, stored_paths=stored
    )
    if saved.config is None and (version_of(saved) or (3,)) < (3,):
        stage.scale_for(model.checkpoint, found._edits)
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


def _cautions(saved: Checkpoint, model: Reference) -> list[str]:
    return [f"{_CAUTION}{finding}" for finding in doubts(saved, model.checkpoint)]


def upgraded(saved: Checkpoint, custom_objects: Mapping[str, Any]) -> Checkpoint:
    """An old file as the installed Keras would save it, and any other as it is."""
    for edit in plan(saved, None, {}, custom_objects)._edits if old_files.is_old(saved) else ():
        saved = edit.apply(saved)
    return saved


def as_keras3(saved: Checkpoint, model: Reference) -> Checkpoint:
    """A legacy file that fits the model, in Keras 3's layout."""
    for edit in plan(saved, model, {}, {})._edits if saved.is_flat else ():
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
            f"{session.view.label}: the plan's steps do not agree with each other ({error!r}), "
            "so it was damaged or changed by hand. Make it again."
        ) from None
    for note in chosen.notes:
        if note.startswith(_CAUTION):
            warn(f"{session.view.label}: {note}")


def load_into(saved: Checkpoint, model: Reference) -> None:
    """Compare first, so that a refusal leaves the model untouched."""
    with_outlook(judging.against_model(saved, model), saved, model, {}, False).raise_for_errors()
    for caution in _cautions(saved, model):
        warn(f"{saved.label}: {caution}")
    judging.load_into(as_keras3(saved, model), model)


def allowed_losses(allow: str | Iterable[str]) -> set[str]:
    kinds = {allow} if isinstance(allow, str) else set(allow or ())
    if unknown := kinds - {*LOSSES}:
        raise KerasFileError(
            f"Expected `allow` to name kinds among {LOSSES}. Received: {unknown.pop()!r}"
        )
    return kinds


def allow_argument(losses: tuple[Loss, ...]) -> str:
    return f"allow={losses[0] if len(losses) == 1 else losses!r}"


def require_permission(plan: Plan, allowed: set[str], label: str) -> None:
    if not allowed.issuperset(plan.losses):
        raise RepairError(
            f"{label}: the best repair is not exact.\n{plan}\n"
            f"To accept that, pass {allow_argument(plan.losses)}.",
            allow=plan.losses,
        )


def _by_graph(saved: Checkpoint, model: Reference) -> list[Finding]:
    """Unnamed look-alikes that Keras would load into another branch than their own."""
    pairing = planner.pairing_with(saved, model)
    if not pairing.depends_on_graph():
        return []
    try:
        found = pairing.matches({})
    except RepairError:
        message = "the graph has changed, and look-alike layers may have changed places with it."
        return [Finding("unchecked", "", message, "plan_repair(model) shows the answers")]
    homes = {match.source: match.target for match in planner.in_place(saved, model.checkpoint)}
    return [
        Finding(
            "misplaced",
            match.source,
            f"the graph in the config shows that it belongs at {match.target!r}.",
            "repair(model)",
            layer=saved.root[match.source].name,
        )
        for match in found
        if match.keys and homes.get(match.source) != match.target
    ]


def _by_stored_names(saved: Checkpoint, model: Reference) -> list[Finding]:
    """Weights that Keras's legacy loader, which goes by order alone, would misplace."""
    try:
        right = as_keras3(saved, model).root.all_weights()
    except RepairError as error:
        message = (
            "its weights are not in the order in which their layers were made, as after freezing."
        )
        return [Finding("misplaced", "", message, "repair(model)")] if error.hints else []
    held, targets = saved.root.all_weights(), flat.flattened(model.checkpoint, saved)[1]
    wrong = [
        path.rpartition("/")[0]
        for path, target in targets.items()
        if target in right
        and not any(
            leaf is next(leaves(held[path].tensor)) for leaf in leaves(right[target].tensor)
        )
    ]
    message = (
        "its weights would load in the wrong order: it was frozen differently, or its layers "
        "have moved."
    )
    return [
        Finding("changed_meaning", p, message, "repair(model)", saved.root[p].name)
        for p in dict.fromkeys(wrong)
    ]


def with_outlook(
    result: Comparison,
    saved: Checkpoint,
    model: Reference | None,
    custom_objects: Mapping[str, Any],
    strict: bool,
) -> Comparison:
    """The comparison with what the graph adds to it, and with whether `repair` can help."""
    if result.ok and saved.is_flat and model is None:
        own = references.of_config(saved, custom_objects)
        result = sort_findings(
            saved.label,
            result["match_count"],
            result.warnings + _by_stored_names(saved, own),
            strict,
        )
    if (
        result.ok
        and model
        and (more := (_by_stored_names if saved.is_flat else _by_graph)(saved, model))
    ):
        result = sort_findings(saved.label, result["match_count"], result.warnings + more, strict)
    if result.ok:
        return result
    argument = ["model"] if model else []
    try:
        found = plan(saved, model, {}, custom_objects)
    except KerasFileError as error:
        needs_hints = isinstance(error, RepairError) and error.hints
        verdict = "needs `hints` for this" if needs_hints else "cannot fix this"
        result.outlook = f"repair {verdict}: {str(error).removeprefix(f'{saved.label}: ')}"
        return result
    argument += [allow_argument(found.losses)] if found.losses else []
    result.outlook = (
        f"repair({', '.join(argument)}) can fix this{'' if found.losses else ' exactly'}."
    )
    if not found.steps:
        result.outlook = "repair has nothing to change here."
    result.outlook = "\n".join([result.outlook, *found.notes])
    return result

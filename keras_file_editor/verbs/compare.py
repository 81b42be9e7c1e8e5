"""`compare`: what loading would do to the predictions, why, and what would fix it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ..analysis import legacy_loading, vocabularies
from ..analysis.compare import is_error, sort_findings
from ..analysis.findings import Comparison, Finding
from ..base import names
from ..base.errors import KerasFileError
from ..edits.steps import allow_argument
from ..matching import choice
from ..matching.evidence import Evidence
from ..matching.pairing import TieError
from ..matching.planner import Repair
from ..model.checkpoint import Checkpoint
from ..model.provenance import Layout
from ..runtime.reference import Reference
from ..tensors.tensor import leaves
from . import fit, planning, references
from .refusals import UnrepairableError
from .workspace import Workspace

_SAME_START = 120


def _misplaced_by_evidence(saved: Checkpoint, model: Reference, found: Repair) -> Iterator[Finding]:
    """Look-alikes that Keras would load into each other's places."""
    homes = {match.source: match.target for match in choice.in_place(saved, model.checkpoint)}
    for source, target, keys, reason, _ in found.matches:
        if keys and homes.get(source) != target:
            name = saved.root[source].name
            if reason is Evidence.CREATION_ORDER:
                message = f"by the order in which the layers were made, it belongs at {target!r}."
                yield Finding("order", source, message, "repair(model)", name)
            else:
                message = f"the graph in the config shows that it belongs at {target!r}."
                yield Finding("misplaced", source, message, layer=name)


def _misplaced_by_order(saved: Checkpoint, model: Reference, found: Repair) -> Iterator[Finding]:
    """Weights that Keras's legacy loader, which goes by order alone, would misplace."""
    held, right = saved.root.all_weights(), found.plan._applied_to(saved).root.all_weights()
    wrong = (
        names.split(path)[0]
        for path, target in legacy_loading.flattened(model.checkpoint, saved)[1].items()
        if target in right
        and not any(
            leaf is next(leaves(held[path].tensor)) for leaf in leaves(right[target].tensor)
        )
    )
    message = (
        "its weights would load in the wrong order: it was frozen differently, or its layers "
        "have moved."
    )
    for path in dict.fromkeys(wrong):
        yield Finding("changed_meaning", path, message, layer=saved.root[path].name)


def _beyond_keras(saved: Checkpoint, model: Reference, found: Repair) -> Iterator[Finding]:
    """What only the repair's pairing shows about a file that Keras would load."""
    if saved.provenance.layout is Layout.FLAT:
        yield from _misplaced_by_order(saved, model, found)
    elif saved.provenance.layout is Layout.KERAS3 and not saved.provenance.is_old:
        yield from _misplaced_by_evidence(saved, model, found)
    elif any(step.action == "move" for step in found.plan.steps):
        yield Finding(
            "misplaced", "", "the graph shows that look-alike layers have changed places."
        )
    for step in found.plan.steps:
        if step.action == "reorder":
            message = f"its rows would load in the wrong order, because {step.reason}."
            yield Finding("changed_meaning", step.source or "", message)


def _of_a_tie(saved: Checkpoint, tie: TieError) -> Finding:
    fix = "plan_repair(model) shows the answers, and the hints that choose one"
    if saved.provenance.layout is Layout.FLAT and not tie.is_about_creation:
        message = (
            "its weights are not in the order in which their layers were made, as after freezing."
        )
        return Finding("misplaced", "", message, fix)
    if tie.is_about_creation:
        message = "look-alike layers were made in another order than they would load in."
        return Finding("order", "", message, fix)
    message = "the graph has changed, and look-alike layers may have changed places with it."
    return Finding("graph", "", message, fix)


def _advice(outcome: Repair | KerasFileError, has_model: bool) -> tuple[str, str]:
    """(the fix for whatever is wrong with the weights, the outlook)"""
    model = ["model"] if has_model else []
    if isinstance(outcome, TieError):
        fix = f"plan_repair({', '.join(model)}) shows the answers, and the hints that choose one"
        if len(outcome.hints) == 1:
            fix = f"plan_repair({', '.join(model)}, hints={outcome.hints[0]!r})"
        return fix, f"repair needs `hints` for this: {outcome.reason}"
    why_not = outcome.reason if isinstance(outcome, KerasFileError) else outcome.objection
    if why_not or isinstance(outcome, KerasFileError):
        return "see the outlook, which says what to look at", f"repair cannot fix this: {why_not}"
    plan = outcome.plan
    if not plan.steps:
        return "", "repair has nothing to change here."
    call = f"repair({', '.join([*model, allow_argument(plan.losses)] if plan.losses else model)})"
    is_exact = not plan.losses and not outcome.warnings
    return call, "\n".join(
        [f"{call} can fix this{' exactly' if is_exact else ''}.", *plan._remarks]
    )


class Verdict(NamedTuple):
    """
    Attributes:
        repair: The plan that was consulted, if one was made.
        refusal: Why there is none, if there could not be.
        question: What was compared with what, in words.
        model: The model as it was given. None for the file's own.
    """

    comparison: Comparison
    repair: Repair | None
    refusal: KerasFileError | None = None
    question: str = ""
    model: Any = None


def verdict(
    saved: Checkpoint,
    model: Reference | None,
    custom_objects: Mapping[str, Any],
    *,
    strict: bool = False,
    by_keras: bool = True,
) -> Verdict:
    """Judge a load into the model, or without one, `load_model`.

    `by_keras` says that Keras will read the file itself, as it does not for `load_into`.
    """
    result = fit.against_model(saved, model) if model else fit.against_config(saved, custom_objects)
    found = [*result.errors, *result.misplaced, *result.warnings]
    beyond_repair = list(vocabularies.misread(saved.root))
    if saved.provenance.hides_bfloat16 and by_keras:
        message = (
            "Keras raises on its bfloat16 weights, which are stored without their dtype's name."
        )
        found.append(Finding("unreadable", "", message))
    is_flat = saved.provenance.layout is Layout.FLAT
    if not model and not is_flat and not found and not beyond_repair:
        return Verdict(result, None)
    outcome: Repair | KerasFileError
    try:
        outcome = planning.work_out(saved, model, {}, custom_objects)
    except KerasFileError as error:
        outcome = error
    repair = outcome if isinstance(outcome, Repair) else None
    if repair and result.ok and (model or is_flat):
        loaded = fit.as_loaded(saved, model or references.of_config(saved, custom_objects))
        found += _beyond_keras(*loaded, repair)
    elif isinstance(outcome, TieError) and result.ok:
        found.append(_of_a_tie(saved, outcome))
    if isinstance(outcome, UnrepairableError) and not result.ok:
        # These come first, ahead of what `repair` would have mended, because they are the cause.
        # Two tries to build one config can end in different words, so only their starts count.
        starts = {obstacle.message[:_SAME_START] for obstacle in outcome.obstacles}
        others = (each for each in found if each.message[:_SAME_START] not in starts)
        found = [*outcome.obstacles, *others]
    found = [*dict.fromkeys([*found, *(repair.warnings if repair else ())])]
    fix, outlook = _advice(outcome, model is not None)
    # Advice for one weight alone can destroy what the plan keeps, so every error gets the plan's.
    found = [
        replace(each, fix=fix)
        if is_error(each) and (repair or not each.fix or "repair(" in each.fix)
        else each
        for each in found
    ]
    result = sort_findings(saved.label, result["match_count"], [*found, *beyond_repair], strict)
    if not result.ok:
        result.outlook = outlook
        first = [*result.errors, *result.misplaced][0]
        result.cause = (
            "; ".join(repair.causes)
            if repair and repair.causes
            else f"{first.place}: {first.message}"
        )
        result.cause = result.cause.removesuffix(".")
    return Verdict(result, repair, None if isinstance(outcome, Repair) else outcome)


def verdict_for(workspace: Workspace, given: Any, *, strict: bool) -> Verdict:
    """Judge the edited view, and leave the workspace as it is."""
    view = workspace.view
    given = workspace.model if given is None else given
    model = None if given is None else planning.reference_for(given, workspace)
    found = verdict(view, model, workspace.custom_objects, strict=strict)
    other = "in its own config"
    if model:
        other = repr(model.model.name) + (f" of {model.source}" if model.source else "")
    return found._replace(question=f"Comparing {view.label} with the model {other}.", model=given)


def compare_view(workspace: Workspace, given: Any, *, strict: bool) -> Verdict:
    found = verdict_for(workspace, given, strict=strict)
    if found.model is not None:
        others = (each for each in workspace.compared if each is not found.model)
        workspace.compared = [*others, found.model]
    workspace.remember(found)
    workspace.latest_model = found.model
    return found

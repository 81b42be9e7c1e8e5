"""`compare`: what loading would do to the predictions, why, and what would fix it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ..analysis import legacy_loading, vocabularies
from ..analysis.compare import is_error, sort_findings
from ..analysis.findings import Comparison, Finding
from ..base import names
from ..base.advice import Advice, for_shell, joined
from ..base.errors import KerasFileError
from ..edits.steps import allow_argument, respellings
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

_SAME_START = 120  # Two messages that share this many first characters count as one.

_WITHOUT_STATE = Advice(
    "That does not change the predictions. `strip_optimizer()` takes such state out.",
    "That does not change the predictions. `edit --strip-optimizer` takes such state out.",
)


def _misplaced_by_evidence(
    saved: Checkpoint, model: Reference, repair: Repair
) -> Iterator[Finding]:
    """A finding for each look-alike that Keras would load into another place than the repair."""
    keras_targets = {m.source: m.target for m in choice.in_place(saved, model.checkpoint)}
    for source, target, paired_weights, reason, _ in repair.matches:
        if paired_weights and keras_targets.get(source) != target:
            name = saved.root[source].name
            if reason is Evidence.CREATION_ORDER:
                message = f"by the order in which the layers were made, it belongs at {target!r}."
                yield Finding("order", source, message, "repair(model)", name)
            else:
                message = f"the graph in the config shows that it belongs at {target!r}."
                yield Finding("misplaced", source, message, layer=name)


def _misplaced_by_order(saved: Checkpoint, model: Reference, repair: Repair) -> Iterator[Finding]:
    """The layers whose weights Keras's legacy loader, which goes by order alone, would misplace.

    A weight is misplaced if the repair fills its target from other stored tensors.
    """
    stored = saved.root.all_weights()
    repaired = repair.plan._applied_to(saved).root.all_weights()
    _, keras_targets = legacy_loading.flattened(model.checkpoint, saved)
    misplaced_layers = []
    for path, target in keras_targets.items():
        if target in repaired:
            # The leaves of a lazy tensor are the stored tensors that it is computed from.
            source = next(leaves(stored[path].tensor))
            if not any(leaf is source for leaf in leaves(repaired[target].tensor)):
                layer_path, _key = names.split(path)
                misplaced_layers.append(layer_path)
    message = (
        "its weights would load in the wrong order: it was frozen differently, or its layers "
        "have moved."
    )
    for path in dict.fromkeys(misplaced_layers):
        yield Finding("changed_meaning", path, message, layer=saved.root[path].name)


def _beyond_keras(saved: Checkpoint, model: Reference, repair: Repair) -> Iterator[Finding]:
    """What only the repair's pairing shows about a file that Keras would load."""
    if saved.provenance.layout is Layout.FLAT:
        yield from _misplaced_by_order(saved, model, repair)
    elif saved.provenance.layout is Layout.KERAS3 and not saved.provenance.is_old:
        yield from _misplaced_by_evidence(saved, model, repair)
    elif any(step.action == "move" for step in repair.plan.steps):
        # An old file was upgraded before it was paired, so only the plan's steps have its paths.
        yield Finding(
            "misplaced", "", "the graph shows that look-alike layers have changed places."
        )
    for step in repair.plan.steps:
        if step.action == "reorder":
            message = f"its rows would load in the wrong order, because {step.reason}."
            yield Finding("changed_meaning", step.source or "", message)


def _of_a_tie(saved: Checkpoint, tie: TieError) -> Finding:
    """The finding for a file that Keras would load, but whose layers could pair in several ways."""
    fix = "plan_repair(model) shows the answers, and the hints that choose one"
    if tie.is_about_creation:  # The order in which the layers were made favours another pairing.
        message = "look-alike layers were made in another order than they would load in."
        return Finding("order", "", message, fix)
    if saved.provenance.layout is Layout.FLAT:  # A legacy file loads by its weights' order alone.
        message = (
            "its weights are not in the order in which their layers were made, as after freezing."
        )
        return Finding("misplaced", "", message, fix)
    message = "the graph has changed, and look-alike layers may have changed places with it."
    return Finding("graph", "", message, fix)


def _advice(outcome: Repair | KerasFileError, has_model: bool) -> tuple[str, str]:
    """(the call that fixes the weights, the outlook: a sentence on what `repair` can do)"""
    model = "model" if has_model else ""  # The first argument of each call that is advised.
    if isinstance(outcome, TieError):
        if len(outcome.hints) == 1:  # The error suggests only one answer.
            fix = f"plan_repair({'model, ' if has_model else ''}hints={outcome.hints[0]!r})"
        else:
            fix = f"plan_repair({model}) shows the answers, and the hints that choose one"
        return fix, f"repair needs `hints` for this: {outcome.reason}"
    see_the_outlook = "see the outlook, which says what to look at"
    if isinstance(outcome, KerasFileError):
        return see_the_outlook, f"repair cannot fix this: {outcome.reason}"
    if outcome.objection:
        return see_the_outlook, f"repair cannot fix this: {outcome.objection}"
    plan = outcome.plan
    if not plan.steps:
        return "", "repair has nothing to change here."
    arguments = [model] if has_model else []
    if plan.losses:
        arguments.append(allow_argument(plan.losses))
    call = f"repair({', '.join(arguments)})"
    is_exact = not plan.losses and not outcome.warnings
    flags = [f"`{for_shell(allow_argument(plan.losses))}`"] if plan.losses else []
    if has_model:
        flags.insert(0, "the same `--model`")
    command = Advice(call, f"`repair` with {' and '.join(flags)}" if flags else "`repair`")
    outlook = command + f" can fix this{' exactly' if is_exact else ''}."
    return call, joined("\n", [outlook, *plan._remarks])


def _with_obstacles_first(findings: list[Finding], obstacles: list[Finding]) -> list[Finding]:
    """Put what stops the repair ahead of what it would have mended, because that is the cause.

    A finding that repeats an obstacle is left out. Two tries to build one config can end in
    different words, so only their starts count.
    """
    starts = {obstacle.message[:_SAME_START] for obstacle in obstacles}
    others = [finding for finding in findings if finding.message[:_SAME_START] not in starts]
    return [*obstacles, *others]


def _with_fix(finding: Finding, fix: str, *, has_plan: bool) -> Finding:
    """An error with the repair's `fix` in place of its own. Any other finding as it is.

    Advice for one weight alone can destroy what the plan keeps. Without a plan, an error keeps
    advice that does not rely on `repair`.
    """
    has_advice_without_repair = finding.fix and "repair(" not in finding.fix
    if is_error(finding) and (has_plan or not has_advice_without_repair):
        return replace(finding, fix=fix)
    return finding


def _cause(result: Comparison, repair: Repair | None) -> str:
    """Why the load goes wrong: what the repair found to have happened, or else the first error."""
    first = [*result.errors, *result.misplaced][0]
    if repair and repair.causes:
        return "; ".join(repair.causes)
    return f"{first.place}: {first.message}"


class Verdict(NamedTuple):
    """A comparison, with what was learnt in making it.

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

    First comes what Keras would do. Then a repair is worked out, which may show more that is
    wrong, and gives the cause and the fix.

    `by_keras` says that Keras will read the file itself, as it does not for `load_into`.
    """
    load = fit.against_model(saved, model) if model else fit.against_config(saved, custom_objects)
    findings = [*load.errors, *load.misplaced, *load.warnings]
    beyond_repair = list(vocabularies.misread(saved.root))
    if saved.provenance.hides_bfloat16 and by_keras:
        message = (
            "Keras raises on its bfloat16 weights, which are stored without their dtype's name."
        )
        findings.append(Finding("unreadable", "", message))
    # With its own config, only a legacy file can load cleanly and still misplace weights, because
    # it loads by order. For any other, a repair would show nothing more.
    is_flat = saved.provenance.layout is Layout.FLAT
    may_misplace_weights = model is not None or is_flat
    if not may_misplace_weights and not findings and not beyond_repair:
        return Verdict(load, None)

    outcome: Repair | KerasFileError
    repair, refusal = None, None
    try:
        outcome = repair = planning.work_out(saved, model, {}, custom_objects)
    except KerasFileError as error:
        outcome = refusal = error
    if repair and load.ok and may_misplace_weights:
        loaded = fit.as_loaded(saved, model or references.of_config(saved, custom_objects))
        findings += _beyond_keras(*loaded, repair)
    elif isinstance(refusal, TieError) and load.ok:
        findings.append(_of_a_tie(saved, refusal))
    elif isinstance(refusal, UnrepairableError) and not load.ok:
        findings = _with_obstacles_first(findings, refusal.obstacles)
    if repair:
        findings += repair.warnings

    fix, outlook = _advice(outcome, has_model=model is not None)
    advised = [_with_fix(f, fix, has_plan=repair is not None) for f in dict.fromkeys(findings)]
    result = sort_findings(saved.label, load["match_count"], [*advised, *beyond_repair], strict)
    if not result.ok:
        only_skips_state = {error.kind for error in result.errors} == {"state_skipped"}
        result.outlook = _WITHOUT_STATE if only_skips_state and not result.misplaced else outlook
        result.cause = _cause(result, repair).removesuffix(".")
        result._respellings = tuple(respellings(repair.plan.steps)) if repair else ()
    return Verdict(result, repair, refusal)


def verdict_for(workspace: Workspace, given: Any, *, strict: bool) -> Verdict:
    """Judge the edited view, and leave the workspace as it is."""
    view = workspace.view
    given = workspace.model if given is None else given
    model = None if given is None else planning.reference_for(given, workspace)
    result = verdict(view, model, workspace.custom_objects, strict=strict)
    other = "in its own config"
    if model:
        other = repr(model.model.name) + (f" of {model.source}" if model.source else "")
    return result._replace(question=f"Comparing {view.label} with the model {other}.", model=given)


def compare_view(workspace: Workspace, given: Any, *, strict: bool) -> Verdict:
    """As `verdict_for`, and the workspace remembers the result and the model."""
    result = verdict_for(workspace, given, strict=strict)
    if result.model is not None:
        others = (model for model in workspace.compared if model is not result.model)
        workspace.compared = [*others, result.model]
    workspace.remember(result)
    workspace.latest_model = result.model
    return result

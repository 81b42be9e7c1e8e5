"""Planning and applying repairs, and telling a comparison what a repair could do."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from . import references
from .analysis.compare import sort_findings
from .analysis.findings import Comparison, Finding
from .checkpoint import Checkpoint
from .errors import KerasFileError, RepairError
from .references import Reference
from .repair import planner
from .repair.plan import LOSSES, Loss, Plan
from .session import Session


def plan(
    saved: Checkpoint,
    model: Reference | None,
    hints: Mapping[str, str | None],
    custom_objects: Mapping[str, Any],
) -> Plan:
    return planner.plan_for(saved, model or references.of_config(saved, custom_objects), hints)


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


def with_outlook(
    result: Comparison,
    saved: Checkpoint,
    model: Reference | None,
    custom_objects: Mapping[str, Any],
    strict: bool,
) -> Comparison:
    """The comparison with what the graph adds to it, and with whether `repair` can help."""
    if result.ok and model and (more := _by_graph(saved, model)):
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

"""A plan as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..names import printable
from . import text

if TYPE_CHECKING:
    from ..repair.plan import Plan

_MOST_EXACT_SHOWN = 40


def lines(plan: Plan) -> list[str]:
    """Every lossy step is shown; a long run of exact ones is cut short."""
    exact = [step for step in plan.steps if not step.loss and step.action != "leave out"]
    hidden = {id(step) for step in exact[_MOST_EXACT_SHOWN:]}
    rows = [["Step", "From", "To", "Loss", "Reason"]]
    for step in plan.steps:
        if id(step) not in hidden:
            loss = step.loss or ("state" if step.action == "leave out" else "exact")
            rows.append([step.action, step.source or "", step.target or "", loss, step.reason])
    shown = text.table(rows) if plan.steps else ["Nothing to repair."]
    shown += [f"... and {len(hidden):,} more exact steps, in `plan.steps`."] if hidden else []
    counts = f"{plan.kept:,} kept, {plan.dropped:,} dropped, {plan.initialized:,} initialized"
    return [*shown, f"Parameters: {counts}.", *map(printable, plan.notes)]

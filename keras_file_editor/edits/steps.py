"""What a plan tells its reader: the steps, their losses, and the parameter counts."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal

import msgspec

from ..base import text
from ..base.advice import Advice

Loss = Literal["drop", "initialize", "resize", "cast"]
LOSSES: tuple[Loss, ...] = ("drop", "initialize", "resize", "cast")


class Step(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One row of a plan.

    Attributes:
        action: A word such as `move`, `resize` or `upgrade`.
        source: The path in the file, if the step has one.
        target: The path in the model, if the step has one.
        reason: Why, in words.
        loss: None for an exact step, else the kind that `allow` must name.
    """

    action: str
    source: str | None
    target: str | None
    reason: str
    loss: Loss | None = None


class Parameters(msgspec.Struct, forbid_unknown_fields=True):
    kept: int = 0
    dropped: int = 0
    initialized: int = 0


ProofKind = Literal["run", "rules", "none"]


class Proof(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What stands behind a plan's result, and the sentence in which the printed plan says so."""

    kind: ProofKind = "none"
    sentence: str = ""


_MOST_EXACT_SHOWN = 40
_IDLE_ARGUMENT = re.compile(
    r"removed_argument: \w+ no longer takes (`\w+`), which does nothing here."
)
HEADINGS = ["Step", "From", "To", "Loss", "Reason"]


def as_rows(steps: Sequence[Step], parameters: Parameters) -> tuple[list[list[str]], list[str]]:
    """(rows, closing lines). Every lossy step is shown; a long run of exact ones is cut short."""
    idle = {
        id(step): found[1] for step in steps if (found := _IDLE_ARGUMENT.fullmatch(step.reason))
    }
    steps = [step for step in steps if id(step) not in idle]
    exact = [step for step in steps if not step.loss and step.action != "leave out"]
    hidden = {id(step) for step in exact[_MOST_EXACT_SHOWN:]}
    rows = []
    for step in steps:
        if id(step) not in hidden:
            loss = step.loss or ("state" if step.action == "leave out" else "exact")
            rows.append([step.action, step.source or "", step.target or "", loss, step.reason])
    closing = [f"... and {len(hidden):,} more exact steps, in `plan.steps`."] if hidden else []
    if arguments := list(dict.fromkeys(idle.values())):
        verb = "are" if arguments[1:] else "is"
        count = text.count(len(arguments), "argument")
        closing.append(f"{count} that did nothing {verb} left out: {', '.join(arguments)}.")
    kept, dropped, initialized = msgspec.structs.astuple(parameters)
    counts = f"{kept:,} kept, {dropped:,} dropped, {initialized:,} initialized"
    return rows, [*closing, f"Parameters: {counts}."]


def as_table(steps: Sequence[Step], parameters: Parameters) -> list[str]:
    rows, closing = as_rows(steps, parameters)
    if not steps:
        return ["Nothing to repair.", *closing]
    return [*(text.table([HEADINGS, *rows]) if rows else []), *closing]


def allow_argument(losses: tuple[Loss, ...]) -> Advice:
    kinds = losses[0] if len(losses) == 1 else losses
    return Advice(f"allow={kinds!r}", f"--allow {','.join(losses)}")

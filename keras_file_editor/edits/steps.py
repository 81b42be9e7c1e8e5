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
HEADINGS = ["Step", "From", "To", "Loss", "Reason"]
# The reason of an "upgrade" step starts with the name of its rule, as in "axis_list: ...".
_RULE_AND_MESSAGE = re.compile(r"([a-z0-9_]+): (.*)", re.DOTALL)
# These rules only write the same model in today's words, and nearly every old file needs some.
_RESPELLING_RULES = (
    *("removed_argument", "renamed_argument", "renamed_class", "keras1_names", "axis_list"),
    *("dtype_policy", "optimizer_arguments", "loss_arguments", "stale_build_config"),
    *("sequential_input", "list_form_nodes", "call_arguments"),
)


def _rule_and_message(step: Step) -> tuple[str | None, str]:
    found = _RULE_AND_MESSAGE.fullmatch(step.reason) if step.action == "upgrade" else None
    return (found[1], found[2]) if found else (None, step.reason)


def respellings(steps: Sequence[Step]) -> list[str]:
    """The messages of the steps that only write a setting in today's words."""
    described = map(_rule_and_message, steps)
    return [message for rule, message in described if rule in _RESPELLING_RULES]


def _is_worth_a_row(step: Step) -> bool:
    # A metric's totals are no loss, because each epoch resets them.
    drops_metric_state = step.action == "leave out" and step.reason.startswith("metrics state")
    # Users expect an optimizer's state to move with its weights, so that needs no row.
    only_moves_slots = step.action == "rearrange"
    # Every old file has its weights put into Keras 3's layout, so that needs no row either.
    only_lays_out = step.action == "upgrade" and step.source is None and "layout" in step.reason
    return not (drops_metric_state or only_moves_slots or only_lays_out or respellings([step]))


def as_rows(steps: Sequence[Step], parameters: Parameters) -> tuple[list[list[str]], list[str]]:
    """(rows, closing lines). Every lossy step is shown; a long run of exact ones is cut short."""
    rows, exact_count = [], 0
    for step in filter(_is_worth_a_row, steps):
        loss = step.loss or ("state" if step.action == "leave out" else "exact")
        if loss == "exact":
            exact_count += 1
        if loss != "exact" or exact_count <= _MOST_EXACT_SHOWN:
            _rule, message = _rule_and_message(step)
            target = "" if step.target == step.source else step.target
            rows.append([step.action, step.source or "", target or "", loss, message])
    if respelled := respellings(steps):
        reason = f"{text.count(len(respelled), 'setting')}, in Keras 3's form"
        rows.append(["upgrade", "the config", "", "exact", reason])
    closing = []
    if exact_count > _MOST_EXACT_SHOWN:
        closing.append(f"... and {exact_count - _MOST_EXACT_SHOWN:,} more exact steps.")
    kept, dropped, initialized = msgspec.structs.astuple(parameters)
    counts = f"{kept:,} kept, {dropped:,} dropped, {initialized:,} initialized"
    return rows, [*closing, f"Parameters: {counts}."]


def as_table(steps: Sequence[Step], parameters: Parameters) -> list[str]:
    rows, closing = as_rows(steps, parameters)
    if not steps:
        return ["Nothing to repair.", *closing]
    if [(step.action, step.source) for step in steps] == [("rebuild", "the model")]:
        return [f"The model is made of {steps[0].reason}.", *closing]  # One row needs no table.
    return [*(text.table([HEADINGS, *rows]) if rows else []), *closing]


def allow_argument(losses: tuple[Loss, ...]) -> Advice:
    kinds = losses[0] if len(losses) == 1 else losses
    return Advice(f"allow={kinds!r}", f"--allow {','.join(losses)}")

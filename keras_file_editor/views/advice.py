"""What to do about a verdict, as the front end shows it: the plan, or the answers to a tie."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..base.errors import KerasFileError, RepairError
from ..base.url import shown
from ..edits import steps
from ..edits.plan import Plan
from ..matching.fusion import suggestion
from ..matching.hints import Hints, as_flags, as_text, paths_of
from ..model.checkpoint import Checkpoint
from ..operations.workspace import Workspace

if TYPE_CHECKING:
    from ..matching.planner import Repair


def repair_call(model: str | None, keywords: Mapping[str, Any]) -> str:
    """`model` is Python code, or None for the file's own."""
    given = [f"{key}={v!r}" for key, v in keywords.items() if v or (key == "fill" and v == 0)]
    return f"repair({', '.join([model, *given] if model else given)})"


class Commands:
    """The repair as the reader can run it: in a shell, unless only the editor has what it needs.

    Args:
        model: As it was given to `compare`.
        flags: Those that named it, if that was on the command line.
    """

    def __init__(self, workspace: Workspace, model: Any, flags: Sequence[str] | None) -> None:
        is_from_files = not workspace.session.steps and not workspace.custom_objects
        if flags is None and is_from_files and isinstance(model, str | os.PathLike | None):
            flags = [] if model is None else ["--model", shown(model)]
        self._workspace, self._model, self._flags = workspace, model, flags

    def with_hints(self, hints: Hints) -> str:
        from ..operations.repair import work_out

        try:
            return self.repair(work_out(self._workspace, self._model, hints).plan.losses, hints)
        except RepairError:  # Another tie, which the command will show.
            return self.repair((), hints)

    def repair(self, losses: Sequence[str], hints: Hints) -> str:
        saved = self._workspace.view
        stem = (saved.path.name if saved.path else "").partition(".")[0] or "model"
        output = f"{stem}_fixed{'.keras' if saved.config else '.weights.h5'}"
        if self._flags is None:
            model = None if self._model is None else "model"
            call = repair_call(model, {"allow": losses, "hints": hints})
            return f"editor.{call}\neditor.save({output!r})"
        words = ["keras-file-editor", "repair", saved.label, *self._flags, *as_flags(hints)]
        words += ["--allow", ",".join(losses)] if losses else []
        return shlex.join([*words, "-o", output])


def _plan(plan: Plan) -> dict[str, Any]:
    rows, closing = steps.as_rows(plan.steps, plan._parameters)
    notes = [*closing, *plan.notes]
    return {"headings": steps.HEADINGS, "rows": rows, "notes": notes, "losses": plan.losses}


def _answer(saved: Checkpoint, hints: Hints) -> dict[str, Any]:
    def named(path: str) -> str:
        node = saved.root.get(path)
        return f"{path} ({node.name})" if node and node.name else path

    rows = [
        [", ".join(map(named, paths_of(a))), ", ".join(paths_of(b)) or "nothing"]
        for a, b in hints.items()
    ]
    return {"rows": rows, "hints": {as_text(a): as_text(b) for a, b in hints.items()}}


def advice(
    saved: Checkpoint,
    outcome: Repair | KerasFileError,
    commands: Commands | None = None,
) -> dict[str, Any]:
    found: dict[str, Any] = {"answers": [], "can_apply": False}
    if isinstance(outcome, RepairError) and outcome.hints:
        for hints in outcome.hints:
            command = commands and commands.with_hints(hints)
            found["answers"].append({**_answer(saved, hints), "command": command})
        question = "Nothing in the file says which layer is which, so choose an answer."
        is_tie = len(outcome.hints) > 1
        return found | {"outlook": question if is_tie else f"{suggestion(outcome.hints[0])}."}
    if isinstance(outcome, KerasFileError):
        return found | {"outlook": f"repair cannot fix this: {outcome.reason}"}
    plan = outcome.plan
    if outcome.objection:
        return found | {
            "outlook": f"repair cannot fix this: {outcome.objection}",
            "plan": _plan(plan),
        }
    if plan.steps:
        how = f", if you accept: {', '.join(plan.losses)}" if plan.losses else " exactly"
        found["outlook"] = (
            f"repair can fix this{'' if outcome.warnings and not plan.losses else how}."
        )
        found["command"] = commands and commands.repair(plan.losses, {})
    return found | {"plan": _plan(plan), "can_apply": bool(plan.steps)}

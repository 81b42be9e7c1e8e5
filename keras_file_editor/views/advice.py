"""What to do about a verdict, as the front end shows it: the plan, or the answers to a tie."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..base.errors import KerasFileError, RepairError
from ..base.url import shown
from ..edits import steps
from ..edits.plan import Plan
from ..matching.fusion import suggestion
from ..matching.hints import Hints, as_flags, as_text, paths_of
from ..matching.pairing import TieError
from ..model.checkpoint import Checkpoint
from ..storage.atomic import free_path
from ..verbs.many_files import stem_of
from ..verbs.workspace import Workspace

if TYPE_CHECKING:
    from ..matching.planner import Repair

_MARK = "(the reader's hints)"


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

    def _losses_with(self, hints: Hints) -> Sequence[str]:
        from ..verbs.repair import work_out

        try:
            return work_out(self._workspace, self._model, hints).plan.losses
        except RepairError:  # Another tie, which the command will show.
            return ()

    def with_hints(self, hints: Hints) -> str:
        return self.repair(self._losses_with(hints), hints)

    def hint(self, source: str, target: str | None) -> str:
        """One hint as it stands in the command."""
        if self._flags is None:
            return f"{source!r}: {target!r}"
        return shlex.join(as_flags({source: target}))

    def around_hints(self, tie: TieError) -> dict[str, str]:
        """The command's text around the hints that the reader picks, and between two of them."""
        whole = self.repair(self._losses_with(tie.hints[0]), {**tie.given, _MARK: None})
        before, _, after = whole.partition(self.hint(_MARK, None))
        return {"before": before, "after": after, "between": ", " if self._flags is None else " "}

    def _output(self) -> str:
        saved = self._workspace.view
        name = saved.path.name if saved.path else ""
        stem = stem_of(name) or "model"
        if isinstance(saved.path, Path) and not name.endswith(".keras"):
            has_namesake = (saved.path.parent / f"{stem}.keras").exists()
            stem = name.replace(f"{stem}.", f"{stem}_", 1) if has_namesake else stem
        suffix = ".keras" if saved.config or saved.export.trace else ".weights.h5"
        return str(free_path(Path(f"{stem}_fixed{suffix}")))

    def repair(self, losses: Sequence[str], hints: Hints) -> str:
        if self._flags is None:
            model = None if self._model is None else "model"
            call = repair_call(model, {"allow": losses, "hints": hints})
            return f"editor.{call}\neditor.save({self._output()!r})"
        words = ["keras-file-editor", "repair", self._workspace.view.label, *self._flags]
        words += as_flags(hints)
        words += ["--allow", ",".join(losses)] if losses else []
        return shlex.join([*words, "-o", self._output()])


def _plan(plan: Plan) -> dict[str, Any]:
    rows, closing = steps.as_rows(plan.steps, plan._parameters)
    notes = [*filter(None, [*closing, *plan.notes, plan._proof.sentence])]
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


def _own_pairing(tie: TieError, commands: Commands | None) -> dict[str, Any]:
    """For each look-alike of the file, the model's layers that the reader can give it."""

    def label(path: str, name: str | None) -> str:
        return f"{path} ({name})" if name else path

    def choice(source: str, target: str | None, shown: str) -> dict[str, Any]:
        return {
            "target": target,
            "label": shown,
            "hint": commands and commands.hint(source, target),
        }

    rows = [
        {
            "source": source,
            "label": label(source, name),
            "choices": [
                choice(source, None, "nothing"),
                *(choice(source, path, label(path, each)) for path, each in group.wanted.items()),
            ],
        }
        for group in tie.look_alikes
        for source, name in group.saved.items()
    ]
    given = {as_text(source): as_text(target) for source, target in tie.given.items()}
    return {"rows": rows, "given": given, "command": commands and commands.around_hints(tie)}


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
        if isinstance(outcome, TieError) and outcome.look_alikes:
            found["own_pairing"] = _own_pairing(outcome, commands)
        question = "Nothing in the file says which layer is which, so choose an answer."
        if "own_pairing" in found:
            question += " These two are not the only ones: below them you can pair the layers."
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

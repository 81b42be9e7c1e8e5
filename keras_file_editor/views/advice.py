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

    def around_hints(self, given: Hints, example: Hints) -> dict[str, str]:
        """The command's text around the hints that the reader picks, and between two of them."""
        whole = self.repair(self._losses_with(example), {**given, _MARK: None})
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
    return {
        "headings": steps.HEADINGS,
        "rows": rows,
        "notes": notes,
        "has_steps": bool(plan.steps),
        "losses": plan.losses,
    }


def _answer(saved: Checkpoint, hints: Hints) -> dict[str, Any]:
    def named(path: str) -> str:
        node = saved.root.get(path)
        return f"{path} ({node.name})" if node and node.name else path

    rows = [
        [", ".join(map(named, paths_of(a))), ", ".join(paths_of(b)) or "nothing"]
        for a, b in hints.items()
    ]
    return {"rows": rows, "hints": {as_text(a): as_text(b) for a, b in hints.items()}}


def _own_pairing(
    groups: Sequence[tuple[Mapping[str, str | None], Mapping[str, str | None]]],
    given: Hints,
    example: Hints,
    commands: Commands | None,
) -> dict[str, Any]:
    """For each of the file's layers, the model's layers that the reader can give it.

    Args:
        groups: ({a path in the file: its layer's name}, the same for the model)
        example: One way to pair them, by which the command knows what to allow.
    """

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
                *(choice(source, path, label(path, each)) for path, each in wanted.items()),
            ],
        }
        for saved, wanted in groups
        for source, name in saved.items()
    ]
    as_texts = {as_text(source): as_text(target) for source, target in given.items()}
    command = commands and commands.around_hints(given, example)
    return {"rows": rows, "given": as_texts, "command": command}


def _left_overs(
    saved: Checkpoint, plan: Plan, given: Hints, commands: Commands | None
) -> dict[str, Any]:
    """A layer that is dropped may be one that is initialized, under another name."""
    dropped = (step.source or "" for step in plan.steps if step.action == "drop")
    sources = {path: node.name for path in dropped if (node := saved.root.get(path))}
    initialized = (step for step in plan.steps if step.action == "initialize" and step.target)
    targets = {
        step.target or "": step.reason.partition("nothing for ")[2].strip("'")
        for step in initialized
    }
    if not (sources and targets):
        return {}
    return {"own_pairing": _own_pairing([(sources, targets)], given, given, commands)}


def advice(
    saved: Checkpoint,
    outcome: Repair | KerasFileError,
    commands: Commands | None = None,
    given: Hints | None = None,
) -> dict[str, Any]:
    found: dict[str, Any] = {"answers": [], "can_apply": False}
    if isinstance(outcome, RepairError) and outcome.hints:
        for hints in outcome.hints:
            command = commands and commands.with_hints(hints)
            found["answers"].append({**_answer(saved, hints), "command": command})
        if isinstance(outcome, TieError) and outcome.look_alikes:
            groups = [(each.saved, each.wanted) for each in outcome.look_alikes]
            found["own_pairing"] = _own_pairing(groups, outcome.given, outcome.hints[0], commands)
        question = "Nothing in the file says which layer is which, so choose an answer."
        if "own_pairing" in found:
            question += " These two are not the only ones: below them you can pair the layers."
        is_tie = len(outcome.hints) > 1
        return found | {"outlook": question if is_tie else f"{suggestion(outcome.hints[0])}."}
    if isinstance(outcome, KerasFileError):
        return found | {"outlook": f"repair cannot fix this: {outcome.reason}"}
    plan = outcome.plan
    found |= _left_overs(saved, plan, given or {}, commands)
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

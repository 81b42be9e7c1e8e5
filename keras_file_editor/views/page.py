"""What the front end is given, and the self-contained page around it."""

from __future__ import annotations

import html
import json
import math
import string
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..analysis.compare import CAUTIONS
from ..analysis.statistics import not_finite
from ..base import collector
from ..base.errors import KerasFileError
from ..formats import outputs
from ..model.addressing import TensorsByPath
from ..model.checkpoint import Checkpoint
from ..operations.workspace import Workspace
from ..tensors.tensor import Tensor
from . import comparison, progress, summary
from .advice import Commands, advice
from .diff import Diff, Gap, can_subtract
from .previews import preview

if TYPE_CHECKING:
    from ..operations.compare import Verdict

NOTEBOOK_BYTES = 256 << 20  # Showing an editor should not read a huge file.
_PAGE_CELLS = 2_400_000  # Shared out among the tensors, at a byte each.
_SCRIPTS = ("dom.js", "tensor.js", "verdict.js", "viewer.js")
# A frame takes its colour scheme from its element.
_FRAME_STYLE = """<style>
.kfe-frame { border: 0; color-scheme: light dark; }
[data-jp-theme-light="true"] .kfe-frame, .vscode-light .kfe-frame { color-scheme: light; }
[data-jp-theme-light="false"] .kfe-frame, .vscode-dark .kfe-frame { color-scheme: dark; }
</style>"""


def frontend(name: str) -> str:
    return (resources.files(__package__) / "frontend" / name).read_text("utf-8")


def script(*more: str) -> str:
    return "\n".join(map(frontend, (*_SCRIPTS, *more)))


def _mark(path: str, level: str, message: str) -> dict[str, str]:
    return {"path": path, "level": level, "message": message}


def _of_verdict(saved: Checkpoint, found: Verdict, commands: Commands | None) -> dict[str, Any]:
    result = found.comparison
    groups = {"error": result.errors, "misplaced": result.misplaced, "warning": result.warnings}
    marks = [
        _mark(
            f.path,
            level,
            f.message + (f" Fix: {f.fix}" if comparison.has_own_fix(f, result) else ""),
        )
        for level, findings in groups.items()
        for f in findings
    ]
    is_unsure = any(warning.kind in CAUTIONS for warning in result.warnings)
    level = "error" if not result.ok else "warning" if is_unsure else "ok"
    verdict = {"title": comparison.headline(result), "level": level, "cause": result.cause}
    shown: dict[str, Any] = {"verdict": verdict | {"question": found.question}, "marks": marks}
    outcome = found.repair or found.refusal
    if outcome and (not result.ok or (found.refusal and is_unsure)):
        shown["advice"] = advice(saved, outcome, commands)
    return shown


def _of_diff(found: Diff) -> dict[str, Any]:
    first, second = (side.label for side in found._sides)
    verdict = {
        "title": found._verdict,
        "level": "ok" if found.identical else "difference",
        "question": f"The first is {first}, and the second is {second}.",
    }
    marks = [
        _mark(d.path, "difference", f"{d.kind.replace('_', ' in ')}: {found._describe(d)}")
        for d in found.differences
    ]
    return {"verdict": verdict, "marks": marks}


def state(
    checkpoint: Checkpoint,
    result: Verdict | Diff | None,
    odd: Mapping[str, Mapping[str, str]],
    commands: Commands | None = None,
) -> dict[str, Any]:
    """`odd` has what `not_finite` says of each tensor."""
    found = summary.summarize(checkpoint, None, None, folds_state=False)
    facts = [*summary.head(found).items(), *summary.foot(found).items()]
    shown: dict[str, Any] = {"marks": []}
    if result:
        shown = (
            _of_diff(result)
            if isinstance(result, Diff)
            else _of_verdict(checkpoint, result, commands)
        )
    shown["marks"] += [
        _mark(path, kind, f"{words} in {checkpoint.label}")
        for path, kinds in odd.items()
        for kind, words in kinds.items()
    ]
    if isinstance(result, Diff):
        shown["marks"] += _nan_and_inf_in_second(result)
    return shown | {"facts": [[k, str(v)] for k, v in facts if v], "tree": found["tree"]}


def _nan_and_inf_in_second(found: Diff) -> Iterator[dict[str, str]]:
    second = found._sides[1]
    for path, (_, kinds) in found._nan_and_inf.items():
        for kind, words in kinds.items():
            yield _mark(path, kind, f"{words} in {second.label}")


def within(checkpoint: Checkpoint, most_bytes: float) -> dict[str, Tensor]:
    """As many of its tensors as there is room for."""
    tensors = {}
    for path, weight in checkpoint.root.all_weights().items():
        if weight.tensor.nbytes <= most_bytes:
            tensors[path], most_bytes = weight.tensor, most_bytes - weight.tensor.nbytes
    return tensors


def sides(path: str, tensor: Tensor, result: Verdict | Diff | None) -> list[tuple[str, Tensor]]:
    """What to draw for a tensor, with titles: in a diff, both sides and their difference."""
    if not isinstance(result, Diff) or path not in result._changed:
        return [("", tensor)]
    first, second = result._sides
    other = TensorsByPath(second.root)[path]
    try:
        other._read(0, min(1, other.size))
    except KerasFileError:
        return [(f"First: {first.label}. The second is no longer as it was.", tensor)]
    gap = [("Second minus first", Gap(tensor, other))] if can_subtract(tensor, other) else []
    return [(f"First: {first.label}", tensor), (f"Second: {second.label}", other), *gap]


@collector.paused()
def _document(workspace: Workspace, flags: Sequence[str] | None, most_bytes: float) -> str:
    checkpoint, result = workspace.view, workspace.latest_result
    tensors = within(checkpoint, most_bytes)
    drawn = {path: sides(path, tensor, result) for path, tensor in tensors.items()}
    every = [tensor for listed in drawn.values() for _, tensor in listed]
    side = min(128, max(8, math.isqrt(_PAGE_CELLS // max(1, len(every)))))
    with progress.reading("Reading", sum(tensor.nbytes for tensor in every)) as advance:
        previews = {
            path: [{"title": title, **preview(tensor, side, advance)} for title, tensor in listed]
            for path, listed in drawn.items()
        }
    counts = ((path, listed[0]["statistics"]) for path, listed in previews.items())
    odd = {
        path: not_finite(tensors[path]) for path, found in counts if found["nan"] or found["inf"]
    }
    is_verdict = result and not isinstance(result, Diff)
    commands = Commands(workspace, result.model, flags) if is_verdict else None
    shown = state(checkpoint, result, odd, commands) | {"previews": [*previews.items()]}
    data = json.dumps(shown, separators=(",", ":"))
    return string.Template(frontend("page.html")).substitute(
        title=html.escape(checkpoint.label.encode(errors="replace").decode()),
        style=frontend("app.css"),
        script=script(),
        data=data.replace("<", "\\u003c"),  # Nothing in it can then end the script element.
    )


def write(workspace: Workspace, target: Path, flags: Sequence[str] | None = None) -> None:
    """`flags` are those that named the model, if that was on the command line."""
    with outputs.replacing(target) as file:
        file.write(_document(workspace, flags, math.inf).encode())


def framed(workspace: Workspace) -> str:
    """The page for a notebook cell, in a frame that keeps it apart from the notebook."""
    page = html.escape(_document(workspace, None, NOTEBOOK_BYTES))
    attributes = (
        'class="kfe-frame" title="Checkpoint" sandbox="allow-scripts" width="100%" height="560"'
    )
    return f'{_FRAME_STYLE}<iframe {attributes} srcdoc="{page}"></iframe>'

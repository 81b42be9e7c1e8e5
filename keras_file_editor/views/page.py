"""The self-contained page around the front end."""

from __future__ import annotations

import html
import json
import math
import string
import warnings
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from ..analysis.statistics import not_finite
from ..base import collector
from ..base.errors import KerasFileError
from ..formats import outputs
from ..model.provenance import Layout, parse_version
from ..runtime import built_ins
from ..runtime.keras_internals import import_keras
from ..verbs.workspace import Workspace
from . import progress
from .advice import Commands
from .diff import Diff
from .page_state import code_findings, only_in_second, sides, state, with_second_side, within
from .previews import preview

if TYPE_CHECKING:
    from ..verbs.compare import Verdict

NOTEBOOK_BYTES = 256 << 20  # Showing an editor should not read a huge file.
_PAGE_CELLS = 2_400_000  # Shared out among the tensors, at a byte each.
_SCRIPTS = ("dom.js", "tensor.js", "verdict.js", "layers.js", "viewer.js")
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


def verdict_if_from_another_keras(workspace: Workspace) -> Verdict | KerasFileError | None:
    """Without this, a file that Keras refuses would look healthy."""
    saved = workspace.view
    provenance, installed = saved.provenance, parse_version(built_ins.version())
    is_from_another = provenance.is_old or provenance.version not in (None, installed)
    is_a_model = saved.config is not None or provenance.layout is Layout.FLAT
    if not is_a_model or not (is_from_another or saved.packaging):
        return None
    from ..verbs.compare import verdict_for

    try:
        import_keras()
        with warnings.catch_warnings(action="ignore"):
            return verdict_for(workspace, None, strict=False)
    except KerasFileError as error:
        return error


@collector.paused()
def _document(workspace: Workspace, flags: Sequence[str] | None, most_bytes: float) -> str:
    checkpoint, result = workspace.view, workspace.latest_result
    tensors = within(with_second_side(checkpoint, result), most_bytes)
    drawn = {path: sides(path, tensor, result) for path, tensor in tensors.items()}
    every = [tensor for listed in drawn.values() for _, tensor in listed]
    side = min(128, max(8, math.isqrt(_PAGE_CELLS // max(1, len(every)))))
    with progress.reading("Reading", sum(tensor.nbytes for tensor in every)) as advance:
        previews = {
            path: [{"title": title, **preview(tensor, side, advance)} for title, tensor in listed]
            for path, listed in drawn.items()
        }
    counts = ((path, listed[0]["statistics"]) for path, listed in previews.items())
    foreign = {*only_in_second(checkpoint, result)}
    odd = {
        path: not_finite(tensors[path])
        for path, found in counts
        if (found["nan"] or found["inf"]) and path not in foreign
    }
    result = result or verdict_if_from_another_keras(workspace)
    commands = None
    if result and not isinstance(result, Diff | KerasFileError):
        commands = Commands(workspace, result.model, flags)
    code = code_findings(workspace.session.states[0])
    shown = state(checkpoint, result, odd, workspace.custom_objects, code, commands)
    shown["previews"] = [*previews.items()]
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

"""What the front end is given, and the self-contained page around it."""

from __future__ import annotations

import base64
import dataclasses
import html
import json
import math
import string
from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from ..analysis import thumbnails
from ..analysis.findings import Comparison
from ..analysis.statistics import Advance, statistics
from ..base import text
from ..model.checkpoint import Checkpoint
from ..tensors.tensor import Tensor, is_number
from . import diff, progress, summary

_PAGE_CELLS = 2_400_000  # Shared out among the tensors, at a byte each.
_MOST_EXACT = 256  # A grid of up to this many cells carries its values, not only their colours.
_NOTEBOOK_BYTES = 256 << 20  # Showing an editor should not read a huge file.
_STEPS, _BLANK, _NAN, _INF = 124, -126, -128, 127  # The codes that app.js reads.


class Mark(NamedTuple):
    path: str
    level: str  # error, misplaced, warning or difference
    message: str


def marks_of(result: Comparison | diff.Diff | None) -> list[Mark]:
    if isinstance(result, Comparison):
        groups = {"error": result.errors, "misplaced": result.misplaced, "warning": result.warnings}
        return [
            Mark(f.path, level, f.message + (f" Fix: {f.fix}" if f.fix else ""))
            for level, findings in groups.items()
            for f in findings
        ]
    found = result.differences if result else ()
    return [
        Mark(d.path, "difference", f"{d.kind.replace('_', ' in ')}: {diff.describe(d)}")
        for d in found
    ]


def frontend(name: str) -> str:
    return (resources.files(__package__) / "frontend" / name).read_text("utf-8")


def state(checkpoint: Checkpoint, result: Comparison | diff.Diff | None) -> dict[str, Any]:
    found = summary.summarize(checkpoint, None, None, folds_state=False)
    facts = [*summary.head(found).items(), *summary.foot(found).items()]
    return {
        "facts": [[label, str(value)] for label, value in facts if value],
        "tree": found["tree"],
        "marks": [mark._asdict() for mark in marks_of(result)],
    }


def grid(tensor: Tensor, side: int, window: Sequence[int] | None = None) -> dict[str, Any] | None:
    """A tensor's colour grid, or that of `window`: (top, bottom, left, right)."""
    if not tensor.size or not is_number(tensor.dtype):
        return None
    height, width = thumbnails.matrix_shape(tensor.shape)
    top, bottom, left, right = window or (0, height, 0, width)
    rows, columns = (
        range(height)[top:bottom] or range(height),
        range(width)[left:right] or range(width),
    )
    found = thumbnails.shrink(tensor, width, rows, columns, (side, side))
    values, blank = np.ma.getdata(found.values), np.ma.getmaskarray(found.values)
    finite = np.where(np.isfinite(values) & ~blank, values, 0)
    reach = float(np.abs(finite).max())
    cases = [blank, np.isnan(values), np.isinf(values)]
    codes = np.select(cases, [_BLANK, _NAN, _INF], np.round(finite / (reach or 1) * _STEPS))
    return {
        "matrix": [height, width],
        "window": [rows.start, rows.stop, columns.start, columns.stop],
        "size": values.shape,
        "step": found.step,
        "reach": reach,
        "codes": base64.b64encode(codes.astype("int8").tobytes()).decode(),
        "values": [f"{v:.9g}" for v in values.flat] if values.size <= _MOST_EXACT else None,
    }


def preview(tensor: Tensor, side: int, advance: Advance = int) -> dict[str, Any]:
    return {
        "statistics": dataclasses.asdict(statistics(tensor, advance)),
        "grid": grid(tensor, side),
    }


def document(
    checkpoint: Checkpoint, result: Comparison | diff.Diff | None, most_bytes: float = math.inf
) -> str:
    tensors = {}
    for path, weight in checkpoint.root.all_weights().items():
        if weight.tensor.nbytes <= most_bytes:
            tensors[path], most_bytes = weight.tensor, most_bytes - weight.tensor.nbytes
    side = min(128, max(8, math.isqrt(_PAGE_CELLS // max(1, len(tensors)))))
    with progress.reading("Reading", sum(tensor.nbytes for tensor in tensors.values())) as advance:
        previews = [[path, preview(tensor, side, advance)] for path, tensor in tensors.items()]
    data = json.dumps(
        text.json_safe({**state(checkpoint, result), "previews": previews}), separators=(",", ":")
    )
    return string.Template(frontend("page.html")).substitute(
        title=html.escape(checkpoint.label.encode(errors="replace").decode()),
        style=frontend("app.css"),
        script=frontend("app.js"),
        data=data.replace("<", "\\u003c"),  # Nothing in it can then end the script element.
    )


def framed(checkpoint: Checkpoint, result: Comparison | diff.Diff | None) -> str:
    """The page for a notebook cell, in a frame that keeps it apart from the notebook."""
    page = html.escape(document(checkpoint, result, _NOTEBOOK_BYTES))
    style = "width:100%;height:560px;border:0"
    attributes = f'title="Checkpoint" sandbox="allow-scripts" style="{style}"'
    return f'<iframe {attributes} srcdoc="{page}"></iframe>'

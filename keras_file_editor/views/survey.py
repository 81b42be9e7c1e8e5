"""What became of each of many files: as a short table, and as CSV."""

from __future__ import annotations

import collections
import csv
import io
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from ..base import text
from ..base.names import printable
from ..formats import outputs

Status = Literal["passed over", "fine", "repaired", "needs repair", "refused", "unreadable"]
_ORDER = ("fine", "repaired", "needs repair", "refused", "unreadable")
_MOST_GOOD_ROWS = 20  # With more, only the count is shown. Every problem always gets its row.
_REASON_WIDTH = 300


class Row(NamedTuple):
    """
    Attributes:
        reason: Why it has that status, and any warnings.
        verified: Whether the result predicts the same as something that could have refuted it.
    """

    file: str
    status: Status
    exit_code: int
    output: str = ""
    architecture: str = ""
    verified: bool = False
    reason: str = ""


def _details(row: Row) -> str:
    parts = [f"with {row.architecture}"] if row.architecture else []
    parts += [f"-> {row.output}"] if row.output else []
    parts += ["(verified)"] if row.verified else []
    return " ".join([row.file, *parts])


def lines(rows: Sequence[Row], passed_over: Sequence[Row]) -> Iterator[str]:
    """The problems come last, where they are seen."""
    is_long = sum(not row.exit_code for row in rows) > _MOST_GOOD_ROWS
    width = max((len(row.status) for row in (*rows, *passed_over)), default=0)
    for row in *passed_over, *sorted(rows, key=lambda row: _ORDER.index(row.status)):
        if row.exit_code or row.reason or not is_long:
            yield printable(f"{row.status:{width}}  {_details(row)}")
        if row.reason:
            reason = textwrap.shorten(row.reason, _REASON_WIDTH, placeholder=" ...")
            yield " " * (width + 4) + printable(reason)
    counts = collections.Counter(str(row.status) for row in rows)
    tally = ", ".join(f"{counts[status]} {status}" for status in _ORDER if counts[status])
    yield f"{text.count(len(rows), 'model')}: {tally or 'nothing was done'}."


def _as_text(cell: object) -> str:
    """A spreadsheet would run a cell such as `=cmd.h5` as a formula."""
    shown = printable(" ".join(str(cell).splitlines()))
    return f"'{shown}" if shown.lstrip().startswith(("=", "+", "-", "@")) else shown


def write_csv(rows: Sequence[Row], path: Path) -> None:
    table = io.StringIO()
    csv.writer(table).writerows([Row._fields, *([*map(_as_text, row)] for row in rows)])
    with outputs.replacing(path) as file:
        file.write(table.getvalue().encode("utf-8-sig"))  # Excel needs the mark to read UTF-8.

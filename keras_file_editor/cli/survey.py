"""`repair` and `compare` on many models: progress, going on after a failure, and the table."""

import errno
import gc
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

from ..base import text
from ..base.errors import KerasFileError, KerasFileWarning, RepairError
from ..base.names import printable
from ..base.url import shown
from ..editor import KerasFileEditor
from ..operations.many_files import Source, Sources, is_tree
from ..views import json_results, survey
from . import options

_INTERRUPTED = 130

table = click.option(
    "--table", metavar="CSV", help="For several models: write one row for each to this file."
)


class Outcome(NamedTuple):
    """`details` is what `--json` would print for this file alone."""

    status: survey.Status
    exit_code: int
    details: dict[str, Any]
    reason: str = ""
    output: str = ""
    verified: bool = False


Opener = Callable[[Source], KerasFileEditor]
Job = Callable[[Source, KerasFileEditor], Outcome]


def is_asked_for(paths: Sequence[str], table_path: str | None) -> bool:
    return len(paths) > 1 or bool(table_path) or is_tree(paths[0])


def require_place_for(table_path: str | None) -> None:
    """A mistake in the name should show before the work, and not after it."""
    if table_path and not table_path.lower().endswith(".csv"):
        raise click.UsageError("--table expects a name that ends in .csv.")
    if table_path and not Path(table_path).absolute().parent.is_dir():
        folder = str(Path(table_path).parent)
        raise FileNotFoundError(errno.ENOENT, "No such folder to write in", folder)


def _failure(error: Exception, status: survey.Status) -> Outcome:
    details = json_results.of_error(error)
    if isinstance(error, KerasFileError):
        reason = error._for_shell.removeprefix(f"{error.file}: ")
    elif isinstance(error, OSError):
        reason = details["error"]
    elif isinstance(error, MemoryError):
        reason = details["error"] = "there is not enough memory for it."
    else:
        reason = details["error"] = (
            f"keras-file-editor failed on it ({type(error).__name__}: {error}). Please report that."
        )
    if isinstance(error, RepairError):
        return Outcome(status, 1, details | json_results.of_refusal(error), reason)
    return Outcome(status, 2, details, reason)


def _outcome(source: Source, open_source: Opener, job: Job) -> Outcome:
    status: survey.Status = "unreadable"
    try:
        with open_source(source) as editor:
            status = "refused"
            return job(source, editor)
    except BrokenPipeError:
        raise
    except Exception as error:  # Nothing that one file does may stop the others.
        return _failure(error, status)


def _row_and_json(source: Source, open_source: Opener, job: Job) -> tuple[survey.Row, Any]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", KerasFileWarning)
        outcome = _outcome(source, open_source, job)
    file = shown(source.path)
    said = [str(each.message) for each in caught if issubclass(each.category, KerasFileWarning)]
    if outcome.exit_code and "error" in outcome.details:
        options.complain("error", f"{file}: {outcome.reason}")
    for message in said:
        options.complain("warning", message)
    reasons = [outcome.reason, *(f"Warning: {each.removeprefix(f'{file}: ')}" for each in said)]
    row = survey.Row(
        file,
        outcome.status,
        outcome.exit_code,
        outcome.output,
        str(source.architecture or ""),
        outcome.verified,
        " ".join(filter(None, reasons)),
    )
    known = {"file": file, "ok": not row.exit_code, "exit_code": row.exit_code}
    return row, {**outcome.details, **known, "result": row.status, "output": row.output or None}


def _say_what_is_passed_over(sources: Sources) -> None:
    if sources.exports:
        count = text.count(len(sources.exports), "export")
        message = f"Passed over {count}, such as {sources.exports[0]}. Name one to work on it."
        click.echo(printable(message), err=True)
    if sources.in_output:
        count = text.count(len(sources.in_output), "model")
        click.echo(f"Passed over {count} in the output folder, which stay as they are.", err=True)


def run(
    sources: Sources, open_source: Opener, job: Job, table_path: str | None, as_json: bool
) -> int:
    """Run the job on each model. Returns the worst exit code."""
    rows, results, is_interrupted = [], [], False
    _say_what_is_passed_over(sources)
    try:
        for number, source in enumerate(sources.models, 1):
            progress = f"[{number}/{len(sources.models)}] {shown(source.path)}"
            click.echo(printable(progress), err=True)
            row, result = _row_and_json(source, open_source, job)
            rows.append(row)
            if as_json:
                results.append(result)
            gc.collect(1)  # A Keras model is full of cycles, and one may hold gigabytes.
    except KeyboardInterrupt:
        is_interrupted = True
    if table_path:
        survey.write_csv(rows, Path(table_path))
    code = _INTERRUPTED if is_interrupted else max(row.exit_code for row in rows)
    if as_json:
        options.print_json({"ok": not code, "files": results})
    else:
        click.echo("\n".join(["", *survey.lines(rows)]))
    if is_interrupted:
        left = text.count(len(sources.models) - len(rows), "model")
        click.echo(f"Interrupted, with {left} left. What was written is whole.", err=True)
    return code

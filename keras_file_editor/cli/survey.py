"""`repair` and `compare` on many models: progress, going on after a failure, and the table."""

import errno
import gc
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import click

from ..base import text
from ..base.errors import KerasFileError, KerasFileWarning, RepairError
from ..base.names import printable
from ..base.url import shown
from ..editor import KerasFileEditor
from ..formats import outputs
from ..formats.reading import SeveralModelsError
from ..verbs.many_files import Source, Sources, is_tree
from ..verbs.workspace import as_path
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
    if not table_path:
        return
    path = as_path(table_path)
    if path.suffix.lower() != ".csv":
        raise click.UsageError("--table expects a name that ends in .csv.")
    if not path.absolute().parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder to write in", str(path.parent))
    outputs.require_no_checkpoint(path)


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
    except SeveralModelsError as error:
        return _failure(error, "refused")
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


def run(
    sources: Sources, open_source: Opener, job: Job, table_path: str | None, as_json: bool
) -> int:
    """Run the job on each model. Returns the worst exit code."""
    rows, results = [], []
    interruption: int | None = None  # The exit code of the signal that ended the run.
    passed_over = [
        survey.Row(str(path), "passed over", 0, reason=reason)
        for path, reason in sources.passed_over
    ]
    try:
        for number, source in enumerate(sources.models, 1):
            if len(sources.models) > 1:
                progress = f"[{number}/{len(sources.models)}] {shown(source.path)}"
                click.echo(printable(progress), err=True)
            row, result = _row_and_json(source, open_source, job)
            rows.append(row)
            if as_json:
                results.append(result)
            gc.collect(1)  # A Keras model is full of cycles, and one may hold gigabytes.
    except KeyboardInterrupt:
        interruption = _INTERRUPTED
    except SystemExit as stop:  # `main` turns SIGTERM and SIGHUP into this.
        interruption = stop.code if isinstance(stop.code, int) and stop.code else _INTERRUPTED
    if table_path:
        survey.write_csv([*rows, *passed_over], as_path(table_path))
    code = interruption or max(row.exit_code for row in rows)
    if as_json:
        listed = [{"file": row.file, "reason": row.reason} for row in passed_over]
        options.print_json({"ok": not code, "files": results, "passed_over": listed})
    else:
        click.echo("\n".join(["", *survey.lines(rows, passed_over)]))
    if interruption:
        left = text.count(len(sources.models) - len(rows), "model")
        click.echo(f"Interrupted, with {left} left. What was written is whole.", err=True)
    return code

"""`check`, and `diff` as git calls it."""

import contextlib
import io
import os
import re
from typing import Any

import click

from ..base import text
from ..base.advice import for_shell
from ..base.errors import KerasFileError
from ..base.names import printable
from ..base.url import shown
from ..views import json_results
from . import options

_KINDS = ("code", "not_finite", "does_not_load")
_MOST_FINDINGS = 20


def _checked(path: str, kinds: list[str], imports: tuple[str, ...]) -> list[Any]:
    from ..verbs.gate.checking import findings_in

    def compare() -> Any:
        with options.open_editor(path, imports) as editor:
            return editor.compare()

    return findings_in(path, kinds, compare)


def _print(path: str, findings: list[Any]) -> None:
    click.echo(
        printable(
            f"{shown(path)}: {text.count(len(findings), 'finding') if findings else 'no findings'}"
        )
    )
    for kind, place, message in findings[:_MOST_FINDINGS]:
        first_line = for_shell(message).partition("\n")[0]
        click.echo(printable(f"  {kind}{f' in {place!r}' if place else ''}: {first_line}"))
    if findings[_MOST_FINDINGS:]:
        click.echo(f"  `--json` lists the other {len(findings) - _MOST_FINDINGS:,}.")


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option(
    "--fail-on",
    default=",".join(_KINDS),
    show_default=True,
    metavar="KINDS",
    help="What to look for.",
)
@options.imports
@options.as_json
def check(files: tuple[str, ...], fail_on: str, imports: tuple[str, ...], as_json: bool) -> int:
    """Say whether each FILE would run code, holds NaN, or will not load. Nothing of it is run.

    A folder that is not itself a model stands for all the models and pickles below it.
    """
    from ..verbs.gate.checking import KINDS, models_in

    kinds = list(dict.fromkeys(each.strip() for each in fail_on.split(",")))
    if not set(kinds) <= set(_KINDS):
        raise click.UsageError(f"--fail-on takes {','.join(_KINDS)}. Received: {fail_on!r}")
    findings, errors = [], []
    paths = [path for each in options.expanded(files) for path in models_in(each)]
    for path in paths:
        try:
            found = _checked(path, kinds, imports)
        except BrokenPipeError:
            raise
        except (KerasFileError, OSError) as error:
            options.fail(error)
            errors.append({**json_results.of_error(error), "file": shown(path)})
            continue
        findings += [{"file": shown(path), **each._asdict()} for each in found]
        if not as_json:
            _print(path, found)
    if as_json:
        is_ok = not (findings or errors)
        options.print_json(
            {"ok": is_ok, "looked_for": kinds, "findings": findings, "unreadable": errors}
        )
    else:
        click.echo(f"Looked for: {'; '.join(KINDS[kind] for kind in kinds)}.")
        if paths[1:]:
            with_findings = {each["file"] for each in findings}
            total = f"There are findings in {len(with_findings):,} of {len(paths):,} files"
            if not with_findings:
                total = f"No findings in {len(paths) - len(errors):,} files"
            click.echo(f"{total}; {len(errors):,} could not be read." if errors else f"{total}.")
    return 2 if errors else int(bool(findings))


def diff_for_git(arguments: tuple[str, ...], rtol: float, atol: float) -> int:
    """Git gives `NAME OLD HASH MODE NEW HASH MODE`, and stops at any exit code but 0."""
    if len(arguments) == 1:
        click.echo(printable(f"{arguments[0]} has a merge conflict."))
        return 0
    if len(arguments) not in (7, 9):
        raise click.UsageError("--git takes the arguments that git gives an external diff driver.")
    name, old, new = arguments[0], arguments[1], arguments[4]
    labels = {old: f"a/{name}", new: f"b/{arguments[7] if arguments[7:] else name}"}
    sides = [path for path in (old, new) if path not in (os.devnull, "/dev/null")]
    report = io.StringIO()
    try:
        with contextlib.redirect_stdout(report), options.open_editor(sides[0]) as editor:
            if sides[1:]:
                editor.diff(new, rtol=rtol, atol=atol)
            else:
                print("The file is new." if sides == [new] else "The file is deleted.")
                editor.summary(depth=2)
    except KerasFileError as error:
        report.write(f"{error._for_shell}\n")
    pattern = "|".join(map(re.escape, sorted(sides, key=len, reverse=True)))
    body = re.sub(r"\AFirst: .*\nSecond: .*\n", "", report.getvalue())  # The next line says that.
    click.echo(printable(f"diff {labels[old]} {labels[new]}"))
    click.echo(re.sub(pattern, lambda found: printable(labels[found[0]]), body), nl=False)
    return 0

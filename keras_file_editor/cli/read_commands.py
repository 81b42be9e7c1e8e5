"""The commands that only read."""

import contextlib
from pathlib import Path
from typing import Any

import click

from ..analysis.findings import Comparison
from ..base.advice import for_shell
from ..editor import KerasFileEditor, _unwrapped
from ..runtime.original import Original
from ..verbs.many_files import Source, find_sources
from ..verbs.workspace import Workspace
from ..views import comparison, figures, json_results
from ..views import summary as summary_view
from . import gate_commands, options, survey


@click.command()
@options.file
@click.argument("pattern", required=False)
@click.option("--depth", type=click.IntRange(0), help="How many levels of layers to show.")
@click.option("--stats", is_flag=True, help="Also read the tensors, for their statistics.")
@click.option(
    "--weightless", is_flag=True, help="Also list layers without weights, and the wiring."
)
@click.option("--heatmaps", metavar="PNG|PDF", help="Draw each listed tensor in this file.")
@options.as_json
def summary(
    file: str,
    pattern: str | None,
    depth: int | None,
    stats: bool,
    weightless: bool,
    heatmaps: str | None,
    as_json: bool,
) -> None:
    """List FILE's layers and weights, or those that the glob PATTERN matches."""
    with contextlib.closing(Workspace(file)) as opened:
        found = summary_view.summarize(opened.view, pattern, depth, stats=stats)
        if not as_json:
            click.echo("\n".join(summary_view.lines(found, opened.view, weightless=weightless)))
        if heatmaps:
            figures.heatmaps(opened.view, found, Path(heatmaps))
    if as_json:
        options.print_json(found)


def _outcome_of_comparing(result: Comparison, is_pair: bool) -> survey.Outcome:
    """`is_pair` says that the model came from an architecture file beside the weights."""
    details = json_results.of_comparison(result)
    if result.ok and is_pair:
        reason = "its architecture is in another file, so `load_model` cannot open it."
        return survey.Outcome("needs repair", 1, details, reason)
    if result.ok:
        reason = f"Warning: {result.warnings[0]}" if result.warnings else ""
        return survey.Outcome("fine", 0, details, reason)
    outlook = for_shell(result.outlook).partition("\n")[0]
    if result.outlook.startswith(("repair cannot", "repair needs")):
        return survey.Outcome("refused", 1, details, outlook)
    return survey.Outcome("needs repair", 1, details, f"{result.cause}. {outlook}")


def _print_comparison(editor: KerasFileEditor, model: Any, strict: bool) -> Comparison:
    """As `editor.compare`, with commands as its advice."""
    from ..verbs.compare import compare_view

    verdict = compare_view(editor._workspace, _unwrapped(model), strict=strict)
    click.echo("\n".join(comparison.lines(verdict, in_a_shell=True)))
    return verdict.comparison


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@options.model
@options.imports
@click.option("--strict", is_flag=True, help="Count warnings as errors.")
@survey.table
@options.as_json
def compare(
    files: tuple[str, ...],
    model: str | None,
    imports: tuple[str, ...],
    strict: bool,
    table: str | None,
    as_json: bool,
) -> int:
    """Say whether each FILE loads into a model, or else whether load_model works on it.

    A folder that is not itself a model stands for all the models below it.
    """
    paths = options.expanded(files)
    survey.require_place_for(table)
    reference = options.built_once(model, imports)
    if not survey.is_asked_for(paths, table):
        with options.open_editor(paths[0], imports) as editor, options.quiet(as_json):
            result = _print_comparison(editor, reference, strict)
        if as_json:
            options.print_json(json_results.of_comparison(result))
        return 0 if result.ok else 1

    def judge(source: Source, editor: KerasFileEditor) -> survey.Outcome:
        # A file that was named gets its whole report. Those of a folder only get their rows.
        with options.quiet(as_json or source.path not in paths):
            result = _print_comparison(editor, reference, strict)
            if source.path != paths[-1]:
                click.echo()
        return _outcome_of_comparing(result, reference is None and bool(source.architecture))

    def open_source(source: Source) -> KerasFileEditor:
        return options.open_editor(source.path, imports, source.architecture)

    return survey.run(find_sources(paths), open_source, judge, table, as_json)


@click.command()
@click.argument("files", metavar="FILE [OTHER]", nargs=-1, required=True)
@click.option("--git", is_flag=True, help="Take the arguments of git's external diff driver.")
@options.model
@click.option("--rtol", type=float, default=0.0, help="Relative tolerance.")
@click.option("--atol", type=float, default=0.0, help="Absolute tolerance.")
@options.as_json
def diff(
    files: tuple[str, ...], git: bool, model: str | None, rtol: float, atol: float, as_json: bool
) -> int:
    """List the differences between FILE and OTHER, or a model."""
    if git:
        return gate_commands.diff_for_git(files, rtol, atol)
    file, other = (*files, None)[:2]
    if file is None or files[2:] or bool(other) == bool(model):
        raise click.UsageError("Give one of OTHER and --model.")
    with options.open_editor(file) as editor, options.quiet(as_json):
        result = editor.diff(other or options.load_model(model), rtol=rtol, atol=atol)
    if as_json:
        options.print_json(json_results.of_diff(result))
    return 0 if result.identical else 1


@click.command()
@options.file
@click.argument("other", required=False)
@options.model
@options.imports
@options.original
@options.recorded
@click.option("--rtol", type=float, default=1e-3, show_default=True, help="Relative tolerance.")
@click.option("--atol", type=float, default=1e-5, show_default=True, help="Absolute tolerance.")
@options.as_json
def verify(
    file: str,
    other: str | None,
    model: str | None,
    imports: tuple[str, ...],
    original: Original | None,
    as_json: bool,
    **arguments: Any,
) -> int:
    """Run FILE and OTHER, and say whether they predict the same.

    With --model, FILE's weights run in that model.
    """
    editor = options.open_editor(file, imports, options.load_model(model), original)
    with editor, options.quiet(as_json):
        result = editor.verify(other, **arguments)
    if as_json:
        options.print_json(json_results.of_verification(result))
    return 0 if result.ok else 1

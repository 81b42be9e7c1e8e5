"""The commands that only read."""

import click

from ..views import summary as summary_view
from . import options


@click.command()
@options.file
@click.argument("pattern", required=False)
@click.option("--depth", type=click.IntRange(0), help="How many levels of layers to show.")
@options.as_json
def summary(file: str, pattern: str | None, depth: int | None, as_json: bool) -> None:
    """List FILE's layers and weights, or those that the glob PATTERN matches."""
    with options.open_editor(file) as editor:
        if as_json:
            options.print_json(summary_view.summarize(editor._view, pattern, depth))
        else:
            editor.summary(pattern, depth=depth)


@click.command()
@options.file
@options.model
@options.imports
@click.option("--strict", is_flag=True, help="Count warnings as errors.")
@options.as_json
def compare(
    file: str, model: str | None, imports: tuple[str, ...], strict: bool, as_json: bool
) -> int:
    """Say whether FILE loads into a model, or else whether load_model works on it."""
    with options.open_editor(file, model, imports) as editor, options.quiet(as_json):
        result = editor.compare(strict=strict)
    if as_json:
        options.print_json(result._as_json())
    return 0 if result.ok else 1

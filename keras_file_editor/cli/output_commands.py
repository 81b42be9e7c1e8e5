"""The commands that write something to look at."""

import contextlib
from pathlib import Path

import click

from ..base.url import shown
from ..verbs.diffing import laid_out_like
from ..verbs.workspace import Workspace, as_path, checkpoint_of
from ..views.diff import Diff
from . import options

_output = click.option("-o", "--output", required=True, help="The file to write.")
_against = click.option(
    "--diff", "other", metavar="FILE", help="Show the differences from this file."
)


@click.command()
@options.file
@click.argument("path", required=False)
@_output
@_against
def plot(file: str, path: str | None, output: str, other: str | None) -> None:
    """Draw the weight or layer at PATH, or an overview, as .png, .pdf or .svg."""
    from ..views import plots

    plots.image_format(Path(output))
    with options.open_editor(file) as editor, options.quiet(True):
        plots.save((editor.diff(other) if other else editor).plot(path), Path(output))


@click.command()
@options.file
@_output
@options.model
@options.imports
@_against
def report(
    file: str, output: str, model: str | None, imports: tuple[str, ...], other: str | None
) -> None:
    """Write a self-contained HTML report. With --model or --diff, it starts with the verdict."""
    from ..verbs.compare import compare_view
    from ..views import page

    if model and other:
        raise click.UsageError("Give --model or --diff, not both.")
    with contextlib.closing(Workspace(file, None, options.custom_objects(imports))) as opened:
        if model:
            compare_view(opened, options.load_model(model), strict=False)
        elif other:
            second = laid_out_like(opened.view, checkpoint_of(other))
            opened.remember(Diff(opened.view, second, 0, 0))
        flags = ["--model", shown(model)] if model else []
        flags += [word for name in imports for word in ("--import", name)]
        page.write(opened, as_path(output), flags)


@click.command()
@options.file
@click.argument("pattern", required=False)
@_output
def export(file: str, pattern: str | None, output: str) -> None:
    """Write all tensors, or those that the glob PATTERN matches.

    The name ends in .safetensors, .npz, .npy or .idx.
    """
    with options.open_editor(file) as editor:
        click.echo("\n".join(map(str, editor.export(output, pattern))))

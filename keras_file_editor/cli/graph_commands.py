"""The commands that are about a model's graph."""

import contextlib

import click

from ..model import operators
from ..verbs.workspace import Workspace
from ..views import listing
from . import options


@click.command()
@options.file
@click.argument("node", required=False)
@click.option("--full", is_flag=True, help="Dump the whole model, with no array cut short.")
@options.as_json
def ls(file: str, node: str | None, full: bool, as_json: bool) -> None:
    """List the operators or layers of FILE's graph, or show NODE."""
    with contextlib.closing(Workspace(file)) as opened:
        found = listing.listing(operators.graph_of(opened.view), node, full, file)
        if as_json:
            options.print_json(listing.builtins(found))
        else:
            click.echo("\n".join(listing.lines(found, is_table=node is None and not full)))


@click.command()
@options.file
@click.option("-o", "--output", help="A .svg or .dot file. By default, DOT goes to stdout.")
def graph(file: str, output: str | None) -> None:
    """Draw FILE's object graph, or its operators."""
    with options.open_editor(file) as editor:
        source = editor.to_dot(output)
    if not output:
        click.echo(source, nl=False)


@click.command()
@options.file
@click.argument("node")
@click.option("--feed", "feeds", multiple=True, metavar="[NAME=]NPY", help="An input. Repeatable.")
@click.option("-o", "--output", required=True, help="The folder to write to.")
@click.option(
    "--format", "kind", type=click.Choice(["idx", "npy"]), default="idx", show_default=True
)
@options.imports
def snap(
    file: str, node: str, feeds: tuple[str, ...], output: str, kind: str, imports: tuple[str, ...]
) -> None:
    """Run FILE on a feed, and write NODE's inputs and outputs, or the one tensor NODE:0."""
    named = {name: path for name, _, path in (feed.rpartition("=") for feed in feeds)}
    with options.open_editor(file, imports) as editor:
        written = editor.snap(node, named[""] if [*named] == [""] else named, output, format=kind)
    click.echo("\n".join(map(str, written.values())))

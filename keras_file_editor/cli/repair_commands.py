"""The commands that repair a file, and replay a repair on others."""

import contextlib
import glob
import os
import shlex
from collections import Counter
from pathlib import Path

import click

from .. import formats
from ..base.errors import KerasFileError, RepairError
from ..edits.plan import Plan
from ..edits.steps import LOSSES
from ..operations.workspace import Workspace
from ..views import json_results
from . import options


def _in_flags(error: RepairError) -> str:
    """The refusal with command-line flags in place of Python arguments."""
    text = str(error)
    for hints in error.hints:
        flags = " ".join(
            f"--hint {shlex.quote(a)} {shlex.quote(b or '-')}" for a, b in hints.items()
        )
        text = text.replace(f"hints={hints!r}", flags)
    if error.allow:
        text = f"{text.rpartition('allow=')[0]}--allow {','.join(error.allow)}"
    return text


@click.command()
@options.file
@click.option("-o", "--output", help="The file to write. Without it, the plan is only shown.")
@options.model
@options.imports
@click.option(
    "--allow", multiple=True, metavar="KINDS", help=f"Losses to accept: {','.join(LOSSES)}."
)
@click.option(
    "--hint",
    "hints",
    nargs=2,
    multiple=True,
    metavar="SAVED MODEL",
    help="Pair two layers; - for MODEL drops.",
)
@click.option("--plan", "plan_path", metavar="JSON", help="Also save the plan, for `apply`.")
@click.option("--verify", is_flag=True, help="Run both sides first, and write only if they agree.")
@options.recorded
@options.layout
@options.as_json
def repair(
    file: str,
    output: str | None,
    model: str | None,
    imports: tuple[str, ...],
    allow: tuple[str, ...],
    hints: tuple[tuple[str, str], ...],
    plan_path: str | None,
    verify: bool,
    inputs: str | None,
    expected: str | None,
    folder: bool,
    max_shard_size: float | None,
    as_json: bool,
) -> int:
    """Make FILE load into a model, or without one, in the installed Keras."""
    kinds = [kind.strip() for listed in allow for kind in listed.split(",")]
    with options.open_editor(file, imports) as editor:
        try:
            plan = editor.repair(
                options.load_model(model),
                allow=kinds,
                hints={a: None if b == "-" else b for a, b in hints},
            )
        except RepairError as error:
            if as_json:
                options.print_json(
                    {"refused": str(error), "allow": error.allow, "hints": error.hints}
                )
            raise RepairError(_in_flags(error)) from None
        with options.quiet(True):
            is_asked = verify or inputs or expected
            checked = editor.verify(inputs=inputs, expected=expected) if is_asked else None
        if checked is not None and not checked.ok:
            output = plan_path = None
        if output:
            # The plan has brought the model's config along.
            options.save(editor, output, None, folder, max_shard_size)
    if plan_path:
        plan.save(plan_path)
    if as_json:
        more = {} if checked is None else {"verification": json_results.of_verification(checked)}
        options.print_json(json_results.of_plan(plan) | more)
    else:
        click.echo(plan if checked is None else f"{plan}\n{checked}")
    if checked is not None and not checked.ok:
        click.echo("Nothing was written, because the predictions differ.", err=True)
        return 1
    written = " and ".join(filter(None, (output, plan_path)))
    click.echo(
        f"Wrote {written}." if written else "Nothing was written: name a file with -o.", err=True
    )
    return 0


@click.command()
@click.argument("plan_path", metavar="PLAN")
@click.argument("files", nargs=-1, required=True)
@click.option(
    "-o", "--output", required=True, help="The folder to write to; for one file, also a name."
)
def apply(plan_path: str, files: tuple[str, ...], output: str) -> int:
    """Replay a saved PLAN on FILES. One that it does not fit is refused; the rest are written."""
    from ..operations.repair import apply as apply_plan
    from ..operations.save import save

    plan, worst = Plan.load(plan_path), 0
    # Windows shells leave patterns to the program.
    paths = [
        Path(p) for f in files for p in ([f] if os.path.exists(f) else sorted(glob.glob(f)) or [f])
    ]
    is_name = len(paths) == 1 and formats.for_file_name(output) and not os.path.isdir(output)
    if twice := [name for name, count in Counter(p.name for p in paths).items() if count > 1]:
        raise click.UsageError(f"Two files are named {twice[0]}, and would overwrite each other.")
    for path in paths:
        try:
            with contextlib.closing(Workspace(path)) as opened:
                apply_plan(plan, opened)
                kind, name = formats.default_output(opened.view, path.name)
                target = Path(output) if is_name else Path(output, name)
                target.parent.mkdir(parents=True, exist_ok=True)
                save(opened, target, zipped=bool(is_name or kind.suffixes))
            click.echo(f"{path} -> {target}")
        except (KerasFileError, OSError) as error:
            options.complain("error", error)
            worst = max(worst, 1 if isinstance(error, RepairError) else 2)
    return worst

"""The commands that repair a file, and replay a repair on others."""

import contextlib
import os
import warnings
from typing import Any

import click

from .. import formats
from ..analysis.verification import Verification
from ..base.advice import Advice, for_shell
from ..base.errors import KerasFileError, KerasFileWarning, RepairError, about_file
from ..base.url import shown
from ..editor import KerasFileEditor
from ..edits.plan import Plan, as_caution
from ..edits.steps import Proof
from ..formats.outputs import require_no_checkpoint
from ..runtime.original import Original
from ..verbs import results
from ..verbs.many_files import Outputs, Source, distinct_places, find_sources
from ..verbs.workspace import Workspace, as_path
from ..views import json_results
from . import options, survey
from .repair_request import ManyRepairs, Request


def _with_verification(plan: Plan, checked: Verification, has_a_recording: bool) -> Advice:
    """The plan and the result of `--verify` as one text, without what both would say."""
    if checked.ok and plan.proof == "run" and has_a_recording:
        # The verification has repeated the very run that the proof reports.
        return plan._with(more_notes=checked.notes)._text
    if checked.ok and plan.proof == "rules":  # The verification says what was run.
        plan = plan._with(proof=Proof("rules"))
    return plan._text + f"\n{checked}"


def _require_place_for_plan(plan_path: str, output: str | None) -> None:
    """A mistake in the name should show before the model is written, and not after it."""
    if output and os.path.realpath(plan_path) == os.path.realpath(output):
        raise click.UsageError("--plan and -o name the same file.")
    require_no_checkpoint(as_path(plan_path))


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    help="The file to write, or the folder for several. Without it, the plan is only shown.",
)
@options.model
@options.imports
@options.original
@options.allow
@click.option(
    "--hint",
    "hints",
    nargs=2,
    multiple=True,
    metavar="SAVED MODEL",
    help="Pair two layers. - for MODEL drops, * matches in step, and a,b,c splits or fuses.",
)
@click.option("--fill", type=float, help="The value of what a resize adds.")
@click.option("--signature", help="Which signature of a SavedModel or a TFLite model to rebuild.")
@click.option(
    "--torch",
    "torch_module",
    metavar="MODULE:FUNCTION",
    help="A function that returns the PyTorch module whose state dict FILE is. It needs --inputs.",
)
@click.option("--plan", "plan_path", metavar="JSON", help="Also save the plan, for `apply`.")
@click.option("--verify", is_flag=True, help="Run both sides first, and write only if they agree.")
@options.recorded
@options.layout
@options.overwrite
@survey.table
@options.as_json
def repair(
    files: tuple[str, ...],
    output: str | None,
    model: str | None,
    imports: tuple[str, ...],
    original: Original | None,
    allow: list[str],
    hints: tuple[tuple[str, str], ...],
    fill: float | None,
    signature: str | None,
    torch_module: str | None,
    plan_path: str | None,
    verify: bool,
    inputs: str | None,
    expected: str | None,
    folder: bool,
    max_shard_size: float | None,
    overwrite: bool,
    table: str | None,
    as_json: bool,
) -> int:
    """Make FILE load into a model, or without one, in the installed Keras.

    With several files, or a folder that is not itself a model, all the models are repaired, and
    the output folder mirrors the tree.
    """
    paths = options.expanded(files)
    pairs = {a: None if b == "-" else b for a, b in hints}
    example = inputs
    if torch_module and (not example or len(paths) > 1):
        raise click.UsageError("--torch takes one state dict, and an example as --inputs.")
    if torch_module and not expected:
        inputs = None  # The import is proved against the module in any case.
    request = Request(
        allow, pairs, fill, bool(verify or inputs or expected), inputs, expected, signature
    )
    is_one_output = bool(output and formats.for_file_name(output.lower())) or folder
    is_one_output |= bool(output and formats.is_for_javascript(output))
    if (len(paths) > 1 or table or not is_one_output) and survey.is_asked_for(paths, table):
        if plan_path or expected:
            raise click.UsageError(
                "--plan and --expected are for one model. For the one in a folder, name a file "
                "with -o."
            )
        if is_one_output and not folder:
            raise click.UsageError("For several models, or with --table, -o names a folder.")
        survey.require_place_for(table)
        destination = as_path(output) if output else None
        sources = find_sources(paths, destination)
        reference = options.built_once(model, imports)
        outputs = Outputs(destination, sources) if destination else None
        job = ManyRepairs(request, reference, outputs, folder, max_shard_size, overwrite)

        def open_source(source: Source) -> KerasFileEditor:
            return options.open_editor(source.path, imports, source.architecture, original)

        return survey.run(sources, open_source, job.repair, table, as_json)

    if plan_path:
        _require_place_for_plan(plan_path, output)
    if torch_module and example:
        opened = options.open_torch_module(torch_module, paths[0], example)
    else:
        opened = options.open_editor(paths[0], imports, original=original)
    with opened as editor:
        try:
            with warnings.catch_warnings():  # The printed plan has these.
                warnings.filterwarnings("ignore", f".*{as_caution('')}", KerasFileWarning)
                plan, checked = request.carry_out(editor, options.load_model(model))
        except RepairError as error:
            if as_json:
                options.print_json(json_results.of_refusal(error) | json_results.of_error(error))
            options.complain("error", error._for_shell)
            return 1
        if checked is not None and not checked.ok:
            output = plan_path = None
        if output:
            # The plan has brought the model's config along.
            options.save(editor, output, None, folder, max_shard_size)
    if plan_path:
        plan.save(as_path(plan_path))
    if as_json:
        options.print_json(json_results.of_repair(plan, checked))
    elif checked is None:
        click.echo(for_shell(plan._text))
    else:
        click.echo(for_shell(_with_verification(plan, checked, bool(request.expected))))
    if checked is not None and not checked.ok:
        why = "could not be compared" if checked.undecided else "differ"
        click.echo(f"Nothing was written, because the predictions {why}.", err=True)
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
@options.overwrite
@options.as_json
def apply(
    plan_path: str, files: tuple[str, ...], output: str, overwrite: bool, as_json: bool
) -> int:
    """Replay a saved PLAN on FILES. One that it does not fit is refused; the rest are written.

    Files of the same name keep their folders inside the output folder.
    """
    from ..verbs.repair import apply as apply_plan
    from ..verbs.save import save

    plan, paths = Plan.load(as_path(plan_path)), options.expanded(files)
    is_name = len(paths) == 1 and formats.for_file_name(output) and not os.path.isdir(output)
    places, written = dict(zip(paths, distinct_places(paths))), set()
    inputs = {os.path.realpath(path) for path in paths}

    def replay(path: str) -> tuple[int, dict[str, Any]]:
        with contextlib.closing(Workspace(path)) as opened:
            apply_plan(plan, opened)
            kind, name = formats.default_output(opened.view, places[path].name)
            target = as_path(output) if is_name else as_path(output) / places[path].with_name(name)
            if target in written:
                raise KerasFileError(
                    f"another file has been written to {target}.", file=shown(path)
                )
            is_itself = os.path.realpath(target) == os.path.realpath(path)
            if os.path.realpath(target) in inputs and not is_itself:
                raise RepairError(f"its result would replace the input {target}.", file=shown(path))
            origin = results.origin_for(target, path, places[path])
            if not is_name and not overwrite:
                with about_file(shown(path)):
                    results.require_free_or_ours(target, origin)
            target.parent.mkdir(parents=True, exist_ok=True)
            made_from = None if is_name or is_itself else origin
            with results.overwriting(target, overwrite):
                save(opened, target, zipped=bool(is_name or kind.suffixes), made_from=made_from)
            written.add(target)
            if not as_json:
                click.echo(f"{opened.view.label} -> {target}")
        return 0, {"output": str(target)}

    return options.for_each(paths, replay, as_json)

"""What the commands share: the reference model, the output, and JSON."""

import contextlib
import functools
import glob
import importlib
import importlib.util
import io
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from ..base.errors import KerasFileError, RepairError, about_file, missing_extra
from ..base.names import natural, printable
from ..base.text import json_safe
from ..base.url import is_url, shown
from ..editor import KerasFileEditor
from ..edits.steps import LOSSES
from ..formats import arrays, for_file_name, is_for_javascript
from ..runtime.keras_internals import import_keras
from ..runtime.original import Original
from ..views import json_results

file = click.argument("file")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
model = click.option(
    "--model",
    metavar="MODULE:FUNCTION|FILE",
    help="The reference: a function that returns a built model, or another saved model.",
)
allow = click.option(
    "--allow",
    multiple=True,
    metavar="KINDS",
    callback=lambda context, option, uses: [k.strip() for use in uses for k in use.split(",")],
    help=f"Losses to accept: {','.join(LOSSES)}.",
)
overwrite = click.option(
    "--overwrite",
    is_flag=True,
    help="In an output folder, also replace files that are no earlier result of their source.",
)
imports = click.option(
    "--import",
    "imports",
    multiple=True,
    metavar="MODULE",
    help="Import a module or .py file whose classes the config names. Repeatable.",
)


def recorded(function: Callable[..., Any]) -> Callable[..., Any]:
    inputs = click.option(
        "--inputs", metavar="NPY|NPZ", help="What to run on. By default, seeded inputs."
    )
    expected = click.option(
        "--expected", metavar="NPY|NPZ", help="The outputs for --inputs, as recorded elsewhere."
    )
    return inputs(expected(function))


def original(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the command one argument, `original`, which is an `Original` or None."""

    @click.option(
        "--original",
        "python",
        metavar="PYTHON|tf_keras",
        help="Load the file in this Python, with its own Keras 2. That runs the file's code and is "
        "no sandbox, so the file must be one that you trust.",
    )
    @click.option(
        "--original-import",
        "modules",
        multiple=True,
        metavar="MODULE",
        help="A module or .py file with custom code, to import there. Repeatable.",
    )
    @functools.wraps(function)
    def with_original(python: str | None, modules: tuple[str, ...], **arguments: Any) -> Any:
        if modules and not python:
            raise click.UsageError("--original-import needs --original.")
        return function(original=Original(python, imports=modules) if python else None, **arguments)

    return with_original


def layout(function: Callable[..., Any]) -> Callable[..., Any]:
    size = click.option(
        "--max-shard-size",
        type=float,
        metavar="GIB",
        help="A shard's size. A larger tensor gets its own.",
    )
    return click.option("--folder", is_flag=True, help="Write a model folder.")(size(function))


def _import(name: str) -> Any:
    import_keras()  # Picks a backend before the user's code imports Keras.
    is_file = name.endswith(".py")
    sys.path.insert(0, str(Path(name).absolute().parent) if is_file else os.getcwd())
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return importlib.import_module(Path(name).stem if is_file else name)
    except Exception as error:
        raise KerasFileError(f"Cannot import {name!r}: {type(error).__name__}: {error}") from None


def open_torch_module(spec: str, state_dict: str, example: str) -> KerasFileEditor:
    """The user's code makes the module, and our own reader gives it its weights."""
    module_name, _, name = spec.rpartition(":")
    build = getattr(_import(module_name), name, None) if module_name else None
    if build is None:
        raise KerasFileError(f"--torch: expected MODULE:FUNCTION. Received: {spec!r}")
    try:
        from ..importers.torch_modules.state import load_state
    except ImportError:
        raise missing_extra("--torch", "torch") from None
    try:
        with contextlib.redirect_stdout(sys.stderr):
            module = build()
    except Exception as error:
        raise KerasFileError(f"--torch: {spec} raised {type(error).__name__}: {error}") from None
    with KerasFileEditor(state_dict) as saved, about_file(state_dict):
        load_state(module, saved._view)
    inputs: Any = arrays.read_arrays(Path(example))
    if isinstance(inputs, dict):  # It may be a recording, whose outputs are `y` or `y0`.
        numbered = [key for key in inputs if re.fullmatch(r"x\d*|arr_\d+", key)]
        inputs = tuple(inputs[key] for key in sorted(numbered, key=natural)) or inputs
    return KerasFileEditor.from_torch(module, inputs)


def load_model(spec: str | None) -> Any:
    if spec is None or is_url(spec) or os.path.exists(spec) or ":" not in spec:
        return spec
    module, _, name = spec.rpartition(":")
    found = getattr(_import(module), name, None)
    if found is None:
        raise KerasFileError(f"--model: {module!r} has no {name!r}. Expected MODULE:FUNCTION.")
    if isinstance(found, import_keras().Layer):
        return found
    try:
        with contextlib.redirect_stdout(sys.stderr):
            built = found()
    except Exception as error:
        raise KerasFileError(f"--model: {spec} raised {type(error).__name__}: {error}") from None
    if built is None:
        raise KerasFileError(f"--model: {spec} returned None. Expected a built Keras model.")
    return built


def custom_objects(modules: tuple[str, ...]) -> dict[str, Any]:
    """The classes and functions that the modules define."""
    return {
        name: value
        for module in map(_import, modules)
        for name, value in vars(module).items()
        if getattr(value, "__module__", "") == module.__name__
    }


def built_once(spec: str | None, modules: tuple[str, ...]) -> Any:
    """The reference model for many files. A saved model is built here, and not for each."""
    from ..verbs.planning import saved_reference

    reference = load_model(spec)
    if isinstance(reference, str):
        return saved_reference(reference, custom_objects(modules))
    return reference


def open_editor(
    path: str, modules: tuple[str, ...] = (), model: Any = None, original: Original | None = None
) -> KerasFileEditor:
    return KerasFileEditor(path, model, custom_objects=custom_objects(modules), original=original)


def save(
    editor: KerasFileEditor,
    output: str,
    model: Any,
    folder: bool,
    max_shard_size: float | None,
    keras_version: str | None = None,
) -> None:
    is_folder = output.endswith(("/", os.sep)) or (
        os.path.isdir(output) and not for_file_name(output)
    )
    zipped = not (folder or is_folder)
    is_for_another_runtime = is_for_javascript(output) or output.endswith(".onnx")
    if zipped and not for_file_name(output.lower()) and not is_for_another_runtime:
        raise KerasFileError(
            f"{output}: expected a name that ends in .keras, .weights.h5 or .weights.json, "
            ".onnx, model.json for TensorFlow.js, or --folder for a folder."
        )
    layout: dict[str, Any] = {"zipped": zipped, "max_shard_size": max_shard_size}
    editor.save(output, reference_model=model, keras_version=keras_version, **layout)


@contextlib.contextmanager
def quiet(enabled: bool) -> Iterator[None]:
    """Hold back a printed report, where JSON takes its place."""
    with contextlib.redirect_stdout(io.StringIO() if enabled else sys.stdout):
        yield


def say_written(path: str) -> None:
    click.echo(printable(f"Wrote {path}."), err=True)


def print_json(value: Any) -> None:
    click.echo(json.dumps(json_safe(value), indent=2))


def complain(label: str, message: object) -> None:
    lines = map(printable, str(message).splitlines())
    click.echo(click.style(f"{label}: ", fg="red", bold=True) + "\n".join(lines), err=True)


def fail(error: KerasFileError | OSError) -> int:
    """Say what went wrong, and return the exit code for it."""
    complain(
        "error",
        error._for_shell
        if isinstance(error, KerasFileError)
        else json_results.of_error(error)["error"],
    )
    return 1 if isinstance(error, RepairError) else 2


def expanded(files: Iterable[str]) -> list[str]:
    """Windows shells leave patterns to the program."""
    found = ([f] if os.path.exists(f) else sorted(glob.glob(f)) or [f] for f in files)
    return list(dict.fromkeys(path for paths in found for path in paths))


def for_each(
    paths: list[str], job: Callable[[str], tuple[int, dict[str, Any]]], as_json: bool
) -> int:
    """Run a job on each file, whatever becomes of the others. Returns the worst exit code."""
    results = []
    for path in paths:
        try:
            code, result = job(path)
        except BrokenPipeError:
            raise
        except (KerasFileError, OSError) as error:
            code, result = fail(error), json_results.of_error(error)
        results.append({**result, "file": shown(path), "ok": not code, "exit_code": code})
    if as_json:
        print_json({"ok": all(result["ok"] for result in results), "files": results})
    return max(result["exit_code"] for result in results)

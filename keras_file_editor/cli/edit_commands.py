"""The commands that edit by hand and convert."""

import ast
import functools
import inspect
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import click

from ..base import names
from ..base.advice import for_shell
from ..base.errors import KerasFileError
from ..editor import KerasFileEditor as Editor
from ..edits.steps import Step
from ..formats import is_for_javascript
from ..formats.arrays import read_npy
from ..model.addressing import NotFoundError
from ..model.provenance import Layout
from ..runtime.original import Original
from . import options

_CALL_IN_PYTHON = re.compile(r"^\w+\(.*?\)( with the seed \d+)?: ")  # How a step's reason starts.


def _add(editor: Editor, weight: str, path: str) -> None:
    owner, key = names.split(weight)
    weights = {key: read_npy(path)}
    try:
        editor.add_weights(owner, weights)
    except NotFoundError:
        if "/" not in owner:  # A bare word is more likely a misspelt name than a new path.
            raise
        editor.add_object(owner, weights)


def _resize(editor: Editor, weight: str, shape: str) -> None:
    sizes = shape.strip("()[] ,").replace("x", ",").split(",")
    if not all(size.strip().isdecimal() for size in sizes):
        raise KerasFileError(f"--resize: expected a shape such as 100,64. Received: {shape!r}")
    editor.resize_weight(*names.split(weight), [int(size) for size in sizes])


def _delete(editor: Editor, name: str) -> None:
    if name in editor.weights:
        editor.delete_weight(*names.split(name))
    else:
        editor.delete_object(name)


def _replace_layer(editor: Editor, name: str, call: str) -> None:
    from ..runtime.built_ins import layer_from_text

    editor.replace_layer(name, layer_from_text(call))


def _as_shape(text: str) -> list[int | None]:
    words = [word.strip() for word in text.strip("()[] ,").split(",")]
    if not all(word.isdecimal() or word.lower() in ("none", "-1") for word in words):
        raise KerasFileError(
            f"--input-shape: expected None,320,320,3 or the like. Received: {text!r}"
        )
    return [int(word) if word.isdecimal() else None for word in words]


def _set_input_shape(editor: Editor, *texts: str, allow: list[str], fill: float | None) -> Step:
    shapes = {name: _as_shape(shape) for name, _, shape in (text.rpartition("=") for text in texts)}
    if len(shapes) > 1:
        return editor.set_input_shape(shapes, allow=allow, fill=fill)
    ((name, sizes),) = shapes.items()
    return editor.set_input_shape(sizes, input_name=name or None, allow=allow, fill=fill)


def _as_python(text: str) -> Any:
    """A value such as `None` or `(3, 3)`. Any other word is a string."""
    try:
        return ast.literal_eval(
            {"true": "True", "false": "False", "null": "None"}.get(text.lower(), text)
        )
    except (SyntaxError, ValueError):
        return text


def _update_layer(editor: Editor, name: str, key: str, text: str, *, allow: list[str]) -> Step:
    return editor.update_layer(name, {key: _as_python(text)}, allow=allow)


def _remove_setting(editor: Editor, name: str, key: str, *, allow: list[str]) -> Step:
    return editor.update_layer(name, remove=[key], allow=allow)


def _insert_after(editor: Editor, name: str, call: str, *, allow: list[str]) -> Step:
    from ..runtime.built_ins import layer_from_text

    return editor.insert_layer(layer_from_text(call), after=name, allow=allow)


def _to_channels_last(editor: Editor, *, allow: list[str]) -> Step:
    if editor._view.provenance.has_old_config or editor._view.config is None:
        click.echo(for_shell(editor.repair(allow=allow)._text))
    return editor.to_channels_last()


# flag: (its arguments, what it does, the function that does it)
_EDITS: dict[str, tuple[str, str, Callable[..., Any]]] = {
    "rename": ("OBJECT KEY", "Give an object another key.", Editor.rename_object),
    "move": ("OBJECT PATH", "Move an object.", Editor.move_object),
    "copy": ("OBJECT PATH", "Copy an object.", Editor.copy_object),
    "copy-from": (
        "FILE OBJECT PATH",
        "Copy an object from another file.",
        lambda editor, file, name, path: editor.copy_object(name, path, source=file),
    ),
    "delete": ("OBJECT|WEIGHT", "Remove an object, or a weight by its full path.", _delete),
    "set": (
        "WEIGHT NPY",
        "Replace a weight's values.",
        lambda editor, weight, path: editor.replace_weight(*names.split(weight), read_npy(path)),
    ),
    "add": ("WEIGHT NPY", "Add a weight, and its object if that is new.", _add),
    "rename-weight": (
        "WEIGHT KEY",
        "Give a weight another key.",
        lambda editor, weight, key: editor.rename_weight(*names.split(weight), key),
    ),
    "resize": ("WEIGHT SHAPE", "Crop a weight or pad it with zeros.", _resize),
    "cast": ("DTYPE", "Store the model's weights in another precision.", Editor.cast),
    "cast-matching": ("DTYPE PATTERN", "Cast only what a glob matches.", Editor.cast),
    "strip-optimizer": ("", "Remove optimizer and metric state.", Editor.strip_optimizer),
    "rename-class": ("CLASS NAME", "Point a saved class at its new name.", Editor.rename_class),
    "replace-layer": (
        "LAYER CALL",
        "Put a built-in layer in a layer's place, such as 'Rescaling(0.5)'.",
        _replace_layer,
    ),
    "rename-layer": ("LAYER NAME", "Change a layer's Keras name.", Editor.rename_layer),
    "input-shape": ("[NAME=]SHAPE", "Set an input's shape, as None,320,320,3.", _set_input_shape),
    "update-layer": ("LAYER KEY VALUE", "Change a setting of a layer.", _update_layer),
    "remove-setting": ("LAYER KEY", "Take a setting out of a layer's config.", _remove_setting),
    "remove-layer": ("LAYER", "Take a layer out of the model.", Editor.remove_layer),
    "insert-after": ("LAYER CALL", "Insert a layer such as 'Rescaling(1/255)'.", _insert_after),
    "extract-outputs": (
        "A,B",
        "Keep the model up to these layers.",
        lambda editor, layers: editor.extract(outputs=layers.split(",")),
    ),
    "extract-inputs": (
        "A,B",
        "Keep the model from these layers' outputs on.",
        lambda editor, layers: editor.extract(inputs=layers.split(",")),
    ),
    "bind-input": (
        "NAME VALUE",
        "Make an input a constant.",
        lambda editor, name, text: editor.bind_input(name, _as_python(text)),
    ),
    "delete-channels": (
        "LAYER 0,3",
        "Delete these outputs of a layer, and all that is coupled to them.",
        lambda editor, layer, text: editor.delete_channels(layer, _as_python(text)),
    ),
    "prune": (
        "SHARE",
        "Delete that share of the channels.",
        lambda editor, text: editor.prune(_as_python(text)),
    ),
    "fold-batch-norm": ("", "Fold BatchNormalization into kernels.", Editor.fold_batch_norm),
    "prepend": ("FILE", "Put another model in front.", Editor.prepend),
    "append": ("FILE", "Put another model behind.", Editor.append),
    "inline-models": ("", "Put nested models' layers in their place.", Editor.inline_models),
    "channels-last": ("", "Take and give images with their channels last.", _to_channels_last),
    "dtype-policy": ("POLICY", "Set the dtype policy, such as float32.", Editor.set_dtype_policy),
    "merge-lora": ("", "Fold LoRA into the kernels, and turn it off.", Editor.merge_lora),
}


class _InOrder(click.Command):
    """Click groups values by option; edits need the order in which they were typed."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["order"] = [
            option.opts[0] for option in self.make_parser(ctx).parse_args([*args])[2]
        ]
        return super().parse_args(ctx, args)


def _edit_option(flag: str) -> click.Option:
    arguments, description, _ = _EDITS[flag]
    if not arguments:
        return click.Option([f"--{flag}"], is_flag=True, help=description)
    count = len(arguments.split())
    return click.Option(
        [f"--{flag}"], nargs=count, multiple=True, metavar=arguments, help=description
    )


def _in_typed_order(given: dict[str, Any]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """(flag, its arguments) for each edit on the command line.

    Click gives each flag all its uses together. For `--delete a --cast x --delete b`, `given` is
    `{"delete": ("a", "b"), "cast": ("x",)}`, and the order comes from `_InOrder`.
    """
    uses_seen: Counter[str] = Counter()
    for typed in click.get_current_context().meta["order"]:
        flag = typed.removeprefix("--")
        if flag not in _EDITS:
            continue
        if not _EDITS[flag][0]:  # It takes no arguments.
            yield flag, ()
            continue
        values = given[flag.replace("-", "_")][uses_seen[flag]]
        uses_seen[flag] += 1
        yield flag, (values,) if isinstance(values, str) else values


def _make_and_print(typed: str, make_edit: Callable[[], Step | None]) -> None:
    """Make one edit, and print what it did under the flag that was `typed`.

    A step's reason has its notes, so those are not printed again as warnings.
    """
    with warnings.catch_warnings(record=True) as caught:
        step = make_edit()
    reason = step.reason if step else ""
    if reason:
        effect = _CALL_IN_PYTHON.sub("", reason)
        click.echo(names.printable(f"{typed}: {for_shell(effect)}"))
    for warning in caught:
        note = str(warning.message).partition(": ")[2]
        if not note or note not in reason:
            warnings.warn_explicit(warning.message, warning.category, "", 0)


def _with_shapes_joined(
    edits: Iterator[tuple[str, tuple[str, ...]]],
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Inputs that must agree can only change in one edit."""
    for flag, run in itertools.groupby(edits, lambda edit: edit[0]):
        if flag == "input-shape":
            yield flag, tuple(arguments[0] for _, arguments in run)
        else:
            yield from run


@click.command(cls=_InOrder, params=[_edit_option(flag) for flag in _EDITS])
@options.file
@click.option("-o", "--output", required=True, help="The file to write. It may be FILE.")
@options.allow
@click.option("--fill", type=float, help="What a kernel gets where --input-shape adds entries.")
@options.model
@options.imports
@options.layout
def edit(
    file: str,
    output: str,
    allow: list[str],
    fill: float | None,
    model: str | None,
    imports: tuple[str, ...],
    folder: bool,
    max_shard_size: float | None,
    **given: Any,
) -> None:
    """Apply edits to FILE in the order given, and save the result.

    If the model of an old file is edited, the result is also repaired for the installed Keras.
    So is any result of --replace-layer with --allow, which fits the weights to the new layer.
    """
    with options.open_editor(file, imports) as editor:
        for flag, arguments in _with_shapes_joined(_in_typed_order(given)):
            function = _EDITS[flag][2]
            taken = inspect.signature(function).parameters
            keywords = {
                key: each for key, each in {"allow": allow, "fill": fill}.items() if key in taken
            }
            _make_and_print(
                f"--{flag}", functools.partial(function, editor, *arguments, **keywords)
            )
        view = editor._view
        changes_the_config = not {"replace-layer", "rename-class"}.isdisjoint(
            dict(_in_typed_order(given))
        )
        is_for_keras_3 = (
            output.endswith(".keras") and view.config is not None and view.provenance.is_old
        )
        needs_repair = is_for_keras_3 and (
            changes_the_config or view.provenance.layout is Layout.FLAT
        )
        # A replaced layer keeps its saved weights, until a repair fits them as `--allow` permits.
        needs_repair |= changes_the_config and bool(allow)
        if view.provenance.has_old_config or view.is_only_a_graph or needs_repair:
            click.echo(for_shell(editor.repair(allow=allow)._text))
        options.save(editor, output, options.load_model(model), folder, max_shard_size)
    options.say_written(output)


@click.command()
@options.file
@click.option("-o", "--output", help="The .py file to write. By default, the code is printed.")
@click.option(
    "--classes",
    is_flag=True,
    help="Write rebuilt custom layers as classes, and their weights beside the code. Needs -o.",
)
@options.imports
def source(file: str, output: str | None, classes: bool, imports: tuple[str, ...]) -> None:
    """Write FILE's model as Keras code, with a build() function that makes it."""
    with options.open_editor(file, imports) as editor:
        code = editor.to_python(output, classes=classes)
    if output:
        options.say_written(output)
    else:
        click.echo(code, nl=False)


@click.command()
@options.file
@click.argument("target", required=False)
@click.option("-o", "--output", help="The file to write, in place of TARGET.")
@click.option(
    "--keras-version",
    metavar="VERSION",
    help="Write it for this Keras, from 2.10 on. Keras 2 takes a name that ends in .h5.",
)
@options.model
@options.imports
@options.original
@options.layout
def convert(
    file: str,
    target: str | None,
    output: str | None,
    keras_version: str | None,
    model: str | None,
    imports: tuple[str, ...],
    original: Original | None,
    folder: bool,
    max_shard_size: float | None,
) -> None:
    """Write FILE as .keras, .weights.h5, sharded .weights.json, or a folder.

    With --keras-version it is written for another Keras, as model.json for TensorFlow.js, and as
    .onnx through Keras's exporter.
    """
    if bool(target) == bool(output):
        raise click.UsageError("Name one file to write, with -o.")
    with options.open_editor(file, imports, original=original) as editor:
        name, reference = output or target or "", options.load_model(model)
        if original and not keras_version and not is_for_javascript(name):
            editor.repair(reference)  # Only a repair has any use for the original.
        options.save(editor, name, reference, folder, max_shard_size, keras_version)
    options.say_written(name)


@click.command()
@click.argument("files", nargs=-1, required=True)
@click.option("-o", "--output", required=True, help="The file to write.")
@click.option("--ensemble", is_flag=True, help="Take the mean of the outputs, not of the weights.")
@click.option(
    "--shares", metavar="3,1", help="One number for each file. By default they are equal."
)
@options.imports
@options.layout
def merge(
    files: tuple[str, ...],
    output: str,
    ensemble: bool,
    shares: str | None,
    imports: tuple[str, ...],
    folder: bool,
    max_shard_size: float | None,
) -> None:
    """Write the mean of several checkpoints of one model, or an ensemble of several models."""
    with options.open_editor(files[0], imports) as editor:
        join = editor.ensemble if ensemble else editor.average
        numbers = None if shares is None else [*map(_as_python, shares.split(","))]
        _make_and_print("merge", functools.partial(join, files[1:], shares=numbers))
        options.save(editor, output, None, folder, max_shard_size)
    options.say_written(output)

"""The commands that edit by hand and convert."""

from collections.abc import Callable
from typing import Any

import click

from ..base import names
from ..base.errors import KerasFileError
from ..editor import KerasFileEditor as Editor
from ..formats.arrays import read_npy
from ..model.addressing import NotFoundError
from . import options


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


# flag: (its arguments, what it does, how)
_EDITS: dict[str, tuple[str, str, Callable[..., None]]] = {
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


@click.command(cls=_InOrder, params=[_edit_option(flag) for flag in _EDITS])
@options.file
@click.option("-o", "--output", required=True, help="The file to write. It may be FILE.")
@options.model
@options.layout
def edit(
    file: str,
    output: str,
    model: str | None,
    folder: bool,
    max_shard_size: float | None,
    **given: Any,
) -> None:
    """Apply edits to FILE in the order given, and save the result."""
    pending = {name.replace("_", "-"): iter(v) for name, v in given.items() if isinstance(v, tuple)}
    flags = [f for flag in click.get_current_context().meta["order"] if (f := flag[2:]) in _EDITS]
    with options.open_editor(file) as editor:
        for flag in flags:
            values = next(pending[flag]) if flag in pending else ()
            _EDITS[flag][2](editor, *([values] if isinstance(values, str) else values))
        options.save(editor, output, options.load_model(model), folder, max_shard_size)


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
@options.layout
def convert(
    file: str,
    target: str | None,
    output: str | None,
    keras_version: str | None,
    model: str | None,
    imports: tuple[str, ...],
    folder: bool,
    max_shard_size: float | None,
) -> None:
    """Write FILE as .keras, .weights.h5, sharded .weights.json, or a folder.

    With --keras-version it is written for another Keras, and as model.json for TensorFlow.js.
    """
    if bool(target) == bool(output):
        raise click.UsageError("Name one file to write, with -o.")
    with options.open_editor(file, imports) as editor:
        name, reference = output or target or "", options.load_model(model)
        options.save(editor, name, reference, folder, max_shard_size, keras_version)

"""What a user can do about a refused repair, as calls and as commands that work as printed."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterator
from pathlib import Path

from ..base import names
from ..base.advice import Advice, joined
from ..model.checkpoint import Checkpoint
from ..model.graph import Component, name_in_graph
from ..model.selection import Selection
from ..storage.atomic import free_path
from ..versions import migrate
from ..versions.interface import Migration

_MOST_LISTED = 6
# Classes that many projects copy, and a built-in one that takes their settings.
_WELL_KNOWN_CLASSES = {"FixedDropout": "Dropout"}


def _command(*words: str) -> str:
    return f"`keras-file-editor {shlex.join(words)}`"


def _output_name(saved: Checkpoint, ending: str) -> str:
    """A name that no file has yet, such as `model_fixed.keras` for `model.h5` and `fixed`."""
    # The current folder, `.`, has a name only once it is resolved.
    source = Path(saved.label).resolve() if saved.label == "." else Path(saved.label)
    stem = source.name.removesuffix(source.suffix)
    return str(free_path(Path(f"{stem}_{ending}.keras")))


def _edit(saved: Checkpoint, calls: list[str], flags: list[str]) -> Advice:
    """Advice to make an edit: as the editor's `calls`, and as the `edit` command with `flags`.

    The command also repairs, so it needs no second step.
    """
    in_python = ", ".join(f"`editor.{call}`" for call in calls)
    command = _command("edit", saved.label, *flags, "-o", _output_name(saved, "edited"))
    return Advice(
        names.printable(f"call {in_python}, and repair again."), names.printable(f"run {command}.")
    )


def _rename_known_class(saved: Checkpoint, model: Component) -> Iterator[str]:
    """Advice to rename each of the `_WELL_KNOWN_CLASSES` in the model to its built-in class."""
    for old in {layer.class_name for layer in model.walk()} & _WELL_KNOWN_CLASSES.keys():
        new = _WELL_KNOWN_CLASSES[old]
        edited = free_path(Path(saved.label).with_name(f"renamed_{Path(saved.label).name}"))
        command = _command("edit", saved.label, "--rename-class", old, new, "-o", str(edited))
        yield names.printable(
            f"If it is the usual {old}, it predicts as {new} does. Then run {command}, and repair "
            "that file."
        )


def _layers_by_unknown_setting(
    layers: list[Component], migration: Migration
) -> dict[str, list[Component]]:
    """{a setting: the layers that have it, although their class does not accept it}"""
    unknown: dict[str, list[Component]] = {}
    for layer in layers:
        if layer.graph or layer.is_operation:
            continue
        accepted = migration.accepted(layer)
        if accepted is None or layer.class_name == "InputLayer":  # None: a custom class.
            continue
        for key in layer.settings:
            if key not in {*accepted, "name"}:
                unknown.setdefault(key, []).append(layer)
    return unknown


def _remove_unknown_settings(saved: Checkpoint, migration: Migration) -> Iterator[str]:
    """Advice to remove settings that a fork of Keras, or a subclass with a built-in name, added."""
    layers = [layer for model in migration.model.walk() for layer in model.layers]
    unknown = _layers_by_unknown_setting(layers, migration)
    removals = []  # (a pattern for layer names, the setting)
    for key, rejecting in unknown.items():
        layers_with_setting = [layer for layer in layers if key in layer.settings]
        if rejecting == layers_with_setting and len(rejecting) > 1:  # One pattern does for all.
            removals.append(("*", key))
        else:
            removals += [(name_in_graph(layer), key) for layer in rejecting]
    if 0 < len(removals) <= _MOST_LISTED:
        calls = [f"update_layer({pattern!r}, remove=[{key!r}])" for pattern, key in removals]
        flags = []
        for pattern, key in removals:
            flags += ["--remove-setting", pattern, key]
        keys = names.printable(" and ".join(f"`{key}`" for key in unknown))
        yield f"If {keys} did nothing outside training, " + _edit(saved, calls, flags)


def _give_input_shape(saved: Checkpoint, model: Component) -> Iterator[str]:
    """Advice to set the input's shape, if the model has one input and that has none."""
    inputs = model.graph.input_values if model.graph else []
    if len(inputs) == 1 and not inputs[0].layer.settings.get("batch_shape"):
        edit = _edit(
            saved, ["set_input_shape((None, 28, 28, 1))"], ["--input-shape", "None,28,28,1"]
        )
        yield "To give the input's shape, with your own sizes in place of these, " + edit


def _cut_off_head(
    saved: Checkpoint, refused_layers: Collection[str], missing_classes: Collection[str]
) -> Iterator[str]:
    """Advice to cut off the last layers, if only they are in the way, as a CTC loss or a
    distribution is.

    Args:
        refused_layers: The names of the layers that a pass has refused.
        missing_classes: The classes that nobody has supplied.
    """
    model = migrate.read_model(saved).model
    if model.graph is None:
        return
    graph = model.graph
    head = [
        layer
        for layer in graph.layers
        if any(
            part.name in refused_layers or part.class_name in missing_classes
            for part in layer.walk()
        )
    ]
    is_at_the_end = all(consumer in head for layer in head for consumer in graph.consumers(layer))
    if not head or not is_at_the_end:
        return
    if any(layer.owns_data for layer in head):  # The cut would lose weights or a vocabulary.
        return
    # The new outputs are those that remain, and the layers that feed the head.
    ends = [value.layer for value in graph.output_values]
    ends += [source for layer in head for source in graph.producers(layer)]
    # A layer without calls is an input. One with several has no single output to go by its name.
    new_ends = [end for end in dict.fromkeys(ends) if end not in head and end.calls]
    if not new_ends or any(len(end.calls) > 1 for end in new_ends):
        return
    outputs = [*map(name_in_graph, new_ends)]
    argument = outputs if len(outputs) > 1 else outputs[0]
    call = f"extract(outputs={argument!r})"
    listed = names.printable(" and ".join(repr(name_in_graph(layer)) for layer in head))
    yield (
        f"If you can do without {listed}, as you can without a loss, cut the model there: "
        + _edit(saved, [call], ["--extract-outputs", ",".join(outputs)])
    )


def _trace_in_its_own_keras(saved: Checkpoint) -> Iterator[str]:
    """Advice to let Keras 2 trace the model, for a Keras 2 file that has no trace of its own."""
    if saved.export.trace or not saved.provenance.is_before(3) or saved.config_source != "file":
        return
    flags = "--original", "tf_keras", "--original-import", "my_layers.py"
    command = _command("repair", saved.label, *flags, "-o", _output_name(saved, "fixed"))
    yield (
        "If Keras 2 can still load it, it can be traced there and rebuilt here: "
        + Advice(
            "open it with `original=Original(imports=['my_layers.py'])`",
            names.printable(f"run {command}"),
        )
        + ". Name the files or packages that have its custom code. That needs the `keras2` extra, "
        "or the path of a Python with its TensorFlow as "
        + Advice("the first argument", "`--original`")
        + ". It runs the file's code and is no sandbox, so do it only with a file that you trust."
    )


def ways_forward(saved: Checkpoint, migration: Migration, classes: Collection[str]) -> Advice:
    """One line for each edit that fits the refusal. `classes` are those that nobody supplied."""
    refused = [change for change in migration.changes if change.effect == "refused"]
    refused_layers = {change.inner_layer or change.layer or "" for change in refused}
    has_layers_in_the_way = refused_layers or classes
    ways = [
        *_rename_known_class(saved, migration.model),
        *_remove_unknown_settings(saved, migration),
        *_give_input_shape(saved, migration.model),
        *_cut_off_head(saved, refused_layers, classes),
        *(_trace_in_its_own_keras(saved) if has_layers_in_the_way else ()),
    ]
    return joined("", ("\n" + way for way in ways))


def for_a_part(saved: Checkpoint, advised: Selection) -> Advice:
    """How to rebuild a part of a graph. The command repeats what the user has chosen so far."""
    calls = [f"bind_input({name!r}, {value!r})" for name, value in advised.bound.items()]
    sides = {"outputs": advised.outputs, "inputs": advised.inputs}
    cuts = [f"{side}={list(tensors)}" for side, tensors in sides.items() if tensors]
    if cuts:
        calls.append(f"extract({', '.join(cuts)})")

    selection = saved.export.selection.then(advised)
    flags = []
    for name, value in selection.bound.items():
        flags += ["--bind-input", name, repr(value)]
    if selection.outputs:
        flags += ["--extract-outputs", ",".join(selection.outputs)]
    if selection.inputs:
        flags += ["--extract-inputs", ",".join(selection.inputs)]
    return _edit(saved, calls, flags)

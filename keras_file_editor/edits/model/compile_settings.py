"""Keeping a compiled model's losses and metrics with their outputs, when the outputs change."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...model.entries import without_tuple_mark
from ...model.graph import Component, Value, name_in_graph
from . import class_settings, logits

_BY_OUTPUT = ("loss", "loss_weights", "metrics", "weighted_metrics")


class Outputs(NamedTuple):
    """`names` are what the compile settings call each output: its key, or its layer's name."""

    names: list[str]
    is_single: bool
    activations: list[str | None]  # The last one of each output, where that is known.


def outputs_of(model: Component) -> Outputs:
    graph = model.graph
    assert graph
    activations = [logits.last_activation(value) for value in graph.output_values]
    if isinstance(graph.outputs, dict) and len(graph.outputs) == len(graph.output_values):
        return Outputs(sorted(graph.outputs), False, activations)
    names = [name_in_graph(value.layer) for value in graph.output_values]
    return Outputs(names, isinstance(graph.outputs, Value), activations)


def goes_by_output_names(model: Component) -> bool:
    """Whether a call of `fit` is likely to give its targets by the names of the last layers."""
    assert model.graph
    if isinstance(model.graph.outputs, dict):
        return False
    loss = (model.fields.get("compile_config") or {}).get("loss")
    return len(model.graph.output_values) > 1 or is_by_name(loss)


def is_by_name(setting: Any) -> bool:
    """Whether a loss or a metric setting is a dict with the names of outputs as its keys."""
    return isinstance(setting, dict) and "class_name" not in setting


def _for_each_output(setting: Any, key: str, outputs: Outputs) -> list[Any]:
    """Keras takes one value for all outputs, a list with one for each, or a dict by name."""
    setting = without_tuple_mark(setting)
    if is_by_name(setting):
        return [setting.get(name) for name in outputs.names]
    count = len(outputs.names)
    # With one output, a list of metrics is all for that output.
    is_listed = isinstance(setting, list) and (count > 1 or "loss" in key)
    return setting if is_listed and len(setting) == count else [setting] * count


def _written_like(old: Any, settings: list[Any], outputs: Outputs) -> Any:
    """One setting for each output, as a dict by name if `old` was one, and else in their order."""
    if is_by_name(old):
        return {name: each for name, each in zip(outputs.names, settings) if each is not None}
    return settings[0] if len(settings) == 1 else settings


def _follow_activations(compiled: dict[str, Any], old: list[str | None], new: Outputs) -> list[str]:
    """Tell each output's loss and metrics whether they now get logits or probabilities."""
    notes: list[str] = []
    changes = [logits.change_between(*pair) for pair in zip(old, new.activations)]
    for key in "loss", "metrics", "weighted_metrics":
        if compiled.get(key) is None or not any(changes):
            continue
        settings = []
        for name, change, setting in zip(
            new.names, changes, _for_each_output(compiled[key], key, new)
        ):
            if change:
                setting, left = logits.follow(setting, change, is_loss=key == "loss")
                notes += [logits.note_on(each, name, change) for each in left]
            settings.append(setting)
        compiled[key] = _written_like(compiled[key], settings, new)
    return notes


def follow_classes(model: Component, place: int, kept: list[int], old_count: int) -> list[str]:
    """Tell the loss and the metrics of the output at `place` which of its classes are left."""
    compiled, outputs = model.fields.get("compile_config") or {}, outputs_of(model)
    notes = []
    for key in "loss", "metrics", "weighted_metrics":
        settings = list(_for_each_output(compiled.get(key), key, outputs))
        settings[place], more_notes = class_settings.follow(settings[place], kept, old_count)
        if more_notes:
            compiled[key] = _written_like(compiled[key], settings, outputs)
            notes += more_notes
    return notes


def follow_outputs(model: Component, old: Outputs, kept: list[int | None] | None) -> list[str]:
    """Give each output the loss and metrics of the one that it was. Returns what is to be said."""
    compiled, new = model.fields.get("compile_config"), outputs_of(model)
    if not isinstance(compiled, dict):
        return []
    if kept is None or kept == list(range(len(old.names))):  # At most their names have changed.
        for key in _BY_OUTPUT:
            setting: Any = compiled.get(key)
            if is_by_name(setting):
                names = dict(zip(old.names, new.names))
                compiled[key] = {names.get(name, name): each for name, each in setting.items()}
        renamed = [
            f"The output {before!r} is called {after!r} now, also in the targets of `fit`."
            for before, after in zip(old.names, new.names)
            if before != after and goes_by_output_names(model)
        ]
        return renamed + _follow_activations(compiled, old.activations, new)
    had_a_loss = compiled.get("loss") is not None
    for key in (key for key in _BY_OUTPUT if compiled.get(key) is not None):
        before = _for_each_output(compiled[key], key, old)
        after = [None if place is None else before[place] for place in kept]
        if all(each is None for each in after):
            compiled[key] = None
        elif new.is_single:
            compiled[key] = after[0]
        else:
            neutral: Any = {"loss": None, "loss_weights": 1.0}.get(key, [])
            compiled[key] = [neutral if each is None else each for each in after]
    without = [name for name, place in zip(new.names, kept) if place is None]
    if not without or not had_a_loss:
        return []
    return [
        f"No loss or metric was set for {', '.join(map(repr, without))}. If it is to train, call "
        "`model.compile(model.optimizer, loss)`."
    ]

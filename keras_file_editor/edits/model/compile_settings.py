"""Keeping a compiled model's losses and metrics with their outputs, when the outputs change."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...model.graph import Component, Value, name_in_graph

_BY_OUTPUT = ("loss", "loss_weights", "metrics", "weighted_metrics")


class Outputs(NamedTuple):
    """`names` are what the compile settings call each output: its key, or its layer's name."""

    names: list[str]
    is_single: bool


def outputs_of(model: Component) -> Outputs:
    graph = model.graph
    assert graph
    if isinstance(graph.outputs, dict) and len(graph.outputs) == len(graph.output_values):
        return Outputs(sorted(graph.outputs), is_single=False)
    names = [name_in_graph(value.layer) for value in graph.output_values]
    return Outputs(names, isinstance(graph.outputs, Value))


def _for_each_output(setting: Any, key: str, outputs: Outputs) -> list[Any]:
    """Keras takes one value for all outputs, a list with one for each, or a dict by name."""
    if isinstance(setting, dict) and setting.get("class_name") == "__tuple__":
        setting = setting["config"]["value"]
    if isinstance(setting, dict) and "class_name" not in setting:
        return [setting.get(name) for name in outputs.names]
    count = len(outputs.names)
    # With one output, a list of metrics is all for that output.
    is_listed = isinstance(setting, list) and (count > 1 or "loss" in key)
    return setting if is_listed and len(setting) == count else [setting] * count


def follow_outputs(model: Component, old: Outputs, kept: list[int | None] | None) -> list[str]:
    """Give each output the loss and metrics of the one that it was. Returns what is to be said."""
    compiled, new = model.fields.get("compile_config"), outputs_of(model)
    if not isinstance(compiled, dict):
        return []
    if kept is None or kept == list(range(len(old.names))):  # At most their names have changed.
        for key in _BY_OUTPUT:
            setting = compiled.get(key)
            if isinstance(setting, dict) and "class_name" not in setting:
                names = dict(zip(old.names, new.names))
                compiled[key] = {names.get(name, name): each for name, each in setting.items()}
        return []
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
        f"No loss or metric was set for {', '.join(map(repr, without))}. To train on, call "
        "`model.compile(model.optimizer, loss)`."
    ]

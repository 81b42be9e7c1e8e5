"""`set_input_shape`."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...base import text
from ...base.errors import KerasFileError
from ...model import layer_facts
from ...model.addressing import suggest
from ...model.graph import Component, Graph, Value
from .new_channels import ChangedAxis
from .outcome import Outcome
from .sequential import add_input_layer

# {class: {setting: the value that changes nothing}}
_FOR_EACH_CHANNEL = {
    "Normalization": {"mean": 0.0, "variance": 1.0},
    "Rescaling": {"scale": 1.0, "offset": 0.0},
}


def as_shape(given: Any) -> list[int | None]:
    try:
        shape = [None if size is None else operator.index(size) for size in given]
    except TypeError:
        shape = []
    if not shape or any(size is not None and size < 1 for size in shape):
        raise KerasFileError(
            "Expected a shape with its batch axis, and None for a free size, such as "
            f"(None, 320, 320, 3). Received: {given!r}"
        )
    return shape


def input_layer(graph: Graph, name: str | None) -> Component:
    inputs = {str(value.layer.name): value.layer for value in graph.input_values}
    if name is None and len(inputs) == 1:
        return graph.input_values[0].layer
    keys = graph.inputs.items() if isinstance(graph.inputs, dict) else ()
    by_key = {key: value.layer for key, value in keys if isinstance(value, Value)}
    if name is None:
        raise KerasFileError(
            f"it has the inputs {list(inputs)}. Say which one, with `input_name` (NAME=SHAPE in a "
            "shell)."
        )
    if name not in inputs | by_key:
        raise KerasFileError(f"it has no input {name!r}. {suggest(name, inputs)}")
    return (by_key | inputs)[name]


def _as_list(values: Any) -> list[float]:
    """Keras saves an array as a dict."""
    return list(
        np.ravel(values["config"]["value"] if isinstance(values, dict) else values).tolist()
    )


def _resize_settings_for_each_channel(
    graph: Graph, source: Component, old: int, new: int
) -> list[str]:
    """A Normalization or a Rescaling in front may have a value for each channel in its config.

    A new channel passes it unchanged. Returns the names of the layers that were resized.
    """
    reached, resized = {source}, []
    for layer, number in graph.calls_in_order():
        facts = layer_facts.of(layer.class_name)
        keeps_channels = (
            facts.preprocesses or facts.is_elementwise or facts.is_spatial or facts.outside_training
        )
        if not any(value.layer in reached for value in layer.calls[number].inputs):
            continue
        if layer.graph:
            resized += _resize_settings_for_each_channel(
                layer.graph, layer.graph.input_values[0].layer, old, new
            )
        elif keeps_channels:
            reached.add(layer)
            for key, neutral in _FOR_EACH_CHANNEL.get(layer.class_name, {}).items():
                values = _as_list(layer.settings.get(key))
                if len(values) == old:
                    layer.settings[key] = [*values, *[neutral] * new][:new]
                    resized.append(str(layer.name))
    return list(dict.fromkeys(resized))


def _set_shape(
    graph: Graph, shape: list[int | None], name: str | None, may_resize: bool
) -> list[str]:
    """Returns the names of the layers that have lost their values for some channels."""
    source = input_layer(graph, name)
    old = source.settings.pop("batch_input_shape", None) or source.settings.get("batch_shape")
    if isinstance(old, list) and len(shape) == len(old) - 1 and shape[0] is not None:
        raise KerasFileError(
            f"the input {source.name!r} has the shape {tuple(old)}, and {tuple(shape)} has one "
            f"axis fewer. The shape starts with the batch axis, as in {(old[0], *shape)}."
        )
    source.settings["batch_shape"] = shape
    before, after = old[-1] if isinstance(old, list) else None, shape[-1]
    if not may_resize or not before or not after or before in (1, after):
        return []
    resized = _resize_settings_for_each_channel(graph, source, before, after)
    if resized and after == 1:
        # A grey image is to give what its three-fold copy gave, which no single value could do.
        raise KerasFileError(
            f"{text.quoted(resized)} has other values for each channel, so one channel cannot "
            "stand for them all. To repeat it instead, make "
            f"`grey = keras.Input({tuple(shape[1:])})` and call "
            f"`prepend(keras.Model(grey, keras.ops.repeat(grey, {before}, -1)))`."
        )
    return resized if after < before else []


def _declared_shape(source: Component) -> list[int | None]:
    """An input's shape, under Keras 2's name for the setting or Keras 3's. Empty without one."""
    return source.settings.get("batch_input_shape") or source.settings.get("batch_shape") or []


def _changed_axes(source: Component, shape: list[int | None]) -> list[ChangedAxis]:
    """The axes whose size differs in the new shape, without the batch axis and any None size."""
    old = _declared_shape(source)
    return [
        ChangedAxis(axis, before, after)
        for axis, before, after in zip(range(-1, -len(shape), -1), old[::-1], shape[::-1])
        if before and after and before != after
    ]


def _note_changed_axes(outcome: Outcome, source: Component, shape: list[int | None]) -> None:
    """Record in `outcome` if this input gains channels, or goes from RGB to grey."""
    name, changed = str(source.name), _changed_axes(source, shape)
    if larger := [each for each in changed if each.after > each.before]:
        # From (32, 32, 3) to (64, 64, 4), all three axes grow. The shortest holds the channels.
        outcome.grown_inputs[name] = min(larger, key=lambda each: each.after)
    if changed and (len(changed) > 1 or not larger):
        outcome.only_adds_channels = False
    axes_of_channels = (-1, 1 - len(shape)) if len(shape) > 2 else ()  # The last, or the first.
    for each in changed:
        if each.axis in axes_of_channels and (each.before, each.after) == (3, 1):
            outcome.greyed_inputs.setdefault(name, each)


def set_input_shapes(
    model: Component, shapes: Mapping[str | None, list[int | None]], may_resize: bool
) -> Outcome:
    """`shapes` is by the inputs' names. None stands for the only one."""
    assert model.graph
    if model.graph.is_sequential:
        add_input_layer(model, next(iter(shapes.values())))
    outcome = Outcome("each layer computes what it did, on the new shape", frees_axes=True)
    for name, shape in shapes.items():
        _note_changed_axes(outcome, input_layer(model.graph, name), shape)
    cut = [
        layer
        for name, shape in shapes.items()
        for layer in _set_shape(model.graph, shape, name, may_resize)
    ]
    model.fields.pop("build_config", None)
    if cut:
        outcome.loss = "resize"
        outcome.notes.append(
            f"{text.quoted(cut)} keeps only its values for the first channels, which changes the "
            "predictions."
        )
    return outcome

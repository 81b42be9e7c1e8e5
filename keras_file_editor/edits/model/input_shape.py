"""`set_input_shape`."""

from __future__ import annotations

import operator
from typing import Any

from ...base.errors import KerasFileError
from ...model.addressing import suggest
from ...model.graph import Component, Graph, Value
from .outcome import Outcome
from .sequential import add_input_layer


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


def set_input_shape(model: Component, shape: list[int | None], name: str | None) -> Outcome:
    assert model.graph
    if model.graph.is_sequential:
        add_input_layer(model, shape)
    source = input_layer(model.graph, name)
    old = source.settings.pop("batch_input_shape", None) or source.settings.get("batch_shape")
    if isinstance(old, list) and len(shape) == len(old) - 1 and shape[0] is not None:
        raise KerasFileError(
            f"the input {source.name!r} has the shape {tuple(old)}, and {tuple(shape)} has one "
            f"axis fewer. The shape starts with the batch axis, as in {(old[0], *shape)}."
        )
    source.settings["batch_shape"] = shape
    model.fields.pop("build_config", None)
    return Outcome("each layer computes what it did, on the new shape", frees_axes=True)

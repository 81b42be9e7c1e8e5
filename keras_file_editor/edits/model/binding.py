"""`bind_input`, for a model that has layers."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...base.errors import KerasFileError
from ...model.graph import Component, Value, name_in_graph
from ...model.selection import constant_for
from ...runtime import symbolic
from ...runtime.keras_internals import import_keras
from .finding import free_name
from .input_shape import input_layer
from .outcome import Outcome


def _without(nested: Any, gone: Value) -> Any:
    """The inputs without one of them. If one is left of a list, that is no list any more."""
    if isinstance(nested, dict):
        return {key: _without(item, gone) for key, item in nested.items() if item != gone}
    if isinstance(nested, list):
        kept = [_without(item, gone) for item in nested if item != gone]
        return kept if kept[1:] else kept[0]
    return nested


def _for_each_sample(constant: np.ndarray, other: Value) -> tuple[Value, list[Component]]:
    """A Functional model computes only from its inputs, so another input gives the batch."""
    ops, recorder, settings = import_keras().ops, symbolic.Recorder(), other.layer.settings
    with symbolic.tracing():
        tensor = symbolic.placeholder(settings["batch_shape"], settings.get("dtype") or "float32")
        recorder.know(tensor, other)
        column = tensor[(slice(None), *[0] * (len(tensor.shape) - 1), *[None] * constant.ndim)]
        zeros = ops.zeros_like(column, constant.dtype.name)
        result = (ops.logical_or if constant.dtype == bool else ops.add)(zeros, constant)
        (value,), made = recorder.record([result])
    return value, made


def bind_input(model: Component, name: str, given: Any) -> Outcome:
    graph = model.graph
    assert graph
    source = input_layer(graph, name)
    others = [value for value in graph.input_values if value.layer is not source]
    others = [value for value in others if value.layer.settings.get("dtype") != "string"]
    if not others:
        raise KerasFileError(f"{name!r} is its only input of numbers, and a model needs one.")
    shape, dtype = source.settings["batch_shape"][1:], source.settings.get("dtype") or "float32"
    value, made = _for_each_sample(constant_for(name, given, shape, dtype), others[0])
    taken = set(map(name_in_graph, graph.layers))
    for layer in made:
        layer.fields["name"] = free_name(f"{source.name}_constant", taken)
        taken.add(layer.fields["name"])
        if "name" in layer.settings:
            layer.settings["name"] = layer.fields["name"]
    graph.replace_values(lambda each: value if each.layer is source else each)
    graph.inputs = _without(graph.inputs, Value(source))
    graph.layers = [layer for layer in graph.layers if layer is not source] + made
    model.fields.pop("build_config", None)
    return Outcome(f"the model gives what it gave for that value of {name!r}", keeps_shapes=True)

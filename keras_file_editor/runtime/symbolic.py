"""Calling layers and operations on tensors that have a shape and a dtype, but no values."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from ..model.config import read_config
from ..model.entries import Entry, name_of
from ..model.graph import Call, Component, Value
from .build import (
    UnbuildableError,
    advice_on_tensorflow_code,
    deferring,
    deserialize,
    innermost,
    leaving_no_trace,
    require_safe,
)
from .keras_internals import graph_of, import_keras, private

_FREE_SIZES = 256, 32  # Tried for an axis that may have any size.
_MOST_FIXED_SIZES = 8


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    with leaving_no_trace(), deferring():
        yield


def placeholder(shape: Any, dtype: Any) -> Any:
    return import_keras().KerasTensor(tuple(shape), dtype or "float32")


def outputs_of(layer: Entry, node: dict[str, Any], custom_objects: Mapping[str, Any]) -> list[Any]:
    """What a layer gives for one of its calls, both as a config has them."""
    custom = dict(custom_objects)
    require_safe([layer, node], custom)
    # Keras makes a stateful layer's states from values, which cannot be deferred.
    is_stateful = any(each.settings.get("stateful") for each in read_config(layer).walk())
    try:
        with leaving_no_trace():
            arguments = deserialize(node, custom)
            with contextlib.nullcontext() if is_stateful else deferring():
                result = deserialize(layer, custom)(*arguments["args"], **arguments["kwargs"])
    except Exception as error:  # A config can make Keras raise anything.
        raise UnbuildableError(
            f"Keras cannot build the layer {name_of(layer)!r}: {innermost(error)}"
        ) from None
    return import_keras().tree.flatten(result)


def recorded(result: Any, known: Mapping[int, Value]) -> tuple[Any, list[Component]]:
    """The result with `Value`s for its tensors, and the operations that made them, in order.

    `known` gives the `Value` of each tensor that it started from, by the tensor's `id`.
    """
    keras, values = import_keras(), dict(known)
    made: list[Component] = []

    def convert(item: Any, is_argument: bool = True) -> Any:
        if isinstance(item, keras.KerasTensor):
            if id(item) not in values:
                add(item._keras_history.operation._inbound_nodes[item._keras_history.node_index])
            return values[id(item)]
        has_tensor = any(isinstance(each, keras.KerasTensor) for each in keras.tree.flatten(item))
        if has_tensor and isinstance(item, dict):
            return {key: convert(each, is_argument) for key, each in item.items()}
        if has_tensor:
            return [convert(each, is_argument) for each in item]
        return keras.saving.serialize_keras_object(item) if is_argument else item

    def add(node: Any) -> None:
        kwargs = {key: convert(item) for key, item in node.arguments.kwargs.items()}
        call = Call([*map(convert, node.arguments.args)], kwargs)
        component = read_config(
            json.loads(json.dumps(keras.saving.serialize_keras_object(node.operation)))
        )
        component.calls = [call]
        made.append(component)
        for number, tensor in enumerate(node.output_tensors):
            described = {"shape": list(tensor.shape), "dtype": tensor.dtype}
            values[id(tensor)] = Value(component, 0, number, described)

    return convert(result, is_argument=False), made


def _by_first_step(call: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
    first = call(inputs[:, :1], training=training, mask=None if mask is None else mask[:, :1])
    return import_keras().ops.repeat(first, inputs.shape[1], axis=1)


@contextlib.contextmanager
def _without_loops(model: Any) -> Iterator[None]:
    """Keras traces a TimeDistributed's layer for each step, which can take hours. One will do."""
    kind = import_keras().layers.TimeDistributed
    loops = [layer for layer in model._flatten_layers() if type(layer) is kind]
    for layer in loops:
        vars(layer)["call"] = functools.partial(_by_first_step, layer.call)
    try:
        yield
    finally:
        for layer in loops:
            del vars(layer)["call"]


def _input_shapes(graph: Any) -> Iterator[list[tuple[int, ...]]]:
    """Shapes to try. A free axis may have to be as long as a fixed one that it is joined with."""
    outputs = (x for op in graph.operations for n in op._inbound_nodes for x in n.output_tensors)
    fixed = sorted({size for x in outputs for size in x.shape[1:] if size})[-_MOST_FIXED_SIZES:]
    tried = []
    # A constant in the graph may be for one sample.
    for size, batch in itertools.product((*_FREE_SIZES, *fixed), (2, 1)):
        shapes = [
            tuple(n or (size if axis else batch) for axis, n in enumerate(x.shape))
            for x in graph.inputs
        ]
        if shapes not in tried:
            tried.append(shapes)
            yield shapes


def why_not_callable(model: Any) -> str | None:
    """Trace the model's real computation, which building it does not. None if that works."""
    keras, graph = import_keras(), graph_of(model)
    first = model._layers[0] if isinstance(model, keras.Sequential) and model.layers else None
    if graph is None and isinstance(first, keras.layers.InputLayer):
        try:  # Keras keeps quiet if it cannot build a Sequential.
            with tracing():
                functools.reduce(lambda x, layer: layer(x), model.layers, first.output)
        except Exception as error:
            return innermost(error)
    has_tables = any(hasattr(layer, "get_vocabulary") for layer in model._flatten_layers())
    has_text = graph is not None and any(x.dtype == "string" for x in graph.inputs)
    # Tables and text cannot be traced, and the other backends would compute for real.
    if (
        graph is None
        or has_tables
        or has_text
        or keras.backend.backend() not in ("jax", "tensorflow")
    ):
        return None
    trace, reason = private("backend.compute_output_spec"), None
    for shapes in _input_shapes(graph):
        inputs = [placeholder(shape, x.dtype) for shape, x in zip(shapes, graph.inputs)]
        try:
            with tracing(), _without_loops(model):
                trace(
                    lambda given: model(given, training=False),
                    keras.tree.pack_sequence_as(graph.input, inputs),
                )
            return None
        except Exception as error:  # Each backend has errors of its own.
            if advice := advice_on_tensorflow_code(error):
                return advice
            if "tracer" in f"{type(error).__name__} {error}".lower():
                return None  # A layer needs real values, as some preprocessing does.
            reason = reason or innermost(error)
    return reason

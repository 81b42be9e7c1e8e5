"""Tracing what a model really computes, to see whether it would run. A build does not show that.

A layer can work out its output's shape and still fail on the backend, for example over a mask of
the wrong shape or an operation on two dtypes.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from ..model import layer_facts
from .keras_errors import advice_on_tensorflow_code, innermost
from .keras_internals import graph_of, import_keras, private
from .symbolic import Called, placeholder, tracing

_FREE_SIZES = 256, 32  # Tried for an axis that may have any size.
_MOST_FIXED_SIZES = 8


def _is_plain(operation: Any) -> bool:
    """Whether it is a built-in layer that runs on any floats which it can be built for."""
    if graph := graph_of(operation):
        return all(map(_is_plain, graph.operations))
    if not type(operation).__module__.startswith("keras.src.layers."):
        return False
    name = type(operation).__name__
    facts = layer_facts.of(name)
    if name == "InputLayer":
        return operation.dtype == "float32" and None not in operation.batch_shape[1:]
    has_own_code = not getattr(operation, "activation", _is_plain).__module__.startswith("keras")
    is_simple = facts.ends_with_activation or facts.is_elementwise or facts.works_along_axis
    is_pooling_or_padding = facts.is_spatial and ("Pooling" in name or "Padding" in name)
    only_rearranges = name in ("Flatten", "Dropout")
    return not has_own_code and (is_simple or is_pooling_or_padding or only_rearranges)


def _by_first_step(call: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
    """Keras traces a TimeDistributed's layer for each step, which can take hours. One will do."""
    first = call(inputs[:, :1], training=training, mask=None if mask is None else mask[:, :1])
    return import_keras().ops.repeat(first, inputs.shape[1], axis=1)


def _described(value: Any) -> Hashable:
    is_tensor = hasattr(value, "shape") and hasattr(value, "dtype")
    return (tuple(value.shape), str(value.dtype)) if is_tensor else repr(value)


def _unless_traced_before(
    results: dict[Hashable, Any], layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """A transformer has the same few calls in every block, and each needs to be traced once."""
    keras = import_keras()
    settings = repr({**layer.get_config(), "name": None})
    key = id(type(layer)), settings, *kwargs, *map(_described, keras.tree.flatten([args, kwargs]))
    if key not in results:
        results[key] = call(*args, **kwargs)
        return results[key]
    # A copy, since Keras attaches each call's mask to the tensor that it gives.
    return keras.tree.map_structure(keras.ops.copy, results[key])


@contextlib.contextmanager
def _with_shortcuts(model: Any) -> Iterator[None]:
    results: dict[Hashable, Any] = {}
    shortened, pending = [], [model]
    while pending:
        layer = pending.pop()
        is_built_in = type(layer).__module__.startswith("keras.src.layers.")
        if type(layer) is import_keras().layers.TimeDistributed:
            shortcut = functools.partial(_by_first_step, layer.call)
            pending += layer._layers
        elif is_built_in and layer.weights and graph_of(layer) is None:
            shortcut = functools.partial(_unless_traced_before, results, layer, layer.call)
        else:
            pending += layer._layers
            continue
        if "call" not in vars(layer):
            vars(layer)["call"] = shortcut
            shortened.append(layer)
    try:
        yield
    finally:
        for layer in shortened:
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


def has_a_loose_input(model: Any) -> bool:
    """Whether the model, or one inside it, depends on an InputLayer that is not among its inputs.

    Keras 3.8 loads a layer that two models share without an error, but wires it to the other
    model's input. The first call then fails. Keras 3.16 raises while it loads.
    """
    graph = graph_of(model)
    if graph is None:
        return False
    own = {tensor._keras_history.operation for tensor in graph.inputs}
    for operation in graph.operations:
        if isinstance(operation, import_keras().layers.InputLayer) and operation not in own:
            return True
        if has_a_loose_input(operation):
            return True
    return False


def _with_sizes(item: Any, size: int) -> Any:
    if not isinstance(item, import_keras().KerasTensor):
        return item
    shape = [fixed or (size if axis else 1) for axis, fixed in enumerate(item.shape)]
    return placeholder(shape, item.dtype)


def why_layer_fails(called: Called) -> str | None:
    """Why a built-in layer would not load or run. None if it would, or if it cannot be tried."""
    keras, layer = import_keras(), called.layer
    parts = layer._flatten_layers()
    is_built_in = all(type(part).__module__.startswith("keras.src.layers.") for part in parts)
    facts = layer_facts.of(type(layer).__name__)
    needs_values = facts.chooses_its_dtype or facts.preprocesses or hasattr(layer, "function")
    if not is_built_in or needs_values or keras.backend.backend() not in ("jax", "tensorflow"):
        return None
    reason = None
    for size in _FREE_SIZES:
        given = keras.tree.map_structure(lambda x, n=size: _with_sizes(x, n), called.arguments)
        try:
            for part in parts:  # Keras runs a layer's initializers even to load it.
                initializer = getattr(part, "recurrent_initializer", None)
                if initializer and part.variable_dtype != "float32":
                    initializer((2, 2), part.variable_dtype)
            with tracing(), _with_shortcuts(layer):
                private("backend.compute_output_spec")(layer, *given["args"], **given["kwargs"])
            return None
        except Exception as error:  # Each backend has errors of its own.
            if "tracer" in f"{type(error).__name__} {error}".lower():
                return None
            reason = reason or innermost(error)
    return reason


def why_augmentation_fails(layer: Any, shape: Sequence[int | None]) -> str | None:
    """Why a layer that augments images would fail in training, as RandomHue does on grey ones."""
    sizes = [1, *(size or _FREE_SIZES[-1] for size in shape[1:])]
    try:
        copy = type(layer).from_config(layer.get_config())  # The given one has no real state.
        copy(np.ones(sizes, "float32"), training=True)
    except Exception as error:  # Each backend has errors of its own.
        return innermost(error)
    return None


def why_not_callable(model: Any) -> str | None:
    """None if the model would run, and also if it cannot be traced here."""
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
    if _is_plain(model):
        return None
    trace, reason = private("backend.compute_output_spec"), None
    for shapes in _input_shapes(graph):
        inputs = [placeholder(shape, x.dtype) for shape, x in zip(shapes, graph.inputs)]
        try:
            with tracing(), _with_shortcuts(model):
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

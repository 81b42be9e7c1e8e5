"""Running a model, and keeping what goes into and comes out of its layers."""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ..base.errors import KerasFileError
from ..model.trace import FIXED_DRAWS
from .build import leaving_no_trace
from .keras_internals import graph_of, import_keras, to_numpy

Listener = Callable[[Any, Any], None]  # Is told a call's arguments and its result.


def as_backend_tensor(value: Any) -> Any:
    value = np.asarray(value)
    if value.dtype.kind in "OSU" and import_keras().backend.backend() != "tensorflow":
        raise KerasFileError("A model that takes text runs only with KERAS_BACKEND=tensorflow.")
    return import_keras().ops.convert_to_tensor(
        value.tolist() if value.dtype.kind in "OSU" else value
    )


def input_names(model: Any) -> list[str]:
    graph = graph_of(model)
    if graph is None:
        return []
    return sorted(graph.input) if isinstance(graph.input, dict) else [x.name for x in graph.inputs]


def inputs_for(model: Any, feed: Any) -> Any:
    """The feed in the model's own structure. A dict goes by name, and anything else by position."""
    keras, wanted = import_keras(), input_names(model)
    if not wanted:
        return keras.tree.map_structure(as_backend_tensor, feed)
    structure = graph_of(model).input
    members = structure.values() if isinstance(structure, dict) else structure
    is_nested = keras.tree.is_nested(structure) and any(map(keras.tree.is_nested, members))
    if is_nested and len(arrays := keras.tree.flatten(feed)) == len(graph_of(model).inputs):
        return keras.tree.pack_sequence_as(structure, [*map(as_backend_tensor, arrays)])
    if isinstance(feed, Mapping):
        own = [tensor.name for tensor in graph_of(model).inputs]
        wanted = own if feed.keys() >= {*own} else wanted
        if missing := [name for name in wanted if name not in feed]:
            raise KerasFileError(f"The model needs a feed for {', '.join(map(repr, missing))}.")
        feed = [feed[name] for name in wanted]
    elif not isinstance(feed, list | tuple) or (len(wanted) == 1 and not is_list_of_arrays(feed)):
        feed = [feed]
    if len(feed) != len(wanted):
        raise KerasFileError(f"The model needs a feed for each of {wanted}. Received: {len(feed)}.")
    return keras.tree.pack_sequence_as(graph_of(model).input, [*map(as_backend_tensor, feed)])


def is_list_of_arrays(value: Any) -> bool:
    """As against one array that is written as a list."""
    return isinstance(value, list | tuple) and all(hasattr(item, "shape") for item in value)


def arrays_in(value: Any) -> list[np.ndarray]:
    keras = import_keras()
    arrays = (np.asarray(to_numpy(v)) for v in keras.tree.flatten(value) if keras.ops.is_tensor(v))
    return [array.astype("float32") if array.dtype.kind == "V" else array for array in arrays]


@contextlib.contextmanager
def _listening(layer: Any, listener: Listener) -> Iterator[None]:
    method = "quantized_call" if getattr(layer, "quantization_mode", None) else "call"
    call, own = getattr(layer, method), vars(layer).get(method)

    @functools.wraps(call)
    def recording(*arguments: Any, **keywords: Any) -> Any:
        result = call(*arguments, **keywords)
        listener((arguments, keywords), result)
        return result

    object.__setattr__(layer, method, recording)
    try:
        yield
    finally:
        object.__delattr__(layer, method)
        if own is not None:
            object.__setattr__(layer, method, own)


@contextlib.contextmanager
def giving(layer: Any, instead: Callable[[np.ndarray], np.ndarray]) -> Iterator[None]:
    """Inside, each call of the layer gives `instead(its own result)`."""
    own_call = layer.call

    @functools.wraps(own_call)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return as_backend_tensor(instead(arrays_in(own_call(*arguments, **keywords))[0]))

    object.__setattr__(layer, "call", call)
    try:
        yield
    finally:
        object.__delattr__(layer, "call")


@contextlib.contextmanager
def before_first_call(layer: Any, action: Callable[[np.ndarray], None]) -> Iterator[None]:
    """Inside, `action` gets the layer's input just before the layer first computes."""
    own_call, pending = layer.call, [action]

    @functools.wraps(own_call)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if pending:
            pending.pop()(arrays_in(arguments)[0])
        return own_call(*arguments, **keywords)

    object.__setattr__(layer, "call", call)
    try:
        yield
    finally:
        object.__delattr__(layer, "call")


def assign(layer: Any, values: Mapping[str, Any]) -> None:
    """Give a layer's own weights these values, by their names."""
    for variable in layer.weights:
        if variable.name in values:
            variable.assign(np.asarray(values[variable.name]))
    if hasattr(layer, "finalize_state"):  # A Normalization computes with copies of its weights.
        layer.finalize_state()


@contextlib.contextmanager
def with_fixed_draws() -> Iterator[None]:
    """Inside, Keras's random draws give the numbers that a trace's fixed ones give."""
    from unittest import mock

    keras = import_keras()
    ops = keras.ops

    def dropout(inputs: Any, rate: float, noise_shape: Any = None, seed: Any = None) -> Any:
        return ops.divide(inputs, 1 - rate)

    def normal(
        shape: Any, mean: Any = 0, stddev: Any = 1, dtype: Any = None, seed: Any = None
    ) -> Any:
        return ops.ones(shape, dtype) * (mean + stddev * FIXED_DRAWS["RandomStandardNormal"])

    def uniform(
        shape: Any, minval: Any = 0, maxval: Any = 1, dtype: Any = None, seed: Any = None
    ) -> Any:
        return ops.ones(shape, dtype) * (minval + (maxval - minval) * FIXED_DRAWS["RandomUniform"])

    with mock.patch.multiple(
        keras.src.backend.random, dropout=dropout, normal=normal, uniform=uniform
    ):
        yield


def predict(
    model: Any,
    feed: Any,
    listeners: Iterable[tuple[Any, Listener]] = (),
    *,
    training: bool = False,
    may_compile: bool = False,
) -> Any:
    """The model's outputs. Each listener hears of every call of its layer.

    With `may_compile`, JAX compiles the whole model, as `predict` does. Otherwise it compiles
    each operation, and every layer's output stays in memory until the end.
    """
    inputs = inputs_for(model, feed)
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        # Keras says this of its own LSTM too, and it would read as a fault of the repair.
        warnings.filterwarnings("ignore", ".*does not support masking")
        for layer, listener in listeners:
            stack.enter_context(_listening(layer, listener))
        try:
            if may_compile and import_keras().backend.backend() == "jax":
                return import_keras().tree.map_structure(
                    as_backend_tensor, model.predict_on_batch(inputs)
                )
            return model(inputs, training=training)
        except Exception as error:  # Each backend has errors of its own.
            reason = re.sub(r"\x1b\[\d+m", "", str(error))[-400:]
            raise KerasFileError(f"The model cannot run on this feed: {reason}") from None


@contextlib.contextmanager
def leaving_unchanged() -> Iterator[None]:
    """Inside, variables take new values as usual. Afterwards they have their old ones."""
    with import_keras().StatelessScope():
        yield


def reset_states(model: Any) -> None:
    for layer in model._flatten_layers():
        if getattr(layer, "stateful", False):
            # Older Keras's own `reset_state` fails on newer JAX.
            for state in import_keras().tree.flatten(getattr(layer, "states", None) or []):
                state.assign(import_keras().ops.zeros(state.shape, state.dtype))


def layer_values(model: Any, layer: Any, feed: Any) -> dict[str, Any]:
    """A layer's inputs and outputs. One that is called twice gives the tensors of both calls."""
    seen: dict[str, list[Any]] = {"input": [], "output": []}

    def listener(given: Any, result: Any) -> None:
        seen["input"] += arrays_in(given)
        seen["output"] += arrays_in(result)

    predict(model, feed, [(layer, listener)])
    if not seen["output"]:
        raise KerasFileError(f"The model never calls {layer.name!r}. Name a layer that computes.")
    return {
        f"{layer.name}/{side}_{i}": v for side, values in seen.items() for i, v in enumerate(values)
    }


@functools.cache
def training_argument_spreads() -> bool:
    """Whether one layer's `training=True` also reaches the layers that Keras runs after it."""
    keras, heard = import_keras(), []

    class Listener(keras.Layer):  # type: ignore[name-defined]
        def call(self, x: Any, training: bool | None = None) -> Any:
            heard.append(training)
            return x

        def compute_output_shape(self, shape: Any) -> Any:
            return shape

    with leaving_no_trace():
        x = keras.Input((1,))
        model = keras.Model(x, Listener()(Listener()(x, training=True)))
        model(np.zeros((1, 1), "float32"), training=False)
    return heard[-2:] == [True, True]

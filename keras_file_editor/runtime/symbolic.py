"""Calling layers and operations on tensors that have a shape and a dtype, but no values."""

from __future__ import annotations

import contextlib
import json
import random
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..base.ordering import inputs_first
from ..model import layer_facts
from ..model.config import read_config
from ..model.entries import Entry, entries, is_entry, name_of, options_of
from ..model.graph import Call, Component, Value
from .build import deferring, deserialize, leaving_no_trace
from .keras_errors import innermost
from .keras_internals import import_keras, without_tensorflow
from .screening import UnbuildableError, require_safe


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    with leaving_no_trace(), deferring():
        yield


def placeholder(shape: Any, dtype: Any) -> Any:
    return import_keras().KerasTensor(tuple(shape), dtype or "float32")


class Called(NamedTuple):
    """A layer that Keras has built from its config, and the tensors that one call of it gives."""

    layer: Any
    outputs: list[Any]
    arguments: dict[str, Any]  # The call's `args` and `kwargs`.


def _without_names(value: Any) -> Any:
    """What decides a call's shapes: everything but the names, and where its tensors come from."""
    if isinstance(value, dict):
        incidental = ("name", "keras_history", "shared_object_id", "build_config")
        return {k: _without_names(v) for k, v in value.items() if k not in incidental}
    return [*map(_without_names, value)] if isinstance(value, list) else value


class Caller:
    """Calls layers from their configs. Equal calls, as in a transformer's blocks, are made once."""

    def __init__(self, custom_objects: Mapping[str, Any]) -> None:
        self._custom = dict(custom_objects)
        self._made: dict[str, Called] = {}

    def call(self, layer: Entry, node: dict[str, Any]) -> Called:
        """`node` is one of the layer's calls, as a config has it."""
        key = json.dumps(_without_names([layer, node]))
        if key not in self._made:
            self._made[key] = self._make(layer, node)
        return self._made[key]

    def call_afresh(self, layer: Entry, node: dict[str, Any], seed: int) -> Called:
        """With initializers that draw from this seed, unless they have one of their own."""
        return self._make(layer, node, seed)

    @staticmethod
    def _hiding_tensorflow(layer: Entry) -> contextlib.AbstractContextManager[Any]:
        """A layer that is known to compute on numbers has no use for that slow import."""
        facts = [layer_facts.of(entry["class_name"]) for entry in entries(layer)]
        is_known = facts[0] != layer_facts.of(None) or "keras.src.ops" in str(layer.get("module"))
        needs_it = not is_known or any(each.chooses_its_dtype for each in facts)
        return contextlib.nullcontext() if needs_it else without_tensorflow()

    def _make(self, layer: Entry, node: dict[str, Any], seed: int | None = None) -> Called:
        require_safe([layer, node], self._custom)
        # Keras makes a stateful layer's states from values, which cannot be deferred.
        is_stateful = any(is_entry(e) and options_of(e).get("stateful") for e in entries(layer))
        try:
            with leaving_no_trace(), self._hiding_tensorflow(layer):
                if seed is not None:
                    random.seed(seed)  # Keras takes an initializer's default seed from here.
                arguments = deserialize(node, self._custom)
                with contextlib.nullcontext() if is_stateful else deferring():
                    built = deserialize(layer, self._custom)
                    result = built(*arguments["args"], **arguments["kwargs"])
        except Exception as error:  # A config can make Keras raise anything.
            name = name_of(layer)
            raise UnbuildableError(
                f"Keras cannot build the layer {name!r}: {innermost(error)}", layer=name
            ) from None
        return Called(built, import_keras().tree.flatten(result), arguments)


class Recorder:
    """Turns the calls that made a symbolic tensor into components, each with its one call.

    Attributes:
        operations: The Keras layer or operation that each component was made from.
    """

    def __init__(self) -> None:
        self._values: dict[int, Value] = {}  # By the `id` of a tensor.
        self._tensors: list[Any] = []  # These are kept, so that no other takes the same `id`.
        self.operations: dict[Component, Any] = {}

    def know(self, tensor: Any, value: Value) -> None:
        """Say what a tensor is in the graph, so that recording stops there."""
        self._values[id(tensor)] = value
        self._tensors.append(tensor)

    def _converted(self, item: Any, is_argument: bool = True) -> Any:
        keras = import_keras()
        if isinstance(item, keras.KerasTensor):
            return self._values[id(item)]
        has_tensor = any(isinstance(each, keras.KerasTensor) for each in keras.tree.flatten(item))
        if has_tensor and isinstance(item, dict):
            return {key: self._converted(each, is_argument) for key, each in item.items()}
        if has_tensor:
            return [self._converted(each, is_argument) for each in item]
        return keras.saving.serialize_keras_object(item) if is_argument else item

    def _add(self, node: Any) -> Component:
        kwargs = {key: self._converted(item) for key, item in node.arguments.kwargs.items()}
        entry = import_keras().saving.serialize_keras_object(node.operation)
        component = read_config(json.loads(json.dumps(entry)))
        component.calls = [Call([*map(self._converted, node.arguments.args)], kwargs)]
        self.operations[component] = node.operation
        for number, tensor in enumerate(node.output_tensors):
            described = {"shape": list(tensor.shape), "dtype": tensor.dtype}
            self.know(tensor, Value(component, 0, number, described))
        return component

    def _producers(self, item: Any) -> list[Any]:
        keras = import_keras()
        tensors = (x for x in keras.tree.flatten(item) if isinstance(x, keras.KerasTensor))
        histories = (x._keras_history for x in tensors if id(x) not in self._values)
        return [each.operation._inbound_nodes[each.node_index] for each in histories]

    def record(self, result: Any) -> tuple[Any, list[Component]]:
        """The result with `Value`s for its tensors, and the new calls that made them, in order."""
        ends = self._producers(result)
        nodes = inputs_first(ends, lambda node: self._producers(node.input_tensors))
        made = [self._add(node) for node in nodes]
        return self._converted(result, is_argument=False), made

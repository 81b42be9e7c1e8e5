"""Putting Keras operations into a graph, by calling them on tensors of the right shape."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..base import names
from ..model.config import write_config, write_nested
from ..model.dialects import keras3
from ..model.graph import (
    Call,
    Component,
    Graph,
    Value,
    built_in,
    find_all,
    functional,
    map_nested,
    name_in_graph,
)
from ..runtime import symbolic
from ..runtime.keras_internals import import_keras
from ..runtime.screening import UnbuildableError
from .sizes import UnsupportedError


class Rewriter:
    """Adds layers and Keras operations to a model's graphs.

    It knows each tensor's shape and dtype, and asks Keras for them only when they are needed.

    Attributes:
        outer: For an input that declares no shape, the tensor that the model around it passes in.
    """

    def __init__(self, custom_objects: Mapping[str, Any]) -> None:
        self._caller = symbolic.Caller(custom_objects)
        # One for all calls, because a size may lead back to a tensor of an earlier call.
        self._recorder = symbolic.Recorder()
        self._known: dict[Value, Mapping[str, Any]] = {}
        self._placeholders: dict[Value, Any] = {}
        self._names: dict[Graph, set[str]] = {}
        self._next_numbers: dict[tuple[Graph, str], int] = {}
        self.outer: dict[Component, Value] = {}

    def enter(self, layer: Component, given: Sequence[Value]) -> None:
        """Record the tensors that a nested model is called on, which give its inputs their shapes.

        It does nothing for a layer that is no model.
        """
        for inner, outer in zip(layer.graph.input_values if layer.graph else (), given):
            self.outer.setdefault(inner.layer, outer)

    def _needs(self, value: Value) -> list[Value]:
        """The values whose shapes must be known before this one's can be worked out."""
        if call := value.producer:
            return call.inputs
        return [self.outer[value.layer]] if value.layer in self.outer else []

    def _describe_input(self, layer: Component) -> Mapping[str, Any]:
        """The shape and dtype that an input declares, or else those of the tensor passed to it."""
        shape = layer.settings.get("batch_shape")
        if shape is not None:
            return {"shape": shape, "dtype": layer.settings.get("dtype")}
        if layer not in self.outer:
            raise UnbuildableError("The config gives no input shape.")
        return self._known[self.outer[layer]]

    def _infer(self, value: Value) -> None:
        """Work out a value's shape and dtype by calling its layer.

        Those of its inputs must be known.
        """
        layer, call = value.layer, value.producer
        if call is None:
            self._known[value] = self._describe_input(layer)
            return

        def with_description(item: Any) -> Any:
            return replace(item, described=self._known[item]) if isinstance(item, Value) else item

        args, kwargs = map_nested(with_description, [call.args, call.kwargs])
        node = keras3.write_call(layer, Call(args, kwargs))
        outputs = self._caller.call(write_config(layer), write_nested(node)).outputs
        for number, tensor in enumerate(outputs):
            described = {"shape": list(tensor.shape), "dtype": tensor.dtype}
            self._known[Value(layer, value.call_number, number)] = described

    def describe(self, wanted: Value) -> Mapping[str, Any]:
        """The tensor's `shape` and `dtype`. Those that it depends on are worked out first."""
        pending, waiting = [wanted], set()
        while pending:
            value = pending[-1]
            # A Keras 3 config states the shape beside the tensor.
            if value.described and value.described.get("shape"):
                self._known.setdefault(value, value.described)
            if value in self._known:
                pending.pop()
            elif value in waiting:  # Its inputs have had their turn.
                self._infer(pending.pop())
            else:
                waiting.add(value)
                pending += [needed for needed in self._needs(value) if needed not in self._known]
        return self._known[wanted]

    def free_name(self, graph: Graph, wanted: str) -> str:
        """`wanted`, or `wanted_1` and so on if the graph has that. The name is then taken."""
        if graph not in self._names:
            self._names[graph] = {name_in_graph(layer) for layer in graph.layers}
        taken, count = self._names[graph], self._next_numbers.get((graph, wanted), 0)
        while names.numbered(wanted, count) in taken:
            count += 1
        self._next_numbers[graph, wanted] = count + 1
        taken.add(names.numbered(wanted, count))
        return names.numbered(wanted, count)

    def add(self, graph: Graph, layer: Component, wanted_name: str) -> Component:
        """Add a layer to the graph under a free name. The caller gives it its calls."""
        layer.fields["name"] = self.free_name(graph, wanted_name)
        if "name" in layer.settings:
            layer.settings["name"] = layer.fields["name"]
        graph.layers.append(layer)
        return layer

    def add_call(self, graph: Graph, name: str, layer: Component, first: Any, **more: Any) -> Value:
        """Add a new layer, called once."""
        layer.settings.setdefault("name", name)
        layer.calls = [Call([first], more)]
        return Value(self.add(graph, layer, name))

    def replace_calls(self, model: Component, make: Callable[[Component, int], Any]) -> None:
        """Replace the outputs of each call by what `make(layer, call number)` returns for it.

        The calls are offered from the inputs on, and `make` returns None to leave one alone. A
        Sequential that comes to branch is opened up.
        """
        graph = model.graph
        assert graph
        results: dict[tuple[Component, int], list[Value]] = {}

        def current(item: Any) -> Any:
            if not isinstance(item, Value) or (item.layer, item.call_number) not in results:
                return item
            result = results[item.layer, item.call_number][item.output_number]
            return replace(result, described=result.described or item.described)

        for layer, number in graph.calls_in_order():
            call = layer.calls[number]
            if results:
                call.args, call.kwargs = map_nested(current, [call.args, call.kwargs])
            if (result := make(layer, number)) is not None:
                results[layer, number] = list(find_all(Value, result))
        if not results:
            return
        graph.outputs = map_nested(current, graph.outputs)
        graph.drop_unused_layers()
        if graph.is_sequential:
            called = [layer for layer, _ in graph.calls_in_order()]
            # The InputLayer, which has no calls, and then the others in the order in which they
            # run.
            graph.layers = [*(layer for layer in graph.layers if not layer.calls), *called]
            if any(layer.is_operation or len(graph.producers(layer)) > 1 for layer in called):
                self.open_up(model)

    def call(self, graph: Graph, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Add to the graph what `function` does with the tensors among its arguments.

        Returns its result, with `Value`s for the tensors. The new layers' names start with `name`.
        """

        def as_placeholder(item: Any) -> Any:
            return self._placeholder_for(item) if isinstance(item, Value) else item

        symbolic_arguments = map_nested(as_placeholder, [*arguments])
        with symbolic.tracing():
            symbolic_result = function(*symbolic_arguments)
            result, new_layers = self._recorder.record(symbolic_result)
        for layer in new_layers:
            self.add(graph, layer, f"{name}_{names.class_key(layer.class_name)}")
        return result

    def _placeholder_for(self, value: Value) -> Any:
        """The same one each time, so a size from an earlier call is known as this tensor's."""
        if value not in self._placeholders:
            self._placeholders[value] = symbolic.placeholder(**self._shape_and_dtype(value))
        self._recorder.know(self._placeholders[value], value)
        return self._placeholders[value]

    def _shape_and_dtype(self, value: Value) -> dict[str, Any]:
        described = self.describe(value)
        return {"shape": described["shape"], "dtype": described.get("dtype")}

    def new_input(self, graph: Graph, name: str, shape: Any, dtype: Any) -> Value:
        """Add an InputLayer to the graph's layers. The caller lists it among the graph's inputs."""
        layer = built_in("InputLayer", name=name, batch_shape=list(shape), dtype=dtype)
        return Value(self.add(graph, layer, name))

    def become_model(self, layer: Component, function: Callable[[Any], Any], example: Any) -> None:
        """Put a nested model that computes `function` in the layer's place.

        `example` is an argument of the layer's calls, which gives the model's inputs their shapes.
        """
        graph, name = Graph([]), layer.name or "layer"

        def as_input(item: Any) -> Any:
            if not isinstance(item, Value):
                return item
            return self.new_input(graph, f"{name}_input", **self._shape_and_dtype(item))

        def copied(given: Any) -> Any:  # A model's output cannot be its input.
            keras, result = import_keras(), function(given)
            inputs = {*map(id, keras.tree.flatten(given))}
            return keras.tree.map_structure(
                lambda x: keras.ops.copy(x) if id(x) in inputs else x, result
            )

        graph.inputs = map_nested(as_input, example)
        graph.outputs = self.call(graph, name, copied, graph.inputs)
        if not {value.layer for value in graph.input_values} <= graph.used_layers():
            raise UnsupportedError("it does not use all of its inputs")
        layer.replace_with(functional(name, graph))

    def declare_input(self, model: Component) -> None:
        """Give a Sequential that has no InputLayer one for the tensor that it is called on."""
        graph = model.graph
        assert graph
        source = graph.input_values[0].layer
        if source not in graph.layers:
            described = self._shape_and_dtype(Value(source))
            settings = {"batch_shape": described["shape"], "dtype": described["dtype"]}
            source.replace_with(built_in("InputLayer", name="", **settings))
            self.add(graph, source, f"{model.name}_input")
            graph.layers.insert(0, graph.layers.pop())  # `add` put it last, and it must be first.

    def one_step(self, given: Value) -> Value:
        """A tensor like those that TimeDistributed calls its layer on."""
        described = self.describe(given)
        shape = [described["shape"][0], *described["shape"][2:]]  # Without axis 1, the steps.
        return Value(built_in("InputLayer", batch_shape=shape, dtype=described["dtype"]))

    def open_up(self, model: Component) -> Graph:
        """Turn a Sequential into a Functional model, which can branch. Returns the model's graph.

        Any other model stays as it is.
        """
        graph = model.graph
        assert graph
        if graph.is_sequential:
            self.declare_input(model)
            graph.is_sequential = False
            compiled = {key: model.fields[key] for key in model.fields.keys() & {"compile_config"}}
            trains = model.settings.get("trainable", True)
            model.replace_with(functional(model.name, graph))
            model.fields |= compiled
            model.settings["trainable"] = trains
        return graph

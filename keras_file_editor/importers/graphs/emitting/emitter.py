"""Making the Keras calls for a graph's nodes, one after the other."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ....base.errors import KerasFileError
from ....base.ordering import inputs_first
from ....model import layer_facts
from ....model.graph import Component, Value, built_in, map_nested
from ....model.trace import Port, TracedWeight
from ....ops.operands import is_tensor, keras_ops
from ....ops.sizes import UnsupportedError, as_numbers
from ....runtime import symbolic, trial_layer
from ....runtime.keras_internals import import_keras
from ....versions.passes.functions import UNTRANSLATABLE, why_untranslatable
from ..ir import LARGEST_CONSTANT, IrGraph, IrNode, IrValue, LayerSpec, Site, dims
from ..ir.dims import Dim, Shape
from . import layers
from .measures import Holders, Measures
from .operations import EMITTERS

_READ_WHERE_USED = ("input", "constant", "weight", "outputs")


class Line(NamedTuple):
    """One call, as one line of a Functional model's code.

    Attributes:
        call: A component with this one call. Later lines take its `Value`s.
        layer: What is called. Several lines have the same one if the layer is shared.
        regions: The nested models that it is to lie in, outermost first.
        module: The PyTorch module that it came from.
    """

    call: Component
    layer: Component
    regions: tuple[Any, ...]
    module: str | None = None

    @property
    def inputs(self) -> list[Value]:
        (only_call,) = self.call.calls
        return only_call.inputs

    @property
    def is_inline(self) -> bool:
        """Whether it calls an operation, or a layer that only spells one, such as a Flatten.

        What such a line calls was made for it alone, and has no weights.
        """
        return self.layer is self.call


def failure_at(site: Site, error: Exception) -> KerasFileError:
    return KerasFileError(f"{site.description} cannot be rebuilt: {why_untranslatable(error)}.")


def _latest(value: IrValue) -> IrValue:
    """The value, or the one that rules have put in its place."""
    while value.successor:
        value = value.successor
    return value


def _latest_sources(node: IrNode) -> list[IrNode]:
    return [_latest(value).node for value in node.inputs]


def _cast_if_needed(tensor: Any, dtype: str) -> Any:
    """Casts the tensor to `dtype`, but never between int32 and int64, as JAX has only 32 bits."""
    are_whole = {tensor.dtype, dtype} <= {"int32", "int64"}
    return tensor if are_whole or tensor.dtype == dtype else keras_ops().cast(tensor, dtype)


class Emitter:
    """Calls Keras on symbolic tensors for each node of a graph, and records the calls as lines.

    Attributes:
        lines: The calls so far.
        inputs: The `Value` of each of the graph's inputs.
        results: For each layer, the file's own tensor for the result of each of its calls.
    """

    def __init__(self, graph: IrGraph, custom: Mapping[str, Any]) -> None:
        self._graph, self._custom = graph, custom
        self.lines: list[Line] = []
        self.results: dict[Component, list[Port | None]] = {}
        self._recorder, self._measures = symbolic.Recorder(), Measures(self._emit_tensor_with_size)
        self._tensors: dict[IrValue, Any] = {}
        self._shared: dict[object, Component] = {}
        self._keras_layers: dict[Component, Any] = {}
        self._components: dict[int, Component] = {}  # By the `id` of a Keras layer.
        # The nested models and the PyTorch module that the current node lies in.
        self._holders: Holders = ()
        self._module: str | None = None
        # For each nested model: the values that its nodes read, its first tensor that comes from an
        # input, its `_zero_index`, and the weights that it has read from their holders.
        self._read_in: dict[Holders, list[IrValue]] = {}
        self._first_in: dict[Holders, Any] = {}
        self._zero_indices: dict[Holders, Any] = {}
        self._rows: dict[tuple[Component, Holders], Any] = {}
        self.inputs = [self._add_input(value) for value in graph.inputs]

    def _add_input(self, value: IrValue) -> Value:
        shape = list(dims.for_keras(value.shape))
        layer = built_in("InputLayer", name=value["name"], batch_shape=shape, dtype=value.dtype)
        made = Value(layer, described={"shape": shape, "dtype": value.dtype})
        self._tensors[value] = symbolic.placeholder(shape, value.dtype)
        self._recorder.know(self._tensors[value], made)
        if value.uses:  # An unused input is left out of the model, so nothing should read it.
            self._note_as_source(value)
        return made

    def _note_as_source(self, value: IrValue) -> None:
        """Lets the current nested model read sizes, and a zero, from the value's tensor."""
        tensor = self._tensors[value]
        self._measures.note(value, tensor, self._holders)
        if value.rank and value.depends_on_inputs:
            self._first_in.setdefault(self._holders, tensor)

    # What the handlers ask for

    def size(self, dim: Dim) -> Any:
        return self._measures.size(dim, self._holders)

    def tensor_of_shape(self, shape: Shape) -> Any:
        return self._measures.tensor_of_shape(shape, self._holders)

    def operand(self, value: IrValue) -> Any:
        """What stands for the value in a Keras call: a tensor, or an array for a small constant."""
        value = _latest(value)
        if value.op not in ("constant", "weight"):
            return self._tensors[value]
        if value.known is not None and not value.is_constant:  # Such as the shape [batch, 28, 28].
            return self._array_of_sizes(value.known)
        if value.known is not None and (value.known.size <= LARGEST_CONSTANT or not value.is_float):
            return value.known
        # What is left is a weight that no layer owns, or floats too many to write into the config.
        if value not in self._shared:
            weight = value["weight"] if value.op == "weight" else self._graph.as_weight(value)
            assert weight
            self._shared[value] = self._holder_of(weight)
        return self._row_of(self._shared[value], value)

    def _array_of_sizes(self, known: np.ndarray) -> Any:
        """A tensor for an array with free sizes in it, or an array if Keras knows all of them."""
        sizes = [self.size(dim) for dim in known.ravel().tolist()]
        # A scalar has just one size, which must not become a vector.
        numbers = as_numbers(sizes if known.ndim else sizes[0])
        if not is_tensor(numbers):
            return np.reshape(np.int32(numbers), known.shape)
        return keras_ops().reshape(numbers, known.shape) if known.ndim > 1 else numbers

    def tensor(self, value: IrValue) -> Any:
        """The value as a tensor. A constant becomes one by being added to a zero from an input."""
        operand = self.operand(value)
        if is_tensor(operand):
            return operand
        scalar_zero = self._zero_index()[0]
        zero = _cast_if_needed(scalar_zero, value.dtype)
        if value.dtype == "bool":
            return keras_ops().logical_or(zero, operand)
        return keras_ops().add(zero, operand)

    # Weights that no layer owns

    def _zero_index(self) -> Any:
        """`[0]` as a tensor that is computed from one element of an input.

        A Functional model can only compute what an input leads to.
        """
        if self._holders not in self._zero_indices:
            # Use a tensor of this nested model, or else one of the outermost, whose key is ().
            tensor = self._first_in.get(self._holders, self._first_in.get(()))
            if tensor is None:  # The inputs are scalars, or none is used.
                tensor = keras_ops().reshape(self._tensors[self._graph.inputs[0]], [-1])
            element = tensor[(slice(1), *[0] * (len(tensor.shape) - 1))]  # `tensor[:1, 0, 0]`
            if element.dtype == "string":  # Its "zeros" would be empty texts, which cannot be cast.
                element = keras_ops().not_equal(element, element)
            self._zero_indices[self._holders] = keras_ops().zeros_like(element, "int32")
        return self._zero_indices[self._holders]

    def _holder_of(self, weight: TracedWeight) -> Component:
        """The one Embedding that holds this weight for all its uses."""
        key = weight.path, repr(weight.recipe)
        if key not in self._shared:
            self._shared[key] = layers.holder_for(weight)
        return self._shared[key]

    def _row_of(self, holder: Component, value: IrValue) -> Any:
        """Reads a weight from the Embedding that holds it, in the shape and dtype of `value`.

        It is read once in each nested model that uses it, so that it lies in that model.
        """
        key = holder, self._holders
        if key not in self._rows:
            row = self._keras_layer(holder)(self._zero_index())
            tensor = keras_ops().reshape(row, list(value.shape))
            self._rows[key] = _cast_if_needed(tensor, value.dtype)
        return self._rows[key]

    # Layers

    def _keras_layer(self, layer: Component) -> Any:
        if layer not in self._keras_layers:
            self._keras_layers[layer] = made = trial_layer.unbuilt(layer, self._custom)
            self._components[id(made)] = layer
        return self._keras_layers[layer]

    def _component_and_arguments(self, node: IrNode) -> tuple[Component, list[Any], dict[str, Any]]:
        """(the layer, args, kwargs) for this call. Each tensor in those is still an `IrValue`."""
        spec = node.attributes["layer"]
        if not isinstance(spec, LayerSpec):  # The file has its config, as Keras 2 saved it.
            given = dict(zip(node.attributes["ports"], node.inputs))
            args, kwargs = map_nested(
                lambda item: given[item] if isinstance(item, Port) else item,
                node.attributes["arguments"],
            )
            return spec, args, kwargs
        # Calls with the same settings and the same weights share one layer.
        key = layers.identity_of(spec) or node  # Without weights, each node gets its own layer.
        if key not in self._shared:
            dtype = node.outputs[0].dtype
            self._shared[key] = layers.component_for(spec, dtype if "float" in dtype else "float32")
        # The last inputs are passed by keyword, and the others by position.
        positional_count = len(node.inputs) - len(spec.tensor_keywords)
        kwargs = dict(spec.keywords)
        for keyword, value in zip(spec.tensor_keywords, node.inputs[positional_count:]):
            if keyword == "initial_state":  # It is a list, as an LSTM has two states.
                kwargs.setdefault(keyword, []).append(value)
            else:
                kwargs[keyword] = value
        return self._shared[key], node.inputs[:positional_count], kwargs

    def _call_layer(self, node: IrNode) -> list[Any]:
        """Call the node's Keras layer, and give the outputs that the node has."""
        layer, args, kwargs = self._component_and_arguments(node)
        reads_mask = any(layer_facts.of(part.class_name).reads_mask for part in layer.walk())
        tensors = {}
        for value in node.inputs:
            tensor = self.tensor(value)
            has_a_mask = getattr(tensor, "_keras_mask", None) is not None
            is_unwanted = has_a_mask and reads_mask and "mask" not in kwargs
            # Keras would pass on an earlier layer's mask, which the source did not do. Multiplying
            # by 1 gives the same values without the mask.
            tensors[value] = keras_ops().multiply(tensor, 1) if is_unwanted else tensor
        args, kwargs = map_nested(
            lambda item: tensors[item] if isinstance(item, IrValue) else item, [args, kwargs]
        )
        results = import_keras().tree.flatten(self._keras_layer(layer)(*args, **kwargs))
        self.results.setdefault(layer, []).append(node.outputs[0].origin)
        # "numbers" lists which of a recorded layer's outputs the graph has.
        return [results[n] for n in node.attributes.get("numbers", range(len(node.outputs)))]

    # The order of the nodes

    def _record(self, tensors: list[Any]) -> list[Value]:
        """Adds a line for each new Keras call that led to these tensors, and gives their values."""
        values, new_calls = self._recorder.record(tensors)
        for call in new_calls:
            # An inline call has no component from `_keras_layer`, and serves as its own.
            layer = self._components.get(id(self._recorder.operations[call]), call)
            self.lines.append(Line(call, layer, self._holders, self._module))
        return list(values)

    def _results(self, node: IrNode) -> list[Any]:
        """Makes the node's Keras calls, and gives the result for each of its outputs."""
        if "layer" in node.attributes:
            return self._call_layer(node)
        if node.op not in EMITTERS:
            raise UnsupportedError("Keras has no counterpart for it")
        handler = EMITTERS[node.op]  # It gets the first output, and gives the results for all.
        return list(import_keras().tree.flatten(handler(self, node.outputs[0])))

    def _emit(self, node: IrNode) -> None:
        """Makes and records the calls for one node, unless its tensors exist already."""
        if node.op in _READ_WHERE_USED or node.outputs[0] in self._tensors:
            return
        node.inputs = [_latest(value) for value in node.inputs]
        self._holders, self._module = node.site.holders, node.site.name
        # Sizes are read from what a nested model takes anyway, so that it needs no further input.
        # Those values are noted once, at its first node.
        read_by_nested_model = self._read_in.pop(self._holders, []) if self._holders else []
        for value in [*node.inputs, *read_by_nested_model]:
            if value in self._tensors:
                self._note_as_source(value)
        try:
            for value, tensor in zip(node.outputs, self._results(node)):
                if not is_tensor(tensor):  # Keras knew a size to be fixed that the graph did not.
                    tensor = self.tensor(self._graph.constant(keras_ops().convert_to_numpy(tensor)))
                self._tensors[value] = _cast_if_needed(tensor, value.dtype)
                self._note_as_source(value)
        except (*UNTRANSLATABLE, RuntimeError) as error:
            raise failure_at(node.site, error) from None
        self._record([self._tensors[value] for value in node.outputs])

    def _emit_tensor_with_size(self, name: str) -> None:
        """Make the tensor that the size `name` is read from, even if no output depends on it."""
        holders = self._holders  # The nested models that we are in. `_emit` changes this.
        if name in self._graph.measured_at:
            value = self._graph.measured_at[name]
            for node in inputs_first([_latest(value).node], _latest_sources):
                self._emit(node)
            self._holders = holders
            self._measures.note(value, self._tensors[_latest(value)], holders)
        # A size that no operation left open is one of an input's.
        for value in self._graph.inputs:
            self._measures.note(value, self._tensors[value], holders=())

    def outputs(self) -> list[Value]:
        """Emits the whole graph, and gives the model's outputs.

        An output that is an input, or that repeats another, gets a copy, so each has its own call.
        """
        nodes = self._graph.nodes()
        for node in nodes:
            self._read_in.setdefault(node.site.holders, []).extend(map(_latest, node.inputs))
        for node in nodes:
            self._emit(node)
        self._holders = ()
        values: list[Value] = []
        for output in self._graph.end.inputs:  # The node `end` takes the graph's outputs.
            tensor = self.tensor(output)
            (value,) = self._record([tensor])
            if value in values or value in self.inputs:
                (value,) = self._record([keras_ops().copy(tensor)])
            values.append(value)
        return values

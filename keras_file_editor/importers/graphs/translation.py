"""Making the Keras calls for a trace's steps, one after the other, on symbolic tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...base import names
from ...base.errors import KerasFileError
from ...model import layer_facts
from ...model.graph import Component, Value, built_in, map_nested
from ...model.owned import OwnedWeight
from ...model.trace import Port, Table, Trace, TracedOp, TracedWeight
from ...ops import creating
from ...ops.operands import is_tensor, keras_ops
from ...ops.sizes import as_numbers
from ...runtime import symbolic, trial_layer
from ...runtime.keras_internals import import_keras
from ...tensors import recipes
from ...tensors.tensor import is_float
from ...versions.passes.functions import UNTRANSLATABLE, why_untranslatable
from . import folding, reshapes
from .graph_ops import GRAPH_OPS
from .regions import Region
from .replacement import Replacement, Step, op_of
from .samples import Samples
from .training_layers import Insertion

_LARGEST_CONSTANT = 64  # A frozen graph's constant with more elements was a weight.


class Line(NamedTuple):
    """One call, as one line of a Functional model's code.

    Attributes:
        call: A component with this one call. Later lines take its `Value`s.
        layer: What is called. Several lines have the same one if the layer is shared.
        regions: The nested models that it is to lie in, outermost first.
    """

    call: Component
    layer: Component
    regions: tuple[Region, ...]


def is_translatable(op: TracedOp) -> bool:
    return op.type in GRAPH_OPS or op.type == "Placeholder" or bool(op.weight or op.constant)


def _number(scalar: np.ndarray) -> Any:
    """The shortest number that is the same float32: 1e-07, and not 1.0000000116860974e-07."""
    return float(str(scalar)) if scalar.dtype == np.float32 else scalar.item()


class Translation:
    """
    Attributes:
        lines: The calls so far.
        inputs: The `Value` of each of the model's inputs.
        results: For each layer that stands for several operations, the port of each of its calls.
    """

    def __init__(
        self,
        trace: Trace,
        samples: Samples | None,
        regions: Mapping[TracedOp, tuple[Region, ...]],
        frozen: set[str],
        custom: Mapping[str, Any],
        insertions: Mapping[Port, list[Insertion]],
    ) -> None:
        self.trace, self.samples, self.regions = trace, samples, regions
        self.frozen, self.custom, self.insertions = frozen, custom, insertions
        self.lines: list[Line] = []
        self.inputs: dict[TracedOp, Value] = {}
        self.results: dict[Component, list[Port]] = {}
        self._recorder = symbolic.Recorder()
        self._values: dict[Port, Any] = {}
        self._keras_layers: dict[Component, Any] = {}
        self._components: dict[int, Component] = {}  # By the `id` of a Keras layer.
        self._holders: dict[TracedWeight, Component] = {}
        self._place: tuple[Region, ...] = ()
        self._made_here: dict[tuple[object, tuple[Region, ...]], Any] = {}
        for op in trace.input_ops:
            self._add_input(op)

    def _add_input(self, op: TracedOp) -> None:
        shape, dtype = Port(op).shape, op.dtypes[0]
        if shape is None:
            raise KerasFileError(f"it does not say how many axes its input {op.name!r} has.")
        name = op.name.replace("/", "_")
        layer = built_in("InputLayer", name=name, batch_shape=list(shape), dtype=dtype)
        self.inputs[op] = Value(layer, described={"shape": list(shape), "dtype": dtype})
        self._values[Port(op)] = tensor = symbolic.placeholder(shape, dtype)
        self._recorder.know(tensor, self.inputs[op])
        self._add_training_layers(Port(op))

    def _zero_index(self) -> Any:
        """`[0]` as a tensor. A Functional model can only compute what an input leads to."""
        if (None, self._place) not in self._made_here:
            nearby = self._place[-1].sources if self._place else []
            ports = [*nearby, *map(Port, self.trace.input_ops)]
            tensors = [self._values[port] for port in ports if port in self._values]
            tensor = next(each for each in tensors if is_tensor(each) and each.shape)
            first = tensor[(slice(1), *[0] * (len(tensor.shape) - 1))]
            if first.dtype == "string":  # Its "zeros" would be empty texts, which cannot be cast.
                first = keras_ops().not_equal(first, first)
            zeros = keras_ops().cast(keras_ops().zeros_like(first), "int32")
            self._made_here[None, self._place] = keras_ops().reshape(zeros, [1])
        return self._made_here[None, self._place]

    def as_tensor(self, value: Any) -> Any:
        value = as_numbers(value)
        if is_tensor(value):
            return value
        constant = np.asarray(value)
        zero = keras_ops().cast(self._zero_index()[0], constant.dtype.name)
        return (keras_ops().logical_or if constant.dtype == bool else keras_ops().add)(
            zero, constant
        )

    def _weight_as_tensor(self, weight: TracedWeight) -> Any:
        """A weight that no layer owns is the one row of an Embedding."""
        shape, dtype = weight.tensor.shape, weight.tensor.dtype
        if weight not in self._holders:
            owned = OwnedWeight(weight.recipe, weight.tensor, "embeddings")
            if dtype != np.float32:
                owned = owned.rewritten(lambda of: recipes.Converted(of, "float32"))
            owned = owned.rewritten(lambda of: recipes.Reshaped(of, (1, math.prod(shape))))
            trains = weight.trains and weight.path not in self.frozen and is_float(dtype)
            holder = built_in(
                "Embedding", input_dim=1, output_dim=math.prod(shape), trainable=trains
            )
            holder.settings["name"] = names.split(weight.path)[1]
            holder.set_weights([owned])
            self._holders[weight] = holder
        if (weight, self._place) not in self._made_here:
            row = self._keras_layer(self._holders[weight])(self._zero_index())
            tensor = keras_ops().reshape(row, list(shape))
            self._made_here[weight, self._place] = folding.settled(tensor, dtype.name)
        return self._made_here[weight, self._place]

    def value(self, port: Port) -> Any:
        """A weight is read where it is used, so that it lies in the same nested model."""
        while port not in self._values and port.op.type in ("ReadVariableOp", "Identity"):
            port = port.op.inputs[0]
        weight = port.op.weight
        if weight and not (weight.is_constant and weight.tensor.size <= _LARGEST_CONSTANT):
            return self._weight_as_tensor(weight)
        if weight:
            return np.asarray(weight.tensor)
        return port.op.constant() if port.op.constant else self._values[port]

    def _keras_layer(self, layer: Component) -> Any:
        if layer not in self._keras_layers:
            self._keras_layers[layer] = made = trial_layer.unbuilt(layer, self.custom)
            self._components[id(made)] = layer
        return self._keras_layers[layer]

    def _call_layer(self, step: Replacement, layer: Component) -> list[Any]:
        """The trace shows every mask that the layer got, so Keras must not pass it any other."""
        reads_mask = any(layer_facts.of(part.class_name).reads_mask for part in layer.walk())

        def argument(item: Any) -> Any:
            if not isinstance(item, Port):
                return item
            tensor = self.as_tensor(self.value(item))
            has_other_mask = (
                reads_mask
                and "mask" not in step.kwargs
                and getattr(tensor, "_keras_mask", None) is not None
            )
            return keras_ops().multiply(tensor, 1) if has_other_mask else tensor

        given = {port: argument(port) for port in step.inputs}
        args, kwargs = map_nested(
            lambda item: given[item] if isinstance(item, Port) else item, [step.args, step.kwargs]
        )
        return list(import_keras().tree.flatten(self._keras_layer(layer)(*args, **kwargs)))

    def _results_of_op(self, op: TracedOp) -> tuple[Any, ...]:
        inputs = [*map(self.value, op.inputs)]
        if (result := folding.rearranged(op, inputs)) is not None:
            return (result,)
        if op.type == "Reshape":
            inputs[0] = self.as_tensor(inputs[0])
            sources = [self._values[Port(source)] for source in self.trace.input_ops]
            inputs[1] = reshapes.clarified(op, inputs[0], inputs[1], self.samples, sources)
        elif op.type == "RandomStandardNormal":
            inputs = [self.as_tensor(creating.fill(inputs[0], 0, op.dtypes[0]))]
        elif op.type == "Fill":
            return (creating.fill(inputs[0], inputs[1], op.dtypes[0]),)
        # A plain number keeps the dtype of the tensor that it is computed with.
        is_scalar = [isinstance(each, np.ndarray) and not each.ndim for each in inputs]
        if not all(isinstance(each, np.ndarray) for each in inputs):
            inputs = [_number(each) if flag else each for each, flag in zip(inputs, is_scalar)]
        result = GRAPH_OPS[op.type](op, *inputs)
        return result if type(result) is tuple else (result,)

    def _results(self, step: Step) -> dict[Port, Any]:
        if isinstance(step, TracedOp):
            return {Port(step, n): value for n, value in enumerate(self._results_of_op(step))}
        if isinstance(step.callee, Component):
            results = self._call_layer(step, step.callee)
        else:
            results = [step.callee(*map(self.value, step.inputs))]
        return {port: results[number] for port, number in step.outputs.items()}

    def _record(self, tensors: list[Any]) -> list[Value]:
        values, made = self._recorder.record(tensors)
        for call in made:
            layer = self._components.get(id(self._recorder.operations[call]), call)
            self.lines.append(Line(call, layer, self._place))
        return list(values)

    def add(self, step: Step) -> None:
        op = op_of(step)
        is_read_where_used = op.type in ("ReadVariableOp", "Identity") and step is op
        if step is op and (is_read_where_used or not op.inputs) and op.type != "HashTableV2":
            return
        self._place = self.regions.get(op, ())
        try:
            results = self._results(step)
            for port, value in results.items():
                is_table = isinstance(value, Table)
                self._values[port] = value if is_table else folding.settled(value, port.dtype)
        except (*UNTRANSLATABLE, RuntimeError) as error:
            place = f" in {'/'.join(op.scope)!r}" if op.scope else ""
            raise KerasFileError(
                f"the {op.type}{place} cannot be rebuilt: {why_untranslatable(error)}."
            ) from None
        self._record([self._values[port] for port in results if is_tensor(self._values[port])])
        if isinstance(step, Replacement) and isinstance(step.callee, Component):
            self.results.setdefault(step.callee, []).append(next(iter(step.outputs)))
        for port in results:
            self._add_training_layers(port)

    def _add_training_layers(self, port: Port) -> None:
        """Pass the port's tensor through the layers that only acted on it in training."""
        around = self._place
        for layer, holders in self.insertions.get(port, ()):
            if is_tensor(self._values[port]):
                self._place = tuple(region for region in around if region.name in holders)
                self._values[port] = self._keras_layer(layer)(self._values[port])
                self._record([self._values[port]])

    def outputs(self) -> list[Value]:
        """Each output must be made by a call, and by another one than the others are."""
        self._place, values = (), []
        for port in self.trace.output_ports:
            tensor = self.as_tensor(self.value(port))
            (value,) = self._record([tensor])
            if value in values or value in self.inputs.values():
                (value,) = self._record([keras_ops().copy(tensor)])
            values.append(value)
        return values

"""The walk through a trace that every source shares. A `Dialect` says what each operation means."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ....base import limits
from ....base.errors import KerasFileError
from ....model.graph import Component, find_all, map_nested
from ....model.trace import Port, Subgraph, Trace, TracedOp, listed_by_place
from ....ops.handlers import Handlers
from ....runtime import trial_layer
from ....versions.passes.functions import UNTRANSLATABLE
from .. import ir
from ..emitting.emitter import failure_at
from ..ir import EqualSizesError, IrGraph, IrValue, Site
from ..recorded.replacement import Replacement, Step, op_of
from ..recorded.training_layers import Insertion
from ..rules import MissError
from . import ranges


class Inner(NamedTuple):
    """What the handler of a loop or a branch needs.

    Attributes:
        call: Lowers a subgraph for these values of its arguments. With `wanted`, it gives None for
            any output whose number is not among those.
        used: The numbers of the operation's outputs that the graph reads.
    """

    graph: IrGraph
    call: Callable[..., list[Any]]
    used: set[int]


class Dialect(NamedTuple):
    """How to read the operations of one source, such as TensorFlow or ONNX.

    Attributes:
        handlers: By the type of an operation. Each gets the operation, and then its inputs. That
            of a loop or a branch gets its `Inner` between the two.
        layer_name: What to call a layer that is made of an operation.
        has_folded_statistics: Whether its converters turn a normalization into two constants.
        has_layer_scopes: Whether an operation's name starts with those of the layers around it.
    """

    handlers: Handlers
    layer_name: Callable[[TracedOp], str | None]
    has_folded_statistics: bool = False
    has_layer_scopes: bool = False


@dataclass
class Options:
    """What lowering needs to know besides the trace.

    Attributes:
        holders: For each operation, the nested models that it is to lie in.
        insertions: The layers that only acted in training, by the tensor that they follow.
        frozen: The paths of the weights in layers that did not train.
        loose: The paths of the weights that no single layer may own.
        shares_a_batch: Whether the inputs' free first axes are one size.
        takes_one_sample: Whether the graph fails on a larger batch, though its file declares any.
        only_lengths: For an input whose length is declared free, the one that the graph takes.
        keeps_frozen: Whether frozen variables stay so, which may keep one out of its layer.
        clips: Whether a quantized tensor is clipped to its range.
    """

    custom: Mapping[str, Any]
    holders: Mapping[TracedOp, tuple[Any, ...]] = field(default_factory=dict)
    insertions: Mapping[Port, list[Insertion]] = field(default_factory=dict)
    frozen: Collection[str] = ()
    loose: Collection[str] = ()
    shares_a_batch: bool = True
    takes_one_sample: bool = False
    only_lengths: Mapping[TracedOp, int] = field(default_factory=dict)
    keeps_frozen: bool = True
    clips: bool = True


def _declared_results(
    ports: Collection[Port], batch: ir.dims.Dim
) -> list[tuple[Sequence[Any], str]] | None:
    """Each port's (shape, dtype) as the file has them. None if more than the batch is free."""
    results: list[tuple[Sequence[Any], str]] = []
    for port in ports:
        shape = port.shape
        if not shape or None in shape[1:]:  # An unknown shape, or a scalar's, has no batch axis.
            return None
        results.append(((shape[0] or batch, *shape[1:]), port.dtype))
    return results


class _Lowerer:
    """One attempt at lowering a trace. `values` has what each port so far has become."""

    def __init__(
        self, trace: Trace, dialect: Dialect, options: Options, equal_names: dict[str, str]
    ) -> None:
        self.trace, self.dialect, self.options = trace, dialect, options
        self.graph = IrGraph(equal_names, options.loose)
        self.graph.has_folded_statistics = dialect.has_folded_statistics
        self.values: ChainMap[Port, Any] = ChainMap()  # A subgraph adds a map while it is lowered.
        self.used: set[Port] = set()  # The ports that a step or an output reads.
        self.step_count = 0  # A loop's body counts each time that it is lowered.

    def add_input(self, op: TracedOp) -> None:
        """Adds an input. Each free size is named "batch", or as in the file, or after its place."""
        shape = Port(op).shape
        if shape is None:
            raise KerasFileError(f"it does not say how many axes its input {op.name!r} has.")
        names = op.size_names or [None] * len(shape)
        sizes: list[ir.dims.Dim] = []
        for axis, (size, name) in enumerate(zip(shape, names)):
            if size:  # The file fixes it.
                sizes.append(size)
            elif axis > 0 and op in self.options.only_lengths:
                sizes.append(self.options.only_lengths[op])
            elif axis == 0 and self.options.takes_one_sample:
                sizes.append(1)
            elif axis == 0 and self.options.shares_a_batch:
                sizes.append(self.graph.input_size("batch"))
            else:
                sizes.append(self.graph.input_size(name or f"{op.position}:{axis}"))
        value = self.graph.add_input(op.name.replace("/", "_"), tuple(sizes), op.dtypes[0])
        self.keep(Port(op), value)

    def leaf(self, op: TracedOp) -> IrValue:
        """The value of a variable or a constant. A constant scalar never counts as a weight."""
        weight = op.weight
        is_a_constant_scalar = weight and weight.is_constant and weight.tensor.ndim == 0
        if weight and not is_a_constant_scalar:
            trains = weight.trains and weight.path not in self.options.frozen
            if not self.options.keeps_frozen and not weight.is_constant:
                trains = True
            return self.graph.weight(replace(weight, trains=trains))
        if op.constant:
            return self.graph.constant(op.constant())
        assert weight
        return self.graph.constant(weight.tensor)

    def recorded_layer(
        self, layer: Component, arguments: list[Any], results: Mapping[Port, int]
    ) -> list[IrValue]:
        """Adds a node for a built-in layer that Keras 2 recorded, and returns its outputs.

        Args:
            arguments: The call's `[args, kwargs]`, with a port for each tensor.
            results: For each port that the layer gives, the number of that output.
        """
        ports = list(dict.fromkeys(find_all(Port, arguments)))
        inputs = [self.value_at(port) for port in ports]

        def ask_keras(shapes: list[tuple[int | None, ...]]) -> list[tuple[Sequence[Any], str]]:
            given = {
                port: trial_layer.Described(shape, x.dtype)
                for port, shape, x in zip(ports, shapes, inputs)
            }
            args, kwargs = map_nested(lambda x: given[x] if isinstance(x, Port) else x, arguments)
            outputs = trial_layer.outputs_of(layer, args, kwargs, self.options.custom)
            return [(outputs[number].shape, port.dtype) for port, number in results.items()]

        # Asking Keras builds the layer, so take the file's shapes if they are complete. That is
        # only for a single layer, not a nested model, whose first input has a batch axis.
        described = None
        if layer.is_built_in and not layer.graph and inputs[0].rank > 0:
            described = _declared_results(results, batch=inputs[0].shape[0])
        if described is None:
            described = ir.results_of(ask_keras, inputs)
        attributes = {"layer": layer, "ports": ports, "arguments": arguments}
        numbers = list(results.values())
        node = self.graph.add_node("recorded", inputs, described, numbers=numbers, **attributes)
        return node.outputs

    def with_training_layers(self, port: Port, value: IrValue) -> IrValue:
        """Puts back the layers, such as Dropout, that followed this port only in training."""
        site = self.graph.site
        for layer, holders in self.options.insertions.get(port, ()):
            # Of the nested models that the port lies in, keep those that the layer lay in too.
            around = tuple(region for region in site.holders if region.name in holders)
            self.graph.site = site._replace(holders=around)
            spec = ir.LayerSpec(layer.class_name, layer.settings, name=layer.name)
            # Passes may move a "dropout" past a reshape. Any other such layer must stay in place.
            is_elementwise = layer.class_name == "Dropout" and not layer.settings.get("noise_shape")
            kind = "dropout" if is_elementwise else "augmentation"
            value = ir.layer(kind, spec, [value], value.shape)
        return value

    def keep(self, port: Port, value: Any) -> None:
        """Stores the value of a port, followed by any layers that only acted in training.

        A quantized value is clipped first, if it could leave its range.
        """
        if isinstance(value, np.ndarray):
            value = self.graph.constant(value)
        if isinstance(value, IrValue) and value.depends_on_inputs:
            is_in_a_subgraph = len(self.values.maps) > 1
            if not is_in_a_subgraph:  # A run of the file cannot show a subgraph's tensors.
                value.origin = port
            levels = self.trace.levels.get(port)  # Only a quantized tensor has any.
            if levels and self.options.clips and ranges.could_leave(value, levels):
                value = ir.clip(value, levels.lowest, levels.highest)
            value = self.with_training_layers(port, value)
        self.values[port] = value

    def value_at(self, port: Port) -> Any:
        if port not in self.values:
            place = listed_by_place([port.op])
            raise KerasFileError(f"Keras has no counterpart for output {port.number} of {place}.")
        return self.values[port]

    def results(self, step: Step) -> dict[Port, Any]:
        """The value for each of the step's output ports."""
        if isinstance(step, Replacement):  # A recorded layer, in place of its operations.
            values = self.recorded_layer(step.layer, [step.args, step.kwargs], step.outputs)
            return dict(zip(step.outputs, values))
        if step.weight or step.constant:
            return {Port(step): self.leaf(step)}
        # This can only happen in a subgraph, as all other operations were checked before lowering.
        if step.type not in self.dialect.handlers:
            raise KerasFileError(f"Keras has no counterpart for {listed_by_place([step])}.")
        arguments = [*map(self.value_at, step.inputs)]
        if step.subgraphs:  # A loop or a branch, whose handler takes an `Inner` first.
            used = {number for number in range(len(step.dtypes)) if Port(step, number) in self.used}
            arguments.insert(0, Inner(self.graph, self.call_subgraph, used))
        result = self.dialect.handlers[step.type](step, *arguments)
        outputs = result if isinstance(result, list) else [result]
        return {Port(step, number): value for number, value in enumerate(outputs)}

    def call_subgraph(
        self, subgraph: Subgraph, *arguments: Any, wanted: Collection[int] | None = None
    ) -> list[Any]:
        """Lowers the subgraph for these arguments. An output that is not `wanted` gives None."""
        numbers = range(len(subgraph.outputs))
        ports = {n: subgraph.outputs[n] for n in numbers if wanted is None or n in wanted}
        argument_values = dict(zip(subgraph.arguments, arguments, strict=True))
        outer_values, outer_site = self.values, self.graph.site
        self.values = outer_values.new_child(argument_values)
        try:
            self.add_all(subgraph.ops_for(ports.values()), list(ports.values()), outer_site)
            return [self.value_at(ports[n]) if n in ports else None for n in numbers]
        finally:
            self.values, self.graph.site = outer_values, outer_site

    def add_all(
        self, steps: Sequence[Step], outputs: list[Port], around: Site | None = None
    ) -> None:
        """Lowers the steps in order. In a subgraph, `around` is the site of its loop or branch."""
        self.used.update(outputs, *(step.inputs for step in steps))
        self.step_count += len(steps)
        limits.check(
            self.step_count, limits.TRACED_OPERATIONS, "The number of its unrolled operations"
        )
        for step in steps:
            self.add(step, around)

    def add(self, step: Step, around: Site | None) -> None:
        """Lowers one step, and keeps its results. A failure says where in the file the step is."""
        op = op_of(step)
        if not isinstance(step, Replacement) and op.type == "Placeholder":
            return  # An input, which `add_input` has added already.
        place = f" in {'/'.join(op.scope)!r}" if op.scope else ""
        holders = self.options.holders.get(op, ())
        site = Site(op.position, f"the {op.type}{place}", self.dialect.layer_name(op), holders)
        if around:
            site = site._replace(position=around.position, holders=around.holders)
        try:
            self.graph.site = site
            for port, value in self.results(step).items():
                self.keep(port, value)
        except (*UNTRANSLATABLE, RuntimeError, MissError) as error:
            raise failure_at(site, error) from None


def lower(trace: Trace, steps: Sequence[Step], dialect: Dialect, options: Options) -> IrGraph:
    """Turns the steps of a trace into a graph of our own operations.

    If an operation shows two inputs' sizes to be equal, it starts again with one name for both.
    """
    equal_names: dict[str, str] = {}
    while True:
        lowerer = _Lowerer(trace, dialect, options, equal_names)
        try:
            for op in trace.input_ops:
                lowerer.add_input(op)
            lowerer.add_all(steps, trace.output_ports)
        except EqualSizesError as equal_sizes:
            equal_names[equal_sizes.other] = equal_sizes.kept
            continue
        lowerer.graph.set_outputs([*map(lowerer.value_at, trace.output_ports)])
        lowerer.graph.is_lowered = True
        return lowerer.graph

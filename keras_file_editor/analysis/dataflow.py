"""What a model computes at inference, as one flat list of ops.

Two ways to write one function give the same ops. Nested models are opened, Dropout and the like are
left out, a layer's activation is an op of its own, and channels-first layers become channels-last
ones between transpositions, which cancel wherever two meet.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..model import layer_facts
from ..model.automatic_names import is_automatic
from ..model.checkpoint import Checkpoint
from ..model.graph import Call, Component, Graph, Value, find_all, map_nested, name_in_graph
from ..model.live import LiveModel, live
from ..model.placement import placed_layers, stored_class
from . import op_kinds
from .inference_settings import plain

Axes = tuple[int, ...]
_TENSOR = "<tensor>"
_MASK_ARGUMENTS = ("mask", "query_mask", "value_mask", "key_mask")


@dataclass(eq=False, repr=False)
class Op:
    """One call of a layer or an operation, or one of the model's inputs.

    Attributes:
        name: The layer that it comes from.
        path: Where that layer is in the checkpoint, if it is stored.
        has_weights: Whether the layer holds weights or assets.
        is_part: Whether it is only part of its layer's work, such as the activation.
        number: Its place in the list. An op comes after those that feed it.
    """

    kind: str
    settings: dict[str, Any]
    inputs: list[Port]
    name: str | None = None
    path: str | None = None
    has_weights: bool = False
    is_part: bool = False
    number: int = 0


class Port(NamedTuple):
    """One output of an op, as the next op sees it.

    Attributes:
        axes: A transposition that is yet to be made.
        shape: After that transposition, where the config records it.
        masks: The ops that have attached a mask which is still there.
    """

    op: Op
    output: int = 0
    axes: Axes | None = None
    rank: int | None = None
    shape: tuple[int | None, ...] | None = None
    masks: frozenset[Op] = frozenset()

    def transposed(self, axes: Sequence[int]) -> Port:
        both = tuple(self.axes[axis] if self.axes else axis for axis in axes)
        return self._replace(
            axes=None if both == tuple(range(len(both))) else both,
            rank=len(both),
            shape=self.shape and tuple(self.shape[axis] for axis in axes),
        )

    def untransposed(self) -> Port:
        return self.transposed(np.argsort(self.axes).tolist()) if self.axes else self


class Dataflow(NamedTuple):
    """
    Attributes:
        input_names, output_names: The keys, where the model takes or gives a dict.
        results: {path: what the layer gives}, for the layers that are called once.
    """

    ops: list[Op]
    inputs: list[Op]
    outputs: list[Port]
    input_names: list[str] | None
    output_names: list[str] | None
    results: dict[str, Port]

    @property
    def has_branches(self) -> bool:
        return len(self.outputs) > 1 or any(len({p.op for p in op.inputs}) > 1 for op in self.ops)


class _NoDataflowError(Exception):
    """The config's wiring leads nowhere, or in a circle."""


def _keys(ends: Any) -> list[str] | None:
    is_flat = isinstance(ends, dict) and all(isinstance(end, Value) for end in ends.values())
    return sorted(ends) if is_flat else None


def _is_automatic_mask(mask: Port, masked: Iterable[Port]) -> bool:
    """Whether it is only the mask that Keras attached to the layer's inputs, written out."""
    values = {
        source.inputs[0].op: source.settings.get("mask_value", 0)
        for port in masked
        for source in port.masks
    }
    seen, pending = set(), [mask.op]
    while pending:
        if (op := pending.pop()) in seen:
            continue
        seen.add(op)
        if op.kind == "NotEqual":
            source = op.inputs[0].op
            if source not in values or op.settings.get("argument 1") != values[source]:
                return False
        elif op.kind not in op_kinds.MASK_OPS:
            return False
        elif op.kind not in ("OnesLike", "ZerosLike"):
            pending += [port.op for port in op.inputs]
    return bool(values)


class _Tracer:
    def __init__(self, checkpoint: Checkpoint, model: Component) -> None:
        self.nodes = dict(checkpoint.root.walk())
        # An edit may have moved a layer from where its config puts it.
        now = {n.layer.config_path: p for p, n in self.nodes.items() if n.layer}
        is_live = isinstance(checkpoint, LiveModel)
        self.paths: dict[Component, str | None] = {}
        shared: dict[Any, str] = {}
        for place, (layer, _, _) in placed_layers(model).items():
            path = (place if place in self.nodes else None) if is_live else now.get(place)
            self.paths[layer] = path
            if path is not None:
                shared.setdefault(layer.fields.get("shared_object_id", layer), path)
        for layer, path in self.paths.items():  # A shared layer is stored once.
            self.paths[layer] = path or shared.get(layer.fields.get("shared_object_id", layer))
        self.ops: list[Op] = []
        self.results: dict[str, list[Port]] = {}

    def add(self, op: Op) -> Op:
        op.number = len(self.ops)
        self.ops.append(op)
        return op

    def settled(self, port: Port, name: str | None) -> Port:
        """The port with its pending transposition made."""
        if not port.axes:
            return port
        op = Op("Transpose", {"axes": list(port.axes)}, [port.untransposed()], name, is_part=True)
        return port._replace(op=self.add(op), output=0, axes=None)

    def run(self, graph: Graph, inputs: list[Port], is_training: bool) -> list[Port]:
        """Follow each output back to the inputs. It is a loop, since models can be very deep."""
        given = dict(zip(graph.input_values, inputs))
        made: dict[Call, Callable[[int], Port]] = {}
        waiting: set[Call] = set()

        def port(value: Value) -> Port:
            found = given.get(value) or made[value.producer or Call([])](value.output_number)
            shape = (value.described or {}).get("shape")
            return found._replace(rank=len(shape), shape=tuple(shape)) if shape else found

        pending = graph.output_values[::-1]
        while pending:
            value = pending[-1]
            if value in given or (call := value.producer) in made:
                pending.pop()
            elif call is None:
                raise _NoDataflowError
            elif needed := [v for v in call.inputs if v not in given and v.producer not in made]:
                if call in waiting:
                    raise _NoDataflowError
                waiting.add(call)
                pending += reversed(needed)
            else:
                made[call] = self.call(value.layer, call, port, is_training)
        return [port(value) for value in graph.output_values]

    def arguments(
        self, layer: Component, call: Call, port: Callable[[Value], Port]
    ) -> tuple[list[Port], dict[str, Any]]:
        """The tensors of a call, and its other arguments as settings."""
        named = {f"argument {index}": value for index, value in enumerate(call.args)}
        if stored_class(layer) in layer_facts.ATTENTION:
            named = dict(zip(("query", "value", "key"), call.args))
        named |= {k: v for k, v in call.kwargs.items() if v is not None and v is not False}
        if "value" in named and stored_class(layer) in layer_facts.ATTENTION:
            named["key"] = named.get("key") or named["value"]
        named.pop("training", None)
        masks = {key: named.pop(key) for key in _MASK_ARGUMENTS if key in named}
        tensors = [port(value) for value in find_all(Value, named)]
        for key, mask in masks.items():
            given = [port(value) for value in find_all(Value, mask)]
            if not all(_is_automatic_mask(each, tensors) for each in given):
                named[key] = mask
                tensors += given
        settings = {}
        for key, value in named.items():
            shown = plain(map_nested(lambda i: _TENSOR if isinstance(i, Value) else i, value))
            is_tensors = shown == _TENSOR or (
                isinstance(shown, list) and shown == [_TENSOR] * len(shown)
            )
            if not is_tensors or not key.startswith("argument"):
                settings[key] = shown
        return tensors, settings

    def call(
        self, layer: Component, call: Call, port: Callable[[Value], Port], is_training: bool
    ) -> Callable[[int], Port]:
        """Add the ops of one call. The result gives its outputs by number."""
        inputs, arguments = self.arguments(layer, call, port)
        is_training = is_training or call.kwargs.get("training") is True
        path = self.paths.get(layer)
        if layer.graph and not arguments and len(layer.graph.input_values) == len(inputs):
            return self.run(layer.graph, inputs, is_training).__getitem__
        kind, settings = op_kinds.form_of(layer)
        settings = settings | arguments | ({"training": True} if is_training else {})
        if layer.is_operation and any(each.masks for each in inputs):
            settings["drops the mask"] = True
        if not inputs:
            raise _NoDataflowError
        node = self.nodes.get(path) if path else None
        if node and not inputs[0].shape and (shape := live(node).input_shape):
            inputs[0] = inputs[0]._replace(rank=len(shape), shape=shape)
        has_weights = bool(node and (node.holds_data() or kind in layer_facts.LOOKUPS))
        if not has_weights and kind != "Cast":
            settings.pop("dtype", None)
        activation = settings.pop("activation", None) if _has_plain_activation(kind) else None
        name = name_in_graph(layer)
        result = self.apply(Op(kind, settings, inputs, name, path, has_weights))
        if layer.is_operation:
            result = result._replace(masks=frozenset())
        if activation:
            form = op_kinds.activation_form(activation)
            result = self.apply(Op(*form, [result], name, path, is_part=True))
        if path:
            self.results.setdefault(path, []).append(result)
        return lambda number: result._replace(output=result.output + number)

    def apply(self, op: Op) -> Port:
        """Add an op, unless it does nothing. Transpositions pass through it where they can."""
        kind, settings, first = op.kind, op.settings, op.inputs[0]
        if kind == "Identity" or (op_kinds.is_inactive(kind) and not settings.get("training")):
            return first
        if op_kinds.only_restates((kind, settings), (first.op.kind, first.op.settings)):
            return first
        if kind == "Transpose" and first.rank and "drops the mask" not in settings:
            axes = [axis % first.rank for axis in settings.get("axes", ())]
            if axes[:1] == [0] and sorted(axes) == list(range(first.rank)):
                return first.transposed(axes)._replace(masks=frozenset())
        rank = op_kinds.output_rank(kind, settings, first.rank)
        pending: Axes | None = None
        if settings.get("data_format") == "channels_first" and first.rank and "LSTM" not in kind:
            del settings["data_format"]
            first = op.inputs[0] = first.transposed([0, *range(2, first.rank), 1])
            pending = (0, rank - 1, *range(1, rank - 1)) if rank and rank > 2 else None
        is_along_axis = kind in op_kinds.ALONG_AXIS and isinstance(settings.get("axis"), int)
        agree = len({each.axes for each in op.inputs}) == 1
        if agree and (is_along_axis or op_kinds.is_elementwise(kind, settings)):
            op.inputs, pending = [each.untransposed() for each in op.inputs], first.axes
            if is_along_axis and first.axes:
                settings["axis"] = first.axes[settings["axis"]]
        elif kind != "Flatten":  # It keeps the order in which it reads the axes.
            op.inputs = [self.settled(each, op.name) for each in op.inputs]
        if first.rank and "axis" in settings:
            settings["axis"] = _from_the_end(settings["axis"], first.rank)
        masks = frozenset().union(*(each.masks for each in op.inputs))
        if kind == "Masking" or settings.get("mask_zero"):
            masks = frozenset([op])
        return Port(
            self.add(op),
            0,
            pending,
            rank,
            None,
            frozenset() if op_kinds.drops_mask(kind) else masks,
        )


def _has_plain_activation(kind: str) -> bool:
    facts = layer_facts.of(kind)
    return facts.gates == ("activation",) and "recurrent_kernel" not in facts.roles


def _from_the_end(axis: Any, rank: int) -> Any:
    if isinstance(axis, list):
        return [_from_the_end(each, rank) for each in axis]
    return axis - rank if isinstance(axis, int) and axis >= 0 else axis


def dataflow(checkpoint: Checkpoint, model: Component | None) -> Dataflow | None:
    """None where the config holds no graph, as for a subclassed model, or one that cannot run."""
    if model is None or model.graph is None:
        return None
    tracer, inputs = _Tracer(checkpoint, model), []
    for value in model.graph.input_values:
        shape = value.layer.settings.get("batch_shape")
        op = tracer.add(Op("Input", {"shape": shape}, [], value.layer.name))
        inputs.append(Port(op, rank=len(shape) if isinstance(shape, list) else None))
    try:
        outputs = [tracer.settled(port, None) for port in tracer.run(model.graph, inputs, False)]
    except (_NoDataflowError, IndexError, KeyError, TypeError):  # An edit can put anything there.
        return None
    used = {port.op for port in (*inputs, *outputs)}
    for op in reversed(tracer.ops):  # What only made an automatic mask is not used.
        if op in used:
            used.update(port.op for port in op.inputs)
    return Dataflow(
        [op for op in tracer.ops if op in used],
        [port.op for port in inputs],
        outputs,
        _keys(model.graph.inputs),
        _keys(model.graph.outputs),
        {path: ports[0] for path, ports in tracer.results.items() if len(ports) == 1},
    )


def pair_inputs(saved: Dataflow, wanted: Dataflow) -> tuple[dict[Op, Op], bool]:
    """{saved input: the model's}, and whether more than their position says so."""

    def chosen_names(flow: Dataflow) -> list[Any]:
        given = [op.name or "input" for op in flow.inputs]
        return flow.input_names or [None if is_automatic(n, "InputLayer") else n for n in given]

    def shapes(flow: Dataflow) -> list[Any]:
        return [str(op.settings["shape"]) for op in flow.inputs]

    for labels in chosen_names, shapes:
        first, second = (dict(zip(labels(flow), flow.inputs)) for flow in (saved, wanted))
        are_distinct = len(first) == len(saved.inputs) and len(second) == len(wanted.inputs)
        if are_distinct and (first.keys() <= second.keys() or second.keys() <= first.keys()):
            return {op: second[label] for label, op in first.items() if label in second}, True
    return dict(zip(saved.inputs, wanted.inputs)), len(saved.inputs) == len(wanted.inputs) == 1

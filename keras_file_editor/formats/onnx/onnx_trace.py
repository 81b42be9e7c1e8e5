"""The trace of an ONNX model. Its operations keep ONNX's names, and are lowered from those."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...base import limits
from ...base.errors import KerasFileError
from ...model.trace import (
    Levels,
    Port,
    Shape,
    Subgraph,
    Trace,
    TracedOp,
    TracedWeight,
    one_or_list,
    upstream,
)
from ...tensors import recipes
from ...tensors.tensor import dtype_name, is_float
from .. import exported
from .onnx_model import OnnxModel, attributes_of, declared_type, type_of
from .onnx_names import module_of
from .onnx_run import OnnxRunner
from .onnx_subgraphs import names_read_by, outer_names, subgraphs_of
from .onnx_tensors import dtype_of

OLDEST_OPSET = 7
_GIVE_WHOLE_NUMBERS = (
    *("QuantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"),
    *("QLinearConv", "QLinearMatMul"),
)
_UNROUNDED = (
    "The graph rounds its activations anew for each batch. The model does not, so it was compared "
    "with the graph without that rounding."
)


def _levels(op: TracedOp) -> Levels | None:
    """For a `DequantizeLinear` of activations, the values that it can give."""
    x, scale, *zero = (port.op for port in op.inputs)
    if x.constant or not scale.constant or scale.constant().size != 1:
        return None
    zero_point = zero[0].constant() if zero and zero[0].constant else np.uint8(0)
    if zero_point.dtype.kind not in "iu":
        return None
    step, whole = scale.constant().item(), np.iinfo(zero_point.dtype)
    return Levels(step, *((limit - zero_point.item()) * step for limit in (whole.min, whole.max)))


def _copy_of_a_constant(op: TracedOp, name: str) -> TracedOp:
    assert op.weight
    return replace(op, name=name, weight=replace(op.weight, path=name))


class _Reader:
    def __init__(self, model: OnnxModel, paths: Mapping[str, str]) -> None:
        self.model, self.paths, self.positions = model, paths, itertools.count()
        self.ports = {"": Port(TracedOp("", "Absent"))}  # An optional input that is left out.
        # PyTorch keeps what it trains as initializers. Other exporters have nothing but constants.
        self.constants_train = not any(
            is_float(model.constants[name].dtype) for name in model.initializers
        )

    def add_input(self, info: Any) -> TracedOp:
        shape, dtype = declared_type(info)
        if dtype in ("sequence", "map", "optional", "sparse_tensor", "unknown"):
            raise KerasFileError(f"its input {info.name!r} is no tensor, but of the kind {dtype}.")
        op = TracedOp(info.name, "Placeholder", dtypes=[dtype], position=next(self.positions))
        if shape is not None:
            op.shapes = [tuple(size if isinstance(size, int) else None for size in shape)]
            op.size_names = [size if isinstance(size, str) else None for size in shape]
        self.ports[info.name] = Port(op)
        return op

    def port(self, name: str) -> Port:
        """The port of a tensor. A constant gets its operation when it is first read."""
        if name in self.ports:
            return self.ports[name]
        if name not in self.model.constants:
            raise KerasFileError(
                f"its graph reads {name!r}, which nothing makes, so it is damaged."
            )
        tensor = self.model.constants[name]
        op = TracedOp(name, "Constant", dtypes=[dtype_name(tensor.dtype)], shapes=[tensor.shape])
        op.position, op.constant = next(self.positions), functools.partial(np.asarray, tensor)
        is_quantized = tensor.dtype.name in ("int8", "uint8") and tensor.ndim > 1
        if name in self.paths and (is_float(tensor.dtype) or is_quantized):
            path, trains = self.paths[name], self.constants_train or name in self.model.initializers
            op.weight = TracedWeight(path, recipes.Saved(path), tensor, trains, is_constant=True)
        self.ports[name] = Port(op)
        return self.ports[name]

    def shape_of(self, name: str) -> Shape | None:
        shape = declared_type(self.model.inferred[name])[0] if name in self.model.inferred else None
        return None if shape is None else tuple(n if isinstance(n, int) else None for n in shape)

    def subgraph(self, graph: Any, outer: list[str]) -> Subgraph:
        """It takes its own inputs, and then the outer tensors."""
        around = self.ports
        self.ports = {**around}
        arguments = [
            Port(TracedOp(name, "Placeholder", dtypes=["unknown"]))
            for name in (*(each.name for each in graph.input), *outer)
        ]
        self.ports |= {port.op.name: port for port in arguments}
        ends = [each.name for each in graph.output]
        used_names = {*ends, *(name for node in graph.node for name in names_read_by(node))}
        for node in graph.node:
            self.add_node(node, used_names)
        outputs, self.ports = [*map(self.port, ends)], around
        return Subgraph(arguments, outputs)

    def _stands_for_an_equal_parameter(self, op: TracedOp) -> bool:
        """PyTorch stores parameters with equal values once, and makes the others with an Identity.

        They are still parameters of their own. One that is really tied has only one name.
        """
        is_from_pytorch = self.model.proto.producer_name == "pytorch"
        source = op.inputs[0].op if op.type == "Identity" and is_from_pytorch else None
        return bool(source and source.weight and source.name in self.model.initializers)

    def add_node(self, node: Any, used_names: set[str]) -> TracedOp:
        """`used_names` are the tensors that a node takes, or that the graph gives."""
        attributes = attributes_of(node) | {"opset": self.model.opset}
        attributes["used_outputs"] = [n for n, name in enumerate(node.output) if name in used_names]
        dtype = dtype_name(dtype_of(attributes["to"])) if type_of(node) == "Cast" else "unknown"
        module = module_of(node, self.model.initializers)
        op = TracedOp(
            f"{module}/{node.op_type}" if module else node.op_type,
            type_of(node),
            [*map(self.port, names_read_by(node))],
            attributes,
            dtypes=[dtype] * len(node.output),
            shapes=[self.shape_of(name) for name in node.output],
            position=next(self.positions),
            definition=node,
            output_names=list(node.output),
        )
        if self._stands_for_an_equal_parameter(op):
            op = _copy_of_a_constant(op.inputs[0].op, node.output[0])
        if graphs := subgraphs_of(node):
            outer = outer_names(node)
            subgraphs = {key: self.subgraph(graph, outer) for key, graph in graphs.items()}
            op.subgraphs = lambda: subgraphs
        self.ports |= {name: Port(op, number) for number, name in enumerate(node.output) if name}
        return op


def _use_shared_cells_alike(ops: list[TracedOp]) -> None:
    """Make all calls with the same recurrent weights give every output that any of them needs.

    `return_sequences` and `return_state` are settings of a Keras layer, and not of a call. If two
    calls differed in those, each would get a layer, and the weights would no longer be shared.
    """
    by_weights: dict[object, list[TracedOp]] = {}
    for op in (op for op in ops if op.type in ("LSTM", "GRU", "RNN")):
        # Inputs 1 and 2 of these operators are the kernel and the recurrent kernel.
        kernels = frozenset(source.name for source in upstream(op.inputs[1:3]) if source.weight)
        by_weights.setdefault(kernels or op, []).append(op)
    for calls in by_weights.values():
        used = sorted({number for op in calls for number in op.attributes["used_outputs"]})
        for op in calls:
            op.attributes = {**op.attributes, "used_outputs": used}


def read(model: OnnxModel, paths: Mapping[str, str]) -> Trace:
    """`paths` has the path of each weight, by its name."""
    if 0 < model.opset < OLDEST_OPSET:
        raise KerasFileError(
            f"it has opset {model.opset}, and the oldest that we read is {OLDEST_OPSET}. "
            "`onnx.version_converter.convert_version(model, 13)` upgrades most such models."
        )
    if not model.inputs:
        raise KerasFileError("its graph has no input.")
    with exported.parsing("ONNX"):
        for info in model.inferred.values():
            limits.check_tensor(declared_type(info)[0] or ())
        reader, ends = _Reader(model, paths), [each.name for each in model.proto.graph.output]
        inputs = [*map(reader.add_input, model.inputs)]
        nodes = sorted(model.nodes_for(ends), key=lambda node: model.producers[max(node.output)])
        used_names = {*ends, *(name for node in nodes for name in names_read_by(node) if name)}
        ops = [reader.add_node(node, used_names) for node in nodes]
        _use_shared_cells_alike(ops)
        levels = {Port(op): _levels(op) for op in ops if op.type == "DequantizeLinear"}
        outputs = [*map(reader.port, ends)]
    if any(port.op.type in _GIVE_WHOLE_NUMBERS for port in outputs):
        raise KerasFileError(
            "it gives quantized whole numbers, and a rebuilt model computes with floats."
        )
    names = {port: name for name, port in reader.ports.items()}
    types = {op.type for op in ops}
    return Trace(
        one_or_list(inputs),
        one_or_list(outputs),
        functools.partial(OnnxRunner, model, names),
        notes=[_UNROUNDED] if "DynamicQuantizeLinear" in types else [],
        levels={port: found for port, found in levels.items() if found},
        has_quantized_weights=not types.isdisjoint(["DequantizeLinear", *_GIVE_WHOLE_NUMBERS]),
        dialect="onnx",
        output_names=ends,
    )

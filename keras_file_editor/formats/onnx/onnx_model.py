"""An ONNX model, as its graph and, apart from that, its constants."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from ...base import limits
from ...base.errors import KerasFileError
from ...base.ordering import inputs_first
from ...model.addressing import suggest
from ...model.export import Operator, OperatorGraph
from ...model.selection import BadSelectionError, Selection, constant_for
from ...tensors.tensor import ArrayTensor, Tensor, dtype_name, is_float
from .. import exported
from ..interface import Probe
from .onnx_subgraphs import all_nodes, names_read_by, rename_if_taken, subgraphs_of
from .onnx_tensors import TensorReader, dtype_of

_LARGEST_INLINE = 64  # A constant of more elements is declared as an input, and fed to a run.
# ONNX defines these by other operators, in which the patterns then find the layers.
_COMPOSITES = (
    *("Attention", "CenterCropPad", "GeGLU", "MeanVarianceNormalization", "RotaryEmbedding"),
    *("Shrink", "SwiGLU"),
)
DeclaredShape = tuple[int | str | None, ...]


def is_standard(node: Any) -> bool:
    return node.domain in ("", "ai.onnx")


def type_of(node: Any) -> str:
    return node.op_type if is_standard(node) else f"{node.domain}.{node.op_type}"


def declared_type(info: Any) -> tuple[DeclaredShape | None, str]:
    """(shape, dtype). A free size is its name, or None."""
    if not info.type.HasField("tensor_type") or not info.type.tensor_type.elem_type:
        return None, (info.type.WhichOneof("value") or "unknown").removesuffix("_type")
    declared = info.type.tensor_type
    sizes = (d.dim_value if d.dim_value > 0 else d.dim_param or None for d in declared.shape.dim)
    shape = tuple(sizes) if declared.HasField("shape") else None
    return shape, dtype_name(dtype_of(declared.elem_type))


def attributes_of(node: Any) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(plain, value)]
        if isinstance(value, onnx.TensorProto) and not value.external_data:
            return onnx.numpy_helper.to_array(value)
        if isinstance(value, onnx.GraphProto):
            return f"a graph of {len(value.node)} nodes"
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {each.name: plain(onnx.helper.get_attribute_value(each)) for each in node.attribute}


def _constant_of(node: Any, reader: TensorReader) -> Tensor:
    (attribute,) = node.attribute
    if attribute.name == "value":
        return reader.tensor(attribute.t)
    if attribute.name == "sparse_value":
        raise KerasFileError(f"{node.output[0]!r} is a sparse tensor, which we do not read.")
    values = np.asarray(onnx.helper.get_attribute_value(attribute))
    return ArrayTensor(values.astype("float32") if values.dtype.kind == "f" else values)


def _written_out_size(nodes: Any, functions: Mapping[Any, Any], sizes: dict[Any, int]) -> int:
    """The number of nodes, with each call of a function written out."""
    total = 0
    for node in nodes:
        key = node.domain, node.op_type
        if key in functions and key not in sizes:
            sizes[key] = limits.TRACED_OPERATIONS + 1  # This stays if the function calls itself.
            sizes[key] = _written_out_size(functions[key].node, functions, sizes)
        total += sizes.get(key, 1)
        total += sum(
            _written_out_size(g.node, functions, sizes) for g in subgraphs_of(node).values()
        )
    return total


def _declared(name: str, tensor: Tensor) -> Any:
    dtype = onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype)
    return onnx.helper.make_tensor_value_info(name, dtype, tensor.shape)


def _with_composites_written_out(model: Any, initializers: Mapping[str, Tensor]) -> Any:
    """Their definitions depend on the types of their inputs."""
    found = {("", node.op_type) for node in model.graph.node if type_of(node) in _COMPOSITES}
    if not found:
        return model
    listed = {each.name for each in model.graph.input}
    model.graph.input.extend(
        _declared(*item) for item in initializers.items() if item[0] not in listed
    )
    typed = onnx.shape_inference.infer_shapes(model)
    return onnx.inliner.inline_selected_functions(typed, list(found), inline_schema_functions=True)


def _take_out_inner_constants(
    nodes: list[Any], reader: TensorReader, constants: dict[str, Tensor]
) -> set[str]:
    """Moves the constants of all subgraphs to `constants`. Returns the initializers' names."""
    everything, initializers = list(all_nodes(nodes)), set()
    taken = {
        *constants,
        *(name for node in everything if type_of(node) != "Constant" for name in node.output),
    }
    for graph in (graph for node in everything for graph in subgraphs_of(node).values()):
        results = {each.name for each in graph.output}
        stored = {each.name: reader.tensor(each) for each in graph.initializer}
        held = {
            n.output[0]: _constant_of(n, reader) for n in graph.node if type_of(n) == "Constant"
        }
        for name, tensor in (stored | held).items():
            new = rename_if_taken(graph, name, taken | results)
            taken.add(new)
            constants[new] = tensor
            initializers |= {new} if name in stored else set()
            if name in results:  # A subgraph's output has to be made inside it.
                graph.node.append(onnx.helper.make_node("Identity", [new], [name]))
        graph.ClearField("initializer")
        for number in reversed(
            [n for n, node in enumerate(graph.node) if type_of(node) == "Constant"]
        ):
            del graph.node[number]
    return initializers


@dataclass(eq=False)
class OnnxModel:
    """
    Attributes:
        proto: The model without its initializers and its `Constant` nodes.
        constants: Those, by name.
        initializers: The names of the constants that the file has as its weights.
    """

    proto: Any
    constants: Mapping[str, Tensor]
    initializers: frozenset[str]

    @classmethod
    def read(cls, probe: Probe) -> OnnxModel:
        data = probe.window.read(0, probe.window.size)
        whole, reader = onnx.load_model_from_string(data), TensorReader(probe, data)
        if not whole.graph.output or not whole.opset_import:
            raise KerasFileError(
                "It starts as an ONNX model but lacks its outputs or its opsets, so it is "
                "truncated or not a format we read."
            )
        functions = {(each.domain, each.name): each for each in whole.functions}
        count = _written_out_size(whole.graph.node, functions, {})
        limits.check(count, limits.TRACED_OPERATIONS, "The number of its operators")
        constants = {each.name: reader.tensor(each) for each in whole.graph.initializer}
        initializers = frozenset(constants)
        whole.graph.ClearField("initializer")
        if functions:
            whole = onnx.inliner.inline_local_functions(whole)
        whole = _with_composites_written_out(whole, constants)
        nodes = []
        for node in whole.graph.node:
            if type_of(node) == "Constant":
                constants[node.output[0]] = _constant_of(node, reader)
            else:
                nodes.append(node)
        initializers |= _take_out_inner_constants(nodes, reader, constants)
        # A new message, since the parsed one keeps its memory for as long as any part of it lives.
        graph = onnx.helper.make_graph(nodes, "graph", whole.graph.input, whole.graph.output)
        proto = onnx.ModelProto(
            ir_version=whole.ir_version,
            producer_name=whole.producer_name,
            producer_version=whole.producer_version,
            opset_import=whole.opset_import,
            graph=graph,
        )
        return cls(proto, constants, initializers)

    @property
    def opset(self) -> int:
        return max(
            (each.version for each in self.proto.opset_import if is_standard(each)), default=0
        )

    @property
    def inputs(self) -> list[Any]:
        """Older files also list their weights as inputs."""
        return [each for each in self.proto.graph.input if each.name not in self.constants]

    @property
    def weights(self) -> dict[str, Tensor]:
        """The constants that are listed as weights. Small ones such as axes and shapes are not."""
        return {
            name: tensor
            for name, tensor in self.constants.items()
            if name in self.initializers
            or tensor.size > _LARGEST_INLINE
            or (is_float(tensor.dtype) and tensor.ndim)
        }

    @functools.cached_property
    def producers(self) -> dict[str, int]:
        """The number of the node that makes each tensor."""
        nodes = enumerate(self.proto.graph.node)
        return {name: number for number, node in nodes for name in node.output if name}

    def nodes_for(self, outputs: Sequence[str], given: Sequence[str] = ()) -> list[Any]:
        """The nodes that these tensors depend on, up to those that are given."""
        nodes, known = self.proto.graph.node, set(given)

        def numbers(names: Any) -> list[int]:
            return [self.producers[n] for n in names if n in self.producers and n not in known]

        needed = inputs_first(
            numbers(outputs), lambda number: numbers(names_read_by(nodes[number])), int
        )
        return [nodes[number] for number in needed]

    def runnable(
        self, nodes: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[str]
    ) -> tuple[Any, dict[str, Tensor]]:
        """(a model of these nodes, the large constants that it takes as further inputs)"""
        read = {*outputs, *(name for node in nodes for name in names_read_by(node))}
        used = {name: tensor for name, tensor in self.constants.items() if name in read}
        fed = {
            name: tensor
            for name, tensor in used.items()
            if tensor.size > _LARGEST_INLINE and tensor.dtype.kind in "fiub"
        }
        declared = [_declared(name, tensor) for name, tensor in fed.items()]
        inline = [
            onnx.numpy_helper.from_array(np.asarray(tensor), name)
            for name, tensor in used.items()
            if name not in fed
        ]
        results = [*map(onnx.helper.make_empty_tensor_value_info, dict.fromkeys(outputs))]
        graph = onnx.helper.make_graph(nodes, "graph", [*inputs, *declared], results, inline)
        opsets = [onnx.helper.make_opsetid("", self.opset)]
        return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), fed

    @functools.cached_property
    def inferred(self) -> dict[str, Any]:
        """What ONNX's own inference knows of each tensor."""
        model, _ = self.runnable(self.proto.graph.node, self.inputs, [])
        model.opset_import.extend(each for each in self.proto.opset_import if not is_standard(each))
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        return {
            each.name: each for each in (*self.proto.graph.output, *graph.input, *graph.value_info)
        }

    def operators(self) -> OperatorGraph:
        with exported.parsing("ONNX"):
            tensors = {
                name: dict(zip(("shape", "dtype"), declared_type(info)))
                for name, info in self.inferred.items()
            }
            for name, tensor in self.constants.items():
                tensors[name] = {"shape": tensor.shape, "dtype": dtype_name(tensor.dtype)}
            operators = [
                Operator(
                    node.name or node.output[0],
                    type_of(node),
                    [name or "(left out)" for name in names_read_by(node)],
                    [*filter(None, node.output)],
                    attributes_of(node),
                )
                for node in self.proto.graph.node
            ]

        def whole() -> dict[str, Any]:
            values = {name: np.asarray(tensor) for name, tensor in self.constants.items()}
            return exported.message_as_dict(self.proto) | {"constants": values}

        return OperatorGraph(operators, tensors, whole)

    def tensors_named(self, name: str) -> list[str]:
        """A tensor by its own name, or the outputs of a node."""
        if name in self.producers or any(each.name == name for each in self.inputs):
            return [name]
        for node in self.proto.graph.node:
            if node.name == name:
                return [*filter(None, node.output)]
        advice = suggest(name, self.producers, "ls()")
        raise BadSelectionError(f"its graph has no tensor and no node {name!r}. {advice}")

    def selected(self, selection: Selection) -> OnnxModel:
        bound, inputs = {}, {each.name: each for each in self.inputs}
        for name, value in selection.bound.items():
            if name not in inputs:
                raise BadSelectionError(f"it has no input {name!r}. {suggest(name, inputs)}")
            shape, dtype = declared_type(inputs[name])
            sizes = None if shape is None else [n if isinstance(n, int) else None for n in shape]
            bound[name] = ArrayTensor(constant_for(name, value, sizes, dtype))
        model = (
            OnnxModel(self.proto, {**self.constants, **bound}, self.initializers) if bound else self
        )
        is_cut = selection.inputs or selection.outputs
        return model._between(selection.inputs, selection.outputs) if is_cut else model

    def _between(self, inputs: Sequence[str], outputs: Sequence[str]) -> OnnxModel:
        """The part that gives `outputs` from `inputs`, and from its own inputs where it must."""
        starts = [tensor for name in inputs for tensor in self.tensors_named(name)]
        ends = [tensor for name in outputs for tensor in self.tensors_named(name)]
        ends = ends or [each.name for each in self.proto.graph.output]
        for name in starts:
            if name not in self.inferred or declared_type(self.inferred[name])[0] is None:
                raise BadSelectionError(
                    f"the file does not say what shape {name!r} has, so it cannot be an input."
                )
        nodes = self.nodes_for(ends, starts)
        read = {*ends, *(name for node in nodes for name in names_read_by(node))} - {*starts}
        taken = [self.inferred[name] for name in starts]
        taken += [each for each in self.inputs if each.name in read]
        unknown = onnx.helper.make_empty_tensor_value_info
        given = [self.inferred.get(name) or unknown(name) for name in ends]
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        proto.graph.CopyFrom(onnx.helper.make_graph(nodes, "graph", taken, given))
        return OnnxModel(proto, self.constants, self.initializers)

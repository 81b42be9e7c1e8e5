"""Frozen TensorFlow graphs, binary or text. Their constants are the weights."""

from __future__ import annotations

import functools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from ...base import limits
from ...base.errors import KerasFileError
from ...model.checkpoint import Checkpoint, Weight
from ...model.export import Export, Operator, OperatorGraph
from ...model.provenance import Layout
from ...model.selection import Selection
from ...model.trace import Trace, TracedWeight
from ...storage.windows import StoredTensor, Window
from ...tensors import recipes
from ...tensors.tensor import ComputedTensor, Tensor, as_dtype, is_float
from .. import detect, exported
from ..exported import import_tensorflow
from ..interface import Format, Probe
from . import graphdef_run, graphdef_trace
from .graphdef_run import tensor_name


def _shape(proto: Any) -> tuple[int | None, ...] | None:
    return None if proto.unknown_rank else tuple(d.size if d.size >= 0 else None for d in proto.dim)


def _attribute(tf: Any, value: Any) -> Any:
    match value.WhichOneof("value"):
        case "s":
            return value.s.decode(errors="replace")
        case "type":
            return tf.as_dtype(value.type).name
        case "shape":
            return _shape(value.shape)
        case "tensor":
            return (
                f"{tf.as_dtype(value.tensor.dtype).name} tensor {_shape(value.tensor.tensor_shape)}"
            )
        case "i" | "f" | "b" as kind:
            return getattr(value, kind)
        case "list" if value.list.i:
            return list(value.list.i)
    return exported.message_as_dict(value)


def _graph(tf: Any, graph: Any) -> OperatorGraph:
    read: dict[str, set[str]] = {}
    for name in (tensor_name(reference) for node in graph.node for reference in node.input):
        read.setdefault(name.rpartition(":")[0], set()).add(name)
    operators, tensors = [], {}
    for node in graph.node:
        attributes = {key: _attribute(tf, node.attr[key]) for key in sorted(node.attr)}
        outputs = sorted({f"{node.name}:0", *read.get(node.name, ())}) if node.op != "NoOp" else []
        operators.append(
            Operator(node.name, node.op, [*map(tensor_name, node.input)], outputs, attributes)
        )
        if node.op in ("Const", "Placeholder"):
            shape = (
                _shape(node.attr["value"].tensor.tensor_shape)
                if node.op == "Const"
                else attributes.get("shape")
            )
            tensors[outputs[0]] = {"shape": shape, "dtype": attributes.get("dtype")}

    def whole() -> dict[str, Any]:
        found = exported.message_as_dict(graph)
        for node, shown in zip(graph.node, found["node"]):
            shown.update(
                {"_value": tf.make_ndarray(node.attr["value"].tensor)} if node.op == "Const" else {}
            )
        return found

    return OperatorGraph(operators, tensors, whole)


def _take_out_weights(tf: Any, graph: Any, places: exported.Places) -> dict[str, int]:
    """Removes the large weights from the parsed graph, so that they take no memory.

    Returns where each lies in the file, by its node's name.
    """
    offsets = {}
    for node in (node for node in graph.node if node.op == "Const"):
        proto = node.attr["value"].tensor
        content, dtype = proto.tensor_content, tf.as_dtype(proto.dtype)
        size = math.prod(dim.size for dim in proto.tensor_shape.dim) * dtype.size
        if dtype.is_floating and len(content) == size > exported.MOST_BYTES_IN_MEMORY:
            offsets[node.name] = places.of(content)
            proto.ClearField("tensor_content")
    return offsets


def read(window: Window, is_text: bool) -> Checkpoint:
    tf = import_tensorflow("It is a TensorFlow graph. Reading it")
    from google.protobuf import text_format

    def values(proto: Any) -> Any:
        with exported.parsing("a GraphDef"):
            return tf.make_ndarray(proto)

    def parsed(data: bytes) -> Any:
        if is_text:
            return text_format.Parse(
                data.decode(json.detect_encoding(data)), tf.compat.v1.GraphDef()
            )
        return tf.compat.v1.GraphDef.FromString(data)

    def with_all_weights() -> Any:
        return parsed(window.read(0, window.size))

    data, weights = window.read(0, window.size), {}
    with exported.parsing("a GraphDef"):
        graph, places = parsed(data), exported.Places(data)
        offsets = {} if is_text else _take_out_weights(tf, graph, places)
        if offsets:  # A parsed message keeps its memory for as long as any part of it lives.
            graph = parsed(graph.SerializeToString())
        if not graph.node or not all(node.op for node in graph.node):
            raise KerasFileError(
                "It parses as a GraphDef without nodes, so it is not a format we read."
            )
        for node in (node for node in graph.node if node.op == "Const"):
            proto = node.attr["value"].tensor
            kind, shape = tf.as_dtype(proto.dtype), tuple(d.size for d in proto.tensor_shape.dim)
            dtype = as_dtype("string" if kind == tf.string else kind.as_numpy_dtype)
            dtype = dtype[0] if dtype.names else dtype  # A quantized type wraps a plain one.
            limits.check_expansion(
                abs(math.prod(shape)) * dtype.itemsize, window.size, repr(node.name)
            )
            tensor: Tensor = ComputedTensor(shape, dtype, functools.partial(values, proto))
            if node.name in offsets:
                tensor = StoredTensor(shape, dtype, window, offsets[node.name])
            weights[node.name] = Weight(tensor)
    return checkpoint_of(graph, weights, with_all_weights)


def _facts(graph: Any) -> dict[str, str]:
    tf = import_tensorflow("Reading a TensorFlow graph")
    inputs = (n for n in graph.node if n.op == "Placeholder")
    counts = Counter(node.op for node in graph.node)
    return {
        "Graph": f"{len(graph.node)} nodes, producer {graph.versions.producer}",
        "Inputs": "; ".join(
            f"{n.name} {_shape(n.attr['shape'].shape) if 'shape' in n.attr else None} "
            f"{tf.as_dtype(n.attr['dtype'].type).name}"
            for n in inputs
        ),
        "Operators": ", ".join(f"{op} {count}" for op, count in counts.items()),
    }


def export_of(graph: Any, with_all_weights: Callable[[], Any]) -> Export:
    """What `summary`, `ls` and `graph` show of a graph, and what `snap` runs."""
    tf = import_tensorflow("Reading a TensorFlow graph")

    def run(node: str, feed: Any) -> dict[str, Any]:
        return graphdef_run.run(with_all_weights(), node, feed)

    with exported.parsing("a GraphDef"):
        return Export(
            _facts(graph), functools.cache(lambda: _graph(tf, with_all_weights())), run=run
        )


def checkpoint_of(
    graph: Any,
    weights: Mapping[str, Weight],
    with_all_weights: Callable[[], Any],
    outputs: Mapping[str, str] = {},
) -> Checkpoint:
    """`weights` has the value of each `Const` node, which a large `graph` may lack."""
    root = exported.tree_of(weights)
    paths = exported.paths_in(root)
    traced = {
        name: TracedWeight(
            paths[id(each)], recipes.Saved(paths[id(each)]), each.tensor, is_constant=True
        )
        for name, each in weights.items()
        if is_float(each.tensor.dtype) and each.tensor.ndim
    }

    def read_trace(signature: str | None, selection: Selection) -> Trace:
        return graphdef_trace.read(graph, traced, selection, outputs)

    return Checkpoint(root, export=export_of(graph, with_all_weights).traced_by(read_trace))


def _is_text(probe: Probe) -> bool:
    start = r"(\s*#.*\n)*\s*(node|versions|library)\s*:?\s*[{<]"
    return bool(re.match(start, detect.text_of(probe.head)))


def _recognises(probe: Probe) -> bool:
    """A binary one starts with a node and its name."""
    return _is_text(probe) or bool(
        re.match(rb"\x0a" + detect.PROTOBUF_LENGTH + rb"\x0a", probe.head)
    )


FORMAT = Format(
    "graphdef",
    "TensorFlow GraphDef",
    _recognises,
    read=lambda probe: read(probe.window, _is_text(probe)),
    layout=Layout.EXPORT,
)

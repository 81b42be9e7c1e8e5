"""TensorFlow.js graph models: a GraphDef as JSON, whose constants lie in shards beside it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...model.checkpoint import Checkpoint
from ...model.provenance import Layout
from ...tensors.tensor import is_float
from .. import exported
from ..interface import Format, Probe
from ..tfjs_shards import weights_of

_FUSED = {
    "_FusedConv2D": "Conv2D",
    "_FusedMatMul": "MatMul",
    "FusedDepthwiseConv2dNative": "DepthwiseConv2dNative",
}
_OF_THE_PRODUCT = (
    *("T", "strides", "padding", "explicit_paddings", "data_format", "dilations"),
    *("transpose_a", "transpose_b"),
)


def _plain_nodes(node: Any) -> Iterator[Any]:
    """TensorFlow's own operations for one of the converter's. The last gets the node's name."""
    made: list[Any] = []

    def add(op_type: str, *inputs: str, keys: tuple[str, ...] = ()) -> str:
        made.append(type(node)(name=f"{node.name}_part{len(made)}", op=op_type, input=inputs))
        made[-1].attr["T"].type = 1  # TensorFlow.js computes only with float32.
        for key in (key for key in keys if key in node.attr):
            made[-1].attr[key].CopyFrom(node.attr[key])
        return str(made[-1].name)

    result, *operands = [each for each in node.input if not each.startswith("^")]
    steps = ["Prelu"]
    if node.op in _FUSED:
        result = add(_FUSED[node.op], result, operands.pop(0), keys=_OF_THE_PRODUCT)
        steps = [each.decode() for each in node.attr["fused_ops"].list.s if each != b"NoOp"]
    for step in steps:
        if step == "BiasAdd":
            result = add(step, result, operands.pop(0), keys=("data_format",))
        elif step == "Prelu":  # Keras 2 writes it in this way too.
            below_zero = add("Mul", add("Neg", operands.pop(0)), add("Relu", add("Neg", result)))
            result = add("AddV2", add("Relu", result), below_zero)
        else:
            result = add(step, result)
            if step == "LeakyRelu":
                made[-1].attr["alpha"].f = node.attr["leakyrelu_alpha"].f
    made[-1].name = node.name
    return iter(made)


def _with_values(graph: Any, weights: Any, *, of_weights: bool) -> Any:
    """A copy of the graph whose constants have their values. Its weights may be left empty."""
    tf = exported.import_tensorflow("Reading a TensorFlow.js graph model")
    filled = tf.compat.v1.GraphDef(versions=graph.versions, library=graph.library)
    for node in graph.node:
        filled.node.extend(_plain_nodes(node) if node.op in (*_FUSED, "Prelu") else [node])
    for node in (node for node in filled.node if node.op == "Const" and node.name in weights):
        tensor, dtype = weights[node.name].tensor, tf.as_dtype(node.attr["dtype"].type)
        if of_weights or not (is_float(tensor.dtype) and tensor.ndim):
            values = np.asarray(tensor).astype(dtype.as_numpy_dtype)  # It has int32 for int64.
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(values))
    return filled


def read(probe: Probe) -> Checkpoint:
    tf = exported.import_tensorflow("It is a TensorFlow.js graph model. Reading it")
    from google.protobuf import json_format

    from . import graphdef

    probe = probe.inside("model.json") or probe
    with exported.parsing("a TensorFlow.js graph model"):
        document = probe.json
        graph = json_format.ParseDict(
            document["modelTopology"], tf.compat.v1.GraphDef(), ignore_unknown_fields=True
        )
        weights = weights_of(probe)
        signature = document.get("signature") or document.get("userDefinedMetadata", {}).get(
            "signature", {}
        )
        outputs = {
            key.removesuffix(":0").replace("/", "_"): each.get("name", key)
            for key, each in signature.get("outputs", {}).items()
        }
        light = _with_values(graph, weights, of_weights=False)
    return graphdef.checkpoint_of(
        light, weights, lambda: _with_values(graph, weights, of_weights=True), outputs
    )


def _recognises(probe: Probe) -> bool:
    probe = probe.inside("model.json") or probe
    topology = (
        probe.json.get("modelTopology")
        if probe.container == "json" and isinstance(probe.json, dict)
        else None
    )
    return isinstance(topology, dict) and "node" in topology


FORMAT = Format("tfjs_graph", "TensorFlow.js graph model", _recognises, read, Layout.EXPORT)

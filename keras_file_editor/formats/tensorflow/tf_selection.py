"""Cutting a TensorFlow graph and binding its inputs, before anything of it is checked or run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ...model.addressing import suggest
from ...model.selection import BadSelectionError, Selection, constant_for
from ...model.trace import Port, Shape, TracedOp, leaves, one_or_named
from .tf_trace import Flattener


def _port_named(name: str, ports: Mapping[str, Port]) -> Port:
    if (port := ports.get(name) or ports.get(name.removesuffix(":0"))) is None:
        raise BadSelectionError(f"its graph has no tensor {name!r}. {suggest(name, ports, 'ls()')}")
    return port


def _key_for(name: str) -> str:
    return name.removesuffix(":0").replace("/", "_").replace(":", "_")


def _constant(flattener: Flattener, port: Port, name: str, value: Any) -> Port:
    import tensorflow as tf

    if not port.op.type.startswith("Placeholder"):
        raise BadSelectionError(f"{name!r} is a {port.op.type}, and only an input can be bound.")
    tensor = tf.make_tensor_proto(constant_for(name, value, port.shape or None, port.dtype))
    node = tf.compat.v1.NodeDef(name=port.op.name, op="Const")
    node.attr["value"].tensor.CopyFrom(tensor)
    node.attr["dtype"].type = tensor.dtype
    return Port(flattener.op_for(node))


def apply(
    selection: Selection,
    flattener: Flattener,
    inputs: Any,
    outputs: Any,
    shape_of: Callable[[str], Shape | None] = lambda name: None,
) -> tuple[Any, Any]:
    """The inputs and the outputs of the selected part. This changes the flattener's operations.

    `shape_of` works out the shape of a tensor, by its name, if the file states none.
    """
    if not any(selection):
        return inputs, outputs
    ports = {name: Port(op, n) for op in flattener.made for n, name in enumerate(op.output_names)}
    ports |= {op.name: Port(op) for op in leaves(inputs)}
    port_named = functools.partial(_port_named, ports=ports)
    others: dict[Port, Port] = {}
    for name, value in selection.bound.items():
        others[port_named(name)] = _constant(flattener, port_named(name), name, value)
    sources: list[TracedOp] = [op for op in leaves(inputs) if Port(op) not in others]
    for name in selection.inputs:
        port = port_named(name)
        if port.op in sources:
            continue
        shape = port.shape or shape_of(name)
        if shape is None or not port.op.dtypes:
            raise BadSelectionError(
                f"the file does not say what shape {name!r} has, so it cannot be an input."
            )
        sources.append(flattener.placeholder(_key_for(name), shape, port.dtype))
        others[port] = Port(sources[-1])
    for op in flattener.made:
        op.inputs = [others.get(port, port) for port in op.inputs]
    if selection.outputs:
        ends = [*map(port_named, selection.outputs)]
        outputs = ends if ends[1:] else ends[0]
    return {op.name: op for op in sources}, outputs


def needed_inputs(inputs: Mapping[str, TracedOp], ops: list[TracedOp]) -> Any:
    """Those of the inputs that are among the operations."""
    needed = set(ops)
    found = {name: op for name, op in inputs.items() if op in needed}
    if not found:
        raise BadSelectionError("no input is left that those outputs depend on.")
    return one_or_named(found)

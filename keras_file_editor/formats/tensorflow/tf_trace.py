"""From TensorFlow's graphs and functions to one flat list of `TracedOp`s.

Each call of a function is replaced by that function's operations. A loop or a branch stays one
operation, with its functions as subgraphs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ...base import limits
from ...base.errors import KerasFileError
from ...base.ordering import inputs_first
from ...model.trace import Port, Shape, Subgraph, TracedOp, upstream
from .. import exported

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_WITH_SUBGRAPHS = {"While": ("cond", "body"), "If": ("then_branch", "else_branch"), "Case": ()}
# What stands in for a call, until its results are connected with their users.
_RESULTS = "the results of a call"


def dtype_name(number: int) -> str:
    import tensorflow as tf

    return str(tf.as_dtype(number).base_dtype.name)


def shape_of(proto: Any) -> Shape | None:
    return None if proto.unknown_rank else tuple(d.size if d.size >= 0 else None for d in proto.dim)


def constant_value(proto: Any) -> np.ndarray:
    """A tensor may be stored as one value that fills its shape, so its size is checked first."""
    import tensorflow as tf

    size = math.prod(abs(dimension.size) for dimension in proto.tensor_shape.dim)
    limits.check_expansion(8 * size, proto.ByteSize(), "A constant of the graph")
    try:
        return np.asarray(tf.make_ndarray(proto))
    except (ValueError, TypeError, KeyError) as error:
        raise KerasFileError(f"a constant of its graph is damaged ({error}).") from None


def _attribute(value: Any) -> Any:
    """As a plain value. Tensors and functions stay in the operation's `definition`."""
    kind = value.WhichOneof("value")
    if kind == "list":
        listed = value.list
        return [*listed.i, *listed.f, *listed.b, *map(dtype_name, listed.type)]
    if kind == "s":
        return value.s.decode(errors="replace")
    if kind == "type":
        return dtype_name(value.type)
    return getattr(value, kind) if kind in ("i", "f", "b") else None


@functools.cache
def _definition_of(op_type: str) -> Any:
    from tensorflow.python.framework import op_def_registry

    return op_def_registry.get(op_type)


def _attributes(node: Any) -> dict[str, Any]:
    """A SavedModel leaves out the attributes that are at their defaults."""
    known = getattr(_definition_of(node.op), "attr", ())
    stored = {each.name: each.default_value for each in known if each.HasField("default_value")}
    stored |= {key: node.attr[key] for key in node.attr if not key.startswith("_")}
    return {key: _attribute(value) for key, value in stored.items() if key != "debug_name"}


def _outputs(op_type: str, attributes: Mapping[str, Any]) -> dict[str, list[str]]:
    """{the name of each group of outputs: their dtypes}"""
    groups = {}
    for group in getattr(_definition_of(op_type), "output_arg", ()):
        if group.type_list_attr:
            groups[group.name] = list(attributes[group.type_list_attr])
            continue
        count = attributes[group.number_attr] if group.number_attr else 1
        limits.check(count, limits.TENSOR_PARTS, "The number of outputs of one operation")
        dtype = attributes[group.type_attr] if group.type_attr else dtype_name(group.type)
        groups[group.name] = [dtype] * count
    return groups


class Flattener:
    """Writes out the calls in a graph.

    Attributes:
        made: Every operation so far, also those that no output depends on.
    """

    def __init__(self, library: Any) -> None:
        self._library = library
        self._functions = {function.signature.name: function for function in library.function}
        self._run_before: dict[TracedOp, list[TracedOp]] = {}
        self.made: list[TracedOp] = []

    def _new(self, name: str, op_type: str, **more: Any) -> TracedOp:
        limits.check(len(self.made), limits.TRACED_OPERATIONS, "The number of its operations")
        self.made.append(TracedOp(name, op_type, position=len(self.made), **more))
        return self.made[-1]

    def placeholder(self, name: str, shape: Shape | None, dtype: str) -> TracedOp:
        return self._new(name, "Placeholder", dtypes=[dtype], shapes=[shape])

    def op_for(self, node: Any, scope: str = "") -> TracedOp:
        """The operation for a node, without its inputs."""
        attributes = _attributes(node)
        dtypes = [dtype for group in _outputs(node.op, attributes).values() for dtype in group]
        shapes = []
        if "_output_shapes" in node.attr:
            shapes = [*map(shape_of, node.attr["_output_shapes"].list.shape)]
        elif node.op.startswith("Placeholder") and "shape" in node.attr:
            shapes = [shape_of(node.attr["shape"].shape)]
        op = self._new(scope + node.name, node.op, attributes=attributes, definition=node)
        op.dtypes, op.shapes = dtypes, shapes
        op.output_names = [op.name, *(f"{op.name}:{number}" for number in range(1, len(dtypes)))]
        if node.op.removeprefix("Stateless") in _WITH_SUBGRAPHS:
            op.subgraphs = functools.cache(functools.partial(self._subgraphs_of, op))
        if node.op == "Const":
            tensor = node.attr["value"].tensor
            op.constant = functools.cache(functools.partial(constant_value, tensor))
            op.shapes = [shape_of(tensor.tensor_shape)]
        return op

    def _subgraphs_of(self, op: TracedOp) -> dict[str, Subgraph]:
        attributes, subgraphs = op.definition.attr, {}
        keys = _WITH_SUBGRAPHS[op.type.removeprefix("Stateless")]
        named = {key: attributes[key].func.name for key in keys}
        if not keys:
            named = {str(n): each.name for n, each in enumerate(attributes["branches"].list.func)}
        with exported.parsing("a TensorFlow graph"):
            for key, name in named.items():
                inner, function = Flattener(self._library), self._functions[name]
                arguments = [
                    Port(inner.placeholder(each.name, None, dtype_name(each.type)))
                    for each in function.signature.input_arg
                ]
                results = inner.call(function, arguments, "/".join(op.scope))
                outputs, _ = inner.finish([Port(results, n) for n in range(len(results.inputs))])
                subgraphs[key] = Subgraph(arguments, outputs)
        return subgraphs

    def _called(self, node: Any) -> Any:
        return self._functions.get(node.attr["f"].func.name if node.op in _CALLS else node.op)

    def add_nodes(
        self, nodes: Iterable[Any], arguments: Mapping[str, Port], scope: str = "", depth: int = 0
    ) -> Names:
        """Add the nodes of a graph or of a function's body."""
        limits.check(depth, limits.CALL_DEPTH, "The nesting of its functions")
        names, unconnected = Names(arguments), []
        for node in nodes:
            if function := self._called(node):
                given = self._new(scope + node.name, _RESULTS)
                count = len(function.signature.input_arg)
                inner_scope = (scope + node.name).rpartition("/")[0]
                ports = [Port(given, number) for number in range(count)]
                names.ops[node.name] = self.call(function, ports, inner_scope, depth + 1)
                self._run_before[names.ops[node.name]].append(given)
                unconnected.append((given, node))
            else:
                names.ops[node.name] = self.op_for(node, scope)
                unconnected.append((names.ops[node.name], node))
        for op, node in unconnected:
            op.inputs = [names.port(each) for each in node.input if not each.startswith("^")]
            before = [names.port(each[1:]).op for each in node.input if each.startswith("^")]
            self._run_before.setdefault(op, []).extend(before)
        return names

    def call(
        self, function: Any, given: Sequence[Port], scope: str = "", depth: int = 0
    ) -> TracedOp:
        """Add a function's body. The inputs of the returned operation are its results."""
        if isinstance(function, str):
            function = self._functions[function]
        parameters = [each.name for each in function.signature.input_arg]
        arguments = dict(zip(parameters, given, strict=True))
        names = self.add_nodes(function.node_def, arguments, scope and f"{scope}/", depth)
        results = self._new(scope, _RESULTS)
        results.inputs = [names.port(function.ret[a.name]) for a in function.signature.output_arg]
        self._run_before[results] = [names.ops[name] for name in function.control_ret.values()]
        return results

    def finish(self, outputs: Sequence[Port]) -> tuple[list[Port], list[TracedOp]]:
        """Connect each user of a call's result with the operation that makes it.

        Returns (the outputs, all that TensorFlow would run for them, side effects included).
        """

        def needed_by(op: TracedOp) -> list[TracedOp]:
            return [*(port.op for port in op.inputs), *self._run_before.get(op, ())]

        def source(port: Port) -> Port:
            for _ in range(len(self.made)):
                if port.op.type != _RESULTS:
                    return port
                port = port.op.inputs[port.number]
            raise ValueError("a call depends on its own result")

        everything = inputs_first([port.op for port in outputs], needed_by)
        everything = [op for op in everything if op.type != _RESULTS]
        for op in everything:
            op.inputs = [*map(source, op.inputs)]
            op.control_inputs = [
                each for each in self._run_before.get(op, ()) if each.type != _RESULTS
            ]
        outputs = [*map(source, outputs)]
        _require_sound(outputs)
        return outputs, everything


def _require_sound(outputs: Sequence[Port]) -> None:
    ops = upstream(outputs)
    if any(op.type == "NextIteration" for op in ops):
        return  # This is how TensorFlow 1 wrote a loop, which `tf_frames.py` reads.
    done: set[TracedOp] = set()
    for op in ops:
        if not done.issuperset(port.op for port in op.inputs):
            raise ValueError(f"{op.name!r} depends on its own result")
        done.add(op)
        if definition := _definition_of(op.type):
            single = [a for a in definition.input_arg if not a.number_attr and not a.type_list_attr]
            if len(op.inputs) < len(single):
                raise ValueError(f"{op.name!r} lacks an input")
    for port in [*outputs, *(port for op in ops for port in op.inputs)]:
        if _definition_of(port.op.type) and not 0 <= port.number < len(port.op.dtypes):
            raise ValueError(f"{port.op.name!r} has no output {port.number}")


class Names:
    """What the names in one graph or function stand for."""

    def __init__(self, arguments: Mapping[str, Port]) -> None:
        self._arguments = arguments
        self.ops: dict[str, TracedOp] = {}

    def port(self, reference: str) -> Port:
        """A graph writes `node:1`, and a function `node:group:1` or the name of an argument."""
        name, *rest = reference.split(":")
        if name not in self.ops:
            return self._arguments[name]
        op, number = self.ops[name], int(rest[-1]) if rest else 0
        if len(rest) == 2 and op.type != _RESULTS:
            for group, dtypes in _outputs(op.type, op.attributes).items():
                if group == rest[0]:
                    break
                number += len(dtypes)
        return Port(op, number)

"""Running the part of a GraphDef that one node needs, if all of that only computes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ...base.errors import KerasFileError
from ..exported import import_tensorflow
from .tf_trace_run import ALLOWED


def tensor_name(reference: str) -> str:
    """`x` is short for `x:0`; `^x` only orders two nodes."""
    return reference if ":" in reference or reference.startswith("^") else f"{reference}:0"


def needed_nodes(
    nodes: Mapping[str, Any], wanted: Iterable[str], fed: Iterable[str]
) -> dict[str, Any]:
    found, pending, fed = {}, list(wanted), set(fed)
    for reference in pending:
        name = reference.lstrip("^").partition(":")[0]
        if tensor_name(reference) not in fed and name not in found:
            if name not in nodes:
                raise KerasFileError(f"The graph refers to {name!r}, which is not in it.")
            found[name] = nodes[name]
            pending += nodes[name].input
    return found


def _with_called(nodes: Iterable[Any], graph: Any) -> Iterator[Any]:
    """The nodes, and those of every function that they can call."""
    functions, pending = {f.signature.name: f for f in graph.library.function}, list(nodes)
    for node in pending:
        yield node
        called = [node.op, *(f.name for a in node.attr.values() for f in (a.func, *a.list.func))]
        for name in filter(None, called):
            if name in functions:
                pending += functions.pop(name).node_def
            elif name != node.op and all(f.signature.name != name for f in graph.library.function):
                pending.append(type(node)(name=node.name, op=name))  # An op passed as a function.


def _screen(nodes: Iterable[Any], graph: Any) -> None:
    functions = {function.signature.name for function in graph.library.function}
    for node in _with_called(nodes, graph):
        if node.op not in ALLOWED and (node.op not in functions or _is_registered(node.op)):
            raise KerasFileError(
                f"The node {node.name!r} is a {node.op}. Only operations that are known to do "
                "nothing but compute are run, so it is refused. Feed its output instead."
            )


def _is_registered(op_type: str) -> bool:
    """A function of the file must not lend its name to an operation of TensorFlow's."""
    from tensorflow.python.framework import op_def_registry

    return op_def_registry.get(op_type) is not None


def run(graph: Any, node: str, feed: Any) -> dict[str, np.ndarray]:
    """A node's inputs and outputs by name; or, for `name:0`, that one tensor."""
    tf = import_tensorflow("Running a graph")
    nodes = {each.name: each for each in graph.node}
    if not isinstance(feed, Mapping):
        inputs = [
            name
            for name, each in needed_nodes(nodes, [node], ()).items()
            if each.op == "Placeholder"
        ]
        feed = {inputs[0]: feed} if len(inputs) == 1 else {}
    feed = {tensor_name(name): value for name, value in feed.items()}
    if unknown := [name for name in feed if name.partition(":")[0] not in nodes]:
        raise KerasFileError(f"The feed names {unknown[0]!r}, which is not in the graph.")
    running = needed_nodes(nodes, [node], feed)
    if missing := [name for name, each in running.items() if each.op == "Placeholder"]:
        raise KerasFileError(f"{node!r} needs a feed for {', '.join(map(repr, missing))}.")
    _screen(running.values(), graph)
    part = tf.compat.v1.GraphDef(versions=graph.versions, library=graph.library)
    part.node.extend(needed_nodes(nodes, [node], ()).values())
    for each in part.node:
        each.device = ""
        each.attr.pop("_class", None)
    options = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    options.graph_options.rewrite_options.disable_meta_optimizer = True
    try:
        with tf.Graph().as_default() as imported, tf.compat.v1.Session(config=options) as session:
            tf.import_graph_def(part, name="")
            op = imported.get_operation_by_name(node.partition(":")[0])
            wanted = (
                [node] if ":" in node else [tensor.name for tensor in (*op.inputs, *op.outputs)]
            )
            _screen(needed_nodes(nodes, wanted, feed).values(), graph)
            present = {each.name for each in part.node}
            used = {
                name: value for name, value in feed.items() if name.partition(":")[0] in present
            }
            return session.run({name: name for name in wanted}, used)
    except KerasFileError:
        raise
    except (tf.errors.OpError, ValueError, TypeError, KeyError) as error:
        raise KerasFileError(
            f"TensorFlow cannot run {node!r} on this feed: {str(error)[:400]}"
        ) from None

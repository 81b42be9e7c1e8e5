"""The graphs inside ONNX's Loop, Scan and If. They may read any tensor of an outer graph."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any

from ...base import limits, names


def subgraphs_of(node: Any) -> dict[str, Any]:
    return {each.name: each.g for each in node.attribute if each.HasField("g")}


def all_nodes(nodes: Any, depth: int = 0) -> Iterator[Any]:
    """These nodes, and those in their subgraphs."""
    limits.check(depth, limits.CALL_DEPTH, "The nesting of its subgraphs")
    for node in nodes:
        yield node
        for graph in subgraphs_of(node).values():
            yield from all_nodes(graph.node, depth + 1)


def outer_names(node: Any) -> list[str]:
    """The tensors that the node's subgraphs read, and do not make."""
    found: list[str] = []
    for graph in subgraphs_of(node).values():
        own = {
            "",
            *(each.name for each in graph.input),
            *(n for inner in graph.node for n in inner.output),
        }
        read = [
            *(n for inner in graph.node for n in names_read_by(inner)),
            *(each.name for each in graph.output),
        ]
        found += [name for name in read if name not in own]
    return list(dict.fromkeys(found))


def names_read_by(node: Any) -> list[str]:
    return [*node.input, *outer_names(node)]


def rename_if_taken(graph: Any, name: str, taken: Container[str]) -> str:
    """A name for one of a subgraph's constants that the whole model does not have yet.

    Two subgraphs may each have a constant of one name.
    """
    new = next(each for n in range(1 << 30) if (each := names.numbered(name, n)) not in taken)
    if new != name:
        for node in all_nodes(graph.node):
            node.input[:] = [new if each == name else each for each in node.input]
    return new

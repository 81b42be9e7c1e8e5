"""A graph's operators, as data and as text."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..base import text
from ..base.names import printable
from ..model.export import OperatorGraph
from ..model.operators import find_operator


def listing(graph: OperatorGraph, node: str | int | None, full: bool, label: str) -> Any:
    if node is None:
        return (
            graph.whole()
            if full
            else {"operators": [dataclasses.asdict(op) for op in graph.operators]}
        )
    op = find_operator(graph, node, label)
    users = [
        other.name for other in graph.operators if {*other.inputs} & {*op.outputs, f"^{op.name}"}
    ]
    inputs, outputs = (
        [{"name": n, **graph.tensors.get(n, {})} for n in ends] for ends in (op.inputs, op.outputs)
    )
    return {
        "name": op.name,
        "type": op.type,
        "attributes": op.attributes,
        "inputs": inputs,
        "outputs": outputs,
        "consumers": users,
    }


def builtins(value: Any) -> Any:
    """With arrays as lists and bytes as text."""
    if isinstance(value, Mapping):
        return {key: builtins(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return builtins(value.tolist()) if value.dtype.kind in "OSc" else value.tolist()
    if isinstance(value, list | tuple):
        return [builtins(item) for item in value]
    return (
        value.decode(errors="replace")
        if isinstance(value, bytes)
        else str(value)
        if isinstance(value, complex)
        else value
    )


def _outline(value: Mapping[str, Any], indent: str) -> Iterator[str]:
    """A line for each field, so that a search finds it. No array is cut short."""
    for key, item in value.items():
        if isinstance(item, Mapping) and item:
            yield f"{indent}{key}:"
            yield from _outline(item, indent + "  ")
        elif isinstance(item, list) and item and all(isinstance(each, Mapping) for each in item):
            yield f"{indent}{key}:"
            for index, each in enumerate(item):
                yield f"{indent}  - _index: {index}"
                yield from _outline(each, indent + "    ")
        else:
            yield f"{indent}{key}: {json.dumps(builtins(item), ensure_ascii=False, default=str)}"


def lines(found: Mapping[str, Any], is_table: bool) -> Iterator[str]:
    if not is_table:
        return map(printable, _outline(found, ""))
    rows = [
        [
            str(index),
            op["name"],
            op["type"],
            str(op["attributes"].get("_precision", "")),
            ", ".join(op["inputs"]),
        ]
        for index, op in enumerate(found["operators"])
    ]
    return iter(text.table([["#", "Name", "Type", "Precision", "Inputs"], *rows], right={0}))

"""The workarounds of a rebuilt file, which has only stock layers and so cannot ask for a size.

in the file                                 in a function           in a class
ones_like(x[0, :, 0])                       ones_along(x, 1)        ops.ones(ops.shape(x)[1])
cumsum(those ones) - 1                      positions_along(x, 1)   ops.arange(ops.shape(x)[1])
sum(those ones)                             size_along(x, 1)        ops.shape(x)[1]
reshape(Embedding(1, n)(a zero), shape)     weight(shape, x)        self.add_weight(shape)
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from ...model.entries import without_tuple_mark
from ...model.graph import Call, Component, Graph, Value
from . import tree
from .tree import Node, keyword, literal

_WHOLE_AXIS = None, None


def _operands(value: Any, class_name: str) -> list[Any]:
    """Empty unless that operation made the value."""
    if not isinstance(value, Value) or value.layer.class_name != class_name:
        return []
    return value.producer.args if value.producer and value.layer.is_operation else []


def listed(items: Any) -> list[Any]:
    """A saved tuple or list as a list, and a single item as a list of one."""
    items = without_tuple_mark(items)
    return list(items) if isinstance(items, list) else [items]


def _bounds(item: Any) -> Any:
    """(start, stop) of a slice without a step. Any other index stays as it is."""
    if isinstance(item, dict) and item.get("class_name") == "__slice__":
        ends = item["config"]
        return (ends["start"], ends["stop"]) if ends["step"] is None else item
    return item


def _like_a_line(value: Any, class_name: str) -> tuple[Value, list[Any]] | None:
    """(x, index) for `ones_like(x[index], "int32")`, if the index has an item for each axis."""
    operands = _operands(value, class_name)
    indexed = _operands(operands[0], "GetItem") if operands else []
    if len(indexed) != 2 or not isinstance(indexed[0], Value):
        return None
    index = [*map(_bounds, listed(indexed[1]))]
    dtype = (value.layer.settings | value.producer.kwargs).get("dtype")
    rank = len((indexed[0].described or {}).get("shape", ()))
    is_a_line = len(index) == rank and sum(item == 0 for item in index) == rank - 1
    return (indexed[0], index) if is_a_line and dtype == "int32" else None


def _ones(value: Any) -> tuple[Value, int] | None:
    """(a tensor, the axis of it that the ones are as long as)"""
    found = _like_a_line(value, "OnesLike")
    return (found[0], found[1].index(_WHOLE_AXIS)) if found and _WHOLE_AXIS in found[1] else None


class HeldWeight(NamedTuple):
    holder: Component
    shape: list[int]
    beside: Value


def is_a_zero_index(value: Any) -> bool:
    """The `[0]` with which a held weight is looked up."""
    found = _like_a_line(value, "ZerosLike")
    return found is not None and found[1][0] == (None, 1)


def zero_index_like(zero: Value, tensor: Value, rank: int) -> Value:
    """The same, made of another tensor."""
    assert zero.producer
    line = zero.producer.inputs[0]
    first, zeros = line.layer.copy(), zero.layer.copy()
    index = listed(_operands(line, "GetItem")[1])[:1] + [0] * (rank - 1)
    first.calls = [Call([replace(tensor, described={"shape": [None] * rank}), index])]
    zeros.calls = [Call([Value(first)], zero.producer.kwargs)]
    return Value(zeros)


def held_weight(value: Value) -> HeldWeight | None:
    row = next(iter(_operands(value, "Reshape")), None)
    if not isinstance(row, Value) or row.layer.class_name != "Embedding" or not row.producer:
        return None
    settings, zero = row.layer.settings, _like_a_line(row.producer.args[0], "ZerosLike")
    is_plain = row.layer.is_built_in and len(row.layer.calls) == 1 and not settings.get("mask_zero")
    shape = listed(value.layer.settings["newshape"])
    if (
        is_plain
        and settings["input_dim"] == 1
        and zero
        and zero[1][0] == (None, 1)
        and -1 not in shape
    ):
        return HeldWeight(row.layer, shape, zero[0])
    return None


def _measured(value: Value) -> tuple[str, tuple[Value, int]] | None:
    """(which helper gives the value, its arguments)"""
    if found := _ones(value):
        return "ones_along", found
    summed, difference = _operands(value, "Sum"), _operands(value, "Subtract")
    if summed and not value.layer.settings.get("keepdims") and (found := _ones(summed[0])):
        return "size_along", found
    counted = _operands(difference[0], "Cumsum") if difference[1:] == [1] else []
    if counted and type(difference[1]) is int and (found := _ones(counted[0])):
        return "positions_along", found
    return None


def _first_positions(value: Value) -> tuple[Value, int, int] | None:
    """(a tensor, its axis, where the count stops). A table of positions has only so many rows."""
    difference = _operands(value, "Subtract")
    counted = _operands(difference[0], "Cumsum") if difference[1:] == [1] else []
    cut = _operands(counted[0], "GetItem") if counted else []
    found, index = (_ones(cut[0]), [*map(_bounds, listed(cut[1]))]) if cut[1:] else (None, [])
    if not found or len(index) != 1 or not isinstance(index[0], tuple) or index[0][0]:
        return None
    return *found, index[0][1]


def _up_to(stop: int, positions: Node) -> Node:
    first = tree.display("slice", map(literal, [None, stop, None]))
    return tree.display("index", [positions, first, tree.code("...")])


def _crops_its_steps(graph: Graph, stop: int) -> bool:
    """Otherwise the first positions meet all the steps, so there can be no more of those."""
    for layer, number in graph.calls_in_order():
        indexed, taken = (_operands(Value(layer, number), each) for each in ("GetItem", "Take"))
        bounds = [*map(_bounds, listed(indexed[1]))] if indexed[1:] else []
        if (None, stop) in bounds and not _ones(indexed[0]):
            return True
        if taken and isinstance(taken[0], Value) and not held_weight(taken[0]):
            return True
    return False


def with_a_helper(value: Value, of: Callable[[Any], Node]) -> Node | None:
    def helper(name: str, x: Value, axis: int) -> Node:
        return tree.call(name, of(x), keyword("axis", literal(axis)))

    if found := _measured(value):
        return helper(found[0], *found[1])
    first = _first_positions(value)
    return _up_to(first[2], helper("positions_along", *first[:2])) if first else None


def with_a_size(value: Value, graph: Graph, of: Callable[[Any], Node]) -> Node | None:
    """Inside `call`, where a size can be asked for."""

    def size(x: Value, axis: int) -> Node:
        return tree.display("index", [tree.call("ops.shape", of(x)), literal(axis)])

    whole = keyword("dtype", literal("int32"))
    if found := _measured(value):
        length = size(*found[1])
        if found[0] == "ones_along":
            return tree.call("ops.ones", tree.display("tuple", [length]), whole)
        return tree.call("ops.cast" if found[0] == "size_along" else "ops.arange", length, whole)
    turned = next(iter(_operands(value, "Cast")), None)
    line = _ones(next(iter(_operands(turned, "Reshape")), None))
    sizes = listed(turned.layer.settings["newshape"]) if turned and line else []
    if line and set(sizes) <= {1, -1}:
        shape = tree.display("tuple", (size(*line) if n == -1 else literal(1) for n in sizes))
        return tree.call("ops.ones", shape, keyword("dtype", of(value.layer.settings["dtype"])))
    if first := _first_positions(value):
        positions = tree.call("ops.arange", size(*first[:2]), whole)
        return _up_to(first[2], positions) if _crops_its_steps(graph, first[2]) else positions
    return None

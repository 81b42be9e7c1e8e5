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

_WHOLE_AXIS, _FIRST_ONLY = (None, None), (None, 1)  # `:` and `:1`, as `_bounds` gives them.


class _Line(NamedTuple):
    """`tensor[index]`, where the index is 0 for every axis but one, as in `x[0, :, 0]`."""

    tensor: Value
    index_items: list[Any]


class _Axis(NamedTuple):
    """One axis of a tensor, whose length the model needs."""

    tensor: Value
    number: int


def _operands(value: Any, class_name: str) -> list[Any]:
    """The arguments of the operation that made the value. Empty unless it is of that class."""
    if not isinstance(value, Value) or value.layer.class_name != class_name:
        return []
    return value.producer.args if value.producer and value.layer.is_operation else []


def _first_operand(value: Any, class_name: str) -> Any:
    """The first of `_operands`, or None."""
    operands = _operands(value, class_name)
    return operands[0] if operands else None


def listed(items: Any) -> list[Any]:
    """A saved tuple or list as a list, and a single item as a list of one."""
    items = without_tuple_mark(items)
    return list(items) if isinstance(items, list) else [items]


def _indexing(value: Any) -> tuple[Any, list[Any]] | None:
    """(`x`, the index as `_index_items` lists it), if the value is `x[index]`. Otherwise None."""
    operands = _operands(value, "GetItem")
    if len(operands) < 2:
        return None
    return operands[0], _index_items(operands[1])


def _bounds(item: Any) -> Any:
    """(start, stop) of a slice without a step. Any other index stays as it is."""
    if isinstance(item, dict) and item.get("class_name") == "__slice__":
        ends = item["config"]
        return (ends["start"], ends["stop"]) if ends["step"] is None else item
    return item


def _index_items(index: Any) -> list[Any]:
    """A saved index as a list: that of `x[0, :5]` is `[0, (None, 5)]`."""
    return [_bounds(item) for item in listed(index)]


def _line_behind(value: Any, class_name: str) -> _Line | None:
    """The line, if the value is like `ones_like(x[0, :, 0], "int32")`.

    `class_name` is "OnesLike" or "ZerosLike". The index must have an item for each axis.
    """
    operands = _operands(_first_operand(value, class_name), "GetItem")
    if len(operands) != 2:
        return None
    tensor, saved_index = operands
    if not isinstance(tensor, Value):
        return None
    index = _index_items(saved_index)
    dtype = (value.layer.settings | value.producer.kwargs).get("dtype")
    rank = len((tensor.described or {}).get("shape", ()))
    is_a_line = len(index) == rank and index.count(0) == rank - 1
    return _Line(tensor, index) if is_a_line and dtype == "int32" else None


def _axis_of_ones(value: Any) -> _Axis | None:
    """Axis 1 of `x`, if the value is `ones_like(x[0, :, 0])`: as many ones as that axis is long."""
    line = _line_behind(value, "OnesLike")
    if line is None or _WHOLE_AXIS not in line.index_items:
        return None
    return _Axis(line.tensor, line.index_items.index(_WHOLE_AXIS))


class HeldWeight(NamedTuple):
    """A free-standing weight, which a Functional model keeps as the one row of an Embedding.

    Attributes:
        holder: That Embedding.
        beside: The tensor that its index is made from, which connects it to the model's inputs.
    """

    holder: Component
    shape: list[int]
    beside: Value


def _source_of_zero_index(value: Any) -> Value | None:
    """The `x`, if the value is like `zeros_like(x[:1, 0, 0], "int32")`."""
    line = _line_behind(value, "ZerosLike")
    return line.tensor if line and line.index_items[0] == _FIRST_ONLY else None


def is_a_zero_index(value: Any) -> bool:
    """Whether the value is the `[0]` with which a held weight is looked up."""
    return _source_of_zero_index(value) is not None


def zero_index_like(zero: Value, tensor: Value, rank: int) -> Value:
    """A copy of the zero index `zero` that is made from `tensor`, which has `rank` axes."""
    assert zero.producer
    line = zero.producer.inputs[0]  # The `x[:1, 0, 0]` of `zeros_like(x[:1, 0, 0])`.
    get_item, zeros_like = line.layer.copy(), zero.layer.copy()
    _, old_index = _operands(line, "GetItem")
    index = listed(old_index)[:1] + [0] * (rank - 1)  # It keeps the `:1` of the batch axis.
    get_item.calls = [Call([replace(tensor, described={"shape": [None] * rank}), index])]
    zeros_like.calls = [Call([Value(get_item)], zero.producer.kwargs)]
    return Value(zeros_like)


def held_weight(value: Value) -> HeldWeight | None:
    """The weight, if the value is `reshape(Embedding(1, n)(a zero index), shape)`."""
    row = _first_operand(value, "Reshape")
    if not isinstance(row, Value) or row.layer.class_name != "Embedding" or not row.producer:
        return None
    table = row.layer
    looked_up = row.producer.args[0]
    beside = _source_of_zero_index(looked_up)
    shape = listed(value.layer.settings["newshape"])
    is_plain = table.is_built_in and len(table.calls) == 1 and not table.settings.get("mask_zero")
    has_all_sizes = -1 not in shape
    if is_plain and table.settings["input_dim"] == 1 and beside and has_all_sizes:
        return HeldWeight(table, shape, beside)
    return None


def _counted_ones(value: Value) -> Any:
    """The `ones`, if the value is `cumsum(ones) - 1`. Otherwise None."""
    operands = _operands(value, "Subtract")
    if len(operands) != 2:
        return None
    minuend, subtrahend = operands
    if type(subtrahend) is not int or subtrahend != 1:  # `- 1.0` would give floats.
        return None
    ones = _first_operand(minuend, "Cumsum")
    return ones if ones and minuend.layer.settings.get("dtype") in (None, "int32") else None


def _helper_that_gives(value: Value) -> tuple[str, _Axis] | None:
    """(the helper's name, its axis), if the value is the ones, the size or the positions of one."""
    if axis := _axis_of_ones(value):
        return "ones_along", axis
    axis = _axis_of_ones(_first_operand(value, "Sum"))
    if axis and not value.layer.settings.get("keepdims"):
        return "size_along", axis
    if axis := _axis_of_ones(_counted_ones(value)):
        return "positions_along", axis
    return None


def _first_positions(value: Value) -> tuple[_Axis, int] | None:
    """(the axis, stop), if the value is `cumsum(ones[:stop]) - 1`.

    A model stops counting there because its table of positions has only so many rows.
    """
    indexing = _indexing(_counted_ones(value))
    if indexing is None:
        return None
    ones, index = indexing
    axis = _axis_of_ones(ones)
    is_one_slice = len(index) == 1 and isinstance(index[0], tuple)  # A slice is (start, stop).
    if not axis or not is_one_slice:
        return None
    start, stop = index[0]
    return None if start else (axis, stop)


def _up_to(stop: int, positions: Node) -> Node:
    """The code `positions[:stop, ...]`."""
    up_to_stop = tree.compound("slice", map(literal, [None, stop, None]))
    return tree.compound("index", [positions, up_to_stop, tree.code("...")])


def _crops_its_steps(graph: Graph, stop: int) -> bool:
    """Whether the graph may cut a sequence down to `stop` steps, with a slice or with `take`.

    If it does not, the first `stop` positions are combined with all the steps. Then there can be
    no more steps than that, and the positions need no cutting either.
    """
    for layer, number in graph.calls_in_order():
        value = Value(layer, number)
        if indexing := _indexing(value):
            indexed, index = indexing
            is_cut_at_stop = (None, stop) in index
            if is_cut_at_stop and not _axis_of_ones(indexed):  # `ones[:stop]` is the idiom itself.
                return True
        taken_from = _first_operand(value, "Take")
        if isinstance(taken_from, Value) and not held_weight(taken_from):  # A weight has no steps.
            return True
    return False


def as_helper_call(value: Value, code_of: Callable[[Any], Node]) -> Node | None:
    """The value as a call of a helper, such as `size_along(x, axis=1)`. None if it is no idiom."""

    def helper_call(name: str, axis: _Axis) -> Node:
        return tree.call(name, code_of(axis.tensor), keyword("axis", literal(axis.number)))

    if helper := _helper_that_gives(value):
        return helper_call(*helper)
    if first_positions := _first_positions(value):
        axis, stop = first_positions
        return _up_to(stop, helper_call("positions_along", axis))
    return None


def _length_of(axis: _Axis, code_of: Callable[[Any], Node]) -> Node:
    """Code such as `ops.shape(x)[1]`."""
    shape = tree.call("ops.shape", code_of(axis.tensor))
    return tree.compound("index", [shape, literal(axis.number)])


def _as_shaped_ones(value: Value, code_of: Callable[[Any], Node]) -> Node | None:
    """`ops.ones((1, length, 1), dtype)`, if the value is like `cast(reshape(ones, (1, -1, 1)))`."""
    reshaped = _first_operand(value, "Cast")
    axis = _axis_of_ones(_first_operand(reshaped, "Reshape"))
    if axis is None:
        return None
    sizes = listed(reshaped.layer.settings["newshape"])
    if not set(sizes) <= {1, -1}:
        return None
    shape = [_length_of(axis, code_of) if size == -1 else literal(1) for size in sizes]
    dtype = keyword("dtype", code_of(value.layer.settings["dtype"]))
    return tree.call("ops.ones", tree.compound("tuple", shape), dtype)


def written_with_ops_shape(
    value: Value, graph: Graph, code_of: Callable[[Any], Node]
) -> Node | None:
    """The value written with `ops.shape`, as a class's `call` may. None if it is no idiom."""
    as_int32 = keyword("dtype", literal("int32"))
    if helper := _helper_that_gives(value):
        name, axis = helper
        length = _length_of(axis, code_of)
        if name == "ones_along":
            return tree.call("ops.ones", tree.compound("tuple", [length]), as_int32)
        return tree.call("ops.cast" if name == "size_along" else "ops.arange", length, as_int32)
    if ones := _as_shaped_ones(value, code_of):
        return ones
    if first_positions := _first_positions(value):
        axis, stop = first_positions
        positions = tree.call("ops.arange", _length_of(axis, code_of), as_int32)
        return _up_to(stop, positions) if _crops_its_steps(graph, stop) else positions
    return None

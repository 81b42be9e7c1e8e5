"""A branch on a constant is resolved. Any other becomes `where`, which computes both sides."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ....base.errors import KerasFileError
from ....base.ordering import inputs_first
from ....ops.sizes import UnsupportedError
from .. import ir
from ..ir import IrValue, dims

# Each of these has inputs for which its gradient is not finite.
_MAY_GIVE_NAN = (
    *("true_divide", "reciprocal", "power", "sqrt", "rsqrt", "log", "log1p", "exp", "expm1"),
    *("arccos", "arccosh", "arcsin", "arctanh", "erfinv", "sinh", "cosh", "mod", "call"),
)
_COMPARISONS = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


class Branch(NamedTuple):
    """Both sides take `arguments`. Each gives None for an output that the graph does not read."""

    condition: IrValue
    arguments: Sequence[Any]
    if_true: Callable[..., list[Any]]
    if_false: Callable[..., list[Any]]


def _resolved(branch: Branch) -> list[Any]:
    """In `dropout(x) if training else x`, the Dropout stays, so that the model trains as it did."""
    taken, other = (branch.if_true, branch.if_false)[:: 1 if branch.condition.number else -1]
    results = taken(*branch.arguments)
    if any(result is argument for result in results for argument in branch.arguments):
        with contextlib.suppress(KerasFileError):
            for number, value in enumerate(other(*branch.arguments)):
                if getattr(value, "op", "") == "dropout" and value.inputs[0] is results[number]:
                    results[number] = ir.dropout(results[number], value["layer"].settings["rate"])
    return results


def _unable_to_fail(value: IrValue) -> IrValue:
    """The same value wherever it has one. An index stays within its axis, and no divisor is 0.

    A branch is often there to guard one of those: `x[:, 8] if length > 8 else x[:, 0]`.
    """
    if value.op in ("floor_divide", "mod") and not value.is_float:
        x, divisor = value.inputs
        is_zero = ir.apply("equal", divisor, 0)
        return ir.apply(value.op, x, ir.where(is_zero, 1, divisor))
    if value.op == "take":
        (x, indices), size = value.inputs, value.inputs[0].shape[value["axis"]]
        if indices.is_constant and isinstance(size, int):
            return value
        low, high = (x.graph.constant(each, "int32") for each in (-size, size - 1))
        return ir.take(x, ir.clip(indices, low, high), value["axis"])
    for axis, item in enumerate(value["index"] if value.op == "getitem" else ()):
        x, size = value.inputs[0], value.inputs[0].shape[axis]
        if value.shape[axis] == 1 and not isinstance(size, int) and item.start not in (None, -1):
            is_from_the_end = isinstance(item.start, int) and item.start < 0
            place = dims.maximum(size + item.start, 0) if is_from_the_end else item.start
            entry = ir.take(x, x.graph.constant([dims.minimum(place, size - 1)], "int32"), axis)
            return ir.getitem(
                entry, [slice(None) if n == axis else each for n, each in enumerate(value["index"])]
            )
    return value


def _made_inside(results: list[Any], arguments: Sequence[Any]) -> list[IrValue]:
    given = {each for each in arguments if isinstance(each, IrValue)}
    tensors = [each for each in results if isinstance(each, IrValue)]
    inside = inputs_first(tensors, lambda value: [] if value in given else value.inputs)
    return [value for value in inside if value not in given]


def _side(
    function: Callable[..., list[Any]], arguments: Sequence[Any], is_taken: IrValue
) -> list[Any]:
    """`where` keeps a NaN of the other side out of the result, but not out of the gradient.

    So a side that may give one gets ones, in place of its inputs, whenever it is not taken.
    """
    results = function(*arguments)
    if any(value.op in _MAY_GIVE_NAN for value in _made_inside(results, arguments)):
        arguments = [
            ir.where(is_taken, x, x.graph.constant(1, x.dtype))
            if isinstance(x, IrValue) and x.is_float and x.depends_on_inputs
            else x
            for x in arguments
        ]
        results = function(*arguments)
    for value in _made_inside(results, arguments):
        if value.depends_on_inputs and (safe := _unable_to_fail(value)) is not value:
            value.graph.replace(value, safe)
            results = [safe if each is value else each for each in results]
    return results


def _with_fixed_sizes_of(
    other: IrValue, x: IrValue, condition: IrValue, *, is_taken_if: bool
) -> IrValue:
    """In `x[:, :50] if length > 50 else pad(x)`, the first side has 50 steps whenever it is taken.

    It is padded to that for the shorter inputs too, so that both sides have one shape.
    """
    compared: list[Any] = (
        [each.number for each in condition.inputs] if condition.op in _COMPARISONS else [None]
    )
    if None in compared or len({name for each in compared for name in dims.names_in(each)}) != 1:
        return x
    name = next(name for each in compared for name in dims.names_in(each))

    def is_taken(length: int) -> bool:
        sizes = (dims.evaluated(each, lambda _: length) for each in compared)
        return bool(_COMPARISONS[condition.op](*sizes)) == is_taken_if

    for axis, wanted in enumerate(other.shape):
        is_cropped = isinstance(wanted, int) and x.shape[axis] == dims.minimum(
            dims.named(name), wanted
        )
        if is_cropped and not any(map(is_taken, range(1, wanted))):  # type: ignore[arg-type]
            x = ir.pad(x, [(0, wanted - x.shape[n] if n == axis else 0) for n in range(x.rank)])
    return x


def _either(condition: IrValue, first: Any, second: Any) -> Any:
    if first is second:
        return first
    if not isinstance(first, IrValue) or not isinstance(second, IrValue):
        raise UnsupportedError("its two sides give different lists")
    if first.rank == second.rank:
        first = _with_fixed_sizes_of(second, first, condition, is_taken_if=True)
        second = _with_fixed_sizes_of(first, second, condition, is_taken_if=False)
    if first.shape != second.shape:
        raise UnsupportedError(
            "its two sides give different shapes, and the inputs choose the side"
        )
    return ir.where(condition, first, second)


def lower(branch: Branch) -> list[Any]:
    if branch.condition.is_constant:
        return _resolved(branch)
    condition = ir.cast(ir.reshape(branch.condition, ()), "bool")
    firsts = _side(branch.if_true, branch.arguments, condition)
    seconds = _side(branch.if_false, branch.arguments, ir.apply("logical_not", condition))
    return [_either(condition, *pair) for pair in zip(firsts, seconds, strict=True)]

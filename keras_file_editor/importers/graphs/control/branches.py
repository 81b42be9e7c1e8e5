"""A branch on a constant is resolved. Any other becomes `where`, which computes both sides."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ....base.errors import KerasFileError
from ....base.ordering import inputs_first
from ....ops.sizes import UnsupportedError
from .. import ir
from ..ir import IrValue

# Each of these has inputs for which its gradient is not finite.
_MAY_GIVE_NAN = (
    *("true_divide", "reciprocal", "power", "sqrt", "rsqrt", "log", "log1p", "exp", "expm1"),
    *("arccos", "arccosh", "arcsin", "arctanh", "erfinv", "sinh", "cosh", "mod", "call"),
)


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


def _side(
    function: Callable[..., list[Any]], arguments: Sequence[Any], is_taken: IrValue
) -> list[Any]:
    """`where` keeps a NaN of the other side out of the result, but not out of the gradient.

    So a side that may give one gets ones, in place of its inputs, whenever it is not taken.
    """
    results = function(*arguments)
    given = {each for each in arguments if isinstance(each, IrValue)}
    tensors = [each for each in results if isinstance(each, IrValue)]
    inside = inputs_first(tensors, lambda value: [] if value in given else value.inputs)
    if not any(value.op in _MAY_GIVE_NAN for value in inside if value not in given):
        return results
    guarded = {
        x: ir.where(is_taken, x, x.graph.constant(1, x.dtype))
        for x in given
        if x.is_float and x.depends_on_inputs
    }
    return function(
        *(guarded.get(each, each) if isinstance(each, IrValue) else each for each in arguments)
    )


def _either(condition: IrValue, first: Any, second: Any) -> Any:
    if first is second:
        return first
    if not isinstance(first, IrValue) or not isinstance(second, IrValue):
        raise UnsupportedError("its two sides give different lists")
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

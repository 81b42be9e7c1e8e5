"""From what a model adds to its attention scores, to the mask that Keras's layer takes.

People write `(1 - mask) * -1e9`, `where(mask, 0, -inf)` and many others. Each is a function of one
condition, with 0 for a step that counts, and a number far below that for one that does not.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np

from .. import ir
from ..ir import IrValue
from ..passes.indices import ramp_of
from ..rules import MissError, again, require

HIDDEN = -9999  # A score that is lowered by this much has no weight after a softmax.
_REARRANGING = ("reshape", "transpose", "getitem", "broadcast_to", "tile")


class Choice(NamedTuple):
    """A tensor that is `if_true` where the condition holds, and `if_false` elsewhere."""

    condition: IrValue
    if_true: Any
    if_false: Any

    def where_it_is(self, wanted: Any) -> IrValue:
        if self.if_true == wanted:
            return self.condition
        return ir.apply("logical_not", self.condition)


def _result_for(y: IrValue, numbers: list[Any]) -> Any:
    constants = [y.graph.constant(number, x.dtype) for number, x in zip(numbers, y.inputs)]
    return again(y, constants).number


def _of_two_conditions(y: IrValue, first: Choice, second: Choice) -> Choice:
    """Such as `maximum(padding, future)`. One of the four cases differs from the other three."""
    table = {(a, b): _result_for(y, [a, b]) for a in first[1:] for b in second[1:]}
    results = list(table.values())
    odd = [case for case, result in table.items() if results.count(result) == 1]
    require(len(odd) == 1 and len(table) == 4, "it has more than two values")
    both = ir.apply("logical_and", first.where_it_is(odd[0][0]), second.where_it_is(odd[0][1]))
    return Choice(both, table[odd[0]], next(each for each in results if each != table[odd[0]]))


def choice_of(y: IrValue, depth: int = 16) -> Choice:
    """The tensor as a function of one condition: `(1 - mask) * -1e9` is 0 if `mask`, else -1e9."""
    require(depth, "it is computed in too many steps")
    if y.dtype == "bool" and not (y.op == "cast" and y.inputs[0].is_float):
        return Choice(y, True, False)
    if y.is_constant:
        values = np.unique(y.array).tolist()
        require(len(values) == 2 and not (y.weight and not y.weight.is_constant), "it is no mask")
        return Choice(y.graph.constant(y.array == values[1]), values[1], values[0])
    if y.op == "input":  # Whole numbers that end up as a mask are ones and zeros.
        require("int" in y.dtype, "floats may be a soft mask")
        return Choice(ir.cast(y, "bool"), 1, 0)
    if y.op in _REARRANGING:
        inner = choice_of(y.inputs[0], depth - 1)
        return inner._replace(
            condition=again(y, [ir.broadcast_to(inner.condition, y.inputs[0].shape)])
        )
    require(y.op in ir.ELEMENTWISE_OPS, "it is more than a mask")
    parts = [None if x.number is not None else choice_of(x, depth - 1) for x in y.inputs]
    choices = [part for part in parts if part]
    conditions = {id(choice.condition) for choice in require(choices, "it is one number")}
    if len(conditions) == 2 == len(parts):
        return _of_two_conditions(y, *choices)
    require(len(conditions) == 1, "it depends on several conditions")
    results = (
        _result_for(y, [part[case] if part else x.number for part, x in zip(parts, y.inputs)])
        for case in (1, 2)
    )
    return Choice(choices[0].condition, *results)


def kept_by_adding(y: IrValue) -> list[IrValue]:
    """The conditions under which a score stays as it is, for a tensor that is added to it."""
    if y.op == "add" and all(x.number is None for x in y.inputs):
        return [condition for x in y.inputs for condition in kept_by_adding(x)]
    choice = choice_of(y)
    low, high = sorted(choice[1:])
    require(high == 0 and low <= HIDDEN, "it is a bias, which Keras's attention cannot take")
    return [choice.where_it_is(0)]


def _parts_of(condition: IrValue) -> list[IrValue]:
    """`[a, b, c]` for `a and b and c`."""
    while condition.op == "broadcast_to":
        condition = condition.inputs[0]
    if condition.op == "logical_and":
        return [part for x in condition.inputs for part in _parts_of(x)]
    if condition.op == "logical_not" and condition.inputs[0].op == "logical_not":
        return _parts_of(condition.inputs[0].inputs[0])
    return [condition]


def _is_causal(condition: IrValue) -> bool:
    """Whether each query may look at just the keys up to its own place."""
    if condition.rank < 2 or set(condition.shape[:-2]) - {1} or 1 in condition.shape[-2:]:
        return False
    if condition.op == "reshape" and condition.inputs[0].shape[-2:] == condition.shape[-2:]:
        return _is_causal(condition.inputs[0])
    if condition.op == "getitem" and condition.inputs[0].is_constant:
        is_a_corner = all(not item.start and item.step == 1 for item in condition["index"])
        return is_a_corner and _is_causal(condition.inputs[0])
    if condition.is_constant:
        return bool(np.all(condition.array == np.tril(np.ones(condition.array.shape[-2:], bool))))
    is_negated = condition.op == "logical_not"
    test = condition.inputs[0] if is_negated else condition
    # For each test: what `first - second` must be, as (start, step by query, step by key).
    wanted = {"less_equal": (0, -1, 1), "greater_equal": (0, 1, -1), "less": (-1, -1, 1)}
    if is_negated:
        wanted = {"greater": (0, -1, 1), "less": (0, 1, -1), "greater_equal": (-1, -1, 1)}
    with contextlib.suppress(MissError):
        require(test.op in wanted, "it is no comparison")
        ramp = ramp_of(test.inputs[0]).plus(ramp_of(test.inputs[1]), -1)
        start, by_query, by_key = wanted[test.op]
        return ramp == (start, {-2: by_query, -1: by_key})
    return False


class Mask(NamedTuple):
    """`tensor` has what `use_causal_mask` does not say."""

    tensor: IrValue | None
    is_causal: bool

    @property
    def may_hide_every_key(self) -> bool:
        """Whether that can happen to a query, in a sample that is not all padding."""
        return self.tensor is not None and (self.is_causal or self.tensor.shape[-2] != 1)


def mask_of(conditions: list[IrValue]) -> Mask:
    """Each condition has the scores' four axes."""
    parts = [part for condition in conditions for part in _parts_of(condition)]
    others = [ir.with_rank(part, 4) for part in parts if not _is_causal(part)]
    both = functools.partial(ir.apply, "logical_and")
    return Mask(functools.reduce(both, others) if others else None, len(others) < len(parts))

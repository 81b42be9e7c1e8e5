"""From what a model adds to its attention scores, to the mask that Keras's layer takes.

People write `(1 - mask) * -1e9`, `where(mask, 0, -inf)` and many others. Each is a function of one
condition, with 0 for a step that counts, and a number far below that for one that does not.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from .. import ir
from ..ir import IrValue
from ..passes.indices import Ramp, ramp_of
from ..rules import MissError, again, require, rule

HIDDEN = -9999  # A score that is lowered by this much has no weight after a softmax.
_REARRANGING = ("reshape", "transpose", "getitem", "broadcast_to", "tile")
# For each comparison, what `left - right` is in a causal mask. Queries are axis -2, and keys -1.
_CAUSAL = {
    "less_equal": Ramp(0, {-2: -1, -1: 1}),  # key <= query
    "greater_equal": Ramp(0, {-2: 1, -1: -1}),  # query >= key
    "less": Ramp(-1, {-2: -1, -1: 1}),  # key < query + 1
}
_CAUSAL_IF_NEGATED = {
    "greater": _CAUSAL["less_equal"],
    "less": _CAUSAL["greater_equal"],
    "greater_equal": _CAUSAL["less"],
}


class Choice(NamedTuple):
    """A tensor that is `if_true` where the condition holds, and `if_false` elsewhere."""

    condition: IrValue
    if_true: Any
    if_false: Any

    @property
    def numbers(self) -> tuple[Any, Any]:
        return self.if_true, self.if_false

    def where_it_is(self, wanted: Any) -> IrValue:
        """The condition that holds where the tensor has `wanted`, one of its two numbers."""
        if self.if_true == wanted:
            return self.condition
        return ir.apply("logical_not", self.condition)


def _result_for(y: IrValue, numbers: list[Any]) -> Any:
    """What the operation that made `y` gives if its operands are these numbers."""
    constants = [y.graph.constant(number, x.dtype) for number, x in zip(numbers, y.inputs)]
    return again(y, constants).number


def _of_two_conditions(y: IrValue, first: Choice, second: Choice) -> Choice:
    """The choice for an operation on two others, such as `maximum(padding, future)`.

    One of the four cases must differ from the other three. That case is the new condition.
    """
    table = {(a, b): _result_for(y, [a, b]) for a in first.numbers for b in second.numbers}
    results = list(table.values())
    odd_cases = [case for case, result in table.items() if results.count(result) == 1]
    # The table has fewer than four cases if a choice has the same number on both sides.
    require(len(odd_cases) == 1 and len(table) == 4, "it has more than two values")
    first_number, second_number = odd_cases[0]
    both = ir.apply(
        "logical_and", first.where_it_is(first_number), second.where_it_is(second_number)
    )
    odd_result = table[first_number, second_number]
    usual_result = next(result for result in results if result != odd_result)
    return Choice(both, odd_result, usual_result)


def _of_elementwise(y: IrValue, depth: int) -> Choice:
    """The choice for an elementwise operation, each of whose operands is a number or a choice."""
    # None stands for an operand that is one number everywhere.
    operands = [None if x.number is not None else choice_of(x, depth - 1) for x in y.inputs]
    choices = require([choice for choice in operands if choice], "it is one number")
    condition_count = len({id(choice.condition) for choice in choices})
    if condition_count == 2 and len(operands) == 2:
        return _of_two_conditions(y, *choices)
    require(condition_count == 1, "it depends on several conditions")
    if_true = [choice.if_true if choice else x.number for choice, x in zip(operands, y.inputs)]
    if_false = [choice.if_false if choice else x.number for choice, x in zip(operands, y.inputs)]
    return Choice(choices[0].condition, _result_for(y, if_true), _result_for(y, if_false))


def choice_of(y: IrValue, depth: int = 16) -> Choice:
    """The tensor as a function of one condition: `(1 - mask) * -1e9` is 0 if `mask`, else -1e9."""
    require(depth, "it is computed in too many steps")
    # A boolean tensor is its own condition. One that is cast from floats is followed further back.
    if y.dtype == "bool" and not (y.op == "cast" and y.inputs[0].is_float):
        return Choice(y, if_true=True, if_false=False)
    if y.is_constant:
        values = np.unique(y.array).tolist()
        is_a_variable = y.weight and not y.weight.is_constant
        require(len(values) == 2 and not is_a_variable, "it is no mask")
        low, high = values
        return Choice(y.graph.constant(y.array == high), if_true=high, if_false=low)
    if y.op == "input":  # Whole numbers that end up as a mask are ones and zeros.
        require("int" in y.dtype, "floats may be a soft mask")
        return Choice(ir.cast(y, "bool"), if_true=1, if_false=0)
    if y.op in _REARRANGING:  # The numbers stay, and the condition is rearranged in the same way.
        inner = choice_of(y.inputs[0], depth - 1)
        condition = ir.broadcast_to(inner.condition, y.inputs[0].shape)
        return inner._replace(condition=again(y, [condition]))
    require(y.op in ir.ELEMENTWISE_OPS, "it is more than a mask")
    return _of_elementwise(y, depth)


def kept_by_adding(y: IrValue) -> list[IrValue]:
    """The conditions under which a score stays as it is, for a tensor that is added to it."""
    if y.op == "add" and all(x.number is None for x in y.inputs):  # Such as `padding + future`.
        return [condition for x in y.inputs for condition in kept_by_adding(x)]
    choice = choice_of(y)
    low, high = sorted(choice.numbers)
    require(high == 0 and low <= HIDDEN, "it is a bias, which Keras's attention cannot take")
    return [choice.where_it_is(0)]


def _parts_of(condition: IrValue) -> list[IrValue]:
    """`[a, b, c]` for `a and b and c`."""
    while condition.op == "broadcast_to":
        condition = condition.inputs[0]
    if condition.op == "logical_and":
        return [part for x in condition.inputs for part in _parts_of(x)]
    if condition.op == "logical_not" and condition.inputs[0].op == "logical_not":
        return _parts_of(condition.inputs[0].inputs[0])  # `not not a` is `a`.
    return [condition]


def _compares_places_causally(condition: IrValue) -> bool:
    """Whether the condition is `key <= query` on counted places, in any spelling."""
    is_negated = condition.op == "logical_not"
    comparison = condition.inputs[0] if is_negated else condition
    differences = _CAUSAL_IF_NEGATED if is_negated else _CAUSAL
    if comparison.op not in differences:
        return False
    left, right = comparison.inputs
    try:
        difference = ramp_of(left).minus(ramp_of(right))
    except MissError:
        return False
    return difference == differences[comparison.op]


def _is_causal(condition: IrValue) -> bool:
    """Whether each query may look at just the keys up to its own place."""
    if condition.rank < 2 or set(condition.shape[:-2]) - {1} or 1 in condition.shape[-2:]:
        return False  # It is not one matrix of (queries, keys).
    if condition.op == "reshape" and condition.inputs[0].shape[-2:] == condition.shape[-2:]:
        return _is_causal(condition.inputs[0])  # Only leading axes of size 1 come or go.
    if condition.op == "getitem" and condition.inputs[0].is_constant:
        # As in `stored_mask[:length, :length]`: the top left of a causal mask is causal too.
        is_a_corner = all(not item.start and item.step == 1 for item in condition["index"])
        return is_a_corner and _is_causal(condition.inputs[0])
    if condition.is_constant:
        lower_triangle = np.tril(np.ones(condition.array.shape[-2:], bool))
        return bool(np.all(condition.array == lower_triangle))
    return _compares_places_causally(condition)


class Mask(NamedTuple):
    """A mask as Keras takes it: `is_causal` for `use_causal_mask`, and `tensor` for the rest."""

    tensor: IrValue | None
    is_causal: bool

    @property
    def may_hide_every_key(self) -> bool:
        """Whether a query may be left without any key, in a sample that is not all padding."""
        # Axis -2 is the queries'. With size 1 there, all of them see the same keys. But a causal
        # mask leaves the first query only the first key, which may be padding.
        return self.tensor is not None and (self.is_causal or self.tensor.shape[-2] != 1)


def mask_of(conditions: list[IrValue]) -> Mask:
    """The mask under which all the conditions hold. Each has the scores' four axes."""
    parts = [part for condition in conditions for part in _parts_of(condition)]
    non_causal = [ir.with_rank(part, 4) for part in parts if not _is_causal(part)]
    tensor = None
    if non_causal:
        tensor = functools.reduce(functools.partial(ir.apply, "logical_and"), non_causal)
    return Mask(tensor, is_causal=len(non_causal) < len(parts))


@rule("where")
def hidden_rows_without_nan(y: IrValue) -> IrValue:
    """`where(isnan(softmax(scores)), 0, softmax(scores))`, in a form with a finite gradient.

    PyTorch writes that for a query that may see no key, whose scores are all minus infinity. The
    NaN that it hides would still reach the weights, so such a row gets scores of 0 first.
    """
    is_nan, zeros, shares = y.inputs
    is_a_guard = is_nan.op == "isnan" and is_nan.inputs == [shares] and zeros.number == 0
    require(is_a_guard and shares.op == "softmax", "it guards no softmax")
    scores, axis = shares.inputs[0], shares["axis"]
    is_hidden = ir.apply("equal", ir.reduce("max", scores, [axis]), -math.inf)
    safe_shares = ir.along_axis("softmax", ir.where(is_hidden, zeros, scores), axis)
    return ir.where(is_hidden, zeros, safe_shares)

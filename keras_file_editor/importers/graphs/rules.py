"""A rule rewrites one value of the graph. Rules run until none of them changes anything."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from . import ir
from .ir import IrGraph, IrValue

_LOG = logging.getLogger(__name__)
_MOST_SWEEPS = 50
_Found = TypeVar("_Found")


class MissError(Exception):
    """The rule does not apply here. The message says why, and shows in the debug log."""


class Rule(NamedTuple):
    """`rewrite` gets the result of one of the `ops`, and gives the value to take its place."""

    ops: tuple[str, ...]
    rewrite: Callable[[IrValue], IrValue]


def rule(*ops: str) -> Callable[[Callable[[IrValue], IrValue]], Rule]:
    """A decorator that makes a function the `Rule` for the results of these operations."""
    return lambda rewrite: Rule(ops, rewrite)


def require(condition: _Found | None, why_not: str) -> _Found:
    """Returns `condition` if it is true, and otherwise makes the rule miss for this reason."""
    if not condition:
        raise MissError(why_not)
    return condition


def require_input(y: IrValue, *ops: str) -> IrValue:
    """The first input of `y`. The rule misses unless one of these operations made it."""
    require(y.inputs[0].op in ops, "another operation comes before it")
    return y.inputs[0]


def either_order(y: IrValue) -> list[tuple[IrValue, IrValue]]:
    """The two inputs of `y` as `[(a, b), (b, a)]`, for an operation whose order does not matter."""
    first, second = y.inputs
    return [(first, second), (second, first)]


def has_one_use(value: IrValue) -> bool:
    return len(value.uses) == 1


def scalar(value: IrValue) -> float | None:
    """The number, if the value is a single one that does not train."""
    number = value.number
    has_one_element = set(value.shape) <= {1}
    return number if isinstance(number, int | float) and has_one_element else None


def is_about(value: float | None, wanted: float) -> bool:
    """Whether a constant is `wanted`, but for rounding: 0.70710677 counts as `sqrt(0.5)`."""
    return value is not None and abs(value - wanted) <= 1e-5 * abs(wanted)


def again(y: IrValue, inputs: Sequence[IrValue], **changes: Any) -> IrValue:
    """The operation that made `y`, on other inputs, and with these attributes changed."""
    attributes = y.node.attributes | changes
    if y.op in ir.ELEMENTWISE_OPS:
        return ir.apply(y.op, *inputs, **attributes)
    if y.op in ir.REDUCTIONS:
        return ir.reduce(y.op, inputs[0], **attributes)
    if y.op in ir.ALONG_AN_AXIS:
        return ir.along_axis(y.op, inputs[0], **attributes)
    if "layer" in attributes:  # It is the call of a layer with one input, such as a Dropout.
        return ir.with_input(y, inputs[0])
    return getattr(ir, y.op)(*inputs, **attributes)  # Such as `ir.reshape(x, shape=...)`.


def _try(candidate: Rule, value: IrValue) -> bool:
    """Applies the rule to the value, and returns whether that replaced it."""
    graph = value.graph
    graph.site = value.node.site  # New nodes get the name and the nested model of the old one.
    try:
        new = candidate.rewrite(value)
    except MissError as miss:
        _LOG.debug("%s misses %s: %s", candidate.rewrite.__name__, graph.site.description, miss)
        new = value
    if new is not value:
        graph.replace(value, new)
    graph.drop_unused()  # Even a rule that misses may have added nodes.
    return new is not value


def run(graph: IrGraph, rules: Iterable[Rule]) -> None:
    """Sweeps the graph until no rule changes it. At each node, the first rule that applies wins."""
    by_op: dict[str, list[Rule]] = {}
    for candidate in rules:
        for op in candidate.ops:
            by_op.setdefault(op, []).append(candidate)
    for _ in range(_MOST_SWEEPS):
        has_changed = False
        for node in graph.recount_uses():
            # A rule rewrites a node's first output, which has no uses once it is replaced.
            if node.op in by_op and node.outputs[0].uses:
                has_changed |= any(_try(candidate, node.outputs[0]) for candidate in by_op[node.op])
        if not has_changed:
            return

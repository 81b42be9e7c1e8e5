"""Which nodes of a training graph are likely to be its model's, and which inputs only steer it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ...model.trace import Port, TracedOp, upstream, with_inner_ops, without_identities
from .tf_frames import needed_to_run

_FOR_TRAINING = re.compile(r"(^|/)(gradients|gradient_tape|save|report_uninitialized\w*)(_\d+)?/")
_UPDATES_SAVES_OR_LOGS = re.compile(r"Apply|Assign|Scatter(Add|Sub|Update)|Summary|^Save|^Restore")
_OF_A_LOSS = re.compile(
    r"CrossEntropy|^(Mean|Sum|Square|SquaredDifference|Sub|Pow|Neg|Log|Abs|Sqrt|L2Loss|Equal|Cast"
    r"|ArgMax|Slice|Shape|Rank|Size|ZerosLike|Maximum|Minimum|ClipByValue|InTopK.*)$"
)
_OF_A_NORMALIZATION = re.compile(r"(^|/)(batchnorm|moments)(_\d+)?/")
_TRAINING_FLAG = re.compile(r"train|phase|learning|dropout", re.IGNORECASE)
_PREDICTION_FLAG = re.compile(r"(^|is_?|_)(test|infer|eval)", re.IGNORECASE)
_DIFFERS_IN_TRAINING = re.compile(r"Random|FusedBatchNorm|Assign|SquaredDifference")
_MOVING_AVERAGE = re.compile(r"(.*AssignMovingAvg(_\d+)?)/.*")
_TELLING_NAME = re.compile(r"logit|output|pred|prob|score|softmax|^y(_|$)", re.IGNORECASE)


def is_for_training(op: TracedOp) -> bool:
    return bool(_FOR_TRAINING.search(op.name) or _UPDATES_SAVES_OR_LOGS.search(op.type))


def _is_one_value(op: TracedOp) -> bool:
    return op.type == "Placeholder" and not Port(op).shape


def likely_outputs(ends: list[TracedOp]) -> list[TracedOp]:
    """The last nodes before the labels come in, the likeliest first. A notebook's graph may have
    several copies of the network, and the last of them is the one that was trained.
    """
    ops = upstream(map(Port, ends))
    data: dict[TracedOp, frozenset[TracedOp]] = {}
    weighted: set[TracedOp] = set()
    users: dict[TracedOp, list[TracedOp]] = {}
    for op in (op for op in ops if not is_for_training(op)):
        sources = [port.op for port in op.inputs]
        is_data = op.type == "Placeholder" and not _is_one_value(op)
        data[op] = frozenset([op] if is_data else ()).union(
            *(data.get(each, ()) for each in sources)
        )
        if op.weight or not weighted.isdisjoint(sources):
            weighted.add(op)
        for source in sources:
            users.setdefault(source, []).append(op)

    # A model's own operation leads to another with weights. What follows the last is the loss.
    leads_to_weights: set[TracedOp] = set()
    for op in reversed(list(data)):
        takes_a_weight = any(
            port.op in weighted and not data.get(port.op) and port.shape != () for port in op.inputs
        )
        if (data[op] and takes_a_weight and op.type != "AddN") or op in leads_to_weights:
            leads_to_weights.update(port.op for port in op.inputs)
    of_the_loss: set[TracedOp] = set()
    for op in data:
        sources = [port.op for port in op.inputs if data.get(port.op)]
        takes_labels = any(each not in weighted for each in sources) and not weighted.isdisjoint(
            sources
        )
        is_of_a_loss = takes_labels or _OF_A_LOSS.search(op.type) or "loss" in op.name.lower()
        if _OF_A_NORMALIZATION.search(op.name):  # It takes means and squares, as a loss does.
            is_of_a_loss = False
        if op not in leads_to_weights and (is_of_a_loss or not of_the_loss.isdisjoint(sources)):
            of_the_loss.add(op)
    own = {
        op for op in weighted if data[op] and op not in of_the_loss and op not in leads_to_weights
    }
    own = {op for op in own if "while" not in op.scope}  # A step of a loop can be no output.
    last = [
        op
        for op in own
        if own.isdisjoint(users.get(op, ())) or _TELLING_NAME.search(op.name.rpartition("/")[2])
    ]
    return sorted(
        last, key=lambda op: (bool(_TELLING_NAME.search(op.name)), op.position), reverse=True
    )


def _users(ops: list[TracedOp]) -> dict[TracedOp, list[TracedOp]]:
    users: dict[TracedOp, list[TracedOp]] = {}
    for op in ops:
        for port in op.inputs:
            users.setdefault(without_identities(port).op, []).append(op)
    return users


def _is_a_draw(op: TracedOp) -> bool:
    while op.type in ("Add", "AddV2", "Mul"):  # These move it to its range.
        op = op.inputs[0].op
    return op.type == "RandomUniform"


def _values_without_dropout(
    op: TracedOp, users: dict[TracedOp, list[TracedOp]], is_turned: bool = False
) -> Iterator[float]:
    """`uniform >= rate` keeps all for 0, and `floor(keep_prob + uniform)` for 1."""
    for user in users.get(op, ()):
        draws = any(_is_a_draw(port.op) for port in user.inputs)
        if draws and user.type in ("GreaterEqual", "Add", "AddV2"):
            yield float((user.type != "GreaterEqual") != is_turned)
        elif user.type in ("Sub", "Cast") and not draws:
            yield from _values_without_dropout(user, users, is_turned != (user.type == "Sub"))


def _may_differ_in_training(ops: list[TracedOp]) -> bool:
    """Whether any operation, also in a branch, draws at random or takes a batch's statistics."""
    return any(_DIFFERS_IN_TRAINING.search(op.type) for op in with_inner_ops(ops))


def steering_inputs(outputs: list[Port]) -> dict[str, Any]:
    """The inputs that only switch training on or set its dropout, with their values for
    predictions.
    """
    ops = needed_to_run(outputs)  # A branch between two constants only waits for its condition.
    found: dict[str, Any] = {}
    candidates = list(filter(_is_one_value, ops))
    users = _users(ops) if candidates else {}
    for op in candidates:
        if op.dtypes[0] == "bool":
            if _PREDICTION_FLAG.search(op.name):
                found[op.name] = True
            elif _TRAINING_FLAG.search(op.name) or _may_differ_in_training(ops):
                found[op.name] = False
        elif values := list(_values_without_dropout(op, users)):
            found[op.name] = values[0]
        elif "keep_prob" in op.name and any(each.subgraphs or each.type == "Enter" for each in ops):
            found[op.name] = 1.0  # A `DropoutWrapper` uses it inside the loop.
    return found


def momentums_in(graph: Any) -> set[float | None]:
    """The momentums with which a GraphDef updates moving averages. None for one that is computed.

    An update is `average -= (average - value) * decay`, in a scope called `AssignMovingAvg`.
    """
    momentums: set[float | None] = set()
    for nodes in graph.node, *(function.node_def for function in graph.library.function):
        by_scope: dict[str, float | None] = {}
        for node in nodes:
            if node.op.startswith("FusedBatchNorm") and "exponential_avg_factor" in node.attr:
                if (factor := node.attr["exponential_avg_factor"].f) != 1:  # 1 updates nothing.
                    momentums.add(round(1 - factor, 6))
            elif found := _MOVING_AVERAGE.fullmatch(node.name):
                by_scope.setdefault(found[1], None)
                if node.op == "Const" and node.name.endswith("/decay"):
                    decays = node.attr["value"].tensor.float_val
                    by_scope[found[1]] = round(1 - decays[0], 6) if decays else None
        momentums.update(by_scope.values())
    return momentums

"""Which variables a traced graph changes when it runs."""

from __future__ import annotations

import re
from typing import Any

from ...model import trace
from ...model.trace import TracedOp
from . import tf_trace_run

_CHANGES_A_VARIABLE = re.compile(r"Assign|ResourceScatter|ResourceApply")


def assigned_by(ops: list[TracedOp]) -> frozenset[str]:
    """The paths of the variables that these operations change."""
    targets = (op.inputs[0].op.weight for op in ops if "Assign" in op.type and op.inputs)
    return frozenset(weight.path for weight in targets if weight)


def assigned_in_branches(ops: list[TracedOp], library: Any) -> set[str]:
    """The paths of the variables that a loop, or a branch on the data, may change.

    It does not follow a variable into the functions. If one of those assigns, each variable that
    is passed in counts, or of those only the ones that do not train.
    """
    paths: set[str] = set()
    for op in (op for op in ops if op.subgraphs):
        if not any(map(_CHANGES_A_VARIABLE.search, tf_trace_run.types_run_by(op, library))):
            continue
        sources = trace.upstream(op.inputs[:1])  # Of a branch's condition.
        is_decided = not any(each.type in ("Placeholder", "VarHandleOp") for each in sources)
        if is_decided and "While" not in op.type:
            continue
        passed = (trace.without_identities(port).op.weight for port in op.inputs)
        weights = [weight for weight in passed if weight and not weight.is_constant]
        states = [weight for weight in weights if not weight.trains]
        paths.update(weight.path for weight in states or weights)
    return paths

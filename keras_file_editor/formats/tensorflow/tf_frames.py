"""TensorFlow 1's loops and branches, which freezing also writes, as a `While` and an `If`.

They lie in the graph itself. Each variable of a loop goes round

    Enter -> Merge -> Switch -> (the body) -> NextIteration -> Merge, and leaves by Switch -> Exit.

Each tensor that a branch reads passes a Switch, and a Merge takes whichever side has run.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping

from ...base.ordering import inputs_first
from ...model.trace import Port, Subgraph, TracedOp, constant_at, without_identities

# `tf.cond` writes a Switch, with two outputs. `tf.switch_case` writes a _SwitchN, with N.
_SWITCHES = ("Switch", "RefSwitch", "_SwitchN")
_ENTERS = ("Enter", "RefEnter")
# For each condition around an operation, the side that it lies on: 1 for true, or a Case's index.
Sides = Mapping[Port, int]


def _is_in_a_loop(merge: TracedOp) -> bool:
    return merge.type == "Merge" and any(port.op.type == "NextIteration" for port in merge.inputs)


def _is_a_pivot(op: TracedOp) -> bool:
    """Whether waiting for it only puts an operation into a loop's body, or on a branch's side."""
    while op.type == "Identity":
        op = op.inputs[0].op
    if op.type == "NoOp":
        return any(map(_is_a_pivot, op.control_inputs))
    return op.type in _SWITCHES or _is_in_a_loop(op)


def pivots_of(op: TracedOp) -> list[TracedOp]:
    """Of all that it waits for, those without which it would compute something else."""
    return [each for each in op.control_inputs if _is_a_pivot(each)]


def needed_to_run(ports: Iterable[Port]) -> list[TracedOp]:
    return inputs_first(
        [port.op for port in ports], lambda op: [*(p.op for p in op.inputs), *pivots_of(op)]
    )


def _condition_of(op: TracedOp) -> Port | None:
    """For the Switch of a branch."""
    is_a_branch = op.type in _SWITCHES and op.inputs[1].op.type != "LoopCond"
    return without_identities(op.inputs[1]) if is_a_branch else None


def _sides_at(port: Port, sides: Mapping[TracedOp, Sides]) -> Sides:
    condition = _condition_of(port.op)
    return {**sides.get(port.op, {}), **({condition: port.number} if condition else {})}


def _sides(ops: list[TracedOp]) -> dict[TracedOp, Sides]:
    sides: dict[TracedOp, Sides] = {}
    for op in ops:
        given = [_sides_at(port, sides) for port in op.inputs]
        if op.type == "Merge" and not _is_in_a_loop(op):
            sides[op] = {key: side for key, side in given[0].items() if given[-1].get(key) == side}
        else:
            given += [sides.get(each, {}) for each in op.control_inputs]
            sides[op] = {key: side for each in given for key, side in each.items()}
    return sides


def those_that_may_run(ops: list[TracedOp]) -> list[TracedOp]:
    """Without those on the side that a constant condition rules out."""

    def is_ruled_out(condition: Port, side: int) -> bool:
        # An index rules nothing out, because one that is out of range takes the last side.
        return condition.dtype == "bool" and constant_at(condition) not in (None, side)

    if not any(op.type in _SWITCHES for op in ops):
        return ops
    return [
        op
        for op, sides in _sides(ops).items()
        if not any(itertools.starmap(is_ruled_out, sides.items()))
    ]


def _as_a_while(
    merges: list[TracedOp], unchanged: list[TracedOp], users: Mapping[Port, list[TracedOp]]
) -> None:
    def user_of(port: Port, kinds: tuple[str, ...]) -> TracedOp | None:
        return next(
            (op for op in users.get(port, ()) if op.type in kinds and op.inputs[0] == port), None
        )

    def source_of(merge: TracedOp, kinds: tuple[str, ...]) -> Port:
        return next(port.op.inputs[0] for port in merge.inputs if port.op.type in kinds)

    def switch_of(merge: TracedOp) -> TracedOp:
        """A variable that only the condition reads has none, and gets one that nothing uses."""
        found = (op for op in users[Port(merge)] if op.type in _SWITCHES and not _condition_of(op))
        return next(found, TracedOp(merge.name, "Switch"))

    switches = [*map(switch_of, merges)]
    test = next(each.inputs[1].op for each in switches if each.inputs)
    passed = [*map(Port, unchanged)]
    updated = [source_of(merge, ("NextIteration",)) for merge in merges]
    subgraphs = {
        "cond": Subgraph([*map(Port, merges), *passed], test.inputs),
        "body": Subgraph([*(Port(each, 1) for each in switches), *passed], [*updated, *passed]),
    }
    initial = [
        *(source_of(merge, _ENTERS) for merge in merges),
        *(op.inputs[0] for op in unchanged),
    ]
    loop = TracedOp(
        test.name, "While", initial, position=test.position, subgraphs=lambda: subgraphs
    )
    loop.dtypes = [op.dtypes[0] for op in (*merges, *unchanged)]
    for number, switch in enumerate(switches):
        if leaving := user_of(Port(switch), ("Exit",)):
            leaving.type, leaving.inputs = "Identity", [Port(loop, number)]


def _as_a_branch(merge: TracedOp, sides: Mapping[TracedOp, Sides]) -> None:
    """Turns a Merge into an If, or into a Case if an index chooses among its inputs."""
    sides_of_inputs = [_sides_at(port, sides) for port in merge.inputs]
    all_sides = set(range(len(merge.inputs)))
    conditions = [
        condition
        for condition in sides_of_inputs[0]
        if {each.get(condition) for each in sides_of_inputs} == all_sides
    ]
    if not conditions:
        return  # It stays a Merge, and is refused by that name.
    condition = conditions[-1]
    inside = inputs_first(
        [port.op for port in merge.inputs],
        lambda op: [] if _condition_of(op) == condition else [port.op for port in op.inputs],
    )
    switches = [op for op in inside if _condition_of(op) == condition]
    results = {each[condition]: port for each, port in zip(sides_of_inputs, merge.inputs)}
    if condition.dtype == "bool":
        merge.type, names = "If", ["else_branch", "then_branch"]
    else:
        merge.type, names = "Case", [f"branch {side}" for side in range(len(results))]
    subgraphs = {
        name: Subgraph([Port(each, side) for each in switches], [results[side]])
        for side, name in enumerate(names)
    }
    merge.subgraphs, merge.dtypes = lambda: subgraphs, merge.dtypes[:1]
    merge.inputs = [condition, *(each.inputs[0] for each in switches)]


def restructure(outputs: list[Port]) -> None:
    """Changes the operations, so a runner must have taken its copy of them before."""
    ops = needed_to_run(outputs)
    if not any(op.type == "Merge" for op in ops):
        return
    sides = _sides(ops)
    branches = [op for op in ops if op.type == "Merge" and not _is_in_a_loop(op)]
    users: dict[Port, list[TracedOp]] = {}
    merges: dict[str, list[TracedOp]] = {}
    unchanged: dict[str, list[TracedOp]] = {}
    for op in ops:
        for port in op.inputs:
            users.setdefault(port, []).append(op)
            if port.op.type in _ENTERS and _is_in_a_loop(op):
                merges.setdefault(port.op.attributes["frame_name"], []).append(op)
        if op.type in _ENTERS and op.attributes["is_constant"]:
            unchanged.setdefault(op.attributes["frame_name"], []).append(op)
    for frame in merges:
        _as_a_while(merges[frame], unchanged.get(frame, []), users)
    for merge in branches:
        _as_a_branch(merge, sides)

"""Statements in a row become a loop if each takes the last one's result, and only numbers differ.

x = block(x, name="stage1_block2")          for number in range(2, 5):
x = block(x, name="stage1_block3")    ->        x = block(x, name=f"stage1_block{number}")
x = block(x, name="stage1_block4")
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from . import tree
from .tree import Function, Loop, Node, Statement, Variable, literal

_FEWEST_STEPS = 3
_COUNTING = ("name", "number", "index")  # A width that changes from step to step stays written out.


def _with_numbers_changed(node: Node, change: Callable[[int], Node], counts: bool = False) -> Node:
    """`change` is called for each number in a name or an index."""
    if counts and tree.is_whole_number(node):
        return change(node.value)
    if counts and isinstance(node.value, str) and node.value:
        pieces = re.split(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])", node.value)
        return tree.text(
            [change(int(p)) if n % 2 else literal(p) for n, p in enumerate(pieces) if p]
        )
    if node.kind in ("keyword", "argument", "call", "operator"):
        counts = node.kind == "keyword" and tree.name_of_keyword(node) in _COUNTING
    parts = [
        _with_numbers_changed(part, change, counts or node.kind == "index") for part in node.parts
    ]
    if node.kind == "text":
        return tree.text(
            [each for part in parts for each in (part.parts if part.kind == "text" else [part])]
        )
    return replace(node, parts=tuple(parts))


class _Step(NamedTuple):
    """A statement as a step of a loop, with `carried` for the result of the step before."""

    skeleton: Node
    numbers: list[int]


_CARRIED, _BLANK = tree.code("carried"), tree.code("number")


def _as_step(statement: Statement, before: Variable) -> _Step:
    numbers: list[int] = []

    def blank(number: int) -> Node:
        numbers.append(number)
        return _BLANK

    value = tree.rewritten(statement.value, lambda n: _CARRIED if n.label is before else n)
    return _Step(_with_numbers_changed(value, blank), numbers)


class _Link(NamedTuple):
    """How a statement follows from the one before it."""

    skeleton: Node
    increases: tuple[int, ...]
    initial: Variable


def _link(first: Statement, second: Statement) -> _Link | None:
    if len(first.targets) != 1 or len(second.targets) != 1 or first.value.kind == "loop":
        return None
    used = [tree.variables_in(each.value) for each in (first, second)]
    initial = next((a for a, b in zip(*used) if b is first.targets[0]), None)
    if initial is None or initial.kind != "tensor":
        return None
    steps = _as_step(first, initial), _as_step(second, first.targets[0])
    increases = tuple(b - a for a, b in zip(steps[0].numbers, steps[1].numbers))
    if steps[0].skeleton != steps[1].skeleton or min(increases, default=0) < 0:
        return None
    return _Link(steps[0].skeleton, increases, initial)


def _loop(run: list[Statement], link: _Link) -> Node:
    starts = _as_step(run[0], link.initial).numbers
    first = next((start for start, more in zip(starts, link.increases) if more == 1), 0)
    carried = tree.variable(Variable("x"))
    counter = tree.variable(Variable("number" if any(link.increases) else "_", "layer"))
    increases = iter(link.increases)

    def counted(start: int) -> Node:
        more = next(increases)
        return tree.linear(counter, more, start - more * first) if more else literal(start)

    step = tree.rewritten(run[0].value, lambda n: carried if n.label is link.initial else n)
    bounds = [first, first + len(run)] if first else [len(run)]
    items = tree.call("range", *map(literal, bounds))
    step = _with_numbers_changed(step, counted)
    return Loop(carried, tree.variable(link.initial), counter, items, step).as_node()


class _Run(NamedTuple):
    """The statements `body[start:stop]`, and how the second follows from the first."""

    start: int
    stop: int
    link: _Link


def _runs(body: list[Statement], fewest_steps: Callable[[Statement], int]) -> Iterator[_Run]:
    """The rows of statements that each follow from the one before in the same way."""
    links = [*itertools.starmap(_link, itertools.pairwise(body))]

    def way_of_following(place: int) -> tuple[Node, tuple[int, ...]] | None:
        link = links[place]
        return (link.skeleton, link.increases) if link else None

    first_free = 0  # Two rows may meet in one statement, which then belongs to the earlier.
    for _, group in itertools.groupby(range(len(links)), way_of_following):
        places = [place for place in group if place >= first_free]
        link = links[places[0]] if places else None
        if link and len(places) + 1 >= fewest_steps(body[places[0]]):
            first_free = places[-1] + 2
            yield _Run(places[0], first_free, link)


def _runs_worth_a_loop(body: list[Statement]) -> list[_Run]:
    """Two calls of a function make a loop only if it has a longer one too, so stages look alike.

    Two layers of one class always do, since each has a long list of arguments.
    """
    long_runs = _runs(body, lambda statement: _FEWEST_STEPS)
    looped = {tree.function_called(body[run.start].value) for run in long_runs} - {None}

    def fewest_steps(statement: Statement) -> int:
        value = statement.value
        makes_a_class = value.kind == "call" and tree.function_called(value.parts[0])
        return 2 if makes_a_class or tree.function_called(value) in looped else _FEWEST_STEPS

    return list(_runs(body, fewest_steps))


def _gathered(statement: Statement, results: list[Variable], into: Variable) -> Statement | None:
    """The statement with `into` in the place of a list of these results, as in a `stack`."""
    wanted = tuple(map(tree.variable, results))

    def change(node: Node) -> Node:
        if node.kind != "list" or wanted[0] not in node.parts:
            return node
        start = node.parts.index(wanted[0])
        if node.parts[start : start + len(wanted)] != wanted:
            return node
        if node.parts == wanted:
            return tree.variable(into)
        star = tree.display("star", [tree.variable(into)])
        return replace(node, parts=(*node.parts[:start], star, *node.parts[start + len(wanted) :]))

    value = tree.rewritten(statement.value, change)
    is_whole = set(results[:-1]).isdisjoint(tree.variables_in(value))
    return replace(statement, value=value) if is_whole else None


def roll(function: Function) -> None:
    body, uses = function.body, tree.uses_in(function.body)
    rolled: list[tuple[int, int, Statement]] = []
    for start, stop, link in _runs_worth_a_loop(body):
        results = [each.targets[0] for each in body[start:stop]]
        others = {n for at, v in enumerate(results[:-1], start) for n in uses[v] if n != at + 1}
        targets = body[stop - 1].targets
        if others:
            into, reader = Variable("steps", is_worth_naming=True), min(others)
            changed = _gathered(body[reader], results, into) if len(others) == 1 else None
            if changed is None:
                continue
            body[reader], targets = changed, (*targets, into)
        rolled.append((start, stop, Statement(targets, _loop(body[start:stop], link))))
    for start, stop, statement in reversed(rolled):
        body[start:stop] = [statement]

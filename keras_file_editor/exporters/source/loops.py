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
_NUMBER_IN_TEXT = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")
_COUNTING = ("name", "number", "index")  # A width that changes from step to step stays written out.


def _text_with_numbers_changed(text: str, change: Callable[[int], Node]) -> Node:
    """For "block2_conv", the f-string of "block", `change(2)` and "_conv"."""
    pieces = []
    for place, piece in enumerate(_NUMBER_IN_TEXT.split(text)):
        if place % 2:  # `split` gives text and numbers in turn.
            pieces.append(change(int(piece)))
        elif piece:
            pieces.append(literal(piece))
    return tree.text(pieces)


def _with_numbers_changed(
    node: Node, change: Callable[[int], Node], may_count: bool = False
) -> Node:
    """The node with `change(number)` in the place of each number in a name or an index.

    `may_count` says that the node itself lies in a name or an index.
    """
    if may_count and tree.is_whole_number(node):
        return change(node.value)
    if may_count and isinstance(node.value, str) and node.value:
        return _text_with_numbers_changed(node.value, change)
    if node.kind == "keyword":
        parts_may_count = tree.name_of_keyword(node) in _COUNTING
    elif node.kind in ("argument", "call", "operator"):
        parts_may_count = False  # Not even in a name: the 2 of `f"{2 * number}"` is no counter.
    else:
        parts_may_count = may_count or node.kind == "index"
    parts = [_with_numbers_changed(part, change, parts_may_count) for part in node.parts]
    if node.kind != "text":
        return replace(node, parts=tuple(parts))
    pieces: list[Node] = []
    for part in parts:  # A piece of this f-string may have become an f-string itself.
        pieces += part.parts if part.kind == "text" else [part]
    return tree.text(pieces)


class _Step(NamedTuple):
    """A statement as a step of a loop.

    For `block(x, name="block2")`, the skeleton is `block(carried, name=f"block{number}")`, and the
    numbers are [2].
    """

    skeleton: Node
    numbers: list[int]


_CARRIED, _BLANK = tree.code("carried"), tree.code("number")


def _as_step(statement: Statement, previous_result: Variable) -> _Step:
    numbers: list[int] = []

    def take_out(number: int) -> Node:
        numbers.append(number)
        return _BLANK

    value = tree.substituted(statement.value, previous_result, _CARRIED)
    skeleton = _with_numbers_changed(value, take_out)
    return _Step(skeleton, numbers)


class _Link(NamedTuple):
    """How a statement follows from the one before it.

    Attributes:
        skeleton: What the two have in common, as in `_Step`.
        increases: By how much each of the skeleton's numbers grows.
        initial: What the first reads in the place where the second reads the first's result.
    """

    skeleton: Node
    increases: tuple[int, ...]
    initial: Variable


def _link(first: Statement, second: Statement) -> _Link | None:
    """How `second` follows from `first`. None unless they could be two steps of one loop."""
    if len(first.targets) != 1 or len(second.targets) != 1 or first.value.kind == "loop":
        return None
    (result,) = first.targets
    # In `b = f(a)` and `c = f(b)`, the second reads `b` where the first reads the initial `a`.
    reads = zip(tree.variables_in(first.value), tree.variables_in(second.value))
    initial = next((by_first for by_first, by_second in reads if by_second is result), None)
    if initial is None or initial.kind != "tensor":
        return None
    step, next_step = _as_step(first, initial), _as_step(second, result)
    increases = tuple(after - before for before, after in zip(step.numbers, next_step.numbers))
    counts_down = min(increases, default=0) < 0
    if step.skeleton != next_step.skeleton or counts_down:
        return None
    return _Link(step.skeleton, increases, initial)


def _loop(run: list[Statement], link: _Link) -> Node:
    """One loop that does what these statements do.

    Its counter runs through the first number that grows by 1, or else from 0. Any other growing
    number is computed from the counter, as in `2 * number + 1`.
    """
    starts = _as_step(run[0], link.initial).numbers
    counter_start = next((n for n, increase in zip(starts, link.increases) if increase == 1), 0)
    carried = tree.variable(Variable("x"))
    counter_noun = "number" if any(link.increases) else "_"
    # Its kind is not "setting", since a class would read that from `self`.
    counter = tree.variable(Variable(counter_noun, "layer"))
    increases = iter(link.increases)

    def from_the_counter(start: int) -> Node:
        increase = next(increases)  # The numbers come in the same order as in `_as_step`.
        if not increase:
            return literal(start)
        return tree.linear(counter, increase, start - increase * counter_start)

    first_step = tree.substituted(run[0].value, link.initial, carried)
    step = _with_numbers_changed(first_step, from_the_counter)
    bounds = [counter_start, counter_start + len(run)] if counter_start else [len(run)]
    items = tree.call("range", *map(literal, bounds))
    return Loop(carried, tree.variable(link.initial), counter, items, step).as_node()


class _Run(NamedTuple):
    """The statements `body[start:stop]`, and how the second follows from the first."""

    start: int
    stop: int
    link: _Link


def _runs(body: list[Statement], fewest_steps: Callable[[Statement], int]) -> Iterator[_Run]:
    """The rows of statements that each follow from the one before in the same way."""
    # `links[place]` joins the statements `place` and `place + 1`.
    links = [*itertools.starmap(_link, itertools.pairwise(body))]

    def way_of_following(place: int) -> tuple[Node, tuple[int, ...]] | None:
        link = links[place]
        return (link.skeleton, link.increases) if link else None

    first_free = 0  # Two rows may meet in one statement, which then belongs to the earlier.
    for _, group in itertools.groupby(range(len(links)), way_of_following):
        places = [place for place in group if place >= first_free]
        if not places:
            continue
        start, stop = places[0], places[-1] + 2  # The last link takes in one more statement.
        link = links[start]
        if link and stop - start >= fewest_steps(body[start]):
            first_free = stop
            yield _Run(start, stop, link)


def _runs_worth_a_loop(body: list[Statement]) -> list[_Run]:
    """The runs that are to become loops, which usually takes three steps.

    Two calls of a function are enough if it also has a longer run, so that stages look alike. Two
    layers of one generated class always are, since each has a long list of arguments.
    """
    long_runs = _runs(body, lambda statement: _FEWEST_STEPS)
    with_a_long_run = {tree.function_called(body[run.start].value) for run in long_runs} - {None}

    def fewest_steps(statement: Statement) -> int:
        value = statement.value
        # In `Block(...)(x)`, the callee `Block(...)` is itself a call of something generated.
        makes_a_generated_layer = value.kind == "call" and tree.function_called(value.callee)
        if makes_a_generated_layer or tree.function_called(value) in with_a_long_run:
            return 2
        return _FEWEST_STEPS

    return list(_runs(body, fewest_steps))


def _gathered(statement: Statement, results: list[Variable], into: Variable) -> Statement | None:
    """The statement with `into` in the place of a list of these results, as in a `stack`.

    `[a, b, c]` becomes `into`, and `[x, a, b, c]` becomes `[x, *into]`. None if the statement
    still reads any result but the last, since a loop leaves only that one in a variable.
    """
    wanted = tuple(map(tree.variable, results))

    def change(node: Node) -> Node:
        if node.kind != "list" or wanted[0] not in node.parts:
            return node
        start = node.parts.index(wanted[0])
        if node.parts[start : start + len(wanted)] != wanted:
            return node
        if node.parts == wanted:
            return tree.variable(into)
        star = tree.compound("star", [tree.variable(into)])
        return replace(node, parts=(*node.parts[:start], star, *node.parts[start + len(wanted) :]))

    value = tree.rewritten(statement.value, change)
    inner_results = set(results[:-1])
    if inner_results.intersection(tree.variables_in(value)):
        return None
    return replace(statement, value=value)


def _outside_readers(
    run: _Run, results: list[Variable], uses: dict[Variable, list[int]]
) -> set[int]:
    """The places of the statements that read a step's result, apart from the next step.

    The last step does not count, since its result is the loop's.
    """
    readers: set[int] = set()
    for place, result in enumerate(results[:-1], run.start):
        readers.update(reader for reader in uses[result] if reader != place + 1)
    return readers


def _is_a_name(node: Node) -> bool:
    return node.kind == "keyword" and tree.name_of_keyword(node) == "name"


def _name_given_in(statement: Statement) -> Node | None:
    """The `"a"` of `Block(name="a")(x)`, if `Block` is a class or a function of ours."""
    value = statement.value
    if value.kind != "call" or not tree.function_called(value.callee):
        return None
    names = [part.passed for part in value.callee.arguments if _is_a_name(part)]
    return names[0] if names and names[0].kind == "literal" else None


def _with_the_name(statement: Statement, name: Node) -> Statement:
    """The statement, with `name` in the place of the name that `_name_given_in` finds."""
    old_name = _name_given_in(statement)

    def change(node: Node) -> Node:
        is_the_name = _is_a_name(node) and node.passed == old_name
        return replace(node, parts=(name,)) if is_the_name else node

    return replace(statement, value=tree.rewritten(statement.value, change))


def _roll_over_names(function: Function) -> None:
    """Make a loop over the names of equal layers, where no counter would give those names.

    `Block(name="block")` and `Block(name="block_1")` become `for name in ("block", "block_1")`.
    """
    body, uses = function.body, tree.uses_in(function.body)
    name = tree.variable(Variable("name", "layer"))
    nameless = [_with_the_name(statement, name) for statement in body]
    for run in reversed(list(_runs(nameless, lambda statement: 2))):
        statements = body[run.start : run.stop]
        names = list(filter(None, map(_name_given_in, statements)))
        counted = [each.stop - each.start for each in _runs(statements, lambda statement: 2)]
        results = [statement.targets[0] for statement in statements]
        if len(names) < len(statements) or counted == [len(statements)]:
            continue
        if any(run.link.increases) or _outside_readers(run, results, uses):
            continue
        carried, initial = tree.variable(Variable("x")), run.link.initial
        step = tree.substituted(nameless[run.start].value, initial, carried)
        loop = Loop(carried, tree.variable(initial), name, tree.compound("tuple", names), step)
        body[run.start : run.stop] = [Statement(statements[-1].targets, loop.as_node())]


def roll(function: Function) -> None:
    """Replace the runs of like statements in the function's body by loops.

    If one later statement reads all the steps' results as a list, the loop collects them in
    `steps`. A run whose inner results are read in any other way stays written out.
    """
    _roll_over_names(function)
    body, uses = function.body, tree.uses_in(function.body)
    loops: list[tuple[_Run, Statement]] = []
    for run in _runs_worth_a_loop(body):
        results = [statement.targets[0] for statement in body[run.start : run.stop]]
        targets = body[run.stop - 1].targets  # The loop assigns what its last step did.
        readers = _outside_readers(run, results, uses)
        if len(readers) > 1:
            continue
        if readers:
            (reader,) = readers
            steps = Variable("steps", is_worth_naming=True)
            reading_the_list = _gathered(body[reader], results, steps)
            if reading_the_list is None:
                continue
            body[reader] = reading_the_list
            targets = (*targets, steps)
        loops.append((run, Statement(targets, _loop(body[run.start : run.stop], run.link))))
    for run, loop in reversed(loops):  # From the back, so that the earlier places stay right.
        body[run.start : run.stop] = [loop]

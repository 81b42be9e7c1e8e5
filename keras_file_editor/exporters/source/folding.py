"""Equal models become one function, and so do equal blocks. Both are found from the wiring."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...base.ordering import inputs_first
from . import tree
from .parameters import Pattern
from .tree import Function, Node, Statement, Variable

# With these limits, the time is linear in the number of layers.
_LONGEST_BLOCK, _MOST_FUNCTIONS, _MOST_TRIES = 160, 40, 300
_MOST_SETTINGS, _MOST_INPUTS = 7, 5  # A function with more reads worse than its copies.


def _functions_in(function: Function) -> list[Function]:
    nodes = (node for each in function.body for node in tree.walk(each.value))
    return [node.label for node in nodes if node.kind == "function"]


def merge_equal_models(functions: list[Function]) -> dict[Function, Function]:
    """`functions` has each after those that it calls. Returns what stands for each of them now."""
    heights: dict[Function, int] = {}
    for function in functions:
        heights[function] = 1 + max(map(heights.__getitem__, _functions_in(function)), default=0)
    kept = {function: function for function in functions}
    arguments: dict[Function, list[Node]] = {}

    def with_arguments(node: Node) -> Node:
        called = tree.function_called(node)
        if called not in arguments:
            return node
        return tree.call(kept[called], *arguments[called], *node.parts[1:])

    for height in sorted(set(heights.values())):
        groups: dict[Any, list[Function]] = {}
        for function in (each for each in functions if heights[each] == height):
            function.rewrite(with_arguments)
            class_name = function.stem if function.kind == "class" else None
            shape = class_name, tree.shape_of(function.body, function.inputs)
            groups.setdefault(shape, []).append(function)
        for first, *others in (group for group in groups.values() if group[1:]):
            pattern = Pattern([each.body for each in (first, *others)])
            if first.kind == "class" or len(pattern.columns) <= _MOST_SETTINGS:
                first.body, first.settings = pattern.body, pattern.settings
                for number, function in enumerate((first, *others)):
                    kept[function], arguments[function] = first, pattern.arguments(number)
    functions[:] = [each for each in functions if kept[each] is each]
    return kept


class Stretch(NamedTuple):
    """Statements in a row, of which only the last gives anything to those that follow."""

    home: Function
    start: int
    stop: int

    @property
    def statements(self) -> list[Statement]:
        return self.home.body[self.start : self.stop]

    @property
    def inputs(self) -> list[Variable]:
        made = {target for each in self.statements for target in each.targets}
        used = (v for each in self.statements for v in tree.variables_in(each.value))
        inputs = dict.fromkeys(v for v in used if v not in made and v.kind != "setting")
        return sorted(inputs, key=lambda each: each.kind != "tensor")


class Block(NamedTuple):
    lines_saved: float
    stretches: list[Stretch]
    pattern: Pattern


def _may_move(statement: Statement) -> bool:
    is_plain = statement.value.kind != "loop" and statement.does != "InputLayer"
    return bool(statement.targets) and is_plain and not statement.sets_an_attribute


def _is_a_chain(stretch: Stretch) -> bool:
    uses = tree.uses_in(stretch.statements)
    inner = stretch.statements[:-1]
    has_one_use = all(len(uses[each]) == 1 for each in stretch.inputs if each.kind == "tensor")
    return has_one_use and all(uses.get(s.targets[0]) == [n + 1] for n, s in enumerate(inner))


def _cuts_a_block_open(group: list[Stretch]) -> bool:
    """The rest of a residual block takes both its shortcut and its branch. A whole block takes one
    tensor of its own, besides a mask that the others share or a skip that it concatenates.
    """
    columns = zip(*(each.inputs for each in group))
    own = [each[0] for each in columns if len(set(each)) == len(each) and each[0].kind == "tensor"]
    joins = (each.value for each in group[0].statements if each.does == "Concatenate")
    skips = {each for value in joins for each in tree.variables_in(value)}
    first = group[0]
    last_made = first.home.body[first.start - 1].targets if first.start else ()
    return len(own) > 1 and set(own) - skips != {*last_made}


def _parts_a_layer_from_its_normalization(group: list[Stretch]) -> bool:
    """A convolution, its BatchNormalization and its activation belong together. So do a sum and its
    activation.
    """

    def is_joint(body: list[Statement], place: int) -> bool:
        before, after = body[place - 1].does if place else "", body[place].does
        if before == "Add":
            return after in ("Activation", "ReLU", "Relu")
        return bool(
            re.search("Conv|Dense", before) and re.search("BatchNorm|Activation|ReLU", after)
        )

    starts = (is_joint(each.home.body, each.start) for each in group)
    return all(starts) or all(is_joint(each.home.body, each.stop) for each in group)


def _has_two_blocks(stretch: Stretch) -> bool:
    """A block of convolutions has one shortcut. A transformer's has two."""
    kinds = [kind for each in stretch.statements for kind in tree.calls_made_by(each)]
    is_of_convolutions = any("Conv" in each for each in kinds)
    has_attention = any("Attention" in each or each == "Softmax" for each in kinds)
    has_a_block = any(
        each.does != "Add" and "Add" in tree.calls_made_by(each) for each in stretch.statements
    )
    return is_of_convolutions and has_a_block and not has_attention


def _as_block(group: list[Stretch]) -> Block | None:
    pattern = Pattern([each.statements for each in group])
    nouns = [each.noun for each in pattern.columns]
    if len(nouns) > _MOST_SETTINGS or nouns.count("name") > 1:
        return None
    # Of two ways to cut a row of blocks, the natural one needs fewer arguments.
    tensors = sum(each.kind == "tensor" for each in group[0].inputs)
    arguments = 0.4 * len(nouns) + 0.8 * (tensors - 1)
    return Block(_lines_saved(group) - arguments * len(group) / 2, group, pattern)


class _Finder:
    def __init__(self, functions: Sequence[Function]) -> None:
        self._kinds: dict[Function, list[int]] = {}
        self._alike: dict[int, list[Stretch]] = {}
        for function in functions:
            self._kinds[function] = [hash(tree.shape_of([each])) for each in function.body]
            self._note_stretches_of(function)

    def _note_stretches_of(self, function: Function) -> None:
        body, kinds, uses = function.body, self._kinds[function], tree.uses_in(function.body)
        last_uses = [max((uses.get(t, [0])[-1] for t in each.targets), default=0) for each in body]
        may_move = [*map(_may_move, body)]
        for last, statement in enumerate(body):
            if not may_move[last] or len(statement.targets) > 1:
                continue
            fingerprint = kinds[last]
            for start in range(last - 1, max(last - _LONGEST_BLOCK, -1), -1):
                if not may_move[start] or last_uses[start] > last:
                    break
                fingerprint = hash((fingerprint, kinds[start], last_uses[start] - start))
                self._alike.setdefault(fingerprint, []).append(Stretch(function, start, last + 1))

    def _repeats_itself(self, stretch: Stretch) -> bool:
        """Two blocks in a row are no block. They will be a loop."""
        kinds = self._kinds[stretch.home][stretch.start : stretch.stop]
        return any(kinds[period:] == kinds[:-period] for period in range(1, len(kinds) // 2 + 1))

    def _cuts_into_a_run(self, stretch: Stretch) -> bool:
        """Calls of one function in a row will be a loop too."""
        body, kinds = stretch.home.body, self._kinds[stretch.home]
        neighbours = range(max(stretch.start - 1, 0), stretch.stop)
        return any(
            tree.function_called(body[n].value) and kinds[n] == kinds[n + 1] for n in neighbours
        )

    def _ends_inside_a_run(self, stretch: Stretch) -> bool:
        """As the first three blocks of a stage do, if that has a fourth."""
        kinds, stop = self._kinds[stretch.home], stretch.stop
        is_a_call = tree.function_called(stretch.statements[-1].value)
        lengths = range(1 if is_a_call else 3, stop - stretch.start)
        return any(kinds[stop - n : stop] == kinds[stop : stop + n] for n in lengths)

    def _blocks_among(self, stretches: list[Stretch]) -> Iterator[Block]:
        groups: dict[Any, list[Stretch]] = {}
        for stretch in stretches:
            groups.setdefault(tree.shape_of(stretch.statements), []).append(stretch)
        for group in (group for group in groups.values() if group[1:]):
            inputs = group[0].inputs
            if len(inputs) > _MOST_INPUTS or _cuts_a_block_open(group):
                continue
            cuts = self._cuts_into_a_run if _is_a_chain(group[0]) else self._ends_inside_a_run
            if any(map(cuts, group)):
                continue
            if _parts_a_layer_from_its_normalization(group) or _has_two_blocks(group[0]):
                continue
            # A stem or a head may look like the blocks, and still be named in another way.
            choices = (each for each in (group, group[1:], group[:-1], group[1:-1]) if each[1:])
            if block := next(filter(None, map(_as_block, choices)), None):
                yield block

    def best_block(self) -> Block | None:
        candidates = [_apart(each) for each in self._alike.values() if each[1:]]
        best, tries = None, 0
        for stretches in sorted(candidates, key=_lines_saved, reverse=True):
            if _lines_saved(stretches) <= (best.lines_saved if best else 0) or tries > _MOST_TRIES:
                break
            if self._repeats_itself(stretches[0]):
                continue
            tries += 1
            for block in self._blocks_among(stretches):
                if block.lines_saved > (best.lines_saved if best else 0):
                    best = block
        return best


def _apart(stretches: list[Stretch]) -> list[Stretch]:
    kept = stretches[:1]
    for stretch in stretches[1:]:
        if stretch.home is not kept[-1].home or stretch.start >= kept[-1].stop:
            kept.append(stretch)
    return kept


def _lines_saved(stretches: list[Stretch]) -> float:
    """Each copy becomes one call, and the function has its `def` and an empty line."""
    home, start, stop = stretches[0]
    count, length = len(stretches), stop - start
    inputs = set(tree.variables_in(home.body[start].value))
    sums = (each.value for each in home.body[stop - 2 : stop] if each.does == "Add")
    if any(inputs.intersection(tree.variables_in(each)) for each in sums):
        length += 3  # A residual block is worth a name, even if it is short.
    return (count - 1) * length - count - 2


def _with_variable(changes: dict[Variable, Variable], node: Node) -> Node:
    is_changed = node.kind == "variable" and node.label in changes
    return tree.variable(changes[node.label]) if is_changed else node


def _function_for(block: Block) -> Function:
    """It gets variables of its own, since the first stretch's last target stays where it is."""
    outer = block.stretches[0].inputs
    own = {
        each: Variable(each.noun, "tensor" if each.kind == "tensor" else "layer") for each in outer
    }
    for each in outer[1:]:
        own[each].is_worth_naming = True
    for target in (target for each in block.pattern.body for target in each.targets):
        own[target] = replace(target, own_name=None)
    change = functools.partial(_with_variable, own)
    *inner, last = [
        Statement(
            tuple(own[t] for t in each.targets), tree.rewritten(each.value, change), each.does
        )
        for each in block.pattern.body
    ]
    body = [*inner, replace(last, targets=())]
    return Function("", "block", [own[each] for each in outer], block.pattern.settings, body)


def fold_blocks(functions: list[Function]) -> None:
    """The block that saves most goes first. A later one may contain it, or lie inside it."""
    for _ in range(_MOST_FUNCTIONS):
        block = _Finder(functions).best_block()
        if block is None:
            return
        function = _function_for(block)
        for number, stretch in reversed(list(enumerate(block.stretches))):
            inputs, last = map(tree.variable, stretch.inputs), stretch.statements[-1]
            value = tree.call(function, *inputs, *block.pattern.arguments(number))
            stretch.home.body[stretch.start : stretch.stop] = [Statement(last.targets, value)]
        functions.append(function)


def share_long_settings(functions: list[Function]) -> None:
    """An initializer that many layers spell out gets a function. One object would give them all
    the same random numbers.
    """

    def is_long(node: Node) -> bool:
        is_an_object = str(node.label).endswith(("_initializer", "_regularizer"))
        return node.kind == "keyword" and is_an_object and len(node.parts[0].parts) > 2

    nodes = (n for each in functions for line in each.body for n in tree.walk(line.value))
    found = [node for node in nodes if is_long(node) and not tree.variables_in(node)]
    counts = Counter(node.parts[0] for node in found)
    shared = {
        node.parts[0]: Function(
            node.label.rpartition("_")[2], "block", body=[Statement((), node.parts[0])]
        )
        for node in found
        if counts[node.parts[0]] > 2
    }

    def change(node: Node) -> Node:
        is_shared = is_long(node) and node.parts[0] in shared
        return tree.keyword(node.label, tree.call(shared[node.parts[0]])) if is_shared else node

    for function in functions if shared else ():
        function.rewrite(change)


def in_order_of_use(main: Function) -> list[Function]:
    """Each function comes after those that it calls."""
    return inputs_first([main], _functions_in)

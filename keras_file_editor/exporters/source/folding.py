"""Equal models become one function, and so do equal blocks. Both are found from the wiring."""

from __future__ import annotations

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
# Arguments make a function's calls harder to read. To weigh that against the lines that folding
# saves, each argument counts as this many lines for every two calls.
_COST_OF_A_SETTING, _COST_OF_A_FURTHER_TENSOR = 0.4, 0.8
_FEWEST_USES_OF_A_SHARED_SETTING = 3


def _functions_in(function: Function) -> list[Function]:
    """The generated functions and classes that this one calls."""
    return [node.label for node in tree.nodes_in(function.body) if node.kind == "function"]


def _in_levels(functions: list[Function]) -> list[list[Function]]:
    """First the functions that call no other, then those that call only these, and so on."""
    heights: dict[Function, int] = {}
    levels: dict[int, list[Function]] = {}
    for function in functions:
        height = 1 + max((heights[called] for called in _functions_in(function)), default=0)
        heights[function] = height
        levels.setdefault(height, []).append(function)
    return [levels[height] for height in sorted(levels)]


def _groups_of_equals(functions: list[Function]) -> list[list[Function]]:
    """Groups of two or more that differ only in settings. Classes must also have the same name."""
    groups: dict[Any, list[Function]] = {}
    for function in functions:
        class_name = function.stem if function.kind == "class" else None
        structure = tree.structure_of(function.body, function.inputs)
        groups.setdefault((class_name, structure), []).append(function)
    return [group for group in groups.values() if len(group) > 1]


def merge_equal_models(functions: list[Function]) -> dict[Function, Function]:
    """Merge the functions that differ only in settings, which become parameters, in place.

    `functions` has each after those that it calls. Returns {each of them: the one that it was
    merged into, or itself}.
    """
    merged_into = {function: function for function in functions}
    arguments: dict[Function, list[Node]] = {}  # What a call of each merged function must now pass.

    def redirect_call(node: Node) -> Node:
        called = tree.function_called(node)
        if called not in arguments:
            return node
        return tree.call(merged_into[called], *arguments[called], *node.arguments)

    for level in _in_levels(functions):
        for function in level:
            function.rewrite(redirect_call)
        for group in _groups_of_equals(level):
            kept = group[0]
            pattern = Pattern([function.body for function in group])
            parameter_count = len(pattern.columns)
            # The author had one class of that name, so it stays one however many settings differ.
            if kept.kind == "class" or parameter_count <= _MOST_SETTINGS:
                kept.body, kept.settings = pattern.body, pattern.settings
                for number, function in enumerate(group):
                    merged_into[function] = kept
                    arguments[function] = pattern.arguments(number)
    functions[:] = [function for function in functions if merged_into[function] is function]
    return merged_into


class Stretch(NamedTuple):
    """The statements `home.body[start:stop]`. Only the last gives anything to those that follow."""

    home: Function
    start: int
    stop: int

    @property
    def statements(self) -> list[Statement]:
        return self.home.body[self.start : self.stop]

    @property
    def inputs(self) -> list[Variable]:
        """The tensors, and then the layers, that the statements read and do not make."""
        made = {target for statement in self.statements for target in statement.targets}
        used = (
            each for statement in self.statements for each in tree.variables_in(statement.value)
        )
        inputs = dict.fromkeys(each for each in used if each not in made and each.kind != "setting")
        return sorted(inputs, key=lambda each: each.kind != "tensor")


class Block(NamedTuple):
    """Equal stretches that could become calls of one function, whose body `pattern` has."""

    lines_saved: float
    stretches: list[Stretch]
    pattern: Pattern


def _may_move(statement: Statement) -> bool:
    """Whether it may move into a block. No `return`, loop, input or attribute may."""
    is_a_return = not statement.targets
    is_plain = statement.value.kind != "loop" and statement.layer_class != "InputLayer"
    return not is_a_return and is_plain and not statement.sets_an_attribute


def _is_a_chain(stretch: Stretch) -> bool:
    """Whether nothing branches: each input is read once, and each result only by the next line."""
    uses = tree.uses_in(stretch.statements)
    if any(len(uses[each]) != 1 for each in stretch.inputs if each.kind == "tensor"):
        return False
    return all(
        uses.get(statement.targets[0]) == [place + 1]
        for place, statement in enumerate(stretch.statements[:-1])
    )


def _cuts_a_block_open(group: list[Stretch]) -> bool:
    """Whether the stretches start in the middle of a block, judging by the tensors that they take.

    The rest of a residual block takes both its shortcut and its branch. A whole block takes only
    the result of the line before it, besides a mask that all share or a skip that it concatenates.
    """
    first = group[0]
    unshared = set()  # The first stretch's input tensors, where each stretch has a different one.
    for counterparts in zip(*(stretch.inputs for stretch in group)):
        input_of_first = counterparts[0]
        are_all_different = len(set(counterparts)) == len(counterparts)
        if are_all_different and input_of_first.kind == "tensor":
            unshared.add(input_of_first)
    skips = set()
    for statement in first.statements:
        if statement.layer_class == "Concatenate":
            skips.update(tree.variables_in(statement.value))
    previous_results = first.home.body[first.start - 1].targets if first.start else ()
    return len(unshared) > 1 and unshared - skips != set(previous_results)


def _belongs_to_the_line_before(body: list[Statement], place: int) -> bool:
    """Whether the statement at `place` should stay with the one before it.

    A convolution, its BatchNormalization and its activation belong together. So do a sum and its
    activation.
    """
    before = body[place - 1].layer_class if place else ""
    after = body[place].layer_class
    if before == "Add":
        return after in ("Activation", "ReLU", "Relu")
    return bool(re.search("Conv|Dense", before) and re.search("BatchNorm|Activation|ReLU", after))


def _separates_lines_that_belong_together(group: list[Stretch]) -> bool:
    """Whether all the stretches start, or all end, between two lines that belong together."""
    if all(_belongs_to_the_line_before(each.home.body, each.start) for each in group):
        return True
    return all(_belongs_to_the_line_before(each.home.body, each.stop) for each in group)


def _has_two_blocks(stretch: Stretch) -> bool:
    """Whether the stretch is convolutional, and calls a block that has a shortcut already.

    A block of convolutions has one shortcut, so such a stretch is more than one block. With
    attention it may be a transformer's block, which has two.
    """
    classes = [name for each in stretch.statements for name in tree.calls_made_by(each)]
    is_of_convolutions = any("Conv" in name for name in classes)
    has_attention = any("Attention" in name or name == "Softmax" for name in classes)
    calls_a_residual_block = any(  # The statement is no Add itself, but has one inside it.
        each.layer_class != "Add" and "Add" in tree.calls_made_by(each)
        for each in stretch.statements
    )
    return is_of_convolutions and calls_a_residual_block and not has_attention


def _as_block(group: list[Stretch]) -> Block | None:
    """The stretches as one block. None if that needs too many settings, or several names."""
    pattern = Pattern([stretch.statements for stretch in group])
    nouns = [parameter.noun for parameter in pattern.columns]
    if len(nouns) > _MOST_SETTINGS or nouns.count("name") > 1:
        return None
    # Of two ways to cut a row of blocks, the natural one needs fewer arguments.
    tensors = [each for each in group[0].inputs if each.kind == "tensor"]
    further_tensors = len(tensors) - 1  # Besides the one that every block works on.
    cost_of_arguments = (
        _COST_OF_A_SETTING * len(nouns) + _COST_OF_A_FURTHER_TENSOR * further_tensors
    )
    return Block(_lines_saved(group) - cost_of_arguments * len(group) / 2, group, pattern)


def _trimmed_block(group: list[Stretch]) -> Block | None:
    """The stretches as one block, if need be without the first, the last or both.

    A stem or a head may look like the blocks, and still be named in another way.
    """
    for stretches in group, group[1:], group[:-1], group[1:-1]:
        if len(stretches) > 1 and (block := _as_block(stretches)):
            return block
    return None


def _last_uses(body: list[Statement]) -> list[int]:
    """For each statement, the place of the last one that reads any of its results, or else 0."""
    uses = tree.uses_in(body)
    last_uses = []
    for statement in body:
        places = [uses[target][-1] for target in statement.targets if target in uses]
        last_uses.append(max(places, default=0))
    return last_uses


class _BlockFinder:
    """Finds the repeated stretch that saves most lines as a function."""

    def __init__(self, functions: Sequence[Function]) -> None:
        self._hashes: dict[Function, list[int]] = {}  # Of the structure of each statement.
        self._by_fingerprint: dict[int, list[Stretch]] = {}
        for function in functions:
            self._hashes[function] = [hash(tree.structure_of([each])) for each in function.body]
            self._note_stretches_of(function)

    def _note_stretches_of(self, function: Function) -> None:
        """File each stretch of the function under a fingerprint, which equal stretches share.

        From each last statement a stretch grows backwards, until it meets a statement that cannot
        move, or whose result is still needed after the stretch.
        """
        body, hashes = function.body, self._hashes[function]
        last_uses = _last_uses(body)
        may_move = [*map(_may_move, body)]
        for last, statement in enumerate(body):
            if not may_move[last] or len(statement.targets) > 1:  # A block returns one value.
                continue
            fingerprint = hashes[last]
            for start in range(last - 1, max(last - _LONGEST_BLOCK, -1), -1):
                if not may_move[start] or last_uses[start] > last:
                    break
                lines_to_last_reader = last_uses[start] - start  # A cheap sign of the wiring.
                fingerprint = hash((fingerprint, hashes[start], lines_to_last_reader))
                stretch = Stretch(function, start, last + 1)
                self._by_fingerprint.setdefault(fingerprint, []).append(stretch)

    def _repeats_itself(self, stretch: Stretch) -> bool:
        """Whether the stretch is a shorter one twice or more in a row. That will be a loop."""
        hashes = self._hashes[stretch.home][stretch.start : stretch.stop]
        periods = range(1, len(hashes) // 2 + 1)
        # `a b a b` equals itself when it is shifted by its period, 2.
        return any(hashes[period:] == hashes[:-period] for period in periods)

    def _cuts_into_a_run(self, stretch: Stretch) -> bool:
        """Whether the stretch has any of several calls of one function in a row.

        Those will be a loop too.
        """
        body, hashes = stretch.home.body, self._hashes[stretch.home]
        line_before = max(stretch.start - 1, 0)  # Each line is compared with the one after it.
        return any(
            tree.function_called(body[place].value) and hashes[place] == hashes[place + 1]
            for place in range(line_before, stretch.stop)
        )

    def _ends_inside_a_run(self, stretch: Stretch) -> bool:
        """Whether the stretch's last statements come again right after it.

        That is so for the first three blocks of a stage that has a fourth. It takes three repeated
        statements, or just one if the stretch ends with a call of a function.
        """
        hashes, stop = self._hashes[stretch.home], stretch.stop
        ends_with_a_call = tree.function_called(stretch.statements[-1].value)
        fewest_repeated = 1 if ends_with_a_call else 3
        lengths = range(fewest_repeated, stop - stretch.start)
        return any(hashes[stop - n : stop] == hashes[stop : stop + n] for n in lengths)

    def _is_a_natural_block(self, group: list[Stretch]) -> bool:
        """Whether these equal stretches start and end where a person would cut the model."""
        first = group[0]
        if len(first.inputs) > _MOST_INPUTS or _cuts_a_block_open(group):
            return False
        # A plain chain is worth less than a loop, so it may not touch a run of calls at all. A
        # stretch that branches may hold such a run, as long as it does not end in the middle.
        spoils_a_loop = self._cuts_into_a_run if _is_a_chain(first) else self._ends_inside_a_run
        if any(map(spoils_a_loop, group)):
            return False
        return not _separates_lines_that_belong_together(group) and not _has_two_blocks(first)

    def _blocks_among(self, stretches: list[Stretch]) -> Iterator[Block]:
        """The blocks that stretches with one fingerprint make. Their wiring may still differ."""
        groups: dict[Any, list[Stretch]] = {}
        for stretch in stretches:
            groups.setdefault(tree.structure_of(stretch.statements), []).append(stretch)
        for group in groups.values():
            if len(group) < 2 or not self._is_a_natural_block(group):
                continue
            if block := _trimmed_block(group):
                yield block

    def best_block(self) -> Block | None:
        """The block that saves most lines. None if no block saves any."""
        repeated = [each for each in self._by_fingerprint.values() if len(each) > 1]
        candidates = sorted(map(_without_overlaps, repeated), key=_lines_saved, reverse=True)
        best, most_saved, tries = None, 0.0, 0
        for stretches in candidates:
            # The candidates are sorted, and a block saves no more than its stretches promise.
            if _lines_saved(stretches) <= most_saved or tries > _MOST_TRIES:
                break
            if self._repeats_itself(stretches[0]):
                continue
            tries += 1
            for block in self._blocks_among(stretches):
                if block.lines_saved > most_saved:
                    best, most_saved = block, block.lines_saved
        return best


def _without_overlaps(stretches: list[Stretch]) -> list[Stretch]:
    """The stretches, which are in the order of the code, without any that overlaps a kept one."""
    kept = stretches[:1]
    for stretch in stretches[1:]:
        previous = kept[-1]
        if stretch.home is not previous.home or stretch.start >= previous.stop:
            kept.append(stretch)
    return kept


def _is_residual(stretch: Stretch) -> bool:
    """Whether one of the stretch's last two statements adds what its first one reads."""
    body = stretch.home.body
    first_inputs = set(tree.variables_in(body[stretch.start].value))
    sums = (each for each in body[stretch.stop - 2 : stretch.stop] if each.layer_class == "Add")
    return any(first_inputs.intersection(tree.variables_in(each.value)) for each in sums)


def _lines_saved(stretches: list[Stretch]) -> float:
    """How many lines shorter the code gets if these equal stretches become one function.

    Each copy becomes one call, and the function has its `def` and an empty line.
    """
    first = stretches[0]
    count, length = len(stretches), first.stop - first.start
    if _is_residual(first):
        length += 3  # A residual block is worth a name, even if it is short.
    lines_removed = (count - 1) * length  # One copy stays, as the function's body.
    lines_added = count + 2
    return lines_removed - lines_added


def _local_variables(block: Block) -> dict[Variable, Variable]:
    """A new variable for each input and each result of the block's first stretch."""
    local = {}
    for position, outer in enumerate(block.stretches[0].inputs):
        local[outer] = Variable(
            outer.noun,
            "tensor" if outer.kind == "tensor" else "layer",
            is_worth_naming=position > 0,  # The first input may be just `x`.
        )
    for statement in block.pattern.body:
        for target in statement.targets:
            local[target] = replace(target, chosen_name=None)
    return local


def _function_for(block: Block) -> Function:
    """The function that does what each of the block's stretches does.

    It gets variables of its own, since the first stretch's last target stays in the caller.
    """
    local = _local_variables(block)

    def with_local(node: Node) -> Node:
        is_replaced = node.kind == "variable" and node.label in local
        return tree.variable(local[node.label]) if is_replaced else node

    body = []
    for statement in tree.rewritten_statements(block.pattern.body, with_local):
        body.append(replace(statement, targets=tuple(local[each] for each in statement.targets)))
    body[-1] = replace(body[-1], targets=())  # It becomes the `return`.
    inputs = [local[outer] for outer in block.stretches[0].inputs]
    return Function("", "block", inputs, block.pattern.settings, body)


def fold_blocks(functions: list[Function]) -> None:
    """Replace repeated stretches by calls of new functions, which are added to `functions`.

    The block that saves most goes first. A later one may contain it, or lie inside it.
    """
    for _ in range(_MOST_FUNCTIONS):
        block = _BlockFinder(functions).best_block()
        if block is None:
            return
        function = _function_for(block)
        # From the back, so that the places of the earlier stretches stay right.
        for number, stretch in reversed(list(enumerate(block.stretches))):
            inputs, last = map(tree.variable, stretch.inputs), stretch.statements[-1]
            value = tree.call(function, *inputs, *block.pattern.arguments(number))
            stretch.home.body[stretch.start : stretch.stop] = [Statement(last.targets, value)]
        functions.append(function)


def _is_a_long_setting(node: Node) -> bool:
    """Whether it is a keyword with an initializer or a regularizer of two or more arguments."""
    is_an_object = str(node.label).endswith(("_initializer", "_regularizer"))
    return node.kind == "keyword" and is_an_object and len(node.passed.arguments) >= 2


def share_long_settings(functions: list[Function]) -> None:
    """Replace a long initializer or regularizer that three or more layers have by a function call.

    It is a function because one shared initializer would give all layers the same random numbers.
    """
    nodes = (node for function in functions for node in tree.nodes_in(function.body))
    # One that reads a variable, such as a parameter, could not move into a function of its own.
    keywords = [node for node in nodes if _is_a_long_setting(node) and not tree.variables_in(node)]
    counts = Counter(keyword.passed for keyword in keywords)
    makers: dict[Node, Function] = {}
    for keyword in keywords:
        setting = keyword.passed
        if counts[setting] >= _FEWEST_USES_OF_A_SHARED_SETTING:
            stem = keyword.label.rpartition("_")[2]  # "initializer" or "regularizer"
            makers[setting] = Function(stem, "block", body=[Statement((), setting)])
    if not makers:
        return

    def change(node: Node) -> Node:
        if _is_a_long_setting(node) and node.passed in makers:
            return tree.keyword(node.label, tree.call(makers[node.passed]))
        return node

    for function in functions:
        function.rewrite(change)


def in_order_of_use(main: Function) -> list[Function]:
    """`main` and all the functions that it needs, each after those that it calls."""
    return inputs_first([main], _functions_in)

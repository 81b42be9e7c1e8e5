"""One stretch of code for several of one shape, with what differs between them as parameters.

    Conv2D(64, name="a_conv")   Conv2D(256, name="a_out")
    Conv2D(32, name="b_conv")   Conv2D(128, name="b_out")

becomes `Conv2D(filters, name=f"{name}_conv")` and `Conv2D(4 * filters, name=f"{name}_out")`.
A column is what the stretches have at one place, such as (64, 32).
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...base import names
from . import tree
from .tree import Node, Statement, Variable, literal

Column = tuple[Node, ...]
_LARGEST_FACTOR = 8
SHAPES = ("target_shape", "shape", "newshape")  # Only an entry or two of these differ.
_SEPARATORS = ("_", ".", "/", "-")
_NUMBER = re.compile(r"0|[1-9][0-9]{0,8}")


def _words(name: Node) -> list[Node]:
    """`f"{name}_1_conv"` has the words `name`, "_", "1", "_" and "conv"."""
    words = []
    for piece in name.parts if name.kind == "text" else [name]:
        if isinstance(piece.value, str):
            words += [literal(word) for word in re.split(r"([_./-])", piece.value) if word]
        else:
            words.append(piece)
    return words


def _common_start(rows: Sequence[list[Node]]) -> int:
    """How many plain words they all start with. Each keeps at least one more."""
    count = 0
    while all(row[count + 1 :] and row[count] == rows[0][count] for row in rows):
        if rows[0][count].kind != "literal":
            break
        count += 1
    return count


def _as_one_value(words: list[Node]) -> Node:
    return words[0] if len(words) == 1 else tree.text(words)


def _split(column: Column) -> tuple[list[Node], Column, list[Node]]:
    """(the words that the names start with, what differs, the words that they end with)"""
    rows = [*map(_words, column)]
    start = _common_start(rows)
    end = _common_start([row[start:][::-1] for row in rows])
    middles = tuple(_as_one_value(row[start : len(row) - end]) for row in rows)
    return rows[0][:start], middles, rows[0][len(rows[0]) - end :]


def _numbers_in(column: Column) -> list[int] | None:
    are_numbers = all(
        each.kind == "literal" and _NUMBER.fullmatch(str(each.value)) for each in column
    )
    return [int(each.value) for each in column] if are_numbers else None


def _is_a_number(node: Node) -> bool:
    is_a_parameter = node.kind == "variable" and node.label.noun == "number"
    return is_a_parameter or _numbers_in((node,)) is not None


def _counters_in(column: Column) -> tuple[str, list[int]] | None:
    """For names as Keras makes them, of which the first has no number: `dense`, `dense_1`."""
    if not all(isinstance(each.value, str) for each in column):
        return None
    stem = min((each.value for each in column), key=len)
    counters = [0 if each.value == stem else names.split_counter(each.value)[1] for each in column]
    is_right = [names.numbered(stem, n) for n in counters] == [each.value for each in column]
    return (stem, counters) if is_right else None


def _relation(base: Sequence[int], numbers: Sequence[int]) -> tuple[int, int] | None:
    """(factor, offset), if `numbers` are `factor * base + offset`."""
    for factor in range(1, _LARGEST_FACTOR + 1):
        offsets = {number - factor * each for each, number in zip(base, numbers)}
        if len(offsets) == 1:
            return factor, offsets.pop()
    return None


def _is_the_same_for_all(column: Column) -> bool:
    return len(set(column)) == 1 and not tree.variables_in(column[0])


def _role_of(calls: Column) -> str:
    """What the layers' names end with, such as `project`. That tells two `filters` apart."""
    given = tuple(part.parts[0] for each in calls for part in each.parts if part.label == "name")
    if len(given) != len(calls) or not all(map(_words, given)):
        return ""
    ending = "".join(word.value for word in _split(given)[2])
    return next(iter(re.findall(r"[a-z]{3,}", ending.lower())), "")


class Pattern:
    """
    Attributes:
        body: The first stretch's statements, with parameters in them.
        columns: For each parameter, the argument of each stretch.
    """

    def __init__(self, stretches: Sequence[Sequence[Statement]]) -> None:
        self._stretches = stretches
        self.columns: dict[Variable, Column] = {}
        self._parameters: dict[Column, Node] = {}
        self._bases: dict[str, list[tuple[list[int], Node]]] = {"width": [], "number": []}

        # A first look finds the smallest widths and numbers, which the others are written with.
        self._widths: list[tuple[list[int], Column, str, str]] = []
        self._names: set[Column] = set()
        self._unified(self._look_at)
        for _, column, key, role in sorted(self._widths, key=lambda each: each[0]):
            self._setting(column, key, role)
        self.body = self._unified(self._setting)

    def _unified(self, on_setting: Callable[[Column, str, str], Node]) -> list[Statement]:
        def unified(column: Column, key: str, role: str) -> Node:
            first = column[0]
            has_entries = all(
                each.kind == "tuple" and len(each.parts) == len(first.parts) for each in column
            )
            if tree.is_setting(first) and not (key in SHAPES and has_entries):
                if _is_the_same_for_all(column):
                    return replace(first, is_default=all(each.is_default for each in column))
                return on_setting(column, key, role)
            if first.kind in ("argument", "keyword"):
                key = tree.name_of_keyword(first)
            elif first.kind in ("call", "index", "operator"):
                key, role = "index" if first.kind == "index" else "value", _role_of(column)
            parts = zip(*(each.parts for each in column))
            return replace(first, parts=tuple(unified(each, key, role) for each in parts))

        return [
            replace(lines[0], value=unified(tuple(each.value for each in lines), "value", ""))
            for lines in zip(*self._stretches)
        ]

    def _look_at(self, column: Column, key: str, role: str) -> Node:
        if key == "name":
            self._names.add(column)
        elif key != "number" and all(map(tree.is_whole_number, column)):
            self._widths.append(([each.value for each in column], column, key, role))
        return column[0]

    def _parameter(self, column: Column, noun: str, role: str = "") -> Node:
        if column not in self._parameters:
            if role and any(each.noun == noun for each in self.columns):
                noun = f"{role}_{noun}"
            default = next((each for each in column if each.is_default), None)
            parameter = Variable(noun, "setting", default=default)
            self.columns[parameter] = tuple(
                replace(each, is_default=each == default) for each in column
            )
            self._parameters[column] = tree.variable(parameter)
        return self._parameters[column]

    def _number_in_a_name(self, numbers: list[int]) -> Node:
        """Blocks with two Dense layers have `dense_{2 * number}` and `dense_{2 * number + 1}`."""
        bases, in_order = self._bases["number"], list(range(len(numbers)))
        if not any(_relation(base, numbers) for base, _ in bases):
            factor, _ = _relation(in_order, numbers) or (1, 0)
            base = numbers if factor == 1 else in_order
            bases.append((base, self._parameter(tuple(map(literal, base)), "number")))
        return next(
            tree.linear(node, *found) for base, node in bases if (found := _relation(base, numbers))
        )

    def _words_that_always_follow(self, middles: Column) -> int:
        """How many more words belong to the block's name, since all its layers have them.

        The layers `conv2_block1_conv` and `conv2_block1_bn` differ from those of the next stage
        only in `conv2`. Their block is still called `conv2_block1`.
        """
        splits = [_split(column) for column in self._names if all(map(tree.is_text, column))]
        endings = [after for _, others, after in splits if others == middles]
        if len(endings) < 2:
            return 0
        count = _common_start(endings)
        while count and endings[0][count].value not in _SEPARATORS:
            count -= 1
        return count

    def _name(self, column: Column) -> Node:
        if len(self._names) == 1 or not all(map(tree.is_text, column)):
            return self._parameter(column, "name")
        if counted := _counters_in(column):
            number = self._number_in_a_name(counted[1])
            return tree.display("numbered", [literal(counted[0]), number])
        before, middles, after = _split(column)
        numbers = _numbers_in(middles)
        if not all(map(_is_a_number, middles)):
            count = self._words_that_always_follow(middles)
            middles = tuple(_as_one_value([*_words(each), *after[:count]]) for each in middles)
            after = after[count:]
        if numbers:
            middle = self._number_in_a_name(numbers)
        elif all(map(_is_a_number, middles)):  # Some are the parameters of other functions.
            given = (
                literal(int(each.value)) if each.kind == "literal" else each for each in middles
            )
            middle = self._parameter(tuple(given), "number")
        else:
            middle = self._parameter(middles, "name")
        if not (before or after or numbers):
            return middle
        return tree.text([*before, middle, *after])

    def _setting(self, column: Column, key: str, role: str) -> Node:
        if key == "name":
            return self._name(column)
        if key == "number" and (counted := _numbers_in(column)):
            return self._number_in_a_name(counted)
        noun = "size" if key in SHAPES else key
        is_a_width = all(tree.is_whole_number(each) and each.value > 3 for each in column)
        if not is_a_width or column in self._parameters:
            return self._parameter(column, noun, role)
        numbers = [each.value for each in column]
        for base, node in self._bases["width"]:
            factor, offset = _relation(base, numbers) or (0, 1)
            if not offset:
                return tree.linear(node, factor)
        self._bases["width"].append((numbers, self._parameter(column, noun, role)))
        return self._parameters[column]

    def arguments(self, stretch: int) -> list[Node]:
        """The keywords for one stretch, in the order of `settings`."""
        return [Node("keyword", each, (self.columns[each][stretch],)) for each in self.settings]

    @property
    def settings(self) -> list[Variable]:
        """Widths come first, then names, and last those that have a default."""
        return sorted(
            self.columns, key=lambda each: (bool(each.default), each.noun in ("name", "number"))
        )

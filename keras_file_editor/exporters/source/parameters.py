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
from typing import NamedTuple

from ...base import names
from . import tree
from .tree import Node, Statement, Variable, literal

Column = tuple[Node, ...]
_LARGEST_FACTOR = 8
_SMALLEST_WIDTH = 4  # A smaller number is more likely a stride or the size of a kernel.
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


def _common_word_count(rows: Sequence[list[Node]]) -> int:
    """How many literal words all the rows start with. A row's last word never counts."""
    count = 0
    while all(len(row) > count + 1 and row[count] == rows[0][count] for row in rows):
        if rows[0][count].kind != "literal":
            break
        count += 1
    return count


def _as_one_value(words: list[Node]) -> Node:
    return words[0] if len(words) == 1 else tree.text(words)


class _SplitNames(NamedTuple):
    """Names as the words that all start with, what differs, and the words that all end with."""

    prefix: list[Node]
    middles: Column
    suffix: list[Node]


def _split(column: Column) -> _SplitNames:
    """`block_1_conv` and `block_2_conv` give `block_`, the middles 1 and 2, and `_conv`."""
    rows = [_words(name) for name in column]
    prefix_length = _common_word_count(rows)
    rests_backwards = [row[prefix_length:][::-1] for row in rows]
    suffix_length = _common_word_count(rests_backwards)
    middles = tuple(_as_one_value(row[prefix_length : len(row) - suffix_length]) for row in rows)
    first = rows[0]
    return _SplitNames(first[:prefix_length], middles, first[len(first) - suffix_length :])


def _numbers_in(column: Column) -> list[int] | None:
    """The column as integers, if each of its values is one, or is a text such as "12"."""
    are_numbers = all(
        each.kind == "literal" and _NUMBER.fullmatch(str(each.value)) for each in column
    )
    return [int(each.value) for each in column] if are_numbers else None


def _is_a_number(node: Node) -> bool:
    """Whether this part of a name is a number, or a parameter that stands for one."""
    is_a_parameter = node.kind == "variable" and node.label.noun == "number"
    return is_a_parameter or _numbers_in((node,)) is not None


def _counters_in(column: Column) -> tuple[str, list[int]] | None:
    """("dense", [0, 1]) for `dense` and `dense_1`. None unless Keras would number names so."""
    given = [node.value for node in column]
    if not all(isinstance(name, str) for name in given):
        return None
    stem = min(given, key=len)  # The shortest name must be the one without a number.
    counters = []
    for name in given:
        _, counter = names.split_counter(name)
        counters.append(0 if name == stem else counter)
    rebuilt = [names.numbered(stem, counter) for counter in counters]
    return (stem, counters) if rebuilt == given else None


def _factor_and_offset(base: Sequence[int], numbers: Sequence[int]) -> tuple[int, int] | None:
    """(factor, offset), if `numbers` are `factor * base + offset`."""
    for factor in range(1, _LARGEST_FACTOR + 1):
        offsets = {number - factor * each for each, number in zip(base, numbers)}
        if len(offsets) == 1:
            return factor, offsets.pop()
    return None


def _is_the_same_for_all(column: Column) -> bool:
    """Whether all have one fixed value. A variable must be passed in, even if all read it."""
    return len(set(column)) == 1 and not tree.variables_in(column[0])


def _role_of(calls: Column) -> str:
    """The word that these layers' names end with, such as `project`. Empty if there is none.

    It tells two parameters apart that would both be called `filters`.
    """
    keywords = [part for call in calls for part in call.parts if part.label == "name"]
    layer_names = tuple(keyword.passed for keyword in keywords)
    if len(layer_names) != len(calls) or not all(map(_words, layer_names)):  # Missing or empty.
        return ""
    suffix = "".join(word.value for word in _split(layer_names).suffix)
    word = re.search(r"[a-z]{3,}", suffix.lower())  # In `_1a_project`, `a` is too short to count.
    return word.group() if word else ""


class _Setting(NamedTuple):
    """A setting that is not the same in all the stretches.

    Attributes:
        key: The argument that it is given for, such as `filters`.
        role: What its layers are for, as `_role_of` finds it.
    """

    column: Column
    key: str
    role: str


_OnSetting = Callable[[_Setting], Node]


def _merged_node(column: Column, key: str, role: str, on_setting: _OnSetting) -> Node:
    """One expression for all in the column, with `on_setting(...)` wherever a setting differs.

    `key` and `role` are those of the argument and the call that the column lies in.
    """
    first = column[0]
    # The shapes (4, 8) and (4, 16) give `(4, size)`, and not one parameter for the whole shape.
    is_merged_by_entry = key in SHAPES and all(
        node.kind == "tuple" and len(node.parts) == len(first.parts) for node in column
    )
    if tree.is_setting(first) and not is_merged_by_entry:
        if _is_the_same_for_all(column):
            return replace(first, is_default=all(node.is_default for node in column))
        return on_setting(_Setting(column, key, role))
    if first.kind in ("argument", "keyword"):
        key = tree.name_of_keyword(first)
    elif first.kind in ("call", "index", "operator"):
        key = "index" if first.kind == "index" else "value"  # For operands that have no name.
        role = _role_of(column)
    part_columns = zip(*(node.parts for node in column))
    parts = tuple(_merged_node(each, key, role, on_setting) for each in part_columns)
    return replace(first, parts=parts)


def _merged(stretches: Sequence[Sequence[Statement]], on_setting: _OnSetting) -> list[Statement]:
    """The first stretch's statements, with `on_setting(...)` wherever a setting differs."""
    body = []
    for statements in zip(*stretches):
        column = tuple(statement.value for statement in statements)
        body.append(replace(statements[0], value=_merged_node(column, "value", "", on_setting)))
    return body


def _differing_settings(stretches: Sequence[Sequence[Statement]]) -> list[_Setting]:
    """The settings that differ, noted during a merge whose result is thrown away."""
    settings = []

    def note(setting: _Setting) -> Node:
        settings.append(setting)
        return setting.column[0]  # Any node would do.

    _merged(stretches, note)
    return settings


def _is_an_integer_setting(setting: _Setting) -> bool:
    """Whether it is an integer in every stretch, such as a width, and is no part of a name."""
    return setting.key not in ("name", "number") and all(map(tree.is_whole_number, setting.column))


class _Base(NamedTuple):
    """A parameter that other numbers may be computed from, with its value in each stretch."""

    numbers: list[int]
    parameter: Node


class Pattern:
    """One body for several stretches of the same structure, with parameters for what differs.

    Attributes:
        body: The first stretch's statements, with parameters in them.
        columns: For each parameter, the argument of each stretch.
    """

    def __init__(self, stretches: Sequence[Sequence[Statement]]) -> None:
        self.columns: dict[Variable, Column] = {}
        self._parameters: dict[Column, Node] = {}
        self._width_bases: list[_Base] = []
        self._number_bases: list[_Base] = []

        differing = _differing_settings(stretches)
        self._name_columns = {setting.column for setting in differing if setting.key == "name"}
        # The smallest widths get their parameters first, so larger ones can be their multiples.
        integers = filter(_is_an_integer_setting, differing)
        for setting in sorted(integers, key=lambda each: [node.value for node in each.column]):
            self._code_for(setting)
        self.body = _merged(stretches, self._code_for)

    def _parameter(self, column: Column, noun: str, role: str = "") -> Node:
        """The parameter that takes the column's values. It is made if the column has none yet.

        If another parameter has that noun already, the role goes before it: `project_filters`.
        """
        if column not in self._parameters:
            if role and any(parameter.noun == noun for parameter in self.columns):
                noun = f"{role}_{noun}"
            default = next((node for node in column if node.is_default), None)
            parameter = Variable(noun, "setting", default=default)
            self.columns[parameter] = tuple(
                replace(node, is_default=node == default) for node in column
            )
            self._parameters[column] = tree.variable(parameter)
        return self._parameters[column]

    def _number_in_a_name(self, numbers: list[int]) -> Node:
        """The code for a number in a name, computed from an earlier `number` parameter if it can.

        Blocks with two Dense layers have `dense_{2 * number}` and `dense_{2 * number + 1}`.
        """
        for base in self._number_bases:
            if relation := _factor_and_offset(base.numbers, numbers):
                return tree.linear(base.parameter, *relation)
        # Numbers in equal steps of 2 or more are computed from a parameter that counts 0, 1, 2.
        counting = list(range(len(numbers)))
        factor, offset = _factor_and_offset(counting, numbers) or (1, 0)
        is_passed_as_it_is = factor == 1
        arguments = numbers if is_passed_as_it_is else counting
        parameter = self._parameter(tuple(map(literal, arguments)), "number")
        self._number_bases.append(_Base(arguments, parameter))
        return parameter if is_passed_as_it_is else tree.linear(parameter, factor, offset)

    def _words_that_always_follow(self, middles: Column) -> int:
        """How many more words belong to the block's name, since all its layers have them.

        The layers `conv2_block1_conv` and `conv2_block1_bn` differ from those of the next stage
        only in `conv2`. Their block is still called `conv2_block1`.
        """
        splits = [_split(column) for column in self._name_columns if all(map(tree.is_text, column))]
        suffixes = [split.suffix for split in splits if split.middles == middles]
        if len(suffixes) < 2:  # One layer does not show where the block's name ends.
            return 0
        count = _common_word_count(suffixes)
        # Go back to a separator, which stays with the layer's part: `f"{name}_conv"`.
        while count and suffixes[0][count].value not in _SEPARATORS:
            count -= 1
        return count

    def _parameter_in_a_name(self, middles: Column) -> Node:
        """The parameter for the part of a name that differs: a `number` if it can, or a `name`."""
        if not all(map(_is_a_number, middles)):
            return self._parameter(middles, "name")
        # Those that are no literals are the `number` parameters of other functions.
        numbers = [literal(int(each.value)) if each.kind == "literal" else each for each in middles]
        return self._parameter(tuple(numbers), "number")

    def _name(self, column: Column) -> Node:
        """The code for a layer's name, such as `f"{name}_conv"` or `numbered("dense", number)`."""
        is_the_only_name = len(self._name_columns) == 1  # Then it is simplest to pass it whole.
        if is_the_only_name or not all(map(tree.is_text, column)):
            return self._parameter(column, "name")
        if counted := _counters_in(column):
            stem, counters = counted
            return tree.compound("numbered", [literal(stem), self._number_in_a_name(counters)])
        prefix, middles, suffix = _split(column)
        if numbers := _numbers_in(middles):
            return tree.text([*prefix, self._number_in_a_name(numbers), *suffix])
        if not all(map(_is_a_number, middles)):
            count = self._words_that_always_follow(middles)
            middles = tuple(_as_one_value([*_words(each), *suffix[:count]]) for each in middles)
            suffix = suffix[count:]
        parameter = self._parameter_in_a_name(middles)
        return tree.text([*prefix, parameter, *suffix]) if prefix or suffix else parameter

    def _width(self, column: Column, noun: str, role: str) -> Node:
        """The code for a width: a multiple of an earlier one, as `4 * filters`, or a parameter."""
        widths = [node.value for node in column]
        for base in self._width_bases:
            if relation := _factor_and_offset(base.numbers, widths):
                factor, offset = relation
                if offset == 0:
                    return tree.linear(base.parameter, factor)
        parameter = self._parameter(column, noun, role)
        self._width_bases.append(_Base(widths, parameter))
        return parameter

    def _code_for(self, setting: _Setting) -> Node:
        """The code that gives each stretch its own value. It adds any parameter that it needs."""
        column, key, role = setting
        if key == "name":
            return self._name(column)
        if key == "number" and (numbers := _numbers_in(column)):
            return self._number_in_a_name(numbers)
        noun = "size" if key in SHAPES else key
        is_a_width = all(
            tree.is_whole_number(node) and node.value >= _SMALLEST_WIDTH for node in column
        )
        if is_a_width and column not in self._parameters:
            return self._width(column, noun, role)
        return self._parameter(column, noun, role)

    def arguments(self, stretch: int) -> list[Node]:
        """The keywords for the stretch with that index, in the order of `settings`."""
        return [Node("keyword", each, (self.columns[each][stretch],)) for each in self.settings]

    @property
    def settings(self) -> list[Variable]:
        """The parameters: widths first, then names, and last those that have a default."""
        return sorted(
            self.columns, key=lambda each: (bool(each.default), each.noun in ("name", "number"))
        )

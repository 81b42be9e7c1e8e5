"""A class takes its sizes as arguments, and a number that many layers share becomes a constant.

    self.up = Dense(32)                             self.up = Dense(up_units)
    self.down = Dense(16)                   ->      self.down = Dense(hidden_size)
    self.blocks = [Block(), Block()]                ... = [Block() for _ in range(num_blocks)]

A class that holds another one takes that one's arguments too, and passes them on.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from . import tree
from .parameters import SHAPES
from .tree import Function, Node, Statement, Variable

_WIDTHS = ("units", "filters", "output_dim")
_DROPOUT_RATE = "dropout_rate"
_NOUNS = {
    "num_heads": "num_heads",
    "key_dim": "key_dim",
    "rate": _DROPOUT_RATE,
    "dropout": _DROPOUT_RATE,
}
_MOST_ARGUMENTS = 8
_SHARED_NUMBERS = ("epsilon", "momentum")
_FEWEST_USES_OF_A_CONSTANT = 3


class _Size(NamedTuple):
    """A number that could be an argument, and what to call it."""

    noun: str
    value: int | float


def _number_given_by(node: Node) -> int | float | None:
    """The 3 of `units=3`. None for anything but an argument that is a plain number."""
    if node.kind not in ("argument", "keyword"):
        return None
    given = node.passed
    if given.kind != "literal" or given.is_default or type(given.value) not in (int, float):
        return None
    return given.value


def _main_width(functions: list[Function]) -> _Size | None:
    """The width that most layers have, such as a transformer's hidden size. None if no two do."""
    nodes = [node for function in functions for node in tree.nodes_in(function.body)]
    widths = [node for node in nodes if node.label in _WIDTHS and _number_given_by(node)]
    if not widths:
        return None
    [(value, count)] = Counter(node.passed.value for node in widths).most_common(1)
    if count == 1:
        return None
    keys = {node.label for node in widths if node.passed.value == value}
    return _Size("filters" if keys == {"filters"} else "hidden_size", value)


def _role_of(attribute: str) -> str:
    """What an attribute's name says besides the layer's class: `word` for `word_embeddings`."""
    words = attribute.lower().split("_")
    kinds = r"dense|linear|conv\w*|embeddings?|emb|sequential|layer|\d*"
    return "_".join(word for word in words if not re.fullmatch(kinds, word))


def _tables_of_positions(function: Function) -> set[Variable]:
    """The attributes that the class calls on `arange(length)`."""
    positions: set[Variable] = set()
    tables = set()
    for statement in function.body:
        used = tree.variables_in(statement.value)
        tensors = {each for each in used if each.kind == "tensor"}
        attributes = {each for each in used if each.kind == "attribute"}
        reads_only_positions = bool(tensors) and tensors <= positions
        if tree.code("ops.arange") in tree.walk(statement.value):
            positions.update(statement.targets)
        elif reads_only_positions and attributes:
            tables |= attributes
        elif reads_only_positions:  # Such as `positions + 2`, which are positions still.
            positions.update(statement.targets)
    return tables


def _has_sizes_in_a_shape(function: Function) -> bool:
    """Whether it has something like `reshape(x, (-1, 2, 8))`, which another width would break."""
    for statement in function.body:
        if _adds_a_weight(statement):  # A weight's shape gets the main width as a parameter.
            continue
        nodes = tree.walk(statement.value)
        for shape in (node for node in nodes if node.label in SHAPES or node.kind == "slice"):
            # -1, 0 and 1 suit any width.
            if any(tree.is_whole_number(each) and each.value > 1 for each in tree.walk(shape)):
                return True
    return False


def _adds_a_weight(statement: Statement) -> bool:
    value = statement.value
    return value.kind == "call" and value.callee.label == "self.add_weight"


def _is_one_layer_repeated(node: Node) -> bool:
    """Whether it is a list of two or more equal calls, such as `[Block(), Block()]`."""
    if node.kind != "list" or len(node.parts) < 2:
        return False
    return node.parts[0].kind == "call" and len(set(node.parts)) == 1


class _Lifter:
    """Turns the sizes of one class after another into arguments, the innermost class first.

    Attributes:
        _arguments: For each class so far, the keywords that a call of it must now pass.
        _class_parameters: The parameters that sizes have become. They label those keywords.
        _with_fixed_widths: The classes that would break with other widths.
        _tables_of_positions: The Embeddings that the current class looks positions up in.
    """

    def __init__(self, main_width: _Size | None) -> None:
        self._main_width = main_width
        self._arguments: dict[Function, list[Node]] = {}
        self._class_parameters: set[Variable] = set()
        self._with_fixed_widths: set[Function] = set()
        self._tables_of_positions: set[Variable] = set()

    def pass_arguments_in(self, function: Function) -> None:
        """Give each class that this function makes the sizes that have become its arguments."""

        def with_arguments(node: Node) -> Node:
            called = tree.function_called(node)
            if called not in self._arguments:
                return node
            return tree.call(called, *self._arguments[called], *node.arguments)

        function.rewrite(with_arguments)

    def _size_at(self, node: Node, attribute: Variable | None = None) -> _Size | None:
        """The size that this argument of a layer gives, if it is one that people vary."""
        number, key = _number_given_by(node), node.label
        if not number:
            return None
        if key in self._class_parameters:  # It is passed to an inner class, under the same noun.
            return _Size(key.noun, number)
        if key in _NOUNS:
            return _Size(_NOUNS[key], number)
        role = _role_of(attribute.noun) if attribute else ""
        if key == "input_dim" and attribute in self._tables_of_positions:
            return _Size("max_length", number)
        if key == "input_dim":
            # An Embedding without a role holds the words too. `wte` is GPT-2's name for it.
            is_the_vocabulary = re.fullmatch(r"|words?|tok(en)?s?|wte", role)
            return _Size("vocab_size" if is_the_vocabulary else f"{role}_vocab_size", number)
        if key not in _WIDTHS:
            return None
        if self._main_width and self._main_width.value == number:
            return self._main_width
        if not role and self._main_width:
            role = "intermediate" if number > self._main_width.value else "inner"
        return _Size(f"{role}_{key}" if role else key, number)

    def _sizes_in(self, statement: Statement) -> Iterator[_Size]:
        """The sizes of the layer, the list of layers or the weight that a statement makes."""
        (attribute,) = statement.targets
        if _is_one_layer_repeated(statement.value):
            yield _Size(f"num_{attribute.noun}", len(statement.value.parts))
        for node in tree.walk(statement.value):
            if size := self._size_at(node, attribute):
                yield size
            if self._main_width and _adds_a_weight(statement) and self._is_the_main_width(node):
                yield self._main_width

    def _parameters_for(self, function: Function) -> dict[_Size, Variable]:
        """One parameter for each size that the class's layers and weights have."""
        roles: dict[_Size, str] = {}  # Each size, with the role of the first layer that has it.
        may_change_widths = function not in self._with_fixed_widths
        for statement in function.setup:
            (attribute,) = statement.targets
            for size in self._sizes_in(statement):
                if may_change_widths or _DROPOUT_RATE in size.noun:
                    roles.setdefault(size, _role_of(attribute.noun))
        counts = Counter(size.noun for size in roles)
        parameters = {}
        for size, role in roles.items():
            # Two different rates become `attention_dropout_rate` and `output_dropout_rate`.
            needs_its_role = counts[size.noun] > 1 and role not in size.noun
            noun = f"{role}_{size.noun}" if needs_its_role else size.noun
            parameters[size] = Variable(noun, "setting")
        return parameters

    def _is_the_main_width(self, node: Node) -> bool:
        if self._main_width is None or not tree.is_whole_number(node):
            return False
        return bool(node.value == self._main_width.value)

    def _with_parameters(self, statement: Statement, parameters: dict[_Size, Variable]) -> Node:
        """The statement's value, with each of these sizes replaced by its parameter."""
        (attribute,) = statement.targets

        def change(node: Node) -> Node:
            if (size := self._size_at(node, attribute)) in parameters:
                return replace(node, parts=(tree.variable(parameters[size]),))
            is_in_a_weights_shape = _adds_a_weight(statement) and self._is_the_main_width(node)
            if is_in_a_weights_shape and self._main_width in parameters:
                return tree.variable(parameters[self._main_width])
            return node

        value = tree.rewritten(statement.value, change)
        if _is_one_layer_repeated(value):
            count = parameters.get(_Size(f"num_{attribute.noun}", len(value.parts)))
            repeats = tree.variable(count) if count else tree.literal(len(value.parts))
            one_layer = value.parts[0]
            return tree.compound("repeated", [one_layer, repeats])
        return value

    def _in_order(self, sizes: Iterable[_Size]) -> list[_Size]:
        """The sizes in the order of every signature: the main width first, and the rates last."""
        return sorted(
            sizes, key=lambda size: (size != self._main_width, _DROPOUT_RATE in size.noun)
        )

    def lift_from_class(self, function: Function) -> None:
        """Make the sizes in a class's `__init__` its parameters, and note what callers must pass.

        If the class, or one that it holds, has sizes in a shape, its widths are fixed, and only
        dropout rates become parameters. A class with too many sizes has fixed widths too, and
        gets no parameters at all.
        """
        self._tables_of_positions = _tables_of_positions(function)
        inner_classes = {tree.function_called(node) for node in tree.nodes_in(function.setup)}
        if _has_sizes_in_a_shape(function) or inner_classes & self._with_fixed_widths:
            self._with_fixed_widths.add(function)
        parameters = self._parameters_for(function)
        if len(function.settings) + len(parameters) > _MOST_ARGUMENTS:
            self._with_fixed_widths.add(function)
            parameters = {}
        for place, statement in enumerate(function.setup):
            value = self._with_parameters(statement, parameters)
            function.body[place] = replace(statement, value=value)
        sizes = self._in_order(parameters)
        function.settings = [*(parameters[size] for size in sizes), *function.settings]
        self._class_parameters.update(parameters.values())
        self._arguments[function] = [
            Node("keyword", parameters[size], (tree.literal(size.value),)) for size in sizes
        ]

    def lift_from_build(self, build: Function) -> None:
        """Make the sizes that `build` gives to its classes its own parameters, with defaults."""
        nodes = tree.nodes_in(build.body)
        given = (self._size_at(node) for node in nodes if node.label in self._class_parameters)
        sizes = self._in_order(dict.fromkeys(filter(None, given)))
        if self._with_fixed_widths:  # Their widths would not follow the others.
            sizes = [size for size in sizes if _DROPOUT_RATE in size.noun]
        nouns = Counter(size.noun for size in sizes)
        parameters = {
            size: Variable(size.noun, "setting", default=tree.literal(size.value))
            for size in sizes
            if nouns[size.noun] == 1  # Two values under one noun both stay numbers.
        }

        def change(node: Node) -> Node:
            size = self._size_at(node)
            # A built-in layer in `build` follows only the main width, so that it fits the classes.
            is_for_a_class = node.label in self._class_parameters
            if size in parameters and (is_for_a_class or size == self._main_width):
                return replace(node, parts=(tree.variable(parameters[size]),))
            return node

        build.rewrite(change)
        build.settings = list(parameters.values())


def make_sizes_arguments(functions: list[Function]) -> None:
    """Turn the sizes of all classes into arguments, which `build` states once as its defaults.

    `functions` has each after those that it calls, so `build` is the last.
    """
    lifter = _Lifter(_main_width(functions))
    for function in functions:
        lifter.pass_arguments_in(function)
        if function.kind == "class":
            lifter.lift_from_class(function)
    lifter.lift_from_build(functions[-1])


def name_shared_numbers(functions: list[Function]) -> dict[str, Node]:
    """Replace the `1.001e-05` of many layers by `EPSILON`. Returns {name: number} for those."""
    constants = {}
    for key in _SHARED_NUMBERS:
        nodes = (node for function in functions for node in tree.nodes_in(function.body))
        counts = Counter(n.passed for n in nodes if n.label == key and _number_given_by(n))
        for number, count in counts.most_common(1):
            if count >= _FEWEST_USES_OF_A_CONSTANT:
                constants[key.upper()] = number

    def change(node: Node) -> Node:
        if node.kind != "keyword" or node.label not in _SHARED_NUMBERS:
            return node
        name = node.label.upper()
        if constants.get(name) != node.passed:
            return node
        return tree.keyword(node.label, Node("constant", name, node.parts))

    for function in functions:
        function.rewrite(change)
    return constants

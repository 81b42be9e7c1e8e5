"""A small tree of a Python program, which passes improve before it is printed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from .layout import text_literal


@dataclass(eq=False)
class Variable:
    """A variable that is assigned once. Only `naming.py` lets several variables share one name.

    Attributes:
        noun: What it holds, such as `pooled`.
        chosen_name: What the file calls its layer, if somebody chose that.
        is_worth_naming: Whether it keeps a name of its own, however briefly it lives.
        default: For a setting that is a parameter, the value that a call may leave out.
        name: Its name in the code. Empty until `naming.py` has given it one.
    """

    noun: str
    kind: Literal["tensor", "layer", "setting", "attribute"] = "tensor"
    chosen_name: str | None = None
    is_worth_naming: bool = False
    default: Node | None = None
    name: str = ""


@dataclass(frozen=True)
class Node:
    """An expression.

        kind                label           parts
        literal, code       its text        none. A literal also has its `value`.
        variable, function  that object     none
        call                                what is called, and the arguments
        argument, keyword   its name        its value. An argument is passed by position.
        operator            its sign        two operands
        index                               the tensor, and what is in the brackets
        slice                               start, stop and step
        list, tuple, dict                   the items. A dict has pairs, and a list may have a star.
        text                                the pieces of an f-string
        numbered                            a stem and a number, as in `dense`, `dense_1`
        repeated                            an item and a count, as in `[item for _ in range(4)]`
        constant            its name        the literal that the module defines it as
        loop                                see `Loop`

    Attributes:
        is_default: Whether a keyword with this value need not be written.
    """

    kind: str
    label: Any = None
    parts: tuple[Node, ...] = ()
    value: Any = field(default=None, compare=False)
    is_default: bool = field(default=False, compare=False)

    @property
    def callee(self) -> Node:
        """What a call calls. For `Dense(4)(x)` that is `Dense(4)`, which is a call itself."""
        return self.parts[0]

    @property
    def arguments(self) -> tuple[Node, ...]:
        """What a call has between its parentheses."""
        return self.parts[1:]

    @property
    def passed(self) -> Node:
        """What a keyword or a positional argument passes: the `4` of `units=4`."""
        return self.parts[0]


@dataclass(frozen=True)
class Statement:
    """An assignment, or without targets a `return`.

    Attributes:
        layer_class: The class of the layer or operation that it calls, such as `Conv2D`.
    """

    targets: tuple[Variable, ...]
    value: Node
    layer_class: str = ""

    @property
    def sets_an_attribute(self) -> bool:
        """Whether it belongs in a class's `__init__`, as `self.dense = Dense(4)` does."""
        return any(target.kind == "attribute" for target in self.targets)


@dataclass(eq=False)
class Function:
    """A function that builds a model, one that applies a block of layers, or a Layer class.

    A class's statements that assign an attribute belong to `__init__`, and the others to `call`.
    `more_lines` has any further methods of it, as text.
    """

    stem: str
    kind: Literal["model", "block", "class"]
    inputs: list[Variable] = field(default_factory=list)
    settings: list[Variable] = field(default_factory=list)
    body: list[Statement] = field(default_factory=list)
    more_lines: list[str] = field(default_factory=list)
    name: str = ""

    @property
    def setup(self) -> list[Statement]:
        """The statements of a class's `__init__`. They are the first of its body."""
        return [statement for statement in self.body if statement.sets_an_attribute]

    def rewrite(self, change: Callable[[Node], Node]) -> None:
        """Apply `change` to every part of every statement."""
        self.body = rewritten_statements(self.body, change)


@dataclass(frozen=True)
class Loop:
    """`carried = initial`, then `for item in items: carried = step`.

    If its statement has a second target, that is the list of what each step gave.
    """

    carried: Node
    initial: Node
    item: Node
    items: Node
    step: Node

    def as_node(self) -> Node:
        return Node("loop", None, (self.carried, self.initial, self.item, self.items, self.step))


def literal(value: Any) -> Node:
    if isinstance(value, float) and not math.isfinite(value):
        return Node("literal", f'float("{value}")', value=value)
    label = text_literal(value) if isinstance(value, str) else repr(value)
    return Node("literal", label, value=value)


def code(text: str) -> Node:
    return Node("code", text)


def variable(of: Variable) -> Node:
    return Node("variable", of)


def argument(name: str, value: Node) -> Node:
    """An argument that is passed by position, to the parameter `name`."""
    return Node("argument", name, (value,))


def keyword(name: str, value: Node) -> Node:
    return Node("keyword", name, (value,))


def name_of_keyword(node: Node) -> str:
    """The name of the parameter that a keyword or a positional argument is for.

    In a call of a generated function, the label is the parameter's `Variable`. Its noun stands in
    until `naming.py` has named it.
    """
    if isinstance(node.label, Variable):
        return node.label.name or node.label.noun
    return str(node.label)


def call(function: Node | Function | str, *arguments: Node) -> Node:
    """A call of an expression, of a generated function, or of a name such as `"keras.Input"`."""
    if isinstance(function, Node):
        callee = function
    elif isinstance(function, str):
        callee = code(function)
    else:
        callee = Node("function", function)
    return Node("call", None, (callee, *arguments))


def compound(kind: str, parts: Iterable[Node]) -> Node:
    """A node that has only parts and no label, such as a list, a tuple or a slice."""
    return Node(kind, None, tuple(parts))


def linear(base: Node, factor: int, offset: int = 0) -> Node:
    """The expression `factor * base + offset`, without a factor of 1 or an offset of 0."""
    result = base
    if factor != 1:
        result = Node("operator", "*", (literal(factor), result))
    if offset:
        sign = "+" if offset > 0 else "-"
        result = Node("operator", sign, (result, literal(abs(offset))))
    return result


def text(pieces: Sequence[Node]) -> Node:
    """An f-string of these pieces, or a plain string if all of them are literals.

    Neighbouring literals become one: "block", 2, "_" and `name` give `f"block2_{name}"`.
    """
    joined: list[Node] = []
    for piece in pieces:
        follows_a_literal = bool(joined) and joined[-1].kind == "literal"
        if piece.kind == "literal" and follows_a_literal:
            joined[-1] = literal(f"{joined[-1].value}{piece.value}")
        elif piece.kind == "literal":
            joined.append(literal(str(piece.value)))
        else:
            joined.append(piece)
    if len(joined) == 1 and joined[0].kind == "literal":
        return joined[0]
    return compound("text", joined)


def is_whole_number(node: Node) -> bool:
    return node.kind == "literal" and type(node.value) is int


def is_text(node: Node) -> bool:
    return node.kind in ("text", "numbered") or isinstance(node.value, str)


def is_setting(node: Node) -> bool:
    """Whether the node is a plain value, or is computed from such: no tensor and no layer."""
    if node.kind == "variable":
        return bool(node.label.kind == "setting")
    is_composed = node.kind in ("tuple", "list", "text", "numbered", "operator")
    return node.kind == "literal" or (is_composed and all(map(is_setting, node.parts)))


def walk(node: Node) -> Iterator[Node]:
    """The node and all the nodes inside it, each before its parts."""
    pending = [node]
    while pending:
        current = pending.pop()
        yield current
        pending += reversed(current.parts)


def nodes_in(statements: Iterable[Statement]) -> Iterator[Node]:
    for statement in statements:
        yield from walk(statement.value)


def rewritten(node: Node, change: Callable[[Node], Node]) -> Node:
    """The node with `change` applied to each part, innermost first, and then to itself."""
    if node.parts:
        node = replace(node, parts=tuple(rewritten(part, change) for part in node.parts))
    return change(node)


def rewritten_statements(
    statements: Iterable[Statement], change: Callable[[Node], Node]
) -> list[Statement]:
    return [replace(each, value=rewritten(each.value, change)) for each in statements]


def substituted(node: Node, old: Variable, new: Node) -> Node:
    """The node with `new` in the place of each use of the variable `old`."""
    return rewritten(node, lambda part: new if part.label is old else part)


def variables_in(node: Node) -> list[Variable]:
    """The variables that an expression reads, once for each use.

    A loop's `carried` and `item` are left out, since the loop assigns them itself.
    """
    used = [part.label for part in walk(node) if part.kind == "variable"]
    if node.kind != "loop":
        return used
    loop = Loop(*node.parts)
    loop_variables = loop.carried.label, loop.item.label
    return [each for each in used if each not in loop_variables]


def function_called(node: Node) -> Function | None:
    """The generated function or class that the node calls. None if it is no such call."""
    if node.kind != "call":
        return None
    callee = node.callee
    return callee.label if callee.kind == "function" else None


def calls_made_by(statement: Statement) -> list[str]:
    """The class names of the layers and operations that a statement calls, also through blocks."""
    called = function_called(statement.value)
    if called and called.kind == "block":
        return [kind for each in called.body for kind in calls_made_by(each)]
    return [statement.layer_class]


def uses_in(body: Sequence[Statement]) -> dict[Variable, list[int]]:
    """For each variable, the number of the statement of each of its uses."""
    uses: dict[Variable, list[int]] = {}
    for number, statement in enumerate(body):
        for each in variables_in(statement.value):
            uses.setdefault(each, []).append(number)
    return uses


def structure_of(
    statements: Sequence[Statement], inputs: Sequence[Variable] = ()
) -> tuple[Any, ...]:
    """A key that is equal for two rows of statements with the same calls and the same wiring.

    Settings are left out, and variables are numbered in the order in which they appear, after
    `inputs`. So `b = Dense(4)(a)` and `y = Dense(8)(x)` have the same key.
    """
    numbers = {each: number for number, each in enumerate(inputs)}

    def number_of(each: Variable) -> int:
        return numbers.setdefault(each, len(numbers))

    def key_of(node: Node) -> Any:
        if is_setting(node):
            return None
        if node.kind == "variable":
            return number_of(node.label)
        return node.kind, node.label, *map(key_of, node.parts)

    return tuple((key_of(each.value), *map(number_of, each.targets)) for each in statements)

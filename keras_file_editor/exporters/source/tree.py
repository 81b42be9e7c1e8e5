"""A small tree of a Python program, which passes improve before it is printed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from .layout import text_literal


@dataclass(eq=False)
class Variable:
    """It is assigned once. Only `naming.py` lets several variables share one name.

    Attributes:
        noun: What it holds, such as `pooled`.
        own_name: What the file calls its layer, if somebody chose that.
        is_worth_naming: Whether it keeps a name of its own, however briefly it lives.
        default: For a setting that is a parameter, the value that a call may leave out.
    """

    noun: str
    kind: Literal["tensor", "layer", "setting", "attribute"] = "tensor"
    own_name: str | None = None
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


@dataclass(frozen=True)
class Statement:
    """An assignment, or without targets a `return`.

    Attributes:
        does: The class of the layer or operation that it calls, such as `Conv2D`.
    """

    targets: tuple[Variable, ...]
    value: Node
    does: str = ""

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
        self.body = [replace(each, value=rewritten(each.value, change)) for each in self.body]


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


def keyword(name: str, value: Node) -> Node:
    return Node("keyword", name, (value,))


def name_of_keyword(node: Node) -> str:
    """For one of our own functions the label is the parameter, which gets its name last."""
    is_ours = isinstance(node.label, Variable)
    return str(node.label.name or node.label.noun if is_ours else node.label)


def call(function: Node | Function | str, *arguments: Node) -> Node:
    if not isinstance(function, Node):
        function = code(function) if isinstance(function, str) else Node("function", function)
    return Node("call", None, (function, *arguments))


def display(kind: str, items: Iterable[Node]) -> Node:
    return Node(kind, None, tuple(items))


def linear(base: Node, factor: int, offset: int = 0) -> Node:
    """`factor * base + offset`"""
    if factor != 1:
        base = Node("operator", "*", (literal(factor), base))
    if offset:
        base = Node("operator", "+" if offset > 0 else "-", (base, literal(abs(offset))))
    return base


def text(pieces: Sequence[Node]) -> Node:
    """The pieces one after the other. Neighbouring literals become one."""
    joined: list[Node] = []
    for piece in pieces:
        if piece.kind == "literal" and joined and joined[-1].kind == "literal":
            joined[-1] = literal(f"{joined[-1].value}{piece.value}")
        elif piece.kind == "literal":
            joined.append(literal(str(piece.value)))
        else:
            joined.append(piece)
    if len(joined) == 1 and joined[0].kind == "literal":
        return joined[0]
    return display("text", joined)


def is_whole_number(node: Node) -> bool:
    return node.kind == "literal" and type(node.value) is int


def is_text(node: Node) -> bool:
    return node.kind in ("text", "numbered") or isinstance(node.value, str)


def is_setting(node: Node) -> bool:
    """Whether it is a plain value, or is computed from such: no tensor and no layer."""
    if node.kind == "variable":
        return bool(node.label.kind == "setting")
    is_composed = node.kind in ("tuple", "list", "text", "numbered", "operator")
    return node.kind == "literal" or (is_composed and all(map(is_setting, node.parts)))


def walk(node: Node) -> Iterator[Node]:
    pending = [node]
    while pending:
        yield (node := pending.pop())
        pending += reversed(node.parts)


def rewritten(node: Node, change: Callable[[Node], Node]) -> Node:
    """With `change` applied to each part, innermost first."""
    if node.parts:
        node = replace(node, parts=tuple(rewritten(part, change) for part in node.parts))
    return change(node)


def variables_in(node: Node) -> list[Variable]:
    """Each use of one that is assigned elsewhere."""
    found = [each.label for each in walk(node) if each.kind == "variable"]
    if node.kind != "loop":
        return found
    loop = Loop(*node.parts)
    return [each for each in found if each not in (loop.carried.label, loop.item.label)]


def function_called(node: Node) -> Function | None:
    is_a_call = node.kind == "call" and node.parts[0].kind == "function"
    return node.parts[0].label if is_a_call else None


def calls_made_by(statement: Statement) -> list[str]:
    """The classes of the layers and operations, also of those inside a block that it calls."""
    called = function_called(statement.value)
    if called and called.kind == "block":
        return [kind for each in called.body for kind in calls_made_by(each)]
    return [statement.does]


def uses_in(body: Sequence[Statement]) -> dict[Variable, list[int]]:
    """For each variable, the number of the statement of each of its uses."""
    uses: dict[Variable, list[int]] = {}
    for number, statement in enumerate(body):
        for each in variables_in(statement.value):
            uses.setdefault(each, []).append(number)
    return uses


def shape_of(statements: Sequence[Statement], inputs: Sequence[Variable] = ()) -> tuple[Any, ...]:
    """Equal for two stretches that make the same calls with the same wiring, whatever their
    settings are.
    """
    numbers = {each: number for number, each in enumerate(inputs)}

    def of_variable(each: Variable) -> int:
        return numbers.setdefault(each, len(numbers))

    def of(node: Node) -> Any:
        if is_setting(node):
            return None
        if node.kind == "variable":
            return of_variable(node.label)
        return node.kind, node.label, *map(of, node.parts)

    return tuple((of(each.value), *map(of_variable, each.targets)) for each in statements)

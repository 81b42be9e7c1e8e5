"""The tree as text. Whatever came from a file is a literal by now, or a name that we have made."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from . import tree
from .layout import (
    Brackets,
    Chain,
    Code,
    Comprehension,
    is_identifier,
    lines_of,
    on_one_line,
    text_literal,
)
from .tree import Function, Loop, Node, Statement

_STRENGTHS = {"+": 1, "-": 1, "*": 2, "/": 2, "**": 4}
_OF_A_MINUS_SIGN, _OF_AN_ATOM = 3, 5
_BRACKETS = {"list": "[]", "dict": "{}", "tuple": "()"}


def _operand(node: Node, weakest: int) -> Code:
    """In brackets, if it binds less strongly than that."""
    strength = _STRENGTHS[node.label] if node.kind == "operator" else _OF_AN_ATOM
    if node.kind == "literal" and node.label.startswith("-"):
        strength = _OF_A_MINUS_SIGN
    return printed(node) if strength >= weakest else Chain(["(", printed(node), ")"])


def _f_string(node: Node) -> str:
    """The literal pieces are escaped together, and the others then put in their gaps."""
    literals = [each.value for each in node.parts if each.kind == "literal"]
    gap = "GAP"
    while any(gap in each for each in literals):
        gap += "_"
    template = "".join(each.value if each.kind == "literal" else f"<{gap}>" for each in node.parts)
    escaped = text_literal(template).replace("{", "{{").replace("}", "}}")
    for each in (each for each in node.parts if each.kind != "literal"):
        escaped = escaped.replace(f"<{gap}>", f"{{{on_one_line(printed(each))}}}", 1)
    return f"f{escaped}"


def _keyword(node: Node) -> Code:
    name, value = tree.name_of_keyword(node), printed(node.parts[0])
    if is_identifier(name):
        return Chain([f"{name}=", value])
    return Brackets("**{", [Chain([f"{text_literal(name)}: ", value])], "}")


def _slice(node: Node) -> str:
    start, stop, step = (
        "" if end.label == "None" else on_one_line(printed(end)) for end in node.parts
    )
    return f"{start}:{stop}" if step in ("", "1") else f"{start}:{stop}:{step}"


def printed(node: Node) -> Code:
    kind, parts = node.kind, node.parts
    if kind in ("literal", "code"):
        return node.value if isinstance(node.value, Brackets) else str(node.label)
    if kind in ("variable", "function"):
        return str(node.label.name or "unnamed")
    if kind == "call":
        given = [
            each for each in parts[1:] if each.kind != "keyword" or not each.parts[0].is_default
        ]
        return Chain([printed(parts[0]), Brackets("(", [*map(printed, given)], ")")])
    if kind == "constant":
        return str(node.label)
    if kind == "repeated":
        return Comprehension(printed(parts[0]), f"for _ in range({printed(parts[1])})")
    if kind in _BRACKETS:
        opening, closing = _BRACKETS[kind][0], _BRACKETS[kind][1]
        closing = ",)" if kind == "tuple" and len(parts) == 1 else closing
        return Brackets(opening, [*map(printed, parts)], closing)
    if kind == "operator":  # `a + (b + c)` keeps its brackets, because it rounds otherwise.
        strength = _STRENGTHS[node.label]
        left = _operand(parts[0], strength + (node.label == "**"))
        return Chain([left, f" {node.label} ", _operand(parts[1], strength + 1)])
    if kind == "index":
        return Chain(
            [_operand(parts[0], _OF_AN_ATOM), Brackets("[", [*map(printed, parts[1:])], "]")]
        )
    if kind == "numbered":
        return printed(tree.call("numbered", *parts))
    if kind == "pair":
        return Chain([printed(parts[0]), ": ", printed(parts[1])])
    if kind in ("argument", "star"):
        return Chain(["*" * (kind == "star"), printed(parts[0])])
    return {"keyword": _keyword, "slice": _slice, "text": _f_string}[kind](node)


def _loop(statement: Statement, depth: int) -> Iterator[str]:
    loop = Loop(*statement.value.parts)
    carried, gathered = loop.carried.label.name, statement.targets[1:]
    if printed(loop.initial) != carried:
        yield from lines_of(Chain([f"{carried} = ", printed(loop.initial)]), depth)
    for each in gathered:
        yield from lines_of(f"{each.name} = []", depth)
    yield from lines_of(Chain([f"for {loop.item.label.name} in ", printed(loop.items), ":"]), depth)
    yield from lines_of(Chain([f"{carried} = ", printed(loop.step)]), depth + 1)
    for each in gathered:
        yield from lines_of(f"{each.name}.append({carried})", depth + 1)
    if not statement.targets:
        yield from lines_of(f"return {carried}", depth)


def _lines(statements: list[Statement], depth: int) -> Iterator[str]:
    for statement in statements:
        if statement.value.kind == "loop":
            yield from _loop(statement, depth)
            continue
        targets = ", ".join(each.name for each in statement.targets)
        start = f"{targets} = " if targets else "return "
        yield from lines_of(Chain([start, printed(statement.value)]), depth)


def _signature(name: str, parameters: list[Code], depth: int) -> list[str]:
    return lines_of(Brackets(f"def {name}(", parameters, "):"), depth)


def _settings(function: Function) -> list[Code]:
    return [
        Chain([f"{each.name}=", printed(each.default)]) if each.default else each.name
        for each in function.settings
    ]


def _call_method(function: Function, statements: list[Statement]) -> Iterator[str]:
    def from_self(node: Node) -> Node:
        is_setting = node.kind == "variable" and node.label.kind == "setting"
        return tree.code(f"self.{node.label.name}") if is_setting else node

    statements = [replace(each, value=tree.rewritten(each.value, from_self)) for each in statements]
    nodes = (node for each in statements for node in tree.walk(each.value))
    trains = ["training=None"] if tree.code("training") in nodes else []
    inputs = [each.name for each in function.inputs]
    yield from _signature("call", ["self", "inputs" if inputs[1:] else inputs[0], *trains], 1)
    if inputs[1:]:
        yield f"        {', '.join(inputs)} = inputs"
    yield from _lines(statements, 2)


def _class(function: Function, meets_masks: bool) -> Iterator[str]:
    setup = function.setup
    settings = [each.name for each in function.settings]
    yield "@keras.saving.register_keras_serializable()"
    yield f"class {function.name}(layers.Layer):"
    if setup or settings:
        yield from _signature("__init__", ["self", *_settings(function), "**kwargs"], 1)
        yield "        super().__init__(**kwargs)"
        yield from (f"        self.{name} = {name}" for name in settings)
        yield from (*_lines(setup, 2), "")
    yield from function.more_lines
    yield from _call_method(function, function.body[len(setup) :])
    if meets_masks:
        yield from ("", "    def compute_mask(self, inputs, mask=None):", "        return None")
    if settings:
        own: list[Code] = ["**super().get_config()", *(f'"{n}": self.{n}' for n in settings)]
        yield from ("", "    def get_config(self):")
        yield from lines_of(Brackets("return {", own, "}"), 2)


def definition(function: Function, meets_masks: bool) -> str:
    if function.kind == "class":
        return "\n".join(_class(function, meets_masks))
    parameters = [*(each.name for each in function.inputs), *_settings(function)]
    return "\n".join([*_signature(function.name, parameters, 0), *_lines(function.body, 1)])

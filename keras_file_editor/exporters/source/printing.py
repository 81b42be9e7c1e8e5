"""The tree as text. Whatever came from a file is a literal by now, or a name that we have made."""

from __future__ import annotations

from collections.abc import Iterator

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

_PRECEDENCES = {"+": 1, "-": 1, "*": 2, "/": 2, "**": 4}
_MINUS_SIGN_PRECEDENCE, _ATOM_PRECEDENCE = 3, 5
_BRACKETS = {"list": ("[", "]"), "dict": ("{", "}"), "tuple": ("(", ")")}


def _operand(node: Node, weakest: int) -> Code:
    """The code of an operand, in parentheses if its precedence is below `weakest`."""
    if node.kind == "operator":
        precedence = _PRECEDENCES[node.label]
    elif node.kind == "literal" and node.label.startswith("-"):
        precedence = _MINUS_SIGN_PRECEDENCE
    else:
        precedence = _ATOM_PRECEDENCE
    return printed(node) if precedence >= weakest else Chain(["(", printed(node), ")"])


def _operator(node: Node) -> Code:
    """Such as `a + b`. `a + (b + c)` keeps its parentheses, because it rounds otherwise."""
    left, right = node.parts
    precedence = _PRECEDENCES[node.label]
    weakest_left = precedence + 1 if node.label == "**" else precedence  # As in `(a ** b) ** c`.
    return Chain([_operand(left, weakest_left), f" {node.label} ", _operand(right, precedence + 1)])


def _call(node: Node) -> Code:
    """Such as `Dense(4, name="head")`. Keywords that are at their default are left out."""
    written = [
        each for each in node.arguments if not (each.kind == "keyword" and each.passed.is_default)
    ]
    return Chain([printed(node.callee), Brackets("(", [*map(printed, written)], ")")])


def _collection(node: Node) -> Code:
    """A list, a dict or a tuple."""
    opening, closing = _BRACKETS[node.kind]
    if node.kind == "tuple" and len(node.parts) == 1:
        closing = ",)"
    return Brackets(opening, [*map(printed, node.parts)], closing)


def _f_string(node: Node) -> str:
    """Such as `f"{name}_conv"`.

    The literal pieces are escaped as one string, which has a placeholder for each expression. The
    expressions are put in afterwards, so their braces are not escaped.
    """
    literals = [part.value for part in node.parts if part.kind == "literal"]
    expressions = [part for part in node.parts if part.kind != "literal"]
    unused_word = "GAP"
    while any(unused_word in text for text in literals):
        unused_word += "_"
    placeholder = f"<{unused_word}>"
    template = "".join(part.value if part.kind == "literal" else placeholder for part in node.parts)
    escaped = text_literal(template).replace("{", "{{").replace("}", "}}")
    for expression in expressions:
        escaped = escaped.replace(placeholder, "{" + on_one_line(printed(expression)) + "}", 1)
    return f"f{escaped}"


def _keyword(node: Node) -> Code:
    """`name=value`, or `**{"my-name": value}` for a name that is no identifier."""
    name, value = tree.name_of_keyword(node), printed(node.passed)
    if is_identifier(name):
        return Chain([f"{name}=", value])
    return Brackets("**{", [Chain([f"{text_literal(name)}: ", value])], "}")


def _slice(node: Node) -> str:
    """Such as `1:5` or `::2`. An end that is None is left out, and so is a step of 1."""
    start, stop, step = (
        "" if end.label == "None" else on_one_line(printed(end)) for end in node.parts
    )
    return f"{start}:{stop}" if step in ("", "1") else f"{start}:{stop}:{step}"


def printed(node: Node) -> Code:
    """The code of an expression, not yet broken into lines."""
    kind, parts = node.kind, node.parts
    if kind in ("literal", "code"):
        # A long list of plain values is one literal, whose value is its code, ready for breaking.
        is_a_long_list = isinstance(node.value, Brackets)
        return node.value if is_a_long_list else str(node.label)
    if kind in ("variable", "function"):  # A line may be measured before its names are given.
        return str(node.label.name or "unnamed")
    if kind == "call":
        return _call(node)
    if kind == "constant":
        return str(node.label)
    if kind == "repeated":
        item, count = parts
        return Comprehension(printed(item), f"for _ in range({printed(count)})")
    if kind in _BRACKETS:
        return _collection(node)
    if kind == "operator":
        return _operator(node)
    if kind == "index":
        tensor, *index = parts
        brackets = Brackets("[", [*map(printed, index)], "]")
        return Chain([_operand(tensor, _ATOM_PRECEDENCE), brackets])
    if kind == "numbered":
        return printed(tree.call("numbered", *parts))
    if kind == "pair":
        key, value = parts
        return Chain([printed(key), ": ", printed(value)])
    if kind in ("argument", "star"):
        (value,) = parts
        prefix = "*" if kind == "star" else ""
        return Chain([prefix, printed(value)])
    return {"keyword": _keyword, "slice": _slice, "text": _f_string}[kind](node)


def _loop(statement: Statement, depth: int) -> Iterator[str]:
    """The lines of a `for` loop. A second target is a list that collects each step's result."""
    loop = Loop(*statement.value.parts)
    carried, result_lists = loop.carried.label.name, statement.targets[1:]
    if printed(loop.initial) != carried:  # Otherwise the line would be `x = x`.
        yield from lines_of(Chain([f"{carried} = ", printed(loop.initial)]), depth)
    for results in result_lists:
        yield from lines_of(f"{results.name} = []", depth)
    yield from lines_of(Chain([f"for {loop.item.label.name} in ", printed(loop.items), ":"]), depth)
    yield from lines_of(Chain([f"{carried} = ", printed(loop.step)]), depth + 1)
    for results in result_lists:
        yield from lines_of(f"{results.name}.append({carried})", depth + 1)
    if not statement.targets:  # The loop's result is what the function returns.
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
    """The function's settings as its signature has them, such as `filters` and `strides=1`."""
    return [
        Chain([f"{each.name}=", printed(each.default)]) if each.default else each.name
        for each in function.settings
    ]


def _call_method(function: Function, statements: list[Statement]) -> Iterator[str]:
    """The lines of a class's `call`. Several inputs arrive as one list."""

    def read_from_self(node: Node) -> Node:
        is_setting = node.kind == "variable" and node.label.kind == "setting"
        return tree.code(f"self.{node.label.name}") if is_setting else node

    body = tree.rewritten_statements(statements, read_from_self)
    input_names = [each.name for each in function.inputs]
    takes_a_list = len(input_names) > 1
    parameters: list[Code] = ["self", "inputs" if takes_a_list else input_names[0]]
    if tree.code("training") in tree.nodes_in(body):
        parameters.append("training=None")
    yield from _signature("call", parameters, depth=1)
    if takes_a_list:
        yield f"        {', '.join(input_names)} = inputs"
    yield from _lines(body, depth=2)


def _class(function: Function, model_has_masks: bool) -> Iterator[str]:
    """The lines of a Layer class."""
    setup = function.setup
    settings = [each.name for each in function.settings]
    yield "@keras.saving.register_keras_serializable()"
    yield f"class {function.name}(layers.Layer):"
    if setup or settings:
        yield from _signature("__init__", ["self", *_settings(function), "**kwargs"], depth=1)
        yield "        super().__init__(**kwargs)"
        yield from (f"        self.{name} = {name}" for name in settings)
        yield from _lines(setup, depth=2)
        yield ""
    yield from function.more_lines
    statements_of_call = function.body[len(setup) :]
    yield from _call_method(function, statements_of_call)
    if model_has_masks:  # Keras warns if a mask reaches a layer that lacks this method.
        yield from ("", "    def compute_mask(self, inputs, mask=None):", "        return None")
    if settings:
        entries = [f'"{name}": self.{name}' for name in settings]
        yield from ("", "    def get_config(self):")
        config = Brackets("return {", ["**super().get_config()", *entries], "}")
        yield from lines_of(config, depth=2)


def definition(function: Function, model_has_masks: bool) -> str:
    """The whole `def` or `class` as text."""
    if function.kind == "class":
        return "\n".join(_class(function, model_has_masks))
    parameters = [*(each.name for each in function.inputs), *_settings(function)]
    signature = _signature(function.name, parameters, depth=0)
    return "\n".join([*signature, *_lines(function.body, depth=1)])

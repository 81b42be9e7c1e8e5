"""What a program builds, with every function and loop written out. Nothing of Keras is called.

Folding is right if the result is the same as before it. Variables are looked up by their names, as
Python would, so a name that hides another shows too.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from ...base import names
from ...base.ordering import inputs_first
from . import tree
from .tree import Function, Loop, Node, Statement, Variable

_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}
Scope = dict[object, int]


def _key(variable: Variable) -> object:
    return variable.name or variable


class _Expander:
    """Evaluates a program into the list `entries`. A value is its index in that list.

    For `a + 1`, the list gets `a`, then `1`, and then `+` with the indexes of those two.
    """

    def __init__(self) -> None:
        self.entries: list[tuple[Node, tuple[int, ...]]] = []
        self._known: dict[tuple[Node, tuple[int, ...]], int] = {}

    def entry(self, node: Node, parts: Sequence[int] = ()) -> int:
        """Two equal calls make two layers. Anything else that is equal is one value."""
        entry = Node(node.kind, node.label, value=node.value), tuple(parts)
        if node.kind == "call" or entry not in self._known:
            self._known[entry] = len(self.entries)
            self.entries.append(entry)
        return self._known[entry]

    def _called(self, function: Function, arguments: Sequence[Node], outer: Scope) -> int:
        scope: Scope = {}
        others = []
        for argument in arguments:
            if argument.kind == "keyword" and argument.label in function.settings:
                given = argument.parts[0]
                given = argument.label.default if given.is_default else given
                scope[_key(argument.label)] = self.value(given, outer)
            else:
                others.append(self.value(argument, outer))
        if function.kind == "block":
            return self.result(
                function, scope | dict(zip(map(_key, function.inputs), others, strict=True))
            )
        for number, each in enumerate(function.inputs):
            scope[_key(each)] = self.entry(Node("input", number))
        return self.entry(Node("call", function.kind), [self.result(function, scope), *others])

    def value(self, node: Node, scope: Scope) -> int:
        if node.kind == "variable":
            return scope[_key(node.label)]
        if function := tree.function_called(node):
            return self._called(function, node.parts[1:], scope)
        if node.kind == "constant":
            return self.value(node.parts[0], scope)
        if node.kind == "repeated":
            item, count = node.parts
            repeats = range(self.entries[self.value(count, scope)][0].value)
            return self.entry(Node("list"), [self.value(item, scope) for _ in repeats])
        parts: list[int] = []
        for part in node.parts:
            found = self.value(part.parts[0] if part.kind == "star" else part, scope)
            parts += self.entries[found][1] if part.kind == "star" else [found]
        given = [self.entries[part][0] for part in parts]
        values = [each.value for each in given]
        if node.kind == "text":
            return self.entry(tree.literal("".join(map(str, values))))
        if node.kind == "numbered":
            return self.entry(tree.literal(names.numbered(*values)))
        if (
            node.kind == "operator"
            and node.label in _ARITHMETIC
            and all(map(tree.is_whole_number, given))
        ):
            return self.entry(tree.literal(_ARITHMETIC[node.label](*values)))
        return self.entry(node, parts)

    def _run(self, statement: Statement, scope: Scope) -> list[int]:
        """The values of its targets."""
        if statement.value.kind != "loop":
            value = self.value(statement.value, scope)
            if len(statement.targets) < 2:
                return [value]
            return [self.entry(Node("output", n), [value]) for n in range(len(statement.targets))]
        loop, steps = Loop(*statement.value.parts), []
        scope[_key(loop.carried.label)] = self.value(loop.initial, scope)
        if loop.items.kind == "call":
            numbers = range(*(bound.value for bound in loop.items.parts[1:]))
            items: Sequence[int] = [self.entry(tree.literal(number)) for number in numbers]
        else:
            items = self.entries[self.value(loop.items, scope)][1]
        for scope[_key(loop.item.label)] in items:
            steps.append(self.value(loop.step, scope))
            scope[_key(loop.carried.label)] = steps[-1]
        return [steps[-1], self.entry(Node("list"), steps)]

    def result(self, function: Function, scope: Scope) -> int:
        *assignments, last = function.body
        for statement in assignments:
            scope.update(zip(map(_key, statement.targets), self._run(statement, scope)))
        return self._run(last, scope)[0]


def expanded(main: Function) -> list[Any]:
    expander = _Expander()
    defaults = {_key(each): expander.entry(each.default) for each in main.settings if each.default}
    result = expander.result(main, defaults)
    order = inputs_first([result], lambda number: expander.entries[number][1], key=int)
    places = {number: place for place, number in enumerate(order)}
    entries = (expander.entries[number] for number in order)
    return [(node, [places[part] for part in parts]) for node, parts in entries]

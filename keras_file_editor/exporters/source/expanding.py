"""What a program builds, with every function and loop written out. Nothing of Keras is called.

Folding is right if the result is the same as before it. Variables are looked up by their names, as
Python would, so a name that hides another shows too.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...base import names
from ...base.ordering import inputs_first
from . import tree
from .tree import Function, Loop, Node, Statement, Variable

_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}
Scope = dict[object, int]


def _key(variable: Variable) -> object:
    """What a scope finds the variable by: its name, or the object itself before it has a name."""
    return variable.name or variable


class _Entry(NamedTuple):
    """One value: a node without its parts, and the indexes of the entries that are its parts."""

    node: Node
    parts: tuple[int, ...]


class _Expander:
    """Evaluates a program into the list `entries`. A value is its index in that list.

    For `a + 1`, the list gets `a`, then `1`, and then `+` with the indexes of those two.
    """

    def __init__(self) -> None:
        self.entries: list[_Entry] = []
        self._indexes: dict[_Entry, int] = {}

    def add(self, node: Node, parts: Sequence[int] = ()) -> int:
        """Add an entry, and return its index.

        An equal entry is reused, unless it is a call: two equal calls make two layers.
        """
        entry = _Entry(Node(node.kind, node.label, value=node.value), tuple(parts))
        if node.kind == "call" or entry not in self._indexes:
            self._indexes[entry] = len(self.entries)
            self.entries.append(entry)
        return self._indexes[entry]

    def _evaluate_call(self, function: Function, arguments: Sequence[Node], outer: Scope) -> int:
        """The value of a call of a generated function or class, from the scope `outer`.

        A block runs on the tensors that it is given. A model or a class runs on placeholders, and
        its value is a new layer.
        """
        scope: Scope = {}
        other_arguments = []
        for argument in arguments:
            if argument.kind == "keyword" and argument.label in function.settings:
                parameter, passed = argument.label, argument.passed
                # A keyword at its default is not printed, so the function gets its own default.
                received = parameter.default if passed.is_default else passed
                scope[_key(parameter)] = self._evaluate(received, outer)
            else:
                other_arguments.append(self._evaluate(argument, outer))
        if function.kind == "block":
            scope.update(zip(map(_key, function.inputs), other_arguments, strict=True))
            return self.run(function, scope)
        for number, tensor in enumerate(function.inputs):
            scope[_key(tensor)] = self.add(Node("input", number))
        return self.add(Node("call", function.kind), [self.run(function, scope), *other_arguments])

    def _evaluate(self, node: Node, scope: Scope) -> int:
        if node.kind == "variable":
            return scope[_key(node.label)]
        if function := tree.function_called(node):
            return self._evaluate_call(function, node.arguments, scope)
        if node.kind == "constant":
            (definition,) = node.parts
            return self._evaluate(definition, scope)
        if node.kind == "repeated":
            item, count = node.parts
            length = self.entries[self._evaluate(count, scope)].node.value
            return self.add(Node("list"), [self._evaluate(item, scope) for _ in range(length)])
        parts: list[int] = []
        for part in node.parts:
            if part.kind == "star":
                (starred,) = part.parts
                parts += self._items_of(starred, scope)
            else:
                parts.append(self._evaluate(part, scope))
        if result := _computed(node, [self.entries[part].node for part in parts]):
            return self.add(result)
        return self.add(node, parts)

    def _items_of(self, node: Node, scope: Scope) -> tuple[int, ...]:
        """The values in the list that the node evaluates to."""
        return self.entries[self._evaluate(node, scope)].parts

    def _run_loop(self, loop: Loop, scope: Scope) -> list[int]:
        """[the last step's result, the list of all results]. The loop's variables enter `scope`."""
        carried = _key(loop.carried.label)
        scope[carried] = self._evaluate(loop.initial, scope)
        if loop.items.kind == "call":  # Of `range`.
            numbers = range(*(bound.value for bound in loop.items.arguments))
            items: Sequence[int] = [self.add(tree.literal(number)) for number in numbers]
        else:
            items = self._items_of(loop.items, scope)
        results = []
        for item in items:
            scope[_key(loop.item.label)] = item
            scope[carried] = self._evaluate(loop.step, scope)
            results.append(scope[carried])
        return [results[-1], self.add(Node("list"), results)]

    def _run_statement(self, statement: Statement, scope: Scope) -> list[int]:
        """The values for the statement's targets. For a `return`, the first is what it returns."""
        if statement.value.kind == "loop":
            return self._run_loop(Loop(*statement.value.parts), scope)
        value = self._evaluate(statement.value, scope)
        if len(statement.targets) < 2:
            return [value]
        return [self.add(Node("output", n), [value]) for n in range(len(statement.targets))]

    def run(self, function: Function, scope: Scope) -> int:
        """The value that the function returns. `scope` has its arguments, and gets its locals."""
        *assignments, return_statement = function.body
        for statement in assignments:
            values = self._run_statement(statement, scope)
            scope.update(zip(map(_key, statement.targets), values))
        returned, *_ = self._run_statement(return_statement, scope)
        return returned


def _computed(node: Node, operands: list[Node]) -> Node | None:
    """The literal that an f-string, a numbered name or arithmetic on integers gives. Else None."""
    values = [operand.value for operand in operands]
    if node.kind == "text":
        return tree.literal("".join(map(str, values)))
    if node.kind == "numbered":
        return tree.literal(names.numbered(*values))
    is_arithmetic = node.kind == "operator" and node.label in _ARITHMETIC
    if is_arithmetic and all(map(tree.is_whole_number, operands)):
        return tree.literal(_ARITHMETIC[node.label](*values))
    return None


def expanded(main: Function) -> list[Any]:
    """All that `main()` computes, as a list that is equal for programs that build the same model.

    It has only what the result depends on, numbered by the wiring, not by the order of statements.
    """
    expander = _Expander()
    defaults = {_key(each): expander.add(each.default) for each in main.settings if each.default}
    result = expander.run(main, defaults)
    order = inputs_first([result], lambda index: expander.entries[index].parts, key=int)
    new_indexes = {index: place for place, index in enumerate(order)}
    entries = (expander.entries[index] for index in order)
    return [(node, [new_indexes[part] for part in parts]) for node, parts in entries]

"""Joining short expressions, and giving the functions and the variables their names.

A value that only the next statement reads is `x`. Any other is called after what it is for.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace

from ...base import names
from . import printing, tree
from .layout import as_identifier, is_identifier, on_one_line
from .tree import Function, Loop, Node, Statement, Variable

_LONGEST_EXPRESSION = 72
_LONGEST_WAIT = 2  # How many masks may be made between `x = ...` and the line that reads it.
_SHORT_WORDS = {
    "conv": r"^(Separable|Depthwise)?Conv\dD",
    "bn": r"^BatchNormalization$",
    "norm": r"Normalization$",
    "pool": r"Pooling",
    "pad": r"Padding",
    "act": r"^Activation$",
}


def _is_short(statement: Statement) -> bool:
    """A layer that is made where it is called keeps its own line."""
    value = statement.value
    makes_a_layer = value.kind == "call" and value.parts[0].kind in ("call", "function")
    return not makes_a_layer and value.kind != "loop" and statement.does != "InputLayer"


def join_expressions(function: Function) -> None:
    """A value that is used once is written where it is used, as long as that line stays short."""
    uses = tree.uses_in(function.body)
    lines: list[Statement | None] = [*function.body]
    for number, statement in enumerate(lines):
        assert statement
        target = statement.targets[0] if len(statement.targets) == 1 else None
        if not target or target.kind != "tensor" or target.is_worth_naming:
            continue
        user = lines[uses[target][0]] if len(uses.get(target, ())) == 1 else None
        if not user or user.value.kind == "loop" or not _is_short(statement):
            continue
        value = _substituted(user.value, target, statement.value)
        has_two_layers = _calls_a_held_layer(user) and _calls_a_held_layer(statement)
        if _is_easy_to_read(value) and not has_two_layers:
            lines[uses[target][0]], lines[number] = replace(user, value=value), None
    function.body = [*filter(None, lines)]


def _is_easy_to_read(value: Node) -> bool:
    """The settings of a layer do not count, since they get lines of their own."""
    limit = _LONGEST_EXPRESSION
    if value.kind == "call" and value.parts[0].kind == "call":
        value, limit = tree.display("tuple", value.parts[1:]), limit // 2
    return len(on_one_line(printing.printed(value))) <= limit


def _calls_a_held_layer(statement: Statement) -> bool:
    calls = (node for node in tree.walk(statement.value) if node.kind == "call")
    return any(node.parts[0].kind == "variable" for node in calls)


def _substituted(node: Node, variable: Variable, value: Node) -> Node:
    return tree.rewritten(node, lambda each: value if each.label is variable else each)


def _free_name(stem: str, taken: Collection[str], separator: str = "_") -> str:
    """`branch`, then `branch_2`."""
    name, count = stem, 1
    while name in taken or not is_identifier(name):
        count += 1
        name = f"{stem}{separator}{count}"
    return name


def _short_word(class_name: str) -> str:
    found = (word for word, pattern in _SHORT_WORDS.items() if re.search(pattern, class_name))
    return next(found, names.class_key(class_name).replace("re_lu", "relu"))


def _stem_of_block(function: Function) -> str:
    """What people call a block with these layers and this wiring."""
    own = [each.does for each in function.body]
    kinds = [kind for each in function.body for kind in tree.calls_made_by(each) if kind]
    uses, words = tree.uses_in(function.body), [*map(_short_word, kinds)]
    joins_input = {own[n] for each in function.inputs[:1] for n in uses[each][1:]}
    if any(each.kind == "layer" for each in function.inputs):
        return "step"
    if any("Attention" in each or each == "Softmax" for each in kinds):
        return "transformer_block" if "norm" in words else "attention_block"
    if "Multiply" in joins_input and "pool" in words:
        return "squeeze_and_excite"
    if "Add" in own and len(function.inputs) == 1:
        return "residual_block" if "Add" in joins_input else "projection_block"
    if "Concatenate" in own:
        return "dense_block" if "Concatenate" in joins_input else "branching_block"
    if 0 < len(words) == len(set(words)) <= 4:
        return as_identifier("_".join(words))
    if "DepthwiseConv2D" in kinds:
        return "depthwise_block"
    return "conv_block" if "conv" in words else "block"


def name_functions(functions: list[Function], reserved: set[str]) -> set[str]:
    """Returns all the names that a variable must not hide. The last function is `build`."""
    taken = {*reserved, "build"}
    functions[-1].name = "build"
    for function in functions[:-1]:
        if function.kind == "class":
            function.name = _free_name(as_identifier(function.stem), taken, separator="")
        elif function.kind == "model":
            stem = names.split_counter(function.stem)[0]
            function.name = _free_name(as_identifier(f"build_{stem}"), taken)
        else:
            function.name = _free_name(function.stem or _stem_of_block(function), taken)
        taken.add(function.name)
    return taken


def _keyword_for(variable: Variable, user: Statement) -> str | None:
    """Such as `attention_mask`, if the variable is passed under that name."""
    keywords = (node for node in tree.walk(user.value) if node.kind == "keyword")
    found = (str(each.label) for each in keywords if each.parts[0].label is variable)
    return next((each for each in found if len(each) > 2), None)


def _stem_of(variable: Variable, users: list[Statement]) -> str:
    has_a_role = variable.is_worth_naming and variable.noun not in ("features", "mask")
    if variable.own_name or has_a_role or variable.kind != "tensor":
        return variable.own_name or variable.noun
    if keyword := next(filter(None, (_keyword_for(variable, user) for user in users)), None):
        return keyword
    sums = (node for user in users[1:] for node in tree.walk(user.value) if node.label == "+")
    is_added = any(part.label is variable for node in sums for part in node.parts)
    if (
        users
        and (is_added or users[-1].does == "Add")
        and variable.noun not in ("mask", "positions", "embedded")
    ):
        return "shortcut"
    if users and users[-1].does == "Concatenate":
        return "skip" if users[1:] else "branch"
    return variable.noun


class _Namer:
    def __init__(self, function: Function, reserved: set[str]) -> None:
        self._body, self._reserved = function.body, set(reserved)
        self._uses = tree.uses_in(function.body)
        self._last_uses: dict[Variable, float] = {each: at[-1] for each, at in self._uses.items()}
        for number, statement in enumerate(function.body):
            if statement.value.kind == "loop":  # Its later steps still read these.
                for each in tree.variables_in(Loop(*statement.value.parts).step):
                    if self._last_uses.get(each) == number:
                        self._last_uses[each] = number + 1.5
        self._alive: dict[str, float] = {}  # Each name in use, with the number of its last use.

    def for_good(self, variable: Variable, others: Collection[str] = ()) -> None:
        variable.name = _free_name(as_identifier(variable.noun), {*self._reserved, *others})
        self._reserved.add(variable.name)

    def for_its_life(self, variable: Variable, number: int, stem: str | None = None) -> None:
        """`number` is that of the statement which assigns it."""
        last_use = self._last_uses.get(variable, number + 1)
        # It is brief if no other statement could want the name `x` while it lives.
        meanwhile = self._body[number + 1 : min(int(last_use), number + _LONGEST_WAIT + 1)]
        is_brief = last_use == number + 1 + len(meanwhile) and variable.kind == "tensor"
        is_brief = is_brief and all(each.targets[0].noun == "mask" for each in meanwhile)
        is_named = variable.is_worth_naming or variable.noun in ("mask", "positions")
        if is_brief and not is_named and "x" not in self._alive:
            stem = "x"
        users = [self._body[each] for each in self._uses.get(variable, ())]
        stem = as_identifier(stem or _stem_of(variable, users))
        variable.name = _free_name(stem, self._reserved | self._alive.keys())
        self._alive[variable.name] = last_use

    def _name_carried_into(self, statement: Statement, target: Variable) -> str | None:
        """A loop that starts from `x` goes on with that name, so it needs no line to rename it."""
        if statement.value.kind != "loop" or target is not statement.targets[0]:
            return None
        initial = Loop(*statement.value.parts).initial
        starts_from_x = initial.kind == "variable" and initial.label.name == "x"
        return "x" if starts_from_x and "x" not in self._alive else None

    def targets_of(self, number: int) -> None:
        statement = self._body[number]
        self._alive = {name: last for name, last in self._alive.items() if last > number}
        for target in (each for each in statement.targets if each.kind != "attribute"):
            if target in self._uses or statement.value.kind == "loop":
                self.for_its_life(target, number, self._name_carried_into(statement, target))
            else:
                target.name = "_"
        if statement.value.kind == "loop":
            loop = Loop(*statement.value.parts)
            taken = {*self._reserved, *self._alive, "x"}
            loop.carried.label.name = statement.targets[0].name if statement.targets else "x"
            loop.item.label.name = _free_name(loop.item.label.noun, taken)


def name_variables(function: Function, reserved: set[str], of_every_layer: set[str]) -> None:
    """`of_every_layer` has the attributes that a class inherits."""
    namer = _Namer(function, reserved)
    inherited = of_every_layer if function.kind == "class" else set()
    for setting in function.settings:
        namer.for_good(setting, inherited)
    attributes = {*inherited, *(each.name for each in function.settings)}
    for target in (t for each in function.body for t in each.targets if t.kind == "attribute"):
        stem = as_identifier(target.noun)
        attribute = _free_name(f"{stem}_layer" if stem in inherited else stem, attributes)
        attributes.add(attribute)
        target.name = f"self.{attribute}"
    first = len(function.setup)
    takes_a_list = function.kind == "class" and len(function.inputs) > 1
    for number, each in enumerate(function.inputs):
        each.noun = each.noun.replace("inputs", "features")
        namer.for_its_life(each, first - 1, None if number or takes_a_list else "inputs")
    for number in range(len(function.body)):
        namer.targets_of(number)

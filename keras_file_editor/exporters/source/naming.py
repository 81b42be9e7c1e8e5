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
_MOST_WORDS_IN_A_NAME = 4
_SHORTEST_TELLING_KEYWORD = 3
_SHORT_WORDS = {
    "conv": r"^(Separable|Depthwise)?Conv\dD",
    "bn": r"^BatchNormalization$",
    "norm": r"Normalization$",
    "pool": r"Pooling",
    "pad": r"Padding",
    "act": r"^Activation$",
}


def _may_be_inlined(statement: Statement) -> bool:
    """Whether the statement's value may move into the line that reads it.

    These keep their own lines: a layer that is made where it is called, as in `Dense(4)(x)`, a
    call of a generated function, a loop and an input.
    """
    value = statement.value
    # The callee of `Dense(4)(x)` is a call, and that of `conv_block(x)` is a function.
    if value.kind == "call" and value.callee.kind in ("call", "function"):
        return False
    return value.kind != "loop" and statement.layer_class != "InputLayer"


def _place_of_only_reader(statement: Statement, uses: dict[Variable, list[int]]) -> int | None:
    """Where the statement's result is read, if that is one tensor, read once, needing no name."""
    if len(statement.targets) != 1:
        return None
    (target,) = statement.targets
    if target.kind != "tensor" or target.is_worth_naming or len(uses.get(target, ())) != 1:
        return None
    return uses[target][0]


def join_expressions(function: Function) -> None:
    """Write each value that is used once where it is used, as long as that line stays short.

    `y = a + b` and `z = ops.exp(y)` become `z = ops.exp(a + b)`. Nothing moves into a loop, and
    two layers stay on two lines: there is no `self.norm(self.dense(x))`.
    """
    uses = tree.uses_in(function.body)
    lines: list[Statement | None] = [*function.body]  # None for a line that has been moved.
    for number, statement in enumerate(lines):
        assert statement
        reader_place = _place_of_only_reader(statement, uses)
        if reader_place is None:
            continue
        reader = lines[reader_place]
        if not reader or reader.value.kind == "loop" or not _may_be_inlined(statement):
            continue
        joined = tree.substituted(reader.value, statement.targets[0], statement.value)
        has_two_layers = _calls_a_layer_variable(reader) and _calls_a_layer_variable(statement)
        if _is_easy_to_read(joined) and not has_two_layers:
            lines[reader_place] = replace(reader, value=joined)
            lines[number] = None
    function.body = [line for line in lines if line]


def _is_easy_to_read(value: Node) -> bool:
    """Whether the expression is short enough.

    In `Dense(4)(x + y)` only `(x + y)` is measured, against half the limit, since a layer's
    settings get lines of their own.
    """
    measured, limit = value, _LONGEST_EXPRESSION
    makes_and_calls_a_layer = value.kind == "call" and value.callee.kind == "call"
    if makes_and_calls_a_layer:
        measured, limit = tree.compound("tuple", value.arguments), limit // 2
    return len(on_one_line(printing.printed(measured))) <= limit


def _calls_a_layer_variable(statement: Statement) -> bool:
    """Whether the statement calls a layer that is in a variable, as `self.dense(x)` does."""
    calls = (node for node in tree.walk(statement.value) if node.kind == "call")
    return any(node.callee.kind == "variable" for node in calls)


def _free_name(stem: str, taken: Collection[str], separator: str = "_") -> str:
    """The first of `branch`, `branch_2` and so on that is a valid name and is not taken."""
    name, count = stem, 1
    while name in taken or not is_identifier(name):
        count += 1
        name = f"{stem}{separator}{count}"
    return name


def _short_word(class_name: str) -> str:
    """A layer's class as a word for a function's name, such as `bn` for BatchNormalization."""
    for word, pattern in _SHORT_WORDS.items():
        if re.search(pattern, class_name):
            return word
    return names.class_key(class_name).replace("re_lu", "relu")  # Keras's key for ReLU is `re_lu`.


def _classes_that_rejoin_the_input(function: Function) -> set[str]:
    """The classes of the layers that read the block's first input again, such as a final Add."""
    if not function.inputs:
        return set()
    _, *later_places = tree.uses_in(function.body)[function.inputs[0]]
    return {function.body[place].layer_class for place in later_places}


def _stem_of_block(function: Function) -> str:
    """What people call a block with these layers and this wiring."""
    direct_classes = [statement.layer_class for statement in function.body]
    all_classes = [name for each in function.body for name in tree.calls_made_by(each) if name]
    words = [_short_word(name) for name in all_classes]
    rejoining = _classes_that_rejoin_the_input(function)
    if any(each.kind == "layer" for each in function.inputs):  # Each call reuses the same layers.
        return "step"
    if any("Attention" in name or name == "Softmax" for name in all_classes):
        return "transformer_block" if "norm" in words else "attention_block"
    if "Multiply" in rejoining and "pool" in words:
        return "squeeze_and_excite"
    if "Add" in direct_classes and len(function.inputs) == 1:
        # If the Add does not read the input itself, the shortcut has a layer on it.
        return "residual_block" if "Add" in rejoining else "projection_block"
    if "Concatenate" in direct_classes:
        return "dense_block" if "Concatenate" in rejoining else "branching_block"
    are_all_different = len(set(words)) == len(words)
    if 0 < len(words) <= _MOST_WORDS_IN_A_NAME and are_all_different:
        return as_identifier("_".join(words))  # Such as `conv_bn_relu`.
    if "DepthwiseConv2D" in all_classes:
        return "depthwise_block"
    return "conv_block" if "conv" in words else "block"


def name_functions(functions: list[Function], reserved: set[str]) -> set[str]:
    """Give each function its name, and the last one `build`.

    Returns those names with the `reserved` ones: all that a variable must not hide.
    """
    taken = {*reserved, "build"}
    functions[-1].name = "build"
    for function in functions[:-1]:
        if function.kind == "class":
            function.name = _free_name(as_identifier(function.stem), taken, separator="")
        elif function.kind == "model":
            stem, _ = names.split_counter(function.stem)
            function.name = _free_name(as_identifier(f"build_{stem}"), taken)
        else:
            function.name = _free_name(function.stem or _stem_of_block(function), taken)
        taken.add(function.name)
    return taken


def _keyword_for(variable: Variable, readers: list[Statement]) -> str | None:
    """The first keyword under which the variable is passed, such as `attention_mask`.

    A keyword of one or two letters, such as `x1`, does not count.
    """
    for node in tree.nodes_in(readers):
        passes_the_variable = node.kind == "keyword" and node.passed.label is variable
        if passes_the_variable and len(str(node.label)) >= _SHORTEST_TELLING_KEYWORD:
            return str(node.label)
    return None


def _is_added_later(variable: Variable, readers: list[Statement]) -> bool:
    """Whether the variable's last reader is an Add, or any but its first has it beside a `+`."""
    if readers and readers[-1].layer_class == "Add":
        return True
    sums = (node for node in tree.nodes_in(readers[1:]) if node.label == "+")
    return any(operand.label is variable for node in sums for operand in node.parts)


def _stem_of(variable: Variable, readers: list[Statement]) -> str:
    """What to call a variable: after its layer, its role, or what its readers do with it."""
    # `features` and `mask` say little, so the readers may have a better word.
    has_a_role = variable.is_worth_naming and variable.noun not in ("features", "mask")
    if variable.chosen_name or has_a_role or variable.kind != "tensor":
        return variable.chosen_name or variable.noun
    if keyword := _keyword_for(variable, readers):
        return keyword
    keeps_its_noun = variable.noun in ("mask", "positions", "embedded")
    if _is_added_later(variable, readers) and not keeps_its_noun:
        return "shortcut"
    if readers and readers[-1].layer_class == "Concatenate":
        return "skip" if len(readers) > 1 else "branch"  # A skip also feeds the main path.
    return variable.noun


class _Namer:
    """Names the variables of one function. A name is free again after its variable's last use."""

    def __init__(self, function: Function, reserved: set[str]) -> None:
        self._body, self._reserved = function.body, set(reserved)
        self._uses = tree.uses_in(function.body)
        self._last_uses: dict[Variable, float] = {
            variable: places[-1] for variable, places in self._uses.items()
        }
        for number, statement in enumerate(function.body):
            if statement.value.kind == "loop":
                # What the step reads is needed again by later steps, so it outlives the loop's
                # statement and the next. The half makes `_is_brief` false, so it is never `x`.
                for each in tree.variables_in(Loop(*statement.value.parts).step):
                    if self._last_uses.get(each) == number:
                        self._last_uses[each] = number + 1.5
        self._alive: dict[str, float] = {}  # Each name in use, with the number of its last use.

    def name_setting(self, setting: Variable, also_taken: Collection[str]) -> None:
        """Give a setting a name that no other variable of the function will get."""
        setting.name = _free_name(as_identifier(setting.noun), {*self._reserved, *also_taken})
        self._reserved.add(setting.name)

    def _is_brief(self, variable: Variable, number: int, last_use: float) -> bool:
        """Whether it is a tensor that lives so briefly that no other could want the name `x`.

        Between its statement, `number`, and its last use, at most a few masks may be made.
        """
        next_line = number + 1
        between = self._body[next_line : min(int(last_use), next_line + _LONGEST_WAIT)]
        ends_right_after_those = last_use == next_line + len(between)
        if variable.kind != "tensor" or not ends_right_after_those:
            return False
        return all(statement.targets[0].noun == "mask" for statement in between)

    def name_local(self, variable: Variable, number: int, stem: str | None = None) -> None:
        """Give a variable a name that is free from statement `number`, which assigns it, on.

        That is `x` if it lives briefly. Otherwise it comes from `stem`, or from what it is for.
        """
        last_use = self._last_uses.get(variable, number + 1)
        needs_a_name = variable.is_worth_naming or variable.noun in ("mask", "positions")
        if (
            self._is_brief(variable, number, last_use)
            and not needs_a_name
            and "x" not in self._alive
        ):
            stem = "x"
        if not stem:
            readers = [self._body[place] for place in self._uses.get(variable, ())]
            stem = _stem_of(variable, readers)
        variable.name = _free_name(as_identifier(stem), self._reserved | self._alive.keys())
        self._alive[variable.name] = last_use

    def _name_carried_into(self, statement: Statement, target: Variable) -> str | None:
        """`x`, if `target` is the result of a loop that starts from `x`. Otherwise None.

        The loop then goes on with that name, and needs no line to rename it.
        """
        # A loop's first target is its result. A second one is the list of all steps' results.
        if statement.value.kind != "loop" or target is not statement.targets[0]:
            return None
        initial = Loop(*statement.value.parts).initial
        starts_from_x = initial.kind == "variable" and initial.label.name == "x"
        return "x" if starts_from_x and "x" not in self._alive else None

    def name_targets(self, number: int) -> None:
        """Name what statement `number` assigns, apart from attributes. An unused result is `_`."""
        statement = self._body[number]
        self._alive = {name: last for name, last in self._alive.items() if last > number}
        for target in statement.targets:
            if target.kind == "attribute":
                continue
            # A loop reads its own result in each step, so that needs a name in any case.
            if target in self._uses or statement.value.kind == "loop":
                self.name_local(target, number, self._name_carried_into(statement, target))
            else:
                target.name = "_"
        if statement.value.kind == "loop":
            loop = Loop(*statement.value.parts)
            carried, item = loop.carried.label, loop.item.label
            carried.name = statement.targets[0].name if statement.targets else "x"
            item.name = _free_name(item.noun, {*self._reserved, *self._alive, "x"})


def _name_attributes(function: Function, inherited: set[str]) -> None:
    """Name a class's attributes, such as `self.dense`, without hiding a setting or Layer's own."""
    taken = {*inherited, *(setting.name for setting in function.settings)}
    for statement in function.setup:
        (attribute,) = statement.targets
        stem = as_identifier(attribute.noun)
        name = _free_name(f"{stem}_layer" if stem in inherited else stem, taken)
        taken.add(name)
        attribute.name = f"self.{name}"


def name_variables(function: Function, reserved: set[str], layer_attributes: set[str]) -> None:
    """Name the function's settings, attributes, inputs and local variables.

    `layer_attributes` has the names that a class inherits from Layer.
    """
    namer = _Namer(function, reserved)
    inherited = layer_attributes if function.kind == "class" else set()
    for setting in function.settings:
        namer.name_setting(setting, inherited)
    _name_attributes(function, inherited)
    before_first_call = len(function.setup) - 1  # Where the inputs count as assigned.
    takes_a_list = function.kind == "class" and len(function.inputs) > 1
    for position, variable in enumerate(function.inputs):
        # `inputs` is kept for the first input, or for the list in which a class takes several.
        variable.noun = variable.noun.replace("inputs", "features")
        stem = "inputs" if position == 0 and not takes_a_list else None
        namer.name_local(variable, before_first_call, stem)
    for number in range(len(function.body)):
        namer.name_targets(number)

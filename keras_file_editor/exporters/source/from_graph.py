"""Turns a model into a program: a function for each model, and a statement for each call."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ...base import names
from ...model import layer_facts
from ...model.automatic_names import is_automatic
from ...model.graph import Call, Component, Value, name_in_graph
from ...model.owners import sharing_key
from ...model.placement import placed_layers
from . import idioms, meanings, tree
from .expressions import Expressions
from .meanings import CallKey
from .tree import Function, Loop, Node, Statement, Variable, keyword, literal

_WITHOUT_STATE = ("Reshape", "Flatten", "ReLU", "Activation", "Add")  # Equal ones can be one.
_SHORT_NOUNS = {
    "MultiHeadAttention": "attention",
    "LayerNormalization": "norm",
    "BatchNormalization": "norm",
    "GroupNormalization": "norm",
    "ReLU": "relu",
    "LeakyReLU": "leaky_relu",
    "PReLU": "prelu",
}
_IDIOM_NOUNS = {"Subtract": "positions", "Sum": "size"}  # By the last operation of the idiom.
# What `add_weight` calls the keywords of an Embedding.
_WEIGHT_KEYWORDS = {
    "embeddings_regularizer": "regularizer",
    "embeddings_constraint": "constraint",
    "trainable": "trainable",
    "dtype": "dtype",
}


class Attribute(NamedTuple):
    """What one instance of a class holds under one name.

    Attributes:
        layers: One layer, or several if it is a list.
        shape: For a weight of the class's own, which its one layer held in the file.
        place: The index of its statement in the class. It is set once the class is complete.
    """

    layers: list[Component]
    shape: list[int] | None = None
    place: int = 0


def _is_a_model(layer: Component) -> bool:
    """Whether it is a nested Functional or Sequential model, which the code has to build.

    A model of the user's own class does not count, since that class builds it.
    """
    return layer.graph is not None and layer.is_built_in


def _as_a_chain(model: Component) -> list[Component]:
    """The model's layers, if each is called once on just the one before. Otherwise empty."""
    if not (model.graph and model.is_built_in and isinstance(model.graph.inputs, Value)):
        return []
    chain = [layer for layer, _ in model.graph.calls_in_order()]
    previous = model.graph.inputs
    for layer in chain:
        if layer.is_operation or len(layer.calls) != 1:
            return []
        (call,) = layer.calls
        # A keyword that is None or False asks for nothing, except for `training`.
        has_keywords = any(call.kwargs.values()) or "training" in call.kwargs
        if has_keywords or call.args != [previous]:
            return []
        previous = Value(layer)
    return chain if model.graph.outputs == previous else []


class Program:
    """The functions and classes that build a model, before any repeats are folded.

    Args:
        output_counts: How many tensors a call of each layer gives.
        classes: The nested models that are to be classes, with the names of those.
        attributes: What the author's classes called their layers, by `holder's name/layer's name`.

    Attributes:
        entry_counts: How often the config lists each layer, by its `sharing_key`.
        functions: Each comes after those that it calls, so `build` is the last.
        instances: For each of `classes`, its function and what it holds.
        constants: The numbers that the module defines at its top, by name.
    """

    def __init__(
        self,
        model: Component,
        supplied: Mapping[str, Any],
        output_counts: Counter[Component],
        classes: Mapping[Component, str],
        attributes: Mapping[str, str],
    ) -> None:
        self.output_counts, self.classes, self.attributes = output_counts, classes, attributes
        self.entry_counts = Counter(map(sharing_key, model.walk()))
        self.functions: list[Function] = []
        self.constants: dict[str, Node] = {}
        self.instances: dict[Component, tuple[Function, list[Attribute]]] = {}
        self._writers: list[_ModelWriter] = []  # Those at work, with the innermost model's last.
        self.expressions = Expressions(supplied, lambda item: self._writers[-1].refer(item))
        self.function_for(model)

    def function_for(self, model: Component) -> Function:
        """Add the function or class that builds `model`, after those of its nested models."""
        is_a_class = model in self.classes
        writer = _ClassWriter(self, model) if is_a_class else _ModelWriter(self, model)
        outer_writes_names = self.expressions.writes_names
        self.expressions.writes_names = outer_writes_names and not is_a_class
        self._writers.append(writer)
        function = writer.function(is_nested=len(self._writers) > 1)
        self._writers.pop()
        self.expressions.writes_names = outer_writes_names
        self.functions.append(function)
        return function


def _without_unused(body: list[Statement]) -> list[Statement]:
    """The body without the statements whose results nothing reads.

    Those are the steps of a workaround, which are left over once `idioms.py` has recognised it.
    """
    used: set[Variable] = set()
    kept = []
    for statement in reversed(body):
        is_the_return = not statement.targets
        if is_the_return or not used.isdisjoint(statement.targets):
            used.update(tree.variables_in(statement.value))
            kept.append(statement)
    return kept[::-1]


class _ModelWriter:
    """Writes the function that builds one Functional or Sequential model."""

    def __init__(self, program: Program, model: Component) -> None:
        assert model.graph
        self.program, self.model, self.graph = program, model, model.graph
        self.expressions = program.expressions
        self.variables = meanings.variables_for(self.graph, program.output_counts)
        self.body: list[Statement] = []
        self.shared: dict[object, Variable] = {}
        self._shared_layers: list[Statement] = []

    def _is_used_twice(self, layer: Component) -> bool:
        """Whether the layer is shared: called more than once, or listed again elsewhere."""
        # An initializer or a dtype policy may be listed twice as well, but has no `trainable`.
        is_a_layer = "trainable" in layer.settings or layer.graph is not None
        key = sharing_key(layer) if is_a_layer else None
        return len(layer.calls) > 1 or (key is not None and self.program.entry_counts[key] > 1)

    def constructor(self, layer: Component) -> Node:
        """The expression that makes the layer. For a nested model, this writes its function too."""
        if not _is_a_model(layer):
            return self.expressions.constructor(layer)
        function = self.program.function_for(layer)
        options = []
        if function.kind == "class":
            if _takes_other_floats(layer):
                options.append(keyword("autocast", literal(False)))
            if self.expressions.writes_names:
                options.append(keyword("name", literal(layer.name)))
        return tree.call(function, *options)

    def refer(self, item: Value | Component) -> Node | None:
        """The code for a tensor, a nested model or a shared layer. None for any other layer.

        A shared layer gets a variable, and a statement that makes it, when it is first met.
        """
        if isinstance(item, Value):
            return tree.variable(self.variables[item])
        if not self._is_used_twice(item):
            return self.constructor(item) if _is_a_model(item) else None
        key = sharing_key(item) or item  # Only a layer that is listed twice has a sharing key.
        if key not in self.shared:
            constructor = self.constructor(item)
            self.shared[key] = Variable(name_in_graph(item), "layer")
            self._shared_layers.append(Statement((self.shared[key],), constructor))
        return tree.variable(self.shared[key])

    def _input(self, layer: Component, is_named: bool) -> Node:
        """The `keras.Input(...)` for an InputLayer, without the arguments at their defaults."""
        batch_size, *sizes = layer.settings["batch_shape"]
        shape = tree.compound("tuple", map(self.expressions.of, sizes))
        settings = {"batch_size": batch_size, **layer.settings}
        if not is_named:
            settings["name"] = None
        options = []
        for key in "batch_size", "dtype", "sparse", "ragged", "optional", "name":
            value = settings.get(key)
            if value and (key, value) != ("dtype", "float32"):
                options.append(keyword(key, self.expressions.of(value)))
        return tree.call("keras.Input", tree.argument("shape", shape), *options)

    def embedding_keywords(self, holder: Component) -> list[Node]:
        """The keywords of an Embedding that holds a weight, without its initializer."""
        keywords = self.expressions.constructor(holder).arguments[2:]  # After its two sizes.
        return [each for each in keywords if each.label != "embeddings_initializer"]

    def idiom(self, value: Value) -> Node | None:
        """Shorter code for the value, if it is the result of a workaround that `idioms.py` knows.

        For a weight, this also gives the value's variable a fitting noun.
        """
        weight = idioms.held_weight(value)
        if weight is None:
            return idioms.as_helper_call(value, self.expressions.of)
        self.variables[value].noun = meanings.chosen_name_of(weight.holder) or "weights"
        shape = tree.argument("shape", tree.compound("tuple", map(literal, weight.shape)))
        beside = keyword("beside", self.expressions.of(weight.beside))
        return tree.call("weight", shape, beside, *self.embedding_keywords(weight.holder))

    def layer_call(self, layer: Component, call: Call) -> Node:
        return tree.call(self.expressions.of(layer), *self.expressions.arguments(layer, call))

    def add_call(self, layer: Component, number: int) -> None:
        """Add the statement for the layer's call with that number to the body."""
        call = layer.calls[number]
        output_count = self.program.output_counts[layer] or 1  # It is 0 where it is not known.
        targets = tuple(self.variables[Value(layer, number, n)] for n in range(output_count))
        if not layer.is_operation:
            value = self.layer_call(layer, call)
        elif idiom := self.idiom(Value(layer, number)):
            value = idiom
            # An idiom that ends in a Reshape is a weight, and one that ends in a Cast is shaped
            # ones. Those keep the nouns that they have.
            if layer.class_name not in ("Reshape", "Cast"):
                targets[0].noun = _IDIOM_NOUNS.get(layer.class_name, "ones")
        else:
            value = self.expressions.operation(layer, call)
        if layer.graph:
            value = _unpacked(value, layer.graph.outputs, output_count)
        self.body.append(Statement(targets, value, layer.class_name))

    def _add_inputs(self, is_nested: bool) -> None:
        """Add a `keras.Input` for each input. A nested model's automatic names are left out."""
        inputs = self.graph.input_values
        are_automatic = all(is_automatic(value.layer.name or "", "InputLayer") for value in inputs)
        is_named = not (is_nested and are_automatic)
        for value in inputs:
            input_call = self._input(value.layer, is_named)
            self.body.append(Statement((self.variables[value],), input_call, "InputLayer"))

    def _name_outputs(self) -> None:
        """Have the variables of the outputs called `outputs`, or after their layers if several."""
        outputs = self.graph.output_values
        for value in outputs:
            if value.producer:  # An input that is also an output keeps its name.
                variable = self.variables[value]
                variable.noun, variable.is_worth_naming = "outputs", True
                if len(outputs) == 1:
                    variable.chosen_name = None

    def _functional(self, is_nested: bool, options: list[Node]) -> Node:
        """Add the statements of all inputs and calls, and return the `keras.Model(...)`."""
        self._add_inputs(is_nested)
        self._name_outputs()
        for layer, number in meanings.in_writing_order(self.graph):
            self.add_call(layer, number)
        inputs = self.expressions.of(self.graph.inputs)
        outputs = self.expressions.of(self.graph.outputs)
        return tree.call("keras.Model", inputs, outputs, *options)

    def _sequential(self, options: list[Node]) -> Node:
        layers = []
        for layer in self.graph.layers:
            if layer.class_name == "InputLayer":
                layers.append(self._input(layer, is_named=True))
            else:
                layers.append(self.expressions.of(layer))
        return tree.call("keras.Sequential", tree.compound("list", layers), *options)

    def function(self, is_nested: bool) -> Function:
        """The whole function, which returns the model."""
        name = self.model.name if self.expressions.writes_names else None
        options = [keyword("name", literal(name))] if name else []
        if self.graph.is_sequential:
            result = self._sequential(options)
        else:
            result = self._functional(is_nested, options)
        if _is_wholly_frozen(self.model):
            result = tree.call("frozen", result)
        body = _without_unused([*self._shared_layers, *self.body, Statement((), result)])
        return Function(self.model.name or "model", "model", body=body)


class _ClassWriter(_ModelWriter):
    """Writes one nested model as a Layer class, which makes its layers in `__init__`."""

    def __init__(self, program: Program, model: Component) -> None:
        super().__init__(program, model)
        self._setup: list[Statement] = []
        self._contents: dict[Variable, Attribute] = {}

    def _add_attribute(self, noun: str, value: Node, contents: Attribute) -> Variable:
        """Add `self.<noun> = value` to `__init__`, and return the attribute's variable."""
        attribute = Variable(noun, "attribute")
        self._setup.append(Statement((attribute,), value))
        self._contents[attribute] = contents
        return attribute

    def _noun_for(self, layer: Component) -> str:
        """The name of the attribute that holds the layer: the author's, if the file has that.

        Otherwise it comes from the layer's name, or from its class if the name says nothing new.
        A PyTorch module's layer `encoder_0_query` is the `query` of `encoder_0`.
        """
        name, holder_name = name_in_graph(layer), self.model.name or ""
        if authors_name := self.program.attributes.get(f"{holder_name}/{name}"):
            return authors_name
        keras_class = "Sequential" if layer.graph else layer.class_name
        class_name = self.program.classes.get(layer, keras_class)
        stem, _ = names.split_counter(name)
        holder_stem, _ = names.split_counter(holder_name)
        repeats_the_holder = holder_stem.startswith(stem)  # As `encoder_1` in `encoder_block`.
        if is_automatic(name, class_name) or repeats_the_holder:
            return _SHORT_NOUNS.get(class_name, names.class_key(class_name))
        short_stem, _ = names.split_counter(name.removeprefix(f"{holder_name}_"))
        return names.class_key(short_stem)

    def constructor(self, layer: Component) -> Node:
        """The expression that makes the layer. A plain chain of layers becomes a Sequential."""
        chain = [] if layer in self.program.classes else _as_a_chain(layer)
        if not chain:
            return super().constructor(layer)
        return tree.call("keras.Sequential", tree.compound("list", map(self.constructor, chain)))

    def refer(self, item: Value | Component) -> Node | None:
        """As for a model, but each layer that is called becomes an attribute when first met.

        Equal layers without state, such as two `ReLU()`, share one attribute.
        """
        # A component without calls is a setting of some layer, such as an initializer or a cell.
        if isinstance(item, Value) or not item.calls:
            return super().refer(item)
        if item not in self.shared:
            constructor = self.constructor(item)
            # With the constructor's code as the key, an equal layer finds the same attribute.
            key = constructor if item.class_name in _WITHOUT_STATE else item
            if key not in self.shared:
                noun = self._noun_for(item)
                self.shared[key] = self._add_attribute(noun, constructor, Attribute([item]))
            self.shared[item] = self.shared[key]
        return tree.variable(self.shared[item])

    def idiom(self, value: Value) -> Node | None:
        """Shorter code for a workaround's result. A weight becomes a `self.add_weight(...)`."""
        weight = idioms.held_weight(value)
        if weight is None:
            return idioms.written_with_ops_shape(value, self.graph, self.expressions.of)
        options = [
            keyword("shape", tree.compound("tuple", map(literal, weight.shape))),
            keyword("initializer", literal("zeros")),
        ]
        for option in self.embedding_keywords(weight.holder):
            if option.label in _WEIGHT_KEYWORDS:  # Others, such as `lora_rank`, suit only a layer.
                options.append(replace(option, label=_WEIGHT_KEYWORDS[option.label]))
        noun = self._noun_for(weight.holder).replace("embedding", "weight")
        add_weight = tree.call("self.add_weight", *options, keyword("name", literal(noun)))
        contents = Attribute([weight.holder], weight.shape)
        return tree.variable(self._add_attribute(noun, add_weight, contents))

    def layer_call(self, layer: Component, call: Call) -> Node:
        """The code that calls the layer, with `training` passed on if the layer needs that.

        A Permute, and a Reshape whose sizes are all given, are written with `ops` instead.
        """
        # Unlike the layers, the functions count the batch axis: hence the leading 0 and -1.
        if layer.class_name == "Permute" and layer.is_built_in:
            axes = self.expressions.setting("axes", [0, *idioms.listed(layer.settings["dims"])])
            return tree.call("ops.transpose", self.expressions.of(call.args[0]), axes)
        sizes = idioms.listed(layer.settings.get("target_shape", -1))  # -1 is a size left open.
        if layer.class_name == "Reshape" and layer.is_built_in and -1 not in sizes:
            shape = tree.argument("shape", self.expressions.setting("shape", [-1, *sizes]))
            return tree.call("ops.reshape", self.expressions.of(call.args[0]), shape)
        plain_call = super().layer_call(layer, call)
        if layer_facts.acts_in_training(layer) and call.kwargs.get("training") is None:
            training = keyword("training", tree.code("training"))
            return replace(plain_call, parts=(*plain_call.parts, training))
        return plain_call

    def _are_stacked(self, layer: Component, following: Component, uses: Counter[Value]) -> bool:
        """Whether the two layers could be neighbours in a list of blocks, as an encoder has.

        They must be of one generated class, be called once, and give one tensor. `following` must
        be the only reader of `layer`'s output, take it first, and otherwise have the same inputs.
        """
        classes, output_counts = self.program.classes, self.program.output_counts
        if layer not in classes or classes[layer] != classes.get(following):
            return False
        output = Value(layer)
        is_either_called_again = len(layer.calls) + len(following.calls) > 2
        if is_either_called_again or uses[output] > 1:
            return False
        if output_counts[layer] != 1 or output_counts[following] != 1:
            return False
        inputs, next_inputs = layer.calls[0].inputs, following.calls[0].inputs
        changed_inputs = [new for old, new in zip(inputs, next_inputs) if old != new]
        takes_it_first = next_inputs[:1] == [output]
        return len(inputs) == len(next_inputs) and takes_it_first and changed_inputs == [output]

    def _calls_in_runs(self) -> list[list[CallKey]]:
        """The calls in writing order. Stacked blocks share a run, and any other call is alone."""
        order = meanings.in_writing_order(self.graph)
        uses = Counter(self.graph.output_values)
        for layer, number in order:
            uses.update(layer.calls[number].inputs)
        runs = [order[:1]] if order else []
        for (previous, _), (layer, number) in itertools.pairwise(order):
            if not self._are_stacked(previous, layer, uses):
                runs.append([])
            runs[-1].append((layer, number))
        return runs

    def _add_list(self, layers: list[Component]) -> None:
        """Add `self.blocks = [...]` for these stacked layers, and a loop that calls them."""
        constructors = tree.compound("list", map(self.constructor, layers))
        blocks = self._add_attribute("blocks", constructors, Attribute(layers))
        block, carried = Variable("block", "layer"), tree.variable(Variable("x"))
        # The loop's step is the first layer's call, with `block` and `x` for the layer and input.
        first_layer, last_layer = layers[0], layers[-1]
        self.shared[first_layer] = block
        first_call = first_layer.calls[0]  # A stacked layer has only one.
        initial = self.variables[first_call.inputs[0]]  # Any later input is the same for all.
        step = tree.substituted(self.layer_call(first_layer, first_call), initial, carried)
        loop = Loop(
            carried, tree.variable(initial), tree.variable(block), tree.variable(blocks), step
        )
        self.body.append(Statement((self.variables[Value(last_layer)],), loop.as_node()))

    def _attributes_in(self, body: list[Statement]) -> list[Attribute]:
        """What each attribute that the finished body sets holds, with its statement's place."""
        attributes = []
        assignments = body[:-1]  # The last statement is the `return`.
        for place, statement in enumerate(assignments):
            if contents := self._contents.get(statement.targets[0]):
                attributes.append(contents._replace(place=place))
        return attributes

    def function(self, is_nested: bool) -> Function:
        """The whole class. It is also recorded in the program's `instances`."""
        for run in self._calls_in_runs():
            if len(run) > 1:
                self._add_list([layer for layer, _ in run])
            else:
                [(layer, call_number)] = run
                self.add_call(layer, call_number)
        inputs = [self.variables[value] for value in self.graph.input_values]
        for variable in inputs:  # They are parameters of `call`, so no InputLayer names them.
            variable.chosen_name, variable.is_worth_naming = None, False
        result = Statement((), self.expressions.of(self.graph.outputs))
        body = _without_unused([*self._setup, *_with_attributes_in_place(self.body), result])
        function = Function(self.program.classes[self.model], "class", inputs, body=body)
        self.program.instances[self.model] = function, self._attributes_in(body)
        return function


def _with_attributes_in_place(body: list[Statement]) -> list[Statement]:
    """The body with `self.token` for each use of `token`, where it has `token = self.token`."""
    aliases = {each.targets[0]: each.value for each in body if each.value.kind == "variable"}

    def change(node: Node) -> Node:
        return aliases.get(node.label, node) if node.kind == "variable" else node

    return tree.rewritten_statements(body, change)


def _takes_other_floats(model: Component) -> bool:
    """Whether an input has a float dtype other than float32, which a layer would cast."""
    assert model.graph
    dtypes = {value.layer.settings.get("dtype") for value in model.graph.input_values}
    return any("float" in str(dtype) and dtype != "float32" for dtype in dtypes)


def _is_wholly_frozen(model: Component) -> bool:
    """Whether the model and all its layers are frozen.

    Only then may the code set `trainable` on the model, since that sets it on all its layers too.
    """
    flags = [each.layer.settings.get("trainable") for each in placed_layers(model).values()]
    flag_of_the_model = flags[0]  # `placed_layers` starts with the model itself.
    return flag_of_the_model is False and not any(flags)


def _unpacked(model_call: Node, outputs: Any, count: int) -> Node:
    """A nested model's call, written so that it can be assigned to `count` variables.

    `outputs` is what the model returns. A dict, for example, has to be flattened first.
    """
    assignable_type = list if count > 1 else Value
    if isinstance(outputs, assignable_type):
        return model_call
    flat = tree.call("keras.tree.flatten", model_call)
    return flat if count > 1 else tree.compound("index", [flat, literal(0)])

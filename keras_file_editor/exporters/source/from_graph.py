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
_OF_A_WEIGHT = {
    "embeddings_regularizer": "regularizer",
    "embeddings_constraint": "constraint",
    "trainable": "trainable",
    "dtype": "dtype",
}


class Attribute(NamedTuple):
    """What one instance of a class holds under one name.

    Attributes:
        place: Of its statement in the class.
        layers: One layer, or several if it is a list.
        shape: For a weight of the class's own, which its one layer held in the file.
    """

    place: int
    layers: list[Component]
    shape: list[int] | None = None


def _is_a_model(layer: Component) -> bool:
    """A model of the user's own class is made by that class."""
    return layer.graph is not None and layer.is_built_in


def _as_a_chain(model: Component) -> list[Component]:
    """Its layers, if each is called once on just the one before. Otherwise none."""
    if not (model.graph and model.is_built_in and isinstance(model.graph.inputs, Value)):
        return []
    chain, last = [layer for layer, _ in model.graph.calls_in_order()], model.graph.inputs
    for layer in chain:
        calls = [
            (call.args, any(call.kwargs.values()) or "training" in call.kwargs)
            for call in layer.calls
        ]
        if layer.is_operation or calls != [([last], False)]:
            return []
        last = Value(layer)
    return chain if model.graph.outputs == last else []


class Program:
    """
    Args:
        output_counts: How many tensors a call of each layer gives.
        classes: The nested models that are to be classes, with the names of those.
        attributes: What the author's classes called their layers, by `holder's name/layer's name`.

    Attributes:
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
        self.entries = Counter(map(sharing_key, model.walk()))
        self.functions: list[Function] = []
        self.constants: dict[str, Node] = {}
        self.instances: dict[Component, tuple[Function, list[Attribute]]] = {}
        self._writers: list[_ModelWriter] = []
        self.expressions = Expressions(supplied, lambda item: self._writers[-1].refer(item))
        self.function_for(model)

    def function_for(self, model: Component) -> Function:
        writer = (_ClassWriter if model in self.classes else _ModelWriter)(self, model)
        wrote_names = self.expressions.writes_names
        self.expressions.writes_names = wrote_names and model not in self.classes
        self._writers.append(writer)
        self.functions.append(writer.function(is_nested=len(self._writers) > 1))
        self._writers.pop()
        self.expressions.writes_names = wrote_names
        return self.functions[-1]


def _without_unused(body: list[Statement]) -> list[Statement]:
    """The steps of a workaround are left over once it has been recognised."""
    used: set[Variable] = set()
    kept = []
    for statement in reversed(body):
        if not statement.targets or not used.isdisjoint(statement.targets):
            used.update(tree.variables_in(statement.value))
            kept.append(statement)
    return kept[::-1]


class _ModelWriter:
    def __init__(self, program: Program, model: Component) -> None:
        assert model.graph
        self.program, self.model, self.graph = program, model, model.graph
        self.expressions = program.expressions
        self.variables = meanings.variables_for(self.graph, program.output_counts)
        self.body: list[Statement] = []
        self.shared: dict[object, Variable] = {}
        self._shared_layers: list[Statement] = []

    def _is_used_twice(self, layer: Component) -> bool:
        is_a_layer = "trainable" in layer.settings or layer.graph is not None
        key = sharing_key(layer) if is_a_layer else None
        return len(layer.calls) > 1 or (key is not None and self.program.entries[key] > 1)

    def _needs_its_name(self, instance: Component) -> bool:
        """Whether a layer of one of our classes is given its name.

        A name such as `encoder_block_1` is left for Keras to make up again, unless a layer that
        keeps such a name could clash with it. An output keeps its name, since losses go by that.
        """
        classes = self.program.classes
        outputs = {value.layer for value in self.graph.output_values}
        class_name = classes[instance]
        alike = [
            each for each in self.graph.layers if is_automatic(name_in_graph(each), class_name)
        ]
        if instance not in alike:
            return True
        return any(each in outputs or classes.get(each) != class_name for each in alike)

    def made(self, layer: Component) -> Node:
        """The expression that makes the layer."""
        if not _is_a_model(layer):
            return self.expressions.constructor(layer)
        function, options = self.program.function_for(layer), []
        if function.kind == "class":
            dtypes = {value.layer.settings.get("dtype") for value in layer.graph.input_values}  # type: ignore[union-attr]
            if any("float" in str(each) and each != "float32" for each in dtypes):
                options.append(keyword("autocast", literal(False)))
            if self.expressions.writes_names and self._needs_its_name(layer):
                options.append(keyword("name", literal(layer.name)))
        return tree.call(function, *options)

    def refer(self, item: Value | Component) -> Node | None:
        if isinstance(item, Value):
            return tree.variable(self.variables[item])
        if not self._is_used_twice(item):
            return self.made(item) if _is_a_model(item) else None
        key = sharing_key(item) or item
        if key not in self.shared:
            value, self.shared[key] = self.made(item), Variable(name_in_graph(item), "layer")
            self._shared_layers.append(Statement((self.shared[key],), value))
        return tree.variable(self.shared[key])

    def _input(self, layer: Component, is_named: bool) -> Node:
        settings, of = layer.settings, self.expressions.of
        batch_size, *shape = settings["batch_shape"]
        arguments = [Node("argument", "shape", (tree.display("tuple", map(of, shape)),))]
        given = {"batch_size": batch_size, **settings} | ({} if is_named else {"name": None})
        for key in "batch_size", "dtype", "sparse", "ragged", "optional", "name":
            if given.get(key) and (key, given[key]) != ("dtype", "float32"):
                arguments.append(keyword(key, of(given[key])))
        return tree.call("keras.Input", *arguments)

    def options_of(self, holder: Component) -> list[Node]:
        """The keywords of an Embedding that holds a weight, but for those that every such has."""
        keywords = self.expressions.constructor(holder).parts[3:]
        return [each for each in keywords if each.label != "embeddings_initializer"]

    def idiom(self, value: Value) -> Node | None:
        if held := idioms.held_weight(value):
            shape = Node("argument", "shape", (tree.display("tuple", map(literal, held.shape)),))
            self.variables[value].noun = meanings.own_name_of(held.holder) or "weights"
            beside = keyword("beside", self.expressions.of(held.beside))
            return tree.call("weight", shape, beside, *self.options_of(held.holder))
        return idioms.with_a_helper(value, self.expressions.of)

    def layer_call(self, layer: Component, call: Call) -> Node:
        return tree.call(self.expressions.of(layer), *self.expressions.arguments(layer, call))

    def add_call(self, layer: Component, number: int) -> None:
        call, count = layer.calls[number], self.program.output_counts[layer] or 1
        targets = tuple(self.variables[Value(layer, number, n)] for n in range(count))
        if not layer.is_operation:
            value = self.layer_call(layer, call)
        elif found := self.idiom(Value(layer, number)):
            value = found
            if layer.class_name not in ("Reshape", "Cast"):
                nouns = {"Subtract": "positions", "Sum": "size"}
                targets[0].noun = nouns.get(layer.class_name, "ones")
        else:
            value = self.expressions.operation(layer, call)
        if layer.graph and not isinstance(layer.graph.outputs, list if count > 1 else Value):
            value = tree.call("keras.tree.flatten", value)
            value = value if count > 1 else tree.display("index", [value, literal(0)])
        self.body.append(Statement(targets, value, layer.class_name))

    def _functional(self, is_nested: bool) -> list[Node]:
        sources = [value.layer for value in self.graph.input_values]
        are_automatic = all(is_automatic(each.name or "", "InputLayer") for each in sources)
        is_named = not (is_nested and are_automatic)
        for value in self.graph.input_values:
            made = self._input(value.layer, is_named)
            self.body.append(Statement((self.variables[value],), made, "InputLayer"))
        for value in (value for value in self.graph.output_values if value.producer):
            self.variables[value].noun, self.variables[value].is_worth_naming = "outputs", True
            if len(self.graph.output_values) == 1:
                self.variables[value].own_name = None
        for layer, number in meanings.in_writing_order(self.graph):
            self.add_call(layer, number)
        return [self.expressions.of(self.graph.inputs), self.expressions.of(self.graph.outputs)]

    def function(self, is_nested: bool) -> Function:
        name = self.model.name if self.expressions.writes_names else None
        options = [keyword("name", literal(name))] if name else []
        if self.graph.is_sequential:
            layers = [
                self._input(x, True) if x.class_name == "InputLayer" else self.expressions.of(x)
                for x in self.graph.layers
            ]
            result = tree.call("keras.Sequential", tree.display("list", layers), *options)
        else:
            result = tree.call("keras.Model", *self._functional(is_nested), *options)
        # Setting `trainable` on a model sets it on all its layers, also on one that is to train.
        flags = [
            each.layer.settings.get("trainable") for each in placed_layers(self.model).values()
        ]
        if flags[0] is False and not any(flags):
            result = tree.call("frozen", result)
        body = _without_unused([*self._shared_layers, *self.body, Statement((), result)])
        return Function(self.model.name or "model", "model", body=body)


class _ClassWriter(_ModelWriter):
    def __init__(self, program: Program, model: Component) -> None:
        super().__init__(program, model)
        self._setup: list[Statement] = []
        self._held: dict[Variable, Attribute] = {}

    def _attribute(self, noun: str, value: Node, held: Attribute) -> Node:
        attribute = Variable(noun, "attribute")
        self._setup.append(Statement((attribute,), value))
        self._held[attribute] = held
        return tree.variable(attribute)

    def _noun_for(self, layer: Component) -> str:
        """The attribute's name: the author's if the file has it, or else one from the layer's.

        A PyTorch module's layer `encoder_0_query` is the `query` of `encoder_0`.
        """
        name, holder = name_in_graph(layer), self.model.name or ""
        if recorded := self.program.attributes.get(f"{holder}/{name}"):
            return recorded
        class_name = self.program.classes.get(
            layer, "Sequential" if layer.graph else layer.class_name
        )
        stem, holders_stem = names.split_counter(name)[0], names.split_counter(holder)[0]
        if is_automatic(name, class_name) or holders_stem.startswith(stem):
            return _SHORT_NOUNS.get(class_name, names.class_key(class_name))
        return names.class_key(names.split_counter(name.removeprefix(f"{holder}_"))[0])

    def made(self, layer: Component) -> Node:
        chain = [] if layer in self.program.classes else _as_a_chain(layer)
        if not chain:
            return super().made(layer)
        return tree.call("keras.Sequential", tree.display("list", map(self.made, chain)))

    def refer(self, item: Value | Component) -> Node | None:
        if isinstance(item, Value) or not item.calls:
            return super().refer(item)
        if item not in self.shared:
            value = self.made(item)
            key = value if item.class_name in _WITHOUT_STATE else item
            if key not in self.shared:
                held = self._attribute(self._noun_for(item), value, Attribute(0, [item]))
                self.shared[key] = held.label
            self.shared[item] = self.shared[key]
        return tree.variable(self.shared[item])

    def idiom(self, value: Value) -> Node | None:
        held = idioms.held_weight(value)
        if held is None:
            return idioms.with_a_size(value, self.graph, self.expressions.of)
        options = [
            keyword("shape", tree.display("tuple", map(literal, held.shape))),
            keyword("initializer", literal("zeros")),
            *(
                replace(each, label=_OF_A_WEIGHT[each.label])
                for each in self.options_of(held.holder)
            ),
        ]
        noun = self._noun_for(held.holder).replace("embedding", "weight")
        made = tree.call("self.add_weight", *options, keyword("name", literal(noun)))
        return self._attribute(noun, made, Attribute(0, [held.holder], held.shape))

    def layer_call(self, layer: Component, call: Call) -> Node:
        if layer.class_name == "Permute" and layer.is_built_in:
            axes = self.expressions.setting("axes", [0, *idioms.listed(layer.settings["dims"])])
            return tree.call("ops.transpose", self.expressions.of(call.args[0]), axes)
        sizes = idioms.listed(layer.settings.get("target_shape", -1))
        if layer.class_name == "Reshape" and layer.is_built_in and -1 not in sizes:
            shape = Node("argument", "shape", (self.expressions.setting("shape", [-1, *sizes]),))
            return tree.call("ops.reshape", self.expressions.of(call.args[0]), shape)
        made = super().layer_call(layer, call)
        if layer_facts.acts_in_training(layer) and call.kwargs.get("training") is None:
            return replace(made, parts=(*made.parts, keyword("training", tree.code("training"))))
        return made

    def _follows(self, first: CallKey, second: CallKey) -> bool:
        """Whether they are two blocks of a list, such as an encoder has."""
        classes, (layer, _), (following, _) = self.program.classes, first, second
        if layer not in classes or classes[layer] != classes.get(following):
            return False
        if len(layer.calls) + len(following.calls) > 2 or self._uses[Value(layer)] > 1:
            return False
        given, taken = layer.calls[0].inputs, following.calls[0].inputs
        differing = [b for a, b in zip(given, taken) if a != b]
        gives_one = self.program.output_counts[layer] == self.program.output_counts[following] == 1
        return gives_one and len(given) == len(taken) and taken[:1] == differing == [Value(layer)]

    def _add_list(self, layers: list[Component]) -> None:
        made = tree.display("list", map(self.made, layers))
        blocks = self._attribute("blocks", made, Attribute(0, layers))
        item, carried = Variable("block", "layer"), tree.variable(Variable("x"))
        self.shared[layers[0]] = item
        initial = self.variables[layers[0].calls[0].inputs[0]]
        step = self.layer_call(layers[0], layers[0].calls[0])
        step = tree.rewritten(step, lambda node: carried if node.label is initial else node)
        loop = Loop(carried, tree.variable(initial), tree.variable(item), blocks, step)
        self.body.append(Statement((self.variables[Value(layers[-1])],), loop.as_node()))

    def function(self, is_nested: bool) -> Function:
        order = meanings.in_writing_order(self.graph)
        used = (value for layer, number in order for value in layer.calls[number].inputs)
        self._uses = Counter([*used, *self.graph.output_values])
        runs = [order[:1]]
        for first, second in itertools.pairwise(order):
            if not self._follows(first, second):
                runs.append([])
            runs[-1].append(second)
        for run in runs:
            if run[1:]:
                self._add_list([layer for layer, _ in run])
            else:
                self.add_call(*run[0])
        inputs = [self.variables[value] for value in self.graph.input_values]
        for each in inputs:
            each.own_name, each.is_worth_naming = None, False
        result = Statement((), self.expressions.of(self.graph.outputs))
        body = _without_unused([*self._setup, *_with_attributes_in_place(self.body), result])
        function = Function(self.program.classes[self.model], "class", inputs, body=body)
        held = [(n, self._held.get(s.targets[0])) for n, s in enumerate(body[:-1])]
        attributes = [each._replace(place=place) for place, each in held if each]
        self.program.instances[self.model] = function, attributes
        return function


def _with_attributes_in_place(body: list[Statement]) -> list[Statement]:
    """`token = self.token` needs no line of its own."""
    aliases = {each.targets[0]: each.value for each in body if each.value.kind == "variable"}

    def change(node: Node) -> Node:
        return aliases.get(node.label, node) if node.kind == "variable" else node

    return [replace(each, value=tree.rewritten(each.value, change)) for each in body]

"""A model as a Python module whose `build()` makes it, written as a person would write it."""

from __future__ import annotations

import ast
import builtins
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ...base.errors import KerasFileError
from ...model.graph import Component, Value, name_in_graph
from ...model.owners import sharing_key
from ...model.placement import placed_layers
from .expressions import PRIVATE_CLASSES, Expressions, keyword
from .layout import Brackets, Chain, Code, Variables, lines_of

_RESERVED = {"keras", "layers", "ops", "np", "build", "model", *PRIVATE_CLASSES, *dir(builtins)}


class _Module:
    """Each model becomes a function. Those of nested models come before the one that calls them."""

    def __init__(
        self, model: Component, supplied: Mapping[str, Any], output_counts: Mapping[Component, int]
    ) -> None:
        self.output_counts = output_counts
        own_names = {getattr(each, "__name__", "") for each in supplied.values()}
        self._reserved = _RESERVED | own_names
        # They are taken first, so that no variable hides a function that is called after it.
        names = Variables(self._reserved)
        nested = [each for each in model.walk() if _is_a_model(each) and each is not model]
        self._function_names = {each: names.new(f"build_{each.name}") for each in nested}
        self._reserved |= set(self._function_names.values())
        self._counts = Counter(map(sharing_key, model.walk()))
        self.expressions = Expressions(supplied, self._refer)
        self.functions: list[list[str]] = []
        self._variables = Variables(set())  # These three belong to the function being written.
        self._known: dict[object, str] = {}
        self._body: list[Code] = []

    def _is_used_twice(self, layer: Component) -> bool:
        is_a_layer = "trainable" in layer.settings or layer.graph is not None
        key = sharing_key(layer) if is_a_layer else None
        return len(layer.calls) > 1 or (key is not None and self._counts[key] > 1)

    def _refer(self, item: Value | Component) -> Code | None:
        if isinstance(item, Value):
            return self._known[item]
        if not self._is_used_twice(item):
            return self._made(item) if _is_a_model(item) else None
        key = sharing_key(item) or item
        if key not in self._known:
            made = self._made(item)
            self._known[key] = self._variables.new(name_in_graph(item))
            self._body.append(Chain([f"{self._known[key]} = ", made]))
        return self._known[key]

    def _made(self, layer: Component) -> Code:
        if not _is_a_model(layer):
            return self.expressions.constructor(layer)
        name = self._function_names[layer]
        self.add_function(name, layer)
        return f"{name}()"

    def _input(self, layer: Component) -> Code:
        settings, of = layer.settings, self.expressions.of
        batch_size, *shape = settings["batch_shape"]
        arguments: list[Code] = [Brackets("(", [*map(of, shape)], ",)" if len(shape) == 1 else ")")]
        given = {"batch_size": batch_size, **settings}
        for key in "batch_size", "dtype", "sparse", "ragged", "optional", "name":
            if given.get(key) and (key, given[key]) != ("dtype", "float32"):
                arguments.append(keyword(key, of(given[key])))
        return Brackets("keras.Input(", arguments, ")")

    def _add_call(self, layer: Component, number: int, output_count: int) -> None:
        call, name = layer.calls[number], name_in_graph(layer)
        if layer.is_operation:
            code = self.expressions.operation(layer, call)
        else:
            code = Chain([self.expressions.of(layer), self.expressions.arguments(layer, call)])
        stem = f"{name}_output" if self._is_used_twice(layer) and not layer.is_operation else name
        variables = [self._variables.new(stem) for _ in range(output_count)]
        self._known |= {Value(layer, number, i): each for i, each in enumerate(variables)}
        if output_count > 1 and layer.graph and not isinstance(layer.graph.outputs, list):
            code = Brackets("keras.tree.flatten(", [code], ")")
        elif output_count == 1 and layer.graph and not isinstance(layer.graph.outputs, Value):
            code = Chain([Brackets("keras.tree.flatten(", [code], ")"), "[0]"])
        self._body.append(Chain([f"{', '.join(variables)} = ", code]))

    def add_function(self, name: str, model: Component) -> None:
        graph, of = model.graph, self.expressions.of
        assert graph
        outer = self._variables, self._known, self._body
        self._variables, self._known, self._body = Variables(self._reserved), {}, []
        options = [keyword("name", of(model.name))] if model.name else []
        if graph.is_sequential:
            layers = [
                self._input(x) if x.class_name == "InputLayer" else of(x) for x in graph.layers
            ]
            result = Brackets("keras.Sequential(", [Brackets("[", layers, "]"), *options], ")")
        else:
            for value in graph.input_values:
                self._known[value] = self._variables.new(name_in_graph(value.layer))
                self._body.append(Chain([f"{self._known[value]} = ", self._input(value.layer)]))
            for layer, number in graph.calls_in_order():
                self._add_call(layer, number, self.output_counts.get(layer, 1))
            result = Brackets("keras.Model(", [of(graph.inputs), of(graph.outputs), *options], ")")
        # Setting `trainable` on a model sets it on all its layers, also on one that is to train.
        flags = [each.layer.settings.get("trainable") for each in placed_layers(model).values()]
        if flags[0] is False and not any(flags):
            self._body += [Chain(["model = ", result]), "model.trainable = False", "return model"]
        else:
            self._body.append(Chain(["return ", result]))
        self.functions.append([f"def {name}():", *(x for c in self._body for x in lines_of(c, 1))])
        self._variables, self._known, self._body = outer


def _is_a_model(layer: Component) -> bool:
    """A model of the user's own class is made by that class."""
    return layer.graph is not None and layer.is_built_in


def source_code(
    model: Component,
    supplied: Mapping[str, Any],
    output_counts: Mapping[Component, int],
    summary: str,
) -> str:
    """
    Args:
        output_counts: How many tensors a call of each layer gives, where that is not one.
        summary: The module's docstring. It must hold nothing from the file.
    """
    if model.graph is None:
        raise KerasFileError(
            f"it is a model of the class {model.class_name}, whose code is not in the file."
        )
    module = _Module(model, supplied, output_counts)
    module.add_function("build", model)
    classes = [PRIVATE_CLASSES[name] for name in module.expressions.private_classes]
    body = "\n\n\n".join([*classes, *map("\n".join, module.functions)])
    names_used = {node.id for node in ast.walk(ast.parse(body)) if isinstance(node, ast.Name)}
    used = [name for name in ("layers", "ops") if name in names_used]
    imports = ["import keras"]
    imports += ["import numpy as np"] if "np" in names_used else []
    imports += [f"from keras import {', '.join(used)}"] if used else []
    own = [
        f"from {home} import {name}" for name, home in sorted(module.expressions.imports.items())
    ]
    head = [f'"""{summary}"""', "\n".join(imports), *(["\n".join(own)] if own else [])]
    return "\n\n".join(head) + f"\n\n\n{body}\n"

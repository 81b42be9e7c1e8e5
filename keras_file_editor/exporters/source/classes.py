"""Which parts of a rebuilt model were classes, and where such a class stores its weights."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...base import names
from ...model import owners
from ...model.graph import (
    Call,
    Component,
    Graph,
    Value,
    built_in,
    functional,
    map_nested,
    name_in_graph,
)
from ...model.owned import OwnedObject, OwnedWeight
from ...model.trace import one_or_list
from ...runtime.shapes import Spec
from ...tensors import recipes
from . import idioms
from .from_graph import Attribute
from .tree import Function


def _values_read_by(layers: list[Component]) -> list[Value]:
    return [value for layer in layers for call in layer.calls for value in call.inputs]


def _inputs_and_zero_indexes(
    members: list[Component], specs: dict[Value, Spec]
) -> tuple[list[Value], list[Value]]:
    """What these layers read from outside, as (a block's inputs, the zero indexes it can remake).

    A zero index looks up a held weight, and can be made from any input. If the layers read
    nothing else, the zero indexes are the inputs.
    """
    inside = set(members)
    read = dict.fromkeys(value for value in _values_read_by(members) if value.layer not in inside)
    # What the block works on comes first, and a mask or the like after that.
    values = sorted(read, key=lambda value: "float" not in specs.get(value, Spec(None)).dtype)
    zeros = [value for value in values if idioms.is_a_zero_index(value)]
    if len(zeros) == len(values):
        return values, []
    return [value for value in values if value not in zeros], zeros


def _connect_to_new_inputs(
    members: list[Component], inputs: list[Value], zeros: list[Value], specs: dict[Value, Spec]
) -> list[Value]:
    """Make the layers read new InputLayers in the place of `inputs`, and return their tensors.

    Each of the zero indexes is made again, from the first new input.
    """
    new_inputs = []
    for number, value in enumerate(inputs):
        name, spec = names.numbered("input", number), specs[value]
        layer = built_in("InputLayer", name=name, batch_shape=spec.shape, dtype=spec.dtype)
        new_inputs.append(Value(layer, described=value.described))
    replacements = dict(zip(inputs, new_inputs))
    rank = len(specs[inputs[0]].shape or ())
    for zero in zeros:
        replacements[zero] = idioms.zero_index_like(zero, new_inputs[0], rank)

    def replaced(item: Any) -> Any:
        return replacements.get(item, item) if isinstance(item, Value) else item

    for layer in members:
        for call in layer.calls:
            call.args, call.kwargs = map_nested(replaced, [call.args, call.kwargs])
    return new_inputs


def _wrap(
    graph: Graph, members: list[Component], name: str, specs: dict[Value, Spec]
) -> Component | None:
    """Put one nested model in the place of these layers, and add its outputs to `specs`.

    Returns that model. None, with nothing changed, if the layers are no block of their own.
    """
    inside = set(members)
    others = [layer for layer in graph.layers if layer not in inside]
    inputs, zeros = _inputs_and_zero_indexes(members, specs)
    read_outside = [*_values_read_by(others), *graph.output_values]
    outputs = list(dict.fromkeys(value for value in read_outside if value.layer in inside))
    layers_before_the_inputs = Graph([], outputs=inputs).used_layers()
    is_fed_by_itself = not inside.isdisjoint(layers_before_the_inputs)
    has_known_ends = inputs and outputs and all(value in specs for value in [*inputs, *outputs])
    if is_fed_by_itself or not has_known_ends:
        return None
    new_inputs = _connect_to_new_inputs(members, inputs, zeros, specs)
    layers = [*(value.layer for value in new_inputs), *members]
    model = functional(name, Graph(layers, one_or_list(new_inputs), one_or_list(outputs)))
    model.calls = [Call([one_or_list(inputs)])]
    model_outputs = {
        value: replace(value, layer=model, call_number=0, output_number=number)
        for number, value in enumerate(outputs)
    }
    specs.update({model_outputs[value]: specs[value] for value in outputs})
    graph.layers = [*others, model]
    graph.replace_values(lambda value: model_outputs.get(value, value))
    return model


def _common_module(paths: list[str]) -> str:
    """The innermost module that holds all these: `a.b` for `a.b.c` and `a.b.d`."""
    levels = zip(*(path.split(".") for path in paths))
    common = itertools.takewhile(lambda parts: len(set(parts)) == 1, levels)
    return ".".join(parts[0] for parts in common)


def _move_shared_values_out(graph: Graph, homes: dict[Component, str]) -> None:
    """Give an operation that several modules read to the module that holds them all, in `homes`.

    An export computes BERT's attention mask in `encoder.layer.0`, and every layer reads it. It
    moves to `encoder`, so that the first layer has the same class as the others. What depends on
    any weight stays where it is.
    """
    order = graph.calls_in_order()
    after_weights: set[Component] = set()
    for layer, number in order:
        inputs = layer.calls[number].inputs
        if layer.owns_data or any(value.layer in after_weights for value in inputs):
            after_weights.add(layer)
    reader_homes: dict[Component, list[str]] = {}
    for layer, number in reversed(order):  # So a layer's readers have their final homes already.
        is_read_by_several_modules = len(set(reader_homes.get(layer, ()))) > 1
        if layer not in after_weights and is_read_by_several_modules:
            homes[layer] = _common_module([homes[layer], *reader_homes[layer]])
        for value in layer.calls[number].inputs:
            reader_homes.setdefault(value.layer, []).append(homes[layer])


def _wrap_modules(
    model: Component,
    classes: Mapping[str, str],
    modules: Mapping[str, str],
    specs: dict[Value, Spec],
) -> dict[Component, str]:
    """Nest the layers of a flat, imported model as their PyTorch modules were, innermost first.

    Returns {each new nested model: its class's name}. `modules` has the path of the module that
    each layer came from, and `classes` the class at each path.
    """
    graph = model.graph
    assert graph
    homes = {layer: modules.get(name_in_graph(layer), "") for layer in graph.layers}
    for layer in graph.layers:
        if idioms.is_a_zero_index(Value(layer)):  # It is in no module: each class makes its own.
            get_item = layer.calls[0].inputs[0].layer  # It makes the argument of `zeros_like`.
            homes[layer] = homes[get_item] = ""
    _move_shared_values_out(graph, homes)
    class_names = {}
    for path in sorted(classes, key=lambda path: -path.count(".")):
        # With the dots, `layer.1` holds itself and `layer.1.norm`, but not `layer.10`.
        members = [layer for layer in graph.layers if f"{homes[layer]}.".startswith(f"{path}.")]
        name = names.for_a_layer(path)
        is_taken = any(name_in_graph(layer) == name for layer in set(graph.layers) - set(members))
        if len(members) < 2 or is_taken:
            continue
        if wrapped := _wrap(graph, members, name, specs):
            class_names[wrapped] = classes[path]
            parent_module, _, _ = path.rpartition(".")
            homes[wrapped] = parent_module
    return class_names


def _may_be_a_class(layer: Component) -> bool:
    """Whether it is a nested model that takes only a tensor or a list of them, and `training`."""
    graph = layer.graph
    if not graph or not layer.is_built_in:
        return False
    keywords = {key for call in layer.calls for key, v in call.kwargs.items() if v is not None}
    has_flat_inputs = graph.inputs == one_or_list(graph.input_values)
    return has_flat_inputs and keywords <= {"training"}


def find(
    model: Component,
    classes: Mapping[str, str],
    modules: Mapping[str, str],
    specs: dict[Value, Spec],
) -> dict[Component, str]:
    """{each nested model that stands for one of the author's classes: that class's name}.

    Where a class's layers are not in a nested model yet, this wraps them in one. That changes
    `model` and `specs`.

    Args:
        classes: The class of each custom layer or module, by its name.
        modules: For a model from PyTorch, the module that each layer came from.
    """
    if modules:
        return _wrap_modules(model, classes, modules, specs)
    class_names: dict[Component, str] = {}
    model_names = {each.name for each in model.walk() if each.graph}
    for graph in [each.graph for each in model.walk() if each.graph]:
        for layer in [each for each in graph.layers if not each.is_operation]:
            name = layer.name or ""
            stem, _ = names.split_counter(name)
            class_name = classes.get(name) or classes.get(stem)
            if class_name and _may_be_a_class(layer):
                class_names[layer] = class_name
                continue
            # A custom layer may have become one built-in layer, as an InstanceNorm does.
            was_custom = name in classes and class_name not in (None, layer.class_name)
            # If a model has the same name, the entry in `classes` is about that model.
            if not was_custom or name in model_names:
                continue
            may_be_wrapped = len(layer.calls) == 1 and not graph.is_sequential
            if may_be_wrapped and (wrapped := _wrap(graph, [layer], name, specs)):
                class_names[wrapped] = classes[name]
    return class_names


def _keys_of(attribute_name: str, layers: list[Component]) -> list[str]:
    """Where Keras stores an attribute's layers: at `norm`, or `blocks/dense`, `blocks/dense_1`."""
    if len(layers) == 1:
        return [attribute_name]
    keys = []
    counts: Counter[str] = Counter()
    for layer in layers:
        key = names.numbered(names.class_key(layer.class_name), counts[layer.class_name])
        keys.append(f"{attribute_name}/{key}")
        counts[layer.class_name] += 1
    return keys


def _weight_of(attribute: Attribute) -> OwnedWeight:
    """The weight for an `add_weight`: the one row of the Embedding that held it, reshaped."""
    embedding = attribute.layers[0]
    row = embedding.weights()[0]
    return row.rewritten(functools.partial(recipes.Reshaped, shape=tuple(attribute.shape or ())))


def store_as_its_class_does(
    instance: Component, function: Function, attributes: list[Attribute]
) -> None:
    """Change a nested model into a layer that has its weights where the class `function` will.

    Keras stores a sublayer under its attribute's name, and a layer's trainable weights first.
    """
    setup = function.setup
    sublayers = [each for each in attributes if each.shape is None]
    weights = [each for each in attributes if each.shape is not None]
    objects: dict[str, OwnedObject] = {}
    for attribute in sublayers:
        (variable,) = setup[attribute.place].targets
        name = variable.name.removeprefix("self.")
        for key, layer in zip(_keys_of(name, attribute.layers), attribute.layers):
            for path, owned in owners.place(layer).items():
                objects[names.join(key, path)] = owned
    # A weight is frozen if its Embedding, the attribute's only layer, was. Those go last.
    weights.sort(key=lambda each: each.layers[0].settings.get("trainable") is False)
    instance.class_name, instance.graph, instance.objects = function.name, None, objects
    instance.fields["module"] = "source"  # With no module of Keras's, it counts as a custom layer.
    instance.set_weights([_weight_of(attribute) for attribute in weights])

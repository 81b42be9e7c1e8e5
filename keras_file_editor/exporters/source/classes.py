"""Which parts of a rebuilt model were classes, and where such a class stores its weights."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from dataclasses import replace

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
from ...model.owned import OwnedObject
from ...model.trace import one_or_list
from ...runtime.shapes import Spec
from ...tensors import recipes
from . import idioms
from .from_graph import Attribute
from .tree import Function


def _wrap(
    graph: Graph, members: list[Component], name: str, specs: dict[Value, Spec]
) -> Component | None:
    """Put one nested model in the place of these layers. None if they are no block of their own."""
    inside = set(members)
    taken = (value for layer in members for call in layer.calls for value in call.inputs)
    inputs = list(dict.fromkeys(value for value in taken if value.layer not in inside))
    # What the block works on comes first, and a mask or the like after that.
    inputs.sort(key=lambda value: "float" not in specs.get(value, Spec(None)).dtype)
    zeros = [each for each in inputs if idioms.is_a_zero_index(each)]
    zeros = zeros if len(zeros) < len(inputs) else []
    inputs = [each for each in inputs if each not in zeros]
    others = [layer for layer in graph.layers if layer not in inside]
    read = [
        *(v for layer in others for call in layer.calls for v in call.inputs),
        *graph.output_values,
    ]
    outputs = list(dict.fromkeys(value for value in read if value.layer in inside))
    is_fed_by_itself = not inside.isdisjoint(Graph([], outputs=inputs).used_layers())
    if is_fed_by_itself or not outputs or not all(value in specs for value in [*inputs, *outputs]):
        return None
    sources = {}
    for number, value in enumerate(inputs):
        input_name, spec = names.numbered("input", number), specs[value]
        source = built_in("InputLayer", name=input_name, batch_shape=spec.shape, dtype=spec.dtype)
        sources[value] = Value(source, described=value.described)
    rank = len(specs[inputs[0]].shape or ())
    changes = sources | {z: idioms.zero_index_like(z, sources[inputs[0]], rank) for z in zeros}
    for call in (call for layer in members for call in layer.calls):
        call.args, call.kwargs = map_nested(
            lambda item: changes.get(item, item) if isinstance(item, Value) else item,
            [call.args, call.kwargs],
        )
    layers = [*(value.layer for value in sources.values()), *members]
    model = functional(name, Graph(layers, one_or_list([*sources.values()]), one_or_list(outputs)))
    model.calls = [Call([one_or_list(inputs)])]
    results = {
        value: replace(value, layer=model, call_number=0, output_number=n)
        for n, value in enumerate(outputs)
    }
    specs |= {results[value]: specs[value] for value in outputs}
    graph.layers = [*others, model]
    graph.replace_values(lambda value: results.get(value, value))
    return model


def _move_shared_values_out(graph: Graph, homes: dict[Component, str]) -> None:
    """Give an operation that several modules read to the module that holds them all.

    An export computes BERT's attention mask in `encoder.layer.0`, and every layer reads it. It
    moves to `encoder`, so that the first layer has the same class as the others.
    """
    order, learned = graph.calls_in_order(), set()
    for layer, number in order:
        if layer.owns_data or any(each.layer in learned for each in layer.calls[number].inputs):
            learned.add(layer)
    readers: dict[Component, list[str]] = {}
    for layer, number in reversed(order):
        if layer not in learned and len(set(readers.get(layer, ()))) > 1:
            paths = [each.split(".") for each in (homes[layer], *readers[layer])]
            common = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths))
            homes[layer] = ".".join(parts[0] for parts in common)
        for value in layer.calls[number].inputs:
            readers.setdefault(value.layer, []).append(homes[layer])


def _of_modules(
    model: Component,
    classes: Mapping[str, str],
    modules: Mapping[str, str],
    specs: dict[Value, Spec],
) -> dict[Component, str]:
    """An imported model is flat. `modules` has the PyTorch module that each layer came from."""
    graph, found = model.graph, {}
    assert graph
    homes = {layer: modules.get(name_in_graph(layer), "") for layer in graph.layers}
    for layer in [each for each in graph.layers if idioms.is_a_zero_index(Value(each))]:
        homes[layer] = homes[layer.calls[0].inputs[0].layer] = ""  # Each class makes its own.
    _move_shared_values_out(graph, homes)
    for path in sorted(classes, key=lambda path: -path.count(".")):
        members = [each for each in graph.layers if f"{homes[each]}.".startswith(f"{path}.")]
        name = names.for_a_layer(path)
        is_free = all(name_in_graph(each) != name for each in {*graph.layers} - {*members})
        if members[1:] and is_free and (wrapped := _wrap(graph, members, name, specs)):
            found[wrapped], homes[wrapped] = classes[path], path.rpartition(".")[0]
    return found


def _may_be_a_class(layer: Component) -> bool:
    """Its `call` takes a tensor or a list of them, and `training`."""
    graph = layer.graph
    keywords = {key for call in layer.calls for key, v in call.kwargs.items() if v is not None}
    is_flat = bool(graph) and graph.inputs == one_or_list(graph.input_values)  # type: ignore[union-attr]
    return is_flat and layer.is_built_in and keywords <= {"training"}


def find(
    model: Component,
    classes: Mapping[str, str],
    modules: Mapping[str, str],
    specs: dict[Value, Spec],
) -> dict[Component, str]:
    """The nested models that stand for a class, with its name. Those that are missing are made.

    Args:
        classes: The class of each custom layer or module, by its name.
    """
    if modules:
        return _of_modules(model, classes, modules, specs)
    found: dict[Component, str] = {}
    nested_names = {each.name for each in model.walk() if each.graph}
    for graph in [each.graph for each in model.walk() if each.graph]:
        for layer in (each for each in list(graph.layers) if not each.is_operation):
            name = layer.name or ""
            class_name = classes.get(name) or classes.get(names.split_counter(name)[0])
            if class_name and _may_be_a_class(layer):
                found[layer] = class_name
                continue
            # A custom layer may have become one built-in layer, as an InstanceNorm does.
            is_alone = (
                class_name not in (None, layer.class_name)
                and name in classes
                and name not in nested_names
                and len(layer.calls) == 1
            )
            if (
                is_alone
                and not graph.is_sequential
                and (wrapped := _wrap(graph, [layer], name, specs))
            ):
                found[wrapped] = classes[name]
    return found


def store_as_its_class_does(
    instance: Component, function: Function, attributes: list[Attribute]
) -> None:
    """Keras stores a sublayer under its attribute's name, and the trainable weights first."""
    setup = function.setup
    objects: dict[str, OwnedObject] = {}
    for place, layers, shape in attributes:
        name = setup[place].targets[0].name.removeprefix("self.")
        for number, layer in enumerate([] if shape is not None else layers):
            key = name
            if layers[1:]:
                earlier = sum(each.class_name == layer.class_name for each in layers[:number])
                key += "/" + names.numbered(names.class_key(layer.class_name), earlier)
            objects |= {names.join(key, path): each for path, each in owners.place(layer).items()}
    own = [each for each in attributes if each.shape is not None]
    own.sort(key=lambda each: each.layers[0].settings.get("trainable") is False)
    instance.class_name, instance.graph, instance.objects = function.name, None, objects
    instance.fields["module"] = "source"
    instance.set_weights(
        [
            each.layers[0]
            .weights()[0]
            .rewritten(functools.partial(recipes.Reshaped, shape=tuple(each.shape or ())))
            for each in own
        ]
    )

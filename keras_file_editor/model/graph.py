"""A model's config as layers, calls and the tensors between them.

`config.read_config` makes one from any Keras's config, and `config.write_config` writes it back.
A component keeps its identity through every change, so it can be the key of a dict.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, TypeVar

from .owned import OptimizerState, OwnedObject, OwnedWeight

REPLACED = "written_for_keras_3"  # The field that `Component.mark_as_written_for_keras_3` sets.
TF_OP_LAYERS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")
Item = TypeVar("Item")
_OPERATION_MODULES = ("keras.src.ops.", "keras.src.backend.", "keras.src.activations.")
_SCALARS = (str, int, float, type(None))


class Dialect(Enum):
    """How a config writes down which tensor goes where."""

    KERAS3 = "each call has `args` and `kwargs`"
    KERAS2 = "each call is a list of [layer, call, output, keywords]"
    EARLY = "the same without keywords, and a Sequential is a bare list, as up to Keras 2.1"


@dataclass(frozen=True)
class Value:
    """One output of one call of a layer. Both numbers count from 0, whatever the dialect."""

    layer: Component
    call_number: int = 0
    output_number: int = 0
    described: Mapping[str, Any] | None = field(default=None, compare=False)  # Shape and dtype.

    @property
    def producer(self) -> Call | None:
        """None for a model's input, and where the config names a call that it does not have."""
        calls = self.layer.calls
        return calls[self.call_number] if 0 <= self.call_number < len(calls) else None


@dataclass(frozen=True)
class Constant:
    """A fixed value where Keras 2 expects a tensor."""

    value: Any


@dataclass(eq=False)
class Call:
    """One use of a layer. The arguments are nested lists and dicts, with `Value`s among them."""

    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def inputs(self) -> list[Value]:
        return list(find_all(Value, [self.args, self.kwargs]))


@dataclass(eq=False, repr=False)
class Component:
    """Anything that Keras serializes: a model, a layer, an operation, an initializer.

    Attributes:
        settings: The arguments of its class. Components inside them are parsed too.
        fields: What the config has beside those, such as `module` and `build_config`.
        graph: A model's layers and their wiring.
        calls: Its uses in the model that holds it.
        first_call_number: The number that that model's config gives its first call.
        implied_by: The layer that an unlisted sublayer, such as a cell, takes its settings from.
        objects: What it owns, by the path below its own: `""` is the layer itself, and `"cell"` an
            LSTM's cell. A sublayer that the config lists owns its own. `owners.py` fills this.
        optimizer: For a whole model, its optimizer's counters. The weights have the slots.
    """

    class_name: str
    settings: dict[str, Any]
    fields: dict[str, Any] = field(default_factory=dict)
    graph: Graph | None = None
    calls: list[Call] = field(default_factory=list)
    first_call_number: int = 0
    implied_by: Component | None = None
    objects: dict[str, OwnedObject] = field(default_factory=dict)
    optimizer: OptimizerState | None = None

    @property
    def name(self) -> str | None:
        name = self.settings.get("name", self.fields.get("name"))
        if self.class_name == "TensorFlowOpLayer":  # Its settings lack the prefix `tf_op_layer_`.
            name = self.fields.get("name", name)
        return name if isinstance(name, str) else None

    @property
    def layers(self) -> list[Component]:
        return self.graph.layers if self.graph else []

    @property
    def is_built_in(self) -> bool:
        """Whether its class is Keras's own. That is known once an old file is upgraded."""
        module = self.fields.get("module") or ""
        return self.implied_by is not None or str(module).split(".")[0] == "keras"

    @property
    def is_operation(self) -> bool:
        """Whether it is a call of `keras.ops`, which Keras stores no weights for."""
        return str(self.fields.get("module")).startswith(_OPERATION_MODULES)

    @property
    def innermost(self) -> Component:
        """The layer that TimeDistributed applies. Any other layer is its own."""
        inner = self.settings.get("layer") if self.class_name == "TimeDistributed" else None
        return inner.innermost if isinstance(inner, Component) else self

    @property
    def is_replaced(self) -> bool:
        return REPLACED in self.fields

    def weights(self, path: str = "") -> list[OwnedWeight]:
        """Its own weights in their stored order, or those of its part at `path`."""
        return list(self.objects[path].weights.values()) if path in self.objects else []

    def set_weights(self, weights: list[OwnedWeight], path: str = "") -> None:
        numbered = {str(number): weight for number, weight in enumerate(weights)}
        self.objects[path] = replace(self.objects.get(path, OwnedObject()), weights=numbered)

    @property
    def owns_data(self) -> bool:
        """Whether it, or any layer inside it, has weights or assets."""
        objects = (each for layer in self.walk() for each in layer.objects.values())
        return any(each.weights or each.assets for each in objects)

    def copy(self) -> Component:
        """An equal layer with the same weights, which is not called anywhere yet."""
        return copy.deepcopy(replace(self, calls=[]))

    def mark_as_written_for_keras_3(self) -> None:
        """Keep the upgrade of an old file from rewriting this layer, or any layer inside it.

        A layer that the user adds to a Keras 2 file already has Keras 3's meaning. Without the
        mark, its `hard_sigmoid`, for example, would be converted as if Keras 2 had saved it.
        """
        for part in self.walk():
            part.fields[REPLACED] = True

    def stop_sharing(self) -> None:
        """Make Keras build this layer, and all inside it, as objects of their own.

        Keras loads all entries of a config that have the same `shared_object_id` as one object.
        So a copy that kept its numbers would be loaded as the layer that it was copied from.
        """
        for part in self.walk():
            part.fields.pop("shared_object_id", None)

    def add_backward_layer(self) -> None:
        """Give a Bidirectional the `backward_layer` that mirrors its `layer`, as Keras 3 saves it.

        Without it, Keras makes one while it loads, from temporary objects that it tells apart by
        their addresses. About one load in a hundred then takes one initializer for another.
        """
        forward = self.settings["layer"]
        backward = forward.copy()
        backward.stop_sharing()
        backward.settings["go_backwards"] = not forward.settings.get("go_backwards")
        backward.settings["name"] = f"backward_{forward.name.removeprefix('forward_')}"
        self.settings["backward_layer"] = backward

    def keep_wrapped_layers_alive(self) -> None:
        """Give the `layer` of each Bidirectional a `shared_object_id`, if there are several.

        While Keras loads one, it copies that layer, notes the addresses of its parts, and frees it.
        The next may get the same addresses, and about one load in ten then fails. Keras keeps a
        layer that has a number. An odd one is no object's address.
        """
        parts = list(self.walk())
        inner = [part.settings.get("layer") for part in parts if part.class_name == "Bidirectional"]
        taken = {part.fields.get("shared_object_id") for part in parts}
        numbers = (number for number in itertools.count(1, 2) if number not in taken)
        for layer in inner if inner[1:] else ():
            if isinstance(layer, Component) and "shared_object_id" not in layer.fields:
                layer.fields["shared_object_id"] = next(numbers)

    def rename(self, name: str) -> None:
        self.settings["name"] = name
        if "name" in self.fields:
            self.fields["name"] = name

    def replace_with(self, other: Component) -> None:
        """Become `other`, under the same name in the graph, with the same calls and weights."""
        kept = {"name": self.fields["name"]} if "name" in self.fields else {}
        self.class_name, self.settings, self.graph = other.class_name, other.settings, other.graph
        self.fields = {**other.fields, **kept}

    def walk(self) -> Iterator[Component]:
        """This component and all inside it, parents first."""
        pending = [self]
        while pending:
            component = pending.pop()
            yield component
            held = find_all(Component, [component.settings, component.fields])
            pending += [*held, *component.layers][::-1]


@dataclass(eq=False)
class Graph:
    """A model's layers, in the config's order. `inputs` and `outputs` are nested `Value`s."""

    layers: list[Component]
    inputs: Any = None
    outputs: Any = None
    is_sequential: bool = False
    dialect: Dialect = Dialect.KERAS3

    @classmethod
    def sequential(cls, layers: list[Component], dialect: Dialect = Dialect.KERAS3) -> Graph:
        """Each layer is called on the one before. Without an InputLayer, one stands in for it."""
        has_input = bool(layers) and layers[0].class_name == "InputLayer"
        first = last = Value(layers[0] if has_input else Component("InputLayer", {}))
        for layer in layers[has_input:]:
            layer.calls, last = [Call([last])], Value(layer)
        return cls(layers, first, last, is_sequential=True, dialect=dialect)

    @property
    def input_values(self) -> list[Value]:
        return list(find_all(Value, self.inputs))

    @property
    def output_values(self) -> list[Value]:
        return list(find_all(Value, self.outputs))

    def producers(self, layer: Component) -> list[Component]:
        """The layers whose outputs this one is called on, once for each use."""
        return [value.layer for call in layer.calls for value in call.inputs]

    def calls_in_order(self) -> list[tuple[Component, int]]:
        """(layer, call number) of the calls that an output depends on, each after its inputs'."""
        done: dict[tuple[Component, int], None] = {}
        seen, pending = set(), [(value, False) for value in reversed(self.output_values)]
        while pending:
            value, is_fed = pending.pop()
            if is_fed:
                done[value.layer, value.call_number] = None
            elif (call := value.producer) and call not in seen:
                seen.add(call)
                pending += [(value, True), *((each, False) for each in reversed(call.inputs))]
        return list(done)

    def _distances(self) -> dict[tuple[Component, int], int]:
        """How far each call is from the outputs.

        As in Keras, a call of a shared layer counts as no nearer to the outputs than its later
        calls.
        """
        distances: dict[tuple[Component, int], int] = {}
        of_layers: dict[Component, int] = {}
        for layer, number in reversed(self.calls_in_order()):
            distance = max(distances.get((layer, number), 0), of_layers.get(layer, 0))
            distances[layer, number] = of_layers[layer] = distance
            for value in layer.calls[number].inputs:
                key = value.layer, value.call_number
                distances[key] = max(distances.get(key, 0), distance + 1)
        return distances

    def calls_as_keras_runs_them(self) -> list[tuple[Component, int]]:
        """The same calls, farthest from the outputs first."""
        distances, listed = self._distances(), set(self.calls_in_order())
        return sorted((key for key in distances if key in listed), key=lambda k: -distances[k])

    def layers_as_keras_lists_them(self) -> list[Component]:
        """The order of `model.layers` after loading, by which Keras finds each layer's weights."""
        met: dict[Component, None] = {}
        seen, pending = set(), self.output_values[::-1]
        while pending:
            value = pending.pop()
            met.setdefault(value.layer)
            if (call := value.producer) and call not in seen:
                seen.add(call)
                pending += reversed(call.inputs)
        depths = dict.fromkeys([*met, *(value.layer for value in self.input_values)], 0)
        for (layer, _), distance in self._distances().items():
            depths[layer] = max(depths[layer], distance)
        return sorted(depths, key=lambda layer: -depths[layer])

    def used_layers(self) -> set[Component]:
        """The layers that an output depends on."""
        used, pending = set(), [value.layer for value in self.output_values]
        while pending:
            if (layer := pending.pop()) not in used:
                used.add(layer)
                pending += self.producers(layer)
        return used

    def consumers(self, layer: Component) -> list[Component]:
        """The layers that are called on any of this one's outputs."""
        return [each for each in self.layers if layer in self.producers(each)]

    def replace_values(
        self, replacement: Callable[[Value], Any], *, keep: Collection[Call] = ()
    ) -> None:
        """Put `replacement(value)` wherever a call, other than those to `keep`, or an output has
        a value."""

        def changed(item: Any) -> Any:
            return replacement(item) if isinstance(item, Value) else item

        for call in (call for layer in self.layers for call in layer.calls if call not in keep):
            call.args, call.kwargs = map_nested(changed, [call.args, call.kwargs])
        self.outputs = map_nested(changed, self.outputs)

    def remove(self, *layers: Component) -> None:
        """Take out layers with one input and one output. What used an output gets that input."""
        removed = set(layers)
        sources: dict[Value, Value] = {}

        def bypassed(value: Value) -> Value:
            passed = []
            while value.layer in removed and value.producer and value not in sources:
                passed.append(value)
                value = value.producer.inputs[0]
            source = sources.get(value, value)
            sources.update(dict.fromkeys(passed, source))
            return source

        self.replace_values(bypassed, keep={call for layer in layers for call in layer.calls})
        self.layers[:] = [layer for layer in self.layers if layer not in removed]

    def insert(self, layer: Component, after: list[Value]) -> None:
        """Call a new layer on each of these values. What used them gets its outputs."""
        layer.calls = [Call([value]) for value in after]
        outputs = {value: Value(layer, number) for number, value in enumerate(after)}
        self.replace_values(lambda value: outputs.get(value, value))
        source = after[0].layer
        self.layers.insert(self.layers.index(source) + 1 if source in self.layers else 0, layer)

    def drop_unused_layers(self) -> list[Component]:
        """Remove the layers that no output depends on, but no input. Returns them."""
        used = self.used_layers() | {value.layer for value in self.input_values}
        unused = [layer for layer in self.layers if layer not in used]
        self.layers = [layer for layer in self.layers if layer in used]
        return unused

    def drop_unused_calls(self) -> list[Component]:
        """As `drop_unused_layers`, and a shared layer loses the calls that nothing depends on."""
        used: dict[Component, list[int]] = {}
        for layer, number in sorted(self.calls_in_order(), key=lambda call: call[1]):
            used.setdefault(layer, []).append(number)
        for layer in self.layers:
            layer.calls = [layer.calls[number] for number in used.get(layer, [])]

        def renumbered(value: Value) -> Value:
            if value.layer not in used:
                return value
            return replace(value, call_number=used[value.layer].index(value.call_number))

        self.replace_values(renumbered)
        return self.drop_unused_layers()

    def sort_as_keras_does(self) -> None:
        """Put the layers in the order of `model.layers`, which gives their weights their keys."""
        if self.is_sequential:
            listed = [value.layer for value in self.input_values]
            listed += [layer for layer, _ in self.calls_in_order()]
        else:
            listed = self.layers_as_keras_lists_them()
        places = {layer: place for place, layer in enumerate(listed)}
        self.layers.sort(key=lambda layer: places.get(layer, len(places)))


def find_all(kind: type[Item], nested: Any) -> Iterator[Item]:
    """The items of one type in nested lists and dicts. A dict's keys are sorted, as in Keras."""
    if isinstance(nested, kind):
        yield nested
    elif isinstance(nested, dict):
        if nested.get("class_name") != "__numpy__":  # That can be a whole embedding matrix.
            for key in sorted(nested):
                if not isinstance(nested[key], _SCALARS):
                    yield from find_all(kind, nested[key])
    elif isinstance(nested, list):
        for item in nested:
            if not isinstance(item, _SCALARS):
                yield from find_all(kind, item)


def map_nested(change: Callable[[Any], Any], nested: Any) -> Any:
    """A copy with `change` applied to each part, outermost first.

    Where `change` returns the part itself, a list or a dict is looked into.
    """
    if isinstance(nested, _SCALARS):
        return nested
    if (changed := change(nested)) is not nested:
        return changed
    if isinstance(nested, dict) and nested.get("class_name") != "__numpy__":
        return {key: map_nested(change, item) for key, item in nested.items()}
    return [map_nested(change, item) for item in nested] if isinstance(nested, list) else nested


def name_in_graph(layer: Component) -> str:
    """What the other layers of its model call it. Some operations have no name of their own."""
    name = layer.fields.get("name")
    return name if isinstance(name, str) else layer.name or ""


def built_in(class_name: str, module: str = "keras.layers", **settings: Any) -> Component:
    return Component(class_name, settings, {"module": module, "registered_name": None})


def rename_layer(model: Component, layer: Component, name: str) -> None:
    """Rename one of a model's layers. With several outputs, losses are keyed by that name."""
    old_name, compiled = layer.name, model.fields.get("compile_config")
    layer.rename(name)
    if isinstance(compiled, dict) and model.graph and not isinstance(model.graph.outputs, dict):
        for key in "loss", "loss_weights", "metrics", "weighted_metrics":
            if isinstance(compiled.get(key), dict):
                compiled[key] = {name if k == old_name else k: v for k, v in compiled[key].items()}


def functional(name: str | None, graph: Graph) -> Component:
    fields = {"module": "keras.src.models.functional", "registered_name": "Functional"}
    return Component("Functional", {"name": name}, fields, graph)

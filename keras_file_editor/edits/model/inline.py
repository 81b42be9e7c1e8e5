"""`inline_models`: putting the layers of a nested model in its place."""

from __future__ import annotations

from typing import Any

from ...analysis.inference_settings import compute_dtype
from ...base.errors import KerasFileError
from ...model import layer_facts
from ...model.automatic_names import is_automatic
from ...model.graph import (
    Call,
    Component,
    Dialect,
    Value,
    built_in,
    find_all,
    map_nested,
    name_in_graph,
)
from ...model.owners import sharing_key
from . import compile_settings
from .finding import free_name
from .outcome import SAME, Outcome
from .sequential import as_functional, as_sequential_if_possible


def can_be_inlined(layer: Component) -> bool:
    """A model of the user's own class may do more than its graph shows."""
    return layer.graph is not None and layer.class_name in layer_facts.MODELS


def _require_no_own_mask(nested: Component, call: Call, spells_masks_out: bool) -> None:
    """Up to Keras 3.15, a config also passes the masks that the tensors would carry anyway."""
    if any(find_all(Value, call.kwargs.get("mask"))) and not spells_masks_out:
        raise KerasFileError(
            f"the nested model {nested.name!r} is given a mask as an argument. Its layers would "
            "not get that once they are inlined."
        )


def _needs_a_cast(nested: Component, source: Component, given: Value) -> bool:
    """A nested model casts what it is given to its input's dtype, which can cut fractions."""
    wanted = source.settings.get("dtype")
    have = (given.described or {}).get("dtype") or given.layer.settings.get("dtype")
    is_float = not isinstance(have, str) or "float" in have
    if not isinstance(wanted, str) or wanted == have or (wanted == "float32" and is_float):
        return False
    assert nested.graph
    users = nested.graph.consumers(source)
    casts_anyway = all(
        user.class_name == "Embedding" or (is_float and compute_dtype(user) == wanted)
        for user in users
    )
    return not casts_anyway and wanted != "string"


class Inliner:
    """Inlines models into the whole model's graph, which it makes a Functional one.

    Attributes:
        notes: One for each layer that had to be renamed.
    """

    def __init__(self, model: Component, dialect: Dialect, spells_masks_out: bool) -> None:
        self.graph, self._spells_masks_out = as_functional(model, dialect), spells_masks_out
        self.notes: list[str] = []
        self._taken = set(map(name_in_graph, self.graph.layers))
        self._shared = {key: each for each in self.graph.layers if (key := sharing_key(each))}
        self._replacements: dict[Value, Value] = {}  # For the outputs of the inlined models.
        self._inlined: set[Component] = set()

    def _current(self, value: Value) -> Value:
        while value in self._replacements:
            value = self._replacements[value]
        return value

    def _add(self, layer: Component) -> None:
        self.graph.layers.append(layer)
        self._taken.add(name_in_graph(layer))
        if key := sharing_key(layer):
            self._shared[key] = layer

    def _as_its_input(self, nested: Component, source: Component, given: Value) -> Value:
        if not _needs_a_cast(nested, source, given):
            return given
        name = free_name(f"{nested.name}_cast", self._taken)
        cast = built_in("Cast", "keras.src.ops.core", dtype=source.settings["dtype"], name=name)
        cast.fields["registered_name"] = "Cast"
        cast.calls = [Call([given])]
        self._add(cast)
        return Value(cast)

    def _move_in(self, nested: Component) -> dict[Component, Component]:
        """Add its layers to the graph. One that the graph has too stays a single, shared layer."""
        self._taken.discard(name_in_graph(nested))
        self._shared.pop(sharing_key(nested), None)
        later = set(map(name_in_graph, nested.layers))
        homes = {}
        for layer in nested.layers:
            if layer.class_name == "InputLayer":
                continue
            homes[layer] = self._shared.get(sharing_key(layer), layer)
            if homes[layer] is not layer:
                continue
            old = name_in_graph(layer)
            if old in self._taken:
                new = free_name(f"{nested.name}_{old}", self._taken, later)
                layer.fields["name"] = new
                layer.settings |= {"name": new} if "name" in layer.settings else {}
                if not layer.is_operation:
                    self.notes.append(f"The name {old!r} was taken, so that layer is {new!r} now.")
            self._add(layer)
        return homes

    def inline(self, nested: Component) -> None:
        """Make each call of the nested model's layers once for each call of that model."""
        inner = nested.graph
        assert inner
        steps = [(layer, n, layer.calls[n]) for layer, n in inner.calls_in_order()]
        given = [[*find_all(Value, call.args)] for call in nested.calls]
        for call, values in zip(nested.calls, given):
            _require_no_own_mask(nested, call, self._spells_masks_out)
            values[:] = [
                self._as_its_input(nested, source.layer, self._current(value))
                for source, value in zip(inner.input_values, values, strict=True)
            ]
        homes = self._move_in(nested)
        for layer in homes:
            layer.calls = []
        for number, (outer_call, values) in enumerate(zip(nested.calls, given)):
            inputs = dict(zip(inner.input_values, values))
            numbers: dict[tuple[Component, int], int] = {}  # Each inner call's, in the new graph.

            def moved(item: Any, inputs: Any = inputs, numbers: Any = numbers) -> Any:
                if not isinstance(item, Value) or item in inputs:
                    return inputs[item] if isinstance(item, Value) else item
                call_number = numbers[item.layer, item.call_number]
                return Value(homes[item.layer], call_number, item.output_number, item.described)

            for layer, old_number, call in steps:
                args, kwargs = map_nested(moved, [call.args, call.kwargs])
                training = outer_call.kwargs.get("training")
                if training is not None and not layer.is_operation:
                    kwargs.setdefault("training", training)
                numbers[layer, old_number] = len(homes[layer].calls)
                homes[layer].calls.append(Call(args, kwargs))
            for place, value in enumerate(inner.output_values):
                self._replacements[Value(nested, number, place)] = moved(value)
        self._inlined.add(nested)

    def finish(self) -> None:
        """Rewire the graph, once for all the models that were inlined."""
        self.graph.layers = [each for each in self.graph.layers if each not in self._inlined]
        self.graph.replace_values(self._current)
        self.graph.drop_unused_calls()
        self._replacements.clear()


def _keep_output_names(model: Component, old_names: list[str]) -> None:
    """`fit` takes targets by their outputs' names, and such a name was the nested model's."""
    graph = model.graph
    assert graph
    taken = set(map(name_in_graph, graph.layers))
    named: dict[Value, Value] = {}
    for value, name in zip(graph.output_values, old_names):
        layer = value.layer
        if name in taken or old_names.count(name) > 1:
            continue
        is_free_to_rename = not layer.is_operation and len(layer.calls) == 1
        if is_free_to_rename and is_automatic(name_in_graph(layer), layer.class_name):
            layer.rename(name)
        else:
            identity = built_in("Identity", name=name, trainable=True, dtype=compute_dtype(layer))
            identity.mark_as_written_for_keras_3()
            identity.calls = [Call([value])]
            graph.layers.append(identity)
            named[value] = Value(identity)
    graph.outputs = map_nested(
        lambda item: named.get(item, item) if isinstance(item, Value) else item, graph.outputs
    )


def inline_models(model: Component, dialect: Dialect, spells_masks_out: bool) -> Outcome:
    assert model.graph
    was_sequential = model.graph.is_sequential
    if not any(map(can_be_inlined, model.layers)):
        raise KerasFileError("none of its layers is a nested model, so there is nothing to inline.")
    inliner = Inliner(model, dialect, spells_masks_out)
    output_names = [name_in_graph(value.layer) for value in inliner.graph.output_values]
    for layer in inliner.graph.layers:  # The list grows by the layers of each inlined model.
        if can_be_inlined(layer):
            inliner.inline(layer)
    inliner.finish()
    if compile_settings.goes_by_output_names(model):
        _keep_output_names(model, output_names)
    if was_sequential:
        as_sequential_if_possible(model)
    notes = inliner.notes + [
        f"{layer.name!r} stays as it is, because only its class says how it applies its model."
        for layer in model.layers
        if layer.innermost.graph
    ]
    return Outcome(SAME, notes=notes, keeps_shapes=True)

"""`inline_models`: putting the layers of a nested model in its place."""

from __future__ import annotations

from typing import Any

from ...analysis.inference_settings import compute_dtype
from ...base.errors import KerasFileError
from ...model import layer_facts
from ...model.graph import (
    Call,
    Component,
    Dialect,
    Graph,
    Value,
    built_in,
    find_all,
    map_nested,
    name_in_graph,
)
from ...model.owners import sharing_key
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


def _as_its_input(graph: Graph, nested: Component, source: Component, given: Value) -> Value:
    """A nested model converts what it is given to its input's dtype, which can cut
    fractions off.
    """
    wanted = source.settings.get("dtype")
    have = (given.described or {}).get("dtype") or given.layer.settings.get("dtype")
    is_float = not isinstance(have, str) or "float" in have
    if not isinstance(wanted, str) or wanted == have or (wanted == "float32" and is_float):
        return given
    assert nested.graph
    users = nested.graph.consumers(source)
    casts_anyway = all(
        user.class_name == "Embedding" or (is_float and compute_dtype(user) == wanted)
        for user in users
    )
    if casts_anyway or wanted == "string":
        return given
    name = free_name(f"{nested.name}_cast", set(map(name_in_graph, graph.layers)))
    cast = built_in("Cast", "keras.src.ops.core", dtype=wanted, name=name)
    cast.fields["registered_name"] = "Cast"
    cast.calls = [Call([given])]
    graph.layers.append(cast)
    return Value(cast)


class Inliner:
    """Inlines models into the whole model's graph, which it makes a Functional one.

    Attributes:
        notes: One for each layer that had to be renamed.
    """

    def __init__(self, model: Component, dialect: Dialect, spells_masks_out: bool) -> None:
        self.graph, self._spells_masks_out = as_functional(model, dialect), spells_masks_out
        self.notes: list[str] = []

    def _move_in(self, nested: Component) -> dict[Component, Component]:
        """Add its layers to the graph. One that the graph has too stays a single, shared layer."""
        shared = {sharing_key(layer): layer for layer in self.graph.layers if sharing_key(layer)}
        taken = {name_in_graph(layer) for layer in self.graph.layers if layer is not nested}
        later = set(map(name_in_graph, nested.layers))
        homes = {}
        for layer in nested.layers:
            if layer.class_name == "InputLayer":
                continue
            homes[layer] = shared.get(sharing_key(layer), layer)
            if homes[layer] is not layer:
                continue
            old = name_in_graph(layer)
            if old in taken:
                new = free_name(f"{nested.name}_{old}", taken | later)
                layer.fields["name"] = new
                layer.settings |= {"name": new} if "name" in layer.settings else {}
                if not layer.is_operation:
                    self.notes.append(f"The name {old!r} was taken, so that layer is {new!r} now.")
            taken.add(name_in_graph(layer))
            if nested.settings.get("trainable") is False and not layer.is_operation:
                layer.settings["trainable"] = False
            self.graph.layers.append(layer)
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
                _as_its_input(self.graph, nested, source.layer, value)
                for source, value in zip(inner.input_values, values, strict=True)
            ]
        homes = self._move_in(nested)
        for layer in homes:
            layer.calls = []
        outputs: dict[Value, Value] = {}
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
                outputs[Value(nested, number, place)] = moved(value)
        self.graph.layers.remove(nested)
        self.graph.replace_values(lambda value: outputs.get(value, value))
        self.graph.drop_unused_calls()


def inline_models(model: Component, dialect: Dialect, spells_masks_out: bool) -> Outcome:
    assert model.graph
    was_sequential = model.graph.is_sequential
    if not any(map(can_be_inlined, model.layers)):
        raise KerasFileError("none of its layers is a nested model, so there is nothing to inline.")
    inliner = Inliner(model, dialect, spells_masks_out)
    while nested := next(filter(can_be_inlined, model.layers), None):
        inliner.inline(nested)
    if was_sequential:
        as_sequential_if_possible(model)
    notes = inliner.notes + [
        f"{layer.name!r} stays as it is, because only its class says how it applies its model."
        for layer in model.layers
        if layer.innermost.graph
    ]
    return Outcome(SAME, notes=notes, keeps_shapes=True)

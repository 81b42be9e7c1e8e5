"""An optimizer's slots on the graph: given to their weights, and laid out again after a change."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..analysis import slot_owners
from ..base import names
from ..model import layer_facts, owners
from ..model.checkpoint import Checkpoint, Weight
from ..model.graph import Component
from ..model.optimizer_facts import SlotStart, class_called, slot_starts
from ..model.owned import OptimizerState, OwnedObject, OwnedWeight
from ..model.owners import Objects
from ..model.placement import owner_of, owning_layers, placed_layers
from ..tensors import recipes
from ..tensors.tensor import dtype_name

PATH, _INNER_PATH = "optimizer", "optimizer/inner_optimizer"


def _as_object(variables: Sequence[OwnedWeight], name: str | None) -> OwnedObject:
    numbered = {str(number): variable for number, variable in enumerate(variables)}
    return OwnedObject("Optimizer", name, weights=numbered, is_training_state=True)


class StoredOptimizer(NamedTuple):
    """
    Attributes:
        variables: In Keras 3's order.
        loss_scale: The variables of the LossScaleOptimizer around it, if there is one.
        trained: The paths of the weights that its slots are for, if the file says so.
    """

    name: str | None
    variables: Sequence[OwnedWeight]
    loss_scale: Sequence[OwnedWeight] = ()
    trained: tuple[str, ...] | None = None

    def as_objects(self) -> Objects:
        if not self.loss_scale:
            return {PATH: _as_object(self.variables, self.name)}
        # A LossScaleOptimizer stores its own variables, and then the inner ones a second time.
        return {
            PATH: _as_object([*self.loss_scale, *self.variables], "loss_scale_optimizer"),
            _INNER_PATH: _as_object(self.variables, self.name),
        }


def attach(
    optimizer: StoredOptimizer,
    objects: Objects,
    model: Component,
    trained_on: Checkpoint,
    paths_now: Mapping[str, str],
) -> None:
    """Give the weights among `objects` their slots, and the model the rest of its optimizer.

    Where the file does not show which slot is whose, the optimizer becomes one of the objects.

    Args:
        trained_on: Its baseline is the tree that the optimizer was built for.
        paths_now: For each weight of that tree, its path among `objects`.
    """
    variables = list(optimizer.variables)
    has_slots = any(variable.tensor.shape for variable in variables)
    is_nadam = "Nadam" in (optimizer_settings(model)[0], class_called(optimizer.name or ""))
    last = [variables.pop()] if is_nadam and has_slots and not variables[-1].tensor.shape else []
    state = {str(number): Weight(each.tensor) for number, each in enumerate(variables)}
    found = slot_owners.attribute(trained_on, state, lambda path: None) if has_slots else None
    if found is None:
        objects |= optimizer.as_objects()
        return
    keys = found.keys()
    for place, owner in enumerate(found.owners):
        if owner not in paths_now:  # The user has deleted it.
            continue
        path, key = names.split(paths_now[owner])
        weight = objects[path].weights[key]
        slots = tuple(variables[int(keys[owner, number])] for number in range(sum(found.runs)))
        if slots[0].tensor.shape != weight.tensor.shape:  # The user has resized it.
            slots = ()
        weight = replace(weight, slots=slots, place_in_optimizer=place)
        objects[path] = replace(objects[path], weights={**objects[path].weights, key: weight})
    counters = tuple(variables[: found.counters])
    model.optimizer = OptimizerState(
        optimizer.name, counters, found.runs, tuple(last), tuple(optimizer.loss_scale)
    )


def weights_with_slots(objects: Mapping[str, OwnedObject]) -> list[str]:
    """The paths of the weights that the saved optimizer trained, in its order."""
    places = {
        names.join(path, key): weight.place_in_optimizer
        for path, owned in objects.items()
        for key, weight in owned.weights.items()
        if weight.place_in_optimizer is not None
    }
    return sorted(places, key=places.__getitem__)


def trained_weights(model: Component, objects: Mapping[str, OwnedObject]) -> list[str]:
    """The paths of the weights that train, in the order of `model.trainable_variables`.

    A config says that for built-in layers. A custom layer's weights train as they did before.
    """
    owning = owning_layers(placed_layers(model))
    inside_custom: dict[Component, list[tuple[int, str]]] = {}
    stored = {path: (layer, trains) for path, layer, trains in owners.stored_layers(model)}
    for path, owned in objects.items():
        if path not in stored or not layer_facts.of(stored[path][0].class_name).weights:
            for key, weight in owned.weights.items():
                if weight.place_in_optimizer is not None:
                    entry = weight.place_in_optimizer, names.join(path, key)
                    inside_custom.setdefault(owner_of(path, owning)[0], []).append(entry)
    found = []
    for path, (layer, trains) in stored.items():
        if not trains:
            continue
        found += [weight for _, weight in sorted(inside_custom.get(layer, []))]
        trained = {each.role for each in layer_facts.of(layer.class_name).weights if each.trains}
        if layer.class_name != "SpectralNormalization":  # Its kernel is that of the layer in it.
            weights = objects[path].weights.items()
            found += [names.join(path, key) for key, weight in weights if weight.role in trained]
    return found


def optimizer_settings(model: Component) -> tuple[str | None, Mapping[str, object]]:
    """The class and the settings of the optimizer in the compile settings, inside any wrapper."""
    optimizer = (model.fields.get("compile_config") or {}).get("optimizer")
    if not isinstance(optimizer, Component):
        return (class_called(optimizer) if isinstance(optimizer, str) else None), {}
    optimizer = optimizer.settings.get("inner_optimizer", optimizer)
    return optimizer.class_name, optimizer.settings


def fresh_slot(weight: OwnedWeight, start: SlotStart) -> OwnedWeight:
    if start == "weight":
        return OwnedWeight(weight.recipe, weight.tensor)
    dtype = dtype_name(weight.tensor.dtype)
    return OwnedWeight.new(recipes.Filled(weight.tensor.shape, dtype, start))


def lay_out(model: Component, objects: Mapping[str, OwnedObject], trained: list[str]) -> Objects:
    """The model's optimizer as Keras stores it. A weight without slots gets fresh ones.

    Args:
        objects: The model's weights, from `owners.place`.
        trained: The paths of those that the optimizer is to train, in its order.
    """
    state = model.optimizer
    assert state
    weights = [objects[owner].weights[key] for owner, key in map(names.split, trained)]
    starts = [*slot_starts(*optimizer_settings(model)), *[0.0] * sum(state.runs)]
    variables, first = list(state.counters), 0
    for width in state.runs:
        for weight in weights:
            for number in range(first, first + width):
                slot = weight.slots[number] if weight.slots else fresh_slot(weight, starts[number])
                variables.append(slot)
        first += width
    variables += state.last_counters
    return StoredOptimizer(state.name, variables, state.loss_scale).as_objects()

"""`hard_sigmoid` had the slope 0.2 and has 1/6 now. Scaling its input by 1.2 makes up for that."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from ...analysis.findings import Finding
from ...base import names
from ...base.errors import RepairError, warn
from ...edits.rebuild import PlacedObject, PlacedWeight
from ...edits.steps import Step
from ...model import layer_facts
from ...model.checkpoint import Checkpoint, Weight
from ...model.graph import REPLACED, Component, built_in
from ...model.live import LiveModel
from ...model.placement import placed_layers
from ...tensors import recipes
from ..interface import (
    Migration,
    Note,
    Pass,
    built_in_layers,
    caution,
    inexpressible,
    refusal,
    replace_with_sequential,
)

_FACTOR = 1.2
_MESSAGE = "hard_sigmoid had the slope 0.2 and has 1/6 now, so its input is scaled by 1.2."
_OLD_ACTIVATION = "use the activation lambda x: keras.ops.hard_sigmoid(1.2 * x)"
_SETTINGS = ("activation", "recurrent_activation", "inner_activation")
Factors = dict[str, tuple[float, ...]]  # By path, a factor for each gate.


def _uses_it(settings: Mapping[str, Any]) -> bool:
    return "hard_sigmoid" in map(settings.get, _SETTINGS)


def _factors(kind: str, settings: Mapping[str, Any]) -> tuple[float, ...] | None:
    """None where no scaling of the layer's weights will do."""
    if "LSTM" in kind and settings.get("activation") == "hard_sigmoid":
        return None  # It applies `activation` to its state too.
    gates = layer_facts.of(layer_facts.of(kind).cell or kind).gates
    return tuple(_FACTOR if settings.get(g) == "hard_sigmoid" else 1.0 for g in gates) or None


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    if not _uses_it(layer.settings):
        return
    if layer.class_name == "Activation" and migration.reader.is_before(3):
        return
    if layer.class_name == "Activation":
        activation = built_in("Activation", **layer.settings)
        activation.fields[REPLACED] = True
        slope = built_in("Rescaling", name=f"{layer.name}_slope", scale=_FACTOR, offset=0.0)
        replace_with_sequential(layer, slope, activation)
    elif factors := _factors(layer.class_name, layer.settings):
        migration.column_factors[layer] = factors
    else:
        yield refusal(
            "hard_sigmoid has another slope now, and no scaling of this layer makes up for it."
        )
        return
    yield Note(_MESSAGE, "silent")


def _reverse(layer: Component, migration: Migration) -> Iterator[Note]:
    if not migration.reader.is_before(3):
        return
    if graph := layer.graph:
        for member in list(graph.layers):
            inner = member.innermost
            if inner.class_name != "Activation" or not _uses_it(inner.settings):
                continue
            if not migration.crosses(inner, 3):
                for call in member.calls:
                    slope = built_in("Rescaling", scale=1 / _FACTOR, offset=0.0)
                    migration.saved_classes[slope] = "Activation"  # It had its input's mask.
                    name = f"{member.name}_slope"
                    call.args = [migration.rewriter.add_call(graph, name, slope, call.args[0])]
                yield Note("hard_sigmoid had the slope 0.2, so its input is divided by 1.2.")
    elif layer.class_name != "Activation" and _uses_it(layer.settings):
        if factors := _factors(layer.class_name, layer.settings):
            migration.column_factors[layer] = tuple(1 / factor for factor in factors)
        else:
            yield inexpressible(f"hard_sigmoid has another slope in {migration.reader}.")


def scaled(weight: Weight, factors: tuple[float, ...] | None) -> Weight:
    if factors is None or weight.role == "depthwise_kernel":
        return weight
    return replace(weight, tensor=recipes.Scaled(recipes.Value(weight.tensor), factors).build({}))


def for_keras_2(model: LiveModel) -> Factors:
    """By path, what scales the user's model's weights for the same layers in Keras 2."""
    found = _factors_in(model)
    for path, _, layer in built_in_layers(model):
        if _uses_it(layer.options) and path not in found:
            raise RepairError(
                f"hard_sigmoid has another slope in Keras 2, and no scaling of the weights makes "
                f"up for that in the layer {model.root[path].name!r}. Write the whole model."
            )
    return {path: tuple(1 / factor for factor in factors) for path, factors in found.items()}


def _factors_in(model: LiveModel) -> Factors:
    return {
        path: factors
        for path, kind, layer in built_in_layers(model)
        if _uses_it(layer.options) and (factors := _factors(kind, layer.options))
    }


def _scale(objects: dict[str, PlacedObject], factors: Factors) -> bool:
    for path in factors.keys() & objects.keys():
        weights = dict(objects[path].weights)
        for key, weight in weights.items():
            if weight.role != "depthwise_kernel":  # The pointwise kernel after it is scaled.
                weights[key] = PlacedWeight(
                    recipes.Scaled(weight.recipe, factors[path]), weight.role
                )
        objects[path] = msgspec.structs.replace(objects[path], weights=weights)
    return bool(factors)


def scale_by_config(
    objects: dict[str, PlacedObject], migration: Migration, model: LiveModel | None
) -> bool:
    """Scale the layers that had it, unless the user's model no longer uses Keras's own."""
    factors = {
        path: found
        for path, (layer, _, _) in placed_layers(migration.model).items()
        if layer.class_name in layer_facts.WITH_WEIGHTS
        and (found := migration.column_factors.get(layer.implied_by or layer))
    }
    if model and factors:
        using = _factors_in(model)
        if not using:
            return False
        if len(using) != len(factors):
            raise RepairError(
                f"The file has {len(factors)} layers with Keras 2's hard_sigmoid, and the "
                f"model has {len(using)} with Keras 3's. Call `repair()` without a model first."
            )
    return _scale(objects, factors)


def scale_by_model(
    objects: dict[str, PlacedObject], placed: Mapping[str, PlacedObject], model: LiveModel
) -> list[Step]:
    """With no config, the layers that get it in the model show which had it.

    `placed` is the model's tree, made from the weights of `objects`.
    """
    factors = {
        names.split(source)[0]: found
        for path, found in _factors_in(model).items()
        if path in placed
        for weight in placed[path].weights.values()
        for source in weight.recipe.sources()
    }
    is_scaled = _scale(objects, factors)
    return [Step("upgrade", None, None, f"hard_sigmoid: {_MESSAGE}")] if is_scaled else []


def _saved_users(saved: Checkpoint) -> list[Component]:
    """The config's layers that had it, by name or as the default for their gates."""
    had_default = saved.provenance.is_before(2, 3)
    return [
        layer
        for layer in (saved.architecture.walk() if saved.architecture else ())
        if not layer.is_replaced
        and (
            _uses_it(layer.settings)
            or (
                had_default
                and re.fullmatch(r"(LSTM|GRU)(Cell)?|ConvLSTM.*", layer.class_name)
                and not layer.settings.keys() & _SETTINGS[1:]
            )
        )
    ]


def warn_if_unrecorded(saved: Checkpoint, target: Path) -> None:
    """For a save of old weights to a format that stores neither config nor version."""
    if saved.provenance.is_before(3) and _saved_users(saved):
        warn(
            f"{target} will not record that its weights are for Keras 2's hard_sigmoid. "
            "Call `repair()` first."
        )


def _judge(saved: Checkpoint, model: LiveModel) -> Iterator[Finding]:
    provenance = saved.provenance
    if provenance.version is None and not provenance.stores_names:
        for path in _factors_in(model):
            message = "it uses hard_sigmoid, which had another slope if Keras 2 wrote the file."
            yield caution(model, path, message, f"if so, {_OLD_ACTIVATION}")
    if not provenance.is_before(3):
        return
    scalable = _factors_in(model)
    if scalable and ((users := _saved_users(saved)) or saved.architecture is None):
        name = users[0].name if users else None
        yield Finding("changed_meaning", "", _MESSAGE, "repair(model)", name)
    for path, _, layer in built_in_layers(model):
        if _uses_it(layer.options) and path not in scalable:
            message = "its hard_sigmoid had the slope 0.2 and has 1/6 now."
            yield caution(model, path, message, _OLD_ACTIVATION)


PASS = Pass("hard_sigmoid", _rewrite, changed_in=(3,), judge=_judge, reverse=_reverse)

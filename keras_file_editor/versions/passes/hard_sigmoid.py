"""`hard_sigmoid` had the slope 0.2 in Keras 2, and has 1/6 in Keras 3.

Scaling its input by 1.2 makes up for that:

- A layer with weights has them scaled. In an LSTM or a GRU, only the columns of the gates that use
  it are.
- An `Activation` layer gets a `Rescaling` in front of it.
- An LSTM also applies its `activation` to its state, which no weight scales, so that is refused.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...analysis.findings import Finding
from ...base.errors import RepairError
from ...model import layer_facts
from ...model.checkpoint import Checkpoint
from ...model.graph import REPLACED, Component, built_in
from ...model.live import LiveModel
from ...model.owned import OwnedWeight
from ...model.placement import owned_parts
from ...tensors import recipes
from ..interface import Migration, Note, Pass, WeightRewrite, WeightRule, inexpressible, refusal
from ..pass_tools import built_in_layers, caution, replace_with_sequential

_FACTOR = 1.2
_MESSAGE = "hard_sigmoid had the slope 0.2 and has 1/6 now, so its input is scaled by 1.2."
_OF_SCALED_WEIGHTS = " Those weights then learn a little more slowly."
_OLD_ACTIVATION = "use a registered function that returns keras.ops.hard_sigmoid(1.2 * x)"
_SETTINGS = ("activation", "recurrent_activation", "inner_activation")
Factors = tuple[float, ...]  # One for each gate.


def _uses_hard_sigmoid(settings: Mapping[str, Any]) -> bool:
    return "hard_sigmoid" in map(settings.get, _SETTINGS)


def _factors(kind: str, settings: Mapping[str, Any], factor: float = _FACTOR) -> Factors | None:
    """For each gate of the layer, `factor` if it uses hard_sigmoid, and otherwise 1.

    Returns None if the layer does not use hard_sigmoid, or if no scaling of its weights will do.
    """
    if not _uses_hard_sigmoid(settings):
        return None
    if "LSTM" in kind and settings.get("activation") == "hard_sigmoid":
        return None
    # For each gate, the setting that names its activation.
    gates = layer_facts.of(layer_facts.of(kind).cell or kind).gates
    return tuple(factor if settings.get(gate) == "hard_sigmoid" else 1.0 for gate in gates) or None


def _scaled(factors: Factors, recipe: recipes.Recipe, role: str | None) -> recipes.Recipe:
    if role == "depthwise_kernel":  # The pointwise kernel after it is scaled.
        return recipe
    return recipes.Scaled(recipe, factors)


def _scale_weights(layer: Component, factor: float) -> None:
    """Scale the weights that feed a hard_sigmoid: the layer's, its cell's or its directions'."""
    for path, part in owned_parts(layer).items():
        factors = _factors(part.class_name, part.settings, factor)
        roles = layer_facts.configured_roles(part.class_name, part.settings)
        weights: list[OwnedWeight] = layer.weights(path)
        if factors and weights:
            steps = (functools.partial(_scaled, factors, role=role) for role in roles)
            scaled = [weight.rewritten(step) for weight, step in zip(weights, steps)]
            # Any weights beyond those that the config calls for stay as they are.
            layer.set_weights([*scaled, *weights[len(scaled) :]], path)


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Make one layer from Keras 2 compute what it did, by the rules at the top of this file."""
    # Weights for the user's own model are scaled later, by `_for_todays_layer`.
    if layer.objects and not migration.is_for_users_model:
        _scale_weights(layer, _FACTOR)
    if not _uses_hard_sigmoid(layer.settings):
        return
    if layer.class_name == "Activation" and migration.reader.is_before(3):
        return  # It goes from Keras 2 to Keras 2, where the slope is the same.
    if layer.class_name == "Activation":
        activation = built_in("Activation", **layer.settings)
        activation.fields[REPLACED] = True  # So that it is not converted once more.
        slope = built_in("Rescaling", name=f"{layer.name}_slope", scale=_FACTOR, offset=0.0)
        replace_with_sequential(layer, slope, activation)
        yield Note(_MESSAGE, "silent")
    elif _factors(layer.class_name, layer.settings):
        yield Note(_MESSAGE + _OF_SCALED_WEIGHTS, "silent")
    else:
        yield refusal(
            "hard_sigmoid has another slope now, and no scaling of this layer makes up for it."
        )


def _divide_inputs_of_activations(model: Component, migration: Migration) -> Iterator[Note]:
    """For Keras 2, put a Rescaling by 1 / 1.2 before each Activation with today's hard_sigmoid."""
    assert model.graph
    for member in list(model.layers):
        inner = member.innermost
        is_todays = inner.class_name == "Activation" and not migration.crosses(inner, 3)
        if is_todays and _uses_hard_sigmoid(inner.settings):
            for call in member.calls:
                slope = built_in("Rescaling", scale=1 / _FACTOR, offset=0.0)
                migration.saved_classes[slope] = "Activation"  # It had its input's mask.
                name = f"{member.name}_slope"
                call.args = [migration.rewriter.add_call(model.graph, name, slope, call.args[0])]
            yield Note("hard_sigmoid had the slope 0.2, so its input is divided by 1.2.")


def _reverse(layer: Component, migration: Migration) -> Iterator[Note]:
    """Make one of today's layers compute the same in Keras 2.

    This divides where `_rewrite` multiplies.
    """
    if not migration.reader.is_before(3):
        return
    if layer.graph:
        yield from _divide_inputs_of_activations(layer, migration)
        return
    if layer.objects:
        _scale_weights(layer, 1 / _FACTOR)
    is_scalable = layer.class_name == "Activation" or _factors(layer.class_name, layer.settings)
    if _uses_hard_sigmoid(layer.settings) and not is_scalable:
        yield inexpressible(f"hard_sigmoid has another slope in {migration.reader}.")


def _factors_in(model: LiveModel, factor: float = _FACTOR) -> dict[str, Factors]:
    """{path: a factor for each gate}, for the layers whose weights can make up for the slope."""
    return {
        path: factors
        for path, kind, layer in built_in_layers(model)
        if (factors := _factors(kind, layer.options, factor))
    }


def _for_todays_layer(
    kind: str, settings: Mapping[str, Any], old_settings: Mapping[str, Any] | None
) -> WeightRewrite | None:
    """How old weights must be scaled for a layer of the user's model. None if they need not be.

    A gate is scaled if it uses hard_sigmoid in that layer and, as far as the file says, in the old
    one.
    """
    if old_settings is not None:
        settings = {
            key: value
            for key, value in settings.items()
            if key in _SETTINGS and old_settings.get(key) == value
        }
    factors = _factors(kind, settings)
    return functools.partial(_scaled, factors) if factors else None


def _for_keras_2(model: LiveModel) -> dict[str, WeightRewrite]:
    """What the weights of the user's model need for the same code in Keras 2.

    Raises if weights are not enough.
    """
    scalable = _factors_in(model, 1 / _FACTOR)
    for path, _, layer in built_in_layers(model):
        if _uses_hard_sigmoid(layer.options) and path not in scalable:
            raise RepairError(
                f"hard_sigmoid has another slope in Keras 2, and no scaling of the weights makes "
                f"up for that in the layer {model.root[path].name!r}. Write the whole model."
            )
    return {path: functools.partial(_scaled, factors) for path, factors in scalable.items()}


def _has_default_gates(layer: Component) -> bool:
    """Whether it is an LSTM or a GRU whose config does not name the activation of its gates."""
    if not re.fullmatch(r"(LSTM|GRU)(Cell)?|ConvLSTM.*", layer.class_name):
        return False
    return not layer.settings.keys() & {"recurrent_activation", "inner_activation"}


def _old_hard_sigmoid_layers(saved: Checkpoint) -> list[Component]:
    """The config's layers that used hard_sigmoid, by name or as the default for their gates."""
    if saved.architecture is None:
        return []
    was_the_default = saved.provenance.is_before(2, 3)
    layers = []
    for layer in saved.architecture.walk():
        if layer.is_replaced:
            continue
        if _uses_hard_sigmoid(layer.settings) or (was_the_default and _has_default_gates(layer)):
            layers.append(layer)
    return layers


def _judge(saved: Checkpoint, model: LiveModel) -> Iterator[Finding]:
    """What the changed slope would do to the file's weights in the user's model."""
    provenance = saved.provenance
    # Such a `.weights.h5` may be from Keras 2, or from Keras 3 before 3.6.
    if provenance.version is None and not provenance.stores_names:
        for path in _factors_in(model):
            message = "it uses hard_sigmoid, which had another slope if Keras 2 wrote the file."
            yield caution(model, path, message, f"if so, {_OLD_ACTIVATION}")
    if not provenance.is_before(3):
        return
    scalable = _factors_in(model)
    if scalable:
        old_layers = _old_hard_sigmoid_layers(saved)
        if old_layers or saved.architecture is None:  # With no config, assume the same layers.
            name = old_layers[0].name if old_layers else None
            yield Finding("changed_meaning", "", _MESSAGE, "repair(model)", name)
    for path, _, layer in built_in_layers(model):
        if _uses_hard_sigmoid(layer.options) and path not in scalable:
            message = "its hard_sigmoid had the slope 0.2 and has 1/6 now."
            yield caution(model, path, message, _OLD_ACTIVATION)


PASS = Pass(
    "hard_sigmoid",
    _rewrite,
    changed_in=(3,),
    judge=_judge,
    reverse=_reverse,
    for_weights=WeightRule(
        reason=_MESSAGE,
        concerns=lambda saved: bool(_old_hard_sigmoid_layers(saved)),
        up=_for_todays_layer,
        down=_for_keras_2,
    ),
)

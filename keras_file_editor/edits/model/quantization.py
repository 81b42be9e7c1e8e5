"""Turning a quantized layer back into a float one. The other way is Keras's own `quantize`."""

from __future__ import annotations

from ...base.errors import KerasFileError
from ...model import layer_facts
from ...model.graph import Component
from ...model.int8_scales import scale_layout
from ...model.owned import OwnedWeight
from ...tensors import recipes

MODES = ("int8", "int4", "float8")


def use_keras_to_quantize(mode: str) -> KerasFileError:
    return KerasFileError(
        f"{mode} needs scales that only Keras works out. Load the model, call "
        f'`model.quantize("{mode}")`, and save it.'
    )


def _divided_by_scale(layer: Component, weight: OwnedWeight, scale: OwnedWeight) -> OwnedWeight:
    shapes = weight.tensor.shape, scale.tensor.shape
    layout = scale_layout(*shapes, layer.class_name, layer.settings, weight.role)
    if layout is None:
        raise KerasFileError(f"the scales of {layer.name!r} do not fit its {weight.role}.")
    values = recipes.Dequantized(recipes.Value(weight.tensor), recipes.Value(scale.tensor), *layout)
    recipe = recipes.Dequantized(weight.recipe, scale.recipe, *layout)
    return OwnedWeight(recipe, values.build({}), weight.role)


def dequantize(layer: Component, mode: str) -> str:
    """Give the layer the float weights that its quantized ones stand for. Returns a note."""
    stored = {weight.role: weight for weight in layer.weights()}
    if mode not in ("int8", "float8") or None in stored:
        raise KerasFileError(
            f"{layer.name!r} is quantized to {mode}, which cannot be undone here. Start from the "
            "model as it was before `quantize`, or name only other layers."
        )
    weights = []
    for role in layer_facts.of(layer.class_name).roles:
        if role in stored and mode == "int8" and f"{role}_scale" in stored:
            weights.append(_divided_by_scale(layer, stored[role], stored[f"{role}_scale"]))
        elif role in stored:  # A bias, or float8's kernel, which is stored in floats.
            weights.append(stored[role])
    layer.set_weights(weights)
    layer.settings.pop("quantization_config", None)
    return f"The layers that were quantized to {mode} have float weights now."

"""Layers that Keras 3 does not have, and layers that an older reader does not."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...analysis.inference_settings import is_built_in
from ...model.graph import Component, built_in
from ...model.placement import placed_layers
from .. import readers
from ..interface import Migration, Note, Pass, inexpressible, refusal
from ..masks.rules import RETURN_THEIR_INPUT

_GONE = (
    "LocallyConnected",
    "DenseFeatures",
    "RadialConstraint",
    "Deconvolution2D",
    "Highway",
    "MaxoutDense",
    "ParametricSoftplus",
    "SReLU",
)


def _as_outside_training(layer: Component) -> Component:
    """What a Keras 2 layer that augments images did to predict. Each gave floats."""
    kept = {key: layer.settings[key] for key in layer.settings.keys() & {"name", "dtype"}}
    if layer.class_name != "RandomCrop":
        return built_in("Rescaling", scale=1.0, offset=0.0, **kept)
    size = {key: layer.settings[key] for key in ("height", "width")}
    return built_in("Resizing", crop_to_aspect_ratio=True, **size, **kept)


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    kind = layer.class_name
    is_old_crop = kind == "RandomCrop" and migration.crosses(layer, 3)
    if kind in migration.custom:
        return
    if kind == "ThresholdedReLU":
        layer.settings["threshold"] = layer.settings.pop("theta", 1.0)
        layer.replace_with(built_in("ReLU", **layer.settings))
        yield Note("ThresholdedReLU is ReLU with a threshold now.")
    elif is_old_crop and migration.source.is_before(2, 7):
        yield refusal("Outside training, RandomCrop resized in a way that no layer does now.")
    elif is_old_crop or kind in ("RandomHeight", "RandomWidth"):
        layer.replace_with(_as_outside_training(layer))
        why = "predicts differently in" if is_old_crop else "is gone from"
        yield Note(
            f"{kind} {why} Keras 3, so a {layer.class_name} layer takes the place of "
            f"{layer.name!r}. Predictions are the same; to train on, augment the images yourself.",
            "left out",
        )
    elif kind.startswith(_GONE):
        yield refusal(f"Keras 3 has no {kind}.")


def _only_trains(kind: str) -> bool:
    """Whether the layer gives back its input outside training."""
    is_random = kind.startswith("Rand") and kind != "RandomCrop"
    return is_random or kind in RETURN_THEIR_INPUT or kind in ("AugMix", "CutMix", "MixUp")


def _stand_in(layer: Component, migration: Migration) -> Iterator[Note]:
    """Replace a layer that predicts as a simpler one does."""
    kind, reader = layer.class_name, migration.reader
    kept: dict[str, Any] = {key: layer.settings.get(key) for key in ("name", "dtype")}
    # Keras 2 lists SpectralNormalization's weights in its own way, and its random layers differ.
    is_usable = readers.arguments_of(reader, layer) is not None and not (
        reader.is_before(3) and kind.startswith(("Random", "Spectral"))
    )
    is_layer = (readers.name_of(layer) or "").startswith("layers.")  # RandomUniform is none.
    if is_usable or not is_layer or not is_built_in(layer):
        return
    if kind == "SpectralNormalization":
        inner = layer.settings["layer"]
        migration.held[layer] = migration.held[inner]
        inner.settings["name"] = layer.name
        layer.replace_with(inner)
    elif kind in RETURN_THEIR_INPUT:
        layer.replace_with(built_in("Activation", activation="linear", **kept))
    elif _only_trains(kind):  # These cast their input to float, as Rescaling does.
        layer.replace_with(built_in("Rescaling", scale=1.0, offset=0.0, **kept))
    else:
        return
    yield Note(f"{kind}, which only acts in training", "loud" if kind == "Identity" else "left out")


def _reverse(layer: Component, migration: Migration) -> Iterator[Note]:
    yield from _stand_in(layer, migration)
    if layer.class_name == "RandomCrop" and migration.reader.is_before(3):
        yield inexpressible("Outside training, Keras 2's RandomCrop resizes its input.")


def _custom_class(layer: Component, migration: Migration) -> Iterator[Note]:
    for member in layer.layers:
        for each, _, _ in placed_layers(member).values() if not member.graph else ():
            function = each.settings.get("function") if each.class_name == "Lambda" else None
            if isinstance(function, dict):
                is_stock = str(function.get("module")).startswith("keras.")
                if not is_stock or migration.reader.is_before(3):
                    yield inexpressible(
                        f"Its layer {each.name!r} calls the function {function.get('config')}, "
                        f"which {migration.reader} lacks."
                    )
            elif not is_built_in(each):
                yield inexpressible(
                    f"Its layer {each.name!r} is of the custom class {each.class_name}."
                )


PASS = Pass("removed_class", _rewrite, reverse=_reverse)
CUSTOM_CLASS = Pass("custom_class", _custom_class)

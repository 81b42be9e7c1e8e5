"""Layers that Keras 3 does not have, and layers that an older reader does not."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...model import layer_facts
from ...model.graph import Component, built_in
from ...model.placement import placed_layers
from .. import readers
from ..interface import Migration, Note, Pass, inexpressible, refusal
from ..pass_tools import cast_to_float
from .resizing import may_get_whole_numbers

_GONE = (
    "LocallyConnected1D",
    "LocallyConnected2D",
    "DenseFeatures",
    "Deconvolution2D",
    "Highway",
    "MaxoutDense",
    "ParametricSoftplus",
    "SReLU",
)


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Replace a layer that Keras 3 has removed by one that predicts the same, or refuse it."""
    kind = layer.class_name
    if kind in migration.custom:
        return
    if kind == "ThresholdedReLU":
        layer.settings["threshold"] = layer.settings.pop("theta", 1.0)
        layer.replace_with(built_in("ReLU", **layer.settings))
        yield Note("ThresholdedReLU is ReLU with a threshold now.")
    elif kind in ("RandomHeight", "RandomWidth"):
        # Outside training they only cast to float.
        kept = {key: layer.settings[key] for key in ("name", "dtype") if key in layer.settings}
        cast = cast_to_float(**kept)
        layer.replace_with(cast if may_get_whole_numbers(layer) else built_in("Identity", **kept))
        yield Note(
            f"Keras 3 has no {kind}, so {layer.name!r} now leaves the images as they are, as it "
            "did outside training. To train on, stretch the images yourself.",
            "left out",
        )
    elif kind in _GONE and layer not in migration.functions:  # No pass has a stand-in for it.
        yield refusal(f"Keras 3 has no {kind}.")


def _stand_in(layer: Component, migration: Migration) -> Iterator[Note]:
    """Replace a layer that the reader lacks by a simpler one, where that predicts the same."""
    kind, reader = layer.class_name, migration.reader
    kept: dict[str, Any] = {key: layer.settings.get(key) for key in ("name", "dtype")}
    # Keras 2 lists SpectralNormalization's weights in its own way, and its random layers differ.
    differs_in_keras_2 = reader.is_before(3) and kind.startswith(("Random", "Spectral"))
    is_usable = readers.arguments_of(reader, layer) is not None and not differs_in_keras_2
    # RandomUniform, for one, is an initializer.
    is_layer = (readers.name_of(layer) or "").startswith("layers.")
    if is_usable or not is_layer or not layer.is_built_in:
        return
    outside_training = layer_facts.of(kind).outside_training
    if kind == "SpectralNormalization":
        inner = layer.settings["layer"]
        layer.objects = inner.objects
        inner.settings["name"] = layer.name
        layer.replace_with(inner)
    elif outside_training == "returns its input":
        layer.replace_with(built_in("Activation", activation="linear", **kept))
    elif outside_training == "casts its input":
        layer.replace_with(cast_to_float(**kept))
    else:
        return
    # An Identity does nothing in training either, so nothing is lost with it.
    yield Note(f"{kind}, which only acts in training", "loud" if kind == "Identity" else "left out")


def _custom_class(layer: Component, migration: Migration) -> Iterator[Note]:
    """Refuse the custom classes and functions in a model, which another reader will not have."""
    for member in layer.layers:
        if member.graph:  # A nested model gets its own turn.
            continue
        for part, _, _ in placed_layers(member).values():
            function = part.settings.get("function") if part.class_name == "Lambda" else None
            if isinstance(function, dict):  # A Lambda that names its function and module.
                is_stock = str(function.get("module")).startswith("keras.")
                if not is_stock or migration.reader.is_before(3):
                    yield inexpressible(
                        f"Its layer {part.name!r} calls the function {function.get('config')}, "
                        f"which {migration.reader} lacks."
                    )
            elif not part.is_built_in:
                yield inexpressible(
                    f"Its layer {part.name!r} is of the custom class {part.class_name}."
                )


PASS = Pass("removed_class", _rewrite, reverse=_stand_in)
CUSTOM_CLASS = Pass("custom_class", _custom_class)

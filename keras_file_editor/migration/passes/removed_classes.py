"""Layers that Keras 3 does not have."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.graph import Component, built_in
from ..interface import Migration, Note, Pass, refusal

_GONE = (
    "LocallyConnected",
    "RandomHeight",
    "RandomWidth",
    "DenseFeatures",
    "RadialConstraint",
    "Deconvolution2D",
    "Highway",
    "MaxoutDense",
    "ParametricSoftplus",
    "SReLU",
)


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    kind = layer.class_name
    if kind == "ThresholdedReLU" and kind not in migration.custom:
        layer.settings["threshold"] = layer.settings.pop("theta", 1.0)
        layer.replace_with(built_in("ReLU", **layer.settings))
        yield Note("ThresholdedReLU is ReLU with a threshold now.")
    elif kind == "RandomCrop" and migration.crosses(layer, 3) and kind not in migration.custom:
        yield refusal(
            "Keras 2's RandomCrop resized its input outside training, and Keras 3's does not."
        )
    elif kind.startswith(_GONE) and kind not in migration.custom:
        yield refusal(f"Keras 3 has no {kind}.")


PASS = Pass("removed_class", _rewrite)

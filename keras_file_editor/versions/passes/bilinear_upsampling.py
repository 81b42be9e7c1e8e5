"""Standalone Keras 2 upsampled by pixel corners, and Keras 3 does by their centres."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ...analysis.findings import Finding
from ...model.checkpoint import Checkpoint
from ...model.graph import Component, built_in
from ...model.live import LiveModel
from ..interface import Migration, Note, Pass, refusal
from ..pass_tools import built_in_layers, caution, per_axis, replace_with_sequential

_TOO_MANY_DOUBLINGS = 16  # Each adds two layers.


def _is_bilinear(kind: str, options: Mapping[str, Any]) -> bool:
    return kind == "UpSampling2D" and options.get("interpolation") == "bilinear"


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Replace an old bilinear UpSampling2D by layers that compute on the old grid.

    On that grid, doubling is repeating each pixel and averaging it with the next. So a size that is
    a power of two becomes that many doublings, and any other is refused.
    """
    if not migration.source.is_standalone or not _is_bilinear(layer.class_name, layer.settings):
        return
    doublings = [math.log2(size) for size in per_axis(layer.settings["size"], 2)]
    are_powers_of_two = all(n.is_integer() and n < _TOO_MANY_DOUBLINGS for n in doublings)
    if migration.source.is_theano or not are_powers_of_two:
        yield refusal("Bilinear upsampling used another grid in standalone Keras 2.")
        return
    steps = []
    for index in range(int(max(doublings))):
        # An axis that has had all of its doublings stays as it is.
        size = [2 if index < count else 1 for count in doublings]
        name = f"{layer.settings['name']}_{index}"
        layout: dict[str, Any] = {"data_format": layer.settings.get("data_format")}
        mean: dict[str, Any] = layout | {"pool_size": size, "strides": 1, "padding": "same"}
        steps += [
            built_in("UpSampling2D", name=f"{name}_repeat", size=size, **layout),
            built_in("AveragePooling2D", name=f"{name}_mean", **mean),
        ]
    if steps:
        replace_with_sequential(layer, *steps)
        yield Note(
            "Bilinear upsampling went by pixel corners and goes by centres now, so it is "
            "spelled out in layers.",
            "silent",
        )


def _judge(saved: Checkpoint, model: LiveModel) -> Iterator[Finding]:
    if not saved.provenance.is_standalone:
        return
    for path, kind, layer in built_in_layers(model):
        if _is_bilinear(kind, layer.options):
            message = "bilinear upsampling used another grid in standalone Keras 2."
            fix = 'double with UpSampling2D(2), AveragePooling2D(2, 1, "same")'
            yield caution(model, path, message, fix)


PASS = Pass("bilinear_grid", _rewrite, changed_in=(3,), judge=_judge)

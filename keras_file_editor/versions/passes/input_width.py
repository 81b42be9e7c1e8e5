"""Keras 2's `adapt` left a model that starts with a Normalization without an input width.

Keras 3 needs one, and the layer's mean has an entry for each feature.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...model.graph import Component
from ..interface import Migration, Note, Pass


def _rewrite(model: Component, migration: Migration) -> Iterator[Note]:
    """Give an input without a width that of the Normalization which is called on it."""
    for layer in model.layers:
        if layer.class_name != "Normalization" or layer.settings.get("axis") not in (-1, [-1]):
            continue
        stored = [weight.tensor for weight in layer.weights()]
        for source in (value.layer for call in layer.calls for value in call.inputs):
            shape = source.settings.get("batch_shape")
            if source.class_name != "InputLayer" or not shape:
                continue
            lacks_width = shape[1:][-1:] == [None]  # The last axis, unless that is the batch's.
            # The first weight is the mean, with one entry for each feature.
            if lacks_width and stored and stored[0].ndim == 1:
                source.settings["batch_shape"] = [*shape[:-1], stored[0].size]
                model.fields.pop("build_config", None)  # It has the shape without the width.
                yield Note(f"The input has no width, and {layer.name!r} was adapted to one.")


PASS = Pass("input_width", _rewrite, changed_in=(3,))

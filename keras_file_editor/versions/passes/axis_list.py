"""Keras 2 saved a normalization's axis as a list."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.graph import Component
from ...model.provenance import Layout
from ..interface import Migration, Note, Pass, refusal


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Turn BatchNormalization's `axis=[3]` into 3, and refuse one with several axes.

    For another layer with several axes in a legacy file, note that Keras 3 would use only the last
    axis.
    """
    axis = layer.settings.get("axis")
    if not isinstance(axis, list):
        return
    if layer.class_name == "BatchNormalization":
        if len(axis) > 1:
            yield refusal("Keras 3's BatchNormalization takes one axis only.")
        else:
            layer.settings["axis"] = axis[0]
            yield Note("BatchNormalization takes `axis` as a number, not a list.")
    elif len(axis) > 1 and migration.source.layout is Layout.FLAT:
        yield Note(
            f"Keras 3 ignores axis={axis} in a legacy file and uses the last axis.", "silent"
        )


PASS = Pass("axis_list", _rewrite)

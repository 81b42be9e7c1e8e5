"""Keras 2 recorded only a layer's first input shape. A layer in a model is built by its call."""

from __future__ import annotations

from collections.abc import Iterator

from ...model import layer_facts
from ...model.graph import Component
from ..interface import Migration, Note, Pass


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    for member in layer.layers:
        for held in member.walk():
            if held.fields.pop("build_config", None) and held.class_name in layer_facts.ATTENTION:
                yield Note("Keras 2's build shapes for attention do not fit Keras 3.")


PASS = Pass("stale_build_config", _rewrite, changed_in=(3,))

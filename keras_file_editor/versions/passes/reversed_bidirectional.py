"""A Bidirectional whose `layer` goes backwards gets a `backward_layer` that goes forwards."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.graph import Component
from ..interface import Migration, Note, Pass
from ..pass_tools import is_keras_own


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    inner = layer.settings.get("layer")
    if not is_keras_own(layer, migration, "Bidirectional") or layer.settings.get("backward_layer"):
        return
    if isinstance(inner, Component) and inner.settings.get("go_backwards"):
        layer.add_backward_layer()
        yield Note("Keras 3 needs both layers of a Bidirectional whose first one goes backwards.")


PASS = Pass("reversed_bidirectional", _rewrite, changed_in=(3,))

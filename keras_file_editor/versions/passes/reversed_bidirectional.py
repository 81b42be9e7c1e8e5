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


def _for_a_safe_load(layer: Component, migration: Migration) -> Iterator[Note]:
    if layer is migration.model and not migration.is_for_another_reader:
        layer.keep_wrapped_layers_alive()
    yield from ()  # The model stays the same, so there is nothing to say.


PASS = Pass("reversed_bidirectional", _rewrite, changed_in=(3,))
SAFE_LOAD = Pass("reversed_bidirectional", _for_a_safe_load, changed_in=(3,))

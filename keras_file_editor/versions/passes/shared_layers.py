"""A layer that is called both inside a nested model and outside of it.

Keras 3 saves such a model, but cannot load it again. So each model gets a copy of the layer. The
copies predict the same, and would grow apart in training.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from ...model.graph import Component
from ...model.owners import sharing_key
from ..interface import Migration, Note, Pass


def shared_between_models(model: Component) -> list[Component]:
    """The layers that several models share, once for each entry that the config has for them."""
    members = [layer for each in model.walk() for layer in each.layers]
    counts = Counter(map(sharing_key, members))
    return [layer for layer in members if sharing_key(layer) and counts[sharing_key(layer)] > 1]


def may_share_between_models(model: Component) -> bool:
    """A quick test that needs no weights: whether any layer of a model has a sharing number."""
    return any(sharing_key(layer) for each in model.walk() for layer in each.layers)


def note_on_a_copy(name: str | None) -> str:
    return (
        f"Keras cannot load a layer that two models share, so each gets a copy of {name!r}. They "
        "predict the same, but will grow apart in training."
    )


def _copied_when_saved(model: Component) -> list[Component]:
    """The shared layers of which a legacy file already holds a copy for each model.

    Keras numbers a layer when it meets it again, so a number that no other entry has points back to
    an earlier entry with the same class and name.
    """
    members = [layer for each in model.walk() for layer in each.layers if layer.owns_data]
    unnumbered = {(layer.class_name, layer.name) for layer in members if not sharing_key(layer)}
    numbered = (layer for layer in members if sharing_key(layer))
    return [layer for layer in numbered if (layer.class_name, layer.name) in unnumbered]


def _rewrite(model: Component, migration: Migration) -> Iterator[Note]:
    if model is not migration.model or migration.is_for_users_model:
        return
    for layer in [*shared_between_models(model), *_copied_when_saved(model)]:
        layer.stop_sharing()
        if layer.owns_data:
            yield Note(note_on_a_copy(layer.name), "left out")


PASS = Pass("shared_layers", _rewrite)

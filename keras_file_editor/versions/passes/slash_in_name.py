"""Keras 3 does not allow `/` in a name."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.graph import Component, rename_layer
from ..interface import Migration, Note, Pass


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Replace `/` by `_` in the name of a component and of its layers, keeping those distinct."""
    taken = {member.name for member in layer.layers}
    slashed_members = [member for member in layer.layers if "/" in (member.name or "")]
    for member in slashed_members:
        name = (member.name or "").replace("/", "_")
        while name in taken:
            name += "_"
        taken.add(name)
        rename_layer(layer, member, name)
    if has_slash := "/" in (layer.name or ""):
        layer.rename((layer.name or "").replace("/", "_"))
    if slashed_members or has_slash:
        yield Note("Keras 3 does not allow `/` in a layer's name; it becomes `_`.")


PASS = Pass("slash_in_name", _rewrite)

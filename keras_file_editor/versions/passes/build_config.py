"""Keras 2 recorded only a layer's first input shape. A layer in a model is built by its call."""

from __future__ import annotations

from collections.abc import Iterator

from ...model import layer_facts
from ...model.graph import Call, Component
from ..interface import Migration, Note, Pass


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Remove the `build_config` of a model's layers, and of all that is inside them."""
    for member in layer.layers:
        for part in member.walk():
            if part.fields.pop("build_config", None) and part.class_name in layer_facts.ATTENTION:
                yield Note("Keras 2's build shapes for attention do not fit Keras 3.")


def _reverse(layer: Component, migration: Migration) -> Iterator[Note]:
    """For Keras 2, write the shapes of an attention layer's inputs into its settings.

    Keras 2 builds the layer from `query_shape`, `value_shape` and `key_shape`.
    """
    if layer.class_name == "MultiHeadAttention" and migration.reader.is_before(3):
        call = layer.calls[0] if layer.calls else Call([])
        tensors = dict(zip(("query", "value", "key"), call.args)) | call.kwargs
        for role in "query", "value", "key":
            tensor = tensors.get(role) or tensors.get("value")  # The key defaults to the value.
            shape = migration.rewriter.describe(tensor)["shape"] if tensor else None
            layer.settings[f"{role}_shape"] = shape
    return iter(())


PASS = Pass("stale_build_config", _rewrite, changed_in=(3,), reverse=_reverse)

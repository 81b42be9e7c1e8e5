"""The lookup layers that encode otherwise in Keras 3, or keep their vocabulary elsewhere."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...base.blob import blob_bytes
from ...model import layer_facts
from ...model.graph import Component, Value, built_in
from ...ops.saved_calls import python_value
from ..interface import Migration, Note, Pass
from ..pass_tools import cast_to_float


def _after_encoding(layer: Component) -> list[Component]:
    """The layers to put behind a multi-hot or counting lookup, so that it gives what it used to.

    The list is empty for any other layer.
    """
    mode = layer.settings.get("output_mode", "int")
    if layer.class_name not in layer_facts.LOOKUPS or mode == "int":
        return []
    # Keras 3 declares floats here, and gives integers in every mode but `tf_idf`.
    added = [] if "idf" in mode else [cast_to_float()]
    input_shapes = (call.inputs[0].layer.settings.get("batch_shape") for call in layer.calls)
    if layer.class_name == "TextVectorization" and any(
        len(shape or ()) != 1 for shape in input_shapes
    ):
        # The texts may be a column, of the shape (batch, 1). It then declares one axis too many.
        added.append(built_in("Flatten"))
    return added


def _with_old_encoding(model: Component, migration: Migration) -> Iterator[Note]:
    """Add the layers of `_after_encoding` behind each lookup of a model that needs them."""

    def extended(layer: Component, number: int) -> Value | None:
        assert model.graph
        added_layers = _after_encoding(layer)
        if not added_layers:
            return None
        output = Value(layer, number)
        for added in added_layers:
            name = f"{layer.name}_{added.class_name.lower()}"
            output = migration.rewriter.add_call(model.graph, name, added, output)
        return output

    if any(map(_after_encoding, model.layers)):
        migration.rewriter.replace_calls(model, extended)
        yield Note("A lookup that encodes its tokens gives another dtype and shape now.", "silent")


def _vocabulary_in_config(layer: Component, migration: Migration) -> Iterator[Note]:
    """Move a lookup's vocabulary and idf weights into its settings: a legacy file has no assets."""
    objects, layer.objects = list(layer.objects.values()), {}
    for blob in (blob for owned in objects for blob in owned.assets.values()):
        words = blob_bytes(blob).decode(layer.settings.get("encoding") or "utf-8").split("\n")
        if layer.class_name == "IntegerLookup":
            layer.settings["vocabulary"] = [int(word) for word in words if word]
        else:
            layer.settings["vocabulary"] = words
    # The idf weights are the only weights that a lookup has.
    for weight in (weight for owned in objects for weight in owned.weights.values()):
        layer.settings["idf_weights"] = np.asarray(weight.tensor).tolist()
    # Keras 2 takes several n-gram sizes only as a tuple, which it marks in this way.
    if isinstance(ngrams := python_value(layer.settings.get("ngrams")), list):
        layer.settings["ngrams"] = {"class_name": "__tuple__", "items": ngrams}
    layer.settings.pop("vocabulary_size", None)
    yield Note("A lookup layer has its vocabulary in the config.")


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    if layer.class_name not in migration.custom:
        yield from _with_old_encoding(layer, migration)


def _reverse(layer: Component, migration: Migration) -> Iterator[Note]:
    if layer.class_name in layer_facts.LOOKUPS and migration.reader.is_before(3):
        yield from _vocabulary_in_config(layer, migration)


PASS = Pass("changed_lookups", _rewrite, changed_in=(3,), reverse=_reverse)

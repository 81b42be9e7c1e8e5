"""Layer names that a reader would reject, or would confuse with each other."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from ...base import names
from ...model.graph import Component, name_in_graph
from ...model.placement import placed_layers
from ...versions.interface import Migration, Note, Pass


def _rename(layer: Component, wanted: str, taken: set[str]) -> None:
    candidates = (names.numbered(wanted, count) for count in itertools.count())
    layer.rename(next(name for name in candidates if name not in taken))


def _for_keras_3(model: Component) -> Iterator[Note]:
    """Rename each layer whose name an operation might give itself, such as `add_1`.

    An operation that takes no name gives itself one when it is loaded.
    """
    nameless_operations = [layer for layer in model.layers if "name" not in layer.settings]
    automatic_stems = {names.class_key(layer.class_name) for layer in nameless_operations}
    taken = set(map(name_in_graph, model.layers))
    for layer in model.layers:
        if "name" not in layer.settings:
            continue
        stem, _ = names.split_counter(str(layer.name))
        if stem in automatic_stems:
            _rename(layer, f"{layer.name}_layer", taken)
            taken.add(str(layer.name))
            yield Note("A layer has the name that an operation would give itself.")


def _for_keras_2(model: Component) -> Iterator[Note]:
    """Rename each layer whose name is no valid scope in TensorFlow, or that an earlier layer has.

    In Keras 2 a name becomes a scope, and a weight is known by its layer's name alone.
    """
    in_graphs = [model, *(layer for each in model.walk() for layer in each.layers)]
    # These include what wrappers hold. An LSTM stands in for its cell, which no config lists.
    inner = [placed.layer.implied_by or placed.layer for placed in placed_layers(model).values()]
    reserved, seen = {str(layer.name) for layer in inner}, set()
    for layer in dict.fromkeys([*in_graphs, *inner]):
        valid = re.sub(r"[^A-Za-z0-9_.-]", "_", layer.name or names.class_key(layer.class_name))
        valid = valid if valid[0].isalnum() else f"layer{valid}"
        # Only a layer of a graph needs a name of its own. One inside a wrapper may repeat a name.
        if valid != layer.name or (valid in seen and layer in in_graphs):
            _rename(layer, valid, reserved)
            reserved.add(str(layer.name))
            yield Note("A layer's name is changed to one that the reader takes.")
        seen.add(layer.name)


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    if not migration.reader.is_before(3):
        yield from _for_keras_3(layer)
    elif layer is migration.model:
        yield from _for_keras_2(layer)


PASS = Pass("reader_names", _rewrite)

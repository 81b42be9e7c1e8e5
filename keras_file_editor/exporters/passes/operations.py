"""`keras.ops` in a graph. A reader gets simpler operations, built-in layers or TensorFlow's.

This is the way back from `functions.py`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...model.graph import Component, Value, name_in_graph
from ...model.provenance import Reader
from ...ops.saved_calls import SavedCall, as_json
from ...ops.sizes import UnsupportedError
from ...versions import readers
from ...versions.interface import Migration, Note, Pass, inexpressible
from ..keras_ops import as_layers, as_tensorflow, spelled_out

_ROUNDS = 4  # A formula may use an operation that has a formula of its own.


def _replace(
    model: Component, migration: Migration, translate: Callable[[SavedCall], Any]
) -> list[Note]:
    """Replace each call of an operation by what `translate` gives for it, unless that is None.

    Returns a refusal for each call that `translate` cannot take.
    """
    notes, graph = [], model.graph
    if graph is None:
        return []

    def make(layer: Component, number: int) -> Any:
        if not layer.is_operation:
            return None
        try:
            return translate(SavedCall(migration.rewriter, graph, layer, number))
        except UnsupportedError as error:
            what = f"{layer.class_name} {error.reason}".strip()
            why = f"Its operation {name_in_graph(layer)!r} is a {what}"
            notes.append(inexpressible(f"{why}, which {migration.reader} cannot compute."))
            return None

    # Have the rewriter remember every shape now. Keras can say nothing of a tensor once Keras 2's
    # own layers make it.
    for layer in filter(lambda layer: layer.is_operation, graph.layers):
        for number, call in enumerate(layer.calls):
            for value in Value(layer, number), *call.inputs:
                migration.rewriter.describe(value)
    migration.rewriter.replace_calls(model, make)
    return notes


def _reader_has(reader: Reader, call: SavedCall) -> bool:
    """Whether the reader can compute this operation, as it is or as one of its own layers."""
    if not reader.is_before(3):  # Only a class that the reader has is recorded with arguments.
        return readers.arguments_of(reader, call.output.layer) is not None
    if call.kind == "Gelu":  # TensorFlow.js has only the exact one.
        return not (reader.is_javascript and call.options["approximate"])
    table = as_layers.OPERATIONS if reader.is_javascript else as_tensorflow.OPERATIONS
    # Both tables have Elu, but only with its default `alpha`.
    return call.kind in table and call.options.get("alpha", 1) == 1


def _formula(call: SavedCall, reader: Reader) -> Callable[[Any], Any] | None:
    """What the call computes, if the reader needs that in other operations."""
    takes_one_index = reader.is_before(3, 3) and not reader.is_before(3)
    if call.kind == "GetItem" and takes_one_index:
        index = call.args[1]
        if isinstance(index, list):  # Several indices, as in `x[:, 0]`.
            return lambda x: spelled_out.axis_by_axis(x, index)
    formula = spelled_out.formulas().get(call.kind)
    if formula is None or _reader_has(reader, call):
        return None
    return lambda x: formula(x, call.options)


def _spell_out(model: Component, migration: Migration) -> Iterator[Note]:
    """Replace the operations that the reader lacks by formulas in simpler ones."""
    changed: list[str] = []

    def translate(call: SavedCall) -> Any:
        formula = _formula(call, migration.reader)
        if formula is None:
            return None
        changed.append(call.kind)
        return call.rewriter.call(call.graph, call.name, formula, call.args[0])

    for _ in range(_ROUNDS):
        count = len(changed)
        yield from _replace(model, migration, translate)
        if len(changed) == count:
            break
    if changed:
        yield Note(f"{', '.join(sorted({*changed}))} are spelled out in simpler operations.")


def _fold_rescalings(model: Component, migration: Migration) -> None:
    """Merge a Rescaling that only adds into the one before it, if that only multiplies.

    `x / 127.5 - 1` becomes one layer, and not two. The user's own Rescaling layers stay as they
    are.
    """
    graph = model.graph
    assert graph
    uses = Counter(source for layer in graph.layers for source in graph.producers(layer))
    uses.update(value.layer for value in graph.output_values)

    def is_added_rescaling(layer: Component) -> bool:
        """Whether a pass added it: `saved_classes` has the layers that were in the file."""
        return layer.class_name == "Rescaling" and layer not in migration.saved_classes

    def make(layer: Component, number: int) -> Value | None:
        if not is_added_rescaling(layer):
            return None
        (source,) = layer.calls[number].inputs
        first, second = source.layer.settings, layer.settings
        if not is_added_rescaling(source.layer) or uses[source.layer] > 1:
            return None
        if (
            second["scale"] != 1
            or first["offset"] != 0
            or first.get("dtype") != second.get("dtype")
        ):
            return None  # Folding anything else would round in another way.
        first["offset"] = as_json(np.asarray(second["offset"]))
        uses[source.layer] = uses[layer]  # It takes over the readers of the merged layer.
        return source

    migration.rewriter.replace_calls(model, make)


def _as_layers(model: Component, migration: Migration) -> Iterator[Note]:
    """Turn operations into built-in layers: all of them for TensorFlow.js, and arithmetic with
    constants for Keras 2.
    """

    def translate(call: SavedCall) -> Value | None:
        if not migration.reader.is_javascript:
            return as_layers.rescaling(call) if as_layers.is_rescaling(call) else None
        if call.kind not in as_layers.OPERATIONS:
            raise UnsupportedError("")
        return as_layers.OPERATIONS[call.kind](call)

    if migration.reader.is_before(3) and any(layer.is_operation for layer in model.layers):
        yield from _replace(model, migration, translate)
        _fold_rescalings(model, migration)
        yield Note("Built-in layers take the place of operations.")


def _as_tensorflow(model: Component, migration: Migration) -> Iterator[Note]:
    """Turn the remaining operations into Keras 2's TensorFlow op layers."""

    def translate(call: SavedCall) -> Any:
        if call.kind not in as_tensorflow.OPERATIONS:
            raise UnsupportedError("")
        return as_tensorflow.OPERATIONS[call.kind](call)

    if migration.reader.is_before(3) and any(layer.is_operation for layer in model.layers):
        yield from _replace(model, migration, translate)
        yield Note("TensorFlow op layers take the place of operations.")


SPELLED_OUT = Pass("spelled_out_operations", _spell_out)
AS_LAYERS = Pass("operations_as_layers", _as_layers)
AS_TENSORFLOW = Pass("operations_as_tensorflow", _as_tensorflow)

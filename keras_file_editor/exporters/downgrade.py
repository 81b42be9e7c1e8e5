"""Taking a model on to another reader: the passes, run the other way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ..model.checkpoint import Checkpoint
from ..model.graph import Component
from ..model.owners import sharing_key
from ..model.placement import placed_layers
from ..model.provenance import Reader
from ..runtime.keras_internals import without_tensorflow
from ..runtime.screening import UnbuildableError
from ..versions.interface import Change, Migration
from ..versions.migrate import migrate, run
from ..versions.pass_order import PASSES
from ..versions.passes import (
    application_layers,
    build_config,
    changed_lookups,
    discretization,
    dtype_policy,
    graph_nodes,
    hard_sigmoid,
    masks,
    normalizations,
    removed_arguments,
    removed_classes,
    renamed_arguments,
    renamed_classes,
    resizing,
    sequential_input,
    shared_layers,
)
from .passes import (
    activations,
    call_order,
    javascript_layers,
    operations,
    reader_limits,
    reader_names,
)

# Masks are written once, straight from the writer's to the reader's.
_UP = tuple(each for each in PASSES if each not in (masks.PASS, shared_layers.PASS))
_DOWN = (
    removed_classes.CUSTOM_CLASS,
    sequential_input.SEQUENTIAL_INPUT.backwards(),
    application_layers.PASS.backwards(),
    removed_classes.PASS.backwards(),
    activations.PASS,
    reader_limits.PASS,
    normalizations.PASS.backwards(),
    discretization.PASS.backwards(),
    changed_lookups.PASS.backwards(),
    resizing.RANDOM_CROP.backwards(),
    resizing.PASS.backwards(),
    operations.SPELLED_OUT,
    javascript_layers.PASS,
    hard_sigmoid.PASS.backwards(),
    operations.AS_LAYERS,
    javascript_layers.DISTINCT_INPUTS,
    masks.PASS,
    operations.SPELLED_OUT,  # Again, for those that make the masks.
    call_order.PASS,
    # Up to here the installed Keras could load the model, and so can be asked for shapes.
    build_config.PASS.backwards(),
    operations.AS_TENSORFLOW,
    graph_nodes.CALL_ARGUMENTS.backwards(),
    dtype_policy.PASS.backwards(),
    renamed_arguments.PASS.backwards(),
    removed_arguments.PASS.backwards(),
    reader_names.PASS,
    graph_nodes.NESTED_MODEL_INDEX.backwards(),
    graph_nodes.LIST_FORM_NODES.backwards(),
    graph_nodes.SINGLE_OUTPUT.backwards(),
    renamed_classes.PASS.backwards(),
)


def _note_shared_layers(migration: Migration) -> None:
    """Note each layer with weights that several models or wrappers share, as each gets a copy.

    A wrapper, for one, gets its own copy of a layer that is also used outside of it.
    """
    layers = [placed.layer for placed in placed_layers(migration.model).values()]
    counts = Counter(map(sharing_key, layers))
    for layer in layers:
        if sharing_key(layer) and counts[sharing_key(layer)] > 1 and layer.owns_data:
            message = "the sharing of layers between nested models, which get a copy each"
            migration.changes.append(Change("shared_layers", layer.name, message, "left out"))


def _put_in_readers_order(model: Component) -> None:
    """List each model's layers as Keras does once it has loaded them, added layers included."""
    for component in model.walk():
        graph = component.graph
        if graph and graph.is_sequential:
            called = [layer for layer, _ in graph.calls_in_order()]
            input_layer = graph.input_values[0].layer
            graph.layers = [input_layer, *called]
        elif graph:
            graph.layers = graph.layers_as_keras_lists_them()


def _keep_inner_layers_training(model: Component) -> None:
    """Unfreeze each frozen holder of a layer that trains, or Keras 2 would freeze that one too."""
    for holder in model.walk():
        is_frozen = holder.settings.get("trainable") is False
        if is_frozen and any(c.settings.get("trainable") and c.owns_data for c in holder.walk()):
            holder.settings["trainable"] = True


@without_tensorflow()  # If a layer needs it, the check of the file has imported it.
def downgrade(saved: Checkpoint, custom: Mapping[str, Any], reader: Reader) -> Migration:
    """The saved model, with its weights, as the reader needs it, unless it `has_refused`."""
    migration = migrate(saved, custom, reader=reader, passes=_UP)
    migration.model.fields.pop("compile_config", None)
    _note_shared_layers(migration)
    for down_pass in _DOWN:
        if migration.has_refused:
            return migration
        try:
            run((down_pass,), migration)
        except UnbuildableError as error:
            migration.changes.append(Change(down_pass.name, None, error.reason, "refused"))
    _put_in_readers_order(migration.model)
    _keep_inner_layers_training(migration.model)
    return migration

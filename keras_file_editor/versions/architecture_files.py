"""A Keras 2 weights file and the architecture file that was saved with it are one whole model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..model.checkpoint import Checkpoint, Node
from ..model.export import GraphObject
from ..model.graph import Component
from ..model.placement import annotate
from ..model.provenance import Layout


def _as_keras_2_lists_them(model: Component, count: int) -> list[Component]:
    """The model's layers, as a Keras 2 weights file with `count` layers lists them.

    A Sequential's InputLayer is in its config, but not always in that list.
    """
    is_sequential = model.graph is not None and model.graph.is_sequential
    file_omits_input_layer = is_sequential and len(model.layers) > count
    return model.layers[1:] if file_omits_input_layer else model.layers


def _variable_names(objects: Sequence[GraphObject], start: int) -> Iterator[str]:
    """The names of all variables at or below an object of a TensorFlow checkpoint."""
    seen, pending = set(), [start]
    while pending:
        if (index := pending.pop()) not in seen:
            seen.add(index)
            yield from objects[index].values.values()
            pending += objects[index].children.values()


def _name_layers(objects: list[GraphObject], index: int, model: Component) -> bool:
    """Write the names of the model's layers into `objects`, a TensorFlow checkpoint's graph.

    `index` is the object that stands for the model. Returns False if the checkpoint's layers are
    not the model's.
    """
    children = objects[index].children
    # Keras 2 stores a model's layers in order, under the keys `layer-0`, `layer-1` and so on.
    saved_layers = [child for key, child in children.items() if key.startswith("layer-")]
    layers = _as_keras_2_lists_them(model, len(saved_layers))
    if len(saved_layers) != len(layers):
        return False
    for child, layer in zip(saved_layers, layers):
        objects[child] = objects[child]._replace(name=layer.name)
        if layer.graph:
            if not _name_layers(objects, child, layer):
                return False
        elif not _variables_belong_to(layer, _variable_names(objects, child)):
            return False
    return True


def _variables_belong_to(layer: Component, variable_names: Iterator[str]) -> bool:
    """Whether each name with a scope, such as `dense/kernel`, mentions the layer or a sublayer."""
    scopes = [f"/{part.name}/" for part in layer.walk()]
    for name in variable_names:
        if "/" in name and not any(scope in f"/{name}" for scope in scopes):
            return False
    return True


def whole_model(weights: Checkpoint, architecture: Checkpoint) -> Checkpoint | None:
    """Join a weights file and a Keras 1 or 2 architecture file into one checkpoint.

    Returns None if the weights already have a config, or if anything shows that they come from
    another model.
    """
    model, of_weights, of_config = (
        architecture.architecture,
        weights.provenance,
        architecture.provenance,
    )
    if weights.config or model is None or not of_config.is_before(3):
        return None
    provenance = replace(
        of_config, layout=of_weights.layout, hides_bfloat16=of_weights.hides_bfloat16
    )
    whole = replace(
        weights, config=architecture.config, config_source="user", provenance=provenance
    )
    if of_weights.layout is Layout.FLAT:
        saved = [node.name for node in (weights.root.get("layers") or Node()).children.values()]
        listed = [layer.name for layer in _as_keras_2_lists_them(model, len(saved))]
        is_same_writer = (
            of_weights.version == of_config.version and of_weights.backend == of_config.backend
        )
        return whole if is_same_writer and saved == listed else None
    if of_weights.layout is Layout.TENSORFLOW:
        objects = list(weights.export.objects)
        # Object 0, the root of the graph, is the model.
        if not objects or not _name_layers(objects, 0, model):
            return None
        return replace(whole, export=replace(weights.export, objects=objects))
    # Keras has written `.weights.h5` since 2.12, and with no sign of its version up to 3.5. Later
    # ones store layer names. So a file without names may well come from the config's Keras 2.
    if (
        not of_weights.stores_names
        and not of_weights.is_at_least(3)
        and of_config.is_at_least(2, 12)
    ):
        return whole.with_root(annotate(weights.root, model))
    return None

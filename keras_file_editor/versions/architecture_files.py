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
    """A Sequential's InputLayer is in its config, but not always among its layers."""
    is_sequential = model.graph is not None and model.graph.is_sequential
    return model.layers[1:] if is_sequential and len(model.layers) > count else model.layers


def _variable_names(objects: Sequence[GraphObject], start: int) -> Iterator[str]:
    """The names of all variables at or below an object of a TensorFlow checkpoint."""
    seen, pending = set(), [start]
    while pending:
        if (index := pending.pop()) not in seen:
            seen.add(index)
            yield from objects[index].values.values()
            pending += objects[index].children.values()


def _name_layers(objects: list[GraphObject], index: int, model: Component) -> bool:
    """Give a TensorFlow checkpoint's layers the model's names. False if they are other layers."""
    held = [child for key, child in objects[index].children.items() if key.startswith("layer-")]
    layers = _as_keras_2_lists_them(model, len(held))
    if len(held) != len(layers):
        return False
    for child, layer in zip(held, layers):
        objects[child] = objects[child]._replace(name=layer.name)
        if layer.graph:
            if not _name_layers(objects, child, layer):
                return False
            continue
        scoped = (name for name in _variable_names(objects, child) if "/" in name)
        known = [f"/{each.name}/" for each in layer.walk()]
        if not all(any(scope in f"/{name}" for scope in known) for name in scoped):
            return False
    return True


def whole_model(weights: Checkpoint, architecture: Checkpoint) -> Checkpoint | None:
    """The weights with that config, if nothing says that they come from another model."""
    model, ours, theirs = architecture.architecture, weights.provenance, architecture.provenance
    if weights.config or model is None or not theirs.is_before(3):
        return None
    provenance = replace(theirs, layout=ours.layout, hides_bfloat16=ours.hides_bfloat16)
    whole = replace(
        weights, config=architecture.config, config_source="user", provenance=provenance
    )
    if ours.layout is Layout.FLAT:
        saved = [node.name for node in (weights.root.get("layers") or Node()).children.values()]
        listed = [layer.name for layer in _as_keras_2_lists_them(model, len(saved))]
        is_same_writer = (ours.version, ours.backend) == (theirs.version, theirs.backend)
        return whole if is_same_writer and saved == listed else None
    if ours.layout is Layout.TENSORFLOW:
        objects = list(weights.export.objects)
        if not objects or not _name_layers(objects, 0, model):
            return None
        return replace(whole, export=replace(weights.export, objects=objects))
    # Keras has written `.weights.h5` since 2.12, and with no sign of its version up to 3.5.
    if not ours.stores_names and not ours.is_at_least(3) and theirs.is_at_least(2, 12):
        return whole.with_root(annotate(weights.root, model))
    return None

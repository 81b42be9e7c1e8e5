"""What several passes do alike."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..analysis.findings import Finding
from ..model import layer_facts
from ..model.graph import Component, Graph, built_in
from ..model.live import LiveLayer, LiveModel, live
from .interface import Migration


def per_axis(value: Any, rank: int) -> list[int]:
    """A window's size or stride, which a config may give as one number for all axes."""
    return list(value) if isinstance(value, list | tuple) else [value] * rank


def cast_to_float(**settings: Any) -> Component:
    """A layer that casts to float: a Rescaling by one, which every Keras has."""
    return built_in("Rescaling", scale=1.0, offset=0.0, **settings)


def replace_with_sequential(layer: Component, *layers: Component) -> None:
    """Put a Sequential of `layers` in the layer's place, under its name.

    The layer's weights move to the one of `layers` whose class has weights.
    """
    for member in layers:
        if member.class_name in layer_facts.WITH_WEIGHTS:
            member.objects, layer.objects = layer.objects, {}
    sequence = built_in("Sequential", "keras", name=layer.name)
    sequence.graph = Graph.sequential(list(layers))
    layer.replace_with(sequence)


def built_in_layers(model: LiveModel) -> Iterator[tuple[str, str, LiveLayer]]:
    """(path, built-in class, layer) for each of the model's layers that is of a built-in class.

    A recurrent layer is given as its cell.
    """
    for path, node in model.root.walk():
        if (base := live(node).base) and "cell" not in node.children:
            yield path, base, live(node)


def caution(model: LiveModel, path: str, message: str, fix: str) -> Finding:
    """A warning about a change that editing the weights cannot fix."""
    place = path.removesuffix("/cell")
    return Finding("unchecked", place, message, fix, model.root[place].name)


def is_keras_own(layer: Component, migration: Migration, *class_names: str) -> bool:
    """Whether the layer is of one of these classes, and the user has supplied no namesake."""
    is_a_namesake = layer.is_operation or layer.class_name in migration.custom
    return layer.class_name in class_names and not is_a_namesake

"""The private layers of `keras.applications`, known by their class, name and arguments."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.graph import Component
from ..interface import Migration, Note, Pass

_APPLICATION_LAYERS: dict[str, tuple[str, str, set[str]]] = {
    "LayerScale": ("convnext", "convnext_", {"init_values", "projection_dim"}),
    "StochasticDepth": ("convnext", "convnext_", {"drop_path_rate"}),
    "CustomScaleLayer": ("inception_resnet_v2", "custom_scale_layer", {"scale"}),
}


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    kind = layer.class_name.removeprefix("Custom>")
    module, in_name, arguments = _APPLICATION_LAYERS.get(kind, ("", "", set()))
    is_same = layer.settings.keys() - {"name", "trainable", "dtype"} == arguments
    if (
        module
        and is_same
        and in_name in layer.settings.get("name", "")
        and kind not in migration.custom
    ):
        layer.class_name = kind
        layer.fields.update(module=f"keras.src.applications.{module}", registered_name=kind)
        yield Note(f"{kind} is private to keras.applications, and must be named with its module.")


PASS = Pass("application_layer", _rewrite)

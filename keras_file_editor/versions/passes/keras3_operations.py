"""A Keras 3 `.h5` names Keras's own operations without a module, and then cannot find them."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.graph import Component
from ...runtime import built_ins
from ..interface import Migration, Note, Pass

_MODULES = ("numpy", "core", "nn", "math", "image", "linalg")


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Find the module of each operation in a model, by its class name."""
    if not migration.source.is_at_least(3):
        return
    for member in layer.layers:
        # `Add` may be the layer or the operation, and only a layer says whether it trains.
        is_layer = (
            "trainable" in member.settings or member.class_name == "InputLayer" or member.graph
        )
        if is_layer or member.fields.get("module") or member.class_name in migration.custom:
            continue
        for module in (f"keras.src.ops.{name}" for name in _MODULES):
            if built_ins.arguments(member.class_name, module) is not None:
                member.fields.update(module=module, registered_name=member.class_name)
                yield Note("A legacy file names Keras's operations without their module.")
                break


PASS = Pass("keras3_operations", _rewrite)

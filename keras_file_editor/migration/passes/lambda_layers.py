"""A `Lambda` that holds bytecode cannot be loaded safely."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.graph import Component
from ..interface import Migration, Note, Pass, refusal


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    if layer.class_name != "Lambda":
        return
    function = layer.settings.get("function")
    is_named = isinstance(function, Component) or (
        isinstance(function, dict) and function.get("class_name") != "__lambda__"
    )
    if not is_named and not (isinstance(function, str) and function in migration.custom):
        yield refusal(
            "It is a Lambda saved as Python bytecode or by a bare name, and code from a "
            "file is never run."
        )
    elif migration.crosses(layer, 3):
        for key in ("function_type", "module", "output_shape_type", "output_shape_module"):
            layer.settings.pop(key, None)


PASS = Pass("bytecode", _rewrite)

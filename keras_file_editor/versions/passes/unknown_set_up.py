"""An initializer, regularizer or constraint of the user's own that has not been supplied.

It cannot change what the saved weights predict, so it is left out.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...model.config import write_nested
from ...model.graph import Component
from ...runtime import built_ins
from ...runtime.screening import supplied_objects, unknown_names
from ..interface import Migration, Note, Pass
from .own_classes import why_it_is_the_authors

_KINDS = ("initializer", "regularizer", "constraint")
_GONE = ("RadialConstraint",)  # Keras 2 had these.


def _unknown_name(value: Any, kind: str, migration: Migration) -> str | None:
    """The name of an initializer, regularizer or constraint that neither Keras nor the user has.

    Returns None for one that is known.
    """
    if isinstance(value, Component) and value.is_built_in:
        is_gone = value.class_name in _GONE and value.class_name not in migration.custom
        return value.class_name if is_gone or why_it_is_the_authors(value, migration) else None
    if isinstance(value, str):  # Keras 2 saved a function by its name alone.
        is_known = built_ins.is_built_in_name(f"{kind}s", value)
        return None if is_known or value in supplied_objects(migration.custom) else value
    if isinstance(value, dict) and value.get("class_name") == "__lambda__":
        return "lambda"
    if isinstance(value, Component) and value.class_name == "__lambda__":
        return "lambda"
    return next(iter(unknown_names(write_nested(value), migration.custom)), None)


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    if not layer.is_built_in:  # A class of the user's may need the argument.
        return
    for key, value in list(layer.settings.items()):
        kind = key.rpartition("_")[2]  # `initializer` for `kernel_initializer`.
        if kind in _KINDS and value and (name := _unknown_name(value, kind, migration)):
            del layer.settings[key]
            yield Note(
                f"The {kind} {name!r} is not here, so it is left out. Predictions are the same; "
                "to keep it for training, give it in `custom_objects`.",
                "left out",
            )


PASS = Pass("unknown_set_up", _rewrite)

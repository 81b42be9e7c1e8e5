"""Refusing a config that names an unknown class, or that would make Keras run code."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..base.errors import KerasFileError
from . import safe_config
from .keras_internals import import_keras, private


class UnbuildableError(KerasFileError):
    """`cause` is `class` or `code` if the config needs something from outside, else `config`."""

    def __init__(self, message: str, cause: str = "config", layer: str | None = None) -> None:
        super().__init__(message)
        self.cause, self.layer = cause, layer


def unknown_names_error(layers_by_name: Mapping[str, str | None]) -> UnbuildableError:
    """`layers_by_name` gives a layer that uses each unknown class or function, if one is known."""
    listed = [
        f"{name!r} (layer {layer!r})" if layer else repr(name)
        for name, layer in layers_by_name.items()
    ]
    them = "them" if listed[1:] else "it"
    entries = ", ".join(f"{name!r}: ..." for name in layers_by_name)
    return UnbuildableError(
        f"The config names {', '.join(listed)}, which Keras does not know. Import the module that "
        f"registers {them} (`--import`), pass `custom_objects={{{entries}}}` when opening the "
        "file, or give a reference model.",
        "class",
        next(iter(layers_by_name.values())),
    )


def supplied_objects(custom: Mapping[str, Any]) -> dict[str, Any]:
    """The user's classes and functions by name: those given, registered, or in a scope."""
    get = private("backend.common.global_state.get_global_attribute")
    scoped = get("custom_objects_scope_dict") or {}
    return {**import_keras().saving.get_custom_objects(), **scoped, **custom}


def _objections(config: Any, custom: Mapping[str, Any]) -> list[safe_config.Objection]:
    known = {*supplied_objects(custom)}
    known |= {name.rpartition(">")[2] for name in known}
    return list(safe_config.objections(config, known))


def unknown_names(config: Any, custom: Mapping[str, Any]) -> dict[str, str | None]:
    """{a class or function that neither Keras nor the user has: the first layer that uses it}"""
    found: dict[str, str | None] = {}
    for objection in _objections(config, custom):
        if objection.cause == "class":
            found.setdefault(objection.what, objection.layer)
    return found


def require_safe(config: Any, custom: Mapping[str, Any]) -> None:
    """Refuse a config that names an unknown class, or would make Keras run or open anything."""
    if not (objections := _objections(config, custom)):
        return
    cause, layer, what = objections[0]
    if cause == "class":
        raise unknown_names_error(unknown_names(config, custom))
    raise UnbuildableError(
        f"The layer {layer!r} holds {what}, which is never run or opened. Give a reference "
        "model, built from your own code.",
        cause,
        layer,
    )

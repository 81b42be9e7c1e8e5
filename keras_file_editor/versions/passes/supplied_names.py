"""A class or function that the user supplies under a slightly different name than the file has.

`register_keras_serializable` puts a package in front of a name, so a file may say
`Custom>PatchEmbedding` where the user passes `PatchEmbedding`, or the other way round. The file's
name becomes the supplied one, if only one supplied object has that name after the `>`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ...model.graph import Component
from ...runtime import built_ins
from ...runtime.screening import supplied_objects
from ..interface import Migration, Note, Pass


def _supplied_name(saved: Any, supplied: Mapping[str, Any]) -> str | None:
    """The name under which the user supplies what the file calls `saved`.

    Returns None if it is supplied under `saved` itself, or if not exactly one object matches.
    """
    if not isinstance(saved, str) or saved in supplied:
        return None
    bare = saved.rpartition(">")[2]
    matches = {name: supplied[name] for name in supplied if name.rpartition(">")[2] == bare}
    distinct_objects = {id(match) for match in matches.values()}
    # One object may be supplied under several names. Any will do, so take the first.
    return min(matches) if len(distinct_objects) == 1 else None


def _of_class(layer: Component, supplied: Mapping[str, Any]) -> Iterator[Note]:
    """Point a custom layer at the name under which its class is supplied."""
    saved = layer.fields.get("registered_name") or layer.class_name
    if layer.is_built_in or layer.graph or built_ins.module_of(str(saved)):  # It is Keras's own.
        return
    if name := _supplied_name(saved, supplied):
        layer.class_name = name.rpartition(">")[2]
        layer.fields.update(module=layer.fields.get("module"), registered_name=name)
        yield Note(f"The class {saved} is supplied as {name}.")


def _of_functions(layer: Component, supplied: Mapping[str, Any]) -> Iterator[Note]:
    """Point each function among a layer's settings at the name under which it is supplied."""
    for key, value in layer.settings.items():
        is_function = isinstance(value, dict) and value.get("class_name") == "function"
        # Keras 2 saved a registered activation as a string, such as `Custom>mish`.
        is_registered = key.endswith("activation") and isinstance(value, str) and ">" in value
        if is_function and str(value.get("module")).split(".")[0] == "keras":
            continue
        saved = value.get("config") if is_function else value
        if (is_function or is_registered) and (name := _supplied_name(saved, supplied)):
            layer.settings[key] = function_named(name)
            yield Note(f"The function {saved} is supplied as {name}.")


def function_named(name: str) -> dict[str, Any]:
    """How a config names a function of the user's."""
    return {"module": "builtins", "class_name": "function", "config": name, "registered_name": name}


def _rewrite(model: Component, migration: Migration) -> Iterator[Note]:
    if model is not migration.model or not (supplied := supplied_objects(migration.custom)):
        return
    for layer in model.walk():
        yield from _of_class(layer, supplied)
        yield from _of_functions(layer, supplied)


PASS = Pass("supplied_name", _rewrite)

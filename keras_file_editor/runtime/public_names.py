"""The public names by which code reaches Keras's classes, functions and operations."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any, NamedTuple

from ..base import names
from .keras_internals import import_keras

_WITH_FUNCTIONS = ("ops", "ops.image", "ops.linalg", "activations", "losses", "metrics")
_WITH_CLASSES = ("layers", "initializers", "regularizers", "constraints", "quantizers")


def _members(modules: tuple[str, ...]) -> list[tuple[str, Any]]:
    found = []
    for path in modules:
        module = functools.reduce(getattr, path.split("."), import_keras())
        found += [(f"keras.{path}.{key}", v) for key, v in vars(module).items() if key[0] != "_"]
    return found


@functools.cache
def _public_names() -> dict[int, str]:
    """By the `id` of each object. An alias, such as `MaxPool2D`, gives way to the object's
    own name.
    """
    found: dict[int, str] = {}
    members = _members((*_WITH_FUNCTIONS, *_WITH_CLASSES))
    members.sort(key=lambda item: not item[0].endswith(f".{getattr(item[1], '__name__', '')}"))
    for name, member in members:
        found.setdefault(id(member), name)
    return found


def public_name(member: Any) -> str | None:
    return _public_names().get(id(member))


def function_called(module: str, name: str) -> str | None:
    """The public name of a function that a config names with its module."""
    import_keras()
    for holder in (sys.modules.get(module), sys.modules.get(module.replace(".api", "", 1))):
        if module.split(".")[0] == "keras" and hasattr(holder, name):
            return public_name(getattr(holder, name))
    return None


class OperationFunction(NamedTuple):
    name: str
    signature: inspect.Signature


@functools.cache
def function_of_operation(kind: type) -> OperationFunction | None:
    """The function that puts this operation into a graph, such as `keras.ops.mean` for `Mean`."""
    users = [
        function
        for function in vars(sys.modules[kind.__module__]).values()
        if inspect.isfunction(function)
        and kind.__name__ in function.__code__.co_names
        and public_name(function)
    ]
    users.sort(key=lambda function: function.__name__ != names.class_key(kind.__name__))
    if not users:
        return None
    return OperationFunction(str(public_name(users[0])), inspect.signature(users[0]))

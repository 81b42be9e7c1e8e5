"""Reading a layer class's defaults and call arguments from the class itself."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterable
from typing import Any

from ..model.live import ClassSignature
from .keras_internals import import_keras

_READ_IN_TRAINING = {"call", "rate", "stddev", "trainable"}


def _plain_defaults(parameters: Iterable[inspect.Parameter]) -> dict[str, Any]:
    """The defaults that a config could hold, with tuples as the lists that they become there."""
    return {
        each.name: list(each.default) if isinstance(each.default, tuple) else each.default
        for each in parameters
        if isinstance(each.default, str | int | float | tuple | None)
    }


def constructor_defaults(kind: type) -> dict[str, Any]:
    parameters: dict[str, inspect.Parameter] = {}
    for base in reversed(kind.__mro__[:-1]):  # A subclass's default outranks its base's.
        if inspect.isfunction(vars(base).get("__init__")):
            parameters |= inspect.signature(vars(base)["__init__"]).parameters
    return _plain_defaults(parameters.values())


def of_class(kind: type) -> ClassSignature:
    call = getattr(kind, "call", None)
    parameters = list(inspect.signature(call).parameters.values())[1:] if callable(call) else []
    named = [
        each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    return ClassSignature(
        constructor_defaults(kind), tuple(each.name for each in named), _plain_defaults(named)
    )


def _only_passes_training_on(function: Any) -> bool:
    """Whether each `training=` in the function's source is `training=training` or False.

    It must not read a sublayer's training settings either, or go round Keras by `inner.call(...)`.
    """
    code = function.__code__
    if function.__name__ == "call" and not _READ_IN_TRAINING.isdisjoint(code.co_names):
        return False
    if "training" not in str((code.co_consts, code.co_varnames)):
        return True
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):  # It was typed at a prompt, or made by `exec`.
        return False
    for node in ast.walk(tree):
        is_keyword = isinstance(node, ast.keyword) and node.arg == "training"
        if is_keyword and ast.unparse(node.value) not in ("training", "False", "None"):  # type: ignore[attr-defined]
            return False
        if isinstance(node, ast.Constant) and node.value == "training":  # As in `**options`.
            return False
        if isinstance(node, ast.Name) and node.id == "training" and isinstance(node.ctx, ast.Store):
            return False
    return True


@functools.lru_cache(256)
def _of_custom_class(kind: type) -> ClassSignature:
    own_bases = [base for base in kind.__mro__ if not base.__module__.startswith("keras.")]
    methods = [
        inspect.unwrap(method)
        for base in own_bases
        for name, method in vars(base).items()
        if inspect.isfunction(method) and name != "train_step"
    ]
    may_force_training = not all(map(_only_passes_training_on, methods))
    return of_class(kind)._replace(may_force_training=may_force_training)


def of_custom_layers(objects: Iterable[Any]) -> dict[str, ClassSignature]:
    """By class name, for those of a model's objects whose class is not Keras's own."""
    base = import_keras().Layer
    found = {}
    for layer in objects:
        kind: Any = type(layer)
        if isinstance(layer, base) and not kind.__module__.startswith("keras."):
            makes_a_mask = kind.compute_mask is not base.compute_mask
            passes_mask = None if makes_a_mask else layer.supports_masking
            found[kind.__name__] = _of_custom_class(kind)._replace(passes_mask=passes_mask)
    return found

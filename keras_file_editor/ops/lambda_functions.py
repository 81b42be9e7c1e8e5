"""A `Lambda` layer's function, as one that Keras operations can be recorded from."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..analysis.bytecode.expression import Function, function_of
from ..analysis.bytecode.unmarshal import read_code
from ..analysis.inference_settings import compute_dtype
from ..base.errors import KerasFileError
from ..base.names import printable
from ..model.entries import is_entry
from ..model.graph import Component, map_nested
from ..runtime.keras_internals import import_keras
from ..tensors.tensor import as_dtype
from .known import KnownFunctions
from .lambda_evaluation import Evaluation
from .operands import is_tensor
from .sizes import UnsupportedError


def _data(value: Any) -> Any:
    """An argument, a default or a closure's value, from the form that a config has it in."""

    def convert(item: Any) -> Any:
        if isinstance(item, Component):
            raise UnsupportedError(f"it is given a {item.class_name}")
        if is_entry(item) and item["class_name"] == "__tuple__":
            return tuple(_data(item["config"]["value"]))
        if is_entry(item) and item["class_name"] in ("__numpy__", "__tensor__"):
            return np.array(item["config"]["value"], as_dtype(item["config"]["dtype"]))
        return item

    return map_nested(convert, value)


def _saved_function(layer: Component) -> Any:
    """A Lambda's function as it was saved: a name, a reference, or [bytecode, defaults,
    closure].
    """
    function: Any = layer.settings.get("function")
    if isinstance(function, Component) and function.class_name == "__lambda__":
        return function.settings["value"]
    if is_entry(function) and function["class_name"] == "__lambda__":
        held = function["config"]
        return held.get("value") or [held["code"], held["defaults"], held["closure"]]
    return function


def needs_translation(layer: Component, custom: Mapping[str, Any]) -> bool:
    """A Lambda of a function that is registered, or that the user supplies, can stay."""
    function = _saved_function(layer) if layer.class_name == "Lambda" else {}
    if isinstance(function, str) and function in custom:
        return False
    return not isinstance(function, dict) or function.get("class_name") == "__tuple__"


def _uses(function: Function, parameter: str) -> bool:
    names = (node.id for node in ast.walk(function.body) if isinstance(node, ast.Name))
    return parameter in function.parameters[1:] and parameter in names


def uses_its_mask(layer: Component) -> bool:
    """False also for a function that cannot be read, which the translation will refuse."""
    try:
        saved = _data(_saved_function(layer))
        return _uses(function_of(read_code(saved if isinstance(saved, str) else saved[0])), "mask")
    except (KerasFileError, TypeError, IndexError, KeyError):
        return False


class LambdaFunction:
    """Call it on symbolic tensors. `str` gives it as Python, as far as it could be read."""

    def __init__(self, layer: Component, known: KnownFunctions, custom: Mapping[str, Any]) -> None:
        self._layer, self._known, self._custom = layer, known, custom
        self._shown = "a function"
        self.assumed: dict[str, str] = {}

    def __str__(self) -> str:
        return printable(self._shown if len(self._shown) < 400 else f"{self._shown[:397]}...")

    def __call__(self, inputs: Any, keywords: Mapping[str, Any] | None = None) -> Any:
        """Compute the function on symbolic tensors, as the Lambda layer would have called it."""
        settings, keras = self._layer.settings, import_keras()
        saved, arguments = (
            _data(_saved_function(self._layer)),
            _data(settings.get("arguments") or {}),
        )
        # Like any layer, it casts the floats that it is given to its own dtype.
        dtype = compute_dtype(self._layer)
        dtype = dtype if "float" in dtype else "float32"
        inputs = keras.tree.map_structure(
            lambda x: keras.ops.cast(x, dtype) if "float" in x.dtype and x.dtype != dtype else x,
            inputs,
        )
        if isinstance(saved, str) and saved.isidentifier():
            self._shown = f"`{saved}`"
            if not str(settings.get("module")).endswith(
                ("keras.backend", "_backend", "src.backend")
            ):
                raise UnsupportedError(
                    "only its name is saved. Give the function when you open the file, as "
                    f"custom_objects={{{saved!r}: ...}}"
                )
            return self._known.find(f"keras.backend.{saved}")(inputs, **arguments)
        text, defaults, closure = (saved, None, None) if isinstance(saved, str) else saved
        code = read_code(text)
        self._shown = f"a function that uses {', '.join(code.names) or 'only its arguments'}"
        function = function_of(code)
        self._shown = f"`{function}`"
        # Keras gives these two to a function that has such parameters, whatever their defaults.
        if _uses(function, "training"):
            raise UnsupportedError("it computes something else in training")
        if _uses(function, "mask"):
            if (mask := (keywords or {}).get("mask")) is None:
                raise UnsupportedError(
                    "it uses a mask, and no layer before it is known to make one"
                )
            arguments = {**arguments, "mask": mask}
        evaluation = Evaluation(function, self._known, self._custom)
        result = evaluation.call(inputs, arguments, defaults or (), closure or ())
        self.assumed = evaluation.assumed
        if not all(map(is_tensor, keras.tree.flatten(result))):
            raise UnsupportedError("it gives something other than tensors")
        return result

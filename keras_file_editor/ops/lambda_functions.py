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

_LONGEST_SHOWN = 400  # How many characters of a function a message shows.


def _decoded(value: Any) -> Any:
    """An argument, a default or a closure's value, from the form that a config has it in."""

    def convert(item: Any) -> Any:
        if isinstance(item, Component):
            raise UnsupportedError(f"it is given a {item.class_name}")
        if is_entry(item) and item["class_name"] == "__tuple__":
            return tuple(_decoded(item["config"]["value"]))
        if is_entry(item) and item["class_name"] in ("__numpy__", "__tensor__"):
            return np.array(item["config"]["value"], as_dtype(item["config"]["dtype"]))
        return item

    return map_nested(convert, value)


def _saved_function(layer: Component) -> Any:
    """A Lambda's function as saved: a name, a reference, or [bytecode, defaults, closure]."""
    function: Any = layer.settings.get("function")
    if isinstance(function, Component) and function.class_name == "__lambda__":
        return function.settings["value"]
    if is_entry(function) and function["class_name"] == "__lambda__":
        config = function["config"]
        # The three parts are saved as one list, or each under its own key.
        return config.get("value") or [config["code"], config["defaults"], config["closure"]]
    return function


def needs_translation(layer: Component, custom: Mapping[str, Any]) -> bool:
    """Whether the layer is a Lambda that Keras operations have to replace.

    A Lambda of a function that is registered, or that the user supplies, can stay.
    """
    if layer.class_name != "Lambda":
        return False
    function = _saved_function(layer)
    if isinstance(function, str) and function in custom:
        return False
    # A dict names a registered function, unless it is the tuple (bytecode, defaults, closure).
    return not isinstance(function, dict) or function.get("class_name") == "__tuple__"


def _uses(function: Function, parameter: str) -> bool:
    """Whether the function has this parameter after its first one, and reads it."""
    names = (node.id for node in ast.walk(function.body) if isinstance(node, ast.Name))
    return parameter in function.parameters[1:] and parameter in names


def uses_its_mask(layer: Component) -> bool:
    """Whether a Lambda's function reads its `mask` parameter.

    False also for a function that cannot be read, which the translation will refuse.
    """
    try:
        saved = _decoded(_saved_function(layer))
        # It is the bytecode alone, or [bytecode, defaults, closure].
        bytecode = saved if isinstance(saved, str) else saved[0]
        return _uses(function_of(read_code(bytecode)), "mask")
    except (KerasFileError, TypeError, IndexError, KeyError):
        return False


class LambdaFunction:
    """A Lambda's function, which can be called on symbolic tensors.

    After a call, `str` gives it as Python, as far as it could be read.
    """

    def __init__(self, layer: Component, known: KnownFunctions, custom: Mapping[str, Any]) -> None:
        self._layer, self._known, self._custom = layer, known, custom
        self._shown = "a function"
        self.assumed: dict[str, str] = {}

    def __str__(self) -> str:
        if len(self._shown) < _LONGEST_SHOWN:
            return printable(self._shown)
        return printable(self._shown[: _LONGEST_SHOWN - len("...")] + "...")

    def __call__(self, inputs: Any, keywords: Mapping[str, Any] | None = None) -> Any:
        """Compute the function on symbolic tensors, as the Lambda layer would have called it."""
        saved = _decoded(_saved_function(self._layer))
        arguments = _decoded(self._layer.settings.get("arguments") or {})
        inputs = self._with_floats_cast(inputs)
        if isinstance(saved, str) and saved.isidentifier():  # Any other string is bytecode.
            return self._call_by_name(saved, inputs, arguments)
        bytecode, defaults, closure = (saved, None, None) if isinstance(saved, str) else saved
        function = self._read(bytecode)
        # Keras gives these two to a function that has such parameters, whatever their defaults.
        if _uses(function, "training"):
            raise UnsupportedError("it computes something else in training")
        if _uses(function, "mask"):
            mask = (keywords or {}).get("mask")
            if mask is None:
                raise UnsupportedError(
                    "it uses a mask, and no layer before it is known to make one"
                )
            arguments = {**arguments, "mask": mask}
        evaluation = Evaluation(function, self._known, self._custom)
        result = evaluation.call(inputs, arguments, defaults or (), closure or ())
        self.assumed = evaluation.assumed
        if not all(map(is_tensor, import_keras().tree.flatten(result))):
            raise UnsupportedError("it gives something other than tensors")
        return result

    def _with_floats_cast(self, inputs: Any) -> Any:
        """The inputs with their floats cast to the Lambda's own dtype, as any layer casts them."""
        keras, layer_dtype = import_keras(), compute_dtype(self._layer)
        dtype = layer_dtype if "float" in layer_dtype else "float32"

        def cast(x: Any) -> Any:
            return keras.ops.cast(x, dtype) if "float" in x.dtype and x.dtype != dtype else x

        return keras.tree.map_structure(cast, inputs)

    def _call_by_name(self, name: str, inputs: Any, arguments: Mapping[str, Any]) -> Any:
        """Call a function of which only the name is saved. It must be one of `keras.backend`."""
        self._shown = f"`{name}`"
        module = str(self._layer.settings.get("module"))
        if not module.endswith(("keras.backend", "_backend", "src.backend")):
            raise UnsupportedError(
                "only its name is saved. Give the function when you open the file, as "
                f"custom_objects={{{name!r}: ...}}"
            )
        return self._known.find(f"keras.backend.{name}")(inputs, **arguments)

    def _read(self, bytecode: str) -> Function:
        """The function in the saved bytecode. `str` is updated after each step that succeeds."""
        code = read_code(bytecode)
        self._shown = f"a function that uses {', '.join(code.names) or 'only its arguments'}"
        function = function_of(code)
        self._shown = f"`{function}`"
        return function

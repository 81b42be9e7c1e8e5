"""Arguments and activations that have another name."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...model.graph import TF_OP_LAYERS, Component
from ...ops.saved_calls import as_json, python_value
from ...runtime.screening import supplied_objects
from ..interface import Migration, Note, Pass
from .supplied_names import function_named

_RENAMES = {
    "LeakyReLU": ("alpha", "negative_slope"),
    "InputLayer": ("batch_input_shape", "batch_shape"),
}
_TEXT_MODES = {
    "standardize": ("lower_and_strip_punctuation", "lower", "strip_punctuation"),
    "split": ("whitespace", "character"),
}
_ACTIVATION_ALIASES = {
    "softmax_v2": "softmax",
    "swish_f32": "silu",
    "log_softmax_v2": "log_softmax",
}


def _is_built_in_function(value: Any) -> bool:
    """Whether a setting is one of Keras's own functions, saved as a dict with its module."""
    if not isinstance(value, dict) or value.get("class_name") != "function":
        return False
    # `config` is the function's name. A user's function is registered under that name too.
    is_the_users = value.get("registered_name") == value.get("config")
    library = str(value.get("module")).split(".")[0]
    return not is_the_users and library in ("builtins", "keras", "tensorflow")


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Give a layer's arguments and activations today's names, and mark the user's functions."""
    old, new = _RENAMES.get(layer.class_name, ("", ""))
    if old in layer.settings:
        layer.settings[new] = layer.settings.pop(old)
    for key in ("activation", "recurrent_activation"):
        if _is_built_in_function(layer.settings.get(key)) and migration.crosses(layer, 3):
            layer.settings[key] = layer.settings[key]["config"]
        name = layer.settings.get(key)
        if not isinstance(name, str):
            continue
        if name in migration.custom:  # Mark it, so that Keras looks among the custom objects.
            layer.settings[key] = function_named(name)
        elif name in _ACTIVATION_ALIASES:
            layer.settings[key] = _ACTIVATION_ALIASES[name]
            yield Note(f"The activation {name} is {layer.settings[key]} now.")
    yield from _text_functions(layer, migration)


def _text_functions(layer: Component, migration: Migration) -> Iterator[Note]:
    """Mark a TextVectorization's own `standardize` or `split` as a function of the user's.

    Keras 2 saved such a function by its name, like a built-in mode. It is refused unless it is
    supplied.
    """
    if layer.class_name != "TextVectorization":
        return
    for key, modes in _TEXT_MODES.items():
        name = layer.settings.get(key)
        if not isinstance(name, str) or name in modes:
            continue
        layer.settings[key] = function_named(name)
        if name not in supplied_objects(migration.custom):
            yield Note(
                f"Its `{key}` is the function {name!r}, and the file has only that name. Give it "
                f"when you open the file, as custom_objects={{{name!r}: ...}}, or with `--import`.",
                "refused",
            )


def _reverse(layer: Component, migration: Migration) -> Iterator[Note]:
    """Give the arguments their Keras 2 names, and their values as plain JSON."""
    if migration.reader.is_before(3) and layer.class_name not in TF_OP_LAYERS:
        old, new = _RENAMES.get(layer.class_name, ("", ""))
        if new in layer.settings:
            layer.settings[old] = layer.settings.pop(new)
        # Keras 2 does not know Keras 3's marks for tuples and arrays.
        layer.settings = {key: as_json(python_value(item)) for key, item in layer.settings.items()}
    return iter(())


PASS = Pass("renamed_argument", _rewrite, reverse=_reverse)

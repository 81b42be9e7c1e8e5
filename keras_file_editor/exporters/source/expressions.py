"""Settings, layers and operations as Python expressions. Whatever a file holds becomes a
literal.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ...base.errors import KerasFileError
from ...model import layer_facts
from ...model.entries import without_tuple_mark
from ...model.graph import Call, Component, Constant, Value
from ...runtime import built_ins, public_names
from ...runtime.keras_internals import import_keras
from ...runtime.signatures import constructor_defaults
from . import printing, tree
from .helpers import PRIVATE_CLASSES
from .layout import is_identifier, on_one_line
from .tree import Node, keyword, literal

_SIGNS = {"Add": "+", "Subtract": "-", "Multiply": "*", "TrueDivide": "/", "Power": "**"}
_DEFAULTS_OF_EVERY_LAYER = {"trainable": True, "dtype": "float32", "autocast": True}
_ONE_FOR_ALL_AXES = ("kernel_size", "strides", "dilation_rate", "pool_size")
# A config has these, but the constructor works them out itself.
_DERIVED = ("vocabulary_size", "has_input_vocabulary", "build_input_shape")

# These often differ between blocks, so the tree has them even where they are at their default.
_OFTEN_VARIED = ("strides", "dilation_rate", "groups", "padding", "activation", "use_bias")
_MOST_ITEMS = 8  # A longer list of plain values is one literal.


def _short(public_name: str) -> str:
    """The code imports `layers` and `ops` from Keras."""
    is_imported = public_name.startswith(("keras.layers.", "keras.ops."))
    return public_name.removeprefix("keras.") if is_imported else public_name


def _as_lists(value: Any) -> Any:
    """A setting as the defaults are known: with its tuples as lists, and a policy by its name."""
    if isinstance(value, Component) and value.class_name.endswith("Policy"):
        mode, source = value.settings.get("mode"), value.settings.get("source_name")
        if size := value.settings.get("block_size"):
            mode = f"{mode}/{size}"
        return f"{mode}_from_{source or 'float32'}" if mode else value.name
    return without_tuple_mark(value)


class Expressions:
    """
    Args:
        supplied: The user's classes and functions, by the names that a config has for them.
        refer: Gives the code for a tensor, a nested model or a shared layer. None for any other.

    Attributes:
        imports: {name: its module} for the user's classes and functions that the code uses.
        writes_names: Whether layers get their names. In a class, their attributes name them.
    """

    def __init__(self, supplied: Mapping[str, Any], refer: Callable[[Any], Node | None]) -> None:
        self._supplied, self._refer = supplied, refer
        self.imports: dict[str, str] = {}
        self.writes_names = True

    def _imported(self, *saved_names: Any) -> tuple[Any, str]:
        """(the user's own object, its name). The module is the object's, and never the file's."""
        found = next((self._supplied[n] for n in saved_names if n in self._supplied), None)
        if found is None:
            raise KerasFileError(
                f"the code would need {saved_names[-1]!r}. Give that in `custom_objects` "
                f"(`--import`)."
            )
        if public := public_names.public_name(found):
            return found, _short(public)
        name = getattr(found, "__name__", "")
        if not is_identifier(name) or self.imports.get(name, found.__module__) != found.__module__:
            raise KerasFileError(f"{saved_names[-1]!r} has no name by which code could import it.")
        self.imports[name] = found.__module__
        return found, name

    def _marked(self, kind: str, held: Any, module: Any) -> Node:
        """One of the values that Keras saves as `{"class_name": ..., "config": ...}`."""
        if kind == "__tuple__":
            return self._tuple(held["value"])
        if kind in ("__numpy__", "__tensor__"):
            parts = self._list(held["value"]), literal(held["dtype"])
            return tree.call("np.array" if kind == "__numpy__" else "ops.array", *parts)
        if kind == "__slice__":
            return tree.call("slice", *(self.of(held[k]) for k in ("start", "stop", "step")))
        if kind == "__ellipsis__":
            return tree.code("...")
        if kind == "__bytes__":
            return literal(held["value"].encode())
        if kind != "function":
            raise KerasFileError(f"its config holds a {kind}, which cannot be written as code.")
        public = public_names.function_called(str(module), held)
        return tree.code(_short(public) if public else self._imported(held)[1])

    def _tuple(self, items: list[Any]) -> Node:
        return tree.display("tuple", map(self.of, items))

    def _list(self, items: Any) -> Node:
        if not isinstance(items, list):
            return self.of(items)
        listed = tree.display("list", map(self._list, items))
        if len(items) <= _MOST_ITEMS or not tree.is_setting(listed):
            return listed
        written = printing.printed(listed)
        return Node("literal", on_one_line(written), value=written)

    def of(self, value: Any) -> Node:
        """Any setting or argument. A short list of sizes is written as a tuple, as people do."""
        if isinstance(value, Value | Component) and (known := self._refer(value)):
            return known
        if isinstance(value, Component):
            policy = _as_lists(value)
            return self.constructor(value) if policy is value else self.of(policy)
        if isinstance(value, Constant):
            return self.of(value.value)
        if isinstance(value, dict) and "class_name" in value and "config" in value:
            return self._marked(value["class_name"], value["config"], value.get("module"))
        if isinstance(value, dict):
            pairs = (tree.display("pair", [literal(str(k)), self.of(v)]) for k, v in value.items())
            return tree.display("dict", pairs)
        if isinstance(value, list):
            return self._list(value)
        return literal(value)

    def setting(self, key: str, value: Any) -> Node:
        value = _as_lists(value)
        if key in ("padding", "cropping") and isinstance(value, list):
            pairs = [*map(_as_lists, value)]
            if all(isinstance(pair, list) for pair in pairs):  # `((1, 1), (1, 1))` is just 1.
                sizes = {size for pair in pairs for size in pair}
                return (
                    literal(*sizes)
                    if len(sizes) == 1
                    else tree.display("tuple", map(self._tuple, pairs))
                )
        is_sizes = isinstance(value, list) and 0 < len(value) < 8 and key != "vocabulary"
        if is_sizes and all(size is None or type(size) is int for size in value):
            is_uniform = key in _ONE_FOR_ALL_AXES and len({*value}) == 1
            return self.of(value[0]) if is_uniform else self._tuple(value)
        return self.of(value)

    def _is_default(self, key: str, value: Any, default: Any) -> bool:
        value = _as_lists(value)
        if (
            key.endswith("initializer")
            and isinstance(default, str)
            and isinstance(value, Component)
        ):
            usual = import_keras().initializers.get(default)
            given = {k: v for k, v in value.settings.items() if v is not None}
            is_same_class = type(usual).__name__ == value.class_name
            return is_same_class and given.items() <= usual.get_config().items()
        if default is None:
            return value in (
                None,
                {"activation": "linear", "data_format": "channels_last"}.get(key),
            )
        if isinstance(value, list) and key in _ONE_FOR_ALL_AXES:
            return value in (default, [default] * len(value))
        return value == default and isinstance(value, bool) == isinstance(default, bool)

    def _class(self, layer: Component) -> tuple[Any, str]:
        if not layer.is_built_in:
            return self._imported(layer.fields.get("registered_name"), layer.class_name)
        if layer.class_name in PRIVATE_CLASSES:
            return object, layer.class_name
        kind = built_ins.find_class(layer.class_name, layer.fields.get("module"))
        if kind is None or not (public := public_names.public_name(kind)):
            raise KerasFileError(f"Keras has no public name for the class {layer.class_name}.")
        return kind, _short(public)

    def constructor(self, layer: Component) -> Node:
        """Such as `layers.Conv2D(64, 3, strides=2, name="stem")`."""
        kind, name = self._class(layer)
        settings = {key: v for key, v in layer.settings.items() if key not in _DERIVED}
        if not self.writes_names:
            settings.pop("name", None)
        defaults = {**_DEFAULTS_OF_EVERY_LAYER, **constructor_defaults(kind)}
        if layer.is_built_in:
            defaults |= {"dtype": "float32", **_defaults_passed_on(layer, settings)}
        parameters = [*inspect.signature(kind).parameters.values()] if kind is not object else []
        arguments: list[Node] = []
        for parameter in parameters:
            is_required = parameter.default is parameter.empty
            if parameter.kind is not parameter.POSITIONAL_OR_KEYWORD or not is_required:
                break
            if (
                parameter.name not in settings or parameter.name == "num_heads"
            ):  # `(2, 8)` says little.
                break
            value = self.setting(parameter.name, settings.pop(parameter.name))
            arguments.append(Node("argument", parameter.name, (value,)))
        for key in sorted(settings, key=lambda key: key in ("trainable", "dtype", "name")):
            value = settings[key]
            is_known = key in defaults or (layer.is_built_in and value is None)
            if not is_known or not self._is_default(key, value, defaults.get(key)):
                arguments.append(keyword(key, self.setting(key, value)))
            elif key in _OFTEN_VARIED and tree.is_setting(given := self.setting(key, value)):
                arguments.append(keyword(key, replace(given, is_default=True)))
        return tree.call(name, *arguments)

    def arguments(self, layer: Component, call: Call) -> list[Node]:
        """Of a layer's call, such as `(x, training=True)`."""
        defaults = built_ins.signature(layer.class_name, layer.fields.get("module")).call_defaults
        named = [
            keyword(key, self.of(value))
            for key, value in call.kwargs.items()
            if not _says_nothing(key, value, defaults)
        ]
        return [*map(self.of, call.args), *named]

    def _index(self, key: Any) -> Node:
        if isinstance(key, dict) and key.get("class_name") == "__slice__":
            ends = (key["config"][part] for part in ("start", "stop", "step"))
            return tree.display("slice", map(self.of, ends))
        return self.of(key)

    def operation(self, layer: Component, call: Call) -> Node:
        """Such as `a + b`, `x[:, 0]` or `ops.mean(x, axis=1)`."""
        kind = built_ins.find_class(layer.class_name, layer.fields.get("module"))
        is_simple = all(isinstance(each, Value | int | float) for each in call.args)
        if layer.class_name in _SIGNS and len(call.args) == 2 and is_simple:
            return Node("operator", _SIGNS[layer.class_name], tuple(map(self.of, call.args)))
        if layer.class_name == "GetItem" and isinstance(call.args[0], Value):
            key = call.args[1] if call.args[1:] else call.kwargs["key"]
            keys = key["config"]["value"] if _as_lists(key) is not key else key
            keys = keys if isinstance(keys, list) else [keys]
            items = [*map(self._index, keys)]
            if [each.kind for each in items] == ["slice"]:  # Keras takes no slice on its own.
                items.append(tree.code("..."))
            return tree.display("index", [self.of(call.args[0]), *items])
        function = kind and public_names.function_of_operation(kind)
        if not kind or not function:
            raise KerasFileError(
                f"Keras has no public function for the operation {layer.class_name}."
            )
        return tree.call(_short(function.name), *self._operands(layer, call, function))

    def _operands(
        self, layer: Component, call: Call, function: public_names.OperationFunction
    ) -> list[Node]:
        """An operation splits its function's arguments between its settings and its call."""
        named = {k: v for k, v in (layer.settings | call.kwargs).items() if k != "name"}
        if isinstance(named.get("dtype"), Component):  # Some releases saved an idle policy.
            del named["dtype"]
        tensors = list(call.args)
        operands: list[Node] = []
        for parameter in function.signature.parameters.values():
            key, is_required = parameter.name, parameter.default is parameter.empty
            if parameter.kind is parameter.VAR_POSITIONAL:
                operands += map(self.of, tensors)
                tensors = []
            elif key in named or (tensors and parameter.kind is not parameter.VAR_KEYWORD):
                value = named[key] if key in named else tensors.pop(0)
                if is_required or (key in ("x1", "x2") and len(call.args) == 3):  # As `where` has.
                    operands.append(Node("argument", key, (self.setting(key, value),)))
                elif not self._is_default(key, value, parameter.default):
                    operands.append(keyword(key, self.setting(key, value)))
        return operands


def _says_nothing(key: str, value: Any, defaults: Mapping[str, Any]) -> bool:
    """Whether a call's keyword is what Keras would pass anyway."""
    if key.endswith("mask") and isinstance(value, list):
        return all(each is None for each in value)
    return value is None or (
        isinstance(value, bool) and value is defaults.get(key) and key != "training"
    )


def _defaults_passed_on(layer: Component, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that a built-in class works out, where its signature only says None."""
    found: dict[str, Any] = {}
    if layer.class_name in layer_facts.ATTENTION and "key_dim" in settings:
        found["value_dim"] = settings["key_dim"]
    if "pool_size" in settings:
        found["strides"] = _as_lists(settings["pool_size"])
    if layer_facts.of(layer.class_name).is_recurrent:
        found["zero_output_for_mask"] = False
    return found

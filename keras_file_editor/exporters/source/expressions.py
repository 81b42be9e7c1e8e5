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
from .idioms import listed
from .layout import is_identifier, on_one_line
from .tree import Node, keyword, literal

_SIGNS = {"Add": "+", "Subtract": "-", "Multiply": "*", "TrueDivide": "/", "Power": "**"}
_DEFAULTS_OF_EVERY_LAYER = {"trainable": True, "dtype": "float32", "autocast": True}
_ONE_FOR_ALL_AXES = ("kernel_size", "strides", "dilation_rate", "pool_size")
_SAVED_FOR_NONE = {"activation": "linear", "data_format": "channels_last"}
# A config has these, but the constructor works them out itself.
_DERIVED = ("vocabulary_size", "has_input_vocabulary", "build_input_shape")

# These often differ between blocks, so the tree has them even where they are at their default.
_OFTEN_VARIED = ("strides", "dilation_rate", "groups", "padding", "activation", "use_bias")
_MOST_ITEMS = 8  # A longer list of plain values is one literal.
_MOST_SIZES = 7  # A longer list of integers is data, and not a size for each axis.


def _short(public_name: str) -> str:
    """A public name as the code writes it: `layers.Dense`, since it imports `layers` and `ops`."""
    is_imported = public_name.startswith(("keras.layers.", "keras.ops."))
    return public_name.removeprefix("keras.") if is_imported else public_name


def _plain_setting(value: Any) -> Any:
    """A setting in the form that defaults have: a tuple as a list, and a dtype policy as its name.

    Any other value is returned as it is.
    """
    if isinstance(value, Component) and value.class_name.endswith("Policy"):
        # Only a quantized policy has a mode. Its name is like `int8_from_float32`.
        mode, source = value.settings.get("mode"), value.settings.get("source_name")
        if size := value.settings.get("block_size"):
            mode = f"{mode}/{size}"
        return f"{mode}_from_{source or 'float32'}" if mode else value.name
    return without_tuple_mark(value)


class Expressions:
    """Writes settings, layers and operations as expressions, and notes what those must import.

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
        """(the user's object with one of these names, its name in the code). Adds to `imports`.

        It is imported from the object's own module, and never from one that the file names.
        """
        custom = next((self._supplied[n] for n in saved_names if n in self._supplied), None)
        plain_name = saved_names[-1]  # Any before it is a registered name, such as `Custom>Block`.
        if custom is None:
            raise KerasFileError(
                f"the code would need {plain_name!r}. Give that in `custom_objects` (`--import`)."
            )
        if public := public_names.public_name(custom):
            return custom, _short(public)
        name = getattr(custom, "__name__", "")
        is_taken = name in self.imports and self.imports[name] != custom.__module__
        if not is_identifier(name) or is_taken:
            raise KerasFileError(f"{plain_name!r} has no name by which code could import it.")
        self.imports[name] = custom.__module__
        return custom, name

    def _tagged_value(self, kind: str, config: Any, module: Any) -> Node:
        """The code for a value that Keras saves as `{"class_name": kind, "config": config}`."""
        if kind == "__tuple__":
            return self._tuple(config["value"])
        if kind in ("__numpy__", "__tensor__"):
            function = "np.array" if kind == "__numpy__" else "ops.array"
            return tree.call(function, self._list(config["value"]), literal(config["dtype"]))
        if kind == "__slice__":
            return tree.call("slice", *(self.of(config[key]) for key in ("start", "stop", "step")))
        if kind == "__ellipsis__":
            return tree.code("...")
        if kind == "__bytes__":
            return literal(config["value"].encode())
        if kind != "function":
            raise KerasFileError(f"its config holds a {kind}, which cannot be written as code.")
        function_name = config  # That is all the config that a function has.
        if public := public_names.function_called(str(module), function_name):
            return tree.code(_short(public))
        _, name = self._imported(function_name)
        return tree.code(name)

    def _tuple(self, items: list[Any]) -> Node:
        return tree.compound("tuple", map(self.of, items))

    def _list(self, items: Any) -> Node:
        """The code for a list, which may be nested. A long one of plain values is one literal."""
        if not isinstance(items, list):
            return self.of(items)
        node = tree.compound("list", map(self._list, items))
        if len(items) <= _MOST_ITEMS or not tree.is_setting(node):  # Short, or not all plain.
            return node
        written = printing.printed(node)
        return Node("literal", on_one_line(written), value=written)

    def of(self, value: Any) -> Node:
        """The code for any value that a setting or a call's argument can have."""
        if isinstance(value, Value | Component) and (known := self._refer(value)):
            return known
        if isinstance(value, Component):
            plain = _plain_setting(value)
            is_a_dtype_policy = plain is not value  # Then `plain` is its name.
            return self.of(plain) if is_a_dtype_policy else self.constructor(value)
        if isinstance(value, Constant):
            return self.of(value.value)
        if isinstance(value, dict) and "class_name" in value and "config" in value:
            return self._tagged_value(value["class_name"], value["config"], value.get("module"))
        if isinstance(value, dict):
            pairs = (tree.compound("pair", [literal(str(k)), self.of(v)]) for k, v in value.items())
            return tree.compound("dict", pairs)
        if isinstance(value, list):
            return self._list(value)
        return literal(value)

    def _padding(self, pairs: list[list[Any]]) -> Node:
        """The code for a (before, after) for each axis. `((1, 1), (1, 1))` is just 1."""
        sizes = {size for pair in pairs for size in pair}
        if len(sizes) == 1:
            return literal(sizes.pop())
        return tree.compound("tuple", map(self._tuple, pairs))

    def setting(self, key: str, saved: Any) -> Node:
        """The code for the setting `key`, as people write it.

        A short list of sizes is a tuple, and a `kernel_size` of `[3, 3]` is just 3.
        """
        value = _plain_setting(saved)
        if key in ("padding", "cropping") and isinstance(value, list):
            pairs = [_plain_setting(pair) for pair in value]
            if all(isinstance(pair, list) for pair in pairs):
                return self._padding(pairs)
        is_a_short_list = (
            isinstance(value, list) and 0 < len(value) <= _MOST_SIZES and key != "vocabulary"
        )
        if is_a_short_list and all(size is None or type(size) is int for size in value):
            is_uniform = key in _ONE_FOR_ALL_AXES and len(set(value)) == 1
            return self.of(value[0]) if is_uniform else self._tuple(value)
        return self.of(value)

    def _class(self, layer: Component) -> tuple[Any, str]:
        """(the layer's class, its name in the code). `object` stands in for a private class."""
        if not layer.is_built_in:
            return self._imported(layer.fields.get("registered_name"), layer.class_name)
        if layer.class_name in PRIVATE_CLASSES:
            return object, layer.class_name
        kind = built_ins.find_class(layer.class_name, layer.fields.get("module"))
        if kind is None or not (public := public_names.public_name(kind)):
            raise KerasFileError(f"Keras has no public name for the class {layer.class_name}.")
        return kind, _short(public)

    def _keywords(
        self, layer: Component, settings: dict[str, Any], defaults: dict[str, Any]
    ) -> list[Node]:
        """Keywords for the settings that are not at their defaults, with `name` and the like last.

        One of `_OFTEN_VARIED` is there even at its default, marked so that it is not printed.
        """
        keywords = []
        for key in sorted(settings, key=lambda key: key in ("trainable", "dtype", "name")):
            value = settings[key]
            # A built-in class may take a setting through `**kwargs`. None is the default there.
            has_a_default = key in defaults or (layer.is_built_in and value is None)
            if not has_a_default or not _is_default(key, value, defaults.get(key)):
                keywords.append(keyword(key, self.setting(key, value)))
            elif key in _OFTEN_VARIED:
                default = self.setting(key, value)
                if tree.is_setting(default):  # Only a plain value can become a parameter.
                    keywords.append(keyword(key, replace(default, is_default=True)))
        return keywords

    def constructor(self, layer: Component) -> Node:
        """The code that makes the layer, such as `layers.Conv2D(64, 3, strides=2, name="stem")`."""
        kind, class_name = self._class(layer)
        settings = {key: value for key, value in layer.settings.items() if key not in _DERIVED}
        if not self.writes_names:
            settings.pop("name", None)
        defaults = {**_DEFAULTS_OF_EVERY_LAYER, **constructor_defaults(kind)}
        if layer.is_built_in:  # Where its signature says `dtype=None`, that means float32.
            defaults |= {"dtype": "float32", **_computed_defaults(layer, settings)}
        positional = []
        for key in _positional_keys(kind, settings):
            positional.append(tree.argument(key, self.setting(key, settings.pop(key))))
        return tree.call(class_name, *positional, *self._keywords(layer, settings, defaults))

    def arguments(self, layer: Component, call: Call) -> list[Node]:
        """The arguments of a layer's call, such as `x` and `training=True`."""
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
            return tree.compound("slice", map(self.of, ends))
        return self.of(key)

    def _indexing(self, call: Call) -> Node:
        """The code for a call of GetItem, such as `x[:, 0]`."""
        tensor, *other_args = call.args
        key = other_args[0] if other_args else call.kwargs["key"]
        items = [self._index(item) for item in listed(key)]
        if [item.kind for item in items] == ["slice"]:  # Keras takes no slice on its own.
            items.append(tree.code("..."))
        return tree.compound("index", [self.of(tensor), *items])

    def operation(self, layer: Component, call: Call) -> Node:
        """The code for an operation's call, such as `a + b`, `x[:, 0]` or `ops.mean(x, axis=1)`."""
        kind = built_ins.find_class(layer.class_name, layer.fields.get("module"))
        is_simple = all(isinstance(each, Value | int | float) for each in call.args)
        if layer.class_name in _SIGNS and len(call.args) == 2 and is_simple:
            return Node("operator", _SIGNS[layer.class_name], tuple(map(self.of, call.args)))
        if layer.class_name == "GetItem" and isinstance(call.args[0], Value):
            return self._indexing(call)
        function = public_names.function_of_operation(kind) if kind else None
        if not function:
            raise KerasFileError(
                f"Keras has no public function for the operation {layer.class_name}."
            )
        return tree.call(_short(function.name), *self._operands(layer, call, function))

    def _operands(
        self, layer: Component, call: Call, function: public_names.OperationFunction
    ) -> list[Node]:
        """The arguments for the operation's function, in the order of its signature.

        Keras saves some of them as the operation's settings, and the others with its call.
        """
        named = layer.settings | call.kwargs
        named.pop("name", None)
        if isinstance(named.get("dtype"), Component):  # Some releases saved an idle policy.
            del named["dtype"]
        unplaced = list(call.args)
        operands: list[Node] = []
        for key, parameter in function.signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                operands += map(self.of, unplaced)
                unplaced = []
                continue
            if key in named:
                value = named[key]
            elif unplaced and parameter.kind is not parameter.VAR_KEYWORD:
                value = unplaced.pop(0)
            else:
                continue
            # `where(condition, x1, x2)` has defaults for these two, but they go by position.
            is_a_branch = key in ("x1", "x2") and len(call.args) == 3
            if parameter.default is parameter.empty or is_a_branch:
                operands.append(tree.argument(key, self.setting(key, value)))
            elif not _is_default(key, value, parameter.default):
                operands.append(keyword(key, self.setting(key, value)))
        return operands


def _positional_keys(kind: Any, settings: Mapping[str, Any]) -> list[str]:
    """The settings that are passed by position: the required ones that the class takes first."""
    if kind is object:  # It stands in for a private class, whose signature is not at hand.
        return []
    keys = []
    for key, parameter in inspect.signature(kind).parameters.items():
        is_required = parameter.default is parameter.empty
        if parameter.kind is not parameter.POSITIONAL_OR_KEYWORD or not is_required:
            break
        if key not in settings or key == "num_heads":  # `MultiHeadAttention(2, 8)` says little.
            break
        keys.append(key)
    return keys


def _is_the_initializer(saved: Component, name: str) -> bool:
    """Whether a saved initializer is the one that a name such as "glorot_uniform" gives."""
    named = import_keras().initializers.get(name)
    settings = {key: value for key, value in saved.settings.items() if value is not None}
    is_same_class = type(named).__name__ == saved.class_name
    return is_same_class and settings.items() <= named.get_config().items()


def _is_default(key: str, saved: Any, default: Any) -> bool:
    """Whether the saved value of the setting `key` means the same as the signature's default."""
    value = _plain_setting(saved)
    if key.endswith("initializer") and isinstance(default, str) and isinstance(value, Component):
        return _is_the_initializer(value, default)
    if default is None:
        return value in (None, _SAVED_FOR_NONE.get(key))
    if isinstance(value, list) and key in _ONE_FOR_ALL_AXES:
        return value in (default, [default] * len(value))
    # To Python, `True == 1`, but as settings they differ.
    return value == default and isinstance(value, bool) == isinstance(default, bool)


def _says_nothing(key: str, value: Any, defaults: Mapping[str, Any]) -> bool:
    """Whether a call's keyword is what Keras would pass anyway."""
    if key.endswith("mask") and isinstance(value, list):
        return all(mask is None for mask in value)
    if value is None:
        return True
    # `training=False` always says something: without it, the layer would follow its model.
    return isinstance(value, bool) and value is defaults.get(key) and key != "training"


def _computed_defaults(layer: Component, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that a built-in class works out, where its signature only says None."""
    defaults: dict[str, Any] = {}
    if layer.class_name in layer_facts.ATTENTION and "key_dim" in settings:
        defaults["value_dim"] = settings["key_dim"]
    if "pool_size" in settings:
        defaults["strides"] = _plain_setting(settings["pool_size"])
    if layer_facts.of(layer.class_name).is_recurrent:
        defaults["zero_output_for_mask"] = False
    return defaults

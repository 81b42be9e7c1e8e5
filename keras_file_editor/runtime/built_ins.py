"""What the installed Keras has, and which arguments it takes."""

from __future__ import annotations

import ast
import functools
import inspect
import json
import sys
from importlib import metadata
from typing import Any

from ..base.errors import KerasFileError
from ..model.live import ClassSignature
from . import signatures
from .keras_internals import import_keras, private

_MODULES = (
    "layers",
    "initializers",
    "regularizers",
    "constraints",
    "optimizers",
    "losses",
    "metrics",
)


@functools.cache
def _classes() -> dict[str, tuple[str, type]]:
    keras = import_keras()
    modules = {f"keras.{name}": getattr(keras, name) for name in _MODULES}
    modules["keras.optimizers.schedules"] = keras.optimizers.schedules
    found: dict[str, tuple[str, type]] = {}
    for path, module in modules.items():
        for name, value in vars(module).items():
            if inspect.isclass(value):
                found.setdefault(name, (path, value))
    return found


def find_class(class_name: str, module: str | None) -> type | None:
    if module and module.startswith(("keras.src.ops.", "keras.src.activations.")):
        try:
            return private(f"{module.removeprefix('keras.src.')}.{class_name}")
        except KerasFileError:
            return None
    submodule = getattr(import_keras(), (module or "").removeprefix("keras."), None)
    return getattr(submodule, class_name, None) or _classes().get(class_name, (None, None))[1]


def module_of(class_name: str) -> str | None:
    """The public module of a built-in class."""
    return _classes()[class_name][0] if class_name in _classes() else None


@functools.cache
def arguments(
    class_name: str, module: str | None, method: str = "__init__"
) -> frozenset[str] | None:
    """What a built-in class's method takes or passes on. None if the class is unknown."""
    kind, found = find_class(class_name, module), set()
    if not inspect.isclass(kind):
        return None
    for base in (base for base in kind.__mro__[:-1] if method in vars(base)):
        parameters = inspect.signature(vars(base)[method]).parameters.values()
        found |= {parameter.name for parameter in parameters}
        if method == "call" or not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return frozenset(found)


def default_of(class_name: str, module: str | None, argument: str) -> Any:
    """The default of an argument of a built-in class. None if it has none, or is unknown."""
    kind = find_class(class_name, module)
    for base in kind.__mro__[:-1] if inspect.isclass(kind) else ():
        parameter = inspect.signature(base).parameters.get(argument)
        if parameter and parameter.default is not parameter.empty:
            return parameter.default
    return None


def has_activation(name: str) -> bool:
    return inspect.isfunction(getattr(import_keras().activations, name, None))


def is_built_in_name(module: str, name: str) -> bool:
    """Whether `keras.initializers.get("he_normal")`, for example, finds one of Keras's own."""
    try:
        getattr(import_keras(), module).get(name)
    except (ValueError, TypeError):
        return False
    return True


def version() -> str:
    """The installed Keras's. Finding it out needs no backend."""
    loaded = sys.modules.get("keras")
    return str(loaded.__version__) if loaded else metadata.version("keras")


def layer_entry(layer: Any) -> dict[str, Any]:
    keras = import_keras()
    if not isinstance(layer, keras.Layer):
        raise KerasFileError(f"Expected a Keras 3 layer. Received: {layer!r}")
    try:
        entry = json.loads(json.dumps(keras.saving.serialize_keras_object(layer)))
    except (TypeError, NotImplementedError, OSError) as error:
        raise KerasFileError(f"The layer {layer.name!r} cannot give a config: {error}") from None
    if '"__lambda__"' in json.dumps(entry):
        raise KerasFileError(
            "A Python lambda is saved as bytecode, which safe mode refuses. Use a built-in layer, "
            "a registered class, or `Lambda` with a registered function."
        )
    return {key: value for key, value in entry.items() if key != "build_config"}


def setting_entry(value: Any) -> Any:
    """A value for a layer's setting, such as 3 or an initializer, as a config has it."""
    if isinstance(value, list | tuple):
        return [*map(setting_entry, value)]
    try:
        entry = json.loads(json.dumps(import_keras().saving.serialize_keras_object(value)))
    except (TypeError, NotImplementedError, OSError) as error:
        raise KerasFileError(f"{value!r} cannot be saved as a setting: {error}") from None
    if '"__lambda__"' in json.dumps(entry):
        raise KerasFileError("A Python lambda cannot be a setting. Use a registered function.")
    return entry


def class_address(new_class: Any) -> tuple[str, str | None, str | None]:
    """(`class_name`, `module`, `registered_name`) of a class, or of a name like `pkg>Block`."""
    if inspect.isclass(new_class) and not new_class.__module__.startswith("keras."):
        registered = import_keras().saving.get_registered_name(new_class)
        return new_class.__name__, new_class.__module__, registered
    name = new_class.__name__ if inspect.isclass(new_class) else new_class
    if not isinstance(name, str) or not name.rpartition(">")[2].isidentifier():
        raise KerasFileError(f"Expected a class, or its registered name. Received: {new_class!r}")
    module = module_of(name)
    return name.rpartition(">")[2], module, None if module else name


@functools.cache
def defaults(class_name: str, module: str | None) -> dict[str, Any] | None:
    """A built-in class's arguments that have a plain default. None if the class is unknown."""
    kind = find_class(class_name, module)
    return signatures.constructor_defaults(kind) if inspect.isclass(kind) else None


@functools.cache
def signature(class_name: str, module: str | None) -> ClassSignature:
    """An empty one if the class is unknown."""
    kind = find_class(class_name, module)
    return signatures.of_class(kind) if inspect.isclass(kind) else ClassSignature()


def layer_from_text(text: str) -> Any:
    """A built-in layer from a call with literal arguments, such as `Rescaling(0.5, offset=-1)`."""
    try:
        match ast.parse(text.strip(), mode="eval").body:
            case ast.Call(callee, given, keywords):
                kind = getattr(import_keras().layers, ast.unparse(callee).rpartition(".")[2])
                named = {str(each.arg): _literal(each.value) for each in keywords}
                return kind(*map(_literal, given), **named)
        reason = "it is not a call"
    except KerasFileError:
        raise
    except (SyntaxError, AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        reason = str(error)
    raise KerasFileError(
        f"Expected a Keras layer such as 'Rescaling(1 / 255)'. Received: {text!r} ({reason})."
    )


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        return _literal(node.left) / _literal(node.right)
    return ast.literal_eval(node)

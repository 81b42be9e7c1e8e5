"""Refusing a config that would make Keras run, import or fetch anything.

Keras's safe mode is used as well, but what it stops depends on the Keras version.
"""

from collections.abc import Container, Iterator
from typing import Literal, NamedTuple

from ..model import layer_facts
from ..model.entries import Entry, entries

_PACKAGES = ("keras", "keras_hub", "keras_nlp", "keras_cv")
_MODELLING = {
    *("activations", "applications", "constraints", "dtype_policies", "initializers", "layers"),
    *("losses", "metrics", "models", "ops", "optimizers", "quantizers", "regularizers", "engine"),
}
_LOADS_OTHER_FILES = {"TorchModuleWrapper": "a pickle", "TFSMLayer": "a SavedModel"}


def _looked_up_as(entry: Entry) -> object:
    if entry["class_name"] == "function":
        return entry["config"]
    return entry.get("registered_name") or entry["class_name"]


def is_known(entry: Entry, custom: Container[str]) -> bool:
    is_function = entry["class_name"] == "function"
    name = _looked_up_as(entry)
    if not isinstance(name, str):
        return False
    if name in custom or entry["class_name"].startswith("__"):
        return entry["class_name"] != "__typespec__"
    module = entry.get("module", "builtins")
    if not isinstance(module, str):
        return False
    package, *parts = (
        part
        for part in module.replace(".backend.torch.optimizers", ".optimizers").split(".")
        if part not in ("src", "legacy")
    )
    if package != "keras":
        return module == "builtins" or (package in _PACKAGES and not is_function)
    if not parts:
        return not is_function
    return (
        parts[0] in _MODELLING
        and (parts[0] != "applications" or "preprocess" in name or not is_function)
    ) or name == "FeatureSpace"


def layer_named_by(entry: Entry) -> str | None:
    """A custom layer's own config may lack its name. The graph may still have it."""
    options = entry["config"] if isinstance(entry["config"], dict) else {}
    name = options.get("name", entry.get("name"))
    if not isinstance(name, str) and ("inbound_nodes" in entry or "build_config" in entry):
        return str(entry["class_name"])
    return name if isinstance(name, str) and not entry["class_name"].endswith("Policy") else None


def file_loaded_by(entry: Entry) -> str | None:
    options = entry["config"] if isinstance(entry["config"], dict) else {}
    if entry["class_name"] in layer_facts.LOOKUPS and isinstance(options.get("vocabulary"), str):
        return "the path of a file to read"
    return _LOADS_OTHER_FILES.get(entry["class_name"])


class Objection(NamedTuple):
    """`what` describes the code, or is the name under which Keras would look for the class."""

    cause: Literal["code", "class"]
    layer: str | None
    what: str


def objections(config: object, custom: Container[str]) -> Iterator[Objection]:
    """All that stops a safe build."""
    layer = None
    for entry in entries(config):
        class_name = entry["class_name"]
        options = entry["config"] if isinstance(entry["config"], dict) else {}
        layer = layer_named_by(entry) or layer
        holds_bytecode = class_name == "Lambda" and any(
            isinstance(options.get(key), list) and isinstance((options[key] or [0])[0], str)
            for key in ("function", "output_shape")
        )
        if class_name == "__lambda__" or holds_bytecode or options.get("function_type") == "lambda":
            yield Objection("code", layer, "Python bytecode")
        elif what := file_loaded_by(entry):
            yield Objection("code", layer, what)
        elif not is_known(entry, custom):
            yield Objection("class", layer, str(_looked_up_as(entry)))

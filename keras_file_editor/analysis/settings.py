"""What a config says about each layer, without what differs from run to run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ..model import config_tree
from ..model.automatic_names import is_automatic
from ..model.checkpoint import Checkpoint

_INCIDENTAL = (
    "shared_object_id",
    "build_config",
    "module",
    "registered_name",
    config_tree.REPLACED,
)


def _plain(value: Any) -> Any:
    if (
        config_tree.is_entry(value)
        and "Policy" in value["class_name"]
        and config_tree.name_of(value)
    ):
        return config_tree.name_of(value)
    if config_tree.is_entry(value) and is_automatic(
        config_tree.name_of(value) or "", value["class_name"]
    ):
        value = {**value, "config": {**config_tree.options_of(value), "name": None}}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if key not in _INCIDENTAL}
    return [_plain(item) for item in value] if isinstance(value, list) else value


def by_layer(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    """Each layer's arguments and inputs. Automatic names are left out: they differ in every run."""
    config = checkpoint.config.value if checkpoint.config else {}
    found: dict[str, dict[str, Any]] = {}
    for path, (entry, _, _) in config_tree.placed_layers(config).items():
        if not path or "name" in config_tree.options_of(entry):
            found[path] = _layer_settings(entry)
        members = config_tree.layers_of(entry)
        keys = {config_tree.name_of(member): f"#{index}" for index, member in enumerate(members)}
        if members:
            listed = {id(member) for _, member in config_tree.sublayers(entry)}
            graph = [[*_wiring(member.get("inbound_nodes"), keys)] for member in members]
            graph.append([*_wiring(config_tree.options_of(entry).get("output_layers"), keys)])
            order = [member["class_name"] for member in members]
            others = [_layer_settings(m) for m in members if id(m) not in listed]
            found[path] |= {"layer order": order, "graph": graph, "inputs and operations": others}
    if found and config.get("compile_config"):
        found[""] |= {
            f"compile {key}": _plain(value) for key, value in dict(config["compile_config"]).items()
        }
    return found


def _wiring(value: Any, keys: Mapping[str | None, str]) -> Iterator[Any]:
    """The tensors and constants in a node, without the shapes that follow from other settings."""
    if config_tree.is_tensor_reference(value):
        yield [keys.get(value[0], value[0]), *value[1:3]]
        yield from _wiring(value[3:], keys)
    elif isinstance(value, dict | list):
        if isinstance(value, dict):
            value = (
                [value["keras_history"]]
                if "keras_history" in value
                else [v for k, v in value.items() if k != "class_name"]
            )
        for item in value:
            yield from _wiring(item, keys)
    elif value is not None:
        yield value


def _layer_settings(entry: config_tree.Entry) -> dict[str, Any]:
    held = ("layers", "input_layers", "output_layers", "layer", "backward_layer", "cell", "cells")
    options = config_tree.options_of(entry)
    skipped = held if any(config_tree.sublayers(entry)) else ()
    settings = {
        "class": entry["class_name"],
        **{k: _plain(v) for k, v in options.items() if k not in skipped},
    }
    if entry["class_name"] == "Bidirectional" and config_tree.is_entry(options.get("layer")):
        settings |= {f"layer {k}": v for k, v in _layer_settings(options["layer"]).items()}
    if is_automatic(config_tree.name_of(entry) or "", entry["class_name"]):
        settings.pop("name", None)
    return settings

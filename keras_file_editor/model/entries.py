"""A config as plain JSON, for the code that must see all of it: its reader, and safety checks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

Entry = dict[str, Any]  # {"class_name": ..., "config": {...}, ...}


def is_entry(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(value.get("class_name"), str)
        and isinstance(value.get("config"), dict | list)
    )


def options_of(entry: Entry) -> dict[str, Any]:
    """A Sequential's config is a bare list up to Keras 2.1."""
    config = entry["config"]
    return config if isinstance(config, dict) else {"layers": config}


def name_of(entry: Entry) -> str | None:
    name = options_of(entry).get("name", entry.get("name"))
    if entry["class_name"] == "TensorFlowOpLayer":  # Its config lacks the prefix `tf_op_layer_`.
        name = entry.get("name", name)
    return name if isinstance(name, str) else None


def entries(value: Any) -> Iterator[Entry]:
    """Every serialized object inside `value`, parents first."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            if isinstance(item.get("class_name"), str) and "config" in item:
                yield item
            item = list(item.values())
        if isinstance(item, list):
            pending.extend(v for v in reversed(item) if isinstance(v, dict | list))


def is_tensor_reference(value: Any) -> bool:
    """[layer name, node index, tensor index], perhaps followed by keyword arguments."""
    return (
        isinstance(value, list)
        and len(value) in (3, 4)
        and isinstance(value[0], str)
        and type(value[1]) is int
        and type(value[2]) is int
    )


def without_tuple_mark(value: Any) -> Any:
    """The list that Keras 3 saves a tuple as, inside a dict. Any other value stays as it is.

    It is the config's own list, so changing it changes the config.
    """
    if isinstance(value, dict) and value.get("class_name") == "__tuple__":
        return value["config"]["value"]
    return value

"""What each Keras release and TensorFlow.js can load, so that none of them need be installed.

`tools/record_readers.py` writes `readers.json` from the real releases.
"""

from __future__ import annotations

import functools
import json
from importlib import resources
from typing import Any

from ..model.graph import Component
from ..model.provenance import JAVASCRIPT, Reader, parse_version

_MODULES = ("layers", "initializers", "regularizers", "constraints")
# TensorFlow.js declares these, but its loader does not register them.
_NOT_LOADED_IN_JAVASCRIPT = ("layers.MultiHeadAttention", "layers.EinsumDense")


@functools.cache
def _table() -> dict[str, Any]:
    return json.loads(resources.files(__package__).joinpath("readers.json").read_bytes())


@functools.cache
def known() -> tuple[Reader, ...]:
    """The recorded releases, oldest first, and TensorFlow.js before them."""
    versions = map(parse_version, _table()["releases"])
    return tuple(Reader(version) if version else JAVASCRIPT for version in versions)


@functools.cache
def arguments(reader: Reader, name: str) -> frozenset[str] | None:
    """What `layers.Dense` or the like takes, with `call.x` for a call's. None if it is missing.

    A release that is not recorded counts as the one before it.
    """
    if reader.is_javascript and name in _NOT_LOADED_IN_JAVASCRIPT:
        return None
    releases: list[str] = _table()["releases"]
    place = max(i for i, each in enumerate(known()) if each.version <= reader.version)
    found: set[str] = set()
    for spans, listed in _table().get(name, {}).items():
        for ends in (span.split("-") for span in spans.split()):
            if releases.index(ends[0]) <= place <= releases.index(ends[-1]):
                found.update(listed.split(","))
    return frozenset(found) if "" in found else None


def name_of(component: Component) -> str | None:
    """Its name in the table. None if it is not a class of Keras."""
    module = str(component.fields.get("module"))
    if component.is_operation:
        return f"{module.removeprefix('keras.src.')}.{component.class_name}"
    kind = component.class_name.replace("GroupedQueryAttention", "GroupQueryAttention")
    keys = module.removeprefix("keras.").removeprefix("src.").split(".")
    return f"{keys[0]}.{kind}" if module.startswith("keras.") and keys[0] in _MODULES else None


def arguments_of(reader: Reader, component: Component) -> frozenset[str] | None:
    name = name_of(component)
    return arguments(reader, name) if name else None


def has_activation(reader: Reader, name: str) -> bool:
    return arguments(reader, f"activations.{name}") is not None

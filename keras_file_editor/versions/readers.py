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


def _includes(spans: str, release_index: int) -> bool:
    """Whether spans such as `js 2.10-3.5` include the recorded release with this index."""
    releases: list[str] = _table()["releases"]
    for span in spans.split():
        ends = span.split("-")  # A span of one release, such as `js`, is its own first and last.
        first, last = ends[0], ends[-1]
        if releases.index(first) <= release_index <= releases.index(last):
            return True
    return False


@functools.cache
def arguments(reader: Reader, name: str) -> frozenset[str] | None:
    """The arguments that `name`, such as `layers.Dense`, takes in the reader. None if it lacks it.

    An argument `x` of the class's `call` is listed as `call.x`. A release that is not recorded
    counts as the one before it.
    """
    if reader.is_javascript and name in _NOT_LOADED_IN_JAVASCRIPT:
        return None
    index = max(i for i, release in enumerate(known()) if release.version <= reader.version)
    accepted: set[str] = set()
    # An entry is {releases: the arguments that they take, with commas between them}.
    for spans, listed in _table().get(name, {}).items():
        if _includes(spans, index):
            accepted.update(listed.split(","))
    # The table lists the empty argument for the releases that have `name` at all.
    return frozenset(accepted) if "" in accepted else None


def name_of(component: Component) -> str | None:
    """The component's name in `readers.json`, such as `layers.Dense`. None if it is not Keras's."""
    module = str(component.fields.get("module"))
    if component.is_operation:
        return f"{module.removeprefix('keras.src.')}.{component.class_name}"
    # Keras exports this class under another name than it has.
    kind = component.class_name.replace("GroupedQueryAttention", "GroupQueryAttention")
    # `layers`, for `keras.layers` and for `keras.src.layers.core.dense`.
    package = module.removeprefix("keras.").removeprefix("src.").split(".")[0]
    return f"{package}.{kind}" if module.startswith("keras.") and package in _MODULES else None


def arguments_of(reader: Reader, component: Component) -> frozenset[str] | None:
    name = name_of(component)
    return arguments(reader, name) if name else None


def has_activation(reader: Reader, name: str) -> bool:
    return arguments(reader, f"activations.{name}") is not None

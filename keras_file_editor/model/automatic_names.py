"""Telling a name that someone chose from one that Keras made up, such as `dense_7`."""

from __future__ import annotations

import re

from ..base import names
from .layer_facts import BUILT_IN_CLASSES

_MODEL_STEMS = {"model", "functional", "sequential"}


def _squash(name: str) -> str:
    """Keras versions put underscores in different places, and abbreviate differently."""
    squashed = name.replace("_", "").lower().replace("convolution", "conv").removeprefix("atrous")
    return squashed.removesuffix("v1").removesuffix("v2")


_BUILT_IN = {_squash(name): name for name in BUILT_IN_CLASSES}


def _stem(name: str) -> str:
    stem = re.sub(r"(_\d+)+$", "", name)
    return _squash(re.sub(r"^(forward|backward)_", "", stem))


def class_behind(name: str) -> str | None:
    """The built-in class that gives its layers this key or automatic name."""
    return _BUILT_IN.get(_stem(name))


def is_automatic(name: str, class_name: str | None) -> bool:
    stem = _stem(name)
    if class_name is None:
        return stem in _BUILT_IN
    own = _squash(class_name.rpartition(">")[2])
    if own == "inputlayer":
        return stem in (own, "input", "kerastensor") or stem.endswith("input")
    return stem == own or {stem, own} <= _MODEL_STEMS


def creation_number(name: str | None) -> tuple[str, int] | None:
    """(`dense`, 7) for `dense_7`. Keras counts each class's layers as they are made."""
    stem, count = names.split_counter(name or "")
    return (_squash(stem), count) if stem and not re.search(r"_\d+$", stem) else None

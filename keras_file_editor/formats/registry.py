"""The formats that there are, and the order in which they are asked about a file."""

from __future__ import annotations

import importlib
from collections.abc import Iterator

from .interface import Format, Probe, RemoteProbe

# Each module has a `FORMAT`. They are asked in this order, and imported only when their turn comes.
_MODULES = (
    "folder",
    "tf_checkpoint",
    "orbax",
    "npz",
    "pytorch",
    "archive",
    "weights",
    "legacy",
    "tfjs",
    "architecture",
    "safetensors",
    "shards",
    "pickled",
    "tflite",
    "graphdef",
    "coreml",
)


def all_formats() -> Iterator[Format]:
    return (importlib.import_module(f"{__package__}.{module}").FORMAT for module in _MODULES)


def named(name: str) -> Format:
    return next(each for each in all_formats() if each.name == name)


def for_file_name(name: str) -> Format | None:
    return next((each for each in all_formats() if name.endswith(each.suffixes)), None)


def format_of(probe: Probe) -> Format | None:
    is_remote = isinstance(probe, RemoteProbe)
    asked = (each for each in all_formats() if not (is_remote and each.is_local))
    return next((each for each in asked if each.recognises(probe)), None)

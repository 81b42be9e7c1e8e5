"""The formats that there are, and the order in which they are asked about a file."""

from __future__ import annotations

import importlib
from collections.abc import Iterator

from .interface import Format, Probe, RemoteProbe

# Each module has a `FORMAT`. They are asked in this order, and imported only when their turn comes.
_MODULES = (
    "keras_files.folder",
    "tensorflow.tf_checkpoint",
    "keras_files.orbax",
    "tensor_files.npz",
    "tensor_files.pytorch",
    "keras_files.archive",
    "keras_files.weights",
    "keras_files.legacy",
    "tensorflow.tfjs_graph",
    "keras_files.tfjs",
    "keras_files.architecture",
    "tensor_files.safetensors",
    "keras_files.shards",
    "keras_files.pickled",
    "tflite.reading",
    "tensorflow.graphdef",
    "coreml.reading",
    "onnx.reading",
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

"""What a file that a search meets is to us, judged by its content."""

from __future__ import annotations

import contextlib
from enum import Enum, auto
from pathlib import Path

from ..base.errors import KerasFileError
from ..storage.files import Files
from . import detect, packed
from .interface import Probe
from .keras_files import archive
from .registry import format_of

_KERAS_SUFFIXES = (".keras", ".h5", ".hdf5", ".weights.json")
_CONTAINER_SUFFIXES = (".zip", ".tar.gz", ".tgz", ".tar", ".pkl", ".pickle", ".joblib")
_EXPORT_SUFFIXES = (
    ".onnx",
    ".tflite",
    ".pb",
    ".pt",
    ".pth",
    ".safetensors",
    ".mlmodel",
    ".mlpackage",
)
_EXPORT_NAMES = ("pytorch_model.bin", "model.safetensors.index.json")
_FOREIGN_SUFFIXES = (".gguf",)
_ARCHITECTURE_SUFFIXES = (".json", ".yaml", ".yml")
_MOST_BYTES_TO_GUESS_AT = 64 << 20  # A `.json` beyond this is taken for data.


class Role(Enum):
    MODEL = auto()
    WEIGHTS = auto()  # They need an architecture.
    ARCHITECTURE = auto()
    EXPORT = auto()  # It was made for another runtime, as a `.tflite` is.
    ARCHIVE = auto()  # Only unpacking it shows whether it holds a model.
    FOREIGN = auto()  # It may be or hold a model, in a format that we do not read.


def _role_of_hdf5(probe: Probe) -> Role | None:
    from .keras_files import legacy

    if legacy.is_legacy(probe.hdf5):
        return Role.MODEL if "model_config" in probe.hdf5.groups.get("", {}) else Role.WEIGHTS
    if any("vars" in path.split("/") for path in probe.hdf5.groups):
        return Role.WEIGHTS
    return None  # It is a data set.


def _role_by_content(probe: Probe) -> Role | None:
    from .keras_files import pickled

    name = probe.path.name.lower()
    if probe.container == "hdf5":
        return _role_of_hdf5(probe)
    if name.endswith(_KERAS_SUFFIXES):
        return Role.MODEL
    if name.endswith(_CONTAINER_SUFFIXES) and detect.is_lfs_pointer(probe.head):
        # A clone made without Git LFS has a small text file, the pointer, in place of a large file.
        # We list the pointer as a model, so that the user is told that the real file is missing.
        return Role.MODEL
    if probe.container == "zip":
        members = archive.members_of(probe.window)
        if archive.holds_keras_files(members):
            return Role.MODEL
        if archive.pytorch_pickle_in(members):
            return Role.EXPORT
    if name.endswith(_EXPORT_SUFFIXES) or name in _EXPORT_NAMES or probe.head[4:8] == b"TFL3":
        return Role.EXPORT
    if name.endswith(_ARCHITECTURE_SUFFIXES):
        found = format_of(probe) if probe.window.size <= _MOST_BYTES_TO_GUESS_AT else None
        roles = {"architecture": Role.ARCHITECTURE, "tfjs": Role.MODEL}
        return roles.get(found.name) if found else None
    if pickled.may_hold_a_model(probe):
        return Role.MODEL
    if packed.is_packed(probe) and packed.may_hold_a_model(probe):
        return Role.ARCHIVE
    if name.endswith(_FOREIGN_SUFFIXES) or detect.is_archive_that_we_cannot_open(probe.head):
        return Role.FOREIGN
    return None


def role_of(path: Path) -> Role | None:
    """None for a file that has nothing to do with a model.

    A file that cannot be read counts if it has a model's name, so that its fault is reported.
    """
    name = path.name.lower()
    is_named_as_model = packed.looks_like_a_model(name) or name.endswith(_CONTAINER_SUFFIXES)
    if not path.is_file():
        return Role.MODEL if is_named_as_model and path.is_symlink() else None
    with contextlib.closing(Files()) as files:
        try:
            return _role_by_content(Probe(path, files))
        except (KerasFileError, OSError):
            return Role.MODEL if is_named_as_model else None

"""Finding the models in a tree of folders, each once, however many files it has."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from ..base import names
from ..base.errors import KerasFileError
from ..storage.files import Files
from . import bundle, detect, packed
from .interface import Probe
from .registry import format_of

_KERAS_SUFFIXES = (".keras", ".h5", ".hdf5", ".weights.json")
_CONTAINER_SUFFIXES = (".zip", ".tar.gz", ".tgz", ".tar", ".pkl", ".pickle", ".joblib")
_EXPORT_SUFFIXES = (".tflite", ".pb", ".pt", ".pth", ".safetensors", ".mlmodel", ".mlpackage")
_EXPORT_NAMES = ("pytorch_model.bin", "model.safetensors.index.json")
_ARCHITECTURE_SUFFIXES = (".json", ".yaml", ".yml")
_OTHERS_FOLDERS = ("__MACOSX", "__pycache__", "node_modules", "site-packages")
_MOST_BYTES_TO_GUESS_AT = 64 << 20  # A `.json` beyond this is taken for data.


class FoundModel(NamedTuple):
    """
    Attributes:
        path: What to open.
        architecture: For weights without a config, the `.json` or `.yaml` that goes with them.
        is_export: Whether it was made for another runtime, as a `.tflite` is.
    """

    path: Path
    architecture: Path | None = None
    is_export: bool = False


def is_model_folder(folder: Path) -> bool:
    """Whether everything in the folder belongs to one model."""
    from . import orbax

    has_weights = any((folder / name).exists() for name in (bundle.WEIGHTS, bundle.INDEX))
    if has_weights and (folder / bundle.CONFIG).exists():
        return True
    is_package = folder.suffix == ".mlpackage"
    return is_package or (folder / "saved_model.pb").exists() or bool(orbax.latest_step(folder))


def _role_by_content(probe: Probe) -> str | None:
    from . import legacy, pickled

    name = probe.path.name.lower()
    if probe.container == "hdf5":
        if legacy.is_legacy(probe.hdf5):
            return "model" if "model_config" in probe.hdf5.groups.get("", {}) else "weights"
        is_keras3 = any("vars" in path.split("/") for path in probe.hdf5.groups)
        return "weights" if is_keras3 else None  # Anything else is a data set.
    if name.endswith(_KERAS_SUFFIXES):
        return "model"
    if name.endswith(_CONTAINER_SUFFIXES) and detect.is_lfs_pointer(probe.head):
        # A clone made without Git LFS has a small text file, the pointer, in place of a large file.
        # We list the pointer as a model, so that the user is told that the real file is missing.
        return "model"
    if name.endswith(_EXPORT_SUFFIXES) or name in _EXPORT_NAMES:
        return "export"
    if name.endswith(_ARCHITECTURE_SUFFIXES):
        found = format_of(probe) if probe.window.size <= _MOST_BYTES_TO_GUESS_AT else None
        return {"architecture": "architecture", "tfjs": "web"}.get(found.name if found else "")
    if pickled.may_hold_a_model(probe):
        return "model"
    if probe.container == "zip" or packed.is_packed(probe):
        return "model" if packed.may_hold_a_model(probe) else None
    return None


def _role_of(path: Path) -> str | None:
    """One of "model", "weights", "architecture", "web" and "export", or None for any other file.

    A file that cannot be read counts if it has a model's name, so that its fault is reported.
    """
    is_named_as_model = packed.looks_like_a_model(path.name.lower()) or path.name.endswith(
        _CONTAINER_SUFFIXES
    )
    if not path.is_file():
        return "model" if is_named_as_model and path.is_symlink() else None
    with contextlib.closing(Files()) as files:
        try:
            return _role_by_content(Probe(path, files))
        except (KerasFileError, OSError):
            return "model" if is_named_as_model else None


def _architecture_for(weights: Path, architectures: list[Path]) -> Path | None:
    """The one whose name the weights' name starts with, or else the folder's only one."""

    def stem(path: Path) -> str:
        return re.sub(r"[_.-]?(architecture|arch|config|structure)$", "", path.stem)

    fitting = [each for each in architectures if weights.name.startswith(stem(each))]
    if fitting:
        return max(fitting, key=lambda each: len(stem(each)))
    return architectures[0] if len({each.stem for each in architectures}) == 1 else None


def _models_among(folder: Path, file_names: list[str]) -> list[FoundModel]:
    """The models that a folder's own files make."""
    from . import shards, tf_checkpoint

    parts = {*shards.listed_by_indexes(folder)}
    indexes = [name for name in file_names if name.endswith(".weights.json")]
    roles = {
        folder / name: _role_of(folder / name)
        for name in file_names
        if name not in parts and not any(shards.is_shard_name(index, name) for index in indexes)
    }
    architectures = [path for path, role in roles.items() if role == "architecture"]
    has_safetensors_index = "model.safetensors.index.json" in file_names
    found = [
        FoundModel(Path(prefix + ".index"))
        for prefix in tf_checkpoint.prefixes_in(folder, is_search=True)
    ]
    for path, role in roles.items():
        if role == "weights":
            found.append(FoundModel(path, _architecture_for(path, architectures)))
        elif role == "export" and not (has_safetensors_index and path.suffix == ".safetensors"):
            found.append(FoundModel(path, is_export=True))
        elif role in ("model", "web"):
            found.append(FoundModel(path))
    if found == [FoundModel(folder / "model.json")]:
        found = [FoundModel(folder)]  # TensorFlow.js calls them all so: the folder has the name.
    return found


def _others_in_model_folder(folder: Path, entries: list[str]) -> list[str]:
    """People also keep checkpoints in the folder that they saved a model to."""
    if "saved_model.pb" in entries:
        return [n for n in entries if n not in ("variables", "assets") and not n.endswith(".pb")]
    if bundle.CONFIG in entries:
        return [n for n in entries if n != "assets" and not bundle.is_model_file(n)]
    return []


def models_below(root: Path, but: Collection[Path] = ()) -> Iterator[FoundModel]:
    """In the order of their names. Hidden folders are passed over, and so are those in `but`."""
    seen = {os.path.realpath(folder) for folder in but}
    waiting = [root]
    while waiting:
        folder = waiting.pop()
        if os.path.realpath(folder) in seen:
            continue
        seen.add(os.path.realpath(folder))
        try:
            entries = sorted(os.listdir(folder), key=names.natural)
            is_model = is_model_folder(folder)
        except OSError:
            yield FoundModel(folder)  # It may hold models, so its error must be reported.
            continue
        if is_model:
            yield FoundModel(folder, is_export=folder.suffix == ".mlpackage")
            entries = _others_in_model_folder(folder, entries)
        entries = [name for name in entries if name[0] != "." and name not in _OTHERS_FOLDERS]
        subfolders = [name for name in entries if os.path.isdir(folder / name)]
        yield from _models_among(folder, [name for name in entries if name not in subfolders])
        waiting += [folder / name for name in reversed(subfolders)]


def latest_version(found: list[FoundModel]) -> FoundModel | None:
    """TensorFlow Serving keeps a model's versions side by side, in folders `1`, `2` and so on."""
    are_versions = all(each.path.name.isdecimal() and each.path.is_dir() for each in found)
    if not are_versions or len({each.path.parent for each in found}) != 1:
        return None
    return max(found, key=lambda each: int(each.path.name))

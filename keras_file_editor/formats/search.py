"""Finding the models in a tree of folders, each once, however many files it has."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from ..base import limits, names
from ..base.errors import KerasFileError
from ..storage.files import Files
from . import packed, partners
from .interface import Probe
from .keras_files import bundle
from .roles import Role, role_of

# Tools keep these for themselves, and a user's models are not in them.
_TOOLS_FOLDERS = ("__MACOSX", "__pycache__", "node_modules", "site-packages", ".git", ".hg", ".svn")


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


class PassedOver(NamedTuple):
    """What may be a model, and is not taken for one. `reason` is a sentence."""

    path: Path
    reason: str


Finding = FoundModel | PassedOver


def is_model_folder(folder: Path) -> bool:
    """Whether everything in the folder belongs to one model."""
    from .keras_files import orbax

    has_weights = any((folder / name).exists() for name in (bundle.WEIGHTS, bundle.INDEX))
    if has_weights and (folder / bundle.CONFIG).exists():
        return True
    is_package = folder.suffix == ".mlpackage"
    return is_package or (folder / "saved_model.pb").exists() or bool(orbax.latest_step(folder))


def _role_of_archive(path: Path, around: tuple[int, ...]) -> Role | None:
    """Unpack it and look. `around` has the sizes of the archives that it came out of."""
    with contextlib.closing(Files()) as files:
        try:
            probe, folder = Probe(path, files), files.scratch_folder().path
            limits.check(len(around) + 1, limits.ARCHIVE_DEPTH, "The nesting of its archives")
            around = (*around, probe.window.size)
            packed.unpack(probe, folder, stored_bytes=around[0])
            inside = [*models_below(folder, around=around)]
        except (KerasFileError, OSError):
            return Role.MODEL  # Opening it then reports the fault.
    if not inside:
        return None
    return Role.EXPORT if all(each.is_export for each in inside) else Role.MODEL


def _tensorflow_checkpoints(folder: Path) -> Iterator[Finding]:
    from .tensorflow import tf_checkpoint

    prefixes = tf_checkpoint.prefixes_in(folder)
    successors = tf_checkpoint.successors(folder, prefixes)
    for prefix in prefixes:
        index = Path(f"{prefix}.index")
        if prefix in successors:
            latest = Path(successors[prefix]).name
            reason = (
                f"The folder calls {latest} its latest checkpoint. Name this one to work on it."
            )
            yield PassedOver(index, reason)
        else:
            yield FoundModel(index)


def _among_files(folder: Path, file_names: list[str], around: tuple[int, ...]) -> list[Finding]:
    """The models that a folder's own files make."""
    from .keras_files import shards

    parts = {*shards.listed_by_indexes(folder)}
    indexes = [name for name in file_names if name.endswith(".weights.json")]
    roles = {
        folder / name: role_of(folder / name)
        for name in file_names
        if name not in parts and not any(shards.is_shard_name(index, name) for index in indexes)
    }
    architectures = [path for path, role in roles.items() if role is Role.ARCHITECTURE]
    has_safetensors_index = "model.safetensors.index.json" in file_names
    found, paired = [*_tensorflow_checkpoints(folder)], set()
    for path, role in roles.items():
        if role is Role.ARCHIVE:
            role = _role_of_archive(path, around)
        if role and path.name.startswith("."):
            found.append(PassedOver(path, "It is hidden. Name it to work on it."))
        elif role is Role.MODEL:
            found.append(FoundModel(path))
        elif role is Role.WEIGHTS:
            architecture = partners.architecture_for(path, architectures)
            paired.add(architecture and architecture.stem)
            found.append(FoundModel(path, architecture))
        elif role is Role.EXPORT and not (has_safetensors_index and path.suffix == ".safetensors"):
            found.append(FoundModel(path, is_export=True))
        elif role is Role.FOREIGN:
            found.append(PassedOver(path, "It is in a format that we do not read."))
    if found == [FoundModel(folder / "model.json")]:
        found = [FoundModel(folder)]  # TensorFlow.js calls them all so: the folder has the name.
    reason = "It is an architecture, and no weights file is named after it."
    return found + [PassedOver(path, reason) for path in architectures if path.stem not in paired]


def _earlier_orbax_steps(folder: Path) -> Iterator[PassedOver]:
    from .keras_files import orbax

    steps = orbax.steps_in(folder)
    for step in steps[:-1]:
        yield PassedOver(step, f"The latest step is {steps[-1].name}. Name this one to work on it.")


def _others_in_model_folder(folder: Path, entries: list[str]) -> list[str]:
    """People also keep checkpoints in the folder that they saved a model to."""
    if "saved_model.pb" in entries:
        return [n for n in entries if n != "variables" and not n.endswith(".pb")]
    if bundle.CONFIG in entries:
        return [n for n in entries if n != "assets" and not bundle.is_model_file(n)]
    return []


def _in_folder(folder: Path, around: tuple[int, ...]) -> tuple[list[Finding], list[Path]]:
    """(what the folder is or holds itself, the subfolders that are still to be searched)"""
    found: list[Finding] = []
    try:
        entries = sorted(os.listdir(folder), key=names.natural)
        is_model = is_model_folder(folder)
    except OSError:
        return [FoundModel(folder)], []  # It may hold models, so its error must be reported.
    if is_model:
        found.append(FoundModel(folder, is_export=folder.suffix == ".mlpackage"))
        found += _earlier_orbax_steps(folder)
        entries = _others_in_model_folder(folder, entries)
    subfolders, file_names = [], []
    for name in entries:
        if name in _TOOLS_FOLDERS or name.startswith("._"):  # macOS keeps attributes in those.
            continue
        if os.path.isdir(folder / name):
            subfolders.append(folder / name)
        else:
            file_names.append(name)
    return found + _among_files(folder, file_names, around), subfolders


def search(
    root: Path, but: Collection[Path] = (), around: tuple[int, ...] = ()
) -> Iterator[Finding]:
    """All below `root` that is or may be a model, in the order of the names.

    Args:
        but: Folders to leave out.
        around: The sizes of the archives that `root` was unpacked from, outermost first.
    """
    searched = {os.path.realpath(folder): folder for folder in but}
    # A link such as `latest` waits until the end, so that the folder `v3` keeps its own name.
    waiting, links, hidden = [root], collections.deque[Path](), []
    while waiting or links:
        folder = waiting.pop() if waiting else links.popleft()
        if same := searched.get(os.path.realpath(folder)):
            if folder.is_symlink():
                yield PassedOver(folder, f"It is a link to {same}.")
            continue
        searched[os.path.realpath(folder)] = folder
        found, subfolders = _in_folder(folder, around)
        yield from found
        for subfolder in reversed(subfolders):
            if subfolder.name.startswith("."):
                hidden.append(subfolder)
            elif subfolder.is_symlink():
                links.append(subfolder)
            else:
                waiting.append(subfolder)
    for folder in hidden:
        if not folder.is_symlink() and next(models_below(folder, around=around), None):
            yield PassedOver(folder, "It is a hidden folder with a model. Name it to search it.")


def models_below(root: Path, *, around: tuple[int, ...] = ()) -> Iterator[FoundModel]:
    return (each for each in search(root, around=around) if isinstance(each, FoundModel))


def latest_version(found: list[FoundModel]) -> FoundModel | None:
    """TensorFlow Serving keeps a model's versions side by side, in folders `1`, `2` and so on."""
    are_versions = all(each.path.name.isdecimal() and each.path.is_dir() for each in found)
    if not are_versions or len({each.path.parent for each in found}) != 1:
        return None
    return max(found, key=lambda each: int(each.path.name))

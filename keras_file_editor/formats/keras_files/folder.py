"""Model folders: `model.save(..., zipped=False)` and KerasHub presets."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...base import limits
from ...base.blob import Blob, MemoryBlob
from ...base.errors import KerasFileError, warn
from ...model.checkpoint import Checkpoint
from ...storage import atomic, folder_swap
from ...storage.files import Files
from ...storage.windows import Window
from ..interface import Format, Probe, RemoteProbe, Target, is_file_name
from . import bundle, shards

# These belong to the place, not the model: they are left out of copies, and kept in a swap.
_TOOL_FOLDERS = (".git", ".cache")
_DESKTOP_FILES = (".DS_Store", "Thumbs.db", "desktop.ini")
# What KerasHub writes into a preset, or publishes with one, besides the model itself.
_PRESET_FILES = (
    "tokenizer.json",
    "preprocessor.json",
    "image_converter.json",
    "audio_converter.json",
    "video_converter.json",
    "README.md",
    "LICENSE",
)
_SMALL_BYTES = 64 << 10


def holds_model(folder: Path) -> bool:
    return (folder / bundle.WEIGHTS).exists() or (folder / bundle.INDEX).exists()


def _member_names(folder: Path) -> list[str]:
    """Its files, and its empty folders with a closing slash."""
    found: list[str] = []
    for parent, subfolders, filenames in os.walk(folder):
        prefix = Path(parent).relative_to(folder).as_posix() + "/"
        if prefix == "./":
            prefix, subfolders[:] = "", [n for n in subfolders if n not in _TOOL_FOLDERS]
        elif not subfolders and not filenames:
            found.append(prefix)
        found += [prefix + name for name in filenames]
        found += [prefix + name for name in subfolders if Path(parent, name).is_symlink()]
        limits.check(len(found), limits.ENTRIES, "The number of files in the folder")
    return sorted(found)


def _is_desktop_file(name: str) -> bool:
    return name.rpartition("/")[2] in _DESKTOP_FILES


def _with_neighbours_apart(checkpoint: Checkpoint) -> Checkpoint:
    """People save a model into their project's folder, so its other files are not the model's."""
    is_preset = checkpoint.metadata is not None and bundle.is_preset_metadata(checkpoint.metadata)
    members, neighbours = {}, {}
    for name, blob in checkpoint.members.items():
        if is_preset and (name in _PRESET_FILES or bundle.is_model_file(name)):
            members[name] = blob
        else:
            neighbours[name] = blob
    return replace(checkpoint, members=members, neighbours=neighbours)


def read(folder: Path, files: Files) -> Checkpoint:
    members: dict[str, Blob] = {}
    files.folder = folder.resolve()
    for name in itertools.filterfalse(_is_desktop_file, _member_names(folder)):
        path = files.folder / name
        if name.endswith("/"):
            members[name] = MemoryBlob(b"")
            continue
        if not path.is_file():
            raise KerasFileError(
                f"{name!r} is a broken link, a link to a folder, or a device. Put the files "
                "themselves there."
            )
        if name.endswith(".h5") or path.stat().st_size > _SMALL_BYTES:
            members[name] = Window(files.open(path, one_of_many=name != bundle.WEIGHTS))
        else:
            members[name] = MemoryBlob(path.read_bytes())

    def window_of(name: str) -> Window:
        member = members[name]
        return member if isinstance(member, Window) else Window(files.open(folder / name))

    checkpoint = bundle.read(members, window_of)
    for name in members.keys() - checkpoint.members.keys():
        files.watch(files.folder / name)
    return _with_neighbours_apart(checkpoint)


def _read_remote(probe: RemoteProbe) -> Checkpoint:
    listed = [
        name
        for name in probe.names or ()
        if name.partition("/")[0] not in _TOOL_FOLDERS and not _is_desktop_file(name)
    ]
    limits.check(len(listed), limits.ENTRIES, "The number of files in the folder")
    if outside := [name for name in listed if not all(map(is_file_name, name.split("/")))]:
        raise KerasFileError(f"Its file {outside[0]!r} points outside the folder.")
    members = {name: Window(probe.files.open_url(probe.url / name)) for name in listed}
    return _with_neighbours_apart(bundle.read(members, members.__getitem__))


def _recognises(probe: Probe) -> bool:
    if isinstance(probe, RemoteProbe):
        return bool({bundle.WEIGHTS, bundle.INDEX}.intersection(probe.names or ()))
    return holds_model(probe.path)


def _read(probe: Probe) -> Checkpoint:
    return _read_remote(probe) if isinstance(probe, RemoteProbe) else read(probe.path, probe.files)


def _is_a_users_asset(name: str) -> bool:
    """Whether it is a file such as `assets/labels.txt`, which none of Keras's layers writes."""
    is_of_a_layer = name.startswith(("assets/layers/", "assets/tokenizer/"))
    return name.startswith("assets/") and not (
        is_of_a_layer or name.endswith(("/", "/vocabulary.txt"))
    )


def _require_replaceable(checkpoint: Checkpoint, target: Path, is_source: bool) -> None:
    if target.exists() and not target.is_dir():
        raise KerasFileError("it is a file. Choose another name for the folder.", file=target)
    atomic.require_replaceable(target)
    if folder_swap.previous_name(target).exists() and target.exists():
        raise KerasFileError(
            f"{folder_swap.previous_name(target)} is in the way. If an interrupted save left it, "
            "it holds the folder as it was before: delete it or move it."
        )
    is_model = holds_model(target)
    new_names = {*checkpoint.members, *bundle.assets(checkpoint.root)}
    for name in itertools.filterfalse(_is_desktop_file, _member_names(target)):
        is_written = name in new_names and not is_source
        is_the_models = bundle.is_model_file(name) and (is_source or not _is_a_users_asset(name))
        if is_model and (is_written or is_the_models):
            atomic.require_replaceable(target / name)
        elif not is_source:
            raise KerasFileError(
                f"it holds unrelated files, such as {name!r}, and saving would replace the "
                "whole folder. Choose a new or empty folder.",
                file=target,
            )


def _shard_bytes(checkpoint: Checkpoint, target: Target) -> int | None:
    """None for a single weights file, which is all that `load_model` reads."""
    size = shards.shard_bytes_for(checkpoint, target)
    if target.max_shard_size is None:
        return size if checkpoint.format == FORMAT.name else None
    if sum(weight.tensor.nbytes for weight in checkpoint.root.all_weights().values()) <= (
        size or 0
    ):
        return None
    if not (checkpoint.metadata and bundle.is_preset_metadata(checkpoint.metadata)):
        warn(
            f"{target.path} gets sharded weights, which `load_model` does not read. Load them "
            f"with `model.load_weights('{target.path / bundle.INDEX}')`."
        )
    return size


def write(checkpoint: Checkpoint, to: Target) -> None:
    """Over the folder that was opened, only the model's own files are replaced."""
    target, files, shard_bytes = to.path.resolve(), to.files, _shard_bytes(checkpoint, to)
    is_source = target == files.folder and target.is_dir()
    checkpoint = replace(checkpoint, members={**checkpoint.neighbours, **checkpoint.members})
    _require_replaceable(checkpoint, target, is_source)
    if is_source:
        checkpoint = replace(checkpoint, members={})
    written: set[str] = set()

    def new_files() -> Iterator[tuple[str, Blob]]:
        # Keras reads a folder's JSON as text, which fails on a BOM.
        for name, blob in bundle.files(checkpoint, shard_bytes, strip_bom=True):
            if not _is_desktop_file(name):
                written.add(name)
                yield name, blob

    def kept() -> list[str]:
        found = [name for name in _TOOL_FOLDERS if (target / name).is_dir()]
        if not is_source:
            return [*found, *filter(_is_desktop_file, _member_names(target))]
        files.check_unchanged()
        others = [name for name in _member_names(target) if not files.is_watched(target / name)]
        if clashes := written.intersection(others):
            raise KerasFileError(
                f"{target / min(clashes)} was added since the folder was opened, and saving would "
                "replace it. Move it, or save to another folder."
            )
        return found + others

    new_mode = atomic.mode_of(target / bundle.WEIGHTS) or atomic.mode_of(target / bundle.INDEX)
    folder_swap.write_folder(target, new_files(), kept, new_mode, (bundle.WEIGHTS, bundle.INDEX))
    for name in written if is_source else ():
        files.watch(target / name)


FORMAT: Format = Format(
    "folder",
    "model folder",
    recognises=_recognises,
    read=_read,
    write=write,
    holds_model=True,
    can_shard=True,
)

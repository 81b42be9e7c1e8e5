"""Model folders: `model.save(..., zipped=False)` and KerasHub presets."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from .. import limits
from ..checkpoint import Blob, Checkpoint, MemoryBlob
from ..errors import KerasFileError
from . import atomic, bundle, shards
from .source import Files, Window

_NOT_THE_MODEL = (".git", ".cache")  # They belong to the place: left out of copies, kept in swaps.
_SMALL_BYTES = 64 << 10


def holds_model(folder: Path) -> bool:
    return (folder / bundle.WEIGHTS).exists() or (folder / bundle.INDEX).exists()


def _member_names(folder: Path) -> list[str]:
    """Its files, and its empty folders with a closing slash."""
    found: list[str] = []
    for parent, subfolders, filenames in os.walk(folder):
        prefix = Path(parent).relative_to(folder).as_posix() + "/"
        if prefix == "./":
            prefix, subfolders[:] = "", [n for n in subfolders if n not in _NOT_THE_MODEL]
        elif not subfolders and not filenames:
            found.append(prefix)
        found += [prefix + name for name in filenames]
        found += [prefix + name for name in subfolders if Path(parent, name).is_symlink()]
        limits.check(len(found), limits.ENTRIES, "The number of files in the folder")
    return sorted(found)


def read(folder: Path, files: Files) -> Checkpoint:
    members: dict[str, Blob] = {}
    windows: dict[str, Window] = {}
    for name in _member_names(folder):
        path = folder / name
        if name.endswith("/"):
            members[name] = MemoryBlob(b"")
        elif not path.is_file():
            raise KerasFileError(
                f"{name!r} is a broken link, a link to a folder, or a device. Put the files "
                "themselves there."
            )
        elif name.endswith((".h5", ".weights.json", bundle.CONFIG)) or (
            path.stat().st_size > _SMALL_BYTES
        ):
            members[name] = windows[name] = files.open(path)
        else:  # Holding every small file open would run out of descriptors.
            members[name] = MemoryBlob(path.read_bytes())
    checkpoint = bundle.read(members, lambda n: windows.get(n) or files.open(folder / n))
    return replace(checkpoint, format="folder")


def write(checkpoint: Checkpoint, target: Path, shard_bytes: int | None) -> None:
    target = Path(os.path.realpath(target))
    if target.exists() and not target.is_dir():
        raise KerasFileError(f"{target} is a file. Choose another name for the folder.")
    if atomic.previous_name(target).exists() and target.exists():
        raise KerasFileError(
            f"{atomic.previous_name(target)} is in the way. If an interrupted save left it, it "
            "holds the folder as it was before: delete it or move it."
        )
    own = {bundle.CONFIG, bundle.METADATA, bundle.WEIGHTS, bundle.INDEX, *checkpoint.members}
    is_model = holds_model(target)
    for name in _member_names(target):
        replaced = name in own or name.startswith("assets/")
        if not is_model or not (replaced or shards.is_shard_name(bundle.INDEX, name)):
            raise KerasFileError(
                f"{target} holds unrelated files, such as {name!r}, and saving would replace the "
                "whole folder. Choose a new or empty folder."
            )
    # Keras reads a folder's JSON as text, which fails on a BOM.
    members = bundle.files(checkpoint, shard_bytes, strip_bom=True)
    atomic.write_folder(target, members, keep=_NOT_THE_MODEL)

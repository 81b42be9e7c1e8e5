"""The `.keras` zip archive."""

from __future__ import annotations

import itertools
import re
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from zlib_ng.zlib_ng import crc32

from ...base import limits, names
from ...base.blob import Blob
from ...base.errors import KerasFileError
from ...model.checkpoint import Checkpoint
from ...storage import atomic
from ...storage.files import Files
from ...storage.windows import COPY_BYTES, Window
from ..detect import HEAD_BYTES
from ..interface import Format
from . import bundle

_ZIP_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError),
    *(NotImplementedError, ValueError, OverflowError),
)
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class _Compressed:
    def __init__(self, archive: zipfile.ZipFile, info: zipfile.ZipInfo, path: str) -> None:
        self._archive, self._info, self._path, self.size = archive, info, path, info.file_size

    def chunks(self) -> Iterator[bytes]:
        try:
            with self._archive.open(self._info) as member:
                while chunk := member.read(COPY_BYTES):
                    yield chunk
        except KerasFileError:
            raise
        except _ZIP_ERRORS as error:
            raise KerasFileError(
                f"{self._info.filename!r} is damaged ({error}). Get a new copy.", file=self._path
            ) from None


def _safe_name(info: zipfile.ZipInfo) -> str:
    name = info.filename.replace("\\", "/")
    keys = [key for key in name.split("/") if key not in ("", ".")]
    is_absolute = re.match(r"/|[A-Za-z]:/", name) or Path(name).anchor
    if is_absolute or ".." in keys or stat.S_ISLNK(info.external_attr >> 16):
        raise KerasFileError(
            f"Its member {info.filename!r} points outside the archive, so the file is refused."
        )
    if info.flag_bits & 1:
        raise KerasFileError(f"Its member {name!r} is encrypted. Unpack it and open the folder.")
    return "/".join(keys) + ("/" if name.endswith("/") else "")


def _member(archive: zipfile.ZipFile, info: zipfile.ZipInfo, whole: Window) -> Blob:
    if info.compress_type == zipfile.ZIP_DEFLATED:
        return _Compressed(archive, info, whole.file.name)
    if info.compress_type != zipfile.ZIP_STORED:
        raise KerasFileError(
            f"Its member {info.filename!r} is neither stored nor deflated. Unpack the archive "
            "and open the folder."
        )
    magic, *lengths = _LOCAL_HEADER.unpack(whole.read(info.header_offset, _LOCAL_HEADER.size))
    start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
    if magic != b"PK\x03\x04" or start + info.file_size > whole.size:
        raise zipfile.BadZipFile(f"{info.filename!r} is not where the directory says")
    return Window(
        whole.file, whole.start + start, info.file_size, crc=info.CRC, member=info.filename
    )


def members_of(whole: Window) -> dict[str, Blob]:
    members: dict[str, Blob] = {}
    try:
        archive = zipfile.ZipFile(whole.as_file())
        limits.check(len(archive.infolist()), limits.ENTRIES, "The number of archive members")
        declared = sum(info.file_size for info in archive.infolist())
        limits.check_expansion(declared, whole.size, "The archive")
        for info in archive.infolist():
            if (name := _safe_name(info)) in members:
                raise KerasFileError(f"It holds {name!r} twice, so which one counts is unclear.")
            if name.strip("/"):
                members[name] = _member(archive, info, whole)
    except KerasFileError:
        raise
    except _ZIP_ERRORS as error:
        raise KerasFileError(
            f"The zip archive is truncated or damaged ({error}). Copy or download it again."
        ) from None
    return members


def head_of(member: Blob) -> bytes:
    if isinstance(member, Window):
        return member.read(0, HEAD_BYTES)
    return bytes(next(iter(member.chunks()), b""))[:HEAD_BYTES]


def holds_keras_files(members: Mapping[str, Blob]) -> bool:
    return any(names.split(name)[1] in (bundle.WEIGHTS, bundle.INDEX) for name in members)


def is_exported_program(members: Mapping[str, Blob]) -> bool:
    """Whether the zip is a `.pt2` from `torch.export.save`."""
    marks = "archive_format", "serialized_exported_program.json"
    return any(names.split(name)[1] in marks for name in members)


def pytorch_pickle_in(members: Mapping[str, Blob]) -> str | None:
    """The member that describes the tensors, if PyTorch wrote this zip.

    Anyone may have a `data.pkl`. PyTorch's has a `version` or numbered storages beside it.
    """
    for name in members:
        folder, key = names.split(name)
        if key == "data.pkl" and "/" not in folder:
            usual = "version", ".data/version", "data/0", "constants.pkl"
            marks = (names.join(folder, mark) for mark in usual)
            if any(mark in members for mark in marks):
                return name
    return None


def _model_folder(members: dict[str, Blob]) -> str:
    """The folder inside the archive that holds the model: none, unless it was zipped by hand."""
    found = {p for p, key in map(names.split, members) if key in (bundle.WEIGHTS, bundle.INDEX)}
    if len(found) > 1 and "" not in found:
        raise KerasFileError(f"It holds several models: {sorted(found)}. Unpack it and open one.")
    return min(found, default="")


def _relative_to(folder: str, members: dict[str, Blob]) -> dict[str, Blob]:
    """The members as the model's folder sees them. Nothing from outside may pass for its own."""
    prefix = f"{folder}/"
    found = {n.removeprefix(prefix): blob for n, blob in members.items() if n.startswith(prefix)}
    taken = {name.partition("/")[0] for name in found}
    aside = next(
        n for count in itertools.count() if (n := names.numbered("outside", count)) not in taken
    )
    for name, blob in members.items():
        if not name.startswith(prefix):
            clashes = bundle.is_model_file(name) or name.partition("/")[0] in (*taken, aside)
            found[f"{aside}/{name}" if clashes else name] = blob
    return found


def read(whole: Window, files: Files) -> Checkpoint:
    members = members_of(whole)
    if folder := _model_folder(members):
        members = _relative_to(folder, members)
    parents = {parent for name in members for parent in names.ancestors(names.split(name)[0])[:99]}
    filled = {parent for name in members if (parent := names.split(name.rstrip("/"))[0])}
    members = {n: b for n, b in members.items() if n and not (n[-1] == "/" and n[:-1] in filled)}
    if clash := parents & members.keys():
        raise KerasFileError(f"Its member {min(clash)!r} is both a file and a folder.")

    def window_of(name: str) -> Window:
        if isinstance(member := members[name], Window):
            return member
        # HDF5 needs random access, which a deflated member does not give.
        return Window(files.spool(whole.file.name, member.chunks()))

    packaging = (f"the model is inside the folder {folder!r} of the archive",) if folder else ()
    return replace(bundle.read(members, window_of), packaging=packaging)


def _fill(member: Any, archive_file: BinaryIO, blob: Blob) -> None:
    """zipfile's own CRC takes longer than the copy, so it is handed a finished one instead."""
    if not all(hasattr(member, name) for name in ("_crc", "_file_size")):
        return member.writelines(blob.chunks())

    def counted() -> Iterator[atomic.Chunk]:
        for chunk in blob.chunks():
            member._crc = crc32(chunk, member._crc)
            member._file_size += len(chunk)
            yield chunk

    archive_file.writelines(atomic.read_ahead(counted()))


def write(checkpoint: Checkpoint, target: Path) -> None:
    with atomic.replacing(target) as handle, zipfile.ZipFile(handle, "w") as archive:
        for name, blob in bundle.files(checkpoint):
            if name.encode(errors="replace").decode() != name:
                raise KerasFileError(
                    f"a zip archive cannot hold {name!r}, whose name is not UTF-8. "
                    "Rename that file, or save as a folder.",
                    file=target,
                )
            info = zipfile.ZipInfo(name)
            info.file_size = blob.size  # From this, zipfile knows when it needs zip64.
            info.external_attr = (0o40755 if name.endswith("/") else 0o100644) << 16
            with archive.open(info, "w") as member:
                _fill(member, handle, blob)


FORMAT = Format(
    "keras",
    ".keras archive",
    recognises=lambda probe: probe.container == "zip",
    read=lambda probe: read(probe.window, probe.files),
    write=lambda checkpoint, target: write(checkpoint, target.path),
    suffixes=(".keras",),
    holds_model=True,
)

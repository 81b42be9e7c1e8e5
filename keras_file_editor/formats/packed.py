"""Unpacking a zip, a tar or a compressed file that lies around a model."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ..base import limits, names
from ..base.errors import KerasFileError
from ..storage.windows import COPY_BYTES
from . import archive, bundle, detect
from .interface import Probe, is_file_name

_MODULES_BY_MAGIC = {b"\x1f\x8b\x08": "gzip", b"BZh": "bz2", b"\xfd7zXZ\x00": "lzma"}
_DECOMPRESSED = "decompressed"
_MODEL_FILE = re.compile(
    r"(^|/)(saved_model\.pb|model\.json|_CHECKPOINT_METADATA)$"
    r"|\.(keras|h5|hdf5|weights\.json|index|tflite|pb|pt|pth|safetensors|pkl|joblib)(\.gz)?$"
)


def _compression(probe: Probe) -> str | None:
    """The module of the standard library that decompresses it."""
    return next((m for magic, m in _MODULES_BY_MAGIC.items() if probe.head.startswith(magic)), None)


def looks_like_a_model(member: str) -> bool:
    return bool(_MODEL_FILE.search(member))


def is_packed(probe: Probe) -> bool:
    """A `.keras` and a PyTorch file are zips too, but they are read where they are."""
    if probe.container != "zip":
        return probe.container == "tar" or (not probe.container and bool(_compression(probe)))
    keys = [names.split(name)[1] for name in archive.members_of(probe.window)]
    if {bundle.WEIGHTS, bundle.INDEX, "data.pkl"}.intersection(keys):
        return False
    return any(map(looks_like_a_model, keys))


class _Counted(io.RawIOBase):
    """Stops a stream that expands beyond the limit, which no header has to declare."""

    def __init__(self, stream: IO[bytes], stored_bytes: int) -> None:
        self._stream, self._stored_bytes, self._count = stream, stored_bytes, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        self._count += len(data)
        limits.check_expansion(self._count, self._stored_bytes, "The archive")
        buffer[: len(data)] = data
        return len(data)


@contextlib.contextmanager
def _content(probe: Probe, stored_bytes: int) -> Iterator[io.BufferedReader]:
    """The file's bytes, decompressed if need be."""
    import lzma
    import tarfile

    stream: Any = io.BufferedReader(probe.window.as_file(), COPY_BYTES)
    if module := _compression(probe):
        stream = importlib.import_module(module).open(stream)
    try:
        yield io.BufferedReader(_Counted(stream, stored_bytes), COPY_BYTES)
    except (EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # It is the disk that failed, or is full.
            raise
        raise KerasFileError(
            f"The archive is truncated or damaged ({error}). Copy or download it again."
        ) from None


def _is_tar(content: io.BufferedReader) -> bool:
    return detect.is_tar(content.peek(detect.HEAD_BYTES))


@contextlib.contextmanager
def _new_file(folder: Path, member: str) -> Iterator[IO[bytes]]:
    keys = [key for key in member.replace("\\", "/").split("/") if key not in ("", ".")]
    if member.startswith("/") or not keys or not all(map(is_file_name, keys)):
        raise KerasFileError(
            f"Its member {member!r} points outside the archive, so the file is refused."
        )
    path = folder.joinpath(*keys)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("xb")
    except (FileExistsError, NotADirectoryError):
        raise KerasFileError(
            f"It holds {member!r} twice, so which one counts is unclear."
        ) from None
    with file:
        yield file


def _unpack_tar(content: io.BufferedReader, folder: Path) -> None:
    import tarfile

    with tarfile.open(fileobj=content, mode="r|") as held:
        for count, member in enumerate(held, 1):
            limits.check(count, limits.ENTRIES, "The number of archive members")
            if member.isdir():
                continue
            if not member.isfile() or member.issparse():
                raise KerasFileError(
                    f"Its member {member.name!r} is a link, a device or a sparse file, so the "
                    "archive is refused. If you trust it, unpack it and open the folder."
                )
            source = held.extractfile(member)
            assert source
            with _new_file(folder, member.name) as file:
                shutil.copyfileobj(source, file, COPY_BYTES)
    while content.read(COPY_BYTES):  # The checksum of a compressed stream is at its very end.
        pass


def _unpack_zip(probe: Probe, folder: Path, stored_bytes: int) -> None:
    members = archive.members_of(probe.window)
    # zipfile gives no more of a member than the size that the archive declares for it.
    limits.check_expansion(sum(m.size for m in members.values()), stored_bytes, "The archive")
    for name, member in members.items():
        if not name.endswith("/"):
            with _new_file(folder, name) as file:
                file.writelines(member.chunks())


def unpack(probe: Probe, folder: Path, stored_bytes: int) -> None:
    """Write the archive's files into the empty folder."""
    if probe.container == "zip":
        _unpack_zip(probe, folder, stored_bytes)
        return
    with _content(probe, stored_bytes) as content:
        if _is_tar(content):
            _unpack_tar(content, folder)
        else:
            with _new_file(folder, _DECOMPRESSED) as file:
                shutil.copyfileobj(content, file, COPY_BYTES)


def decompressed_file(probe: Probe, folder: Path) -> Path | None:
    """What `unpack` has made of a single compressed file, such as an `.h5.gz`."""
    is_single = _compression(probe) and os.listdir(folder) == [_DECOMPRESSED]
    return folder / _DECOMPRESSED if is_single else None


def may_hold_a_model(probe: Probe) -> bool:
    """Goes by the names in an archive, so that a packed data set is not taken for a model."""
    import tarfile

    if probe.container == "zip":
        return any(map(looks_like_a_model, archive.members_of(probe.window)))
    with _content(probe, probe.window.size) as content:
        if not _is_tar(content):
            return looks_like_a_model(probe.place.name.rpartition(".")[0])
        with tarfile.open(fileobj=content, mode="r|") as held:
            return any(looks_like_a_model(member.name) for member in held)

"""Unpacking a zip, a tar or a compressed file that lies around a model."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import re
import shutil
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from ..base import limits
from ..base.blob import Blob
from ..base.errors import KerasFileError
from ..storage.windows import COPY_BYTES
from . import detect
from .interface import Probe, is_file_name
from .keras_files import archive

_MODULES_BY_MAGIC = {
    b"\x1f\x8b\x08": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ\x00": "lzma",
    b"\x5d\x00\x00": "lzma",  # Its older format, which joblib also writes.
}
_DECOMPRESSED = "decompressed"
# These show that an archive is about a model even if the file is damaged, or has no magic bytes.
_MODEL_FILE = re.compile(
    r"(^|/)(saved_model\.pb|model\.json|_CHECKPOINT_METADATA)$"
    r"|\.(keras|h5|hdf5|weights\.json|index|onnx|tflite|pb|pt|pth|safetensors)(\.gz)?$",
    re.IGNORECASE,
)


def _is_zlib(head: bytes) -> bool:
    """joblib's default. Its two magic bytes are also the text `x^`, so the start is tried."""
    if not head.startswith(b"\x78"):
        return False
    try:
        return bool(zlib.decompressobj().decompress(head, 1))
    except zlib.error:
        return False


def _compression(head: bytes) -> str | None:
    """The module of the standard library that decompresses a file which starts so."""
    if detect.is_safetensors(head):  # It starts with a length, which can look like any magic.
        return None
    if _is_zlib(head):
        return "zlib"
    return next((m for magic, m in _MODULES_BY_MAGIC.items() if head.startswith(magic)), None)


def looks_like_a_model(member: str) -> bool:
    return bool(_MODEL_FILE.search(member))


def _may_be_a_model(member: str, head: bytes) -> bool:
    """Whether a member is worth unpacking, by its first bytes or else by its name."""
    is_archive = bool(_compression(head)) or detect.is_tar(head)
    return is_archive or detect.starts_like_a_model(head) or looks_like_a_model(member)


def _zip_may_hold_a_model(members: Mapping[str, Blob]) -> bool:
    return any(
        _may_be_a_model(name, archive.head_of(member))
        for name, member in members.items()
        if not name.endswith(("/", ".npy"))
    )


def is_packed(probe: Probe) -> bool:
    """A `.keras` and a PyTorch file are zips too, but they are read where they are."""
    if probe.container != "zip":
        return probe.container == "tar" or (not probe.container and bool(_compression(probe.head)))
    members = archive.members_of(probe.window)
    is_from_pytorch = archive.pytorch_pickle_in(members) or archive.is_exported_program(members)
    if archive.holds_keras_files(members) or is_from_pytorch:
        return False
    return _zip_may_hold_a_model(members)


class _ZlibStream(io.RawIOBase):
    """The standard library has a file object for each compression except plain zlib."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._unpacker = stream, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data and not self._unpacker.eof:
            packed = self._unpacker.unconsumed_tail or self._stream.read(COPY_BYTES)
            data = self._unpacker.decompress(packed, len(buffer))
            if not packed and not data:
                raise EOFError("the compressed data ends too early")
        buffer[: len(data)] = data
        return len(data)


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
    module = _compression(probe.head)
    if module == "zlib":
        stream = io.BufferedReader(_ZlibStream(stream), COPY_BYTES)
    elif module:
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
    is_single = _compression(probe.head) and os.listdir(folder) == [_DECOMPRESSED]
    return folder / _DECOMPRESSED if is_single else None


def may_hold_a_model(probe: Probe) -> bool:
    """Goes by the start of each member, so that an archive of photos is never unpacked."""
    import tarfile

    if probe.container == "zip":
        return _zip_may_hold_a_model(archive.members_of(probe.window))
    with _content(probe, probe.window.size) as content:
        if not _is_tar(content):
            name = probe.place.name.rpartition(".")[0]
            return _may_be_a_model(name, content.read(detect.HEAD_BYTES))
        with tarfile.open(fileobj=content, mode="r|") as held:
            for member in held:
                file = held.extractfile(member) if member.isfile() else None
                if _may_be_a_model(member.name, file.read(detect.HEAD_BYTES) if file else b""):
                    return True
    return False

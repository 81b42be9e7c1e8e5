"""Stretches of a file that lazy tensors read from, and the checks that their bytes are right."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from ..base.errors import KerasFileError
from ..tensors.tensor import ArrayTensor, Shape, Tensor, leaves
from .files import ByteSource, Files

COPY_BYTES = 1 << 20
_MOST_FETCHED_TO_CHECK = 1 << 20  # A remote file is not downloaded only for its checksum.


class Window:
    """A stretch of an open file: all of it, or a zip member with its checksum."""

    def __init__(
        self,
        file: ByteSource,
        start: int = 0,
        size: int | None = None,
        *,
        crc: int | None = None,
        member: str = "",
    ) -> None:
        self.file, self.start, self.member = file, start, member
        self.size = file.size if size is None else size
        self._expected_crc = crc
        self._checks: list[_Checksum] = []

    def read_into(self, offset: int, buffer: Any) -> None:
        view = memoryview(buffer).cast("B")
        if offset + len(view) > self.size or self.file.read_into(self.start + offset, view) < len(
            view
        ):
            raise KerasFileError("it is truncated. Copy or download it again.", file=self.file.name)
        for check in tuple(self._checks):
            check.take(offset, view)

    def read(self, offset: int, size: int) -> bytes:
        buffer = bytearray(max(0, min(size, self.size - offset)))
        if buffer:
            self.read_into(offset, buffer)
        return bytes(buffer)

    def chunks(self) -> Iterator[bytes]:
        with verified([self]):
            for offset in range(0, self.size, COPY_BYTES):
                yield self.read(offset, COPY_BYTES)

    def as_file(self) -> io.RawIOBase:
        return _WindowFile(self)


class _Checksum:
    """A window's CRC, kept up from the reads that go forward through it."""

    def __init__(self, window: Window) -> None:
        self.window, self._offset, self._value = window, 0, 0
        self._is_given_up = False

    def take(self, offset: int, data: memoryview | bytes) -> None:
        if self.window.file.is_remote and offset > self._offset + _MOST_FETCHED_TO_CHECK:
            self._is_given_up = True
        if offset >= self._offset and not self._is_given_up:
            for start in range(self._offset, offset, COPY_BYTES):
                skipped = bytearray(min(COPY_BYTES, offset - start))
                self.window.file.read_into(self.window.start + start, skipped)
                self._value = crc32(skipped, self._value)
            self._offset, self._value = offset + len(data), crc32(data, self._value)

    def finish(self) -> None:
        window = self.window
        self.take(window.size, b"")
        if self._is_given_up:
            return
        if window._expected_crc not in (None, self._value):
            raise KerasFileError(
                f"{window.member} fails its CRC check, so some of its bytes "
                "are damaged. Copy or download the file again.",
                file=window.file.name,
            )
        window._expected_crc = None  # Once is enough: every read notices a changed file.


class _WindowFile(io.RawIOBase):
    """For h5py and zipfile. `ZipFile.open` would reread the member on each backward seek."""

    def __init__(self, window: Window) -> None:
        self._window, self._position = window, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._window.size)[whence]
        if position < 0:
            raise OSError("an offset points before the start of the file")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self._window.size - self._position)]
        count = (
            self._window.file.read_into(self._window.start + self._position, view) if view else 0
        )
        self._position += count
        return count


@contextlib.contextmanager
def verified(windows: Iterable[Window]) -> Iterator[None]:
    """Check the windows' checksums from what the block reads, then from whatever it skipped."""
    checks = [_Checksum(window) for window in set(windows) if window._expected_crc is not None]
    for check in checks:
        check.window._checks.append(check)
    try:
        yield
        for check in checks:
            check.finish()
    finally:
        for check in checks:
            check.window._checks.remove(check)


class StoredTensor(Tensor):
    """A tensor whose data is in a window; at `offset`, if its bytes lie there as they are."""

    def __init__(self, shape: Shape, dtype: np.dtype, window: Window, offset: int = 0) -> None:
        super().__init__(shape, dtype)
        self._window, self._offset = window, offset

    def _read(self, start: int, stop: int) -> np.ndarray:
        raw = np.empty((stop - start) * self.dtype.itemsize, np.uint8)
        if len(raw):
            self._window.read_into(self._offset + start * self.dtype.itemsize, raw)
        return raw.view(self.dtype)


def windows_of(tensors: Iterable[Tensor]) -> set[Window]:
    found = (leaf for tensor in tensors for leaf in leaves(tensor))
    return {leaf._window for leaf in found if isinstance(leaf, StoredTensor)}


def spooled(tensors: Mapping[str, Tensor], files: Files) -> dict[str, Tensor]:
    """Copies that no longer depend on any file or model. The large ones wait on disk."""
    large = {k: t for k, t in tensors.items() if t.nbytes > COPY_BYTES and not t.dtype.hasobject}
    blocks = (block for tensor in large.values() for block in tensor._blocks(COPY_BYTES))
    with verified(windows_of(tensors.values())):
        copies: dict[str, Tensor] = {
            k: ArrayTensor(t) for k, t in tensors.items() if k not in large
        }
        if large:
            window, offset = Window(files.spool("A copied object", map(raw_bytes, blocks))), 0
            for key, tensor in large.items():
                copies[key] = StoredTensor(tensor.shape, tensor.dtype, window, offset)
                offset += tensor.nbytes
    return copies


def raw_bytes(block: np.ndarray) -> memoryview:
    return np.ascontiguousarray(block).view(np.uint8).data

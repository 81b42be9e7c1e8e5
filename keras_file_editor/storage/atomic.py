"""Replacing files so that the target is always the old one or the new one."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, BinaryIO

from ..base.blob import Blob
from ..base.errors import KerasFileError

Chunk = bytes | memoryview
_BATCH_BYTES = 4 << 20
_WRITEBACK_BYTES = 8 << 20
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_MOST_TRIES_TO_LOCK = 100


class _EagerFile(io.FileIO):
    """Starts the disk on each stretch as it is written, so the final sync has little left."""

    def __init__(self, path: Path) -> None:
        self._started, self._adviser = 0, futures.ThreadPoolExecutor(1)
        super().__init__(path, "x")

    def write(self, data: Any) -> int:
        count = super().write(data)
        # A page that is still being filled must not be sent off, so this stops at a round offset.
        stop = self.tell() // _WRITEBACK_BYTES * _WRITEBACK_BYTES
        if sys.platform == "linux" and stop > self._started:
            # Earlier pages are on the disk by now, and naming them again frees them for reuse.
            start = max(0, self._started - 16 * _WRITEBACK_BYTES)
            advice = self.fileno(), start, stop - start, os.POSIX_FADV_DONTNEED
            self._adviser.submit(os.posix_fadvise, *advice)  # Only advice: a failure is no matter.
            self._started = stop
        return count

    def close(self) -> None:
        self._adviser.shutdown(cancel_futures=True)
        super().close()


def read_ahead(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """The same chunks, made on another core while the caller writes the earlier ones."""
    source = iter(chunks)

    def batch() -> list[Chunk]:
        found, size = [], 0
        for chunk in source:
            found.append(chunk)
            if (size := size + len(chunk)) >= _BATCH_BYTES:
                break
        return found

    ready = batch()
    if sum(map(len, ready)) < _BATCH_BYTES:
        yield from ready
        return
    with futures.ThreadPoolExecutor(1) as worker:
        while ready:
            following = worker.submit(batch)
            yield from ready
            ready = following.result()


def beside(target: Path) -> Path:
    """A name for a temporary file or folder that can be renamed to `target`."""
    return target.with_name(f".{target.name[:50]}.{os.urandom(4).hex()}.tmp")


def mode_of(path: Path) -> int | None:
    try:
        return stat.S_IMODE(path.stat().st_mode)
    except OSError:
        return None


def require_replaceable(target: Path) -> None:
    """A rename would replace anything, so refuse what a plain write would not have replaced."""
    if not target.exists():
        return
    if not target.is_file() and not target.is_dir():
        raise KerasFileError("it is a pipe or a device. Name a file to write.", file=target)
    if not os.access(target, os.W_OK) or not target.stat().st_mode & 0o222:
        raise KerasFileError(
            "it is read-only. Make it writable, or choose another name.", file=target
        )


def sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network mounts cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _synced(path: Path, mode: int | None) -> Iterator[BinaryIO]:
    with io.BufferedWriter(_EagerFile(path)) as handle:
        if mode is not None:
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                path.chmod(mode)
        yield handle
        handle.flush()
        try:
            os.fsync(handle.fileno())
        except OSError as error:
            # Any other error, such as a full disk, means that the data may not have arrived.
            if error.errno not in _UNSUPPORTED:
                raise


def write_new(path: Path, blob: Blob, mode: int | None) -> None:
    with _synced(path, mode) as handle:
        handle.writelines(read_ahead(blob.chunks()))


def _put(temporary: Path, target: Path) -> None:
    os.replace(temporary, target)
    sync_folder(target.parent)


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the target's place if the block succeeds."""
    require_replaceable(target)
    target = Path(os.path.realpath(target))
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder to write in", str(target.parent))
    temporary = beside(target)
    try:
        with _synced(temporary, mode_of(target)) as handle:
            yield handle
        _put(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def write_files(folder: Path, files: Iterable[tuple[str, Blob]], new_mode: int | None) -> None:
    """Write a set in which only the last file may replace one; renaming it commits the set."""
    staged: list[tuple[Path, Path]] = []
    renaming = False
    try:
        for name, blob in files:
            staged.append((beside(folder / name), folder / name))
            write_new(staged[-1][0], blob, mode_of(folder / name) or new_mode)
        renaming = True
        for temporary, target in staged:
            _put(temporary, target)
    except BaseException:
        if not renaming or staged[-1][0].exists():
            for temporary, target in staged:
                (target if renaming and not temporary.exists() else temporary).unlink(True)
        raise


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def only_writer(target: Path) -> Iterator[None]:
    """Wait until no other process is saving to `target`. The system frees a killed one's lock."""
    lock = target.with_name(f".{target.name[:50]}.lock")
    if sys.platform == "win32":  # There, a second writer gets FileExistsError instead.
        with open(os.open(lock, os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)):
            yield
        return
    import fcntl

    for tries_left in reversed(range(_MOST_TRIES_TO_LOCK)):
        with open(lock, "ab") as file:
            with contextlib.suppress(OSError):  # Some network mounts have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            # The writer before us deletes the file that we waited on, and then it locks nothing.
            # A mount that numbers its files anew each time never says that this one is in place.
            if _is_at(file, lock) or not tries_left:
                try:
                    yield
                finally:
                    lock.unlink(missing_ok=True)
                return


def free_path(wanted: Path) -> Path:
    """`wanted` if nothing is there, or else the first free one of `m_1.keras`, `m_2.keras`."""
    stem, suffix = wanted.stem, wanted.suffix
    if stem.endswith(".weights"):
        stem, suffix = stem.removesuffix(".weights"), f".weights{suffix}"
    path, count = wanted, 0
    while os.path.lexists(path):
        count += 1
        path = wanted.with_name(f"{stem}_{count}{suffix}")
    return path

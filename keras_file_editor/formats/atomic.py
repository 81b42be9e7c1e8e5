"""Replacing files and folders so that the target is always the old one or the new one."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, BinaryIO

from ..checkpoint import Blob

Chunk = bytes | memoryview
_BATCH_BYTES = 4 << 20
_WRITEBACK_BYTES = 64 << 20


class _EagerFile(io.FileIO):
    """Starts the disk on each stretch as it is written, so the final sync has little left."""

    def __init__(self, path: Path) -> None:
        self._started, self._adviser = 0, futures.ThreadPoolExecutor(1)
        super().__init__(path, "x")

    def write(self, data: Any) -> int:
        count = super().write(data)
        if sys.platform == "linux" and (ahead := self.tell() - self._started) >= _WRITEBACK_BYTES:
            advice = self.fileno(), self._started, ahead, os.POSIX_FADV_DONTNEED
            self._adviser.submit(os.posix_fadvise, *advice)  # Only advice: a failure is no matter.
            self._started += ahead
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


def _beside(target: Path) -> Path:
    return target.with_name(f".{target.name[:50]}.{os.urandom(4).hex()}.tmp")


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network mounts cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _synced(path: Path) -> Iterator[BinaryIO]:
    with io.BufferedWriter(_EagerFile(path)) as handle:
        yield handle
        handle.flush()
        os.fsync(handle.fileno())


def _write(path: Path, blob: Blob) -> None:
    with _synced(path) as handle:
        handle.writelines(read_ahead(blob.chunks()))


def _put(temporary: Path, target: Path) -> None:
    with contextlib.suppress(OSError):
        shutil.copymode(target, temporary)
    os.replace(temporary, target)
    _sync_folder(target.parent)


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the target's place if the block succeeds."""
    target = Path(os.path.realpath(target))
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder to write in", str(target.parent))
    temporary = _beside(target)
    try:
        with _synced(temporary) as handle:
            yield handle
        _put(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def write_files(folder: Path, files: Iterable[tuple[str, Blob]]) -> None:
    """Write a set in which only the last file may replace one; renaming it commits the set."""
    staged: list[tuple[Path, Path]] = []
    renaming = False
    try:
        for name, blob in files:
            staged.append((_beside(folder / name), folder / name))
            _write(staged[-1][0], blob)
        renaming = True
        for temporary, target in staged:
            _put(temporary, target)
    except BaseException:
        if not renaming or staged[-1][0].exists():
            for temporary, target in staged:
                (target if renaming and not temporary.exists() else temporary).unlink(True)
        raise


def previous_name(target: Path) -> Path:
    """Where the old folder waits during a swap that takes two renames."""
    return target.with_name(f"{target.name}.previous")


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, where the system can."""
    if sys.platform != "linux":
        return False
    import ctypes

    current_folder, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = current_folder, os.fsencode(first), current_folder, os.fsencode(second)
    return rename is not None and rename(*paths, exchange) == 0


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def write_folder(target: Path, files: Iterable[tuple[str, Blob]], keep: Iterable[str]) -> None:
    """Swap in a folder of `files`. The old folder's subfolders named in `keep` carry over."""
    staged, previous = _beside(target), previous_name(target)
    staged.mkdir()
    try:
        for name, blob in files:
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            if name.endswith("/"):
                (staged / name).mkdir(exist_ok=True)
            else:
                _write(staged / name, blob)
        for folder, _, _ in os.walk(staged):
            _sync_folder(Path(folder))
        for name in keep:
            if (target / name).is_dir():
                shutil.copytree(target / name, staged / name, True, copy_function=_link_or_copy)
        if not target.exists():
            os.rename(staged, target)
            return
        shutil.copymode(target, staged)
        if not _exchange(staged, target):
            os.rename(target, previous)
            try:
                os.rename(staged, target)
            except BaseException:
                if not target.exists():
                    os.rename(previous, target)
                raise
            os.rename(previous, staged)
    finally:
        _sync_folder(target.parent)
        shutil.rmtree(staged, ignore_errors=True)

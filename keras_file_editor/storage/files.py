"""Where bytes come from: files that stay readable, and notice when they change."""

from __future__ import annotations

import io
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NoReturn, Protocol

from ..base.errors import KerasFileError
from ..base.url import Url
from .scratch import ScratchFolder

if TYPE_CHECKING:
    from .remote import RemoteFile

Stamp = tuple[int, ...]
_SPARE_DESCRIPTORS = 48  # Left for the save itself and for the rest of the program.


class ByteSource(Protocol):
    """Bytes that can be read at any offset, and that are the same at every read."""

    name: str  # What messages call it.
    size: int
    is_remote: bool

    def read_into(self, offset: int, buffer: Any) -> int:
        """Fill the buffer as far as there are bytes. Raises if the source has changed."""

    def whole(self) -> Any:
        """All the bytes as one buffer, for a parser that cannot seek."""


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _stamp_at(path: Path) -> Stamp | None:
    try:
        return _stamp(os.stat(path))
    except OSError:
        return None


def _changed(name: object) -> KerasFileError:
    return KerasFileError(
        f"{name} has changed on disk since it was opened. Open it again and redo the edits; "
        "`history.save(...)` and `apply` can carry them over."
    )


def _descriptor_limit() -> int:
    if sys.platform == "win32":
        return 8192
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit if limit > 0 else 1 << 20


class _Handle:
    """Closes its file with its last user, so that a read in another thread can finish."""

    def __init__(self, file: Any) -> None:
        self.file, self.lock = file, threading.Lock()
        weakref.finalize(self, file.close)

    def read_some(self, offset: int, view: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.file.fileno(), [view[: 1 << 30]], offset)
        with self.lock:
            self.file.seek(offset)
            return self.file.readinto(view)


class LocalFile:
    """A file that is held open, so that it stays readable after a save has replaced it.

    A model can have more shards than a process has descriptors. So files that are `one_of_many`
    take turns: the oldest is let go, and opened again when it is next read.
    """

    is_remote = False
    _taking_turns: weakref.WeakKeyDictionary[LocalFile, None] = weakref.WeakKeyDictionary()
    _turns_lock = threading.Lock()

    def __init__(
        self, path: Path | str, temporary: BinaryIO | None = None, *, one_of_many: bool = False
    ) -> None:
        self.name, self.is_closed = str(path), False
        self.location = None if temporary else Path(path).absolute()
        handle = _Handle(temporary or io.FileIO(path))
        self._handle: _Handle | None = handle
        self._stamp = _stamp(os.fstat(handle.file.fileno()))
        self.size = self._stamp[2]
        if one_of_many:
            self._take_turn()

    def _take_turn(self) -> None:
        with self._turns_lock:
            self._taking_turns[self] = None
            while len(self._taking_turns) > _descriptor_limit() // 4:
                oldest = next(iter(self._taking_turns))
                del self._taking_turns[oldest]
                oldest.release()

    def release(self) -> None:
        """Give up the descriptor, if the file can be opened again."""
        if self.location and _stamp_at(self.location) == self._stamp:
            self._handle = None

    def hold(self) -> None:
        """Keep the descriptor from now on."""
        self._handle = self._opened()
        self._taking_turns.pop(self, None)

    def close(self) -> None:
        self.is_closed, self._handle = True, None

    def _opened(self) -> _Handle:
        if self.is_closed:
            raise KerasFileError("its editor is closed. Open the file again.", file=self.name)
        if (handle := self._handle) is None:
            if self.location is None or _stamp_at(self.location) != self._stamp:
                raise _changed(self.name)
            handle = self._handle = _Handle(io.FileIO(self.location))
            self._take_turn()
        return handle

    def read_into(self, offset: int, buffer: Any) -> int:
        view, handle, done = memoryview(buffer).cast("B"), self._opened(), 0
        while done < len(view) and (count := handle.read_some(offset + done, view[done:])):
            done += count
        if _stamp(os.fstat(handle.file.fileno())) != self._stamp:
            raise _changed(self.name)
        return done

    def whole(self) -> mmap.mmap:
        handle = self._opened()
        return mmap.mmap(handle.file.fileno(), 0, access=mmap.ACCESS_READ)


class Files:
    """The files of one checkpoint: those that are open, and how each was when it was last seen."""

    def __init__(self) -> None:
        self._opened: list[LocalFile] = []
        self._remote: list[RemoteFile] = []
        self._scratch: list[ScratchFolder] = []
        self._seen: dict[Path, Stamp | None] = {}
        self.folder: Path | None = None  # The model folder that they are in, without links.

    def __reduce__(self) -> NoReturn:
        raise KerasFileError(
            "An editor reads from open files, so it cannot be pickled or deep-copied. Open the "
            "file again, and pass this editor's `history`, or a saved plan, to `apply`."
        )

    def open_url(self, url: Url) -> ByteSource:
        from . import remote

        try:
            self._remote.append(remote.RemoteFile(url))
        except remote.NoRangesError:
            return self.spool(str(url), remote.download(url))
        return self._remote[-1]

    def finish_opening(self) -> None:
        for file in self._remote:
            file.require_unchanged()

    def has_open(self, path: Path) -> bool:
        places = (file.location for file in self._opened if file.location)
        return any(os.path.realpath(place) == os.path.realpath(path) for place in places)

    def open(self, path: Path, *, one_of_many: bool = False) -> ByteSource:
        self._opened.append(LocalFile(path, one_of_many=one_of_many))
        return self._opened[-1]

    def spool(self, name: str, chunks: Iterator[bytes | memoryview]) -> ByteSource:
        """The chunks in a temporary file, which can be read at any offset."""
        import tempfile

        temporary = tempfile.TemporaryFile()  # noqa: SIM115  (The LocalFile closes it.)
        temporary.writelines(chunks)
        temporary.flush()
        self._opened.append(LocalFile(name, temporary))
        return self._opened[-1]

    def scratch_folder(self) -> ScratchFolder:
        """An empty folder, which `close` deletes."""
        self._scratch.append(ScratchFolder())
        return self._scratch[-1]

    def watch(self, path: Path) -> None:
        """Count the file as part of the model, so that a change to it stops a save."""
        self._seen[path.absolute()] = _stamp_at(path)

    def is_watched(self, path: Path) -> bool:
        return self._seen.get(path.absolute()) is not None

    def check_unchanged(self) -> None:
        """A file that was deleted is still open, so only a changed one is an error."""
        for file in self._opened:
            file.read_into(0, bytearray())
        for path, stamp in self._seen.items():
            if stamp and _stamp_at(path) not in (None, stamp):
                raise _changed(path)

    def hold_beside(self, target: Path) -> None:
        """Keep open what a save to `target` may delete, as far as there are descriptors."""
        folder = target.absolute().parent
        near = [f for f in self._opened if f.location and f.location.is_relative_to(folder)]
        for file in near[: max(0, _descriptor_limit() - _SPARE_DESCRIPTORS)]:
            file.hold()

    def accept_changes(self) -> None:
        """Note that whatever is at the watched paths now is our own save."""
        self._seen = {path: _stamp_at(path) for path in self._seen}

    def release(self) -> None:
        for file in self._opened:
            file.release()

    def close(self) -> None:
        for file in self._opened:
            file.close()
        for remote_file in self._remote:
            remote_file.close()
        for folder in self._scratch:
            folder.remove()

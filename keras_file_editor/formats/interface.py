"""What a format provides, and what it is given to recognise, read and write."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..base import limits
from ..base.errors import KerasFileError
from ..base.url import Url
from ..model.checkpoint import Checkpoint
from ..model.provenance import Layout
from ..storage.files import Files
from ..storage.windows import Window
from . import detect
from .hdf5.hdf5_read import Listing, list_hdf5


def is_file_name(name: str) -> bool:
    """Whether it names a file in the same folder, on this system."""
    try:
        return name not in ("", "..") and Path(name).name == name and b"\0" not in os.fsencode(name)
    except UnicodeError:
        return False


class Probe:
    """The path that is being opened. Whatever a format asks about it is worked out once."""

    def __init__(self, path: Path, files: Files) -> None:
        self.path, self.files = path, files

    @property
    def place(self) -> Path | Url:
        return self.path

    @property
    def is_file(self) -> bool:
        return self.path.is_file()

    def open(self, path: Path, *, one_of_many: bool = False) -> Window:
        """Open one of the checkpoint's files. A later change to it stops a save."""
        self.files.watch(path)
        return Window(self.files.open(path, one_of_many=one_of_many))

    def beside(self, name: str) -> Window | None:
        """A shard that this file names. None if it is missing."""
        if not all(map(is_file_name, name.split("/"))):
            raise KerasFileError(f"It names the shard {name!r}, which points outside its folder.")
        return self._beside(name)

    def _beside(self, name: str) -> Window | None:
        # The shards of a linked index may be beside the link, or beside the index itself.
        places = (home.parent / name for home in (self.path, self.path.resolve()))
        place = next((place for place in places if os.path.isfile(place)), None)
        return self.open(place, one_of_many=True) if place else None

    def inside(self, name: str) -> Probe | None:
        """A file in this folder."""
        return Probe(self.path / name, self.files) if os.path.isfile(self.path / name) else None

    @functools.cached_property
    def window(self) -> Window:
        return self.open(self.path)

    @functools.cached_property
    def head(self) -> bytes:
        """A file's first bytes. A folder has none."""
        return self.window.read(0, detect.HEAD_BYTES) if self.is_file else b""

    @functools.cached_property
    def container(self) -> detect.Container | None:
        return detect.container_of(self.window) if self.head else None

    @functools.cached_property
    def hdf5(self) -> Listing:
        return list_hdf5(self.window)

    @functools.cached_property
    def json(self) -> Any:
        limits.check(self.window.size, limits.JSON_BYTES, "Its size in bytes")
        return limits.parse_json(self.window.read(0, self.window.size), "It")


class RemoteProbe(Probe):
    """The same for a URL. It has no `path`, so only formats that can do without are asked.

    Attributes:
        names: The files in it, if it is a folder.
    """

    def __init__(self, url: Url, files: Files) -> None:
        from ..storage import remote

        self.url, self.files, self.names = url, files, remote.names_in(url)

    @property
    def place(self) -> Url:
        return self.url

    @property
    def is_file(self) -> bool:
        return self.names is None

    def _beside(self, name: str) -> Window | None:
        try:
            return Window(self.files.open_url(self.url.with_name(name)))
        except FileNotFoundError:
            return None

    def inside(self, name: str) -> Probe | None:
        return RemoteProbe(self.url / name, self.files) if name in (self.names or ()) else None

    @functools.cached_property
    def window(self) -> Window:
        return Window(self.files.open_url(self.url))


class Target(NamedTuple):
    """Where to write, and how."""

    path: Path
    files: Files  # Those that the checkpoint is read from.
    max_shard_size: float | None = None  # In GiB.


@dataclass(frozen=True)
class Format:
    """
    Attributes:
        name: What `summary --json` calls it.
        title: What a person calls it.
        recognises: Says from the content whether this format should read the path.
        read: Reads the structure, and no tensor data.
        layout: How its weights are arranged. With the default, `read` may say otherwise.
        write: None if nothing can be saved in it.
        suffixes: The file names that Keras expects for it. A folder has none.
        holds_model: Whether it takes a config, assets and other files besides the weights.
        holds_weights: False for an architecture, which can only be given as a model.
        can_shard: Whether it heeds `max_shard_size`.
        is_local: Whether it needs a path on this machine, and cannot be read from a URL.
    """

    name: str
    title: str
    recognises: Callable[[Probe], bool]
    read: Callable[[Probe], Checkpoint]
    layout: Layout = Layout.KERAS3
    write: Callable[[Checkpoint, Target], None] | None = None
    suffixes: tuple[str, ...] = ()
    holds_model: bool = False
    holds_weights: bool = True
    can_shard: bool = False
    is_local: bool = False

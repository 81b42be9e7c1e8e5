"""What a format provides, and what it is given to recognise, read and write."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..base import limits
from ..model.checkpoint import Checkpoint
from ..model.provenance import Layout
from ..storage.files import Files
from ..storage.windows import Window
from . import detect
from .hdf5_read import Listing, list_hdf5


class Probe:
    """The path that is being opened. Whatever a format asks about it is worked out once."""

    def __init__(self, path: Path, files: Files) -> None:
        self.path, self.files = path, files

    def open(self, path: Path, *, one_of_many: bool = False) -> Window:
        """Open one of the checkpoint's files. A later change to it stops a save."""
        self.files.watch(path)
        return Window(self.files.open(path, one_of_many=one_of_many))

    @functools.cached_property
    def window(self) -> Window:
        return self.open(self.path)

    @functools.cached_property
    def head(self) -> bytes:
        """A file's first bytes. A folder has none."""
        return self.window.read(0, detect.HEAD_BYTES) if self.path.is_file() else b""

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

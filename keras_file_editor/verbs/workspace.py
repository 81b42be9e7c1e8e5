"""An opened checkpoint with its edits, and what the verbs remember between calls."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import formats
from ..base.errors import KerasFileError, about_file
from ..base.url import Url, is_url
from ..edits.session import Session
from ..model.checkpoint import Checkpoint
from ..runtime.original import Original
from ..storage.files import Files

FilePath = str | os.PathLike[str]


def as_path(filepath: FilePath) -> Path:
    if not isinstance(filepath, str | os.PathLike) or not os.fspath(filepath):
        raise KerasFileError(f"Expected a path. Received: {filepath!r}")
    if is_url(filepath):
        raise KerasFileError(
            "only a checkpoint can be behind a URL, and only for reading. Name a local file.",
            file=Url(str(filepath)),
        )
    return Path(filepath).expanduser()


def _to_read(filepath: FilePath) -> Path | Url:
    return Url(str(filepath)) if is_url(filepath) else as_path(filepath)


class Workspace:
    """What every verb works on: the file, its edits, and the models that it has met.

    Attributes:
        model: The model to use wherever a verb is given none.
        original: The Python that the user has allowed to load the file, if any.
        repaired_for: The model of the latest repair.
        latest_model: The model of the latest `compare` or repair.
        repair_calls: The arguments of each repair, by the checkpoint that it made.
        compared: The models that the view has been compared with.
        cautions: What each repair warned of, by the checkpoint that it made.
        load_problems: Why `load_model` would fail on a repair's result, by that result.
    """

    def __init__(
        self,
        filepath: FilePath,
        model: Any = None,
        custom_objects: Mapping[str, Any] | None = None,
        original: Original | None = None,
        read: Callable[[Files], Checkpoint] | None = None,
    ) -> None:
        """`read` makes the checkpoint, if that is no file."""
        if not isinstance(original, Original | None):
            raise KerasFileError(f"Expected an `Original` as `original`. Received: {original!r}")
        self.original = original
        self.files = Files()
        self.session = Session(
            read(self.files) if read else formats.read(_to_read(filepath), self.files)
        )
        model = self.view.architecture_file if model is None else model
        self.model, self.custom_objects = model, dict(custom_objects or {})
        self.repaired_for: Any = None
        self.latest_model = model
        self.repair_calls: dict[Checkpoint, tuple[Any, dict[str, Any]]] = {}
        self.compared: list[Any] = []
        self.cautions: dict[Checkpoint, list[str]] = {}
        self.load_problems: dict[Checkpoint, str] = {}
        self._latest: tuple[Checkpoint, Any] | None = None

    @property
    def opened(self) -> Checkpoint:
        """The checkpoint as it was opened, before any edit or repair."""
        return self.session.states[0]

    @property
    def view(self) -> Checkpoint:
        """The checkpoint after the edits so far."""
        return self.session.view

    @property
    def latest_result(self) -> Any:
        """What `compare` or `diff` last gave, or None if an edit has outdated it."""
        return self.result_for(self.view)

    def result_for(self, view: Checkpoint) -> Any:
        """What `compare` or `diff` last gave, if that was for this `view`."""
        if self._latest is None:
            return None
        judged_view, result = self._latest
        return result if judged_view is view else None

    def remember(self, result: Any) -> None:
        self._latest = self.view, result

    @contextlib.contextmanager
    def choosing(self, signature: str | None) -> Iterator[None]:
        """Make the opened file stand for that signature of its SavedModel.

        The choice lasts beyond the block, unless the block raises.
        """
        opened, states = self.opened, self.session.states
        if signature in (None, opened.export.signature):
            yield
            return
        with about_file(opened.label):
            if self.view is not opened:
                raise KerasFileError("a signature can only be chosen before any edit or repair.")
            states[0] = replace(opened, export=opened.export.for_signature(str(signature)))
        try:
            yield
        except BaseException:
            states[0] = opened
            raise

    def close(self) -> None:
        self.files.close()


def is_saved(source: Any) -> bool:
    """Whether what was given as a model is a file or another editor, and not a Keras model."""
    return isinstance(source, str | os.PathLike | Workspace)


def checkpoint_of(
    source: Any,
    files: Files | None = None,
    like: Checkpoint | None = None,
    *,
    as_model: bool = False,
) -> Checkpoint:
    """The checkpoint of another editor, file or Keras model.

    Without `files`, its files are its own, and close when it is no longer used. A model is laid out
    as `like` is, where KerasHub gives it more than one layout.
    """
    if isinstance(source, Workspace):
        return source.view
    if is_saved(source):
        return formats.read(_to_read(source), files or Files(), as_model=as_model)
    from ..runtime.reference import Reference

    task_preset = like if like and like.task_config else None
    model = Reference.of_model(source, {}, task_preset)
    config, _metadata = model.documents or (None, None)
    return replace(model.checkpoint, config=config)

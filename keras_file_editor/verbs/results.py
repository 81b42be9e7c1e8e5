"""Writing under a name that we derived, which must not cost the user another file.

Each result records which source it was made from. A later run may renew a file that names the same
source, and replaces any other only on request.
"""

from __future__ import annotations

import contextlib
import os
import stat
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from .. import formats
from ..base.errors import KerasFileError, RepairError
from ..model.checkpoint import Checkpoint, Document
from ..storage.files import Files

_SOURCE = "keras_file_editor_source"


def _recorded_source(checkpoint: Checkpoint) -> str | None:
    """The source that the metadata names, or else the root group's attributes."""
    root_attributes = checkpoint.root.groups.get("", {})
    recorded = root_attributes.get(_SOURCE)
    if checkpoint.metadata:
        recorded = checkpoint.metadata.value.get(_SOURCE, recorded)
    return recorded if isinstance(recorded, str) else None


def with_source(checkpoint: Checkpoint, place: Path, *, has_metadata: bool) -> Checkpoint:
    """The checkpoint with a record that it was made from the source at `place`.

    A weights file has no metadata, so there the record is an attribute of its root group.
    """
    checkpoint = without_source(checkpoint)
    # A file's name may have bytes that are no UTF-8. Those are stored as escapes, such as `\xff`.
    record = {_SOURCE: os.fsencode(place.as_posix()).decode(errors="backslashreplace")}
    if has_metadata:
        metadata = checkpoint.metadata.value if checkpoint.metadata else {}
        return replace(checkpoint, metadata=Document.of({**metadata, **record}))
    root_attributes = checkpoint.root.groups.get("", {})
    groups = {**checkpoint.root.groups, "": {**root_attributes, **record}}
    return checkpoint.with_root(replace(checkpoint.root, groups=groups))


def without_source(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint without the record of its source.

    Once the user has edited a result, it is their file, and no later run may renew it.
    """
    if checkpoint.metadata and _SOURCE in checkpoint.metadata.value:
        metadata = {k: v for k, v in checkpoint.metadata.value.items() if k != _SOURCE}
        checkpoint = replace(checkpoint, metadata=Document.of(metadata))
    root_attributes = checkpoint.root.groups.get("", {})
    if _SOURCE in root_attributes:
        others = {key: value for key, value in root_attributes.items() if key != _SOURCE}
        groups = {**checkpoint.root.groups, "": others}
        checkpoint = checkpoint.with_root(replace(checkpoint.root, groups=groups))
    return checkpoint


def source_of(path: Path) -> Path | None:
    """The place of the source that the file was made from. None if it is no result of ours."""
    if not path.exists():
        return None
    try:
        with contextlib.closing(Files()) as files, warnings.catch_warnings(action="ignore"):
            checkpoint = formats.read(path, files)
    except (KerasFileError, OSError):
        return None
    recorded = _recorded_source(checkpoint)
    # A folder or an archive that merely holds a result is not that result.
    return Path(recorded) if recorded and not checkpoint.packaging else None


def require_free_or_ours(target: Path, place: Path) -> None:
    """Raise unless `target` is free, an empty folder, or an earlier result of the source at
    `place`.
    """
    is_empty_folder = target.is_dir() and not any(target.iterdir())
    if os.path.lexists(target) and not is_empty_folder and source_of(target) != place:
        raise RepairError(
            f"{target} exists, and is not an earlier result of this file. Choose another output "
            "folder, or pass --overwrite to replace it."
        )


@contextlib.contextmanager
def overwriting(target: Path, is_asked_for: bool) -> Iterator[None]:
    """Make a read-only `target` writable within the block, if `--overwrite` was asked for.

    Like `mv -f`, that flag also replaces a read-only file. The result keeps that mode.
    """
    mode = target.stat().st_mode if is_asked_for and target.is_file() else None
    if mode is None or mode & stat.S_IWUSR:  # Not to be touched, or writable already.
        yield
        return
    target.chmod(mode | stat.S_IWUSR)
    try:
        yield
    finally:
        target.chmod(mode)

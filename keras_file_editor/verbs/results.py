"""Writing under a name that we derived, which must not cost the user another file.

Each result records which source it was made from. A later run may renew a file that names the same
source, and replaces any other only on request.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from .. import formats
from ..base.errors import KerasFileError, RepairError
from ..base.url import is_url, shown
from ..model.checkpoint import Checkpoint, Document
from ..storage.files import Files

_SOURCE, _WAY = "keras_file_editor_source", "keras_file_editor_way_to_source"


class Origin(NamedTuple):
    """The source that a result was made from.

    Attributes:
        place: Where it lies below the folder that was migrated.
        way: A hash of its path relative to the result. That tells `cats/m.h5` from `dogs/m.h5`,
            and puts no name of the user's folders into the file. None in an older result.
    """

    place: Path
    way: str | None


def origin_for(target: Path, source: str, place: Path) -> Origin:
    if is_url(source):
        way = shown(source)
    else:
        way = os.path.relpath(os.path.realpath(source), os.path.realpath(target.parent))
    return Origin(place, hashlib.sha256(os.fsencode(way)).hexdigest()[:16])


def _recorded(checkpoint: Checkpoint, key: str) -> str | None:
    """Read one entry that `with_source` wrote, from the metadata or the HDF5 root's attributes."""
    root_attributes = checkpoint.root.groups.get("", {})
    recorded = root_attributes.get(key)
    if checkpoint.metadata:
        recorded = checkpoint.metadata.value.get(key, recorded)
    return recorded if isinstance(recorded, str) else None


def with_source(checkpoint: Checkpoint, origin: Origin, *, has_metadata: bool) -> Checkpoint:
    """The checkpoint with a record of the source that it was made from.

    A weights file has no metadata, so there the record is an attribute of its root group.
    """
    checkpoint = without_source(checkpoint)
    # A file's name may have bytes that are no UTF-8. Those are stored as escapes, such as `\xff`.
    place = os.fsencode(origin.place.as_posix()).decode(errors="backslashreplace")
    record = {_SOURCE: place, _WAY: origin.way}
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

    def others(entries: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entries.items() if key not in (_SOURCE, _WAY)}

    if checkpoint.metadata and _SOURCE in checkpoint.metadata.value:
        checkpoint = replace(checkpoint, metadata=Document.of(others(checkpoint.metadata.value)))
    root_attributes = checkpoint.root.groups.get("", {})
    if _SOURCE in root_attributes:
        groups = {**checkpoint.root.groups, "": others(root_attributes)}
        checkpoint = checkpoint.with_root(replace(checkpoint.root, groups=groups))
    return checkpoint


def origin_of(path: Path) -> Origin | None:
    """The source that the file was made from. None if it is no result of ours."""
    if not path.exists():
        return None
    try:
        with contextlib.closing(Files()) as files, warnings.catch_warnings(action="ignore"):
            checkpoint = formats.read(path, files)
    except (KerasFileError, OSError):
        return None
    place = _recorded(checkpoint, _SOURCE)
    # If the model was found inside a zip or a folder, that container is not itself our result.
    if not place or checkpoint.packaging:
        return None
    return Origin(Path(place), _recorded(checkpoint, _WAY))


def require_free_or_ours(target: Path, origin: Origin) -> None:
    """Raise unless `target` is free, an empty folder, or an earlier result of the same source."""
    is_empty_folder = target.is_dir() and not any(target.iterdir())
    if os.path.lexists(target) and not is_empty_folder and origin_of(target) != origin:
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

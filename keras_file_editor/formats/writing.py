"""Choosing the format to write by the target's name, and writing it."""

from __future__ import annotations

import errno
import os
from pathlib import Path

from ..base.errors import KerasFileError, about_file, warn
from ..model import preset
from ..model.checkpoint import Checkpoint
from ..model.provenance import Layout, Reader
from .interface import Format, Target
from .keras_files import bundle
from .registry import for_file_name, named


def _require_same_layout(checkpoint: Checkpoint, found: Format, target: Path) -> None:
    is_flat = checkpoint.provenance.layout is Layout.FLAT
    if checkpoint.provenance.has_old_config:
        raise KerasFileError(
            "its model was edited, but is still in an old Keras's form. Call `repair()` and save "
            "it as `.keras`, or pass `keras_version` (`convert --keras-version 2.15`) for Keras 2.",
            file=checkpoint.label,
        )
    if is_flat and found.layout is not Layout.FLAT:
        raise KerasFileError(
            "it is not in Keras 3's layout. Call `repair()`, or `repair(model)` if it has no "
            f"config, before saving it as {target.name}.",
            file=checkpoint.label,
        )
    if found.layout is Layout.FLAT and not is_flat:
        raise KerasFileError(
            "only a legacy file that was not repaired is saved as legacy `.h5`. Use a name that "
            "ends in `.keras` or `.weights.h5`, or pass `keras_version` (`--keras-version 2.15`) "
            "to write it for Keras 2.",
            file=target,
        )


def target_format(
    checkpoint: Checkpoint, target: Path, zipped: bool, max_shard_size: float | None
) -> Format:
    checkpoint.require_writable()
    found = for_file_name(target.name.lower())
    with about_file(target):
        if not zipped:
            if found:
                raise KerasFileError("with `zipped=False`, give the name of a folder.")
            found = named("folder")
        if found is None:
            raise KerasFileError(
                "expected a name that ends in `.keras`, `.weights.h5` or `.weights.json`, or "
                "`zipped=False` for a folder."
            )
        _require_same_layout(checkpoint, found, target)
        if max_shard_size is not None and not found.can_shard:
            raise KerasFileError("`max_shard_size` needs a `.weights.json` name or a folder.")
        if zipped and target.is_dir():
            raise KerasFileError("it is a folder. Choose another name for the file.")
    _require_a_place(target, max_shard_size)
    return found


def is_for_javascript(name: str) -> bool:
    return name.lower().endswith(".json") and for_file_name(name.lower()) is None


def format_for_reader(
    target: Path, reader: Reader, zipped: bool, max_shard_size: float | None
) -> Format:
    """The format that the target's name asks for, if the reader can load it."""
    found = for_file_name(target.name.lower()) if zipped else named("folder")
    if reader.is_javascript:
        found = named("tfjs")
    # {format: the first release that loads it, and the first that no longer should}
    releases = {
        "tfjs": ((2,), (2, 10)),
        "legacy": ((2, 10), (3,)),
        "weights": ((2, 10), (4,)),
        "keras": ((3,), (4,)),
        "folder": ((3, 4), (4,)),
        "sharded": ((3, 10), (4,)),
    }
    first, end = releases[found.name] if found else ((), ())
    has_old_keys = found is named("weights") and (2, 12) <= reader.version < (2, 15)
    with about_file(target):
        if found is None or not first <= reader.version < end or has_old_keys:
            suffix = ".h5" if reader.is_before(3) else ".keras"
            raise KerasFileError(f"for {reader}, use a name that ends in `{suffix}`.")
        is_shardable = found.can_shard and (reader.is_javascript or not reader.is_before(3, 10))
        if max_shard_size is not None and not is_shardable:
            raise KerasFileError(f"{reader} reads no shards under this name.")
        if zipped and target.is_dir():
            raise KerasFileError("it is a folder. Choose another name for the file.")
    # A model for the web is several files, so its folder is made for it.
    _require_a_place(target.parent if reader.is_javascript else target, max_shard_size)
    return found


def _require_a_place(target: Path, max_shard_size: float | None) -> None:
    is_size = isinstance(max_shard_size, int | float) and 0 < max_shard_size < float("inf")
    if max_shard_size is not None and not is_size:
        raise KerasFileError(
            f"Expected `max_shard_size` in GiB, above zero. Received: {max_shard_size!r}"
        )
    if not target.absolute().parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder to save in", str(target.parent))


def default_output(checkpoint: Checkpoint, name: str) -> tuple[Format, str]:
    """The format and name that it was read under, unless Keras could not load it so now."""
    found = named(checkpoint.format)
    is_upgraded = (
        checkpoint.provenance.layout is Layout.KERAS3 and found.layout is not Layout.KERAS3
    )
    if is_upgraded or not found.write or found is named("tfjs"):
        found = named("keras" if checkpoint.config else "weights")
    if found.suffixes and not name.endswith(found.suffixes):
        name = name.removesuffix(Path(name).suffix) + found.suffixes[0]
    return found, name


def _is_the_source(checkpoint: Checkpoint, target: Path) -> bool:
    if not isinstance(checkpoint.path, Path):
        return False
    return os.path.realpath(checkpoint.path) == os.path.realpath(target)


def _require_no_archive(checkpoint: Checkpoint, target: Path) -> None:
    """A download named `m.keras` may be a tar around the model, its labels and its licence."""
    if checkpoint.is_unpacked and _is_the_source(checkpoint, target):
        raise KerasFileError(
            "it is the archive that the model came out of, and its other files would be lost. "
            "Choose another name.",
            file=target,
        )


def _require_no_shard(checkpoint: Checkpoint, target: Path) -> None:
    """A whole model in the place of one shard would break the set. A shard may replace itself."""
    from .keras_files.shards import listed_by_indexes

    real = Path(os.path.realpath(target))
    if not real.name.endswith(".h5") or _is_the_source(checkpoint, target) or not real.is_file():
        return
    if index := listed_by_indexes(real.parent).get(real.name):
        raise KerasFileError(
            f"it is one of the shards that {index.name} lists, and that set would be lost. Choose "
            "another name.",
            file=target,
        )


def write(checkpoint: Checkpoint, found: Format, target: Target) -> None:
    assert found.write
    _require_no_archive(checkpoint, target.path)
    _require_no_shard(checkpoint, target.path)
    members = [name for name in checkpoint.members if not name.startswith("__MACOSX/")]
    left_out = [] if found.holds_model else [*bundle.assets(checkpoint.root), *members]
    if preset.head_of(checkpoint) and not found.holds_model:
        checkpoint, left_out = preset.without_head(checkpoint), [bundle.TASK_WEIGHTS, *left_out]
    if left_out:
        warn(
            f"{target.path} cannot hold assets such as a vocabulary, or other files: "
            + repr(left_out[0])
            + (f" and {len(left_out) - 1} more are" if left_out[1:] else " is")
            + " left out. Save as `.keras` to keep everything."
        )
    if checkpoint.neighbours and found is not named("folder"):
        warn(
            f"{target.path} has only the model. What lies beside that in its folder, such as "
            f"{min(checkpoint.neighbours)!r}, stays there."
        )
    found.write(checkpoint, target)

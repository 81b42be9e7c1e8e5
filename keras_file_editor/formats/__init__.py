"""Bytes to checkpoints and back. Reading goes by content, writing by the target's name."""

from __future__ import annotations

import errno
import os
from dataclasses import replace
from pathlib import Path

from ..base import limits
from ..base.errors import KerasFileError, warn
from ..model.checkpoint import Checkpoint
from ..storage import atomic, folder_swap
from ..storage.files import Files
from ..storage.windows import Window
from . import archive, bundle, detect, folder, legacy, shards, tf_checkpoint, weights
from .hdf5_read import list_hdf5
from .hdf5_write import Hdf5Image

SUFFIXES = {
    "keras": (".keras",),
    "weights": (".weights.h5",),
    "sharded": (".weights.json",),
    "legacy": (".h5", ".hdf5"),
}


def named_format(name: str) -> str | None:
    return next((kind for kind, suffixes in SUFFIXES.items() if name.endswith(suffixes)), None)


def _open(path: Path, files: Files, *, one_of_many: bool = False) -> Window:
    files.watch(path)
    return Window(files.open(path, one_of_many=one_of_many))


def _read_index(path: Path, window: Window, files: Files) -> Checkpoint:
    limits.check(window.size, limits.JSON_BYTES, "The size of the index in bytes")
    index = limits.parse_json(window.read(0, window.size), "It")
    if isinstance(index, dict) and "class_name" in index:
        raise KerasFileError(
            "It is a model's config, with no weights. Open the file that has them."
        )

    def open_shard(name: str) -> Window | None:
        # The shards of a linked index may be beside the link, or beside the index itself.
        places = (home.parent / name for home in (path, path.resolve()))
        place = next((place for place in places if os.path.isfile(place)), None)
        return _open(place, files, one_of_many=True) if place else None

    root, shard_bytes = shards.read(index, open_shard)
    return Checkpoint(root, format="sharded", details={"shard_bytes": shard_bytes, "index": index})


def _read_folder(path: Path, files: Files) -> Checkpoint:
    if folder.holds_model(path):
        return folder.read(path, files)
    from . import coreml

    if (path / coreml.MANIFEST).is_file():
        return coreml.read(path)
    if len(indexes := list(path.glob("*.weights.json"))) == 1:
        return _read_index(indexes[0], _open(indexes[0], files), files)
    inside = sorted(p.name for p in path.iterdir() if named_format(p.name))
    advice = f" Open one file in it, such as {inside[0]!r}." if inside else ""
    raise KerasFileError(f"It is a folder without {bundle.WEIGHTS}, not a format we read.{advice}")


def _read_export(kind: str | None, window: Window) -> Checkpoint:
    from . import coreml, graphdef, tflite

    if kind == "tflite":
        return tflite.read(window)
    if kind in ("graphdef", "pbtxt"):
        return graphdef.read(window, is_text=kind == "pbtxt")
    if kind == "coreml":
        return coreml.read(Path(window.file.name))
    raise detect.unreadable()


def _read_file(path: Path, files: Files) -> Checkpoint:
    if not path.is_file():
        raise KerasFileError("It is a pipe or a device. Save it to a file first.")
    window = _open(path, files)
    kind = detect.kind_of(window)
    if kind == "zip":
        checkpoint = archive.read(window, files)
    elif kind == "json":
        checkpoint = _read_index(path, window, files)
    elif kind == "hdf5":
        listing = list_hdf5(window)
        is_legacy = legacy.is_legacy(listing)
        checkpoint = (
            legacy.read(listing)
            if is_legacy
            else Checkpoint(weights.to_tree(listing), format="weights")
        )
    else:
        return _read_export(kind, window)
    if named_format(path.name) != checkpoint.format:
        wrong = f"its content needs a name that ends in {SUFFIXES[checkpoint.format][0]}"
        checkpoint = replace(checkpoint, packaging=(*checkpoint.packaging, wrong))
    return checkpoint


def read(path: Path, files: Files) -> Checkpoint:
    """Open a checkpoint, reading only its structure. `files` keeps what stays open."""
    prefix = None if folder.holds_model(path) else tf_checkpoint.find_prefix(path)
    if prefix:
        return replace(tf_checkpoint.read(prefix), path=path).rebased()
    if not path.exists():
        message = "No such file or folder"
        if path.name and folder_swap.previous_name(path).is_dir():
            message = f"A save was interrupted. Rename {folder_swap.previous_name(path)} back to"
        raise FileNotFoundError(errno.ENOENT, message, str(path))
    try:
        checkpoint = _read_folder(path, files) if path.is_dir() else _read_file(path, files)
    except BaseException as error:
        files.close()
        if isinstance(error, KerasFileError) and not str(error).startswith(str(path)):
            raise KerasFileError(f"{error}", file=path) from None
        raise
    return replace(checkpoint, path=path).rebased()


def target_format(
    checkpoint: Checkpoint, target: Path, zipped: bool, max_shard_size: float | None
) -> str:
    checkpoint.require_writable()
    kind = named_format(target.name.lower())
    if not zipped:
        if kind:
            raise KerasFileError("with `zipped=False`, give the name of a folder.", file=target)
        kind = "folder"
    if kind is None:
        raise KerasFileError(
            "expected a name that ends in `.keras`, `.weights.h5` or `.weights.json`, "
            "or `zipped=False` for a folder.",
            file=target,
        )
    if checkpoint.is_flat and kind != "legacy":
        raise KerasFileError(
            f"it is not in Keras 3's layout. Call `repair()`, or `repair(model)` "
            f"if it has no config, before saving it as {target.name}.",
            file=checkpoint.label,
        )
    if kind == "legacy" and not checkpoint.is_flat:
        raise KerasFileError(
            "only a legacy file that was not repaired is saved as legacy `.h5`. Use a "
            "name that ends in `.keras` or `.weights.h5`.",
            file=target,
        )
    if max_shard_size is not None:
        if kind not in ("sharded", "folder"):
            raise KerasFileError(
                "`max_shard_size` needs a `.weights.json` name or a folder.", file=target
            )
        if not isinstance(max_shard_size, int | float) or not 0 < max_shard_size < float("inf"):
            raise KerasFileError(
                f"Expected `max_shard_size` in GiB, above zero. Received: {max_shard_size!r}"
            )
    if kind != "folder" and target.is_dir():
        raise KerasFileError("it is a folder. Choose another name for the file.", file=target)
    if not target.absolute().parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder to save in", str(target.parent))
    return kind


def write(
    checkpoint: Checkpoint, target: Path, kind: str, max_shard_size: float | None, files: Files
) -> None:
    shard_bytes = checkpoint.details.get("shard_bytes")
    if max_shard_size is not None:
        shard_bytes = int(max_shard_size * 1024**3)
    if kind in ("keras", "folder"):
        return _write_whole_model(
            checkpoint, target, kind, shard_bytes, max_shard_size is not None, files
        )
    members = [name for name in checkpoint.members if not name.startswith("__MACOSX/")]
    if left_out := [*bundle.assets(checkpoint.root), *members]:
        warn(
            f"{target} cannot hold assets such as a vocabulary, or other files: {left_out[0]!r}"
            + (f" and {len(left_out) - 1} more are" if left_out[1:] else " is")
            + " left out. Save as `.keras` to keep everything."
        )
    if kind == "sharded":
        size = shards.DEFAULT_SHARD_BYTES if shard_bytes is None else shard_bytes
        return shards.write(checkpoint.root, target, size, checkpoint.details.get("index", {}))
    listing = (
        legacy.to_listing(checkpoint) if kind == "legacy" else weights.to_listing(checkpoint.root)
    )
    with atomic.replacing(target) as handle:
        handle.writelines(
            atomic.read_ahead(Hdf5Image(listing, mark_dtypes=kind != "legacy").chunks())
        )


def _write_whole_model(
    checkpoint: Checkpoint,
    target: Path,
    kind: str,
    shard_bytes: int | None,
    asked_to_shard: bool,
    files: Files,
) -> None:
    if kind == "keras":
        return archive.write(checkpoint, target)
    total = sum(weight.tensor.nbytes for weight in checkpoint.root.all_weights().values())
    if asked_to_shard and total <= (shard_bytes or 0):
        return folder.write(checkpoint, target, None, files)
    is_preset = checkpoint.metadata is not None and any(
        key in checkpoint.metadata.value for key in ("keras_hub_version", "keras_nlp_version")
    )
    if asked_to_shard and not is_preset:
        warn(
            f"{target} gets sharded weights, which `load_model` does not read. Load them with "
            f"`model.load_weights('{target / bundle.INDEX}')`."
        )
    sharded = asked_to_shard or checkpoint.format == "folder"
    folder.write(checkpoint, target, shard_bytes if sharded else None, files)

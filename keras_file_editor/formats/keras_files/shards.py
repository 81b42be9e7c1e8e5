"""Sharded weights: a JSON index, and HDF5 files that share out the tensors."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...base import limits, names
from ...base.blob import Blob, MemoryBlob
from ...base.errors import KerasFileError
from ...model.checkpoint import Checkpoint, Node
from ...storage import atomic
from ...storage.windows import Window
from ..detect import require_hdf5
from ..hdf5.hdf5_read import Listing, list_hdf5
from ..hdf5.hdf5_write import Hdf5Image
from ..interface import Format, Probe, RemoteProbe, Target, is_file_name
from . import weights

DEFAULT_SHARD_BYTES = 5 << 30  # Keras's default.


def _weight_map(index: Any) -> dict[str, list[str]]:
    listed = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(listed, dict):
        raise KerasFileError("It is JSON, but not a format we read: it has no `weight_map`.")
    found = {}
    for group, files in listed.items():
        files = [files] if isinstance(files, str) else files
        if not isinstance(files, list) or not all(isinstance(name, str) for name in files):
            raise KerasFileError(f"The index gives {files!r} for {group!r}. Expected file names.")
        for name in files:
            if not is_file_name(name):
                raise KerasFileError(
                    f"The index names the shard {name!r}, which points outside its folder."
                )
        found[group.replace("\\", "/").strip("/")] = files
    return found


def shard_names(index: Any) -> list[str]:
    return sorted({name for files in _weight_map(index).values() for name in files})


def read(index: Any, open_shard: Callable[[str], Window | None]) -> tuple[Node, int]:
    """The tree, and the most bytes of tensors in one shard."""
    merged, holders, largest = Listing(), set(), 0
    for name in shard_names(index):
        if (window := open_shard(name)) is None:
            raise KerasFileError(f"The shard {name!r} is missing. Put it beside the index.")
        try:
            require_hdf5(window)
            listing = list_hdf5(window)
        except KerasFileError as error:
            raise KerasFileError(f"In the shard {name!r}: {error}") from None
        if twice := listing.datasets.keys() & merged.datasets.keys():
            raise KerasFileError(
                f"{min(twice)!r} is in {name!r} and in another shard, so the shards come from "
                "different saves. Get the whole set again."
            )
        merged.datasets.update(listing.datasets)
        for path, attributes in listing.groups.items():
            merged.groups[path] = {**attributes, **merged.groups.get(path, {})}
            holders.add((path, name))
        limits.check(len(merged.datasets), limits.ENTRIES, "The number of HDF5 objects")
        largest = max(largest, sum(w.tensor.nbytes for w in listing.datasets.values()))
    for group, files in _weight_map(index).items():
        if absent := [name for name in files if (group, name) not in holders]:
            raise KerasFileError(
                f"The index puts {group!r} in {absent[0]!r}, which does not hold it. The index "
                "and the shards come from different saves: get the whole set again."
            )
    return weights.to_tree(merged), largest


def _base(index_name: str) -> str:
    return Path(index_name).stem.replace(".weights", "")


def _shard_name(index_name: str, number: int) -> str:
    return f"{_base(index_name)}_{number:05}.weights.h5"


def is_shard_name(index_name: str, name: str) -> bool:
    return bool(re.fullmatch(re.escape(_base(index_name)) + r"_\d{5,}\.weights\.h5", name))


def _share_out(root: Node, shard_bytes: int) -> list[Listing]:
    whole = weights.to_listing(root)
    shards, used = [Listing()], 0
    for path, weight in whole.datasets.items():
        if used and used + weight.tensor.nbytes > shard_bytes:
            shards, used = [*shards, Listing()], 0
        shards[-1].datasets[path] = weight
        for group in names.ancestors(names.split(path)[0]):
            shards[-1].groups[group] = whole.groups.get(group, {})
        used += weight.tensor.nbytes
    placed = {group for shard in shards for group in shard.groups}
    shards[0].groups.update({k: v for k, v in whole.groups.items() if k not in placed})
    return shards


def files(
    root: Node, index_name: str, shard_bytes: int, extra: dict[str, Any], first: int = 0
) -> Iterator[tuple[str, Blob]]:
    """The shards, numbered from `first`, and last the index, which keeps the keys of `extra`."""
    weight_map: dict[str, list[str]] = {}
    total = 0
    for number, shard in enumerate(_share_out(root, shard_bytes), first):
        name = _shard_name(index_name, number)
        holding = (re.sub(r"(/vars)/.*", r"\1", f"/{names.split(p)[0]}") for p in shard.datasets)
        for group in dict.fromkeys(holding) or ["/"]:
            weight_map.setdefault(group, []).append(name)
        total += sum(weight.tensor.nbytes for weight in shard.datasets.values())
        yield name, Hdf5Image(shard)
    metadata = extra["metadata"] if isinstance(extra.get("metadata"), dict) else {}
    index = {**extra, "metadata": {**metadata, "total_size": total}, "weight_map": weight_map}
    yield index_name, MemoryBlob(json.dumps(index, indent=4).encode())


def listed_by_indexes(folder: Path, but: Path | None = None) -> dict[str, Path]:
    """{a shard's name: an index in the folder that lists it}. `but` is an index to leave out."""
    found: dict[str, Path] = {}
    for index in folder.glob("*.weights.json"):
        with contextlib.suppress(OSError, KerasFileError):
            if but is None or os.path.realpath(index) != os.path.realpath(but):
                listed = shard_names(limits.parse_json(index.read_bytes(), index.name))
                found |= dict.fromkeys(listed, index)
    return found


def _replace_set(
    root: Node, index: Path, name: str, shard_bytes: int, extra: dict[str, Any]
) -> list[str]:
    """Write shards that are named after `name`, then the index. Returns the old shards' names."""
    folder, old = index.parent, []
    with contextlib.suppress(OSError, KerasFileError):
        old = shard_names(limits.parse_json(index.read_bytes(), name))
    # Shards under another base name belong to the index that this one was copied from. And a copy
    # of this index, such as `best.weights.json`, still needs those that it lists.
    in_use = listed_by_indexes(folder, but=index)
    own = [shard for shard in old if is_shard_name(name, shard) and shard not in in_use]
    for shard in own:
        atomic.require_replaceable(folder / shard)
    modes = filter(None, (atomic.mode_of(folder / each) for each in (index.name, *old)))
    mode = min(modes, key=lambda mode: mode & 0o077, default=None)  # The most private one.
    taken = [path.name for path in folder.iterdir() if is_shard_name(name, path.name)]
    first = max((int(shard.split("_")[-1].split(".")[0]) + 1 for shard in taken), default=0)
    # Keras opens shard 0 before it looks at the index, so an empty one stands in for it.
    opener = folder / _shard_name(name, 0)
    empty: list[tuple[str, Blob]] = [(opener.name, Hdf5Image(Listing()))]
    needed = empty if first and not opener.exists() else []
    new = files(root, name, shard_bytes, extra, first)
    renamed = ((index.name if each == name else each, blob) for each, blob in new)
    atomic.write_files(folder, itertools.chain(needed, renamed), mode)
    with contextlib.suppress(OSError):  # The new set is whole; this only frees space.
        for shard in own:
            if shard != opener.name:
                (folder / shard).unlink(missing_ok=True)
        if first and opener.name in own:
            atomic.write_files(folder, empty, mode)
    return old


def _relink(link: Path, index: Path, old: list[str]) -> None:
    """Keras looks for shards beside the name that it is given, so links to them follow too."""
    linked = [link.parent / name for name in old if (link.parent / name).is_symlink()]
    for name in shard_names(json.loads(index.read_bytes())) if linked else ():
        if not os.path.lexists(link.parent / name):
            (link.parent / name).symlink_to(index.parent / name)
    for path in linked:
        if not path.exists():
            path.unlink()


def shard_bytes_for(checkpoint: Checkpoint, target: Target) -> int | None:
    """The size that was asked for, else that of the checkpoint's own shards, if it has any."""
    if target.max_shard_size is None:
        return checkpoint.format_data.get("shard_bytes")
    return int(target.max_shard_size * 1024**3)


def _write(checkpoint: Checkpoint, to: Target) -> None:
    target, size = to.path, shard_bytes_for(checkpoint, to)
    shard_bytes = DEFAULT_SHARD_BYTES if size is None else size
    extra = checkpoint.format_data.get("index", {})
    atomic.require_replaceable(target)
    index = Path(os.path.realpath(target))
    name = index.name if index.name.endswith(".weights.json") else target.name
    with atomic.only_writer(index):
        old = _replace_set(checkpoint.root, index, name, shard_bytes, extra)
        if target.is_symlink():
            _relink(target, index, old)


def _index_in(probe: Probe) -> Probe | None:
    if isinstance(probe, RemoteProbe):
        found = [name for name in probe.names or () if name.endswith(".weights.json")]
    else:
        found = [path.name for path in probe.path.glob("*.weights.json")]
    return probe.inside(found[0]) if len(found) == 1 else None


def _read(probe: Probe) -> Checkpoint:
    probe = _index_in(probe) or probe
    if isinstance(probe.json, dict) and "class_name" in probe.json:
        raise KerasFileError(
            "It is a model's config, with no weights. Open the file that has them."
        )
    root, shard_bytes = read(probe.json, probe.beside)
    return Checkpoint(root, format_data={"shard_bytes": shard_bytes, "index": probe.json})


FORMAT = Format(
    "sharded",
    "sharded weights",
    recognises=lambda probe: probe.container == "json" or _index_in(probe) is not None,
    read=_read,
    write=_write,
    suffixes=(".weights.json",),
    can_shard=True,
)

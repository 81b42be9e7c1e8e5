"""The members of a whole model, which are the same in a `.keras` archive and in a folder."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from ...base import limits, names
from ...base.blob import Blob, MemoryBlob, blob_bytes
from ...base.errors import KerasFileError
from ...model import preset
from ...model.checkpoint import Checkpoint, Document, Node
from ...model.placement import annotate
from ...storage.windows import Window
from ..detect import require_hdf5
from ..hdf5.hdf5_read import list_hdf5
from ..hdf5.hdf5_write import Hdf5Image
from . import shards, weights

CONFIG, METADATA = "config.json", "metadata.json"
WEIGHTS, INDEX = "model.weights.h5", "model.weights.json"
TASK_CONFIG, TASK_WEIGHTS = "task.json", "task.weights.h5"


def is_model_file(name: str) -> bool:
    """Whether Keras reads a member of this name."""
    is_listed = name in (CONFIG, METADATA, WEIGHTS, INDEX, TASK_CONFIG, TASK_WEIGHTS)
    return is_listed or name.startswith("assets/") or shards.is_shard_name(INDEX, name)


def _document(members: dict[str, Blob], name: str) -> Document | None:
    if name not in members:
        return None
    limits.check(members[name].size, limits.JSON_BYTES, f"The size of {name} in bytes")
    data = blob_bytes(members.pop(name))
    value = limits.parse_json(data, name)
    if not isinstance(value, dict):
        raise KerasFileError(f"{name} holds a {type(value).__name__}. Expected a JSON object.")
    return Document(value, data)


def attach_assets(root: Node, members: dict[str, Blob]) -> Node:
    """Give each asset to the deepest object above it, so that it moves with that object."""
    owned: dict[str, dict[str, Blob]] = {}
    for name in [n for n in members if n.startswith("assets/") and not n.endswith("/")]:
        inner = name.removeprefix("assets/")
        above = [p for p in names.ancestors(names.split(inner)[0]) if root.get(p)]
        owner = above[-1] if above else ""
        owned.setdefault(owner, {})[inner[len(owner) :].lstrip("/")] = members.pop(name)
    for owner, assets in owned.items():
        root = root.with_node(owner, replace(root[owner], assets=assets))
    return root


def _tree(window: Window, name: str) -> Node:
    try:
        require_hdf5(window)
        return weights.to_tree(list_hdf5(window))
    except KerasFileError as error:
        raise KerasFileError(f"In {name}: {error.reason}") from None


def read(found: Mapping[str, Blob], window_of: Callable[[str], Window]) -> Checkpoint:
    members, details = dict(found), {}

    def take(name: str) -> Window | None:
        return window_of(name) if members.pop(name, None) is not None else None

    config, metadata = _document(members, CONFIG), _document(members, METADATA)
    if window := take(WEIGHTS):
        root = _tree(window, WEIGHTS)
    elif index := _document(members, INDEX):
        root, shard_bytes = shards.read(index.value, take)
        details = {"shard_bytes": shard_bytes, "index": index.value}
        for name in [name for name in members if shards.is_shard_name(INDEX, name)][:1]:
            if name.endswith("_00000.weights.h5") and not list_hdf5(window_of(name)).datasets:
                del members[name]  # Only the empty shard that Keras opens first.
    else:
        raise KerasFileError(f"It has no {WEIGHTS}, so it is incomplete or not a format we read.")
    root = attach_assets(root, members)
    root = annotate(root, config.model) if config else root
    # A preset has its own keys in the metadata. Any other folder's task.json is someone else's.
    is_preset = metadata is not None and is_preset_metadata(metadata) and not root.get(preset.TASK)
    task_config = _document(members, TASK_CONFIG) if is_preset else None
    if task_config and (window := take(TASK_WEIGHTS)):
        root = root.with_node(preset.TASK, _tree(window, TASK_WEIGHTS))
    return Checkpoint(
        root,
        config=config,
        metadata=metadata,
        members=members,
        task_config=task_config,
        format_data=details,
    )


def is_preset_metadata(metadata: Document) -> bool:
    return bool({"keras_hub_version", "keras_nlp_version"} & metadata.value.keys())


def assets(root: Node) -> dict[str, Blob]:
    return {
        names.join("assets", path, name): blob
        for path, node in root.walk()
        for name, blob in node.assets.items()
    }


def files(
    checkpoint: Checkpoint, shard_bytes: int | None = None, *, strip_bom: bool = False
) -> Iterator[tuple[str, Blob]]:
    head, task_config = preset.head_of(checkpoint), checkpoint.task_config
    checkpoint = preset.without_head(checkpoint)
    if task_config and checkpoint.config and checkpoint.config_source != "file":
        task_config = preset.with_backbone(task_config, checkpoint.config)
    documents = {METADATA: checkpoint.metadata, CONFIG: checkpoint.config, TASK_CONFIG: task_config}
    for name, document in documents.items():
        if document:
            data = document.data.removeprefix(codecs.BOM_UTF8) if strip_bom else document.data
            yield name, MemoryBlob(data)
    written = set()
    if shard_bytes is None:
        yield WEIGHTS, Hdf5Image(weights.to_listing(checkpoint.root))
    else:
        extra = checkpoint.format_data.get("index", {})
        for name, blob in shards.files(checkpoint.root, INDEX, shard_bytes, extra):
            written.add(name)
            yield name, blob
    if head:
        yield TASK_WEIGHTS, Hdf5Image(weights.to_listing(head))
    others = {**checkpoint.members, **assets(checkpoint.root)}
    yield from ((name, blob) for name, blob in others.items() if name not in written)

"""TensorFlow.js layers models: a JSON file with the config, and shards of raw numbers."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...base import limits
from ...base.blob import Blob, MemoryBlob
from ...base.errors import KerasFileError
from ...model.checkpoint import Checkpoint, Document, Weight
from ...model.graph import Component
from ...model.provenance import Layout, Provenance
from ...storage import atomic
from ...storage.windows import COPY_BYTES, raw_bytes, verified, windows_of
from ...tensors.tensor import Tensor
from .. import exported
from ..interface import Format, Probe, Target
from ..tfjs_shards import weights_of
from . import legacy

_SHARD_BYTES = 4 << 20  # The converter's default, which browsers cache.


def _by_layer(model: Component, weights: dict[str, Weight]) -> dict[str, dict[str, Weight]]:
    """A weight is named for the innermost layer that has it, which may be in a nested model."""
    owners: dict[str | None, set[str]] = {}
    for layer in model.layers:
        for inner in layer.walk():
            owners.setdefault(inner.name, set()).add(str(layer.name))
    layers: dict[str, dict[str, Weight]] = {
        str(layer.name): {} for layer in model.layers if layer.class_name != "InputLayer"
    }
    for name, weight in weights.items():
        keys = name.split("/", 20)[:-1]
        spans = ("/".join(keys[i:j]) for i, j in itertools.combinations(range(len(keys) + 1), 2))
        found = next((owners[span] for span in spans if len(owners.get(span, ())) == 1), None)
        layers.setdefault(min(found or ["/".join(keys) or name]), {})[name] = weight
    return layers


def read(probe: Probe) -> Checkpoint:
    probe = probe.inside("model.json") or probe
    with exported.parsing("a TensorFlow.js model"):
        topology = probe.json["modelTopology"] or {}
        # The converter nests the config. JavaScript does not.
        config = topology.get("model_config") or topology
        if (model := Document.of(config).model) is None:
            raise KerasFileError("Its `modelTopology` has neither layers nor a graph's nodes.")
        weights = weights_of(probe)
        attributes = {
            "model_config": json.dumps(config),
            "keras_version": str(topology.get("keras_version") or "tfjs-layers"),
            "backend": "tensorflow",
        }
        if training := topology.get("training_config"):
            attributes["training_config"] = json.dumps(training)
        checkpoint = legacy.read(legacy.listing_of(_by_layer(model, weights), attributes))
    # JavaScript states its own version. Its layers compute as those of Keras 2.2 do.
    return replace(checkpoint, provenance=Provenance(version=(2, 2)))


def _recognises(probe: Probe) -> bool:
    probe = probe.inside("model.json") or probe
    return probe.container == "json" and "modelTopology" in probe.json


class _Shard:
    """The next `size` bytes of a stream that all shards share, so they are read in order."""

    def __init__(self, stream: _Stream, size: int) -> None:
        self._stream, self.size = stream, size

    def chunks(self) -> Iterator[memoryview]:
        return self._stream.take(self.size)


class _Stream:
    def __init__(self, tensors: list[Tensor]) -> None:
        self._blocks = (raw_bytes(b) for tensor in tensors for b in tensor._blocks(COPY_BYTES))
        self._rest = memoryview(b"")

    def take(self, size: int) -> Iterator[memoryview]:
        while size:
            block = self._rest or next(self._blocks).cast("B")
            chunk, self._rest = block[:size], block[size:]
            size -= len(chunk)
            yield chunk


def _files(checkpoint: Checkpoint, target: Path, shard_bytes: int) -> Iterator[tuple[str, Blob]]:
    """The shards, under names that nothing in the folder has, and last the JSON file."""
    weights = list(checkpoint.root.all_weights().values())
    tensors = [weight.tensor for weight in weights]
    total, stream = sum(tensor.nbytes for tensor in tensors), _Stream(tensors)
    starts = range(0, total, shard_bytes)
    taken = {path.name.partition("-shard")[0] for path in target.parent.iterdir()}
    group = next(name for n in itertools.count(1) if (name := f"group{n}") not in taken)
    paths = [f"{group}-shard{number + 1}of{len(starts)}.bin" for number in range(len(starts))]
    with verified(windows_of(tensors)):
        for path, start in zip(paths, starts):
            yield path, _Shard(stream, min(shard_bytes, total - start))
    entries = [
        {"name": w.stored_name, "shape": w.tensor.shape, "dtype": w.tensor.dtype.name}
        for w in weights
    ]
    assert checkpoint.config
    topology = {"keras_version": "2.15.0", "backend": "tensorflow"}
    document = {
        "format": "layers-model",
        "generatedBy": "keras-file-editor",
        "convertedBy": None,
        "modelTopology": {**topology, "model_config": checkpoint.config.value},
        "weightsManifest": [{"paths": paths, "weights": entries}],
    }
    yield target.name, MemoryBlob(json.dumps(document).encode())


def _shards_of(path: Path) -> set[str] | None:
    """None if the file is no TensorFlow.js model."""
    try:
        document = limits.parse_json(path.read_bytes(), path.name)
        if "modelTopology" not in document:
            return None
        return {name for group in document.get("weightsManifest", ()) for name in group["paths"]}
    except (OSError, KerasFileError, AttributeError, KeyError, TypeError):
        return None


def write(checkpoint: Checkpoint, to: Target) -> None:
    atomic.require_replaceable(to.path)
    target = Path(os.path.realpath(to.path))
    target.parent.mkdir(exist_ok=True)
    size = _SHARD_BYTES if to.max_shard_size is None else max(int(to.max_shard_size * 2**30), 4)
    with atomic.only_writer(target):
        old = _shards_of(target) if target.exists() and target.stat().st_size else set()
        if old is None:
            raise KerasFileError(
                "it is not a TensorFlow.js model, so it is not replaced. Choose another name.",
                file=target,
            )
        atomic.write_files(target.parent, _files(checkpoint, target, size), atomic.mode_of(target))
        for other in target.parent.glob("*.json") if old else ():
            old -= _shards_of(other) or set()
        for path in target.parent.iterdir():  # The new set is whole; this only frees space.
            if path.name in old and path.suffix in (".bin", ""):
                with contextlib.suppress(OSError):
                    path.unlink()


FORMAT = Format(
    "tfjs", "TensorFlow.js layers model", _recognises, read, Layout.FLAT, write, can_shard=True
)

"""TensorFlow.js layers models: a JSON file with the config, and shards of raw numbers."""

from __future__ import annotations

import functools
import itertools
import json
import math
from dataclasses import replace
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from ..base.errors import KerasFileError
from ..model.checkpoint import Checkpoint, Document, Weight
from ..model.graph import Component
from ..model.provenance import Layout, Provenance
from ..storage.windows import Window
from ..tensors.tensor import ComputedTensor
from . import exported, legacy
from .interface import Format, Probe

_DTYPES = ("float32", "float16", "int32", "uint8", "uint16", "bool")


def _shard(probe: Probe, name: str) -> Window:
    if any(
        path.anchor or ".." in path.parts for path in (PurePosixPath(name), PureWindowsPath(name))
    ):
        raise KerasFileError(f"Its shard {name!r} is outside its folder, so the file is refused.")
    if not (probe.path.parent / name).is_file():
        raise KerasFileError(f"Its shard {name!r} is missing. Put that file beside it.")
    return probe.open(probe.path.parent / name, one_of_many=True)


def _values(shards: list[Window], start: int, size: int, stored: np.dtype, scaling: Any) -> Any:
    """A weight may lie across several shards."""
    parts = []
    for shard in shards:
        first, last = max(start, 0), min(start + size, shard.size)
        if first < last:
            parts.append(shard.read(first, last - first))
        start -= shard.size
    values = np.frombuffer(b"".join(parts), stored)
    return values * scaling[0] + scaling[1] if scaling else values


def _weights(probe: Probe, group: dict[str, Any]) -> dict[str, Weight]:
    shards, start, found = [_shard(probe, name) for name in group["paths"]], 0, {}
    for entry in group["weights"]:
        shape, quantization = tuple(entry["shape"]), entry.get("quantization") or {}
        if unknown := {entry["dtype"], quantization.get("dtype", "bool")}.difference(_DTYPES):
            raise KerasFileError(
                f"Its weight {entry['name']!r} is {unknown.pop()}, which is not read."
            )
        if not all(isinstance(size, int) and size >= 0 for size in shape):
            raise KerasFileError(
                f"Its weight {entry['name']!r} has no valid shape, so it is damaged."
            )
        stored = np.dtype(quantization.get("dtype", entry["dtype"]))
        is_scaled = stored.kind == "u" and quantization
        scaling = (float(quantization["scale"]), float(quantization["min"])) if is_scaled else None
        size = math.prod(shape) * stored.itemsize
        compute = functools.partial(_values, shards, start, size, stored, scaling)
        found[entry["name"]] = Weight(ComputedTensor(shape, np.dtype(entry["dtype"]), compute))
        start += size
    if start != (held := sum(shard.size for shard in shards)):
        raise KerasFileError(
            f"Its shards hold {held:,} bytes, and its manifest lists {start:,}. One of them is "
            "truncated or belongs to another model."
        )
    return found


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
    with exported.parsing("a TensorFlow.js model"):
        topology = probe.json["modelTopology"] or {}
        # The converter nests the config. JavaScript does not.
        config = topology.get("model_config") or topology
        if (model := Document.of(config).model) is None:
            raise KerasFileError(
                "It is a TensorFlow.js graph model, which has no layers. Only layers models are "
                "read: open the Keras model that it was converted from."
            )
        weights: dict[str, Weight] = {}
        for group in probe.json.get("weightsManifest") or ():
            weights |= _weights(probe, group)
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
    return probe.container == "json" and "modelTopology" in probe.json


FORMAT = Format("tfjs", "TensorFlow.js layers model", _recognises, read, Layout.FLAT)

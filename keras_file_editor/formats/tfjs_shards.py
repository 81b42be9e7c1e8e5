"""The weights of a TensorFlow.js model, which lie end to end in the shards that it lists."""

from __future__ import annotations

import functools
import math
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from ..base.errors import KerasFileError
from ..model.checkpoint import Weight
from ..storage.windows import Window
from ..tensors.tensor import ComputedTensor
from .interface import Probe

_DTYPES = ("float32", "float16", "int32", "uint8", "uint16", "bool")


def _shard(probe: Probe, name: str) -> Window:
    if any(
        path.anchor or ".." in path.parts for path in (PurePosixPath(name), PureWindowsPath(name))
    ):
        raise KerasFileError(f"Its shard {name!r} is outside its folder, so the file is refused.")
    if (window := probe.beside(PurePosixPath(name).as_posix())) is None:
        raise KerasFileError(f"Its shard {name!r} is missing. Put that file beside it.")
    return window


def _values(shards: list[Window], start: int, size: int, stored: np.dtype, scaling: Any) -> Any:
    """One weight's values. Its bytes may start in one shard file and end in a later one."""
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


def weights_of(probe: Probe) -> dict[str, Weight]:
    groups = probe.json.get("weightsManifest") or ()
    return {name: weight for group in groups for name, weight in _weights(probe, group).items()}

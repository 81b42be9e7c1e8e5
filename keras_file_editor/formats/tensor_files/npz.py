"""NumPy's `.npz`: a zip archive with one `.npy` for each array."""

from __future__ import annotations

import io
import math

import numpy as np

from ...base.blob import Blob, blob_bytes
from ...base.errors import KerasFileError
from ...model.checkpoint import Checkpoint, Weight
from ...model.provenance import Layout
from ...storage.windows import StoredTensor, Window
from ...tensors import surgery
from ...tensors.tensor import ArrayTensor, ComputedTensor, Tensor
from ..exported import parsing, tree_of
from ..interface import Format, Probe
from ..keras_files import archive

_MOST_HEADER_BYTES = 10_000  # NumPy's own limit.


def _tensor(name: str, member: Blob) -> Tensor:
    if isinstance(member, Window):
        file = io.BytesIO(member.read(0, _MOST_HEADER_BYTES))
    else:
        file = io.BytesIO(next(member.chunks(), b""))
    with parsing("a NumPy archive"):
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = getattr(np.lib.format, f"read_array_header_{1 if is_first_version else 2}_0")
        shape, is_column_major, dtype = read_header(file)
    if dtype.hasobject:
        raise KerasFileError(
            f"Its array {name!r} holds Python objects, as a pickle, which is never run. Save "
            "each weight as an array of its own: `np.savez(path, *weights)`."
        )
    offset, count = file.tell(), math.prod(shape)
    if min(shape, default=0) < 0 or offset + count * dtype.itemsize > member.size:
        raise KerasFileError(f"It is truncated inside {name!r}. Copy or download it again.")
    stored_shape = shape[::-1] if is_column_major else shape
    tensor: Tensor
    if isinstance(member, Window):
        tensor = StoredTensor(stored_shape, dtype, member, offset)
    else:
        tensor = ComputedTensor(
            stored_shape, dtype, lambda: np.frombuffer(blob_bytes(member), dtype, count, offset)
        )
    if is_column_major:
        tensor = surgery.transposed(tensor, tuple(range(len(shape)))[::-1])
    return ArrayTensor(tensor) if dtype.kind == "U" else tensor


def _recognises(probe: Probe) -> bool:
    members = archive.members_of(probe.window) if probe.container == "zip" else {}
    return bool(members) and all(name.endswith(".npy") for name in members)


def _read(probe: Probe) -> Checkpoint:
    members = archive.members_of(probe.window).items()
    tensors = {name.removesuffix(".npy"): _tensor(name, member) for name, member in members}
    return Checkpoint(tree_of({name: Weight(tensor) for name, tensor in tensors.items()}))


FORMAT = Format("npz", "NumPy archive", _recognises, _read, Layout.EXPORT)

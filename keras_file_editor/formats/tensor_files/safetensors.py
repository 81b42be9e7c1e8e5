"""safetensors: a JSON header and then the tensors' bytes, in one file or in shards."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from ...base import limits, text
from ...base.errors import KerasFileError, warn
from ...model.checkpoint import Checkpoint, Weight
from ...model.export import Export
from ...model.provenance import Layout
from ...storage.windows import COPY_BYTES, StoredTensor, Window, raw_bytes
from ...tensors.tensor import ComputedTensor, Tensor, as_dtype, dtype_name
from .. import detect
from ..exported import tree_of
from ..interface import Format, Probe

_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
    "BOOL": "bool",
}
_CODES = {name: code for code, name in _DTYPES.items()}
_METADATA = "__metadata__"
_OUR_MARK = {"written_by": "keras-file-editor"}
_IN_A_FOLDER = ("model.safetensors", "model.safetensors.index.json")


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def _header(window: Window) -> tuple[dict[str, Any], int]:
    """The header, and where the data starts."""
    length = int.from_bytes(window.read(0, 8), "little")
    if 8 + length > window.size:
        raise KerasFileError("It is truncated inside its header. Copy or download it again.")
    return limits.parse_json(window.read(8, length), "Its header"), 8 + length


def _unpacked_float4(packed: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    """Two numbers share each byte, the first in its low half."""
    pairs = np.asarray(packed)
    halves = np.stack([pairs & 0x0F, pairs >> 4], axis=-1)
    return halves.view(as_dtype("float4_e2m1fn")).reshape(shape)


def _tensor(name: str, entry: _Entry, window: Window, start: int) -> Tensor:
    """One whose dtype is not known here is given as its bytes."""
    first, last = entry.data_offsets
    bits = 4 if entry.dtype == "F4" else None
    if entry.dtype in _DTYPES:
        bits = 8 * as_dtype(_DTYPES[entry.dtype]).itemsize
    is_wrong_size = bits is not None and 8 * (last - first) != math.prod(entry.shape) * bits
    if min(first, last - first, *entry.shape, 0) < 0 or is_wrong_size:
        raise KerasFileError(f"The bytes of {name!r} do not make its shape, so it is damaged.")
    if start + last > window.size:
        raise KerasFileError(f"It is truncated inside {name!r}. Copy or download it again.")
    if entry.dtype in _DTYPES:
        return StoredTensor(entry.shape, as_dtype(_DTYPES[entry.dtype]), window, start + first)
    raw = StoredTensor((last - first,), np.dtype("uint8"), window, start + first)
    if entry.dtype != "F4":
        return raw
    unpack = functools.partial(_unpacked_float4, raw, entry.shape)
    return ComputedTensor(entry.shape, as_dtype("float4_e2m1fn"), unpack)


def _tensors(window: Window) -> tuple[dict[str, Weight], Any]:
    """The tensors by name, and the header's metadata."""
    header, start = _header(window)
    metadata = header.pop(_METADATA, None)
    try:
        entries = msgspec.convert(header, dict[str, _Entry])
    except msgspec.ValidationError as error:
        raise KerasFileError(f"Its header is damaged: {error}. Get a new copy.") from None
    found = {name: Weight(_tensor(name, entry, window, start)) for name, entry in entries.items()}
    unknown = [name for name, entry in entries.items() if entry.dtype not in (*_DTYPES, "F4")]
    if unknown:
        warn(
            f"{window.file.name}: {text.count(len(unknown), 'tensor')} can only be shown as bytes "
            f"(uint8). NumPy has no dtype for {entries[unknown[0]].dtype!r}, as in {unknown[0]!r}."
        )
    return found, metadata


def _shard_of_each(probe: Probe) -> dict[str, str]:
    """Empty unless it is an index of safetensors."""
    listed = probe.json.get("weight_map") if probe.container == "json" else None
    if isinstance(listed, dict) and all(str(n).endswith(".safetensors") for n in listed.values()):
        return listed
    return {}


def _sharded(probe: Probe) -> dict[str, Weight]:
    places, shards = _shard_of_each(probe), {}
    for name in dict.fromkeys(places.values()):
        if (window := probe.beside(name)) is None:
            raise KerasFileError(f"The shard {name!r} is missing. Put it beside the index.")
        try:
            if not detect.is_safetensors(head := window.read(0, detect.HEAD_BYTES)):
                raise detect.why_unreadable(head)
            shards[name], _ = _tensors(window)
        except KerasFileError as error:
            raise KerasFileError(f"In the shard {name!r}: {error.reason}") from None
    held = {(tensor, name) for name, tensors in shards.items() for tensor in tensors}
    for tensor, name in sorted(held ^ places.items())[:1]:
        raise KerasFileError(
            f"The index and the shard {name!r} disagree about {tensor!r}, so they come from "
            "different saves. Get the whole set again."
        )
    return {tensor: shards[name][tensor] for tensor, name in places.items()}


def _main_file(probe: Probe) -> Probe | None:
    return next(filter(None, map(probe.inside, _IN_A_FOLDER)), None)


def _recognises(probe: Probe) -> bool:
    return detect.is_safetensors(probe.head) or bool(_shard_of_each(probe) or _main_file(probe))


def _read(probe: Probe) -> Checkpoint:
    probe = _main_file(probe) or probe
    if not _recognises(probe):
        raise detect.why_unreadable(probe.head)
    if probe.container == "json":
        return Checkpoint(tree_of(_sharded(probe)))
    tensors, metadata = _tensors(probe.window)
    facts = {"Made for": metadata.get("format")} if isinstance(metadata, dict) else {}
    return Checkpoint(tree_of(tensors), export=Export(facts))


def is_our_export(probe: Probe) -> bool:
    is_one = detect.is_safetensors(probe.head)
    return is_one and _header(probe.window)[0].get(_METADATA) == _OUR_MARK


def chunks(tensors: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    # With the widest types first, every tensor starts at a multiple of its own item size.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {_METADATA: _OUR_MARK}
    offset = 0
    for name, tensor in ordered:
        if tensor.dtype.name not in _CODES or name == _METADATA:
            raise KerasFileError(
                f"safetensors cannot hold {name!r} ({dtype_name(tensor.dtype)}). Leave it out "
                "with a pattern, or write .npz."
            )
        span = offset, offset + tensor.nbytes
        offset += tensor.nbytes
        header[name] = msgspec.to_builtins(_Entry(_CODES[tensor.dtype.name], tensor.shape, span))
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    yield len(encoded).to_bytes(8, "little") + encoded
    for _, tensor in ordered:
        little = tensor.dtype if tensor.dtype.kind == "V" else tensor.dtype.newbyteorder("<")
        for block in tensor._blocks(COPY_BYTES):
            yield raw_bytes(block.astype(little, copy=False))


FORMAT = Format("safetensors", "safetensors", _recognises, _read, Layout.EXPORT)

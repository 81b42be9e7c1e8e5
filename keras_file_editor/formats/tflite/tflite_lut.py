"""TFLite Micro's lookup-table compression, in its three layouts. docs/exports.md describes them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...base.errors import KerasFileError
from ..exported import unpack_bits

METADATA, DECODE_OP = b"COMPRESSION_METADATA", "TFLM_DECODE"
_HEADER_BYTES, _ONE_TABLE = 16, 15


class Lut(NamedTuple):
    packed: bytes
    bits: int
    tables: np.ndarray  # A row for each channel.
    axis: int | None
    shape: tuple[int, ...]

    def indices(self) -> np.ndarray:
        return unpack_bits(self.packed, self.bits, math.prod(self.shape)).reshape(self.shape)

    def decode(self) -> np.ndarray:
        indices = self.indices()
        if indices.size and indices.max() >= self.tables.shape[1]:
            raise KerasFileError(
                "A compressed tensor has an index beyond its table, so the file is damaged."
            )
        spread = [-1 if axis == self.axis else 1 for axis in range(len(self.shape))]
        return self.tables[np.arange(len(self.tables)).reshape(spread), indices]

    def described(self) -> dict[str, Any]:
        return {
            "bits": self.bits,
            "axis": self.axis,
            "tables": self.tables,
            "indices": self.indices(),
        }


def _lut(
    packed: bytes, bits: int, tables: np.ndarray, axis: int | None, shape: tuple[int, ...]
) -> Lut:
    axis = axis if len(tables) > 1 else None
    fits = len(tables) == 1 or (
        axis is not None and 0 <= axis < len(shape) and shape[axis] == len(tables)
    )
    if not fits or not 1 <= bits <= 7 or not 0 <= math.prod(shape) * bits <= 8 * len(packed):
        raise KerasFileError(
            f"A compressed tensor of shape {shape} does not fit its tables, so the file is damaged."
        )
    return Lut(packed, bits, tables, axis, shape)


def _channels(tensor: Any) -> tuple[int, int | None]:
    quantization = tensor.quantization
    if quantization is None or quantization.scale is None or len(quantization.scale) < 2:
        return 1, None
    return len(quantization.scale), quantization.quantizedDimension


def listed(metadata: bytes) -> Iterator[tuple[int, int, int, int]]:
    """(subgraph, tensor, the buffer of its tables, bits) from the metadata entry."""
    from flatbuffers import Table, number_types

    def tables(parent: Table, field: int) -> Iterator[Table]:
        offset = parent.Offset(4 + 2 * field)
        for index in range(parent.VectorLen(offset) if offset else 0):
            yield Table(metadata, parent.Indirect(parent.Vector(offset) + 4 * index))

    kinds = number_types.Int32Flags, number_types.Uint32Flags, number_types.Uint8Flags
    for index, subgraph in enumerate(
        tables(Table(metadata, int.from_bytes(metadata[:4], "little")), 1)
    ):
        for entry in tables(subgraph, 0):
            tensor, buffer, bits = (
                entry.GetSlot(4 + 2 * field, 0, kind) for field, kind in enumerate(kinds)
            )
            yield index, tensor, buffer, bits


def from_metadata(
    tensor: Any, shape: tuple[int, ...], packed: bytes, values: np.ndarray, bits: int
) -> Lut:
    channels, axis = _channels(tensor)
    return _lut(packed, bits, values.reshape(channels, -1), axis, shape)


def from_decode_op(
    output: Any, shape: tuple[int, ...], dtype: np.dtype, packed: bytes, ancillary: bytes
) -> Lut | None:
    """None for Huffman coding and pruning, which stay as they are stored."""
    if ancillary[0] != 0:
        return None
    bits, stated_axis, stride = ancillary[5] & 7, ancillary[5] >> 4, ancillary[6]
    tables = np.frombuffer(ancillary[_HEADER_BYTES:], dtype).reshape(-1, stride)
    channels, axis = _channels(output)
    # The older layout writes 0 whatever the axis is; the quantization then says.
    if stated_axis not in (0, _ONE_TABLE) or channels != len(tables):
        axis = stated_axis
    return _lut(packed, bits, tables, axis, shape)

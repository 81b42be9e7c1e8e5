"""Writing an HDF5 file in one forward pass.

The library lays the file out in memory, with holes where the tensors go. The result is then
streamed in offset order, so it can go straight into a zip and no tensor is ever held whole.
"""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5p, h5s, h5t

from ..base import limits, names
from ..base.errors import KerasFileError
from ..model.checkpoint import Attributes, Weight
from ..storage import atomic
from ..storage.windows import COPY_BYTES, StoredTensor, raw_bytes, verified, windows_of
from ..tensors.tensor import Tensor, is_float, leaves
from .hdf5_read import Listing, Typed

_PAGE = 4096
_TEXT = h5py.string_dtype()


class _SparseFile(io.RawIOBase):
    """A file in memory that stores only the pages written to."""

    def __init__(self) -> None:
        self.pages: dict[int, bytearray] = {}
        self.size = self.position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def tell(self) -> int:
        return self.position

    def truncate(self, size: int | None = None) -> int:
        self.size = self.position if size is None else size
        return self.size

    def _spans(self, buffer: Any) -> Iterator[tuple[int, slice, memoryview]]:
        view = memoryview(buffer).cast("B")
        while view:
            page, start = divmod(self.position, _PAGE)
            count = min(len(view), _PAGE - start)
            yield page, slice(start, start + count), view[:count]
            view, self.position = view[count:], self.position + count

    def write(self, buffer: Any) -> int:
        start = self.position
        for page, span, part in self._spans(buffer):
            self.pages.setdefault(page, bytearray(_PAGE))[span] = part
        self.size = max(self.size, self.position)
        return self.position - start

    def readinto(self, buffer: Any) -> int:
        start = self.position
        for page, span, part in self._spans(buffer):
            part[:] = self.pages[page][span] if page in self.pages else bytes(len(part))
        return self.position - start

    def between(self, start: int, stop: int) -> Iterator[bytes]:
        self.position = start
        while self.position < stop:
            yield self.read(min(COPY_BYTES, stop - self.position))


def _encode(name: str) -> bytes:
    with contextlib.suppress(UnicodeEncodeError):
        if "\0" not in name:
            return name.encode(errors="surrogateescape")
    raise KerasFileError(f"HDF5 cannot store the text {name!r}. Choose another name.")


def _is_opaque(dtype: np.dtype) -> bool:
    return is_float(dtype) and dtype.name.startswith(("bfloat", "float8"))


def _source_order(item: tuple[str, Weight]) -> int:
    first = next(leaves(item[1].tensor))
    return first._offset if isinstance(first, StoredTensor) else 0


class Hdf5Image:
    """The bytes of the HDF5 file that holds a listing, as a `Blob`."""

    def __init__(self, listing: Listing, *, mark_dtypes: bool = True) -> None:
        # What is written must open again.
        deepest = max((path.count("/") for path in (*listing.groups, *listing.datasets)), default=0)
        limits.check(deepest, limits.GROUP_DEPTH, "The nesting of the objects")
        self._skeleton = _SparseFile()
        self._holes: list[tuple[int, Tensor]] = []
        self._tensors = [weight.tensor for weight in listing.datasets.values()]
        self._mark_dtypes = mark_dtypes
        self._types: dict[np.dtype, h5t.TypeID] = {}
        self._text_type = h5t.py_create(_TEXT, logical=True)
        self._scalar = h5s.create(h5s.SCALAR)
        self._links = h5p.create(h5p.LINK_CREATE)
        self._links.set_create_intermediate_group(True)
        self._links.set_char_encoding(h5t.CSET_UTF8)
        self._unfilled = h5p.create(h5p.DATASET_CREATE)
        self._unfilled.set_alloc_time(h5d.ALLOC_TIME_EARLY)
        self._unfilled.set_fill_time(h5d.FILL_TIME_NEVER)
        self._unfilled.set_obj_track_times(False)
        untimed = h5p.create(h5p.GROUP_CREATE)
        untimed.set_obj_track_times(False)
        with h5py.File(self._skeleton, "w") as file:
            for path in sorted(listing.groups):
                if path:
                    group = h5g.create(file.id, _encode(path), lcpl=self._links, gcpl=untimed)
                else:
                    group = h5g.open(file.id, b"/")
                self._set_attributes(group, listing.groups[path])
            # In the source's order, one pass over it both copies and checks it.
            for path, weight in sorted(listing.datasets.items(), key=_source_order):
                self._add_dataset(file, path, weight)
        self._holes.sort(key=lambda hole: hole[0])
        self.size = self._skeleton.size

    def _set_attributes(self, item: Any, attributes: Attributes) -> None:
        for name, value in attributes.items():
            if isinstance(value, Typed):
                owner = h5py.Dataset(item) if isinstance(item, h5d.DatasetID) else h5py.Group(item)
                owner.attrs.create(_encode(name), value.value, dtype=value.dtype)
            else:
                attribute = h5a.create(item, _encode(name), self._text_type, self._scalar)
                attribute.write(np.array(_encode(value), _TEXT))

    def _add_dataset(self, file: h5py.File, path: str, weight: Weight) -> None:
        tensor, attributes = weight.tensor, dict(weight.attributes)
        dtype = tensor.dtype
        if dtype.hasobject:
            stored = dtype if dtype.metadata or dtype.names else _TEXT
            parent = names.split(path)[0]
            group = file.require_group(parent) if parent else file
            values = np.asarray(tensor)
            dataset = group.create_dataset(names.split(path)[1], data=values, dtype=stored).id
        else:
            if _is_opaque(dtype):
                if self._mark_dtypes:
                    attributes.setdefault("dtype", dtype.name)
                dtype = np.dtype(f"V{dtype.itemsize}")
            if dtype.metadata or dtype not in self._types:
                stored = h5t.py_create(dtype, logical=True)
                if not dtype.metadata:
                    self._types[dtype] = stored
            else:
                stored = self._types[dtype]
            space = h5s.create_simple(tensor.shape) if tensor.shape else self._scalar
            dataset = h5d.create(
                file.id, _encode(path), stored, space, dcpl=self._unfilled, lcpl=self._links
            )
            if tensor.nbytes:
                self._holes.append((dataset.get_offset(), tensor))
        self._set_attributes(dataset, attributes)

    def chunks(self) -> Iterator[bytes | memoryview]:
        position = 0
        with verified(windows_of(self._tensors)):
            for offset, tensor in self._holes:
                yield from self._skeleton.between(position, offset)
                for block in tensor._blocks(COPY_BYTES):
                    yield raw_bytes(block)
                position = offset + tensor.nbytes
            yield from self._skeleton.between(position, self.size)


def write_hdf5(listing: Listing, target: Path, *, mark_dtypes: bool = True) -> None:
    with atomic.replacing(target) as handle:
        handle.writelines(atomic.read_ahead(Hdf5Image(listing, mark_dtypes=mark_dtypes).chunks()))

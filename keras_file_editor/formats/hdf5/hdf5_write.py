"""Writing an HDF5 file in one forward pass.

The library lays the file out in memory, with holes where the tensors go. The result is then
streamed in offset order, so it can go straight into a zip and no tensor is ever held whole.
"""

from __future__ import annotations

import contextlib
import io
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5p, h5s, h5t

from ...base import collector, limits, names
from ...base.errors import KerasFileError
from ...model.checkpoint import Attributes, Weight
from ...storage import atomic
from ...storage.windows import COPY_BYTES, StoredTensor, raw_bytes, verified, windows_of
from ...tensors.tensor import Shape, Tensor, is_float, leaves
from .hdf5_read import Listing, Typed

_PAGE = 4096
_TEXT = h5py.string_dtype()
_TEXT_IN_MEMORY = h5t.py_create(_TEXT)


class _SparseFile(io.RawIOBase):
    """A file in memory that stores only the pages written to."""

    def __init__(self) -> None:
        self.pages: defaultdict[int, bytearray] = defaultdict(lambda: bytearray(_PAGE))
        self.size = self.position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def tell(self) -> int:
        return self.position

    def truncate(self, size: int | None = None) -> int:
        self.size = self.position if size is None else size
        return self.size

    def write(self, buffer: Any) -> int:
        data, done = bytes(buffer), 0
        while done < len(data):
            page, start = divmod(self.position + done, _PAGE)
            part = data[done : done + _PAGE - start]
            self.pages[page][start : start + len(part)] = part
            done += len(part)
        self.position += done
        self.size = max(self.size, self.position)
        return done

    def between(self, start: int, stop: int) -> bytes:
        numbers = range(start // _PAGE, -(-stop // _PAGE))
        data = b"".join(self.pages.get(number) or bytes(_PAGE) for number in numbers)
        return data[start % _PAGE :][: stop - start]

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        view[:] = self.between(self.position, self.position + len(view))
        self.position += len(view)
        return len(view)


def _encode(name: str) -> bytes:
    with contextlib.suppress(UnicodeEncodeError):
        if "\0" not in name:
            return name.encode(errors="surrogateescape")
    raise KerasFileError(f"HDF5 cannot store the text {name!r}. Choose another name.")


def _link_properties(key: str) -> h5p.PropLCID | None:
    """A name that is marked as UTF-8 gives its group a slower layout, so ASCII is not marked."""
    if key.isascii():
        return None
    properties = h5p.create(h5p.LINK_CREATE)
    properties.set_char_encoding(h5t.CSET_UTF8)
    return properties


def _is_opaque(dtype: np.dtype) -> bool:
    return dtype.isbuiltin != 1 and is_float(dtype) and dtype.name.startswith(("bfloat", "float8"))


def _source_order(item: tuple[str, Weight]) -> int:
    first = next(leaves(item[1].tensor))
    return first._offset if isinstance(first, StoredTensor) else 0


class Hdf5Image:
    """The bytes of the HDF5 file that holds a listing, as a `Blob`."""

    @collector.paused()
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
        self._spaces: dict[Shape, h5s.SpaceID] = {(): self._scalar}
        self._unfilled = h5p.create(h5p.DATASET_CREATE)
        self._unfilled.set_alloc_time(h5d.ALLOC_TIME_EARLY)
        self._unfilled.set_fill_time(h5d.FILL_TIME_NEVER)
        self._unfilled.set_obj_track_times(False)
        self._untimed = h5p.create(h5p.GROUP_CREATE)
        self._untimed.set_obj_track_times(False)
        self._groups = listing.groups
        self._made: set[str] = set()
        with h5py.File(self._skeleton, "w") as file:
            self._open = [("", h5g.open(file.id, b"/"))]  # The groups down to the latest one.
            self._set_attributes(self._open[0][1], listing.groups.get("", {}))
            # In the source's order, one pass over it both copies and checks it.
            for path, weight in sorted(listing.datasets.items(), key=_source_order):
                parent, key = names.split(path)
                self._add_dataset(self._group(parent), key, weight)
            for path in sorted(listing.groups.keys() - self._made):
                self._group(path)
            self._open.clear()
        self._holes.sort(key=lambda hole: hole[0])
        self.size = self._skeleton.size

    def _group(self, path: str) -> h5g.GroupID:
        """Open or make it from its parent, which spares the library a search from the root."""
        while not names.is_within(path, self._open[-1][0]):
            self._open.pop()
        place, group = self._open[-1]
        for key in path[len(place) :].lstrip("/").split("/") if path != place else ():
            place = names.join(place, key)
            if place in self._made:
                group = h5g.open(group, _encode(key))
            else:
                group = h5g.create(
                    group, _encode(key), lcpl=_link_properties(key), gcpl=self._untimed
                )
                self._set_attributes(group, self._groups.get(place, {}))
                self._made.add(place)
            self._open.append((place, group))
        return group

    def _set_attributes(self, item: Any, attributes: Attributes) -> None:
        for name, value in attributes.items():
            if isinstance(value, Typed):
                owner = h5py.Dataset(item) if isinstance(item, h5d.DatasetID) else h5py.Group(item)
                owner.attrs.create(_encode(name), value.value, dtype=value.dtype)
            else:
                attribute = h5a.create(item, _encode(name), self._text_type, self._scalar)
                attribute.write(np.array(_encode(value), _TEXT), mtype=_TEXT_IN_MEMORY)

    def _add_dataset(self, group: h5g.GroupID, key: str, weight: Weight) -> None:
        tensor, attributes = weight.tensor, dict(weight.attributes)
        dtype = tensor.dtype
        if dtype.hasobject:
            stored = dtype if dtype.metadata or dtype.names else _TEXT
            values = np.asarray(tensor)
            dataset = h5py.Group(group).create_dataset(key, data=values, dtype=stored).id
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
            if tensor.shape not in self._spaces:
                self._spaces[tensor.shape] = h5s.create_simple(tensor.shape)
            space = self._spaces[tensor.shape]
            dataset = h5d.create(
                group, _encode(key), stored, space, dcpl=self._unfilled, lcpl=_link_properties(key)
            )
            if tensor.nbytes:
                self._holes.append((dataset.get_offset(), tensor))
        self._set_attributes(dataset, attributes)

    def _structure(self, start: int, stop: int) -> Iterator[bytes]:
        for first in range(start, stop, COPY_BYTES):
            yield self._skeleton.between(first, min(first + COPY_BYTES, stop))

    def chunks(self) -> Iterator[bytes | memoryview]:
        position = 0
        with verified(windows_of(self._tensors)):
            for offset, tensor in self._holes:
                yield from self._structure(position, offset)
                yield from map(raw_bytes, tensor._blocks(COPY_BYTES))
                position = offset + tensor.nbytes
            yield from self._structure(position, self.size)


def write_hdf5(listing: Listing, target: Path, *, mark_dtypes: bool = True) -> None:
    with atomic.replacing(target) as handle:
        handle.writelines(atomic.read_ahead(Hdf5Image(listing, mark_dtypes=mark_dtypes).chunks()))

"""Listing an HDF5 file: its groups, attributes and lazy datasets. No tensor data is read."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5t

from .. import limits, names
from ..checkpoint import Attributes, Weight
from ..errors import KerasFileError
from ..tensor import RowTensor, Shape, Tensor, as_dtype
from .source import StoredTensor, Window

# What h5py turns the library's complaints about a damaged file into.
_HDF5_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)
_TEXT = h5py.string_dtype()
_TEXT_IN_MEMORY = h5t.py_create(_TEXT)
_TEXT_ON_DISK = h5t.py_create(_TEXT, logical=True)


class Typed(NamedTuple):
    """An attribute other than plain text, with the type under which it is stored."""

    value: Any
    dtype: np.dtype


def plain(attribute: Any) -> Any:
    return attribute.value if isinstance(attribute, Typed) else attribute


def text(attribute: Any) -> str | None:
    value = plain(attribute)
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if isinstance(value, str) else None


@dataclass
class Listing:
    """An HDF5 file by path. A dataset's `Weight` has only a tensor and attributes."""

    groups: dict[str, Attributes] = field(default_factory=dict)
    datasets: dict[str, Weight] = field(default_factory=dict)


class _DecodedTensor(StoredTensor):
    """Chunked, compressed or variable-length data, which only the HDF5 library can read."""

    def __init__(self, dataset: h5py.Dataset, dtype: np.dtype, window: Window) -> None:
        super().__init__(dataset.shape, dtype, window)
        self._dataset = dataset

    def _read(self, start: int, stop: int) -> np.ndarray:
        self._window.file.read_into(0, bytearray())  # The library may answer from its cache.
        try:
            return RowTensor(self.shape, self.dtype, self._decode)._read(start, stop)
        except KerasFileError:
            raise
        except _HDF5_ERRORS as error:
            raise KerasFileError(
                f"{self._window.file.path}: {self._dataset.name} cannot be decoded ({error}). "
                "The file is damaged, or needs an HDF5 compression plugin."
            ) from None

    def _decode(self, start: int, stop: int) -> np.ndarray:
        values = self._dataset[start:stop] if self.shape else self._dataset[...]
        return values if values.dtype == self.dtype else values.view(self.dtype)


class _Lister:
    def __init__(self, window: Window) -> None:
        self.window = window
        self.file = h5py.File(window.as_file(), "r")
        self.listing = Listing()
        self.seen_groups: set[int] = set()
        self.types: dict[bytes, tuple[np.dtype, bool]] = {}
        self.declared = 0

    def group(self, group: h5g.GroupID, path: str, depth: int) -> None:
        limits.check(depth, limits.GROUP_DEPTH, "The nesting of the HDF5 groups")
        self.listing.groups[path] = self.attributes(group, path)
        count = len(self.listing.groups) + len(self.listing.datasets) + group.get_num_objs()
        limits.check(count, limits.ENTRIES, "The number of HDF5 objects")
        links: list[tuple[bytes, int, int]] = []
        group.links.iterate(lambda name, link: links.append((name, link.type, link.u)), info=True)
        for raw_name, kind, address in links:
            key = raw_name.decode(errors="surrogateescape")
            place = f"{path}/{key}" if path else key
            if kind != h5l.TYPE_HARD:
                raise _refused(
                    place, "a soft link" if kind == h5l.TYPE_SOFT else "an external link"
                )
            if key in ("", ".", "..") or "/" in key:
                raise _refused(place, "a name that points outside its group")
            item = h5o.open(group, raw_name)
            if isinstance(item, h5d.DatasetID):
                self.listing.datasets[place] = self.dataset(item, place)
            elif not isinstance(item, h5g.GroupID):
                raise _refused(place, "a named HDF5 type")
            elif address in self.seen_groups:
                raise _refused(place, "a second link to one group")
            else:
                self.seen_groups.add(address)
                self.group(item, place, depth + 1)

    def attributes(self, item: Any, path: str) -> Attributes:
        found = {}
        for index in range(h5a.get_num_attrs(item)):
            attribute = h5a.open(item, index=index)
            name, stored = attribute.name.decode(errors="surrogateescape"), attribute.get_type()
            is_text = stored == _TEXT_ON_DISK and stored.get_cset() == h5t.CSET_UTF8
            if is_text and attribute.shape == ():  # The common case, and five times as fast.
                value = np.empty((), _TEXT)
                attribute.read(value, mtype=_TEXT_IN_MEMORY)
                found[name] = value.item().decode(errors="surrogateescape")
            elif stored.detect_class(h5t.REFERENCE):
                raise _refused(f"{path}@{name}", "a reference to another HDF5 object")
            else:
                found[name] = Typed(self.file[path or "/"].attrs[attribute.name], attribute.dtype)
        return found

    def dataset(self, dataset: h5d.DatasetID, path: str) -> Weight:
        shape: Shape | None = dataset.shape
        stored = dataset.get_type()
        if (encoded := stored.encode()) not in self.types:
            if stored.detect_class(h5t.REFERENCE):
                raise _refused(path, "a reference to another HDF5 object")
            dtype = stored.dtype
            as_is = not dtype.hasobject and stored == h5t.py_create(dtype, logical=True)
            self.types[encoded] = dtype, as_is
        dtype, as_is = self.types[encoded]
        if shape is None or dtype.subdtype:
            raise _refused(path, "a dataset without a plain shape")
        attributes = self.attributes(dataset, path)
        dtype = _true_dtype(dtype, attributes)
        size = math.prod(shape) * dtype.itemsize
        self.declared += size
        limits.check_expansion(self.declared, self.window.size, f"With {path!r}, the file")
        offset = dataset.get_offset()
        tensor: Tensor
        if offset is not None and as_is and dataset.get_storage_size() == size:
            if offset + size > self.window.size:
                raise KerasFileError(f"It is truncated inside {path!r}. Copy or download it again.")
            tensor = StoredTensor(shape, dtype, self.window, offset)
        else:
            properties = dataset.get_create_plist()
            if properties.get_layout() == h5d.VIRTUAL:
                raise _refused(path, "a virtual dataset")
            if properties.get_external_count():
                raise _refused(path, "a dataset with external storage")
            tensor = _DecodedTensor(h5py.Dataset(dataset), dtype, self.window)
        return Weight(tensor, attributes=attributes)


def _true_dtype(dtype: np.dtype, attributes: Attributes) -> np.dtype:
    """HDF5 has no bfloat16 or float8: they are opaque bytes, which an attribute may name."""
    if dtype.kind != "V" or dtype.names:
        return dtype
    name = text(attributes.get("dtype")) or ("bfloat16" if dtype.itemsize == 2 else "")
    if name.startswith(("bfloat16", "float8_")) and as_dtype(name).itemsize == dtype.itemsize:
        return as_dtype(name)
    return dtype


def _refused(path: str, what: str) -> KerasFileError:
    return KerasFileError(
        f"{names.printable(path)!r} is {what}. Keras never writes one, and following it could "
        "read data from elsewhere, so the file is refused. Get the file as Keras saved it."
    )


def list_hdf5(window: Window) -> Listing:
    try:
        lister = _Lister(window)
        lister.group(h5g.open(lister.file.id, b"/"), "", 0)
    except KerasFileError:
        raise
    except _HDF5_ERRORS as error:
        cause = "truncated" if "truncated" in str(error) else "truncated or damaged"
        raise KerasFileError(
            f"The HDF5 data is {cause} ({error}). Copy or download it again."
        ) from None
    return lister.listing

"""Listing an HDF5 file: its groups, attributes and lazy datasets. No tensor data is read."""

from __future__ import annotations

import io
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5t

from ...base import limits, names
from ...base.errors import KerasFileError
from ...model.checkpoint import Attributes, Weight
from ...storage.windows import StoredTensor, Window
from ...tensors.tensor import Shape, Tensor, as_dtype, remembered
from . import hdf5_classic

# What h5py turns the library's complaints about a damaged file into.
_HDF5_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)
_HEADER_BYTES = 4096  # One read then serves most of an object's many small ones.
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
        self._dataset, self._key = dataset, object()

    def _read(self, start: int, stop: int) -> np.ndarray:
        self._window.file.read_into(0, bytearray())  # Raises if the file has changed.
        if start == stop:
            return np.empty(0, self.dtype)
        # A chunk is decoded whole, so whole bands of chunks are read, and kept for the next block.
        height = (self._dataset.chunks or (1,))[0]
        band = height * math.prod(self.shape[1:])
        first, last = start // band, -(-stop // band)
        if last - first > 1 and start % band:
            edge = (first + 1) * band
            return np.concatenate([self._read(start, edge), self._read(edge, stop)])
        if last - first > 1 and stop % band and stop < self.size:
            edge = (last - 1) * band
            return np.concatenate([self._read(start, edge), self._read(edge, stop)])
        try:
            values = remembered(
                (self._key, first, last),
                lambda: self._decode(first * height, last * height),
                is_last_use=stop == min(last * band, self.size),
            )
            return values[start - first * band : stop - first * band]
        except KerasFileError:
            raise
        except _HDF5_ERRORS as error:
            raise KerasFileError(
                f"{self._dataset.name} cannot be decoded ({error}). "
                "The file is damaged, or needs an HDF5 compression plugin.",
                file=self._window.file.name,
            ) from None

    def _decode(self, start: int, stop: int) -> np.ndarray:
        values = self._dataset[start:stop] if self.shape else self._dataset[...]
        return values if values.dtype == self.dtype else values.view(self.dtype)


class _Lister:
    def __init__(self, window: Window) -> None:
        self.window = window
        self.file = h5py.File(io.BufferedReader(window.as_file(), _HEADER_BYTES), "r")
        self.listing = Listing()
        self.types: dict[bytes, tuple[np.dtype, bool]] = {}
        self.declared = 0

    def run(self) -> Listing:
        root, groups = h5g.open(self.file.id, b"/"), self.listing.groups
        groups[""], group_addresses = self.attributes(root, ""), set()
        for raw_path, address in _hard_links(root):
            path = raw_path.decode(errors="surrogateescape")
            parent, key = names.split(path)
            is_repeated = path in groups or path in self.listing.datasets
            if key in ("", ".", "..") or path[0] == "/" or parent not in groups or is_repeated:
                raise _refused(path, "a name that points outside its group")
            item = _open(root, raw_path, h5d if parent.endswith("vars") else h5g)
            if isinstance(item, h5d.DatasetID):
                self.listing.datasets[path] = self.dataset(item, path)
            elif not isinstance(item, h5g.GroupID):
                raise _refused(path, "a named HDF5 type")
            elif address in group_addresses:
                raise _refused(path, "a second link to one group")
            else:
                group_addresses.add(address)
                groups[path] = self.attributes(item, path)
        return self.listing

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


def _hard_links(root: h5g.GroupID) -> list[tuple[bytes, int]]:
    """(path, address) of everything in the file, parents first. No other link is followed."""
    found: list[tuple[bytes, int]] = []

    def take(path: bytes, link: Any) -> KerasFileError | None:
        try:
            if link.type != h5l.TYPE_HARD:
                kind = "a soft link" if link.type == h5l.TYPE_SOFT else "an external link"
                raise _refused(path.decode(errors="surrogateescape"), kind)
            limits.check(path.count(b"/"), limits.GROUP_DEPTH, "The nesting of the HDF5 groups")
            limits.check(len(found), limits.ENTRIES, "The number of HDF5 objects")
        except KerasFileError as error:
            return error  # This stops the walk; h5py does not pass on a raised one.
        found.append((path, link.u))
        return None

    if error := root.links.visit(take, info=True):
        raise error
    return found


def _open(group: h5g.GroupID, name: bytes, likely_kind: Any) -> Any:
    try:
        return likely_kind.open(group, name)  # Faster than asking what it is.
    except _HDF5_ERRORS:
        return h5o.open(group, name)


def _true_dtype(dtype: np.dtype, attributes: Attributes) -> np.dtype:
    """HDF5 has no bfloat16 or float8: they are opaque bytes, which an attribute may name."""
    if dtype.kind != "V" or dtype.names:
        return dtype
    name = text(attributes.get("dtype")) or ("bfloat16" if dtype.itemsize == 2 else "")
    if name.startswith(("bfloat16", "float8_")) and as_dtype(name).itemsize == dtype.itemsize:
        return as_dtype(name)
    return dtype


class LinkError(KerasFileError):
    """`place` is `what`, such as "an external link"."""

    place = what = ""


def _refused(path: str, what: str) -> LinkError:
    error = LinkError(
        f"{names.printable(path)!r} is {what}. Keras never writes one, and following it could "
        "read data from elsewhere, so the file is refused. Get the file as Keras saved it."
    )
    error.place, error.what = path, what
    return error


def list_classic(window: Window) -> Listing:
    listing, declared = Listing(), 0
    for path, attributes, stored in hdf5_classic.objects(window):
        if stored is None:
            listing.groups[path] = attributes
        else:
            dtype = _true_dtype(stored.dtype, attributes)
            tensor = StoredTensor(stored.shape, dtype, window, stored.offset)
            listing.datasets[path] = Weight(tensor, attributes=attributes)
            declared += tensor.nbytes
    limits.check_expansion(declared, window.size, "The file")
    return listing


def list_hdf5(window: Window) -> Listing:
    try:
        return list_classic(window)
    except hdf5_classic.NotClassicError:
        return list_by_library(window)


def list_by_library(window: Window) -> Listing:
    try:
        return _Lister(window).run()
    except KerasFileError:
        raise
    except _HDF5_ERRORS as error:
        cause = "truncated" if "truncated" in str(error) else "truncated or damaged"
        raise KerasFileError(
            f"The HDF5 data is {cause} ({error}). Copy or download it again."
        ) from None

"""Listing the plain HDF5 that Keras writes, several times as fast as the library can.

The library takes 0.2 ms and 10 kB for each tensor, which is most of any job on a file of many
small ones. This reads only the format's first version, with unchunked numbers and text attributes.
It never judges a file: at anything else, damage included, it gives up and the library is asked.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from h5py import h5t

from ...base import limits
from ...base.errors import KerasFileError
from ...storage.windows import Window
from ...tensors.tensor import Shape

_PAGE_BYTES, _MOST_PAGES = 8 << 10, 512
_MOST_BYTES = 64 << 20  # Of one piece of structure.
_NOWHERE = (1 << 64) - 1
# The signature, version 0, addresses of 8 bytes, and the default widths of a group's tree.
_START = b"\x89HDF\r\n\x1a\n" + bytes([0, 0, 0, 0, 0, 8, 8, 0, 4, 0, 16, 0]) + bytes(12)
_LEAF_ENTRIES, _BRANCH_ENTRIES = 8, 32
_SCALAR = bytes([1, 0, 0, 0, 0, 0, 0, 0])
# The type of UTF-8 text of any length, and then the shape of a scalar.
_ONE_TEXT = bytes.fromhex("1901010010000000 1000000001000000 0000080000000000") + _SCALAR
_PADDING, _SPACE, _TYPE, _FILL, _LAYOUT = 0, 1, 3, 5, 8
_ATTRIBUTE, _CONTINUATION, _GROUP, _TIME = 12, 16, 17, 18
_SUPERBLOCK = struct.Struct("<32sQQQ8xQI")
_HEADER, _MESSAGE = struct.Struct("<HHII4x"), struct.Struct("<HHI")
_PAIR, _HEAP = struct.Struct("<QQ"), struct.Struct("<8sQQQ")
_BRANCH, _LEAF, _ENTRY = struct.Struct("<5sBH16x"), struct.Struct("<6sH"), struct.Struct("<QQI20x")
_ATTRIBUTE_HEAD, _TEXT_PLACE = struct.Struct("<HHHH"), struct.Struct("<IQI")
_TEXTS, _TEXT_HEAD = struct.Struct("<8sQ"), struct.Struct("<H6xQ")


class NotClassicError(Exception):
    """The file has something that only the library reads."""


class Stored(NamedTuple):
    shape: Shape
    dtype: np.dtype
    offset: int


def _expect(condition: object) -> None:
    if not condition:
        raise NotClassicError


def _padded(size: int) -> int:
    return size + -size % 8


def _type_message(dtype: np.dtype) -> bytes:
    encoded = h5t.py_create(dtype, logical=True).encode()[2:]
    return encoded.ljust(_padded(len(encoded)), b"\0")


@functools.cache
def _dtypes() -> dict[bytes, np.dtype]:
    known = map(np.dtype, "<f2 <f4 <f8 i1 <i2 <i4 <i8 u1 <u2 <u4 <u8 ? V1 V2".split())
    return {_type_message(dtype): dtype for dtype in known}


@functools.lru_cache(4096)
def _shape(message: bytes) -> Shape:
    rank = message[1]
    sizes = struct.unpack_from(f"<{rank}Q", message, 8)
    wanted = bytes([1, rank, 1]).ljust(8, b"\0") + struct.pack(f"<{2 * rank}Q", *sizes, *sizes)
    _expect(rank <= 32 and message == (wanted if rank else _SCALAR))
    return sizes


class _Reader:
    def __init__(self, window: Window) -> None:
        self.window, self.end = window, window.size
        self.pages: dict[int, bytes] = {}
        self.texts: dict[int, dict[int, bytes]] = {}
        self.seen: set[int] = set()
        self.budget = window.size  # Pieces do not overlap, so together they are no larger.

    def read(self, address: int, size: int) -> bytes:
        self.budget -= size
        _expect(address + size <= self.end and size <= _MOST_BYTES and self.budget >= 0)
        number, start = divmod(address, _PAGE_BYTES)
        if start + size > _PAGE_BYTES:
            return self.window.read(address, size)
        if number not in self.pages:
            if len(self.pages) == _MOST_PAGES:
                self.pages.clear()
            self.pages[number] = self.window.read(number * _PAGE_BYTES, _PAGE_BYTES)
        return self.pages[number][start : start + size]

    def once(self, address: int, form: struct.Struct) -> tuple:
        """What is reached twice is a second link or a loop."""
        _expect(address not in self.seen)
        self.seen.add(address)
        return form.unpack(self.read(address, form.size))

    def text(self, size: int, address: int, index: int) -> str:
        if address not in self.texts:
            mark, length = self.once(address, _TEXTS)
            _expect(mark == b"GCOL\1\0\0\0" and length >= 4096)
            data, place = self.read(address + _TEXTS.size, length - _TEXTS.size), 0
            found = self.texts[address] = {}
            while place + _TEXT_HEAD.size <= len(data):
                number, length = _TEXT_HEAD.unpack_from(data, place)
                _expect(number not in found)
                found[number] = data[place + 16 : place + 16 + length] if number else b""
                place += 16 + _padded(length) if number else length  # Number 0 is the free space.
                _expect(place <= len(data) if number else place == len(data))
        value = self.texts[address][index]
        _expect(index and len(value) == size and b"\0" not in value)
        return value.decode(errors="surrogateescape")

    def attribute(self, message: bytes) -> tuple[str, str]:
        version, name_size, type_size, space_size = _ATTRIBUTE_HEAD.unpack_from(message)
        kind = 8 + _padded(name_size)
        value = kind + len(_ONE_TEXT)
        _expect((version, type_size, space_size) == (1, 20, 8))
        _expect(message[kind:value] == _ONE_TEXT and message.index(0, 8) == 7 + name_size > 8)
        name = message[8 : 7 + name_size].decode(errors="surrogateescape")
        return name, self.text(*_TEXT_PLACE.unpack_from(message, value))

    def header(self, address: int) -> tuple[dict[int, bytes], dict[str, str]]:
        """An object's messages by kind, and its attributes."""
        version, count, links, size = self.once(address, _HEADER)
        _expect(version == links == 1)
        messages, attributes, blocks = {}, [], [(address + _HEADER.size, size)]
        for block in blocks:
            data, place = self.read(*block), 0
            _expect(data)
            while place < len(data):
                kind, size, flags = _MESSAGE.unpack_from(data, place)
                message = data[place + 8 : place + 8 + size]
                place, count = place + 8 + size, count - 1
                _expect(
                    flags in (0, 1, 4, 5) and not size % 8 and place <= len(data) and count >= 0
                )
                if kind == _CONTINUATION:
                    blocks.append(_PAIR.unpack_from(message))
                elif kind == _ATTRIBUTE:
                    attributes.append(self.attribute(message))
                elif kind != _PADDING:
                    _expect(kind not in messages)
                    messages[kind] = message
        by_name = dict(sorted(attributes))
        _expect(not count and len(by_name) == len(attributes))
        return messages, by_name

    def dataset(self, messages: dict[int, bytes]) -> Stored:
        _expect(messages.keys() - {_TIME} == {_SPACE, _TYPE, _FILL, _LAYOUT})
        shape, dtype = _shape(messages[_SPACE]), _dtypes()[messages[_TYPE]]
        fill, layout = messages[_FILL], messages[_LAYOUT]
        offset, size = _PAIR.unpack_from(layout, 2)
        _expect(layout[:2] == b"\3\1" and size == math.prod(shape) * dtype.itemsize)
        _expect(offset + size <= self.end if size else offset == _NOWHERE)
        _expect(fill[0] == 2 and fill[1] in (1, 2) and max(fill[2:4]) <= 2 and not any(fill[4:]))
        return Stored(shape, dtype, offset if size else 0)

    def names(self, address: int) -> bytes:
        """A group's heap, in which the names of its members are."""
        mark, size, free, start = self.once(address, _HEAP)
        data = self.read(start, size)
        _expect(mark == b"HEAP\0\0\0\0" and data[0] == 0)
        passed = set()
        while free != 1:  # The library refuses a heap whose list of free blocks is broken.
            following, length = _PAIR.unpack_from(data, free)
            _expect(free and free + length <= size and free not in passed)
            passed.add(free)
            free = following
        return data

    def members(self, address: int, level: int | None, first: int, found: list) -> int:
        """Add (name's place, address) of each to `found`. Returns the key that ends the branch."""
        mark, own_level, count = self.once(address, _BRANCH)
        _expect(mark == b"TREE\0" and level in (None, own_level) and count <= _BRANCH_ENTRIES)
        keys = struct.unpack(f"<{2 * count + 1}Q", self.read(address + 24, 16 * count + 8))
        _expect(keys[0] == first)
        for before, child, last in zip(keys[::2], keys[1::2], keys[2::2]):
            if own_level:
                _expect(self.members(child, own_level - 1, before, found) == last)
                continue
            mark, count = self.once(child, _LEAF)
            _expect(mark == b"SNOD\1\0" and 0 < count <= _LEAF_ENTRIES)
            for name, header, kind in _ENTRY.iter_unpack(self.read(child + 8, 40 * count)):
                _expect(kind < 2)  # 2 is a soft link.
                found.append((name, header))
            _expect(found[-1][0] == last)
        return keys[-1]

    def objects(self) -> Iterator[tuple[str, dict[str, str], Stored | None]]:
        start, free_space, self.end, driver, root, kind = self.once(0, _SUPERBLOCK)
        _expect(start == _START and free_space == driver == _NOWHERE)
        _expect(self.end <= self.window.size and kind < 2)
        pending, count = [("", root)], 0
        while pending:
            (path, address), count = pending.pop(), count + 1
            _expect(count < limits.ENTRIES and path.count("/") < limits.GROUP_DEPTH)
            messages, attributes = self.header(address)
            if _GROUP not in messages:
                _expect(path)
                yield path, attributes, self.dataset(messages)
                continue
            _expect(messages.keys() <= {_GROUP, _TIME})
            yield path, attributes, None
            tree, heap = _PAIR.unpack_from(messages[_GROUP])
            found: list[tuple[int, int]] = []
            names, later = self.names(heap), None
            self.members(tree, None, 0, found)
            for place, header in reversed(found):
                name = names[place : names.index(0, place)]
                _expect(name not in (b"", b".", b"..") and b"/" not in name)
                _expect(later is None or name < later)
                key, later = name.decode(errors="surrogateescape"), name
                pending.append((f"{path}/{key}" if path else key, header))


def objects(window: Window) -> Iterator[tuple[str, dict[str, str], Stored | None]]:
    """(path, attributes, where its data is) of each group and dataset, parents first."""
    try:
        yield from _Reader(window).objects()
    except KerasFileError:  # The bytes could not be had.
        raise
    except (struct.error, LookupError, OverflowError, ValueError):
        raise NotClassicError from None

"""Reading what `marshal.dumps` wrote for a function's code, on Python 2.7 and 3.4 to 3.14.

`marshal.loads` is not safe on such input, and reads only its own version. The data has no version
number, so each layout is tried, and the one that uses up the bytes exactly is taken.
"""

from __future__ import annotations

import base64
import contextlib
import struct
from typing import Any, NamedTuple

from ...base import limits
from ...base.errors import KerasFileError


class UnreadableError(KerasFileError):
    """The function cannot be turned into an expression. The message says why."""


class Code(NamedTuple):
    """
    Attributes:
        layout: The first Python version that wrote its fields in this order.
        variables: The arguments and local variables. From 3.11 on, the free ones too.
        free_variables: Those that it takes from the function around it.
    """

    layout: tuple[int, int]
    argument_count: int
    keyword_only_count: int
    flags: int
    instructions: bytes
    constants: tuple[Any, ...]
    names: tuple[str, ...]
    variables: tuple[str, ...]
    free_variables: tuple[str, ...]
    file_name: str


_HEADER_INTEGERS = {(2, 7): 4, (3, 4): 5, (3, 8): 6, (3, 11): 5}
_SINGLETONS = {"N": None, "F": False, "T": True, ".": Ellipsis}
_IS_REMEMBERED, _IS_FREE = 0x80, 0x80  # Bits of a type's byte, and of a variable's kind.


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("a name is not text")
    return value


def _texts(values: Any) -> tuple[str, ...]:
    return tuple(map(_text, values))


class _Reader:
    def __init__(self, data: bytes, layout: tuple[int, int]) -> None:
        self.data, self.layout, self.position = data, layout, 0
        self.remembered: list[Any] = []  # What later items refer back to.

    def take(self, count: int) -> bytes:
        if not 0 <= count <= len(self.data) - self.position:
            raise ValueError("it ends early")
        self.position += count
        return self.data[self.position - count : self.position]

    def integer(self) -> int:
        return int.from_bytes(self.take(4), "little", signed=True)

    def item(self, depth: int = 0) -> Any:
        if depth > limits.BYTECODE_DEPTH:
            raise ValueError("it is nested too deeply")
        (tag,), place = self.take(1), len(self.remembered)
        if tag & _IS_REMEMBERED:
            self.remembered.append(None)
        value = self.value(chr(tag & ~_IS_REMEMBERED), depth + 1)
        if tag & _IS_REMEMBERED:
            self.remembered[place] = value
        return value

    def value(self, kind: str, depth: int) -> Any:
        match kind:
            case "N" | "F" | "T" | ".":
                return _SINGLETONS[kind]
            case "i":
                return self.integer()
            case "I":
                return int.from_bytes(self.take(8), "little", signed=True)
            case "l" if abs(count := self.integer()) < 8:
                digits = struct.unpack(f"<{abs(count)}H", self.take(2 * abs(count)))
                return (-1 if count < 0 else 1) * sum(d << 15 * i for i, d in enumerate(digits))
            case "g":
                return struct.unpack("<d", self.take(8))[0]
            case "s" | "t" if self.layout == (2, 7):  # Its strings are bytes.
                text = self.take(self.integer()).decode("latin-1")
                self.remembered += [text] if kind == "t" else []
                return text
            case "s":
                return self.take(self.integer())
            case "u" | "t" | "a" | "A":
                return self.take(self.integer()).decode(errors="replace")
            case "z" | "Z":
                return self.take(self.take(1)[0]).decode(errors="replace")
            case "r" | "R":
                return self.remembered[self.integer()]
            case "(" | ")" | "[" | ">":
                count = self.take(1)[0] if kind == ")" else self.integer()
                return tuple(self.item(depth) for _ in range(count))
            case ":":
                return slice(*(self.item(depth) for _ in range(3)))
            case "c":
                return self.code(depth)
        raise ValueError(f"it holds a value of the type {kind!r}")

    def code(self, depth: int) -> Code:
        header = [self.integer() for _ in range(_HEADER_INTEGERS[self.layout])]
        instructions, constants, names, variables, extra = (self.item(depth) for _ in range(5))
        if self.layout == (3, 11):
            free = [name for name, kind in zip(variables, extra, strict=True) if kind & _IS_FREE]
        else:
            free = extra
            self.item(depth)  # The variables that inner functions use.
        file_name, *_ = (self.item(depth) for _ in range(3 if self.layout == (3, 11) else 2))
        self.integer()
        for _ in range(2 if self.layout == (3, 11) else 1):  # Tables of lines and exceptions.
            self.item(depth)
        if self.layout == (2, 7):
            instructions = _text(instructions).encode("latin-1")
        if not isinstance(instructions, bytes) or not isinstance(constants, tuple):
            raise ValueError("its fields have the wrong types")
        keyword_only = {(2, 7): 0, (3, 4): header[1]}.get(self.layout, header[2])
        return Code(
            *(self.layout, header[0], keyword_only, header[-1], instructions, constants),
            *(_texts(names), _texts(variables), _texts(free), _text(file_name)),
        )


def read_code(saved: str) -> Code:
    """`saved` is in base64, or up to Keras 2.1 the bytes themselves as text."""
    if len(saved) > limits.BYTECODE_BYTES:
        raise UnreadableError(f"its bytecode is over the limit of {limits.BYTECODE_BYTES:,} bytes")
    for layout in _HEADER_INTEGERS:
        with contextlib.suppress(ValueError, IndexError, TypeError):
            data = saved.encode("latin-1") if "\0" in saved else base64.b64decode(saved)
            reader = _Reader(data, layout)
            if isinstance(code := reader.item(), Code) and reader.position == len(data):
                return code
    raise UnreadableError("its bytecode is not that of Python 2.7 or 3.4 to 3.14")

"""Reading a pickle as data. No class is looked up and nothing is called.

Lists, dicts, numbers and strings come out as themselves. Wherever Python would import or call
something, the result has a `Name` or a `Call` that only says so.
"""

from __future__ import annotations

import pickletools
from dataclasses import dataclass, field
from typing import Any

from ..base import limits
from ..base.errors import KerasFileError


@dataclass(frozen=True)
class Name:
    """A class or a function, such as `collections.OrderedDict`."""

    module: str
    name: str


@dataclass(eq=False)
class Call:
    """An object that the pickle would make, with the items and the state that it would be given."""

    callee: Any
    arguments: Any
    items: dict[Any, Any] = field(default_factory=dict)
    state: Any = None


@dataclass(eq=False)
class Reference:
    """Something that is stored outside the pickle, under this description."""

    description: Any


_CONSTANTS: dict[str, Any] = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": list}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_LITERALS = ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTES", "BYTEARRAY")


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def take(self, count: int) -> list[Any]:
        if count > len(self.stack):
            raise IndexError("the stack is empty")
        start = len(self.stack) - count
        taken, self.stack[start:] = self.stack[start:], []
        return taken

    def take_marked(self) -> list[Any]:
        return self.take(len(self.stack) - self.marks.pop())

    def set_items(self, flat: list[Any]) -> None:
        target = self.stack[-1]
        items = target.items if isinstance(target, Call) else target
        for key, value in zip(flat[::2], flat[1::2], strict=True):
            # Hashing a crafted tuple could take for ever, and such a key names no weight.
            items[key if isinstance(key, str | int) else object()] = value

    def append(self, values: list[Any]) -> None:
        if not isinstance(self.stack[-1], Call):
            self.stack[-1].extend(values)

    def made(self, opcode: str, argument: Any) -> Any:
        """What an opcode that makes something puts on the stack."""
        if opcode in _CONSTANTS:
            return _CONSTANTS[opcode]
        if opcode in _EMPTY:
            return _EMPTY[opcode]()
        if opcode in _TUPLES:
            return tuple(self.take(_TUPLES[opcode]))
        if opcode in ("TUPLE", "LIST", "FROZENSET"):
            return tuple(self.take_marked()) if opcode == "TUPLE" else self.take_marked()
        if opcode in ("GET", "BINGET", "LONG_BINGET"):
            return self.memo[argument]
        if opcode in ("GLOBAL", "STACK_GLOBAL"):
            module, name = argument.split(" ", 1) if opcode == "GLOBAL" else self.take(2)
            if not isinstance(module, str) or not isinstance(name, str):
                raise TypeError("a class's name is no text")
            return Name(module, name)
        if opcode in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            return Call(*self.take(3 if opcode == "NEWOBJ_EX" else 2)[:2])
        if opcode == "BINPERSID":
            return Reference(self.stack.pop())
        if any(kind in opcode for kind in _LITERALS):
            return argument
        raise ValueError(f"it uses the opcode {opcode}")

    def step(self, opcode: str, argument: Any) -> None:
        if opcode == "MARK":
            self.marks.append(len(self.stack))
        elif opcode in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self.memo[len(self.memo) if opcode == "MEMOIZE" else argument] = self.stack[-1]
        elif opcode in ("SETITEM", "SETITEMS"):
            self.set_items(self.take(2) if opcode == "SETITEM" else self.take_marked())
        elif opcode in ("APPEND", "APPENDS", "ADDITEMS"):
            self.append(self.take(1) if opcode == "APPEND" else self.take_marked())
        elif opcode == "BUILD":
            state = self.stack.pop()
            self.stack[-1].state = state
        elif opcode not in ("PROTO", "FRAME", "STOP"):
            value = self.made(opcode, argument)
            self.stack.append(value)


def read(data: bytes) -> Any:
    machine = _Machine()
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
            limits.check(count, limits.PICKLE_OBJECTS, "The length of its pickle")
            machine.step(opcode.name, argument)
        return machine.stack[-1]
    except KerasFileError:
        raise
    except (ValueError, IndexError, KeyError, TypeError, AttributeError) as error:
        raise KerasFileError(
            f"Its pickle cannot be read ({type(error).__name__}: {str(error)[:100]}), so it is "
            "damaged or of a kind that we do not read."
        ) from None

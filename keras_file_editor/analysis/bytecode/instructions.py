"""A code object's instructions by name, for the few that straight-line arithmetic needs.

The numbers are those of each Python's `opcode` module. Any other instruction has no name here.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .unmarshal import Code, UnreadableError


class Instruction(NamedTuple):
    name: str | None
    argument: int


def _table(listed: str) -> dict[int, str]:
    return {int(number): name for name, number in (item.split("=") for item in listed.split())}


_UP_TO_3_12 = _table(
    "NOP=9 UNARY_POSITIVE=10 UNARY_NEGATIVE=11 UNARY_INVERT=15 BINARY_SUBSCR=25 "
    "RETURN_VALUE=83 UNPACK_SEQUENCE=92 LOAD_CONST=100 BUILD_TUPLE=102 BUILD_LIST=103 "
    "LOAD_ATTR=106 COMPARE_OP=107 IMPORT_NAME=108 IMPORT_FROM=109 LOAD_GLOBAL=116 "
    "LOAD_FAST=124 STORE_FAST=125 BUILD_SLICE=133 EXTENDED_ARG=144 LOAD_METHOD=160 "
    "LIST_EXTEND=162 POP_TOP=1 "
)
_UP_TO_3_10 = _UP_TO_3_12 | _table(
    "ROT_TWO=2 ROT_THREE=3 LOAD_DEREF=136 CALL=131 CALL=161 CALL_KW=141 @=16 @=17 **=19 *=20 "
    "%=22 +=23 -=24 //=26 /=27 //=28 /=29 +=55 -=56 *=57 %=59 &=64 |=66 **=67 &=77 |=79 "
)
_UP_TO_3_5 = _UP_TO_3_10 | {131: "CALL_WITH_PAIRS", 141: ""}
_PYTHON_2 = _UP_TO_3_5 | _table(
    "CLASSIC_DIVIDE=21 CLASSIC_DIVIDE=58 SLICE=30 SLICE_FROM=31 SLICE_TO=32 BINARY_SLICE=33 "
    "EXTENDED_ARG=145 "
)
_PYTHON_3_11 = _UP_TO_3_12 | _table(
    "NOP=2 BINARY_SLICE=26 SWAP=99 RETURN_CONST=121 BINARY_OP=122 LOAD_FAST=127 "
    "LOAD_DEREF=137 NOP=149 NOP=151 NOP=166 CALL=171 KW_NAMES=172 "
)
_PYTHON_3_13 = _table(
    "BINARY_SLICE=4 BINARY_SUBSCR=5 NOP=30 POP_TOP=32 NOP=34 RETURN_VALUE=36 UNARY_INVERT=41 "
    "UNARY_NEGATIVE=42 BINARY_OP=45 BUILD_LIST=47 BUILD_SLICE=50 BUILD_TUPLE=52 CALL=53 "
    "CALL_KW=57 COMPARE_OP=58 NOP=62 EXTENDED_ARG=71 IMPORT_FROM=74 IMPORT_NAME=75 "
    "LIST_EXTEND=81 LOAD_ATTR=82 LOAD_CONST=83 LOAD_DEREF=84 LOAD_FAST=85 LOAD_FAST=87 "
    "LOAD_FAST+LOAD_FAST=88 LOAD_GLOBAL=91 RETURN_CONST=103 STORE_FAST=110 "
    "STORE_FAST+LOAD_FAST=111 STORE_FAST+STORE_FAST=112 SWAP=115 UNPACK_SEQUENCE=117 NOP=149 "
)
_PYTHON_3_14 = _table(
    "BINARY_SLICE=1 NOP=27 POP_TOP=31 NOP=33 RETURN_VALUE=35 UNARY_INVERT=40 "
    "UNARY_NEGATIVE=41 BINARY_OP=44 BUILD_LIST=46 BUILD_SLICE=49 BUILD_TUPLE=51 CALL=52 "
    "CALL_KW=55 COMPARE_OP=56 NOP=60 EXTENDED_ARG=69 IMPORT_FROM=72 IMPORT_NAME=73 "
    "LIST_EXTEND=79 LOAD_ATTR=80 LOAD_CONST=82 LOAD_DEREF=83 LOAD_FAST=84 LOAD_FAST=86 "
    "LOAD_FAST+LOAD_FAST=87 LOAD_FAST=88 LOAD_FAST+LOAD_FAST=89 LOAD_GLOBAL=92 "
    "LOAD_SMALL_INT=94 STORE_FAST=112 STORE_FAST+LOAD_FAST=113 STORE_FAST+STORE_FAST=114 "
    "SWAP=117 UNPACK_SEQUENCE=119 NOP=128 "
)
_PYTHON_3_15 = _table(
    "BINARY_SLICE=1 NOP=25 POP_TOP=29 NOP=31 RETURN_VALUE=33 UNARY_INVERT=38 "
    "UNARY_NEGATIVE=39 BINARY_OP=42 BUILD_LIST=44 BUILD_SLICE=47 BUILD_TUPLE=49 CALL=50 "
    "CALL_KW=53 COMPARE_OP=54 NOP=58 EXTENDED_ARG=67 IMPORT_FROM=71 IMPORT_NAME=72 "
    "LIST_EXTEND=78 LOAD_ATTR=79 LOAD_COMMON_CONSTANT=80 LOAD_CONST=81 LOAD_DEREF=82 "
    "LOAD_FAST=83 LOAD_FAST=85 LOAD_FAST+LOAD_FAST=86 LOAD_FAST=87 LOAD_FAST+LOAD_FAST=88 "
    "LOAD_GLOBAL=91 LOAD_SMALL_INT=93 STORE_FAST=111 STORE_FAST+LOAD_FAST=112 "
    "STORE_FAST+STORE_FAST=113 SWAP=116 UNPACK_SEQUENCE=118 NOP=128 "
)
# A function starts with RESUME, or with COPY_FREE_VARS if it has free variables.
_BY_FIRST_OPCODE = {
    **dict.fromkeys((149, 62), _PYTHON_3_13),
    **dict.fromkeys((128, 60), _PYTHON_3_14),
    58: _PYTHON_3_15,
}
_RESUME_IN_3_15 = bytes([128, 0, 0, 0])  # It has the same number as in 3.14, and a cache after it.
_OPERATORS = ("+", "&", "//", "<<", "@", "*", "%", "|", "**", ">>", "-", "/", "^")
_HAS_ARGUMENT = 90  # Up to 3.5, an opcode from here on has two bytes after it, and others none.
SLASH, BACKSLASH = b"/\\"


def is_from_windows(code: Code) -> bool:
    """There, Keras turns every backslash byte in the bytecode into a slash."""
    return bool(re.match(r"[A-Za-z]:/", code.file_name))


def _in_words(data: bytes) -> Iterator[tuple[int, int, int]]:
    """(opcode, argument, how many empty cache words follow it)"""
    for found in re.finditer(rb"(?s)(.)(.)((?:\0\0)*)", data):
        yield found[1][0], found[2][0], len(found[3]) // 2


def _in_bytes(data: bytes) -> Iterator[tuple[int, int, int]]:
    position = 0
    while position < len(data):
        size = 3 if data[position] >= _HAS_ARGUMENT else 1
        yield data[position], int.from_bytes(data[position + 1 : position + size], "little"), 0
        position += size


def _opcodes(code: Code) -> tuple[Mapping[int, str], bool]:
    """The names of its opcodes, and whether each instruction is two bytes long."""
    data = code.instructions
    if code.layout == (2, 7):
        return _PYTHON_2, False
    if code.layout == (3, 4) and not data.endswith(b"S\0"):  # From 3.6, a return has an argument.
        return _UP_TO_3_5, False
    if code.layout < (3, 11):
        return _UP_TO_3_10, True
    if 151 in data[0:4:2]:  # 3.11 and 3.12 start with this, after copying any free variables.
        return _PYTHON_3_11, True
    if data.startswith(_RESUME_IN_3_15):
        return _PYTHON_3_15, True
    if data[0] not in _BY_FIRST_OPCODE:
        raise UnreadableError(
            "it has a function inside it, or it was saved by a Python after 3.15, whose bytecode "
            "is not known"
        )
    return _BY_FIRST_OPCODE[data[0]], True


def instructions(code: Code) -> Iterator[Instruction]:
    """Each with its argument as a plain index or count, whatever flags its Python packs into it."""
    table, has_words = _opcodes(code)
    is_3_13_or_later = any(table is each for each in _BY_FIRST_OPCODE.values())
    extension = 0
    for opcode, argument, caches in (_in_words if has_words else _in_bytes)(
        _with_backslashes(code, table, has_words)
    ):
        name, argument, extension = table.get(opcode) or None, argument | extension, 0
        if name == "EXTENDED_ARG":
            extension = argument << (8 if has_words else 16)
        elif name == "BINARY_OP":
            is_subscript = argument == 2 * len(_OPERATORS)
            yield Instruction("BINARY_SUBSCR" if is_subscript else _OPERATORS[argument % 13], 0)
        elif name and "+" in name[1:]:  # Two instructions in one.
            yield from map(Instruction, name.split("+"), (argument >> 4, argument & 15))
        elif name == "COMPARE_OP":  # Only the size of its cache tells 3.12 from 3.11.
            yield Instruction(
                name, argument >> (5 if is_3_13_or_later else 4 if caches == 1 else 0)
            )
        elif (name == "LOAD_GLOBAL" and caches) or (name == "LOAD_ATTR" and caches > 4):
            yield Instruction(name, argument >> 1)
        elif name == "IMPORT_NAME" and table is _PYTHON_3_15:  # Two bits say whether it is lazy.
            yield Instruction(name, argument >> 2)
        elif name != "NOP":
            yield Instruction("LOAD_ATTR" if name == "LOAD_METHOD" else name, argument)


def _with_backslashes(code: Code, table: Mapping[int, str], has_words: bool) -> bytes:
    """Undo what Keras does on Windows to the opcode of `a, b = pair`. No opcode is a slash."""
    data, position = bytearray(code.instructions), 0
    while position < len(data):
        if data[position] == SLASH and SLASH not in table:
            data[position] = BACKSLASH
        position += 2 if has_words else 3 if data[position] >= _HAS_ARGUMENT else 1
    return bytes(data)

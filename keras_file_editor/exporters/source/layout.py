"""Laying Python code out in lines, as a formatter would."""

from __future__ import annotations

import keyword
import re
from typing import NamedTuple

_WIDTH, _INDENT = 88, "    "
_LONGEST_IDENTIFIER = 60


class Brackets(NamedTuple):
    """Items between two texts, such as a call's arguments between `Dense(` and `)`."""

    opening: str
    items: list[Code]
    closing: str


class Chain(NamedTuple):
    """Pieces that follow each other directly, such as `Dense(4)` and `(x)`."""

    pieces: list[Code]


class Comprehension(NamedTuple):
    """`[item clause]`, such as `[Dense(4) for _ in range(3)]`. It ends its statement."""

    item: Code
    clause: str


Code = str | Brackets | Chain | Comprehension


def on_one_line(code: Code) -> str:
    if isinstance(code, Chain):
        return "".join(map(on_one_line, code.pieces))
    if isinstance(code, Brackets):
        return f"{code.opening}{', '.join(map(on_one_line, code.items))}{code.closing}"
    if isinstance(code, Comprehension):
        return f"[{on_one_line(code.item)} {code.clause}]"
    return code


def _pieces(code: Code) -> list[Code]:
    """The code as a flat list of pieces, with every nested Chain taken apart."""
    if isinstance(code, Chain):
        return [piece for each in code.pieces for piece in _pieces(each)]
    return [code]


def _place_of_longest_brackets(pieces: list[Code], indent: str) -> int:
    """The index of the longest brackets that have items and start within the line, or else 0."""
    best_place, best_length = 0, 0
    column = len(indent)
    for place, piece in enumerate(pieces):
        length = len(on_one_line(piece))
        if isinstance(piece, Brackets) and piece.items and column < _WIDTH and length > best_length:
            best_place, best_length = place, length
        column += length
    return best_place


def _lines_inside(brackets: Brackets, depth: int) -> list[str]:
    """The lines of the items between opened brackets: one for all, or else one for each."""
    is_a_list = brackets.opening == "["
    is_a_tuple_of_one = "," in brackets.closing  # It closes with `,)`.
    together = _INDENT * depth + ", ".join(map(on_one_line, brackets.items))
    if len(together) <= _WIDTH and not is_a_list and not is_a_tuple_of_one:
        return [together]
    lines: list[str] = []
    for item in brackets.items:
        is_plain_value = isinstance(item, str) and is_a_list
        if is_plain_value and lines and len(f"{lines[-1]} {item},") <= _WIDTH:
            lines[-1] += f" {item},"  # A long list of numbers or words fills its lines.
        else:
            lines += lines_of(Chain([item, ","]), depth)
    return lines


def lines_of(code: Code, depth: int) -> list[str]:
    """The code in lines, indented `depth` times.

    That is one line if it fits. Otherwise the longest brackets are opened, with their items inside.
    """
    indent = _INDENT * depth
    one_line = indent + on_one_line(code)
    if len(one_line) <= _WIDTH:
        return [one_line]
    pieces = _pieces(code)
    last_piece = pieces[-1]
    if isinstance(last_piece, Comprehension):
        opening = indent + on_one_line(Chain([*pieces[:-1], "["]))
        clause = indent + _INDENT + last_piece.clause
        return [opening, *lines_of(last_piece.item, depth + 1), clause, f"{indent}]"]
    place = _place_of_longest_brackets(pieces, indent)
    brackets = pieces[place]
    if not isinstance(brackets, Brackets) or not brackets.items:
        return [one_line]  # There is nothing to open, so the line stays too long.
    opening = indent + on_one_line(Chain([*pieces[:place], brackets.opening]))
    # A tuple of one closes with `,)`, but here its item's line has that comma already.
    closing = Chain([brackets.closing.lstrip(","), *pieces[place + 1 :]])
    return [opening, *_lines_inside(brackets, depth + 1), *lines_of(closing, depth)]


def text_literal(text: str) -> str:
    """Any text as a safe Python literal: its `repr`, in double quotes if that changes nothing."""
    literal = repr(str(text))
    quote, content = literal[0], literal[1:-1]
    is_plain = quote == "'" and '"' not in literal and "\\'" not in literal
    return f'"{content}"' if is_plain else literal


def is_identifier(word: str) -> bool:
    return word.isascii() and word.isidentifier() and not keyword.iskeyword(word)


def as_identifier(name: str) -> str:
    """A name from a file, with nothing in it that a variable's name cannot have."""
    stem = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:_LONGEST_IDENTIFIER] or "layer"
    return f"layer_{stem}" if stem[0].isdigit() else stem

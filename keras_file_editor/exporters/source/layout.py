"""Laying Python code out in lines, as a formatter would."""

from __future__ import annotations

import itertools
import keyword
import re
from typing import NamedTuple

_WIDTH, _INDENT = 88, "    "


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
    if isinstance(code, Chain):
        return [piece for each in code.pieces for piece in _pieces(each)]
    return [code]


def lines_of(code: Code, depth: int) -> list[str]:
    """One line if it fits. Otherwise the longest brackets are opened, with their items inside."""
    indent, pieces = _INDENT * depth, _pieces(code)
    if len(whole := indent + on_one_line(code)) <= _WIDTH:
        return [whole]
    if isinstance(last_piece := pieces[-1], Comprehension):
        opening = indent + on_one_line(Chain([*pieces[:-1], "["]))
        clause = indent + _INDENT + last_piece.clause
        return [opening, *lines_of(last_piece.item, depth + 1), clause, f"{indent}]"]
    sizes = [len(on_one_line(p)) if isinstance(p, Brackets) and p.items else 0 for p in pieces]
    starts = itertools.accumulate((len(on_one_line(p)) for p in pieces), initial=len(indent))
    within = [size if start < _WIDTH else 0 for size, start in zip(sizes, starts)]
    place = within.index(max(within))
    opened = pieces[place]
    if not sizes[place] or not isinstance(opened, Brackets):
        return [whole]
    first = indent + on_one_line(Chain([*pieces[:place], opened.opening]))
    last = lines_of(Chain([opened.closing.lstrip(","), *pieces[place + 1 :]]), depth)
    together = indent + _INDENT + ", ".join(map(on_one_line, opened.items))
    if len(together) <= _WIDTH and opened.opening != "[" and "," not in opened.closing:
        return [first, together, *last]
    inner: list[str] = []
    for item in opened.items:
        is_plain_value = isinstance(item, str) and opened.opening == "["
        if is_plain_value and inner and len(inner[-1]) + len(item) + 2 <= _WIDTH:
            inner[-1] += f" {item},"  # A long list of numbers or words fills its lines.
        else:
            inner += lines_of(Chain([item, ","]), depth + 1)
    return [first, *inner, *last]


def text_literal(text: str) -> str:
    """`repr` makes any text a safe literal. It gets double quotes where that changes nothing."""
    literal = repr(str(text))
    is_plain = literal[0] == "'" and '"' not in literal and "\\'" not in literal
    return f'"{literal[1:-1]}"' if is_plain else literal


def is_identifier(word: str) -> bool:
    return word.isascii() and word.isidentifier() and not keyword.iskeyword(word)


def as_identifier(name: str) -> str:
    """A name from a file, with nothing in it that a variable's name cannot have."""
    stem = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:60] or "layer"
    return f"layer_{stem}" if stem[0].isdigit() else stem

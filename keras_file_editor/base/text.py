"""Plain-text building blocks. Every string from a file passes through `printable` here."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from .names import printable


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """Aligned lines. A column that is empty below its heading is left out."""
    columns = []
    for index, column in enumerate(zip(*rows)):
        if not any(column[1:] or column):
            continue
        is_plain = (joined := "".join(column)).isascii() and joined.isprintable()
        cells = column if is_plain else [printable(cell) for cell in column]
        sizes = [*map(len if is_plain else _width, cells)]
        # One very long name should not push every other row across the screen.
        width = max((size for size in {*sizes} if size <= 70), default=0)
        pad = str.rjust if index in right else str.ljust
        columns.append([pad(cell, width - size + len(cell)) for cell, size in zip(cells, sizes)])
    return ["  ".join(row).rstrip() for row in zip(*columns)] or [""] * len(rows)


def number(value: float | None) -> str:
    if value is None:
        return ""
    return str(int(value)) if isinstance(value, int) else f"{value:.4g}"


def json_safe(value: Any) -> Any:
    """JSON has no NaN or Infinity, so they become strings."""
    if isinstance(value, dict):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def some_of(items: Sequence[str], most: int = 5) -> str:
    """Such as "a, b, c and 4 more"."""
    shown = ", ".join(items[:most])
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown


def quoted(names: Iterable[object]) -> str:
    """`some_of` for names, each in quotes and only once."""
    return some_of([*map(repr, dict.fromkeys(names))], 8)

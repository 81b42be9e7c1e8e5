"""Plain-text building blocks. Every string from a file passes through `printable` here."""

import math
from collections.abc import Collection, Sequence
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
    cells = [[printable(cell) for cell in row] for row in rows]
    shown = [i for i in range(len(cells[0])) if any(row[i] for row in cells[1:] or cells)]
    # One very long name should not push every other row across the screen.
    widths = {i: max((w for row in cells if (w := _width(row[i])) <= 70), default=0) for i in shown}

    def pad(index: int, cell: str) -> str:
        gap = " " * (widths[index] - _width(cell))
        return gap + cell if index in right else cell + gap

    return ["  ".join(pad(index, row[index]) for index in shown).rstrip() for row in cells]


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

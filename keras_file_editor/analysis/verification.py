"""The result of running two models on the same inputs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..base.names import printable
from ..tensors.tensor import is_number
from .diff import subtract


@dataclass(frozen=True)
class LayerDifference:
    """How far one layer's outputs are from those of its counterpart.

    Attributes:
        layer: The layer's name.
        path: Its path on the editor's side.
        max_difference: The largest absolute difference. Infinite for NaN, or for other shapes.
        ok: Whether that is within the tolerances.
    """

    layer: str | None
    path: str
    max_difference: float
    ok: bool


@dataclass(frozen=True, repr=False)
class Verification:
    """Whether two sides predicted the same. It prints as a report.

    Attributes:
        ok: Whether every output was within the tolerances, and none was NaN.
        max_difference: The largest absolute difference in any output.
        layers: A `LayerDifference` for each paired layer, in the order in which they ran.
        first_difference: If the outputs differ, the first of `layers` that does. Else None.
        notes: What this run cannot show, and why the outputs could not be compared.
    """

    ok: bool
    max_difference: float
    layers: tuple[LayerDifference, ...] = ()
    first_difference: LayerDifference | None = None
    notes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = "The predictions are the same" if self.ok else "The predictions differ"
        lines = [f"{verdict}: the largest difference is {self.max_difference:.3g}."]
        if first := self.first_difference:
            lines.append(
                f"They part at the layer {first.layer!r} ({first.path}), by "
                f"{first.max_difference:.3g}."
            )
        return "\n".join(map(printable, [*lines, *self.notes]))


class Gap(NamedTuple):
    largest: float
    ok: bool


def gap(ours: Iterable[np.ndarray], theirs: Iterable[np.ndarray], rtol: float, atol: float) -> Gap:
    """Arrays differ where `abs(a - b) > atol + rtol * abs(b)`, and wherever one has NaN."""
    largest, ok = 0.0, True
    for first, second in itertools.zip_longest(ours, theirs):
        if first is None or second is None or first.shape != second.shape:
            return Gap(math.inf, False)
        if not (is_number(first.dtype) and is_number(second.dtype)):
            if not np.array_equal(first.astype(str), second.astype(str)):
                return Gap(math.inf, False)
            continue
        if np.isnan(first).any() or np.isnan(second).any():
            return Gap(math.inf, False)
        gaps = np.abs(subtract(first, second))
        largest = max(largest, float(gaps.max(initial=0)))
        ok = ok and bool(np.isclose(first, second, rtol, atol).all())
    return Gap(largest, ok)

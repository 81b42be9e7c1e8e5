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

DEFAULT_RTOL, DEFAULT_ATOL = 1e-3, 1e-5
_LEAST_SHARE = 1e-3  # Of the largest output, which any difference may reach whatever `rtol` is.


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
        undecided: Why the run shows neither that they are the same nor that they differ, as for
            a model that draws noise. Then `ok` is False. Otherwise None.
        other_side: What the model was compared with, in words.
        is_independent: Whether the other side could have refuted this one. It could not if both
            are the same file, read by the same rules.
    """

    ok: bool
    max_difference: float
    layers: tuple[LayerDifference, ...] = ()
    first_difference: LayerDifference | None = None
    notes: tuple[str, ...] = ()
    undecided: str | None = None
    other_side: str | None = None
    is_independent: bool = True
    _is_other_side_obvious: bool = False  # It is a file or a model that the user has just named.

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = "The predictions are the same" if self.ok else "The predictions differ"
        lines = [f"{verdict}: the largest difference is {self.max_difference:.3g}."]
        if self.undecided:
            lines = [f"The predictions could not be compared: {self.undecided}"]
        elif first := self.first_difference:
            lines.append(
                f"They part at the layer {first.layer!r} ({first.path}), by "
                f"{first.max_difference:.3g}."
            )
        if self.other_side and not self._is_other_side_obvious:
            lines.append(f"The other side was {self.other_side}.")
        return "\n".join(map(printable, [*lines, *self.notes]))


class Gap(NamedTuple):
    largest: float
    ok: bool


def gap(ours: Iterable[np.ndarray], theirs: Iterable[np.ndarray], rtol: float, atol: float) -> Gap:
    """Arrays differ where `abs(a - b) > atol + rtol * abs(b)`, and wherever one has NaN.

    At the default `atol`, a difference must also be small against the array's largest value.
    Otherwise any two models would be the same that share 1 out among 200,000 words.
    """
    largest, ok = 0.0, True
    for first, second in itertools.zip_longest(ours, theirs):
        if first is None or second is None or first.shape != second.shape:
            return Gap(math.inf, False)
        if not (is_number(first.dtype) and is_number(second.dtype)):
            if not np.array_equal(_as_bytes(first), _as_bytes(second)):
                return Gap(math.inf, False)
            continue
        if np.isnan(first).any() or np.isnan(second).any():
            return Gap(math.inf, False)
        difference = float(np.abs(subtract(first, second)).max(initial=0))
        largest = max(largest, difference)
        ok = ok and bool(np.isclose(first, second, rtol, atol).all())
        if atol == DEFAULT_ATOL:
            sizes = np.abs(second.astype("float64"))
            reach = sizes.max(initial=0, where=np.isfinite(sizes))
            ok = ok and difference <= max(rtol, _LEAST_SHARE) * float(reach)
    return Gap(largest, ok)


def _as_bytes(texts: np.ndarray) -> np.ndarray:
    return np.char.encode(texts, "utf-8") if texts.dtype.kind == "U" else texts.astype(bytes)

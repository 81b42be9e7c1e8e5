"""A tensor's statistics and histogram, block by block."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..tensors.tensor import Tensor, is_float, is_number

FEW = 16  # Distinct values are listed up to this many.
Advance = Callable[[int], object]  # Told of the bytes read.


@dataclass(frozen=True)
class Statistics:
    """Of the finite values, except the counts. None where there are none, or they are text."""

    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    sparsity: float | None = None
    nan: int = 0
    inf: int = 0
    unique: list[float | str] | None = None

    @property
    def reach(self) -> float:
        return max(abs(self.min or 0), abs(self.max or 0))


def as_real(block: np.ndarray) -> np.ndarray:
    """As a type that numpy computes on quickly and without loss."""
    return block.astype("float32") if is_float(block.dtype) and block.itemsize < 4 else block


def _distinct(block: np.ndarray, seen: set | None) -> set | None:
    if seen is None or len(np.unique(block[: FEW * 4])) > FEW:
        return None
    seen = seen | set(np.unique(block).tolist())
    return seen if len(seen) <= FEW else None


def statistics(tensor: Tensor, advance: Advance = int) -> Statistics:
    seen: set | None = set()
    if not is_number(tensor.dtype):
        for block in tensor._blocks() if tensor.dtype.kind in "OS" else ():
            seen = _distinct(block, seen)
        words = [v.decode(errors="replace") if isinstance(v, bytes) else v for v in seen or ()]
        return Statistics(unique=sorted(word[:40] for word in words) or None)
    count = zeros = nans = infs = 0
    low, high, mean, squares = math.inf, -math.inf, 0.0, 0.0
    for stored in tensor._blocks():
        advance(stored.nbytes)
        block = as_real(stored)
        ends = block.min(), block.max()
        if not np.isfinite(ends).all():
            nans, infs = nans + int(np.isnan(block).sum()), infs + int(np.isinf(block).sum())
            if not (block := block[np.isfinite(block)]).size:
                continue
            ends = block.min(), block.max()
        low, high, seen = (
            min(low, ends[0].item()),
            max(high, ends[1].item()),
            _distinct(block, seen),
        )
        zeros += int((block == 0).sum())
        with np.errstate(over="ignore", invalid="ignore"):
            # Chan's update. einsum keeps BLAS threads out, which hurt on a busy machine.
            centre = float(block.mean(dtype="float64"))
            spread, step = np.subtract(block, centre, dtype="float64"), centre - mean
            total = count + block.size
            squares += (
                float(np.einsum("i,i", spread, spread)) + step * step * count * block.size / total
            )
        mean, count = mean + step * block.size / total, total
    if not count:
        return Statistics(nan=nans, inf=infs)
    unique = None if seen is None else sorted(seen)
    return Statistics(
        low, high, mean, math.sqrt(squares / count), zeros / tensor.size, nans, infs, unique
    )


def histogram(tensor: Tensor, found: Statistics, bins: int = 60) -> tuple[np.ndarray, np.ndarray]:
    """(counts, edges) of the finite values."""
    low, high = float(found.min or 0), float(found.max or 0)
    margin = 0 if high - low > 1e-9 * found.reach else max(0.5, found.reach / 10)
    counts = np.zeros(bins, np.int64)
    for block in tensor._blocks():
        counts += np.histogram(block.astype("float64"), bins, (low - margin, high + margin))[0]
    return counts, np.linspace(low - margin, high + margin, bins + 1)


def not_finite(tensor: Tensor) -> dict[str, str]:
    """By kind, how many such values it has and where the first is, such as `1 NaN at [0, 3]`."""
    firsts: dict[str, int] = {}
    counts, offset = {"NaN": 0, "Inf": 0}, 0
    for block in map(as_real, tensor._blocks()) if is_float(tensor.dtype) else ():
        for kind, found in ("NaN", np.isnan(block)), ("Inf", np.isinf(block)):
            if found.any():
                counts[kind] += int(found.sum())
                firsts.setdefault(kind, offset + int(found.argmax()))
        offset += block.size
    return {
        kind: f"{counts[kind]:,} {kind}{', the first' if counts[kind] > 1 else ''} at "
        f"{[int(index) for index in np.unravel_index(first, tensor.shape)]}"
        for kind, first in firsts.items()
    }

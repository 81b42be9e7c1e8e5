"""A tensor as the front end draws it: its statistics, and a grid of colour codes."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..analysis import thumbnails
from ..analysis.statistics import Advance, statistics
from ..base import text
from ..tensors.tensor import Tensor, is_float, is_number

_MOST_EXACT = 256  # A grid of up to this many cells carries its values, not only their colours.
_STEPS, _BLANK, _NAN, _INF = 124, -126, -128, 127  # The codes that tensor.js reads.


def _base64(values: np.ndarray, dtype: str) -> str:
    return base64.b64encode(values.astype(dtype).tobytes()).decode()


def grid(tensor: Tensor, side: int, window: Sequence[int] | None = None) -> dict[str, Any] | None:
    """A tensor's colour grid, or that of `window`: (top, bottom, left, right)."""
    if not tensor.size or not is_number(tensor.dtype):
        return None
    height, width = thumbnails.matrix_shape(tensor.shape)
    top, bottom, left, right = window or (0, height, 0, width)
    rows = range(height)[top:bottom] or range(height)
    columns = range(width)[left:right] or range(width)
    found = thumbnails.shrink(tensor, width, rows, columns, (side, side))
    values, blank = np.ma.getdata(found.values), np.ma.getmaskarray(found.values)
    is_plain = np.isfinite(values) & ~blank
    finite = np.where(is_plain, values, 0)
    reach = float(np.abs(finite).max())
    codes = np.rint(finite / (reach or 1) * _STEPS)
    if not is_plain.all():
        codes = np.select([blank, np.isnan(values), np.isinf(values)], [_BLANK, _NAN, _INF], codes)
    is_double = tensor.dtype.itemsize > 4 or not is_float(tensor.dtype)
    is_small = values.size <= _MOST_EXACT
    return {
        "shape": tensor.shape,
        "matrix": [height, width],
        "window": [rows.start, rows.stop, columns.start, columns.stop],
        "size": values.shape,
        "step": found.step,
        "reach": reach,
        "codes": _base64(codes, "int8"),
        "values": _base64(values, "<f8" if is_double else "<f4") if is_small else None,
        "is_double": is_double,
    }


def preview(tensor: Tensor, side: int, advance: Advance = int) -> dict[str, Any]:
    """Its parts are plain JSON already."""
    found = text.json_safe(vars(statistics(tensor, advance)))
    return {"statistics": found, "grid": grid(tensor, side)}

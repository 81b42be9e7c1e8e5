"""When a rebuilt layer or model counts as giving the values of its trace."""

from __future__ import annotations

import numpy as np

_TOLERANCE, _TOLERANCE_FOR_16_BITS = 5e-4, 3e-2
_LEAST_SCALE = 1e-3


def _as_bytes(texts: np.ndarray) -> list[bytes]:
    return [text.encode() if isinstance(text, str) else text for text in texts.ravel().tolist()]


def relative_error(got: np.ndarray, wanted: np.ndarray) -> float:
    """The largest difference, as a share of the largest wanted value.

    It is infinite if the shapes differ, or any texts, NaNs or infinities.
    """
    if got.shape != wanted.shape:
        return np.inf
    if wanted.dtype.kind in "OSU" or got.dtype.kind in "OSU":  # Texts.
        return 0.0 if _as_bytes(got) == _as_bytes(wanted) else np.inf
    got, wanted = got.astype("float64"), wanted.astype("float64")
    is_finite = np.isfinite(wanted)
    if not np.array_equal(got[~is_finite], wanted[~is_finite], equal_nan=True):
        return np.inf
    # An attention mask adds -1e9, beside which any error in the other scores would look small.
    # So such a value does not set the scale, and its own error is a share of itself.
    sets_the_scale = is_finite & (np.abs(wanted) < 1e8)
    scale = np.abs(wanted).max(initial=_LEAST_SCALE, where=sets_the_scale)
    errors = np.abs(got[is_finite] - wanted[is_finite]) / np.maximum(scale, abs(wanted[is_finite]))
    return float(np.nan_to_num(errors, nan=np.inf).max(initial=0))


def is_close(got: np.ndarray, wanted: np.ndarray, has_16_bit_floats: bool = False) -> bool:
    """Whether the arrays agree: whole numbers exactly, and floats within a tolerance.

    If the model computes with 16-bit floats, a wider tolerance holds, for whole numbers too.
    """
    is_bool_or_integer = wanted.dtype.kind in "biu"
    if is_bool_or_integer and not has_16_bit_floats:
        return got.shape == wanted.shape and bool(np.all(got == wanted))
    is_coarse = has_16_bit_floats or wanted.dtype.name in ("float16", "bfloat16")
    return relative_error(got, wanted) <= (_TOLERANCE_FOR_16_BITS if is_coarse else _TOLERANCE)

"""Any tensor as a small grid in which no outlier, NaN or infinity is hidden."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..tensors.tensor import BLOCK_BYTES, Tensor
from .statistics import as_real

_LONGEST_ROW = 64  # A longer vector is wrapped.


class Grid(NamedTuple):
    values: np.ndarray  # Each cell's most extreme value; masked where the tensor has ended.
    step: tuple[int, int]  # Rows and columns of the matrix in each cell.


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """The rows and columns as which the tensor's elements are read, in their stored order."""
    size = math.prod(shape)
    if len(shape) < 2:
        width = size if size <= _LONGEST_ROW else 1 << (math.isqrt(size).bit_length())
        return -(-size // max(width, 1)), width
    if len(shape) == 3 and shape[1] <= shape[0]:  # Attention's heads go side by side.
        return shape[0], shape[1] * shape[2]
    return math.prod(shape[:-1]), shape[-1]


def shrink(
    tensor: Tensor, width: int, rows: range, columns: range, most: tuple[int, int], start: int = 0
) -> Grid:
    """A window onto the matrix of that width which begins at element `start`."""
    step = max(1, -(-len(rows) // most[0])), max(1, -(-len(columns) // most[1]))
    if step == (1, 1) and len(rows) * len(columns) == tensor.size:
        return Grid(tensor._read(0, tensor.size).astype("float64").reshape(-1, width), step)
    shape = -(-len(rows) // step[0]), -(-len(columns) // step[1])
    low, high = np.full(shape, np.inf), np.full(shape, -np.inf)

    def add(block: np.ndarray, row: int, column: int) -> None:
        cells = [
            (np.arange(size) + at) // s for size, at, s in zip(block.shape, (row, column), step)
        ]
        cuts = [np.flatnonzero(np.diff(cell, prepend=-1)) for cell in cells]
        place = tuple(slice(cell[0], cell[-1] + 1) for cell in cells)
        for extreme, held in (np.minimum, low), (np.maximum, high):  # Both pass NaN on.
            part = extreme.reduceat(extreme.reduceat(as_real(block), cuts[0], 0), cuts[1], 1)
            held[place] = extreme(held[place], part)

    budget = 4 * BLOCK_BYTES // max(1, tensor.dtype.itemsize)
    whole_rows = min(rows.stop, (tensor.size - start) // width) if width <= budget else rows.start
    for row in range(rows.start, whole_rows, max(1, budget // width)):
        stop = min(whole_rows, row + max(1, budget // width))
        block = tensor._read(start + row * width, start + stop * width).reshape(-1, width)
        add(block[:, columns.start : columns.stop], row - rows.start, 0)
    for row in range(
        max(whole_rows, rows.start), rows.stop
    ):  # Very long rows, and a last short one.
        for column in range(columns.start, columns.stop, budget):
            first = start + row * width + column
            last = min(first + min(budget, columns.stop - column), tensor.size)
            if first < last:
                add(tensor._read(first, last)[None], row - rows.start, column - columns.start)
    values = np.where(np.abs(low) > np.abs(high), low, high)
    return Grid(np.ma.masked_where(low > high, values), step)


def whole(tensor: Tensor, most: tuple[int, int]) -> Grid:
    height, width = matrix_shape(tensor.shape)
    return shrink(tensor, width, range(height), range(width), most)

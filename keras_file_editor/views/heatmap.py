"""One tensor drawn on one matplotlib Axes."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.ticker import MaxNLocator

from ..analysis import thumbnails
from ..tensors.tensor import Tensor, is_number

NAN_COLOUR, INF_COLOUR = "#00b050", "#000000"
_MOST_WINDOW = 400  # Elements in one filter, beyond which a 4-D tensor is no convolution.
_MOST_LABELLED = 48


class _Picture(NamedTuple):
    values: np.ndarray
    x: tuple[str, int]  # The axis's label, and how many things it counts.
    y: tuple[str, int]
    divisions: tuple[int, int] = (1, 1)  # Panels across and down.
    is_shrunk: bool = False


def _filters(tensor: Tensor, cells: int) -> _Picture:
    """A convolution kernel: one small picture for each input and output channel."""
    *window, inputs, outputs = tensor.shape
    down, across = window[-2], math.prod(window) // window[-2]
    most = max(1, cells // down), max(1, cells // across)
    grids = [
        thumbnails.shrink(
            tensor, outputs, range(inputs), range(outputs), most, tap * inputs * outputs
        )
        for tap in range(down * across)
    ]
    rows, columns = grids[0].values.shape
    taps = np.array([grid.values for grid in grids]).reshape(-1, down, window[-1], rows, columns)
    values = taps.transpose(3, 1, 4, 0, 2).reshape(rows * down, columns * across)
    name = "x".join(map(str, window))
    x = f"output channel ({name} each)", outputs
    return _Picture(values, x, ("input channel", inputs), (columns, rows), grids[0].step != (1, 1))


def _picture(tensor: Tensor, cells: int) -> _Picture:
    shape = tensor.shape
    if len(shape) > 3 and 1 < math.prod(shape[:-2]) <= _MOST_WINDOW and shape[-3] == shape[-4]:
        return _filters(tensor, cells)
    grid, (height, width) = thumbnails.whole(tensor, (cells, cells)), thumbnails.matrix_shape(shape)
    x, y, divisions = (f"axis {len(shape) - 1}", width), ("axis 0", height), (1, 1)
    if len(shape) < 2:
        x, y = (
            ("index" if height == 1 else "index in the row", width),
            (f"rows of {width}" * (height > 1), height),
        )
    elif len(shape) == 3 and width != shape[2]:
        x, divisions = ("axis 1, with axis 2 inside each", shape[1]), (shape[1], 1)
    elif len(shape) == 3:
        y, divisions = ("axis 0, with axis 1 inside each", shape[0]), (1, shape[0])
    elif len(shape) > 3:
        y = f"axes 0 to {len(shape) - 2}, flattened", height
    return _Picture(grid.values, x, y, divisions, grid.step != (1, 1))


def draw(axes: Axes, tensor: Tensor, cells: int, *, is_small: bool = False) -> Any:
    """Returns the image, or None where there is nothing to colour.

    `cells` must be fewer than the Axes has pixels, or matplotlib would drop some.
    """
    if not tensor.size or not is_number(tensor.dtype):
        axes.text(
            0.5, 0.5, "no elements" if not tensor.size else "not numbers", ha="center", color="grey"
        )
        axes.set(xticks=[], yticks=[])
        return None
    picture = _picture(tensor, cells)
    values, (width, height) = picture.values, (picture.x[1], picture.y[1])
    data, shown = np.ma.getdata(values), ~np.ma.getmaskarray(values)
    finite = shown & np.isfinite(data)
    reach = float(np.abs(data[finite]).max(initial=0)) or 1.0
    extent = (-0.5, width - 0.5, height - 0.5, -0.5)
    options: dict[str, Any] = {"extent": extent, "aspect": "auto", "interpolation": "nearest"}
    axes.set_facecolor("#c8c8c8")
    image = axes.imshow(
        np.ma.masked_where(~finite, data), colormaps["RdBu_r"], Normalize(-reach, reach), **options
    )
    for found, colour in (shown & np.isnan(data), NAN_COLOUR), (shown & np.isinf(data), INF_COLOUR):
        if found.any():
            axes.imshow(np.ma.masked_where(~found, found), ListedColormap([colour]), **options)
        if 0 < found.sum() <= _MOST_LABELLED < found.size:  # One cell is easy to miss.
            rows, columns = np.nonzero(found)
            centres = (
                (columns + 0.5) / data.shape[1] * width - 0.5,
                (rows + 0.5) / data.shape[0] * height - 0.5,
            )
            axes.scatter(*centres, s=140, facecolors="none", edgecolors=colour, clip_on=False)
    for count, size, line in zip(picture.divisions, (width, height), (axes.axvline, axes.axhline)):
        for index in range(1, count if count <= cells // 6 else 0):
            line(index * size / count - 0.5, color="#555555", linewidth=0.9 if count < 20 else 0.3)
    if (
        data.size <= (4 if is_small else _MOST_LABELLED)
        and data.shape[1] <= 12
        and picture.divisions == (1, 1)
        and tensor.ndim < 3
    ):
        for (row, column), value in np.ndenumerate(data):
            colour = "black" if abs(value) < 0.6 * reach else "white"
            axes.text(
                column, row, f"{value:.3g}", ha="center", va="center", color=colour, fontsize=8
            )
    if is_small:
        axes.set(xticks=[], yticks=[])
        axes.set_xlabel(f"colours span ±{reach:.3g}", fontsize=7)
        return image
    note = "\neach cell shows the most extreme of several values" * picture.is_shrunk
    axes.set(xlabel=(picture.x[0] if tensor.shape else "") + note, ylabel=picture.y[0])
    for axis, size in (axes.xaxis, width), (axes.yaxis, height):
        axis.set_major_locator(MaxNLocator(8, integer=True))
        if size == 1:
            axis.set_ticks([])
    return image

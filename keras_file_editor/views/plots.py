"""Figures: of weights, of a whole model, of a diff, and sheets of heatmaps."""

from __future__ import annotations

import io
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ..analysis.diff import Difference
from ..analysis.statistics import Statistics, histogram, statistics
from ..base import collector, names, text
from ..base.errors import KerasFileError
from ..formats import outputs
from ..model.checkpoint import Checkpoint, Weight
from ..model.training_state import without_state
from ..tensors.tensor import dtype_name
from . import heatmap, progress

_BLUE, _RED = "#4878a8", "#c0392b"
_MOST_ROWS, _MOST_LABELS, _MOST_IN_IMAGE = 12, 60, 600
_COLUMNS, _PAGE_ROWS = 5, 6


class _Figure(Figure):
    """Needs no pyplot and no screen, and still shows itself in a notebook."""

    def __init__(self, width: float, height: float, layout: Any = "constrained") -> None:
        super().__init__(figsize=(width, height), dpi=100, layout=layout)
        FigureCanvasAgg(self)

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def _literal(words: object, most: int = 90) -> str:
    """Shortened from the left, and safe from matplotlib's math markup."""
    shown = names.printable(words)
    return (shown if len(shown) <= most else f"…{shown[1 - most :]}").replace("$", r"\$")


def _about(weight: Weight) -> str:
    return f"{weight.role or ''} {weight.tensor.shape} {dtype_name(weight.tensor.dtype)}".strip()


def _histogram(axes: Axes, weight: Weight, found: Statistics) -> None:
    if found.min is not None:
        counts, edges = histogram(weight.tensor, found)
        axes.stairs(counts, edges, fill=True, color=_BLUE)
        if counts.max() > 100:  # A single outlier stays visible.
            axes.set(yscale="log", ylim=(0.5, None))
        figures = {"min": found.min, "max": found.max, "mean": found.mean, "std": found.std}
        listed = [f"{label} {text.number(value)}" for label, value in figures.items()]
        axes.set_title("{}   {}\n{}   {}".format(*listed), fontsize=9)
        axes.set(xlabel=f"value ({found.sparsity:.1%} are zero)", ylabel="elements")
    else:
        axes.set_axis_off()
    odd = [(found.nan, "NaN", heatmap.NAN_COLOUR), (found.inf, "Inf", heatmap.INF_COLOUR)]
    if marks := [
        Patch(color=colour, label=f"{count:,} {what}") for count, what, colour in odd if count
    ]:
        axes.legend(handles=marks)


def of_weights(weights: Mapping[str, Weight], note: str = "") -> Figure:
    """A heatmap, a colour bar and a histogram for each; for very many, a sheet."""
    if len(weights) > _MOST_ROWS:
        return sheet(weights)
    figure = _Figure(11.5, 4.4 * len(weights))
    rows = figure.subplots(len(weights), 2, squeeze=False, width_ratios=(7, 4))
    for (path, weight), (left, right) in zip(weights.items(), rows):
        left.set_title(
            f"{_literal(path, 70)}\n{_literal(_about(weight))}  {note}", fontsize=10, loc="left"
        )
        if image := heatmap.draw(left, weight.tensor, 256):
            figure.colorbar(image, ax=left)
        _histogram(right, weight, statistics(weight.tensor))
    return figure


def sheet(weights: Mapping[str, Weight]) -> Figure:
    if len(weights) > _MOST_IN_IMAGE:
        raise KerasFileError(
            f"{len(weights):,} heatmaps do not fit in one picture. Narrow them down with "
            f"a pattern, "
            "or write a .pdf with `summary(heatmaps=...)`."
        )
    columns = max(1, min(_COLUMNS, len(weights)))
    rows = max(1, -(-len(weights) // columns))
    figure = _Figure(2.6 * columns, 2.3 * rows, layout=None)
    for index, (path, weight) in enumerate(weights.items()):
        row, column = divmod(index, columns)
        axes = figure.add_axes(
            ((column + 0.05) / columns, (rows - row - 0.88) / rows, 0.9 / columns, 0.7 / rows)
        )
        axes.set_title(
            f"{_literal(path, 42)}\n{_literal(_about(weight), 42)}", fontsize=7, loc="left"
        )
        heatmap.draw(axes, weight.tensor, 128, is_small=True)
    return figure


def pages(weights: Mapping[str, Weight]) -> Iterator[Figure]:
    items = iter(weights.items())
    while page := dict(itertools.islice(items, _COLUMNS * _PAGE_ROWS)):
        yield sheet(page)


def image_format(path: Path) -> str:
    if (suffix := path.suffix[1:].lower()) not in ("png", "pdf", "svg"):
        raise KerasFileError("expected a name that ends in .png, .pdf or .svg.", file=path)
    return suffix


def save(figure: Figure, path: Path) -> None:
    with outputs.replacing(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format=image_format(path))


def save_sheet(weights: Mapping[str, Weight], path: Path) -> None:
    if image_format(path) != "pdf" or not weights:
        return save(sheet(weights), path)
    with outputs.replacing(path) as file, PdfPages(file) as document:
        for page in pages(weights):
            document.savefig(page)


def _rows_figure(labels: Sequence[str]) -> tuple[Figure, Any]:
    """Two panels that share a row for each label."""
    figure = _Figure(11.5, 1.6 + 0.22 * min(len(labels), _MOST_LABELS))
    panels = figure.subplots(1, 2, sharey=True)
    shown = range(0, len(labels), max(1, -(-len(labels) // _MOST_LABELS)))
    panels[0].set_yticks(shown, [_literal(labels[index], 48) for index in shown], fontsize=8)
    panels[0].set_ylim(max(1, len(labels)) - 0.5, -0.5)
    return figure, panels


@collector.paused()
def overview(checkpoint: Checkpoint) -> Figure:
    """Each layer's size and the range of its values."""
    root = without_state(checkpoint.root)
    layers = {path: node for path, node in root.walk() if node.weights}

    positions = {path: (node.layer and node.layer.position) or 0 for path, node in root.walk()}

    def place(path: str) -> list[int]:
        return [positions[above] for above in names.ancestors(path)]

    paths = sorted(layers, key=place)
    tensors = [[weight.tensor for weight in layers[path].weights.values()] for path in paths]
    with progress.reading("Reading", sum(t.nbytes for held in tensors for t in held)) as advance:
        found = [[statistics(tensor, advance) for tensor in held] for held in tensors]
    labels = [
        path.removeprefix("layers/")
        + (
            f" ({layers[path].name})"
            if layers[path].name not in (None, names.split(path)[1])
            else ""
        )
        for path in paths
    ]
    figure, (sizes, ranges) = _rows_figure(labels)
    counts = [sum(tensor.size for tensor in held) for held in tensors]
    is_few, rows = len(paths) <= _MOST_LABELS, range(len(paths))
    # One collection of lines is drawn far faster than a bar for each of thousands of layers.
    sizes.hlines(rows, 0.7, np.maximum(counts, 0.7), _BLUE, linewidth=11 if is_few else 1.5)
    sizes.set(xlabel="parameters", xscale="log")
    sizes.set_xlim(0.7, 1.5 * max([1, *counts]))
    if numeric := {
        row: listed
        for row, each in enumerate(found)
        if (listed := [s for s in each if s.min is not None])
    }:
        lows = [min(s.min or 0 for s in listed) for listed in numeric.values()]
        highs = [max(s.max or 0 for s in listed) for listed in numeric.values()]
        means, stds = np.array([(s.mean, s.std) for s, *_ in numeric.values()]).T
        ranges.hlines([*numeric], lows, highs, "#999999", linewidth=1)
        if is_few:
            ranges.plot([*lows, *highs], [*numeric] * 2, "|", color="#999999", markersize=3)
        ranges.hlines([*numeric], means - stds, means + stds, _BLUE, linewidth=4 if is_few else 1.5)
    for row, each in enumerate(found):
        if odd := sum(s.nan + s.inf for s in each):
            ranges.axhspan(row - 0.5, row + 0.5, color=_RED, alpha=0.25)
            ranges.annotate(
                f"{odd:,} NaN or Inf",
                (0.99, row),
                xycoords=("axes fraction", "data"),
                color=_RED,
                ha="right",
                va="center",
                weight="bold",
            )
    is_wide = any(figures.reach > 100 for each in found for figures in each)
    ranges.set(
        xscale="symlog" if is_wide else "linear",
        xlabel="grey: all values; blue: the first weight's mean ± std",
    )
    figure.suptitle(f"{_literal(checkpoint.label)}: {text.count(sum(counts), 'parameter')}")
    return figure


def of_differences(changed: Sequence[Difference], total: int) -> Figure:
    figure, (sizes, shares) = _rows_figure([found.path for found in changed])
    relative = np.array([found.relative_difference or 0 for found in changed])
    is_finite = np.isfinite(relative)
    longest = relative[is_finite].max(initial=0) or 1
    colours = [_BLUE if finite else _RED for finite in is_finite]
    sizes.barh(range(len(changed)), np.where(is_finite, relative, longest), color=colours or None)
    sizes.set_xlabel("relative difference" + " (red: infinite)" * (not is_finite.all()))
    shares.barh(range(len(changed)), [100 * (found.share or 0) for found in changed], color=_BLUE)
    shares.set(xlabel="elements that differ (%)", xlim=(0, 100))
    others = f"; {text.count(total - len(changed), 'other difference')}" * (total > len(changed))
    figure.suptitle(f"{text.count(len(changed), 'tensor')} with changed values{others}")
    return figure

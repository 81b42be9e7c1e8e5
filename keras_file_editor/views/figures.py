"""What `summary` and `plot` do with a checkpoint. matplotlib is imported only for a picture."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..base.errors import KerasFileError
from ..model import addressing
from ..model.checkpoint import Checkpoint
from . import summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def heatmaps(checkpoint: Checkpoint, summarized: dict[str, Any], target: Path | None) -> None:
    """A heatmap for each listed tensor: in a file, or else in the notebook."""
    from . import plots

    weights = checkpoint.root.all_weights()
    listed = {w["path"]: weights[w["path"]] for w in summary.listed_weights(summarized["tree"])}
    if target:
        return plots.save_sheet(listed, target)
    try:
        from IPython import get_ipython
        from IPython.display import display
    except ImportError:
        get_ipython = None
    if not get_ipython or get_ipython() is None:
        raise KerasFileError("`heatmaps=True` needs a notebook. Name a file: heatmaps='sheet.png'.")
    display(*plots.pages(listed))


def plot(checkpoint: Checkpoint, path: str | None) -> Figure:
    from . import plots

    if path is None:
        return plots.overview(checkpoint)
    if not (weights := addressing.find_weights(checkpoint, path)):
        raise KerasFileError(f"{path!r} has no weights to plot.", file=checkpoint.label)
    return plots.of_weights(weights)

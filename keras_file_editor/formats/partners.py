"""Finding the architecture that lies beside a weights file, and the other way round."""

from __future__ import annotations

import itertools
import shlex
from pathlib import Path

from ..base.url import Url

_WEIGHTS, _ARCHITECTURES = (".h5", ".hdf5"), (".json", ".yaml", ".yml")


def _shared_start(first: str, second: str) -> int:
    return len([*itertools.takewhile(bool, map(str.__eq__, first, second))])


def _likeliest(path: Path, suffixes: tuple[str, ...]) -> Path | None:
    """The neighbour whose name starts most like this one's, if it stands out."""
    scores = {
        other: _shared_start(path.name, other.name)
        for other in sorted(path.parent.glob("*"))
        if other.suffix in suffixes and not other.name.endswith(".weights.json")
    }
    best = max(scores, key=scores.__getitem__, default=None)
    return (
        best
        if best and (scores[best] >= min(len(path.stem), len(best.stem)) or len(scores) == 1)
        else None
    )


def _command(weights: Path, architecture: Path) -> str:
    words = ["repair", weights, "--model", architecture, "-o", weights.with_suffix(".keras")]
    return f"`keras-file-editor {shlex.join(map(str, words))}`"


def advice_for_architecture(path: Path | Url) -> str:
    if isinstance(path, Path) and (weights := _likeliest(path, _WEIGHTS)):
        return f"If {weights.name} has its weights, run {_command(weights, path)}."
    return "Open the weights file, and give this one as its model (`--model`)."


def advice_for_weights(path: Path | Url | None) -> str:
    if not isinstance(path, Path) or path.suffix not in _WEIGHTS:
        return ""
    if architecture := _likeliest(path, _ARCHITECTURES):
        return f" If {architecture.name} is its architecture, run {_command(path, architecture)}."
    return ""

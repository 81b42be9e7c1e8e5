"""Finding the architecture that lies beside a weights file, and the other way round."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from ..base.url import Url
from ..storage.atomic import free_path

_WEIGHTS, _ARCHITECTURES = (".h5", ".hdf5"), (".json", ".yaml", ".yml")
# These say which half of a model a file is, and not which model it belongs to.
_FILLERS = {"model", "weights", "weight", "architecture", "arch", "config", "structure"}
_VERSION = re.compile(r"(v|ver|version|rev)\d+")


def _words(path: Path) -> set[str]:
    """The words that tell one model from another: `cnn_weights_v2.h5` has `cnn` and `v2`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path.stem).lower()
    spaced = re.sub(r"(?<![a-z])(model|weights)(?=\d)", r"\1 ", spaced)
    return set(re.findall(r"[^\W_]+", spaced)) - _FILLERS


def _are_other_versions(weights: set[str], architecture: set[str]) -> bool:
    """`weights_v2.h5` is not known to go with `model.json`, nor `weights2.h5` with `model1.json`.

    A number that only the weights have, as in `weights.07.h5`, is taken for an epoch.
    """
    only_weights, only_architecture = weights - architecture, architecture - weights
    if any(_VERSION.fullmatch(word) for word in only_weights):
        return True
    return all(re.search(r"\d", "".join(words)) for words in (only_weights, only_architecture))


def architecture_for(weights: Path, architectures: Sequence[Path]) -> Path | None:
    """The architecture that the names settle on. None if they leave a choice."""
    by_stem = {each.stem: each for each in reversed(architectures)}  # JSON and YAML may be twins.
    own, words = _words(weights), {each: _words(each) for each in by_stem.values()}
    fitting = [each for each in words if words[each] == own]
    if len(fitting) > 1:
        fitting = [each for each in fitting if each.stem == weights.stem]
    elif not fitting and len(words) == 1:
        fitting = list(words)
    elif not fitting:
        # Beside `cnn_small.json`, `cnn.json` is one variant, and no default for `cnn_large.h5`.
        specific = [a for a in words if not any(words[a] < words[b] for b in words)]
        fitting = [each for each in specific if words[each] < own]
    if len(fitting) != 1 or _are_other_versions(own, words[fitting[0]]):
        return None
    return fitting[0]


def _neighbours(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    found = (each for each in sorted(path.parent.glob("*")) if each.suffix in suffixes)
    return [each for each in found if not each.name.endswith(".weights.json")]


def _likeliest(path: Path, candidates: list[Path]) -> Path | None:
    """The one that shares the most words with `path`, if it stands out. It is only suggested."""
    own = _words(path)
    scores = {each: (len(own & _words(each)), -len(own ^ _words(each))) for each in candidates}
    best = [each for each in scores if scores[each] == max(scores.values())]
    return best[0] if len({each.stem for each in best}) == 1 else None


def _command(weights: Path, architecture: Path) -> str:
    output = free_path(weights.with_suffix(".keras"))
    words = ["repair", weights, "--model", architecture, "-o", output]
    return f"`keras-file-editor {shlex.join(map(str, words))}`"


def advice_for_architecture(path: Path | Url) -> str:
    if isinstance(path, Path) and (weights := _likeliest(path, _neighbours(path, _WEIGHTS))):
        return f"If {weights.name} has its weights, run {_command(weights, path)}."
    return "Open the weights file, and give this one as its model (`--model`)."


def advice_for_weights(path: Path | Url | None) -> str:
    if not isinstance(path, Path) or path.suffix not in _WEIGHTS:
        return ""
    if architecture := _likeliest(path, _neighbours(path, _ARCHITECTURES)):
        return f" If {architecture.name} is its architecture, run {_command(path, architecture)}."
    return ""

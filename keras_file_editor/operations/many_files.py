"""The models that several arguments name, and a place of its own for each one's repair."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..base import names
from ..base.errors import KerasFileError
from ..base.url import is_url, shown
from ..formats import search
from ..formats.interface import Probe
from ..formats.registry import format_of
from ..storage.files import Files

_ENDINGS = (".tar.gz", ".tar.bz2", ".tar.xz", ".weights.h5", ".weights.json", ".h5.gz", ".keras.gz")


class Source(NamedTuple):
    """
    Attributes:
        path: What to open, as a path or a URL.
        place: Where it lies in the tree that an output folder mirrors.
        architecture: The `.json` or `.yaml` that goes with it, if it is only weights.
    """

    path: str
    place: Path
    architecture: Path | None = None


class Sources(NamedTuple):
    """
    Attributes:
        exports: Files such as a `.tflite` that lie among Keras models, and are passed over.
        in_output: The models in an output folder that lies inside the searched tree.
    """

    models: list[Source]
    exports: list[Path]
    in_output: list[Path]


def stem_of(name: str) -> str:
    """`model.01-0.93.weights.h5` gives `model.01-0.93`, and a folder `v1.2` keeps its name."""
    for ending in _ENDINGS:
        if name.lower().endswith(ending) and name[: -len(ending)]:
            return name[: -len(ending)]
    stem, _, ending = name.rpartition(".")
    return stem if stem and ending[:1].isalpha() and ending.isalnum() else name


def distinct_places(paths: Sequence[str]) -> list[Path]:
    """Each file's name, under as many of its folders as it takes to tell the files apart."""
    keys = [Path(shown(p) if is_url(p) else os.path.abspath(p)).parts[1:] for p in paths]
    places: list[Path] = []
    for depth in range(1, max(1, *map(len, keys)) + 1):
        places = [Path(*(key for key in each[-depth:] if key != "..")) for each in keys]
        if len({*places}) == len({*keys}):
            break
    return places


def is_tree(path: str) -> bool:
    """Whether it is a folder to search, and not itself a model."""
    folder = Path(path)
    if is_url(path) or not folder.is_dir() or search.is_model_folder(folder):
        return False
    # A folder stands for the checkpoint or the shards in it, unless other models lie there too.
    models = (each for each in search.models_below(folder) if not each.is_export)
    if len([*itertools.islice(models, 2)]) > 1:
        return True
    files = Files()
    try:
        return format_of(Probe(folder, files)) is None
    except KerasFileError:
        return False
    finally:
        files.close()


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def find_sources(paths: Sequence[str], output: Path | None = None) -> Sources:
    found = Sources([], [], [])
    for path, place in zip(paths, distinct_places(paths)):
        if not is_tree(path):
            found.models.append(Source(path, place))
            continue
        root, left_out = Path(path), []
        if output and _real(root) in _real(output).parents and output.is_dir():
            left_out = [output]
            found.in_output.extend(each.path for each in search.models_below(output))
        below = [*search.models_below(root, but=left_out)]
        if not below:
            raise KerasFileError(
                "there is no model in this folder or below it: not a format we read.", file=path
            )
        has_keras_models = not all(each.is_export for each in below)
        for each in below:
            if each.is_export and has_keras_models:
                found.exports.append(each.path)
                continue
            inner = each.path.relative_to(root)
            is_named_by_tree = len(paths) > 1 or each.path == root
            inner = place / inner if is_named_by_tree else inner
            found.models.append(Source(str(each.path), inner, each.architecture))
    return found


class Outputs:
    """Gives out names in the output folder. No two sources get the same one."""

    def __init__(self, folder: Path, sources: Sources) -> None:
        self._folder = folder
        local = [source.path for source in sources.models if not is_url(source.path)]
        self._sources = {*map(_real, local), *map(_real, sources.exports + sources.in_output)}
        self._source_folders = {_real(path).parent for path in local}
        # A source keeps its own name if that suits it, whichever source's turn comes first. Case
        # is ignored, as macOS and Windows do.
        self._owners = {str(s.place).casefold(): s for s in reversed(sources.models)}

    def names_for(self, source: Source, suffix: str) -> Iterator[Path]:
        """In order of preference: `m.keras`, `m_h5.keras`, `m_h5_1.keras` and so on for `m.h5`."""
        name = source.place.name
        stem = stem_of(name) if suffix or not os.path.isdir(source.path) else name
        mark = name.removeprefix(stem).strip(".").replace(".", "_")
        other_stem = f"{stem}_{mark if mark and not name.endswith(suffix) else 'fixed'}"
        numbered = (names.numbered(other_stem, count) for count in itertools.count())
        for candidate in itertools.chain([stem], numbered):
            place = source.place.with_name(candidate + suffix)
            if self._owners.setdefault(str(place).casefold(), source) is source:
                yield self._folder / place

    def is_source(self, target: Path) -> bool:
        """A file that lies beside a source counts too: it is not from an earlier run's folder."""
        is_beside = target.exists() and _real(target).parent in self._source_folders
        return is_beside or _real(target) in self._sources

    def require_outside_sources(self, target: Path) -> None:
        for parent in _real(target).parents:
            if parent in self._sources:
                raise KerasFileError(
                    f"{target} would lie inside the model {parent}. Choose another output folder."
                )

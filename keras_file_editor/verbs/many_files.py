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
from ..formats.search import FoundModel, PassedOver
from ..storage.files import Files
from . import results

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
        passed_over: What may be a model, and is not worked on.
        earlier_results: By a source's place, what an earlier run has made of it in this tree.
    """

    models: list[Source]
    passed_over: list[PassedOver]
    earlier_results: dict[Path, Path]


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


def _may_be_a_keras_model(found: FoundModel | PassedOver) -> bool:
    if isinstance(found, PassedOver):
        return found.path.suffix == ".index"  # A TensorFlow checkpoint that is not the latest.
    return not found.is_export


def is_tree(path: str) -> bool:
    """Whether it is a folder to search, and not itself a model."""
    folder = Path(path)
    if is_url(path) or not folder.is_dir() or search.is_model_folder(folder):
        return False
    # A folder stands for the checkpoint or the shards in it, unless other models lie there too.
    models = (each for each in search.search(folder) if _may_be_a_keras_model(each))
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


def _in_tree(root: Path, output: Path | None) -> tuple[list[FoundModel], list[PassedOver]]:
    left_out, passed_over = [], []
    if output and _real(root) in _real(output).parents and output.is_dir():
        left_out = [output]
        reason = "It lies in the output folder."
        passed_over += [PassedOver(each.path, reason) for each in search.models_below(output)]
    found = [*search.search(root, but=left_out)]
    models = [each for each in found if isinstance(each, FoundModel)]
    passed_over += [each for each in found if isinstance(each, PassedOver)]
    if not models:
        remarks = "".join(f" Passed over {path}: {reason}" for path, reason in passed_over[:3])
        raise KerasFileError(
            f"there is no model in this folder or below it: not a format we read.{remarks}",
            file=root,
        )
    if all(each.is_export for each in models):
        return models, passed_over
    reason = "It is an export among Keras models. Name it to work on it."
    passed_over += [PassedOver(each.path, reason) for each in models if each.is_export]
    return [each for each in models if not each.is_export], passed_over


def _earlier_results(paths: list[Path], models: list[Source], output: Path) -> dict[Path, Path]:
    """{a source's place: the one of `paths` that an earlier run into `output` made of it}"""
    sources = {source.place: source for source in models}
    homes = {_real(output / place.parent) for place in sources}
    found = {}
    for path in (path for path in paths if _real(path.parent) in homes):
        place = results.source_of(path)
        if place is None or place not in sources or _real(sources[place].path) == _real(path):
            continue
        if _real(path.parent) == _real(output / place.parent):
            found[place] = path
    return found


def find_sources(paths: Sequence[str], output: Path | None = None) -> Sources:
    models, passed_over = [], []
    for path, place in zip(paths, distinct_places(paths)):
        if not is_tree(path):
            models.append(Source(path, place))
            continue
        root = Path(path)
        in_tree, others = _in_tree(root, output)
        passed_over += others
        for each in in_tree:
            inner = each.path.relative_to(root)
            is_named_by_tree = len(paths) > 1 or each.path == root
            inner = place / inner if is_named_by_tree else inner
            models.append(Source(str(each.path), inner, each.architecture))
    if output is None:
        return Sources(models, passed_over, {})
    met = [Path(source.path) for source in models if not is_url(source.path)]
    earlier = _earlier_results(met + [each.path for each in passed_over], models, output)
    renewed = set(earlier.values())
    return Sources(
        [source for source in models if Path(source.path) not in renewed],
        [each for each in passed_over if each.path not in renewed],
        earlier,
    )


class Outputs:
    """Gives out names in the output folder. No two sources get the same one."""

    def __init__(self, folder: Path, sources: Sources) -> None:
        self._folder = folder
        local = [source.path for source in sources.models if not is_url(source.path)]
        # A link that was passed over may lead to the output folder itself.
        others = [each.path for each in sources.passed_over if not each.path.is_symlink()]
        self._sources = {*map(_real, local), *map(_real, others)}
        self._source_folders = {_real(path).parent for path in local}
        self._earlier_results = {*map(_real, sources.earlier_results.values())}
        # A source keeps its own name if that suits it, whichever source's turn comes first. Case
        # is ignored, as macOS and Windows do.
        self._owners = {str(s.place).casefold(): s for s in reversed(sources.models)}
        for source in sources.models:
            if earlier := sources.earlier_results.get(source.place):
                self._owners[str(source.place.with_name(earlier.name)).casefold()] = source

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
        if _real(target) in self._earlier_results:
            return False
        is_beside = target.exists() and _real(target).parent in self._source_folders
        return is_beside or _real(target) in self._sources

    def require_outside_sources(self, target: Path) -> None:
        for parent in _real(target).parents:
            if parent in self._sources:
                raise KerasFileError(
                    f"{target} would lie inside the model {parent}. Choose another output folder."
                )

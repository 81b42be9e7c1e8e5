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
    """One model to work on.

    Attributes:
        path: What to open, as a path or a URL.
        place: Where it lies in the tree that an output folder mirrors.
        architecture: The `.json` or `.yaml` that goes with it, if it is only weights.
    """

    path: str
    place: Path
    architecture: Path | None = None


class Sources(NamedTuple):
    """All that a command's arguments stand for.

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
        if name.lower().endswith(ending) and len(name) > len(ending):
            return name[: -len(ending)]
    stem, _, ending = name.rpartition(".")
    is_an_extension = ending[:1].isalpha() and ending.isalnum()  # As `h5` is, and `2` is not.
    return stem if stem and is_an_extension else name


def distinct_places(paths: Sequence[str]) -> list[Path]:
    """Each file's name, under as many of its folders as it takes to tell the files apart.

    `runs/a/m.h5` and `runs/b/m.h5` give `a/m.h5` and `b/m.h5`.
    """
    full_paths = []
    for path in paths:
        absolute = shown(path) if is_url(path) else os.path.abspath(path)
        full_paths.append(Path(absolute).parts[1:])  # Without the `/` or the `https:` in front.
    places: list[Path] = []
    for depth in range(1, max(1, *map(len, full_paths)) + 1):
        places = []
        for parts in full_paths:
            places.append(Path(*(part for part in parts[-depth:] if part != "..")))
        if len(set(places)) == len(set(full_paths)):  # Different files have different places.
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
    models = filter(_may_be_a_keras_model, search.search(folder))
    has_several_models = len([*itertools.islice(models, 2)]) > 1
    if has_several_models:
        return True
    files = Files()
    try:
        return format_of(Probe(folder, files)) is None  # No format reads the folder as one model.
    except KerasFileError:  # It is a model with a fault, which opening it will report.
        return False
    finally:
        files.close()


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _in_tree(root: Path, output: Path | None) -> tuple[list[FoundModel], list[PassedOver]]:
    """(the models below `root` to work on, what is passed over)

    What lies in the output folder is passed over, and so are exports, unless there is nothing else.
    """
    left_out, passed_over = [], []
    if output and _real(root) in _real(output).parents and output.is_dir():  # It is below `root`.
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
    output_folders = {_real(output / place.parent) for place in sources}
    earlier = {}
    for path in paths:
        if _real(path.parent) not in output_folders:
            continue
        origin = results.origin_of(path)  # Each result of ours records its source.
        if origin is None or origin.place not in sources:
            continue
        place = origin.place
        is_the_source_itself = _real(sources[place].path) == _real(path)
        is_where_its_result_goes = _real(path.parent) == _real(output / place.parent)
        if is_where_its_result_goes and not is_the_source_itself:
            earlier[place] = path
    return earlier


def find_sources(paths: Sequence[str], output: Path | None = None) -> Sources:
    """The models that the arguments name, with each folder of models searched.

    What an earlier run has written into `output` is no source.
    """
    models, passed_over = [], []
    for path, place in zip(paths, distinct_places(paths)):
        if not is_tree(path):
            models.append(Source(path, place))
            continue
        root = Path(path)
        in_tree, others = _in_tree(root, output)
        passed_over += others
        for entry in in_tree:
            its_place = entry.path.relative_to(root)
            if len(paths) > 1 or entry.path == root:  # Then it needs the folder's name too.
                its_place = place / its_place
            models.append(Source(str(entry.path), its_place, entry.architecture))
    if output is None:
        return Sources(models, passed_over, {})
    local_paths = [Path(source.path) for source in models if not is_url(source.path)]
    earlier = _earlier_results(local_paths + [entry.path for entry in passed_over], models, output)
    renewed = set(earlier.values())
    return Sources(
        [source for source in models if Path(source.path) not in renewed],
        [entry for entry in passed_over if entry.path not in renewed],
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
        # is ignored, as macOS and Windows do. Going in reverse lets the first of two sources win.
        self._owners = {str(s.place).casefold(): s for s in reversed(sources.models)}
        for source in sources.models:
            if earlier := sources.earlier_results.get(source.place):
                self._owners[str(source.place.with_name(earlier.name)).casefold()] = source

    def names_for(self, source: Source, suffix: str) -> Iterator[Path]:
        """The targets that no other source has claimed, in order of preference. Each is claimed in
        turn.

        For `m.h5` they are `m.keras`, `m_h5.keras`, `m_h5_1.keras` and so on. For `m.keras`, the
        second is `m_fixed.keras`.
        """
        name = source.place.name
        is_folder_to_folder = not suffix and os.path.isdir(source.path)
        stem = name if is_folder_to_folder else stem_of(name)
        old_ending = name.removeprefix(stem).strip(".").replace(".", "_")  # Such as `weights_h5`.
        changes_its_ending = old_ending and not name.endswith(suffix)
        other_stem = f"{stem}_{old_ending if changes_its_ending else 'fixed'}"
        numbered = (names.numbered(other_stem, count) for count in itertools.count())
        for candidate in itertools.chain([stem], numbered):
            place = source.place.with_name(candidate + suffix)
            owner = self._owners.setdefault(str(place).casefold(), source)  # Claims it if free.
            if owner is source:
                yield self._folder / place

    def must_not_overwrite(self, target: Path) -> bool:
        """Whether the target is one of the inputs, or an existing file in the folder of one.

        A file beside the inputs is the user's own, unless its metadata shows that we wrote it.
        """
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

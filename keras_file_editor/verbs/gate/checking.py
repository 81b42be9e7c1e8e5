"""The findings for one model, and the models that a folder stands for."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ... import formats
from ...base import names
from ...base.errors import KerasFileError, about_file
from ...base.url import is_url
from ...formats import search
from ...formats.roles import role_of
from ...model.checkpoint import Checkpoint
from ...model.provenance import Layout
from ...runtime.screening import UnbuildableError
from ...storage.files import Files
from ...tensors.tensor import Tensor, is_float
from ..many_files import is_tree
from .containers import PICKLE_SUFFIXES, CodeScan

KINDS = {
    "code": "code that a loader would run",
    "not_finite": "NaN and infinity",
    "does_not_load": "whether Keras loads it",
}


class Finding(NamedTuple):
    kind: str
    path: str
    message: str


def models_in(given: str) -> list[str]:
    """A gate passes over nothing: a folder's exports, hidden models and pickles count too."""
    if not is_tree(given):
        return [given]
    found = [
        each
        for each in search.search(Path(given))
        if not each.path.is_symlink() or each.path.is_file()
    ]
    paths = [each.path for each in found]
    paths += [
        each.architecture
        for each in found
        if isinstance(each, search.FoundModel) and each.architecture
    ]
    listed = set(paths)
    others = (each for each in Path(given).rglob("*") if each.suffix.lower() in PICKLE_SUFFIXES)
    paths += [
        each for each in others if each.is_file() and listed.isdisjoint([each, *each.parents])
    ]
    if not paths:
        raise KerasFileError("there is no model in this folder or below it.", file=given)
    return sorted({*map(str, paths)}, key=names.natural)


def _not_finite(tensor: Tensor, may_be_a_mask: bool) -> str | None:
    """A sentence on the tensor's NaN and infinite values, or None if it has none.

    An exported attention mask has only 0 and -inf. With `may_be_a_mask`, such a tensor is fine.
    """
    nans = infinities = 0
    has_numbers = False
    for stored in tensor._blocks():
        block = stored.astype("float32") if stored.itemsize < 4 else stored
        is_finite = np.isfinite(block)
        if not is_finite.all():
            nans += int(np.isnan(block).sum())
            infinities += int(np.isinf(block).sum())
        if may_be_a_mask and not has_numbers:
            has_numbers = bool(block[is_finite].any())
    if nans or (infinities and (has_numbers or not may_be_a_mask)):
        return f"It has {nans:,} NaN and {infinities:,} infinite values among {tensor.size:,}."
    return None


def weights_that_are_not_finite(saved: Checkpoint) -> Iterator[Finding]:
    for path, node in saved.root.walk():
        for key, weight in node.weights.items():
            is_an_export = saved.provenance.layout is Layout.EXPORT
            if is_float(weight.tensor.dtype) and (
                words := _not_finite(weight.tensor, is_an_export)
            ):
                place = (
                    names.join(node.name, weight.role or key)
                    if node.name
                    else names.join(path, key)
                )
                yield Finding("not_finite", place, words)


def _why_it_does_not_load(saved: Checkpoint, compare: Callable[[], Any]) -> Iterator[Finding]:
    """Weights alone, and files for other runtimes, are not meant for `load_model`."""
    if saved.config is None or saved.format == "architecture":
        return
    if saved.provenance.layout is Layout.TENSORFLOW:
        yield Finding(
            "does_not_load", "", "Keras 3 does not load a SavedModel. `repair` converts it."
        )
        return
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            result = compare()
    except UnbuildableError as error:
        yield Finding("does_not_load", error.layer or "", error.reason)
        return
    if not result.ok:
        yield Finding("does_not_load", "", f"{result.cause.rstrip('.')}. {result.outlook}".strip())


def code_in(path: Path, saved: Checkpoint | None) -> list[Finding]:
    with contextlib.closing(Files()) as files, about_file(path):
        scan = CodeScan(files)
        for each in (path, path.with_suffix(".meta")) if path.suffix == ".index" else [path]:
            if each.exists():
                scan.path(each)
        if saved and not path.exists():  # A TensorFlow checkpoint goes by the start of its names.
            scan.path(Path(f"{path}.meta"))
        for document in filter(None, (saved.config, saved.task_config) if saved else ()):
            scan.config(document.value)
    return [Finding("code", place, sentence) for place, sentence in scan.found]


def findings_in(given: str, kinds: Collection[str], compare: Callable[[], Any]) -> list[Finding]:
    """Raises if the file cannot be read, unless it has code to show for that."""
    if is_url(given):
        raise KerasFileError("`check` reads all of a file, so download it first.", file=given)
    path = Path(given)
    with contextlib.closing(Files()) as files, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            saved = formats.read(path, files, as_model=True)
        except KerasFileError:
            found = code_in(path, None) if "code" in kinds else []
            is_plain_data = path.suffix.lower() in (".pkl", ".pickle") and "code" in kinds
            if found or (is_plain_data and role_of(path) is None):
                return found
            raise
        found = code_in(path, saved) if "code" in kinds else []
        if "not_finite" in kinds:
            found += weights_that_are_not_finite(saved)
        if "does_not_load" in kinds:
            found += _why_it_does_not_load(saved, compare)
    return found

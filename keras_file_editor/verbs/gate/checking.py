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
from ...base.advice import joined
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
    """The paths to check for one argument: itself, or for a folder of models, all that are in it.

    A gate passes over nothing, so exports, hidden models and pickles count too.
    """
    if not is_tree(given):
        return [given]
    paths = []
    for entry in search.search(Path(given)):
        if entry.path.is_symlink() and not entry.path.is_file():  # It leads to a folder or nowhere.
            continue
        paths.append(entry.path)
        if isinstance(entry, search.FoundModel) and entry.architecture:
            paths.append(entry.architecture)
    listed = set(paths)
    for path in Path(given).rglob("*"):
        is_a_pickle = path.suffix.lower() in PICKLE_SUFFIXES and path.is_file()
        # A pickle inside a listed model's folder is checked with that model.
        if is_a_pickle and listed.isdisjoint([path, *path.parents]):
            paths.append(path)
    if not paths:
        raise KerasFileError("there is no model in this folder or below it.", file=given)
    return sorted({*map(str, paths)}, key=names.natural)


def _not_finite(tensor: Tensor, may_be_a_mask: bool) -> str | None:
    """A sentence on the tensor's NaN and infinite values, or None if it has none.

    An exported attention mask has only 0 and -inf. With `may_be_a_mask`, such a tensor is fine.
    """
    nans = infinities = 0
    has_nonzero_numbers = False
    for stored in tensor._blocks():
        is_narrow_float = stored.itemsize < 4  # Such as float16, bfloat16 and float8.
        block = stored.astype("float32") if is_narrow_float else stored
        is_finite = np.isfinite(block)
        if not is_finite.all():
            nans += int(np.isnan(block).sum())
            infinities += int(np.isinf(block).sum())
        if may_be_a_mask and not has_nonzero_numbers:
            has_nonzero_numbers = bool(block[is_finite].any())
    is_a_mask = may_be_a_mask and not has_nonzero_numbers
    if nans or (infinities and not is_a_mask):
        return f"It has {nans:,} NaN and {infinities:,} infinite values among {tensor.size:,}."
    return None


def weights_that_are_not_finite(saved: Checkpoint) -> Iterator[Finding]:
    is_an_export = saved.provenance.layout is Layout.EXPORT
    for path, node in saved.root.walk():
        for key, weight in node.weights.items():
            if not is_float(weight.tensor.dtype):
                continue
            sentence = _not_finite(weight.tensor, may_be_a_mask=is_an_export)
            if sentence and node.name:
                yield Finding("not_finite", names.join(node.name, weight.role or key), sentence)
            elif sentence:
                yield Finding("not_finite", names.join(path, key), sentence)


def _why_it_does_not_load(saved: Checkpoint, compare: Callable[[], Any]) -> Iterator[Finding]:
    """A finding if `load_model` would fail. `compare` compares the file with its own config.

    Weights alone, and files for other runtimes, are not meant for `load_model`, and give none.
    """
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
        cause = f"{result.cause.rstrip('.')}."
        yield Finding("does_not_load", "", joined(" ", filter(None, [cause, result.outlook])))


def code_in(path: Path, saved: Checkpoint | None) -> list[Finding]:
    """What a loader would run for the file. `saved` is None if the file could not be read."""
    with contextlib.closing(Files()) as files, about_file(path):
        scan = CodeScan(files)
        # A TensorFlow checkpoint's graph is in the `.meta` beside its `.index`.
        parts = [path, path.with_suffix(".meta")] if path.suffix == ".index" else [path]
        for part in parts:
            if part.exists():
                scan.path(part)
        if saved:
            if not path.exists():  # A TensorFlow checkpoint goes by the start of its names.
                scan.path(Path(f"{path}.meta"))
            for document in (saved.config, saved.task_config):
                if document:
                    scan.config(document.value)
    return [Finding("code", place, sentence) for place, sentence in scan.findings]


def findings_in(given: str, kinds: Collection[str], compare: Callable[[], Any]) -> list[Finding]:
    """The findings of these `kinds` in one file or model folder.

    Raises if the file cannot be read, unless code was found in it or it is a pickle of plain data.
    """
    if is_url(given):
        raise KerasFileError("`check` reads all of a file, so download it first.", file=given)
    path = Path(given)
    with contextlib.closing(Files()) as files, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            saved = formats.read(path, files, as_model=True)
        except KerasFileError:
            findings = code_in(path, None) if "code" in kinds else []
            is_a_scanned_pickle = path.suffix.lower() in (".pkl", ".pickle") and "code" in kinds
            # A file without a role has nothing to do with a model, so it is plain data.
            if findings or (is_a_scanned_pickle and role_of(path) is None):
                return findings
            raise
        findings = code_in(path, saved) if "code" in kinds else []
        if "not_finite" in kinds:
            findings += weights_that_are_not_finite(saved)
        if "does_not_load" in kinds:
            findings += _why_it_does_not_load(saved, compare)
    return findings

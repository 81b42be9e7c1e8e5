"""Writing what is not a checkpoint, such as a report or a plan, without ever replacing one."""

from __future__ import annotations

import contextlib
import os
import zipfile
from pathlib import Path
from typing import BinaryIO

from ..base.errors import KerasFileError
from ..storage import atomic
from ..storage.files import Files
from .interface import Probe
from .keras_files import bundle, folder
from .registry import all_formats
from .tensor_files import safetensors

_MODEL_SUFFIXES = (".keras", ".h5", ".hdf5", ".weights.json", ".tflite", ".pb", ".mlmodel", ".pkl")
_MODEL_KEYS = {"weight_map", "class_name", "modelTopology"}


def _has_model_content(path: Path) -> bool:
    probe = Probe(path, Files())
    try:
        if probe.container == "zip":
            # An .npz file is a zip too, so only the names inside show that this is a model.
            with zipfile.ZipFile(path) as archive:
                return any(n.endswith((bundle.WEIGHTS, bundle.INDEX)) for n in archive.namelist())
        if probe.container == "json":
            # A plan file is JSON too, so only the keys show that this is a model.
            return bool(_MODEL_KEYS & probe.json.keys())
        if safetensors.is_our_export(probe):
            return False
        return probe.container == "hdf5" or any(each.recognises(probe) for each in all_formats())
    except (KerasFileError, zipfile.BadZipFile):
        return False


def _is_part_of_a_checkpoint(path: Path) -> bool:
    if not path.is_file() or not path.stat().st_size:
        return False
    for parent in path.parents:
        name = path.relative_to(parent).as_posix()
        if parent.suffix == ".mlpackage" or (
            bundle.is_model_file(name) and folder.holds_model(parent)
        ):
            return True
    # A file that is only named like one may be a damaged checkpoint, which is no less precious.
    return path.name.lower().endswith(_MODEL_SUFFIXES) or _has_model_content(path)


def require_no_checkpoint(target: Path) -> None:
    if any(map(_is_part_of_a_checkpoint, (target.absolute(), Path(os.path.realpath(target))))):
        raise KerasFileError(
            "it is a saved model, or part of one, and this output would replace it. "
            "Choose another name.",
            file=target,
        )


def replacing(target: Path) -> contextlib.AbstractContextManager[BinaryIO]:
    """As `atomic.replacing`, unless there is a checkpoint at `target`."""
    require_no_checkpoint(target)
    return atomic.replacing(target)

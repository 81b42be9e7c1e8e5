"""Saving as ONNX: Keras's own exporter writes the file, and onnxruntime proves it."""

from __future__ import annotations

import contextlib
import io
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from .. import formats
from ..base.errors import KerasFileError, RepairError, about_file
from ..importers.graphs.samples import Samples
from ..runtime import run
from ..storage.atomic import replacing
from ..storage.files import Files
from . import planning, references
from .from_trace import MayRun
from .trace_check import Check
from .workspace import Workspace

_FREE_SIZE = 32  # What an axis of size None gets in the one call before the export.


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.ExitStack() as stack:
        if torch := sys.modules.get("torch"):  # When it fails, it prints its graph from C++.
            stack.enter_context(mock.patch.object(torch._C, "_jit_onnx_log", create=True))
        yield


def _export(model: Any, path: Path, label: str) -> None:
    """Let Keras write the model as ONNX, without printing.

    Keras exports only a model that has been called, so it is first called once on zeros.
    """
    try:
        with _quietly(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            zeros = [np.zeros([n or _FREE_SIZE for n in x.shape], x.dtype) for x in model.inputs]
            run.predict(model, zeros)
            model.export(str(path), format="onnx")
    except ImportError as error:
        raise KerasFileError(f"Keras cannot export it as ONNX: {error}", file=label) from None
    except Exception as error:  # Keras's exporter raises whatever its converter does.
        raise KerasFileError(
            f"Keras cannot export it as ONNX ({type(error).__name__}: {str(error)[:300]}). "
            "Try another KERAS_BACKEND, since each has an exporter of its own, or fix the model's "
            "free sizes with `set_input_shape`.",
            file=label,
        ) from None


def save(workspace: Workspace, target: Path) -> None:
    """Export to a temporary file, and copy that to `target` if it gives the model's outputs."""
    saved, custom = workspace.view, workspace.custom_objects
    plan = planning.work_out(saved, None, {}, custom, may_run=MayRun(workspace.original)).plan
    if plan.losses:
        raise RepairError(
            f"it needs a repair that is not exact. Call `repair` first.\n{plan}", file=saved.label
        )
    model = references.loaded(plan._applied_to(saved), custom)
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Files()) as files:
        path = Path(folder) / "model.onnx"
        _export(model.model, path, saved.label)
        with about_file(saved.label):
            exported = formats.read(path, files).export
            assert exported.trace
            trace = exported.trace()
            difference = Check(model, trace, Samples(trace)).first_difference()
        if difference:
            raise RepairError(
                f"Keras's ONNX export of it is wrong: in onnxruntime, {difference.description}. "
                "Nothing was written. Try another KERAS_BACKEND, or fix its free sizes with "
                "`set_input_shape`.",
                file=saved.label,
            )
        with replacing(target) as written, path.open("rb") as source:
            shutil.copyfileobj(source, written)

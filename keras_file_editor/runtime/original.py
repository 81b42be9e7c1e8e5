"""`Original`: the Python in which a file's own Keras, and the user's own code, still run."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..base import limits
from ..base.errors import KerasFileError
from ..base.names import printable

_SCRIPT = Path(__file__).with_name("original_script.py")
_LAST_LINES = 8
# These would make another Python take this one's packages, or Keras 2 this one's backend.
_OWN_VARIABLES = ("PYTHONHOME", "KERAS_BACKEND", "TF_USE_LEGACY_KERAS")


class OriginalError(KerasFileError):
    """The original could not be started, or could not do its job."""


class Original:
    """A Python with Keras 2, in which the file still loads. Give it as `original` when opening one.

    `repair` traces there what it cannot translate, and `verify` compares with what the file
    predicts there. **That runs the file's code and yours.** It trusts the file completely, as Keras
    2 does, and is no sandbox.

    Args:
        python: The path of that Python, which needs TensorFlow 2.3 or later, but not this package.
            By default, or as `"tf_keras"`, it is this Python with `tf_keras` as its Keras.
        imports: The `.py` files and the modules that have the model's custom code.
        timeout: The seconds after which a run there is stopped.

    Example:
        >>> old = Original("/envs/tf2.15/bin/python", imports=["my_layers.py"])
        >>> KerasFileEditor("old.h5", original=old).repair()
    """

    def __init__(
        self,
        python: str | os.PathLike[str] | None = None,
        *,
        imports: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
        timeout: float = 600,
    ) -> None:
        self.python = None if python in (None, "tf_keras") else os.fspath(python or "")
        listed = [imports] if isinstance(imports, str | os.PathLike) else imports
        self.imports = tuple(os.fspath(each) for each in listed)
        self.timeout = timeout

    def __repr__(self) -> str:
        arguments = [repr(self.python)] if self.python else []
        arguments += [f"imports={list(self.imports)!r}"] if self.imports else []
        return f"Original({', '.join(arguments)})"


class Predictions(NamedTuple):
    """What one feed gave: the model's outputs, and those of each of its own layers by name."""

    outputs: list[np.ndarray]
    layers: dict[str, list[np.ndarray]]


def label_of(original: Original) -> str:
    return original.python or "this Python with tf_keras"


def _last_lines(log: Path) -> str:
    lines = [line for line in log.read_text(errors="replace").splitlines() if line.strip()]
    return "".join(f"\n  {printable(line)[:300]}" for line in lines[-_LAST_LINES:])


def _start(original: Original, folder: Path, log: Any) -> subprocess.Popen[bytes]:
    environment = {k: v for k, v in os.environ.items() if k not in _OWN_VARIABLES}
    environment |= {"TF_CPP_MIN_LOG_LEVEL": "2", "TMPDIR": str(folder)}
    environment["PYTHONDONTWRITEBYTECODE"] = "1"
    # In this package's own folder, the script would find our modules before the user's.
    script = shutil.copy(_SCRIPT, folder / "_keras_file_editor_job.py")
    python = os.path.expanduser(original.python or sys.executable)
    try:
        return subprocess.Popen(
            [python, script, folder],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            start_new_session=True,
        )
    except OSError as error:
        raise OriginalError(
            f"The original's Python {python!r} cannot be started: {error.strerror}. Give the path "
            "of the program itself, such as `.venv/bin/python`."
        ) from None


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With any process that it has started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if hasattr(os, "killpg"):
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()
    process.wait()


def _run(original: Original, file: Path, folder: Path, **job: Any) -> Any:
    imports = [os.path.abspath(each) if each.endswith(".py") else each for each in original.imports]
    if missing := [each for each in imports if each.endswith(".py") and not os.path.isfile(each)]:
        raise OriginalError(f"The original is to import {missing[0]!r}, which does not exist.")
    job = {"trace": None, "feeds": [], **job, "file": os.path.abspath(file), "imports": imports}
    (folder / "job.json").write_text(json.dumps(job))
    with (folder / "log").open("wb") as log:
        process = _start(original, folder, log)
        try:
            problem = f"ended with the exit code {process.wait(original.timeout)}"
        except subprocess.TimeoutExpired:
            problem = f"did not finish within {original.timeout:g} seconds (`timeout`)"
        finally:
            _stop(process)
    if not (folder / "result.json").is_file():
        raise OriginalError(
            f"the original, {label_of(original)}, {problem}. It needs TensorFlow with Keras 2, and "
            f"the model's own modules as `imports` (`--original-import`). Its last lines:"
            + (_last_lines(folder / "log") or " none."),
            file=file,
        )
    return limits.parse_json((folder / "result.json").read_bytes(), "The original's result")


@contextlib.contextmanager
def traced(original: Original, file: Path) -> Iterator[Path]:
    """A SavedModel of the file's model, for as long as the block lasts."""
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "traced")
        _run(original, file, Path(folder), trace=str(target))
        yield target


def predictions(
    original: Original, file: Path, feeds: Sequence[Sequence[np.ndarray]]
) -> list[Predictions]:
    """Each feed lists the model's inputs in their order."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [[f"{folder}/feed{n}_{i}.npy" for i in range(len(f))] for n, f in enumerate(feeds)]
        for feed, listed in zip(feeds, paths):
            for array, path in zip(feed, listed):
                np.save(path, np.array(array.tolist()) if array.dtype.hasobject else array)
        return [
            Predictions(
                [*map(np.load, run["outputs"])],
                {name: [*map(np.load, files)] for name, files in run["layers"].items()},
            )
            for run in _run(original, file, Path(folder), feeds=paths)["runs"]
        ]

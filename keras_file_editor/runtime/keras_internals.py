"""Importing Keras on a backend that is installed, and reaching its private names."""

import contextlib
import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..base.errors import KerasFileError, missing_extra
from ..tensors.derived import Derived
from ..tensors.tensor import ArrayTensor, Tensor

_BACKENDS = ("jax", "tensorflow", "torch")


def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _configured_backend() -> str | None:
    home = Path(os.environ.get("KERAS_HOME", "~/.keras")).expanduser()
    try:
        return str(json.loads((home / "keras.json").read_text())["backend"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def import_keras() -> Any:
    if "keras" not in sys.modules and not os.environ.get("KERAS_BACKEND"):
        # Keras writes "tensorflow" into keras.json by itself, so that alone is no choice.
        configured = _configured_backend()
        if configured is None or (configured in _BACKENDS and not _is_installed(configured)):
            backend = next(filter(_is_installed, _BACKENDS), None)
            if backend is None:
                raise missing_extra("Working with a model, on a Keras backend,", "jax")
            os.environ["KERAS_BACKEND"] = backend
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    try:
        import keras
    except (ImportError, ValueError) as error:
        backend = os.environ.get("KERAS_BACKEND", "")
        advice = missing_extra("That backend", backend if backend in _BACKENDS else "jax")
        raise KerasFileError(
            f"Keras cannot start on {backend or 'its backend'}: {error}. {advice}"
        ) from None
    return keras


def private(name: str) -> Any:
    """A name under `keras.src`, such as `saving.saving_lib._load_state`."""
    keras = import_keras()
    module, _, attribute = name.rpartition(".")
    try:
        return getattr(importlib.import_module(f"keras.src.{module}"), attribute)
    except (ImportError, AttributeError):
        raise KerasFileError(
            f"Keras {keras.__version__} no longer has `keras.src.{name}`, which keras-file-editor "
            "needs to work with a model. Upgrade keras-file-editor, or install an older Keras. "
            "Summaries, edits and saving work without it."
        ) from None


@contextlib.contextmanager
def without_tensorflow() -> Iterator[bool]:
    """Keras imports TensorFlow, for seconds and 400 MB, just to ask whether a shape is its own.

    Yields whether it was hidden.
    """
    lazy = private("utils.module_utils.tensorflow")
    hides = "tensorflow" not in sys.modules and vars(lazy).get("_available", True) is None
    if hides:
        lazy._available = False
    try:
        yield hides
    finally:
        if hides:
            lazy._available = None


def to_numpy(value: Any) -> Any:
    if type(value).__module__.startswith("torch") and "keras" not in sys.modules:
        return value.detach().cpu().numpy()
    return import_keras().ops.convert_to_numpy(value)


def as_tensor(value: Any) -> Tensor:
    """A weight's value as a user gives it: an array, a variable, or one of our own tensors."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Derived):
        return value._tensor
    is_backends = hasattr(value, "detach") or hasattr(value, "assign")
    return ArrayTensor(to_numpy(value) if is_backends else value)


def graph_of(model: Any) -> Any:
    """The Functional model that a model is or runs, if there is one."""
    graph = getattr(model, "_functional", None) or model
    return graph if isinstance(graph, import_keras().Function) else None

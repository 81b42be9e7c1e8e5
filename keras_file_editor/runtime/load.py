"""Loading a checkpoint into a model through Keras's own loader, with no file in between."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..base.errors import KerasFileError
from ..model import preset
from ..model.checkpoint import Checkpoint, Node, Weight
from .keras_internals import private
from .reference import Reference


class _Values(Mapping[str, np.ndarray]):
    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self._weights = weights

    def __getitem__(self, key: str) -> np.ndarray:
        array = np.asarray(self._weights[key].tensor)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)


def load_into(model: Reference, checkpoint: Checkpoint, objects: Mapping[str, Node]) -> None:
    """Load `objects`, which are keyed by the paths that the model saves under."""

    class Store(private("saving.saving_lib.H5IOStore")):  # type: ignore[misc]
        def __init__(self) -> None:
            pass

        def __bool__(self) -> bool:
            return True

        def get(self, path: str) -> _Values:
            return _Values(objects[path].weights if path in objects else {})

        def has_path(self, path: str) -> bool:
            return True

    errors: dict[int, tuple[Any, Exception]] = {}
    load = private("saving.saving_lib._load_state")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
        done: set[int] = set()  # A task's layers that are its backbone's are loaded once.
        for path in ("", preset.TASK) if model.as_preset else ("",):
            load(model.objects[path], Store(), None, path, False, done, set(), errors)
    for saveable, error in errors.values():
        raise KerasFileError(
            f"Keras could not load {saveable.name!r}, and other layers are already loaded: {error}",
            file=checkpoint.label,
        ) from error
    _load_assets(model, objects)


def _load_assets(model: Reference, objects: Mapping[str, Node]) -> None:
    """Each object with saved assets gets them; one without keeps what it has."""
    if not any(node.assets for node in objects.values()):
        return
    for path, saveable in model.objects.items():
        if path in objects and objects[path].assets and hasattr(saveable, "load_assets"):
            with tempfile.TemporaryDirectory() as folder:
                for name, blob in objects[path].assets.items():
                    Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                    with Path(folder, name).open("wb") as file:
                        file.writelines(blob.chunks())
                saveable.load_assets(folder)

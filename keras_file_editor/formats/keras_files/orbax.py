"""The folders that Keras's `OrbaxCheckpoint` writes: one for each step, read by TensorStore."""

from __future__ import annotations

import functools
import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

from ...base import limits
from ...base.blob import Blob, MemoryBlob
from ...base.errors import KerasFileError, missing_extra
from ...model.checkpoint import Checkpoint, Document
from ...model.placement import annotate
from ...model.variable_paths import Variables, tree_of_variables
from ...tensors.tensor import ComputedTensor, RowTensor, Tensor, as_dtype
from .. import exported
from ..interface import Format, Probe
from . import bundle

_MARK, _INDEX = "_CHECKPOINT_METADATA", "_METADATA"
_WHAT = "an Orbax checkpoint"


def steps_in(folder: Path) -> list[Path]:
    """In the order of training. A step that is still being written has a longer name."""
    steps = [path.parent for path in folder.glob(f"*/{_MARK}") if path.parent.name.isdecimal()]
    return sorted(steps, key=lambda step: int(step.name))


def latest_step(folder: Path) -> Path | None:
    if (folder / _MARK).is_file():
        return folder
    steps = steps_in(folder)
    return steps[-1] if steps else None


def _json(probe: Probe, path: Path) -> Any:
    window = probe.open(path, one_of_many=True)
    limits.check(window.size, limits.JSON_BYTES, f"The size of {path.name} in bytes")
    return limits.parse_json(window.read(0, window.size), path.name)


def _values(array: Any, label: Path, start: int | None = None, stop: int | None = None) -> Any:
    try:
        return (array if start is None else array[start:stop]).read().result()
    except (ValueError, OSError) as error:
        raise KerasFileError(
            f"a tensor cannot be read ({str(error)[:200]}). The step was deleted or is damaged.",
            file=label,
        ) from None


def _tensor(array: Any, label: Path) -> Tensor:
    shape, dtype = tuple(array.shape), as_dtype(array.dtype.name)
    if array.rank and array.chunk_layout.read_chunk.shape[0] < shape[0]:
        return RowTensor(shape, dtype, functools.partial(_values, array, label))
    return ComputedTensor(shape, dtype, functools.partial(_values, array, label))


def _arrays(probe: Probe, folder: Path) -> Variables:
    import tensorstore

    if not (folder / _INDEX).is_file():
        return {}
    index, opening = _json(probe, folder / _INDEX), {}
    store: dict[str, Any] = {"driver": "file", "path": f"{folder.absolute()}/"}
    if index.get("use_ocdbt", True):
        store = {"driver": "ocdbt", "base": store}
    context = tensorstore.Context()
    for entry in index["tree_metadata"].values():
        keys = tuple(str(key["key"]) for key in entry["key_metadata"])
        if any("/" in key or "\\" in key or not key.strip(".") for key in keys):
            raise KerasFileError(f"The name {keys} points outside its folder, so it is refused.")
        if not entry["value_metadata"].get("skip_deserialize"):
            driver = "zarr3" if index.get("use_zarr3") else "zarr"
            spec = {"driver": driver, "kvstore": store, "path": ".".join(keys)}
            opening[keys] = tensorstore.open(spec, read=True, open=True, context=context)
    found = {keys: _tensor(future.result(), probe.path) for keys, future in opening.items()}
    stored = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    limits.check_expansion(sum(tensor.nbytes for tensor in found.values()), stored, "It")
    return found


def read(probe: Probe) -> Checkpoint:
    step = latest_step(probe.path)
    assert step
    if not importlib.util.find_spec("tensorstore"):
        raise missing_extra(f"Reading {_WHAT}", "orbax")
    with exported.parsing(_WHAT):
        variables, config = _arrays(probe, step / "pytree"), None
        if not any(keys[0].endswith("trainable_variables") for keys in variables):
            raise KerasFileError(
                "It is an Orbax checkpoint without a Keras model's variables, not a format we read."
            )
        if (step / "model_config").is_dir():
            text = _json(probe, step / "model_config/_strings.json")["config"]
            config = Document(limits.parse_json(text, "Its config"), text.encode())
        model = config.model if config else None
        assets: dict[str, Blob] = {
            "/".join(("assets", *keys)): MemoryBlob(np.asarray(tensor).tobytes())
            for keys, tensor in _arrays(probe, step / "assets").items()
        }
        root = bundle.attach_assets(tree_of_variables(variables, model), assets)
    return Checkpoint(annotate(root, model), config=config, metadata=Document.of({}))


FORMAT = Format(
    "orbax", "Orbax checkpoint", lambda probe: bool(latest_step(probe.path)), read, is_local=True
)

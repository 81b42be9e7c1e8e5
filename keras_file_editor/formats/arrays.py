"""Writing tensors as `.safetensors`, `.npy`, `.npz` and `.idx`, block by block."""

from __future__ import annotations

import os
import struct
import urllib.parse
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np

from ..base.errors import KerasFileError
from ..storage.files import Files
from ..storage.windows import COPY_BYTES, verified, windows_of
from ..tensors import transforms
from ..tensors.tensor import Tensor, dtype_name, is_float
from . import outputs
from .tensor_files import safetensors

_IDX_CODES = {
    "uint8": 0x08,
    "int8": 0x09,
    "int16": 0x0B,
    "int32": 0x0C,
    "float32": 0x0D,
    "float64": 0x0E,
}


def _npy(file: IO[bytes], tensor: Tensor, name: str) -> None:
    if tensor.dtype.hasobject:  # As fixed-width bytes, which need no pickle.
        words = [v.encode() if isinstance(v, str) else v for v in np.asarray(tensor).flat]
        return np.save(file, np.array(words, "S").reshape(tensor.shape), allow_pickle=False)
    if is_float(tensor.dtype) and tensor.dtype.name.startswith(("bfloat", "float8")):
        tensor = transforms.cast(tensor, np.dtype("float32"), name)  # Exact; .npy has neither.
    header = {
        "descr": np.lib.format.dtype_to_descr(tensor.dtype),
        "fortran_order": False,
        "shape": tensor.shape,
    }
    np.lib.format.write_array_header_1_0(file, header)
    file.writelines(block.tobytes() for block in tensor._blocks(COPY_BYTES))


def _idx(file: IO[bytes], tensor: Tensor, name: str) -> None:
    kind = tensor.dtype.name
    if kind not in _IDX_CODES:
        wider = {"b": "uint8", "i": "int32", "u": "int32"}.get(tensor.dtype.kind)
        kind = "float32" if is_float(tensor.dtype) else wider or ""
    if not kind or max(tensor.shape, default=0) >= 1 << 32:
        raise KerasFileError(
            f"IDX cannot hold {name!r} ({dtype_name(tensor.dtype)}). Write .npy instead."
        )
    shape = tensor.shape or (1,)  # IDX has no scalars.
    file.write(struct.pack(f">2xBB{len(shape)}I", _IDX_CODES[kind], len(shape), *shape))
    blocks = transforms.cast(tensor, np.dtype(kind), repr(name))._blocks(COPY_BYTES)
    file.writelines(block.astype(np.dtype(kind).newbyteorder(">")).tobytes() for block in blocks)


_WRITERS = {"npy": _npy, "idx": _idx}


def file_name(name: str) -> str:
    """One file name for each tensor name, with nothing in it that a path could follow."""
    keys = (
        urllib.parse.quote(key, safe=":").replace(".", "%2E").replace(":", "@")
        for key in name.split("/")
    )
    return ".".join(keys).lstrip(".")


def write_each(tensors: Mapping[str, Tensor], folder: Path, kind: str) -> dict[str, Path]:
    if kind not in _WRITERS:
        raise KerasFileError(f"Expected the format 'idx' or 'npy'. Received: {kind!r}")
    folder.mkdir(parents=True, exist_ok=True)
    paths: dict[str, Path] = {}
    taken: set[str] = set()
    for index, name in enumerate(tensors):
        stem = file_name(name)[-200:]
        stem += f"~{index}" * (stem.lower() in taken or not stem)
        taken.add(stem.lower())
        paths[name] = folder / f"{stem}.{kind}"
    with verified(windows_of(tensors.values())):
        pass  # First, so that no file is written from a damaged archive.
    for name, tensor in tensors.items():
        with outputs.replacing(paths[name]) as file:
            _WRITERS[kind](file, tensor, name)
    return paths


def export(tensors: Mapping[str, Tensor], target: Path, source: Files) -> list[Path]:
    kind = target.suffix[1:].lower()
    if kind not in (*_WRITERS, "npz", "safetensors"):
        raise KerasFileError(
            "expected a name that ends in .safetensors, .npz, .npy or .idx.", file=target
        )
    if source.has_open(target):
        raise KerasFileError("it is the file that is exported. Choose another name.", file=target)
    if not tensors:
        raise KerasFileError("There is no tensor to export. `summary()` lists what is there.")
    if kind in _WRITERS and len(tensors) > 1:
        return list(write_each(tensors, target.with_suffix(""), kind).values())
    with outputs.replacing(target) as file, verified(windows_of(tensors.values())):
        if kind == "safetensors":
            file.writelines(safetensors.chunks(tensors))
            return [target]
        if kind != "npz":
            ((name, tensor),) = tensors.items()
            _WRITERS[kind](file, tensor, name)
            return [target]
        with zipfile.ZipFile(file, "w") as archive:
            for name, tensor in tensors.items():
                keys = name.split("/")
                is_safe = (
                    not {"", ".", ".."} & {*keys}
                    and not {"\\", ":"} & {*keys[0]}
                    and "\\" not in name
                )
                with archive.open(
                    f"{name if is_safe else file_name(name)}.npy", "w", force_zip64=True
                ) as member:
                    _npy(member, tensor, name)
    return [target]


def read_npy(path: str | os.PathLike[str]) -> np.ndarray:
    try:
        array = np.load(path, allow_pickle=False)
    except (ValueError, EOFError):
        array = None
    if not isinstance(array, np.ndarray):
        raise KerasFileError("it is not a plain .npy array. Write it with `np.save`.", file=path)
    return array


def read_arrays(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    """A `.npy`'s array, or those of a `.npz` by key."""
    if not zipfile.is_zipfile(path):
        return read_npy(path)
    try:
        with np.load(path, allow_pickle=False) as archive:
            return {key: np.asarray(archive[key]) for key in archive}
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise KerasFileError(
            "it is not a plain .npz. Write it with `np.savez`.", file=path
        ) from None

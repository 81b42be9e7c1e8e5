"""What `torch.save` writes: a zip of a pickle, and of one member for each storage of tensors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...base import limits
from ...base.blob import Blob, blob_bytes
from ...base.errors import KerasFileError
from ...model.checkpoint import Checkpoint, Weight
from ...model.export import Export
from ...model.provenance import Layout
from ...storage.files import Files
from ...storage.windows import StoredTensor, Window
from ...tensors import surgery
from ...tensors.tensor import ComputedTensor, Tensor, as_dtype
from .. import pickle_data
from ..exported import tree_of
from ..interface import Format, Probe
from ..keras_files import archive
from ..pickle_data import Call, Name, Reference

_DTYPES = {
    **{"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
    **{"Bool": "bool", "ComplexFloat": "complex64", "Untyped": "uint8"},
}
_OLD_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")  # The number that its first pickle holds.
_HOW_TO_SAVE = "`torch.save({}.state_dict(), 'weights.pt')`"
# The keys under which training scripts keep the model itself, and not an average of it.
_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "module", "net", "network")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # From DataParallel and from `torch.compile`.
_DEEPEST = 8


def _is_tensor(value: Any) -> bool:
    callee = value.callee if isinstance(value, Call) else None
    return (
        isinstance(callee, Name)
        and callee.module.startswith("torch._")
        and (callee.name.startswith("_rebuild_"))
    )


def _are_counts(values: Any) -> bool:
    return isinstance(values, tuple) and all(type(n) is int and 0 <= n < 2**62 for n in values)


def _strided(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype, window: Window, start: int
) -> Tensor:
    """`start` is in bytes. A transposed tensor streams; one with gaps or repeats is read whole."""
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    stored = tuple(shape[axis] for axis in order)
    dense = [math.prod(stored[place + 1 :]) for place in range(len(shape))]
    if all(shape[axis] == 1 or strides[axis] == step for axis, step in zip(order, dense)):
        if [axis for axis in order if shape[axis] > 1] == sorted(a for a in order if shape[a] > 1):
            return StoredTensor(shape, dtype, window, start)
        axes = tuple(np.argsort(order).tolist())
        return surgery.transposed(StoredTensor(stored, dtype, window, start), axes)
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    storage = StoredTensor((span,), dtype, window, start)
    in_bytes = [stride * dtype.itemsize * (size > 1) for size, stride in zip(shape, strides)]

    def gathered() -> np.ndarray:
        return np.lib.stride_tricks.as_strided(np.asarray(storage), shape, in_bytes).copy()

    return ComputedTensor(shape, dtype, gathered, (storage,))


class _Tensors:
    """Makes the lazy tensors. Two names for the same values, as tied weights have, get one."""

    def __init__(self, members: Mapping[str, Blob], folder: str, files: Files) -> None:
        self._members, self._folder, self._files = dict(members), folder, files
        self._made: dict[tuple[Any, ...], Tensor] = {}

    def _storage(self, key: str) -> Window:
        name = f"{self._folder}data/{key}"
        if name not in self._members:
            raise KerasFileError(f"Its member {name!r} is missing, so it is damaged.")
        if not isinstance(member := self._members[name], Window):  # It was zipped again by hand.
            member = self._members[name] = Window(self._files.spool(name, member.chunks()))
        return member

    def of(self, name: str, call: Call) -> Tensor:
        for _ in range(_DEEPEST):
            match call.callee.name, call.arguments:
                case "_rebuild_parameter" | "_rebuild_parameter_with_state", (inner, *_) if (
                    _is_tensor(inner)
                ):
                    call = inner
                case "_rebuild_from_type_v2", (Name() as callee, _, arguments, *_):
                    call = Call(callee, arguments)
        match call.callee.name, call.arguments:
            case "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3", (
                Reference(("storage", Name() as kind, str(key), *_)),
                offset,
                shape,
                strides,
                *more,
            ) if _are_counts((offset,)) and _are_counts(shape) and _are_counts(strides):
                named = [each.name for each in more if isinstance(each, Name)]
                dtype_name = named[0] if named else _DTYPES.get(kind.name.removesuffix("Storage"))
                if dtype_name and dtype_name.isidentifier() and len(shape) == len(strides) <= 32:
                    return self._lazy(name, key, dtype_name, offset, shape, strides)
        raise KerasFileError(
            f"Its tensor {name!r} is not a plain one (it is made by {call.callee.name}). For a "
            "quantized or sparse model, save the state dict of the plain model."
        )

    def _lazy(self, name: str, key: str, dtype_name: str, offset: int, *layout: Any) -> Tensor:
        shape, strides = layout
        dtype, window = as_dtype(dtype_name), self._storage(key)
        if dtype.kind in "OSU" or not dtype.itemsize:
            raise KerasFileError(
                f"Its tensor {name!r} has the dtype {dtype_name}, which is no number."
            )
        last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides))
        if math.prod(shape) and (last + 1) * dtype.itemsize > window.size:
            raise KerasFileError(f"Its tensor {name!r} reaches past its storage, so it is damaged.")
        declared = math.prod(size or 1 for size in shape) * dtype.itemsize
        limits.check_expansion(declared, window.size, f"The tensor {name!r}")
        identity = key, dtype_name, offset, shape, strides
        if identity not in self._made:
            self._made[identity] = _strided(shape, strides, dtype, window, offset * dtype.itemsize)
        return self._made[identity]


def _items(value: Any) -> dict[Any, Any]:
    """Those of a dict or an OrderedDict. Anything else has none."""
    return value.items if isinstance(value, Call) else value if isinstance(value, dict) else {}


def _may_hold_one(value: Any) -> bool:
    return bool(_items(value)) or isinstance(value, list | tuple)


def _has_parameters(tensors: Mapping[str, Call]) -> bool:
    """As against metrics such as `{"val.loss": tensor(0.3)}`."""
    return any(name.rpartition(".")[2].startswith(("weight", "bias")) for name in tensors)


def _state_dicts(whole: Any) -> Iterator[tuple[tuple[str, ...], dict[str, Call]]]:
    """(its keys in the checkpoint, its tensors) for each dict that holds mostly tensors.

    A list is searched too, by the numbers of its items.
    """
    pending: list[tuple[tuple[str, ...], Any]] = [((), whole)]
    seen: set[int] = set()
    for keys, value in pending:
        if id(value) in seen or len(keys) > _DEEPEST:
            continue
        seen.add(id(value))
        if isinstance(value, list | tuple):
            holders = ((n, item) for n, item in enumerate(value) if _may_hold_one(item))
            pending += [((*keys, str(number)), item) for number, item in holders]
            continue
        items = {key: item for key, item in _items(value).items() if isinstance(key, str)}
        tensors = {key: item for key, item in items.items() if _is_tensor(item)}
        inner = [((*keys, key), item) for key, item in items.items() if _may_hold_one(item)]
        if _has_parameters(tensors):
            yield keys, tensors
            continue
        if 2 * len(tensors) > len(items) and (not inner or any("." in key for key in tensors)):
            yield keys, tensors
        pending += inner


def _has_module(value: Any) -> bool:
    return isinstance(value, Call) and "_modules" in _items(value.state)


def _the_state_dict(whole: Any) -> tuple[dict[str, Call], dict[str, str]]:
    """(the model's tensors, what a summary says of where they were)"""
    found = [(keys, held) for keys, held in _state_dicts(whole) if "rng" not in "".join(keys)]
    found = [(keys, held) for keys, held in found if "optim" not in "".join(keys).lower()]
    if not found and any(map(_has_module, [whole, *_items(whole).values()])):
        raise KerasFileError(
            "It is a whole pickled PyTorch module, which only its own code can open. Load it in "
            f"PyTorch, and call {_HOW_TO_SAVE.format('model')}."
        )
    if not found:
        raise KerasFileError(
            f"It is a PyTorch file without a state dict. Save one with "
            f"{_HOW_TO_SAVE.format('model')}."
        )
    found = [(keys, held) for keys, held in found if _has_parameters(held)] or found
    usual = [(keys, held) for keys, held in found if keys[-1:] and keys[-1] in _USUAL_KEYS]
    chosen = usual if len(usual) == 1 else found
    places = [".".join(keys) for keys, _ in chosen]
    facts = {"State dict": ", ".join(places)}
    facts["Other state dicts"] = ", ".join(
        ".".join(k) for k, _ in found if ".".join(k) not in places
    )
    if len(chosen) == 1:
        return chosen[0][1], facts
    # With a generator and a discriminator, for one, each keeps its key in front of its names.
    tensors = {f"{p}.{name}": t for p, (_, held) in zip(places, chosen) for name, t in held.items()}
    return tensors, facts


def _without_wrappers(tensors: dict[str, Call]) -> dict[str, Call]:
    for prefix in (*_WRAPPER_PREFIXES, *_WRAPPER_PREFIXES):
        if all(name.startswith(prefix) for name in tensors):
            tensors = {name.removeprefix(prefix): call for name, call in tensors.items()}
    return tensors


def _main_file(probe: Probe) -> Probe:
    return probe.inside("pytorch_model.bin") or probe


def _recognises(probe: Probe) -> bool:
    probe = _main_file(probe)
    if probe.container == "zip":
        members = archive.members_of(probe.window)
        return archive.pytorch_pickle_in(members) is not None or archive.is_exported_program(
            members
        )
    return _OLD_MAGIC in probe.head[:32]


def _read(probe: Probe) -> Checkpoint:
    probe = _main_file(probe)
    if probe.container != "zip":
        raise KerasFileError(
            "It is in the format of PyTorch before 1.6, which is a row of pickles. In a newer "
            "PyTorch, call `torch.save(torch.load(path), 'weights.pt')`."
        )
    members = archive.members_of(probe.window)
    if archive.is_exported_program(members):
        raise KerasFileError(
            "It is a program from `torch.export`, which holds pickles. If you trust it, run:\n"
            "    net = torch.export.load(path).module()\n"
            "    editor = KerasFileEditor.from_torch(net, example)"
        )
    name = archive.pytorch_pickle_in(members) or ""
    folder = name.removesuffix("data.pkl")
    if f"{folder}constants.pkl" in members:
        raise KerasFileError(
            "It is a TorchScript file, which holds code. If you trust it, run:\n"
            "    net = torch.jit.load(path)\n"
            "    editor = KerasFileEditor.from_torch(net, example)"
        )
    order = members.get(f"{folder}byteorder")
    if order and order.size < 10 and blob_bytes(order) == b"big":
        raise KerasFileError("It was saved on a big-endian machine. Load and save it on this one.")
    limits.check(members[name].size, limits.PICKLE_BYTES, "The size of its pickle in bytes")
    calls, facts = _the_state_dict(pickle_data.read(blob_bytes(members[name])))
    tensors = _Tensors(members, folder, probe.files)
    weights = {key: Weight(tensors.of(key, call)) for key, call in _without_wrappers(calls).items()}
    export = Export({"Made for": "pt", **facts}, keeps_order=True)
    return Checkpoint(tree_of(weights), export=export)


FORMAT = Format("pytorch", "PyTorch state dict", _recognises, _read, Layout.EXPORT)

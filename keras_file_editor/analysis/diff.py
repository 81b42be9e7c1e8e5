"""The differences between two checkpoints: tensors, assets and configs."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping
from concurrent import futures
from typing import Any

import numpy as np

from .. import formats
from ..base import names
from ..base.blob import blob_bytes
from ..base.errors import KerasFileError
from ..model.checkpoint import Checkpoint
from ..storage.windows import StoredTensor
from ..tensors.tensor import BLOCK_BYTES, Shape, Tensor, dtype_name, is_number
from . import settings
from .statistics import Advance

_SHARED_BLOCK_BYTES = 4 * BLOCK_BYTES  # Threads lose more time to each other on smaller ones.
_SAMPLE = 64  # Elements that sort out the candidates for a move.


@dataclasses.dataclass(frozen=True)
class Difference:
    """One difference. `first` is the editor's side and `second` the other's.

    Attributes:
        kind: `only_first`, `only_second`, `moved`, `shape`, `dtype`, `values`, `asset` or `config`.
        path: The tensor, asset or layer.
        first: The shape, dtype or config value on the first side; for a move, the old path.
        second: The same for the second side; for a move, the new path.
        setting: For `config`, the argument that differs.
        max_difference: For `values`, the largest absolute difference.
        relative_difference: For `values`, the norm of the difference over the second side's norm.
        share: For `values`, the share of elements that differ beyond the tolerance.
    """

    kind: str
    path: str
    first: Any = None
    second: Any = None
    setting: str | None = None
    max_difference: float | None = None
    relative_difference: float | None = None
    share: float | None = None


def require_tolerances(rtol: float, atol: float) -> None:
    if not all(isinstance(limit, int | float) and limit >= 0 for limit in (rtol, atol)):
        raise KerasFileError(
            f"Expected tolerances of 0 or more. Received: rtol={rtol!r}, atol={atol!r}"
        )


def _block_pairs(
    first: Tensor, second: Tensor, size: int = BLOCK_BYTES
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Both tensors' elements in step, a block at a time, so that neither is read whole."""
    step = size // max(first.dtype.itemsize, second.dtype.itemsize, 1) or 1
    for start in range(0, first.size, step):
        stop = min(start + step, first.size)
        yield first._read(start, stop), second._read(start, stop)


def _same_bytes(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two blocks are equal bit for bit.

    They are compared eight bytes at a time where they can be.
    """
    if first.dtype != second.dtype or first.dtype.hasobject:
        return False
    word = np.uint64 if first.nbytes % 8 == 0 else np.uint8
    return bool(
        (np.ascontiguousarray(first).view(word) == np.ascontiguousarray(second).view(word)).all()
    )


def subtract(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`first - second` in float64. Equal values give 0, even NaN and NaN; one NaN gives NaN."""
    a, b = first.astype("float64"), second.astype("float64")
    with np.errstate(all="ignore"):
        gaps = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, a - b)
    if first.dtype == second.dtype and first.dtype.kind in "iu":  # float64 rounds beyond 2**53.
        gaps = (np.maximum(first, second) - np.minimum(first, second)).astype(f"u{first.itemsize}")
        return np.where(first < second, -1.0, 1.0) * gaps
    return gaps


def _words(block: np.ndarray) -> np.ndarray:
    """A block of strings as bytes, so that `"a"` and `b"a"` are equal."""
    return np.array(
        [v.encode() if isinstance(v, str) else v for v in block.tolist()] + [None], object
    )[:-1]


def _values(
    path: str, first: Tensor, second: Tensor, rtol: float, atol: float, advance: Advance
) -> Difference | None:
    """How two tensors of one shape differ beyond the tolerance. None if they do not."""
    count, largest, gap_squares, squares, skipped = 0, 0.0, 0.0, 0.0, False
    numeric = is_number(first.dtype) and is_number(second.dtype)
    for a, b in _block_pairs(first, second):
        advance(a.nbytes)
        if _same_bytes(a, b):
            skipped = True
        elif not numeric:
            count += int((_words(a) != _words(b)).sum())
        else:
            gaps, sizes = np.abs(subtract(a, b)), _finite_sizes(b)
            gaps[np.isnan(gaps)] = np.inf
            count += int((gaps > atol + rtol * sizes).sum())
            largest = max(largest, float(gaps.max()))
            gap_squares, squares = gap_squares + _squared(gaps), squares + _squared(sizes)
    if not count:
        return None
    if not numeric:
        return Difference("values", path, share=count / first.size)
    if skipped:  # Equal blocks were passed over, and count towards the norm.
        squares = sum(_squared(_finite_sizes(block)) for block in second._blocks())
    relative = (gap_squares / squares) ** 0.5 if 0 < squares < np.inf else np.inf
    return Difference(
        "values",
        path,
        max_difference=largest,
        relative_difference=relative,
        share=count / first.size,
    )


def _finite_sizes(block: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.abs(block.astype("float64")), nan=0, posinf=0)


def _squared(values: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        return float(np.einsum("i,i", values, values))


def _moves(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> dict[str, str]:
    """Tensors with the same values at another path."""

    def sample(tensor: Tensor) -> tuple[Shape, str, bytes]:
        head = tensor._read(0, min(_SAMPLE, tensor.size)) if tensor.size else np.empty(0)
        data = repr(_words(head)).encode() if head.dtype.hasobject else head.tobytes()
        return tensor.shape, dtype_name(tensor.dtype), data

    groups: dict[object, tuple[list[str], list[str]]] = {}
    for side, tensors in enumerate((first, second)):
        for path, tensor in tensors.items():
            groups.setdefault(sample(tensor), ([], []))[side].append(path)
    moves: dict[str, str] = {}
    taken, owners = set(), {}

    def confirm(old: str, new: str) -> None:
        if old != new and new not in taken and not _values(old, first[old], second[new], 0, 0, int):
            moves[old] = new
            taken.add(new)
            owners[names.split(old)[0]] = names.split(new)[0]

    for olds, news in groups.values():
        if len(olds) == len(news) == 1:
            confirm(olds[0], news[0])
    # Zeros and ones are everywhere, so such a tensor has moved only if its layer has.
    for olds, news in groups.values():
        for old in olds:
            owner, key = names.split(old)
            if (
                old not in moves
                and owner in owners
                and (new := names.join(owners[owner], key)) in news
            ):
                confirm(old, new)
    return moves


def _equal_on_disk(
    first: Mapping[str, Tensor], second: Mapping[str, Tensor], advance: Advance
) -> set[str]:
    """The large tensors whose stored bytes are equal, found on two cores."""

    def is_equal(path: str) -> bool:
        equal = all(
            _same_bytes(*blocks)
            for blocks in _block_pairs(first[path], second[path], _SHARED_BLOCK_BYTES)
        )
        advance(first[path].nbytes * equal)
        return equal

    paths = [
        path
        for path, a in first.items()
        if type(a) is type(b := second.get(path)) is StoredTensor
        and b is not None
        and a.shape == b.shape
        and a.nbytes > BLOCK_BYTES
    ]
    with futures.ThreadPoolExecutor(2) as workers:
        return set(itertools.compress(paths, workers.map(is_equal, paths)))


def _tensors(
    first: Mapping[str, Tensor],
    second: Mapping[str, Tensor],
    rtol: float,
    atol: float,
    advance: Advance,
) -> Iterator[Difference]:
    """The differences between two sets of tensors.

    One that has the same values at another path has moved.
    """
    changed: dict[str, list[Difference]] = {}
    equal = _equal_on_disk(first, second, advance)
    for path in (path for path in first if path in second and path not in equal):
        a, b, found = first[path], second[path], []
        if a.shape != b.shape:
            found.append(Difference("shape", path, a.shape, b.shape))
        if dtype_name(a.dtype) != dtype_name(b.dtype):
            found.append(Difference("dtype", path, dtype_name(a.dtype), dtype_name(b.dtype)))
        if a.shape == b.shape and (values := _values(path, a, b, rtol, atol, advance)):
            found.append(values)
        if found:
            changed[path] = found
    left = {path: tensor for path, tensor in first.items() if path not in second or path in changed}
    right = {
        path: tensor for path, tensor in second.items() if path not in first or path in changed
    }
    moves = _moves(left, right) if left and right else {}
    arrived = set(moves.values())
    for path in sorted({*left, *right}, key=names.natural):
        here, there = path in left and path not in moves, path in right and path not in arrived
        if path in moves:
            yield Difference("moved", path, path, moves[path])
        if here and there:
            yield from changed[path]
        elif here:
            yield Difference("only_first", path, first=first[path].shape)
        elif there:
            yield Difference("only_second", path, second=second[path].shape)


def _are_equal_as_json(first: Any, second: Any) -> bool:
    """`==` alone would call NaN different from NaN, and a tuple different from a list."""
    return first == second or json.dumps(first, sort_keys=True) == json.dumps(
        second, sort_keys=True
    )


def _paired(
    first: Mapping[str, dict[str, Any]], second: Mapping[str, dict[str, Any]]
) -> list[tuple[str, dict[str, Any], dict[str, Any]]]:
    """(path, settings in the first, settings in the second). A side that lacks a layer has none.

    Layers pair by their paths. A new layer shifts the paths after it, so if one side has all of the
    other's names and more, they pair by those.
    """
    old, new = (
        {layer.get("name"): path for path, layer in side.items() if path}
        for side in (first, second)
    )
    are_unique = len(old) == len(first.keys() - {""}) and len(new) == len(second.keys() - {""})
    if are_unique and (old.keys() < new.keys() or new.keys() < old.keys()):
        pairs = [("", first.get("", {}), second.get("", {}))]
        for name, path in old.items():
            pairs.append((path, first[path], second[new[name]] if name in new else {}))
        pairs += [(path, {}, second[path]) for name, path in new.items() if name not in old]
    else:
        pairs = [(path, first.get(path, {}), second.get(path, {})) for path in {*first, *second}]
    return sorted(pairs, key=lambda pair: names.natural(pair[0]))


def _configs(first: Checkpoint, second: Checkpoint) -> Iterator[Difference]:
    """Each setting that differs between the layers of the two configs."""
    if not first.config or not second.config or first.config.data == second.config.data:
        return
    first_layers, second_layers = settings.by_layer(first), settings.by_layer(second)
    if first.training_config or second.training_config:
        # A legacy file keeps its compile settings outside its config, and in other words.
        for side, layers in (first, first_layers), (second, second_layers):
            layers[""] = settings.with_only_the_loss(layers.get("", {}), side.training_config)
    for path, old, new in _paired(first_layers, second_layers):
        # For a layer that only one side has, one row with its class says enough.
        keys = list(old | new) if old and new else ["class"]
        for key in keys:
            if not _are_equal_as_json(old.get(key), new.get(key)):
                yield Difference("config", path, old.get(key), new.get(key), key)


def _assets(first: Checkpoint, second: Checkpoint) -> Iterator[Difference]:
    """The assets that differ, if both formats can hold assets."""
    if all(side.format and formats.named(side.format).holds_model for side in (first, second)):
        ours, theirs = (
            {
                names.join(path, name): blob
                for path, node in side.root.walk()
                for name, blob in node.assets.items()
            }
            for side in (first, second)
        )
        for path in ours | theirs:
            a, b = ours.get(path), theirs.get(path)
            if a is None or b is None or a.size != b.size or blob_bytes(a) != blob_bytes(b):
                yield Difference("asset", path, a and a.size, b and b.size)


def differences(
    first: Checkpoint, second: Checkpoint, rtol: float, atol: float, advance: Advance
) -> list[Difference]:
    ours, theirs = (
        {path: w.tensor for path, w in side.root.all_weights().items()} for side in (first, second)
    )
    return [
        *_tensors(ours, theirs, rtol, atol, advance),
        *_assets(first, second),
        *_configs(first, second),
    ]

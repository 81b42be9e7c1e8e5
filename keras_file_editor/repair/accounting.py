"""What hand-made edits keep and lose, in the terms of a plan."""

from __future__ import annotations

from collections.abc import Iterable

from .. import names
from ..checkpoint import Checkpoint, without_state
from ..edits import Edit
from ..tensor import Tensor, casts_exactly, leaves
from .plan import Loss, Parameters, Step


def _sources(checkpoint: Checkpoint) -> dict[int, Tensor]:
    """The model's weights, by the identity of the tensor that each starts from."""
    tensors = (weight.tensor for weight in without_state(checkpoint.root).all_weights().values())
    return {id(next(leaves(tensor))): tensor for tensor in tensors}


def _loss(before: dict[int, Tensor], after: dict[int, Tensor]) -> Loss | None:
    if before.keys() - after.keys():
        return "drop"
    if after.keys() - before.keys():
        return "initialize"
    if any(tensor.shape != after[key].shape for key, tensor in before.items()):
        return "resize"
    exact = all(casts_exactly(tensor.dtype, after[key].dtype) for key, tensor in before.items())
    return None if exact else "cast"


def of_edits(opened: Checkpoint, edits: Iterable[Edit]) -> tuple[list[Step], Parameters]:
    steps, state = [], opened
    first = latest = _sources(opened)
    for edit in edits:
        state, before = edit.apply(state), latest
        latest = _sources(state)
        paths = getattr(edit, "path", None), getattr(edit, "new_path", None)
        steps.append(
            Step(names.class_key(type(edit).__name__), *paths, repr(edit), _loss(before, latest))
        )
    kept = sum(overlap(tensor, latest[key]) for key, tensor in first.items() if key in latest)
    sizes = [sum(tensor.size for tensor in side.values()) for side in (first, latest)]
    return steps, Parameters(kept, sizes[0] - kept, sizes[1] - kept)


def overlap(first: Tensor, second: Tensor) -> int:
    count = 1
    for sizes in zip(first.shape, second.shape):
        count *= min(sizes)
    return count

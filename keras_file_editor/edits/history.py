"""An editor's edits as a list, and what they keep and lose in the terms of a plan."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ..base import names
from ..model.addressing import TensorsByPath
from ..model.checkpoint import Checkpoint, Node
from ..model.training_state import without_state
from ..tensors.derived import is_derived
from ..tensors.tensor import Tensor, casts_exactly, leaves
from . import replay, weight_edits
from .fingerprint import Fingerprint
from .model_edit import EditModel
from .plan import Plan
from .steps import Loss, Parameters, Step
from .weight_edits import Edit


def _sources(checkpoint: Checkpoint) -> dict[int, Tensor]:
    """The model's weights, by the identity of the tensor that each starts from."""
    tensors = (weight.tensor for weight in without_state(checkpoint.root).all_weights().values())
    found: dict[int, Tensor] = {}
    for tensor in tensors:
        if is_derived(tensor):
            # A computed weight counts as keeping every tensor that it is computed from.
            found |= {id(leaf): leaf for leaf in leaves(tensor)}
        else:
            found[id(next(leaves(tensor)))] = tensor
    return found


def _loss(before: dict[int, Tensor], after: dict[int, Tensor]) -> Loss | None:
    if before.keys() - after.keys():
        return "drop"
    if after.keys() - before.keys():
        return "initialize"
    if any(tensor.shape != after[key].shape for key, tensor in before.items()):
        return "resize"
    exact = all(casts_exactly(tensor.dtype, after[key].dtype) for key, tensor in before.items())
    return None if exact else "cast"


def _account(opened: Checkpoint, edits: Iterable[Edit]) -> tuple[list[Step], Parameters]:
    steps, state = [], opened
    first = latest = _sources(opened)
    for edit in edits:
        state, before = edit.apply(state), latest
        latest = _sources(state)
        if isinstance(edit, EditModel):
            steps.append(edit.step)
            continue
        paths = getattr(edit, "path", None), getattr(edit, "new_path", None)
        steps.append(
            Step(names.class_key(type(edit).__name__), *paths, repr(edit), _loss(before, latest))
        )
    kept = sum(_overlap(tensor, latest[key]) for key, tensor in first.items() if key in latest)
    sizes = [sum(tensor.size for tensor in side.values()) for side in (first, latest)]
    return steps, Parameters(kept, sizes[0] - kept, sizes[1] - kept)


def _overlap(first: Tensor, second: Tensor) -> int:
    count = 1
    for sizes in zip(first.shape, second.shape):
        count *= min(sizes)
    return count


class History(list[weight_edits.Edit]):
    """A copy of an editor's edits, oldest first. Each prints as the call that makes it."""

    def __init__(self, changes: Iterable[Edit], opened: Checkpoint, stages: replay.Stages) -> None:
        super().__init__(changes)
        self._opened = opened
        self._stages = list(zip(self, stages))[::-1]

    def to_plan(self) -> Plan:
        """The edits as a `Plan` that fits files like the one that was opened."""
        before = {id(edit): stage for edit, stage in self._stages}  # The list may have been cut.
        stages, edits = [], []
        for edit in self:
            stages.append(before[id(edit)] if id(edit) in before else TensorsByPath(Node()))
            edits.append(replay.for_any_file(edit, stages))
        notes = filter(None, [replay.note_on_values(edits)])
        return Plan(Fingerprint.of(self._opened), edits, *_account(self._opened, self), notes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """The same as `to_plan().save(path)`."""
        self.to_plan().save(path)

"""Repairing a file by way of a SavedModel that its `Original` makes of it."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from .. import formats
from ..base import limits, text
from ..base.errors import KerasFileError
from ..edits.fingerprint import values_digest
from ..edits.rebuild import PlacedWeight, Rebuild
from ..matching.planner import Repair
from ..model.checkpoint import Checkpoint, Weight
from ..model.training_state import without_state
from ..runtime import original as originals
from ..runtime.original import Original
from ..storage.files import Files
from ..tensors import recipes
from ..tensors.tensor import ArrayTensor


def local_path(saved: Checkpoint) -> Path:
    if not isinstance(saved.path, Path):
        raise KerasFileError(
            "an original can only load a local file. Download it.", file=saved.label
        )
    return saved.path


def _shape_and_digest(weight: Weight) -> tuple[Any, ...]:
    array = np.ascontiguousarray(weight.tensor)
    return array.shape, hashlib.sha256(array.tobytes()).digest()


class _Sources:
    """Finds the file's own weight for each variable of the SavedModel, so that the plan also fits
    the other checkpoints of the model.

    Attributes:
        has_copies: Whether the plan had to take a variable's values, for want of one clear match.
    """

    def __init__(self, saved: Checkpoint, traced: Checkpoint) -> None:
        self.variables, self.has_copies = traced.root.all_weights(), False
        self.weights = without_state(saved.root).all_weights()
        self.by_contents: dict[Any, list[str]] = {}
        for path, weight in self.weights.items():
            self.by_contents.setdefault(_shape_and_digest(weight), []).append(path)

    def recipe_for(self, step: Any) -> Any:
        """Redirect one step of a recipe from the SavedModel's variable to the file's equal weight.

        If there is not exactly one such weight, the variable's values are copied, and `has_copies`
        is set.
        """
        if not isinstance(step, recipes.Saved):
            return step
        variable = self.variables[step.path]
        equal_paths = self.by_contents.get(_shape_and_digest(variable), [])
        if len(equal_paths) > 1:  # Biases that are still zero differ only in their names.
            name = f"{variable.stored_name}:0"  # Keras 2 stores `dense/bias` as `dense/bias:0`.
            equal_paths = [path for path in equal_paths if self.weights[path].stored_name == name]
        if len(equal_paths) == 1:
            return recipes.Saved(equal_paths[0])
        self.has_copies = True
        return recipes.Value(ArrayTensor(np.asarray(variable.tensor)))

    def edit_for(self, edit: Rebuild) -> Rebuild:
        """The same edit, with recipes that read from the file and not from the SavedModel."""
        objects = {}
        for path, placed in edit.objects.items():
            weights = {
                key: PlacedWeight(weight.recipe.mapped(self.recipe_for), weight.role)
                for key, weight in placed.weights.items()
            }
            objects[path] = msgspec.structs.replace(placed, weights=weights)
        return msgspec.structs.replace(edit, objects=objects)


@contextlib.contextmanager
def traced_by(original: Original, saved: Checkpoint) -> Iterator[Checkpoint]:
    """The SavedModel that the original makes of the file, for as long as the block lasts."""
    with (
        originals.traced(original, local_path(saved)) as folder,
        contextlib.closing(Files()) as files,
    ):
        yield formats.read(folder, files)


def _notes_on_constraints(traced: Checkpoint) -> Iterator[str]:
    """A note on the layers that the original listed as having constraints, which a trace loses."""
    listed = local_path(traced).with_name("constrained.json").read_bytes()
    if layers := limits.parse_json(listed, "The original's result"):
        yield (
            f"The weights of {text.some_of([*map(repr, layers)])} have lost their constraints. To "
            "train with them, set `weight.constraint = your_constraint` on each."
        )


def for_the_file(repair: Repair, saved: Checkpoint, traced: Checkpoint) -> Repair:
    """Turn a repair of the SavedModel `traced` into one that takes its weights from `saved`."""
    sources = _Sources(saved, traced)
    edits = [sources.edit_for(edit) for edit in repair.plan._edits if isinstance(edit, Rebuild)]
    plan = repair.plan._with(edits=edits, more_notes=_notes_on_constraints(traced))
    if sources.has_copies:  # The plan holds values of this file, so it must fit no other.
        plan._fits = msgspec.structs.replace(plan._fits, values=values_digest(saved))
    return repair._replace(plan=plan)

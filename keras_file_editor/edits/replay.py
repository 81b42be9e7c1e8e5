"""Derived values in a plan: from one file's tensors to their paths, and back for another file."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ..base import text
from ..base.errors import KerasFileError
from ..model.addressing import TensorsByPath
from ..tensors import recipes
from ..tensors.derived import DerivedTensor, Pending, Taken
from ..tensors.tensor import Tensor
from .weight_edits import Edit

Stages = Sequence[TensorsByPath]  # The tensors before each edit so far, this one included.


def for_any_file(edit: Edit, stages: Stages) -> Edit:
    """The edit as a plan has it. What came from another file can only go along as values."""

    def by_path(part: Any) -> Any:
        if not isinstance(part, Taken):
            return part
        places = (i for i, held in enumerate(stages) if held.find(part.path) is part.tensor)
        after = next(places, None)
        return recipes.Value(part.tensor) if after is None else recipes.Earlier(part.path, after)

    def pending(tensor: Tensor) -> Tensor:
        is_derived = isinstance(tensor, DerivedTensor)
        return Pending(tensor.recipe.mapped(by_path)) if is_derived else tensor

    return edit.with_tensors(pending)


def for_this_file(edit: Edit, stages: Stages) -> Edit:
    def taken(part: Any) -> Any:
        if not isinstance(part, recipes.Earlier):
            return part
        is_known = 0 <= part.after < len(stages)
        if not is_known or (tensor := stages[part.after].find(part.path)) is None:
            raise KerasFileError(f"The plan needs the weight {part.path!r}, which the file lacks.")
        return Taken(tensor, part.path)

    def derived(tensor: Tensor) -> Tensor:
        return DerivedTensor(tensor.recipe.mapped(taken)) if isinstance(tensor, Pending) else tensor

    has_pending = any(isinstance(tensor, Pending) for tensor in edit.tensors)
    return edit.with_tensors(derived) if has_pending else edit


def note_on_values(edits: Iterable[Edit]) -> str | None:
    """What to say of a plan that would put the same values into every file."""

    def has_values(tensor: Tensor) -> bool:
        if isinstance(tensor, Pending):
            return any(isinstance(part, recipes.Value) for part in tensor.recipe.walk())
        return True

    carriers = [edit for edit in edits if any(map(has_values, edit.tensors))]
    if not carriers:
        return None
    place = getattr(carriers[0], "new_path", None) or getattr(carriers[0], "path", "")
    more = f" and {text.count(len(carriers) - 1, 'more edit')}" if carriers[1:] else ""
    return (
        f"The plan carries values, for {place!r}{more}, and every file gets the same ones. To "
        "compute them from each file's own weights, make the edit with `derive`."
    )

"""Telling the mask that Keras attaches to a tensor from one that the model's author computes.

Up to Keras 3.15 a Functional model's config spells an automatic mask out in operations, and passes
it as an argument. A Sequential's does not, and neither does a later Keras. So each mask gets a
formula, and a mask that is passed counts as automatic only if its formula is the attached one.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from .dataflow import Op, Port

Source = tuple[Op, int]  # One output of an op.


@dataclass(frozen=True)
class Formula:
    """
    Attributes:
        kind: `nonzero` and `differs` are the masks of Embedding and Masking, `any` and `all` join
            masks, `steps` puts them one after the other, `everywhere` keeps every step, `own` is
            made by a custom layer, and `given` is any other tensor.
        parts: The tensor and the value that it is made from, or the formulas that it joins.
    """

    kind: Literal["nonzero", "differs", "any", "all", "steps", "everywhere", "own", "given"]
    parts: Any = ()

    def __str__(self) -> str:
        """Without its sources, whose ops are other objects in the other model."""
        if self.kind in ("any", "all", "steps"):
            return f"{self.kind} of {len(self.parts)} masks"
        return _DESCRIPTIONS[self.kind]

    def given_tensors(self) -> list[Source]:
        if self.kind in ("any", "all", "steps"):
            found = {source for part in self.parts for source in part.given_tensors()}
            return sorted(found, key=lambda source: (source[0].number, source[1]))
        return [self.parts] if self.kind == "given" else []


_DESCRIPTIONS = {
    "nonzero": "that of an Embedding",
    "differs": "that of a Masking layer",
    "everywhere": "one that keeps every step",
    "own": "that of a custom layer",
    "given": "a tensor of the model's own",
}
EVERYWHERE = Formula("everywhere")


def source_of(port: Port) -> Source:
    return port.op, port.output


def of_embedding(ids: Port) -> Formula:
    return Formula("nonzero", source_of(ids))


def of_masking(features: Port, value: Hashable) -> Formula:
    return Formula("differs", (source_of(features), value))


def given(tensor: Port) -> Formula:
    return Formula("given", source_of(tensor))


def joined(kind: Literal["any", "all"], masks: Iterable[Formula | None]) -> Formula | None:
    """None stands for a tensor without a mask, all of whose steps count."""
    parts: set[Formula] = set()
    for mask in masks:
        if mask is None or mask == EVERYWHERE:
            if kind == "any":
                return None
        else:
            parts |= mask.parts if mask.kind == kind else {mask}
    return Formula(kind, frozenset(parts)) if len(parts) > 1 else next(iter(parts), None)


def one_after_the_other(masks: Sequence[Formula | None]) -> Formula | None:
    if not any(masks):
        return None
    return Formula("steps", tuple(mask or EVERYWHERE for mask in masks))


class SpelledOutMasks:
    """Works out, op by op, which formula a tensor would have if it were used as a mask."""

    def __init__(self) -> None:
        self._formulas: dict[Op, Formula | None] = {}

    def formula_of(self, tensor: Port) -> Formula | None:
        return self._formulas.get(tensor.op, given(tensor))

    def note(self, op: Op) -> None:
        first = op.inputs[0]
        if op.kind == "NotEqual" and len(op.inputs) == 1 and op.settings.get("argument 1") == 0:
            self._formulas[op] = of_embedding(first)
        elif op.kind in ("LogicalOr", "LogicalAnd") and len(op.inputs) == 2:
            masks = map(self.formula_of, op.inputs)
            self._formulas[op] = joined("any" if op.kind == "LogicalOr" else "all", masks)
        elif op.kind in ("Cast", "ConvertToTensor") and op.settings.get("dtype") in ("bool", None):
            self._formulas[op] = self.formula_of(first)
        elif op.kind == "Any" and op.settings.get("axis") == -1 and "keepdims" not in op.settings:
            self._note_reduction(op, first.op)

    def _note_reduction(self, op: Op, reduced: Op) -> None:
        """Masking and Concatenate both end their masks with `any` over the features."""
        value = reduced.settings.get("argument 1")
        if reduced.kind == "NotEqual" and len(reduced.inputs) == 1 and isinstance(value, Hashable):
            self._formulas[op] = of_masking(reduced.inputs[0], value)
        elif reduced.kind == "Concatenate":
            masks = [self._before_widening(port) for port in reduced.inputs]
            is_along_features = reduced.settings.get("axis") == -1
            self._formulas[op] = (
                joined("any", masks) if is_along_features else one_after_the_other(masks)
            )

    def _before_widening(self, tensor: Port) -> Formula | None:
        """Concatenate repeats each mask for all of its tensor's features, before it joins them."""
        if tensor.op.kind == "OnesLike":
            return None
        inner = tensor.op.inputs[0] if tensor.op.kind == "BroadcastTo" else tensor
        if inner.op.kind == "ExpandDims" and inner.op.settings.get("axis") == -1:
            return self.formula_of(inner.op.inputs[0])
        return given(tensor)

"""A repair as a value: steps to read, edits to apply, and the files that it fits."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec

from .. import edits
from ..checkpoint import Checkpoint
from ..formats import outputs
from ..views import plan as plan_view
from .fingerprint import Fingerprint

Loss = Literal["drop", "initialize", "resize", "cast"]
LOSSES: tuple[Loss, ...] = ("drop", "initialize", "resize", "cast")


class Step(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One row of a plan.

    Attributes:
        action: A word such as `move`, `resize` or `upgrade`.
        source: The path in the file, if the step has one.
        target: The path in the model, if the step has one.
        reason: Why, in words.
        loss: None for an exact step, else the kind that `allow` must name.
    """

    action: str
    source: str | None
    target: str | None
    reason: str
    loss: Loss | None = None


class Parameters(msgspec.Struct, forbid_unknown_fields=True):
    kept: int = 0
    dropped: int = 0
    initialized: int = 0


class Plan:
    """What a repair does, from `plan_repair`, `repair` or `Plan.load`. It prints as a table.

    Attributes:
        steps: The `Step`s. Empty if the file needs no repair.
        notes: What else to know, such as training state that is left out.
        kept: How many of the model's parameters come from the file.
        dropped: How many of the file's parameters are left out.
        initialized: How many of the model's parameters come from the reference.

    Example:
        >>> editor.plan_repair(model).save("plan.json")
        >>> other.apply(Plan.load("plan.json"))
    """

    def __init__(
        self,
        fits: Fingerprint,
        changes: Iterable[edits.Edit],
        steps: Iterable[Step],
        parameters: Parameters,
        notes: Iterable[str] = (),
    ) -> None:
        self._fits, self._edits = fits, tuple(changes)
        self.steps, self.notes = tuple(steps), tuple(notes)
        self.kept, self.dropped, self.initialized = msgspec.structs.astuple(parameters)

    @property
    def losses(self) -> tuple[Loss, ...]:
        """The kinds of loss that its steps have, as `allow` takes them. Empty if it is exact."""
        return tuple(kind for kind in LOSSES if any(step.loss == kind for step in self.steps))

    def __repr__(self) -> str:
        return "\n".join(plan_view.lines(self))

    def _as_json(self) -> dict[str, object]:
        parameters = {"kept": self.kept, "dropped": self.dropped, "initialized": self.initialized}
        steps = msgspec.to_builtins(self.steps)
        return {
            "steps": steps,
            "losses": self.losses,
            "parameters": parameters,
            "notes": self.notes,
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON, with any values that it takes from the reference.

        Args:
            path: The file to write.
        """
        from . import plan_file

        data = plan_file.encode(self)
        with outputs.replacing(Path(path)) as file:
            file.write(data)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        """Read a plan. This needs neither Keras nor the model's code.

        Args:
            path: A file that `save` wrote.

        Returns:
            The plan.
        """
        from . import plan_file

        return plan_file.decode(Path(path).read_bytes(), str(path))


class History(list[edits.Edit]):
    """A copy of an editor's edits, oldest first. Each prints as the call that makes it."""

    def __init__(self, changes: Iterable[edits.Edit], opened: Checkpoint) -> None:
        super().__init__(changes)
        self._opened = opened

    def to_plan(self) -> Plan:
        """The edits as a `Plan` that fits files like the one that was opened."""
        from .accounting import of_edits

        return Plan(Fingerprint.of(self._opened), self, *of_edits(self._opened, self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """The same as `to_plan().save(path)`."""
        self.to_plan().save(path)

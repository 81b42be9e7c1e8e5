"""A repair as a value: steps to read, edits to apply, and the files that it fits."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from ..base.advice import Advice, for_shell, joined
from ..base.names import printable
from ..formats import outputs
from ..model.checkpoint import Checkpoint
from . import weight_edits
from .fingerprint import Fingerprint
from .steps import LOSSES, Loss, Parameters, Proof, ProofKind, Step, as_table

_CAUTION = "Predictions may differ. "


def as_caution(reason: object) -> str:
    return f"{_CAUTION}{reason}"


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
        changes: Iterable[weight_edits.Edit],
        steps: Iterable[Step],
        parameters: Parameters,
        notes: Iterable[str] = (),
        cautions: Iterable[str] = (),
        proof: Proof | None = None,
    ) -> None:
        self._fits, self._edits, self._proof = fits, tuple(changes), proof or Proof()
        self._remarks = tuple(notes)
        self._cautions = tuple(cautions)  # What may change the predictions. `apply` warns of these.
        self.steps, self.notes = tuple(steps), (*self._remarks, *map(as_caution, self._cautions))
        self.kept, self.dropped, self.initialized = msgspec.structs.astuple(parameters)

    @property
    def losses(self) -> tuple[Loss, ...]:
        """The kinds of loss that its steps have, as `allow` takes them. Empty if it is exact."""
        return tuple(kind for kind in LOSSES if any(step.loss == kind for step in self.steps))

    @property
    def proof(self) -> ProofKind:
        """What stands behind the result.

        `"run"`: it was run against the file's graph, its `Original` or a recording. `"rules"`: it
        follows from the file's config, and nothing was run. `"none"`: only the names, shapes and
        order of the weights were matched.
        """
        return self._proof.kind

    def __repr__(self) -> str:
        return str(self._text)

    @property
    def _text(self) -> Advice:
        closing = filter(None, [*self.notes, self._proof.sentence])
        notes = (Advice(printable(note), printable(for_shell(note))) for note in closing)
        return joined("\n", [*as_table(self.steps, self._parameters), *notes])

    def _with(
        self,
        *,
        edits: Iterable[weight_edits.Edit] | None = None,
        more_steps: Iterable[Step] = (),
        more_notes: Iterable[str] = (),
        more_cautions: Iterable[str] = (),
        proof: Proof | None = None,
    ) -> Plan:
        return Plan(
            self._fits,
            self._edits if edits is None else edits,
            [*self.steps, *more_steps],
            self._parameters,
            [*self._remarks, *more_notes],
            [*self._cautions, *more_cautions],
            proof or self._proof,
        )

    def _without_cautions(self, containing: str = "") -> Plan:
        parts = self._fits, self._edits, self.steps, self._parameters, self._remarks
        others = [caution for caution in self._cautions if containing not in caution]
        return Plan(*parts, others, self._proof)

    def _applied_to(self, saved: Checkpoint) -> Checkpoint:
        for edit in self._edits:
            saved = edit.apply(saved)
        return saved

    @property
    def _parameters(self) -> Parameters:
        return Parameters(self.kept, self.dropped, self.initialized)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON, with any values that it takes from the reference.

        Args:
            path: The file to write.
        """
        from . import plan_file

        notes = tuple(map(str, self.notes))
        data = plan_file.encode(
            self._fits, self._edits, self.steps, self._parameters, notes, self._proof
        )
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

        found = plan_file.decode(Path(path).read_bytes(), str(path))
        # The file has one list of notes, in which this prefix is the mark of a caution.
        notes = [note for note in found.notes if not note.startswith(_CAUTION)]
        cautions = [note.removeprefix(_CAUTION) for note in found.notes if note not in notes]
        return Plan(
            found.fits, found.edits, found.steps, found.parameters, notes, cautions, found.proof
        )

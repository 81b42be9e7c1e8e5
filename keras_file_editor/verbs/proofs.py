"""The sentences with which a plan says what stands behind its result."""

from __future__ import annotations

from collections.abc import Sequence

from ..base import text
from ..edits.steps import Proof, ProofKind
from ..model.checkpoint import Checkpoint

_RECORDING = "a recording as `inputs` and `expected`"
_OF_TRAINING = {
    True: ", and the same in a training run",
    False: "; for training, see above",
    None: "; training was not compared",
}


def of_a_run(other_side: str, count: int, trains_alike: bool | None) -> Proof:
    """The proof that `count` drawn inputs gave the outputs of `other_side`.

    `trains_alike` is None if training was not compared.
    """
    drawn = text.count(count, "drawn input")
    outcome = f"It gives the outputs of {other_side} on {drawn}{_OF_TRAINING[trains_alike]}."
    return Proof("run", f"Proof: a run. {outcome}")


def of_a_recording(largest_difference: float) -> Proof:
    return Proof(
        "run", f"Proof: a run. It gives the recorded outputs, to within {largest_difference:.2g}."
    )


def before(changes: Sequence[str], proof: Proof) -> Proof:
    """Reword a proof of the file's own model, for a result that `changes` have then made of it."""
    sentence = proof.sentence.replace("It gives", "The file's own model gives")
    return Proof("run", f"{sentence} After that came {' and '.join(changes)}.")


def despite_a_run(kind: ProofKind) -> Proof:
    """The proof of a repaired model that was run against its source, and gave other outputs."""
    word = "rules only" if kind == "rules" else "none"
    return Proof(kind, f"Proof: {word}, since the run showed a difference.")


def not_runnable(reason: str) -> Proof:
    return Proof(
        "rules",
        f"Proof: rules only. No run was possible: {reason.removesuffix('.')}. To prove it, give "
        f"{_RECORDING}.",
    )


def without_a_run(saved: Checkpoint, *, has_rules: bool, is_exact: bool = True) -> Proof:
    """What stands behind a plan that was not run, and how the user could prove it.

    `has_rules` says that a config or a graph describes the file's model.
    """
    if saved.export.trace and has_rules:  # It could be run, but was only planned.
        return Proof("rules", "Proof: rules only. `repair` also runs it against the file's graph.")
    if not is_exact and not saved.provenance.is_old and not saved.provenance.is_read_only:
        # The weights are only moved, and the result is meant to differ from any recording.
        why = "The result is meant to differ from the file, so no predictions were compared."
        if has_rules:
            return Proof("rules", f"Proof: rules only. {why}")
        return Proof("none", f"Proof: none. Only names, shapes and order were matched. {why}")
    if not has_rules:
        return Proof(
            "none",
            "Proof: none. Only names, shapes and order were matched, and no predictions were "
            f"compared. To prove it, give {_RECORDING}.",
        )
    original = "an `Original`, or " if saved.provenance.is_before(3) else ""
    return Proof("rules", f"Proof: rules only. To prove it by a run, give {original}{_RECORDING}.")

"""Comparing a checkpoint with a model, and loading it into one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .. import optimizer_state, reference
from ..analysis import flat
from ..analysis.compare import compare, sort_findings
from ..analysis.findings import Comparison, Finding
from ..analysis.loading import Loading
from ..checkpoint import Checkpoint, without_state
from ..errors import KerasFileError
from ..formats.source import verified, windows_of
from ..reference import Reference
from ..upgrade.doubts import doubts
from . import old_files, references


def _packaging(checkpoint: Checkpoint, kind: str) -> list[Finding]:
    return [
        Finding(kind, "", f"Keras will not open the file as it is: {problem}.", "save(...)")
        for problem in checkpoint.packaging
    ]


def against_model(
    checkpoint: Checkpoint, model: Reference, *, strict: bool = False, own: bool = False
) -> Comparison:
    """Judge the checkpoint as `save` would write it. `own` asks about `load_model`."""
    if checkpoint.format != "tf_checkpoint" and checkpoint.is_read_only:
        raise KerasFileError(
            f"{checkpoint.label} is no Keras checkpoint, so Keras cannot load it. "
            f"`diff(model)` compares its values."
        )
    known = _packaging(checkpoint, "packaging" if own else "packaging_note")
    known += old_files.changed_meanings(checkpoint, model.checkpoint)
    known += [] if own else doubts(checkpoint, model.checkpoint)
    if checkpoint.format == "tf_checkpoint" and old_files.is_old(checkpoint):
        found = Finding(
            "packaging", "", "Keras 3 cannot load a TensorFlow checkpoint.", "repair(model)"
        )
        return sort_findings(checkpoint.label, 0, [found], strict)
    if checkpoint.is_flat:
        wanted = flat.flattened(model.checkpoint, checkpoint)[0]
        saved = checkpoint.with_root(without_state(checkpoint.root)) if own else checkpoint
        return compare(saved, wanted, strict=strict, known=known)
    settled, dropped = optimizer_state.settled(checkpoint, model.checkpoint)
    message = "its slots cannot follow the edited weights, so it will be left out."
    known += [Finding("state_skipped", path, message, "strip_optimizer()") for path in dropped]
    return compare(settled, model.checkpoint, strict=strict, known=known)


def against_config(
    checkpoint: Checkpoint, custom_objects: Mapping[str, Any], *, strict: bool = False
) -> Comparison:
    """Will `load_model` work? Raises if that depends on a class that is not here."""
    try:
        model = references.of_config(checkpoint, custom_objects)
    except reference.UnbuildableError as error:
        upgraded = old_files.upgraded(checkpoint, custom_objects)
        found = old_files.as_findings(upgraded.changes if upgraded else [])
        if error.cause == "class" and not found:
            raise
        found = found or [Finding("config", "", str(error).removeprefix(f"{checkpoint.label}: "))]
        return sort_findings(
            checkpoint.label, 0, _packaging(checkpoint, "packaging") + found, strict
        )
    result = against_model(checkpoint, model, strict=strict, own=True)
    upgraded = (
        old_files.upgraded(checkpoint, custom_objects) if old_files.is_old(checkpoint) else None
    )
    # Keras builds some configs that mean something else now.
    changes = [
        change for change in (upgraded.changes if upgraded else ()) if change.effect != "loud"
    ]
    found = [*result.errors, *result.misplaced, *result.warnings, *old_files.as_findings(changes)]
    return sort_findings(
        checkpoint.label, result["match_count"], list(dict.fromkeys(found)), strict
    )


def load_into(checkpoint: Checkpoint, model: Reference) -> None:
    """Load a checkpoint that fits the model."""
    settled, dropped = optimizer_state.settled(checkpoint, model.checkpoint)
    optimizer_state.warn_of_dropped(checkpoint, dropped)
    # Checksums are checked first, so that a damaged file leaves the model untouched.
    with verified(windows_of(weight.tensor for weight in settled.root.all_weights().values())):
        pass
    sources = Loading(settled, model.checkpoint).sources
    objects = {path: node for path, source in sources.items() if (node := settled.root.get(source))}
    reference.load_into(model.model, settled, objects)

"""Whether a checkpoint fits a model as it is. `compare`, `repair` and `save` all ask that."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..analysis import legacy_loading
from ..analysis.compare import compare, sort_findings
from ..analysis.findings import Comparison, Finding
from ..base.errors import KerasFileError
from ..edits import optimizer_slots
from ..migration.migrate import judge, migrate
from ..model.checkpoint import Checkpoint
from ..model.provenance import Layout
from ..model.training_state import without_state
from ..runtime.build import UnbuildableError
from ..runtime.reference import Reference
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
    if checkpoint.provenance.layout is Layout.EXPORT:
        raise KerasFileError(
            "it is no Keras checkpoint, so Keras cannot load it. "
            "`diff(model)` compares its values.",
            file=checkpoint.label,
        )
    known = _packaging(checkpoint, "packaging" if own else "packaging_note")
    changed = judge(checkpoint, model.checkpoint)
    known += [finding for finding in changed if not own or finding.kind != "unchecked"]
    if checkpoint.provenance.layout is Layout.TENSORFLOW:
        found = Finding(
            "packaging", "", "Keras 3 cannot load a TensorFlow checkpoint.", "repair(model)"
        )
        return sort_findings(checkpoint.label, 0, [found], strict)
    if checkpoint.provenance.layout is Layout.FLAT:
        wanted = legacy_loading.flattened(model.checkpoint, checkpoint)[0]
        saved = checkpoint.with_root(without_state(checkpoint.root)) if own else checkpoint
        return compare(saved, wanted, strict=strict, known=known)
    settled, dropped = optimizer_slots.settled(checkpoint, model.checkpoint)
    message = "its slots cannot follow the edited weights, so it will be left out."
    known += [Finding("state_skipped", path, message, "strip_optimizer()") for path in dropped]
    return compare(settled, model.checkpoint, strict=strict, known=known)


def against_config(
    checkpoint: Checkpoint, custom_objects: Mapping[str, Any], *, strict: bool = False
) -> Comparison:
    """Will `load_model` work? Raises if that depends on a class that is not here."""
    try:
        model = references.of_config(checkpoint, custom_objects)
    except UnbuildableError as error:
        upgraded = migrate(checkpoint, custom_objects)
        found = old_files.as_findings(upgraded.changes if upgraded else [])
        if error.cause == "class" and not found:
            raise
        found = found or [Finding("config", "", error.reason)]
        return sort_findings(
            checkpoint.label, 0, _packaging(checkpoint, "packaging") + found, strict
        )
    result = against_model(checkpoint, model, strict=strict, own=True)
    upgraded = migrate(checkpoint, custom_objects) if checkpoint.provenance.is_old else None
    # Keras builds some configs that mean something else now.
    changes = [
        change for change in (upgraded.changes if upgraded else ()) if change.effect != "loud"
    ]
    found = [*result.errors, *result.misplaced, *result.warnings, *old_files.as_findings(changes)]
    return sort_findings(
        checkpoint.label, result["match_count"], list(dict.fromkeys(found)), strict
    )

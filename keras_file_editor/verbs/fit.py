"""Whether a checkpoint fits a model as it is. `compare`, `repair` and `save` all ask that."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ..analysis import legacy_loading
from ..analysis.compare import LOADS_SILENTLY, compare, sort_findings
from ..analysis.findings import Comparison, Finding
from ..analysis.loading import fits
from ..base.errors import KerasFileError
from ..edits import optimizer_slots
from ..model import preset
from ..model.checkpoint import Checkpoint
from ..model.live import live
from ..model.provenance import Layout
from ..model.training_state import without_state
from ..runtime import keras_hub
from ..runtime.reference import Reference
from ..runtime.screening import UnbuildableError
from ..versions.judging import changed_meanings, judge
from ..versions.migrate import migrate
from ..versions.passes import training_differences
from . import references, refusals


def _packaging(checkpoint: Checkpoint, kind: str) -> list[Finding]:
    """A finding of this `kind` for each problem with how the file is wrapped or named."""
    return [
        Finding(kind, "", f"Keras will not open the file as it is: {problem}.")
        for problem in checkpoint.packaging
    ]


def as_loaded(saved: Checkpoint, model: Reference) -> tuple[Checkpoint, Reference]:
    """(the part of the checkpoint that the model loads, the model as that load would leave it)

    Some KerasHub layers load weights of other shapes than their own. The returned model is then a
    copy that has the saved weights for those layers.
    """
    if not model.as_preset:  # Only a KerasHub task loads a preset's head.
        saved = preset.without_head(saved)
    root = model.checkpoint.root
    for path, node in model.checkpoint.root.walk():
        derives_from_built_in = bool(live(node).base)  # Those load only their own shapes.
        if not node.weights or derives_from_built_in:
            continue
        stored = saved.root.get(path)
        if not stored or fits(stored, node):
            continue
        if keras_hub.loads_other_shapes(model.objects.get(path), stored):
            root = root.with_node(path, replace(root[path], weights=stored.weights))
    if root is not model.checkpoint.root:
        model = copy.copy(model)
        model.checkpoint = model.checkpoint.with_root(root)
    return saved, model


def against_model(
    checkpoint: Checkpoint, model: Reference, *, strict: bool = False, own: bool = False
) -> Comparison:
    """Compare the checkpoint, as `save` would write it, with the model.

    With `own`, the model is the file's own, and the question is whether `load_model` works.
    Otherwise it is whether `load_weights` does.
    """
    if checkpoint.provenance.layout is Layout.EXPORT:
        raise KerasFileError(
            "it is no Keras checkpoint, so Keras cannot load it. "
            "`diff(model)` compares its values.",
            file=checkpoint.label,
        )
    checkpoint, model = as_loaded(checkpoint, model)
    # Bad packaging is an error for `load_model`, and otherwise only a note.
    known = _packaging(checkpoint, "packaging" if own else "packaging_note")
    version_changes = judge(checkpoint, model.checkpoint)
    # An "unchecked" finding is a doubt about the user's code, so it is left out with `own`.
    known += [finding for finding in version_changes if not own or finding.kind != "unchecked"]
    if checkpoint.provenance.layout is Layout.TENSORFLOW:
        unloadable = Finding(
            "packaging",
            "",
            "Keras 3 cannot load a TensorFlow checkpoint.",
            "repair()" if own else "repair(model)",
        )
        return sort_findings(checkpoint.label, 0, [unloadable], strict)
    if checkpoint.provenance.layout is Layout.FLAT:
        # Keras loads a legacy file by order, so the model is laid out under the file's keys.
        wanted, _targets = legacy_loading.flattened(model.checkpoint, checkpoint)
        saved = checkpoint.with_root(without_state(checkpoint.root)) if own else checkpoint
        return compare(saved, wanted, strict=strict, known=known)
    # As in a save, optimizer slots follow their weights, and state that cannot is dropped.
    settled, dropped = optimizer_slots.settled(checkpoint, model.checkpoint)
    known += [
        Finding("state_skipped", path, f"`load_into` and `save` will leave this state out: {why}.")
        for path, why in dropped.items()
    ]
    return compare(settled, model.checkpoint, strict=strict, known=known)


def _changed_meanings(
    checkpoint: Checkpoint, custom_objects: Mapping[str, Any], errors: Iterable[Finding]
) -> list[Finding]:
    """Findings for a config that Keras builds, but that means something else now.

    `errors` are those of loading the weights. They show whether Keras would raise anyway.
    """
    if not checkpoint.provenance.is_old:
        return list(changed_meanings(checkpoint, custom_objects))
    all_changes = migrate(checkpoint, custom_objects).changes
    # Keras would misread a "silent" change without an error. A "refused" one has no upgrade.
    changes = [change for change in all_changes if change.effect in ("silent", "refused")]
    keras_loads_it = not checkpoint.provenance.hides_bfloat16 and all(
        error.kind in LOADS_SILENTLY for error in errors
    )
    return refusals.as_findings(changes, keras_loads_it=keras_loads_it)


def against_config(
    checkpoint: Checkpoint, custom_objects: Mapping[str, Any], *, strict: bool = False
) -> Comparison:
    """Will `load_model` work? Raises if that depends on a class that is not here."""
    try:
        model = references.of_config(checkpoint, custom_objects)
    except UnbuildableError as error:
        changes = migrate(checkpoint, custom_objects).changes
        if error.cause == "class" and not changes:  # Only the missing class is in the way.
            raise
        known_changes = [
            change
            for change in changes  # How a layer trains is no reason why it does not load.
            if change.effect != "unknown class" and change.rule != training_differences.PASS.name
        ]
        reasons = refusals.as_findings(known_changes, keras_loads_it=False)
        if not reasons:
            reasons = [Finding("config", "", error.reason)]
        return sort_findings(
            checkpoint.label, 0, _packaging(checkpoint, "packaging") + reasons, strict
        )
    result = against_model(checkpoint, model, strict=strict, own=True)
    changed = _changed_meanings(checkpoint, custom_objects, result.errors)
    findings = dict.fromkeys([*result.errors, *result.misplaced, *result.warnings, *changed])
    return sort_findings(checkpoint.label, result["match_count"], list(findings), strict)

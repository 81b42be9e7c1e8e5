"""Where a file that loads would predict something else than it did for its writer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..analysis.findings import Finding
from ..base.errors import KerasFileError
from ..model.checkpoint import Checkpoint
from ..model.graph import Component
from ..model.live import LiveModel
from ..model.provenance import parse_version
from ..runtime import built_ins
from .interface import Migration
from .migrate import model_of, run
from .pass_order import PASSES, WITHIN_KERAS_3
from .passes import (
    dict_order,
    masks,
    own_functions,
    resizing,
)


def judge(saved: Checkpoint, model: LiveModel) -> list[Finding]:
    """Where old weights would predict differently in the user's model, once for each reason."""
    judges_of_passes = [version_pass.judge for version_pass in PASSES if version_pass.judge]
    by_message: dict[str, Finding] = {}
    for judge_one in (dict_order.find_reordered, *judges_of_passes):
        for finding in judge_one(saved, model):
            by_message.setdefault(finding.message, finding)
    return list(by_message.values())


def changed_meanings(saved: Checkpoint, custom: Mapping[str, Any]) -> list[Finding]:
    """Findings for a file from another Keras 3 release that loads, but predicts differently."""
    if saved.provenance.version in (None, parse_version(built_ins.version())):
        return []
    migration = Migration(model_of(saved), saved.provenance, custom)
    run(WITHIN_KERAS_3, migration)
    findings = [
        Finding("changed_meaning", "", change.message, "repair()", change.layer)
        for change in migration.changes
        # For an activation that the user supplies, that pass only gives advice on loading.
        if change.rule != own_functions.ACTIVATIONS.name or change.effect == "refused"
    ]
    findings += changed_masks(saved, saved.architecture)
    findings += resizing.rounding_warnings(saved)
    return findings


def changed_masks(saved: Checkpoint, model: Component | None) -> list[Finding]:
    """A finding for the first layer that would now get another mask than under the file's writer.

    The list is empty if there is no such layer. `model` is the file's own, or the user's.
    """
    if model is None or saved.provenance.version is None:
        return []
    try:
        difference = masks.first_difference(Migration(model, saved.provenance, {}))
    except KerasFileError:  # A custom layer hides a shape.
        return []
    if difference is None:
        return []
    writer = f"Keras {saved.provenance.stated_version or 2}"
    it_is = "it is" if difference.is_certain else "it may be"
    message = (
        f"{it_is} given another mask than under {writer}, "
        "which changes the predictions for padded inputs."
    )
    # A repair can write masks into the file's own model, but not into the user's code.
    if difference.is_certain and model is saved.architecture:
        return [Finding("changed_meaning", "", message, "repair()", difference.layer.name)]
    fix = "pass that layer its mask as an argument, and check with verify(inputs=..., expected=...)"
    return [Finding("unchecked", "", message, fix, difference.layer.name)]

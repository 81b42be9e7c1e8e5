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
    found: dict[str, Finding] = {}
    for judge_one in (dict_order.find_reordered, *(each.judge for each in PASSES if each.judge)):
        for finding in judge_one(saved, model):
            found.setdefault(finding.message, finding)
    return list(found.values())


def changed_meanings(saved: Checkpoint, custom: Mapping[str, Any]) -> list[Finding]:
    """What the installed Keras would load without a word from another release of Keras 3."""
    if saved.provenance.version in (None, parse_version(built_ins.version())):
        return []
    migration = Migration(model_of(saved), saved.provenance, custom)
    run(WITHIN_KERAS_3, migration)
    return [
        *(
            Finding("changed_meaning", "", change.message, "repair()", change.layer)
            for change in migration.changes
            if change.rule != own_functions.ACTIVATIONS.name or change.effect == "refused"
        ),
        *changed_masks(saved, saved.architecture),
        *resizing.rounding_warnings(saved),
    ]


def changed_masks(saved: Checkpoint, model: Component | None) -> list[Finding]:
    """Whether the installed Keras passes this model's masks on as the file's writer did.

    `model` is the file's own, or the user's.
    """
    if model is None or saved.provenance.version is None:
        return []
    try:
        found = masks.first_difference(Migration(model, saved.provenance, {}))
    except KerasFileError:  # A custom layer hides a shape.
        return []
    if found is None:
        return []
    writer = f"Keras {saved.provenance.stated_version or 2}"
    message = (
        f"{'it is' if found.is_certain else 'it may be'} given another mask than under {writer}, "
        "which changes the predictions for padded inputs."
    )
    if found.is_certain and model is saved.architecture:
        return [Finding("changed_meaning", "", message, "repair()", found.layer.name)]
    fix = "pass that layer its mask as an argument, and check with verify(inputs=..., expected=...)"
    return [Finding("unchecked", "", message, fix, found.layer.name)]

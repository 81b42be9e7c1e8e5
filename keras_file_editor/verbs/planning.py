"""Working out a repair: choosing what describes the file's model, and what every plan then gets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .. import formats
from ..base.errors import KerasFileError, RepairError
from ..edits.fingerprint import Fingerprint
from ..importers.state_dicts.modules import is_state_dict
from ..matching.hints import Hints
from ..matching.planner import Repair
from ..model.checkpoint import Checkpoint
from ..model.provenance import Layout
from ..runtime import original as originals
from ..runtime.reference import Reference
from ..versions.architecture_files import whole_model
from . import (
    from_export,
    from_original,
    from_pytorch,
    from_trace,
    old_files,
    own_proof,
    proofs,
    references,
    refusals,
)
from .by_config import from_config
from .from_trace import MayRun
from .workspace import Workspace, checkpoint_of, is_saved


def _as_one_model(saved: Checkpoint, model: Reference) -> Repair | None:
    """The repair of weights whose own architecture file is the model. None for any others."""
    whole = model.architecture_file and whole_model(saved, model.architecture_file)
    if not whole:
        return None
    try:
        repair = work_out(whole, None, {}, model.custom_objects)
    except RepairError:  # The architecture may have been edited since, so pair layer by layer.
        return None
    repair.plan._fits = Fingerprint.of(saved)  # The plan is applied to the weights alone.
    return repair if repair.keeps_what_predicts else None


def _try_config(
    saved: Checkpoint, custom: Mapping[str, Any], fill: float | None
) -> tuple[Repair | None, RepairError | None]:
    """(the repair by the file's config if there is a sound one, the refusal if there was one)"""
    # A signature that the user has chosen may compute something else than the config describes.
    if not saved.config or saved.export.signature:
        return None, None
    try:
        repair = from_config(saved, None, {}, custom, fill)
    except RepairError as error:
        return None, error
    if repair.objection:
        return None, None
    return repair, None


def _own_repair(
    saved: Checkpoint, custom: Mapping[str, Any], fill: float | None, may_run: MayRun | None
) -> Repair:
    """The repair of a file that has a trace, or an original that can make one.

    The config comes first, because it keeps the most. Its result is run against the trace. Where
    there is no such result, or it differs, the model is rebuilt from the trace.
    """
    by_config, refusal = _try_config(saved, custom, fill)
    can_be_run = own_proof.has_a_trace(saved) or own_proof.is_for_an_original(saved)
    can_be_proved = may_run and can_be_run and _is_as_saved(saved)  # A trace knows of no edits.
    if by_config and not can_be_proved:
        return by_config
    suspect = None  # How the config's model differs from the trace, once that is known.
    try:
        with own_proof.traced_form(saved, may_run.original if may_run else None) as traced:
            if by_config:
                outcome = own_proof.against_trace(by_config, saved, traced, custom)
                if isinstance(outcome, Repair):
                    return outcome
                suspect = outcome
            rebuilt = from_trace.repair_from(
                traced, saved, custom, may_run=may_run is not None, suspect=suspect
            ).repair
            if traced is saved:  # The trace is the file's own, and not one that the original made.
                return rebuilt
            return from_original.for_the_file(rebuilt, saved, traced)
    except originals.OriginalError as error:
        if by_config is None:
            raise
        proof = proofs.not_runnable("the original failed")
        return by_config._replace(
            plan=by_config.plan._with(more_cautions=[error.reason], proof=proof)
        )
    except KerasFileError as error:
        if by_config and (suspect is None or by_config.plan.losses):
            # No run has refuted it, or a loss that the user must allow explains the difference.
            return by_config
        if suspect:
            refusal = RepairError(
                f"its config does not describe what it computes. When it is run against "
                f"{own_proof.name_of_other_side(saved)}, {suspect.description}. Put a Keras 3 "
                "layer in that one's place with `replace_layer` (`--replace-layer`)."
            )
        raise refusals.not_rebuilt(saved, error, refusal, has_run=may_run is not None) from None


def _is_as_saved(saved: Checkpoint) -> bool:
    """Whether neither the config nor the weights have been edited."""
    return saved.config_source == "file" and saved.root is saved.baseline


def _for_model(
    saved: Checkpoint,
    model: Reference,
    hints: Hints,
    custom: Mapping[str, Any],
    fill: float | None,
    may_run: MayRun | None,
) -> Repair:
    """The repair for the user's model, by the route that suits the kind of file."""
    if saved.provenance.layout is Layout.EXPORT and saved.export.trace:
        return from_export.repair_for(saved, model, hints, custom, fill, may_run=bool(may_run))
    if saved.provenance.layout is Layout.EXPORT and is_state_dict(saved):
        trusts_order = not may_run or may_run.trusts_order
        return from_pytorch.repair_for(saved, model, hints, fill, trusts_order)
    as_one_model = None if hints else _as_one_model(saved, model)
    repair = as_one_model or from_config(saved, model, hints, custom, fill)
    if not own_proof.has_a_trace(saved) or saved.config or not _drops_weights(repair):
        return repair
    # A module may hold its variables in a plain list. Only its graph then says what each is.
    try:
        by_graph = from_export.repair_for(saved, model, hints, custom, fill, may_run=bool(may_run))
    except KerasFileError:
        if repair.objection:
            raise
        return repair
    return by_graph if repair.objection or not by_graph.plan.losses else repair


def _drops_weights(repair: Repair) -> bool:
    return bool(repair.objection) or "drop" in repair.plan.losses


def work_out(
    saved: Checkpoint,
    model: Reference | None,
    hints: Hints,
    custom_objects: Mapping[str, Any],
    fill: float | None = None,
    may_run: MayRun | None = None,
) -> Repair:
    """The best repair for the model, or without one, for the installed Keras."""
    has_original = may_run and may_run.original and _is_as_saved(saved)
    if model:
        repair = _for_model(saved, model, hints, custom_objects, fill, may_run)
    elif not hints and (own_proof.has_a_trace(saved) or has_original):
        repair = _own_repair(saved, custom_objects, fill, may_run)
    else:
        repair = from_config(saved, None, hints, custom_objects, fill)
    plan = repair.plan
    if model:
        plan = plan._with(more_notes=[note for note in model.notes if note not in plan.notes])
    if not plan._proof.sentence:  # The route has not given it a proof.
        has_rules, is_exact = saved.config is not None, not plan.losses
        plan = plan._with(proof=proofs.without_a_run(saved, has_rules=has_rules, is_exact=is_exact))
    return repair._replace(plan=plan)


def upgraded(
    saved: Checkpoint, custom_objects: Mapping[str, Any], may_run: MayRun | None = None
) -> Checkpoint:
    """An old file as the installed Keras would save it, and any other as it is."""
    if not saved.provenance.is_read_only and not old_files.needs_upgrade(saved, custom_objects):
        return saved
    return work_out(saved, None, {}, custom_objects, may_run=may_run).plan._applied_to(saved)


def saved_reference(given: Any, custom_objects: Mapping[str, Any]) -> Reference:
    """The model of another file or editor, with that one's values."""
    other = checkpoint_of(given, as_model=True)
    if not formats.named(other.format).holds_weights:  # An architecture, such as `model.json`.
        migration, model, _ = old_files.migrated_model(other, custom_objects, allocate=True)
        model.architecture_file, model.notes = other, migration.left_out
    else:
        model = references.of_file(upgraded(other, custom_objects), custom_objects)
    model.source = other.label
    return model


def reference_for(given: Any, workspace: Workspace) -> Reference:
    if isinstance(given, Reference):
        return given
    if is_saved(given):
        return saved_reference(given, workspace.custom_objects)
    return Reference.of_model(given, workspace.custom_objects, workspace.view)

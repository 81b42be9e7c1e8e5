"""Working out a repair. Every repair takes one route, with a model or without:

1. Read the file into a graph whose layers own their weights.
2. Upgrade that for the installed Keras, unless it is current.
3. Pair its layers with the model's. Without a model, that is the one which the config builds.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from .. import formats
from ..base.errors import KerasFileError, RepairError
from ..edits.fingerprint import Fingerprint
from ..edits.plan import Plan
from ..edits.steps import Step
from ..matching import choice, planner
from ..matching.hints import Hints, expand, with_paths
from ..matching.pairing import Match, Pairing
from ..matching.parts import SublayerOrder
from ..matching.planner import Repair
from ..matching.stored_names import pair_by_stored_names
from ..model import preset
from ..model.checkpoint import Checkpoint
from ..model.provenance import Layout
from ..model.training_state import weight_places
from ..runtime import original as originals
from ..runtime.reference import Reference
from ..versions import weight_rules
from ..versions.architecture_files import whole_model
from ..versions.migrate import changed_masks, judge, migrate
from ..versions.passes import dict_order, resizing, training_branches
from ..versions.upgrade import Upgrade, upgrade
from . import (
    fit,
    from_export,
    from_original,
    from_pytorch,
    from_trace,
    old_files,
    own_proof,
    proofs,
    references,
)
from .from_trace import MayRun
from .training_check import notes_on_frozen_layers
from .workspace import Workspace, checkpoint_of, is_saved


class _Request(NamedTuple):
    """`is_own` says that the model was built from the file's config, and not given by the user."""

    model: Reference
    hints: Hints
    fill: float | None
    is_own: bool


def _for_current_file(saved: Checkpoint, request: _Request) -> Repair:
    pairing = choice.pairing_with(saved, request.model)
    pairing.fill = request.fill
    matches = choice.choose(pairing, request.hints)
    return planner.plan_for(pairing, matches, request.model, request.hints, is_own=request.is_own)


def _pair_upgraded_file(
    saved: Checkpoint, first: Upgrade, request: _Request
) -> tuple[Pairing, list[Match], Hints]:
    """(the pairing, its matches, the hints under the upgraded file's paths)"""
    writer, upgraded, model = saved.provenance, first.edit.apply(saved), request.model
    is_flat = writer.layout is Layout.FLAT
    # Users never see the upgraded tree, so hints and steps use the paths that the file has.
    stored = first.stored_paths(is_flat)
    upgraded_paths = {old: new for new, old in stored.items()}
    hints: Hints = {
        with_paths(path, upgraded_paths): target for path, target in request.hints.items()
    }
    if request.is_own:
        hints = {**old_files.same_names(upgraded, model.checkpoint), **hints}
    elif is_flat and fit.against_model(saved, model).ok:
        upgraded = old_files.without_lost_names(upgraded, model.checkpoint)
    sublayer_order: SublayerOrder = None
    if first.is_by_order:
        sublayer_order = "key" if writer.is_before(3) else "insertion"
    pairing = choice.pairing_with(upgraded, model, sublayer_order)
    pairing.stored_paths, pairing.fill = stored, request.fill
    if first.is_by_order:
        scopes = first.stored_scopes(saved)
        pairing.by_stored_names = pair_by_stored_names(scopes, upgraded.root, model.checkpoint.root)
    is_as_keras_loads_it = request.is_own and not request.hints and not first.is_by_order
    if is_as_keras_loads_it and choice.fits_in_place(pairing, hints):
        return pairing, choice.in_place(upgraded, model.checkpoint), hints
    if first.is_by_order or writer.layout is Layout.TENSORFLOW:
        # Keras 3 finds a layer's weights by a path such as `layers/dense_1`. This file has no such
        # paths, so we need not consider where `load_weights` would put each weight.
        return pairing, pairing.matches(hints), hints
    return pairing, choice.choose(pairing, hints), hints


def _drops_a_training_branch(step: Step) -> bool:
    return step.action == "drop" and training_branches.UNUSED in (step.source or "").split("/")


def _for_upgraded_file(saved: Checkpoint, first: Upgrade, request: _Request) -> Repair:
    """One plan with both edits: the upgrade, and then the move into the model."""
    writer, model, is_own = saved.provenance, request.model, request.is_own
    pairing, matches, hints = _pair_upgraded_file(saved, first, request)
    sources = {match.target: match.source for match in matches if match.keys}
    rewrites, rewrite_steps = weight_rules.for_model(
        pairing.saved, writer, model.checkpoint, sources, is_own=is_own
    )
    second = planner.plan_for(
        pairing, matches, model, hints, is_own=is_own, is_upgraded=True, rewrites=rewrites
    )

    steps = [*first.steps, *rewrite_steps]
    for step in second.plan.steps:
        shown = pairing.stored_paths.get(step.source or "", step.source)
        if _drops_a_training_branch(step):
            reason = "no output depends on it; only `add_loss` or `add_metric` used it"
            steps.append(msgspec.structs.replace(step, source=shown, reason=reason))
        elif not (is_own and step.action == "move"):
            steps.append(msgspec.structs.replace(step, source=shown))
    steps += [Step("repackage", None, None, problem) for problem in saved.packaging]
    plan = Plan(
        Fingerprint.of(saved),
        [first.edit, *second.plan._edits],
        steps,
        second.plan._parameters,
        [*first.notes, *second.plan.notes],
    )
    causes = second.causes
    if writer.is_old or is_own:
        name = f"Keras {writer.stated_version}" if writer.stated_version else "an older Keras"
        causes = [f"the file is in the form that {name} wrote", *(causes if plan.losses else ())]
    lossy = (step for step in second.plan.steps if step.loss)
    keeps_all_it_needs = all(map(_drops_a_training_branch, lossy))
    return second._replace(plan=plan, causes=causes, keeps_what_predicts=keeps_all_it_needs)


def _objection(saved: Checkpoint, found: Repair, is_own: bool) -> str | None:
    """Why nobody should be advised to accept the plan's losses, if there is a reason."""
    plan = found.plan
    if found.keeps_what_predicts:
        return None
    layers = saved.architecture.walk() if saved.architecture else ()
    is_edited = any(layer.is_replaced for layer in layers) or saved.config_source == "user"
    if plan.dropped and not plan.kept and not (is_own and is_edited):
        return "it would keep none of the file's weights. Check that this is the right model."
    is_edited = is_edited or weight_places(saved.root) != weight_places(saved.baseline)
    if is_own and saved.provenance.is_old and not is_edited and "drop" in plan.losses:
        return (
            "the model that was rebuilt from its config has no place for some of its weights, "
            "which is a gap in keras-file-editor. Give a model from your own code."
        )
    return None


def _as_one_model(saved: Checkpoint, model: Reference) -> Repair | None:
    """The repair of weights whose own architecture file is the model. None for any others."""
    whole = model.architecture_file and whole_model(saved, model.architecture_file)
    if not whole:
        return None
    try:
        found = work_out(whole, None, {}, model.custom_objects)
    except RepairError:  # The architecture may have been edited since, so pair layer by layer.
        return None
    found.plan._fits = Fingerprint.of(saved)
    return found if found.keeps_what_predicts else None


def _with_warnings(
    found: Repair, saved: Checkpoint, request: _Request, is_upgraded: bool
) -> Repair:
    """Add what the releases of Keras differ in, where the plan cannot make up for it."""
    model = request.model
    if request.is_own:
        unsure = [] if is_upgraded else changed_masks(saved, saved.architecture)
    else:
        unsure = judge(saved, model.checkpoint)
        unsure += changed_masks(saved, model.architecture) if model.has_masks else []
    unsure += resizing.rounding_warnings(saved)
    warnings = [*found.warnings, *(each for each in unsure if each.kind == "unchecked")]
    notes = [
        *model.notes,
        *(notes_on_frozen_layers(model.model) if request.is_own and is_upgraded else ()),
    ]
    plan = found.plan._with(more_notes=notes, more_cautions=map(str, warnings))
    return found._replace(plan=plan, warnings=warnings)


def _own_repair(
    saved: Checkpoint, custom: Mapping[str, Any], fill: float | None, may_run: MayRun | None
) -> Repair:
    """The repair of a file that has a trace, or an original that can make one.

    The config comes first, because it keeps the most. Its result is run against the trace. Where
    there is no such result, or it differs, the model is rebuilt from the trace.
    """
    original = may_run.original if may_run else None
    by_config, refusal = None, None
    if saved.config and not saved.export.signature:
        try:
            by_config = from_config(saved, None, {}, custom, fill)
        except RepairError as error:
            refusal = error
    if by_config and by_config.objection:
        by_config = None
    can_be_run = own_proof.has_a_trace(saved) or own_proof.is_for_an_original(saved)
    if by_config and not (may_run and can_be_run and _is_as_saved(saved)):
        return by_config
    suspect = None
    try:
        with own_proof.traced_form(saved, original) as traced:
            outcome = by_config and own_proof.against_trace(by_config, saved, traced, custom)
            if isinstance(outcome, Repair):
                return outcome
            suspect = outcome
            found = from_trace.repair_from(
                traced, saved, custom, may_run=may_run is not None, suspect=suspect
            ).repair
            return found if traced is saved else from_original.for_the_file(found, saved, traced)
    except originals.OriginalError as error:
        if by_config is None:
            raise
        proof = proofs.not_runnable("the original failed")
        return by_config._replace(
            plan=by_config.plan._with(more_cautions=[error.reason], proof=proof)
        )
    except KerasFileError as error:
        if by_config and (suspect is None or by_config.plan.losses):
            return by_config  # A loss that the user must allow explains a difference.
        if suspect:
            refusal = RepairError(
                f"its config does not describe what it computes. When it is run against "
                f"{own_proof.name_of_other_side(saved)}, {suspect.description}. Put a Keras 3 "
                "layer in that one's place with `replace_layer` (`--replace-layer`)."
            )
        raise old_files.not_rebuilt(saved, error, refusal, has_run=may_run is not None) from None


def _is_as_saved(saved: Checkpoint) -> bool:
    return saved.config_source == "file" and saved.root is saved.baseline


def work_out(
    saved: Checkpoint,
    model: Reference | None,
    hints: Hints,
    custom_objects: Mapping[str, Any],
    fill: float | None = None,
    may_run: MayRun | None = None,
) -> Repair:
    """The best repair for the model, or without one, for the installed Keras."""
    has_trace = own_proof.has_a_trace(saved)
    has_original = may_run and may_run.original and _is_as_saved(saved)
    if model and from_pytorch.applies(saved, hints):
        found = from_pytorch.repair_for(
            saved, model, hints, fill, not may_run or may_run.trusts_order
        )
    elif model and has_trace and saved.provenance.layout is Layout.EXPORT and not hints:
        found = from_export.repair_for(saved, model, custom_objects, may_run=may_run is not None)
    elif model is None and not hints and (has_trace or has_original):
        found = _own_repair(saved, custom_objects, fill, may_run)
    else:
        found = from_config(saved, model, hints, custom_objects, fill)
    if found.plan._proof.sentence:
        return found
    proof = proofs.without_a_run(saved, has_rules=saved.config is not None)
    return found._replace(plan=found.plan._with(proof=proof))


def from_config(
    saved: Checkpoint,
    model: Reference | None,
    hints: Hints,
    custom_objects: Mapping[str, Any],
    fill: float | None,
) -> Repair:
    is_mapped_export = saved.provenance.layout is Layout.EXPORT and model and hints
    if saved.provenance.layout is not Layout.TENSORFLOW and not is_mapped_export:
        saved.require_writable()
    if model and not hints and (as_one := _as_one_model(saved, model)):
        return as_one
    is_own, first = model is None, None
    if model is None:
        first, model = old_files.own_model(saved, custom_objects)
    elif old_files.needs_upgrade(saved, custom_objects):
        first = upgrade(saved, migrate(saved, custom_objects, wanted=model.checkpoint))
    may_be_reordered = not hints and saved.provenance.layout is not Layout.FLAT
    if may_be_reordered and (reordered := dict_order.find_reordered(saved, model.checkpoint)):
        raise RepairError(f"{reordered[0]}, or pair its layers with `hints`.", file=saved.label)

    part, model = fit.as_loaded(saved, model)
    request = _Request(model, expand(hints, part, model.checkpoint), fill, is_own)
    if first:
        found = _for_upgraded_file(part, first, request)
    else:
        found = _for_current_file(references.with_training_order(part, custom_objects), request)
    if preset.is_adapter(saved) and found.plan.steps:
        raise RepairError(
            "an adapter knows its layers only by number, so it fits only the backbone, the rank "
            "and the target layers that it was made with.",
            file=saved.label,
        )
    found = _with_warnings(found, saved, request, is_upgraded=first is not None)
    return found._replace(objection=_objection(saved, found, is_own))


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
    if not formats.named(other.format).holds_weights:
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

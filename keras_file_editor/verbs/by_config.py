"""The repair of a file by its config, with a model or without:

1. Read the file into a graph whose layers own their weights.
2. Upgrade that for the installed Keras, unless it is current.
3. Pair its layers with the model's. Without a model, that is the one which the config builds.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from ..base.errors import RepairError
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
from ..runtime.reference import Reference
from ..versions import weight_rules
from ..versions.judging import changed_masks, judge
from ..versions.migrate import migrate
from ..versions.passes import dict_order, resizing, training_branches
from ..versions.upgrade import Upgrade, upgrade
from . import (
    fit,
    layer_names,
    old_files,
    references,
)
from .training_check import notes_on_frozen_layers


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
        hints = {**layer_names.same_names(upgraded, model.checkpoint), **hints}
    elif is_flat and fit.against_model(saved, model).ok:
        upgraded = layer_names.without_lost_names(upgraded, model.checkpoint)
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
    notes = list(model.notes) if request.is_own else []
    notes += notes_on_frozen_layers(model.model) if request.is_own and is_upgraded else ()
    plan = found.plan._with(more_notes=notes, more_cautions=map(str, warnings))
    return found._replace(plan=plan, warnings=warnings)


def from_config(
    saved: Checkpoint,
    model: Reference | None,
    hints: Hints,
    custom_objects: Mapping[str, Any],
    fill: float | None,
) -> Repair:
    if saved.provenance.layout is Layout.EXPORT and not (model and hints):
        saved.require_writable()  # Only hints say where the tensors of a plain list belong.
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

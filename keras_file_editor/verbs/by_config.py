"""The repair of a file by its config, with a model or without:

1. Read the file into a graph whose layers own their weights.
2. Upgrade that for the installed Keras, unless it is current.
3. Pair its layers with the model's. Without a model, that is the one which the config builds.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from ..base import text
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
    """What a repair is asked for.

    Attributes:
        is_own: Whether the model was built from the file's config, and not given by the user.
    """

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
    saved: Checkpoint, file_upgrade: Upgrade, request: _Request
) -> tuple[Pairing, list[Match], Hints]:
    """Upgrade the file, and pair its layers with the model's.

    Returns the pairing, its matches, and the hints under the upgraded file's paths.
    """
    writer, upgraded, model = saved.provenance, file_upgrade.edit.apply(saved), request.model
    is_flat = writer.layout is Layout.FLAT
    # Users never see the upgraded tree, so hints and steps use the paths that the file has.
    stored_paths = file_upgrade.stored_paths(is_flat)
    upgraded_paths = {old: new for new, old in stored_paths.items()}
    hints: Hints = {
        with_paths(path, upgraded_paths): target for path, target in request.hints.items()
    }
    if request.is_own:  # The model has the file's names, so those pair its layers.
        hints = {**layer_names.same_names(upgraded, model.checkpoint), **hints}
    elif is_flat and fit.against_model(saved, model).ok:  # It loads by order, whatever its names.
        upgraded = layer_names.without_lost_names(upgraded, model.checkpoint)
    sublayer_order: SublayerOrder = None
    if file_upgrade.is_by_order:
        # Keras 2 stored the layers of a dict sorted by key, and Keras 3 as they were inserted.
        sublayer_order = "key" if writer.is_before(3) else "insertion"
    pairing = choice.pairing_with(upgraded, model, sublayer_order)
    pairing.stored_paths, pairing.fill = stored_paths, request.fill
    if file_upgrade.is_by_order:
        scopes = file_upgrade.stored_scopes(saved)
        pairing.by_stored_names = pair_by_stored_names(scopes, upgraded.root, model.checkpoint.root)
    # For the file's own model, each layer should already be at the path where Keras looks for it.
    may_stay_in_place = request.is_own and not request.hints and not file_upgrade.is_by_order
    if may_stay_in_place and choice.fits_in_place(pairing, hints):
        return pairing, choice.in_place(upgraded, model.checkpoint), hints
    if file_upgrade.is_by_order or writer.layout is Layout.TENSORFLOW:
        # Keras 3 finds a layer's weights by a path such as `layers/dense_1`. This file has no such
        # paths, so we need not consider where `load_weights` would put each weight.
        return pairing, pairing.matches(hints), hints
    return pairing, choice.choose(pairing, hints), hints


def _drops_a_training_branch(step: Step) -> bool:
    """Whether the step drops a layer that only `add_loss` or `add_metric` used.

    The upgrade has put such layers under the key `UNUSED`.
    """
    return step.action == "drop" and training_branches.UNUSED in (step.source or "").split("/")


def _for_upgraded_file(saved: Checkpoint, file_upgrade: Upgrade, request: _Request) -> Repair:
    """One plan with both edits: the upgrade, and then the move into the model."""
    writer, model, is_own = saved.provenance, request.model, request.is_own
    pairing, matches, hints = _pair_upgraded_file(saved, file_upgrade, request)
    # {model path: saved path} for the layers with weights. `keys` lists a match's paired weights.
    sources = {match.target: match.source for match in matches if match.keys}
    rewrites, rewrite_steps = weight_rules.for_model(
        pairing.saved, writer, model.checkpoint, sources, is_own=is_own
    )
    into_model = planner.plan_for(
        pairing, matches, model, hints, is_own=is_own, is_upgraded=True, rewrites=rewrites
    )

    steps = [*file_upgrade.steps, *rewrite_steps]
    for step in into_model.plan.steps:
        shown = pairing.stored_paths.get(step.source or "", step.source)  # The file's own path.
        if _drops_a_training_branch(step):
            reason = "no output depends on it; only `add_loss` or `add_metric` used it"
            steps.append(msgspec.structs.replace(step, source=shown, reason=reason))
        elif not (is_own and step.action == "move"):  # Such a move is only part of the upgrade.
            steps.append(msgspec.structs.replace(step, source=shown))
    steps += [Step("repackage", None, None, problem) for problem in saved.packaging]
    plan = Plan(
        Fingerprint.of(saved),
        [file_upgrade.edit, *into_model.plan._edits],
        steps,
        into_model.plan._parameters,
        [*file_upgrade.notes, *into_model.plan.notes],
    )
    causes = into_model.causes
    if writer.is_old or is_own:
        name = f"Keras {writer.stated_version}" if writer.stated_version else "an older Keras"
        causes = [f"the file is in the form that {name} wrote"]
        layers = saved.architecture.walk() if saved.architecture else ()
        lambdas = [layer.name for layer in layers if layer.class_name == "Lambda"]
        if lambdas and not writer.is_old:  # Then its age is not why it needed the upgrade.
            causes = [f"Keras's safe mode refuses the Lambda layer {text.quoted(lambdas)}"]
        if plan.losses:
            causes += into_model.causes
    lossy = (step for step in into_model.plan.steps if step.loss)
    keeps_all_it_needs = all(map(_drops_a_training_branch, lossy))
    return into_model._replace(plan=plan, causes=causes, keeps_what_predicts=keeps_all_it_needs)


def _objection(saved: Checkpoint, repair: Repair, is_own: bool) -> str | None:
    """Why nobody should be advised to accept the plan's losses, if there is a reason."""
    plan = repair.plan
    if repair.keeps_what_predicts:
        return None
    layers = saved.architecture.walk() if saved.architecture else ()
    has_edited_config = any(layer.is_replaced for layer in layers) or saved.config_source == "user"
    keeps_nothing = plan.dropped and not plan.kept
    user_changed_own_model = is_own and has_edited_config  # Then it is not the wrong model.
    if keeps_nothing and not user_changed_own_model:
        return "it would keep none of the file's weights. Check that this is the right model."
    is_edited = has_edited_config or weight_places(saved.root) != weight_places(saved.baseline)
    if is_own and saved.provenance.is_old and not is_edited and "drop" in plan.losses:
        return (
            "the model that was rebuilt from its config has no place for some of its weights, "
            "which is a gap in keras-file-editor. Give a model from your own code."
        )
    return None


def _with_warnings(
    repair: Repair, saved: Checkpoint, request: _Request, is_upgraded: bool
) -> Repair:
    """Add what the releases of Keras differ in, where the plan cannot make up for it."""
    model = request.model
    findings = []
    if not request.is_own:
        findings += judge(saved, model.checkpoint)
        if model.has_masks:
            findings += changed_masks(saved, model.architecture)
    elif not is_upgraded:  # An upgrade has dealt with the masks already.
        findings += changed_masks(saved, saved.architecture)
    findings += resizing.rounding_warnings(saved)
    doubts = [finding for finding in findings if finding.kind == "unchecked"]
    warnings = [*repair.warnings, *doubts]
    notes: list[str] = []
    if request.is_own:
        notes += model.notes
        if is_upgraded:
            notes += notes_on_frozen_layers(model.model)
    plan = repair.plan._with(more_notes=notes, more_cautions=map(str, warnings))
    return repair._replace(plan=plan, warnings=warnings)


def from_config(
    saved: Checkpoint,
    model: Reference | None,
    hints: Hints,
    custom_objects: Mapping[str, Any],
    fill: float | None,
) -> Repair:
    """The repair for `model`, or if that is None, for the model that the file's config builds."""
    if saved.provenance.layout is Layout.EXPORT and not (model and hints):
        # This raises. Only hints say where the tensors of a plain list belong.
        saved.require_writable()
    is_own, file_upgrade = model is None, None
    if model is None:
        file_upgrade, model = old_files.own_model(saved, custom_objects)
    elif old_files.needs_upgrade(saved, custom_objects):
        file_upgrade = upgrade(saved, migrate(saved, custom_objects, wanted=model.checkpoint))
    # Keras 2 and 3 order a dict of layers differently. For a legacy file, the pairing handles that.
    may_be_reordered = not hints and saved.provenance.layout is not Layout.FLAT
    if may_be_reordered and (reordered := dict_order.find_reordered(saved, model.checkpoint)):
        raise RepairError(f"{reordered[0]}, or pair its layers with `hints`.", file=saved.label)

    loaded_part, model = fit.as_loaded(saved, model)
    request = _Request(model, expand(hints, loaded_part, model.checkpoint), fill, is_own)
    if file_upgrade:
        repair = _for_upgraded_file(loaded_part, file_upgrade, request)
    else:
        repair = _for_current_file(
            references.with_training_order(loaded_part, custom_objects), request
        )
    if preset.is_adapter(saved) and repair.plan.steps:
        raise RepairError(
            "an adapter knows its layers only by number, so it fits only the backbone, the rank "
            "and the target layers that it was made with.",
            file=saved.label,
        )
    repair = _with_warnings(repair, saved, request, is_upgraded=file_upgrade is not None)
    return repair._replace(objection=_objection(saved, repair, is_own))

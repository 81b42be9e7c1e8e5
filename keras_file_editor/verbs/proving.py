"""Proving a repair that is more than the file's own model, or for which there is a recording.

What the user asked for is no difference. So where the result itself does not give the other side's
outputs, the file's own model is run, and the plan says which of the user's changes came after it.

Throughout, `user_model` is the model that the repair is for, or None for the file's own.
"""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

from ..analysis.setting_differences import YOUR_OWN
from ..analysis.verification import Verification
from ..base.errors import KerasFileError, RepairError
from ..edits.plan import Plan
from ..edits.steps import Proof
from ..importers.graphs.samples import Samples
from ..importers.state_dicts.modules import is_state_dict
from ..matching.planner import Repair
from ..model.checkpoint import Checkpoint
from ..model.provenance import Layout
from . import by_config, own_proof, planning, proofs, verify
from .from_trace import MayRun, Suspect
from .trace_check import Check
from .workspace import Workspace


class Recorded(NamedTuple):
    """Real inputs, as `verify` takes them. Without `expected`, the graph or the original runs."""

    inputs: Any
    expected: Any


class MissedRecordingError(RepairError):
    """The repair does not give the recorded outputs."""


def _side_of_result(plan: Plan, workspace: Workspace, user_model: Any) -> verify.Side:
    """What the plan makes of the view, as a side that `verify` can run."""
    return verify.side_of(plan._applied_to(workspace.view), [user_model], workspace)


def _changes(plan: Plan, workspace: Workspace, user_model: Any) -> list[str]:
    """What the user has asked for beyond the file's own model."""
    asked = {
        "your edits": workspace.view is not workspace.opened,
        "the move into your model": user_model is not None,
        f"the allowed {' and '.join(plan.losses)}": bool(plan.losses),
    }
    return [change for change, was_asked in asked.items() if was_asked]


def _own_repair_by_config(opened: Checkpoint, workspace: Workspace) -> Repair | None:
    """The repair of the unedited file by its own config, or None if there is no sound one."""
    try:
        repair = by_config.from_config(opened, None, {}, workspace.custom_objects, None)
    except RepairError:
        return None
    return None if repair.objection else repair


def _proved(plan: Plan, proof: Proof) -> Plan:
    """The plan with this proof, less its warnings on the user's own functions, which have run."""
    return plan._without_cautions(containing=f" and {YOUR_OWN} ")._with(proof=proof)


def _against_trace(plan: Plan, workspace: Workspace, user_model: Any, traced: Checkpoint) -> Plan:
    """Run the plan's result against the trace, and return the plan with a proof or a caution.

    If the two differ, the file's own model is run as well. If that agrees with the trace, the
    user's changes explain the difference. If it does not, the config is wrong, and this may raise.
    """
    assert traced.export.trace
    opened, trace = workspace.opened, traced.export.trace()
    other_side = own_proof.name_of_other_side(opened)
    with _side_of_result(plan, workspace, user_model)() as model:
        samples = Samples(trace)
        if user_model is not None:
            samples.add_those_for(model.model)
        check = Check(model, trace, samples)
        difference = check.first_difference()
    if difference is None:
        return _proved(plan, proofs.of_a_run(other_side, check.sample_count, None))
    own_repair = _own_repair_by_config(opened, workspace)
    outcome = own_repair and own_proof.against_trace(
        own_repair, opened, traced, workspace.custom_objects
    )
    if isinstance(outcome, Repair) and outcome.plan.proof == "run":
        changes = _changes(plan, workspace, user_model) or ["your hints"]
        return plan._with(proof=proofs.before(changes, outcome.plan._proof))
    layers = workspace.view.architecture.walk() if workspace.view.architecture else ()
    # The user's own layers may be just what mends a wrong config, so with those we do not raise.
    has_users_layers = user_model is not None or any(layer.is_replaced for layer in layers)
    if isinstance(outcome, Suspect) and not has_users_layers:
        raise RepairError(
            f"its config does not describe what it computes: run against {other_side}, "
            f"{outcome.description}. Call `repair` first, which rebuilds it, and edit the result."
        )
    # `trace.layers` is Keras's record of the model. Without it, nothing says which of several
    # inputs or outputs is which. That could explain the difference, and so could an allowed loss.
    is_in_order = trace.layers or len(trace.input_ops) == len(trace.output_ports) == 1
    if difference.has_run and is_in_order and not plan.losses:
        caution = f"Run against {other_side}, {difference.description}."
        return plan._with(more_cautions=[caution], proof=proofs.despite_a_run(plan.proof))
    return plan


def with_a_trace(plan: Plan, workspace: Workspace, user_model: Any, has_hints: bool) -> Plan:
    """The plan with its proof, if the file as it was opened has a trace or an original."""
    opened = workspace.opened
    is_own_model = user_model is None and not has_hints and workspace.view is opened
    was_repaired = any(state in workspace.repair_calls for state in workspace.session.states)
    if plan.proof == "run" or is_own_model or was_repaired:  # `planning` has run what it could.
        return plan
    # An export's graph does not count here, because `planning` has run that.
    has_graph = own_proof.has_a_trace(opened) and opened.provenance.layout is Layout.TENSORFLOW
    original_can_trace_it = workspace.original and own_proof.is_for_an_original(opened)
    if not has_graph and not original_can_trace_it:
        return plan
    try:
        with own_proof.traced_form(opened, workspace.original) as traced:
            return _against_trace(plan, workspace, user_model, traced)
    except RepairError:
        raise
    except KerasFileError as error:
        first_line = error.reason.partition("\n")[0]
        proof = proofs.not_runnable(first_line)
        # A plan with the proof "none" must not come to claim that rules stand behind it.
        return plan._with(proof=proof) if plan.proof == "rules" else plan


def run_on(recorded: Recorded, plan: Plan, workspace: Workspace, user_model: Any) -> Verification:
    """Run the plan's result on the recorded inputs, and compare it with the other side."""
    side = _side_of_result(plan, workspace, user_model)
    return verify.verify(workspace, None, *recorded, our_side=side)


def _own_model_on(recorded: Recorded, workspace: Workspace) -> Verification | None:
    """Run the unedited file's own model on the recording. None if it has none that can be run."""
    opened = workspace.opened
    if opened.config is None and not opened.export.trace:
        return None
    with contextlib.suppress(KerasFileError):
        upgraded = planning.upgraded(opened, workspace.custom_objects, MayRun(workspace.original))
        side = verify.side_of(upgraded, [], workspace)
        return verify.verify(workspace, None, *recorded, our_side=side)
    return None


def require_another_side(recorded: Recorded, workspace: Workspace) -> None:
    """Raise unless there are inputs, and outputs, a graph or an original to compare with."""
    if recorded.inputs is None:
        raise KerasFileError("`expected` needs the `inputs` that it was recorded for.")
    has_real_side = workspace.opened.export.trace or workspace.original
    if recorded.expected is None and not has_real_side:
        raise KerasFileError(
            "`inputs` needs `expected`, because the file has no graph and no original to run."
        )


def _judged_by(result: Verification, plan: Plan, changes: list[str]) -> Plan:
    """The plan with a proof or a note from `result`, a run made before `changes`. Raises if the
    run refutes the plan.
    """
    if result.ok:
        proof = proofs.before(changes, proofs.of_a_recording(result.max_difference))
        return plan._with(proof=proof)
    if result.undecided:
        return plan._with(more_notes=[f"The recording proves nothing: {result.undecided}"])
    lines = ["the repair does not give the recorded outputs.", str(result), *plan._cautions]
    raise MissedRecordingError("\n".join(lines))


def with_a_recording(plan: Plan, workspace: Workspace, user_model: Any, recorded: Recorded) -> Plan:
    """The plan with its proof. Raises if the recording refutes it.

    If the result fails or gives other outputs, and the user has asked for changes, the file's own
    model is judged in its place.
    """
    changes, view = _changes(plan, workspace, user_model), workspace.view
    try:
        result = run_on(recorded, plan, workspace, user_model)
    except KerasFileError:
        # An edit or a resize may have given the model other inputs than the recorded ones.
        own_result = _own_model_on(recorded, workspace) if changes else None
        if own_result is None:
            raise
    else:
        if result.ok:
            if view.provenance.layout is Layout.EXPORT and is_state_dict(view):
                plan = plan._without_cautions()  # They guess at settings, which the run has tried.
            return _proved(plan, proofs.of_a_recording(result.max_difference))
        own_result = _own_model_on(recorded, workspace) if changes else None
    if own_result is not None:
        return _judged_by(own_result, plan, changes)
    is_edited = view is not workspace.opened
    if plan.losses or is_edited:
        note = "The recording proves nothing here, because your changes alter the outputs."
        return plan._with(more_notes=[note])
    return _judged_by(result, plan, changes)

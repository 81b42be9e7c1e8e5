"""`plan_repair`, `repair` and `apply`."""

from __future__ import annotations

import contextlib
import gc
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..base import collector, names
from ..base.advice import Advice
from ..base.errors import KerasFileError, RepairError, about_file, warn
from ..edits import replay
from ..edits.backbone_only import on_backbone
from ..edits.config_edits import RenameLayer
from ..edits.plan import Plan, as_caution
from ..edits.steps import LOSSES, Proof, allow_argument
from ..importers.state_dicts.modules import is_state_dict
from ..matching.hints import Hints, as_argument
from ..matching.pairing import TieError
from ..matching.planner import Repair
from ..model import preset
from . import load_check, planning, proving
from .from_trace import MayRun
from .proving import Recorded
from .workspace import Workspace

_MOST_ANSWERS_TRIED = 128
_MOST_PARAMETERS_LEFT_IN_MEMORY = 1_000_000


def apply(plan: Plan, workspace: Workspace, *, is_made_for_it: bool = False) -> None:
    """Record the plan's edits in the workspace, and warn of its cautions.

    The plan is first checked against the view, unless it was just made for that view.
    """
    session = workspace.session
    view, edits = session.view, plan._edits
    # The file is a KerasHub task, and the plan was made for a backbone alone.
    if preset.head_of(view) and not plan._fits.has_task:
        view, edits = preset.without_head(view), tuple(map(on_backbone, edits))
    if not is_made_for_it:
        plan._fits.check(view)  # `_fits` is the fingerprint of the files that the plan is for.
    try:
        session.record(*edits)
    except KerasFileError:
        raise
    except (ValueError, KeyError, IndexError, TypeError, ArithmeticError) as error:
        raise KerasFileError(
            f"the plan's steps do not agree with each other ({error!r}), "
            "so it was damaged or changed by hand. Make it again.",
            file=session.view.label,
        ) from None
    cautions = [*map(as_caution, plan._cautions)]
    if edits:
        workspace.cautions[session.view] = cautions
    for note in filter(None, [*cautions, replay.note_on_values(edits)]):
        warn(f"{session.view.label}: {note}")


def allowed_losses(allow: str | Iterable[str]) -> set[str]:
    kinds = {allow} if isinstance(allow, str) else set(allow or ())
    if unknown := kinds - {*LOSSES}:
        raise KerasFileError(
            f"Expected `allow` to name kinds among {LOSSES}. Received: {unknown.pop()!r}"
        )
    return kinds


def _advice_on_starting_afresh(plan: Plan, allowed: set[str]) -> str:
    """A line with the hints that give the resized layers new weights instead, or an empty text.

    Resizing keeps the old values, which is wrong for a head whose classes are all new.
    """
    resized = (step.source for step in plan.steps if step.loss == "resize" and step.source)
    layers = dict.fromkeys(names.split(path)[0] for path in resized)
    if not layers or (len(layers) > 1 and "initialize" not in allowed):
        return ""
    hints = as_argument(layers)
    losses = {*plan.losses, "drop", "initialize"} - {"resize"}
    allow = allow_argument(tuple(loss for loss in LOSSES if loss in losses))
    both = Advice(f"{hints}, {allow}.", f"{hints.in_shell} {allow.in_shell}")
    return "\nThat keeps the old values. For all new ones instead, pass " + both


def _require_permission(repair: Repair, allowed: set[str], label: str) -> None:
    """Raise unless the user has allowed every kind of loss that the repair has."""
    plan = repair.plan
    if allowed.issuperset(plan.losses):
        return
    shown = plan._with(proof=Proof(plan.proof))._text  # There is no result yet to have a proof.
    if repair.objection:
        raise RepairError(f"there is no sound repair: {repair.objection}\n" + shown, file=label)
    allow = allow_argument(plan.losses)
    raise RepairError(
        "the best repair is not exact.\n"
        + shown
        + "\nTo accept that, pass "
        + Advice(f"{allow}.", allow.in_shell)
        + _advice_on_starting_afresh(plan, allowed),
        allow=plan.losses,
        file=label,
    )


def as_fill(fill: Any) -> float | None:
    if fill is not None and not (isinstance(fill, numbers.Real) and math.isfinite(fill)):
        raise KerasFileError(f"Expected a number as `fill`. Received: {fill!r}")
    return None if fill is None else float(fill)


def work_out(
    workspace: Workspace,
    given: Any,
    hints: Hints | None,
    fill: float | None = None,
    may_run: MayRun | None = None,
) -> Repair:
    """The repair of the view for the `given` model, else the workspace's, else the file's own."""
    fill = as_fill(fill)
    if not isinstance(hints or {}, Mapping):
        raise KerasFileError(f"Expected `hints` as {{saved path: model path}}. Received: {hints!r}")
    given = workspace.model if given is None else given
    model = None if given is None else planning.reference_for(given, workspace)
    repair = planning.work_out(
        workspace.view, model, hints or {}, workspace.custom_objects, fill, may_run
    )
    # Without a model, the plan was made from the very model that Keras built and compiled.
    return repair if model is None else load_check.checked(repair, workspace.view, model)


def _with_the_users_names(plan: Plan, workspace: Workspace) -> Plan:
    """The plan, with edits at its end that give the layers the user's names again.

    A repair gives the layers the model's names, which must not undo a `rename_layer`.
    """
    history = workspace.session.history()
    users_names = {edit.new_name for edit in history if isinstance(edit, RenameLayer)}
    if not users_names or not plan._edits:
        return plan
    before, after = workspace.view.root, plan._applied_to(workspace.view).root
    moves = {s.source: s.target for s in plan.steps if s.action == "move" and s.source and s.target}
    dropped = {step.source for step in plan.steps if step.action == "drop"}
    lost_names = users_names - {node.name for _, node in after.walk()}
    renames = []
    for path, node in before.walk():
        # A layer that was dropped, by itself or with what holds it, gets no name.
        if node.name in lost_names and dropped.isdisjoint(names.ancestors(path)):
            new_path = names.moved(path, moves)
            if after.get(new_path):
                renames.append(RenameLayer(new_path, str(node.name)))
    return plan._with(edits=[*plan._edits, *renames])


def _settled_by_running(
    tie: TieError, work_out_with: Callable[[Hints], Repair], is_right: Callable[[Repair], bool]
) -> tuple[Repair, Hints]:
    """The first answer to the tie that gives the recording, and the hints that choose it.

    An answer may lead to a further tie, whose answers are then tried first. If none is right, this
    raises `tie` again.
    """
    open_ties, tried = [tie.every_answer()], 0  # A stack, with the untried answers to each tie.
    while open_ties and tried < _MOST_ANSWERS_TRIED:
        hints = next(open_ties[-1], None)
        if hints is None:
            open_ties.pop()
            continue
        tried += 1
        try:
            repair = work_out_with(hints)
        except TieError as another:
            open_ties.append(another.every_answer())
            continue
        if is_right(repair):
            return repair, hints
    which = f"the first {tried}" if open_ties else f"its {tried}"
    tie.explain(
        f"None of {which} answers gives the recording. So the model may also differ in a setting "
        "or an activation."
    )
    raise tie


def _work_out_for_recording(
    workspace: Workspace, model: Any, hints: Hints | None, fill: float | None, recorded: Recorded
) -> tuple[Repair, Hints | None]:
    """The repair and the hints that choose it, with any tie settled by the recording."""

    def work_out_with(chosen: Hints | None, trusts_order: bool = True) -> Repair:
        return work_out(workspace, model, chosen, fill, MayRun(workspace.original, trusts_order))

    def is_right(repair: Repair) -> bool:
        return proving.run_on(recorded, repair.plan, workspace, model).ok

    try:
        repair = work_out_with(hints)
    except TieError as tie:
        return _settled_by_running(tie, work_out_with, is_right)
    # Only an exact repair of a state dict has anything else to try if the recording refutes it.
    may_have_wrong_order = (
        model is not None and not repair.plan.losses and is_state_dict(workspace.view)
    )
    if not may_have_wrong_order or is_right(repair):
        return repair, hints
    try:  # Numbered modules may be called in another order than that of their numbers.
        work_out_with(hints, trusts_order=False)  # Called only for the tie that it may raise.
    except TieError as tie:
        with contextlib.suppress(TieError):
            return _settled_by_running(tie, work_out_with, is_right)
    return repair, hints


@collector.paused()
def repair_view(
    workspace: Workspace,
    given: Any,
    allow: str | Iterable[str],
    hints: Hints | None,
    fill: float | None = None,
    recorded: Recorded | None = None,
) -> Plan:
    """Work out the repair, prove it where a run is possible, apply it, and return its plan."""
    allowed, label = allowed_losses(allow), workspace.view.label
    model = workspace.model if given is None else given
    if recorded:
        proving.require_another_side(recorded, workspace)
        repair, hints = _work_out_for_recording(workspace, model, hints, fill, recorded)
    else:
        repair = work_out(workspace, given, hints, fill, MayRun(workspace.original))
    _require_permission(repair, allowed, label)
    with about_file(label):
        plan = proving.with_a_trace(repair.plan, workspace, model, has_hints=bool(hints))
        if recorded:
            plan = proving.with_a_recording(plan, workspace, model, recorded)
    apply(_with_the_users_names(plan, workspace), workspace, is_made_for_it=True)
    if plan.proof == "run" and plan.kept > _MOST_PARAMETERS_LEFT_IN_MEMORY:
        gc.collect()  # The model that was run refers to itself, so only this frees its weights.
        collector.return_free_memory()
    if repair.load_problem:
        workspace.load_problems[workspace.view] = repair.load_problem
    if given is not None:
        workspace.repaired_for = workspace.latest_model = given
    if plan._edits:
        keywords = {"allow": plan.losses, "hints": hints, "fill": fill}
        workspace.repair_calls[workspace.view] = model, keywords
    return plan

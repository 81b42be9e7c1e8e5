"""The edits that take in other models: `prepend`, `append`, `ensemble` and `average`."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..analysis.dataflow_builder import DataflowBuilder
from ..base.blob import MemoryBlob, blob_bytes
from ..base.errors import KerasFileError, about_file, warn
from ..edits.model import joining
from ..edits.model.joining import Part
from ..edits.model.outcome import Outcome
from ..edits.steps import Step
from ..edits.weight_edits import Average
from ..model.checkpoint import Checkpoint, Node, chosen_name
from ..model.owned import OwnedObject, OwnedWeight
from ..model.training_state import without_state
from ..runtime.build import custom_classes_of
from ..runtime.shapes import Shapes, recorded_inputs
from ..storage.windows import spooled
from ..tensors import recipes
from ..tensors.tensor import Tensor, dtype_name, is_float
from ..versions import migrate
from ..versions.passes import spreading_training
from . import planning
from .edit_model import Editing, as_the_current_keras_has_it, edit_current_model
from .from_trace import MayRun
from .old_files import needs_upgrade
from .workspace import Workspace, checkpoint_of, is_saved


def _repaired(given: Any, workspace: Workspace) -> Checkpoint:
    """Another file, editor or model. An old file is repaired, if that is exact."""
    if not is_saved(given):
        workspace.custom_objects |= custom_classes_of(given) if hasattr(given, "weights") else {}
    other = checkpoint_of(given)
    if not is_saved(given) or not (other.config or other.export.trace):
        return other
    if not (other.provenance.is_read_only or needs_upgrade(other, workspace.custom_objects)):
        return other
    plan = planning.work_out(other, None, {}, workspace.custom_objects, may_run=MayRun()).plan
    if plan.losses:
        raise KerasFileError(
            "its repair is not exact. Repair it first, and join the result.", file=other.label
        )
    for caution in plan._cautions:
        warn(f"{other.label}: {caution}")
    return plan._applied_to(other)


def _copies_of_weights(other: Checkpoint, workspace: Workspace) -> dict[str, Tensor]:
    """No later change to the other file or model reaches these."""
    weights = without_state(other.root).all_weights()
    return spooled({path: weight.tensor for path, weight in weights.items()}, workspace.files)


def _as_part(other: Checkpoint, workspace: Workspace) -> Part:
    if other.architecture is None or other.architecture.graph is None:
        raise KerasFileError(
            "it has no config with a graph of layers, so it cannot be joined.", file=other.label
        )
    copies = _copies_of_weights(other, workspace)
    model = migrate.read_model(other.with_root(without_state(other.root))).model

    def copied(weight: OwnedWeight) -> OwnedWeight:
        tensor = weight.recipe.build(copies)
        return OwnedWeight(recipes.Value(tensor), tensor, weight.role)

    def detached(owned: OwnedObject) -> OwnedObject:
        assets = {name: MemoryBlob(blob_bytes(blob)) for name, blob in owned.assets.items()}
        return replace(owned.with_each_weight(copied), source=None, assets=assets)

    for layer in model.walk():
        layer.objects = {path: detached(owned) for path, owned in layer.objects.items()}
        layer.fields.pop("compile_config", None)
    with about_file(other.label):
        shapes = Shapes(workspace.custom_objects, recorded_inputs(model)).refresh(model)
    return Part(model, shapes.specs, other.label)


def _joined(
    workspace: Workspace, method: str, given: list[Any], join: Callable[..., Outcome]
) -> Step:
    others = [_as_part(_repaired(each, workspace), workspace) for each in given]

    def change(editing: Editing) -> Outcome:
        outcome = join(Part(editing.model, editing.specs(), "this model"), others)
        outcome.notes += spreading_training.contain(editing.model)
        return outcome

    labels = [each.label for each in others]
    return edit_current_model(
        workspace, f"{method}({labels if method == 'ensemble' else labels[0]!r})", change
    )


def prepend(workspace: Workspace, other: Any) -> Step:
    return _joined(workspace, "prepend", [other], lambda own, others: joining.prepend(own, *others))


def append(workspace: Workspace, other: Any) -> Step:
    return _joined(workspace, "append", [other], lambda own, others: joining.append(own, *others))


def _shares_for(others: list[Any], given: Iterable[float] | None) -> list[float]:
    if not others:
        raise KerasFileError("Name at least one other model.")
    shares = [1.0] * (1 + len(others)) if given is None else list(given)
    are_numbers = all(
        isinstance(n, numbers.Real) and math.isfinite(n) and float(n) >= 0 for n in shares
    )
    if len(shares) != 1 + len(others) or not are_numbers or not sum(shares):
        raise KerasFileError(
            f"Expected {1 + len(others)} numbers of at least 0 as `shares`, the first for this "
            "model. "
            f"Received: {given!r}"
        )
    return [float(share / sum(shares)) for share in shares]


def ensemble(workspace: Workspace, others: list[Any], shares: Iterable[float] | None) -> Step:
    join = functools.partial(joining.ensemble, shares=_shares_for(others, shares))
    return _joined(workspace, "ensemble", others, join)


def _what_it_computes(saved: Checkpoint) -> list[Any] | None:
    """Equal for the checkpoints of one model, whatever their automatic names are."""
    model = saved.architecture
    flow = model and DataflowBuilder(saved, model, {}).build(model)
    if not flow:
        return None
    numbers_of = {op: number for number, op in enumerate(flow.ops)}
    return [
        (
            op.kind,
            op.path,
            repr(op.settings),
            [(numbers_of[p.op], p.output, p.axes) for p in op.inputs],
        )
        for op in flow.ops
        if op.kind != "Input"
    ]


def _difference_between(own: Checkpoint, other: Checkpoint) -> str | None:
    ours, theirs = without_state(own.root), without_state(other.root)
    shapes = [
        {path: each.tensor.shape for path, each in root.all_weights().items()}
        for root in (ours, theirs)
    ]
    for path in shapes[0] | shapes[1]:
        if shapes[0].get(path) != shapes[1].get(path):
            wanted, found = (each.get(path, "absent") for each in shapes)
            return f"its {path!r} is {found}, and not {wanted}"
    for path, node in ours.walk():
        twin = theirs.get(path) or Node()
        names = chosen_name(path, node), chosen_name(path, twin)
        if path and node.holds_data() and all(names) and names[0] != names[1]:
            return f"it has the layer {names[1]!r} in the place of {names[0]!r}"
        if [*map(blob_bytes, node.assets.values())] != [*map(blob_bytes, twin.assets.values())]:
            return f"its {node.name or path!r} has another vocabulary"
    flows = _what_it_computes(own), _what_it_computes(other)
    if all(flows) and flows[0] != flows[1]:
        return "its layers have other settings or another wiring"
    return "another Keras wrote it" if own.provenance.is_old != other.provenance.is_old else None


def _mean(path: str, tensors: Sequence[Tensor], shares: Sequence[float]) -> recipes.Recipe:
    total: recipes.Recipe = recipes.Calculated("*", recipes.Saved(path), shares[0])
    for tensor, share in zip(tensors[1:], shares[1:]):
        total = recipes.Calculated(
            "+", total, recipes.Calculated("*", recipes.Value(tensor), share)
        )
    return recipes.Converted(total, dtype_name(tensors[0].dtype))


def average(workspace: Workspace, given: list[Any], given_shares: Iterable[float] | None) -> Step:
    shares = _shares_for(given, given_shares)
    others = [_repaired(each, workspace) for each in given]
    with as_the_current_keras_has_it(workspace):
        own = workspace.view
        for other in others:
            if difference := _difference_between(own, other):
                raise KerasFileError(
                    f"it is no checkpoint of the same model as {own.label}: {difference}. An "
                    "ensemble can join different models.",
                    file=other.label,
                )
        copies, means = [_copies_of_weights(other, workspace) for other in others], {}
        for path, weight in without_state(own.root).all_weights().items():
            tensors = [weight.tensor, *(each[path] for each in copies)]
            if all(is_float(each.dtype) for each in tensors):
                means[path] = _mean(path, tensors, shares)
            elif weight.tensor.ndim and not all(
                np.array_equal(each, tensors[0]) for each in tensors
            ):
                raise KerasFileError(
                    f"{path!r} holds no floats, as in a quantized layer, so it has no mean.",
                    file=own.label,
                )
        call = f"average({[each.label for each in others]}, shares={[round(n, 6) for n in shares]})"
        workspace.session.record(Average(call, means))
    effect = (
        f"each weight is the mean of {len(shares)} checkpoints, so the predictions change. The "
        "optimizer's state is this file's."
    )
    return Step("average", None, None, f"{call}: {effect}")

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
from ..edits import owned_slots
from ..edits.model import joining
from ..edits.model.joining import Part
from ..edits.model.outcome import Outcome
from ..edits.optimizer_slots import has_slots
from ..edits.steps import Step
from ..edits.weight_edits import Average
from ..model import owners
from ..model.checkpoint import Checkpoint, Node, chosen_name
from ..model.optimizer_facts import slot_starts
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
from .edit_model import (
    Editing,
    as_the_current_keras_has_it,
    edit_current_model,
    needs_a_repair_first,
    remark_on_a_repair,
)
from .from_trace import MayRun
from .old_files import needs_upgrade
from .workspace import Workspace, checkpoint_of, is_saved


def _repaired(given: Any, workspace: Workspace) -> Checkpoint:
    """The checkpoint of another file, editor or model. An old file is repaired, if that is exact.

    The custom classes of a Keras model are added to `workspace.custom_objects`.
    """
    if not is_saved(given):
        if hasattr(given, "weights"):  # A Keras model. `checkpoint_of` refuses anything else.
            workspace.custom_objects |= custom_classes_of(given)
        return checkpoint_of(given)
    other = checkpoint_of(given)
    if not (other.config or other.export.trace):  # Weights alone describe no model to repair.
        return other
    custom = workspace.custom_objects
    is_outdated = other.provenance.is_read_only or needs_upgrade(other, custom)
    if not is_outdated and not needs_a_repair_first(other, custom):
        return other
    plan = planning.work_out(other, None, {}, custom, may_run=MayRun()).plan
    if plan.losses:
        raise KerasFileError(
            "its repair is not exact. Repair it first, and join the result.", file=other.label
        )
    for caution in plan._cautions:
        warn(f"{other.label}: {caution}")
    if remark := remark_on_a_repair(other.label, plan):
        warn(remark)
    return plan._applied_to(other)


def _copies_of_weights(other: Checkpoint, workspace: Workspace) -> dict[str, Tensor]:
    """Copies of the weights by path, which no later change to the other file or model reaches."""
    weights = without_state(other.root).all_weights()
    return spooled({path: weight.tensor for path, weight in weights.items()}, workspace.files)


def _as_part(other: Checkpoint, workspace: Workspace) -> Part:
    """The other model as a graph that owns copies of its weights and assets, ready to be joined."""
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
    label = other.label if other.path else f"the model {model.name!r}"
    return Part(model, shapes.specs, label)


def _joined(
    workspace: Workspace, method: str, given: list[Any], join: Callable[..., Outcome]
) -> Step:
    """Join the `given` models to this one with `join`, and record that as a call of `method`."""
    checkpoints = [_repaired(other, workspace) for other in given]
    others = [_as_part(other, workspace) for other in checkpoints]
    optimizers = (other.root.get("optimizer") for other in checkpoints)
    has_trained = any(optimizer and has_slots(optimizer) for optimizer in optimizers)

    def change(editing: Editing) -> Outcome:
        own = Part(editing.model, editing.specs(), "this model")
        on_thawing = list(joining.notes_on_thawing([own, *others]))
        outcome = join(own, others)
        outcome.notes += on_thawing
        if editing.model.optimizer and any(other.model.owns_data for other in others):
            outcome.effect += (
                f". The optimizer's state is that of {editing.saved.label}. For the other weights "
                "it starts afresh"
            )
        elif has_trained:
            outcome.effect += ". The optimizer state of the other model is left out"
        # Keep one model's `training=` argument from reaching the layers of the next.
        outcome.notes += spreading_training.contain(editing.model)
        return outcome

    labels = [other.label for other in others]
    argument = labels if method == "ensemble" else labels[0]  # The other methods take one model.
    return edit_current_model(workspace, f"{method}({argument!r})", change)


def prepend(workspace: Workspace, other: Any) -> Step:
    return _joined(workspace, "prepend", [other], lambda own, others: joining.prepend(own, *others))


def append(workspace: Workspace, other: Any) -> Step:
    return _joined(workspace, "append", [other], lambda own, others: joining.append(own, *others))


def _shares_for(others: list[Any], given: Iterable[float] | None) -> list[float]:
    """The share of this model and of each other, scaled to sum to 1. By default they are equal."""
    if not others:
        raise KerasFileError("Name at least one other model.")
    shares = [1.0] * (1 + len(others)) if given is None else list(given)
    are_numbers = all(
        isinstance(n, numbers.Real) and math.isfinite(n) and float(n) >= 0 for n in shares
    )
    if len(shares) != 1 + len(others) or not are_numbers or not any(shares):
        raise KerasFileError(
            f"Expected {1 + len(others)} numbers of at least 0 as `shares`, the first for this "
            "model. "
            f"Received: {given!r}"
        )
    relative = [float(share / max(shares)) for share in shares]  # Their own sum may overflow.
    return [share / sum(relative) for share in relative]


def ensemble(workspace: Workspace, others: list[Any], shares: Iterable[float] | None) -> Step:
    join = functools.partial(joining.ensemble, shares=_shares_for(others, shares))
    return _joined(workspace, "ensemble", others, join)


def _comparable_dataflow(saved: Checkpoint) -> list[Any] | None:
    """The model's ops as plain values, or None if its dataflow is not known.

    Two checkpoints of one model give equal lists, whatever their automatic names are.
    """
    model = saved.architecture
    flow = model and DataflowBuilder(saved, model, {}).build(model)
    if not flow:
        return None
    op_numbers = {op: number for number, op in enumerate(flow.ops)}
    described = []
    for op in flow.ops:
        if op.kind != "Input":
            inputs = [(op_numbers[port.op], port.output, port.axes) for port in op.inputs]
            described.append((op.kind, op.path, repr(op.settings), inputs))
    outputs = [(op_numbers[port.op], port.output, port.axes) for port in flow.outputs]
    return [*described, outputs]


def _end_in_another_place(own: Checkpoint, other: Checkpoint) -> str | None:
    """The name of an input or an output that both models have, but not at the same place."""
    ours, theirs = (saved.architecture and saved.architecture.graph for saved in (own, other))
    if not ours or not theirs:
        return None
    moved_input = joining.name_in_another_place(ours.inputs, theirs.inputs)
    return moved_input or joining.name_in_another_place(ours.outputs, theirs.outputs)


def _weight_shapes(root: Node) -> dict[str, tuple[int, ...]]:
    return {path: weight.tensor.shape for path, weight in root.all_weights().items()}


def _asset_bytes(node: Node) -> list[bytes]:
    return [blob_bytes(blob) for blob in node.assets.values()]


def _difference_in_shapes(ours: Node, theirs: Node) -> str | None:
    our_shapes, their_shapes = _weight_shapes(ours), _weight_shapes(theirs)
    for path in our_shapes | their_shapes:
        our_shape, their_shape = our_shapes.get(path, "absent"), their_shapes.get(path, "absent")
        if our_shape != their_shape:
            return f"its {path!r} is {their_shape}, and not {our_shape}"
    return None


def _difference_in_names_or_vocabularies(ours: Node, theirs: Node) -> str | None:
    for path, node in ours.walk():
        their_node = theirs.get(path) or Node()
        our_name, their_name = chosen_name(path, node), chosen_name(path, their_node)
        is_a_layer_with_data = path and node.holds_data()  # The path "" is the model itself.
        if is_a_layer_with_data and our_name and their_name and our_name != their_name:
            return f"it has the layer {their_name!r} in the place of {our_name!r}"
        if _asset_bytes(node) != _asset_bytes(their_node):
            return f"its {node.name or path!r} has another vocabulary"
    return None


def _difference_between(own: Checkpoint, other: Checkpoint) -> str | None:
    """A clause on why `other` is no checkpoint of the same model as `own`, or None if it is."""
    ours, theirs = without_state(own.root), without_state(other.root)
    if difference := _difference_in_shapes(ours, theirs):
        return difference
    if difference := _difference_in_names_or_vocabularies(ours, theirs):
        return difference
    if name := _end_in_another_place(own, other):
        return f"it has the input or output {name!r} in another place"
    our_flow, their_flow = _comparable_dataflow(own), _comparable_dataflow(other)
    if our_flow and their_flow and our_flow != their_flow:
        return "its layers have other settings or another wiring"
    if own.provenance.is_old != other.provenance.is_old:
        return "another Keras wrote it"
    return None


def _mean(path: str, tensors: Sequence[Tensor], shares: Sequence[float]) -> recipes.Recipe:
    """The recipe for the weighted mean of `tensors`. The first is this file's weight at `path`."""
    (own_tensor, *other_tensors), (own_share, *other_shares) = tensors, shares
    total: recipes.Recipe = recipes.Calculated("*", recipes.Saved(path), own_share)
    for tensor, share in zip(other_tensors, other_shares):
        total = recipes.Calculated(
            "+", total, recipes.Calculated("*", recipes.Value(tensor), share)
        )
    return recipes.Converted(total, dtype_name(own_tensor.dtype))


def _means(
    own: Checkpoint, copies: list[dict[str, Tensor]], shares: Sequence[float]
) -> dict[str, recipes.Recipe]:
    """By path, the recipe for each float weight's mean. `copies` has the other models' weights.

    A weight of another dtype stays as it is. Unless it is a scalar, all models must agree on it.
    """
    means = {}
    for path, weight in without_state(own.root).all_weights().items():
        tensors = [weight.tensor, *(weights[path] for weights in copies)]
        if all(is_float(tensor.dtype) for tensor in tensors):
            means[path] = _mean(path, tensors, shares)
        elif weight.tensor.ndim and not all(np.array_equal(t, weight.tensor) for t in tensors):
            raise KerasFileError(
                f"{path!r} holds no floats, as in a quantized layer, so it has no mean.",
                file=own.label,
            )
    return means


def _for_moving_averages(
    own: Checkpoint, means: dict[str, recipes.Recipe]
) -> dict[str, recipes.Recipe]:
    """The same means, for the optimizer's slots that hold a copy of their weight.

    With `use_ema=True`, `fit` ends by putting that copy in the weight's place.
    """
    if not own.architecture:
        return {}
    # What each of a weight's slots starts at: a number, or "weight" for a copy of the weight.
    starts = slot_starts(*owned_slots.optimizer_settings(own.architecture))
    if "weight" not in starts:
        return {}
    copies = {}
    for owned in owners.place(migrate.read_model(own).model).values():
        for weight in owned.weights.values():
            for slot, start in zip(weight.slots, starts):
                paths = [*slot.recipe.sources(), *weight.recipe.sources()]
                if start != "weight" or len(paths) != 2:  # Each must be one tensor of the file.
                    continue
                slot_path, weight_path = paths
                if weight_path in means:
                    copies[slot_path] = means[weight_path]
    return copies


def average(workspace: Workspace, given: list[Any], given_shares: Iterable[float] | None) -> Step:
    shares = _shares_for(given, given_shares)
    others = [_repaired(other, workspace) for other in given]
    with as_the_current_keras_has_it(workspace):
        own = workspace.view
        for other in others:
            if difference := _difference_between(own, other):
                raise KerasFileError(
                    f"it is no checkpoint of the same model as {own.label}: {difference}. An "
                    "ensemble can join different models.",
                    file=other.label,
                )
        means = _means(own, [_copies_of_weights(other, workspace) for other in others], shares)
        means |= _for_moving_averages(own, means)
        labels = [other.label for other in others]
        call = f"average({labels}, shares={[round(share, 6) for share in shares]})"
        workspace.session.record(Average(call, means))
    effect = (
        f"each weight is the mean of {len(shares)} checkpoints, so the predictions change. Any "
        f"optimizer state is that of {own.label}."
    )
    return Step("average", None, None, f"{call}: {effect}")

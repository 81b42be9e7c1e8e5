"""Filling the user's model from an ONNX model, a TFLite model or a frozen graph.

The export is first rebuilt as a model of its own, whose layers the matcher pairs with the user's.
But a converter folds what it can into the kernels. So a BatchNormalization that is gone is set to
change nothing. A number that the user's model still adds is taken out of the bias again, and
`unfolding.py` does the same for a factor.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..analysis.dataflow import Op
from ..analysis.dataflow_builder import DataflowBuilder
from ..analysis.findings import Finding
from ..base import names
from ..base.errors import KerasFileError, RepairError
from ..edits.rebuild import Rebuild
from ..edits.steps import Step
from ..importers.graphs.rebuild import Wishes
from ..matching import choice
from ..matching.hints import Hints
from ..matching.pairing import Match, Pairing, TieError
from ..matching.planner import Repair
from ..model.checkpoint import Checkpoint, Node
from ..model.graph import Component
from ..model.live import live
from ..model.owned import OwnedWeight
from ..model.training_state import without_state
from ..runtime.reference import Reference
from ..tensors import recipes
from . import from_trace, hinted_weights, layer_names, proofs, refusals
from .filling import filled
from .hinted_weights import HintedWeights
from .unfolding import Unfolding

_MOST_ANSWERS = 16
Weights = dict[str, OwnedWeight]


def _answers(pairing: Pairing) -> Iterator[list[Match]]:
    """The matcher's answer, or each of those that tie. A run will show which is the true one."""
    pending: list[Any] = [{}]
    for hints in itertools.islice(pending, _MOST_ANSWERS):
        try:
            yield pairing.matches(hints)
        except TieError as tie:
            pending += tie.hints


def _ops_of(checkpoint: Checkpoint, config: Component | None, model: Reference) -> list[Op]:
    custom_classes = model.checkpoint.custom_classes
    flow = config and DataflowBuilder(checkpoint, config, custom_classes).build(config)
    return flow.ops if flow else []


def _numbers_added_after(ops: list[Op]) -> dict[str, float]:
    """{path of a layer: the number that is added to its output, where nothing else uses that}"""
    uses = Counter(port.op for op in ops for port in op.inputs)
    found = {}
    for op in ops:
        number = op.settings.get("argument 1")
        if op.kind in ("Add", "Subtract") and isinstance(number, int | float):
            before = op.inputs[0].op
            if before.path and before.has_weights and uses[before] == 1:
                found[before.path] = number if op.kind == "Add" else -number
    return found


def _normalizations_after(ops: list[Op]) -> dict[str, str]:
    """{path of a layer: that of the BatchNormalization which gets its output directly}"""
    normalizing = (op for op in ops if op.kind == "BatchNormalization")
    direct = ((op.inputs[0].op, op) for op in normalizing)
    return {
        before.path: op.path
        for before, op in direct
        if before.path and op.path and before.has_weights
    }


def _neutral(node: Node, layer: Any) -> dict[str, OwnedWeight]:
    """By role, the weights with which a BatchNormalization or a Normalization changes nothing."""
    values = {"gamma": 1.0, "beta": 0.0, "mean": 0.0, "variance": 1.0, "count": 0.0}
    found = {}
    for weight in node.weights.values():
        if weight.role in values:
            recipe = recipes.Filled(
                weight.tensor.shape, weight.tensor.dtype.name, values[weight.role]
            )
            found[weight.role] = OwnedWeight.new(recipe, weight.role)
        elif weight.role == "moving_mean":
            for role, value in ("moving_mean", 0.0), ("moving_variance", 1 - layer.epsilon):
                recipe = recipes.Filled(weight.tensor.shape, "float32", value)
                found[role] = OwnedWeight.new(recipe, role)
    return found


class _Filler:
    """`edit` makes the rebuilt model from the export, and `rebuilt` is its result."""

    def __init__(
        self, edit: Rebuild, rebuilt: Checkpoint, model: Reference, hinted: HintedWeights
    ) -> None:
        self.edit, self.rebuilt, self.root = edit, rebuilt, without_state(model.checkpoint.root)
        self.layers = model.objects
        self.ops = _ops_of(model.checkpoint, model.architecture, model)
        self.rebuilt_ops = _ops_of(rebuilt, rebuilt.architecture, model)
        self.after = _normalizations_after(self.ops)
        self.by_role: dict[str, dict[str, OwnedWeight]] = {}
        self.hinted, self.steps = hinted.weights, list(hinted.steps)
        self.pairs: dict[str, str] = {}  # {the model's path: the rebuilt model's}

    def held(self, path: str) -> dict[str, OwnedWeight]:
        tensors = self.rebuilt.root[path].weights
        return {
            str(placed.role): OwnedWeight(placed.recipe, tensors[key].tensor, placed.role)
            for key, placed in self.edit.objects[path].weights.items()
        }

    def add(self, match: Match) -> None:
        held, wanted = self.held(match.source), self.root[match.target]
        roles = {str(weight.role) for weight in wanted.weights.values()}
        self.pairs[match.target] = match.source
        self.by_role[match.target] = _neutral(wanted, self.layers[match.target]) | {
            r: w for r, w in held.items() if r in roles
        }
        if "moving_variance" in held:
            # The BatchNormalization in the exported file may have another `epsilon` than the one in
            # the user's model. The layer divides by `sqrt(variance + epsilon)`, so adding the
            # difference to the variance keeps its output the same.
            layer = self.rebuilt.root[match.source].layer
            epsilon = (layer.options if layer else {}).get("epsilon", 1e-3)
            shift = epsilon - self.layers[match.target].epsilon
            variance = held["moving_variance"]
            if shift:
                variance = variance.rewritten(lambda of: recipes.Calculated("+", of, shift))
            self.by_role[match.target]["moving_variance"] = variance
        for weight in wanted.weights.values():
            if weight.role == "bias" and "bias" not in held:  # The converter drops a bias of zeros.
                zeros = recipes.Filled(weight.tensor.shape, "float32", 0.0)
                self.by_role[match.target]["bias"] = OwnedWeight.new(zeros)
        source = next((path for each in held.values() for path in each.recipe.sources()), None)
        self.steps.append(Step("import", source, match.target, match.reason))

    def fold_normalizations(self) -> None:
        """A layer without a bias has got one from its BatchNormalization, which gets that back."""
        for path, node in self.root.walk():
            if path not in self.pairs and live(node).base in (
                "BatchNormalization",
                "Normalization",
            ):
                self.by_role[path] = _neutral(node, self.layers[path])
                if live(node).base == "BatchNormalization":
                    reason = "the converter folded it into a kernel, so it is set to change nothing"
                    self.steps.append(Step("neutralize", None, path, reason))
        for path, source in self.pairs.items():
            bias, normalization = self.held(source).get("bias"), self.after.get(path)
            if (
                bias
                and "bias" not in self.by_role[path]
                and normalization not in (None, *self.pairs)
            ):
                negated = bias.rewritten(lambda of: recipes.Calculated("*", of, -1.0))
                held = self.by_role[str(normalization)]
                held |= {"beta": bias} if "beta" in held else {"moving_mean": negated}

    def unfold_added_numbers(self) -> None:
        """MobileNetV3 has `relu6(conv(x) + 3)`, and its export has the 3 in the bias."""
        still_added = _numbers_added_after(self.rebuilt_ops)
        layer_before = {normalization: path for path, normalization in self.after.items()}
        for path, number in _numbers_added_after(self.ops).items():
            source = self.pairs.get(path) or self.pairs.get(layer_before.get(path, ""))
            held = self.by_role.get(path, {})
            role = "beta" if "beta" in held else "bias"
            if source and source not in still_added and role in held:
                held[role] = held[role].rewritten(
                    functools.partial(recipes.Calculated, "+", right=-float(number))
                )
                reason = f"the converter folded the {number:g} that is added next into its {role}"
                self.steps.append(Step("shift", None, path, reason))

    def weights(self) -> Weights:
        return {
            names.join(path, key): replace(self.by_role[path][str(weight.role)], role=weight.role)
            for path in self.by_role
            for key, weight in self.root[path].weights.items()
            if str(weight.role) in self.by_role[path]
        } | self.hinted

    def drops(self) -> Iterator[Step]:
        """Only an unused bias of zeros is no loss."""
        used = {path for weight in self.weights().values() for path in weight.recipe.sources()}
        for path in self.edit.objects:
            for weight in self.held(path).values():
                lost = [source for source in weight.recipe.sources() if source not in used]
                if lost and np.any(weight.tensor):
                    yield Step("drop", lost[0], None, "the model has no place for it", "drop")


def repair_for(
    saved: Checkpoint,
    model: Reference,
    hints: Hints,
    custom: Mapping[str, Any],
    fill: float | None,
    *,
    may_run: bool,
) -> Repair:
    hinted = hinted_weights.take_out(hints, saved, model.checkpoint)
    classes = (live(node).base or "" for _, node in model.checkpoint.root.walk())
    wishes = Wishes(
        clips=False, joins_separable=any(name.startswith("Separable") for name in classes)
    )
    try:
        own = from_trace.repair_from(saved, saved, custom, may_run=may_run, wishes=wishes)
    except KerasFileError as error:
        if hinted.weights:  # They are all that is known of a graph that cannot be rebuilt.
            return filled(saved, hinted.weights, model, hinted.steps, hinted.warnings, fill)
        raise refusals.not_rebuilt(saved, error, None, has_run=may_run) from None
    (edit,) = [each for each in own.repair.plan._edits if isinstance(each, Rebuild)]
    rebuilt = layer_names.without_lost_names(edit.apply(saved), model.checkpoint)
    own_steps = [step for step in own.repair.plan.steps if step.loss]
    assert saved.export.trace
    notes = saved.export.trace().notes
    problem = "several of its layers fit equally well."
    for matches in _answers(choice.pairing_with(rebuilt, model)):
        filler = _Filler(edit, rebuilt, model, hinted)
        for match in (match for match in matches if match.keys):
            filler.add(match)
        filler.fold_normalizations()
        filler.unfold_added_numbers()
        weights, drops = filler.weights(), list(filler.drops())
        wanted = without_state(model.checkpoint.root).all_weights()
        is_whole = not drops and all(
            path in weights and weights[path].tensor.shape == weight.tensor.shape
            for path, weight in wanted.items()
        )
        warnings = list(hinted.warnings)
        if own.model and is_whole:
            unfolding = Unfolding(
                own.model, model, weights, filler.pairs, filler.after, saved.format == "onnx"
            )
            if difference := unfolding.difference_on(own.feeds):
                problem = f"with its weights, {difference}."
                continue
            filler.steps += unfolding.steps
        else:
            message = "The filled model was not run against the export."
            warnings.append(Finding("unchecked", "", message, f"verify({saved.label!r})"))
        found = filled(saved, weights, model, [*filler.steps, *drops, *own_steps], warnings, fill)
        found.plan._fits = own.repair.plan._fits
        if own.model and is_whole:
            proof = proofs.of_a_run("the file's graph", len(own.feeds), None)
        elif own.model:
            proof = proofs.before(
                ["the move into your model, with its losses"], own.repair.plan._proof
            )
        else:
            proof = own.repair.plan._proof
        return found._replace(plan=found.plan._with(proof=proof, more_notes=notes))
    raise RepairError(
        f"it does not fit this model: {problem} Check that the model is the one that was "
        "converted. `repair` without a model rebuilds the export as it is.",
        file=saved.label,
    )

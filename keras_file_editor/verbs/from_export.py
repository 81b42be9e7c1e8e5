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
from ..base import names, text
from ..base.errors import KerasFileError, RepairError
from ..edits.rebuild import Rebuild
from ..edits.steps import Proof, Step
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
_KERAS_EPSILON = 1e-3  # A BatchNormalization's default.
Weights = dict[str, OwnedWeight]


def _answers(pairing: Pairing) -> Iterator[list[Match]]:
    """The matcher's answer, or each of those that tie. A run will show which is the true one."""
    pending: list[Any] = [{}]  # The sets of hints to try, starting with none.
    for hints in itertools.islice(pending, _MOST_ANSWERS):  # A tie makes the list longer.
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
    added = {}
    for op in ops:
        number = op.settings.get("argument 1")  # The 3 of `x + 3`, where `x` is the only input.
        if op.kind in ("Add", "Subtract") and isinstance(number, int | float):
            before = op.inputs[0].op
            if before.path and before.has_weights and uses[before] == 1:
                added[before.path] = number if op.kind == "Add" else -number
    return added


def _normalizations_after(ops: list[Op]) -> dict[str, str]:
    """{path of a layer: that of the BatchNormalization which gets its output directly}"""
    normalizations = {}
    for op in ops:
        if op.kind == "BatchNormalization":
            before = op.inputs[0].op
            if before.path and op.path and before.has_weights:
                normalizations[before.path] = op.path
    return normalizations


def _neutral(node: Node, layer: Any) -> dict[str, OwnedWeight]:
    """By role, the weights with which a BatchNormalization or a Normalization changes nothing."""
    values = {"gamma": 1.0, "beta": 0.0, "mean": 0.0, "variance": 1.0, "count": 0.0}
    neutral = {}
    for weight in node.weights.values():
        if weight.role in values:
            recipe = recipes.Filled(
                weight.tensor.shape, weight.tensor.dtype.name, values[weight.role]
            )
            neutral[weight.role] = OwnedWeight.new(recipe, weight.role)
        elif weight.role == "moving_mean":
            # The layer divides by `sqrt(moving_variance + epsilon)`, which must be 1.
            for role, value in ("moving_mean", 0.0), ("moving_variance", 1 - layer.epsilon):
                recipe = recipes.Filled(weight.tensor.shape, "float32", value)
                neutral[role] = OwnedWeight.new(recipe, role)
    return neutral


class _Filler:
    """Gathers the weights of the user's model from those of the rebuilt one, for one pairing.

    `edit` makes the rebuilt model from the export, and `rebuilt` is its result.

    Attributes:
        by_role: {the path of a layer of the user's model: {role: the weight that it gets}}
        steps: What has been done so far, as rows of the plan.
        other_epsilons: {an epsilon in the export: the user's layers that have another in its place}
    """

    def __init__(
        self, edit: Rebuild, rebuilt: Checkpoint, model: Reference, hinted: HintedWeights
    ) -> None:
        self.edit, self.rebuilt, self.root = edit, rebuilt, without_state(model.checkpoint.root)
        self.layers = model.objects
        self.ops = _ops_of(model.checkpoint, model.architecture, model)
        self.rebuilt_ops = _ops_of(rebuilt, rebuilt.architecture, model)
        self.normalization_after = _normalizations_after(self.ops)
        self.by_role: dict[str, dict[str, OwnedWeight]] = {}
        self.hinted, self.steps = hinted.weights, list(hinted.steps)
        self.other_epsilons: dict[float, list[str | None]] = {}
        self.pairs: dict[str, str] = {}  # {the model's path: the rebuilt model's}

    def _rebuilt_weights(self, path: str) -> dict[str, OwnedWeight]:
        """By role, the weights of a rebuilt layer, with their recipes from the export."""
        tensors = self.rebuilt.root[path].weights
        return {
            str(placed.role): OwnedWeight(placed.recipe, tensors[key].tensor, placed.role)
            for key, placed in self.edit.objects[path].weights.items()
        }

    def _variance_for(self, match: Match, variance: OwnedWeight) -> OwnedWeight:
        """The moving variance with which the user's BatchNormalization gives the export's output.

        The two may have different values of `epsilon`. The layer divides by
        `sqrt(variance + epsilon)`, so adding the difference to the variance keeps its output.
        """
        layer = self.rebuilt.root[match.source].layer
        rebuilt_options = layer.options if layer else {}
        exported_epsilon = rebuilt_options.get("epsilon", _KERAS_EPSILON)
        shift = exported_epsilon - self.layers[match.target].epsilon
        if not shift:
            return variance
        self.other_epsilons.setdefault(exported_epsilon, []).append(self.root[match.target].name)
        return variance.rewritten(lambda recipe: recipes.Calculated("+", recipe, shift))

    def add(self, match: Match) -> None:
        """Fill one layer from its rebuilt counterpart. What that lacks is set to change nothing."""
        exported, wanted = self._rebuilt_weights(match.source), self.root[match.target]
        roles = {str(weight.role) for weight in wanted.weights.values()}
        weights = _neutral(wanted, self.layers[match.target])
        weights |= {role: weight for role, weight in exported.items() if role in roles}
        if "moving_variance" in exported:
            weights["moving_variance"] = self._variance_for(match, exported["moving_variance"])
        for weight in wanted.weights.values():
            if weight.role == "bias" and "bias" not in exported:  # A converter drops a zero bias.
                zeros = recipes.Filled(weight.tensor.shape, "float32", 0.0)
                weights["bias"] = OwnedWeight.new(zeros)
        self.pairs[match.target] = match.source
        self.by_role[match.target] = weights
        sources = (path for weight in exported.values() for path in weight.recipe.sources())
        self.steps.append(Step("import", next(sources, None), match.target, match.reason))

    def neutralize_folded_normalizations(self) -> None:
        """Set each normalization that the export no longer has to change nothing."""
        for path, node in self.root.walk():
            if path in self.pairs:
                continue
            base = live(node).base
            if base in ("BatchNormalization", "Normalization"):
                self.by_role[path] = _neutral(node, self.layers[path])
            if base == "BatchNormalization":
                reason = "the converter folded it into a kernel, so it is set to change nothing"
                self.steps.append(Step("neutralize", None, path, reason))

    def move_biases_to_normalizations(self) -> None:
        """Give a bias back to the BatchNormalization that the converter made it from.

        For `Conv2D(use_bias=False)` and a BatchNormalization, the export has one convolution with
        a bias. That becomes `beta`, or if there is no `beta`, the negated moving mean.
        """
        for path, source in self.pairs.items():
            bias = self._rebuilt_weights(source).get("bias")
            normalization = self.normalization_after.get(path)
            if not bias or "bias" in self.by_role[path]:  # No bias is left over.
                continue
            # A normalization that is paired is still in the export, so it was not folded.
            if normalization is None or normalization in self.pairs:
                continue
            weights = self.by_role[normalization]
            if "beta" in weights:
                weights["beta"] = bias
            else:
                weights["moving_mean"] = bias.rewritten(
                    lambda recipe: recipes.Calculated("*", recipe, -1.0)
                )

    def unfold_added_numbers(self) -> None:
        """Take a number out of a bias again, if the user's model adds it after the layer.

        MobileNetV3 has `relu6(conv(x) + 3)`, and its export has the 3 in the bias.
        """
        still_added = _numbers_added_after(self.rebuilt_ops)  # The converter did not fold these.
        layer_before = {
            normalization: path for path, normalization in self.normalization_after.items()
        }
        for path, number in _numbers_added_after(self.ops).items():
            # A folded normalization has no counterpart, so that of the layer before it stands in.
            source = self.pairs.get(path) or self.pairs.get(layer_before.get(path, ""))
            weights = self.by_role.get(path, {})
            role = "beta" if "beta" in weights else "bias"
            if source and source not in still_added and role in weights:
                weights[role] = weights[role].rewritten(
                    functools.partial(recipes.Calculated, "+", right=-float(number))
                )
                reason = f"the converter folded the {number:g} that is added next into its {role}"
                self.steps.append(Step("shift", None, path, reason))

    def notes(self) -> Iterator[str]:
        for epsilon, layers in self.other_epsilons.items():
            yield (
                f"The source has another epsilon than {text.quoted(layers)}. The difference went "
                "into the moving variance, which keeps the predictions. To train as the source "
                f"did, write `epsilon={epsilon:g}` in your model, and repair again."
            )

    def weights(self) -> Weights:
        """The gathered weights by their paths in the user's model. A hinted weight wins."""
        weights = {}
        for path, by_role in self.by_role.items():
            for key, wanted in self.root[path].weights.items():
                if str(wanted.role) in by_role:
                    weight = by_role[str(wanted.role)]
                    weights[names.join(path, key)] = replace(weight, role=wanted.role)
        return weights | self.hinted

    def drops(self) -> Iterator[Step]:
        """A step for each of the export's weights that is not used, unless it is all zeros."""
        used = {path for weight in self.weights().values() for path in weight.recipe.sources()}
        for path in self.edit.objects:
            for weight in self._rebuilt_weights(path).values():
                lost = [source for source in weight.recipe.sources() if source not in used]
                if lost and np.any(weight.tensor):
                    yield Step("drop", lost[0], None, "the model has no place for it", "drop")


def _fills_every_weight(weights: Weights, model: Reference) -> bool:
    wanted = without_state(model.checkpoint.root).all_weights()
    return all(
        path in weights and weights[path].tensor.shape == weight.tensor.shape
        for path, weight in wanted.items()
    )


def _proof(own: from_trace.FromTrace, *, is_whole: bool) -> Proof:
    """What stands behind the filled model. Only a whole one has itself been run."""
    if not own.model:  # The graph was not run.
        return own.repair.plan._proof
    if is_whole:
        return proofs.of_a_run("the file's graph", len(own.feeds), trains_alike=None)
    return proofs.before(["the move into your model, with its losses"], own.repair.plan._proof)


def _from_rebuilt_model(
    saved: Checkpoint,
    own: from_trace.FromTrace,
    model: Reference,
    hinted: HintedWeights,
    fill: float | None,
) -> Repair:
    """Fill the user's model from `own`, the export's rebuilt model.

    If the layers can pair in several ways, the first that a run does not refute is taken.
    """
    own_plan = own.repair.plan
    (edit,) = [edit for edit in own_plan._edits if isinstance(edit, Rebuild)]
    rebuilt = layer_names.without_lost_names(edit.apply(saved), model.checkpoint)
    own_losses = [step for step in own_plan.steps if step.loss]
    assert saved.export.trace
    notes = [*saved.export.trace().notes, *own.notes_on_weights]
    problem = "several of its layers fit equally well."  # It stays if every answer is a tie.
    for matches in _answers(choice.pairing_with(rebuilt, model)):
        filler = _Filler(edit, rebuilt, model, hinted)
        for match in matches:
            if match.keys:  # It pairs some weights.
                filler.add(match)
        filler.neutralize_folded_normalizations()
        filler.move_biases_to_normalizations()
        filler.unfold_added_numbers()
        weights, drops = filler.weights(), list(filler.drops())
        is_whole = not drops and _fills_every_weight(weights, model)
        steps, warnings = list(filler.steps), list(hinted.warnings)
        if own.model and is_whole:  # There is an `own.model` only if the graph may be run.
            unfolding = Unfolding(
                own.model,
                model,
                weights,  # The unfolding changes them.
                filler.pairs,
                filler.normalization_after,
                has_channels_first=saved.format == "onnx",
            )
            if difference := unfolding.difference_on(own.feeds):
                problem = f"with its weights, {difference}."
                continue
            steps += unfolding.steps
        else:
            message = "The filled model was not run against the export."
            is_a_module = saved.export.trace().source == "the module"  # It has no file to name.
            fix = "verify(inputs=..., expected=...)" if is_a_module else f"verify({saved.label!r})"
            warnings.append(Finding("unchecked", "", message, fix))
        repair = filled(saved, weights, model, [*steps, *drops, *own_losses], warnings, fill)
        repair.plan._fits = own_plan._fits  # That fingerprint also has the export's graph.
        proof = _proof(own, is_whole=is_whole)
        plan = repair.plan._with(proof=proof, more_notes=[*notes, *filler.notes()])
        return repair._replace(plan=plan)
    other_way = ""
    classes = {live(node).base for _, node in model.checkpoint.root.walk()}
    if saved.format == "onnx" and (
        "Reshape" in classes or {"Flatten", "BatchNormalization"} <= classes
    ):
        other_way = (
            " If your model reshapes a vector into an image, or normalizes a flattened one, fill "
            "it from the state dict."
        )
    raise RepairError(
        f"it does not fit this model: {problem} Check that the model is the one that was "
        f"converted. `repair` without a model rebuilds the export as it is.{other_way}",
        file=saved.label,
    )


def repair_for(
    saved: Checkpoint,
    model: Reference,
    hints: Hints,
    custom: Mapping[str, Any],
    fill: float | None,
    *,
    may_run: bool,
) -> Repair:
    """Rebuild the export as a model of its own, and fill the user's model from that."""
    hinted = hinted_weights.take_out(hints, saved, model.checkpoint)
    classes = (live(node).base or "" for _, node in model.checkpoint.root.walk())
    # Rebuild it as the user's model is: with no clipping to quantized ranges, and with separable
    # convolutions as one layer only if that model has any.
    wishes = Wishes(
        clips=False,
        keeps_frozen=False,
        joins_separable=any(name.startswith("Separable") for name in classes),
    )
    try:
        own = from_trace.repair_from(
            saved, saved, custom, may_run=may_run, wishes=wishes, to_fill=model
        )
    except KerasFileError as error:
        if hinted.weights:  # They are all that is known of a graph that cannot be rebuilt.
            return filled(saved, hinted.weights, model, hinted.steps, hinted.warnings, fill)
        raise refusals.not_rebuilt(saved, error, refusal=None, has_run=may_run) from None
    return _from_rebuilt_model(saved, own, model, hinted, fill)

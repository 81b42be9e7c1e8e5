"""Hints that name one weight of a state dict or a graph, and not a whole layer."""

from __future__ import annotations

from typing import NamedTuple

from ..analysis.findings import Finding
from ..edits.steps import Step
from ..matching import fusion
from ..matching.hints import Hints, expand, paths_of
from ..model import addressing
from ..model.checkpoint import Checkpoint
from ..model.owned import OwnedWeight
from ..tensors import recipes
from ..tensors.surgery import only_regroups

_AS_STORED = (
    "this format stores a kernel's output axis first, and Keras last, so it would load transposed."
)


class HintedWeights(NamedTuple):
    """The weights that hints make, and the hints that are left.

    Attributes:
        weights: By the path of the model's weight that each is for.
        other_hints: Those that name modules or layers.
    """

    weights: dict[str, OwnedWeight]
    steps: list[Step]
    warnings: list[Finding]
    other_hints: Hints


def _recipes(
    sources: dict[str, tuple[int, ...]], shapes: list[tuple[int, ...]]
) -> list[recipes.Recipe]:
    """A recipe for each of the target `shapes`, from `sources`, which is {saved path: its shape}.

    One source is split into several targets, or several are fused into one. Never both at once.
    """
    source, source_shape = next(iter(sources.items()))
    target_shape = shapes[0]
    if len(shapes) > 1:
        return list(fusion.split(source, source_shape, shapes))
    if len(sources) > 1:
        return [fusion.fused(source, target_shape, sources)]
    if source_shape != target_shape and only_regroups(source_shape, target_shape):
        return [recipes.Reshaped(recipes.Saved(source), target_shape)]
    return [recipes.Saved(source)]


def take_out(hints: Hints, saved: Checkpoint, model: Checkpoint) -> HintedWeights:
    """Make the weights that the hints on single weights ask for, and set the other hints aside."""
    tensors = {path: weight.tensor for path, weight in saved.root.all_weights().items()}

    def is_for_weights(source: str | tuple[str, ...]) -> bool:
        if saved.export.trace:  # A graph has no modules that a hint could name.
            return True
        if not tensors.keys().isdisjoint(paths_of(source)):
            return True
        # A pattern such as "fc*.weight" is no key of the file, and still means single weights.
        return str(source).endswith((".weight", ".bias"))

    # A hint without a target says to drop its source, and is left to the pairing.
    weight_hints = {source: to for source, to in hints.items() if to and is_for_weights(source)}
    other_hints = {source: to for source, to in hints.items() if source not in weight_hints}
    is_state_dict = not saved.export.trace
    has_outputs_first = saved.export.kernels_start_with_outputs or is_state_dict
    weights, steps, warnings = {}, [], []
    for source, target in expand(weight_hints, saved, model).items():
        sources = dict(addressing.find_tensor(saved, word) for word in paths_of(source))
        targets = dict(addressing.find_tensor(model, word) for word in paths_of(target))
        source_shapes = {path: tensor.shape for path, tensor in sources.items()}
        target_shapes = [tensor.shape for tensor in targets.values()]
        for path, recipe in zip(targets, _recipes(source_shapes, target_shapes)):
            role, tensor = model.root.all_weights()[path].role, recipe.build(tensors)
            weights[path] = OwnedWeight(recipe, tensor, role)
            steps.append(Step("import", ", ".join(sources), path, "hinted"))
            # Transposing does not reorder a single row or a single column.
            is_a_matrix = sum(size > 1 for size in tensor.shape) > 1
            if has_outputs_first and role == "kernel" and is_a_matrix:
                fix = "leave out that hint, or check with `inputs` and `expected`"
                warnings.append(Finding("unchecked", next(iter(sources)), _AS_STORED, fix))
    return HintedWeights(weights, steps, warnings, other_hints)

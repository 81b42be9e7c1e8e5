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
    """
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
    """One for each of the target `shapes`. Only one of the two sides has several weights."""
    (source, old), new = next(iter(sources.items())), shapes[0]
    if shapes[1:]:
        return list(fusion.split(source, old, shapes))
    if len(sources) > 1:
        return [fusion.fused(source, new, sources)]
    saved = recipes.Saved(source)
    return [recipes.Reshaped(saved, new) if old != new and only_regroups(old, new) else saved]


def take_out(hints: Hints, saved: Checkpoint, model: Checkpoint) -> HintedWeights:
    tensors = {path: weight.tensor for path, weight in saved.root.all_weights().items()}

    def is_for_weights(source: str | tuple[str, ...]) -> bool:
        names_one = saved.export.trace or tensors.keys() & set(paths_of(source))
        return bool(names_one or str(source).endswith((".weight", ".bias")))

    chosen = {source: to for source, to in hints.items() if to and is_for_weights(source)}
    found = HintedWeights({}, [], [], {s: to for s, to in hints.items() if s not in chosen})
    is_turned = saved.export.kernels_start_with_outputs or not saved.export.trace
    for source, target in expand(chosen, saved, model).items():
        sources = dict(addressing.find_tensor(saved, word) for word in paths_of(source))
        targets = dict(addressing.find_tensor(model, word) for word in paths_of(target))
        shapes = {path: tensor.shape for path, tensor in sources.items()}
        for path, recipe in zip(targets, _recipes(shapes, [t.shape for t in targets.values()])):
            role = model.root.all_weights()[path].role
            found.weights[path] = weight = OwnedWeight(recipe, recipe.build(tensors), role)
            found.steps.append(Step("import", ", ".join(sources), path, "hinted"))
            if is_turned and role == "kernel" and 1 < len(weight.tensor) < weight.tensor.size:
                fix = "leave out that hint, or check with `inputs` and `expected`"
                found.warnings.append(Finding("unchecked", next(iter(sources)), _AS_STORED, fix))
    return found

"""Repairing a PyTorch state dict for a Keras model."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..analysis.dataflow import Dataflow
from ..analysis.dataflow_builder import DataflowBuilder
from ..analysis.findings import Finding
from ..base import names, text
from ..base.errors import about_file
from ..edits.steps import Step
from ..importers.state_dicts import flattening, layouts
from ..importers.state_dicts.modules import LINEAR, Module, modules_of
from ..importers.state_dicts.pairing import ModulePairing
from ..importers.state_dicts.places import Place, places_in
from ..matching.hints import Hints
from ..matching.planner import Repair
from ..model.checkpoint import Checkpoint, Node
from ..model.live import live
from ..model.owned import OwnedWeight
from ..model.training_state import without_state
from ..runtime.reference import Reference
from ..tensors import recipes
from . import hinted_weights
from .filling import filled
from .hinted_weights import HintedWeights

_PYTORCH_EPSILON = 1e-5


def _listed(layers: list[str]) -> str:
    """Such as `'conv' and 2 more layers`."""
    first, *others = layers
    more = f" and {text.count(len(others), 'more layer')}" if others else ""
    return f"{first!r}{more}"


def _warnings_on_defaults(model: Reference) -> Iterator[Finding]:
    """A warning for each setting in which Keras's defaults are not PyTorch's."""
    epsilons: dict[float, list[str]] = {}
    uneven, uneven_transposed = [], []  # The layers whose "same" padding differs between the ends.
    for path, node in model.checkpoint.root.walk():
        layer: Any = model.objects.get(path)
        built_in_class = live(node).base or ""
        epsilon = getattr(layer, "epsilon", _PYTORCH_EPSILON)
        # PyTorch's RMSNorm has no fixed default.
        has_a_default = "Normalization" in built_in_class and built_in_class != "RMSNormalization"
        if has_a_default and epsilon != _PYTORCH_EPSILON:
            epsilons.setdefault(epsilon, []).append(str(node.name))
        if getattr(layer, "padding", None) == "same" and np.max(getattr(layer, "strides", 1)) > 1:
            if "Transpose" not in built_in_class:
                uneven.append(str(node.name))
            elif np.any(np.subtract(layer.kernel_size, layer.strides) % 2):
                # It cuts off `kernel_size - strides` in all, and an odd number has no equal halves.
                uneven_transposed.append(str(node.name))
    for epsilon, layers in epsilons.items():
        message = (
            f"The epsilon of {_listed(layers)} is {epsilon:g}, and PyTorch's default is 1e-05."
        )
        yield Finding("unchecked", "", message, "give it the epsilon of the PyTorch module")
    if uneven:
        message = (
            f'With a stride, the "same" padding of {_listed(uneven)} is more at the end than at '
            "the start. PyTorch pads both sides alike."
        )
        yield Finding("unchecked", "", message, 'use a ZeroPadding layer and "valid"')
    if uneven_transposed:
        message = (
            f'The "same" padding of {_listed(uneven_transposed)} cuts more off the end than off '
            "the start. PyTorch cuts `padding` off both, and `output_padding` less off the end."
        )
        yield Finding("unchecked", "", message, 'use "valid", and then a Cropping layer')


def _warnings_on_square_kernels(modules: list[Module]) -> Iterator[Finding]:
    """A warning if the file stores some matrices as (in, out), and others could be either way."""
    if not any(module.is_stored_transposed for module in modules):
        return
    doubtful = [
        module.name
        for module in modules
        if module.kind == LINEAR and not module.is_stored_transposed
        if len(set(module.weights["weight"].tensor.shape)) == 1
    ]
    if doubtful:
        message = (
            f"Some matrices are stored as (in, out), like GPT-2's. That of {_listed(doubtful)} is "
            "square, and was taken for a Linear's (out, in)."
        )
        yield Finding("unchecked", "", message, "check with `inputs` and `expected`")


def _reorder_flattened(
    weights: dict[str, OwnedWeight], root: Node, flow: Dataflow | None
) -> tuple[list[Step], list[Finding]]:
    """Reorder, in `weights`, those that read a flattened image, whose channels PyTorch has first.

    Returns a step for each, and a warning for each layer whose values could not be followed.
    """
    if flow:
        reorderings, unsure, sequences = flattening.reorderings(flow, root)
    else:  # Without a dataflow, any Flatten in a model with convolutions may read an image.
        reorderings, sequences = [], []
        has_convolution = any("Conv" in (live(node).base or "") for _, node in root.walk())
        flattens = [str(node.name) for _, node in root.walk() if live(node).base == "Flatten"]
        unsure = flattens if has_convolution else []
    steps, warnings = [], []
    for reordering in reorderings:
        path, axis, order = reordering.weight, reordering.axis, reordering.order
        if path in weights and weights[path].tensor.shape[axis] == len(order):
            reordered = functools.partial(recipes.Reordered, axis=axis, order=order)
            weights[path] = weights[path].rewritten(reordered)
            steps.append(Step("reorder", None, path, "PyTorch has an image's channels first"))
    for name in dict.fromkeys(unsure):
        message = (
            f"{name!r} may order an image's values otherwise than PyTorch, and nothing was moved."
        )
        fix = "let it work on channels-first data, with a Permute"
        warnings.append(Finding("unchecked", "", message, fix))
    for name in sequences:
        message = (
            f"{name!r} is taken for PyTorch's `view(-1, channels, steps)`. The result is wrong if "
            "that had the steps first, and a transpose after it."
        )
        warnings.append(Finding("unchecked", "", message, "check with `inputs` and `expected`"))
    return steps, warnings


def _remark_on_slopes(module: Module, place: Place) -> str:
    """What to add to a step's reason if one slope fills many. Otherwise it is empty."""
    has_one_slope = [weight.tensor.size for weight in module.weights.values()] == [1]
    if place.base == "PReLU" and has_one_slope and place.shapes["weight"] != (1,):
        return "; each feature gets its one slope, and those will grow apart in training"
    return ""


def _sources_of(weights: Mapping[str, OwnedWeight]) -> list[str]:
    """The paths of the saved tensors that these weights are made from, each once."""
    paths = (path for weight in weights.values() for path in weight.recipe.sources())
    return list(dict.fromkeys(paths))


def _drops(
    saved: Checkpoint, modules: list[Module], weights: Mapping[str, OwnedWeight]
) -> Iterator[Step]:
    """A step for each saved weight that `weights` do not use, or one for a whole unused module.

    A tied weight is not dropped if the model has it under its other name.
    """
    stored = saved.root.all_weights()
    used = {id(stored[path].tensor) for path in _sources_of(weights)}  # Tied weights share an id.
    for module in modules:
        paths = _sources_of(module.weights)
        unused = [path for path in paths if id(stored[path].tensor) not in used]
        dropped = [module.name] if len(unused) == len(paths) else unused
        for path in dropped:
            yield Step("drop", path, None, "the model has no place for it", "drop")


def _unhinted(
    modules: list[Module], places: list[Place], hinted: HintedWeights
) -> tuple[list[Module], list[Place]]:
    """The modules and the layers that no hint on a single weight has touched."""
    taken = set(_sources_of(hinted.weights))

    def is_filled(place: Place) -> bool:
        return any(names.is_within(path, place.path) for path in hinted.weights)

    free_modules = [module for module in modules if taken.isdisjoint(_sources_of(module.weights))]
    return free_modules, [place for place in places if not is_filled(place)]


def _modules_and_places(saved: Checkpoint, root: Node) -> tuple[list[Module], list[Place]]:
    """The two sides to pair: the state dict's modules, and the model's layers that take one.

    In a state dict, an embedding looks like a Linear without a bias: each is one matrix called
    `weight`. So if no module is recognised as an embedding, the model's embeddings count as linear.
    """
    places = list(places_in(root))
    tables = [place for place in places if place.kind == "Embedding"]
    # Keras's attention layers keep their projections in EinsumDense layers.
    has_attention = any(place.kind == "EinsumDense" for place in places)
    modules = modules_of(saved, has_attention=has_attention, embedding_count=len(tables))
    if not any(module.kind == "Embedding" for module in modules):
        places = [replace(place, kind=LINEAR) if place in tables else place for place in places]
    return modules, places


def repair_for(
    saved: Checkpoint, model: Reference, hints: Hints, fill: float | None, trusts_order: bool
) -> Repair:
    """Pair the state dict's modules with the model's layers, and convert their weights.

    Without `trusts_order`, modules of one shape are a tie even if their names are numbered.
    """
    root = without_state(model.checkpoint.root)
    modules, places = _modules_and_places(saved, root)
    described, config = model.checkpoint, model.architecture
    flow = None
    if config:
        flow = DataflowBuilder(described, config, described.custom_classes).build(config)
    hinted = hinted_weights.take_out(hints, saved, described)

    weights: dict[str, OwnedWeight] = {}
    steps = []
    with about_file(saved.label):
        free_modules, free_places = _unhinted(modules, places, hinted)
        pairing = ModulePairing(saved, free_modules, free_places, described, flow, trusts_order)
        for place, (module, evidence) in pairing.pairs(hinted.other_hints).items():
            weights |= layouts.converted(module, place, root)
            reason = evidence + _remark_on_slopes(module, place)
            steps.append(Step("import", module.name, place.path, reason))
    reorder_steps, warnings = _reorder_flattened(weights, root, flow)
    warnings += [
        *_warnings_on_defaults(model),
        *_warnings_on_square_kernels(free_modules),
        *hinted.warnings,
    ]
    weights |= hinted.weights
    steps += [*reorder_steps, *hinted.steps, *_drops(saved, modules, weights)]
    repair = filled(saved, weights, model, steps, warnings, fill)
    return repair._replace(causes=["the weights are in PyTorch's layout", *repair.causes])

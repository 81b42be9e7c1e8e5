"""`delete_channels` and `prune`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...base import text
from ...base.errors import KerasFileError
from ...model import owners
from ...model.graph import Component, Value
from ...runtime.shapes import Spec
from ...tensors.tensor import BLOCK_BYTES, Tensor
from . import compile_settings, finding
from .coupled_channels import CoupledChannels, Source
from .narrowing import Narrowing, follow_with_noise_shapes
from .outcome import Outcome

_MOST_REASONS = 3
Specs = Callable[[], dict[Value, Spec]]


def parameters_in(model: Component) -> int:
    objects = (each for each in owners.place(model).values() if not each.is_training_state)
    return sum(weight.tensor.size for each in objects for weight in each.weights.values())


def _deleted(
    model: Component, coupled: CoupledChannels, sets: set[int], old: dict[Value, Spec], specs: Specs
) -> Outcome:
    narrowing, before = Narrowing(model, coupled, sets), parameters_in(model)
    narrowing.apply()
    follow_with_noise_shapes(old, specs)
    narrowed = [
        each.op.name for each in coupled.sources.values() if not narrowing.kept(each.labels).all()
    ]
    effect = (
        f"channels are deleted from {text.quoted(narrowed)}, which leaves "
        f"{parameters_in(model):,} of {before:,} parameters. The predictions change"
    )
    notes = []
    narrower = {at: each for at, each in coupled.outputs.items() if not narrowing.kept(each).all()}
    if narrower:
        effect += ", and an output has fewer entries, so its targets must too"
    for place, labels in narrower.items():
        kept = np.flatnonzero(narrowing.kept(labels)).tolist()
        notes += compile_settings.follow_classes(model, place, kept, len(labels))
    if mixing := [each.op.name for each in narrowing.affected() if each.way.mixes]:
        effect += (
            f". {text.quoted(mixing)} {'mix their' if mixing[1:] else 'mixes its'} channels, so "
            "the others change too, even if those gave nothing"
        )
    return Outcome(effect, notes=notes, loss="drop")


def delete_channels(model: Component, name: str, numbers: Sequence[int], specs: Specs) -> Outcome:
    old, found = specs(), finding.only_match(model, name)
    coupled, layer = CoupledChannels(model), found.layer.innermost
    while layer.graph:
        layer = layer.graph.output_values[0].layer.innermost
    made = [each for each in coupled.sources.values() if each.op.layer is layer]
    given = [
        each.way.outputs[0].labels
        for each in coupled.passed
        if each.op.layer is layer and each.way.outputs
    ]
    if not given:
        reason = coupled.obstacle_for(made[0].labels) if made else None
        if not reason and found.layer.name in coupled.without_labels:
            reason = "it is not known which of its weights belong to which channel"
        reason = reason or "no layer that we can narrow makes them"
        raise KerasFileError(f"the channels of {found.name!r} cannot be deleted: {reason}.")
    if outside := [number for number in numbers if not -len(given[0]) <= number < len(given[0])]:
        raise KerasFileError(
            f"{found.name!r} has {len(given[0])} channels, and so no channel {outside[0]}."
        )
    labels = given[0][list(numbers)]
    reason = coupled.obstacle_for(labels) if min(labels) >= 0 else "they come from a model's input"
    if reason:
        raise KerasFileError(f"those channels of {found.name!r} cannot be deleted: {reason}.")
    outcome = _deleted(model, coupled, set(coupled.sets_of(labels).tolist()), old, specs)
    also = set(np.flatnonzero(np.isin(coupled.sets_of(given[0]), coupled.sets_of(labels))).tolist())
    if more := sorted(also - {number % len(given[0]) for number in numbers}):
        outcome.notes.append(
            f"The channels {text.some_of([*map(str, more)])} of {found.name!r} are coupled to "
            "those, and go too."
        )
    return outcome


def _squares_along(tensor: Tensor, axis: int) -> np.ndarray:
    """For each entry along the axis, the sum of its squares. It reads a few rows at a time."""
    total, others = np.zeros(tensor.shape[axis]), tuple(n for n in range(tensor.ndim) if n != axis)
    step = max(1, BLOCK_BYTES // (8 * math.prod(tensor.shape[1:])))
    for start in range(0, len(tensor), step):
        stop = min(start + step, len(tensor))
        squares = np.square(tensor._rows(start, stop).astype("float32")).sum(others, "float64")
        total[slice(start, stop) if axis == 0 else slice(None)] += squares
    return total


def _importance(source: Source, coupled: CoupledChannels) -> np.ndarray:
    """The length of each channel's own filter, times the scale of a normalization after it."""
    weights, first = coupled.weights_of(source.op), source.labels[0]
    squares = np.zeros(len(source.labels))
    for each in (each for each in coupled.passed if each.op is source.op):
        for path, axis, labels in each.way.weight_axes:
            tensor = weights[path].tensor
            is_own = np.isin(labels, source.labels).all()
            if is_own and weights[path].role not in ("bias", "recurrent_kernel"):
                np.add.at(squares, labels - first, _squares_along(tensor, axis % tensor.ndim))
    importance = np.sqrt(squares)
    for each in coupled.passed:
        before = each.op.inputs[0].op
        follows = before is source.op or (before.is_substep and before.inputs[0].op is source.op)
        for path, _, labels in each.way.weight_axes if follows else ():
            scale = coupled.weights_of(each.op)[path]
            if scale.role in ("gamma", "scale") and scale.tensor.ndim == 1:
                factors = np.zeros(len(importance))
                np.add.at(factors, labels - first, np.abs(np.asarray(scale.tensor, "float64")))
                return importance * factors
    return importance


def _least_important(group: list[Source], coupled: CoupledChannels, fraction: float) -> set[int]:
    scores: dict[int, float] = {}
    for source in group:
        for each, score in zip(
            coupled.sets_of(source.labels).tolist(), _importance(source, coupled)
        ):
            scores[each] = scores.get(each, 0) + score
    # Each part of a split, and each layer of the group, keeps its best channel.
    parts = [
        tensor.labels
        for each in coupled.passed
        if each.op.kind in ("Split", "GetItem")
        for tensor in each.way.outputs
    ]
    spared = set()
    for labels in (*parts, *(source.labels for source in group)):
        if own := [each for each in coupled.sets_of(labels).tolist() if each in scores]:
            spared.add(max(own, key=scores.__getitem__))
    ranked = sorted(scores.keys() - spared, key=lambda each: (scores[each], each))
    return set(ranked[: round(fraction * len(scores))])


def prune(model: Component, fraction: float, pattern: str | None, specs: Specs) -> Outcome:
    old, coupled = specs(), CoupledChannels(model)
    chosen = None
    if pattern is not None:
        chosen = {part for found in finding.matching(model, pattern) for part in found.layer.walk()}
    at_outputs = {
        each for labels in coupled.outputs.values() for each in coupled.sets_of(labels).tolist()
    }
    sets: set[int] = set()
    left: dict[str, list[str | None]] = {}
    for group in coupled.groups():
        labels = np.concatenate([source.labels for source in group])
        if chosen is not None and not any(source.op.layer in chosen for source in group):
            continue
        if reason := coupled.obstacle_for(labels):
            left.setdefault(reason, []).append(group[0].op.name)
        elif at_outputs.isdisjoint(coupled.sets_of(labels).tolist()):
            sets |= _least_important(group, coupled, fraction)
    if coupled.without_labels and pattern is None:
        reason = "it is not known which of its weights belong to which channel"
        left.setdefault(reason, []).extend(coupled.without_labels)
    sentences = [
        f"{text.quoted(layers)} {'stay' if layers[1:] else 'stays'} whole: {reason}"
        for reason, layers in left.items()
    ]
    if sentences[_MOST_REASONS:]:
        others = [layer for layers in list(left.values())[_MOST_REASONS:] for layer in layers]
        sentences[_MOST_REASONS:] = [f"The same goes for {text.quoted(others)}"]
    if not sets:
        why = (
            ". ".join(sentences)
            or "That share of each layer is less than one channel, or they give its outputs"
        )
        raise KerasFileError(f"it has nothing to prune. {why}.")
    outcome = _deleted(model, coupled, sets, old, specs)
    outcome.effect = ". ".join(
        [outcome.effect, "Fine-tune it to win its accuracy back", *sentences]
    )
    return outcome

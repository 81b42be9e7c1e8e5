"""What the trace of a training run shows of the layers that act only in training.

The model is rebuilt from the trace of a prediction, in which Dropout and its kin do nothing. The
other trace shows which of them the code called with `training=False`, and where those stood that
left no operation behind.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from ....model import layer_facts
from ....model.graph import Component
from ....model.trace import (
    FIXED_DRAWS,
    Port,
    Trace,
    TracedLayer,
    TracedOp,
    Training,
    upstream,
    without_identities,
)
from .dropout import dropout_ending_in
from .regions import Region, regions_of

Upgrader = Callable[[TracedLayer, Port], Component | None]


def only_trains(layer: TracedLayer) -> bool:
    """Whether the layer does nothing outside training, as a Dropout does."""
    return layer_facts.of(layer.entry["class_name"]).outside_training is not None


def _normalizes_batches(layer: TracedLayer | None) -> bool:
    return layer is not None and layer.entry["class_name"].endswith("BatchNormalization")


def is_in_training(region: Region, random_ops: Collection[TracedOp] = ()) -> bool:
    """Whether this call of a layer does what the layer does with `training=True`."""
    if _normalizes_batches(region.layer):
        # It takes the batch's own statistics, in a fused operation or by a Mean.
        return any(op.attributes.get("is_training") or op.type == "Mean" for op in region.ops)
    # Any other layer shows it by drawing random numbers. `FIXED_DRAWS` lists those operations.
    return any(op.type in FIXED_DRAWS or op in random_ops for op in region.ops)


def _calls(trace: Trace) -> Iterator[tuple[TracedLayer, Region]]:
    """Yields each call of a recorded layer, at any depth, as (layer, region)."""
    for outermost in regions_of(trace.ops, trace.layers):
        yield from ((region.layer, region) for region in outermost.walk() if region.layer)


def switched_off(trace: Trace) -> set[int]:
    """The numbers of the layers that stay as in a prediction when the model trains."""
    training = trace.training(True)
    if training is None:
        return set()
    called, active = set(), set()
    for layer, region in _calls(training.trace):
        called.add(layer.number)
        # A frozen BatchNormalization rests by itself, and is to wake up if it is unfrozen.
        is_frozen = _normalizes_batches(layer) and not layer.trains
        if is_frozen or is_in_training(region, training.random_ops):
            active.add(layer.number)
    return called - active


class Insertion(NamedTuple):
    """A layer to put back. `holders` has the names of the layers whose code called it."""

    layer: Component
    holders: tuple[str, ...]


class _Stretch(NamedTuple):
    """Operations of the training run that turn `given` into `result`, and are in no prediction."""

    given: Port
    result: Port
    ops: set[TracedOp]
    insertion: Insertion


def _recorded_layers(trace: Trace, training: Training, upgrade: Upgrader) -> Iterator[_Stretch]:
    """Yields a stretch for each training-only layer in custom code, such as a GaussianNoise.

    `idle_layers.py` puts back those that a model's config places.
    """
    in_predictions = {layer.name: layer for layer, _ in _calls(trace)}
    whole_model = trace.layers[0]
    in_predictions[whole_model.name] = whole_model
    for traced, region in _calls(training.trace):
        innermost_holder_name = traced.holders[-1]
        holder = in_predictions.get(innermost_holder_name)
        is_in_a_config = holder is not None and holder.entry["class_name"] in layer_facts.MODELS
        if not only_trains(traced) or traced.name in in_predictions or is_in_a_config:
            continue
        # A "resource" is the handle of a variable, and no input of the layer.
        sources = [port for port in region.sources if port.dtype != "resource"]
        if len(sources) != 1 or not is_in_training(region, training.random_ops):
            continue
        if layer := upgrade(traced, sources[0]):
            insertion = Insertion(layer, traced.holders)
            result = Port(region.ops[-1])  # The last operation gives the layer's output.
            yield _Stretch(sources[0], result, set(region.ops), insertion)


def _dropout_functions(trace: Trace, training: Training) -> Iterator[_Stretch]:
    """Yields a stretch for each call such as `tf.nn.dropout(x, 0.1) if training else x`."""
    if any(op.type in FIXED_DRAWS for op in trace.ops):
        return  # Dropout that acts in predictions too is in the model already.
    of_built_in_layers = {
        op
        for layer, region in _calls(training.trace)
        if layer.entry["class_name"] in layer_facts.BUILT_IN_CLASSES - layer_facts.MODELS
        for op in region.ops
    }
    for op in training.trace.ops:
        if op not in of_built_in_layers and (dropout := dropout_ending_in(op)):
            # The operations between the dropout's input and its result.
            ops = set(upstream([Port(op)])) - set(upstream([dropout.given]))
            yield _Stretch(dropout.given, Port(op), ops, Insertion(dropout.layer(), op.scope))


def _counterparts(trace: Trace, training: Training) -> dict[TracedOp, TracedOp]:
    """{an operation of the training run: the same one in a prediction}, where names tell."""
    whole_model = trace.layers[0]
    prefix = f"{whole_model.name}/"  # A prediction's names start with it, unlike those of training.
    predicting = {(op.name.removeprefix(prefix), op.type): op for op in trace.ops}
    keys = {op: (op.name, op.type) for op in training.trace.ops}
    counts = Counter(keys.values())
    counterparts = {
        op: predicting[key] for op, key in keys.items() if counts[key] == 1 and key in predicting
    }
    return counterparts | dict(zip(training.trace.input_ops, trace.input_ops))


def _users(outputs: list[Port]) -> dict[Port, set[TracedOp]]:
    """The operations that use each tensor on the way to the outputs, seen through identities."""
    users: dict[Port, set[TracedOp]] = {}
    for op in upstream(outputs):
        if op.type != "Identity":
            for port in op.inputs:
                users.setdefault(without_identities(port), set()).add(op)
    return users


def insertions(trace: Trace, upgrade: Upgrader) -> dict[Port, list[Insertion]]:
    """For a tensor of a prediction, the layers that it goes through in training before any use."""
    training = trace.training(True)
    if training is None or not training.random_ops:
        return {}
    users = _users(training.outputs)
    counterparts = _counterparts(trace, training)
    stretches = [*_recorded_layers(trace, training, upgrade), *_dropout_functions(trace, training)]
    by_anchor: dict[Port, list[Insertion]] = {}
    # A stretch is a run of operations that only the training graph has, such as a dropout. Its
    # anchor is the tensor of the prediction graph after which it is put back. A stretch that
    # follows another has the same anchor, so this keeps the anchor of each stretch's result.
    anchors: dict[Port, Port] = {}
    for stretch in sorted(stretches, key=lambda stretch: stretch.result.op.position):
        given = without_identities(stretch.given)
        anchor = anchors.get(given)
        if anchor is None and given.op in counterparts:
            anchor = Port(counterparts[given.op], given.number)
        is_the_only_user = users.get(given, set()) <= stretch.ops
        if anchor is not None and is_the_only_user:
            by_anchor.setdefault(anchor, []).append(stretch.insertion)
            anchors[without_identities(stretch.result)] = anchor
    return by_anchor

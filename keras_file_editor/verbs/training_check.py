"""Whether a repaired model trains as the file's did, and what to tell where it does not.

A difference in training never stops a repair, since the predictions are right. It is named with
its layer, and with what restores it.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..base import text
from ..base.errors import KerasFileError
from ..importers.graphs.closeness import is_close
from ..importers.graphs.recorded import penalties
from ..importers.graphs.recorded.regions import layer_name_of
from ..importers.graphs.samples import Sample
from ..model import layer_facts
from ..model.trace import FIXED_DRAWS, Port, Trace, Training, without_identities
from ..runtime import run
from ..versions.passes.spreading_training import SPREADS
from .trace_check import Check

_USE_A_PORT = "give the ported class in `custom_objects`"


class TrainingResult(NamedTuple):
    """`is_same` is None if the two sides could not be compared."""

    is_same: bool | None
    notes: list[str]


def _statements_to_freeze_again(model: Any) -> dict[str, str]:
    """{the name of a frozen layer that has weights which train: the Python that freezes it}"""
    if not model.trainable:
        return {}
    pending = [(layer, "model") for layer in model.layers]  # (a layer, the Python for its holder)
    statements = {}
    for layer, holder in pending:  # The layers of a nested model join the end of the list.
        access = f"{holder}.get_layer({layer.name!r})"
        if hasattr(layer, "get_layer"):
            pending += [(inner, access) for inner in layer.layers]
        elif not layer.trainable and any(weight.trainable for weight in layer.weights):
            statements[layer.name] = f"for w in {access}.weights: w.trainable = False"
    return statements


def notes_on_frozen_layers(model: Any) -> Iterator[str]:
    """Notes on what Keras 3 does otherwise with a frozen layer.

    It makes the parts of a MultiHeadAttention after it has read the layer's `trainable`, so they
    train. And it leaves the regularizer of a frozen weight out of the loss.
    """
    regularized = [w for w in model.weights if w.regularizer is not None and not w.trainable]
    if regularized:
        # A weight's path ends with its layer and its role, as in `encoder/dense/kernel`.
        owners = text.quoted(weight.path.split("/")[-2] for weight in regularized)
        yield (
            f"Keras 3 leaves the regularizers of the frozen {owners} out of the loss. That lowers "
            "the number that it reports, and changes no gradient."
        )
    if statements := _statements_to_freeze_again(model):
        first, *others = statements.values()
        yield (
            f"Keras 3 unfreezes {text.quoted(statements)} whenever it loads the model. "
            "To freeze it again, "
            f"run `{first}`{', and the same for the others' if others else ''}."
        )


def _has_draws_of_its_own(trace: Trace, training: Training) -> bool:
    """Whether training uses random numbers in a way that cannot be made equal on both sides.

    Each Keras turns random numbers into a rotation, for one, in its own way.
    """
    classes = (layer_facts.of(layer.entry["class_name"]) for layer in trace.layers)
    # That marks the augmentation layers, such as RandomRotation. A Dropout "returns its input".
    augments = any(facts.outside_training == "casts its input" for facts in classes)
    if augments and training.random_ops:
        return True
    return any("Random" in op.type and op.type not in FIXED_DRAWS for op in training.random_ops)


def _shows_the_real_model(trace: Trace, sample: Sample) -> bool:
    """Whether the file's training function, with `training=False`, gives the trace's own outputs.

    If not, it is no fair measure: Keras 2 traces its layers one by one, which can lose their masks.
    """
    at_inference = trace.training(False)  # None if the file has no training function.
    if at_inference is None:
        return False
    values = at_inference.trace.runner(has_fixed_draws=True)(sample.inputs, at_inference.outputs)
    return all(
        is_close(values[ours], sample.values[theirs], trace.is_rounded)
        for ours, theirs in zip(at_inference.outputs, trace.output_ports)
    )


def _layers_of(ports: list[Port], trace: Trace) -> str:
    """The quoted names of the layers that these values come from."""
    return text.quoted(layer_name_of(without_identities(port).op, trace.layers) for port in ports)


def _added_losses(training: Training) -> list[Port]:
    """The penalties that came from `add_loss`, and not from an activity regularizer."""
    scopes = {port: without_identities(port).op.scope for port in training.penalties}
    return [port for port, scope in scopes.items() if "ActivityRegularizer" not in scope]


def _note_on_added_losses(added: list[Port], trace: Trace) -> str:
    return (
        f"What {_layers_of(added, trace)} added to the loss is left out. To train with it, call "
        f"`self.add_loss(...)` in a Keras 3 layer, and {_USE_A_PORT}."
    )


def _regularizers_that_count(trace: Trace, training: Training) -> list[Port]:
    """The regularizers, without those of frozen weights, which Keras 3 leaves out of the loss."""
    frozen = {path for layer in trace.layers if not layer.trains for path in layer.weights}
    weights = {port: penalties.weight_behind(port) for port in training.regularizers}
    # A regularizer whose weight is not known is kept.
    return [
        port
        for port, weight in weights.items()
        if not weight or (weight.trains and weight.path not in frozen)
    ]


def _notes_on_penalties(
    got: float, trace: Trace, training: Training, values: Mapping[Port, np.ndarray]
) -> Iterator[str]:
    """Notes on why `got`, the sum of the repaired model's losses, is not the trace's sum.

    The likely causes are tried in turn: what `add_loss` added, the author's own regularizers, and
    then any others.
    """
    regularizers = _regularizers_that_count(trace, training)

    def total(ports: list[Port]) -> float:
        return sum(float(values[port].sum()) for port in ports)

    traced_total = total([*regularizers, *training.penalties])

    def is_right_without(ports: list[Port]) -> bool:
        wanted = traced_total - total(ports)
        tolerance = 3e-2 if trace.is_rounded else 1e-3  # Wider if the trace has low precision.
        return math.isclose(got, wanted, rel_tol=tolerance, abs_tol=1e-7)

    if is_right_without([]):
        return
    added = _added_losses(training)
    unknown = [port for port in regularizers if not penalties.known_regularizer(port)]
    if added:
        yield _note_on_added_losses(added, trace)
    if is_right_without(added):
        return
    if unknown:
        yield (
            f"The regularizer of {_layers_of(unknown, trace)} is no L1 or L2, and is left "
            "out. To train with it, set `weight.regularizer = your_function` on that weight."
        )
    if not is_right_without([*added, *unknown]):
        activity_regularizers = [port for port in training.penalties if port not in added]
        others = activity_regularizers or regularizers
        before = traced_total - total(added)
        yield (
            f"The regularizers of {_layers_of(others, trace)} add {got:.3g} to the loss of a drawn "
            f"batch, and not {before:.3g} as before. Set a weight's again before `fit`, as "
            "`weight.regularizer`. For one on an output, put an `ActivityRegularization` after the "
            "layer with `insert_layer`."
        )


def _notes_on_updates(check: Check, training: Training) -> Iterator[str]:
    """A note on the custom layers that updated a weight of their own in training.

    Once such a layer has been rebuilt as operations, it no longer updates its statistics.
    """
    if not check.rebuilt:
        return
    names = []
    for path in sorted(training.trace.assigned):
        # A layer's `weights` include its sublayers', so these go from the whole model inwards.
        holders = [layer for layer in check.trace.layers if path in layer.weights]
        if not holders:
            continue
        owner = holders[-1]  # The innermost.
        # The table knows the weights of built-in classes only, and those still update theirs.
        is_built_in = bool(layer_facts.of(owner.entry["class_name"]).weights)
        is_the_model = len(holders) == 1  # The model's own code always becomes operations.
        became_operations = is_the_model or owner.name in check.rebuilt.from_operations
        if became_operations and not is_built_in:
            names.append(owner.name)
    if names:
        yield (
            f"{text.quoted(names)} changed a weight of its own in training, and no longer does. To "
            f"train as before, port its code, and {_USE_A_PORT}."
        )


def _compare(check: Check, training: Training) -> TrainingResult:
    """Run both sides in training mode on one sample, and compare their outputs and losses."""
    trace, sample = check.trace, check.samples.first
    runner = training.trace.runner(has_fixed_draws=True)
    values = runner(sample.inputs, training.trace.output_ports)
    outputs = check.outputs_for(sample, training=True)
    losses = sum(float(loss.sum()) for loss in run.arrays_in(check.model.model.losses))
    wanted = [values[port] for port in training.outputs]
    notes = list(_notes_on_penalties(losses, trace, training, values))
    are_close = all(is_close(*pair, trace.is_rounded) for pair in zip(outputs, wanted))
    if len(outputs) != len(wanted) or not are_close:

        def fetch(ports: Any) -> Mapping[Port, np.ndarray]:
            return runner(sample.inputs, ports)

        name = check.first_differing_layer(training.trace, sample, fetch, training=True)
        notes.append(
            f"In training, {repr(name) if name else 'the model'} computes something else than it "
            f"did. Predictions are the same. To train as before, port its code, and {_USE_A_PORT} "
            "or put the layer in its place with `replace_layer`."
        )
    if notes and not _shows_the_real_model(trace, sample):
        # The regularizers of weights depend on no mask, so those can still be compared.
        weights = (w for w in check.model.model.trainable_weights if w.regularizer is not None)
        losses = sum(float(run.arrays_in(w.regularizer(w.value))[0]) for w in weights)
        notes = list(_notes_on_penalties(losses, trace, training._replace(penalties=[]), values))
        return TrainingResult(is_same=False if notes else None, notes=notes)
    return TrainingResult(is_same=not notes, notes=notes)


def _is_said_better(note: str, already_said: list[str]) -> bool:
    """Whether a rule has named the cause of the difference that a run has found."""
    if "`ActivityRegularization`" in note:  # The last note of `_notes_on_penalties`.
        return any(".activity_regularizer = " in line for line in already_said)
    # A note on a layer starts with its name, as in "In training, 'encoder' computes ...".
    name = note.removeprefix("In training, ").partition(" computes")[0]
    return any(f"BatchNormalization in {name}" in line for line in already_said)


def compare_training(check: Check, already_said: Iterable[str]) -> TrainingResult:
    """Whether the model that `check` holds trains as its trace does, with notes on what differs.

    Call this last: a training run changes that model's statistics.

    Args:
        already_said: The plan's notes and reasons, which may explain a difference.
    """
    already_said = list(already_said)
    # The pass `spreading_training` has said that some layers stay as in a prediction during `fit`.
    is_known_to_differ = any(SPREADS in line and "`fit`" in line for line in already_said)
    training = check.trace.training(True)  # None if the file has no training function.
    if training is None:
        return TrainingResult(None, [])
    result = TrainingResult(None, [])
    if is_known_to_differ:
        result = TrainingResult(False, [])
    elif not _has_draws_of_its_own(check.trace, training):
        # The training run may have an operation that is not among those that we run.
        with contextlib.suppress(KerasFileError):
            result = _compare(check, training)
    notes = [note for note in result.notes if not _is_said_better(note, already_said)]
    notes += _notes_on_updates(check, training)
    # Even without a run, it shows that `add_loss` is lost if the model has no losses at all.
    added = _added_losses(training)
    was_not_compared = not result.notes and not result.is_same
    if was_not_compared and added and not check.model.model.losses:
        notes.append(_note_on_added_losses(added, check.trace))
    return TrainingResult(False if notes else result.is_same, notes)

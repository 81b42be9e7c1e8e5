"""Repairing a file by rebuilding its model from a traced graph, and checking that against it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ..base import text
from ..base.errors import KerasFileError
from ..edits.fingerprint import Fingerprint, graph_digests, values_digest
from ..edits.model import channels
from ..edits.plan import Plan
from ..edits.rebuild import Rebuild, as_placed
from ..edits.steps import Parameters, Step
from ..importers.graphs.rebuild import AS_IT_IS, Rebuilt, Wishes, rebuild, require_rebuildable
from ..importers.graphs.samples import Samples
from ..matching.planner import Repair
from ..model import owners
from ..model.checkpoint import Checkpoint
from ..model.config import read_nested, write_config
from ..model.graph import Component
from ..model.provenance import Layout
from ..model.trace import REBUILT, Trace, listed_by_place, upstream
from ..runtime import built_ins
from ..runtime.build import require_compilable
from ..runtime.keras_internals import import_keras
from ..runtime.original import Original
from ..runtime.reference import Reference
from ..versions import migrate, pass_order
from ..versions.interface import Migration, output_names_in_keras_2
from ..versions.passes import compile_settings, output_losses
from ..versions.passes.masks import note_on_unmasked_loss
from . import proofs, references
from .trace_check import Check, may_squeeze_a_free_axis
from .training_check import compare_training, notes_on_frozen_layers

_UNCHECKED = (
    "The model was rebuilt from its trace, and not checked against that, because only `repair` "
    "and `verify` run a graph."
)


class MayRun(NamedTuple):
    """Permission to run the file's traced graph, and its `Original` if the user gave one.

    `trusts_order` is False once a recording has refuted the order that numbered names suggest.
    """

    original: Original | None = None
    trusts_order: bool = True


class Suspect(NamedTuple):
    """The model that the config describes has been run against the trace, and differs from it."""

    samples: Samples
    description: str


def _add_compile_settings(
    saved: Checkpoint, custom: Mapping[str, Any], rebuilt: Rebuilt
) -> list[str]:
    """Give the model the file's compile settings if Keras can use them. Returns any notes."""
    config = saved.config.value if saved.config else {}
    training = migrate.with_plain_lists(saved.training_config)
    settings = compile_settings.settings_of(migrate.with_plain_lists(config), training)
    if not settings:
        return []
    # The passes upgrade whole models, so the settings go through them on an empty one.
    holder = Component("Functional", {}, {"compile_config": read_nested(settings)})
    # A file that states no version is taken to be from the last Keras 2.
    writer = replace(saved.provenance, version=saved.provenance.version or (2, 15))
    migration = Migration(holder, writer, custom)
    try:
        migrate.run(pass_order.PASSES, migration)
        upgraded = write_config(holder).get("compile_config")
        require_compilable(upgraded, custom)
    except KerasFileError as error:
        return [f"The compile settings are left out: {error.reason}"]
    notes = migration.left_out
    if upgraded and not migration.has_refused:
        rebuilt.model.fields["compile_config"] = holder.fields["compile_config"]
        old_names = output_names_in_keras_2(saved.architecture or holder)
        if not old_names and rebuilt.model.graph:  # A subclassed model numbered its outputs.
            count = len(rebuilt.model.graph.output_values)
            old_names = [f"output_{number + 1}" for number in range(count)]
        finds_logits = writer.is_at_least(2, 4)  # Its losses went back from a softmax to logits.
        notes += output_losses.fit_to_outputs(rebuilt.model, old_names, finds_logits)
    return [*notes, "The optimizer's state is left out, so it starts afresh, as Keras will warn."]


def _edit(rebuilt: Rebuilt) -> Rebuild:
    """The edit that replaces the file's contents by the rebuilt model and its weights."""
    objects = as_placed(owners.place(rebuilt.model))
    metadata: dict[str, Any] = {
        "keras_version": built_ins.version(),
        REBUILT: list(rebuilt.from_operations),
    }
    config = write_config(rebuilt.model)
    metadata |= rebuilt.origins
    return Rebuild(objects, config=config, metadata=metadata, keeps_compile_settings=False)


def _rebuild_and_check(
    traced: Checkpoint,
    trace: Trace,
    custom: Mapping[str, Any],
    suspect: Suspect | None,
    wishes: Wishes,
) -> Check:
    """Rebuild the model until it gives the trace's outputs, and return the check that passed.

    First each recorded layer and each pattern is taken at its word, unless the config is suspect
    already. If that fails, a careful rebuild tries each layer by itself, and on the sample that
    showed the difference.
    """
    samples = suspect.samples if suspect else Samples(trace)
    # Whether each attempt is careful. A second careful one has the sample that the first failed on.
    attempts = (True, True) if suspect else (False, True, True)
    problem, has_failed = None, False
    for is_careful in attempts:
        try:
            rebuilt = rebuild(traced, trace, samples, custom, is_careful=is_careful, wishes=wishes)
            # The graph runs first, so that its weights and the model's take turns in memory.
            samples.draw_all()
            model = references.loaded(_edit(rebuilt).apply(traced), custom)
        except KerasFileError:
            if is_careful:
                raise
            continue
        check = Check(model, trace, samples, rebuilt)
        difference = check.first_difference()
        if difference is None:
            return check
        problem, has_failed = difference.description, not difference.has_run
        is_a_new_sample = samples.learn_from(difference.sample)
        if is_careful and not is_a_new_sample:  # Another attempt would end in the same way.
            break
    sizes = [size for op in trace.input_ops for size in (op.shapes[0] or ())[1:]]
    advice = " An export with fixed sizes may get past it." if None in sizes else ""
    if has_failed and samples.has_branches and None in sizes:
        raise KerasFileError(
            "the rebuilt model fails at a size that the graph takes. It runs both sides of a "
            f"branch, and one of them may work only at some sizes.{advice}"
        )
    if any(samples.computes_with_64_bits):
        raise KerasFileError(
            f"when the rebuilt model is run against the graph, {problem}. The graph computes with "
            "whole numbers in 64 bits, and Keras in 32. Do that arithmetic outside the model."
        )
    raise KerasFileError(
        f"when the rebuilt model is run against the graph, {problem}. That is a gap in "
        f"keras-file-editor.{advice}"
    )


def _steps(rebuilt: Rebuilt, suspect: Suspect | None) -> Iterator[Step]:
    by_class: dict[str, list[str]] = {}
    for name, class_name in rebuilt.from_operations.items():
        by_class.setdefault(class_name, []).append(name)
    for class_name, layers in by_class.items():
        source = text.count(len(layers), "layer") if len(layers) > 1 else layers[0]
        yield Step("rebuild", source, None, f"{class_name}, from the operations of its trace")
    reason = "built-in layers and Keras operations, from its graph"
    if suspect:
        reason += f"; when it is built from its config, {suspect.description}"
    yield Step("rebuild", "the model", None, reason)


def _unused_weights(trace: Trace, traced: Checkpoint, edit: Rebuild) -> list[str]:
    """The paths of the model's weights, other than scalars, that no output depends on."""
    placed = (weight for owned in edit.objects.values() for weight in owned.weights.values())
    used = {path for weight in placed for path in weight.recipe.sources()}
    weights = traced.root.all_weights()
    if not trace.layers:
        return []
    whole_model = trace.layers[0]  # Its `weights` include those of all its layers.
    unused = [path for path in sorted(whole_model.weights) if path not in used]
    return [path for path in unused if path in weights and weights[path].tensor.shape != ()]


def _notes(rebuilt: Rebuilt, trace: Trace) -> Iterator[str]:
    """What the user should know of how the rebuilt model differs from its source."""
    yield from (*trace.notes, *rebuilt.notes)
    if squeezes := [op for op in upstream(trace.output_ports) if may_squeeze_a_free_axis(op)]:
        yield (
            f"No axis is given to the {listed_by_place(squeezes)}, so the graph also drops a free "
            "axis whose size happens to be 1, as in a batch of one sample. "
            "The model keeps that axis."
        )
    if unused := [op.name for op in trace.input_ops if op not in rebuilt.inputs]:
        yield f"No output depends on {text.quoted(unused)}, so the model no longer takes that."
    is_from_keras = bool(trace.layers)  # Only Keras records its layers beside the graph.
    for ends, verb in (trace.inputs, "takes"), (trace.outputs, "gives"):
        if not is_from_keras and isinstance(ends, dict) and len(ends) > 1:
            yield (
                f"The model {verb} a dict with the keys {text.quoted(sorted(ends))}. The file "
                "does not say in which order the original listed them, so go by name and use no "
                "list."
            )
    if not is_from_keras and channels.has_them_first_at_its_ends(rebuilt.model):
        yield (
            "The model takes and gives its channels first, as its source did. To have them last, "
            "use `to_channels_last` (`edit --channels-last`)."
        )
    if rebuilt.lost_layers:
        yield (
            f"These only acted in training, and are left out: {text.quoted(rebuilt.lost_layers)}. "
            "`insert_layer` puts such a layer back."
        )
    if rebuilt.lost_gradients:
        yield (
            f"{text.quoted(rebuilt.lost_gradients)} had a gradient of its own, which the file "
            "does not hold. To train with it, port the layer with `keras.ops.custom_gradient`, and "
            "give its class in `custom_objects`."
        )


def _notes_on_masks(check: Check) -> Iterator[str]:
    """A note on the outputs whose loss may have lost a mask.

    A trace does not say which tensors carried a mask, but an output for each step may have.
    """
    outputs = check.model.model.outputs
    sequences = (x for x in outputs if len(x.shape) > 2)  # Such as (batch, steps, features).
    unmasked = (x for x in sequences if getattr(x, "_keras_mask", None) is None)
    names = [x._keras_history.operation.name for x in unmasked]
    is_from_keras = bool(check.trace.layers)  # Only there did a mask reach the loss.
    if names and is_from_keras and check.trace.makes_masks:
        yield note_on_unmasked_loss(text.quoted(names))


def _notes_on_64_bits(check: Check) -> Iterator[str]:
    inputs = zip(check.trace.input_ops, check.samples.computes_with_64_bits)
    if names := [op.name for op, is_affected in inputs if is_affected]:
        yield (
            f"Keras computes with {text.quoted(names)} in 32 bits, where the source had 64. Do the "
            "arithmetic outside the model if a value or a product can pass 2**31."
        )
    if names := [op.name for op in check.trace.input_ops if op.dtypes[0] == "float64"]:
        yield (
            f"Only on TensorFlow does Keras keep {text.quoted(names)} in float64. On the other "
            "backends, do any arithmetic that needs more than seven digits outside the model."
        )


def _notes_on_lengths(check: Check) -> Iterator[str]:
    if lengths := check.samples.only_lengths:
        names = text.quoted(check.trace.input_ops[number].name for number in lengths)
        yield (
            f"The file declares a free length for {names}, but its graph works only at "
            f"{max(lengths.values())}, so the model takes that. From PyTorch, `from_torch` with "
            "`shapes` can keep it free."
        )
    if check.rejects_the_smallest_input:
        yield "The graph has an answer for a free size of 1, and the model needs a larger input."
    elif check.differs_on_an_empty_sequence():
        yield "The graph has an answer for a length of 0, and the model needs at least one step."


class FromTrace(NamedTuple):
    """A repair, and if the graph was run, the loaded model and some inputs of that check."""

    repair: Repair
    model: Reference | None
    feeds: list[list[np.ndarray]]
    notes_on_weights: list[str]


def _fingerprint(saved: Checkpoint, *, has_own_graph: bool) -> Fingerprint:
    """What another file must share with this one for the plan to fit it too."""
    fits = Fingerprint.of(saved)
    if saved.provenance.layout is Layout.EXPORT:  # Its weights cannot be told from its constants.
        fits = msgspec.structs.replace(fits, values=values_digest(saved))
    if has_own_graph:
        graph, subgraphs = graph_digests(saved)
        signature = saved.export.signature
        fits = msgspec.structs.replace(fits, graph=graph, subgraphs=subgraphs, signature=signature)
    return fits


def _parameter_count(model: Component) -> int:
    count = 0
    for layer in model.walk():
        for owned in layer.objects.values():
            count += sum(weight.tensor.size for weight in owned.weights.values())
    return count


def _fate_of_weights(
    trace: Trace, traced: Checkpoint, rebuilt: Rebuilt, edit: Rebuild
) -> tuple[list[Step], Parameters]:
    """(steps for the weights that are left out or dequantized, how many parameters are kept)"""
    weights, unused = traced.root.all_weights(), dict(trace.unused_parameters)
    for path in _unused_weights(trace, traced, edit):
        unused[weights[path].stored_name or path] = weights[path].tensor.size
    steps = []
    if unused:
        names = text.some_of([*map(repr, unused)])
        steps.append(Step("leave out", None, None, f"no output depends on the weights {names}"))
    if trace.has_quantized_weights:
        reason = "its quantized weights become floats, and nothing is rounded any more"
        steps.append(Step("dequantize", None, None, reason, "cast"))
    return steps, Parameters(_parameter_count(rebuilt.model), sum(unused.values()))


def repair_from(
    traced: Checkpoint,
    saved: Checkpoint,
    custom: Mapping[str, Any],
    *,
    may_run: bool,
    suspect: Suspect | None = None,
    wishes: Wishes = AS_IT_IS,
    to_fill: Reference | None = None,
) -> FromTrace:
    """Rebuild the model from a trace, and if `may_run`, check it against that trace.

    Args:
        traced: What has the trace: the file itself, or the SavedModel that its original made.
        saved: The file.
        to_fill: The user's model, if the result only serves to fill that.
    """
    assert traced.export.trace
    import_keras()
    trace = traced.export.trace()
    has_recorded_layers = bool(trace.layers)
    if not has_recorded_layers:
        # This error says more than a run that fails, or a loop that never ends.
        require_rebuildable(trace)
    check = _rebuild_and_check(traced, trace, custom, suspect, wishes) if may_run else None
    if check and check.rebuilt:
        rebuilt = check.rebuilt
    else:
        rebuilt = rebuild(traced, trace, None, custom, wishes=wishes)  # No samples, so no run.
    notes = [*_notes(rebuilt, trace), *_add_compile_settings(saved, custom, rebuilt)]
    edit, steps = _edit(rebuilt), list(_steps(rebuilt, suspect))
    if check:
        training = compare_training(check, notes)
        notes += [*notes_on_frozen_layers(check.model.model), *training.notes]
        notes += [*_notes_on_masks(check), *_notes_on_64_bits(check)]
        notes += _notes_on_lengths(check)
        other_side = trace.source if traced is saved else "the original"
        proof = proofs.of_a_run(other_side, check.sample_count, training.is_same)
    else:
        proof = proofs.without_a_run(saved, has_rules=True)
    weight_steps, counts = _fate_of_weights(trace, traced, rebuilt, edit)
    fits = _fingerprint(saved, has_own_graph=traced is saved)
    cautions = [] if may_run else [_UNCHECKED]
    plan = Plan(fits, [edit], steps + weight_steps, counts, notes, cautions, proof)
    if has_recorded_layers:
        cause = "it has custom code"
    else:
        cause = "its model is only there as a traced graph"
    repair = Repair(plan, [cause], warnings=[], matches=[], keeps_what_predicts=True)
    if check is None:
        return FromTrace(repair, None, [], rebuilt.notes_on_weights)
    if to_fill:
        check.samples.add_those_for(to_fill.model)
    feeds = [check.feed_for(sample) for sample in check.samples.all]
    return FromTrace(repair, check.model, feeds, rebuilt.notes_on_weights)

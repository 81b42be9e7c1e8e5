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
from ..model.owned import OwnedWeight
from ..model.provenance import Layout
from ..model.trace import REBUILT, Trace, listed_by_place, upstream
from ..runtime import built_ins
from ..runtime.build import require_compilable
from ..runtime.keras_internals import import_keras
from ..runtime.original import Original
from ..runtime.reference import Reference
from ..versions import migrate, pass_order
from ..versions.interface import Migration
from ..versions.passes import compile_settings
from ..versions.passes.masks import note_on_unmasked_loss
from . import proofs, references
from .trace_check import Check, may_squeeze_a_free_axis
from .training_check import compare_training, notes_on_frozen_layers

_UNCHECKED = (
    "The model was rebuilt from its trace, and not checked against that, because only `repair` "
    "and `verify` run a graph."
)


class MayRun(NamedTuple):
    """Leave to run the file's traced graph, and its `Original` if the user gave one.

    `trusts_order` is False once a recording has refuted the order that numbered names suggest.
    """

    original: Original | None = None
    trusts_order: bool = True


class Suspect(NamedTuple):
    """The model that the config describes has been run against the trace, and differs from it."""

    samples: Samples
    description: str


def _compile_settings(saved: Checkpoint, custom: Mapping[str, Any], rebuilt: Rebuilt) -> list[str]:
    """Give the model the file's compile settings if Keras can use them. Returns any notes."""
    config = saved.config.value if saved.config else {}
    training = migrate.with_plain_lists(saved.training_config)
    settings = compile_settings.settings_of(migrate.with_plain_lists(config), training)
    if not settings:
        return []
    holder = Component("Functional", {}, {"compile_config": read_nested(settings)})
    writer = replace(saved.provenance, version=saved.provenance.version or (2, 15))
    migration = Migration(holder, writer, custom)
    try:
        migrate.run(pass_order.PASSES, migration)
        upgraded = write_config(holder).get("compile_config")
        require_compilable(upgraded, custom)
    except KerasFileError as error:
        return [f"The compile settings are left out: {error.reason}"]
    if upgraded and not migration.has_refused:
        rebuilt.model.fields["compile_config"] = holder.fields["compile_config"]
    return [*migration.left_out, "The optimizer's state is left out, so it starts afresh."]


def _edit(rebuilt: Rebuilt) -> Rebuild:
    objects = as_placed(owners.place(rebuilt.model))
    metadata: dict[str, Any] = {
        "keras_version": built_ins.version(),
        REBUILT: list(rebuilt.from_operations),
    }
    config = write_config(rebuilt.model)
    metadata |= rebuilt.origins
    return Rebuild(objects, config=config, metadata=metadata, keeps_compile_settings=False)


def _checked(
    traced: Checkpoint,
    trace: Trace,
    custom: Mapping[str, Any],
    suspect: Suspect | None,
    wishes: Wishes,
) -> Check:
    """First each recorded layer and each pattern is taken at its word. If that fails, each layer is
    tried by itself, and on the sample that showed the difference.
    """
    samples, problem = suspect.samples if suspect else Samples(trace), None
    for is_careful in (True, True) if suspect else (False, True, True):
        try:
            rebuilt = rebuild(traced, trace, samples, custom, is_careful=is_careful, wishes=wishes)
            model = references.loaded(_edit(rebuilt).apply(traced), custom)
        except KerasFileError:
            if is_careful:
                raise
            continue
        check = Check(model, trace, samples, rebuilt)
        difference = check.first_difference()
        if difference is None:
            return check
        problem = difference.description
        if not samples.learn_from(difference.sample) and is_careful:
            break
    raise KerasFileError(
        f"when the rebuilt model is run against the graph, {problem}. That is a gap in "
        "keras-file-editor."
    )


def _steps(rebuilt: Rebuilt, suspect: Suspect | None) -> Iterator[Step]:
    by_class: dict[str, list[str]] = {}
    for name, class_name in rebuilt.from_operations.items():
        by_class.setdefault(class_name, []).append(name)
    for class_name, layers in by_class.items():
        source = text.count(len(layers), "layer") if layers[1:] else layers[0]
        yield Step("rebuild", source, None, f"{class_name}, from the operations of its trace")
    reason = "built-in layers and Keras operations, from the traced graph"
    if suspect:
        reason += f"; when it is built from its config, {suspect.description}"
    yield Step("rebuild", "the model", None, reason)


def _unused_weights(trace: Trace, traced: Checkpoint, edit: Rebuild) -> list[str]:
    """Those of the layers' weights that no output depends on."""
    placed = (weight for each in edit.objects.values() for weight in each.weights.values())
    used = {path for weight in placed for path in weight.recipe.sources()}
    weights = traced.root.all_weights()
    of_layers = (path for layer in trace.layers[:1] for path in sorted(layer.weights))
    return [p for p in of_layers if p not in used and p in weights and weights[p].tensor.shape]


def _notes(rebuilt: Rebuilt, trace: Trace) -> Iterator[str]:
    yield from (*trace.notes, *rebuilt.notes)
    if squeezes := [op for op in upstream(trace.output_ports) if may_squeeze_a_free_axis(op)]:
        yield (
            f"No axis is given to the {listed_by_place(squeezes)}, so the graph also drops a free "
            "axis whose size happens to be 1, as in a batch of one sample. "
            "The model keeps that axis."
        )
    if unused := [op.name for op in trace.input_ops if op not in rebuilt.inputs]:
        yield f"No output depends on {text.quoted(unused)}, so the model no longer takes that."
    for ends, verb in (trace.inputs, "takes"), (trace.outputs, "gives"):
        if not trace.layers and isinstance(ends, dict) and len(ends) > 1:
            yield (
                f"The model {verb} a dict with the keys {text.quoted(sorted(ends))}. The file "
                "does not say in which order the original listed them, so go by name and use no "
                "list."
            )
    if not trace.layers and channels.has_them_first_at_its_ends(rebuilt.model):
        yield (
            "The model takes and gives images as its source did, with their channels first. "
            "`to_channels_last` (`edit --channels-last`) removes the Permute layers for that."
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
    """A trace does not say which tensors carried a mask, but an output for each step may have."""
    outputs = check.model.model.outputs
    bare = (x for x in outputs if len(x.shape) > 2 and getattr(x, "_keras_mask", None) is None)
    names = [x._keras_history.operation.name for x in bare]
    if names and check.trace.layers and check.trace.makes_masks:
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


class FromTrace(NamedTuple):
    """With the loaded model and the inputs that it was checked on, if the graph was run."""

    repair: Repair
    model: Reference | None
    feeds: list[list[np.ndarray]]


def repair_from(
    traced: Checkpoint,
    saved: Checkpoint,
    custom: Mapping[str, Any],
    *,
    may_run: bool,
    suspect: Suspect | None = None,
    wishes: Wishes = AS_IT_IS,
) -> FromTrace:
    """The repair of `traced`, which is the file itself or the SavedModel that its original made.

    `saved` is the file.
    """
    assert traced.export.trace
    import_keras()
    trace = traced.export.trace()
    if not trace.layers:  # This says more than a run that fails, or a loop that never ends.
        require_rebuildable(trace)
    check = _checked(traced, trace, custom, suspect, wishes) if may_run else None
    rebuilt = (check and check.rebuilt) or rebuild(traced, trace, None, custom, wishes=wishes)
    notes = [*_notes(rebuilt, trace), *_compile_settings(saved, custom, rebuilt)]
    edit, steps = _edit(rebuilt), list(_steps(rebuilt, suspect))
    proof = proofs.without_a_run(saved, has_rules=True)
    if check:
        training = compare_training(check, notes)
        notes += [*notes_on_frozen_layers(check.model.model), *training.notes]
        notes += [*_notes_on_masks(check), *_notes_on_64_bits(check)]
        other_side = trace.source if traced is saved else "the original"
        proof = proofs.of_a_run(other_side, check.sample_count, training.is_same)
    weights, unused = traced.root.all_weights(), _unused_weights(trace, traced, edit)
    if unused:
        names = text.quoted(weights[path].stored_name or path for path in unused)
        steps.append(Step("leave out", None, None, f"no output depends on the weights {names}"))
    if trace.has_quantized_weights:
        reason = "its quantized weights become floats, and nothing is rounded any more"
        steps.append(Step("dequantize", None, None, reason, "cast"))
    kept = sum(w.tensor.size for layer in rebuilt.model.walk() for w in _own_weights(layer))
    counts = Parameters(kept, sum(weights[path].tensor.size for path in unused))
    fits = Fingerprint.of(saved)
    if saved.provenance.layout is Layout.EXPORT:  # Its weights cannot be told from its constants.
        fits = msgspec.structs.replace(fits, values=values_digest(saved))
    if traced is saved:
        graph, subgraphs = graph_digests(saved)
        signature = saved.export.signature
        fits = msgspec.structs.replace(fits, graph=graph, subgraphs=subgraphs, signature=signature)
    cautions = [] if may_run else [_UNCHECKED]
    plan = Plan(fits, [edit], steps, counts, notes, cautions, proof)
    cause = (
        "its model is only there as a traced graph" if not trace.layers else "it has custom code"
    )
    repair = Repair(plan, [cause], [], [], keeps_what_predicts=True)
    if check is None:
        return FromTrace(repair, None, [])
    return FromTrace(repair, check.model, [*map(check.feed_for, check.samples.all[:3])])


def _own_weights(layer: Component) -> Iterator[OwnedWeight]:
    return (weight for owned in layer.objects.values() for weight in owned.weights.values())

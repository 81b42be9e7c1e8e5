"""Repairing a file by rebuilding its model from a traced graph, and checking that against it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ..base import text
from ..base.errors import KerasFileError
from ..edits.fingerprint import Fingerprint, graph_digest, values_digest
from ..edits.plan import Plan
from ..edits.rebuild import Rebuild, as_placed
from ..edits.steps import Parameters, Step
from ..formats.tf_trace_run import listed_by_place
from ..matching.planner import Repair
from ..migration import migrate
from ..migration.interface import Migration
from ..migration.passes import compile_settings
from ..migration.rebuilding.rebuild import Rebuilt, rebuild
from ..migration.rebuilding.samples import Samples
from ..model import owners
from ..model.checkpoint import Checkpoint
from ..model.config import read_nested, write_config
from ..model.graph import Component
from ..model.owned import OwnedWeight
from ..model.provenance import Layout
from ..model.trace import REBUILT, Trace, TracedOp, upstream
from ..runtime import built_ins
from ..runtime.build import require_compilable
from ..runtime.keras_internals import import_keras
from ..runtime.original import Original
from ..runtime.reference import Reference
from . import references, trace_check

_MOST_NAMES = 8
_UNCHECKED = (
    "The model was rebuilt from its trace, and not checked against that, because only `repair` "
    "and `verify` run a graph."
)


class MayRun(NamedTuple):
    """Leave to run the file's traced graph, and its `Original` if the user gave one."""

    original: Original | None = None


def _listed(items: Any) -> str:
    names = [*map(repr, items)]
    more = f" and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _compile_settings(saved: Checkpoint, custom: Mapping[str, Any], rebuilt: Rebuilt) -> list[str]:
    """Give the model the file's compile settings if Keras can use them. Returns any notes."""
    config = saved.config.value if saved.config else {}
    training = migrate.with_plain_lists(saved.training_config)
    settings = compile_settings.settings_of(migrate.with_plain_lists(config), training)
    if not settings:
        return []
    holder = Component("Functional", {}, {"compile_config": read_nested(settings)})
    migration = Migration(holder, saved.provenance, custom)
    try:
        migrate.run(migrate.PASSES, migration)
        upgraded = write_config(holder).get("compile_config")
        require_compilable(upgraded, custom)
    except KerasFileError as error:
        return [f"The compile settings are left out: {error.reason}"]
    if upgraded and not migration.has_refused:
        rebuilt.model.fields["compile_config"] = holder.fields["compile_config"]
    return [*migration.left_out, "The optimizer's state is left out, so it starts afresh."]


def _edit(rebuilt: Rebuilt) -> Rebuild:
    objects = as_placed(owners.place(rebuilt.model))
    metadata = {"keras_version": built_ins.version(), REBUILT: list(rebuilt.from_operations)}
    config = write_config(rebuilt.model)
    return Rebuild(objects, config=config, metadata=metadata, keeps_compile_settings=False)


def _checked(
    traced: Checkpoint, trace: Trace, custom: Mapping[str, Any]
) -> tuple[Rebuilt, Samples, Reference]:
    """First each recorded layer is taken at its word. If that fails, each is tried by itself."""
    samples, problem = Samples(trace), None
    for is_careful in (False, True) if trace.layers else (False,):
        try:
            rebuilt = rebuild(traced, trace, samples, custom, is_careful=is_careful)
            model = references.loaded(_edit(rebuilt).apply(traced), custom)
            difference = trace_check.first_difference(model, rebuilt, trace, samples)
        except KerasFileError as failure:
            problem = failure
            continue
        if difference is None:
            return rebuilt, samples, model
        problem = KerasFileError(
            f"on drawn inputs, {difference} between the rebuilt model and the graph. That is a gap "
            "in keras-file-editor."
        )
    assert problem
    raise problem


def _steps(rebuilt: Rebuilt, trace: Trace, samples: Samples | None) -> Iterator[Step]:
    by_class: dict[str, list[str]] = {}
    for name, class_name in rebuilt.from_operations.items():
        by_class.setdefault(class_name, []).append(name)
    for class_name, layers in by_class.items():
        source = text.count(len(layers), "layer") if layers[1:] else layers[0]
        yield Step("rebuild", source, None, f"{class_name}, from the operations of its trace")
    reason = "built-in layers and Keras operations, from the traced graph"
    if samples:
        drawn = text.count(len(samples.drawn), "drawn input")
        reason += f"; it gives the trace's outputs on {drawn}"
    yield Step("rebuild", "the model", None, reason)


def _unused_weights(trace: Trace, traced: Checkpoint, edit: Rebuild) -> list[str]:
    """Those of the layers' weights that no output depends on."""
    placed = (weight for each in edit.objects.values() for weight in each.weights.values())
    used = {path for weight in placed for path in weight.recipe.sources()}
    weights = traced.root.all_weights()
    of_layers = (path for layer in trace.layers[:1] for path in sorted(layer.weights))
    return [p for p in of_layers if p not in used and p in weights and weights[p].tensor.shape]


def _may_squeeze_a_free_axis(op: TracedOp) -> bool:
    """`tf.squeeze(x)` turns (5, 1) into (5,), but (1, 1) into (). A Keras model has one rank."""
    if op.type != "Squeeze" or op.attributes.get("squeeze_dims"):
        return False
    shape = op.inputs[0].shape
    return shape is None or None in shape


def _notes(rebuilt: Rebuilt, trace: Trace) -> Iterator[str]:
    yield from trace.notes
    if squeezes := [op for op in upstream(trace.output_ports) if _may_squeeze_a_free_axis(op)]:
        yield (
            f"No axis is given to the {listed_by_place(squeezes)}, so the graph also drops a free "
            "axis whose size happens to be 1, as in a batch of one sample. "
            "The model keeps that axis."
        )
    if unused := [op.name for op in trace.input_ops if op not in rebuilt.inputs]:
        yield f"No output depends on {_listed(unused)}, so the model no longer takes that."
    for ends, verb in (trace.inputs, "takes"), (trace.outputs, "gives"):
        if not trace.layers and isinstance(ends, dict) and len(ends) > 1:
            yield (
                f"The model {verb} a dict with the keys {_listed(sorted(ends))}. The file does not "
                "say in which order the original listed them, so go by name and use no list."
            )
    if not trace.layers:
        yield (
            "The graph shows only what the model computed in a prediction. Whatever only acted in "
            "training, such as Dropout or a regularizer, is not in it."
        )
        return
    if rebuilt.lost_layers:
        yield f"These only acted in training, and are left out: {_listed(rebuilt.lost_layers)}."
    yield (
        "Custom code is rebuilt as it ran in a prediction. What it did only in training, such as "
        "`add_loss` or a `train_step`, is lost. The built-in layers inside it train as before."
    )


class FromTrace(NamedTuple):
    """With the loaded model and the inputs that it was checked on, if the graph was run."""

    repair: Repair
    model: Reference | None
    feeds: list[list[np.ndarray]]


def repair_from(
    traced: Checkpoint, saved: Checkpoint, custom: Mapping[str, Any], *, may_run: bool
) -> FromTrace:
    """The repair of `traced`, which is the file itself or the SavedModel that its original made.

    `saved` is the file.
    """
    assert traced.export.trace
    import_keras()
    trace, samples, model = traced.export.trace(), None, None
    if may_run:
        rebuilt, samples, model = _checked(traced, trace, custom)
    else:
        rebuilt = rebuild(traced, trace, None, custom)
    notes = [*_notes(rebuilt, trace), *_compile_settings(saved, custom, rebuilt)]
    edit, steps = _edit(rebuilt), list(_steps(rebuilt, trace, samples))
    weights, unused = traced.root.all_weights(), _unused_weights(trace, traced, edit)
    if unused:
        names = _listed(weights[path].stored_name or path for path in unused)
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
        fits = msgspec.structs.replace(fits, graph=graph_digest(saved))
    cautions = [] if may_run else [_UNCHECKED]
    plan = Plan(fits, [edit], steps, counts, notes, cautions)
    cause = (
        "its model is only there as a traced graph" if not trace.layers else "it has custom code"
    )
    drawn = [dict(zip(trace.input_ops, each.inputs)) for each in samples.drawn] if samples else []
    feeds = [[inputs[op] for op in rebuilt.inputs] for inputs in drawn]
    return FromTrace(Repair(plan, [cause], [], [], keeps_what_predicts=True), model, feeds)


def _own_weights(layer: Component) -> Iterator[OwnedWeight]:
    return (weight for owned in layer.objects.values() for weight in owned.weights.values())

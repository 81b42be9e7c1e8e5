"""Running the repair of a file's own model against the file's graph, or against its original's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ..base.errors import KerasFileError
from ..importers.graphs.samples import Samples
from ..matching.planner import Repair
from ..model.checkpoint import Checkpoint
from ..model.training_state import without_state
from ..runtime.original import Original
from . import from_original, proofs, references
from .from_trace import Suspect
from .trace_check import Check
from .training_check import compare_training


def has_a_trace(saved: Checkpoint) -> bool:
    """Whether the file is a SavedModel or an export with a graph that can be run."""
    return saved.export.trace is not None and saved.provenance.is_read_only


def is_for_an_original(saved: Checkpoint) -> bool:
    """Whether Keras 2 loads the file as a whole model."""
    writer = saved.provenance
    return saved.config_source == "file" and writer.is_before(3) and not writer.is_from_javascript


@contextlib.contextmanager
def traced_form(saved: Checkpoint, original: Original | None) -> Iterator[Checkpoint]:
    """The file itself if it has a graph, or else the SavedModel that its original makes."""
    if has_a_trace(saved):
        yield saved
        return
    assert original
    with from_original.traced_by(original, saved) as traced:
        yield traced


def name_of_other_side(saved: Checkpoint) -> str:
    return "the file's graph" if has_a_trace(saved) else "the original"


def against_trace(
    repair: Repair, saved: Checkpoint, traced: Checkpoint, custom: Mapping[str, Any]
) -> Repair | Suspect:
    """The repair with its proof, or how its result differs from the trace."""
    assert traced.export.trace
    result = repair.plan._applied_to(saved)
    try:
        trace = traced.export.trace()
        samples = Samples(trace)
        model = references.loaded(result.with_root(without_state(result.root)), custom)
    except KerasFileError as error:
        return repair._replace(plan=repair.plan._with(proof=proofs.not_runnable(error.reason)))
    check = Check(model, trace, samples)
    difference = check.first_difference()
    input_dtypes = [op.dtypes[0] for op in trace.input_ops]  # An input op has one output.
    takes_text = "string" in input_dtypes
    if difference and not difference.has_run and takes_text:
        proof = proofs.not_runnable("a model that takes text needs KERAS_BACKEND=tensorflow")
        return repair._replace(plan=repair.plan._with(proof=proof))
    if difference:
        samples.learn_from(difference.sample)  # A rebuild then tries each layer on that sample.
        return Suspect(samples, difference.description)
    already_said = [*(step.reason for step in repair.plan.steps), *repair.plan.notes]
    training = compare_training(check, already_said)
    proof = proofs.of_a_run(name_of_other_side(saved), check.sample_count, training.is_same)
    return repair._replace(
        plan=repair.plan._with(more_notes=[*trace.notes, *training.notes], proof=proof)
    )

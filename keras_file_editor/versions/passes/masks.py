"""The masks of the Keras that wrote a model, written into its graph where its reader's differ.

`model/mask_rules.py` lists the differences, of which Keras 3 has several among its own releases.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...model.graph import Component
from ...model.mask_rules import Rules, attends_with_a_mask, makes_a_mask
from ...model.provenance import Reader
from ...ops.sizes import UnsupportedError
from ...runtime.screening import UnbuildableError
from ..interface import Migration, Note, Pass, inexpressible, refusal, unbuildable
from ..masks.custom import may_make_a_mask
from ..masks.state import DifferenceError
from ..masks.tracing import Trace


def _trace(migration: Migration, *, mends: bool) -> Trace:
    """A trace of the model's masks that has not run yet. With `mends`, it changes the graph."""
    writer = Rules.of(Reader(migration.source.version or migration.target))
    return Trace(migration.model, migration, writer, Rules.of(migration.reader), mends=mends)


def _has_masks(migration: Migration) -> bool:
    return migration.model.graph is not None and any(
        makes_a_mask(layer)
        or attends_with_a_mask(layer)
        or may_make_a_mask(layer, migration.custom)
        for layer in migration.model.walk()
    )


def first_difference(migration: Migration) -> DifferenceError | None:
    """The first layer that the reader would give another mask than the writer did."""
    if not _has_masks(migration):
        return None
    trace = _trace(migration, mends=False)
    try:
        if trace.writer != trace.reader:  # These are the two versions' rules for masks.
            trace.run()
    except DifferenceError as difference:
        return difference
    return None


def note_on_unmasked_loss(outputs: str) -> str:
    return (
        f"The loss and metrics get no padding mask from {outputs} any more. To leave padded steps "
        "out, give `fit` and `evaluate` `sample_weight=mask / mask.mean()`, where `mask` is 1 at "
        "the real steps and 0 at the others."
    )


def _outputs_that_lose_their_mask(trace: Trace) -> list[str]:
    pairs = zip(trace.graph.output_values, trace.outputs)
    return [repr(value.layer.name) for value, masks in pairs if masks.writer and not masks.agree]


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Write the writer's masks into the graph, if the reader would give any layer another mask."""
    if layer is not migration.model or migration.has_refused:
        return
    differs = f"{migration.reader} passes masks on in another way"
    try:
        if not _has_masks(migration):
            return
        needs_mending = first_difference(migration) is not None
        trace = _trace(migration, mends=needs_mending)
        if trace.writer == trace.reader:  # Both versions have the same rules for masks.
            return
        trace.run()
        unmasked = _outputs_that_lose_their_mask(trace)
        if needs_mending:
            trace.finish()
            yield Note(f"{differs}, so the model's own are written out.", "silent")
        if unmasked and not migration.is_for_another_reader:
            yield Note(note_on_unmasked_loss(", ".join(unmasked)), "left out")
    except (UnsupportedError, UnbuildableError) as error:
        if isinstance(error, UnbuildableError) and error.cause == "class":
            yield unbuildable(error)
            return
        why = f"{differs}, and {error.reason.removesuffix('.')}."
        yield inexpressible(why) if migration.is_for_another_reader else refusal(why)


PASS = Pass("masks", _rewrite)

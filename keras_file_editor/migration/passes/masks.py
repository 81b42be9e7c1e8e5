"""The masks of the Keras that wrote a model, written into its graph where its reader's differ.

`model/mask_rules.py` lists the differences, of which Keras 3 has several among its own releases.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...model.graph import Component
from ...model.mask_rules import Rules, attends_with_a_mask, makes_a_mask
from ...model.provenance import Reader
from ...runtime.build import UnbuildableError
from ..functions.sizes import UnsupportedError
from ..interface import Migration, Note, Pass, inexpressible, refusal, unbuildable
from ..masks.custom import may_make_a_mask
from ..masks.state import DifferenceError
from ..masks.tracing import Trace


def _trace(migration: Migration, *, mends: bool) -> Trace:
    writer = Rules.of(Reader(migration.source.version or migration.target))
    return Trace(migration.model, migration, writer, Rules.of(migration.reader), mends=mends)


def first_difference(migration: Migration) -> DifferenceError | None:
    """The first layer that the reader would give another mask than the writer did."""
    model = migration.model
    has_masks = any(makes_a_mask(each) or attends_with_a_mask(each) for each in model.walk())
    has_masks = has_masks or any(may_make_a_mask(each, migration.custom) for each in model.walk())
    if not model.graph or not has_masks:
        return None
    trace = _trace(migration, mends=False)
    try:
        if trace.writer != trace.reader:
            trace.run()
    except DifferenceError as difference:
        return difference
    return None


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """If the reader would give any layer another mask than the writer did, write the writer's into
    the graph.
    """
    if layer is not migration.model or migration.has_refused:
        return
    differs = f"{migration.reader} passes masks on in another way"
    try:
        if first_difference(migration):
            trace = _trace(migration, mends=True)
            trace.run()
            trace.finish()
            yield Note(f"{differs}, so the model's own are written out.", "silent")
    except (UnsupportedError, UnbuildableError) as error:
        if isinstance(error, UnbuildableError) and error.cause == "class":
            yield unbuildable(error)
            return
        why = f"{differs}, and {error.reason.removesuffix('.')}."
        yield inexpressible(why) if migration.is_for_another_reader else refusal(why)


PASS = Pass("masks", _rewrite)

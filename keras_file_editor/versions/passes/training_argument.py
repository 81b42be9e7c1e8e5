"""`training=` in a layer's call. From Keras 3.0 to 3.15, the model's own mode overrides it.

Those releases also save a layer's default, which is True for the layers that augment images.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...model import layer_facts
from ...model.graph import Component
from ...model.provenance import Version
from ..interface import Migration, Note, Pass, refusal


def _is_overridden(version: Version) -> bool:
    """Whether in this Keras, the model's own mode overrides a call's `training=`."""
    return (3,) <= version < (3, 16)


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Drop a `training=` that the writer ignored, and refuse a True that the reader ignores."""
    writer, reader = migration.source.version, migration.reader
    was_overridden = writer is not None and _is_overridden(writer)
    is_overridden = _is_overridden(reader.version) or reader.is_javascript
    if writer is None or was_overridden == is_overridden:
        return
    for call in layer.calls:
        is_forced = call.kwargs.get("training") is True and layer_facts.acts_in_training(layer)
        if was_overridden:
            call.kwargs.pop("training", None)
        if is_forced and was_overridden:
            yield Note(f"{reader} would run it as in training, by its saved default.", "silent")
        elif is_forced:
            yield refusal(f"It is called with training=True, which {reader} ignores in `predict`.")


PASS = Pass("training_argument", _rewrite)

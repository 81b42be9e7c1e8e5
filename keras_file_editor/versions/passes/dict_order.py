"""Keras 2 stores the layers of a dict by key and Keras 3 by insertion, and neither the keys."""

from __future__ import annotations

from ...analysis.findings import Finding
from ...analysis.loading import Loading
from ...model.checkpoint import Checkpoint
from ...model.live import live
from ...model.provenance import Layout


def find_reordered(saved: Checkpoint, model: Checkpoint) -> list[Finding]:
    """A finding if a Keras 2 file's weights would go to other members of a dict of layers.

    That is so if the model has such a dict with unsorted keys, and the file may be from Keras 2.
    """
    unsorted = [
        path
        for path, node in model.root.walk()
        if live(node).sublayers != live(node).sublayers_by_key
    ]
    provenance = saved.provenance
    if not unsorted or provenance.layout is Layout.TENSORFLOW or provenance.is_at_least(3):
        return []
    if provenance.version is None:
        # Assume Keras 2 only if the file stores no layer names and Keras 3 would look for its
        # weights at other paths. A `container` in a path is a list within a list, for which Keras 3
        # has had other paths itself.
        has_other_paths = any(
            source != target and "container" not in target and model.root[target].weights
            for target, source in Loading(saved, model).sources.items()
        )
        if not has_other_paths or provenance.stores_names:
            return []
    message = (
        "it holds layers in a dict, which Keras 2 stored by key and Keras 3 loads by insertion."
    )
    return [
        Finding("changed_meaning", unsorted[0], message, "create the dict with its keys sorted")
    ]

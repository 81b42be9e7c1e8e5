"""`add_loss` and `add_metric` left layers in the graph that no output depends on."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.graph import Component, Graph
from ..interface import Migration, Note, Pass


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    ends = [each.name for each in layer.layers if each.class_name in ("AddLoss", "AddMetric")]
    if not ends or not layer.graph:
        return
    used = layer.graph.used_layers() | {value.layer for value in layer.graph.input_values}
    if layer.graph.is_sequential:
        layer.graph = Graph.sequential([each for each in layer.layers if each.name not in ends])
    else:
        unused = (each for each in layer.layers if each not in used)
        migration.training_only |= {inner.name for each in unused for inner in each.walk()}
        layer.graph.layers = [each for each in layer.layers if each in used]
    yield Note(
        f"What `add_loss` and `add_metric` added is left out ({', '.join(map(str, ends))}). "
        "Predictions "
        "are the same; to train on, add those terms in your own loss.",
        "left out",
    )


PASS = Pass("training_branches", _rewrite, changed_in=(3,))

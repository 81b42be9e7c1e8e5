"""`add_loss` and `add_metric` left layers in the graph that no output depends on."""

from __future__ import annotations

from collections.abc import Iterator

from ...base import names
from ...model import owners
from ...model.graph import Component, Graph
from ..interface import Migration, Note, Pass

UNUSED = "only_for_training"  # The key under which their weights wait.


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Remove the AddLoss and AddMetric layers from a model, with all that only they used."""
    end_names = [each.name for each in layer.layers if each.class_name in ("AddLoss", "AddMetric")]
    if not end_names or not layer.graph:
        return
    if layer.graph.is_sequential:
        layer.graph = Graph.sequential(
            [each for each in layer.layers if each.name not in end_names]
        )
    else:
        # Their weights stay with the model, so that a plan has to ask before it drops them.
        for number, unused in enumerate(layer.graph.drop_unused_layers()):
            if not unused.owns_data:
                continue
            for path, owned in owners.place(unused).items():
                layer.objects[names.join(UNUSED, f"layer_{number}", path)] = owned
    yield Note(
        f"What `add_loss` and `add_metric` added is left out ({', '.join(map(str, end_names))}). "
        "Predictions are the same; to train on, add those terms in your own loss.",
        "left out",
    )


PASS = Pass("training_branches", _rewrite, changed_in=(3,))

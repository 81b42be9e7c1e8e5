"""In Keras 3.16.0, one call's `training=` also holds for every layer that runs after it.

After `Dropout(0.5)(x, training=True)`, a BatchNormalization would use each batch's own statistics
in a prediction. After `backbone(x, training=False)`, a Dropout would never act. A config cannot
say "as the model" again, so predictions come first, and what training loses is named.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ...base import text
from ...model import layer_facts
from ...model.graph import Call, Component
from ...runtime import built_ins, run
from ..interface import Migration, Note, Pass

SPREADS = "passes one layer's `training=` on to those after it"


class _Reached(NamedTuple):
    """A call that should follow the model's mode, and gets that of an earlier call."""

    layer: Component
    call: Call
    source: Component
    source_call: Call


def _reached(model: Component) -> list[_Reached]:
    found: list[_Reached] = []
    latest: list[tuple[Component, Call]] = []

    def visit(holder: Component) -> None:
        assert holder.graph
        for layer, number in holder.graph.calls_as_keras_runs_them():
            call = layer.calls[number]
            if isinstance(call.kwargs.get("training"), bool):
                latest.append((layer, call))
            elif layer.graph and not latest:
                visit(layer)
            elif latest and layer_facts.acts_in_training(layer):
                found.append(_Reached(layer, call, *latest[-1]))

    if model.graph:
        visit(model)
    return found


def _names(layers: Iterator[Component]) -> str:
    return text.some_of([*dict.fromkeys(repr(layer.name) for layer in layers)])


def contain(model: Component) -> Iterator[str]:
    """Keep the model's predictions right, and yield a note on what its training loses."""
    if not _reached(model) or not run.training_argument_spreads():
        return
    cause, idle = f"Keras {built_ins.version()} {SPREADS}", []
    while idle_sources := [
        each for each in _reached(model) if not layer_facts.acts_in_training(each.source)
    ]:
        for each in idle_sources:
            each.source_call.kwargs.pop("training", None)
            idle.append(each.source)
    frozen = (
        source
        for source in idle
        if any(part.class_name == "BatchNormalization" for part in source.walk())
    )
    if names := _names(frozen):
        yield (
            f"{cause}, so {names} is no longer called with that. It needs none while it is frozen. "
            "If you unfreeze it, leave `trainable = False` on its BatchNormalization layers."
        )
    reached = _reached(model)
    for each in reached:
        if each.source_call.kwargs["training"]:
            each.call.kwargs["training"] = False
    if reached:
        sources = _names(each.source for each in reached)
        later = _names(each.layer for each in reached)
        yield (
            f"{cause}. So after {sources}, {later} must stay as in a prediction, also in `fit`. To "
            "train as before, call these layers from a subclassed model, each with "
            "`training=training`."
        )


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    if layer is migration.model and not migration.is_for_another_reader:
        yield from (Note(message, "left out") for message in contain(layer))


PASS = Pass("spreading_training", _rewrite, changed_in=(3, 16))

"""In Keras 3.16.0, one call's `training=` also holds for every layer that runs after it.

After `Dropout(0.5)(x, training=True)`, a BatchNormalization would use each batch's own statistics
in a prediction. After `backbone(x, training=False)`, a Dropout would never act. A config cannot
say "as the model" again, so predictions come first, and what training loses is named.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ...base import text
from ...edits.model.sequential import as_functional
from ...model import layer_facts
from ...model.graph import Call, Component
from ...runtime import built_ins, run
from ..interface import Migration, Note, Pass

SPREADS = "passes one layer's `training=` on to those after it"


class _Reached(NamedTuple):
    """A call that should follow the model's mode, and gets that of an earlier call."""

    holder: Component  # The model that makes the call.
    layer: Component
    call: Call
    source: Component
    source_call: Call


def _mode_of(call: Call) -> bool | None:
    mode = call.kwargs.get("training")
    return mode if isinstance(mode, bool) else None


def _sets_a_mode_inside(layer: Component) -> bool:
    parts = (part for part in layer.walk() if part is not layer)
    return any(_mode_of(call) is not None for part in parts for call in part.calls)


def _reached(model: Component) -> list[_Reached]:
    """The calls that act in training, and run after a call with `training=True` or `False`."""
    reached: list[_Reached] = []
    sources: list[tuple[Component, Call]] = []  # The calls with that argument so far.

    def visit(holder: Component, asked_for: bool | None) -> None:
        """`asked_for` is the `training=` with which a nested model is called, if any."""
        assert holder.graph
        for layer, number in holder.graph.calls_as_keras_runs_them():
            call = layer.calls[number]
            mode = _mode_of(call)
            if mode is not None:
                sources.append((layer, call))
            if layer.graph and _sets_a_mode_inside(layer):
                visit(layer, asked_for if mode is None else mode)
            elif mode is None and sources and layer_facts.acts_in_training(layer):
                source, source_call = sources[-1]  # The latest argument is the one that holds.
                if _mode_of(source_call) is not asked_for:
                    reached.append(_Reached(holder, layer, call, source, source_call))

    if model.graph:
        visit(model, None)
    return reached


def _names(layers: Iterator[Component]) -> str:
    return text.some_of([*dict.fromkeys(repr(layer.name) for layer in layers)])


def _drop_needless_arguments(model: Component) -> list[Component]:
    """Take `training=` off the calls that spread it and do not need it. Returns their layers.

    Once one is gone, an earlier one may reach the same calls, so this repeats until none is left.
    """
    layers: list[Component] = []
    while True:
        needless = [r for r in _reached(model) if not layer_facts.acts_in_training(r.source)]
        if not needless:
            return layers
        for reached in needless:
            reached.source_call.kwargs.pop("training", None)
            layers.append(reached.source)


def contain(model: Component) -> Iterator[str]:
    """Change the model's calls so that it predicts right. Yields notes on what training loses."""
    if not _reached(model) or not run.training_argument_spreads():
        return
    cause = f"Keras {built_ins.version()} {SPREADS}"
    without_argument = _drop_needless_arguments(model)
    frozen = (
        source
        for source in without_argument
        if any(part.class_name == "BatchNormalization" for part in source.walk())
    )
    if names := _names(frozen):
        yield (
            f"{cause}, so {names} is no longer called with that. It needs none while it is frozen. "
            "If you unfreeze it, leave `trainable = False` on its BatchNormalization layers."
        )
    reached = _reached(model)
    for spread in reached:
        if spread.source_call.kwargs["training"]:  # A True would change the predictions.
            as_functional(spread.holder)  # A Sequential cannot store a call's arguments.
            spread.call.kwargs["training"] = False
    if reached:
        sources = _names(spread.source for spread in reached)
        later = _names(spread.layer for spread in reached)
        yield (
            f"{cause}. So after {sources}, {later} must stay as in a prediction, also in `fit`. To "
            "train as before, call these layers from a subclassed model, each with "
            "`training=training`."
        )


def imposed_modes(model: Component) -> dict[Component, bool]:
    """For each layer that the installed Keras gives an earlier call's `training=`, that value."""
    reached = _reached(model)
    if not reached or not run.training_argument_spreads():
        return {}
    return {
        part: spread.source_call.kwargs["training"]
        for spread in reached
        for part in spread.layer.walk()
        if not part.graph and layer_facts.acts_in_training(part)
    }


def notes_on_release(model: Component, before: Mapping[Component, bool]) -> Iterator[str]:
    """Yields a note on the layers that an edit has freed from their `imposed_modes`."""
    remaining, now = set(model.walk()), imposed_modes(model) if before else {}
    for mode, effect in (True, "predictions"), (False, "training"):
        released = (
            layer
            for layer in before
            if before[layer] is mode and layer in remaining and now.get(layer) is not mode
        )
        if names := _names(released):
            yield (
                f"Keras {built_ins.version()} {SPREADS}, so {names} ran with `training={mode}`. "
                f"After this edit it does not, which changes the {effect}."
            )


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    if layer is migration.model and not migration.is_for_another_reader:
        yield from (Note(message, "left out") for message in contain(layer))


PASS = Pass("spreading_training", _rewrite, changed_in=(3, 16))

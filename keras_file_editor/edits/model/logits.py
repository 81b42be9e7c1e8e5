"""A loss that follows its head from probabilities to logits, and back.

Without its softmax a head gives logits. A crossentropy that is not told so goes on to train, on
numbers that mean nothing.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ...base import names
from ...model import layer_facts
from ...model.graph import Component, Value, built_in

_TO_PROBABILITIES = ("softmax", "sigmoid")
_CROSSENTROPIES = ("Binary", "BinaryFocal", "Categorical", "CategoricalFocal", "SparseCategorical")
_TAKE_LOGITS = {
    **{names.class_key(f"{kind}Crossentropy"): f"{kind}Crossentropy" for kind in _CROSSENTROPIES},
    "bce": "BinaryCrossentropy",
    "auc": "AUC",
}
_ACCURACIES = ("accuracy", "acc", "binary_accuracy")


class Change(NamedTuple):
    """`activation` is the one that the head has lost, if it gives logits now, or else gained."""

    activation: str
    gives_logits: bool


def last_activation(value: Value) -> str | None:
    """What made this tensor, such as "softmax" or "linear". None if that is not known."""
    layer = value.layer.innermost
    if layer.graph:
        outputs = layer.graph.output_values
        return last_activation(outputs[min(value.output_number, len(outputs) - 1)])
    if layer.class_name in ("Softmax", "Sigmoid"):
        return layer.class_name.lower()
    facts, activation = layer_facts.of(layer.class_name), layer.settings.get("activation")
    has_activation = facts.ends_with_activation or layer.class_name == "Activation"
    if has_activation and activation not in (None, "linear"):
        return activation if isinstance(activation, str) else None
    keeps_values = facts.outside_training or layer.class_name in (
        "Activation",
        "Flatten",
        "Reshape",
    )
    if keeps_values and value.producer:
        return last_activation(value.producer.inputs[0])
    return "linear" if facts.weights or facts.is_spatial or facts.is_merge else None


def change_between(old: str | None, new: str | None) -> Change | None:
    if old in _TO_PROBABILITIES and new == "linear":
        return Change(str(old), gives_logits=True)
    if old == "linear" and new in _TO_PROBABILITIES:
        return Change(str(new), gives_logits=False)
    return None


def _name_of(setting: Any) -> str:
    """A loss or a metric is saved as a word, as an object, or as a function."""
    if isinstance(setting, Component):
        return setting.class_name
    if isinstance(setting, dict):
        return str(setting.get("config")).rpartition(">")[2]
    return str(setting)


def _new(class_name: str, is_loss: bool, **settings: Any) -> Component:
    made = built_in(class_name, "keras.losses" if is_loss else "keras.metrics", **settings)
    made.mark_as_written_for_keras_3()
    return made


def _followed(setting: Any, change: Change, is_loss: bool) -> Any | None:
    """The loss or the metric for the new head. None if it has no form for that."""
    name = _name_of(setting)
    key = name.lower() if name.isupper() else names.class_key(name)
    if isinstance(setting, Component) and "from_logits" in setting.settings:
        setting.settings["from_logits"] = change.gives_logits
        return setting
    if key in _TAKE_LOGITS and change.gives_logits:
        return _new(_TAKE_LOGITS[key], is_loss, name=name, from_logits=True)
    if key in _ACCURACIES and change.activation == "sigmoid":
        threshold = 0.0 if change.gives_logits else 0.5
        if not isinstance(setting, Component):
            return _new("BinaryAccuracy", is_loss, name=name, threshold=threshold)
        if setting.settings.get("threshold") in (0.0, 0.5):
            setting.settings["threshold"] = threshold
            return setting
        return None
    goes_by_the_largest = key in _ACCURACIES or key.endswith("categorical_accuracy")
    return setting if goes_by_the_largest or key in _TAKE_LOGITS else None


def follow(setting: Any, change: Change, *, is_loss: bool) -> tuple[Any, list[str]]:
    """(one output's loss or metrics for the new head, the names of those that cannot follow)"""
    if setting is None:
        return None, []
    if isinstance(setting, list):
        results = [follow(each, change, is_loss=is_loss) for each in setting]
        return [each for each, _ in results], [name for _, left in results for name in left]
    followed = _followed(setting, change, is_loss)
    return (setting, [_name_of(setting)]) if followed is None else (followed, [])


def note_on(setting: str, output: str, change: Change) -> str:
    now, before = (
        ("logits", "probabilities") if change.gives_logits else ("probabilities", "logits")
    )
    return (
        f"{output!r} gives {now} now, and {setting!r} was set up for {before}. To train on, call "
        "`model.compile` with one that suits."
    )

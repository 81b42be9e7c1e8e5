"""Giving each output its loss in a form that Keras 3 takes.

Keras 2 took one loss with several `loss_weights`, and dicts that left outputs out. It called the
two outputs of a nested model `enc` and `enc_1`. Keras 3 raises for each of these, but only in the
first step of `fit`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...base import text
from ...edits.model.compile_settings import is_by_name
from ...model.graph import Component, Graph, Value, name_in_graph
from ..interface import Migration, Note, Pass

# For each setting, what an output gets that a dict leaves out.
_IF_LEFT_OUT: dict[str, Any] = {
    "loss": None,
    "loss_weights": 1.0,
    "metrics": [],
    "weighted_metrics": [],
}
_CROSSENTROPY = re.compile(r"(binary|(?:sparse)?categorical)(?:focal)?crossentropy")


class _Outputs(NamedTuple):
    """A model's outputs, with what Keras 2 called each and what Keras 3 does."""

    values: list[Value]
    old_names: list[str]
    new_names: list[str]
    are_a_dict: bool

    @property
    def are_renamed(self) -> bool:
        return self.old_names != self.new_names


def _for_each_output(setting: Any, outputs: _Outputs, default: Any) -> list[Any]:
    """A compile setting as a list with one value for each output."""
    if is_by_name(setting):
        names = zip(outputs.old_names, outputs.new_names)
        return [setting.get(old, setting.get(new, default)) for old, new in names]
    return setting if isinstance(setting, list) else [setting] * len(outputs.values)


def _last_activation(output: Value) -> Any:
    """The activation that made the output, with nothing after it, also inside a nested model."""
    head = output.layer
    if head.graph:
        return _last_activation(head.graph.output_values[output.output_number])
    if head.class_name in ("Softmax", "Sigmoid"):
        return head.class_name.lower()
    return head.settings.get("activation")


def _activation_expected_by(loss: Any) -> str | None:
    """The activation that a crossentropy is meant to follow. None for any other loss."""
    name = loss.class_name if isinstance(loss, Component) else str(loss)
    found = _CROSSENTROPY.fullmatch(name.lower().replace("_", ""))
    if found is None:
        return None
    return "sigmoid" if found[1] == "binary" else "softmax"


def _without_false_logits(loss: Any, output: Value) -> Any:
    """The loss, with `from_logits=False` if the output is a probability.

    Given the result of a softmax, Keras 2 went back to its logits whatever `from_logits` said.
    Keras 3 does that only on TensorFlow, and elsewhere would take the softmax twice.
    """
    if not isinstance(loss, Component) or not loss.settings.get("from_logits"):
        return loss
    expected = _activation_expected_by(loss)
    if expected is None or expected != _last_activation(output):
        return loss
    changed = loss.copy()
    changed.stop_sharing()
    changed.settings["from_logits"] = False
    return changed


def _notes_on_other_activations(
    losses: list[Any], outputs: list[Value], names: list[str]
) -> Iterator[str]:
    """Keras 2 also went back to the logits of a sigmoid for a categorical crossentropy."""
    for loss, output, name in zip(losses, outputs, names):
        expected, given = _activation_expected_by(loss), _last_activation(output)
        if expected and given in ("softmax", "sigmoid") and given != expected:
            yield (
                f"The output {name!r} has a {given}, and Keras 2 computed its loss as if that were "
                f"a {expected}. Keras 3 does so only on TensorFlow. To train as before on another "
                f"backend, give it a {expected}."
            )


def _mend_false_logits(compiled: dict[str, Any], losses: list[Any], outputs: _Outputs) -> None:
    mended = list(map(_without_false_logits, losses, outputs.values))
    if mended == losses:
        return
    if len(mended) == 1:
        compiled["loss"] = mended[0]
    elif outputs.are_a_dict:
        compiled["loss"] = dict(zip(outputs.new_names, mended))
    else:
        compiled["loss"] = mended


def _list_every_output(compiled: dict[str, Any], outputs: _Outputs) -> Iterator[str]:
    """Give each output its own entry in the settings that need one. Yields what that changes."""
    by_name = [key for key in _IF_LEFT_OUT if is_by_name(compiled.get(key))]
    to_rewrite = set(by_name)
    if compiled.get("loss_weights") is not None and len(outputs.values) > 1:
        to_rewrite |= {"loss", "loss_weights"}  # Keras 3 wants these two in the same form.
    names_are_distinct = len(set(outputs.new_names)) == len(outputs.new_names)
    stays_by_name = outputs.are_a_dict or (bool(by_name) and names_are_distinct)
    for key in to_rewrite:
        values = _for_each_output(compiled.get(key), outputs, _IF_LEFT_OUT[key])
        compiled[key] = dict(zip(outputs.new_names, values)) if stays_by_name else values
    if to_rewrite and outputs.are_renamed and not outputs.are_a_dict:
        how = f"under the names {text.quoted(outputs.new_names)}" if stays_by_name else "as a list"
        yield f"Keras 3 names the outputs otherwise, so give `fit` its targets {how}."


def _notes_on_fit(losses: list[Any], outputs: _Outputs) -> Iterator[str]:
    """Yields what a script that trains the model must now do differently."""
    if not any(losses):
        return
    if outputs.are_a_dict and outputs.are_renamed and len(losses) > 1:
        yield (
            f"The logs of `fit` now go by the keys {text.quoted(outputs.new_names)}, and not by "
            f"the layers {text.quoted(outputs.old_names)}. Change a callback's `monitor` to suit."
        )
    without_loss = [name for name, loss in zip(outputs.new_names, losses) if loss is None]
    if without_loss and not outputs.are_a_dict:
        yield f"`fit` now needs a target for {text.quoted(without_loss)} too. Any array will do."


def _outputs_of(graph: Graph, old_names: list[str]) -> _Outputs | None:
    """The model's outputs, with the names that Keras 2 gave them.

    Returns None if there is not one name for each output, or if a dict of outputs is nested.
    """
    values = graph.output_values
    if len(old_names) != len(values):
        return None
    if not isinstance(graph.outputs, dict):
        new_names = [name_in_graph(value.layer) for value in values]
        return _Outputs(values, old_names, new_names, are_a_dict=False)
    if not all(isinstance(each, Value) for each in graph.outputs.values()):
        return None
    return _Outputs(values, old_names, sorted(graph.outputs), are_a_dict=True)


def fit_to_outputs(model: Component, old_names: list[str], finds_logits: bool) -> Iterator[str]:
    """Rewrite the model's compile settings for its outputs. Yields what the user must know.

    Args:
        old_names: What Keras 2 called each output.
        finds_logits: Whether the file's Keras went back from a softmax to its logits.
    """
    compiled = model.fields.get("compile_config")
    outputs = _outputs_of(model.graph, old_names) if model.graph else None
    if not isinstance(compiled, dict) or outputs is None:
        return
    losses = _for_each_output(compiled.get("loss"), outputs, default=None)
    if len(losses) != len(outputs.values):
        return
    if finds_logits:
        yield from _notes_on_other_activations(losses, outputs.values, outputs.new_names)
        _mend_false_logits(compiled, losses, outputs)
    yield from _list_every_output(compiled, outputs)
    yield from _notes_on_fit(losses, outputs)


def _rewrite(model: Component, migration: Migration) -> Iterator[Note]:
    if model is migration.model and not migration.reader.is_before(3):
        finds_logits = migration.source.is_at_least(2, 4)
        for message in fit_to_outputs(model, migration.saved_output_names, finds_logits):
            yield Note(message, "left out")


PASS = Pass("output_losses", _rewrite, changed_in=(3,))

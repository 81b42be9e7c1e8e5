"""Giving each output its loss in a form that Keras 3 takes.

Keras 2 took one loss with several `loss_weights`, and dicts that left outputs out. It called the
two outputs of a nested model `enc` and `enc_1`. Keras 3 raises for each of these, but only in the
first step of `fit`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ...base import text
from ...edits.model.compile_settings import is_by_name
from ...model.graph import Component, Value, name_in_graph
from ..interface import Migration, Note, Pass

# For each setting, what an output gets that a dict leaves out.
_IF_LEFT_OUT: dict[str, Any] = {
    "loss": None,
    "loss_weights": 1.0,
    "metrics": [],
    "weighted_metrics": [],
}
_CROSSENTROPY = re.compile(r"(binary|(?:sparse)?categorical)(?:focal)?crossentropy")


def _for_each_output(setting: Any, names: list[list[str]], default: Any) -> list[Any]:
    """One value for each output. `names` has all that a dict may call each of them."""
    if is_by_name(setting):
        values = []
        for aliases in names:
            values.append(next((setting[name] for name in aliases if name in setting), default))
        return values
    return setting if isinstance(setting, list) else [setting] * len(names)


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


def fit_to_outputs(model: Component, old_names: list[str], finds_logits: bool) -> Iterator[str]:
    """Rewrite the model's compile settings for its outputs. Yields what the user must know.

    Args:
        old_names: What Keras 2 called each output.
        finds_logits: Whether the file's Keras went back from a softmax to its logits.
    """
    compiled, graph = model.fields.get("compile_config"), model.graph
    if not isinstance(compiled, dict) or not graph or len(old_names) != len(graph.output_values):
        return
    gives_a_dict = isinstance(graph.outputs, dict)
    if gives_a_dict and not all(isinstance(each, Value) for each in graph.outputs.values()):
        return  # The dict has lists or dicts inside it.
    new_names = [name_in_graph(value.layer) for value in graph.output_values]
    if gives_a_dict:
        new_names = sorted(graph.outputs)
    names = [list(pair) for pair in zip(old_names, new_names)]
    losses = _for_each_output(compiled.get("loss"), names, None)
    if len(losses) != len(names):
        return
    if finds_logits:
        yield from _notes_on_other_activations(losses, graph.output_values, new_names)
        mended = list(map(_without_false_logits, losses, graph.output_values))
        if mended != losses:
            if len(mended) == 1:
                compiled["loss"] = mended[0]
            else:
                compiled["loss"] = dict(zip(new_names, mended)) if gives_a_dict else mended

    # Keras 3 wants the losses and their weights in one form.
    has_weights = compiled.get("loss_weights") is not None and len(names) > 1
    keys = [key for key in _IF_LEFT_OUT if is_by_name(compiled.get(key))]
    names_are_distinct = len(set(new_names)) == len(new_names)
    stays_by_name = gives_a_dict or (bool(keys) and names_are_distinct)
    if has_weights:
        keys = list(dict.fromkeys(["loss", "loss_weights", *keys]))
    for key in keys:
        values = _for_each_output(compiled.get(key), names, _IF_LEFT_OUT[key])
        compiled[key] = dict(zip(new_names, values)) if stays_by_name else values
    if keys and not gives_a_dict and new_names != old_names:
        how = f"under the names {text.quoted(new_names)}" if stays_by_name else "as a list"
        yield f"Keras 3 names the outputs otherwise, so give `fit` its targets {how}."
    if gives_a_dict and new_names != old_names and len(names) > 1 and any(losses):
        yield (
            f"The logs of `fit` now go by the keys {text.quoted(new_names)}, and not by the layers "
            f"{text.quoted(old_names)}. Change a callback's `monitor` to suit."
        )
    without_loss = [name for name, loss in zip(new_names, losses) if loss is None]
    if without_loss and any(losses) and not gives_a_dict:
        yield f"`fit` now needs a target for {text.quoted(without_loss)} too. Any array will do."


def _rewrite(model: Component, migration: Migration) -> Iterator[Note]:
    if model is migration.model and not migration.reader.is_before(3):
        finds_logits = migration.source.is_at_least(2, 4)
        for message in fit_to_outputs(model, migration.saved_output_names, finds_logits):
            yield Note(message, "left out")


PASS = Pass("output_losses", _rewrite, changed_in=(3,))

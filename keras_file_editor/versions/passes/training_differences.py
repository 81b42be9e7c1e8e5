"""Built-in layers that predict the same in Keras 3, and train otherwise than in Keras 2.

No config can hold the old behaviour, so each gets a note with what restores it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...base import text
from ...model.graph import Component
from ..interface import Migration, Note, Pass

_PENALTIES = ("_regularizer", "_constraint")
_SCALED = ("kernel", "recurrent", "bias", "pointwise")


def _with_access(layer: Component, access: str = "model") -> Iterator[tuple[Component, str]]:
    """Each layer inside this one, with the Python that reaches it from `model`."""
    inner = [(member, f"{access}.get_layer({member.name!r})") for member in layer.layers]
    if layer.class_name == "TimeDistributed" and isinstance(layer.settings.get("layer"), Component):
        inner.append((layer.settings["layer"], f"{access}.layer"))
    for member, its_access in inner:
        yield member, its_access
        yield from _with_access(member, its_access)


def _as_python(regularizer: Any) -> str:
    """The Python code that makes this regularizer, or a placeholder for a custom one."""
    if not isinstance(regularizer, Component) or regularizer.class_name not in ("L1", "L2", "L1L2"):
        return "your_regularizer"
    factors = (f"{key}={regularizer.settings.get(key) or 0:.6g}" for key in ("l1", "l2"))
    return f"keras.regularizers.L1L2({', '.join(factors)})"


def _on_the_activity_regularizer(layer: Component, access: str) -> str | None:
    """Take off a regularizer that Keras 3 would ignore or misapply, and say how to set it again."""
    holder = layer.innermost  # The layer itself, or the one inside a TimeDistributed.
    regularizer = holder.settings.get("activity_regularizer")
    if layer.class_name == "TimeDistributed":
        # Keras 2 took the mean over the steps too. Keras 3 never asks the inner layer.
        code = f"lambda y: {_as_python(regularizer)}(y) / keras.ops.shape(y)[1]"
    elif layer.class_name in ("SimpleRNN", "MultiHeadAttention"):
        # Keras 3's SimpleRNN ignores it, and its attention applies it to all four projections.
        code = _as_python(regularizer)
    else:
        return None
    if not regularizer:
        return None
    holder.settings["activity_regularizer"] = None
    return (
        f"Keras 3 cannot load the `activity_regularizer` of {layer.name!r} as Keras 2 applied it. "
        f"To train as before, run `{access}.activity_regularizer = {code}`."
    )


def _on_penalizing_each_step(layer: Component) -> str | None:
    """A note for a TimeDistributed model with activity regularizers inside it, or None."""
    if layer.class_name != "TimeDistributed" or not layer.innermost.graph:
        return None
    if not any(part.settings.get("activity_regularizer") for part in layer.innermost.walk()):
        return None
    return (
        f"The activity regularizers inside {layer.name!r} now add up over the steps, and Keras 2 "
        "took their mean. To train as before, divide their factors by the number of steps."
    )


def _on_normalizing_each_step(layer: Component) -> str | None:
    """A note for a TimeDistributed with a BatchNormalization that trains inside it, or None."""
    if layer.class_name != "TimeDistributed":
        return None
    normalizations = (part for part in layer.walk() if part.class_name == "BatchNormalization")
    if not any(part.settings.get("trainable", True) for part in normalizations):
        return None
    return (
        f"In training, the BatchNormalization in {layer.name!r} now takes its statistics from each "
        "step alone, and Keras 2 pooled all the steps. To train as before, reshape the steps into "
        "the batch axis and call the inner layer on that, with no TimeDistributed."
    )


def _on_a_normalization_in_a_frozen_model(layer: Component, access: str) -> str | None:
    if layer.class_name != "BatchNormalization":
        return None
    return (
        f"{layer.name!r} lay unfrozen in a frozen model, so in training it used each batch's "
        "statistics while its weights stayed. Now it is frozen. To train as before, run "
        f"`layer = {access}; layer.trainable = True; layer.gamma.trainable = False; "
        "layer.beta.trainable = False`."
    )


def _on_scaled_weights(model: Component) -> str | None:
    """A note on the weights that were scaled for `hard_sigmoid`, for a model that trains."""
    scaled = [
        layer
        for layer in model.walk()
        if "hard_sigmoid" in map(layer.settings.get, ("activation", "recurrent_activation"))
        if layer.class_name != "Activation" and not layer.is_replaced
    ]
    keys = [stem + kind for stem in _SCALED for kind in _PENALTIES]
    has_penalties = any(layer.settings.get(key) for layer in scaled for key in keys)
    if not scaled or not (has_penalties or model.fields.get("compile_config")):
        return None
    return (
        f"To train {text.quoted(layer.name for layer in scaled)} just as before, with its learning "
        "rate and regularizers on unscaled weights, give `repair` a model whose activation there "
        "is a function with `@keras.saving.register_keras_serializable()` that returns "
        "`keras.ops.hard_sigmoid(1.2 * x)`."
    )


def _rewrite(model: Component, migration: Migration) -> Iterator[Note]:
    if model is not migration.model or migration.is_for_users_model:
        return
    if migration.reader.is_before(3):
        return
    if on_scaled_weights := _on_scaled_weights(model):
        yield Note(on_scaled_weights, "left out")
    for layer, access in _with_access(model):
        if layer.is_replaced or not layer.is_built_in:
            continue
        messages = [
            _on_the_activity_regularizer(layer, access),
            _on_penalizing_each_step(layer),
            _on_normalizing_each_step(layer),
        ]
        if layer in migration.frozen_by_a_holder:
            messages.append(_on_a_normalization_in_a_frozen_model(layer, access))
        yield from (Note(message, "left out") for message in messages if message)


PASS = Pass("training_differences", _rewrite, changed_in=(3,))

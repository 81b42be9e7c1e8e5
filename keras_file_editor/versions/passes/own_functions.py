"""A user's function whose name a later Keras has given to a built-in one.

A file has only a function's name. If the Keras that wrote it had no function of that name, it
was the user's own, and the installed Keras's `hard_swish` or `dice` may compute something else.

- Such an activation is refused unless the user supplies it.
- Such a loss or metric is left out, because no prediction depends on it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...model.graph import Component
from ...model.provenance import Provenance, Version
from ...runtime import built_ins
from ...runtime.screening import supplied_objects
from ..interface import Migration, Note, Pass
from .own_classes import why_it_is_the_authors
from .supplied_names import function_named

# {activation: the first Keras that took the name for a built-in one}. Keras 2 had no others that
# Keras 3 has. `relu6` was `keras.applications`' own name for the same function from the start.
_ACTIVATIONS_OF_KERAS_2: dict[str, Version] = {
    **dict.fromkeys(("elu", "exponential", "hard_sigmoid", "linear", "relu", "relu6"), (1,)),
    **dict.fromkeys(("selu", "sigmoid", "softmax", "softplus", "softsign", "tanh"), (1,)),
    "swish": (2, 3),
    "gelu": (2, 4),
    **dict.fromkeys(("leaky_relu", "log_softmax", "silu"), (2, 6)),
    "mish": (2, 13),
}
# These come after `compile_settings` has given some of them their new names.
_LOSSES_AND_METRICS_OF_KERAS_2 = """
    acc accuracy binary_accuracy categorical_accuracy sparse_categorical_accuracy
    top_k_categorical_accuracy sparse_top_k_categorical_accuracy bce BCE ce crossentropy
    binary_crossentropy categorical_crossentropy sparse_categorical_crossentropy
    binary_focal_crossentropy categorical_focal_crossentropy hinge squared_hinge categorical_hinge
    cosine_similarity huber kl_divergence log_cosh poisson mae MAE mean_absolute_error mape MAPE
    mean_absolute_percentage_error mse MSE mean_squared_error msle MSLE
    mean_squared_logarithmic_error
""".split()


def _name_of(function: Any) -> str | None:
    """The name of a function that is saved by its name alone, and not as one of Keras's.

    Returns None for anything else.
    """
    if isinstance(function, dict) and function.get("class_name") == "function":
        # Keras 3 gives a user's function the module `builtins`, and its name as `config`.
        function = function.get("config") if function.get("module") == "builtins" else None
    return function if isinstance(function, str) else None


def _was_built_in(activation: Any, writer: Provenance) -> bool:
    """Whether a saved activation was one of Keras's own in the release that wrote the file."""
    if not writer.is_before(3):
        # Keras 3 saves a built-in activation as a string, and a user's function as a dict.
        return isinstance(activation, str)
    name = _name_of(activation) or ""
    if writer.is_from_javascript:  # It cannot save a function of the user's as an activation.
        return True
    if name == "swish" and writer.is_standalone:  # At 2.3, only tf.keras had it.
        return False
    return writer.is_at_least(*_ACTIVATIONS_OF_KERAS_2.get(name, (3,)))


def _activations(layer: Component, migration: Migration) -> Iterator[Note]:
    """Refuse an activation of the author's that has a built-in's name, unless it is supplied."""
    for key in ("activation", "recurrent_activation"):
        name, writer = _name_of(layer.settings.get(key)), migration.source
        if name is None or layer.is_replaced or _was_built_in(layer.settings[key], writer):
            continue
        if not built_ins.has_activation(name):
            continue  # Keras raises for it, and names it.
        # Mark it as the user's, so that Keras looks among the custom objects.
        layer.settings[key] = function_named(name)
        function = supplied_objects(migration.custom).get(name)
        if function is None:
            yield Note(
                f"Its activation {name!r} is a function of the model's author, and Keras's own of "
                "that name may compute something else. Give it when you open the file, as "
                f"custom_objects={{{name!r}: ...}}. If it is the usual one, that is "
                f"custom_objects={{{name!r}: keras.activations.{name}}}.",
                "refused",
            )
        elif not getattr(function, "__module__", "").startswith("keras."):
            # The user supplies a function of their own, and not Keras's under that name.
            yield Note(
                f"Load the result with custom_objects={{{name!r}: ...}} too. Without that, Keras "
                f"takes its own {name} for yours, and says nothing.",
                "left out",
            )


def _own_names(setting: Any, migration: Migration) -> list[str]:
    """The author's own functions in a loss or metric setting, unless they are supplied."""
    if (name := _name_of(setting)) is not None:
        is_a_class = built_ins.module_of(name) in ("keras.losses", "keras.metrics")
        is_built_in = name in _LOSSES_AND_METRICS_OF_KERAS_2 or is_a_class
        return [] if is_built_in or name in supplied_objects(migration.custom) else [name]
    if isinstance(setting, Component) and "reduction" in setting.settings:  # A loss class.
        return [setting.class_name] if why_it_is_the_authors(setting, migration) else []
    if isinstance(setting, dict) and "class_name" not in setting:  # One entry for each output.
        setting = list(setting.values())
    parts = setting if isinstance(setting, list) else []
    return [name for part in parts for name in _own_names(part, migration)]


def _without_own_metrics(metrics: Any, migration: Migration) -> Any:
    """The metrics, in the same nesting, without the author's functions that are not supplied."""
    if _name_of(metrics) is not None:
        return [] if _own_names(metrics, migration) else metrics
    if isinstance(metrics, list):
        kept = []
        for metric in metrics:
            is_own_function = _name_of(metric) and _own_names(metric, migration)
            if not is_own_function:
                kept.append(_without_own_metrics(metric, migration))
        return kept
    if isinstance(metrics, dict) and "class_name" not in metrics:  # One entry for each output.
        return {
            output: _without_own_metrics(metric, migration) for output, metric in metrics.items()
        }
    return metrics


def _losses_and_metrics(model: Component, migration: Migration) -> Iterator[Note]:
    """Take the author's own loss and metrics out of the compile settings, unless supplied."""
    compiled = model.fields.get("compile_config")
    if not isinstance(compiled, dict) or not migration.crosses(model, 3):
        return
    if missing := _own_names(compiled.get("loss"), migration):
        compiled.update(loss=None, loss_weights=None)
        yield Note(
            f"The loss is left out, because the file has only the name of {missing[0]!r}. To train "
            "on, call `model.compile(model.optimizer, loss)` with your function.",
            "left out",
        )
    for key in ("metrics", "weighted_metrics"):
        if missing := _own_names(compiled.get(key), migration):
            compiled[key] = _without_own_metrics(compiled[key], migration) or None
            yield Note(
                f"The file has only the names of these metrics, so they are left out: "
                f"{', '.join(map(repr, dict.fromkeys(missing)))}.",
                "left out",
            )


ACTIVATIONS = Pass("own_activation", _activations)
LOSSES_AND_METRICS = Pass("own_loss", _losses_and_metrics)

"""Compile settings from Keras 1 and 2: where they are kept, and their arguments."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...model.entries import Entry, is_entry, options_of
from ...model.graph import Component, built_in
from ..interface import Migration, Note, Pass

_SETTINGS = ("optimizer", "loss", "loss_weights", "metrics", "weighted_metrics")
_RENAMED = {
    "logcosh": "log_cosh",
    "huber_loss": "huber",
    **dict.fromkeys(("kullback_leibler_divergence", "kld", "KLD"), "kl_divergence"),
    **dict.fromkeys(("cosine_proximity", "cosine"), "cosine_similarity"),
}
# A callback finds a metric under the name that `compile` was given.
_SHORT_NAMES = ("accuracy", "acc", "mae", "mse", "mape", "msle", "MAE", "MSE", "MAPE", "MSLE")
# Keras 2 turned the name "ce" into one of these functions. Keras 3 lacks that name.
_CROSSENTROPY_CLASSES = {
    "binary_crossentropy": "BinaryCrossentropy",
    "categorical_crossentropy": "CategoricalCrossentropy",
    "sparse_categorical_crossentropy": "SparseCategoricalCrossentropy",
}
_ONLY_ABOUT_SPEED = ("jit_compile", "is_legacy_optimizer")


def _plain_metric(entry: Entry) -> Any:
    """One saved metric as `compile` takes it: its name if it was given by name, or its config."""
    options = options_of(entry)
    if entry["class_name"] != "MeanMetricWrapper" or not isinstance(options.get("fn"), str):
        return {"module": "keras.metrics", **entry}
    name = str(options.get("name"))  # With several outputs, it is like `head_mae`.
    short = name.rpartition("_")[2]
    # `binary_accuracy` ends in `accuracy` too, but there that is part of the function's own name.
    if name.endswith(options["fn"]):
        return options["fn"]
    if short in ("ce", "crossentropy") and options["fn"] in _CROSSENTROPY_CLASSES:
        class_name = _CROSSENTROPY_CLASSES[options["fn"]]
        return {"module": "keras.metrics", "class_name": class_name, "config": {"name": short}}
    return short if short in _SHORT_NAMES else options["fn"]


def _plain_metrics(metrics: Any) -> Any:
    """The metrics that Keras 2 saved, in the form that Keras 3's `compile` takes.

    Keras 2 saved a list for each output, and a wrapper for each metric given by name.
    """
    if is_entry(metrics):
        return _plain_metric(metrics)
    if not isinstance(metrics, list):
        return metrics
    has_one_output = len(metrics) == 1 and isinstance(metrics[0], list)
    listed = metrics[0] if has_one_output else metrics
    plain = [_plain_metrics(metric) for metric in listed]
    if not any(isinstance(metric, list) for metric in listed):  # The metrics of one output.
        return [metric for metric in plain if metric is not None] or None
    # Keras 2 saved `[None]` for an output without metrics, where Keras 3 wants `[]`.
    return [of_output or [] for of_output in plain] if any(plain) else None


def _with_new_names(value: Any) -> Any:
    """A copy of the settings in which each loss or metric that is given by name has today's name.

    The keys of a dict stay, because they are the names of outputs. So does the value of `name`.
    """
    if isinstance(value, dict):
        return {
            key: item if key == "name" else _with_new_names(item) for key, item in value.items()
        }
    if isinstance(value, list):
        return [*map(_with_new_names, value)]
    return _RENAMED.get(value, value) if isinstance(value, str) else value


def settings_of(config: Entry, training_config: Any) -> dict[str, Any] | None:
    """The compile settings under Keras 3's keys, from either place that a file has them in."""
    saved = training_config if isinstance(training_config, dict) else config.get("compile_config")
    if not isinstance(saved, dict):
        return None
    # A legacy file has the optimizer under `optimizer_config`.
    saved = {"optimizer": saved.get("optimizer_config"), **saved}
    settings = _with_new_names({key: saved.get(key) for key in _SETTINGS})
    for key in "metrics", "weighted_metrics":
        settings[key] = _plain_metrics(settings[key])
    return settings


def _turn_decay_into_schedule(optimizer: Component) -> None:
    """Replace the optimizer's `decay`, which divided the rate by `1 + decay * step`."""
    settings = optimizer.settings
    if optimizer.class_name == "Nadam":  # Its `decay` is about the momentum, and is fixed now.
        for key in "decay", "schedule_decay":
            settings.pop(key, None)
    if decay := settings.pop("decay", None):
        settings["learning_rate"] = built_in(
            "InverseTimeDecay",
            "keras.optimizers.schedules",
            initial_learning_rate=settings["learning_rate"],
            decay_steps=1,
            decay_rate=decay,
        )


def _optimizer_arguments(layer: Component, migration: Migration) -> Iterator[Note]:
    """Rename an optimizer's `lr`, turn `decay` into a schedule, and drop removed arguments."""
    if layer.fields.get("module") != "keras.optimizers":
        return
    before = dict(layer.settings)
    if "lr" in layer.settings:
        layer.settings["learning_rate"] = layer.settings.pop("lr")
    divides_by_a_root = layer.class_name in ("RMSprop", "Adagrad")
    is_older_optimizer = "decay" in before  # Those of Keras 2.11 and later lack that setting.
    if divides_by_a_root and is_older_optimizer and not before.get("momentum"):
        # Without a momentum, the older ones divided by `sqrt(v) + epsilon`. Today's divide by
        # `sqrt(v + epsilon)`. 1e-7 is the default epsilon.
        layer.settings["epsilon"] = (before.get("epsilon") or 1e-7) ** 2
    if is_older_optimizer and before.get("weight_decay") and layer.class_name == "AdamW":
        yield Note(
            "The AdamW is not Keras's own, which never had `decay`. Keras's multiplies "
            "`weight_decay` by the learning rate. If the original did not, divide it by that rate.",
            "left out",
        )
    has_a_schedule = isinstance(layer.settings.get("learning_rate"), Component)
    if has_a_schedule and layer.settings.pop("decay", None):
        yield Note(
            "The optimizer's `decay` is left out, since it has a schedule too. To train as before, "
            "write a schedule that divides that one by `1 + decay * step`.",
            "left out",
        )
    _turn_decay_into_schedule(layer)
    if layer.class_name == "LossScaleOptimizer":  # Keras 3's scale is always a dynamic one.
        layer.settings = {
            k: v for k, v in layer.settings.items() if k != "dynamic" and v is not None
        }
    rate = layer.settings.get("learning_rate")
    if isinstance(rate, Component) and rate.settings.get("name", "") is None:
        del rate.settings["name"]  # Keras 3 needs one, and has a default.
    for key in _ONLY_ABOUT_SPEED:
        layer.settings.pop(key, None)
    if not layer.settings.get("use_ema", True) and migration.crosses(layer, 3):
        # It has no effect without a moving average.
        layer.settings["ema_overwrite_frequency"] = None
    # The `...` equals no value, so a setting that was dropped counts as changed.
    if changed := [key for key, old in before.items() if layer.settings.get(key, ...) != old]:
        listed = ", ".join(f"`{key}`" for key in changed)
        yield Note(f"Keras 3 has renamed, changed or dropped the optimizer's {listed}.")


def _loss_arguments(layer: Component, migration: Migration) -> Iterator[Note]:
    if layer.fields.get("module") != "keras.losses":
        return
    if layer.settings.get("reduction") == "auto":
        layer.settings["reduction"] = "sum_over_batch_size"
        yield Note("The reduction `auto` is `sum_over_batch_size` now.")
    if layer.settings.pop("fn", None):
        yield Note("A built-in loss no longer takes `fn`.")


OPTIMIZER_ARGUMENTS = Pass("optimizer_arguments", _optimizer_arguments)
LOSS_ARGUMENTS = Pass("loss_arguments", _loss_arguments, changed_in=(3,))

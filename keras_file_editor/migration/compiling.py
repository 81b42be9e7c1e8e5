"""Compile settings and Adam's state from Keras 1 and 2."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..edits.rebuild import PlacedObject, PlacedWeight
from ..model import config_tree
from ..model.checkpoint import Node
from ..model.config_tree import Entry
from ..tensors import recipes
from ..tensors.tensor import ArrayTensor
from .context import Context, Note, built_in

_SETTINGS = ("optimizer", "loss", "loss_weights", "metrics", "weighted_metrics")
_ONLY_ABOUT_SPEED = ("jit_compile", "is_legacy_optimizer")


def settings_of(config: Entry, training_config: Any) -> dict[str, Any] | None:
    """The compile settings under Keras 3's keys, from either place that a file has them in."""
    held = training_config if isinstance(training_config, dict) else config.get("compile_config")
    if not isinstance(held, dict):
        return None
    held = {"optimizer": held.get("optimizer_config"), **held}
    return {key: held.get(key) for key in _SETTINGS}


def optimizer_arguments(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    if entry.get("module") != "keras.optimizers":
        return
    before = dict(options)
    if "lr" in options:
        options["learning_rate"] = options.pop("lr")
    if decay := options.pop("decay", None):  # It divided the rate by 1 + decay * step.
        rate = {
            "initial_learning_rate": options["learning_rate"],
            "decay_steps": 1,
            "decay_rate": decay,
        }
        options["learning_rate"] = built_in(
            "InverseTimeDecay", "keras.optimizers.schedules", **rate
        )
    for key in _ONLY_ABOUT_SPEED:
        options.pop(key, None)
    if not options.get("use_ema", True) and context.is_before(entry, 3):
        options["ema_overwrite_frequency"] = None
    if options != before:
        yield Note(
            "The optimizer has arguments that are renamed or gone, such as `lr` and `decay`."
        )


def loss_arguments(entry: Entry, options: dict[str, Any], context: Context) -> Iterator[Note]:
    if entry.get("module") != "keras.losses" or not context.is_before(entry, 3):
        return
    if options.get("reduction") == "auto":
        options["reduction"] = "sum_over_batch_size"
        yield Note("The reduction `auto` is `sum_over_batch_size` now.")
    if options.pop("fn", None):
        yield Note("A built-in loss no longer takes `fn`.")


def plain_metrics(metrics: Any) -> Any:
    """Keras 2 saved a list for each output, and a wrapper for each metric given by name."""
    if config_tree.is_entry(metrics):
        options = config_tree.options_of(metrics)
        if metrics["class_name"] == "MeanMetricWrapper" and isinstance(options.get("fn"), str):
            return options["name"] if options.get("name") in ("accuracy", "acc") else options["fn"]
        return {"module": "keras.metrics", **metrics}
    if isinstance(metrics, list):
        listed = metrics[0] if len(metrics) == 1 and isinstance(metrics[0], list) else metrics
        return [plain_metrics(metric) for metric in listed] or None
    return metrics


def adam_state(saved: Node, optimizer: Any, is_interleaved: bool | None) -> PlacedObject | None:
    """Keras 2's Adam in Keras 3's layout: it lacks the rate, and may list all momenta first."""
    kind, options = ("Adam", {}) if optimizer == "adam" else (None, {})
    if config_tree.is_entry(optimizer):
        kind, options = optimizer["class_name"], config_tree.options_of(optimizer)
    keys, shapes = list(saved.weights)[1:], [w.tensor.shape for w in saved.weights.values()][1:]
    if (
        kind not in ("Adam", "AdamW")
        or options.get("use_ema")
        or not keys
        or saved.weights["0"].tensor.shape
    ):
        return None
    third = len(keys) // 3
    has_dummies = len(keys) % 3 == 0 and {*shapes[2 * third :]} == {(1,)} and shapes[0] != (1,)
    count = third if options.get("amsgrad") or has_dummies else len(keys) // 2
    pairs, highest = keys[: 2 * count], keys[2 * count :] if options.get("amsgrad") else []
    fits = (
        shapes[: 2 * count : 2] == shapes[1 : 2 * count : 2],
        shapes[:count] == shapes[count : 2 * count],
    )
    if count > 1 and all(fits):
        fits = bool(is_interleaved), is_interleaved is False
    if not any(fits):
        return None
    ordered = pairs if fits[0] else [key for pair in zip(pairs, pairs[count:]) for key in pair]
    rate = options.get("learning_rate", 0.001)
    made: list[recipes.Recipe] = [recipes.Converted(recipes.Saved("optimizer/0"), "int64")]
    made += [] if isinstance(rate, dict) else [recipes.Value(ArrayTensor(np.float32(rate)))]
    made += [recipes.Saved(f"optimizer/{key}") for key in (*ordered, *highest)]
    return PlacedObject(
        "Optimizer", "adam", weights={str(i): PlacedWeight(r) for i, r in enumerate(made)}
    )

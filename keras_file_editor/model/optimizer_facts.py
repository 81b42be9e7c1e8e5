"""What is known about Keras's optimizers, as data. A test holds it against the installed Keras."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from ..base import names

OPTIMIZERS = {
    *("Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Ftrl", "Lamb", "Lion"),
    *(
        "LossScaleOptimizer",
        "MultiOptimizer",
        "Muon",
        "Nadam",
        "RMSprop",
        "ScheduleFreeAdamW",
        "SGD",
    ),
}
_BY_KEY = {name.lower(): name for name in OPTIMIZERS}
SlotStart = float | Literal["weight"]  # A number, or a copy of the slot's weight.


def class_called(name: str) -> str | None:
    """The built-in optimizer with this class name, identifier or automatic name."""
    return _BY_KEY.get(names.split_counter(name.rpartition(">")[2])[0].replace("_", "").lower())


def slot_starts(class_name: str | None, settings: Mapping[str, Any]) -> list[SlotStart]:
    """What each of a weight's first slots must start at. Any others start at zero."""
    # Keras copies a weight into its moving average at step 0 only, which a resumed run is past.
    starts: list[SlotStart] = ["weight"] if settings.get("use_ema") else []
    if settings.get("gradient_accumulation_steps"):
        starts.append(0.0)
    if class_name in ("Adagrad", "Ftrl"):
        starts.append(float(settings.get("initial_accumulator_value", 0.1)))
    if class_name == "ScheduleFreeAdamW":
        starts.append("weight")
    return starts


def slot_runs(class_name: str | None) -> list[tuple[str, ...]]:
    """The names that its slots can have, in stored order. Each run goes through all the weights."""
    own = [("momentum", "velocity", "norm", "accumulator", "linear"), ("velocity_hat",)]
    if class_name == "Adadelta":
        own = [("accumulated_grad", "accumulated_delta_var")]
    elif class_name == "RMSprop":
        own = [("velocity",), ("momentum",), ("average_gradient",)]
    elif class_name not in (
        "Adagrad",
        "Adam",
        "AdamW",
        "Adamax",
        "Ftrl",
        "Lamb",
        "Lion",
        "Nadam",
        "SGD",
    ):
        return []
    return [("average",), ("gradient_accumulator",), *own]

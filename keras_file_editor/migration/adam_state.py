"""Adam's state from Keras 1 and 2, in the order in which Keras 3 stores it.

For the weights `w` and `b`, with momenta `m` and velocities `v`:

    Keras 3                 steps, rate, m_w, v_w, m_b, v_b
    Keras 2.11 to 2.15      steps,       m_w, v_w, m_b, v_b
    Earlier, and "legacy"   steps,       m_w, m_b, v_w, v_b

With `amsgrad`, one more slot for each weight follows. Standalone Keras 2 stored those slots even
without it, as dummies of shape (1,).
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..model.graph import Component
from ..model.owned import OwnedWeight
from ..tensors import recipes
from ..tensors.tensor import ArrayTensor


def settings_of_adam(model: Component) -> Mapping[str, Any] | None:
    """As the old file has them. None for another optimizer, or one with a moving average."""
    optimizer = (model.fields.get("compile_config") or {}).get("optimizer")
    if optimizer == "adam":
        return {}
    if not isinstance(optimizer, Component) or optimizer.settings.get("use_ema"):
        return None
    is_adam = optimizer.class_name.rpartition(">")[2] in ("Adam", "AdamW")
    return optimizer.settings if is_adam else None


def counters(steps: OwnedWeight, settings: Mapping[str, Any]) -> list[OwnedWeight]:
    """The step count, and the learning rate unless a schedule gives that."""
    steps = steps.rewritten(lambda saved: recipes.Converted(saved, "int64"))
    rate = settings.get("learning_rate", settings.get("lr", 0.001))
    if settings.get("decay") or not isinstance(rate, int | float):
        return [steps]
    return [steps, OwnedWeight.new(recipes.Value(ArrayTensor(np.float32(rate))))]


def in_keras_3_order(variables: list[OwnedWeight], model: Component) -> list[OwnedWeight] | None:
    """None if these are not Adam's variables, or if their order cannot be told."""
    settings = settings_of_adam(model)
    if settings is None or len(variables) < 2 or variables[0].tensor.shape:
        return None
    steps, *slots = variables
    shapes, third = [slot.tensor.shape for slot in slots], len(slots) // 3
    has_dummies = len(slots) % 3 == 0 and {*shapes[2 * third :]} == {(1,)} and shapes[0] != (1,)
    count = third if settings.get("amsgrad") or has_dummies else len(slots) // 2
    pairs, amsgrad = slots[: 2 * count], slots[2 * count :] if settings.get("amsgrad") else []

    is_interleaved = shapes[: 2 * count : 2] == shapes[1 : 2 * count : 2]
    has_momenta_first = shapes[:count] == shapes[count : 2 * count]
    if count > 1 and is_interleaved and has_momenta_first:
        if not settings:
            return None
        is_interleaved = "decay" not in settings  # Only the older Adam has that setting.
    elif not is_interleaved and not has_momenta_first:
        return None
    if not is_interleaved:
        pairs = [slot for pair in zip(pairs, pairs[count:]) for slot in pair]
    return [*counters(steps, settings), *pairs, *amsgrad]

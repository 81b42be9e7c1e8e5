"""An optimizer's state from Keras 1 and 2, in the order in which Keras 3 stores it.

Adam is the example here. Those with one slot for each weight, such as SGD, only gain the rate.
For the weights `w` and `b`, with momenta `m` and velocities `v`:

    Keras 3                 steps, rate, m_w, v_w, m_b, v_b
    Keras 2.11 to 2.15      steps,       m_w, v_w, m_b, v_b
    Earlier, and "legacy"   steps,       m_w, m_b, v_w, v_b

With `amsgrad`, one more slot for each weight follows. Standalone Keras 2 stored those slots even
without it, as dummies of shape (1,).
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..model.graph import Component
from ..model.optimizer_facts import class_called
from ..model.owned import OwnedWeight
from ..tensors import recipes
from ..tensors.tensor import ArrayTensor


class OldOptimizer(NamedTuple):
    """`settings` are as the old file has them."""

    class_name: str
    settings: Mapping[str, Any]

    @property
    def name(self) -> str:
        return self.class_name.lower()

    @property
    def slot_runs(self) -> list[tuple[str, ...]]:
        """Keras 2's names for its slots, in Keras 3's order. Each run goes through all weights."""
        always, optional = _SLOTS[self.class_name]
        present = ((slot,) for setting, slot in optional.items() if self.settings.get(setting))
        return [*filter(None, [always]), *present]


# {class: (the slots that it always has, {setting: the slot that it has with that setting})}
_SLOTS: dict[str, tuple[tuple[str, ...], dict[str, str]]] = {
    "SGD": ((), {"momentum": "momentum"}),
    "RMSprop": (("rms",), {"momentum": "momentum", "centered": "mg"}),
    "Adam": (("m", "v"), {"amsgrad": "vhat"}),
    "AdamW": (("m", "v"), {"amsgrad": "vhat"}),
    "Adamax": (("m", "v"), {}),
    "Nadam": (("m", "v"), {}),
    "Adagrad": (("accumulator",), {}),
    "Adadelta": (("accum_grad", "accum_var"), {}),
    "Ftrl": (("accumulator", "linear"), {}),
    "Lion": (("m",), {}),
}


def optimizer_of(model: Component) -> OldOptimizer | None:
    """None for one whose state means something else in Keras 3, or that has a moving average."""
    optimizer = (model.fields.get("compile_config") or {}).get("optimizer")
    if isinstance(optimizer, str):
        class_name, settings = class_called(optimizer), {}
    elif isinstance(optimizer, Component):
        class_name, settings = optimizer.class_name.rpartition(">")[2], optimizer.settings
    else:
        return None
    # The older Nadam raised its momentum on another schedule.
    is_old_nadam = class_name == "Nadam" and "use_ema" not in settings
    if class_name not in _SLOTS or settings.get("use_ema") or is_old_nadam:
        return None
    return OldOptimizer(str(class_name), settings)


def counters(steps: OwnedWeight, settings: Mapping[str, Any]) -> list[OwnedWeight]:
    """The step count, and the learning rate unless a schedule gives that."""
    steps = steps.rewritten(lambda saved: recipes.Converted(saved, "int64"))
    rate = settings.get("learning_rate", settings.get("lr", 0.001))
    if settings.get("decay") or not isinstance(rate, int | float):
        return [steps]
    return [steps, OwnedWeight.new(recipes.Value(ArrayTensor(np.float32(rate))))]


def _pairs_side_by_side(
    slots: list[OwnedWeight], settings: Mapping[str, Any]
) -> list[OwnedWeight] | None:
    """For two slots of each weight. None if their order cannot be told."""
    shapes, count = [slot.tensor.shape for slot in slots], len(slots) // 2
    is_interleaved = shapes[::2] == shapes[1::2]
    has_momenta_first = shapes[:count] == shapes[count:]
    if count > 1 and is_interleaved and has_momenta_first:
        if not settings:
            return None
        is_interleaved = "decay" not in settings  # Only the older optimizers have that setting.
    elif not is_interleaved and not has_momenta_first:
        return None
    return slots if is_interleaved else [s for pair in zip(slots, slots[count:]) for s in pair]


def _without_dummies(slots: list[OwnedWeight], optimizer: OldOptimizer) -> list[OwnedWeight]:
    if not optimizer.slot_runs:  # SGD stored momenta even without a momentum.
        return []
    shapes, third = [slot.tensor.shape for slot in slots], len(slots) // 3
    has_dummies = len(slots) % 3 == 0 and {*shapes[2 * third :]} == {(1,)} and shapes[0] != (1,)
    is_plain_adam = optimizer.class_name == "Adam" and not optimizer.settings.get("amsgrad")
    return slots[: 2 * third] if is_plain_adam and has_dummies else slots


def in_keras_3_order(
    variables: list[OwnedWeight], optimizer: OldOptimizer, product: OwnedWeight | None = None
) -> list[OwnedWeight] | None:
    """None if they are not what the optimizer should have, or if their order cannot be told.

    `product` is Nadam's product of its momenta so far, which only a SavedModel has.
    """
    if (
        not variables
        or variables[0].tensor.shape
        or (optimizer.class_name == "Nadam") != bool(product)
    ):
        return None
    steps, slots = variables[0], _without_dummies(variables[1:], optimizer)
    runs = optimizer.slot_runs
    if runs and (not slots or len(slots) % sum(map(len, runs))):
        return None
    if runs and len(runs[0]) == 2:
        end = 2 * len(slots) // sum(map(len, runs))
        pairs = _pairs_side_by_side(slots[:end], optimizer.settings)
        if pairs is None:
            return None
        slots = [*pairs, *slots[end:]]
    return [*counters(steps, optimizer.settings), *slots, *filter(None, [product])]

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
    """An optimizer from Keras 1 or 2, with its settings as the old file has them."""

    class_name: str
    settings: Mapping[str, Any]

    @property
    def name(self) -> str:
        return self.class_name.lower()

    @property
    def slot_runs(self) -> list[tuple[str, ...]]:
        """Keras 2's names for its slots, in Keras 3's order. Each run goes through all weights.

        For Adam with `amsgrad`, that is `[("m", "v"), ("vhat",)]`.
        """
        always, optional = _SLOTS[self.class_name]
        runs = [always] if always else []
        runs += [(slot,) for setting, slot in optional.items() if self.settings.get(setting)]
        return runs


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
    """The optimizer in the model's compile settings, if its state can be carried over.

    Returns None for one whose state means something else in Keras 3, or that has a moving average.
    """
    optimizer = (model.fields.get("compile_config") or {}).get("optimizer")
    if isinstance(optimizer, str):
        class_name, settings = class_called(optimizer), {}
    elif isinstance(optimizer, Component):
        # Keras 2 may put a package in front, as in `Custom>Adam`.
        class_name, settings = optimizer.class_name.rpartition(">")[2], optimizer.settings
    else:
        return None
    # The Nadam from before 2.11, which had no `use_ema`, raised its momentum on another schedule.
    is_old_nadam = class_name == "Nadam" and "use_ema" not in settings
    if class_name not in _SLOTS or settings.get("use_ema") or is_old_nadam:
        return None
    return OldOptimizer(str(class_name), settings)


def counters(steps: OwnedWeight, settings: Mapping[str, Any]) -> list[OwnedWeight]:
    """The step count, and the learning rate unless a schedule gives that."""
    steps = steps.rewritten(lambda saved: recipes.Converted(saved, "int64"))
    rate = settings.get("learning_rate", settings.get("lr", 0.001))
    # The upgrade turns a `decay` into a schedule too.
    if settings.get("decay") or not isinstance(rate, int | float):
        return [steps]
    return [steps, OwnedWeight.new(recipes.Value(ArrayTensor(np.float32(rate))))]


def _pairs_side_by_side(
    slots: list[OwnedWeight], settings: Mapping[str, Any]
) -> list[OwnedWeight] | None:
    """Two slots for each weight, in the order `m_w, v_w, m_b, v_b`.

    They may be stored so, or as `m_w, m_b, v_w, v_b`. Their shapes show which, or else the
    optimizer's settings. Returns None if neither does.
    """
    shapes, weight_count = [slot.tensor.shape for slot in slots], len(slots) // 2
    is_interleaved = shapes[::2] == shapes[1::2]
    has_momenta_first = shapes[:weight_count] == shapes[weight_count:]
    if weight_count > 1 and is_interleaved and has_momenta_first:  # The shapes fit both orders.
        if not settings:
            return None
        is_interleaved = "decay" not in settings  # Only the older optimizers have that setting.
    elif not is_interleaved and not has_momenta_first:
        return None
    if is_interleaved:
        return slots
    return [slot for pair in zip(slots, slots[weight_count:]) for slot in pair]


def _without_dummies(slots: list[OwnedWeight], optimizer: OldOptimizer) -> list[OwnedWeight]:
    """The slots without those that Keras 2 stored and never used, such as Adam's of shape (1,)."""
    if not optimizer.slot_runs:  # SGD stored momenta even without a momentum.
        return []
    shapes, third = [slot.tensor.shape for slot in slots], len(slots) // 3
    # The dummies are the last third. If the first slot has their shape too, they may be real.
    has_dummies = len(slots) % 3 == 0 and {*shapes[2 * third :]} == {(1,)} and shapes[0] != (1,)
    is_plain_adam = optimizer.class_name == "Adam" and not optimizer.settings.get("amsgrad")
    return slots[: 2 * third] if is_plain_adam and has_dummies else slots


def in_keras_3_order(
    variables: list[OwnedWeight], optimizer: OldOptimizer, product: OwnedWeight | None = None
) -> list[OwnedWeight] | None:
    """An old optimizer's variables as Keras 3 lists them, by the table at the top of this file.

    Returns None if they are not what the optimizer should have, or if their order cannot be told.
    `product` is Nadam's product of its momenta so far, which only a SavedModel has.
    """
    if not variables or variables[0].tensor.shape:  # The step count, a scalar, must come first.
        return None
    is_nadam, has_product = optimizer.class_name == "Nadam", product is not None
    if is_nadam != has_product:
        return None
    steps, slots = variables[0], _without_dummies(variables[1:], optimizer)
    runs = optimizer.slot_runs
    slots_per_weight = sum(len(run) for run in runs)
    if runs and (not slots or len(slots) % slots_per_weight):
        return None
    if runs and len(runs[0]) == 2:  # Two slots for each weight, such as Adam's `m` and `v`.
        end_of_pairs = 2 * len(slots) // slots_per_weight
        pairs = _pairs_side_by_side(slots[:end_of_pairs], optimizer.settings)
        if pairs is None:
            return None
        slots = [*pairs, *slots[end_of_pairs:]]
    last = [] if product is None else [product]
    return [*counters(steps, optimizer.settings), *slots, *last]

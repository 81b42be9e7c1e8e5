"""Adam's state from Keras 1 and 2."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...edits.rebuild import PlacedObject, PlacedWeight
from ...model.checkpoint import Weight
from ...model.entries import is_entry, options_of
from ...tensors import recipes
from ...tensors.tensor import ArrayTensor


def adam_state(saved: Mapping[str, Weight], optimizer: Any, as_saved: Any) -> PlacedObject | None:
    """Keras 2's Adam in Keras 3's layout: it lacks the rate, and may list all momenta first.

    `saved` has its variables by path. `optimizer` is its config after the passes have run, and
    `as_saved` before.
    """
    kind, options = ("Adam", {}) if optimizer == "adam" else (None, {})
    if is_entry(optimizer):
        kind, options = optimizer["class_name"], options_of(optimizer)
    # The newer Adam has no `decay`, and keeps each weight's two slots together.
    is_interleaved = "decay" not in options_of(as_saved) if is_entry(as_saved) else None
    keys, shapes = list(saved)[1:], [w.tensor.shape for w in saved.values()][1:]
    if (
        kind not in ("Adam", "AdamW")
        or options.get("use_ema")
        or not keys
        or saved[next(iter(saved))].tensor.shape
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
    made: list[recipes.Recipe] = [recipes.Converted(recipes.Saved(next(iter(saved))), "int64")]
    made += [] if isinstance(rate, dict) else [recipes.Value(ArrayTensor(np.float32(rate)))]
    made += [recipes.Saved(key) for key in (*ordered, *highest)]
    return PlacedObject(
        "Optimizer", "adam", weights={str(i): PlacedWeight(r) for i, r in enumerate(made)}
    )

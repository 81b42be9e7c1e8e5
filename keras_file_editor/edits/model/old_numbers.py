"""Naming the numbers in a model that were worked out from its old input size.

`x[:, 3]` was the last step of four, and is not the last of eight. The file does not say which of
the two its author meant, so the edit keeps the number, and names the layer.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...base import text
from ...model.graph import Component, Value, name_in_graph
from ...runtime.shapes import Spec

_AXES = ("axis", "axes", "axis1", "axis2", "source", "destination", "keras_history")
_PICK_POSITIONS = ("GetItem", "Slice", "Split")
_SHOULD_FOLLOW_THEIR_INPUT = ("Flatten", "Reshape", "Concatenate", "Add", "Subtract", "Multiply")
_SMALLEST_TELLING_SIZE = 3  # A 1 or a 2 is in most models for other reasons.


def _numbers_in(nested: Any) -> Iterator[float]:
    if isinstance(nested, dict):
        nested = [item for key, item in nested.items() if key not in _AXES]
    if isinstance(nested, list):
        for item in nested:
            yield from _numbers_in(item)
    elif isinstance(nested, int | float) and not isinstance(nested, bool):
        yield nested


def _key(value: Value) -> tuple[str, int, int]:
    """An old file is upgraded anew to find its shapes, so only the names stay the same."""
    return name_in_graph(value.layer), value.call_number, value.output_number


def _has_an_old_number(layer: Component, own_sizes: set[int], all_sizes: set[int]) -> bool:
    """The sizes are old ones that have changed, in the layer's input and anywhere in the model."""
    if "pool_size" in layer.settings and not layer.is_operation:
        return any(n in own_sizes & all_sizes for n in _numbers_in(layer.settings["pool_size"]))
    if not layer.is_operation and layer.class_name != "RepeatVector":
        return False
    calls = [[call.args, call.kwargs] for call in layer.calls]
    numbers = list(_numbers_in([layer.settings, calls]))
    if layer.class_name in _PICK_POSITIONS and own_sizes:
        return any(n > 1 or (n > 0 and n + 1 in own_sizes) for n in numbers)
    # A mean divides by the length, and other code by its root.
    suspects = [size**power for size in all_sizes for power in (1, -1, 0.5, -0.5)]
    return any(math.isclose(n, each, rel_tol=1e-6) for n in numbers for each in suspects)


def _changed_sizes(before: dict[Value, Spec], after: dict[Value, Spec]) -> dict[Value, set[int]]:
    """For each tensor, the old sizes that it no longer has."""
    old_shapes = {_key(value): spec.shape for value, spec in before.items()}
    changed_sizes: dict[Value, set[int]] = {}
    for value, spec in after.items():
        sizes = zip((old_shapes.get(_key(value)) or [])[1:], (spec.shape or [])[1:])
        changed_sizes[value] = {old for old, new in sizes if old and old != new}
    return changed_sizes


class Suspects(NamedTuple):
    """The names of the layers that the user should check.

    Attributes:
        hiding: Their inputs change and their outputs do not. (4, 6) and (6, 4) flatten to one size,
            and a table of 5 steps stretches 1 step to 5.
    """

    with_old_numbers: list[str]
    hiding: list[str]

    def notes(self) -> Iterator[str]:
        if self.with_old_numbers:
            yield (
                "A fixed number that may have come from the old size stays in "
                f"{text.quoted(self.with_old_numbers)}. Check that it still means what it should."
            )
        if self.hiding:
            yield (
                f"The output of {text.quoted(self.hiding)} keeps its shape though the input has "
                "changed, so later weights may meet other entries than they were trained for."
            )


def suspects(before: dict[Value, Spec], after: dict[Value, Spec]) -> Suspects:
    changed_sizes = _changed_sizes(before, after)
    all_sizes = {n for each in changed_sizes.values() for n in each if n >= _SMALLEST_TELLING_SIZE}
    found = Suspects([], [])
    for layer in dict.fromkeys(value.layer for value in after):
        inputs = (value for call in layer.calls for value in call.inputs)
        own_sizes = {size for value in inputs for size in changed_sizes.get(value, ())}
        hides_the_change = own_sizes and not changed_sizes.get(Value(layer))
        if hides_the_change and layer.class_name in _SHOULD_FOLLOW_THEIR_INPUT:
            found.hiding.append(name_in_graph(layer))
        elif _has_an_old_number(layer, own_sizes, all_sizes):
            found.with_old_numbers.append(name_in_graph(layer))
    return found

"""Bringing the JSON of a plan in formats 1 to 3 up to format 4. Nothing else knows those formats.

They only added fields, but for two recipes that others have replaced.
"""

from __future__ import annotations

from typing import Any

from ..base import limits

_OF_REARRANGED = {"make", "of", "axes", "shape"}


def _rearranged(old: dict[str, Any]) -> dict[str, Any]:
    transposed = {"make": "transposed", "of": old["of"], "axes": old["axes"]}
    recipe = {"make": "reshaped", "of": transposed, "shape": old["shape"]}
    for axis in old.get("mirrored", ()):
        limits.check(old["shape"][axis], limits.CONSTANT_ELEMENTS, "The size of a mirrored axis")
        order = list(reversed(range(old["shape"][axis])))
        recipe = {"make": "reordered", "of": recipe, "axis": axis, "order": order}
    return recipe


def upgraded(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(upgraded, value)]
    if not isinstance(value, dict):
        return value
    value = {key: upgraded(item) for key, item in value.items()}
    if value.get("make") == "joined" and value.keys() == {"make", "parts"}:
        return {"make": "concatenated", "parts": value["parts"], "axis": -1}
    if value.get("make") == "rearranged" and value.keys() - {"mirrored"} == _OF_REARRANGED:
        return _rearranged(value)
    return value

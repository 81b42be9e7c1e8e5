"""A loss's or a metric's settings that go by class, once a head has lost some of its classes.

Without class 0, `Recall(class_id=2)` becomes `Recall(class_id=1)`, and `alpha=[0.1, 0.2, 0.7]`
becomes `alpha=[0.2, 0.7]`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...model.graph import Component

_COUNTS = ("num_labels", "num_classes")
_ONE_FOR_EACH_CLASS = ("alpha", "label_weights")
_AT_MOST_ALL = ("k", "top_k")
_NAME_CLASSES = ("ignore_class", "target_class_ids", "class_id")
_BY_CLASS = (*_COUNTS, *_ONE_FOR_EACH_CLASS, *_AT_MOST_ALL, *_NAME_CLASSES)


def _items(setting: Any) -> list[Any] | None:
    """Keras saves a list as it is, and a tuple or an array inside a dict."""
    if isinstance(setting, dict):
        setting = setting.get("config", {}).get("value")
    return setting if isinstance(setting, list) else None


def _renumber(settings: dict[str, Any], kept: Sequence[int], old_count: int) -> bool:
    """Change one loss's or metric's settings. False if it watches only classes that are gone."""
    new_numbers = {old: new for new, old in enumerate(kept)}
    for key in _COUNTS:
        if settings.get(key) == old_count:
            settings[key] = len(kept)
    for key in _AT_MOST_ALL:
        if isinstance(settings.get(key), int):
            settings[key] = min(settings[key], len(kept))
    for key in _ONE_FOR_EACH_CLASS:
        values = _items(settings.get(key))
        if values and len(values) == old_count:
            settings[key] = [values[number] for number in kept]
    # A number such as -1 or 255 is no class of the head, and stays.
    if settings.get("ignore_class") in range(old_count):
        settings["ignore_class"] = new_numbers.get(settings["ignore_class"])
    if targets := _items(settings.get("target_class_ids")):
        settings["target_class_ids"] = [new_numbers[n] for n in targets if n in new_numbers]
        return bool(settings["target_class_ids"])
    if settings.get("class_id") is not None:
        settings["class_id"] = new_numbers.get(settings["class_id"])
        return settings["class_id"] is not None
    return True


def follow(setting: Any, kept: Sequence[int], old_count: int) -> tuple[Any, list[str]]:
    """(one output's loss or metrics for the classes that are kept, what to tell the user)"""
    if isinstance(setting, list):
        results = [follow(each, kept, old_count) for each in setting]
        followed = [each for each, _ in results if each is not None]
        return followed, [note for _, notes in results for note in notes]
    if not isinstance(setting, Component):
        return setting, []
    changed = setting.copy()
    name = setting.name or setting.class_name
    if not _renumber(changed.settings, kept, old_count):
        return None, [f"The metric {name!r} is left out, because its class is gone."]
    keys = [
        f"`{key}`" for key in _BY_CLASS if changed.settings.get(key) != setting.settings.get(key)
    ]
    if not keys:
        return setting, []
    changed.stop_sharing()  # Another output may go on with the old one.
    return changed, [f"The {' and '.join(keys)} of {name!r} follows the classes that are left."]

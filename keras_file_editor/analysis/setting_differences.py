"""Where two layers' settings differ, as findings."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .findings import Finding
from .inference_settings import CUSTOM, HeldModel
from .vocabularies import Vocabulary

YOUR_OWN = "your own"  # How a message brings in a function whose code is not known.
_LONGEST_SHOWN = 60
# Where only one side has such a setting, the comparison of the weights says what differs.
_ALSO_IN_THE_WEIGHTS = ("idf_weights", "quantization_config")


class _NotSet:
    """A custom layer may tell a setting that is None from one that it was not given."""


class SettingDifference(NamedTuple):
    key: str
    saved: Any
    wanted: Any


def _are_equal(saved: Any, wanted: Any) -> bool:
    """Whether two values of a setting are the same, but for rounding."""
    if isinstance(saved, float) and isinstance(wanted, float):
        # Keras 2 saved some numbers after rounding them to float32.
        both_nan = math.isnan(saved) and math.isnan(wanted)
        return both_nan or math.isclose(saved, wanted, rel_tol=2e-7)
    if isinstance(saved, list) and isinstance(wanted, list) and len(saved) == len(wanted):
        return saved == wanted or all(map(_are_equal, saved, wanted))
    if isinstance(saved, dict) and isinstance(wanted, dict):
        return not any(differences(saved, wanted))
    if isinstance(saved, HeldModel) and isinstance(wanted, HeldModel):
        return True  # Their graphs are compared separately.
    return bool(saved == wanted)


def _is_layer(value: Any) -> bool:
    return isinstance(value, dict) and "class" in value


def _of_one_setting(key: str, saved: Any, wanted: Any) -> Iterator[SettingDifference]:
    """How one setting differs.

    If it holds layers or a vocabulary, the difference inside those is named.
    """
    is_same_length = (
        isinstance(saved, list) and isinstance(wanted, list) and len(saved) == len(wanted)
    )
    if _is_layer(saved) and _is_layer(wanted):
        if saved["class"] == wanted["class"]:
            yield from differences(saved, wanted)
        else:
            yield SettingDifference(f"the class of {key}", saved["class"], wanted["class"])
    elif is_same_length and any(map(_is_layer, saved)):
        for first, second in zip(saved, wanted):
            yield from _of_one_setting(key, first, second)
    elif isinstance(saved, Vocabulary) and isinstance(wanted, Vocabulary):
        if changed := saved.first_change_on_loading(wanted):
            number, old, new = changed
            yield SettingDifference(f"entry {number} of the vocabulary", old, new)
    elif not _are_equal(saved, wanted):
        yield SettingDifference(key, saved, wanted)


def differences(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[SettingDifference]:
    for key in sorted(saved.keys() | wanted.keys()):
        if key in _ALSO_IN_THE_WEIGHTS and not (key in saved and key in wanted):
            continue
        yield from _of_one_setting(key, saved.get(key, _NotSet), wanted.get(key, _NotSet))


def _shown(key: str, value: Any) -> str:
    """A setting's value as a message has it."""
    if value is _NotSet:
        return "'float32'" if key == "dtype" else "off"
    if isinstance(value, str) and value.startswith(CUSTOM):
        return f"{YOUR_OWN} {value.removeprefix(CUSTOM)!r}"
    text = repr(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[: _LONGEST_SHOWN - 3]}..."


def in_the_code(layer_name: str | None, change: str) -> str:
    """Advice for a changed setting. No repair of the weights can make up for one."""
    owner = repr(layer_name) if layer_name else "the model"
    return f"to predict as the file does, {change} where your code makes {owner}."


def setting_findings(
    saved: Mapping[str, Any], wanted: Mapping[str, Any], path: str, name: str | None
) -> Iterator[Finding]:
    """A `setting` finding for each setting in which the two layers differ."""
    for key, first, second in differences(saved, wanted):
        old, new = _shown(key, first), _shown(key, second)
        message = f"{key} is {old} in the file and {new} in the model."
        if old == new:
            message = f"{key} starts with {old} on both sides, and differs further on."
        change = f"leave out {key}" if first is _NotSet else f"set {key} back to {old}"
        yield Finding("setting", path, message, in_the_code(name, change), name)

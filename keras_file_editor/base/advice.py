"""Text that advises a call, together with the same advice for someone in a shell."""

from __future__ import annotations

import re
from collections.abc import Iterable

_A_CALL = re.compile(r"([Cc]all )?`([a-z_]+(?:\([^`]*\))?)`")
_WITH_ITS_FLAG = re.compile(r"`[a-z_]+` \((`(?:edit )?--[a-z-]+`)\)")
_IN_A_SHELL = {
    "repair()": "repair",
    "repair(model)": "repair --model",
    "compare()": "compare",
    "diff(model)": "diff --model",
    "summary()": "summary",
    "summary(stats=True)": "summary --stats",
    "summary(heatmaps=...)": "summary --heatmaps",
    "strip_optimizer()": "edit --strip-optimizer",
    "set_input_shape": "edit --input-shape",
    "update_layer": "edit --update-layer",
    "insert_layer": "edit --insert-after",
    "remove_layer": "edit --remove-layer",
    "replace_layer": "edit --replace-layer",
    "inline_models": "edit --inline-models",
}
_PHRASES_IN_A_SHELL = {
    "an `Original` (`--original`)": "`--original`",
    "an `Original`": "`--original`",
    "`inputs` and `expected`": "`--inputs` and `--expected`",
}


class Advice(str):
    """A string that also has a form for the command line. `+` and `joined` keep both forms.

    Example:
        >>> text = "To accept that, pass " + Advice("allow='drop'", "--allow drop")
        >>> for_shell(text)
        'To accept that, pass --allow drop'
    """

    in_shell: str

    def __new__(cls, in_python: str, in_shell: str = "") -> Advice:
        text = super().__new__(cls, in_python)
        text.in_shell = in_shell or in_python
        return text

    def __add__(self, other: str) -> Advice:
        return joined("", [self, other])

    def __radd__(self, other: str) -> Advice:
        return joined("", [other, self])


def _as_a_command(found: re.Match[str]) -> str:
    verb, call = found[1] or "", found[2]
    if call not in _IN_A_SHELL:
        return found[0]
    return f"{verb.replace('Call', 'Run').replace('call', 'run')}`{_IN_A_SHELL[call]}`"


def _own_form(text: object) -> str:
    return text.in_shell if isinstance(text, Advice) else str(text)


def for_shell(text: object) -> str:
    """Its own form for a shell, and in that the command or the flag for each plain call."""
    shown = _WITH_ITS_FLAG.sub(r"\1", _own_form(text))
    for in_python, in_shell in _PHRASES_IN_A_SHELL.items():
        shown = shown.replace(in_python, in_shell)
    return _A_CALL.sub(_as_a_command, shown)


def joined(separator: str, parts: Iterable[str]) -> Advice:
    listed = list(parts)
    return Advice(separator.join(listed), separator.join(map(_own_form, listed)))

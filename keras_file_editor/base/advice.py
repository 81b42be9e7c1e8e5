"""Text that advises a call, together with the same advice for someone in a shell."""

from __future__ import annotations

from collections.abc import Iterable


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


def for_shell(text: object) -> str:
    return text.in_shell if isinstance(text, Advice) else str(text)


def joined(separator: str, parts: Iterable[str]) -> Advice:
    listed = list(parts)
    return Advice(separator.join(listed), separator.join(map(for_shell, listed)))

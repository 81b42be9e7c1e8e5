"""The errors and the warning that the package raises."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from sys import _getframe

_PACKAGE = str(Path(__file__).parent)


class KerasFileError(ValueError):
    """A file cannot be read, or a request cannot be carried out on it."""


class RepairError(KerasFileError):
    """A repair was refused. The editor is as it was.

    Attributes:
        allow: The kinds of loss that would let the repair go ahead, if that settles it.
        hints: For an ambiguous repair, one `hints` argument for each answer.
    """

    def __init__(
        self,
        message: str,
        *,
        allow: Sequence[str] = (),
        hints: Sequence[Mapping[str, str | None]] = (),
    ) -> None:
        super().__init__(message)
        self.allow = tuple(allow)
        self.hints = tuple(dict(answer) for answer in hints)


class KerasFileWarning(UserWarning):
    """Something was left out or replaced that the caller did not ask for."""


def warn(message: str) -> None:
    """Warn at the first caller outside this package."""
    level, frame = 2, _getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, KerasFileWarning, stacklevel=level)


def missing_extra(purpose: str, extra: str) -> KerasFileError:
    return KerasFileError(
        f"{purpose} needs the `{extra}` extra. In a clone of keras-file-editor, run: "
        f'pip install ".[{extra}]"'
    )

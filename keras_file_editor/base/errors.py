"""The errors and the warning that the package raises."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from sys import _getframe
from typing import Any

from .advice import for_shell

_PACKAGE = str(Path(__file__).parents[1])


class KerasFileError(ValueError):
    """A file cannot be read, or a request cannot be carried out on it.

    Attributes:
        file: The file that it is about, or None.
        path: The object or weight in that file, or None.
        reason: The message without the file's name in front.
    """

    def __init__(
        self, message: object = "", *more: object, file: object = None, path: str | None = None
    ) -> None:
        text = str(message) if isinstance(message, str) else message
        super().__init__(text if file is None else f"{file}: {text}", *more)
        self.file = None if file is None else str(file)
        self.path, self.reason = path, message if isinstance(message, str) else str(message)

    @property
    def _for_shell(self) -> str:
        """The message, with flags wherever it advises an argument."""
        reason = for_shell(self.reason)
        return reason if self.file is None else f"{self.file}: {reason}"


@contextlib.contextmanager
def about_file(file: object) -> Iterator[None]:
    """Name the file in any of our errors from the block that names none."""
    try:
        yield
    except KerasFileError as error:
        if error.file is None:
            error.file, error.args = str(file), (f"{file}: {error.reason}",)
        raise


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
        hints: Sequence[Mapping[Any, Any]] = (),
        file: object = None,
        path: str | None = None,
    ) -> None:
        super().__init__(message, file=file, path=path)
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

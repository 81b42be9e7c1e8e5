"""A table from the names of operations to the one function that translates each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Handler = Callable[..., Any]
Function = TypeVar("Function", bound=Handler)


class Handlers(dict[str, Handler]):
    """{an operation's name: its handler}, which the decorator `handles` fills.

    Example:
        >>> TENSORFLOW = Handlers()
        >>> @TENSORFLOW.handles("concat")
        ... def _concat(values, axis): ...
    """

    def handles(self, *names: str) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            for name in names:
                assert name not in self, f"{name} has two handlers"
                self[name] = function
            return function

        return register

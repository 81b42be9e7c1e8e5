"""A progress bar for long reads, on a terminal only."""

import contextlib
import sys
from collections.abc import Iterator

from ..analysis.statistics import Advance

_LONG_BYTES = 256 << 20


@contextlib.contextmanager
def reading(description: str, total_bytes: int) -> Iterator[Advance]:
    if total_bytes < _LONG_BYTES or not sys.stderr.isatty():
        yield int
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total_bytes)
        yield lambda count: bar.advance(task, count)

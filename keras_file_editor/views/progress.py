"""Progress of long reads and imports, on a terminal only."""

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


@contextlib.contextmanager
def working(description: str | None) -> Iterator[None]:
    """For work whose length is not known. With None, nothing is shown."""
    if description is None or not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    columns = SpinnerColumn(), description, TimeElapsedColumn()
    with Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        bar.add_task("", total=None)
        yield

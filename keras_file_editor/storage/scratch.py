"""A temporary folder that lasts for as long as something still reads from it."""

from __future__ import annotations

import shutil
import weakref
from collections.abc import Iterable
from pathlib import Path


class ScratchFolder:
    """It is deleted by `remove`, when nothing refers to it any more, or when Python exits."""

    def __init__(self) -> None:
        import tempfile

        self.path = Path(tempfile.mkdtemp(prefix="keras-file-editor-"))
        self.remove = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    def keep_for(self, readers: Iterable[object]) -> None:
        """A lazy tensor can outlive its editor, as in `KerasFileEditor(path).weights[name]`."""
        for reader in readers:
            # A finalizer holds its arguments until the reader is gone. It need do nothing else.
            weakref.finalize(reader, id, self)

"""The edits of a graph that is not rebuilt yet. They only choose what its repair is to rebuild."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar

from ..base.errors import about_file
from ..model.checkpoint import Checkpoint
from ..model.selection import Selection
from .weight_edits import Edit


def _selected(checkpoint: Checkpoint, selection: Selection) -> Checkpoint:
    with about_file(checkpoint.label):
        return replace(checkpoint, export=checkpoint.export.selected(selection))


class CutGraph(Edit, frozen=True):
    outputs: tuple[str, ...]
    inputs: tuple[str, ...]
    needs_writable_file: ClassVar[bool] = False

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        return _selected(checkpoint, Selection(self.outputs, self.inputs))

    def __repr__(self) -> str:
        return f"extract(outputs={list(self.outputs)}, inputs={list(self.inputs)})"


class BindInput(Edit, frozen=True):
    input_name: str
    value: Any  # A number, or nested lists of them.
    needs_writable_file: ClassVar[bool] = False

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        return _selected(checkpoint, Selection(bound={self.input_name: self.value}))

    def __repr__(self) -> str:
        return f"bind_input({self.input_name!r}, {self.value!r})"

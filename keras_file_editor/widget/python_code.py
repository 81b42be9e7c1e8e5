"""An editor's edits as a program that makes them again."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Mapping
from typing import Any

from ..base import names
from ..base.url import shown
from ..edits import config_edits, weight_edits
from ..edits.model_edit import EditModel
from ..model.checkpoint import Checkpoint
from ..verbs.workspace import Workspace
from ..views.advice import repair_call

# These hold no arrays, so each prints as code.
_PRINT_AS_CODE = (
    weight_edits.Cast,
    weight_edits.CopyObject,
    weight_edits.DeleteObject,
    weight_edits.DeleteWeight,
    weight_edits.MoveObject,
    weight_edits.RenameObject,
    weight_edits.RenameWeight,
    weight_edits.ResizeWeight,
    weight_edits.StripOptimizer,
    config_edits.RenameLayer,
    EditModel,
)


_TAKE_WEIGHTS = ("insert_layer", "prepend", "append", "ensemble")


def _prints_as_code(edit: object) -> bool:
    if isinstance(edit, EditModel) and edit.step.action in _TAKE_WEIGHTS:
        return False
    return isinstance(edit, _PRINT_AS_CODE)


class StoredEdits:
    """Edits that hold arrays cannot be written as code. A plan keeps them across restarts."""

    def __init__(self, editor: Any) -> None:
        self._editor, self._path = editor, ""
        self._view: Checkpoint | None = None

    def path_for(self, view: Checkpoint) -> str:
        self._path = self._path or os.path.join(
            tempfile.mkdtemp(prefix="keras-file-editor-"), "edits.json"
        )
        if view is not self._view:
            self._editor.history.save(self._path)
            self._view = view
        return self._path


class Variables:
    """The notebook's names for the objects that the program needs.

    Attributes:
        needed: The names that the program has used so far.
    """

    def __init__(self, notebook: Mapping[str, Any]) -> None:
        self._notebook = notebook
        self._made_up: dict[int, str] = {}
        self.needed: dict[str, None] = {}

    def name_of(self, value: Any) -> str | None:
        found = (name for name, held in self._notebook.items() if held is value)
        return next((name for name in found if not name.startswith("_")), None)

    def expression(self, value: Any, default: str = "model") -> str:
        """A path as it is, and anything else under the notebook's name for it."""
        if isinstance(value, Workspace):
            value = value.view.label
        if isinstance(value, str | os.PathLike):
            return repr(os.fspath(value))
        name = self.name_of(value) or self._made_up.get(id(value))
        if name is None:
            # The notebook may have given the usual name to something else.
            numbered = (names.numbered(default, count) for count in itertools.count())
            name = next(n for n in numbered if n not in self._notebook and n not in self.needed)
            self._made_up[id(value)] = name
        self.needed[name] = None
        return name

    def comment(self) -> list[str]:
        if not self.needed:
            return []
        lines = [f"# This needs these variables: {', '.join(self.needed)}."]
        if self._made_up:
            unnamed = ", ".join(self._made_up.values())
            lines.append(f"# The notebook has no {unnamed} yet: it is what the editor was given.")
        return lines


def steps(
    workspace: Workspace, own: Mapping[Checkpoint, str], variables: Variables
) -> list[list[str] | None]:
    """The calls of each step that `undo` takes back. None for one that holds arrays.

    `own` has the widget's calls, by the checkpoint that each made.
    """
    session, found = workspace.session, []
    for step, made in zip(session.steps, session.states[1:]):
        calls: list[str] | None = None
        if made in own:
            calls = [own[made]]
        elif made in workspace.repair_calls:
            model, keywords = workspace.repair_calls[made]
            given = None if model is None else variables.expression(model)
            calls = [repair_call(given, keywords)]
        elif all(map(_prints_as_code, step)):
            calls = [*map(repr, step)]
        found.append(calls)
    return found


def _opening(editor: Any, workspace: Workspace, variables: Variables) -> str:
    arguments = [repr(shown(os.fspath(editor.filepath)))]
    # An architecture that lies beside the weights is found again by itself.
    if workspace.model not in (None, workspace.session.states[0].architecture_file):
        arguments.append(variables.expression(workspace.model))
    if custom := workspace.custom_objects:
        pairs = (
            f"{k!r}: {variables.expression(v, k.rpartition('>')[2])}" for k, v in custom.items()
        )
        arguments.append(f"custom_objects={{{', '.join(pairs)}}}")
    if workspace.original:
        arguments.append(f"original={variables.expression(workspace.original, 'original')}")
    return f"editor = KerasFileEditor({', '.join(arguments)})"


def program(
    editor: Any,
    workspace: Workspace,
    calls: list[list[str] | None],
    saved_as: str | None,
    variables: Variables,
    plan: str | None,
) -> str:
    first, opening = [], _opening(editor, workspace, variables)
    body = [f"editor.{call}" for step in calls for call in step or ()]
    if plan:
        first = [
            "# Some edits cannot be written as code, so they are in a temporary file. Copy it "
            "to keep it."
        ]
        body = [f"editor.apply({plan!r})"]
    # `save` writes the config of a compared model that the weights fit.
    compared = (each for each in workspace.compared if each is not workspace.model)
    body += [f"editor.compare({variables.expression(model)})" for model in compared]
    body += [f"editor.save({saved_as!r})"] if saved_as else []
    imports = ["import numpy as np"] if any("np.zeros(" in line for line in body) else []
    imports.append("from keras_file_editor import KerasFileEditor")
    return "\n".join([*first, *variables.comment(), *imports, opening, *body])

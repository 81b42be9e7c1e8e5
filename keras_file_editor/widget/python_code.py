"""An editor's edits as a program that makes them again."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ..edits import config_edits, weight_edits
from ..edits.model_edit import EditModel
from ..model.checkpoint import Checkpoint
from ..operations.workspace import Workspace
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


def _prints_as_code(edit: object) -> bool:
    if isinstance(edit, EditModel) and edit.step.action == "insert_layer":
        return False  # The layer that it was given may have had weights.
    return isinstance(edit, _PRINT_AS_CODE)


def _expression(value: Any, variables: Mapping[str, Any], default: str) -> str:
    """A path as it is, and anything else under the notebook's name for it."""
    if isinstance(value, str | os.PathLike):
        return repr(os.fspath(value))
    names = (name for name, held in variables.items() if held is value and name[0] != "_")
    return next(names, default)


def steps(
    workspace: Workspace, own: Mapping[Checkpoint, str], variables: Mapping[str, Any]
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
            model = model.view.label if isinstance(model, Workspace) else model
            given = None if model is None else _expression(model, variables, "model")
            calls = [repair_call(given, keywords)]
        elif all(map(_prints_as_code, step)):
            calls = [*map(repr, step)]
        found.append(calls)
    return found


def program(
    editor: Any,
    workspace: Workspace,
    calls: list[list[str] | None],
    variables: Mapping[str, Any],
) -> str:
    if None in calls:
        name = _expression(editor, variables, "editor")
        return (
            "# An edit from a cell cannot be written out here. This saves them all, for `apply`:\n"
            f"{name}.history.save('edits.json')"
        )
    arguments = [repr(os.fspath(editor.filepath))]
    if custom := workspace.custom_objects:
        pairs = (
            f"{k!r}: {_expression(v, variables, k.rpartition('>')[2])}" for k, v in custom.items()
        )
        arguments.append(f"custom_objects={{{', '.join(pairs)}}}")
    body = [f"editor.{call}" for step in calls for call in step or ()]
    imports = ["import numpy as np"] if any("np.zeros(" in line for line in body) else []
    imports.append("from keras_file_editor import KerasFileEditor")
    return "\n".join([*imports, f"editor = KerasFileEditor({', '.join(arguments)})", *body])

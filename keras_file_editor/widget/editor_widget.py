"""The notebook editor: the front end, with an editor answering its requests."""

from __future__ import annotations

import contextlib
import io
import warnings
from pathlib import Path
from typing import Any

import anywidget
import numpy as np
import traitlets

from ..base import names, text
from ..base.errors import KerasFileError
from ..edits.steps import allow_argument
from ..operations.workspace import Workspace
from ..views import page

_SIDE = 192
_PLAIN_EDITS = ("rename_object", "rename_layer", "rename_weight", "delete_object", "delete_weight")


def _shape(words: str) -> tuple[int, ...]:
    sizes = words.strip("()[] ").replace("x", ",").replace(",", " ").split()
    if not all(size.isdecimal() for size in sizes):
        raise KerasFileError(f"Expected a shape such as 64, 10. Received: {words!r}")
    return tuple(map(int, sizes))


class EditorWidget(anywidget.AnyWidget):
    _esm = page.frontend("app.js") + page.frontend("widget.js")
    _css = page.frontend("app.css")
    state = traitlets.Dict().tag(sync=True)

    def __init__(self, editor: Any, workspace: Workspace) -> None:
        super().__init__()
        self._editor, self._workspace = editor, workspace
        self._code: dict[int, tuple[object, str]] = {}  # For the steps whose own repr is no code.
        self._saves: list[str] = []
        self._refresh()
        self.on_msg(self._answer)

    def _refresh(self) -> None:
        editor = self._editor
        shown = page.state(self._workspace.view, self._workspace.latest_result)
        lines = [
            line
            for step in self._workspace.session.steps
            for line in ([self._code[id(step)][1]] if id(step) in self._code else map(repr, step))
        ]
        code = "\n".join(
            [f"editor = {editor!r}", *(f"editor.{line}" for line in lines + self._saves)]
        )
        self.state = text.json_safe({**shown, "code": code, "can_undo": bool(lines)})

    def _remember(self, code: str) -> None:
        step = self._workspace.session.steps[-1]
        self._code[id(step)] = step, code

    def _answer(self, widget: Any, request: dict[str, Any], buffers: Any) -> None:
        reply: dict[str, Any] = {"id": request.get("id")}
        try:
            with (
                warnings.catch_warnings(record=True) as caught,
                contextlib.redirect_stderr(io.StringIO()) as said,
            ):
                warnings.simplefilter("always", UserWarning)
                reply["result"] = self._run(request["call"], *request["arguments"])
            reply["notes"] = [
                *(str(warning.message) for warning in caught),
                *said.getvalue().splitlines(),
            ]
        except (ValueError, OSError, MemoryError) as error:
            reply["error"] = str(error)
        if request["call"] not in ("preview", "grid"):
            self._refresh()
        self.send(text.json_safe(reply))

    def _run(self, call: str, *arguments: Any) -> Any:
        editor = self._editor
        if call in ("preview", "grid"):
            if (tensor := editor.weights.get(arguments[0])) is None:
                raise KerasFileError(f"{arguments[0]!r} is no longer there.")
            return (
                page.preview(tensor, _SIDE)
                if call == "preview"
                else page.grid(tensor, _SIDE, arguments[1])
            )
        if call == "plan_repair":
            plan = editor.plan_repair()
            return {"text": str(plan), "losses": plan.losses, "is_needed": bool(plan.steps)}
        if call == "save":
            if Path(arguments[0]).expanduser().exists():
                raise KerasFileError(f"{arguments[0]} exists. Choose a new name.")
            editor.save(arguments[0])
            self._saves = [f"save({arguments[0]!r})"]
            return None
        self._saves = []
        if call in _PLAIN_EDITS or call == "undo":
            getattr(editor, call)(*arguments)
        elif call == "add":
            self._add(*arguments)
        elif call == "repair":
            if (plan := editor.repair(allow=arguments[0])).steps:
                self._remember(f"repair({allow_argument(plan.losses) if plan.losses else ''})")
        else:
            raise KerasFileError(f"The widget has no call {call!r}.")
        return None

    def _add(self, path: str, key: str, shape: str) -> None:
        """Add a weight of zeros, and its layer if that is new."""
        editor, sizes = self._editor, _shape(shape)
        if names.join(path.strip("/"), key) in editor.weights:
            raise KerasFileError(f"{names.join(path, key)!r} already exists. Delete it first.")
        call = "add_weights" if self._workspace.view.root.get(path.strip("/")) else "add_object"
        getattr(editor, call)(f"/{path}", {key: np.zeros(sizes, "float32")})
        self._remember(f"{call}({path!r}, {{{key!r}: np.zeros({sizes}, 'float32')}})")

"""The notebook editor: the front end, with an editor answering its requests."""

from __future__ import annotations

import ast
import contextlib
import io
import warnings
from pathlib import Path
from typing import Any

import anywidget
import numpy as np
import traitlets
from IPython import get_ipython

from ..analysis.statistics import not_finite
from ..base import names, text
from ..base.errors import KerasFileError, KerasFileWarning, RepairError, warn
from ..edits.model_edit import EditModel
from ..model.addressing import TensorsByPath
from ..model.checkpoint import Checkpoint
from ..model.training_state import weight_places
from ..tensors.tensor import Tensor
from ..verbs import repair
from ..verbs.compare import compare_view, verdict_for
from ..verbs.workspace import Workspace
from ..views import advice, page, page_state, previews
from . import python_code

_SIDE = 192
_READS = ("preview", "grid")
_OF_THE_WHOLE_MODEL = (
    "fold_batch_norm",
    "to_channels_last",
    "prepend",
    "append",
    "average",
    "ensemble",
)
_PLAIN_EDITS = ("rename_object", "rename_layer", "rename_weight", "delete_object", "delete_weight")


def _shape(words: str) -> tuple[int, ...]:
    sizes = words.strip("()[] ").replace("x", ",").replace(",", " ").split()
    if not words or not all(size.isdecimal() for size in sizes):
        raise KerasFileError(f"Expected whole numbers such as 64, 10. Received: {words!r}")
    return tuple(map(int, sizes))


def _typed_value(words: str) -> Any:
    """`0.5`, `None` and `(3, 3)` are what they are in Python, and `relu` is text."""
    try:
        return ast.literal_eval(words)
    except (ValueError, SyntaxError):
        return {"true": True, "false": False}.get(words, words)


def _identify(entry: dict[str, Any], view: Checkpoint) -> None:
    """The front end keeps a layer selected through an edit only if it is still the same layer."""
    node = view.root.get(entry["path"])  # In a diff, some rows are the second side's.
    entry["identity"] = str(id(node and node.identity))
    for child in entry["children"]:
        _identify(child, view)


class EditorWidget(anywidget.AnyWidget):
    _esm = page.script("widget.js")
    _css = page.frontend("app.css")
    state = traitlets.Dict().tag(sync=True)

    def __init__(self, editor: Any, workspace: Workspace) -> None:
        super().__init__()
        self._editor, self._workspace, self._shell = editor, workspace, get_ipython()
        self._calls: dict[Checkpoint, str] = {}  # By the checkpoint that each made.
        self._saved: tuple[Checkpoint, str] | None = None
        self._nan_and_inf: dict[
            int, tuple[Tensor, dict[str, str]]
        ] = {}  # By the tensor's identity.
        self._version, self._view, self._result = 0, workspace.view, None
        self._code = page_state.code_findings(workspace.session.states[0])
        self._stored_edits = python_code.StoredEdits(editor)
        self._refresh()
        self.on_msg(self._answer)
        if self._shell:
            self._shell.events.register("post_execute", self._follow)

    def close(self) -> None:
        with contextlib.suppress(AttributeError, ValueError):  # No notebook, or closed already.
            self._shell.events.unregister("post_execute", self._follow)
        super().close()

    def _follow(self) -> None:
        """After each cell, show what it did to the editor."""
        try:
            view = self._workspace.view  # This takes up any writes to `weights_dict` and `config`.
        except KerasFileError as error:
            return warn(str(error))
        if view is not self._view or self._workspace.result_for(view) is not self._result:
            with contextlib.suppress(KerasFileError):  # The editor may be closed.
                self._refresh()

    def _check(self) -> None:
        """Compare with the latest model again, since an edit has outdated the verdict."""
        workspace = self._workspace
        if workspace.latest_result is None and workspace.latest_model is not None:
            # The model may be a file that is gone by now. Then there is no verdict to show.
            with (
                contextlib.suppress(KerasFileError, OSError),
                warnings.catch_warnings(action="ignore"),
            ):
                compare_view(workspace, workspace.latest_model, strict=False)

    def _not_finite(self, tensor: Tensor) -> dict[str, str]:
        if id(tensor) not in self._nan_and_inf:
            self._nan_and_inf[id(tensor)] = tensor, not_finite(tensor)
        return self._nan_and_inf[id(tensor)][1]

    def _refresh(self) -> None:
        self._check()
        workspace, view = self._workspace, self._workspace.view
        self._version += view is not self._view
        self._view, self._result = view, workspace.latest_result
        tensors = page_state.within(view, page.NOTEBOOK_BYTES)
        odd = {path: self._not_finite(tensor) for path, tensor in tensors.items()}
        result = self._result or page.verdict_if_from_another_keras(workspace)
        shown = page_state.state(view, result, odd, workspace.custom_objects, self._code)
        _identify(shown["tree"], view)
        variables = python_code.Variables(self._shell.user_ns if self._shell else {})
        calls = python_code.steps(workspace, self._calls, variables)
        undo = (calls[-1] or [repr(workspace.session.steps[-1][-1])])[-1] if calls else None
        saved_as = self._saved[1] if self._saved and self._saved[0] is view else None
        plan = self._stored_edits.path_for(view) if None in calls else None
        code = python_code.program(self._editor, workspace, calls, saved_as, variables, plan)
        self.state = text.json_safe({**shown, "version": self._version, "code": code, "undo": undo})

    def _answer(self, widget: Any, request: dict[str, Any], buffers: Any) -> None:
        reply: dict[str, Any] = {"id": request.get("id")}
        self.send({**reply, "has_started": True})
        try:
            with (
                warnings.catch_warnings(record=True) as caught,
                contextlib.redirect_stderr(io.StringIO()) as said,
            ):
                warnings.simplefilter("always", UserWarning)
                if request["call"] not in _READS:
                    self._require_current(request.get("version"))
                reply["result"] = self._run(request["call"], *request["arguments"])
            ours = (warning for warning in caught if warning.category is KerasFileWarning)
            reply["notes"] = [*(str(each.message) for each in ours), *said.getvalue().splitlines()]
        except Exception as error:  # Without a reply, the front end would wait for ever.
            reply["error"] = str(error) if isinstance(error, ValueError | OSError) else repr(error)
        try:
            if request["call"] not in _READS:
                self._refresh()
        finally:
            self.send(text.json_safe(reply))

    def _require_current(self, version: Any) -> None:
        if version != self._version or self._workspace.view is not self._view:
            raise KerasFileError(
                "The editor had changed since this was shown, so nothing was done. "
                "This is how it is now."
            )

    def _run(self, call: str, *arguments: Any) -> Any:
        if call in _PLAIN_EDITS:
            return self._edit(call, ", ".join(map(repr, arguments)), *arguments)
        handlers = {
            "preview": self._preview,
            "grid": lambda path, window: previews.grid(self._tensor(path), _SIDE, window),
            "plan_repair": self._plan_repair,
            "repair": self._repair,
            "edit_model": self._edit_model,
            "add_layer": self._add_layer,
            "add_weight": self._add_weight,
            "undo": self._editor.undo,
            "save": self._save,
        }
        return handlers[call](*arguments)

    def _edit(self, method: str, code: str, *arguments: Any) -> None:
        getattr(self._editor, method)(*arguments)
        self._calls[self._workspace.view] = f"{method}({code})"

    def _tensor(self, path: str) -> Tensor:
        shown = page_state.with_second_side(self._view, self._result)
        if (tensor := TensorsByPath(shown.root).get(path)) is None:
            raise KerasFileError(f"{path!r} is no longer there.")
        return tensor

    def _preview(self, path: str) -> list[dict[str, Any]]:
        sides = page_state.sides(path, self._tensor(path), self._result)
        return [{"title": title, **previews.preview(tensor, _SIDE)} for title, tensor in sides]

    def _plan_repair(self, hints: dict[str, str | None]) -> dict[str, Any]:
        try:
            found = repair.work_out(self._workspace, self._workspace.latest_model, hints)
        except KerasFileError as error:
            return advice.advice(self._view, error)
        return advice.advice(self._view, found, given=hints)

    def _repair(self, losses: list[str], hints: dict[str, str | None]) -> None:
        repair.repair_view(self._workspace, self._workspace.latest_model, losses, hints)

    def _edit_model(
        self, method: str, layer: str, typed: list[str], allow: list[str]
    ) -> dict[str, Any]:
        """Returns what the edit did, or else the losses that the user has to accept first."""
        editor = self._editor
        try:
            if method == "set_input_shape":
                step = editor.set_input_shape(_typed_value(typed[0]), input_name=layer, allow=allow)
            elif method == "update_layer":
                step = editor.update_layer(layer, {typed[0]: _typed_value(typed[1])}, allow=allow)
            elif method == "remove_layer":
                step = editor.remove_layer(layer, allow=allow)
            elif method == "delete_channels":
                step = editor.delete_channels(layer, _shape(typed[0]))
            elif method == "prune":
                step = editor.prune(_typed_value(typed[0]))
            elif method in _OF_THE_WHOLE_MODEL:
                step = getattr(editor, method)(*typed)
            else:
                step = editor.extract(outputs=layer)
        except RepairError as error:
            if not error.allow:
                raise
            return {"text": error.reason, "allow": error.allow}
        return {"text": step.reason}

    def _add_zeros(self, method: str, path: str, key: str, shape: str) -> None:
        sizes = _shape(shape)
        code = f"{path!r}, {{{key!r}: np.zeros({sizes}, 'float32')}}"
        self._edit(method, code, path, {key: np.zeros(sizes, "float32")})

    def _add_layer(self, path: str, key: str, shape: str) -> None:
        if not path.rpartition("/")[2] or self._view.root.get(path.strip("/")):
            raise KerasFileError(f"Expected a new path, such as layers/dense_2. Received: {path!r}")
        self._add_zeros("add_object", path, key, shape)

    def _add_weight(self, path: str, key: str, shape: str) -> None:
        if names.join(path, key) in self._editor.weights:
            raise KerasFileError(f"{names.join(path, key)!r} already exists. Delete it first.")
        self._add_zeros("add_weights", f"/{path}", key, shape)

    def _misfit(self) -> str | None:
        """Why the saved file would not load, if there is reason to think so."""
        workspace, view = self._workspace, self._view
        # Once the model itself is edited, it is no longer meant to fit the one that it was.
        edits = (edit for step in workspace.session.steps for edit in step)
        model = (
            None if any(isinstance(each, EditModel) for each in edits) else workspace.latest_model
        )
        is_old = view.provenance.is_old and view.config is not None
        if (
            model is None
            and not is_old
            and weight_places(view.root) == weight_places(view.baseline)
        ):
            return None
        if model is None and view.config is None:
            return (
                "Its weights have other keys or shapes now, so the model that saved them will not "
                "load it. To check it against your model, call `editor.compare(model)`."
            )
        result = verdict_for(workspace, model, strict=False).comparison
        if result.ok:
            return None
        return f"It does not {'load' if model is None else 'fit the model'}: {result.cause}."

    def _repair_if_needed(self, name: str) -> None:
        """A `.keras` is for the installed Keras. A repair that is refused says what is missing."""
        view = self._view
        is_old_model = view.provenance.is_old and view.config is not None
        if name.endswith(".keras") and (is_old_model or view.is_only_a_graph):
            self._repair([], {})
            self._view = self._workspace.view
            self._version += 1
            warn("It was repaired for the installed Keras first, which lost nothing.")

    def _save(self, name: str, is_sure: bool) -> str | None:
        """Returns a warning in place of saving, unless the user has seen it."""
        if Path(name).expanduser().exists():
            raise KerasFileError(f"{name} exists. Choose a new name.")
        self._repair_if_needed(name)
        if not is_sure and (misfit := self._misfit()):
            return f"Not saved. {misfit}"
        self._editor.save(name)
        self._saved = self._view, name
        return None

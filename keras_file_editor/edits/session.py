"""An editor's state: its history, and the plain dicts through which users may write.

`keras.tree` treats a dict subclass as a leaf, so writes cannot be intercepted. The dicts are
plain, and before each operation they are compared with what was handed out.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..base import names
from ..base.errors import KerasFileError
from ..model.addressing import TensorsByPath
from ..model.checkpoint import Checkpoint, Node
from ..runtime.keras_internals import as_tensor
from ..tensors.tensor import Tensor
from . import replay, weight_edits


class _ReadOnly(Tensor):
    """Reads as arrays that refuse writes, which would otherwise vanish with the array."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.shape, tensor.dtype, (tensor,))

    def _read(self, start: int, stop: int) -> np.ndarray:
        return self._inputs[0]._read(start, stop)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = super().__array__(dtype)
        array.flags.writeable = bool(copy)
        return array

    def __getitem__(self, key: Any) -> Any:
        result = super().__getitem__(key)
        if isinstance(result, np.ndarray):
            result.flags.writeable = False
        return result


def nested_edits(path: str, content: Mapping[Any, Any]) -> Iterator[weight_edits.Edit]:
    """The edits that add an object from a dict of weights and of dicts for its sublayers."""
    inner = {str(k): v for k, v in content.items() if isinstance(v, Mapping)}
    own = {str(k): as_tensor(v) for k, v in content.items() if not isinstance(v, Mapping)}
    yield weight_edits.AddObject(path, own)
    for key, value in inner.items():
        weight_edits.check_key(key)
        yield from nested_edits(names.join(path, key), value)


def _update_in_place(live: Any, value: Any) -> Any:
    """Make `live` equal `value`, keeping the inner dicts and lists that a user may hold."""
    if isinstance(live, dict) and isinstance(value, dict):
        merged = {key: _update_in_place(live.get(key), item) for key, item in value.items()}
        live.clear()
        live.update(merged)
        return live
    if isinstance(live, list) and isinstance(value, list):
        live[:] = map(_update_in_place, live + [None] * len(value), value)
        return live
    return copy.deepcopy(value)


def _same_items(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return first.keys() == second.keys() and all(v is second[k] for k, v in first.items())


class Session:
    def __init__(self, opened: Checkpoint) -> None:
        self.states = [opened]
        self.steps: list[tuple[weight_edits.Edit, ...]] = []  # What each `undo` takes back.
        self.stages: list[TensorsByPath] = []  # The tensors before each edit of those steps.
        self._documents: dict[str, Any] = {}
        self._dicts: dict[object, tuple[dict[str, Any], dict[str, Any]]] = {}  # (live, handed out)

    @property
    def view(self) -> Checkpoint:
        self._take_writes()
        return self.states[-1]

    def record(self, *step: weight_edits.Edit) -> None:
        self._take_writes()
        self._record(step)

    def _record(self, step: tuple[weight_edits.Edit, ...]) -> None:
        state, stages, made = self.states[-1], [], []
        for edit in step:
            if edit.needs_writable_file:
                state.require_writable()
            stages.append(TensorsByPath(state.root))
            made.append(replay.for_this_file(edit, stages))
            state = made[-1].apply(state)
        if step:
            self.states.append(state)
            self.steps.append(tuple(made))
            self.stages += stages
            self._refresh()

    def history(self) -> list[weight_edits.Edit]:
        self._take_writes()
        return [edit for step in self.steps for edit in step]

    def undo(self) -> None:
        self._take_writes()
        if not self.steps:
            raise KerasFileError(f"{self.states[0].label}: there is no edit to undo.")
        del self.stages[-len(self.steps[-1]) :], self.states[-1], self.steps[-1]
        self._refresh()

    def document(self, name: str) -> dict[str, Any] | None:
        """The live `config` or `metadata`."""
        self._take_writes()
        if name not in self._documents:
            self._documents[name] = None
            self._refresh()
        return self._documents[name] if getattr(self.states[-1], name) else None

    def weights_dict(self) -> dict[str, Any]:
        root = self.view.root
        return self._dicts[root.identity][0] if self._dicts else self._dict_for(root)

    def _refresh(self) -> None:
        state = self.states[-1]
        for name, live in self._documents.items():
            if document := getattr(state, name):
                self._documents[name] = _update_in_place(live, document.value)
        if self._dicts:
            self._dict_for(state.root)

    def _dict_for(self, node: Node) -> dict[str, Any]:
        live, _ = self._dicts.get(node.identity, ({}, {}))
        content: dict[str, Any] = {key: _ReadOnly(w.tensor) for key, w in node.weights.items()}
        for key, child in node.children.items():
            if inner := self._dict_for(child):
                # In TensorFlow a variable's name can begin another's: `W` and `W/Adam`.
                content[key] = {"": content[key], **inner} if key in content else inner
        live.clear()
        live.update(content)
        self._dicts[node.identity] = live, content
        return live

    def _take_writes(self) -> None:
        try:
            self._record((*self._document_writes(), *self._weight_writes()))
        except KerasFileError as error:
            for live, handed_out in self._dicts.values():
                live.clear()
                live.update(handed_out)
            self._refresh()
            raise KerasFileError(
                f"{error} The writes through `config`, `metadata` and `weights_dict` since the "
                "last call were taken back."
            ) from None

    def _document_writes(self) -> Iterator[weight_edits.Edit]:
        for name, live in self._documents.items():
            document = getattr(self.states[-1], name)
            if document and live != document.value:
                value = as_json(live, name)
                if json.dumps(value) != json.dumps(
                    document.value
                ):  # Tuples and NaN differ only here.
                    yield (
                        weight_edits.SetConfig(value)
                        if name == "config"
                        else weight_edits.SetMetadata(value)
                    )

    def _weight_writes(self) -> list[weight_edits.Edit]:
        written = {key: pair for key, pair in self._dicts.items() if not _same_items(*pair)}
        if not written:
            return []
        root = self.states[-1].root
        paths = {node.identity: path for path, node in root.walk()}
        if written.keys() - paths.keys():
            raise KerasFileError(
                "A dict from `weights_dict` was written to after its object was gone."
            )
        path_of_dict = {
            id(self._dicts[key][0]): path for key, path in paths.items() if key in self._dicts
        }
        inner: list[weight_edits.Edit] = []  # Deepest first, while the paths still hold.
        parked: dict[str, str] = {}
        arrivals: list[tuple[str, Any]] = []
        leaving: list[str] = []
        for key, (live, before) in written.items():
            path, tensors = paths[key], {}
            for name, old in before.items():
                if isinstance(old, dict) and live.get(name) is not old:
                    leaving.append(names.join(path, name))
                elif not isinstance(old, dict) and isinstance(live.get(name, {}), Mapping):
                    inner.append(weight_edits.DeleteWeight(path, name))
            for name, new in live.items():
                if new is not before.get(name, live):
                    if isinstance(new, Mapping):
                        arrivals.append((names.join(path, str(name)), new))
                    else:
                        tensors[str(name)] = as_tensor(new)
            inner += [weight_edits.AddWeights(path, tensors)] if tensors else []
        # A dict that left one key for another is a move, which keeps names, assets and slots.
        moved = {path_of_dict.get(id(content)) for _, content in arrivals}
        outer: list[weight_edits.Edit] = []
        for path in sorted(leaving, key=len, reverse=True):
            if path in moved:
                parked[path] = f"moving {len(parked)}"
                outer.append(weight_edits.MoveObject(path, parked[path]))
            else:
                outer.append(weight_edits.DeleteObject(path))
        for path, content in arrivals:
            if any(names.is_within(names.split(path)[0], gone) for gone in leaving):
                continue  # Its parent comes back below, with all that it then holds.
            source = path_of_dict.get(id(content), "")
            changed_inside = any(names.is_within(names.split(p)[0], source) for p, _ in arrivals)
            if source in parked and not changed_inside:
                outer.append(weight_edits.MoveObject(parked.pop(source), path))
            else:
                outer += nested_edits(path, content)
        return [*inner, *outer, *map(weight_edits.DeleteObject, parked.values())]


def as_json(value: Any, name: str) -> dict[str, Any]:
    try:
        result = json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise KerasFileError(f"`{name}` must stay JSON: {error}.") from None
    if not isinstance(result, dict):
        raise KerasFileError(f"Expected a dict as `{name}`. Received: {value!r}")
    return result

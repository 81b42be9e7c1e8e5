"""Where Keras would read each of a model's objects from, worked out without loading."""

from __future__ import annotations

from ..base import names
from ..model.checkpoint import Checkpoint, Node
from ..model.live import live
from ..model.old_keys import OLD_LAYER_LIST
from ..model.training_state import is_optimizer


def fits(saved: Node | None, wanted: Node) -> bool:
    """Whether the model's object can take the saved object's own weights."""
    if live(wanted).loads != "mirror":
        return True
    held = saved.weights if saved else {}
    return held.keys() == wanted.weights.keys() and all(
        held[key].tensor.shape == weight.tensor.shape for key, weight in wanted.weights.items()
    )


class Loading:
    """Keras's load, step by step.

    Keras walks the model and loads an object at the first path that fits. An object that is
    reachable in several ways gets a try at each, which is how older layouts still load.

    Attributes:
        sources: {model path: saved path} for each object that loads, by its last load.
        attempts: {model path: the saved paths tried} for each object that makes Keras raise or
            is left as it was.
    """

    def __init__(self, saved: Checkpoint, model: Checkpoint) -> None:
        self._saved = dict(saved.root.walk())
        self._model = dict(model.root.walk())
        self._done: set[str] = set()
        self._open: set[str] = set()
        self.sources: dict[str, str] = {}
        self.attempts: dict[str, list[str]] = {}
        failed: set[str] = set()
        self._load("", "", failed)
        for path in list(self.attempts):
            if path in self.sources and path not in failed:
                del self.attempts[path]
            else:
                self.sources.pop(path, None)

    def _stored_path(self, path: str) -> str:
        """Where Keras would really read `path` from.

        It also tries the key that Keras 2.13 had for `layers`.
        """
        node = self._saved.get(path)
        if (node is None or not node.is_object) and OLD_LAYER_LIST in self._saved:
            old = path.replace("layers", OLD_LAYER_LIST)
            return old if old in self._saved else path
        return path

    def _load(self, target: str, path: str, failed: set[str]) -> None:
        """Try to load the model's object `target` from the saved `path`, and then its sublayers, as
        Keras does.

        `failed` collects the objects that did not fit. One of them may still load later, by another
        path.
        """
        if target in self._done or target in self._open:
            return
        wanted, stored = self._model[target], self._stored_path(path)
        saved = self._saved.get(stored)
        # An optimizer skips state of another length; anything else raises.
        skips = is_optimizer(target, wanted) and len(wanted.weights) != len(
            saved.weights if saved else ()
        )
        loads = skips or fits(saved, wanted)
        if loads:
            self.sources[target] = stored
        else:
            failed.add(target)
            self.attempts.setdefault(target, []).append(stored)
        failures = len(failed)
        self._open.add(target)
        for link in live(wanted).links:
            place = names.join(path, link.relative)
            # Keras passes over failures in a list within a list that the file does not have.
            is_excused = link.relative.count("/") > 1 and names.split(place)[0] not in self._saved
            self._load(link.target, place, set() if is_excused else failed)
        self._open.remove(target)
        if loads:
            if len(failed) <= failures:
                self._done.add(target)
            failed.discard(target)

    def pairs(self) -> dict[str, str]:
        """{model path: the saved path that it loads, or comes nearest to loading}"""
        used = {source for target, source in self.sources.items() if self._model[target].weights}
        pairs = dict(self.sources)
        for target, tried in self.attempts.items():
            present = [p for p in tried if p in self._saved and p not in used]
            holding = [p for p in present if self._saved[p].weights]
            pairs[target] = (holding or present or tried)[0]
        return pairs

"""What a version rule is, and what it can see and say."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..model import config_tree
from ..model.config_tree import Entry
from ..runtime import built_ins
from .writer import Writer

# loud: Keras raises without the change. silent: it loads and predicts wrongly. refused: no exact
# change.
Effect = Literal["loud", "silent", "refused"]
WAY_FORWARD = (
    "Put a Keras 3 layer in its place with `replace_layer`, or pass your own model to `repair`."
)


class Change(NamedTuple):
    rule: str
    layer: str | None
    message: str
    effect: Effect


class Note(NamedTuple):
    message: str
    effect: Effect = "loud"


@dataclass
class Context:
    version: tuple[int, ...]  # Of the Keras that wrote the file.
    is_legacy: bool
    custom: frozenset[str] = frozenset()  # Class names that the user has taken over.
    writer: Writer = field(default_factory=Writer)
    # By the identity of a layer's entry: a factor for each equal block of its output columns.
    scales: dict[int, tuple[float, ...]] = field(default_factory=dict)

    def is_before(self, entry: Entry, *version: int) -> bool:
        """False for an entry that `replace_layer` put in, whatever the file's age."""
        return self.version < version and config_tree.REPLACED not in entry

    def accepted(self, entry: Entry, method: str = "__init__") -> frozenset[str] | None:
        module = entry.get("module")
        is_built_in = isinstance(module, str) and module.split(".")[0] == "keras"
        if not is_built_in or entry["class_name"] in self.custom:
            return None
        return built_ins.arguments(entry["class_name"], module, method)


Rule = Callable[[Entry, dict[str, Any], Context], Iterator[Note]]


def refusal(why: str) -> Note:
    return Note(f"{why} {WAY_FORWARD}", "refused")


def built_in(class_name: str, module: str = "keras.layers", **options: Any) -> Entry:
    return {"module": module, "class_name": class_name, "config": options, "registered_name": None}

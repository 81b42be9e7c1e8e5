"""What becomes of optimizer and metric state in a repair."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..base import names
from ..edits import optimizer_slots
from ..edits.steps import Step
from ..model import layer_facts
from ..model.checkpoint import Checkpoint, Node
from ..model.training_state import training_state, weight_places

_NO_EVIDENCE = "the file does not show which slots belong to which weight"
_CLASSES = {name.lower(): name for name in layer_facts.OPTIMIZERS}


@dataclass
class Training:
    kept: dict[str, str] = field(default_factory=dict)
    slots: list[optimizer_slots.Slot] | None = None
    steps: list[Step] = field(default_factory=list)


def saved_class(saved: Checkpoint) -> str | None:
    settings = saved.config.value.get("compile_config") if saved.config else None
    entry = settings.get("optimizer") if isinstance(settings, dict) else None
    name = entry.get("class_name") if isinstance(entry, dict) else entry
    if not isinstance(name, str):
        name = names.split_counter(saved.root["optimizer"].name or "")[0]
    return _CLASSES.get(name.rpartition(">")[2].replace("_", "").lower())


def _shapes(node: Node) -> list[tuple[int, ...]]:
    return [weight.tensor.shape for weight in node.all_weights().values()]


class _Decision:
    def __init__(self, saved: Checkpoint, model: Checkpoint, sources: Mapping[str, str]) -> None:
        self.saved, self.model, self.result = saved, model, Training()
        self.weights = model.root.all_weights()
        held = saved.root.all_weights()
        self.origins = {path: held[source].origin for path, source in sources.items()}

    def is_in_place(self, path: str, new_path: str) -> bool:
        """Whether the optimizer's model has the same weights at the same places inside it."""
        scopes = names.split(path)[0], names.split(new_path)[0]
        before, after = self.saved.baseline.get(scopes[0]), self.model.root.get(scopes[1])
        if before is None or after is None:
            return False
        now = {
            p: (self.origins.get(names.join(scopes[1], p)), shape)
            for p, (_, shape) in weight_places(after).items()
        }
        return weight_places(before) == now

    def optimizer(self, path: str, new_path: str) -> str | None:
        """Carry an optimizer over, or say why not."""
        node, theirs = self.saved.root[path], self.model.root.get(new_path)
        is_built = theirs is not None and optimizer_slots.has_slots(theirs)
        ours = saved_class(self.saved) if path == new_path == "optimizer" else None
        other = theirs.layer.class_name if theirs and theirs.layer else None
        if ours and other in _CLASSES.values() and ours != other:
            return f"it is {ours}'s, and the model has {other}"
        fits = not is_built or _shapes(node) == _shapes(theirs or Node())
        if not optimizer_slots.has_slots(node):
            self.result.kept[new_path] = path
            return None
        slots = None
        if path == new_path == "optimizer" and self.model.trainable is not None:
            slots = optimizer_slots.rearranged(
                self.saved, self.origins, self.model, self.model.trainable
            )
        if slots is None:
            if not (fits and self.is_in_place(path, new_path)):
                return _NO_EVIDENCE
            self.result.kept[new_path] = path
            return None
        shapes = [self.weights[slot.owner].tensor.shape if slot.owner else () for slot in slots]
        if is_built and shapes != _shapes(theirs or Node()):
            return "the model's optimizer keeps other slots"
        if [slot.source for slot in slots] == list(node.weights) and shapes == _shapes(node):
            self.result.kept[new_path] = path
            return None
        self.result.slots = slots
        fresh = "; new ones start at zero" if any(slot.source is None for slot in slots) else ""
        self.result.steps.append(
            Step("rearrange", path, path, f"slots follow their weights{fresh}")
        )
        return None


def decide(
    saved: Checkpoint, model: Checkpoint, sources: Mapping[str, str], moves: Mapping[str, str]
) -> Training:
    """`sources` gives each model weight's saved one, and `moves` each saved object's new path."""
    decision = _Decision(saved, model, sources)
    for path, kind in training_state(saved.root).items():
        owner, key = names.split(path)
        if not saved.root[path].holds_data():
            continue
        if kind == "metrics":
            why_not: str | None = "Keras 3 does not load metric state"
        elif owner and owner not in moves:
            why_not = "its model is gone"
        else:
            why_not = decision.optimizer(
                path, names.join(moves.get(owner, "") if owner else "", key)
            )
        if why_not:
            decision.result.steps.append(
                Step("leave out", path, None, f"{kind} state is left out: {why_not}")
            )
    return decision.result

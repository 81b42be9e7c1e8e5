"""What becomes of optimizer and metric state in a repair."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..base import names
from ..edits import optimizer_slots
from ..edits.steps import Step
from ..model.checkpoint import Checkpoint, Node
from ..model.optimizer_facts import SlotStart
from ..model.training_state import optimizer_at, other_optimizer, training_state, weight_places
from ..tensors.tensor import is_float
from .weight_transfer import Transfer

_NO_EVIDENCE = "the file does not show which slots belong to which weight"


@dataclass
class Training:
    """What a repair does with the optimizers. The fields go into its `Rebuild`."""

    kept: dict[str, str] = field(default_factory=dict)
    slots: list[optimizer_slots.Slot] | None = None
    slot_starts: dict[int, SlotStart] = field(default_factory=dict)
    learning_rate: float | None = None
    steps: list[Step] = field(default_factory=list)


def _shapes(node: Node) -> list[tuple[int, ...]]:
    return [weight.tensor.shape for weight in node.all_weights().values()]


class _Decision:
    def __init__(self, saved: Checkpoint, model: Checkpoint, transfer: Transfer) -> None:
        self.is_reordered = any(step.action == "reorder" for step in transfer.steps)
        self.saved, self.model, self.result = saved, model, Training()
        self.weights = model.root.all_weights()
        held = saved.root.all_weights()
        self.origins = {path: held[source].origin for path, source in transfer.sources.items()}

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
        """Carry an optimizer over, as it is or with its slots rearranged.

        Returns why not, if it cannot be.
        """
        node, theirs = self.saved.root[path], self.model.root.get(new_path)
        is_built = theirs is not None and optimizer_slots.has_slots(theirs)
        if why_not := other_optimizer(self.saved, path, self.model, new_path):
            return why_not
        fits = not is_built or _shapes(node) == _shapes(theirs or Node())
        if not optimizer_slots.has_slots(node):
            self.result.kept[new_path] = path
            return None
        found = None
        if path == new_path == "optimizer" and self.model.trainable is not None:
            found = optimizer_slots.rearranged(
                self.saved, self.origins, self.model, self.model.trainable
            )
        if found is None:
            if self.is_reordered or not (fits and self.is_in_place(path, new_path)):
                return _NO_EVIDENCE
            self.result.kept[new_path] = path
            return None
        slots = found.slots
        shapes = [self.weights[slot.owner].tensor.shape if slot.owner else () for slot in slots]
        if is_built and shapes != _shapes(theirs or Node()):
            return "the model's optimizer keeps other slots"
        is_unchanged = [slot.source for slot in slots] == list(node.weights) and shapes == _shapes(
            node
        )
        if is_unchanged and not self.is_reordered:
            self.result.kept[new_path] = path
            return None
        self.result.slots, self.result.slot_starts = found
        reason = "its state, such as momentum, moves with the weights"
        self.result.steps.append(Step("rearrange", path, path, reason))
        return None

    def keep_learning_rate(self) -> None:
        """Keras loads the stored rate over the one that the model was compiled with."""
        wanted = optimizer_at(self.model, "optimizer")[1].get("learning_rate")
        stored = self.saved.root["optimizer"].weights.get("1")
        if wanted is None or not stored or stored.tensor.shape or not is_float(stored.tensor.dtype):
            return
        rate = optimizer_at(self.saved, "optimizer")[1].get("learning_rate")
        if not isinstance(rate, float):  # Without a config, this one number has to be read.
            rate = float(stored.tensor[()])
        if not math.isclose(rate, wanted, rel_tol=1e-6):
            self.result.learning_rate = wanted
            reason = f"the model's learning rate of {wanted:.3g} stays; the file has {rate:.3g}"
            self.result.steps.append(Step("keep", None, "optimizer/1", reason))


def decide(
    saved: Checkpoint, model: Checkpoint, transfer: Transfer, moves: Mapping[str, str]
) -> Training:
    """Work out which optimizers come along into the model.

    `moves` gives each saved object's new path.
    """
    decision = _Decision(saved, model, transfer)
    for path, kind in training_state(saved.root).items():
        owner, key = names.split(path)
        if not saved.root[path].holds_data():
            continue
        if kind == "metrics":
            why_not: str | None = "Keras 3 does not load metric state"
        elif transfer.is_rewritten:
            why_not = "it cannot be carried over exactly"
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
        elif path == "optimizer":
            decision.keep_learning_rate()
    return decision.result

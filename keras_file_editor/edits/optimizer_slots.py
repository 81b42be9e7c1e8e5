"""Keeping optimizer slots with their weights when the weights move."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ..analysis import slot_owners
from ..analysis.loading import Loading
from ..base import names
from ..base.errors import warn
from ..model.checkpoint import Checkpoint, Node, Weight, gate_count
from ..model.optimizer_facts import SlotStart, slot_starts
from ..model.provenance import Layout
from ..model.training_state import optimizer_at, other_optimizer, training_state, weight_places
from ..tensors import transforms
from .weight_edits import with_tensor


class Slot(NamedTuple):
    """One variable of the rearranged optimizer."""

    source: str | None  # Its key in the saved optimizer; None for a new one.
    owner: str | None  # The path of its weight; None for a counter.


class Rearrangement(NamedTuple):
    slots: list[Slot]
    starts: dict[int, SlotStart]  # By index, what is new in a slot starts at, unless that is zero.


def _sibling_order(
    checkpoint: Checkpoint, model: Checkpoint | None, origins: Mapping[str, str | None]
) -> slot_owners.SiblingOrder:
    """A custom layer that moved whole is taken to build its sublayers as the model's does."""
    now = {origin: path for path, origin in origins.items() if origin}
    ranks = {path: rank for rank, path in enumerate((model and model.trainable) or ())}

    def order(path: str) -> dict[str, int] | None:
        inside = checkpoint.baseline[path].all_weights()
        moved = {key: now.get(names.join(path, key)) for key in inside}
        homes = {
            new[: -len(key)] if new and new.endswith(key) else None for key, new in moved.items()
        }
        if (
            not model
            or len(homes) != 1
            or None in homes
            or any("layers/" in k for k in inside if not path)
        ):
            return None
        found: dict[str, int] = {}
        for key, new in moved.items():
            for place in names.ancestors(names.join(path, key)):
                found[place] = min(found.get(place, len(ranks)), ranks.get(new or "", len(ranks)))
        return found

    return order


def rearranged(
    checkpoint: Checkpoint,
    origins: Mapping[str, str | None],
    model: Checkpoint | None,
    trainable: tuple[str, ...] | None,
) -> Rearrangement | None:
    """The top-level optimizer's variables for weights that came from `origins`.

    Args:
        checkpoint: Holds the optimizer, and the baseline that it was built for.
        origins: {path of a weight now: its path in the baseline}
        model: The model that the weights now fit, if there is one.
        trainable: The weights that train now, in order. None if each place trains as before.

    Returns:
        None where the file lacks the evidence.
    """
    state = checkpoint.root["optimizer"]
    if any(child.holds_data() for child in state.children.values()):
        return None
    found = slot_owners.attribute(
        checkpoint, state.weights, _sibling_order(checkpoint, model, origins)
    )
    if found is None:
        return None
    old = found.keys()
    new = found._replace(owners=found.owners if trainable is None else trainable).keys()
    counters = [Slot(str(index), None) for index in range(found.counters)]
    listed = counters + [Slot(old.get((origins.get(path) or "", n)), path) for path, n in new]
    is_compiled = model is not None and model.root.get("optimizer") is not None
    known = slot_starts(*optimizer_at(model if model and is_compiled else checkpoint, "optimizer"))
    starts = {
        int(key): known[number]
        for (_, number), key in new.items()
        if number < len(known) and known[number]
    }
    return Rearrangement(listed, starts)


def has_slots(optimizer: Node) -> bool:
    return any(weight.tensor.shape for weight in optimizer.all_weights().values())


def with_slots(root: Node, optimizer: Node, plan: Rearrangement) -> Node:
    """`root` with the optimizer laid out as planned."""
    owners, weights = root.all_weights(), {}
    for index, (source, owner) in enumerate(plan.slots):
        old = optimizer.weights[source] if source is not None else None
        if old is None or (owner and owners[owner].tensor.shape != old.tensor.shape):
            if not owner:
                raise ValueError("a counter has no saved value")
            like, start = owners[owner].tensor, plan.starts.get(index, 0)
            dtype = old.tensor.dtype if old else like.dtype
            if start == "weight":
                fresh = transforms.cast(like, dtype, repr(owner))
            else:
                fresh = transforms.filled(like.shape, dtype, start)
            gates = gate_count(root, names.split(owner)[0])
            old = (
                with_tensor(old, transforms.overlay(old.tensor, fresh, gates))
                if old
                else Weight(fresh)
            )
        weights[str(index)] = old
    return root.with_node("optimizer", replace(optimizer, weights=weights))


def _scope(root: Node, path: str) -> str:
    """The model that an optimizer belongs to."""
    return next((p for p in reversed(names.ancestors(path)[:-1]) if root[p].is_object), "")


def is_undisturbed(checkpoint: Checkpoint, path: str, *, additions_matter: bool) -> bool:
    """Whether the weights of the optimizer's model are where they were, relative to it."""
    node = checkpoint.root[path]
    was_at = next((p for p, n in checkpoint.baseline.walk() if n.identity is node.identity), None)
    if was_at is None or not any(weight.origin for weight in node.all_weights().values()):
        return True  # The user put it there, for the weights as they are.
    before = weight_places(checkpoint.baseline[_scope(checkpoint.baseline, was_at)])
    now = weight_places(checkpoint.root[_scope(checkpoint.root, path)])
    if checkpoint.provenance.layout is Layout.FLAT:
        # In a legacy .h5 file, only the order of the weights ties them to their slots.
        return [*before.values()] == [*now.values()]
    return before == now if additions_matter else before.items() <= now.items()


def settled(checkpoint: Checkpoint, model: Checkpoint | None) -> tuple[Checkpoint, dict[str, str]]:
    """The checkpoint with its slots on the right weights, and why any optimizer is left out.

    `model` is the one that the weights now fit, if it is known.
    """
    root, dropped = checkpoint.root, {}
    for path, kind in training_state(root).items():
        if (
            kind == "optimizer"
            and model
            and (why := other_optimizer(checkpoint, path, model, path))
        ):
            root, dropped[path] = root.with_node(path, None), why
            continue
        if kind != "optimizer" or not has_slots(root[path]):
            continue
        if is_undisturbed(checkpoint, path, additions_matter=model is not None):
            continue
        now, before = weight_places(root), weight_places(checkpoint.baseline)
        origins = {place: origin for place, (origin, _) in now.items()}
        plan = None
        if checkpoint.provenance.layout is Layout.FLAT:
            pass  # Its slots are laid out in another way, and only `repair` converts them.
        elif path == "optimizer" and model and model.trainable is not None:
            sources = Loading(checkpoint, model).sources
            owners = [names.split(place) for place in model.trainable]
            trainable = tuple(names.join(sources.get(owner, owner), key) for owner, key in owners)
            if now.keys() >= set(trainable):
                plan = rearranged(checkpoint, origins, model, trainable)
        elif path == "optimizer" and now.keys() == before.keys():
            plan = rearranged(checkpoint, origins, None, None)
        if plan is None:
            root = root.with_node(path, None)
            dropped[path] = (
                "weights have moved, and it is not certain which slots are theirs. A reference "
                "model may settle that"
            )
        else:
            root = with_slots(root, root[path], plan)
    return checkpoint.with_root(root), dropped


def warn_of_dropped(checkpoint: Checkpoint, dropped: Mapping[str, str]) -> None:
    for path, why in dropped.items():
        warn(
            f"{checkpoint.label}: the optimizer state {path!r} is left out: {why}. "
            "`strip_optimizer()` silences this."
        )

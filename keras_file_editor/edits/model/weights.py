"""Giving each layer the weights that it needs after an edit, within what the user allows."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...base.errors import RepairError
from ...model import layer_facts
from ...model.checkpoint import Node, Weight, gate_count
from ...model.graph import Component, Value
from ...model.live import live
from ...model.optimizer_facts import SlotStart
from ...model.owned import OwnedObject, OwnedWeight
from ...model.placement import owner_of, owning_layers, placed_layers
from ...runtime.record import describe
from ...tensors import recipes
from ...tensors.tensor import Shape, dtype_name, is_float
from ..owned_slots import fresh_slot
from ..steps import Loss, allow_argument
from .new_channels import NewChannels
from .outcome import Outcome

_MOST_NAMED = 5
_ROLES = layer_facts.KNOWN_ROLES
_NEUTRAL: dict[str | None, float] = dict.fromkeys(
    ("gamma", "scale", "variance", "moving_variance"), 1
)


class WeightChange(NamedTuple):
    words: str
    loss: Loss


def _is_packed(layer: Component) -> bool:
    """Whether its features come from a Flatten or the like, so that their order has changed."""
    seen: set[Value] = set()
    pending = [value for call in layer.calls for value in call.inputs]
    while pending:
        value = pending.pop()
        source = value.layer
        facts = layer_facts.of(source.class_name)
        if facts.packs_features:
            return True
        if value not in seen and not facts.makes_features:
            seen.add(value)
            pending += value.producer.inputs if value.producer else []
            pending += source.graph.output_values if source.graph else []
    return False


def _summed_over_channels(kernel: OwnedWeight, shape: Shape) -> OwnedWeight:
    """A grey image then gives what the same image in all three channels gave."""
    rank = len(shape)
    channels_first = (rank - 2, *range(rank - 2), rank - 1)

    def summed(old: recipes.Recipe) -> recipes.Recipe:
        return recipes.Reshaped(recipes.Summed(recipes.Transposed(old, channels_first)), shape)

    return kernel.rewritten(summed)


def _resized(
    old: OwnedWeight, fresh: OwnedWeight, gates: int, starts: Sequence[SlotStart]
) -> OwnedWeight:
    """The old values over the corner of the fresh ones, and the same for each optimizer slot.

    `starts` says what the first slots of a new weight start at. Any others start at zero.
    """

    def over(corner: OwnedWeight, whole: OwnedWeight) -> OwnedWeight:
        return corner.rewritten(lambda saved: recipes.Resized(saved, whole.recipe, gates))

    all_starts = itertools.chain(starts, itertools.repeat(0.0))
    slots = [over(slot, fresh_slot(fresh, start)) for slot, start in zip(old.slots, all_starts)]
    return replace(over(old, fresh), slots=tuple(slots))


def _input_axis(weight: Weight, node: Node) -> int | None:
    """The weight's axis that has an entry for each feature of the layer's input."""
    facts = layer_facts.of(live(node).base or "")
    return next((each.input_axis for each in facts.weights if each.role == weight.role), None)


def _interleaved(weight: OwnedWeight, axis: int, is_new: np.ndarray) -> OwnedWeight:
    """Move the new entries, which a resize has put last, to the places that `is_new` marks.

    With [False, True, False], the entries (old 0, old 1, new) become (old 0, new, old 1).
    """
    places = np.argsort(is_new, kind="stable")
    order = tuple(np.argsort(places).tolist())
    if order == tuple(range(len(order))):
        return weight
    return weight.with_slots_rewritten(functools.partial(recipes.Reordered, axis=axis, order=order))


def _cast(weight: OwnedWeight, dtype: str) -> OwnedWeight:
    return weight.with_slots_rewritten(lambda saved: recipes.Converted(saved, dtype))


class WeightFitter:
    """
    Attributes:
        changes: What was done to each weight that could not stay as it was.
        summed_count: How many of those are kernels that were summed for grey images.
        has_drawn: Whether any weight got values from its initializer.
        has_only_added_zeros: Whether each change was a resize that only added, with a `fill` of 0.
        first_to_read_across: As `NewChannels` has it.
    """

    def __init__(
        self, outcome: Outcome, allowed: Collection[str], slot_starts: Sequence[SlotStart]
    ) -> None:
        self._outcome, self._allowed, self._slot_starts = outcome, allowed, slot_starts
        self._refused: list[tuple[str, list[Loss]]] = []
        self.changes: list[WeightChange] = []
        self.summed_count = 0
        self.has_drawn = False
        self.has_only_added_zeros = outcome.fill == 0
        self.first_to_read_across: str | None = None
        self._new_features: dict[Component, np.ndarray] = {}
        self._has_values_that_would_move = False

    def follow(self, channels: NewChannels, copies: Mapping[Component, Component]) -> None:
        """Take note of where the inputs' new channels go. They were followed through `copies`."""
        self.first_to_read_across = channels.first_to_read_across
        if self._outcome.only_adds_channels:
            for layer, copied in copies.items():
                if copied.innermost in channels.new_features:
                    self._new_features[layer] = channels.new_features[copied.innermost]

    def fit(self, layer: Component, built: Any, build_afresh: Callable[[], Any]) -> None:
        """`built` is Keras's own layer for the settings and the input that `layer` has now."""
        owned = (each for part in layer.walk() for each in part.objects.values())
        shapes = sorted(w.tensor.shape for each in owned for w in each.weights.values())
        is_changed = any(part in self._outcome.changed for part in layer.walk())
        if not is_changed and shapes == sorted(tuple(weight.shape) for weight in built.weights):
            return
        if not shapes and not built.weights:
            return
        wanted, owners = (
            describe(build_afresh(), must_be_built=False).root,
            owning_layers(placed_layers(layer)),
        )
        paths = {path for path, node in wanted.walk() if node.weights}
        for path, node in wanted.walk():
            owner, relative = owner_of(path, owners)
            if live(node).loads == "mirror" and (path in paths or owner.weights(relative)):
                self._fit_object(layer, owner, relative, node, gate_count(wanted, path))

    def _fit_object(
        self, layer: Component, owner: Component, path: str, wanted: Node, gates: int
    ) -> None:
        stored = owner.objects.get(path, OwnedObject())
        roles = {weight.role for weight in stored.weights.values()}
        by_role = None not in roles and len(roles) == len(stored.weights) and roles <= _ROLES
        spare = {weight.role if by_role else key: weight for key, weight in stored.weights.items()}
        weights = {}
        for key, needed in wanted.weights.items():
            old = spare.pop(needed.role if by_role else key, None)
            weights[key] = self._fit_weight(layer, old, needed, wanted, gates)
        for weight in spare.values():
            words = f"the {weight.role or 'weight'} of {layer.name!r} is no longer needed"
            self._choose(words, ["drop"])
        owner.objects[path] = replace(stored, weights=weights)

    def _fit_weight(
        self, layer: Component, old: OwnedWeight | None, needed: Weight, node: Node, gates: int
    ) -> OwnedWeight:
        what, shape = f"the {needed.role or 'weight'} of {layer.name!r}", needed.tensor.shape
        dtype = dtype_name(needed.tensor.dtype)
        if old and old.tensor.shape == shape:
            is_cast = self._outcome.casts_weights and is_float(old.tensor.dtype)
            return _cast(old, dtype) if is_cast and old.tensor.dtype != needed.tensor.dtype else old
        losses: list[Loss] = ["initialize"]
        if old is None:
            is_expected = layer in self._outcome.new
            loss = losses[0] if is_expected else self._choose(f"{what} is new", losses)
        else:
            if self._can_resize(layer, old.tensor.shape, needed, node):
                losses.insert(0, "resize")
            else:
                self._has_values_that_would_move = True
            loss = self._choose(f"{what} goes from {old.tensor.shape} to {shape}", losses)
        if loss is None:
            # The edit will be refused, so these zeros are a placeholder that is never saved.
            return OwnedWeight(recipes.Filled(shape, dtype, 0), needed.tensor)
        has_grown = old and loss == "resize" and all(map(operator.le, old.shape, shape))
        self.has_only_added_zeros &= bool(has_grown)
        if not old or loss != "resize":
            return self._drawn(needed)
        if _turns_grey(layer, old, needed):
            self.summed_count += 1
            return _summed_over_channels(old, shape)
        kept = _cast(old, dtype) if old.tensor.dtype != dtype else old
        resized = _resized(kept, self._new_entries(needed, node), gates, self._slot_starts)
        axis, is_new = _input_axis(needed, node), self._new_rows(layer, old.shape, needed, node)
        return resized if axis is None or is_new is None else _interleaved(resized, axis, is_new)

    def _drawn(self, needed: Weight) -> OwnedWeight:
        self.has_drawn = True
        return OwnedWeight.new(recipes.Value(recipes.Snapshot(needed.tensor)), needed.role)

    def _new_entries(self, needed: Weight, node: Node) -> OwnedWeight:
        """A weight of the new shape, with `fill` or initial values. The old values go over it."""
        fill = self._outcome.fill
        if fill is None or (fill == 0 and _is_a_depthwise_kernel(needed, node)):
            return self._drawn(needed)
        # A variance of 0 would divide by it, so only a kernel gets the `fill`.
        value = fill if "kernel" in (needed.role or "") else _NEUTRAL.get(needed.role, 0)
        dtype = dtype_name(needed.tensor.dtype)
        return OwnedWeight.new(recipes.Filled(needed.tensor.shape, dtype, value))

    def _new_rows(
        self, layer: Component, old: Shape, needed: Weight, node: Node
    ) -> np.ndarray | None:
        """Which entries along the weight's input axis are for new channels, where that is known."""
        axis, is_new = _input_axis(needed, node), self._new_features.get(layer)
        if axis is None or is_new is None:
            return None
        # A depthwise multiplier gives each channel several entries in a row.
        entries_for_each, rest = divmod(needed.tensor.shape[axis], len(is_new))
        rows = np.repeat(is_new, entries_for_each)
        return rows if not rest and np.count_nonzero(~rows) == old[axis] else None

    def _can_resize(self, layer: Component, old: Shape, needed: Weight, node: Node) -> bool:
        """Whether the old values can be kept in places where they still mean what they did."""
        new, kind = needed.tensor.shape, live(node).base or ""
        if len(old) != len(new) or not new or not is_float(needed.tensor.dtype):
            return False
        if "Conv" in kind and (
            old[:-2] != new[:-2] or layer.innermost.settings.get("groups", 1) > 1
        ):
            return False
        axis = _input_axis(needed, node)
        if axis is None or old[axis] == new[axis] or not _is_packed(layer):
            return True
        return self._new_rows(layer, old, needed, node) is not None

    def _choose(self, words: str, losses: list[Loss]) -> Loss | None:
        """The first of these losses that is allowed. None if none is."""
        loss = next((each for each in losses if each in self._allowed), None)
        if loss is None:
            self._refused.append((words, losses))
        else:
            self.changes.append(WeightChange(words, loss))
        return loss

    def require_consent(self) -> None:
        if not self._refused:
            return
        needed = tuple(dict.fromkeys(losses[0] for _, losses in self._refused))
        listed = "; ".join(words for words, _ in self._refused[:_MOST_NAMED])
        more = (
            f"; and {len(self._refused) - _MOST_NAMED} more" if self._refused[_MOST_NAMED:] else ""
        )
        message = f"the edit changes weights: {listed}{more}. To accept that, pass "
        advice = message + allow_argument(needed)
        if needed == ("resize",):
            advice += ", which keeps the values that still fit, or "
            advice += allow_argument(("initialize",))
        elif "resize" in self._allowed and self._has_values_that_would_move:
            advice += (
                ". Resizing is not enough, because the old values would no longer meet the inputs "
                "that they were trained for"
            )
        raise RepairError(advice + ".", allow=needed)


def _is_a_depthwise_kernel(weight: Weight, node: Node) -> bool:
    """Such a kernel gets no zeros: with zeros in the next one too, neither would ever train."""
    is_depthwise = "Depthwise" in (live(node).base or "")
    return weight.role == "depthwise_kernel" or (is_depthwise and weight.role == "kernel")


def _turns_grey(layer: Component, old: OwnedWeight, needed: Weight) -> bool:
    """Whether it is the kernel of a plain convolution that goes from three channels to one."""
    before, after = old.tensor.shape, needed.tensor.shape
    is_convolution = layer.innermost.class_name in ("Conv1D", "Conv2D", "Conv3D")
    is_narrowed = len(before) > 2 and (before[-2], after[-2]) == (3, 1)
    return is_convolution and is_narrowed and math.prod(before) == 3 * math.prod(after)

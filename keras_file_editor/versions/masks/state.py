"""The masks of one model's tensors so far, and the changes that give a layer the right one."""

from __future__ import annotations

import functools
from typing import Any

from ...model import mask_rules
from ...model.graph import Call, Component, Value, find_all, map_nested
from ...model.mask_rules import Mask, Masks, Rules
from ...ops.sizes import UnsupportedError
from ...runtime.keras_internals import import_keras
from ..interface import Migration
from .tensors import MaskTensors


class DifferenceError(Exception):
    """A trace that may change nothing has come to a layer that needs a change."""

    def __init__(self, layer: Component, is_certain: bool) -> None:
        self.layer, self.is_certain = layer, is_certain


class MaskState:
    """The masks of one model's tensors, and the ways to change which mask a layer gets.

    With `mends=False` the graph is only examined: the first change that it needs raises
    `DifferenceError` and is not made.
    """

    def __init__(
        self, model: Component, migration: Migration, writer: Rules, reader: Rules, *, mends: bool
    ) -> None:
        assert model.graph
        self.model, self.graph, self.migration = model, model.graph, migration
        self.writer, self.reader, self.mends = writer, reader, mends
        self.tensors = MaskTensors(model, migration.rewriter, migration.custom)
        self.masks: dict[Value, Masks] = {}
        self.is_changed = False

    @functools.cached_property
    def _original_users(self) -> dict[Component, list[Call]]:
        users: dict[Component, list[Call]] = {}
        for call in (call for layer in self.graph.layers for call in layer.calls):
            for source in dict.fromkeys(value.layer for value in call.inputs):
                users.setdefault(source, []).append(call)
        return users

    def users_of(self, layer: Component) -> list[Call]:
        """The calls that take the layer's outputs.

        They are collected once, when a trace first asks, which is before it has changed any of
        them.
        """
        return self._original_users.get(layer, [])

    def original(self, value: Value) -> Value:
        """The tensor that `value` really is, looking back through layers that return their input.

        In Keras 3 a Dropout, for one, returns its input, mask and all.
        """
        seen = set()  # A crafted config may feed a layer its own output.
        while not self.writer.is_keras2 and not self.reader.is_keras2 and value.producer:
            if value.layer.class_name not in mask_rules.RETURN_THEIR_INPUT or value in seen:
                break
            seen.add(value)
            value = value.producer.inputs[0]
        return value

    def at(self, value: Value) -> Masks:
        """The masks that the tensor has under the writer and under the reader."""
        return self.masks.get(self.original(value), Masks())

    def begin_change(self, layer: Component, *involved: Mask | None) -> None:
        """Call this before each change to the graph.

        It raises if this trace only looks for a difference.
        """
        if not self.mends:
            raise DifferenceError(layer, all(mask.is_known for mask in involved if mask))
        if self.reader.is_javascript:
            raise UnsupportedError(f"the layer {layer.name!r} would be given another mask")
        self.is_changed = True

    def remove_readers_masks(self, layer: Component, call: Call) -> None:
        """Give the call copies of its masked tensors.

        A copy has no mask, so the reader attaches none.
        """

        def without_mask(item: Any) -> Any:
            if not isinstance(item, Value) or not self.at(item).reader:
                return item
            self.begin_change(layer, self.at(item).reader)
            copy = self.tensors.add(import_keras().ops.copy, item)
            self.masks[copy] = Masks(self.at(item).writer)
            return copy

        call.args, call.kwargs = map_nested(without_mask, [call.args, call.kwargs])

    def pass_as_argument(self, layer: Component, call: Call, key: str, masks: Any) -> None:
        """Make the call get exactly these masks, as its argument `key`."""
        self.begin_change(layer, *find_all(Mask, masks))
        self.remove_readers_masks(layer, call)
        if any(find_all(Mask, masks)):
            call.kwargs[key] = self.tensors.written(masks)

    def consume(self, values: list[Any], side: str) -> None:
        """Note that these tensors have lost their masks under the "writer" or the "reader"."""
        for value in find_all(Value, values):
            self.masks[self.original(value)] = self.at(value)._replace(**{side: None})

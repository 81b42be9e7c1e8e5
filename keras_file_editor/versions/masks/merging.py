"""The masks of merge layers, some of which also change the values at masked steps."""

from __future__ import annotations

from typing import Any

from ...model.graph import Call, Component, Value, find_all
from ...model.mask_rules import Mask, Masks
from ...ops.sizes import UnsupportedError
from ...runtime.keras_internals import import_keras
from .state import MaskState


def follow(state: MaskState, layer: Component, call: Call, inputs: list[Masks]) -> Masks:
    """The masks of a merge layer's output.

    The call is mended if the two Keras versions would give other values.
    """
    kind, values = layer.class_name, list(find_all(Value, call.args))
    is_broken = state.writer.concatenate_works and not state.reader.concatenate_works
    # The reader would fail to compute the mask of a Concatenate, so it must be given none.
    if kind == "Concatenate" and is_broken:
        state.remove_readers_masks(layer, call)
        inputs = [Masks(masks.writer) for masks in inputs]
    wanted, read = [masks.writer for masks in inputs], [masks.reader for masks in inputs]
    if kind == "Concatenate":
        rank = state.tensors.rank(values[0])
        if (axis := layer.settings.get("axis", -1) % rank) != rank - 1:  # Not along the features.
            return _follow_join_of_steps(state, layer, call, axis, inputs)
    if kind in ("Multiply", "Maximum", "Minimum"):
        # In a Keras that merges by any, the masks of these three also change the values.
        no_masks = [None] * len(inputs)
        applied_by_writer = wanted if state.writer.merges_by_any else no_masks
        applied_by_reader = read if state.reader.merges_by_any else no_masks
        if applied_by_writer != applied_by_reader:
            state.begin_change(layer, *wanted, *read)
            state.remove_readers_masks(layer, call)
            if state.writer.merges_by_any and any(wanted):
                unmasked = list(find_all(Value, call.args))
                call.args = [_with_masked_values(state, layer, unmasked, wanted)]
            read = [None]  # The reader gets no masks any more.
    return Masks(state.writer.merged(wanted), state.reader.merged(read))


def _follow_join_of_steps(
    state: MaskState, layer: Component, call: Call, axis: int, inputs: list[Masks]
) -> Masks:
    """The masks after a Concatenate along the steps: its inputs' masks end to end."""

    def joined(masks: list[Mask | None]) -> Mask | None:
        values = find_all(Value, call.args)
        whole = [mask or Mask("everywhere", (value,)) for mask, value in zip(masks, values)]
        return Mask("concatenated", (axis, *whole)) if any(masks) else None

    wanted, read = [masks.writer for masks in inputs], [masks.reader for masks in inputs]
    if any(read) and not all(read) and state.reader.is_keras2:
        # Keras 2 raises an error here if only some of the inputs have a mask. The file is being
        # written for Keras 2, so we give the layer its inputs without their masks.
        state.remove_readers_masks(layer, call)
        read = [None]
    return Masks(
        joined(wanted) if state.writer.lists_pass else None,
        joined(read) if state.reader.lists_pass else None,
    )


def _with_masked_values(
    state: MaskState, layer: Component, values: list[Value], masks: list[Mask | None]
) -> list[Value]:
    """New inputs, on which a merge that ignores masks gives what one that heeds them did.

    For Multiply, a masked step counts as 1, and the product is 0 where the merged mask is off. For
    Maximum and Minimum, a masked step takes the other input's value.
    """
    ops = import_keras().ops

    def unless_masked(value: Value, mask: Mask | None, other: Any) -> Value:
        if mask is None:
            return value
        return state.tensors.add(
            lambda m, x, y: ops.where(ops.expand_dims(m, -1), x, y), mask, value, other
        )

    if layer.class_name == "Multiply":
        values = [unless_masked(value, mask, 1.0) for value, mask in zip(values, masks)]
        # Zeroing one factor zeroes the product.
        return [unless_masked(values[0], state.writer.merged(masks), 0.0), *values[1:]]
    if len(values) != 2:
        raise UnsupportedError(f"{layer.name!r} gives other values at its masked steps")
    (first, second), (first_mask, second_mask) = values, masks
    new_second = unless_masked(second, second_mask, first)
    return [unless_masked(first, first_mask, new_second), new_second]

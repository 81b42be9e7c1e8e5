"""Writing one model's masks into its graph, as tensors that can be passed as arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ...model.graph import Call, Component, Value, find_all, map_nested
from ...model.mask_rules import Mask
from ...ops.rewriting import Rewriter
from ...ops.sizes import UnsupportedError
from ...runtime import trial_layer
from ...runtime.keras_internals import import_keras


class MaskTensors:
    """Turns the formulas of one model's masks into tensors, by adding operations to its graph.

    A mask crosses a nested model's edge as a further input or output.

    Attributes:
        inputs: The inputs whose masks the model takes as further inputs.
        outer_rank: Gives the rank of the mask that the model around this one has for an input.
        inner: Gives a nested model's tensors.
    """

    def __init__(self, model: Component, rewriter: Rewriter, custom: Mapping[str, Any]) -> None:
        self.model, self.rewriter, self.custom = model, rewriter, custom
        self.inputs: list[int] = []
        self.outer_rank: Callable[[int], int]
        self.inner: Callable[[Component], MaskTensors]
        self._outputs: dict[Mask, int] = {}
        self._made: dict[Mask, Value] = {}

    def add(self, function: Callable[..., Any], *arguments: Any) -> Value:
        """Add operations to the graph. Each formula among the arguments becomes its tensor."""
        graph = self.rewriter.open_up(self.model)
        return self.rewriter.call(graph, "mask", function, *self.written([*arguments]))

    def written(self, nested: Any) -> Any:
        """A copy of the nested lists and dicts, with each mask replaced by its tensor."""
        return map_nested(lambda item: self.of(item) if isinstance(item, Mask) else item, nested)

    def of(self, mask: Mask) -> Value:
        """The tensor for a mask. Its operations are added to the graph on the first request."""
        if mask not in self._made:
            self._made[mask] = self._write(mask)
        return self._made[mask]

    def formula_of(self, tensor: Any) -> Mask | None:
        """The mask that `of` made this tensor for, or None."""
        return next((mask for mask, made in self._made.items() if made == tensor), None)

    def rank(self, value: Value) -> int:
        return len(self.rewriter.describe(value)["shape"])

    def _write(self, mask: Mask) -> Value:
        """Add the operations that compute a mask to the graph, and return their result.

        `Mask` says what the `parts` of each kind are.
        """
        ops, parts = import_keras().ops, mask.parts
        match mask.kind:
            case "nonzero":
                return self.add(lambda x: ops.not_equal(x, 0), *parts)
            case "differs":
                return self.add(lambda x, value: ops.any(ops.not_equal(x, value), axis=-1), *parts)
            case "all" | "any":
                join = ops.logical_and if mask.kind == "all" else ops.logical_or
                return self.add(functools.partial(functools.reduce, join), [*parts])
            case "concatenated":
                axis, *masks = parts
                return self.add(ops.concatenate, masks, axis)
            case "everywhere":  # All True, in the shape of `x` without its last axis.
                return self.add(lambda x: ops.equal(ops.max(ops.zeros_like(x), -1), 0), *parts)
            case "per step":
                return self.add(
                    lambda m: ops.any(m, axis=tuple(range(2, m.ndim))) if m.ndim > 2 else m, *parts
                )
            case "own":
                layer, *inputs = parts
                return self._write_custom(layer, inputs)
            case "given":
                (tensor,) = parts
                return tensor
            case "input":
                (place,) = parts
                return self._add_mask_input(place)
            case "output":
                layer, number, inner_mask = parts
                inner = self.inner(layer)
                self.rewriter.open_up(self.model)  # A Sequential cannot use a second output.
                described = self.rewriter.describe(inner.of(inner_mask))
                return Value(layer, number, inner.as_output(inner_mask), described)
        raise UnsupportedError(parts[0])  # The mask is unknown, and this is the reason.

    def _write_custom(self, layer: Component, inputs: list[Value]) -> Value:
        """Add the operations of a custom layer's `compute_mask`, and return their result."""
        compute_mask = trial_layer.unbuilt(layer, self.custom).compute_mask
        try:
            written = self.add(compute_mask, inputs if len(inputs) > 1 else inputs[0], None)
        except Exception:  # The user's code may need real values.
            written = None
        if not isinstance(written, Value):
            raise UnsupportedError(
                f"the mask from the custom layer {layer.name!r} cannot be written out"
            )
        return written

    def _add_mask_input(self, place: int) -> Value:
        """Give this nested model a further input, for the mask of its input number `place`."""
        graph = self.rewriter.open_up(self.model)
        mask_input = self.rewriter.new_input(graph, "mask", [None] * self.outer_rank(place), "bool")
        graph.inputs = [*graph.input_values, mask_input]
        self.inputs.append(place)
        return mask_input

    def as_output(self, mask: Mask) -> int:
        """Make the mask a further output of this nested model. Returns that output's number."""
        if mask not in self._outputs:
            graph = self.rewriter.open_up(self.model)
            self._outputs[mask] = len(graph.output_values)
            graph.outputs = [*graph.output_values, self.of(mask)]
        return self._outputs[mask]

    def feed(self, call: Call, masks: list[Mask | None]) -> None:
        """Give a nested model the masks that it takes as further inputs."""
        if masks:
            call.args = [[*find_all(Value, call.args), *self.written(masks)]]
            call.kwargs.pop("mask", None)

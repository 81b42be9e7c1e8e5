"""Keras 2's masks, written into the graph wherever Keras 3 would pass on other ones.

Keras 2 keeps what every merged mask keeps, and Keras 3 what any does. They also differ in which
layers pass a mask on. So each tensor's Keras 2 mask is followed through the graph as a formula.
Where Keras 3 is not sure to have the same, its own is taken off, and the formula is given as an
argument.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from ...analysis.inference_settings import is_built_in
from ...model import layer_facts
from ...model.graph import Call, Component, Value, find_all, map_nested
from ...runtime.build import UnbuildableError
from ...runtime.keras_internals import import_keras
from ..functions.operands import UnsupportedError
from ..interface import Migration, Note, Pass, refusal

_RECURRENT = {*layer_facts.RECURRENT, "RNN", "Bidirectional", "CuDNNLSTM", "CuDNNGRU"}
_MERGES = {"Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Concatenate"}
# Both versions pass a mask through these.
_PASSING = {
    *("Dense", "Activation", "ReLU", "LeakyReLU", "PReLU", "ELU", "ThresholdedReLU", "Dropout"),
    *(
        "SpatialDropout1D",
        "SpatialDropout2D",
        "SpatialDropout3D",
        "GaussianNoise",
        "GaussianDropout",
    ),
    *("AlphaDropout", "ActivityRegularization", "BatchNormalization", "LayerNormalization"),
    "UnitNormalization",
}
_CANNOT_BE_MASKED = {"Softmax", "GroupNormalization"}  # Each version broadcast it in its own way.


@dataclass(frozen=True)
class _Mask:
    """A formula: `kind` says what to make of `parts`, which are tensors, formulas and settings."""

    kind: Literal["nonzero", "any", "all", "concatenated", "per step", "input", "output", "custom"]
    parts: tuple[Any, ...]


class _State(NamedTuple):
    mask: _Mask | None = None  # Keras 2's.
    is_native: bool = True  # Whether Keras 3 is sure to have the same.


def _all_of(masks: Iterable[_Mask | None]) -> _Mask | None:
    distinct = tuple(dict.fromkeys(filter(None, masks)))
    return _Mask("all", distinct) if len(distinct) > 1 else next(iter(distinct), None)


class _MaskedModel:
    """One model's masks. They cross a nested model's edge as further inputs and outputs."""

    def __init__(self, model: Component, given: list[_State], migration: Migration) -> None:
        assert model.graph
        self.model, self.graph, self.migration = model, model.graph, migration
        self.given = [(state.mask is not None, state.is_native) for state in given]
        self.states = {
            value: _State(state.mask and _Mask("input", (number,)), state.is_native)
            for number, (value, state) in enumerate(zip(self.graph.input_values, given))
        }
        self.nested: dict[Component, _MaskedModel] = {}
        self.nested_masks: dict[tuple[Component, int], list[_Mask | None]] = {}
        self.mask_inputs: list[int] = []  # The inputs whose masks it takes as further inputs.
        self.mask_outputs: dict[int, int] = {}  # {an output: the further one that is its mask}
        self.tensors: dict[_Mask, Value] = {}
        self.outer_shapes: dict[int, Callable[[], Any]] = {}
        self.is_changed = False

    def trace(self) -> None:
        for layer, number in self.graph.calls_in_order():
            first, *others = self.follow(layer, number)
            for output, state in enumerate((first, *others)):
                self.states[Value(layer, number, output)] = state
        self.outputs = self.graph.output_values

    def state(self, value: Value) -> _State:
        """A layer's further outputs, such as its states, have no mask unless one is noted."""
        is_native = self.states.get(replace(value, output_number=0), _State()).is_native
        return self.states.get(value, _State(None, is_native))

    def add(self, function: Callable[..., Any], *arguments: Any) -> Value:
        self.is_changed = True
        rewriter = self.migration.rewriter
        return rewriter.call(rewriter.open_up(self.model), "mask", function, *arguments)

    def tensor(self, mask: _Mask) -> Value:
        if mask not in self.tensors:
            self.tensors[mask] = self.write_out(mask)
        return self.tensors[mask]

    def write_out(self, mask: _Mask) -> Value:
        ops, parts = import_keras().ops, mask.parts
        match mask.kind:
            case "nonzero":
                return self.add(lambda x: ops.not_equal(x, 0), *parts)
            case "any":
                return self.add(lambda x, value: ops.any(ops.not_equal(x, value), axis=-1), *parts)
            case "all":
                return self.add(
                    lambda masks: functools.reduce(ops.logical_and, masks),
                    [*map(self.tensor, parts)],
                )
            case "concatenated":
                return self.add(ops.concatenate, [*map(self.tensor, parts[1:])], parts[0])
            case "per step":
                return self.add(
                    lambda m: ops.any(m, axis=tuple(range(2, m.ndim))) if m.ndim > 2 else m,
                    self.tensor(parts[0]),
                )
            case "input":
                graph = self.migration.rewriter.open_up(self.model)
                new = self.migration.rewriter.new_input(
                    graph, "mask", self.outer_shapes[parts[0]](), "bool"
                )
                graph.inputs = [*graph.input_values, new]
                self.mask_inputs.append(parts[0])
                return new
            case "output":
                layer, number, output = parts
                inner = self.nested[layer]
                made = inner.tensor(inner.state(inner.outputs[output]).mask or mask)
                if output not in inner.mask_outputs:
                    inner.mask_outputs[output] = len(inner.graph.output_values)
                    inner.graph.outputs = [*inner.graph.output_values, made]
                self.migration.rewriter.open_up(self.model)
                described = self.migration.rewriter.describe(made)
                return Value(layer, number, inner.mask_outputs[output], described)
        raise UnsupportedError(f"the mask from the custom layer {parts[0]!r} cannot be written out")

    def take_off(self, call: Call, *, everywhere: bool = True) -> None:
        """Keras 3 attaches a mask to a tensor, and a copy has none."""

        def bare(item: Any) -> Any:
            if not isinstance(item, Value) or self.state(item) == _State():
                return item
            return (
                self.add(import_keras().ops.copy, item)
                if everywhere or not self.state(item).is_native
                else item
            )

        call.args, call.kwargs = map_nested(bare, [call.args, call.kwargs])

    def give(self, call: Call, masks: Mapping[str, Any]) -> None:
        """Pass the masks as arguments, unless the call has its own."""
        self.take_off(call)
        for key, mask in masks.items():
            if call.kwargs.get(key) is None and any(find_all(_Mask, mask)):
                call.kwargs[key] = map_nested(
                    lambda m: self.tensor(m) if isinstance(m, _Mask) else m, mask
                )

    def follow(self, layer: Component, number: int) -> list[_State]:
        """Mend one call if it needs it. Returns the states of its outputs."""
        call, kind = layer.calls[number], self.migration.saved_classes.get(layer, "")
        inputs = [self.state(value) for value in find_all(Value, call.args)] or [_State()]
        first, inner = inputs[0], layer.settings.get("layer")
        is_native = all(self.state(value).is_native for value in call.inputs)
        source = inner if kind == "TimeDistributed" and isinstance(inner, Component) else layer
        if source.class_name == "Embedding" and source.settings.get("mask_zero"):
            return [_State(_Mask("nonzero", (call.inputs[0],)), source is layer)]
        if kind == "Masking":
            return [_State(_Mask("any", (call.inputs[0], layer.settings.get("mask_value", 0))))]
        if layer.graph and kind in layer_facts.MODELS:
            return self.follow_nested(layer, number, inputs)
        own = call.kwargs.get("mask")
        if kind in _RECURRENT and isinstance(own, Value):
            self.tensors[mask := _Mask("custom", (own,))] = own
            return [_State(mask if _gives_sequences(layer) else None, False)]
        if all(self.state(value) == _State() for value in call.inputs):
            return [_State()]
        if kind in _PASSING:
            return [first._replace(is_native=first.is_native and not layer.graph)]
        if kind in _RECURRENT or kind == "GlobalAveragePooling1D":
            if not is_native or len(call.inputs) > 1:  # Keras 3 fills in no mask beside a state.
                self.give(call, {"mask": first.mask})
            # Whether a recurrent layer passes its mask on depends on the release of Keras 3.
            state = (
                _State(first.mask, False) if first.mask and _gives_sequences(layer) else _State()
            )
            return [state] * (2 if layer.settings.get("merge_mode", "") is None else 1)
        if kind in _MERGES:
            return [self.follow_merge(layer, call, inputs)]
        if kind == "MultiHeadAttention":
            return [self.follow_attention(layer, number)]
        if kind in ("Attention", "AdditiveAttention"):
            self.give(call, {"mask": [state.mask for state in inputs[:2]]})
            return [_State(first.mask, False)]
        if kind == "TimeDistributed":
            inner_kind = self.migration.saved_classes.get(source)
            takes_it = inner_kind in _RECURRENT or inner_kind == "GlobalAveragePooling1D"
            self.give(call, {"mask": first.mask if takes_it else None})
            passes_it = inner_kind in _PASSING or (takes_it and _gives_sequences(source))
            return [
                _State(
                    first.mask and (first.mask if passes_it else _Mask("per step", (first.mask,))),
                    False,
                )
            ]
        if kind in _CANNOT_BE_MASKED and first.mask and own is None:
            raise UnsupportedError(f"its {kind} layer {layer.name!r} is given a mask")
        if kind and not is_built_in(layer):
            if not is_native and first.mask:
                raise UnsupportedError(
                    f"the custom layer {layer.name!r} would be given another mask"
                )
            self.take_off(call, everywhere=False)
            return [_State(first.mask and _Mask("custom", (layer.name,)))]
        if kind in _CANNOT_BE_MASKED or kind == "Dot":
            self.take_off(call)
        # Keras 2 dropped the mask here. Keras 3 may not, unless the layer is a convolution.
        return [_State(None, is_native=bool(layer_facts.of(kind).gates))]

    def follow_attention(self, layer: Component, number: int) -> _State:
        call, ops = layer.calls[number], import_keras().ops
        if self.migration.source.is_before(2, 10):  # It knew only `attention_mask` until then.
            self.take_off(call)
            return _State()
        roles = ("query", "value", "key")
        tensors = dict(zip(roles, call.args)) | call.kwargs
        masks = {f"{k}_mask": self.state(tensors[k]).mask for k in roles if tensors.get(k)}
        self.give(call, masks)
        state = _State(masks["query_mask"], False)
        if state.mask is None:
            return state
        rank = len(self.migration.rewriter.describe(tensors["query"])["shape"])
        if rank != 3 or call.kwargs.get("return_attention_scores"):
            raise UnsupportedError(f"{layer.name!r} gives other values at its masked steps")
        # At a masked step Keras 2 attended to all steps alike, which is attending to their mean.
        tensors = dict(zip(roles, call.args)) | call.kwargs
        means = [
            self.add(lambda x: ops.mean(x, axis=1, keepdims=True), tensors[role])
            for role in roles[1:]
            if tensors.get(role)
        ]
        users = [each for other in self.graph.layers for each in other.calls]
        layer.calls.append(Call([tensors["query"], *means], {}))
        attended, alike = Value(layer, number), Value(layer, len(layer.calls) - 1)
        chosen = self.add(
            lambda mask, real, masked: ops.where(ops.expand_dims(mask, -1), real, masked),
            self.tensor(state.mask),
            attended,
            alike,
        )

        def current(item: Any) -> Any:
            return chosen if isinstance(item, Value) and item == attended else item

        for user in users:
            user.args, user.kwargs = map_nested(current, [user.args, user.kwargs])
        self.graph.outputs = map_nested(current, self.graph.outputs)
        self.states[chosen] = state
        return state

    def follow_merge(self, layer: Component, call: Call, inputs: list[_State]) -> _State:
        masks = [state.mask for state in inputs]
        if layer.class_name == "Concatenate" and any(masks):
            rank = len(self.migration.rewriter.describe(call.inputs[0])["shape"])
            if (axis := layer.settings.get("axis", -1) % rank) != rank - 1:
                if not all(masks):
                    raise UnsupportedError(f"{layer.name!r} joins masked and unmasked steps")
                self.take_off(call)
                return _State(_Mask("concatenated", (axis, *masks)), False)
        if masks[0] and masks[0].kind == "custom" and all(state.is_native for state in inputs):
            return inputs[0]  # Whatever it is, it is the user's own code that carries it.
        self.take_off(call)
        return _State(_all_of(masks), not any(masks))

    def follow_nested(self, layer: Component, number: int, inputs: list[_State]) -> list[_State]:
        call, rewriter = layer.calls[number], self.migration.rewriter
        rewriter.enter(layer, call.inputs)
        self.nested_masks[layer, number] = masks = [state.mask for state in inputs]
        if layer not in self.nested:
            inner = self.nested[layer] = _MaskedModel(layer, inputs, self.migration)
            inner.outer_shapes = {
                place: functools.partial(self.shape_of, mask)
                for place, mask in enumerate(masks)
                if mask
            }
            inner.trace()
        inner = self.nested[layer]
        if inner.given != [(state.mask is not None, state.is_native) for state in inputs]:
            raise UnsupportedError(
                f"the model {layer.name!r} is called both with and without a mask"
            )
        self.take_off(call, everywhere=False)

        def outside(output: int, state: _State) -> _State:
            if state.mask and state.mask.kind == "input":
                return state._replace(mask=masks[state.mask.parts[0]])
            return state._replace(mask=state.mask and _Mask("output", (layer, number, output)))

        return [outside(output, inner.state(value)) for output, value in enumerate(inner.outputs)]

    def shape_of(self, mask: _Mask) -> Any:
        return [None] * len(self.migration.rewriter.describe(self.tensor(mask))["shape"])

    def finish(self) -> bool:
        """Feed the nested models' new inputs. Returns whether anything has changed."""
        for inner in self.nested.values():
            self.is_changed |= inner.finish()
        for (layer, number), masks in self.nested_masks.items():
            call = layer.calls[number]
            more = [
                self.tensor(mask)
                for place in self.nested[layer].mask_inputs
                if (mask := masks[place])
            ]
            if more:
                call.args = [[*find_all(Value, call.args), *more]]
        return self.is_changed


def _gives_sequences(layer: Component) -> bool:
    inner = layer.settings.get("layer")
    return bool((inner if isinstance(inner, Component) else layer).settings.get("return_sequences"))


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    if layer is not migration.model or not layer.graph or migration.has_refused:
        return
    if not any(
        each.class_name == "Masking" or each.settings.get("mask_zero") for each in layer.walk()
    ):
        return
    masked = _MaskedModel(layer, [], migration)
    try:
        masked.trace()
        is_changed = masked.finish()
    except (UnsupportedError, UnbuildableError) as error:
        yield refusal(
            f"Keras 3 passes masks on in another way, and {error.reason.removesuffix('.')}."
        )
        return
    if is_changed:
        yield Note(
            "Keras 3 passes masks on in another way, so the old ones are written out.", "silent"
        )


PASS = Pass("masks", _rewrite, changed_in=(3,))

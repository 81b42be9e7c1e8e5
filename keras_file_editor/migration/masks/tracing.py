"""Following a model's masks as two versions of Keras pass them on, and mending the difference.

Each tensor has two formulas: the mask that the file's writer had there, and the one that its
reader will have. Where a layer reads a mask and they differ, the reader's is taken off, and the
writer's is given as an argument.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...analysis.inference_settings import is_built_in
from ...model import layer_facts
from ...model.graph import Call, Component, Value, find_all, map_nested
from ...runtime.keras_internals import import_keras
from ..functions.operands import UnsupportedError
from ..interface import Migration
from . import rules
from .rules import Mask, Rules
from .tensors import MaskTensors

_ROLES = ("query", "value", "key")
_MAY_DO_NOTHING = {"Reshape", "Permute", "Transpose", "Cast", "BroadcastTo"}


class Masks(NamedTuple):
    writer: Mask | None = None
    reader: Mask | None = None

    @property
    def agree(self) -> bool:
        return self.writer == self.reader


class DifferenceError(Exception):
    """A trace that may change nothing has come to a layer that needs a change."""

    def __init__(self, layer: Component, is_certain: bool) -> None:
        self.layer, self.is_certain = layer, is_certain


def _unknown(why: str) -> Mask:
    return Mask("unknown", (why,))


def _given(argument: Any) -> Mask | None:
    return Mask("given", (argument,)) if isinstance(argument, Value) else None


class Trace:
    """One model's masks. Unless `mends`, it raises `DifferenceError` and changes nothing."""

    def __init__(
        self, model: Component, migration: Migration, writer: Rules, reader: Rules, *, mends: bool
    ) -> None:
        assert model.graph
        self.model, self.graph, self.migration = model, model.graph, migration
        self.writer, self.reader, self.mends = writer, reader, mends
        self.tensors = MaskTensors(model, migration.rewriter)
        self.tensors.inner = self._tensors_of
        self.masks: dict[Value, Masks] = {}
        self.nested: dict[Component, dict[tuple[Masks, ...], Trace]] = {}
        self.nested_inputs: dict[Call, tuple[Component, list[Masks]]] = {}
        self.is_changed = False

    def run(self, given: tuple[Masks, ...] = ()) -> None:
        self.masks = dict(zip(self.graph.input_values, given))
        order = self.graph.calls_as_keras_runs_them()
        # Until `finish`, a nested model may lack an input, and Keras could not say what it gives.
        for layer, number in order:
            if layer.graph and self.mends:
                self.migration.rewriter.describe(Value(layer, number))
        for layer, number in order:
            for output, masks in enumerate(self.follow(layer, number)):
                self.masks[self.original(Value(layer, number, output))] = masks
        self.outputs = [*map(self.at, self.graph.output_values)]

    def original(self, value: Value) -> Value:
        """Keras 3 attaches a mask to a tensor, so a layer that returns its input shares it."""
        while not self.writer.is_keras2 and not self.reader.is_keras2 and value.producer:
            if value.layer.class_name not in rules.RETURN_THEIR_INPUT:
                break
            value = value.producer.inputs[0]
        return value

    def at(self, value: Value) -> Masks:
        return self.masks.get(self.original(value), Masks())

    def change(self, layer: Component, *involved: Mask | None) -> None:
        """Call this before each change to the graph."""
        if not self.mends:
            raise DifferenceError(layer, all(mask.is_known for mask in involved if mask))
        if self.reader.is_javascript:
            raise UnsupportedError(f"the layer {layer.name!r} would be given another mask")
        self.is_changed = True

    def take_off(self, layer: Component, call: Call) -> None:
        """A copy of a tensor has no mask."""

        def bare(item: Any) -> Any:
            if not isinstance(item, Value) or not self.at(item).reader:
                return item
            self.change(layer, self.at(item).reader)
            copy = self.tensors.add(import_keras().ops.copy, item)
            self.masks[copy] = Masks(self.at(item).writer)
            return copy

        call.args, call.kwargs = map_nested(bare, [call.args, call.kwargs])

    def cast_ahead(self, layer: Component, number: int) -> None:
        """Make a cast that would lose the mask an operation, so that the loss can be mended.

        A Keras that loses it has saved that operation itself.
        """
        call, describe = layer.calls[number], self.migration.rewriter.describe

        def cast(item: Any) -> Any:
            if not isinstance(item, Value) or not self.at(item).reader:
                return item
            dtypes = [str(describe(each)["dtype"]) for each in (item, Value(layer, number))]
            if dtypes[0] == dtypes[1] or not all("float" in dtype for dtype in dtypes):
                return item
            self.change(layer, self.at(item).reader)
            result = self.tensors.add(lambda x: import_keras().ops.cast(x, dtypes[1]), item)
            self.masks[result] = Masks(self.at(item).writer)
            return result

        call.args = map_nested(cast, call.args)

    def give(self, layer: Component, call: Call, key: str, masks: Any) -> None:
        self.change(layer, *find_all(Mask, masks))
        self.take_off(layer, call)
        if any(find_all(Mask, masks)):
            call.kwargs[key] = self.tensors.written(masks)

    def follow(self, layer: Component, number: int) -> list[Masks]:
        """Mend one call if it needs it. Returns the masks of its outputs."""
        call, kind = layer.calls[number], self.migration.saved_classes.get(layer, "")
        is_plain_layer = not layer.is_operation and not layer.graph
        if self.writer.casts_keep and not self.reader.casts_keep and is_plain_layer:
            self.cast_ahead(layer, number)
        inputs = [self.at(value) for value in find_all(Value, call.args)] or [Masks()]
        inner = layer.settings.get("layer") if kind == "TimeDistributed" else layer
        if isinstance(inner, Component) and rules.makes_a_mask(inner):
            return [self.follow_maker(layer, inner, call.inputs[0])]
        if layer.graph and kind in layer_facts.MODELS:
            return self.follow_nested(layer, number, inputs)
        if kind in rules.READS_ONE:
            return self.follow_reader(layer, call, inputs[0])
        if kind in rules.HEADED_ATTENTION:
            return [self.follow_attention(layer, number)]
        if all(self.at(value) == Masks() for value in call.inputs):
            return [Masks()]
        if not kind and not layer.is_operation and layer.class_name in rules.MERGES:
            return [Masks(None, self.reader.merged([masks.reader for masks in inputs]))]
        if layer.is_operation or not kind:
            return [self.follow_operation(layer, call, inputs[0])]
        if not is_built_in(layer):
            return [self.follow_custom(layer, call, inputs)]
        if kind in rules.MERGES:
            return [self.follow_merge(layer, call, inputs)]
        if kind in rules.DOT_ATTENTION:
            self.follow_dot_attention(layer, call, inputs)
        elif kind in ("Softmax", "GroupNormalization", "TimeDistributed"):
            self.follow_partial_reader(layer, call, inputs[0])
        elif kind in _MAY_DO_NOTHING:
            return [self.follow_operation(layer, call, inputs[0])]
        return [self.passed_on(layer, call, inputs[0].writer)]

    def passed_on(self, layer: Component, call: Call, writers: Mask | None) -> Masks:
        kind, given = self.migration.saved_classes[layer], call.kwargs.get("mask")
        readers = self.at(call.inputs[0] if not call.args else next(find_all(Value, call.args)))[1]
        if given is not None and self.reader.passes_given:
            readers = self.formula_of(given[0] if isinstance(given, list) else given)
        if layer.graph and readers:  # A pass has put a model in its place.
            readers = _unknown(f"{layer.name!r} may pass a mask on")
        else:
            readers = self.reader.passed_on(layer.class_name, layer, readers)
        return Masks(self.writer.passed_on(kind, layer, writers), readers)

    def formula_of(self, argument: Any) -> Mask | None:
        return self.tensors.formula_of(argument) or _given(argument)

    def follow_maker(self, layer: Component, maker: Component, source: Value) -> Masks:
        mask = Mask("nonzero", (source,))
        if maker.class_name == "Masking":
            mask = Mask("differs", (source, maker.settings.get("mask_value", 0)))
        if maker is layer:
            return Masks(mask, mask)
        # Only Keras 2's TimeDistributed asks its layer for a mask.
        held = self.at(source)
        return Masks(
            mask
            if self.writer.is_keras2
            else self.writer.passed_on("TimeDistributed", layer, held[0]),
            mask
            if self.reader.is_keras2
            else self.reader.passed_on("TimeDistributed", layer, held[1]),
        )

    def follow_operation(self, layer: Component, call: Call, first: Masks) -> Masks:
        """An operation drops the mask, unless Keras 3's backend hands back the same tensor."""
        if layer.class_name in _MAY_DO_NOTHING and first != Masks():
            describe = self.migration.rewriter.describe
            before, after = (
                describe(call.inputs[0]),
                describe(Value(layer, layer.calls.index(call))),
            )
            if [*before["shape"][1:], before["dtype"]] == [*after["shape"][1:], after["dtype"]]:
                reason = f"whether {layer.name!r} keeps a mask depends on the backend"
                # Another reader may well have another backend.
                theirs = f"{reason} there" if self.migration.is_for_another_reader else reason
                return Masks(
                    _unknown(reason) if first.writer and not self.writer.is_keras2 else None,
                    _unknown(theirs) if first.reader and not self.reader.is_keras2 else None,
                )
        if layer.is_operation or not first.reader:
            return Masks()
        if layer.graph:
            return Masks(None, _unknown(f"{layer.name!r} may pass a mask on"))
        return Masks(None, self.reader.passed_on(layer.class_name, layer, first.reader))

    def follow_custom(self, layer: Component, call: Call, inputs: list[Masks]) -> Masks:
        if not all(masks.agree for masks in inputs) and call.kwargs.get("mask") is None:
            self.change(layer, _unknown("It may not read the mask."))
            if any(masks.writer for masks in inputs):
                raise UnsupportedError(
                    f"the custom layer {layer.name!r} would be given another mask"
                )
            self.take_off(layer, call)
        mask = _unknown(f"the mask from the custom layer {layer.name!r} cannot be written out")
        return Masks(mask, mask) if any(masks.writer for masks in inputs) else Masks()

    def follow_reader(self, layer: Component, call: Call, first: Masks) -> list[Masks]:
        given, passed = call.kwargs.get("mask"), first.writer
        if given is not None and self.writer.passes_given:
            passed = _given(given[0] if isinstance(given, list) else given)
        elif given is None:
            # Keras 3 fills in no mask beside a state.
            is_alone = len(call.inputs) == 1
            wanted = first.writer if is_alone or self.writer.is_keras2 else None
            read = first.reader if is_alone or self.reader.is_keras2 else None
            if wanted != read or self.javascript_misreads(layer, wanted):
                self.give(layer, call, "mask", wanted)
        outputs = 2 if layer.settings.get("merge_mode", "") is None else 1
        return [self.passed_on(layer, call, passed)] * outputs

    def javascript_misreads(self, layer: Component, wanted: Mask | None) -> bool:
        """It gives a layer that has no mask the last one that any layer had."""
        if not self.reader.is_javascript:
            return False
        if layer.class_name == "GlobalAveragePooling1D":
            return wanted is not None
        inner = layer.settings.get("layer")
        settings = (inner if isinstance(inner, Component) else layer).settings
        gives_zeros = layer.class_name == "Bidirectional" or settings.get("zero_output_for_mask")
        return wanted is None or bool(gives_zeros and settings.get("return_sequences"))

    def follow_partial_reader(self, layer: Component, call: Call, first: Masks) -> None:
        """Layers that read a mask in some versions, and each in its own way."""

        def reads(version: Rules) -> bool:
            if layer.class_name == "GroupNormalization":
                return version.groups_read
            inner = (each.class_name for each in layer.walk())
            return any(kind in rules.READS_ONE or kind == "Softmax" for kind in inner)

        if call.kwargs.get("mask") is not None and reads(self.writer) == reads(self.reader):
            return
        wanted = first.writer if reads(self.writer) else None
        if wanted and not (first.agree and self.writer.is_keras2 == self.reader.is_keras2):
            if layer.class_name != "TimeDistributed" or not self.writer.is_keras2:
                self.change(layer, wanted)
                raise UnsupportedError(f"its {layer.class_name} {layer.name!r} is given a mask")
            self.give(layer, call, "mask", wanted)
        elif not wanted and reads(self.reader):
            self.take_off(layer, call)
            call.kwargs.pop("mask", None)

    def follow_dot_attention(self, layer: Component, call: Call, inputs: list[Masks]) -> None:
        given = call.kwargs.get("mask")
        wanted = (
            [masks.writer for masks in inputs[:2]] if given is None else [*map(_given, given[:2])]
        )
        is_wrong = given is None and wanted != [masks.reader for masks in inputs[:2]]
        needs_axis = wanted[1] and not call.kwargs.get("use_causal_mask")
        if needs_axis and self.writer.attention_broadcasts and not self.reader.attention_broadcasts:
            self.change(layer, *wanted)
            wanted[1] = _given(self.tensors.add(import_keras().ops.expand_dims, wanted[1], -2))
            is_wrong = True
        if any(wanted) and not all(wanted) and not self.reader.takes_mixed_lists:
            tensors = find_all(Value, call.args)
            wanted = [mask or Mask("everywhere", (x,)) for mask, x in zip(wanted, tensors)]
            is_wrong = True
        if is_wrong:
            self.give(layer, call, "mask", wanted)

    def attention_masks(self, call: Call, version: Rules, side: int) -> dict[str, Mask | None]:
        tensors, found = dict(zip(_ROLES, call.args)) | call.kwargs, {}
        for role in _ROLES:
            attached = self.at(tensors[role])[side] if tensors.get(role) else None
            is_ignored = role == "query" and version.attention_consumes
            given = None if is_ignored else _given(call.kwargs.get(f"{role}_mask"))
            found[role] = (given or attached) if version.attention_reads else None
        return found

    def follow_attention(self, layer: Component, number: int) -> Masks:
        call = layer.calls[number]
        sources = [
            v for k, v in (dict(zip(_ROLES, call.args)) | call.kwargs).items() if k in _ROLES
        ]
        wanted, read = (
            self.attention_masks(call, self.writer, 0),
            self.attention_masks(call, self.reader, 1),
        )
        passed = Masks(wanted["query"], read["query"])
        has_dropout = bool(layer.settings.get("dropout"))
        # A masked query attends to nothing, or else to all steps alike.
        zeroes = [version.softmax_zeroes and has_dropout for version in (self.writer, self.reader)]
        has_keywords = any(f"{role}_mask" in call.kwargs for role in _ROLES)
        # Added operations may change the order in which the reader takes masks off.
        is_unsafe = self.mends and self.reader.attention_consumes and any(read.values())
        if (
            wanted != read
            or (wanted["query"] and zeroes[0] != zeroes[1])
            or (has_keywords and self.reader.is_keras2)
            or is_unsafe
        ):
            passed = Masks(wanted["query"])
            self.give_to_attention(layer, number, wanted, zeroes, passed)
        elif self.reader.attention_consumes:
            self.consume(sources, "reader")
        if self.writer.attention_consumes:
            self.consume(sources, "writer")
        return passed

    def consume(self, values: list[Any], side: str) -> None:
        for value in find_all(Value, values):
            self.masks[self.original(value)] = self.at(value)._replace(**{side: None})

    def give_to_attention(
        self,
        layer: Component,
        number: int,
        wanted: Mapping[str, Mask | None],
        zeroes: list[bool],
        passed: Masks,
    ) -> None:
        """Every version takes one `attention_mask`, of queries by keys."""
        call, ops, add = layer.calls[number], import_keras().ops, self.tensors.add
        self.change(layer, *wanted.values())
        self.take_off(layer, call)
        for role in _ROLES:
            call.kwargs.pop(f"{role}_mask", None)
        tensors = dict(zip(_ROLES, call.args)) | call.kwargs
        axes = [(wanted["query"], -1), (wanted["value"], -2), (wanted["key"], -2)]
        parts = [add(ops.expand_dims, mask, axis) for mask, axis in dict.fromkeys(axes) if mask]
        if not parts:
            return
        if self.tensors.rank(tensors["query"]) != 3 or len(call.args) > len(_ROLES):
            raise UnsupportedError(f"the masks of {layer.name!r} cannot be joined into one")
        if own := call.kwargs.get("attention_mask"):
            parts.append(add(ops.cast, own, "bool"))
        call.kwargs["attention_mask"] = add(
            functools.partial(functools.reduce, ops.logical_and), parts
        )
        if not wanted["query"] or zeroes[0] == zeroes[1]:
            return
        if call.kwargs.get("return_attention_scores"):
            raise UnsupportedError(f"{layer.name!r} gives other values at its masked steps")
        users = [each for other in self.graph.layers for each in other.calls]
        attended = Value(layer, number)
        chosen = add(
            lambda mask, real, masked: ops.where(ops.expand_dims(mask, -1), real, masked),
            wanted["query"],
            attended,
            self.output_bias(layer) if zeroes[0] else self.attending_alike(layer, tensors),
        )

        def current(item: Any) -> Any:
            return chosen if isinstance(item, Value) and item == attended else item

        for user in users:
            user.args, user.kwargs = map_nested(current, [user.args, user.kwargs])
        self.graph.outputs = map_nested(current, self.graph.outputs)
        self.masks[chosen] = passed

    def output_bias(self, layer: Component) -> Any:
        if not layer.settings.get("use_bias", True):
            return 0.0
        if len(stored := self.migration.stored(layer, "output_dense")) != 2:
            raise UnsupportedError(f"{layer.name!r} gives other values at its masked steps")
        return np.asarray(stored[1])

    def attending_alike(self, layer: Component, tensors: Mapping[str, Any]) -> Value:
        """Attending to all steps alike is attending to their mean."""
        mean = functools.partial(import_keras().ops.mean, axis=1, keepdims=True)
        means = [self.tensors.add(mean, tensors[role]) for role in _ROLES[1:] if tensors.get(role)]
        layer.calls.append(Call([tensors["query"], *means], {}))
        return Value(layer, len(layer.calls) - 1)

    def follow_merge(self, layer: Component, call: Call, inputs: list[Masks]) -> Masks:
        kind, values = layer.class_name, list(find_all(Value, call.args))
        is_broken = self.writer.concatenate_works and not self.reader.concatenate_works
        if kind == "Concatenate" and is_broken:
            self.take_off(layer, call)
            inputs = [Masks(masks.writer) for masks in inputs]
        wanted, read = [masks.writer for masks in inputs], [masks.reader for masks in inputs]
        if kind == "Concatenate":
            rank = self.tensors.rank(values[0])
            if (axis := layer.settings.get("axis", -1) % rank) != rank - 1:
                return self.follow_join_of_steps(layer, call, axis, inputs)
        if kind in ("Multiply", "Maximum", "Minimum"):
            nothing = [None] * len(inputs)
            if (wanted if self.writer.merges_by_any else nothing) != (
                read if self.reader.merges_by_any else nothing
            ):
                self.change(layer, *wanted, *read)
                self.take_off(layer, call)
                if self.writer.merges_by_any and any(wanted):
                    call.args = [
                        self.with_masked_values(layer, [*find_all(Value, call.args)], wanted)
                    ]
                read = [None]
        return Masks(self.writer.merged(wanted), self.reader.merged(read))

    def follow_join_of_steps(
        self, layer: Component, call: Call, axis: int, inputs: list[Masks]
    ) -> Masks:
        def joined(masks: list[Mask | None]) -> Mask | None:
            values = find_all(Value, call.args)
            whole = [mask or Mask("everywhere", (value,)) for mask, value in zip(masks, values)]
            return Mask("concatenated", (axis, *whole)) if any(masks) else None

        wanted, read = [masks.writer for masks in inputs], [masks.reader for masks in inputs]
        if any(read) and not all(read) and self.reader.is_keras2:  # It would raise.
            self.take_off(layer, call)
            read = [None]
        return Masks(
            joined(wanted) if self.writer.lists_pass else None,
            joined(read) if self.reader.lists_pass else None,
        )

    def with_masked_values(
        self, layer: Component, values: list[Value], masks: list[Mask | None]
    ) -> list[Value]:
        """The inputs from which a plain merge gives what one that heeds masks does."""
        ops = import_keras().ops

        def unless_masked(value: Value, mask: Mask | None, other: Any) -> Value:
            if mask is None:
                return value
            return self.tensors.add(
                lambda m, x, y: ops.where(ops.expand_dims(m, -1), x, y), mask, value, other
            )

        if layer.class_name == "Multiply":
            values = [unless_masked(value, mask, 1.0) for value, mask in zip(values, masks)]
            return [unless_masked(values[0], self.writer.merged(masks), 0.0), *values[1:]]
        if len(values) != 2:
            raise UnsupportedError(f"{layer.name!r} gives other values at its masked steps")
        second = unless_masked(values[1], masks[1], values[0])
        return [unless_masked(values[0], masks[0], second), second]

    def follow_nested(self, layer: Component, number: int, inputs: list[Masks]) -> list[Masks]:
        call = layer.calls[number]
        if self.reader.is_javascript:  # It runs a nested model's layers by other rules.
            self.change(layer)
        values = list(find_all(Value, call.args))
        self.migration.rewriter.enter(layer, values)
        given = call.kwargs.get("mask")
        for place, argument in enumerate(given if isinstance(given, list) else [given]):
            if mask := _given(argument):
                inputs[place] = Masks(mask, mask)

        def inside(place: int, masks: Masks) -> Masks:
            mask = masks.writer and Mask("input", (place,))
            return Masks(mask, mask if masks.agree else masks.reader and _unknown(f"input {place}"))

        pattern = tuple(inside(place, masks) for place, masks in enumerate(inputs))
        traces = self.nested.setdefault(layer, {})
        if pattern not in traces:
            if any(trace.is_changed for trace in traces.values()):
                raise self.shared_unequally(layer)
            inner = Trace(layer, self.migration, self.writer, self.reader, mends=self.mends)
            inner.tensors.outer_rank = lambda place: self.tensors.rank(
                self.tensors.written(inputs[place].writer)
            )
            inner.run(pattern)
            if traces and inner.is_changed:
                raise self.shared_unequally(layer)
            traces[pattern] = inner
            self.is_changed |= inner.is_changed
        inner = traces[pattern]
        self.nested_inputs[call] = layer, inputs
        for value, held, before in zip(values, inner.graph.input_values, pattern):
            for side, was, now in zip(Masks._fields, before, inner.at(held)):
                if was and not now:
                    self.consume([value], side)

        def outside(masks: Masks) -> Masks:
            if masks.writer and masks.writer.kind == "input":
                wanted = inputs[masks.writer.parts[0]].writer
            else:
                wanted = masks.writer and Mask("output", (layer, number, masks.writer))
            unsure = masks.reader and _unknown(f"{layer.name!r} may pass another mask on")
            return Masks(wanted, wanted if masks.agree else unsure)

        return [outside(masks) for masks in inner.outputs]

    def shared_unequally(self, layer: Component) -> UnsupportedError:
        return UnsupportedError(f"the model {layer.name!r} is called both with and without a mask")

    def _tensors_of(self, layer: Component) -> MaskTensors:
        inner, *others = self.nested[layer].values()
        if others:
            raise self.shared_unequally(layer)
        return inner.tensors

    def finish(self) -> None:
        """Feed the nested models' new inputs, which are all known by now."""
        for traces in self.nested.values():
            for inner in traces.values():
                inner.finish()
        for call, (layer, inputs) in reversed(self.nested_inputs.items()):
            places = next(iter(self.nested[layer].values())).tensors.inputs
            if places and any(m.reader for m in inputs) and not self.reader.takes_mixed_lists:
                raise UnsupportedError(f"the model {layer.name!r} cannot be given its masks")
            self.tensors.feed(call, [inputs[place].writer for place in places])

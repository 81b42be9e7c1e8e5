"""Following a model's masks as two versions of Keras pass them on, and mending the difference.

Each tensor has two formulas: the mask that the file's writer had there, and the one that its
reader will have. Where a layer reads a mask and they differ, the reader's is taken off, and the
writer's is given as an argument.
"""

from __future__ import annotations

from typing import Any

from ...model import layer_facts, mask_rules
from ...model.graph import Call, Component, Value, find_all, map_nested
from ...model.mask_rules import Mask, Masks, Rules, given_as, unknown
from ...ops.sizes import UnsupportedError
from ...runtime.keras_internals import import_keras
from ..interface import Migration
from . import attention, custom, merging
from .state import MaskState
from .tensors import MaskTensors

_MAY_DO_NOTHING = {"Reshape", "Permute", "Transpose", "Cast", "BroadcastTo"}


def _with_given_masks(inputs: list[Masks], given: Any) -> list[Masks]:
    """The masks of a call's inputs, with the tensors of its `mask` argument in their places."""
    result = list(inputs)
    for place, argument in enumerate(given if isinstance(given, list) else [given]):
        if mask := given_as(argument):
            result[place] = Masks(mask, mask)
    return result


def _seen_from_inside(place: int, masks: Masks) -> Masks:
    """The masks of a nested model's input number `place`, as formulas of that model."""
    writer_mask = Mask("input", (place,)) if masks.writer else None
    if masks.agree:
        return Masks(writer_mask, writer_mask)
    return Masks(writer_mask, unknown(f"input {place}") if masks.reader else None)


def _seen_from_outside(masks: Masks, layer: Component, number: int, inputs: list[Masks]) -> Masks:
    """The masks of an output of the nested model `layer`, as formulas of the model around it.

    `inputs` are the masks that its call `number` is given.
    """
    if masks.writer is None:
        writer_mask = None
    elif masks.writer.kind == "input":
        (place,) = masks.writer.parts  # The model passes on the mask of this input.
        writer_mask = inputs[place].writer
    else:
        writer_mask = Mask("output", (layer, number, masks.writer))
    if masks.agree:
        return Masks(writer_mask, writer_mask)
    # Only the writer's masks are ever written out, so the reader's needs no formula.
    reader_mask = unknown(f"{layer.name!r} may pass another mask on") if masks.reader else None
    return Masks(writer_mask, reader_mask)


class Trace(MaskState):
    """Goes through one model's calls, in the order in which Keras runs them."""

    def __init__(
        self, model: Component, migration: Migration, writer: Rules, reader: Rules, *, mends: bool
    ) -> None:
        super().__init__(model, migration, writer, reader, mends=mends)
        self.tensors.inner = self._tensors_of
        self.nested: dict[Component, dict[tuple[Masks, ...], Trace]] = {}
        self.nested_inputs: dict[Call, tuple[Component, list[Masks]]] = {}

    def run(self, given: tuple[Masks, ...] = ()) -> None:
        """Follow every call of the model. `given` has the masks of its inputs."""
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

    def cast_ahead(self, layer: Component, number: int) -> None:
        """Add a cast before a layer that would cast a masked input to its own dtype.

        The writer kept the mask in such a cast, and the reader loses it. Once the cast is an
        operation, that loss shows in the graph, and is mended like any other.
        """
        call, describe = layer.calls[number], self.migration.rewriter.describe

        def cast(item: Any) -> Any:
            if not isinstance(item, Value) or not self.at(item).reader:
                return item
            given = str(describe(item)["dtype"])
            computed = str(describe(Value(layer, number))["dtype"])
            # A layer casts only floats, and only to another float.
            if given == computed or "float" not in given or "float" not in computed:
                return item
            self.begin_change(layer, self.at(item).reader)
            result = self.tensors.add(lambda x: import_keras().ops.cast(x, computed), item)
            self.masks[result] = Masks(writer=self.at(item).writer, reader=None)
            return result

        call.args = map_nested(cast, call.args)

    def follow(self, layer: Component, number: int) -> list[Masks]:
        """Mend one call if it needs it. Returns the masks of its outputs.

        It goes by the class that the layer had in the file. A layer that the upgrade added has
        none. Most layers heed only the masks of their first input, `inputs[0]`.
        """
        call, kind = layer.calls[number], self.migration.saved_classes.get(layer, "")
        is_plain_layer = not layer.is_operation and not layer.graph
        if self.writer.casts_keep and not self.reader.casts_keep and is_plain_layer:
            self.cast_ahead(layer, number)
        inputs = [self.at(value) for value in find_all(Value, call.args)] or [Masks()]
        inner = layer.settings.get("layer") if kind == "TimeDistributed" else layer
        if isinstance(inner, Component) and mask_rules.makes_a_mask(inner):
            return [self.follow_maker(layer, inner, call.inputs[0])]
        if layer.graph and kind in layer_facts.MODELS:
            return self.follow_nested(layer, number, inputs)
        if kind in mask_rules.READS_ONE:
            return self.follow_mask_user(layer, call, inputs[0])
        if kind in mask_rules.HEADED_ATTENTION:
            return [attention.follow_headed(self, layer, number)]
        if all(self.at(value) == Masks() for value in call.inputs):  # No input has a mask.
            if custom.may_make_a_mask(layer, self.migration.custom):
                return [custom.own_mask(layer, call.args, self.migration)]
            return [Masks()]
        # A merge layer that the upgrade added. The writer had no such layer, and so no mask here.
        if not kind and not layer.is_operation and layer.class_name in mask_rules.MERGES:
            return [Masks(None, self.reader.merged([masks.reader for masks in inputs]))]
        if layer.is_operation or not kind:
            return [self.follow_operation(layer, call, inputs[0])]
        if not layer.is_built_in:
            return [self.follow_custom(layer, call, inputs)]
        if kind in mask_rules.MERGES:
            return [merging.follow(self, layer, call, inputs)]
        if kind in mask_rules.DOT_ATTENTION:
            attention.follow_plain(self, layer, call, inputs)
        elif kind in ("Softmax", "GroupNormalization", "TimeDistributed"):
            self.follow_occasional_mask_user(layer, call, inputs[0])
        elif kind in _MAY_DO_NOTHING:
            return [self.follow_operation(layer, call, inputs[0])]
        return [self.passed_on(layer, call, inputs[0].writer)]

    def passed_on(self, layer: Component, call: Call, writer_mask: Mask | None) -> Masks:
        """The masks of a built-in layer's output.

        `writer_mask` is the mask that the writer gave the layer.
        """
        kind, given = self.migration.saved_classes[layer], call.kwargs.get("mask")
        first_input = next(find_all(Value, call.args)) if call.args else call.inputs[0]
        reader_mask = self.at(first_input).reader
        if given is not None and self.reader.passes_given:
            # A list has a mask for each input, and only the first is passed on.
            reader_mask = self.formula_of(given[0] if isinstance(given, list) else given)
        reader_output: Mask | None
        if layer.graph and reader_mask:
            # The upgrade has replaced this layer with a nested model, whose mask we do not know.
            reader_output = unknown(f"{layer.name!r} may pass a mask on")
        else:
            reader_output = self.reader.passed_on(layer.class_name, layer, reader_mask)
        return Masks(self.writer.passed_on(kind, layer, writer_mask), reader_output)

    def formula_of(self, argument: Any) -> Mask | None:
        """The mask that a call's `mask` argument stands for. None if that is no tensor."""
        return self.tensors.formula_of(argument) or given_as(argument)

    def follow_maker(self, layer: Component, maker: Component, source: Value) -> Masks:
        """The masks after a layer that makes a mask from its input, `source`.

        `maker` is a Masking or an Embedding. `layer` is the same, or a TimeDistributed around it.
        """
        if maker.class_name == "Masking":
            mask = Mask("differs", (source, maker.settings.get("mask_value", 0)))
        else:
            mask = Mask("nonzero", (source,))
        if maker is layer:
            return Masks(mask, mask)

        def after_wrapper(rules: Rules, incoming: Mask | None) -> Mask | None:
            # Only Keras 2's TimeDistributed asks its layer for a mask.
            return mask if rules.is_keras2 else rules.passed_on("TimeDistributed", layer, incoming)

        before = self.at(source)
        return Masks(
            after_wrapper(self.writer, before.writer), after_wrapper(self.reader, before.reader)
        )

    def keeps_shape_and_dtype(self, layer: Component, call: Call) -> bool:
        """Whether the call's output is like its first input, apart from the batch size."""
        describe = self.migration.rewriter.describe
        before = describe(call.inputs[0])
        after = describe(Value(layer, layer.calls.index(call)))
        is_same_shape = list(before["shape"][1:]) == list(after["shape"][1:])
        return before["dtype"] == after["dtype"] and is_same_shape

    def follow_operation(self, layer: Component, call: Call, first: Masks) -> Masks:
        """The masks after an operation or an added layer. `first` are those of its first input.

        An operation drops the mask, unless Keras 3's backend hands back the same tensor, as it may
        for a reshape to the same shape.
        """
        may_do_nothing = layer.class_name in _MAY_DO_NOTHING
        if may_do_nothing and first != Masks() and self.keeps_shape_and_dtype(layer, call):
            reason = f"whether {layer.name!r} keeps a mask depends on the backend"
            # Another reader may well have another backend.
            reader_reason = f"{reason} there" if self.migration.is_for_another_reader else reason
            return Masks(
                unknown(reason) if first.writer and not self.writer.is_keras2 else None,
                unknown(reader_reason) if first.reader and not self.reader.is_keras2 else None,
            )
        # The writer has no mask from here on. An added layer may pass on the reader's.
        if layer.is_operation or not first.reader:
            return Masks()
        if layer.graph:
            return Masks(None, unknown(f"{layer.name!r} may pass a mask on"))
        return Masks(None, self.reader.passed_on(layer.class_name, layer, first.reader))

    def follow_custom(self, layer: Component, call: Call, inputs: list[Masks]) -> Masks:
        """The masks after a custom layer.

        Nothing is known of its code, so it must get the same masks on both sides.
        """
        if not all(masks.agree for masks in inputs) and call.kwargs.get("mask") is None:
            self.begin_change(layer, unknown("It may not read the mask."))
            if any(masks.writer for masks in inputs):
                raise UnsupportedError(
                    f"the custom layer {layer.name!r} would be given another mask"
                )
            self.remove_readers_masks(layer, call)
        mask = unknown(f"the mask from the custom layer {layer.name!r} cannot be written out")
        return Masks(mask, mask) if any(masks.writer for masks in inputs) else Masks()

    def follow_mask_user(self, layer: Component, call: Call, first: Masks) -> list[Masks]:
        """Give a recurrent layer, or an average over steps, the mask that the writer gave it.

        `first` are the masks of its first input. Returns the masks of its outputs.
        """
        given, passed = call.kwargs.get("mask"), first.writer
        if given is not None and self.writer.passes_given:
            # A list has the input's mask, and then those of the states.
            passed = given_as(given[0] if isinstance(given, list) else given)
        elif given is None:
            # Keras 3 fills in no mask beside a state.
            is_alone = len(call.inputs) == 1
            wanted = first.writer if is_alone or self.writer.is_keras2 else None
            read = first.reader if is_alone or self.reader.is_keras2 else None
            if wanted != read or self.javascript_misreads(layer, wanted):
                self.pass_as_argument(layer, call, "mask", wanted)
        if passed and self.writer.is_keras2 and mask_rules.zeroes_unrolled_steps(layer):
            self.require_tensorflow(layer)
        # A Bidirectional with `merge_mode=None` has an output for each direction.
        output_count = 2 if layer.settings.get("merge_mode", "") is None else 1
        return [self.passed_on(layer, call, passed)] * output_count

    def require_tensorflow(self, layer: Component) -> None:
        """Refuse an unrolled recurrent layer, unless the backend is TensorFlow.

        Only that backend treats the layer's masked steps as Keras 2 did.
        """
        backend = import_keras().backend.backend()
        if backend != "tensorflow" and not self.migration.is_for_another_reader:
            self.begin_change(layer)
            raise UnsupportedError(
                f"with `unroll=True`, {layer.name!r} gives other values for padded inputs on "
                f"{backend}. On KERAS_BACKEND=tensorflow it gives the same"
            )

    def javascript_misreads(self, layer: Component, wanted: Mask | None) -> bool:
        """Whether TensorFlow.js would mask this layer wrongly.

        It gives a layer without a mask the last one it saw.
        """
        if not self.reader.is_javascript:
            return False
        if layer.class_name == "GlobalAveragePooling1D":
            return wanted is not None  # It ignores the mask there.
        inner = layer.settings.get("layer")
        settings = (inner if isinstance(inner, Component) else layer).settings
        is_bidirectional = bool(layer_facts.of(layer.class_name).directions)
        gives_zeros = is_bidirectional or settings.get("zero_output_for_mask")
        # It also does not zero the masked steps of a sequence, where Keras does.
        return wanted is None or bool(gives_zeros and settings.get("return_sequences"))

    def follow_occasional_mask_user(self, layer: Component, call: Call, first: Masks) -> None:
        """Mend a Softmax, GroupNormalization or TimeDistributed, which only some releases mask.

        A mask that the writer did not read is removed. One that it did read is passed on or
        refused.
        """

        def reads(version: Rules) -> bool:
            """Whether the layer reads a mask in this version."""
            if layer.class_name == "GroupNormalization":
                return version.groups_read
            # A Softmax always does, and a TimeDistributed if a layer inside it does.
            inner = (part.class_name for part in layer.walk())
            return any(kind in mask_rules.READS_ONE or kind == "Softmax" for kind in inner)

        if call.kwargs.get("mask") is not None and reads(self.writer) == reads(self.reader):
            return
        wanted = first.writer if reads(self.writer) else None
        is_masked_alike = first.agree and self.writer.is_keras2 == self.reader.is_keras2
        if wanted and not is_masked_alike:
            # Only the mask of a TimeDistributed from Keras 2 can be given as an argument.
            if layer.class_name != "TimeDistributed" or not self.writer.is_keras2:
                self.begin_change(layer, wanted)
                raise UnsupportedError(f"its {layer.class_name} {layer.name!r} is given a mask")
            self.pass_as_argument(layer, call, "mask", wanted)
        elif not wanted and (reads(self.reader) or self.reader.rejects_a_mask(layer)):
            self.remove_readers_masks(layer, call)
            call.kwargs.pop("mask", None)

    def follow_nested(self, layer: Component, number: int, inputs: list[Masks]) -> list[Masks]:
        """Follow one call of a nested model. Returns its outputs' masks, as this model sees them.

        `inputs` are the masks that the call's tensors have. A `mask` argument overrides them.
        """
        call = layer.calls[number]
        if self.reader.is_javascript:  # It runs a nested model's layers by other rules.
            self.begin_change(layer)
        values = list(find_all(Value, call.args))
        self.migration.rewriter.enter(layer, values)
        outer_masks = _with_given_masks(inputs, call.kwargs.get("mask"))
        pattern = tuple(_seen_from_inside(place, masks) for place, masks in enumerate(outer_masks))
        inner = self.nested_trace(layer, pattern, outer_masks)
        self.nested_inputs[call] = layer, outer_masks
        # Attention inside the nested model may have taken the mask off one of our tensors.
        for value, inner_input, before in zip(values, inner.graph.input_values, pattern):
            after = inner.at(inner_input)
            if before.writer and not after.writer:
                self.consume([value], "writer")
            if before.reader and not after.reader:
                self.consume([value], "reader")
        return [_seen_from_outside(masks, layer, number, outer_masks) for masks in inner.outputs]

    def nested_trace(
        self, layer: Component, pattern: tuple[Masks, ...], outer_masks: list[Masks]
    ) -> Trace:
        """The trace of a nested model whose inputs have the masks `pattern`. It is run if new.

        A model is traced once for each pattern of masked and unmasked inputs, and can be mended
        for only one. `outer_masks` are the same masks as this model sees them.
        """
        traces = self.nested.setdefault(layer, {})
        if pattern in traces:
            return traces[pattern]
        if any(trace.is_changed for trace in traces.values()):
            raise self.shared_unequally(layer)

        def outer_rank(place: int) -> int:
            return self.tensors.rank(self.tensors.written(outer_masks[place].writer))

        inner = Trace(layer, self.migration, self.writer, self.reader, mends=self.mends)
        inner.tensors.outer_rank = outer_rank
        inner.run(pattern)
        if traces and inner.is_changed:
            raise self.shared_unequally(layer)
        traces[pattern] = inner
        self.is_changed |= inner.is_changed
        return inner

    def shared_unequally(self, layer: Component) -> UnsupportedError:
        return UnsupportedError(f"the model {layer.name!r} is called both with and without a mask")

    def _tensors_of(self, layer: Component) -> MaskTensors:
        """The mask tensors of a nested model. Raises if it was traced for several patterns."""
        inner, *others = self.nested[layer].values()
        if others:
            raise self.shared_unequally(layer)
        return inner.tensors

    def finish(self) -> None:
        """Pass each nested model the masks that it now takes as further inputs.

        Call this after `run`, when all of those inputs are known.
        """
        for traces in self.nested.values():
            for inner in traces.values():
                inner.finish()
        for call, (layer, inputs) in reversed(self.nested_inputs.items()):
            # A model that takes masks as inputs has only this one trace.
            first_trace = next(iter(self.nested[layer].values()))
            places = first_trace.tensors.inputs
            has_masks = any(masks.reader for masks in inputs)
            # The new inputs have no masks themselves, so the call's list of masks would have a
            # None.
            if places and has_masks and not self.reader.takes_mixed_lists:
                raise UnsupportedError(f"the model {layer.name!r} cannot be given its masks")
            self.tensors.feed(call, [inputs[place].writer for place in places])

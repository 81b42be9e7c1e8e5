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
        """Where the reader would lose a mask as a layer casts its input, cast in an operation
        before it.

        The loss then shows in the graph, and is mended like any other. A Keras that loses masks in
        this way has saved that operation itself.
        """
        call, describe = layer.calls[number], self.migration.rewriter.describe

        def cast(item: Any) -> Any:
            if not isinstance(item, Value) or not self.at(item).reader:
                return item
            dtypes = [str(describe(each)["dtype"]) for each in (item, Value(layer, number))]
            if dtypes[0] == dtypes[1] or not all("float" in dtype for dtype in dtypes):
                return item
            self.begin_change(layer, self.at(item).reader)
            result = self.tensors.add(lambda x: import_keras().ops.cast(x, dtypes[1]), item)
            self.masks[result] = Masks(self.at(item).writer)
            return result

        call.args = map_nested(cast, call.args)

    def follow(self, layer: Component, number: int) -> list[Masks]:
        """Mend one call if it needs it. Returns the masks of its outputs."""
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
            return self.follow_reader(layer, call, inputs[0])
        if kind in mask_rules.HEADED_ATTENTION:
            return [attention.follow_headed(self, layer, number)]
        if all(self.at(value) == Masks() for value in call.inputs):
            if custom.may_make_a_mask(layer, self.migration.custom):
                return [custom.own_mask(layer, call.args, self.migration)]
            return [Masks()]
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
            self.follow_partial_reader(layer, call, inputs[0])
        elif kind in _MAY_DO_NOTHING:
            return [self.follow_operation(layer, call, inputs[0])]
        return [self.passed_on(layer, call, inputs[0].writer)]

    def passed_on(self, layer: Component, call: Call, writers: Mask | None) -> Masks:
        """The masks of a built-in layer's output.

        `writers` is the mask that the writer gave the layer.
        """
        kind, given = self.migration.saved_classes[layer], call.kwargs.get("mask")
        readers = self.at(call.inputs[0] if not call.args else next(find_all(Value, call.args)))[1]
        if given is not None and self.reader.passes_given:
            readers = self.formula_of(given[0] if isinstance(given, list) else given)
        if layer.graph and readers:
            # The upgrade has replaced this layer with a nested model, whose mask we do not know.
            readers = unknown(f"{layer.name!r} may pass a mask on")
        else:
            readers = self.reader.passed_on(layer.class_name, layer, readers)
        return Masks(self.writer.passed_on(kind, layer, writers), readers)

    def formula_of(self, argument: Any) -> Mask | None:
        return self.tensors.formula_of(argument) or given_as(argument)

    def follow_maker(self, layer: Component, maker: Component, source: Value) -> Masks:
        """The masks after a layer that makes one:

        `maker` is a Masking or an Embedding, perhaps inside `layer`.
        """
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
                    unknown(reason) if first.writer and not self.writer.is_keras2 else None,
                    unknown(theirs) if first.reader and not self.reader.is_keras2 else None,
                )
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

    def follow_reader(self, layer: Component, call: Call, first: Masks) -> list[Masks]:
        """For a recurrent layer or an average over steps: see that it reads the writer's mask.

        Returns its outputs' masks.
        """
        given, passed = call.kwargs.get("mask"), first.writer
        if given is not None and self.writer.passes_given:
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
        outputs = 2 if layer.settings.get("merge_mode", "") is None else 1
        return [self.passed_on(layer, call, passed)] * outputs

    def require_tensorflow(self, layer: Component) -> None:
        """Refuse an unrolled layer whose masked steps only the TensorFlow backend treats as Keras 2
        did.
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
            return wanted is not None
        inner = layer.settings.get("layer")
        settings = (inner if isinstance(inner, Component) else layer).settings
        gives_zeros = layer_facts.of(layer.class_name).directions or settings.get(
            "zero_output_for_mask"
        )
        return wanted is None or bool(gives_zeros and settings.get("return_sequences"))

    def follow_partial_reader(self, layer: Component, call: Call, first: Masks) -> None:
        """For Softmax, GroupNormalization and TimeDistributed, which read a mask only in some
        releases.

        A mask that the writer did not read is removed. One that it did read is passed on or
        refused.
        """

        def reads(version: Rules) -> bool:
            if layer.class_name == "GroupNormalization":
                return version.groups_read
            inner = (each.class_name for each in layer.walk())
            return any(kind in mask_rules.READS_ONE or kind == "Softmax" for kind in inner)

        if call.kwargs.get("mask") is not None and reads(self.writer) == reads(self.reader):
            return
        wanted = first.writer if reads(self.writer) else None
        if wanted and not (first.agree and self.writer.is_keras2 == self.reader.is_keras2):
            if layer.class_name != "TimeDistributed" or not self.writer.is_keras2:
                self.begin_change(layer, wanted)
                raise UnsupportedError(f"its {layer.class_name} {layer.name!r} is given a mask")
            self.pass_as_argument(layer, call, "mask", wanted)
        elif not wanted and (reads(self.reader) or self.reader.rejects_a_mask(layer)):
            self.remove_readers_masks(layer, call)
            call.kwargs.pop("mask", None)

    def follow_nested(self, layer: Component, number: int, inputs: list[Masks]) -> list[Masks]:
        """Trace a nested model with the masks of this call. Returns its outputs' masks, as the
        outer model sees them.

        It is traced once for each pattern of masked and unmasked inputs, and can be mended for only
        one.
        """
        call = layer.calls[number]
        if self.reader.is_javascript:  # It runs a nested model's layers by other rules.
            self.begin_change(layer)
        values = list(find_all(Value, call.args))
        self.migration.rewriter.enter(layer, values)
        given = call.kwargs.get("mask")
        for place, argument in enumerate(given if isinstance(given, list) else [given]):
            if mask := given_as(argument):
                inputs[place] = Masks(mask, mask)

        def inside(place: int, masks: Masks) -> Masks:
            mask = masks.writer and Mask("input", (place,))
            return Masks(mask, mask if masks.agree else masks.reader and unknown(f"input {place}"))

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
            unsure = masks.reader and unknown(f"{layer.name!r} may pass another mask on")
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

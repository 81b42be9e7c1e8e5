"""Drawn inputs for a traced graph, and what the graph makes of them.

The first sample settles which of several readings of a recorded layer is the true one. In the end
it tests the whole result, together with further samples at the edges: one alone in its batch and
with sizes of 1, one with large sizes, and small values and large ones. No sample decides what a
size is.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...base.errors import KerasFileError
from ...model.trace import Port, Trace, TracedOp, upstream, without_identities
from .closeness import relative_error
from .drawing import Drawer, shapes_for

# An epsilon shows on small values, and a clip or a saturation on large ones.
_SCALES = (1 / 32, 32)
_LARGEST_SEQUENCE, _LARGEST_SIDE = 1025, 161
# The sizes to try for free axes, by how many of them one input has beside its batch axis.
_SEQUENCE_LENGTHS = (13, 10, 40, 131, 1024, 1501, 16_384, 20_000, 7, 4, 3, 2, 1)
_IMAGE_SIDES = (16, 27, 32, 64, 96, 128, 224, 256, 512, 8, 4)
# Free sizes are not raised past this. Three free axes of 512 would take gigabytes.
_MOST_FREE_PLACES = 1 << 21
_LARGEST_THRESHOLD = 4097
_MOST_SEQUENCES = 4  # Each subset of that many inputs is tried with another length.


@dataclass(frozen=True, eq=False)
class Sample:
    """Inputs for a graph, with the `values` that the graph's tensors have for them.

    With `has_extreme_sizes`, Keras may reject the inputs, for example as too small for a window.
    """

    inputs: list[np.ndarray]
    values: dict[Port, np.ndarray]
    has_extreme_sizes: bool = False


def _sizes_in_reshapes(ops: list[TracedOp]) -> list[int]:
    """The fixed sizes that the graph reshapes to.

    An exporter may declare a length free, and yet write the example's length into a Reshape. The
    graph then takes only that length.
    """
    sizes: set[int] = set()
    for reshape in (op for op in ops if op.type == "Reshape" and len(op.inputs) > 1):
        target = reshape.inputs[1].op
        parts = [port.op for port in target.inputs] if "Concat" in target.type else [target]
        for part in parts:
            source = part.inputs[0].op if part.type == "Unsqueeze" else part
            if source.constant and "int" in source.dtypes[0]:
                sizes.update(np.ravel(source.constant()).tolist())
    return sorted(size for size in sizes if size > 1)


def _thresholds(ops: list[TracedOp], kind: str) -> list[Any]:
    """The numbers that something is compared with, as the 128 of `if length <= 128`.

    `kind` is "i" for whole numbers, and "f" for floats.
    """
    comparisons = (op for op in ops if op.type.startswith(("Less", "Greater")))
    operands = (without_identities(port).op for op in comparisons for port in op.inputs)
    constants = (np.asarray(op.constant()) for op in operands if op.constant)
    numbers = {each.item() for each in constants if each.size == 1 and each.dtype.kind == kind}
    return sorted(number for number in numbers if 1 < number < _LARGEST_THRESHOLD)


def _padded(x: np.ndarray, value: float) -> np.ndarray:
    """A sequence with `value` in the second half of its steps. Any other input stays as it is."""
    padded = x.copy()
    if x.ndim > 2:
        padded[:, (x.shape[1] + 1) // 2 :] = value
    return padded


def _is_telling(outputs: list[np.ndarray]) -> bool:
    """Whether outputs are fit for a comparison: none is empty, and none has NaN or infinity."""
    return all(y.size and (y.dtype.kind != "f" or np.isfinite(y).all()) for y in outputs)


class Samples:
    """The samples for one trace. Making it draws the first, and raises if the graph takes none.

    Attributes:
        first: The plain sample. Like every other, it has the outputs and each quantized tensor.
        takes_one_sample: Whether the graph fails on a larger batch, though its file declares any.
    """

    def __init__(self, trace: Trace) -> None:
        self._run, ops = trace.runner(has_fixed_draws=True), upstream(trace.output_ports)
        self._outputs, self._is_rounded = trace.output_ports, trace.is_rounded
        # By how much the graph shrinks an image, at most.
        strides = (max(op.attributes.get("strides") or [1]) for op in ops)
        self._total_stride = math.prod(strides)
        # A branch may be there for the smallest inputs, so the result must take those too.
        self.has_branches = any(op.type.removeprefix("Stateless") in ("If", "Case") for op in ops)
        self._size_thresholds = _thresholds(ops, "i") if self.has_branches else []
        self._value_thresholds = _thresholds(ops, "f") if self.has_branches else []
        self._reshaped_sizes = _sizes_in_reshapes(ops)
        self._problem = "it gives NaN, infinity or an empty output."
        self._ports_to_keep = {*self._outputs, *trace.levels}
        self._drawers = [
            Drawer(source, ops, trace.levels.get(Port(source))) for source in trace.input_ops
        ]
        self._example, self.takes_one_sample = list(trace.example), False
        self.first, self._first_size = self._draw_the_first()
        self._for_layers = self.first

    def _attempts(self, size: int, batch: int) -> Iterator[list[np.ndarray]]:
        """Yields inputs to try for these sizes. Those that would show the most come first."""
        tried = []
        for are_apart in True, False:
            shapes = shapes_for(self._drawers, batch, size, are_apart)
            pairs = list(zip(self._drawers, shapes))
            most_places = max((drawer.free_places(shape) for drawer, shape in pairs), default=0)
            if shapes in tried or most_places > _MOST_FREE_PLACES:
                continue
            tried.append(shapes)
            for is_tame in False, True:
                random = np.random.default_rng(seed=batch)
                inputs = [drawer.draw(random, shape, is_tame) for drawer, shape in pairs]
                for number, example in enumerate(self._example):
                    if example.dtype == bool and example.mean() < 0.5:  # True marks its padding.
                        inputs[number] = ~inputs[number]
                yield inputs
                # Keras's masks are True for real steps, and PyTorch's `key_padding_mask` is True
                # for padding. If the graph fails on one reading of a mask, try the other.
                if any(x.dtype == bool for x in inputs):
                    yield [~x if x.dtype == bool else x for x in inputs]

    @property
    def _has_free_batch(self) -> bool:
        return any(drawer.has_free_batch for drawer in self._drawers)

    @property
    def _most_free_axes(self) -> int:
        """The most free axes that one input has beside its batch axis: 2 for an image."""
        return max((drawer.shape[1:].count(None) for drawer in self._drawers), default=0)

    @property
    def _usual_sizes(self) -> tuple[int, ...]:
        """The sizes to try for the free axes other than the batch."""
        if self._most_free_axes == 0:
            return (1,)
        return _SEQUENCE_LENGTHS if self._most_free_axes == 1 else _IMAGE_SIDES

    def _draw_the_first(self) -> tuple[Sample, int]:
        """The first sample that the graph works on, and the usual size that it has, or else 0.

        It sets `takes_one_sample` if only a batch of one works.
        """
        for size in self._usual_sizes:
            if self._example and size > _LARGEST_SEQUENCE:  # Attention would take gigabytes.
                continue
            if sample := self._first_that_works(self._attempts(size, batch=2)):
                return sample, size
        if self._example and (sample := self._first_that_works([self._example])):
            return sample, 0
        for size in self._usual_sizes if self._has_free_batch else ():
            if sample := self._first_that_works(self._attempts(size, batch=1)):
                self.takes_one_sample = True
                return sample, size
        if sample := self._waveform(16_384):
            return sample, 0
        for size in self._reshaped_sizes if self._most_free_axes == 1 else ():
            if sample := self._first_that_works(self._attempts(size, batch=2)):
                return sample, size
        raise KerasFileError(
            f"its graph does not work on drawn inputs, so nothing could be checked: {self._problem}"
        )

    def _waveform(self, length: int) -> Sample | None:
        """A sample of this length for a float input whose only axis is free. None without one.

        That axis of an audio model's input is no batch, and needs a frame's worth of values.
        """
        if not any(drawer.shape == (None,) and drawer.is_measurement for drawer in self._drawers):
            return None
        return self._of_size([1], batch=length)  # `batch` sets the first axis, whatever it means.

    def _first_that_works(
        self, attempts: Iterable[list[np.ndarray]], has_extreme_sizes: bool = False
    ) -> Sample | None:
        """The sample for the first inputs on which the graph runs and gives telling outputs."""
        for inputs in attempts:
            try:
                result = self._run(inputs, self._ports_to_keep)
            except KerasFileError as error:
                self._problem = error.reason
                continue
            if _is_telling([result[port] for port in self._outputs]):
                return Sample(inputs, result, has_extreme_sizes)
        return None

    def _with_measurements_changed(
        self, sample: Sample, change: Callable[[np.ndarray], Any]
    ) -> list[np.ndarray]:
        """The sample's inputs, with those changed that are measurements and no ids."""
        return [
            np.asarray(change(x), x.dtype) if drawer.is_measurement else x
            for drawer, x in zip(self._drawers, sample.inputs)
        ]

    def _with_whole_numbers(self, lowest: int) -> list[np.ndarray]:
        """The first sample's inputs, with numbers from `lowest` to 30,000 in each divided one.

        Libraries round a negative quotient in different ways, and Keras has only 32 bits.
        """
        random = np.random.default_rng(0)
        return [
            random.integers(lowest, 30_000, x.shape).astype(x.dtype) if drawer.is_divided else x
            for drawer, x in zip(self._drawers, self.first.inputs)
        ]

    def _of_size(self, sizes: Iterable[int], batch: int, is_extreme: bool = False) -> Sample | None:
        """A sample for the first of `sizes` that the graph takes for its free axes, or None."""
        attempts = (inputs for size in sizes for inputs in self._attempts(size, batch))
        return self._first_that_works(attempts, is_extreme)

    def _with_length(self, numbers: Collection[int], length: int) -> Sample | None:
        """The first sample, with these of its inputs cut or repeated to this length."""
        inputs = list(self.first.inputs)
        for number in numbers:
            axis = self._drawers[number].shape.index(None, 1)
            inputs[number] = inputs[number].take(np.arange(length) % self._first_size, axis)
        return self._first_that_works([inputs])

    def _takes_another_length(self, numbers: Collection[int]) -> bool:
        """Whether the graph works if just these inputs get another length than in `first`."""
        length = self._first_size
        others = length + 1, 2 * length, length // 2, length - 1
        return any(self._with_length(numbers, other) for other in others)

    @property
    def _sequences(self) -> list[int]:
        """The indices of the inputs whose length may vary, such as one of shape (None, None, 8)."""
        return [number for number, drawer in enumerate(self._drawers) if None in drawer.shape[1:]]

    @functools.cached_property
    def only_lengths(self) -> dict[int, int]:
        """{the number of an input: the one length that it may have, though its file declares any}

        Usually it is empty. Inputs such as ids and their mask must change their length together.
        """
        length = self._first_size
        if self._most_free_axes != 1 or length not in self._reshaped_sizes:
            return {}
        sequences = self._sequences
        lengths = {
            self.first.inputs[n].shape[self._drawers[n].shape.index(None, 1)] for n in sequences
        }
        if lengths != {length} or len(sequences) > _MOST_SEQUENCES:
            return {}
        fixed = set(sequences)
        for count in range(len(sequences), 0, -1):
            for numbers in itertools.combinations(sequences, count):
                if fixed.intersection(numbers) and self._takes_another_length(numbers):
                    fixed -= set(numbers)
        return dict.fromkeys(sorted(fixed), length)

    def empty_sequence(self) -> Sample | None:
        """A sample without steps, if the graph has a branch and gives a real answer for it.

        A free size counts as at least 1, so a branch on `length > 0` is taken for always true.
        """
        if not self.has_branches or self._most_free_axes != 1:
            return None
        return self._of_size([0], batch=1)

    @functools.cached_property
    def with_other_batches(self) -> Sample | None:
        """A sample whose inputs differ in their first axis, as queries and candidates may."""
        numbers = [number for number, drawer in enumerate(self._drawers) if drawer.has_free_batch]
        batch_names = [self._drawers[number].size_names[0] for number in numbers]
        # The first of those inputs keeps its batch. Each of the others is tried with a larger one.
        for number, name in zip(numbers[1:], batch_names[1:]):
            if name and batch_names.count(name) > 1:  # The file says that they are equal.
                continue
            inputs = list(self.first.inputs)
            inputs[number] = np.concatenate([inputs[number], inputs[number][:1]])  # One more row.
            if sample := self._first_that_works([inputs]):
                return sample
        return None

    def _with_other_sizes(self) -> list[Sample | None]:
        """A sample with the smallest sizes that work, and one with large sizes."""
        if self.only_lengths:
            one_sample = self._of_size([self._first_size], batch=1)
            free = [number for number in self._sequences if number not in self.only_lengths]
            return [one_sample, self._with_length(free, 1), self._with_length(free, 41)]
        if not self._most_free_axes:  # At most the batch can change.
            if not self._has_free_batch:
                return []
            # If a batch of one fails, that axis may be a waveform's, so try another length.
            return [self._of_size([1], batch=1) or self._waveform(20_001)]
        other_sizes = [size for size in self._usual_sizes if size != self._first_size]
        small = self._of_size([1], batch=1, is_extreme=not self.has_branches)
        if small is None:
            small = self._of_size(other_sizes, batch=1)
        largest_size = _LARGEST_SEQUENCE if self._most_free_axes == 1 else _LARGEST_SIDE
        # At least 41, and enough to leave several pixels after all the strides, with a remainder.
        large_size = min(largest_size, max(41, 3 * self._total_stride + 1))
        large = self._of_size([large_size, *other_sizes], batch=1 if self.takes_one_sample else 3)
        # A branch may also be there for the inputs beyond some length.
        beyond = [size + 1 for size in self._size_thresholds[-1:] if size >= large_size]
        return [small, large, self._of_size(beyond, batch=1)]

    @functools.cached_property
    def all(self) -> list[Sample]:
        """The first sample, and those that are built to find differences. The graph takes each."""
        candidates = [self.first, *self._with_other_sizes(), self.with_other_batches]
        if any(drawer.is_measurement for drawer in self._drawers) and not self._is_rounded:
            # Four times a threshold takes some values well past it, as for `if max(x) > 100`.
            for scale in (*_SCALES, *(4 * number for number in self._value_thresholds[-1:])):
                scaled = self._with_measurements_changed(
                    self.first, functools.partial(np.multiply, scale)
                )
                candidates.append(self._first_that_works([scaled]))
        if any(drawer.is_divided for drawer in self._drawers):
            # Try negative numbers too. If the graph fails on those, start from 0.
            candidates.append(self._first_that_works(map(self._with_whole_numbers, (-30_000, 0))))
        # Only the user's example can have numbers that need more than Keras's 32 bits.
        if self._example and any(self.computes_with_64_bits):
            candidates.append(self._first_that_works([self._example]))
        return [sample for sample in candidates if sample]

    def add_those_for(self, model: Any) -> None:
        """Add samples to `all` on which a Keras model of the user's own may differ from the graph.

        It may mask steps that the graph does not, or read all of a sequence that the graph cuts.
        """
        values = {
            each.mask_value for each in model._flatten_layers() if hasattr(each, "mask_value")
        }
        more = []
        for value in sorted(values):
            padded = functools.partial(_padded, value=value)
            more.append(
                self._first_that_works([self._with_measurements_changed(self.first, padded)])
            )
        if self._most_free_axes == 1 and not self.only_lengths:
            more.append(self._of_size([_LARGEST_SEQUENCE], batch=1, is_extreme=True))
        self.all += filter(None, more)

    def draw_all(self) -> None:
        """Run the graph on every sample now, and not when `all` is first read."""
        _ = self.all

    @property
    def computes_with_64_bits(self) -> list[bool]:
        """For each input, whether the graph does arithmetic on its 64-bit whole numbers."""
        has_ids = any(drawer.id_count for drawer in self._drawers)  # Others are then their masks.
        return [
            drawer.dtype.endswith("int64")
            and (drawer.is_divided or (drawer.is_cast and not has_ids))
            for drawer in self._drawers
        ]

    def rounding_in(self, sample: Sample, port: Port) -> float:
        """How far the graph's own output moves when its inputs move by a few of their last bits.

        A network can amplify rounding so much that no two implementations agree on a sample.
        """
        random = np.random.default_rng(0)
        spread = 3e-7  # The last bit of a float32 is about 1e-7 of its value.
        nudged = self._with_measurements_changed(
            sample, lambda x: x * random.normal(1, spread, x.shape)
        )
        return relative_error(self._run(nudged, [port])[port], sample.values[port])

    def learn_from(self, sample: Sample) -> bool:
        """Let single layers be tried on a sample on which the whole model went wrong.

        Returns whether they have a new sample now. One with other sizes than the first is not
        taken, as it may hide a mask.
        """
        is_alike = [x.shape for x in sample.inputs] == [x.shape for x in self.first.inputs]
        if not is_alike or sample is self._for_layers:
            return False
        self._for_layers = sample
        return True

    def fetch(
        self, ports: Collection[Port], sample: Sample | None = None
    ) -> dict[Port, np.ndarray]:
        """The values of any tensors, by default for the sample that single layers are tried on."""
        return self._run((sample or self._for_layers).inputs, ports) if ports else {}

"""Drawn inputs for a traced graph, and what the graph makes of them.

The first settles which of several readings of a recorded layer is the true one. In the end it tests
the whole result, together with further samples at the edges: one alone in its batch and with sizes
of 1, one with large sizes, and small values and large ones. No sample decides what a size is.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...base import limits
from ...base.errors import KerasFileError
from ...model.trace import Levels, Port, Table, Trace, TracedOp, upstream
from .closeness import relative_error

# An epsilon shows on small values, and a clip or a saturation on large ones.
_SCALES = (1 / 32, 32)
_LARGEST_SEQUENCE, _LARGEST_SIDE = 1025, 161
# The sizes to try for free axes, by how many of them one input has beside its batch axis.
_SEQUENCE_LENGTHS = (13, 10, 40, 131, 1024, 1501, 16_384, 20_000, 7, 4, 3, 2, 1)
_IMAGE_SIDES = (16, 27, 32, 64, 96, 128, 224, 256, 512, 8, 4)
# Free sizes are not raised past this. Three free axes of 512 would take gigabytes.
_MOST_FREE_PLACES = 1 << 21
_GATHERS = ("ResourceGather", "GatherV2", "Gather")
_DIVISIONS = ("Div", "Mod", "FloorDiv", "FloorMod", "TruncateDiv")
_KEEP_WHOLE_NUMBERS = (
    "Identity",
    "Add",
    "AddV2",
    "Sub",
    "Mul",
    "Abs",
    "Reshape",
    "Slice",
    "Gather",
)
# What comes out of these is no longer the number that went in.
_KEEP_IDS_SMALL = (
    *("Conv2D", "MatMul", "Einsum", "BatchMatMulV2", "LookupTableFindV2", *_GATHERS),
    *("Conv", "Gemm", "LSTM", "GRU", "RNN", "CumSum", "ArgMax", "TopK"),
)


@dataclass(frozen=True, eq=False)
class Sample:
    """`has_extreme_sizes` says that Keras may reject it, as too small for a window, for one."""

    inputs: list[np.ndarray]
    values: dict[Port, np.ndarray]
    has_extreme_sizes: bool = False


def _readers(source: TracedOp, ops: list[TracedOp]) -> Iterator[tuple[TracedOp, int]]:
    """(operation, the number of its input) wherever an input's values are used as they came."""
    reached = {source}
    for op in ops:
        for number, port in enumerate(op.inputs):
            if port.op in reached and op.type != "Shape":
                yield op, number
                if op.type not in _KEEP_IDS_SMALL:
                    reached.add(op)


def _is_divided(source: TracedOp, ops: list[TracedOp]) -> bool:
    """Whether the whole numbers of an input meet a division, as in a hash. A mask never does."""
    reached = {source}
    for op in ops:
        if any(port.op in reached for port in op.inputs):
            if op.type in _DIVISIONS:
                return True
            if op.type in _KEEP_WHOLE_NUMBERS:
                reached.add(op)
    return False


def _rows_of(gather: TracedOp) -> int | None:
    table = gather.inputs[0]
    shape = table.op.weight.tensor.shape if table.op.weight else table.shape
    return shape[gather.attributes.get("axis", 0)] if shape else None


class _Drawer:
    """Draws one input: ids if it indexes a table, words if it is looked up, and else numbers."""

    def __init__(self, source: TracedOp, ops: list[TracedOp], levels: Levels | None) -> None:
        self.dtype, self.levels = source.dtypes[0], levels
        if source.shapes[:1] in ([], [None]):
            raise KerasFileError(f"it does not say how many axes its input {source.name!r} has.")
        self.shape = source.shapes[0] or ()
        limits.check_tensor(self.shape)
        self.size_names = source.size_names or [None] * len(self.shape)
        readers = list(_readers(source, ops))
        bounds = [_rows_of(op) for op, place in readers if op.type in _GATHERS and place == 1]
        depths = (op.inputs[1].op.constant for op, _ in readers if op.type == "OneHot")
        bounds += [int(depth()) for depth in depths if depth]
        self.id_count = min(filter(None, bounds), default=None)
        tables = (op.inputs[0].op.attributes.get("table") for op, _ in readers if op.inputs)
        self.known = [key for t in tables if isinstance(t, Table) for key in t.keys.tolist()]
        self.is_split = any(op.type == "StringSplitV2" for op, _ in readers)
        self.is_divided = "int" in self.dtype and _is_divided(source, ops)
        self.is_cast = any(op.type == "Cast" and "float" in op.dtypes[0] for op, _ in readers)
        self.may_be_masked = any(op.type in ("NotEqual", "Equal") for op, _ in readers)

    @property
    def is_measurement(self) -> bool:
        return "float" in self.dtype and not (self.id_count or self.known or self.levels)

    def free_places(self, shape: list[int]) -> int:
        return math.prod(size for size, fixed in zip(shape, self.shape) if fixed is None)

    def _pad(self, values: np.ndarray, padding: object) -> None:
        if values.ndim < 2 or values.shape[1] < 2:
            return
        length = values.shape[1]
        values[-1, -max(1, length // 3) :] = padding
        # A layer that goes backwards meets that padding first, where its state is still zero.
        # So another sample has padding in front, and a gap.
        if self.may_be_masked and length > 2:
            values[0, [0, length // 2] if length > 3 else 1] = padding

    def _texts(self, random: np.random.Generator, shape: list[int], is_tame: bool) -> np.ndarray:
        """Words of the vocabulary and others. Without one, many, so that hashes of them vary."""
        other_count = (0 if is_tame else 1 + len(self.known) // 8) if self.known else 200
        words = np.array([*self.known, *(b"qzxv%d" % n for n in range(other_count))], object)
        texts = random.choice(words, [*shape, 5 if self.is_split else 1])
        joined = [b" ".join(text) for text in texts.reshape(-1, texts.shape[-1])]
        if self.is_split and joined[1:]:  # A short text gets padding, however long the rest is.
            joined[-1] = joined[-1].split(b" ")[0] or b"qzxv"
        values = np.array(joined, object).reshape(shape)
        if self.may_be_masked and not self.is_split and not is_tame:
            self._pad(values, b"")
        return values

    def draw(self, random: np.random.Generator, shape: list[int], is_tame: bool) -> np.ndarray:
        """Tame values are for a graph that fails on others: positive, known, and not padded."""
        if self.dtype == "string":
            return self._texts(random, shape, is_tame)
        if self.known and isinstance(self.known[0], int):
            values = random.choice(self.known, shape)
        elif self.id_count:
            values = random.integers(min(1, self.id_count - 1), self.id_count, shape)
        elif self.levels:
            count = round((self.levels.highest - self.levels.lowest) / self.levels.step)
            values = self.levels.lowest + self.levels.step * np.round(
                count * random.beta(4, 4, shape)
            )
        elif self.dtype == "uint8":
            values = random.integers(0, 256, shape)
        elif "float" not in self.dtype:  # Whole numbers that index nothing are most often a mask.
            values = np.ones(shape) if len(shape) > 1 else random.integers(1, 3, shape)
        else:
            values = random.uniform(0.1, 0.9, shape) if is_tame else random.normal(size=shape)
        is_padded = self.may_be_masked or self.id_count or "float" not in self.dtype
        values = np.asarray(values)
        if is_padded and not is_tame:
            self._pad(values, 0)
        return values.astype(self.dtype)


def _shapes(drawers: list[_Drawer], batch: int, size: int, are_apart: bool) -> list[list[int]]:
    """If `are_apart`, a height and a width differ, and so do the lengths of two inputs."""
    step = size // 2 if are_apart else 0
    shapes: list[list[int]] = []
    named: dict[str, int] = {}
    for number, drawer in enumerate(drawers):
        sizes = itertools.count(size + number % 2 * step, step)
        shapes.append([])
        for axis, (fixed, name) in enumerate(zip(drawer.shape, drawer.size_names)):
            chosen = fixed or (next(sizes) if axis else batch)
            shapes[-1].append(named.setdefault(name, chosen) if name else chosen)
    return shapes


def _is_telling(outputs: list[np.ndarray]) -> bool:
    return all(y.size and (y.dtype.kind != "f" or np.isfinite(y).all()) for y in outputs)


class Samples:
    """
    Attributes:
        first: The plain sample. Like every other, it has the outputs and each quantized tensor.
        takes_one_sample: Whether the graph fails on a larger batch, though its file declares any.
    """

    def __init__(self, trace: Trace) -> None:
        self._run, ops = trace.runner(has_fixed_draws=True), upstream(trace.output_ports)
        self._outputs, self._is_rounded = trace.output_ports, trace.is_rounded
        strides = (max(op.attributes.get("strides") or [1]) for op in ops)
        self._total_stride = math.prod(strides)
        # A branch may be there for the smallest inputs, so the result must take those too.
        self._has_branches = any(op.type.removeprefix("Stateless") in ("If", "Case") for op in ops)
        self._problem = "it gives NaN, infinity or an empty output."
        self._values = {*self._outputs, *trace.levels}
        self._drawers = [
            _Drawer(source, ops, trace.levels.get(Port(source))) for source in trace.input_ops
        ]
        self._example, self.takes_one_sample = list(trace.example), False
        self.first, self._first_size = self._draw_the_first()
        self._for_layers = self.first

    def _attempts(self, size: int, batch: int) -> Iterator[list[np.ndarray]]:
        tried = []
        for are_apart in True, False:
            shapes = _shapes(self._drawers, batch, size, are_apart)
            places = (drawer.free_places(shape) for drawer, shape in zip(self._drawers, shapes))
            if shapes in tried or max(places, default=0) > _MOST_FREE_PLACES:
                continue
            tried.append(shapes)
            for is_tame in False, True:
                random = np.random.default_rng(batch)
                yield [d.draw(random, s, is_tame) for d, s in zip(self._drawers, shapes)]

    @property
    def _has_free_batch(self) -> bool:
        return any(drawer.shape[:1] == (None,) for drawer in self._drawers)

    @property
    def _most_free_axes(self) -> int:
        return max((drawer.shape[1:].count(None) for drawer in self._drawers), default=0)

    @property
    def _usual_sizes(self) -> tuple[int, ...]:
        return [(1,), _SEQUENCE_LENGTHS, _IMAGE_SIDES][min(self._most_free_axes, 2)]

    def _draw_the_first(self) -> tuple[Sample, int]:
        for size in self._usual_sizes:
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
        raise KerasFileError(
            f"its graph does not work on drawn inputs, so nothing could be checked: {self._problem}"
        )

    def _waveform(self, length: int) -> Sample | None:
        """The only axis of an audio model's input is no batch, and needs a frame's worth."""
        if not any(drawer.shape == (None,) and drawer.is_measurement for drawer in self._drawers):
            return None
        return self._of_size([1], batch=length)

    def _first_that_works(
        self, attempts: Iterable[list[np.ndarray]], has_extreme_sizes: bool = False
    ) -> Sample | None:
        for inputs in attempts:
            try:
                result = self._run(inputs, self._values)
            except KerasFileError as error:
                self._problem = error.reason
                continue
            if _is_telling([result[port] for port in self._outputs]):
                return Sample(inputs, result, has_extreme_sizes)
        return None

    def _with_numbers(
        self, sample: Sample, change: Callable[[np.ndarray], Any]
    ) -> list[np.ndarray]:
        """The sample's inputs, with those changed that are measurements and no ids."""
        return [
            np.asarray(change(x), x.dtype) if drawer.is_measurement else x
            for drawer, x in zip(self._drawers, sample.inputs)
        ]

    def _with_whole_numbers(self, lowest: int) -> list[np.ndarray]:
        """Libraries round a negative quotient in different ways, and Keras has only 32 bits."""
        random = np.random.default_rng(0)
        return [
            random.integers(lowest, 30_000, x.shape).astype(x.dtype) if drawer.is_divided else x
            for drawer, x in zip(self._drawers, self.first.inputs)
        ]

    def _of_size(self, sizes: Iterable[int], batch: int, is_extreme: bool = False) -> Sample | None:
        attempts = (inputs for size in sizes for inputs in self._attempts(size, batch))
        return self._first_that_works(attempts, is_extreme)

    @functools.cached_property
    def with_other_batches(self) -> Sample | None:
        """A sample whose inputs differ in their first axis, as queries and candidates may."""
        free = [n for n, drawer in enumerate(self._drawers) if drawer.shape[:1] == (None,)]
        names = [self._drawers[number].size_names[0] for number in free]
        for odd_one, name in zip(free[1:], names[1:]):
            if name and names.count(name) > 1:  # The file says that they are equal.
                continue
            inputs = list(self.first.inputs)
            inputs[odd_one] = np.concatenate([inputs[odd_one], inputs[odd_one][:1]])
            if sample := self._first_that_works([inputs]):
                return sample
        return None

    def _with_other_sizes(self) -> list[Sample | None]:
        if not self._most_free_axes:
            return (
                [self._of_size([1], batch=1) or self._waveform(20_001)]
                if self._has_free_batch
                else []
            )
        others = [size for size in self._usual_sizes if size != self._first_size]
        largest = _LARGEST_SEQUENCE if self._most_free_axes == 1 else _LARGEST_SIDE
        large = min(largest, max(41, 3 * self._total_stride + 1))
        return [
            self._of_size([1], batch=1, is_extreme=not self._has_branches)
            or self._of_size(others, batch=1),
            self._of_size([large, *others], batch=1 if self.takes_one_sample else 3),
        ]

    @functools.cached_property
    def all(self) -> list[Sample]:
        """The first, and those that are built to find differences. The graph works on each."""
        found = [self.first, *self._with_other_sizes(), self.with_other_batches]
        if any(drawer.is_measurement for drawer in self._drawers) and not self._is_rounded:
            for scale in _SCALES:
                scaled = self._with_numbers(self.first, functools.partial(np.multiply, scale))
                found.append(self._first_that_works([scaled]))
        if any(drawer.is_divided for drawer in self._drawers):
            found.append(self._first_that_works(map(self._with_whole_numbers, (-30_000, 0))))
        if self._example and any(self.computes_with_64_bits):
            found.append(self._first_that_works([self._example]))
        return [sample for sample in found if sample]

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
        nudged = self._with_numbers(sample, lambda x: x * random.normal(1, 3e-7, x.shape))
        return relative_error(self._run(nudged, [port])[port], sample.values[port])

    def learn_from(self, sample: Sample) -> bool:
        """Let single layers be tried on a sample on which the whole model went wrong.

        Returns whether that is news. Other sizes are not taken, as they may hide a mask.
        """
        is_alike = [x.shape for x in sample.inputs] == [x.shape for x in self.first.inputs]
        if not is_alike or sample is self._for_layers:
            return False
        self._for_layers = sample
        return True

    def fetch(
        self, ports: Collection[Port], sample: Sample | None = None
    ) -> dict[Port, np.ndarray]:
        """Any other tensors. By default they are for the sample that single layers are tried on."""
        return self._run((sample or self._for_layers).inputs, ports) if ports else {}

"""Drawing a graph's input. What reads it shows whether it holds ids, words or numbers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...base import limits
from ...base.errors import KerasFileError
from ...model.trace import Levels, Table, TracedOp, with_inner_ops, without_identities

_NONSENSE_WORD = b"qzxv"  # No vocabulary is likely to have it.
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
_USE_UP_THEIR_INPUT = (
    *("Conv2D", "MatMul", "Einsum", "BatchMatMulV2", "LookupTableFindV2", *_GATHERS),
    *("Conv", "Gemm", "LSTM", "GRU", "RNN", "CumSum", "ArgMax", "TopK"),
)


def _readers(source: TracedOp, ops: list[TracedOp]) -> Iterator[tuple[TracedOp, int]]:
    """Yields (operation, the number of its input) for each use of an input's values.

    The values are followed through the graph up to a lookup, a product with a kernel or the like.
    """
    reached = {source}
    for op in ops:
        for number, port in enumerate(op.inputs):
            if port.op in reached and op.type != "Shape":  # A Shape reads none of the values.
                yield op, number
                if op.type not in _USE_UP_THEIR_INPUT:
                    reached.add(op)


def _is_divided(source: TracedOp, ops: list[TracedOp]) -> bool:
    """Whether the whole numbers of an input meet a division, as in a hash. A mask never does."""
    reached = {source}
    for op in ops:
        if any(port.op in reached for port in op.inputs):
            if any(each.type in _DIVISIONS for each in with_inner_ops([op])):
                return True
            if op.type in _KEEP_WHOLE_NUMBERS:
                reached.add(op)
    return False


def _entry_count(gather: TracedOp) -> int | None:
    """How many entries a gather can choose from, if that is known."""
    table = gather.inputs[0]
    shape = table.op.weight.tensor.shape if table.op.weight else table.shape
    return shape[gather.attributes.get("axis", 0)] if shape else None


def _id_count(readers: list[tuple[TracedOp, int]]) -> int | None:
    """How many different ids an input may have, as 1,000 if it indexes a table of 1,000 rows.

    Of several tables or one-hots that read it, the smallest counts. None if there is none.
    """
    # A gather takes (table, indices), and a OneHot takes (indices, depth, ...).
    counts = [_entry_count(op) for op, place in readers if op.type in _GATHERS and place == 1]
    for op, _ in readers:
        if op.type == "OneHot" and (read_depth := op.inputs[1].op.constant):
            counts.append(int(np.ravel(read_depth())[0]))
    return min(filter(None, counts), default=None)


def _vocabulary(readers: list[tuple[TracedOp, int]]) -> list[Any]:
    """The keys of every lookup table that one of the readers uses."""
    keys = []
    for op, _ in readers:
        # A lookup takes its table as its first input.
        table = op.inputs[0].op.attributes.get("table")
        if isinstance(table, Table):
            keys += table.keys.tolist()
    return keys


def _compared_numbers(source: TracedOp, ops: list[TracedOp]) -> Iterator[Any]:
    """Yields each number that the graph tests the input for, as the -1 of `x != -1`."""
    for op in (op for op in ops if op.type in ("NotEqual", "Equal")):
        operands = [without_identities(port).op for port in op.inputs]
        for other in operands if source in operands else ():
            if other.constant and np.size(other.constant()) == 1:
                yield other.constant().item()


class Drawer:
    """Draws one input: ids if it indexes a table, words if it is looked up, and else numbers."""

    def __init__(self, source: TracedOp, ops: list[TracedOp], levels: Levels | None) -> None:
        self.dtype, self.levels = source.dtypes[0], levels
        if source.shapes[:1] in ([], [None]):  # It has no shape, or one of unknown rank.
            raise KerasFileError(f"it does not say how many axes its input {source.name!r} has.")
        self.shape = source.shapes[0] or ()
        limits.check_tensor(self.shape)
        self.size_names = source.size_names or [None] * len(self.shape)
        readers = list(_readers(source, ops))
        self.id_count = _id_count(readers)
        self.vocabulary = _vocabulary(readers)
        self.is_split = any(op.type == "StringSplitV2" for op, _ in readers)
        self.is_divided = "int" in self.dtype and _is_divided(source, ops)
        self.is_cast = any(op.type == "Cast" and "float" in op.dtypes[0] for op, _ in readers)
        # A mask is made by a comparison, such as `ids != 0`.
        self.may_be_masked = any(op.type in ("NotEqual", "Equal") for op, _ in readers)
        self.padding = next(filter(self._may_be_padding, _compared_numbers(source, ops)), 0)

    def _may_be_padding(self, number: Any) -> bool:
        if self.id_count:
            return number in range(self.id_count)
        return self.is_measurement and math.isfinite(number)

    @property
    def is_measurement(self) -> bool:
        """Whether it takes any floats, which stand for no ids, words or quantized levels."""
        return "float" in self.dtype and not (self.id_count or self.vocabulary or self.levels)

    @property
    def has_free_batch(self) -> bool:
        return self.shape[:1] == (None,)

    def free_places(self, shape: list[int]) -> int:
        """The product of the sizes that this shape gives to the input's free axes."""
        return math.prod(size for size, fixed in zip(shape, self.shape) if fixed is None)

    def _pad(self, values: np.ndarray, padding: object) -> None:
        """Overwrites the last third of the last sequence with `padding`, in place."""
        if values.ndim < 2 or values.shape[1] < 2:  # It is not (batch, several steps, ...).
            return
        length = values.shape[1]
        values[-1, -max(1, length // 3) :] = padding
        # A layer that goes backwards meets that padding first, where its state is still zero.
        # So the first sequence gets padding in front, and a gap.
        if self.may_be_masked and length > 2:
            steps = [0, length // 2] if length > 3 else [1]  # Three steps only get the gap.
            values[0, steps] = padding

    def _words(self, is_tame: bool) -> np.ndarray:
        """The words to draw from: the vocabulary's, and some unknown ones."""
        if not self.vocabulary:
            unknown_count = 200  # Many, so that their hashes vary.
        elif is_tame:
            unknown_count = 0
        else:
            unknown_count = 1 + len(self.vocabulary) // 8
        unknown_words = [b"%s%d" % (_NONSENSE_WORD, number) for number in range(unknown_count)]
        return np.array([*self.vocabulary, *unknown_words], object)

    def _texts(self, random: np.random.Generator, shape: list[int], is_tame: bool) -> np.ndarray:
        """Draws a word for each element, or a text of five words if the graph splits them."""
        word_count = 5 if self.is_split else 1
        words = random.choice(self._words(is_tame), [*shape, word_count])
        texts = [b" ".join(row) for row in words.reshape(-1, word_count)]
        if self.is_split and len(texts) > 1:  # A short text gets padding, however long the rest is.
            first_word = texts[-1].split(b" ")[0]
            texts[-1] = first_word or _NONSENSE_WORD  # A vocabulary may have the empty word.
        values = np.array(texts, object).reshape(shape)
        if self.may_be_masked and not self.is_split and not is_tame:
            self._pad(values, b"")
        return values

    def _numbers(self, random: np.random.Generator, shape: list[int], is_tame: bool) -> np.ndarray:
        """Draws numbers of the kind that the graph expects: keys, ids, levels, pixels or any."""
        if self.vocabulary and isinstance(self.vocabulary[0], int):
            return random.choice(self.vocabulary, shape)
        if self.id_count:
            lowest_id = min(1, self.id_count - 1)  # 0 is for padding, unless it is the only id.
            return random.integers(lowest_id, self.id_count, shape)
        if self.levels:
            step_count = round((self.levels.highest - self.levels.lowest) / self.levels.step)
            steps = np.round(step_count * random.beta(4, 4, shape))  # A bell curve from 0 to 1.
            return self.levels.lowest + self.levels.step * steps
        if self.dtype == "uint8":
            return random.integers(0, 256, shape)
        if "float" not in self.dtype:  # Whole numbers that index nothing are most often a mask.
            return np.ones(shape) if len(shape) > 1 else random.integers(1, 3, shape)
        return random.uniform(0.1, 0.9, shape) if is_tame else random.normal(size=shape)

    def draw(self, random: np.random.Generator, shape: list[int], is_tame: bool) -> np.ndarray:
        """Draws the input in this shape.

        Tame values are for a graph that fails on others: positive, known, and not padded.
        """
        if self.dtype == "string":
            return self._texts(random, shape, is_tame)
        values = np.asarray(self._numbers(random, shape, is_tame))
        is_padded = self.may_be_masked or self.id_count or "float" not in self.dtype
        if is_padded and not is_tame:
            self._pad(values, self.padding)
        return values.astype(self.dtype)


def shapes_for(drawers: list[Drawer], batch: int, size: int, are_apart: bool) -> list[list[int]]:
    """A shape for each input, with `batch` for a free first axis and `size` for other free ones.

    If `are_apart`, some are larger than `size`, so that a height and a width differ, and so do the
    lengths of two inputs. Axes that the file gives one name always get one size.
    """
    step = size // 2 if are_apart else 0
    shapes = []
    size_by_name: dict[str, int] = {}
    for number, drawer in enumerate(drawers):
        # Apart, a size of 16 gives 16, 24, ... to the free axes, and in every other input 24, ...
        free_sizes = itertools.count(size + step if number % 2 else size, step)
        shape = []
        for axis, (fixed, name) in enumerate(zip(drawer.shape, drawer.size_names)):
            if fixed:
                chosen = fixed
            elif axis == 0:
                chosen = batch
            else:
                chosen = next(free_sizes)
            shape.append(size_by_name.setdefault(name, chosen) if name else chosen)
        shapes.append(shape)
    return shapes

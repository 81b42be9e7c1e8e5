"""Seeded inputs that suit a model, found by trying them on it.

The model is run to learn three things: which sizes it takes for its free axes, which of its
tables each input indexes, and how many samples fit into the space that `verify` allows itself.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..base.errors import KerasFileError
from . import input_values, run
from .input_values import Categories, table_size
from .keras_internals import import_keras
from .model_inputs import ModelInput, inputs_of

_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 8192
_MOST_BYTES = 256 << 20  # Of all the layers' outputs together, for all samples.
_MOST_COLUMNS = 256  # Each takes one run to find its table.
_LONGEST_TABLE_OF_POSITIONS = 512
# The sizes to try for free axes. An odd one shows changes in padding that an even one hides.
_SEQUENCE_LENGTHS = (32, 37, 128, 131, 1024, 16_384, 8, 4, 1)
_IMAGE_SIDES = (64, 75, 128, 224, 256, 512, 32, 8)
_VOLUME_SIDES = (16, 19, 32, 64, 8)


class Samples(NamedTuple):
    """
    Attributes:
        feeds: One for each size that the free axes get, in the structure that the model takes.
        notes: What they do not reach.
    """

    feeds: list[Any]
    notes: list[str]


class _Trial(NamedTuple):
    """One size for the free axes, at which the model runs."""

    free_size: int
    positive: bool
    bytes_per_sample: int
    has_nan: bool


class _Sampler:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.structure, self.inputs = inputs_of(model)
        self.fixed_batch = next((x.shape[0] for x in self.inputs if x.shape and x.shape[0]), None)
        self.has_free_axes = any(None in x.shape[1:] for x in self.inputs)
        self.categories: list[Categories | None] = []
        self.notes: list[str] = []
        for wanted in self.inputs:
            values = input_values.encoded_values(wanted)
            self.categories.append(_for_each_column(values, wanted) if values else None)
        self.tables = [
            [] if encoded else [reader for reader in wanted.readers if table_size(reader)]
            for wanted, encoded in zip(self.inputs, self.categories)
        ]
        for number, tables in enumerate(self.tables):
            if tables:
                self.categories[number] = Categories([range(min(map(_rows, tables)))])

    def shapes(self, count: int, free_size: int) -> list[tuple[int, ...]]:
        return [
            (self.fixed_batch or count, *(size or free_size for size in wanted.shape[1:]))
            for wanted in self.inputs
        ]

    def packed(self, arrays: list[np.ndarray]) -> Any:
        typed = [input_values.as_dtype(a, wanted.dtype) for a, wanted in zip(arrays, self.inputs)]
        return import_keras().tree.pack_sequence_as(self.structure, typed)

    def draw(self, count: int, free_size: int, positive: bool, seed: int = 0) -> list[np.ndarray]:
        random, arrays = np.random.default_rng(seed), []
        shapes = self.shapes(count, free_size)
        for wanted, categories, shape in zip(self.inputs, self.categories, shapes):
            if categories:
                values = categories.draw(random, shape)
            else:
                values = input_values.draw_numbers(random, wanted, shape, positive=positive)
            padding = input_values.padding_value(wanted, has_categories=bool(categories))
            if padding is not None and len(shape) > 1 and shape[1] > 1:
                values[-1, -max(1, shape[1] // 3) :] = padding
            arrays.append(values)
        return arrays

    def free_sizes(self) -> list[int]:
        if not self.has_free_axes:
            return [1]
        most_free = max(wanted.shape[1:].count(None) for wanted in self.inputs)
        if most_free > 1:
            return list(_IMAGE_SIDES if most_free == 2 else _VOLUME_SIDES)
        # A table of positions says how long a sequence can be, and a shorter one leaves rows out.
        layers = list(self.model._flatten_layers())
        indexed = {id(tables[0]) for tables in self.tables if len(tables) == 1}
        limits = [table_size(layer) for layer in layers if id(layer) not in indexed]
        limits += [getattr(layer, "sequence_length", None) for layer in layers]
        usable = (n for n in limits if isinstance(n, int) and 4 <= n <= _LONGEST_TABLE_OF_POSITIONS)
        return list(dict.fromkeys([*sorted(usable)[:1], *_SEQUENCE_LENGTHS]))

    def attempt(self, free_size: int, positive: bool) -> _Trial:
        sizes: list[int] = []

        def measure(given: Any, result: Any) -> None:
            with contextlib.suppress(Exception):  # A layer inside a loop is traced, and has none.
                sizes.extend(array.nbytes for array in run.arrays_in(result))

        feed = self.packed(self.draw(_FEWEST_SAMPLES, free_size, positive))
        listeners = [(layer, measure) for layer in self.model._flatten_layers()]
        outputs = run.arrays_in(run.predict(self.model, feed, listeners))
        if self.has_free_axes and 0 in sizes:
            raise KerasFileError("The input is too small: a layer's output is empty.")
        has_nan = any(array.dtype.kind == "f" and np.isnan(array).any() for array in outputs)
        per_sample = sum(sizes) // (self.fixed_batch or _FEWEST_SAMPLES)
        return _Trial(free_size, positive, per_sample, has_nan)

    def trials(self) -> Iterator[_Trial]:
        """Those that work, the likeliest first. Raises if there is none."""
        with_nan, errors, works = [], [], False
        for free_size in self.free_sizes():
            try:
                trial = self.attempt(free_size, positive=False)
                if trial.has_nan:
                    trial = self.attempt(free_size, positive=True)
            except KerasFileError as error:
                errors.append(error)
                continue
            if trial.has_nan:
                with_nan.append(trial)
            else:
                works = True
                yield trial
            if len(with_nan) > 1:
                break
        if not works and not with_nan:
            tried = " with any size that was tried for its free axes" if self.has_free_axes else ""
            raise KerasFileError(
                f"The model does not run on drawn inputs{tried}. Pass real ones as `inputs` "
                f"(`--inputs` on the command line). {errors[0].reason}"
            )
        if not works:
            yield with_nan[0]

    def ids_in_tables(self, tables: list[Any], arrays: list[np.ndarray]) -> dict[int, np.ndarray]:
        """The ids that each table is given, by the table's `id`."""
        seen: dict[int, np.ndarray] = {}

        def note(table: Any, given: Any, result: Any) -> None:
            with contextlib.suppress(Exception):  # A layer inside a loop is traced, and has none.
                ids = [array.ravel() for array in run.arrays_in(given)[:1]]
                seen[id(table)] = np.concatenate([seen.get(id(table), []), *ids])

        listeners = [(table, functools.partial(note, table)) for table in tables]
        run.predict(self.model, self.packed(arrays), listeners)
        return seen

    def ids_taken(self, number: int, free_size: int, column: Any) -> list[tuple[int, Any]]:
        """(how many ids, the table) for each table that a part of the input indexes.

        That part is changed from 0 to 1, to see which tables are given other ids. A table that
        gets 100 for our 0, as several features do that share one, has 100 rows fewer for us.
        """
        tables, arrays = self.tables[number], self.draw(1, free_size, positive=True)
        arrays[number] = np.zeros_like(arrays[number])
        before = self.ids_in_tables(tables, arrays)
        arrays[number][..., column] = 1
        after = self.ids_in_tables(tables, arrays)
        found = []
        for table in tables:
            old, new = before.get(id(table)), after.get(id(table))
            if old is None or new is None or old.shape != new.shape:
                found.append((_rows(table), table))
            elif (old != new).any():
                found.append((max(1, _rows(table) - int(old[old != new].max())), table))
        return found

    def widen_ids(self, number: int, free_size: int) -> None:
        """Let the ids go beyond the smallest table that was found near the input."""
        width = self.inputs[number].shape[-1]
        by_column = [self.ids_taken(number, free_size, slice(None))]
        has_columns = len(self.inputs[number].shape) > 1 and width and width <= _MOST_COLUMNS
        if len({count for count, _ in by_column[0]}) > 1 and has_columns:
            by_column = [self.ids_taken(number, free_size, column) for column in range(width or 0)]
        counts = [min((count for count, _ in taken), default=2) for taken in by_column]
        self.categories[number] = Categories([range(count) for count in counts])
        reached: dict[str, tuple[int, int]] = {}
        for taken, drawn in zip(by_column, counts):
            for count, table in taken:
                reached[table.name] = max(reached.get(table.name, (0, 0)), (drawn, count))
        self.notes += [
            f"The drawn ids stay below {drawn:,}, because they also index a smaller table, so the "
            f"later rows of {name!r} were not reached."
            for name, (drawn, count) in reached.items()
            if drawn < count
        ]

    def sample_count(self, trial: _Trial) -> int:
        needed = [
            categories.samples_needed(shape[1:])
            for categories, shape in zip(self.categories, self.shapes(1, trial.free_size))
            if categories
        ]
        wanted = max(needed, default=0) + 1  # The last sample ends in padding.
        allowed = min(_MOST_SAMPLES, _MOST_BYTES // max(trial.bytes_per_sample, 1))
        count = self.fixed_batch or max(_FEWEST_SAMPLES, min(wanted, allowed))
        if count < wanted - 1:
            self.notes.append(
                f"The {count:,} drawn samples reach only about {math.ceil(100 * count / wanted)}% "
                "of the ids, words or buckets that the model takes. Pass `inputs` for the others, "
                "or compare the weights with `diff`."
            )
        return count


def _rows(table: Any) -> int:
    return table_size(table) or 0


def _for_each_column(values: list[Any], wanted: ModelInput) -> Categories:
    """Where several layers encode an input, each may read a column of its own."""
    encoders = wanted.readers_of_class("StringLookup", "IntegerLookup", "Discretization", "Hashing")
    width = wanted.shape[-1] if len(wanted.shape) > 1 and len(encoders) > 1 else 1
    return Categories([values] * (width or 1))


def sample_inputs(model: Any) -> Samples:
    sampler = _Sampler(model)
    trials = sampler.trials()
    first = next(trials)
    second = next(trials, None)
    for number, tables in enumerate(sampler.tables):
        if len({*map(_rows, tables)}) > 1:
            sampler.widen_ids(number, first.free_size)
    drawn = [sampler.draw(sampler.sample_count(first), first.free_size, first.positive)]
    if second:
        drawn.append(sampler.draw(_FEWEST_SAMPLES, second.free_size, second.positive, seed=1))
    return Samples([*map(sampler.packed, drawn)], sampler.notes)

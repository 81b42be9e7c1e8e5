"""The values that `verify` draws for one input.

An input that is read as categories gets every category: each word of a vocabulary, each row of a
table, and both sides of each boundary between buckets. Any other gets random numbers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .keras_internals import to_numpy
from .model_inputs import ModelInput

_WORDS_PER_TEXT = 20
_VALUES_PER_HASH_BIN = 10  # With so many, hardly any bin stays empty.
_MOST_HASHED_VALUES = 20_000
_UNKNOWN_WORDS = ["qzxv", "Qzxv Wvkj", "caf\u00e9"]


def _lookup_values(lookup: Any) -> list[Any]:
    if lookup.invert:
        return list(range(lookup.vocabulary_size()))
    known = list(lookup.get_vocabulary(include_special_tokens=False))
    if not lookup.num_oov_indices:
        # With `num_oov_indices=0`, the layer raises an error for any value outside its vocabulary,
        # so we give it only values that it knows.
        return known
    if lookup.vocabulary_dtype == "string":
        return [*known, *_UNKNOWN_WORDS, *(str(word).upper() for word in known[:1])]
    return [*known, max(known, default=0) + 1, max(known, default=0) + 1000]


def _texts(vectorizer: Any) -> list[str]:
    """Tidy texts that hold each word once, and then short, long and untidy ones."""
    settings = vectorizer.get_config()
    words = [str(word) for word in vectorizer.get_vocabulary(include_special_tokens=False)]
    words = words or _UNKNOWN_WORDS
    space = "" if settings["split"] == "character" else " "
    per_text = settings["output_sequence_length"] or _WORDS_PER_TEXT
    if settings["split"] is None or settings["ngrams"]:
        per_text = 1  # The words of an n-gram would push one another past the end.
    tidy = [space.join(words[start : start + per_text]) for start in range(0, len(words), per_text)]
    some = [words[number % len(words)] for number in range(4 * max(per_text, _WORDS_PER_TEXT))]
    first, second, third = some[:3]
    untidy = [
        first,
        space.join(some),
        f"{first.upper()}, {second.title()}! <br />{third}...",
        f"  {first}\t{second}-{third}'s  \n{first} {' '.join(_UNKNOWN_WORDS)} 42",
    ]
    return [*untidy, *tidy]


def _around_boundaries(buckets: Any, is_whole: bool) -> list[float]:
    boundaries = np.sort(np.asarray(buckets.bin_boundaries or [0], "float32"))
    if is_whole:
        boundaries = np.ceil(boundaries)
    step = 1 if is_whole else 1e-4 * np.maximum(np.abs(boundaries), 1e-2)
    reach = 10 * max(np.abs(boundaries).max(), 1)
    middles = (boundaries[1:] + boundaries[:-1]) / 2
    return [*(boundaries - step), *boundaries, *middles, -reach, reach]


def _hashed_values(hashing: Any, is_text: bool) -> list[Any]:
    count = min(_VALUES_PER_HASH_BIN * hashing.num_bins, _MOST_HASHED_VALUES)
    return [f"value {number}" if is_text else number for number in range(count)]


def encoded_values(wanted: ModelInput) -> list[Any]:
    """The values that reach everything in the lookups, buckets and hashes that read the input."""
    values: list[Any] = []
    vectorizers = wanted.readers_of_class("TextVectorization")
    for vectorizer in vectorizers:
        values += _texts(vectorizer)
    for lookup in wanted.readers_of_class("StringLookup", "IntegerLookup"):
        is_inside_a_vectorizer = any(lookup is each._lookup_layer for each in vectorizers)
        if not is_inside_a_vectorizer:
            values += _lookup_values(lookup)
    for buckets in wanted.readers_of_class("Discretization"):
        values += _around_boundaries(buckets, is_whole="int" in wanted.dtype)
    for hashing in wanted.readers_of_class("Hashing", "HashedCrossing"):
        values += _hashed_values(hashing, is_text=wanted.dtype == "string")
    if not values and wanted.dtype == "string":
        values = [*"abcdefgh", *_UNKNOWN_WORDS]
    return list(dict.fromkeys(values))


def table_size(reader: Any) -> int | None:
    """How many different ids the layer or operation takes. None if it does not take ids."""
    if hasattr(reader, "input_dim") and hasattr(reader, "embeddings_initializer"):
        return int(reader.input_dim)
    if type(reader).__name__ in ("CategoryEncoding", "OneHot"):
        return int(getattr(reader, "num_tokens", None) or reader.num_classes)
    return None


def as_dtype(values: Any, dtype: str) -> np.ndarray:
    if dtype == "string":
        return np.asarray(values, str)
    return np.asarray(values).astype("float32" if dtype == "bfloat16" else dtype)


class Categories:
    """An input's categories. Each comes up once in the samples before any comes up twice.

    Args:
        by_column: One list of values for the whole input, or one for each index of its last axis.
    """

    def __init__(self, by_column: Sequence[Sequence[Any]]) -> None:
        self.by_column = by_column

    def samples_needed(self, sample_shape: Sequence[int]) -> int:
        places = math.prod(sample_shape) // len(self.by_column)
        return math.ceil(max(map(len, self.by_column)) / max(places, 1))

    def draw(self, random: np.random.Generator, shape: Sequence[int]) -> np.ndarray:
        count = math.prod(shape) // len(self.by_column)
        columns = []
        for values in self.by_column:
            rounds = [random.permutation(len(values)) for _ in range(-(-count // len(values)))]
            columns.append(np.asarray(values)[np.concatenate(rounds)[:count]])
        return np.stack(columns, axis=-1).reshape(shape)


def draw_numbers(
    random: np.random.Generator, wanted: ModelInput, shape: Sequence[int], *, positive: bool
) -> np.ndarray:
    """Values for an input that has no categories. `positive` suits a logarithm or a root."""
    scales = [np.max(np.abs(each.scale)) for each in wanted.readers_of_class("Rescaling")]
    if wanted.dtype == "uint8" or any(scale < 0.1 for scale in scales):  # These are pixels.
        return random.integers(int(positive), 256, shape)
    if "float" not in wanted.dtype:
        return np.ones(shape)  # Whole numbers that index no table are most often a mask.
    if positive:
        return random.uniform(0.1, 0.9, shape)
    values = random.normal(size=shape)
    for layer in wanted.readers_of_class("Normalization")[:1]:
        mean, variance = to_numpy(layer.mean), to_numpy(layer.variance)
        if not layer.invert and mean.shape[-1:] in ((1,), tuple(shape[-1:])) and mean.ndim < 3:
            values = mean.reshape(-1) + values * np.sqrt(variance.reshape(-1))
    return values


def padding_value(wanted: ModelInput, has_categories: bool) -> Any:
    """What stands for a step that is to be masked. None if the model masks none."""
    for masking in wanted.readers_of_class("Masking"):
        return masking.mask_value
    if any(table.mask_zero for table in wanted.readers_of_class("Embedding")):
        return None if wanted.dtype == "string" else 0
    is_a_mask = not has_categories and wanted.dtype != "uint8" and "float" not in wanted.dtype
    return 0 if is_a_mask else None

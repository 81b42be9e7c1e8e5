"""A TextVectorization layer, from the operations that it left in a graph.

Its words lie in ragged tensors, which Keras does not have. So they are followed as `Words`, from
the split to where they become a plain tensor. What only keeps track of their rows is `ROWS`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ....model.trace import Table, TracedOp
from ....ops.handlers import Handlers
from ....ops.sizes import UnsupportedError
from .. import ir
from ..ir import IrValue
from . import tensorflow_rare

HANDLERS = Handlers()
ROWS = object()
_PUNCTUATION = r'[!"#$%&()\*\+,-\./:;<=>?@\[\\\]^_`{|}~\']'
_NOT_KERAS = "it prepares text otherwise than TextVectorization does"


@dataclass(frozen=True)
class Words:
    """Text on its way through a TextVectorization.

    `settings` are those of a layer that does what has been done to `text` so far. `table` is the
    vocabulary, once the words have been looked up.
    """

    text: IrValue
    settings: Mapping[str, Any]
    table: Table | None = None

    def then(self, **settings: Any) -> Words:
        return replace(self, settings={**self.settings, **settings})


def _as_words(given: Words | IrValue) -> Words:
    if isinstance(given, Words):
        return given
    return Words(given, {"standardize": None, "split": None, "ngrams": None})


def _on_ragged_inputs(op: TracedOp, inputs: tuple[Any, ...]) -> Any:
    """Lowers an operation that gets `Words` or `ROWS`. Most only keep track of the rows."""
    words = next((x for x in inputs if isinstance(x, Words)), None)
    if words:
        if op.type == "LookupTableFindV2":
            table, _keys, _default = inputs
            return replace(words, table=table)
        if op.type in ("Identity", "Squeeze"):
            return words
        # `where(word == "", the mask's number, words)` changes nothing, as no split leaves a "".
        if op.type == "SelectV2" and inputs[2] is words:
            return words
    return [ROWS] * len(op.dtypes)  # For each of its outputs.


def with_words(handler: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the handler of an operation on numbers, so that it takes text, words and rows too."""

    def handle(op: TracedOp, *inputs: Any) -> Any:
        if any(isinstance(x, Words) or x is ROWS for x in inputs):
            return _on_ragged_inputs(op, inputs)
        if op.type in ("Equal", "NotEqual") and inputs[0].dtype == "string":
            return _compared(op, *inputs)
        return handler(op, *inputs)

    return handle


def _compared(op: TracedOp, texts: IrValue, word: IrValue) -> IrValue:
    """`texts == word` or `texts != word`, by a lookup in a table that has only that word."""
    table = Table(word.array.reshape(1), np.ones(1, "int32"))
    one_if_equal = tensorflow_rare.looked_up(table, texts, default=0, dtype="int32")
    return ir.apply("equal", one_if_equal, 1 if op.type == "Equal" else 0)


@HANDLERS.handles("StringLower")
def _lower(op: TracedOp, text: IrValue) -> Words:
    return _as_words(text).then(standardize="lower")


@HANDLERS.handles("StaticRegexReplace")
def _strip_punctuation(op: TracedOp, text: Words | IrValue) -> Words:
    if (op.attributes["pattern"], op.attributes["rewrite"]) != (_PUNCTUATION, ""):
        raise UnsupportedError(_NOT_KERAS)
    is_lower = _as_words(text).settings["standardize"] == "lower"
    return _as_words(text).then(
        standardize="lower_and_strip_punctuation" if is_lower else "strip_punctuation"
    )


@HANDLERS.handles("StringSplitV2")
def _split(op: TracedOp, text: Words | IrValue, separator: IrValue) -> list[Any]:
    """Returns the sparse tensor of the words, as [indices, values, shape]."""
    # Keras has an empty separator, which splits at any whitespace, and -1 for no limit.
    if separator.array.item() or op.attributes["maxsplit"] != -1:
        raise UnsupportedError(_NOT_KERAS)
    return [ROWS, _as_words(text).then(split="whitespace"), ROWS]


@HANDLERS.handles("StringNGrams")
def _ngrams(op: TracedOp, words: Words, rows: object) -> list[Any]:
    if (
        not isinstance(words, Words)
        or op.attributes["separator"] != " "
        or op.attributes["pad_width"]
    ):
        raise UnsupportedError(_NOT_KERAS)
    return [words.then(ngrams=tuple(op.attributes["ngram_widths"])), ROWS]


def _vectorized(
    words: Words, first_number: int, width: int | None, dtype: str, **settings: Any
) -> IrValue:
    """Adds the TextVectorization layer that the words have been through, with more `settings`.

    Args:
        first_number: That of the vocabulary's first word. Lower ones are for padding and for
            unknown words.
        width: The last size of the result. None if it is free.
    """
    if not isinstance(words, Words) or words.table is None or not words.settings["split"]:
        raise UnsupportedError(_NOT_KERAS)
    order = np.argsort(words.table.values)
    keys, numbers = words.table.keys[order], words.table.values[order]
    if numbers.tolist() != list(range(first_number, first_number + len(keys))):
        raise UnsupportedError(_NOT_KERAS)  # Keras numbers its vocabulary without gaps.
    settings |= {**words.settings, "vocabulary": [key.decode() for key in keys]}
    # For text of the shape (batch, 1), Keras infers a wrong shape.
    text = ir.reshape(words.text, words.text.shape[:1])
    spec = ir.LayerSpec("TextVectorization", settings)
    return ir.cast(ir.layer("text", spec, [text], (text.shape[0], width), "int64"), dtype)


@HANDLERS.handles("RaggedTensorToTensor")
def _as_sequences(
    op: TracedOp, shape: IrValue, words: Words, padding: IrValue, *rows: object
) -> IrValue:
    """Ends a TextVectorization that gives the words' numbers, padded to one length."""
    # `shape` is [batch, length], with -1 for a free size, or a scalar if it says nothing.
    declared = ir.sizes_in(shape)[-1] if shape.rank else -1
    length = None if declared < 0 else declared
    first_number = 2  # 0 is for padding, and 1 for unknown words.
    return _vectorized(words, first_number, length, op.dtypes[0], output_sequence_length=length)


@HANDLERS.handles("RaggedBincount")
def _as_counts(op: TracedOp, rows: object, words: Words, size: object, weights: IrValue) -> IrValue:
    """Ends a TextVectorization that counts each word, or marks the words that occur."""
    size_port = op.inputs[2]  # `size` as the file has it. Lowering has only made `ROWS` of it.
    width = tensorflow_rare.number_of_bins(size_port.op)
    mode = "multi_hot" if op.attributes["binary_output"] else "count"
    settings = {"output_mode": mode, "max_tokens": width, "pad_to_max_tokens": True}
    first_number = 1  # 0 is for unknown words. There is no padding.
    return _vectorized(words, first_number, width, op.dtypes[0], **settings)

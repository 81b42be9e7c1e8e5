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
    """`settings` are those of a TextVectorization that does what has been done to `text` so far."""

    text: IrValue
    settings: Mapping[str, Any]
    table: Table | None = None

    def then(self, **settings: Any) -> Words:
        return replace(self, settings={**self.settings, **settings})


def _as_words(given: Words | IrValue) -> Words:
    if isinstance(given, Words):
        return given
    return Words(given, {"standardize": None, "split": None, "ngrams": None})


def with_words(handler: Callable[..., Any]) -> Callable[..., Any]:
    """The handler of an operation on tensors, for those that also get words or their rows."""

    def handle(op: TracedOp, *inputs: Any) -> Any:
        words = next((each for each in inputs if isinstance(each, Words)), None)
        if words is None and not any(each is ROWS for each in inputs):
            compares_text = op.type in ("Equal", "NotEqual") and inputs[0].dtype == "string"
            return (_compared if compares_text else handler)(op, *inputs)
        if words and op.type == "LookupTableFindV2":
            return replace(words, table=inputs[0])
        # The `where` gives an empty word the mask's number, and no split leaves such a word.
        is_kept = op.type in ("Identity", "Squeeze") or (
            op.type == "SelectV2" and inputs[2] is words
        )
        return words if words and is_kept else [ROWS] * len(op.dtypes)

    return handle


def _compared(op: TracedOp, texts: IrValue, word: IrValue) -> IrValue:
    table = Table(word.array.reshape(1), np.ones(1, "int32"))
    found = tensorflow_rare.looked_up(table, texts, 0, "int32")
    return ir.apply("equal", found, int(op.type == "Equal"))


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
    """The numbers below `first_number` are those of padding and of unknown words."""
    if not isinstance(words, Words) or words.table is None or not words.settings["split"]:
        raise UnsupportedError(_NOT_KERAS)
    keys, numbers = (each[np.argsort(words.table.values)] for each in words.table)
    if numbers.tolist() != list(range(first_number, first_number + len(keys))):
        raise UnsupportedError(_NOT_KERAS)
    settings |= {**words.settings, "vocabulary": [key.decode() for key in keys]}
    text = ir.reshape(
        words.text, words.text.shape[:1]
    )  # For (batch, 1), Keras infers a wrong shape.
    layer = ir.layer(
        "text", ir.LayerSpec("TextVectorization", settings), [text], (text.shape[0], width), "int64"
    )
    return ir.cast(layer, dtype)


@HANDLERS.handles("RaggedTensorToTensor")
def _as_sequences(
    op: TracedOp, shape: IrValue, words: Words, padding: IrValue, *rows: object
) -> IrValue:
    length = ir.sizes_in(shape)[-1] if shape.rank else -1
    length = None if length < 0 else length
    return _vectorized(words, 2, length, op.dtypes[0], output_sequence_length=length)


@HANDLERS.handles("RaggedBincount")
def _as_counts(op: TracedOp, rows: object, words: Words, size: object, weights: IrValue) -> IrValue:
    width = tensorflow_rare.number_of_bins(op.inputs[2].op)
    mode = "multi_hot" if op.attributes["binary_output"] else "count"
    return _vectorized(
        words, 1, width, op.dtypes[0], output_mode=mode, max_tokens=width, pad_to_max_tokens=True
    )

"""Which mask a layer's output has, in each Keras. A mask is a formula, so two can be compared."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from . import layer_facts
from .graph import Component, Value, find_all
from .provenance import Reader

_TABLE = layer_facts.LAYERS
RECURRENT = {name for name, facts in _TABLE.items() if facts.is_recurrent}
RECURRENT |= {"CuDNNLSTM", "CuDNNGRU"}
READS_ONE = {*RECURRENT, "GlobalAveragePooling1D"}
DOT_ATTENTION = {"Attention", "AdditiveAttention"}
HEADED_ATTENTION = {*layer_facts.ATTENTION, "GroupQueryAttention"}
MERGES = {name for name, facts in _TABLE.items() if facts.is_merge}
RETURN_THEIR_INPUT = {
    name for name, facts in _TABLE.items() if facts.outside_training == "returns its input"
}
_PASS_IT_ON = {
    *("Dense", "Activation", "ReLU", "LeakyReLU", "PReLU", "ELU", "ThresholdedReLU", "Softmax"),
    *("BatchNormalization", "LayerNormalization", "GroupNormalization", "UnitNormalization"),
    *(RETURN_THEIR_INPUT - {"Identity"}),
}
_PASS_IT_ON_IN_KERAS_3 = {"Identity", "Rescaling", "Normalization", "SpectralNormalization"}
_PASS_IT_ON_IN_KERAS_3 |= {"TernaryDense"}


@dataclass(frozen=True)
class Mask:
    """`kind` says what to make of `parts`, which are tensors, formulas and settings."""

    kind: Literal[
        "nonzero",  # Of a tensor.
        "differs",  # Where any feature of a tensor differs from a value.
        "all",
        "any",
        "concatenated",  # Along an axis.
        "everywhere",  # True at each step of a tensor.
        "per step",  # Without the axes after the steps.
        "own",  # What a custom layer's `compute_mask` gives for its inputs.
        "given",  # A tensor that the config passes as a mask.
        "input",  # That of one of the model's inputs.
        "output",  # That of one of a nested model's outputs.
        "unknown",  # With the reason.
    ]
    parts: tuple[Any, ...]

    @property
    def is_known(self) -> bool:
        return self.kind != "unknown" and all(m.is_known for m in find_all(Mask, [*self.parts]))


class Masks(NamedTuple):
    """The mask that a tensor had under the file's writer, and the one that it will have."""

    writer: Mask | None = None
    reader: Mask | None = None

    @property
    def agree(self) -> bool:
        return self.writer == self.reader


def unknown(why: str) -> Mask:
    return Mask("unknown", (why,))


def given_as(argument: Any) -> Mask | None:
    return Mask("given", (argument,)) if isinstance(argument, Value) else None


_MISSHAPEN = Mask("unknown", ("TensorFlow.js may lose the mask, or give it another shape",))
_UNSURE_IN_JAVASCRIPT = {"LeakyReLU", "ELU", "ThresholdedReLU", "Softmax", "TimeDistributed"}


class Rules(NamedTuple):
    """
    Attributes:
        merges_by_any: A merge keeps the steps that any mask keeps, and not those that all do.
            Multiply, Maximum and Minimum then also change the values at masked steps.
        lists_pass: A layer that is called on a list, as a merge is, passes a mask on.
        recurrent_passes: Recurrent layers and TimeDistributed pass their mask on.
        passes_given: A mask that is given as an argument is passed on too.
        attention_reads: MultiHeadAttention reads the masks of its inputs.
        attention_consumes: It also takes them off those tensors, for every later layer.
        softmax_zeroes: Softmax gives zeros for a row that is all masked.
        attention_broadcasts: Attention applies a value's mask to each query of the same sample.
        groups_read: GroupNormalization leaves masked steps out of its statistics.
        takes_mixed_lists: A list of masks may have None in it.
        casts_keep: A tensor keeps its mask when a layer casts it to its own dtype.
        concatenate_works: The mask of a Concatenate can be computed for a batch of any size.
    """

    is_keras2: bool
    is_javascript: bool
    merges_by_any: bool
    lists_pass: bool
    recurrent_passes: bool
    passes_given: bool
    attention_reads: bool
    attention_consumes: bool
    softmax_zeroes: bool
    attention_broadcasts: bool
    groups_read: bool
    takes_mixed_lists: bool
    casts_keep: bool
    concatenate_works: bool

    @classmethod
    def of(cls, keras: Reader) -> Rules:
        version = keras.version
        return cls(
            is_keras2=version < (3,),
            is_javascript=keras.is_javascript,
            merges_by_any=version >= (3, 4),
            lists_pass=not (3,) <= version < (3, 4),
            recurrent_passes=version < (3, 16),
            passes_given=not (3,) <= version < (3, 11),
            attention_reads=version >= (2, 10),
            attention_consumes=version >= (3, 8),
            softmax_zeroes=version >= (3, 10),
            attention_broadcasts=not (3,) <= version < (3, 12),
            groups_read=(2, 14) <= version < (3,),
            takes_mixed_lists=not (3,) <= version < (3, 4),
            casts_keep=not (3,) <= version < (3, 14),
            concatenate_works=not (3, 4) <= version < (3, 12),
        )

    def merged(self, masks: Sequence[Mask | None]) -> Mask | None:
        if self.is_javascript and any(masks):
            return _MISSHAPEN
        if not self.merges_by_any:
            return combined("all", masks) if self.lists_pass else None
        return combined("any", masks) if all(masks) else None

    def rejects_a_mask(self, layer: Component) -> bool:
        """Keras 2's TimeDistributed asks its layer to pass the mask on, and most layers raise."""
        if not self.is_keras2 or self.is_javascript or layer.class_name != "TimeDistributed":
            return False
        return layer.innermost.class_name not in _PASS_IT_ON | layer_facts.MODELS

    def passed_on(self, kind: str, layer: Component, mask: Mask | None) -> Mask | None:
        """The mask of a built-in layer's output, from that of its first input."""
        inner = layer.settings.get("layer")
        inner = inner if isinstance(inner, Component) else layer
        if self.is_javascript and mask and kind in _UNSURE_IN_JAVASCRIPT:
            return _MISSHAPEN
        if kind in RECURRENT:
            return (
                mask if self.recurrent_passes and inner.settings.get("return_sequences") else None
            )
        if kind == "TimeDistributed" and mask and self.is_keras2:
            return self.passed_on(inner.class_name, inner, mask) or Mask("per step", (mask,))
        if kind == "TimeDistributed":
            return mask if self.recurrent_passes else None
        if kind in HEADED_ATTENTION:
            return mask if self.attention_reads else None
        if kind in _PASS_IT_ON_IN_KERAS_3:
            return None if self.is_keras2 else mask
        if kind in DOT_ATTENTION:
            return mask if self.lists_pass else None
        return mask if kind in _PASS_IT_ON else None


def combined(kind: Literal["all", "any"], masks: Iterable[Mask | None]) -> Mask | None:
    distinct = tuple(dict.fromkeys(filter(None, masks)))
    return Mask(kind, distinct) if len(distinct) > 1 else next(iter(distinct), None)


def zeroes_unrolled_steps(layer: Component) -> bool:
    """Each backend has its own idea of which steps those are."""
    return any(
        each.settings.get("unroll")
        and each.settings.get("return_sequences")
        and (
            each.settings.get("zero_output_for_mask") or layer_facts.of(layer.class_name).directions
        )
        for each in layer.walk()
    )


def attends_with_a_mask(layer: Component) -> bool:
    given = (call.kwargs.get("attention_mask") for call in layer.calls)
    return layer.class_name in HEADED_ATTENTION and any(each is not None for each in given)


def makes_a_mask(layer: Component) -> bool:
    return layer.class_name == "Masking" or bool(layer.settings.get("mask_zero"))

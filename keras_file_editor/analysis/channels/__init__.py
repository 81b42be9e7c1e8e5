"""How channels pass through one op. Reordering, PyTorch's Flatten and pruning all follow this.

The caller gives each channel of a tensor a label, and `passage` says where those labels end up:

    [7, 8] -> BatchNormalization   gives [7, 8], and its four weights are indexed by [7, 8]
    [7, 8] -> Flatten of 2 steps   gives [7, 8, 7, 8]
    [7, 8] -> Dense                uses them up, and its kernel's rows are indexed by [7, 8]
    [7, 8] + [3, 4]                gives [7, 8], and couples 7 with 3 and 8 with 4
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...model import layer_facts
from ...model.checkpoint import Weight
from ..dataflow import Op
from . import weighted, weightless
from .labels import UNLABELLED, Channels, Labels, NotFollowedError, Passage, WeightAxis
from .weighted import count_made
from .weightless import constants_of

__all__ = [
    "UNLABELLED",
    "Channels",
    "Labels",
    "NotFollowedError",
    "Passage",
    "WeightAxis",
    "constants_of",
    "count_made",
    "passage",
    "passage_by_settings",
]


def passage(
    op: Op,
    inputs: Sequence[Channels | None],
    weights: Mapping[str, Weight],
    made: Labels | None = None,
) -> Passage:
    """Raises `NotFollowedError` unless the op is known to treat its channels alike.

    Args:
        inputs: None for an input whose channels have no labels.
        weights: Those of the op's layer, by path.
        made: Labels for the `count_made` channels that the op makes, to follow those too.
    """
    if op.is_custom:
        raise NotFollowedError("only its code says what it does with them")
    if weights:
        return weighted.passage(op, inputs, weights, made)
    return weightless.passage(op, inputs)


def passage_by_settings(op: Op, inputs: Sequence[Channels | None]) -> Passage:
    """As `passage`, for an op whose weights may not fit its inputs yet. It has no `weight_axes`."""
    facts = layer_facts.of(op.kind)
    if not op.is_custom and (facts.roles or facts.makes_features):
        return weighted.passage(op, inputs, {}, None)
    return passage(op, inputs, {})

"""Labelled channels, and what is known of their way through one op."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Labels = np.ndarray  # One whole number for each entry along an axis.
UNLABELLED = -1  # For a channel that the caller does not follow, such as one of a model's input.


class NotFollowedError(Exception):
    """The message is a clause about the op, such as "it is quantized"."""


class Channels(NamedTuple):
    """The labels along one axis of a tensor. The axis counts from the end."""

    labels: Labels
    axis: int = -1


class WeightAxis(NamedTuple):
    """An axis of a weight that has one entry for each of these labels."""

    path: str
    axis: int
    labels: Labels


@dataclass
class Passage:
    """
    Attributes:
        outputs: The channels of each output. Empty if the op uses them up.
        coupled: Pairs of labels that meet entry by entry, as in a sum.
        mixes: Whether each channel's result depends on the others, as in a softmax.
        axis_in_constants: If the op's config has arrays with a number for each channel, as
            `Rescaling([...])` has, the axis of those arrays that the channels index.
    """

    outputs: list[Channels] = field(default_factory=list)
    weight_axes: list[WeightAxis] = field(default_factory=list)
    coupled: list[tuple[Labels, Labels]] = field(default_factory=list)
    mixes: bool = False
    axis_in_constants: int | None = None

    @property
    def couples_only_equals(self) -> bool:
        return all(np.array_equal(first, second) for first, second in self.coupled)

    def couple(self, labels: Labels, other: Channels | None) -> None:
        """Couples the labels with those of another tensor, which may have none."""
        self.coupled.append((labels, other.labels if other else np.full_like(labels, UNLABELLED)))

    def couple_groups(self, labels: Labels, count: int) -> Labels:
        """Equal groups must stay equal, so each place is coupled across them. Returns the first."""
        first, *others = labels.reshape(count, -1)
        self.coupled += [(first, other) for other in others]
        return first


def along_the_last_axis(op_settings: dict[str, Any], channels: Channels) -> Labels:
    """The labels, for a layer that takes its last axis for the channels."""
    if channels.axis != -1 or "data_format" in op_settings:
        raise NotFollowedError("it has its channels on another axis")
    return channels.labels


def axes_in(setting: Any) -> list[int]:
    """An `axis` setting as a sorted list."""
    listed = setting if isinstance(setting, list) else [setting]
    if not all(isinstance(axis, int) and axis < 0 for axis in listed):
        raise NotFollowedError("it is not known along which axis it works")
    return sorted(listed)

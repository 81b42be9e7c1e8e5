"""Theano mirrored a convolution's window."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...model.checkpoint import Checkpoint
from ...model.graph import Component
from ...model.live import LiveModel
from ...model.owned import OwnedWeight
from ...tensors import recipes
from ..interface import Migration, Note, Pass
from ..pass_tools import built_in_layers

_MIRRORED = re.compile(r"Conv(LSTM)?\dD(Transpose)?|ConvLSTMCell")  # Keras undid it for the others.
_MESSAGE = "Theano mirrored a convolution's window, and Keras 3 does not."


def _mirrored(weight: OwnedWeight) -> OwnedWeight:
    """A kernel reversed along each axis of its window. A bias stays as it is."""
    axes = tuple(range(len(weight.shape)))
    if len(axes) < 3:
        return weight
    window_axes = axes[:-2]  # The last two are the inputs and the filters.
    return weight.rewritten(lambda of: recipes.rearranged(of, axes, weight.shape, window_axes))


def with_windows_mirrored(weights: list[OwnedWeight], kind: str) -> list[OwnedWeight]:
    """A convolution's weights from Theano, with their windows mirrored if its class needs that.

    `kind` is empty where the class is not known.
    """
    return [*map(_mirrored, weights)] if not kind or _MIRRORED.fullmatch(kind) else weights


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Adds the plan's note. Theano's kernels were already mirrored while the weights were read."""
    if migration.source.is_theano and _MIRRORED.fullmatch(layer.class_name):
        yield Note(_MESSAGE, "silent")


def _judge(saved: Checkpoint, model: LiveModel) -> Iterator[Finding]:
    kinds = (kind for _, kind, _ in built_in_layers(model))
    if saved.provenance.is_theano and any(map(_MIRRORED.fullmatch, kinds)):
        yield Finding("changed_meaning", "", _MESSAGE, "repair(model)")


PASS = Pass("theano_kernels", _rewrite, changed_in=(3,), judge=_judge)

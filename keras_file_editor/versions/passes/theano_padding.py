"""Theano put the window elsewhere for `padding="same"`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...analysis.findings import Finding
from ...model.checkpoint import Checkpoint
from ...model.graph import Component, built_in
from ...model.live import LiveModel
from ..interface import Migration, Note, Pass, refusal
from ..pass_tools import built_in_layers, caution, per_axis, replace_with_sequential

_WINDOWED = re.compile(r"(\w*Conv|ConvLSTM|MaxPooling|AveragePooling)([123])D(Transpose)?")


def _pads_otherwise(kind: str, options: Mapping[str, Any]) -> bool:
    """Whether Theano's "same" put the window elsewhere than Keras 3's does."""
    is_same = options.get("padding") == "same" or "LSTM" in kind  # Its state is always padded.
    if not is_same or not (match := _WINDOWED.fullmatch(kind)):
        return False
    family, rank = match[1], int(match[2])
    sizes = per_axis(options.get("kernel_size") or options.get("pool_size"), rank)
    strides = per_axis(options.get("strides") or options.get("pool_size") or 1, rank)
    if "Pooling" in kind:  # Only a maximum over 3 with a stride of 1 is the same.
        return family == "AveragePooling" or set(sizes) != {3} or set(strides) != {1}
    # A convolution is the same for a window of 1, and for an odd one with a stride of 1.
    return any(size > 1 and (size % 2 == 0 or stride > 1) for size, stride in zip(sizes, strides))


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Turn a convolution that Theano padded otherwise into that zero padding and a "valid" one.

    Any other layer that it padded otherwise is refused.
    """
    kind = layer.class_name
    if not migration.source.is_theano or not _pads_otherwise(kind, layer.settings):
        return
    rank = int(kind.removesuffix("Transpose")[-2])  # The 2 of `Conv2D`.
    # Theano's padding is known for a plain convolution, except for a Conv3D before Keras 1.2.
    is_known = kind == f"Conv{rank}D" and not (rank == 3 and migration.crosses(layer, 1, 2))
    if not is_known or {*per_axis(layer.settings.get("dilation_rate", 1), rank)} != {1}:
        yield refusal('Theano padded this window otherwise for "same" than Keras 3 does.')
        return
    # For each axis, the zeros before and after. An even window has the extra one before.
    sides = [[size // 2, (size - 1) // 2] for size in per_axis(layer.settings["kernel_size"], rank)]
    padding = {"padding": sides[0]} if rank == 1 else {"padding": sides}
    if layer.settings.get("data_format") == "channels_first":
        padding["data_format"] = layer.settings["data_format"]
    replace_with_sequential(
        layer,
        built_in(f"ZeroPadding{rank}D", name=f"{layer.settings['name']}_padding", **padding),
        built_in(kind, **{**layer.settings, "padding": "valid"}),
    )
    yield Note('Theano padded otherwise for "same", so the padding becomes a layer.', "silent")


def _judge(saved: Checkpoint, model: LiveModel) -> Iterator[Finding]:
    if not saved.provenance.is_theano:
        return
    for path, kind, layer in built_in_layers(model):
        if _pads_otherwise(kind, layer.options):
            fix = "pad half a window in front with a ZeroPadding layer"
            yield caution(model, path, 'Theano padded otherwise for "same".', fix)


PASS = Pass("theano_padding", _rewrite, changed_in=(3,), judge=_judge)

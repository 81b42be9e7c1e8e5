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
    if not is_same or not (found := _WINDOWED.fullmatch(kind)):
        return False
    window = options.get("kernel_size") or options.get("pool_size")
    step = options.get("strides") or options.get("pool_size") or 1
    sizes, strides = (per_axis(value, int(found[2])) for value in (window, step))
    if "Pooling" in kind:
        return found[1] == "AveragePooling" or {*sizes} != {3} or {*strides} != {1}
    return any(size > 1 and (size % 2 == 0 or step > 1) for size, step in zip(sizes, strides))


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    """Turn such a convolution into zero padding as Theano made it, and a "valid" convolution."""
    kind = layer.class_name
    if not migration.source.is_theano or not _pads_otherwise(kind, layer.settings):
        return
    rank = int(kind.removesuffix("Transpose")[-2])
    is_known = kind == f"Conv{rank}D" and not (rank == 3 and migration.crosses(layer, 1, 2))
    if not is_known or {*per_axis(layer.settings.get("dilation_rate", 1), rank)} != {1}:
        yield refusal('Theano padded this window otherwise for "same" than Keras 3 does.')
        return
    sides = [[size // 2, (size - 1) // 2] for size in per_axis(layer.settings["kernel_size"], rank)]
    place = {"padding": sides[0]} if rank == 1 else {"padding": sides}
    if layer.settings.get("data_format") == "channels_first":
        place["data_format"] = layer.settings["data_format"]
    replace_with_sequential(
        layer,
        built_in(f"ZeroPadding{rank}D", name=f"{layer.settings['name']}_padding", **place),
        built_in(kind, **{**layer.settings, "padding": "valid"}),
    )
    yield Note('Theano padded otherwise for "same", so the padding becomes a layer.', "silent")


def _judge(saved: Checkpoint, model: LiveModel) -> Iterator[Finding]:
    for path, kind, layer in built_in_layers(model) if saved.provenance.is_theano else ():
        if _pads_otherwise(kind, layer.options):
            fix = "pad half a window in front with a ZeroPadding layer"
            yield caution(model, path, 'Theano padded otherwise for "same".', fix)


PASS = Pass("theano_padding", _rewrite, changed_in=(3,), judge=_judge)

"""A causal SeparableConv1D becomes zero padding in front, and a "valid" convolution."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.graph import Component, built_in
from ..interface import Migration, Note, Pass
from ..pass_tools import is_keras_own, per_axis, replace_with_sequential


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    settings = layer.settings
    if not is_keras_own(layer, migration, "SeparableConv1D") or settings.get("padding") != "causal":
        return
    (size,) = per_axis(settings["kernel_size"], 1)
    (rate,) = per_axis(settings.get("dilation_rate", 1), 1)
    widths = [rate * (size - 1), 0]  # Before the first step, and after the last.
    padding = built_in("ZeroPadding1D", name=f"{layer.name}_padding", padding=widths)
    inner = built_in("SeparableConv1D", **{**settings, "padding": "valid"})
    replace_with_sequential(layer, padding, inner)
    yield Note('SeparableConv1D has no "causal" padding now, so the padding becomes a layer.')


PASS = Pass("causal_separable", _rewrite, changed_in=(3,))

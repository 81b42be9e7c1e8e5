"""Two normalizations that differ between releases: on tiny inputs, and with one number as mean."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from ...model.graph import Component
from ...ops.tensorflow import l2_normalize
from ...runtime.keras_internals import import_keras
from ..interface import Migration, Note, Pass
from ..pass_tools import is_keras_own

_SPELLED_OUT = "UnitNormalization treated tiny inputs in another way, so it is spelled out."


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    if is_keras_own(layer, migration, "UnitNormalization"):
        axis = layer.settings.get("axis", -1)
        migration.functions[layer] = functools.partial(l2_normalize, axis=axis)
        yield Note(_SPELLED_OUT)


def _reverse(layer: Component, migration: Migration) -> Iterator[Note]:
    """Give an older reader a Normalization that it can broadcast, or a spelled-out unit norm."""
    is_for_keras_2 = migration.reader.is_before(3)
    if is_keras_own(layer, migration, "Normalization") and not is_for_keras_2:
        given = [layer.settings.get(key) for key in ("mean", "variance")]
        if all(isinstance(value, int | float) for value in given):
            layer.settings["axis"] = None  # The same, but older releases do not broadcast.
    # The nested model gets its input shape from a call, so there must be just one.
    if layer.class_name == "UnitNormalization" and is_for_keras_2 and len(layer.calls) == 1:
        normalize = functools.partial(
            import_keras().ops.normalize, axis=layer.settings.get("axis", -1), epsilon=1e-12
        )
        migration.rewriter.become_model(layer, normalize, layer.calls[0].args[0])
        yield Note(_SPELLED_OUT)


PASS = Pass("unit_normalization", _rewrite, changed_in=(3,), reverse=_reverse)

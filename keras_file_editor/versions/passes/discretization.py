"""An adapted Discretization stored a summary of its data. Keras 3 wants the boundaries."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...model.graph import Component
from ...runtime.keras_internals import private
from ..interface import Migration, Note, Pass, refusal
from ..pass_tools import is_keras_own


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    settings = layer.settings
    is_adapted = settings.get("bin_boundaries") is None
    if not is_keras_own(layer, migration, "Discretization") or not is_adapted:
        return
    stored = [weight.tensor for weight in layer.weights()]
    # The summary is the layer's only weight. It is empty if `adapt` was never called.
    if len(stored) != 1 or not stored[0].size:
        yield refusal("The summary that this Discretization layer was adapted to cannot be found.")
        return
    get_bin_boundaries = private("layers.preprocessing.discretization.get_bin_boundaries")
    boundaries = get_bin_boundaries(np.asarray(stored[0]), settings["num_bins"])
    settings.update(bin_boundaries=np.asarray(boundaries).tolist(), num_bins=None)
    yield Note("An adapted Discretization keeps its boundaries in the config now.")


def _reverse(layer: Component, migration: Migration) -> Iterator[Note]:
    if layer.class_name == "Discretization" and layer.settings.get("bin_boundaries") is not None:
        layer.settings["num_bins"] = None  # An adapted one has both, which older releases reject.
    return iter(())


PASS = Pass("discretization", _rewrite, changed_in=(3,), reverse=_reverse)

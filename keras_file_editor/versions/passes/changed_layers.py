"""Layers that Keras 3 still has, and that compute something else for some settings or inputs."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from ...model import layer_facts
from ...model.graph import Component, built_in
from ...ops.tensorflow import l2_normalize
from ...runtime.keras_internals import import_keras, private
from ..interface import Migration, Note, Pass, refusal
from ..pass_tools import per_axis, replace_with_sequential
from .changed_lookups import encoding_lookups, vocabulary_in_config
from .resizing import INTERPOLATIONS


def _interpolation(layer: Component, migration: Migration) -> Iterator[Note]:
    """Refuse a resizing method that Keras 3 lacks, or lacks on this backend."""
    method = layer.settings.get("interpolation", "nearest")
    if layer.class_name not in ("Resizing", "UpSampling2D") or method in INTERPOLATIONS:
        return
    if method != "area":
        yield refusal(f"Keras 3 cannot resize by {method!r}.")
    elif import_keras().backend.backend() != "tensorflow":
        why = "Keras 3 resizes by 'area' only on TensorFlow. Set KERAS_BACKEND=tensorflow."
        yield Note(why, "refused")


def _unit_normalization(layer: Component, migration: Migration) -> Iterator[Note]:
    if layer.class_name == "UnitNormalization":
        migration.functions[layer] = functools.partial(
            l2_normalize, axis=layer.settings.get("axis", -1)
        )
        yield Note("UnitNormalization treated tiny inputs in another way, so it is spelled out.")


def _causal_separable(layer: Component, migration: Migration) -> Iterator[Note]:
    """Turn a causal SeparableConv1D into zero padding in front and a "valid" one."""
    settings = layer.settings
    if layer.class_name != "SeparableConv1D" or settings.get("padding") != "causal":
        return
    (size,), (rate,) = (
        per_axis(settings["kernel_size"], 1),
        per_axis(settings.get("dilation_rate", 1), 1),
    )
    padding = built_in(
        "ZeroPadding1D", name=f"{layer.name}_padding", padding=[rate * (size - 1), 0]
    )
    inner = built_in("SeparableConv1D", **{**settings, "padding": "valid"})
    replace_with_sequential(layer, padding, inner)
    yield Note('SeparableConv1D has no "causal" padding now, so the padding becomes a layer.')


def _discretization(layer: Component, migration: Migration) -> Iterator[Note]:
    """Work the boundaries out from the summary that `adapt` stored, and write them into the
    config.
    """
    settings = layer.settings
    if layer.class_name != "Discretization" or settings.get("bin_boundaries") is not None:
        return
    if len(stored := [weight.tensor for weight in layer.weights()]) != 1 or not stored[0].size:
        yield refusal("The summary that this Discretization layer was adapted to cannot be found.")
        return
    boundaries = private("layers.preprocessing.discretization.get_bin_boundaries")
    found = boundaries(np.asarray(stored[0]), settings["num_bins"])
    settings.update(bin_boundaries=np.asarray(found).tolist(), num_bins=None)
    yield Note("An adapted Discretization keeps its boundaries in the config now.")


def _reversed_bidirectional(layer: Component, migration: Migration) -> Iterator[Note]:
    """Give a Bidirectional whose `layer` goes backwards a `backward_layer` that goes forwards."""
    inner = layer.settings.get("layer")
    if not layer_facts.of(layer.class_name).directions or layer.settings.get("backward_layer"):
        return
    if isinstance(inner, Component) and inner.settings.get("go_backwards"):
        backward = inner.copy()
        backward.stop_sharing()
        backward.settings.update(go_backwards=False, name=f"backward_{inner.name}")
        layer.settings["backward_layer"] = backward
        yield Note("Keras 3 needs both layers of a Bidirectional whose first one goes backwards.")


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    if layer.class_name not in migration.custom:
        for change in (
            _interpolation,
            _unit_normalization,
            _causal_separable,
            _discretization,
            _reversed_bidirectional,
            encoding_lookups,
        ):
            yield from change(layer, migration)


def _reverse(layer: Component, migration: Migration) -> Iterator[Note]:
    """Write the layers of this pass in the form that an older reader computes the same for."""
    kind = layer.class_name
    if layer.is_operation:
        return
    if kind == "Normalization" and not migration.reader.is_before(3):
        given = [layer.settings.get(key) for key in ("mean", "variance")]
        if all(isinstance(value, int | float) for value in given):
            layer.settings["axis"] = None  # The same, but older releases do not broadcast.
    if kind == "Discretization" and layer.settings.get("bin_boundaries") is not None:
        layer.settings["num_bins"] = None  # An adapted one has both, which older releases reject.
    if not migration.reader.is_before(3):
        return
    if kind == "UnitNormalization" and len(layer.calls) == 1:
        normalize = functools.partial(
            import_keras().ops.normalize, axis=layer.settings.get("axis", -1), epsilon=1e-12
        )
        migration.rewriter.become_model(layer, normalize, layer.calls[0].args[0])
        yield Note("UnitNormalization treated tiny inputs in another way, so it is spelled out.")
    elif kind in layer_facts.LOOKUPS:
        yield from vocabulary_in_config(layer, migration)


PASS = Pass("changed_layers", _rewrite, changed_in=(3,), reverse=_reverse)

"""The CuDNN layers are plain LSTM and GRU now, with another layout of their weights."""

from __future__ import annotations

from collections.abc import Iterator

from ...model import layer_facts
from ...model.graph import Component
from ...tensors import recipes
from ..interface import Migration, Note, Pass
from ..old_weights import OldWeight


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    old = layer.class_name
    if old in ("CuDNNLSTM", "CuDNNGRU") and old not in migration.custom:
        layer.settings.update(activation="tanh", recurrent_activation="sigmoid")
        if old == "CuDNNGRU":
            layer.settings["reset_after"] = True
        layer.class_name = old.removeprefix("CuDNN")
        yield Note(f"{old} is {layer.class_name} now, with another layout of its weights.")


def from_cudnn_layout(weights: list[OldWeight], kind: str) -> list[OldWeight]:
    """cuDNN has each gate's matrix transposed in memory, and two biases end to end."""
    gates = len(layer_facts.of(kind).gates)
    if gates < 2 or [len(weight.shape) for weight in weights] != [2, 2, 1]:
        return weights
    *kernels, bias = weights
    width = kernels[0].shape[1]
    if bias.shape != (2 * width,) or width % gates:
        return weights
    converted, units = [], width // gates
    for kernel in kernels:
        rows = kernel.shape[0]
        recipe = recipes.rearranged(kernel.recipe, (0, 1), (rows, gates, units))
        recipe = recipes.rearranged(recipe, (1, 0, 2), (gates, units, rows))
        recipe = recipes.rearranged(recipe, (2, 0, 1), kernel.shape)
        converted.append(kernel._replace(recipe=recipe))
    both = bias._replace(recipe=recipes.rearranged(bias.recipe, (0,), (2, width)), shape=(2, width))
    if kind == "LSTMCell":
        both = both._replace(recipe=recipes.Summed(both.recipe), shape=(width,))
    return [*converted, both]


PASS = Pass("cudnn_layer", _rewrite)

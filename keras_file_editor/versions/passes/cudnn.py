"""The CuDNN layers are plain LSTM and GRU now, with another layout of their weights."""

from __future__ import annotations

from collections.abc import Iterator

from ...model import layer_facts
from ...model.graph import Component
from ...model.owned import OwnedWeight
from ...tensors import recipes
from ..interface import Migration, Note, Pass


def _rewrite(layer: Component, migration: Migration) -> Iterator[Note]:
    old = layer.class_name
    if old in ("CuDNNLSTM", "CuDNNGRU") and old not in migration.custom:
        layer.settings.update(activation="tanh", recurrent_activation="sigmoid")
        if old == "CuDNNGRU":
            layer.settings["reset_after"] = True
        layer.class_name = old.removeprefix("CuDNN")
        yield Note(f"{old} is {layer.class_name} now, with another layout of its weights.")


def _with_gates_transposed(kernel: OwnedWeight, gates: int) -> OwnedWeight:
    """The kernel with each gate's block of (rows, units) read as (units, rows) and transposed."""
    rows, units = kernel.shape[0], kernel.shape[1] // gates

    def transposed(recipe: recipes.Recipe) -> recipes.Recipe:
        recipe = recipes.Reshaped(recipe, (rows, gates, units))
        recipe = recipes.rearranged(recipe, (1, 0, 2), (gates, units, rows))
        return recipes.rearranged(recipe, (2, 0, 1), kernel.shape)

    return kernel.rewritten(transposed)


def from_cudnn_layout(weights: list[OwnedWeight], kind: str) -> list[OwnedWeight]:
    """A CuDNN cell's weights in a plain LSTM's or GRU's layout. Any other weights stay as they are.

    cuDNN has each gate's matrix transposed in memory, and two biases end to end. A GRU keeps both
    biases, and an LSTM gets their sum.
    """
    gates = len(layer_facts.of(kind).gates)
    # Only an LSTM's or a GRU's cell has several gates, with two kernels and a flat bias.
    if gates < 2 or [len(weight.shape) for weight in weights] != [2, 2, 1]:
        return weights
    *kernels, bias = weights
    width = kernels[0].shape[1]  # gates * units. A plain cell's flat bias is only that long.
    if bias.shape != (2 * width,) or width % gates:
        return weights
    new_bias = bias.rewritten(lambda of: recipes.Reshaped(of, (2, width)))
    if kind == "LSTMCell":
        new_bias = new_bias.rewritten(recipes.Summed)
    return [*(_with_gates_transposed(kernel, gates) for kernel in kernels), new_bias]


PASS = Pass("cudnn_layer", _rewrite)

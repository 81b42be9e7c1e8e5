import keras
import pytest
from keras import layers as L
from models import chain, opened

from keras_file_editor.base import names
from keras_file_editor.model import layer_facts
from keras_file_editor.runtime.record import describe

LAYERS = {
    "dense": lambda: L.Dense(2, use_bias=False),
    "einsum": lambda: L.EinsumDense("abc,cd->abd", (4, 2), bias_axes="d"),
    "separable": lambda: L.SeparableConv1D(2, 2),
    "depthwise": lambda: L.DepthwiseConv1D(2),
    "transposed": lambda: L.Conv1DTranspose(2, 2),
    "batch norm": lambda: L.BatchNormalization(scale=False),
    "layer norm": lambda: L.LayerNormalization(center=False),
    "group norm": lambda: L.GroupNormalization(2),
    "normalization": lambda: L.Normalization(),
    "prelu": lambda: L.PReLU(),
    "bidirectional": lambda: L.Bidirectional(L.GRU(2)),
    "stacked": lambda: L.RNN([L.LSTMCell(2), L.SimpleRNNCell(2, use_bias=False)]),
    "wrapped": lambda: L.TimeDistributed(L.Dense(2)),
    "spectral": lambda: L.SpectralNormalization(L.Dense(2)),
    "attention": lambda: lambda x: L.MultiHeadAttention(2, 2)(x, x),
    "grouped": lambda: lambda x: L.GroupQueryAttention(2, 2, 1)(x, x),
}


@pytest.mark.parametrize("kind", [*LAYERS, "int8", "float8"])
def test_the_config_gives_each_weight_the_name_that_keras_does(kind):
    model = chain((4, 4), LAYERS.get(kind, LAYERS["dense"])())
    if kind not in LAYERS:
        model.quantize(kind)
    saved, live = opened(model)._view.root, describe(model).root
    roles = [{path: w.role for path, w in root.all_weights().items()} for root in (saved, live)]
    assert roles[0] == roles[1]


def test_keys_are_spelled_as_keras_spells_them():
    for name in {*dir(keras.layers), *layer_facts.BUILT_IN_CLASSES, "MyGPT2Block", "_Private"}:
        assert names.class_key(name) == keras.src.utils.naming.to_snake_case(name)

"""What an older reader would fail on is refused, and the reader after it takes the same model."""

import keras
import pytest
from keras import layers as L
from models import opened

from keras_file_editor import RepairError


def unlike_directions():
    return L.Bidirectional(L.LSTM(2, trainable=False), backward_layer=L.GRU(2, go_backwards=True))


def twice(layer):
    return lambda x: layer(layer(x))


# {the words of the refusal: (input shape, body, the last reader with the limit, the next one)}
CASES = {
    "so narrow an image": ((1, 9, 1), lambda x: L.CenterCrop(4, 2)(x), "3.4", "3.5"),
    "another axis than -1": ((4, 4), lambda x: L.GroupNormalization(2, 1)(x), "2.12", "2.13"),
    "on two shapes": ((2, 3, 4), lambda x: twice(L.TimeDistributed(L.Flatten()))(x), "2.15", "3.8"),
    "unroll": ((None, 4), lambda x: L.GRU(2, unroll=True)(x), "2.15", "3.0"),
    "unlike directions": ((3, 4), lambda x: unlike_directions()(x), "2.15", "3.0"),
    "a column": ((1,), lambda x: L.CategoryEncoding(3, "one_hot")(x), "3.3", "3.4"),
    "its scores": (
        (3, 4),
        lambda x: L.Attention()([x, x], return_attention_scores=True)[1],
        "3.7",
        "3.8",
    ),
    "in width": ((3, 4), lambda x: L.MultiHeadAttention(1, 2)(x, L.Dense(2)(x)), "3.6", "3.7"),
    "output_shape": (
        (3, 4),
        lambda x: L.MultiHeadAttention(1, 2, output_shape=(3,))(x, x),
        "3.6",
        "3.7",
    ),
}


def name_for(version):
    return "old.h5" if version.startswith("2") else "old.keras"


@pytest.mark.parametrize("words", CASES)
def test_a_limit_holds_up_to_its_release(words):
    shape, body, limited, free = CASES[words]
    x = keras.Input(shape)
    editor = opened(keras.Model(x, body(x)))
    with pytest.raises(RepairError, match=words):
        editor.save(name_for(limited), keras_version=limited)
    editor.save(name_for(free), keras_version=free)

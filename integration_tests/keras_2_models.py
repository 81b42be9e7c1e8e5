"""Writes Keras 2 models that are easy to repair wrongly. It needs tf_keras.

python keras_2_models.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from generator.choices import L, keras
from generator.graphs import randomize
from random_models import record, save
from read_models import predict

NUMBERS = np.random.default_rng(0)
TOKENS = np.array([[0, 0, 3, 1, 4], [2, 7, 0, 0, 0], [0, 0, 0, 0, 0]], "int32")
STEPS = NUMBERS.normal(size=(3, 5, 4)).astype("float32")
IMAGES = NUMBERS.normal(size=(3, 6, 7, 3)).astype("float32")
PIXELS = NUMBERS.integers(0, 255, IMAGES.shape).astype("uint8")
TEXTS = np.array([["the cat sat"], ["the mat"], ["a cat on a cat"]])


def embedded(tokens):
    return L.Embedding(9, 4, mask_zero=True)(tokens)


def attention_scores_of_masked_steps(tokens):
    x = embedded(tokens)
    return L.MultiHeadAttention(2, 2)(x, x, return_attention_scores=True)


def attention_to_nothing_by_its_own_mask(x):
    return L.MultiHeadAttention(2, 2, dropout=0.1)(x, x, attention_mask=L.Dot(2)([x, x]) > 4)


def causal_attention_to_padding(tokens):
    x = embedded(tokens)
    return L.MultiHeadAttention(2, 2, dropout=0.1)(tf.tanh(x), x, use_causal_mask=True)


def attention_to_earlier_steps(x):
    return L.MultiHeadAttention(2, 2, dropout=0.1)(
        x, x, attention_mask=tf.constant(np.tri(5, k=-1, dtype=bool))
    )


def adapted_buckets(x):
    layer = L.Discretization(num_bins=3)
    layer.adapt(np.linspace(-1.01, 1.2, 50))
    return L.Embedding(3, 2)(layer(x))


def between_functions(x):
    return L.Lambda(lambda y: y / y.shape[1])(L.EinsumDense("...a,ab->...b", 2)(x * 2))


def bag_of_words(mode):
    def model(texts):
        layer = L.TextVectorization(output_mode=mode)
        layer.adapt(TEXTS[:2])
        return L.LayerNormalization()(layer(texts))

    return model


def with_a_loss_branch(x):
    hidden = L.Dense(2, "hard_sigmoid")(x)
    model = keras.Model(x, hidden)
    model.add_loss(tf.reduce_mean(L.Dense(1)(hidden) ** 2))
    return model


def in_a_row(*makers):
    return lambda x: keras.Sequential([x, *(make() for make in makers)])


def backwards_cells():
    cells = [L.GRUCell(2, recurrent_activation="hard_sigmoid") for _ in range(2)]
    return L.Bidirectional(L.RNN(cells, go_backwards=True))


def one_nested_layer():
    return keras.Sequential([L.Dense(4)])


def look_alikes(x):
    """Keras 3 lists the two Embeddings in another order than Keras 2."""
    state = L.SimpleRNN(4)(first := embedded(x))
    return L.GRU(4)(embedded(x), state), L.GlobalMaxPooling1D()(first)


CASES = {
    "scores.h5": (attention_scores_of_masked_steps, TOKENS),
    "own_mask.h5": (attention_to_nothing_by_its_own_mask, STEPS),
    "causal.h5": (causal_attention_to_padding, TOKENS),
    "multi_hot.keras": (bag_of_words("multi_hot"), TEXTS),
    "tf_idf.saved_model": (bag_of_words("tf_idf"), TEXTS),
    "loss_branch.saved_model": (with_a_loss_branch, STEPS),
    "loss_branch_2.h5": (with_a_loss_branch, STEPS),
    "loss_branch_3.weights.h5": (with_a_loss_branch, STEPS),
    "cells.keras": (in_a_row(backwards_cells), STEPS),
    "cells_2.saved_model": (in_a_row(backwards_cells), STEPS),
    "nested.hdf5": (in_a_row(lambda: L.Dense(4, use_bias=False), one_nested_layer), STEPS),
    "look_alikes.ckpt": (look_alikes, TOKENS),
    "causal_2.saved_model": (lambda x: L.SeparableConv1D(2, 2, padding="causal")(x), STEPS),
    "augmented.saved_model": (
        lambda x: L.Dense(2)(L.RandomHeight(0.2)(L.RandomCrop(3, 4)(L.RandomFlip()(x)))),
        IMAGES,
    ),
    "dots.h5": (lambda x: L.PReLU()(L.EinsumDense("...a,ab->...b", 2)(x)), IMAGES),
    "dots_2.h5": (between_functions, IMAGES),
    "constant_mask.h5": (attention_to_earlier_steps, STEPS),
    "constant_mask_2.h5": (lambda tokens: attention_to_earlier_steps(embedded(tokens)), TOKENS),
    "nearest.h5": (lambda x: 0 - L.Resizing(3, 3, "nearest")(x), PIXELS),
    "frames.h5": (lambda x: L.TimeDistributed(L.Resizing(3, 3))(x), PIXELS[:, None]),
    "doubled.h5": (L.Lambda(lambda x: tf.image.resize(x, tf.shape(x)[1:3] * 2)), IMAGES),
    "stacked.h5": (L.Lambda(lambda x: x[..., :2] @ tf.stack([[1.0, 2.0], [3.0, 4.0]], 1)), STEPS),
    "buckets.saved_model": (adapted_buckets, STEPS),
    "twice.h5": (L.TimeDistributed(L.TimeDistributed(L.Lambda(lambda x: x * 2))), IMAGES),
    # Keras 2 cannot load these two, so the random models leave them out.
    "spectral.h5": (lambda x: L.SpectralNormalization(L.Dense(2))(x), STEPS),
    "spectral_2.keras": (lambda x: L.SpectralNormalization(L.Dense(2))(x), STEPS),
    "tensordot.h5": (lambda x: tf.tensordot(x, np.ones((4, 2), "float32"), 1), STEPS),
}

if __name__ == "__main__":
    for name, (make, data) in CASES.items():
        keras.backend.clear_session()
        source = keras.Input(data.shape[1:], dtype="string" if data is TEXTS else data.dtype.name)
        made = make(source)
        model = made if isinstance(made, keras.Model) else keras.Model(source, made)
        randomize(model, NUMBERS)
        save(model, path := Path(sys.argv[1], name))
        record(path, [data], predict(model, [data]))

"""Writes `keras3/`, under the release of Keras 3 that each file is named for."""

import sys

import keras
import numpy as np
from keras import layers as L

TOKENS = np.array([[1, 2, 3, 0, 0], [4, 5, 0, 0, 0]], "int32")
IMAGES = np.random.default_rng(0).uniform(0, 255, (2, 4, 4, 3)).astype("float32")


def embedded(x):
    return L.Embedding(6, 3, mask_zero=True)(x)


def attended(x):
    steps = embedded(x)
    mixed = L.MultiHeadAttention(1, 2, dropout=0.1, bias_initializer="ones")(steps, steps)
    return L.GlobalAveragePooling1D()(L.Add()([steps, mixed]))


def nested(x):
    inner = keras.Input(x.shape[1:])
    model = keras.Model(inner, L.Conv2D(2, 1)(inner))
    return keras.Sequential([keras.Input(x.shape[1:]), model, L.GlobalAveragePooling2D()])(x)


MODELS = {
    "stacked": (TOKENS, lambda x: L.GRU(2)(L.GRU(2, return_sequences=True)(embedded(x)))),
    "merged": (TOKENS, lambda x: L.GRU(2)(L.Multiply()([embedded(x), embedded(x)]))),
    "attended": (TOKENS, attended),
    "augmented": (IMAGES, L.RandomBrightness(0.9)),
    "nested": (IMAGES, nested),
    "resized": (IMAGES.astype("uint8"), L.Resizing(3, 3)),  # Kept as k3.3_resized.keras.
    "cropped": (IMAGES, L.RandomCrop(2, 3)),
}
release = ".".join(keras.__version__.split(".")[:2])
for name in sys.argv[1:]:
    data, body = MODELS[name]
    source = keras.Input(data.shape[1:], dtype=data.dtype.name)
    model = keras.Model(source, body(source))
    model.save(f"keras3/{release}_{name}.keras")
    np.savez(f"keras3/{release}_{name}.io.npz", x0=data, y0=model(data, training=False))

"""Train a model, refactor it, watch Keras fail to load the checkpoint, and repair it."""

import contextlib
import os
import tempfile

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras
import numpy as np
from keras import layers

from keras_file_editor import KerasFileEditor


def original():
    return keras.Sequential(
        [keras.Input((8,)), layers.Dense(16, "relu"), layers.Dense(12, "relu"), layers.Dense(1)]
    )


def refactored():
    """The same network, with its first two layers gathered into a backbone."""
    backbone = keras.Sequential(
        [layers.Dense(16, "relu"), layers.Dense(12, "relu")], name="backbone"
    )
    return keras.Sequential([keras.Input((8,)), backbone, layers.Dense(1)])


x = np.random.default_rng(0).normal(size=(256, 8)).astype("float32")
old, new = original(), refactored()
old.compile("adam", "mse")
old.fit(x, x.sum(axis=1), epochs=3, verbose=0)

with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    saved, fixed = "old.keras", "fixed.keras"
    old.save(saved)
    try:
        new.load_weights(saved)
    except ValueError as error:
        print("Keras:", str(error).partition(" Example")[0], "\n")

    with KerasFileEditor(saved) as editor:
        editor.compare(new)
        print(f"\n{editor.repair(new)}\n")
        assert editor.verify().ok
        editor.save(fixed)
    loaded = keras.saving.load_model(fixed)

np.testing.assert_array_equal(loaded.predict(x, verbose=0), old.predict(x, verbose=0))
print("The repaired model's predictions equal the original's.")

"""Checkpoints from Keras's own `OrbaxCheckpoint`."""

import os
import random
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers as L

from keras_file_editor import KerasFileEditor, KerasFileError
from keras_file_editor.cli import run

pytest.importorskip("orbax.checkpoint")
TOKENS, TARGETS = np.arange(20).reshape(4, 5) % 9, np.ones((4, 3))


class Gated(L.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=(3,), name="gain")
        self.bend = self.add_weight(shape=(3,), name="bend")
        self.project = L.Dense(3, name="inner")
        self.project.build(shape)

    def call(self, x):
        return self.project(x) * self.gain + self.bend


def mixed(last):
    tokens, steps = keras.Input((5,), dtype="int32"), keras.Input((5, 3))
    x = L.Bidirectional(L.LSTM(2, return_sequences=True))(L.Embedding(9, 4)(tokens))
    x = L.MultiHeadAttention(2, 2)(x, x)
    x = keras.Sequential([L.Dense(3), L.BatchNormalization(), L.Dropout(0.1)])(x)
    x = keras.Model(steps, L.TimeDistributed(L.Dense(3))(steps))(x)
    return keras.Model(tokens, last(L.RNN([L.GRUCell(3), L.GRUCell(3)])(x)))


def small():
    return keras.Sequential([keras.Input((5,)), L.Dense(3, name="a"), L.Dense(3, name="b")])


def trained(model, optimizer="adam", **options):
    model.compile(optimizer, "mse")
    saving = keras.callbacks.OrbaxCheckpoint(
        os.path.abspath("run"), max_to_keep=2, save_on_background=False, **options
    )
    model.fit(TOKENS, TARGETS, epochs=2, verbose=0, callbacks=[saving])
    return model


def test_the_latest_step_becomes_the_same_model():
    model = trained(mixed(L.Dense(3)))
    assert run(["compare", "run"]) == 0
    assert run(["repair", "run", "-o", "m.keras"]) == 0
    np.testing.assert_allclose(keras.saving.load_model("m.keras")(TOKENS), model(TOKENS), atol=1e-6)
    assert run(["diff", "run/0", "run/1"]) == 1


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Adam", {"amsgrad": True, "gradient_accumulation_steps": 2}),
        ("RMSprop", {"momentum": 0.9, "centered": True}),
        *((kind, {}) for kind in ("Adadelta", "Adamax", "Nadam", "Ftrl")),
    ],
)
def test_the_optimizer_comes_along(kind, options):
    model = trained(small(), getattr(keras.optimizers, kind)(**options))
    KerasFileEditor("run").save("m.keras")
    loaded = keras.saving.load_model("m.keras").optimizer.variables
    for got, wanted in zip(loaded, model.optimizer.variables, strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("weights_only", [False, True])
def test_layers_that_no_config_describes_are_paired_by_name(weights_only):
    model = trained(mixed(Gated()), save_weights_only=weights_only)
    wanted, editor = model(TOKENS), KerasFileEditor("run")
    model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
    editor.repair(model)
    editor.save("m.weights.h5")
    model.load_weights("m.weights.h5")
    np.testing.assert_allclose(model(TOKENS), wanted, atol=1e-6)


def test_damage_raises_only_our_errors():
    trained(small())
    rng, refused = random.Random(0), 0
    for _ in range(60):
        shutil.rmtree("hurt", ignore_errors=True)
        files = [
            path for path in shutil.copytree("run/1", Path("hurt")).rglob("*") if path.is_file()
        ]
        path = rng.choice(sorted(files))
        data = bytearray(path.read_bytes())
        data[rng.randrange(len(data) or 1) :] = rng.choice([b"", b"0", rng.randbytes(9)])
        path.write_bytes(data)
        try:
            with KerasFileEditor("hurt") as editor:
                editor.save("m.keras")
        except KerasFileError:
            refused += 1
    assert refused > 10


def test_lora_is_merged_into_its_kernel():
    model = small()
    model.get_layer("a").enable_lora(2)
    trained(model)
    assert run(["repair", "run", "-o", "m.keras"]) == 0
    np.testing.assert_allclose(keras.saving.load_model("m.keras")(TOKENS), model(TOKENS), atol=1e-5)

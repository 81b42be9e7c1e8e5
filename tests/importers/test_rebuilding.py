"""Models that are rebuilt from a traced graph. TensorFlow's own results are the oracle."""

import os
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from models import DATA, changes_the_model

from keras_file_editor import KerasFileEditor, KerasFileError, Original, Plan, RepairError
from keras_file_editor.importers.graphs.lowering.tensorflow import HANDLERS

tf = pytest.importorskip("tensorflow")
keras_2 = pytest.importorskip("tf_keras")

CODE = """
import tensorflow as tf
import tf_keras as keras

class Block(keras.layers.Layer):
    def build(self, shape):
        self.attention = keras.layers.MultiHeadAttention(2, 2)
        self.drop, self.norm = keras.layers.Dropout(0.25), keras.layers.LayerNormalization()
        self.gain = self.add_weight("gain", shape[-1:])

    def call(self, x):
        return self.norm(x * self.gain + self.drop(self.attention(x, x, use_causal_mask=True)))
"""


def drawn(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def result(editor):
    editor.save("out.keras")
    return keras.saving.load_model("out.keras")


def repaired(path="saved", **options):
    editor = KerasFileEditor(path, **options)
    editor.repair()
    return result(editor)


def assert_close(got, wanted):
    np.testing.assert_allclose(keras.ops.convert_to_numpy(got), wanted, atol=2e-5, rtol=1e-4)


def saved_function(function, shape=(None, None, 4), path="saved", seed=0):
    """`function` gets the input and a trainable (4, 4) matrix."""
    module = tf.Module()
    module.w = tf.Variable(np.random.default_rng(seed).normal(size=(4, 4)).astype("float32"))
    traced = tf.function(lambda x: function(x, module.w), input_signature=[tf.TensorSpec(shape)])
    tf.saved_model.save(module, path, traced)
    return traced


def with_a_block():
    Path("my_layers.py").write_text(CODE)
    exec(CODE, scope := {})
    x = keras_2.Input((None, 4))
    y = scope["Block"](name="block")(keras_2.layers.GaussianNoise(1.0, name="noise")(x))
    return keras_2.Model(x, keras_2.layers.Dense(2, name="head")(y))


FUNCTIONS = {
    "fold and unfold": lambda x, w: tf.reshape(tf.reshape(x, (-1, 4)) @ (w * w), tf.shape(x)),
    "positions": lambda x, w: x + tf.cast(tf.range(2, tf.shape(x)[1] + 2), "float32")[:, None],
    "cut a table": lambda x, w: x[:, :3] + tf.tile(w, (9, 1))[: tf.shape(x[:, :3])[1]],
    "causal mask": lambda x, w: tf.linalg.band_part(tf.matmul(x, x, transpose_b=True), -1, 0),
    "token": lambda x, w: tf.concat([tf.tile(w[None, :1], (tf.shape(x)[0], 1, 1)), x], 1),
    "divide by a size": lambda x, w: tf.reduce_sum(x, 1) / tf.cast(tf.shape(x)[1], "float32"),
    "gather by sample": lambda x, w: tf.gather(x, tf.argmax(x[..., 0], 1), batch_dims=1),
    "dilated": lambda x, w: tf.nn.convolution(x, tf.stack([w, -w]), 1, "SAME", dilations=2),
    "count": lambda x, w: tf.math.bincount(
        tf.argmax(x, -1, tf.int32), minlength=4, maxlength=4, dtype=tf.float32, axis=-1
    ),
    "diagonal": lambda x, w: tf.linalg.diag_part(tf.matmul(x, x, transpose_b=True)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_free_sizes_stay_free(name):
    traced, x = saved_function(FUNCTIONS[name]), drawn(5, 6, 4)
    assert_close(repaired().predict(x, verbose=0), traced(x))


def test_a_plain_pattern_becomes_a_layer():
    saved_function(lambda x, w: tf.nn.relu(tf.tensordot(x, w, 1)))
    (dense,) = repaired().layers[1:]
    assert isinstance(dense, keras.layers.Dense) and dense.get_config()["activation"] == "relu"


@pytest.mark.parametrize("axis", [None, -1])
def test_a_squeeze_that_would_drop_a_batch_of_one_is_noted(axis):
    traced = saved_function(lambda x, w: tf.squeeze(x @ w[:, :1], axis), shape=(None, 4))
    editor = KerasFileEditor("saved")
    notes = " ".join(editor.repair().notes)
    model = result(editor)
    assert_close(model(drawn(3, 4)), traced(drawn(3, 4)))
    differs_for_one = tuple(model(drawn(1, 4)).shape) != tuple(traced(drawn(1, 4)).shape)
    assert differs_for_one == (axis is None)
    assert ("a batch of one sample" in notes) == differs_for_one


def test_noise_stays_noise():
    saved_function(lambda x, w: x + 3 * tf.random.normal(tf.shape(x)))
    noise = repaired().predict(np.zeros((20, 50, 4)), verbose=0)
    assert 2.8 < noise.std() < 3.2


def test_a_custom_layer_becomes_a_model_of_its_name_that_trains():
    (old := with_a_block()).save("saved")
    new, x = repaired(), drawn(2, 5, 4)
    assert_close(new(x), old(x))
    assert [layer.name for layer in new.layers[1:]] == ["noise", "block", "head"]
    inside = {type(layer).__name__: layer for layer in new.get_layer("block").layers}
    assert inside["Dropout"].rate == 0.25 and "MultiHeadAttention" in inside
    before = [np.array(weight) for weight in new.trainable_weights]
    assert sum(map(np.size, before)) == old.count_params()
    new.compile("sgd", "mse")
    new.train_on_batch(x, drawn(2, 5, 2))
    assert sum(not np.array_equal(a, b) for a, b in zip(before, new.trainable_weights)) > 10


def test_a_recurrent_layer_is_found_in_a_graph_without_a_config():
    old = keras_2.Sequential([keras_2.Input((None, 4)), keras_2.layers.LSTM(3, go_backwards=True)])
    old.export("saved")
    assert_close(repaired()(drawn(2, 5, 4)), old(drawn(2, 5, 4)))


def test_a_masked_loop_that_goes_backwards_is_right_at_every_gap():
    cell = keras_2.layers.GRU(3, return_sequences=True, recurrent_activation="hard_sigmoid")
    layers = [keras_2.layers.Masking(), keras_2.layers.Bidirectional(cell)]
    old, x = keras_2.Sequential([keras_2.Input((6, 4)), *layers]), drawn(2, 6, 4)
    x[0, 0] = x[1, 2] = 0
    old.export("saved")
    assert_close(repaired()(x), old(x))


class Doubled(keras_2.layers.Layer):
    def call(self, x):
        return 2 * x


@pytest.mark.parametrize(("masked_id", "is_ever_drawn"), [(0, True), (777, False)])
def test_an_attention_keeps_its_masks(masked_id, is_ever_drawn):
    given = keras_2.Input((5,), dtype="int32")
    ids = tf.abs(given - masked_id)
    query = keras_2.layers.Embedding(1000, 4, "normal", mask_zero=True)(ids)
    value = keras_2.layers.Embedding(1000, 4, "normal", mask_zero=True)(ids[:, ::-1])
    old = keras_2.Model(given, Doubled()(keras_2.layers.Attention(name="it")([query, value])))
    old.save("saved")
    new, x = repaired(), np.array([[3, masked_id, 4, 5, masked_id]], "int32")
    assert_close(new(x), old(x))
    # If no drawn id is masked, nothing shows which mask is the query's. Operations are sure.
    assert isinstance(new.get_layer("it"), keras.layers.Attention) == is_ever_drawn


def test_free_sizes_are_not_raised_without_end():
    def fails_at_any_size(x, w):
        return tf.reshape(x, (-1, 1_000_003)) * w[0, 0]

    saved_function(fails_at_any_size, shape=(None, None, None, None, 2))
    with pytest.raises(RepairError, match="does not work on drawn inputs"):
        repaired()


def test_all_that_is_unknown_is_named_with_its_place():
    def function(x, w):
        with tf.name_scope("decoder"):
            x = x + tf.cast(tf.unique(x[0, 0])[1], x.dtype)
        with tf.name_scope("head"):
            return tf.math.lgamma(x * x + 1)

    saved_function(function)
    with pytest.raises(RepairError, match="Unique in 'decoder'; Lgamma in 'head'"):
        KerasFileEditor("saved").repair()


def test_a_wrong_handler_is_caught_by_the_check(monkeypatch):
    saved_function(lambda x, w: tf.sin(x))
    monkeypatch.setitem(HANDLERS, "Sin", lambda op, x: x)
    with pytest.raises(RepairError, match="differs"):
        KerasFileEditor("saved").repair()


def test_a_graph_that_touches_files_is_never_run():
    def function(x, w):
        tf.io.write_file("marker", "ran")
        return x @ w

    saved_function(function)
    for verb in "repair", "verify":
        with pytest.raises(KerasFileError, match="WriteFile"):
            getattr(KerasFileEditor("saved"), verb)()
    assert not os.path.exists("marker")


def test_a_variable_that_each_call_changes_is_refused():
    saved_function(lambda x, w: x @ w.assign_add(tf.ones((4, 4))))
    with pytest.raises(RepairError, match="changes its variable"):
        KerasFileEditor("saved").repair()


@changes_the_model
def test_planning_runs_nothing_and_says_so(monkeypatch):
    saved_function(lambda x, w: tf.sin(x @ w))
    monkeypatch.setattr(tf.compat.v1, "Session", None)
    assert "not checked" in str(KerasFileEditor("saved").plan_repair())


def test_a_plan_fits_other_weights_but_no_other_constant():
    saved_function(lambda x, w: 2 * x @ w)
    KerasFileEditor("saved").repair().save("plan.json")
    traced = saved_function(lambda x, w: 2 * x @ w, path="later", seed=1)
    (editor := KerasFileEditor("later")).apply(Plan.load("plan.json"))
    assert_close(result(editor)(drawn(2, 3, 4)), traced(drawn(2, 3, 4)))
    saved_function(lambda x, w: 3 * x @ w, path="other")
    with pytest.raises(RepairError, match="constant"):
        KerasFileEditor("other").apply("plan.json")


def test_verify_names_the_first_layer_that_differs_from_the_graph():
    with_a_block().save("saved")
    (editor := KerasFileEditor("saved")).repair()
    assert editor.verify().other_side == "the graph of saved"
    editor.replace_weight("head", "kernel", np.ones((4, 2), "float32"))
    assert editor.verify().first_difference.layer == "head"


def test_an_original_traces_and_runs_a_legacy_file():
    (old := with_a_block()).save("old.h5")
    with pytest.raises(RepairError, match=r"Original.*no sandbox"):
        KerasFileEditor("old.h5").repair()
    editor = KerasFileEditor("old.h5", original=Original(imports=["my_layers.py"]))
    editor.repair().save("plan.json")
    assert_close(result(editor)(drawn(2, 5, 4)), old(drawn(2, 5, 4)))
    editor.replace_weight("head", "kernel", np.ones((4, 2), "float32"))
    checked = editor.verify()
    assert checked.first_difference.layer == "head" and "tf_keras" in checked.other_side

    old.set_weights([weight + 0.1 for weight in old.get_weights()])
    old.save("later.h5")
    (later := KerasFileEditor("later.h5")).apply("plan.json")
    assert_close(result(later)(drawn(2, 5, 4)), old(drawn(2, 5, 4)))


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "cannot be started"),
        ("echo 'No module named tensorflow' >&2; exit 1", "exit code 1(?s:.*)No module named"),
        ("echo loading; sleep 60", "within 1 seconds(?s:.*)loading"),
    ],
)
@pytest.mark.skipif(sys.platform == "win32", reason="The stand-in for Python is a shell script.")
def test_a_python_that_fails_leaves_nothing_behind(script, message, monkeypatch):
    if script:
        Path("python").write_text(f"#!/bin/sh\n{script}\n")
        Path("python").chmod(0o755)
    Path("scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", "scratch")
    editor = KerasFileEditor(DATA / "k2.15_attention.h5", original=Original("./python", timeout=1))
    with pytest.raises(KerasFileError, match=message):
        editor.verify()
    assert not os.listdir("scratch")


def attention_with_keys_as_queries(x, first, second):
    scores = tf.matmul(x @ first, x @ first, transpose_b=True) / 2
    return tf.nn.softmax(scores) @ (x @ second) @ tf.constant(drawn(4, 4))


def normalization_with_gain_as_bias(x, first, second):
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
    return (centred * tf.math.rsqrt(variance + 1e-5) * first + first) @ second


@pytest.mark.parametrize(
    ("function", "shape"),
    [(attention_with_keys_as_queries, (4, 4)), (normalization_with_gain_as_bias, (4,))],
)
def test_a_variable_with_two_roles_in_one_layer_stays_one_weight(function, shape):
    class Tied(keras_2.layers.Layer):
        def build(self, _):
            self.first, self.second = self.add_weight("a", shape), self.add_weight("b", (4, 4))

        def call(self, x):
            return function(x, self.first, self.second)

    old = keras_2.Sequential([keras_2.Input((5, 4)), Tied()])
    old.save("saved")
    new = repaired()
    assert sum(np.prod(weight.shape) for weight in new.trainable_weights) == old.count_params()
    assert_close(new(drawn(2, 5, 4)), old(drawn(2, 5, 4)))

"""What a plan claims of predictions and of training. Keras 2 itself is the oracle."""

import keras
import numpy as np
import pytest

from keras_file_editor import KerasFileEditor, Plan, RepairError
from keras_file_editor.model.provenance import parse_version

tf = pytest.importorskip("tensorflow")
K2 = pytest.importorskip("tf_keras")
X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
obeys_training_arguments = pytest.mark.skipif(
    parse_version(keras.__version__) < (3, 16), reason="The model's own mode overrides them."
)


def saved(*layers, shape=(4,)):
    x = first = K2.Input(shape)
    for layer in layers:
        x = layer(x)
    model = K2.Model(first, x)
    model.save("old")
    return model


def repaired(path="old", **options):
    editor = KerasFileEditor(path, **options)
    plan = editor.repair()
    editor.save("new.keras")
    return keras.saving.load_model("new.keras", options.get("custom_objects")), plan


def test_the_plan_says_what_stands_behind_it():
    old = saved(K2.layers.Dense(3))
    old.save("old.h5")
    assert [repaired(path)[1].proof for path in ("old", "old.h5")] == ["run", "rules"]
    assert KerasFileEditor("old").plan_repair().proof == "rules"
    editor = KerasFileEditor("old.h5")
    with pytest.raises(RepairError, match="recorded outputs"):
        editor.repair(inputs=X, expected=old(X) + 1)
    assert not editor.history
    editor.repair(inputs=X, expected=old(X)).save("plan.json")
    assert Plan.load("plan.json").proof == "run"


def test_an_edit_comes_after_the_proof():
    saved(K2.layers.Dense(3, "softmax", name="head"))
    editor = KerasFileEditor("old")
    editor.update_layer("head", {"activation": None})
    plan = editor.repair()
    assert plan.proof == "run" and "After that came your edits" in str(plan)


def test_an_own_activation_with_a_built_in_s_name_is_rebuilt():
    def swish(x):
        return x * tf.sigmoid(1.702 * x)

    old = saved(K2.layers.Dense(3, swish, name="gated"))
    new, plan = repaired()
    np.testing.assert_allclose(new(X), old(X), atol=1e-5)
    assert "from the layer 'gated' on" in str(plan)


def test_an_own_class_with_a_built_in_s_name_is_rebuilt_or_refused():
    class LayerNormalization(K2.layers.Layer):
        def call(self, x):
            return x / (tf.math.reduce_std(x, -1, True) + 1e-6)

    old = saved(LayerNormalization(), K2.layers.Dense(2))
    old.save("old.h5")
    np.testing.assert_allclose(repaired()[0](X), old(X), atol=1e-4)
    with pytest.raises(RepairError, match="author's own"):
        repaired("old.h5")


class Block(K2.layers.Layer):
    """Drawn from the things that act in training. Each is called in one of three modes."""

    def __init__(self, seed):
        super().__init__()
        random = np.random.default_rng(seed)
        self.dense = K2.layers.Dense(
            4,
            lambda x: tf.maximum(x, -x / 3),
            kernel_regularizer=random.choice(["l1", "l2"]).item(),
        )
        self.norm = K2.layers.BatchNormalization()
        self.mode = [{}, {"training": False}][seed % 2]
        self.penalty = K2.regularizers.L1L2(*random.uniform(0, 0.1, 2).tolist())

    def build(self, shape):
        self.mix = self.add_weight("mix", (4, 4), regularizer=self.penalty)

    def call(self, x):
        return self.norm(self.dense(x), **self.mode) @ self.mix + x


@obeys_training_arguments
@pytest.mark.parametrize("seed", range(2))
def test_a_rebuilt_model_takes_the_same_training_step(seed):
    K2.utils.set_random_seed(seed)
    old = saved(Block(2 * seed), Block(2 * seed + 1))
    new, plan = repaired()
    assert "the same in a training run" in str(plan)
    old.compile(K2.optimizers.SGD(0.1), "mse")
    new.compile(keras.optimizers.SGD(0.1), "mse")
    assert new.train_on_batch(X, X) == pytest.approx(old.train_on_batch(X, X), rel=1e-4)
    np.testing.assert_allclose(new(X), old(X), atol=1e-4)


def test_dropout_and_noise_in_custom_code_come_back():
    class Noisy(K2.layers.Layer):
        def build(self, shape):
            self.noise = K2.layers.GaussianNoise(0.5)

        def call(self, x, training=None):
            x = self.noise(tf.tanh(x))
            return tf.sin(tf.nn.dropout(x, 0.25) if training else x)

    saved(Noisy())
    new, plan = repaired()
    kept = {type(layer).__name__: layer for layer in new._flatten_layers()}
    assert (kept["Dropout"].rate, kept["GaussianNoise"].stddev) == (0.25, 0.5)
    assert "the same in a training run" in str(plan)


def test_what_is_lost_of_training_is_named_with_its_layer():
    class Odd(K2.layers.Layer):
        def call(self, x, training=None):
            self.add_loss(tf.reduce_mean(x**2))
            x = tf.custom_gradient(lambda x: (tf.identity(x), lambda gradient: -gradient))(x)
            return x * (2.0 if training else 1.0)

    saved(Odd(name="odd"))
    notes = repaired()[1].notes
    for loss in "gradient", "add_loss", "In training":
        assert any(loss in note and "'odd'" in note for note in notes)


def test_the_line_that_freezes_attention_again_works():
    saved(lambda x: K2.layers.MultiHeadAttention(2, 2, trainable=False)(x, x), shape=(3, 4))
    model, plan = repaired()
    for note in (note for note in plan.notes if "unfreezes" in note):
        exec(note.split("`")[1], {"model": model})
    assert not model.trainable_weights


def test_a_mask_that_a_ported_layer_makes_is_kept():
    def padding(base, ops_any):
        class Pad(base):
            def call(self, x):
                return x * 1.0

            def compute_mask(self, x, mask=None):
                return ops_any(x)

        return Pad

    pad = padding(K2.layers.Layer, lambda x: tf.reduce_any(x != 0, -1))
    layers = pad(), K2.layers.GRU(2, return_sequences=True), K2.layers.GlobalAveragePooling1D()
    old = K2.Sequential([K2.Input((4, 2)), *layers])
    old.save("old.h5")
    ported = padding(keras.Layer, lambda x: keras.ops.any(keras.ops.not_equal(x, 0), -1))
    x = X.reshape(4, 4, 2) * np.float32([1, 1, 0, 0])[:, None]
    new, _ = repaired("old.h5", custom_objects={"Pad": ported})
    np.testing.assert_allclose(new(x), old(x), atol=1e-5)


def test_a_squeeze_that_could_change_values_is_refused():
    x = K2.Input((None, 1))
    K2.Model(x, tf.nn.softmax(tf.squeeze(x))).save("old.h5")
    with pytest.raises(RepairError, match="without an axis"):
        repaired("old.h5")


@pytest.mark.parametrize(
    ("name", "settings", "is_legacy", "path"),
    [
        ("SGD", {"momentum": 0.9}, False, "old"),
        ("SGD", {"momentum": 0.9}, True, "old"),
        ("SGD", {}, False, "old.h5"),
        ("RMSprop", {"momentum": 0.5, "centered": True}, True, "old"),
        ("RMSprop", {}, False, "old.h5"),
        ("Adagrad", {}, True, "old.h5"),
        ("Adadelta", {"learning_rate": 1.0}, True, "old.h5"),
        ("Adamax", {}, False, "old.h5"),
        ("Nadam", {}, False, "old"),
    ],
)
def test_training_resumes_with_each_optimizer(name, settings, is_legacy, path):
    K2.utils.set_random_seed(0)
    old = K2.Sequential([K2.Input((4,)), K2.layers.Dense(4, "tanh"), K2.layers.Dense(4)])
    optimizer = getattr(K2.optimizers.legacy if is_legacy else K2.optimizers, name)
    old.compile(optimizer(**{"learning_rate": 0.05, **settings}), "mse", run_eagerly=True)
    for _ in range(3):
        old.train_on_batch(X, X)
    old.save(path, save_traces=False)
    new, _ = repaired(path)
    for model in old, new:
        model.train_on_batch(X, X)
    np.testing.assert_allclose(new(X), old(X), atol=2e-4)


def test_the_sample_weight_that_is_printed_gives_the_masked_loss():
    ids = np.array([[1, 2, 0, 0], [3, 4, 5, 0]])
    steps = K2.layers.Embedding(6, 3, mask_zero=True), K2.layers.GRU(3, return_sequences=True)
    old = K2.Sequential([K2.Input((None,)), *steps, K2.layers.Dense(6, "softmax")])
    old.compile("sgd", "sparse_categorical_crossentropy")
    old.save("old.h5")
    new, plan = repaired("old.h5")
    mask = np.float32(ids != 0)
    is_named = any("sample_weight=mask / mask.mean()" in note for note in plan.notes)
    loss = new.test_on_batch(ids, ids, mask / mask.mean() if is_named else None)
    assert loss == pytest.approx(old.test_on_batch(ids, ids), rel=1e-4)


def test_metrics_on_one_of_two_outputs_still_evaluate():
    x = K2.Input((4,))
    old = K2.Model(x, [K2.layers.Dense(4, name=name)(x) for name in "ab"])
    old.compile("sgd", "mse", metrics={"b": "mae"})
    wanted = old.test_on_batch(X, [X, X], return_dict=True)
    old.save("old.h5")
    got = repaired("old.h5")[0].test_on_batch(X, [X, X], return_dict=True)
    assert got["b_mae"] == pytest.approx(wanted["b_mae"], rel=1e-4)


def test_a_subclassed_model_stays_compiled_and_its_lost_updates_are_named():
    class Centring(K2.Model):
        def build(self, shape):
            self.centre = self.add_weight("centre", (4,), trainable=False)
            self.dense = K2.layers.Dense(4)

        def call(self, x, training=None):
            result = self.dense(x - self.centre)
            if training:
                self.centre.assign(tf.reduce_mean(x, 0))
            return result

    old = Centring(name="centring")
    old.compile("adam", "mae")
    old.train_on_batch(X, X)
    old.save("old")
    new, plan = repaired()
    assert new.test_on_batch(X, X) == pytest.approx(old.test_on_batch(X, X), rel=1e-4)
    assert "'centring' changed a weight" in str(plan) and "Adam/" not in str(plan)


def test_an_own_loss_with_a_built_in_s_name_is_left_out():
    class Huber(K2.losses.Loss):
        def call(self, first, second):
            return tf.abs(first - second)

    old = K2.Sequential([K2.Input((4,)), K2.layers.Dense(4)])
    old.compile("sgd", Huber())
    old.save("old.h5")
    new, plan = repaired("old.h5")
    assert new.loss is None and "'Huber'" in str(plan)


@obeys_training_arguments
def test_dropout_for_predictions_does_not_wake_the_layers_after_it():
    x = K2.Input((4,))
    noisy = K2.layers.Dropout(1e-9)(K2.layers.Dense(4)(x), training=True)
    old = K2.Model(x, K2.layers.BatchNormalization()(noisy))
    old.save("old.h5")
    np.testing.assert_allclose(repaired("old.h5")[0](X), old(X), atol=1e-5)


@obeys_training_arguments
def test_dropout_after_a_frozen_backbone_still_acts():
    backbone = K2.Sequential([K2.layers.Dense(400), K2.layers.BatchNormalization()])
    backbone.trainable = False
    x = K2.Input((4,))
    K2.Model(x, K2.layers.Dropout(0.5)(backbone(x, training=False))).save("old.h5")
    assert 0.4 < np.mean(repaired("old.h5")[0](X, training=True) == 0) < 0.6


def test_a_rebuilt_sequential_gives_a_tensor_and_no_dict():
    class Twice(K2.layers.Layer):
        def call(self, x):
            return x * 2

    K2.Sequential([K2.Input((4,)), K2.layers.Dense(4), Twice()]).save("old")
    assert repaired()[0].predict_on_batch(X).shape == X.shape


def test_an_own_adamw_is_named():
    class AdamW(K2.optimizers.legacy.Adam):
        def get_config(self):
            return {**super().get_config(), "weight_decay": 0.05}

    old = K2.Sequential([K2.Input((4,)), K2.layers.Dense(2)])
    old.compile(AdamW(), "mse")
    old.save("old.h5")
    assert "not Keras's own" in str(repaired("old.h5")[1])

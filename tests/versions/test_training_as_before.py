"""A Keras 2 model has the same loss after its repair, once the printed lines have been run."""

import re

import keras
import numpy as np
import pytest

from keras_file_editor import KerasFileEditor

old_keras, tf = pytest.importorskip("tf_keras"), pytest.importorskip("tensorflow")
K = old_keras.layers
X = np.random.default_rng(0).normal(size=(6, 3, 4)).astype("float32")

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model")


def of_steps(function):
    given = old_keras.Input((3, 4))
    return old_keras.Model(given, function(given))


def repaired(old, path="old.h5"):
    """(the model, the plan as text)"""
    old.save(path)
    editor = KerasFileEditor(path)
    plan = str(editor.repair())
    editor.save("new.keras")
    model = keras.saving.load_model("new.keras")
    for line in re.findall(r"To train as before, run `(.*?)`", plan):
        exec(line, {"model": model, "keras": keras})
    return model, plan


def penalty():
    return {"activity_regularizer": old_keras.regularizers.l2(0.1)}


def two_heads(x):
    return [K.Dense(2, name="z")(x), K.Dense(2, name="a")(x)]


def nested_heads(x):
    inner = of_steps(two_heads)
    inner._name = "enc"
    return inner(x)


CASES = {
    "attention": (lambda x: K.MultiHeadAttention(2, 2, **penalty())(x, x), {}),
    "each step": (lambda x: K.TimeDistributed(K.Dense(2, **penalty()))(x), {}),
    "a plain recurrent layer": (lambda x: K.SimpleRNN(2, **penalty())(x), {}),
    "locally connected": (lambda x: K.LocallyConnected1D(2, 2, **penalty())(x), {}),
    "an idle regularizer": (lambda x: K.SeparableConv1D(2, 2, kernel_regularizer="l2")(x), {}),
    "one loss with two weights": (two_heads, {"loss_weights": [1, 0.2]}),
    "one weight of two": (two_heads, {"loss": ["mse", "mae"], "loss_weights": {"a": 3.0}}),
    "one loss of two": (two_heads, {"loss": {"a": "mse"}}),
    "a nested model's outputs": (nested_heads, {"loss": {"enc": "mse", "enc_1": "mae"}}),
    "an operation as an output": (
        lambda x: [tf.tanh(x), K.Dense(2, name="a")(x)],
        {"loss": {"tf.math.tanh": "mse", "a": "mae"}},
    ),
    "logits after a nested sigmoid": (
        lambda x: of_steps(K.Dense(1, "sigmoid"))(x),
        {"loss": old_keras.losses.BinaryCrossentropy(from_logits=True)},
    ),
    "logits after a softmax": (
        lambda x: K.Dense(2, "softmax")(x),
        {"loss": old_keras.losses.CategoricalCrossentropy(from_logits=True)},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_loss_is_the_same(name):
    old_keras.backend.clear_session()
    function, settings = CASES[name]
    old = of_steps(function)
    old.compile("sgd", **{"loss": "mse", **settings}, run_eagerly=True)
    targets = tf.nest.map_structure(lambda y: np.float32(y.numpy() > 0.5), old(-X))
    wanted = old.test_on_batch(X, targets, return_dict=True)["loss"]
    got = repaired(old)[0].test_on_batch(X, targets, return_dict=True)["loss"]
    np.testing.assert_allclose(got, wanted, rtol=1e-4)


def with_a_thawed_end(base):
    base.trainable = False
    base.layers[-1].trainable = True
    return old_keras.Sequential([old_keras.Input((3, 4)), base, K.Dense(2)])


def test_a_frozen_sequential_in_a_saved_model_freezes_all_its_layers():
    base = old_keras.Sequential([old_keras.Input((3, 4)), K.Dense(4), K.Dense(4)])
    assert len(repaired(with_a_thawed_end(base), "saved")[0].trainable_weights) == 2


def test_a_thawed_normalization_in_a_frozen_model_uses_the_batch_again():
    old = with_a_thawed_end(of_steps(lambda x: K.BatchNormalization()(K.Dense(4)(x))))
    new, _ = repaired(old)
    np.testing.assert_allclose(new(X, training=True), old(X, training=True), atol=1e-5)
    assert len(new.trainable_weights) == 2


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (lambda: K.TimeDistributed(K.BatchNormalization(), name="it"), "pooled all the steps"),
        (
            lambda: K.Dense(2, "hard_sigmoid", kernel_regularizer="l2", name="it"),
            "on unscaled weights",
        ),
    ],
)
def test_what_trains_otherwise_is_named(layer, words):
    assert re.search(f"'it'.*{words}", repaired(of_steps(layer()))[1])


def test_a_subclass_keeps_its_constraint_and_a_cell_its_regularizer():
    class Doubled(K.Dense):
        def call(self, x):
            return super().call(x) * 2.0

    class Cell(K.Layer):
        state_size = 3

        def build(self, shape):
            self.kernel = self.add_weight("kernel", (shape[-1], 3))
            self.loop = self.add_weight("loop", (3, 3), regularizer="l2")

        def call(self, x, states):
            output = tf.tanh(x @ self.kernel + states[0] @ self.loop)
            return output, [output]

    old = of_steps(lambda x: Doubled(2, kernel_constraint="non_neg")(K.RNN(Cell())(K.Masking()(x))))
    new, _ = repaired(old, "saved")
    np.testing.assert_allclose(sum(new.losses), sum(old.losses), rtol=1e-5)
    assert sum(weight.constraint is not None for weight in new.weights) == 1


def test_a_frozen_custom_layer_freezes_its_layers_and_a_lost_constraint_is_named():
    class Block(K.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.dense = K.Dense(4)

        def call(self, x):
            return self.dense(x)

    class Tied(K.Layer):
        def build(self, shape):
            self.encoder = K.Dense(3, kernel_constraint="unit_norm", name="encoder")

        def call(self, x):
            return tf.matmul(self.encoder(x), self.encoder.kernel, transpose_b=True)

    new, plan = repaired(of_steps(lambda x: Tied()(Block(trainable=False)(x))), "saved")
    assert sum(np.prod(weight.shape) for weight in new.trainable_weights) == 15
    assert "The constraint of 'encoder' is left out" in plan


def test_a_subclassed_model_without_a_training_argument_keeps_its_regularizer():
    class Net(old_keras.Model):
        def __init__(self):
            super().__init__()
            self.mix = self.add_weight("mix", (4, 2), regularizer="l2")

        def call(self, x):
            return x @ self.mix

    old = Net()
    old(X)
    np.testing.assert_allclose(sum(repaired(old, "saved")[0].losses), sum(old.losses), rtol=1e-5)


def test_the_line_that_freezes_attention_again_works():
    old = of_steps(lambda x: K.MultiHeadAttention(2, 2, trainable=False)(x, x))
    model, plan = repaired(old)
    for line in re.findall(r"To freeze it again, run `(.*?)`", plan):
        exec(line, {"model": model})
    assert not model.trainable_weights


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: old_keras.mixed_precision.LossScaleOptimizer(old_keras.optimizers.SGD(0.1)),
        lambda: old_keras.optimizers.legacy.SGD(
            old_keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5), decay=0.5
        ),
    ],
)
def test_an_optimizer_of_keras_2_takes_its_first_step(optimizer):
    old = of_steps(K.Dense(4))
    old.compile(optimizer(), "mse", run_eagerly=True)
    new, _ = repaired(old)
    for model in old, new:
        model.train_on_batch(X, -X)
    np.testing.assert_allclose(new(X), old(X), atol=1e-5)


def test_a_metric_keeps_the_short_name_that_callbacks_know():
    old = of_steps(K.Dense(4, "softmax"))
    old.compile("sgd", "mse", metrics=["ce"])
    targets = np.eye(4)[X.argmax(-1)]
    wanted = old.test_on_batch(X, targets, return_dict=True)
    new, _ = repaired(old)
    assert new.test_on_batch(X, targets, return_dict=True) == pytest.approx(wanted, rel=1e-4)

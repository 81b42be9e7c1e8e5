"""TFLite models and frozen graphs back into Keras. `data/export_models.py` wrote them."""

import keras
import numpy as np
import pytest
from keras import layers as L
from models import DATA, assert_predicts, randomize

from keras_file_editor import KerasFileEditor, RepairError

pytest.importorskip("ai_edge_litert")
pytest.importorskip("tensorflow")
FOLDER = DATA / "exports"
RECORDED = dict(np.load(FOLDER / "small.io.npz"))


def small(activation="relu"):
    images = keras.Input((8, 8, 3))
    x = L.Conv2D(4, 3, use_bias=False)(L.Rescaling(0.5)(images))
    x = L.ReLU(6.0)(L.BatchNormalization()(x))
    x = L.Add()([L.Conv2D(4, 1)(x), L.DepthwiseConv2D(3, padding="same", activation="tanh")(x)])
    x = L.BatchNormalization(epsilon=0.1)(L.MaxPooling2D()(x))
    x = L.Conv1D(4, 2, activation=activation)(L.Reshape((9, 4))(L.Activation("tanh")(x)))
    return keras.Model(images, L.Dense(3)(L.Flatten()(x)))


def repaired(name, model=None, **options):
    editor = KerasFileEditor(FOLDER / name)
    plan = editor.repair(model, **options)
    editor.save("out.keras")
    return keras.saving.load_model("out.keras"), plan


@pytest.mark.parametrize("name", ["small.tflite", "small.pb"])
def test_an_export_gives_a_model_of_real_layers(name):
    model, _ = repaired(name)
    assert_predicts(model, "exports/small")
    classes = {type(layer).__name__ for layer in model._flatten_layers() if layer.trainable_weights}
    assert classes >= {"Conv2D", "DepthwiseConv2D", "BatchNormalization", "Conv1D", "Dense"}


@pytest.mark.parametrize("name", ["small.tflite", "small.pb"])
def test_an_export_fills_its_model_and_leaves_the_given_one_alone(name):
    given = randomize(small())
    before = given.get_weights()
    model, plan = repaired(name, given)
    assert_predicts(model, "exports/small")
    assert ("change nothing" in str(plan)) == name.endswith(".tflite")
    assert all(map(np.array_equal, before, given.get_weights()))


def test_a_model_that_computes_something_else_is_refused():
    with pytest.raises(RepairError, match="does not fit this model"):
        KerasFileEditor(FOLDER / "small.tflite").repair(small("tanh"))


def test_quantized_weights_need_consent():
    with pytest.raises(RepairError) as refused:
        KerasFileEditor(FOLDER / "small.int8.tflite").repair()
    assert refused.value.allow == ("cast",)
    model, _ = repaired("small.int8.tflite", allow="cast")
    assert np.abs(model(RECORDED["x"]) - RECORDED["y"]).max() < 0.02 * np.abs(RECORDED["y"]).max()


@pytest.mark.parametrize("name", ["small.tflite", "small.int8.tflite", "small.pb"])
def test_verify_says_whether_the_converter_kept_the_model(name):
    repaired("small.pb", small())
    assert KerasFileEditor("out.keras").verify(FOLDER / name, inputs=RECORDED["x"]).ok
    randomize(small()).save("other.keras")
    assert not KerasFileEditor("other.keras").verify(FOLDER / name, inputs=RECORDED["x"]).ok


def test_a_loop_is_proved_by_a_run():
    assert KerasFileEditor(FOLDER / "loop.tflite").repair().proof == "run"


def test_several_inputs_go_by_name():
    tf = pytest.importorskip("tensorflow")
    tf_keras = pytest.importorskip("tf_keras")

    def two_towers(library):
        user, item = (library.Input((4,), name=name) for name in ("user", "item"))
        towers = [library.layers.Dense(width)(x) for width, x in ((3, user), (2, item))]
        return library.Model([user, item], library.layers.Concatenate()(towers))

    old, x = two_towers(tf_keras), list(np.random.default_rng(0).normal(size=(2, 3, 4)))
    with open("two.tflite", "wb") as file:
        file.write(tf.lite.TFLiteConverter.from_keras_model(old).convert())
    assert "a dict with the keys 'item', 'user'" in str(KerasFileEditor("two.tflite").repair())
    editor = KerasFileEditor("two.tflite")
    editor.repair(model := two_towers(keras))
    editor.load_into(model)
    np.testing.assert_allclose(model(x), old(x), atol=1e-5)


def test_a_dilated_sequence_convolution():
    tf, tf_keras = pytest.importorskip("tensorflow"), pytest.importorskip("tf_keras")
    dilated = tf_keras.layers.Conv1D(
        4, 2, dilation_rate=2, padding="causal", bias_initializer="ones"
    )
    old, x = tf_keras.Sequential([tf_keras.Input((16, 3)), dilated]), np.random.rand(2, 16, 3)
    with open("m.tflite", "wb") as file:
        file.write(tf.lite.TFLiteConverter.from_keras_model(old).convert())
    editor = KerasFileEditor("m.tflite")
    editor.repair()
    editor.save("m.keras")
    np.testing.assert_allclose(keras.saving.load_model("m.keras")(x), old(x), atol=1e-5)

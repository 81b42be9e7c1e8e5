"""`to_channels_last`. The oracle is the model before the edit, on the moved input."""

import keras
import numpy as np
import pytest
from keras import layers as L
from models import opened, randomize

from keras_file_editor import KerasFileError

FIRST = {"data_format": "channels_first"}
pytestmark = pytest.mark.skipif(
    keras.backend.backend() == "tensorflow", reason="It cannot run channels first on a CPU."
)


def branching(images):
    x = L.BatchNormalization(axis=1)(
        L.Conv2D(4, 3, padding="same", **FIRST)(L.Rescaling(2)(images))
    )
    x = L.Concatenate(axis=1)([L.ReLU()(x), images])
    return L.GlobalAveragePooling2D(**FIRST)(L.MaxPooling2D(**FIRST)(x))


def flattened(images):
    nested = keras.Sequential([L.Conv2D(2, 3, **FIRST), L.ZeroPadding2D(1, **FIRST)])
    return L.Dense(2)(L.Flatten()(nested(images)))


@pytest.mark.parametrize(("head", "permutes"), [(branching, 0), (flattened, 0)])
def test_a_model_with_its_channels_first_gets_them_last(head, permutes):
    images = keras.Input((3, 6, 4))
    model = randomize(keras.Model(images, head(images)))
    editor = opened(model)
    editor.to_channels_last()
    editor.save("last.keras")
    result = keras.saving.load_model("last.keras")
    x = np.random.default_rng(0).normal(size=(2, 3, 6, 4)).astype("float32")
    got = result.predict_on_batch(np.moveaxis(x, 1, -1))
    np.testing.assert_allclose(got, model.predict_on_batch(x), atol=1e-4)
    assert all(getattr(each, "data_format", "") != "channels_first" for each in result.layers)
    assert sum(isinstance(each, L.Permute) for each in result.layers) == permutes


def test_a_model_with_nothing_to_move_is_refused():
    model = keras.Sequential([keras.Input((4, 4, 3)), L.Conv2D(2, 3)])
    with pytest.raises(KerasFileError, match="no layer with its channels first"):
        opened(model).to_channels_last()


def test_a_loss_along_the_channels_follows_them():
    model = randomize(keras.Sequential([keras.Input((3, 4, 5)), L.Conv2D(2, 1, **FIRST)]))
    model.compile("sgd", keras.losses.CosineSimilarity(axis=1))
    if "axis" not in model.loss.get_config():
        pytest.skip("This Keras does not save the loss's axis.")
    editor = opened(model)
    editor.to_channels_last()
    editor.save("last.keras")
    x = np.random.default_rng(0).normal(size=(2, 3, 4, 5)).astype("float32")
    moved = np.moveaxis(x, 1, -1)
    got = keras.saving.load_model("last.keras").test_on_batch(moved, moved[..., :2])
    assert got == pytest.approx(model.test_on_batch(x, x[:, :2]), abs=1e-5)

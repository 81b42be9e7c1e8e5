"""Small models, and ways to check them against each other."""

import io
import warnings
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from keras import layers as L

from keras_file_editor import KerasFileEditor


def randomize(model, seed=0):
    random = np.random.default_rng(seed)
    for weight in model.weights:
        if "float" in weight.dtype:
            weight.assign(random.uniform(0.1, 0.9, weight.shape).astype("float32"))
    return model


def chain(shape, *layers, seed=0):
    x = inputs = keras.Input(shape)
    for layer in filter(None, layers):
        x = layer(x)
    return randomize(keras.Model(inputs, x), seed)


def stack(*names, seed=0):
    """Dense layers of one shape, so that a wrong order loads without an error."""
    return chain((4,), *(L.Dense(4, name=name) for name in names), seed=seed)


def mixed(seed=0):
    """Recurrent, attention, nested and shared layers in one model."""
    inputs = keras.Input((3, 4))
    shared = L.Dense(4, name="shared")
    x = shared(L.Bidirectional(L.LSTM(2, return_sequences=True), name="reader")(shared(inputs)))
    x = L.MultiHeadAttention(2, 2, name="mixer")(x, x)
    x = keras.Sequential([L.Dense(5), L.BatchNormalization()], name="backbone")(x)
    return randomize(keras.Model(inputs, L.Dense(2, name="head")(x), name="mixed"), seed)


def subclassed(order, seed=0, width=4, **attributes):
    class Net(keras.Model):
        def call(self, x):
            for layer in order:
                x = layer(x)
            return x

    model = Net()
    for name, value in attributes.items():
        setattr(model, name, value)
    model(np.zeros((1, width), "float32"))
    return randomize(model, seed)


def train_step(model, optimizer=None):
    if optimizer:
        model.compile(optimizer, "mse", jit_compile=False, run_eagerly=True)
    x = np.random.default_rng(0).normal(size=(4, *model.input_shape[1:])).astype("float32")
    model.train_on_batch(x, np.ones((4, *model.output_shape[1:]), "float32"))
    return model


def with_slots(model, optimizer="adam"):
    """The model with an optimizer in which no two slots are equal."""
    model.compile(optimizer, "mse")
    model.optimizer.build(model.trainable_variables)
    for index, variable in enumerate(model.optimizer.variables[2:]):
        variable.assign(np.full(variable.shape, index + 1, "float32"))
    return model


def slots_of(model, layer):
    """Adam's momentum and velocity for a layer's kernel."""
    index = [id(v) for v in model.trainable_variables].index(id(layer.kernel))
    return [float(np.array(v).max()) for v in model.optimizer.variables[2 + 2 * index :][:2]]


def opened(model, name="m.keras", **options):
    (model.save if name.endswith(".keras") else model.save_weights)(name)
    return KerasFileEditor(name, **options)


def assert_same_weights(first, second):
    for got, wanted in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_array_equal(got, wanted)


def load_quietly(model, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.load_weights(path)
    return model


def contents(path):
    """Every member, dataset and attribute, as zipfile and h5py read them."""
    found = {}
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            found = {name: archive.read(name) for name in archive.namelist()}
        path = io.BytesIO(found.pop("model.weights.h5"))

    def record(name, item):
        for key, value in item.attrs.items():
            found[f"{name}@{key}"] = repr(value), item.attrs.get_id(key).dtype
        found[name] = None
        if isinstance(item, h5py.Dataset):
            data = item[...]
            found[name] = (
                item.shape,
                item.dtype,
                data.tolist() if data.dtype == object else data.tobytes(),
            )

    with h5py.File(path) as file:
        record("", file)
        file.visititems(record)
    return found


def write_weights(name, tensors):
    """A weights file from {"layers/dense/0": array}, without Keras."""
    with h5py.File(name, "w") as file:
        for path, value in tensors.items():
            owner, _, key = path.rpartition("/")
            file[f"{owner}/vars/{key}"] = value
    return name


DATA = Path(__file__).parent / "data"


def assert_predicts(model, sample):
    """`sample` holds an input and what the Keras that wrote the file predicted for it."""
    recorded = np.load(DATA / f"{sample}.io.npz")
    inputs, wanted = (recorded[key if key in recorded else f"{key}0"] for key in "xy")
    got = keras.ops.convert_to_numpy(model(inputs, training=False))
    np.testing.assert_allclose(got, wanted, atol=1e-5)


# For tests about something else, whose two models do not compute the same function.
changes_the_model = pytest.mark.filterwarnings("ignore:.*Predictions may differ")


def assert_same_outputs(first, second, x):
    got, wanted = (keras.ops.convert_to_numpy(model(x)) for model in (first, second))
    np.testing.assert_allclose(got, wanted, atol=1e-4)

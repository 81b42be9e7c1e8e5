"""Every config goes through `Graph` and back unchanged, in the dialect that it came in."""

import json

import keras
import numpy as np
import pytest
import random_graphs
from models import DATA, mixed

from keras_file_editor import KerasFileEditor
from keras_file_editor.model.config import read_config, write_config

FILES = [path for path in sorted(DATA.rglob("*")) if path.suffix in (".h5", ".keras")]


def config_of(model):
    return json.loads(json.dumps(keras.saving.serialize_keras_object(model)))


@pytest.mark.parametrize(
    "path", [p for p in FILES if "weights" not in p.name], ids=lambda p: p.name
)
def test_each_saved_config_comes_back_equal(path):
    config = KerasFileEditor(path).config
    model = read_config(config)
    assert model.layers
    assert write_config(model) == config


@pytest.mark.parametrize("seed", range(25))
def test_a_random_model_comes_back_equal(seed):
    model, _ = random_graphs.build(random_graphs.draw_change(seed)[1], seed)
    config = config_of(model)
    graph = read_config(config).graph
    assert graph.used_layers() == {*graph.layers} and len(graph.layers) == len(model.operations)
    assert write_config(read_config(config)) == config


def test_nested_and_shared_layers_are_renamed_in_every_reference():
    inner = mixed()
    x = keras.Input((3, 4))
    model = keras.Model(x, [inner(x * 2), inner(x)])
    parsed = read_config(config_of(model))
    assert [value.call_number for value in parsed.graph.output_values] == [0, 1]
    for layer in parsed.graph.output_values[0].layer.walk():
        if layer.name in ("mixed", "shared"):
            layer.rename(layer.name.upper())
    rebuilt = keras.saving.deserialize_keras_object(write_config(parsed))
    rebuilt.set_weights(model.get_weights())
    assert rebuilt.get_layer("MIXED").get_layer("SHARED")
    sample = np.ones((1, 3, 4), "float32")
    for got, wanted in zip(rebuilt.predict_on_batch(sample), model.predict_on_batch(sample)):
        np.testing.assert_allclose(got, wanted, rtol=1e-5)

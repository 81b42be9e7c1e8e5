"""A short run of the random models in benchmarks/, with real Keras 2 and TensorFlow.js."""

import json
import os
import subprocess
import sys
from pathlib import Path

import check_random_models
import keras
import numpy as np
import pytest
from keras import layers as L
from models import mixed, opened, randomize

GENERATOR = Path(check_random_models.__file__).with_name("random_models.py")
KERAS_2 = {"TF_USE_LEGACY_KERAS": "1", "TF_ENABLE_ONEDNN_OPTS": "0"}
NODE_MODULES = Path(__file__).with_name("node_modules")
LOAD_ALONE = """
import numpy as np, tf_keras
for name in "old.weights.h5", "old.h5":
    model = tf_keras.models.clone_model(tf_keras.models.load_model("whole.h5"))
    model.load_weights(name)
    np.testing.assert_allclose(model(np.load("x.npy")), np.load("y.npy"), atol=1e-4)
"""

pytest.importorskip("tensorflow")


def in_python(arguments, environment):
    environment = {**os.environ, "PYTHONPATH": str(GENERATOR.parent), **environment}
    environment.pop("XLA_FLAGS", None)  # TensorFlow's XLA stops on the flags that CI gives JAX's.
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert not done.returncode, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def repaired(folder):
    """The counts. It fails on a wrong result. Only the TensorFlow backend takes text."""
    lines = in_python([check_random_models.__file__, folder], {"KERAS_BACKEND": "tensorflow"})
    return json.loads(lines.splitlines()[-1])


@pytest.mark.sweep
def test_keras_2_models_are_repaired_to_predict_the_same(tmp_path):
    in_python([GENERATOR, tmp_path, "30"], KERAS_2)
    assert repaired(tmp_path)["equal"] >= 26


@pytest.mark.sweep
def test_models_with_custom_code_are_rebuilt_to_predict_the_same(tmp_path):
    in_python([GENERATOR.with_name("random_traced_models.py"), tmp_path, "9"], KERAS_2)
    assert repaired(tmp_path)["equal"] >= 7


@pytest.mark.sweep
def test_models_that_are_easy_to_get_wrong_predict_the_same(tmp_path):
    in_python([Path(__file__).with_name("keras_2_models.py"), tmp_path], KERAS_2)
    assert repaired(tmp_path) == {"equal": len([*tmp_path.glob("*.npz")])}


@pytest.mark.sweep
def test_keras_2_and_tensorflow_js_predict_the_same(tmp_path):
    """One test for both, since making the models takes longer than reading them."""
    in_python([GENERATOR, tmp_path, "30"], {"KERAS_BACKEND": "tensorflow"})
    counts = check_random_models.check(tmp_path, Path(sys.executable), **KERAS_2)
    assert not counts["wrong"]
    assert counts["equal"] >= 26
    if not NODE_MODULES.is_dir():
        pytest.skip("For TensorFlow.js, run `npm install` in integration_tests.")
    counts = check_random_models.check(tmp_path, NODE_MODULES)
    assert not counts["wrong"]
    assert counts["equal"] >= 3


@pytest.mark.skipif(not NODE_MODULES.is_dir(), reason="Run `npm install` in integration_tests.")
def test_a_far_bound_rounds_nothing_away_in_tensorflow_js(tmp_path):
    given, x = keras.Input((3,)), np.float32([[-2, 0.25, 7]])
    bounded = keras.ops.minimum(keras.ops.maximum(given, -1e9), 1e9)
    model = keras.Model(given, keras.ops.clip(bounded, -1e8, 3) + keras.ops.clip(given, 0, 1))
    model.save("m.keras")
    np.savez("m.npz", x0=x, y0=model(x), name="m.keras", tolerance=1e-6)
    assert check_random_models.check(tmp_path, NODE_MODULES) == {"equal": 1}


@pytest.mark.sweep
def test_keras_2_loads_weights_alone():
    slopes = L.LSTM(2, recurrent_activation="hard_sigmoid")
    inputs = keras.Input((3, 4))
    model = randomize(keras.Model(inputs, slopes(mixed()(inputs))))
    x = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("float32")
    np.save("x.npy", x)
    np.save("y.npy", model(x))
    opened(model).save("whole.h5", keras_version="2.15")
    for name in "old.weights.h5", "old.h5":
        opened(model, "m.weights.h5").save(name, reference_model=model, keras_version="2.15")
    in_python(["-c", LOAD_ALONE], KERAS_2)


@pytest.mark.sweep
def test_random_edits_do_what_live_keras_does():
    script = GENERATOR.with_name("check_random_edits.py")
    lines = in_python([script, "25"], {"KERAS_BACKEND": "tensorflow"})
    counts = json.loads(lines.splitlines()[-1])
    assert counts["source"]["equal"] >= 23 and counts["edits"]["equal"] >= 15

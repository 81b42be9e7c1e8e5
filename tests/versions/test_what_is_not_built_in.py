"""Classes and functions of the model's author: never taken for Keras's, and named in a refusal."""

import json

import h5py
import keras
import numpy as np
import pytest
from keras import layers as L
from models import chain, opened

from keras_file_editor import KerasFileEditor, RepairError
from keras_file_editor.model.provenance import parse_version

X = np.linspace(-3, 3, 8, dtype="float32").reshape(2, 4)


def as_keras_2(model, changes=None, version="2.15.0", training=None):
    """A legacy file of the model. `changes` has what to change in each layer's entry, by name."""
    model.save("old.h5")
    with h5py.File("old.h5", "r+") as file:
        config = json.loads(file.attrs["model_config"])
        for entry in config["config"]["layers"]:
            change = dict((changes or {}).get(entry["config"]["name"], {}))
            entry["class_name"] = change.pop("class_name", entry["class_name"])
            entry["config"].update(change)
        file.attrs["model_config"] = json.dumps(config)
        file.attrs["keras_version"] = file["model_weights"].attrs["keras_version"] = version
        if training:
            file.attrs["training_config"] = json.dumps(training)
    return "old.h5"


def repaired(path, **custom):
    editor = KerasFileEditor(path, custom_objects=custom)
    plan = editor.repair()
    editor.save("new.keras")
    return keras.saving.load_model("new.keras", custom), str(plan)


def dense(**settings):
    return chain((4,), L.Dense(3, name="d", **settings))


@pytest.mark.parametrize(
    ("name", "version"), [("hard_swish", "2.15.0"), ("gelu", "2.2.4"), ("swish", "2.3.1")]
)
def test_an_activation_that_its_keras_lacked_is_not_todays(name, version):
    model = dense(activation=name)
    path = as_keras_2(model, {"d": {"activation": name}}, version)
    with pytest.raises(RepairError, match=f"custom_objects=.*keras.activations.{name}"):
        repaired(path)
    assert name in KerasFileEditor(path).compare().cause
    assert not KerasFileEditor(path).compare(model, strict=True).ok
    usual = repaired(path, **{name: getattr(keras.activations, name)})[0]
    np.testing.assert_allclose(usual(X), model(X), atol=1e-6)


def test_a_supplied_activation_is_used_and_must_be_supplied_again():
    def hard_swish(x):
        return x * 2

    model = dense()
    new, plan = repaired(
        as_keras_2(model, {"d": {"activation": "hard_swish"}}), hard_swish=hard_swish
    )
    np.testing.assert_allclose(new(X), model(X) * 2, atol=1e-6)
    assert "Load the result with custom_objects" in plan


def test_an_activation_that_its_keras_had_stays():
    model = dense(activation="gelu")
    np.testing.assert_allclose(repaired(as_keras_2(model))[0](X), model(X), atol=1e-6)


@pytest.mark.skipif(parse_version(keras.__version__) < (3, 10), reason="It needs an older JAX.")
def test_an_own_loss_and_metric_are_left_out_and_the_rest_evaluates():
    own = {"class_name": "MeanMetricWrapper", "config": {"name": "f1", "fn": "f1"}}
    training = {"optimizer_config": "adam", "loss": "mse", "metrics": [[own, "mae"]]}
    new, plan = repaired(as_keras_2(dense(), training=training))
    assert "'f1'" in plan
    assert new.evaluate(X, X[:, :3], verbose=0, return_dict=True).keys() == {"loss", "mae"}
    for loss in "dice", {"class_name": "Dice", "config": {"name": "dice"}}:
        new, plan = repaired(as_keras_2(dense(), training=training | {"loss": loss}))
        assert "dice" in plan.lower() and not getattr(new, "loss", None)


@pytest.mark.parametrize("key", ["bias_initializer", "kernel_regularizer", "kernel_constraint"])
@pytest.mark.parametrize("value", ["mine", {"class_name": "Mine", "config": {"size": 1}}])
def test_an_unknown_set_up_is_left_out_with_a_note(key, value):
    model = dense()
    new, plan = repaired(as_keras_2(model, {"d": {key: value}}))
    np.testing.assert_allclose(new(X), model(X), atol=1e-6)
    assert "mine' is not here" in plan.lower()


def test_every_unknown_class_is_named_whatever_its_name_starts_with():
    model = chain((4,), L.Identity(name="a"), L.Identity(name="b"))
    path = as_keras_2(model, {"a": {"class_name": "HighwayBlock"}, "b": {"class_name": "pkg>Top"}})
    with pytest.raises(RepairError, match=r"custom_objects={'HighwayBlock': ..., 'pkg>Top': ...}"):
        repaired(path)


class Doubling(L.Layer):
    def call(self, x):
        return x * 2


@pytest.mark.parametrize(
    ("saved", "given"), [("Custom>Doubling", "Doubling"), ("Doubling", "Custom>Doubling")]
)
def test_a_class_is_found_with_or_without_its_package(saved, given):
    path = as_keras_2(chain((4,), L.Identity(name="a")), {"a": {"class_name": saved}})
    editor = KerasFileEditor(path, custom_objects={given: Doubling})
    editor.repair()
    editor.save("new.keras")
    np.testing.assert_allclose(
        keras.saving.load_model("new.keras", {"Doubling": Doubling})(X), X * 2
    )


def test_a_class_that_only_keras_3_has_is_the_authors_own():
    path = as_keras_2(chain((4,), L.Identity(name="a")), {"a": {"class_name": "RandomInvert"}})
    with pytest.raises(RepairError, match=r"'RandomInvert' .layer 'a'., which Keras does not know"):
        repaired(path)


@pytest.mark.on_jax  # TensorFlow takes NumPy's arrays.
def test_tensorflow_code_on_another_backend_is_named():
    tf = pytest.importorskip("tensorflow")
    if keras.backend.backend() == "tensorflow":
        pytest.skip("The code runs there.")

    class Old(L.Layer):
        def call(self, x):
            return tf.square(x)

    path = as_keras_2(chain((4,), L.Identity(name="a")), {"a": {"class_name": "Old"}})
    with pytest.raises(RepairError, match=r"Old.call. calls a `tf.` function.*KERAS_BACKEND"):
        repaired(path, Old=Old)


def test_the_cause_is_what_the_repair_cannot_mend():
    training = {"optimizer_config": {"class_name": "Adam", "config": {"lr": 0.1}}, "loss": "mse"}
    path = as_keras_2(dense(), {"d": {"freeze": True}}, training=training)
    assert "freeze" in KerasFileEditor(path).compare().cause


def test_addons_adamw_decays_as_much_as_it_did():
    settings = {"learning_rate": 0.01, "weight_decay": 0.001}
    training = {
        "optimizer_config": {"class_name": "Addons>AdamW", "config": settings},
        "loss": "mse",
    }
    new = repaired(as_keras_2(dense(), training=training))[0]
    before = new.get_weights()[0]
    new.optimizer.apply([np.zeros_like(each) for each in new.get_weights()], new.trainable_weights)
    np.testing.assert_allclose(new.get_weights()[0], before * (1 - 0.001), rtol=1e-5)


def test_a_depthwise_dilation_that_javascript_ignored_is_taken_out():
    plain = chain((5, 5, 1), L.DepthwiseConv2D(2, name="d"))
    opened(plain).save("model.json")
    with open("model.json") as file:
        saved = json.load(file)
    saved["modelTopology"]["keras_version"] = "tfjs-layers 4.22.0"
    config = saved["modelTopology"].get("model_config", saved["modelTopology"])
    config["config"]["layers"][1]["config"]["dilation_rate"] = [2, 2]
    with open("model.json", "w") as file:
        json.dump(saved, file)
    x = np.random.default_rng(0).normal(size=(1, 5, 5, 1)).astype("float32")
    np.testing.assert_allclose(repaired("model.json")[0](x), plain(x), atol=1e-5)


def test_a_refusal_for_javascript_names_the_layer_and_another_way():
    editor = opened(chain((4, 4), L.GroupNormalization(2, name="groups")))
    with pytest.raises(RepairError, match=r"(?s)'groups'.*GroupNormalization.*tensorflowjs_conv"):
        editor.save("model.json")

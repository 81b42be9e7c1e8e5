"""Training resumes as it should after a repair."""

import json
import shutil

import h5py
import keras
import numpy as np
import pytest
from keras import layers as L
from models import DATA, chain, opened, randomize, stack, train_step, with_slots

from keras_file_editor import KerasFileEditor, KerasFileWarning


def network(optimizer, is_new=False):
    model = chain(
        (4,),
        L.Dense(4, name="body"),
        is_new and L.LayerNormalization(name="new"),
        L.Dense(2, name="head"),
    )
    model.compile(optimizer, "mse", run_eagerly=True)
    return model


def resumed(old, new):
    editor = opened(train_step(old))
    editor.plan_repair(new).save("plan.json")
    editor.apply("plan.json")
    editor.save("fixed.keras")
    return keras.saving.load_model("fixed.keras")


@pytest.mark.beyond_numpy
def test_a_new_accumulator_starts_at_its_initial_value():
    model = resumed(
        *(
            network(keras.optimizers.Adagrad(initial_accumulator_value=0.3), on)
            for on in (False, True)
        )
    )
    assert int(model.optimizer.iterations) == 1
    assert min(slot.numpy().min() for slot in model.optimizer.variables[2:]) == pytest.approx(0.3)


@pytest.mark.beyond_numpy
def test_a_new_moving_average_starts_as_its_weight():
    model = resumed(*(network(keras.optimizers.Adam(use_ema=True), on) for on in (False, True)))
    average = next(v for v in model.optimizer.variables if "gamma_average" in v.name)
    np.testing.assert_array_equal(average.numpy(), model.get_layer("new").gamma.numpy())


def test_another_optimizer_s_state_is_never_loaded():
    editor, new = opened(with_slots(stack("a"), "adamax")), with_slots(stack("a"), "adam")
    new.optimizer.variables[2].assign(np.zeros((4, 4), "float32"))
    with pytest.warns(KerasFileWarning, match="it is Adamax's, and the model has Adam"):
        editor.load_into(new)
    assert not new.optimizer.variables[2].numpy().any()
    assert "it is Adamax's" in str(editor.repair(new)) and "optimizer/2" not in editor.weights


@pytest.mark.beyond_numpy
def test_the_model_keeps_its_own_learning_rate():
    model = resumed(network(keras.optimizers.Adam(1e-3)), network(keras.optimizers.Adam(1e-5)))
    assert float(model.optimizer.learning_rate) == pytest.approx(1e-5)
    assert int(model.optimizer.iterations) == 1
    with open("plan.json") as file:
        plan = json.load(file)
    assert "rate of 1e-05 stays" in plan["steps"][0]["reason"]


@pytest.mark.beyond_numpy
def test_slots_move_with_reordered_rows():
    def make(step):
        x = keras.Input((4,))
        parts = [L.Dense(3)(x), L.Dense(5)(x)]
        model = keras.Model(x, L.Dense(2, name="head")(L.Concatenate()(parts[::step])))
        randomize(model).compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse", run_eagerly=True)
        return model

    old = make(1)
    new, x = train_step(resumed(old, make(-1))), np.ones((1, 4), "float32")
    np.testing.assert_allclose(
        new.predict_on_batch(x), train_step(old).predict_on_batch(x), rtol=1e-5
    )


SCHEDULE = {
    "class_name": "ExponentialDecay",
    "config": {"initial_learning_rate": 0.5, "decay_steps": 1, "decay_rate": 0.5, "name": None},
}


@pytest.mark.parametrize(
    ("optimizer", "settings", "loss", "rate"),
    [
        ("Nadam", {"learning_rate": 0.5, "decay": 0.004}, "kullback_leibler_divergence", 0.5),
        (
            "SGD",
            {"learning_rate": SCHEDULE},
            "logcosh",
            0.125,
        ),  # The file has taken a step already.
    ],
)
@pytest.mark.beyond_numpy
def test_keras_2_s_compile_settings_train(optimizer, settings, loss, rate):
    with h5py.File(shutil.copyfile(DATA / "k2.15_adam.h5", "old.h5"), "a") as file:
        compiled = {"loss": loss, "optimizer_config": {"class_name": optimizer, "config": settings}}
        file.attrs["training_config"] = json.dumps(compiled)
    editor = KerasFileEditor("old.h5")
    editor.repair()
    editor.save("new.keras")
    assert float(train_step(keras.saving.load_model("new.keras")).optimizer.learning_rate) == rate


def test_a_custom_activation_is_taken_from_custom_objects():
    def doubled(x):
        return 2 * x

    with h5py.File(shutil.copyfile(DATA / "k2.15_adam.h5", "old.h5"), "a") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"]["layers"][-1]["config"]["activation"] = "doubled"
        file.attrs["model_config"] = json.dumps(config)
    editor = KerasFileEditor("old.h5", custom_objects={"doubled": doubled})
    editor.repair()
    editor.save("new.keras")
    assert (
        keras.saving.load_model("new.keras", {"doubled": doubled}).layers[-1].activation is doubled
    )

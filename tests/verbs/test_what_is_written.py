"""What is written is what was asked for, and stock Keras loads it."""

import keras
import numpy as np
import pytest
from keras import layers as L
from models import (
    DATA,
    assert_same_outputs,
    chain,
    changes_the_model,
    opened,
    randomize,
    slots_of,
    with_slots,
)

from keras_file_editor import KerasFileEditor, KerasFileWarning, cli

X = np.random.default_rng(0).normal(size=(3, 4)).astype("float32")
load = keras.saving.load_model


def rescaled():
    return chain((4,), L.Rescaling(0.1), L.Dense(3, name="head"), seed=1)


@changes_the_model
@pytest.mark.parametrize("way", ["save", "repair", "plan", "convert"])
def test_the_model_that_was_given_is_written_with_the_file_s_optimizer(way):
    old = with_slots(chain((4,), L.Dense(3, name="head")))
    editor = opened(old)
    if way == "save":
        editor.save("out.keras", reference_model=rescaled())
    elif way == "convert":
        rescaled().save("new.keras")
        assert cli.run(["convert", "m.keras", "--model", "new.keras", "-o", "out.keras"]) == 0
    else:
        if way == "repair":
            editor.repair(rescaled())
        else:
            editor.apply(editor.plan_repair(rescaled()))
        editor.save("out.keras")
    new = load("out.keras")
    np.testing.assert_allclose(new(X), old(X * 0.1), atol=1e-6)
    assert slots_of(new, new.get_layer("head")) == [1, 2]


def test_the_user_s_own_config_and_names_stay():
    editor = opened(chain((4,), L.Dense(3, name="head")))
    editor.rename_layer("head", "scores")
    editor.save("named.keras", reference_model=rescaled())
    assert [layer.name for layer in load("named.keras").layers][-1] == "scores"
    editor.config["config"]["name"] = "mine"
    editor.save("own.keras", reference_model=rescaled())
    assert (load("own.keras").name, len(load("own.keras").layers)) == ("mine", 2)


def test_compile_settings_that_do_not_load_are_left_out():
    old = chain((4,), L.Dense(3, name="head"))
    old.compile("adam", "mse")
    editor = opened(old)
    editor.config["compile_config"]["optimizer"]["config"]["lr_of_old"] = 1
    with pytest.warns(KerasFileWarning, match="will fail"):
        editor.save("odd.keras")
    editor = KerasFileEditor("odd.keras")
    plan = editor.repair(chain((4,), L.Dropout(0.1), L.Dense(3, name="head")))
    assert "compile settings are left out" in str(plan)
    editor.save("out.keras")
    assert_same_outputs(load("out.keras"), old, X)


def test_a_replaced_layer_of_another_size_warns_and_can_be_repaired():
    old = chain((4,), L.Dense(5, name="head"))
    editor = opened(old)
    editor.replace_layer("head", L.Dense(7))
    with pytest.warns(KerasFileWarning, match="units=7"):
        editor.save("out.keras")
    editor.repair(allow="resize")
    editor.save("out.keras")
    got = np.asarray(load("out.keras")(X))
    np.testing.assert_allclose(got[:, :5], old(X), atol=1e-6)
    assert got[:, 5:].any()


@keras.saving.register_keras_serializable("written")
class Apart(keras.Model):
    """Its two layers have one shape, and are made against the order of their names."""

    def __init__(self, **options):
        super().__init__(**options)
        self.second, self.first = L.Dense(4, name="b"), L.Dense(4, name="a")

    def build(self, shape):
        self.first.build(shape)
        self.second.build(shape)

    def call(self, x):
        return self.second(self.first(x))


@changes_the_model
def test_the_old_class_says_whose_each_slot_is():
    old = Apart()
    old(X)
    editor = opened(with_slots(randomize(old)))
    new = chain((4,), L.Dense(4, name="a"), L.Dense(4, name="b"))
    new.compile("adam", "mse")
    editor.repair(new)
    editor.save("out.keras")
    new = load("out.keras")
    assert slots_of(new, new.get_layer("a")) == slots_of(old, old.first) == [5, 6]


@pytest.mark.parametrize("is_inside_first", [False, True])
def test_a_layer_that_two_models_share_is_made_loadable(is_inside_first):
    shared, x = L.Dense(4, name="shared"), keras.Input((4,))
    inner = keras.Sequential([shared, L.Dense(4)])
    old = randomize(keras.Model(x, shared(inner(x)) if is_inside_first else inner(shared(x))))
    editor = opened(old)
    assert not editor.compare().ok
    editor.repair()
    editor.save("out.keras")
    assert_same_outputs(load("out.keras"), old, X)


def test_adam_s_state_of_an_old_file_reaches_a_model():
    recorded = KerasFileEditor(DATA / "k2.15_adam.h5")
    recorded.repair()
    recorded.save("own.keras")
    editor = KerasFileEditor(DATA / "k2.15_adam.h5")
    editor.repair(keras.models.clone_model(load("own.keras", compile=False)))
    editor.save("out.keras")
    variables = zip(load("out.keras").optimizer.variables, load("own.keras").optimizer.variables)
    assert all(np.array_equal(got, wanted) for got, wanted in variables)
    assert any(np.any(each) for each in load("out.keras").optimizer.variables[2:])

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers as L
from models import DATA, assert_same_weights, chain, mixed, opened, randomize, stack, subclassed

from keras_file_editor import KerasFileEditor, KerasFileError, KerasFileWarning
from keras_file_editor.cli import run

X = np.random.default_rng(0).normal(size=(70, 4)).astype("float32")


def test_an_exact_repair_passes_and_the_model_is_left_as_it_was():
    def nested():
        return chain((4,), keras.Sequential([L.Dense(4, name="a")]), L.Dense(4, name="b"), seed=1)

    editor, new = opened(old := stack("a", "b")), nested()
    editor.repair(new)
    result = editor.verify()
    assert result.ok and result.first_difference is None and result.notes == ()
    assert [layer.layer for layer in result.layers] == ["a", "b"]
    expected = old.predict_on_batch(X)
    assert editor.verify(inputs=X, expected=expected).ok
    assert editor.verify(inputs=X, expected=expected + 0.5).max_difference == pytest.approx(
        0.5, 1e-3
    )
    assert_same_weights(new, nested())
    assert not np.allclose(new.predict_on_batch(X), expected)
    assert editor.verify(old).ok and not editor.verify(new).ok


def test_the_first_layer_that_differs_is_named():
    editor = opened(mixed())
    editor.replace_weight("layers/sequential/layers/dense", "bias", np.zeros(5))
    first = editor.verify().first_difference
    assert first.path == "layers/sequential/layers/dense" and first.max_difference > 0.1


def test_a_layer_without_weights_can_be_the_first():
    old, new = (
        chain((4,), L.Dense(4), L.Rescaling(s, name="scale"), L.Dense(2)) for s in (1.0, 2.0)
    )
    editor = opened(old)
    with pytest.warns(KerasFileWarning, match="scale"):
        editor.repair(new)
    assert editor.verify().first_difference.layer == "scale"


def test_ids_are_in_the_vocabulary_and_some_are_padding():
    def make(mask_zero):
        ids, numbers = keras.Input((None,), dtype="int32"), keras.Input((2,))
        read = L.GRU(2, name="reader")(L.Embedding(5, 3, mask_zero=mask_zero)(ids))
        return randomize(keras.Model({"ids": ids, "numbers": numbers}, {"sum": read + numbers}))

    editor = opened(make(True))
    assert editor.verify(make(True)).ok
    assert editor.verify(make(False)).first_difference.layer == "reader"


def test_a_subclassed_model_and_a_weights_file():
    def make(seed):
        layer = L.Dense(2)
        return subclassed([layer], seed, head=layer)

    editor = opened(old := make(0), "m.weights.h5")
    with pytest.raises(KerasFileError, match="no config"):
        editor.verify()
    assert KerasFileEditor("m.weights.h5", make(1)).verify(old).ok


def test_a_stateful_model_starts_afresh_and_keeps_its_state():
    model = keras.Sequential([keras.Input(batch_shape=(2, 3, 4)), L.SimpleRNN(2, stateful=True)])
    editor = opened(model)
    model(np.ones((2, 3, 4), "float32"))
    before = model.layers[0].states[0].numpy()
    assert editor.verify(model).ok
    np.testing.assert_array_equal(model.layers[0].states[0].numpy(), before)


def test_nan_fails_and_a_constant_output_is_noted():
    editor = opened(stack("a"))
    editor.replace_weight("a", "kernel", np.zeros((4, 4)))
    assert "same for every input" in editor.verify(editor).notes[0]
    editor.replace_weight("a", "kernel", np.full((4, 4), np.nan))
    assert not editor.verify(editor).ok


def test_an_old_file_is_verified_against_what_its_keras_predicted(capsys):
    shutil.copyfile(DATA / "k2.15_lstm_hard_sigmoid.h5", "old.h5")
    recorded = str(DATA / "k2.15_lstm_hard_sigmoid.io.npz")
    assert run(["repair", "old.h5", "--verify", "-o", "new.keras"]) == 0
    assert "same version rules" in capsys.readouterr().out
    assert run(["verify", "new.keras", "--inputs", recorded, "--expected", recorded]) == 0


def test_repair_writes_nothing_if_the_predictions_differ(capsys):
    stack("a").save("m.keras")
    stack("a", "extra").save("other.keras")
    words = "repair m.keras --model other.keras --allow initialize --verify -o out.keras --json"
    assert run(words.split()) == 1 and not Path("out.keras").exists()
    assert json.loads(capsys.readouterr().out)["verification"]["ok"] is False

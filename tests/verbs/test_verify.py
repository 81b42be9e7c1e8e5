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


@pytest.mark.beyond_numpy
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


def typed(dtype, shape, *layers, seed=0):
    return randomize(keras.Sequential([keras.Input(shape, dtype=dtype), *layers]), seed)


def with_row_changed(model, layer, row):
    """An editor whose file is the model, and whose view differs in one row of one table."""
    editor = opened(model)
    table = model.get_layer(layer).get_weights()[0].copy()
    table[row] += 1
    editor.replace_weight(layer, "embeddings", table)
    return editor


def test_tiny_outputs_are_judged_by_their_size():
    def rare(seed):
        return chain((4,), L.Dense(1), L.Rescaling(1e-8), seed=seed)

    assert not opened(rare(0)).verify(rare(1)).ok
    assert opened(rare(0)).verify(rare(1), atol=1e-4).ok


def test_layers_that_differ_are_noted_though_the_outputs_agree():
    old, new = (chain((4,), L.Dense(4, name="d"), L.Rescaling(0.0, 1.0), seed=s) for s in (0, 1))
    result = opened(old).verify(new)
    assert result.ok and "'d' differs by" in result.notes[0]


def test_ids_reach_the_last_row_of_each_columns_table():
    ids = keras.Input((2,), dtype="int32")
    rows = L.Embedding(3, 2)(ids[:, 0]) + L.Embedding(500, 2, name="large")(ids[:, 1])
    model = randomize(keras.Model(ids, rows))
    assert opened(model).verify().notes == ()
    assert not with_row_changed(model, "large", 499).verify().ok


def test_rows_that_were_not_reached_are_noted():
    ids = keras.Input((2,), dtype="int32")
    rows = L.Embedding(3, 2)(ids) + L.Embedding(500, 2, name="large")(ids)
    assert "'large' were not reached" in opened(keras.Model(ids, rows)).verify().notes[0]
    huge = typed("int32", (1,), L.Embedding(20_000, 1))
    assert "reach only about 41%" in opened(huge).verify().notes[0]


def test_numbers_reach_each_bucket():
    model = typed("float32", (1,), L.Discretization([18, 30, 50]), L.Embedding(4, 2, name="table"))
    for row in range(4):
        assert not with_row_changed(model, "table", row).verify().ok


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Texts need TensorFlow.")
def test_texts_are_untidy_and_reach_the_whole_vocabulary():
    def make(**settings):
        words = [f"w{number}" for number in range(2000)]
        reader = L.TextVectorization(vocabulary=words, output_sequence_length=9, **settings)
        return typed("string", (1,), reader, L.Embedding(2002, 2, name="table"))

    assert not with_row_changed(make(), "table", 2001).verify().ok
    assert not opened(make()).verify(make(standardize="lower")).ok
    assert opened(typed("string", (1,), L.Hashing(8), L.Embedding(8, 2))).verify().ok


def test_a_free_axis_gets_a_size_that_the_model_takes():
    model = typed("float32", (None, 1), L.Conv1D(2, 80, 4), L.GlobalAveragePooling1D())
    assert opened(model).verify().ok


def test_a_random_model_is_not_said_to_differ():
    class Noisy(L.Layer):
        def call(self, x):
            return x + np.random.default_rng().normal()

    model = chain((4,), L.Dense(4, name="d"), Noisy(name="noise"))
    editor = opened(model, custom_objects={"Noisy": Noisy})
    result = editor.verify()
    assert not result.ok and "random, from the layer 'noise' on" in result.undecided
    assert "predictions differ" not in str(result)
    editor.replace_weight("d", "bias", np.zeros(4))
    assert editor.verify().undecided is None


def test_inputs_that_give_nan_are_drawn_again_or_blamed():
    x = keras.Input((4,))
    assert opened(keras.Model(x, keras.ops.log(x))).verify().ok
    assert (
        "NaN for the drawn inputs"
        in opened(keras.Model(x, keras.ops.log(x - 9))).verify().undecided
    )


def test_a_change_beyond_the_drawn_inputs_gets_a_note():
    def network(limit):
        return chain((3,), L.ReLU(max_value=limit), L.Dense(2))

    result = opened(network(1000)).verify(network(5000))
    assert result.ok and "max_value is 5000" in " ".join(result.notes)


def test_nested_inputs_and_an_output_with_two_batch_axes():
    ids, other = keras.Input((), dtype="int32"), keras.Input((2,))
    both = L.Embedding(70, 2)(ids) + other
    model = keras.Model({"z": ids, "y": [other]}, keras.ops.matmul(both, keras.ops.transpose(both)))
    assert opened(model).verify(model).ok

"""Files from Keras 1.2 to 2.10, on TensorFlow and Theano, against their own predictions."""

import re
import zipfile

import keras
import pytest
from keras import layers as L
from models import DATA, assert_predicts, chain

from keras_file_editor import KerasFileEditor, KerasFileError, KerasFileWarning

SILENT = ["k2.2_bilinear", "k2.2_sequential", "k2.2_theano_conv"]
LOUD = [
    "k1.2_theano_channels_first",
    "k1.2_theano_same",
    "k2.0_nested_twice",
    "k2.2_cudnn_lstm",
    "k2.10_time_distributed",
    "tf2.3_dynamic_reshape",
    "tf2.3_split",
]


@pytest.mark.parametrize("name", SILENT + LOUD)
def test_compare_fails_and_repair_gives_the_old_predictions(name):
    editor = KerasFileEditor(DATA / f"{name}.h5")
    result = editor.compare()
    assert not result.ok and result.outlook == "repair() can fix this exactly."
    assert name in LOUD or "changed_meaning" in {finding.kind for finding in result.errors}
    editor.repair()
    editor.save("new.keras")
    if keras.backend.backend() != "tensorflow" or "channels_first" not in name:  # Not on a CPU.
        assert_predicts(keras.saving.load_model("new.keras"), name)


def test_shared_object_ids_are_odd_so_that_no_address_can_equal_them():
    editor = KerasFileEditor(DATA / "k2.2_cudnn_lstm.h5")
    editor.repair()
    editor.save("new.keras")
    with zipfile.ZipFile("new.keras") as archive:
        numbers = re.findall(rb'"shared_object_id": (\d+)', archive.read("config.json"))
    assert numbers and all(int(number) % 2 for number in numbers)


def cells(**options):
    gru = L.GRUCell(2, reset_after=not options, **options)
    return L.RNN([L.LSTMCell(3, **options), gru])


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("tf1.15_time_distributed_weights", lambda: L.TimeDistributed(L.Dense(6, "tanh"))),
        ("tf1.15_cells_weights", lambda: cells(recurrent_activation="hard_sigmoid")),
        ("k2.10_cells_weights", cells),
        ("k2.2_cudnn_gru_weights", lambda: L.GRU(3)),
        ("k2.2_lstm_weights", lambda: L.LSTM(4, recurrent_activation="hard_sigmoid")),
        ("k2.2_theano_conv", lambda: L.Conv1D(4, 3)),
    ],
)
def test_repair_for_a_model_gives_the_old_predictions(name, make):
    editor, model = KerasFileEditor(DATA / f"{name}.h5"), chain((6, 4), make())
    editor.repair(model)
    editor.save("new.weights.h5")
    model.load_weights("new.weights.h5")
    assert_predicts(model, name)


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("k2.2_lstm_weights", lambda: L.LSTM(4, recurrent_activation="hard_sigmoid"), "slope"),
        ("k2.2_theano_conv", lambda: L.Conv1D(4, 3), "mirrored"),
    ],
)
def test_weights_that_fit_but_mean_something_else_are_not_loaded(name, make, cause):
    with pytest.raises(KerasFileError, match=cause):
        KerasFileEditor(DATA / f"{name}.h5").load_into(chain((6, 4), make()))


def test_a_changed_default_warns_on_every_way_into_the_model():
    editor, model = KerasFileEditor(DATA / "k2.2_lstm_weights.h5"), chain((6, 4), L.LSTM(4))
    assert [finding.kind for finding in editor.compare(model).warnings] == ["unchecked"]
    for way in editor.load_into, editor.repair:
        with pytest.warns(KerasFileWarning, match="old default was hard_sigmoid"):
            way(model)


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("k1.2_theano_same", lambda: L.Conv2D(4, 2, 2, padding="same"), "Theano padded"),
        ("k2.2_bilinear", lambda: L.UpSampling2D((4, 2), interpolation="bilinear"), "grid"),
        ("k2.2_bilinear", lambda: L.Activation("hard_sigmoid"), "slope"),
    ],
)
def test_what_no_weights_make_up_for_warns(name, make, cause):
    with pytest.warns(KerasFileWarning) as said:
        KerasFileEditor(DATA / f"{name}.h5").repair(chain((6, 6, 4), make()))
    assert any(cause in str(warning.message) for warning in said)

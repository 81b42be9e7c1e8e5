"""Writing for another reader. The real readers are in integration_tests/test_other_readers.py."""

import json
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from keras import layers as L
from models import (
    DATA,
    assert_predicts,
    assert_same_outputs,
    chain,
    mixed,
    opened,
    stack,
    with_slots,
)

from keras_file_editor import KerasFileEditor, KerasFileError, KerasFileWarning, RepairError
from keras_file_editor.cli import run

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("float32")


def back_again(path):
    editor = KerasFileEditor(path)
    editor.repair()
    editor.save("back.keras")
    return keras.saving.load_model("back.keras")


def arithmetic():
    x = keras.Input((3, 4))
    y = L.Dense(4, "hard_sigmoid")(x / 127.5 - 1)
    return keras.Model(x, L.LSTM(2, recurrent_activation="hard_sigmoid")(y * y))


@pytest.mark.parametrize(
    "make, name, version",
    [
        (mixed, "old.h5", "2.15"),
        (arithmetic, "old.h5", "2.10"),
        (arithmetic, "web/model.json", None),
        (mixed, "old.keras", "3.7"),
    ],
)
def test_a_round_trip_predicts_the_same(make, name, version):
    model = make()
    opened(model).save(name, keras_version=version)
    assert_same_outputs(back_again(name), model, X)


def test_keras_2_gets_its_own_arguments_and_a_layer_for_arithmetic():
    opened(arithmetic()).save("old.h5", keras_version="2.15")
    with h5py.File("old.h5") as file:
        first, second, *_ = json.loads(file.attrs["model_config"])["config"]["layers"]
    assert first["config"]["batch_input_shape"] == [None, 3, 4]
    assert (second["class_name"], second["config"]["offset"]) == ("Rescaling", -1)


def test_early_keras_3_gets_a_copy_for_each_call_that_it_cannot_wait_for():
    model = mixed()
    with pytest.warns(KerasFileWarning, match="the sharing of 'shared'"):
        opened(model).save("old.keras", keras_version="3.3")
    layers = json.loads(zipfile.ZipFile("old.keras").read("config.json"))["config"]["layers"]
    assert max(len(layer["inbound_nodes"]) for layer in layers) == 1
    assert_same_outputs(back_again("old.keras"), model, X)


def test_an_old_file_goes_to_the_web_in_one_command():
    assert run(["convert", str(DATA / "k2.2_sequential.h5"), "-o", "web/model.json"]) == 0
    assert_predicts(back_again("web"), "k2.2_sequential")


def test_the_web_gets_shards_of_four_megabytes():
    opened(chain((1100,), L.Dense(1100))).save("web/model.json")
    sizes = [shard.stat().st_size for shard in sorted(Path("web").glob("*.bin"))]
    assert sizes == [4 << 20, 1101 * 1100 * 4 - (4 << 20)]


def test_the_web_gets_no_constraint_which_it_would_apply_on_loading():
    with pytest.warns(KerasFileWarning, match="kernel_constraint"):
        opened(chain((4,), L.Dense(2, kernel_constraint="unit_norm"))).save("web/model.json")
    assert "UnitNorm" not in Path("web/model.json").read_text()


def test_a_refusal_names_the_layer_and_the_oldest_target_that_does():
    editor = opened(chain((3, 4), L.GRU(2, name="reader")))
    with pytest.raises(RepairError, match=r"(?s)'reader'.*graph model.*onnx"):
        editor.save("web/model.json")
    assert not Path("web").exists()
    editor.save("old.h5", keras_version="2.10")


def test_training_state_is_left_out_with_a_warning():
    with pytest.warns(KerasFileWarning, match="the optimizer"):
        opened(with_slots(stack("a"))).save("old.h5", keras_version="2.15")


def test_weights_alone_need_their_model():
    editor = opened(stack("a"), "m.weights.h5")
    with pytest.raises(RepairError, match="reference_model"):
        editor.save("old.h5", keras_version="2.15")


@pytest.mark.parametrize(
    "name, version, message",
    [
        ("m2.keras", "2.15", "ends in `.h5`"),
        ("m2.h5", "3.3", "ends in `.keras`"),
        ("m2.h5", "2.4", '"2.10" on'),
        ("m2.h5", 2.15, "as text"),
        ("m2.weights.json", "3.3", "ends in `.keras`"),
    ],
)
def test_a_name_that_the_reader_cannot_load_is_refused(name, version, message):
    with pytest.raises(KerasFileError, match=message):
        opened(stack("a")).save(name, keras_version=version)

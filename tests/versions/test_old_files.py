"""Files that other Keras versions wrote, against those versions' own predictions."""

import io
import json
import shutil
import zipfile

import h5py
import keras
import numpy as np
import pytest
from keras import layers as L
from models import (
    DATA,
    assert_predicts,
    assert_same_weights,
    chain,
    changes_the_model,
    contents,
    opened,
)

from keras_file_editor import KerasFileEditor, KerasFileError, KerasFileWarning, RepairError
from keras_file_editor.cli import run

SILENT = ["lstm_hard_sigmoid", "nested_model_called_twice", "softmax_two_axes"]
LOUD = ["attention", "tf_op_layers", "legacy_optimizer"]
WHOLE = [
    *(f"k2.15_{name}.h5" for name in [*SILENT, *LOUD, "nested_partly_frozen"]),
    "k2.13_nested.keras",
    "k3.16_cnn.keras",
]


@pytest.mark.parametrize("name", WHOLE)
@pytest.mark.beyond_numpy
def test_the_command_makes_a_file_that_stock_keras_loads(name):
    assert run(["repair", str(DATA / name), "-o", "new.keras"]) == 0
    assert_predicts(keras.saving.load_model("new.keras"), name.rpartition(".")[0])
    assert KerasFileEditor("new.keras").plan_repair().steps == ()


@pytest.mark.parametrize("name", SILENT)
def test_compare_reports_what_would_predict_wrongly(name):
    result = KerasFileEditor(DATA / f"k2.15_{name}.h5").compare()
    assert "changed_meaning" in {finding.kind for finding in result.errors}
    assert result.outlook == "repair() can fix this exactly."


def test_an_upgrade_replays_from_a_plan_file():
    KerasFileEditor(path := DATA / "k2.15_lstm_hard_sigmoid.h5").plan_repair().save("plan.json")
    assert run(["apply", "plan.json", str(path), "-o", "fixed"]) == 0
    assert_predicts(keras.saving.load_model(f"fixed/{path.stem}.keras"), path.stem)


def test_save_says_that_a_repair_changed_the_config(capsys):
    editor = KerasFileEditor(DATA / "k2.13_nested.keras")
    editor.save("same.keras")
    assert capsys.readouterr().err == ""
    editor.repair()
    editor.save("new.keras")
    assert capsys.readouterr().err == ""


def test_weights_saved_without_their_keras_2_config_warn_of_hard_sigmoid():
    editor = opened(chain((3, 4), L.LSTM(2, recurrent_activation="hard_sigmoid")))
    editor.save("keras3.weights.h5")
    editor.metadata["keras_version"] = "2.15.0"
    with pytest.warns(KerasFileWarning, match="hard_sigmoid"):
        editor.save("keras2.weights.h5")


@pytest.mark.parametrize("version, is_kept", [("3.0.0", True), ("2.15.0", False)])
def test_only_keras_3_compile_settings_pass_into_a_new_config(version, is_kept):
    (old := chain((4,), L.Dense(4), L.Dense(2))).compile("adam", "mse")
    editor = opened(old)
    editor.metadata["keras_version"] = version
    editor.strip_optimizer()
    editor.delete_object("layers/dense_1")
    editor.save("new.keras", reference_model=chain((4,), L.Dense(4)))
    assert keras.saving.load_model("new.keras").compiled == is_kept


def test_a_legacy_file_is_edited_and_saved_as_legacy():
    editor = KerasFileEditor(DATA / "k2.15_adam.h5")
    editor.save("same.h5")
    assert contents("same.h5") == contents(DATA / "k2.15_adam.h5")
    editor.rename_layer("out", "head")
    editor.replace_weight("head", "bias", [1, 2])
    editor.save("edited.h5")
    assert keras.saving.load_model("edited.h5", compile=False).get_layer("head").get_weights()[
        1
    ].tolist() == [1, 2]
    with pytest.raises(KerasFileError, match="repair"):
        editor.save("out.keras")


def test_adam_resumes_where_keras_2_left_off():
    editor = KerasFileEditor(DATA / "k2.15_adam.h5")
    editor.repair()
    editor.save("new.keras")
    step, _, *slots = keras.saving.load_model("new.keras").optimizer.variables
    for got, wanted in zip(
        [step, *slots], np.load(DATA / "k2.15_adam.optimizer.npz").values(), strict=True
    ):
        np.testing.assert_array_equal(got, wanted)


@keras.saving.register_keras_serializable("tests")
class Square(L.Layer):
    def call(self, x):
        return x * x


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_lambda_is_translated_unless_it_is_replaced(is_replaced):
    editor = KerasFileEditor(DATA / "k2.15_lambda_bytecode.h5")
    if is_replaced:
        editor.replace_layer("lambda", Square())
    editor.repair()
    editor.save("new.keras")
    assert_predicts(keras.saving.load_model("new.keras"), "k2.15_lambda_bytecode")


def test_rename_class_changes_the_config_and_the_keys_together():
    class Before(L.Dense):
        pass

    editor = opened(old := chain((4,), L.Dense(4), Before(4), L.Dense(4)))
    with pytest.raises(RepairError, match="rename_class"):
        editor.repair()
    editor.rename_class("Before", L.Dense)
    editor.save("new.keras")
    assert_same_weights(keras.saving.load_model("new.keras"), old)


def backbone_and_head(frozen):
    parts = [
        L.Dense(4, "tanh", trainable=not frozen),
        L.BatchNormalization(),
        L.Dense(4, "tanh"),
        L.BatchNormalization(),
    ]
    return keras.Sequential(
        [keras.Input((4,)), keras.Sequential(parts, name="backbone"), L.Dense(2, name="head")]
    )


def test_old_weights_load_into_a_model_frozen_the_same_way():
    KerasFileEditor(DATA / "k2.15_frozen_weights.h5").load_into(model := backbone_and_head(True))
    assert_predicts(model, "k2.15_frozen_weights")


def test_old_weights_frozen_another_way_are_not_guessed_at():
    editor, model = KerasFileEditor(DATA / "k2.15_frozen_weights.h5"), backbone_and_head(False)
    assert not editor.compare(model).ok
    with pytest.raises(RepairError, match="ambiguous") as refusal:
        editor.repair(model)
    outputs = []
    for hints in refusal.value.hints:
        editor.repair(model, hints=hints)
        editor.load_into(model)
        editor.undo()
        recorded = np.load(DATA / "k2.15_frozen_weights.io.npz")
        outputs.append(
            np.allclose(keras.ops.convert_to_numpy(model(recorded["x"])), recorded["y"], atol=1e-5)
        )
    assert sorted(outputs) == [False, True]


@changes_the_model
def test_hints_for_a_legacy_file_speak_of_its_own_paths():
    editor = KerasFileEditor(DATA / "k2.15_adam.h5")  # Its `dense` is the second Dense layer.
    saved = np.asarray(editor.weights["layers/dense/0"])
    model = chain(
        (4,),
        L.Dense(6, name="hidden"),
        L.Dense(6, "tanh"),
        L.Dense(6, "tanh"),
        L.Dense(2, name="out"),
    )
    with pytest.raises(RepairError) as refusal:
        editor.repair(model, allow="initialize")
    assert refusal.value.hints[1] == {"layers/dense": "layers/dense_2"}
    editor.repair(model, allow="initialize", hints=refusal.value.hints[1])
    editor.load_into(model)
    np.testing.assert_array_equal(model.layers[3].get_weights()[0], saved)


def test_a_tensorflow_checkpoint_is_repaired_into_a_model():
    pytest.importorskip("tensorflow")
    editor, model = KerasFileEditor(DATA / "k2.15_frozen.tfckpt"), backbone_and_head(False)
    assert "repair(model) can fix this" in editor.compare(model).outlook
    editor.repair(model)
    editor.save("new.keras")
    assert_predicts(keras.saving.load_model("new.keras"), "k2.15_frozen_weights")


def test_keras_1_gates_are_put_in_order():
    random, x = np.random.default_rng(0), np.ones((1, 1, 3), "float32")
    sizes = {"W": (3, 2), "U": (2, 2), "b": (2,)}
    arrays = {
        f"lstm_{k}_{g}:0": random.normal(size=s).astype("f")
        for g in "icfo"
        for k, s in sizes.items()
    }
    options = {
        "name": "lstm",
        "output_dim": 2,
        "inner_activation": "hard_sigmoid",
        "batch_input_shape": [None, 1, 3],
    }
    with h5py.File("old.h5", "w") as file:
        file.attrs["model_config"] = json.dumps(
            {"class_name": "Sequential", "config": [{"class_name": "LSTM", "config": options}]}
        )
        file.create_group("model_weights").attrs["layer_names"] = [np.bytes_("lstm")]
        file.create_group("model_weights/lstm").attrs["weight_names"] = [*map(np.bytes_, arrays)]
        file["model_weights/lstm"].update(arrays)
    assert run(["repair", "old.h5", "-o", "new.keras"]) == 0
    i, c, o = (x[0] @ arrays[f"lstm_W_{gate}:0"] + arrays[f"lstm_b_{gate}:0"] for gate in "ico")
    wanted = np.clip(0.2 * o + 0.5, 0, 1) * np.tanh(np.clip(0.2 * i + 0.5, 0, 1) * np.tanh(c))
    np.testing.assert_allclose(
        keras.saving.load_model("new.keras").predict(x, verbose=0), wanted, atol=1e-6
    )


def test_what_the_user_put_into_a_legacy_file_comes_through_a_repair():
    shutil.copy(DATA / "k2.15_attention.h5", "old.h5")
    with h5py.File("old.h5", "a") as file:
        file.attrs["class_names"] = "cat,dog"
        file["scaler/mean"], file["layers"] = np.arange(3.0), 7
    editor = KerasFileEditor("old.h5")
    editor.repair()
    editor.save("new.keras")
    assert_predicts(keras.saving.load_model("new.keras"), "k2.15_attention")
    with h5py.File(io.BytesIO(zipfile.ZipFile("new.keras").read("model.weights.h5"))) as file:
        assert dict(file.attrs) == {"class_names": "cat,dog"}
        assert (file["scaler/mean"][:].tolist(), file["own_layers"][()]) == ([0, 1, 2], 7)

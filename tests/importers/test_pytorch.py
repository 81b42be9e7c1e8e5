"""PyTorch's own outputs are the oracle. `data/pytorch_models.py` recorded them."""

import os
import pickle
import zipfile

import keras
import numpy as np
import pytest
from keras import layers as L
from models import DATA, assert_predicts, changes_the_model

from keras_file_editor import KerasFileEditor, KerasFileError, RepairError

FOLDER = DATA / "pytorch"
pytestmark = changes_the_model


def images(classes=2, epsilon=1e-5):
    return keras.Sequential(
        [
            keras.Input((6, 7, 3)),
            L.Conv2D(4, 3, use_bias=False),
            L.BatchNormalization(epsilon=epsilon),
            L.PReLU(shared_axes=[1, 2]),
            L.Conv2D(8, 1, groups=2),
            L.DepthwiseConv2D(3, depth_multiplier=2),
            L.Flatten(),
            L.BatchNormalization(epsilon=epsilon),
            L.Dense(classes),
        ]
    )


def generator():
    layers = [L.Dense(24, "relu"), L.Reshape((2, 3, 4)), L.Conv2DTranspose(4, 2, strides=2)]
    return keras.Sequential([keras.Input((3,)), *layers])


def sequences():
    ids = keras.Input((5,), dtype="int32")
    x = L.Embedding(9, 4)(ids)
    for _ in range(2):
        x = L.Bidirectional(L.GRU(2, return_sequences=True))(x)
    x = L.SimpleRNN(4, return_sequences=True)(L.LSTM(4, return_sequences=True)(x))
    x = L.MultiHeadAttention(2, 2)(x, x)
    return keras.Model(ids, L.Dense(9, use_bias=False, name="head")(x))


def twins(*names):
    activations = ["tanh", None] * 2
    layers = (L.Dense(3, a, name=n) for a, n in zip(activations, names or [None] * 4))
    return keras.Sequential([keras.Input((3,)), *layers])


def repaired(name, model, **options):
    editor = KerasFileEditor(FOLDER / name)
    editor.repair(model, **options)
    editor.save("out.keras")
    return keras.saving.load_model("out.keras")


@pytest.mark.parametrize("build", [images, generator, sequences])
def test_a_training_checkpoint_needs_no_hints(build):
    assert_predicts(repaired(f"{build.__name__}.pt", build()), f"pytorch/{build.__name__}")


def test_numbers_in_names_give_a_safetensors_file_its_order():
    model = repaired("images.safetensors", images())
    assert_predicts(model, "pytorch/images")


def test_a_tie_is_refused_and_its_hints_settle_it():
    with pytest.raises(RepairError, match="ambiguous") as refused:
        KerasFileEditor(FOLDER / "twins.safetensors").repair(twins())
    for hints in refused.value.hints:
        KerasFileEditor(FOLDER / "twins.safetensors").plan_repair(twins(), hints=hints)
    hints = {"blocks.*.up": "*_first", "blocks.*.down": "*_second"}
    model = twins("0_first", "0_second", "1_first", "1_second")
    assert_predicts(repaired("twins.safetensors", model, hints=hints), "pytorch/twins")


def test_layers_that_are_named_after_their_modules_need_no_order():
    model = twins("blocks_0_up", "blocks_0_down", "blocks_1_up", "blocks_1_down")
    assert_predicts(repaired("twins.safetensors", model), "pytorch/twins")


def test_another_head_is_a_loss():
    with pytest.raises(RepairError) as refused:
        KerasFileEditor(FOLDER / "images.pt").repair(images(classes=5))
    assert refused.value.allow


def test_the_plan_names_the_traps_and_claims_nothing():
    notes = "\n".join(KerasFileEditor(FOLDER / "images.pt").plan_repair(images(2, 1e-3)).notes)
    assert "0.001" in notes
    plan = KerasFileEditor(FOLDER / "images.pt").plan_repair(images())
    assert not plan.notes and plan.proof == "none" and "`expected`" in str(plan)


def test_views_of_one_storage_are_read():
    whole, weights = np.arange(24.0).reshape(4, 6), KerasFileEditor(FOLDER / "views.pt").weights
    wanted = {"turned": whole.T, "gaps": whole[1:, ::2], "repeated": whole[[0, 0]], "scalar": 7}
    for name, values in (wanted | {"half": whole, "parameter": whole}).items():
        np.testing.assert_array_equal(np.asarray(weights[name], "float32"), values)
    assert weights["half"].dtype.name == "bfloat16"


@pytest.mark.parametrize(
    ("name", "cause"),
    [("module.pt", "whole pickled"), ("script.pt", "TorchScript"), ("before_1.6.pt", "before 1.6")],
)
def test_other_kinds_are_refused_by_name(name, cause):
    with zipfile.ZipFile("script.pt", "w") as archive:
        for member in "data.pkl", "constants.pkl", "code/__torch__.py":
            archive.writestr(f"script/{member}", "")
    with pytest.raises(KerasFileError, match=f"(?s){cause}.*(torch.save|from_torch)"):
        KerasFileEditor(name if name == "script.pt" else FOLDER / name)


def test_a_tensor_cannot_reach_past_its_storage():
    with zipfile.ZipFile(FOLDER / "views.pt") as old, zipfile.ZipFile("short.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name)[:8] if "/data/" in name else old.read(name))
    with pytest.raises(KerasFileError, match="past its storage"):
        KerasFileEditor("short.pt")


def test_nothing_in_the_pickle_is_called():
    class Planted:
        def __reduce__(self):
            return os.mkdir, ("marker",)

    with zipfile.ZipFile("m.pt", "w") as archive:
        archive.writestr("m/data.pkl", pickle.dumps({"weight": Planted()}, 2))
        archive.writestr("m/version", "3")
    with pytest.raises(KerasFileError, match="without a state dict"):
        KerasFileEditor("m.pt")
    assert not os.path.exists("marker")


def test_channels_that_are_merged_into_another_axis_are_named():
    model = images()
    merged = keras.Sequential([model.inputs[0], *model.layers[:5], L.Reshape((2, -1), name="rows")])
    notes = KerasFileEditor(FOLDER / "images.pt").plan_repair(merged).notes
    assert any("'rows' may order" in note for note in notes)

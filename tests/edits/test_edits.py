import keras
import numpy as np
import pytest
from keras import layers as L
from models import (
    assert_same_weights,
    chain,
    changes_the_model,
    contents,
    mixed,
    opened,
    slots_of,
    stack,
    with_slots,
)

from keras_file_editor import KerasFileEditor, KerasFileError, KerasFileWarning

EDITS = [
    ("add_object", "layers/new", {"0": np.ones(2), "cell": {"0": np.ones(3)}}),
    ("add_weights", "head", {"2": np.ones(2)}),
    ("rename_object", "head", "tail"),
    ("rename_weight", "head", "bias", "5"),
    ("delete_object", "reader"),
    ("delete_weight", "head", "0"),
    ("move_object", "head", "heads/dense"),
    ("copy_object", "head", "layers/twin"),
    ("replace_weight", "head", "bias", [1, 2]),
    ("resize_weight", "head", "kernel", (2, 9)),
    ("cast", "bfloat16"),
    ("rename_layer", "head", "tail"),
]
REFUSED = [
    ("already exists", "rename_object", "head", "bidirectional"),
    ("already exists", "move_object", "head", "layers/sequential"),
    ("already exists", "copy_object", "head", "layers/sequential"),
    ("already exists", "rename_weight", "head", "0", "1"),
    ("into itself", "move_object", "backbone", "layers/sequential/inner"),
    ("move_object", "rename_object", "head", "a/b"),
    ("cannot be a key", "add_object", "layers/../x", {}),
    ("layers/dense', 'layers/sequential/layers/dense", "delete_object", "dense"),
    ("Did you mean .*'head'", "delete_object", "haed"),
    ("holds '0' .kernel.", "delete_weight", "head", "7"),
    ("expected shape", "replace_weight", "head", "1", np.ones(3)),
    ("cannot hold", "replace_weight", "head", "1", [1e300, 0]),
    ("numbers or strings", "add_weights", "head", {"2": np.ones(1), "3": object()}),
    ("rank differs", "resize_weight", "head", "0", (3,)),
    ("model.quantize", "cast", "int8"),
    ("no path or layer name matches", "cast", "float16", "nothing*"),
    ("already named", "rename_layer", "head", "mixer"),
]


@pytest.fixture(scope="module")
def model():
    return mixed()


def saved(editor):
    editor.save("state.weights.h5")
    return contents("state.weights.h5")


@pytest.mark.parametrize("edit", EDITS, ids=lambda edit: edit[0])
def test_each_edit_changes_the_view_and_undo_takes_it_back(model, edit):
    editor = opened(model)
    before = saved(editor)
    getattr(editor, edit[0])(*edit[1:])
    assert saved(editor) != before
    assert repr(editor.history[0]).startswith(f"{edit[0]}(")
    editor.undo()
    assert saved(editor) == before
    assert editor.history == []


@pytest.mark.parametrize("refused", REFUSED, ids=lambda refused: refused[1])
def test_a_refused_edit_changes_nothing(model, refused):
    editor = opened(model)
    before = saved(editor)
    with pytest.raises(KerasFileError, match=refused[0]):
        getattr(editor, refused[1])(*refused[2:])
    assert saved(editor) == before


def test_add_object_warns_when_it_replaces(model):
    editor = opened(model)
    with pytest.warns(KerasFileWarning, match="replaces"):
        editor.add_object("layers/dense", {"0": [1.0]})
    assert "layers/dense/1" not in editor.weights


def test_an_inserted_layer_is_fixed_by_hand_for_both_loaders():
    old, new = stack("a", "b"), stack("a", "extra", "b", seed=1)
    editor = opened(old)
    assert not editor.compare(new).ok
    editor.rename_object("layers/dense_1", "dense_2")
    editor.add_object("layers/dense_1", dict(enumerate(new.get_layer("extra").weights)))
    editor.save("fixed.keras")
    new.load_weights("fixed.keras")
    assert_same_weights(new.get_layer("b"), old.get_layer("b"))
    assert_same_weights(keras.saving.load_model("fixed.keras"), new)


def test_without_a_model_the_old_config_is_kept_with_a_warning():
    editor = opened(stack("a", "b"))
    editor.delete_object("b")
    with pytest.warns(KerasFileWarning, match="`load_model` will fail"):
        editor.save("out.keras")
    assert contents("out.keras")["config.json"] == contents("m.keras")["config.json"]
    with pytest.raises(KerasFileError, match="needs a model config"):
        opened(stack("a"), "m.weights.h5").save("out.keras")


def test_a_model_that_does_not_fit_cannot_give_its_config():
    with pytest.raises(KerasFileError, match="does not fit"):
        opened(stack("a"), "m.weights.h5").save("out.keras", reference_model=stack("a", "b"))


def test_a_renamed_layer_loads_under_its_new_name(model):
    editor = opened(model)
    editor.rename_layer("shared", "twice")
    editor.rename_layer("head", "tail")
    editor.save("out.keras")
    loaded = keras.saving.load_model("out.keras")
    assert_same_weights(loaded.get_layer("twice"), model.get_layer("shared"))
    assert loaded.output_names == ["tail"]


def test_recurrent_weights_resize_gate_by_gate():
    old = chain((3, 2), L.LSTM(2))
    editor = opened(old)
    editor.resize_weight("cell", "bias", (12,), fill=-1)
    gates = np.asarray(editor.weights["layers/lstm/cell/2"]).reshape(4, 3)
    np.testing.assert_array_equal(gates[:, :2].ravel(), old.get_weights()[2])
    assert (gates[:, 2] == -1).all()


def test_a_cast_that_overflows_fails_the_save():
    editor = opened(stack("a"))
    editor.replace_weight("a", "bias", [1e9, 0, 0, 0])
    editor.cast("float16")
    with pytest.raises(KerasFileError, match="float16 cannot hold"):
        editor.save("out.keras")


@changes_the_model
def test_a_copy_outlives_the_editor_it_came_from():
    editor, donor = opened(stack("a")), stack("x", seed=3)
    with opened(donor, "donor.keras") as other:
        editor.copy_object("x", "layers/dense_1", source=other)
    editor.load_into(target := stack("a", "b", seed=4))
    assert_same_weights(target.get_layer("b"), donor)


def test_load_into_leaves_the_model_alone_when_it_refuses():
    target = stack("b", "a", seed=1)
    with pytest.raises(KerasFileError, match="would load into"):
        opened(stack("a", "b")).load_into(target)
    assert_same_weights(target, stack("b", "a", seed=1))


def test_writes_through_the_dicts_are_saved():
    old = stack("a", "b")
    editor = opened(old)
    assert len(keras.tree.flatten(editor.weights_dict)) == 4
    layers, config = editor.weights_dict["layers"], editor.config
    layers["dense"], layers["dense_1"] = layers["dense_1"], layers["dense"]
    layers["dense"]["1"] = np.zeros(4, "float32")
    config["config"]["layers"][1]["config"]["activation"] = "relu"
    editor.save("out.keras")
    loaded = keras.saving.load_model("out.keras")
    np.testing.assert_array_equal(loaded.layers[1].kernel, old.layers[2].kernel)
    assert not np.any(np.array(loaded.layers[1].bias))
    assert loaded.layers[1].activation.__name__ == "relu"


def test_writes_that_could_not_be_saved_raise():
    editor = opened(stack("a", "b"))
    held = editor.weights_dict["layers"]["dense"]
    for array in held["0"], held["0"][0], np.asarray(held["0"]):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    editor.delete_object("a")
    held["0"] = np.ones(2)
    with pytest.raises(KerasFileError, match="gone"):
        editor.summary()


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
def test_slots_follow_their_weights(name):
    old, new = with_slots(stack("a", "b")), with_slots(stack("b", "extra", "a"))
    editor = opened(old, name)
    editor.rename_object("a", "dense_2")
    editor.rename_object("b", "dense")
    editor.add_object("layers/dense_1", {"0": np.ones((4, 4), "f"), "1": np.ones(4, "f")})
    editor.save("out.weights.h5", reference_model=new)
    new.load_weights("out.weights.h5")
    for layer in "ab":
        assert slots_of(new, new.get_layer(layer)) == slots_of(old, old.get_layer(layer))
    assert slots_of(new, new.get_layer("extra")) == [0, 0]
    with pytest.warns(KerasFileWarning, match="optimizer state"):
        editor.save("out.weights.h5")
    assert "optimizer/0" not in KerasFileEditor("out.weights.h5").weights

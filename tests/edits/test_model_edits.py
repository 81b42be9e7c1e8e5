import shlex
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers as L
from models import (
    DATA,
    assert_predicts,
    assert_same_outputs,
    chain,
    opened,
    randomize,
    slots_of,
    stack,
    subclassed,
    with_slots,
)

from keras_file_editor import KerasFileEditor, KerasFileError, KerasFileWarning, RepairError, cli

X = np.random.default_rng(0).normal(size=(2, 4)).astype("float32")


def images(size, channels=3):
    return np.random.default_rng(0).normal(size=(2, size, size, channels)).astype("float32")


def classifier(size=8, last="softmax", seed=0):
    backbone = keras.Sequential(
        [L.Conv2D(4, 3, name="stem"), L.GlobalAveragePooling2D(name="pool")], name="backbone"
    )
    layers = L.GaussianNoise(1.0, name="augment"), backbone, L.Dense(5, last, name="head")
    return chain((size, size, 3), *layers, seed=seed)


def result(editor):
    editor.save("out.keras")
    return keras.saving.load_model("out.keras")


def assert_close(got, wanted, atol=1e-5):
    np.testing.assert_allclose(*map(keras.ops.convert_to_numpy, (got, wanted)), atol=atol)


def assert_refused(editor, change, match, error=KerasFileError):
    with pytest.raises(error, match=match):
        change()
    assert not editor.history


def test_a_new_input_size_reaches_nested_models():
    editor = opened(classifier())
    editor.set_input_shape((None, 12, 12, 3))
    assert_same_outputs(result(editor), classifier(12), images(12))


def test_a_weight_that_depends_on_the_size_is_named():
    editor = opened(chain((4, 2), L.Flatten(), L.Dense(2, name="head")))
    assert_refused(editor, lambda: editor.set_input_shape((None, 5, 2)), "head", RepairError)
    assert editor.set_input_shape((None, 5, 2), allow="initialize").loss == "initialize"
    assert np.all(result(editor).get_layer("head").get_weights()[0])


def test_a_fixed_reshape_in_the_way_is_named():
    editor = opened(chain((4, 2), L.Reshape((8,), name="fixed"), L.Dense(2)))
    assert_refused(editor, lambda: editor.set_input_shape((None, 5, 2)), "fixed")


def test_a_grey_image_gives_what_its_three_fold_copy_gave():
    editor, grey = opened(old := classifier()), images(8, 1)
    editor.set_input_shape((None, 8, 8, 1), allow="resize")
    assert_close(result(editor)(grey), old(np.repeat(grey, 3, -1)))


def test_a_setting_changes_and_a_misspelt_one_is_refused():
    editor = opened(classifier())
    assert_refused(editor, lambda: editor.update_layer("head", {"unitz": 3}), "units")
    assert_refused(editor, lambda: editor.update_layer("haed", {"units": 3}), "head")
    assert "change" in editor.update_layer("head", {"activation": None}).reason
    assert_same_outputs(result(editor), classifier(last=None), images(8))


def test_removing_what_does_nothing_is_proven_by_verify():
    editor = opened(classifier())
    assert "same" in editor.remove_layer("augment").reason
    assert editor.verify().ok
    assert "augment" not in [layer.name for layer in result(editor).layers]


def test_a_layer_with_two_inputs_cannot_be_removed():
    x = keras.Input((4,))
    editor = opened(keras.Model(x, L.Add(name="join")([x, L.Dense(4)(x)])))
    assert_refused(editor, lambda: editor.remove_layer("join"), "join")


def test_an_inserted_layer_is_initialized_and_the_others_keep_their_slots():
    editor = opened(old := with_slots(stack("a", "b")))
    editor.insert_layer(L.Dense(4, name="new"), after="a")
    new = result(editor)
    assert np.all(new.get_layer("new").get_weights()[0])
    for name in "ab":
        assert slots_of(new, new.get_layer(name)) == slots_of(old, old.get_layer(name))
    assert slots_of(new, new.get_layer("new")) == [0, 0]


def test_the_two_halves_of_a_cut_give_the_whole():
    old = classifier()
    front, back = opened(old), KerasFileEditor("m.keras")
    front.extract(outputs="stem")
    back.extract(inputs="stem")
    assert_close(result(back)(result(front)(images(8))), old(images(8)))


def test_a_cut_that_needs_another_input_is_refused():
    x = keras.Input((4,), name="source")
    editor = opened(keras.Model(x, L.Add()([x, L.Dense(4, name="block")(x)])))
    assert_refused(editor, lambda: editor.extract(inputs="block"), "source")


def test_inlining_keeps_shared_layers_and_renames_a_clash():
    inner = keras.Sequential([L.Dense(4, name="a")], name="inner")
    old = chain((4,), L.Dense(4, name="a"), inner, inner)
    editor = opened(old)
    with pytest.warns(KerasFileWarning, match="'a'"):
        editor.inline_models()
    new = result(editor)
    assert [type(layer) for layer in new.layers[1:]] == [L.Dense, L.Dense]
    assert_same_outputs(new, old, X)


def test_mixed_precision_becomes_float32():
    old = chain((4,), L.Dense(4, dtype="mixed_float16"))
    editor = opened(old)
    editor.set_dtype_policy("float32")
    new = result(editor)
    assert new.output.dtype == "float32"
    assert_close(new(X), X @ old.get_weights()[0] + old.get_weights()[1])


def test_lora_is_merged_and_turned_off():
    old = stack("a")
    old.get_layer("a").enable_lora(2)
    editor = opened(randomize(old))
    editor.merge_lora()
    new = result(editor)
    assert len(new.trainable_weights) == 2
    assert_same_outputs(new, old, X)


def test_a_plan_replays_on_another_checkpoint_without_keras():
    editor = opened(classifier())
    editor.remove_layer("augment")
    editor.set_input_shape((None, 12, 12, 3))
    editor.history.save("plan.json")
    classifier(seed=1).save("other.keras")
    code = (
        "import sys; sys.modules['keras'] = None\n"
        "from keras_file_editor import KerasFileEditor\n"
        "editor = KerasFileEditor('other.keras')\n"
        "editor.apply('plan.json'); editor.save('out.keras')"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert_same_outputs(keras.saving.load_model("out.keras"), classifier(12, seed=1), images(12))


def test_undo_takes_an_edit_back():
    editor = opened(old := classifier())
    editor.extract(outputs="pool")
    editor.undo()
    assert_same_outputs(result(editor), old, images(8))


def test_a_subclassed_model_says_why_it_cannot_be_edited():
    layer = L.Dense(4, name="a")
    editor = opened(subclassed([layer], a=layer))
    assert_refused(editor, lambda: editor.remove_layer("a"), "class's code")


def test_deleting_a_layer_s_object_points_to_remove_layer():
    editor = opened(classifier())
    editor.delete_object("layers/gaussian_noise")
    with pytest.warns(KerasFileWarning, match="still has 'augment'.*remove_layer"):
        editor.save("out.keras")


def test_an_old_file_is_edited_before_its_repair():
    editor = KerasFileEditor(DATA / "k2.15_attention.h5")
    last = editor.config["config"]["layers"][-1]["name"]
    editor.insert_layer(L.Dropout(0.5), after=last)
    editor.repair()
    assert_predicts(result(editor), "k2.15_attention")


class Loss(L.Layer):
    def call(self, inputs):
        return keras.ops.sum(inputs[0] * inputs[1], -1)


def with_a_loss_head(model):
    labels = keras.Input((4,))
    keras.Model([model.input, labels], Loss()([model.output, labels])).save("m.keras")


def with_an_unknown_setting(model):
    editor = opened(model)
    for entry in editor.config["config"]["layers"][1:]:
        entry["config"]["freeze"] = True
    with pytest.warns(KerasFileWarning, match="will fail"):
        editor.save("m.keras")


@pytest.mark.parametrize("spoil", [with_a_loss_head, with_an_unknown_setting])
def test_the_edit_that_a_refusal_prints_gets_past_it(spoil, capsys):
    spoil(old := stack("a", "b"))
    assert cli.run(["repair", "m.keras", "-o", "out.keras"]) == 1
    printed = "".join(capsys.readouterr()).split("run `keras-file-editor ")[1].split("`")[0]
    assert cli.run(shlex.split(printed)) == 0
    assert_same_outputs(keras.saving.load_model("m_edited.keras"), old, X)

    editor = KerasFileEditor("m.keras")
    with pytest.raises(RepairError) as refused:
        editor.repair()
    exec(str(refused.value).split("call `")[1].split("`")[0], {"editor": editor})
    editor.repair()
    assert_same_outputs(result(editor), old, X)


def test_a_rescaling_for_each_channel_stands_in_the_way_of_grey_images():
    editor = opened(chain((8, 8, 3), L.Rescaling([1.0, 2.0, 3.0], name="scale"), L.Conv2D(2, 3)))
    with pytest.raises(KerasFileError, match="'scale' has other values for each channel"):
        editor.set_input_shape((None, 8, 8, 1), allow="resize")

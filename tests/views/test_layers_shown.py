"""What the summary and the diff say about the model itself."""

import keras
import pytest
from keras import layers as L
from models import DATA, changes_the_model, opened, stack

from keras_file_editor import KerasFileEditor, RepairError


def summary(editor, *arguments, **keywords):
    lines = []
    editor.summary(*arguments, **keywords, print_fn=lines.append)
    return "\n".join(lines)


def test_the_summary_has_the_wiring_and_marks_a_call_in_training():
    x = keras.Input((4,), name="x")
    noisy = L.Dropout(0.5, name="noise")(L.Dense(4, name="branch")(x), training=True)
    editor = opened(keras.Model(x, L.Dense(2, name="head")(L.Add(name="join")([x, noisy]))))
    assert "Called with training=True: noise" in " ".join(summary(editor).split())
    wiring = " ".join(summary(editor, weightless=True).split())
    assert "join Add (None, 4) x, noise head Dense (None, 2) join" in wiring


@pytest.mark.parametrize("name", ["tf2.8_rnn.tfjs", "k2.15_tf_op_layers.h5"])
def test_legacy_layers_are_in_the_order_of_the_model(name):
    editor = KerasFileEditor(DATA / name)
    shown = summary(editor, weightless=True)
    layers = [each["config"]["name"] for each in editor.config["config"]["layers"]]
    places = [shown.index(f" {name}/") for name in layers if f" {name}/" in shown]
    assert places == sorted(places) and len(places) > 1


def test_a_saved_model_lists_its_slots_only_on_request():
    pytest.importorskip("tensorflow")
    editor = KerasFileEditor(DATA / "tf2.8_trained.savedmodel")
    assert "OPTIMIZER_SLOT" not in summary(editor) and "Optimizer state" in summary(editor)
    assert "OPTIMIZER_SLOT" in summary(editor, "*")


@pytest.mark.parametrize("loss, is_changed", [("mse", False), ("mae", True)])
def test_the_loss_is_compared_across_formats(loss, is_changed):
    model = stack("a")
    model.compile("sgd", "mse")
    model.save("m.h5")
    model.compile("sgd", loss)
    found = opened(model).diff("m.h5").differences
    changes = [(d.first, d.second) for d in found if (d.setting or "").startswith("compile")]
    assert changes == ([("mae", "mse")] if is_changed else [])


@pytest.mark.parametrize("count, has_others", [(2, False), (3, True)])
def test_a_tie_says_when_it_has_more_answers(count, has_others):
    with pytest.raises(RepairError) as refused:
        opened(stack(*[None] * count), "m.weights.h5").repair(stack(None), allow="drop")
    assert ("There are other answers" in str(refused.value)) == has_others


@changes_the_model
@pytest.mark.parametrize("repairs", [False, True])
def test_a_new_name_survives_the_config_of_the_model(repairs):
    editor, model = opened(stack("a", "b", "c")), stack("a", "b")
    editor.delete_object("c")
    editor.rename_layer("a", "first")
    editor.repair(model) if repairs else editor.compare(model)
    editor.save("out.keras")
    assert keras.saving.load_model("out.keras").layers[1].name == "first"

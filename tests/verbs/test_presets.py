"""KerasHub presets are handled whole. These need keras-hub, and a Keras that it supports."""

import os

import keras
import numpy as np
import pytest

from keras_file_editor import KerasFileEditor, KerasFileError, KerasFileWarning, RepairError

keras_hub = pytest.importorskip("keras_hub")
X = {
    "token_ids": np.array([[1, 7, 2]]),
    "segment_ids": np.zeros((1, 3), int),
    "padding_mask": np.ones((1, 3), int),
}


def backbone(vocabulary=20):
    return keras_hub.models.BertBackbone(vocabulary, 1, 2, 8, 8, max_sequence_length=4)


def classifier(vocabulary=20):
    return keras_hub.models.BertTextClassifier(backbone(vocabulary), 3, preprocessor=None)


def assert_same(first, second, atol=1e-5):
    for got, wanted in zip(
        *(keras.tree.flatten(model(X)) for model in (first, second)), strict=True
    ):
        np.testing.assert_allclose(got, wanted, atol=atol)


@pytest.fixture
def task():
    (model := classifier()).save_to_preset("old")
    return model


def test_the_head_is_listed_diffed_compared_and_verified(task, capsys):
    editor = KerasFileEditor("old")
    assert editor.compare().ok and editor.compare(task).ok and editor.compare(task.backbone).ok
    assert not [
        found
        for found in editor.diff(task).differences
        if "optimizer" not in found.path and found.kind != "config"
    ]
    head = next(path for path in editor.weights if path.startswith("task/") and path[-1] == "1")
    editor.replace_weight(head[:-2], "1", [9.0, 0, -9.0])
    assert [found.path for found in editor.diff("old").differences] == [head]
    assert editor.verify().first_difference.layer == "logits"
    editor.summary()
    assert {"TransformerEncoder", "PositionEmbedding", "kernel", "gamma"} <= {
        *capsys.readouterr().out.split()
    }


@pytest.mark.parametrize("make", [classifier, backbone])
def test_the_head_survives_a_repair(task, make):
    editor = KerasFileEditor("old")
    editor.plan_repair(make(vocabulary=25)).save("plan.json")
    # Only the code of a class that is not built in says what its settings do to the predictions.
    with pytest.warns(KerasFileWarning, match="vocabulary_size is 20 in the file and 25"):
        editor.apply("plan.json")
    editor.save("old", zipped=False)
    loaded = keras_hub.models.TextClassifier.from_preset("old", preprocessor=None)
    assert loaded.backbone.vocabulary_size == 25
    assert_same(loaded, task)


def test_a_preset_loads_into_a_task_and_saves_as_one(task):
    editor, other = KerasFileEditor("old"), classifier()
    editor.load_into(other)
    assert_same(other, task)
    editor.save("task.keras", reference_model=other)
    assert_same(keras.saving.load_model("task.keras"), task)


def test_a_head_that_does_not_load_is_an_error(task):
    editor = KerasFileEditor("old")
    editor.delete_weight(next(p for p in editor.weights if p.startswith("task/"))[:-2], "1")
    assert not editor.compare().ok
    os.truncate("old/task.weights.h5", 0)
    with pytest.raises(KerasFileError, match=r"task\.weights\.h5.*empty"):
        KerasFileEditor("old")


def test_an_adapter_loads_into_its_backbone_and_no_other():
    model, other = backbone(), backbone()
    other.set_weights(model.get_weights())
    model.enable_lora(2)
    for weight in model.trainable_weights:
        if "lora" in weight.name:
            weight.assign(np.random.default_rng(0).normal(size=weight.shape))
    model.save_lora_weights("a.lora.h5")
    KerasFileEditor("a.lora.h5").save("b.lora.h5")
    editor = KerasFileEditor("b.lora.h5")
    editor.load_into(other)
    assert_same(other, model)
    (wider := backbone()).enable_lora(3)
    assert not editor.compare(wider).ok
    with pytest.raises(RepairError, match="adapter"):
        editor.repair(wider, allow="resize")


def test_int8_fits_itself_and_goes_back_to_float():
    model, plain = backbone(), backbone()
    model.quantize("int8")
    model.save("a.keras")
    editor = KerasFileEditor("a.keras")
    assert editor.compare().ok
    editor.repair(plain, allow="cast")
    editor.load_into(plain)
    assert_same(plain, model, atol=0.05)


def test_dinov2_takes_a_file_for_another_image_size():
    def make(side):
        return keras_hub.models.DINOV2Backbone(
            2, 1, 8, 2, 8, image_shape=(side, side, 3), position_embedding_shape=(8, 8)
        )

    make(4).save_weights("m.weights.h5")
    editor, ours, keras_own = KerasFileEditor("m.weights.h5"), make(6), make(6)
    assert editor.compare(ours).ok and editor.plan_repair(ours).steps == ()
    editor.load_into(ours)
    keras_own.load_weights("m.weights.h5")
    for got, wanted in zip(ours.get_weights(), keras_own.get_weights()):
        np.testing.assert_array_equal(got, wanted)


def test_a_setting_inside_a_task_is_updated(task):
    task.save("task.keras")
    editor = KerasFileEditor("task.keras")
    with pytest.raises(KerasFileError, match="has the setting 'drop'"):
        editor.update_layer("BertBackbone", {"drop": 0.3})
    editor.update_layer("BertBackbone", {"dropout": 0.3}, remove=["num_segments"])
    editor.save("new.keras")
    new = keras.saving.load_model("new.keras")
    assert new.backbone.dropout == 0.3
    assert_same(new, task)


def test_an_old_vit_preprocessor_still_normalizes():
    converter = keras_hub.layers.ViTImageConverter(image_size=(4, 4), scale=0.5)
    keras.Model(image := keras.Input((4, 4, 3)), converter(image)).save("vit.keras")
    editor = KerasFileEditor("vit.keras")
    editor.config["config"]["layers"][1]["config"] |= {
        "norm_mean": [1, 2, 3],
        "norm_std": [2, 4, 8],
    }
    with pytest.warns(KerasFileWarning, match="norm_mean"):
        editor.save("old.keras")
    editor = KerasFileEditor("old.keras")
    editor.repair()
    editor.save("new.keras")
    x = np.ones((1, 4, 4, 3), "float32")
    np.testing.assert_allclose(
        keras.saving.load_model("new.keras")(x), (x / 2 - [1, 2, 3]) / [2, 4, 8]
    )

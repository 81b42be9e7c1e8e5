"""An edit of the model keeps its predictions and its training, or says what it changes."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers as L
from models import assert_same_outputs, assert_same_weights, chain, opened

from keras_file_editor import KerasFileError, KerasFileWarning

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")


def result(editor):
    editor.save("out.keras")
    return keras.saving.load_model("out.keras")


def test_a_layer_that_trains_inside_a_frozen_backbone_goes_on_training():
    backbone = keras.Sequential([keras.Input((4,)), L.Dense(4), L.Dense(4, name="top")])
    backbone.trainable = False
    backbone.get_layer("top").trainable = True
    editor = opened(keras.Model(x := keras.Input((4,)), L.Dense(1)(backbone(x))))
    editor.inline_models()
    assert len(result(editor).trainable_weights) == 4


def test_a_removed_layer_leaves_its_cast():
    image = keras.Input((2, 2, 1), dtype="uint8")
    old = keras.Model(image, L.RandomFlip(name="augment")(image, training=False) - 128)
    editor = opened(old)
    editor.remove_layer("augment")
    x = np.arange(4, dtype="uint8").reshape(1, 2, 2, 1)
    np.testing.assert_array_equal(result(editor).predict_on_batch(x), x - 128.0)


@pytest.mark.parametrize(
    ("layers", "x"),
    [
        (lambda: [L.Normalization(mean=2e5, variance=1e10), L.Dense(4)], [[3e5]]),
        (lambda: [L.Flatten(), L.Embedding(5000, 3)], [[3001]]),
    ],
)
def test_half_precision_leaves_large_values_and_ids_alone(layers, x):
    old = keras.Sequential([keras.Input((1,)), *layers()])
    editor = opened(old)
    editor.set_dtype_policy("mixed_float16")
    got, wanted = (model.predict_on_batch(np.float32(x)) for model in (result(editor), old))
    np.testing.assert_allclose(got, wanted, rtol=0.02, atol=1e-3)


def test_a_float_policy_dequantizes_and_int8_is_left_to_keras():
    old = keras.Sequential([keras.Input((4,)), L.Dense(2)])
    with pytest.raises(KerasFileError, match="quantize"):
        opened(old).set_dtype_policy("int8")
    old.quantize("int8")
    editor = opened(old)
    with pytest.warns(KerasFileWarning, match="float weights"):
        editor.set_dtype_policy("float32")
    np.testing.assert_allclose(result(editor)(X), old(X), atol=0.05)


@pytest.mark.beyond_numpy
def test_the_loss_follows_a_change_to_logits():
    old = keras.Sequential([keras.Input((4,)), L.Dense(3, "softmax", name="head")])
    old.compile("sgd", "sparse_categorical_crossentropy")
    editor, labels = opened(old), np.arange(8) % 3
    editor.update_layer("head", {"activation": None})
    got, wanted = (model.test_on_batch(X, labels) for model in (result(editor), old))
    assert got == pytest.approx(wanted, rel=1e-4)


def test_inlined_outputs_keep_their_names():
    x = keras.Input((4,))
    old = keras.Model(x, [keras.Sequential([L.Dense(1)], name=name)(x) for name in ("age", "size")])
    editor = opened(old)
    editor.inline_models()
    new = result(editor)
    assert new.output_names == ["age", "size"]
    assert_same_outputs(lambda x: new(x)[1], lambda x: old(x)[1], X)


def test_a_size_at_which_an_index_leaves_its_table_is_refused():
    steps = keras.Input((4, 2))
    places = keras.ops.cumsum(keras.ops.ones_like(steps[:, :, 0], dtype="int32"), 1) - 1
    editor = opened(keras.Model(steps, steps + L.Embedding(4, 2, name="positions")(places)))
    with pytest.raises(KerasFileError, match="positions"):
        editor.set_input_shape((None, 8, 2))


def test_the_same_edit_gives_the_same_weights_and_a_word_is_no_flag():
    editor, results = opened(keras.Sequential([keras.Input((4,)), L.Dense(2, name="head")])), []
    for _ in range(2):
        editor.update_layer("head", {"units": 3}, allow="initialize")
        results.append(result(editor))
        editor.undo()
    assert_same_weights(*results)
    with pytest.raises(KerasFileError, match="use_bias"):
        editor.update_layer("head", {"use_bias": "FALSE"})


def test_a_layer_that_is_forced_to_train_does_not_wake_the_next():
    old = chain((4,), L.Dense(8), L.Dropout(0.0, name="drop"), L.BatchNormalization(), L.Dense(2))
    editor = opened(old)
    with warnings.catch_warnings(action="ignore", category=KerasFileWarning):
        editor.update_layer("drop", {"training": True})
    # As in `predict`. A bare `model(x)` passes the flag on in Keras 3.8, whoever made the model.
    got, wanted = (model(X, training=False) for model in (result(editor), old))
    np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_the_line_that_freezes_an_edited_attention_works():
    old = keras.Model(x := keras.Input((3, 4)), L.MultiHeadAttention(1, 2, name="att")(x, x))
    editor = opened(old)
    with pytest.warns(KerasFileWarning, match="to False again"):
        editor.update_layer("att", {"trainable": False})
    new = result(editor)
    new.get_layer("att").trainable = False
    assert not new.trainable_weights


def test_a_size_change_that_a_flatten_hides_is_named():
    editor = opened(chain((4, 6, 1), L.Conv2D(2, 1), L.Flatten(name="flat"), L.Dense(2)))
    with pytest.warns(KerasFileWarning, match="'flat'"):
        editor.set_input_shape((None, 6, 4, 1))


def test_half_precision_leaves_a_division_by_a_length_in_float32():
    model = keras.Sequential([keras.Input((3,)), L.Dense(4), L.UnitNormalization()])
    model.set_weights([np.ones((3, 4)), np.zeros(4)])
    editor = opened(model)
    editor.set_dtype_policy("mixed_float16")
    editor.save("half.keras")
    x = np.float32([[50, 50, 50], [0, 0, 0]])
    np.testing.assert_allclose(keras.saving.load_model("half.keras")(x), model(x), atol=1e-3)


def test_the_root_of_an_old_length_is_named():
    steps = keras.Input((5, 1))
    editor = opened(keras.Model(steps, keras.ops.sum(steps, 1) / np.sqrt(5).item()))
    with pytest.warns(match="may have come from the old size"):
        editor.set_input_shape((None, 9, 1))


def test_a_cast_to_the_old_compute_dtype_goes_along_with_the_policy():
    given = keras.Input((1,))
    x = L.Dense(1, kernel_initializer="ones", dtype="mixed_float16")(given)
    editor = opened(keras.Model(given, x + keras.ops.cast(given, x.dtype)))
    editor.set_dtype_policy("float32")
    large = np.float32([[2049], [1e5]])
    np.testing.assert_array_equal(result(editor)(large), 2 * large)


def test_a_replaced_layer_takes_no_weight_in_another_role():
    editor = opened(chain((4,), L.LayerNormalization(scale=False, name="norm")))
    with pytest.raises(KerasFileError, match="beta of 'norm' would become the new layer's gamma"):
        editor.replace_layer("norm", L.LayerNormalization(center=False))
    editor.replace_layer("norm", L.GroupNormalization(1, scale=False))
    assert [weight.name for weight in result(editor).weights] == ["beta"]


def test_ids_pass_a_wrapper_without_being_rounded():
    old, ids = chain((1, 2), L.TimeDistributed(L.Embedding(3002, 2))), np.float32([[[2049, 3001]]])
    editor = opened(old)
    editor.set_dtype_policy("mixed_bfloat16")
    np.testing.assert_allclose(np.float32(result(editor)(ids)), old(ids), atol=0.02)

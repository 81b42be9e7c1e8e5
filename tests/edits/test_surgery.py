"""Deleting channels, folding and joining. Stock Keras is the oracle."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops
from models import DATA, assert_same_outputs, chain, opened, train_step

from keras_file_editor import KerasFileEditor, KerasFileError, KerasFileWarning, cli

IMAGES = np.random.default_rng(0).normal(size=(2, 4, 4, 3)).astype("float32")
EACH = np.arange(1, 9, dtype="float32")


def result(editor):
    editor.save("out.keras")
    return keras.saving.load_model("out.keras")


def of_images(function, seed=0):
    model = keras.Model(image := keras.Input((4, 4, 3)), function(image))
    random = np.random.default_rng(seed)
    for weight in model.weights:
        weight.assign(random.uniform(0.1 if "variance" in weight.name else -0.6, 0.6, weight.shape))
    return model


def stem(x, name="stem", width=8):
    return L.Conv2D(width, 1, use_bias=False, name=name)(x)


def steps(x):
    return L.Reshape((16, 8))(x)


def through_a_shared_layer(x):
    shared = keras.Sequential([L.Dense(3)])
    return shared(x) + shared(ops.tanh(stem(x, "other")))


def through_a_split(x):
    first, second = ops.split(x, [3], -1)
    return ops.concatenate([L.Dense(2)(first), L.Dense(2)(second[..., 1:])], -1)


def through_attention(x):
    x = steps(x)
    return L.MultiHeadAttention(2, 3)(L.Dense(5)(ops.mean(x, 1, keepdims=True)), x)


def normalized_with_channels_first(x):
    mean = np.where(np.arange(8) == 1, 0, EACH)
    try:
        normalized = L.Normalization(1, mean=mean, variance=EACH)(L.Permute((3, 1, 2))(x))
    except ValueError:
        pytest.skip("This Keras takes given statistics only along the last axis.")
    return L.Flatten()(normalized)


def through_a_shared_factor(x):
    shared = L.Rescaling(EACH.tolist())
    return L.Dense(2)(shared(x)) + L.Dense(2)(shared(stem(x, "other")))


# For what follows the stem: the channels that go, if 1 is deleted.
FOLLOWERS = {
    "flatten": (lambda x: L.Flatten()(L.Dropout(0.1, (None, 1, 1, 8))(L.PReLU()(x))), [1]),
    "flatten with the channels first": (lambda x: L.Flatten()(L.Permute((3, 1, 2))(x)), [1]),
    "a multiplier": (lambda x: L.SeparableConv2D(2, 2, depth_multiplier=2)(x), [1]),
    "a group for each channel": (lambda x: L.Conv2D(16, 2, groups=8, use_bias=False)(x), [1]),
    "two groups": (lambda x: L.Conv2D(4, 2, groups=2)(x), [1, 5]),
    "halves that gate each other": (lambda x: L.Multiply()(ops.split(x, 2, -1)), [1, 5]),
    "a split and a slice": (through_a_split, [1]),
    "wrappers": (lambda x: L.Bidirectional(L.GRU(2))(L.TimeDistributed(L.Flatten())(x)), [1]),
    "attention": (through_attention, [1]),
    "a shared layer": (through_a_shared_layer, [1]),
    "a factor for each": (lambda x: L.Rescaling(EACH.tolist())(x) * EACH[None, None], [1]),
    "statistics in the config": (normalized_with_channels_first, [1]),
    "a shared factor": (through_a_shared_factor, [1]),
    "padding": (lambda x: ops.pad(x, [(0, 0), (1, 2), (0, 1), (0, 0)]), [1]),
    "a stack": (lambda x: L.Flatten()(ops.stack([x, ops.flip(x, 1), ops.cumsum(x, 2)], -1)), [1]),
    "an einsum": (lambda x: L.EinsumDense("abc,cd->abd", (16, 3))(steps(x)), [1]),
}


@pytest.mark.filterwarnings("ignore:.*are coupled to those")
@pytest.mark.parametrize("name", FOLLOWERS)
def test_deleting_silent_channels_changes_nothing(name):
    follower, gone = FOLLOWERS[name]
    old = of_images(lambda x: L.Dense(2)(follower(stem(x))))
    for layer in (each for each in old.layers if each.name in ("stem", "other")):
        layer.kernel.assign(np.array(layer.kernel) * ~np.isin(range(8), gone))
    editor = opened(old)
    editor.delete_channels("stem", [1])
    new = result(editor)
    assert new.get_layer("stem").filters == 8 - len(gone)
    assert_same_outputs(new, old, IMAGES)
    assert new(IMAGES, training=True).shape == old(IMAGES).shape


def test_a_recurrent_layer_loses_units_with_those_that_give_its_state():
    def network(x):
        x = steps(stem(x))
        _, *states = L.LSTM(4, return_state=True, use_bias=False, name="encoder")(x)
        return L.Dense(2)(L.LSTM(4, use_bias=False, name="decoder")(x, initial_state=states))

    old = of_images(network)
    for weight in (*old.get_layer("encoder").weights, *old.get_layer("decoder").weights):
        weight.assign(np.array(weight) * (np.arange(16) % 4 != 2))
    editor = opened(old)
    editor.delete_channels("decoder", [2])
    new = result(editor)
    assert new.get_layer("encoder").units == 3
    assert_same_outputs(new, old, IMAGES)


def test_what_mixes_channels_is_named_and_what_cannot_be_followed_stays():
    def network(x):
        x = L.LayerNormalization(name="norm")(stem(x))
        return L.Dense(2)(ops.roll(stem(x, "scaled"), 1, -1))

    editor = opened(of_images(network))
    with pytest.raises(KerasFileError, match="cannot be followed"):
        editor.delete_channels("scaled", [0])
    reason = editor.prune(0.5).reason
    assert "'norm' mixes" in reason and "'scaled' stays whole" in reason
    assert [result(editor).get_layer(name).filters for name in ("stem", "scaled")] == [4, 8]


@pytest.mark.beyond_numpy
def test_pruning_goes_by_the_scale_of_a_normalization_and_training_resumes():
    old = chain((4,), L.Dense(4, name="wide"), L.BatchNormalization(name="norm"), L.Dense(2))
    train_step(old, "adam")
    old.get_layer("norm").gamma.assign([1, 1e-3, 1e-3, 1])
    editor = opened(old)
    editor.prune(0.5)
    new = result(editor)
    slots = [next(v for v in model.optimizer.variables if v.ndim == 2) for model in (new, old)]
    np.testing.assert_array_equal(slots[0], np.array(slots[1])[:, [0, 3]])


def test_a_normalization_folds_into_either_neighbour_or_stays():
    def network(x):
        x = L.BatchNormalization()(L.DepthwiseConv2D(2, depth_multiplier=2, use_bias=False)(x))
        x = L.BatchNormalization(center=False)(L.Conv2DTranspose(3, 2)(x))
        x = L.Conv2D(3, 2)(L.BatchNormalization()(L.ReLU()(x)))
        return L.Conv2D(2, 3, padding="same")(L.BatchNormalization(name="padded")(L.ReLU()(x)))

    old = of_images(network)
    editor = opened(old)
    assert "'padded' stays" in editor.fold_batch_norm().reason
    new = result(editor)
    assert len(new.layers) == len(old.layers) - 3
    assert_same_outputs(new, old, IMAGES)


def test_two_normalizations_fold_into_the_layer_between_them():
    old = chain((4,), L.BatchNormalization(), L.Dense(3), L.BatchNormalization())
    editor = opened(old)
    editor.fold_batch_norm()
    assert_same_outputs(result(editor), old, IMAGES[0, :, :, 0])


def classifier(seed):
    keras.backend.clear_session()  # So the names clash, as those of one script's runs do.
    model = keras.Sequential([keras.Input((4,)), L.Dense(4), L.Dense(4, "softmax")])
    model.compile("sgd", "categorical_crossentropy")
    model.set_weights([np.random.default_rng(seed).normal(size=w.shape) for w in model.weights])
    model.save(f"{seed}.keras")
    return model


def test_an_ensemble_keeps_its_loss():
    first, second, x = classifier(0), classifier(1), IMAGES[0, :, :, 0]
    assert (
        cli.run(["merge", "0.keras", "1.keras", "--ensemble", "--shares", "3,1", "-o", "out.keras"])
        == 0
    )
    new, wanted = keras.saving.load_model("out.keras"), 0.75 * first(x) + 0.25 * second(x)
    np.testing.assert_allclose(new(x), wanted, atol=1e-5)
    assert new.loss == "categorical_crossentropy"


def test_a_live_model_in_front_and_an_editor_behind():
    models, x = [classifier(seed) for seed in range(3)], IMAGES[0, :, :, 0]
    editor = KerasFileEditor("1.keras")
    editor.prepend(models[0])
    with pytest.raises(KerasFileError, match=r"gives \(None, 4\), and .* takes \(None, 5\)"):
        editor.append(chain((5,), L.Dense(1)))
    with pytest.warns(KerasFileWarning, match="No loss"):
        editor.append(KerasFileEditor("2.keras"))
    editor.history.save("plan.json")
    again = KerasFileEditor("1.keras")
    again.apply("plan.json")
    np.testing.assert_allclose(result(again)(x), models[2](models[1](models[0](x))), atol=1e-5)


def test_an_average_takes_only_checkpoints_of_one_model():
    first, second = classifier(0), classifier(1)
    second.save_weights("1.weights.h5")
    editor = KerasFileEditor("0.keras")
    with pytest.raises(KerasFileError, match="other settings"):
        editor.average(
            [keras.Sequential([keras.Input((4,)), L.Dense(4, "relu"), L.Dense(4, "softmax")])]
        )
    editor.average(["1.weights.h5"])
    for got, a, b in zip(result(editor).get_weights(), first.get_weights(), second.get_weights()):
        np.testing.assert_allclose(got, (a + b) / 2, atol=1e-6)


def test_a_fourth_channel_behind_normalizations_changes_nothing():
    def network(x):
        x = L.Normalization(mean=[1, 2, 3], variance=[4, 5, 6])(x)
        return stem(L.Normalization()(x))

    old = of_images(network)
    old.layers[2].finalize_state()
    editor = opened(old)
    assert "add nothing" in editor.set_input_shape((None, 4, 4, 4), allow="resize", fill=0).reason
    wider = np.concatenate([IMAGES, IMAGES[..., :1]], -1)
    np.testing.assert_allclose(result(editor)(wider), old(IMAGES), atol=1e-5)


def test_inputs_that_must_agree_change_together():
    first, second = (keras.Input((5, 2), name=name) for name in "ab")
    keras.Model([first, second], L.Add()([first, second])).save("m.keras")
    shapes = ["--input-shape", "a=None,7,2", "--input-shape", "b=None,7,2"]
    assert cli.run(["edit", "m.keras", *shapes, "-o", "out.keras"]) == 0
    assert keras.saving.load_model("out.keras").output_shape == (None, 7, 2)


@pytest.mark.parametrize("is_an_output", [False, True])
def test_weights_are_reordered_when_the_channels_go_last(is_an_output):
    image = keras.Input((3, 4, 5))
    x = L.MaxPooling2D(2, 1, data_format="channels_first")(image)
    flat = L.Dropout(0.1)(L.Reshape((-1,))(L.PReLU(shared_axes=[3])(x)))
    old = keras.Model(image, [L.Dense(2)(flat), flat if is_an_output else L.Dense(1)(flat)])
    rng = np.random.default_rng(0)
    old.set_weights([rng.normal(size=weight.shape) for weight in old.weights])
    old.save("m.keras")
    editor = KerasFileEditor("m.keras")
    editor.to_channels_last()
    new, x = result(editor), rng.normal(size=(2, 3, 4, 5)).astype("float32")
    assert len(new.layers) == len(old.layers) + is_an_output
    for ours, theirs in zip(new(np.moveaxis(x, 1, -1)), old(x)):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_head_on_a_frozen_backbone_trains():
    backbone = chain((4,), L.Dense(3))
    backbone.trainable = False
    backbone.save("m.keras")
    editor = KerasFileEditor("m.keras")
    editor.append(chain((3,), L.Dense(2)))
    assert [weight.shape for weight in result(editor).trainable_weights] == [(3, 2), (2,)]


def test_an_ensemble_pairs_its_ends_by_name():
    def model(order):
        user, item = keras.Input((2,), name="user"), keras.Input((2,), name="item")
        outputs = [L.Dense(1, name="age")(user), L.Dense(1, name="price")(item)]
        return keras.Model([user, item][::order], outputs[::order])

    first, second, x = model(1), model(-1), [IMAGES[0, 0, :, :2], IMAGES[0, 1, :, :2]]
    first.save("m.keras")
    editor = KerasFileEditor("m.keras")
    editor.ensemble([second])
    wanted = (np.array(first(x)) + np.array(second(x[::-1]))[::-1]) / 2
    np.testing.assert_allclose(result(editor)(x), wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("own", "words"),
    [({"shape": (4,), "dtype": "uint8"}, "cannot hold"), ({"shape": (None,)}, "agree")],
)
def test_an_ensemble_refuses_inputs_that_a_member_cannot_take(own, words):
    keras.Sequential([keras.Input(**own), L.Rescaling(0.5)]).save("m.keras")
    with pytest.raises(KerasFileError, match=words):
        KerasFileEditor("m.keras").ensemble([chain((4,), L.Dense(4))])


def test_a_grouped_convolution_takes_no_further_channels_by_a_resize():
    chain((5, 4), L.Conv1D(2, 1, groups=2)).save("m.keras")
    with pytest.raises(KerasFileError, match="initialize"):
        KerasFileEditor("m.keras").set_input_shape((None, 5, 6), allow="resize", fill=0)


def test_a_constraint_does_not_undo_the_folding():
    chain((4,), L.Dense(3, kernel_constraint="unit_norm"), L.BatchNormalization()).save("m.keras")
    editor = KerasFileEditor("m.keras")
    assert "constraints and regularizers" in editor.fold_batch_norm().reason
    assert result(editor).weights[0].constraint is None


def test_channels_pass_a_gate_of_one_map():
    x = keras.Input((5, 3))
    wide = L.Conv1D(4, 1, name="wide", use_bias=False)(x)
    old = keras.Model(x, L.Dense(2)(L.Conv1D(1, 1, activation="sigmoid")(wide) * wide))
    old.get_layer("wide").kernel.assign(old.get_layer("wide").kernel * np.float32([1, 0, 1, 1]))
    old.save("m.keras")
    editor, steps = KerasFileEditor("m.keras"), np.arange(15.0).reshape(1, 5, 3) / 9
    editor.delete_channels("wide", [1])
    np.testing.assert_allclose(result(editor)(steps), old(steps), atol=1e-5)


def test_a_reversal_of_all_channels_is_followed():
    old = of_images(lambda x: L.Dense(2)(stem(x)[..., ::-1]))
    old.get_layer("stem").kernel.assign(
        np.array(old.get_layer("stem").kernel) * (np.arange(8) != 1)
    )
    editor = opened(old)
    editor.delete_channels("stem", [1])
    np.testing.assert_allclose(result(editor)(IMAGES), old(IMAGES), atol=1e-5)


def test_prune_names_a_recurrent_layer_that_it_cannot_narrow():
    cells = L.RNN([L.LSTMCell(8), L.LSTMCell(8)], name="stacked")
    editor = opened(keras.Sequential([keras.Input((5, 3)), cells, L.Dense(2)]))
    with pytest.raises(KerasFileError, match="'stacked' stays whole"):
        editor.prune(0.5)


def test_losses_and_metrics_follow_a_deleted_class():
    model = keras.Sequential([keras.Input((4,)), L.Dense(4, "softmax", name="head")])
    metrics = [
        keras.metrics.Recall(class_id=2, name="third"),
        keras.metrics.Recall(class_id=0, name="first"),
        keras.metrics.AUC(multi_label=True, num_labels=4),
    ]
    loss = keras.losses.CategoricalFocalCrossentropy(alpha=[0.1, 0.2, 0.3, 0.4])
    model.compile("adam", loss, metrics=metrics)
    editor = opened(model)
    with pytest.warns(KerasFileWarning) as said:
        editor.delete_channels("head", [0])
    assert any("'first' is left out" in str(each.message) for each in said)
    settings = result(editor).get_compile_config()
    assert settings["loss"]["config"]["alpha"] == [0.2, 0.3, 0.4]
    recall, area = (each["config"] for each in settings["metrics"])
    assert (recall["name"], recall["class_id"], area["num_labels"]) == ("third", 1, 3)


def test_a_normalization_that_is_given_a_mask_is_not_folded():
    given = keras.Input((4, 3))
    x = L.BatchNormalization()(L.Dense(2)(given), mask=ops.any(ops.not_equal(given, 0), -1))
    x = L.BatchNormalization()(L.Dense(2)(x))
    old = keras.Model(given, L.GlobalAveragePooling1D()(x))
    editor = opened(old)
    # In Keras 3.8, a layer does not pass on a mask that it gets as an argument, so both can fold.
    count = "2 normalizations" if keras.__version__.startswith("3.8.") else "1 normalization"
    assert f"with {count} folded" in editor.fold_batch_norm().reason
    padded = np.ones((1, 4, 3), "float32") * [[1], [1], [0], [0]]
    np.testing.assert_allclose(result(editor)(padded), old(padded), atol=1e-5)


@pytest.mark.parametrize(
    ("mean", "variance", "policy"),
    [(1.7e9, 1e6, "float32"), (2000, 25, "mixed_float16"), (0, 1e-11, "mixed_float16")],
)
def test_statistics_that_a_kernel_would_round_are_not_folded(mean, variance, policy):
    normalization = L.BatchNormalization(epsilon=1e-10, dtype=policy)
    model = keras.Sequential([keras.Input((2,)), normalization, L.Dense(2, dtype=policy)])
    normalization.moving_mean.assign([mean, 0])
    normalization.moving_variance.assign([variance, 1])
    editor = opened(model)
    assert "stays, because its statistics" in editor.fold_batch_norm().reason
    assert isinstance(result(editor).layers[0], L.BatchNormalization)


@pytest.mark.parametrize(
    "first",
    [
        lambda x: x - ops.mean(x, -1, keepdims=True),
        lambda x: x[:, 1:] * x[:, -1:],
        lambda x: L.UnitNormalization()(x),
    ],
)
def test_zeros_are_not_said_to_hide_a_channel_that_is_read_before_them(first):
    given = keras.Input((3,))
    editor = opened(keras.Model(given, L.Dense(2)(first(given))))
    step = editor.set_input_shape((None, 4), allow="resize", fill=0)
    assert "the predictions change" in step.reason


def test_a_new_channel_of_a_separable_convolution_can_learn():
    old = of_images(lambda x: L.SeparableConv2D(2, 2)(x))
    editor = opened(old)
    assert "add nothing" in editor.set_input_shape((None, 4, 4, 4), allow="resize", fill=0).reason
    new = result(editor)
    np.testing.assert_allclose(new(IMAGES[..., [0, 1, 2, 0]]), old(IMAGES), atol=1e-5)
    assert np.array(new.layers[1].depthwise_kernel)[:, :, 3].any()


def test_a_moving_average_does_not_undo_the_mean():
    for name, value in ("a", 0.0), ("b", 2.0):
        model = keras.Sequential([keras.Input((3,)), L.Dense(1, use_bias=False)])
        model.compile(keras.optimizers.SGD(0.0, use_ema=True), "mse")
        model.set_weights([np.full((3, 1), value)])
        model.optimizer.build(model.trainable_weights)
        model.optimizer._model_variables_moving_average[0].assign(model.weights[0])
        model.save(f"{name}.keras")
    editor = KerasFileEditor("a.keras")
    editor.average(["b.keras"])
    new = result(editor)
    new.optimizer.finalize_variable_values(new.trainable_weights)
    np.testing.assert_allclose(new.weights[0].numpy(), 1.0)


@pytest.mark.filterwarnings("ignore:.*It was repaired first")
def test_a_file_that_does_not_load_for_its_shared_layer_is_repaired_first():
    given, shared = keras.Input((3,)), L.Dense(6)
    inner = keras.Sequential([keras.Input((3,)), shared, L.Dense(4)])
    editor = opened(keras.Model(given, [L.Dense(2)(inner(given)), L.Dense(2)(shared(given))]))
    editor.prune(0.5)
    assert [y.shape for y in result(editor)(np.ones((1, 3)))] == [(1, 2), (1, 2)]


def test_what_the_repair_before_an_edit_leaves_out_is_said():
    old_keras = pytest.importorskip("tf_keras")
    reader = old_keras.layers.LSTM(6, recurrent_activation="hard_sigmoid")
    old = old_keras.Sequential([old_keras.Input((4, 3)), reader, old_keras.layers.Dense(2)])
    old.compile("adam", "mse")
    old.optimizer.build(old.trainable_weights)
    old.save("old.h5")
    with pytest.warns(KerasFileWarning, match="repaired first. Optimizer state"):
        KerasFileEditor("old.h5").prune(0.5)


def test_folding_names_the_penalty_of_the_normalization_itself():
    normalization = L.BatchNormalization(activity_regularizer="l1", name="norm")
    keras.Sequential([keras.Input((3,)), L.Dense(4), normalization]).save("m.keras")
    assert "regularizers of 'norm' are gone" in KerasFileEditor("m.keras").fold_batch_norm().reason


def test_a_softmax_in_a_recurrent_layer_is_said_to_mix_its_channels():
    recurrent = L.SimpleRNN(6, activation="softmax", name="steps")
    keras.Sequential([keras.Input((5, 3)), recurrent, L.Dense(2)]).save("m.keras")
    assert "'steps' mixes" in KerasFileEditor("m.keras").delete_channels("steps", [1]).reason


def test_new_channels_that_are_averaged_before_any_kernel_are_named():
    image = keras.Input((4, 4, 3))
    grey = keras.ops.mean(image, -1, keepdims=True)
    keras.Model(image, L.Conv2D(2, 3)(grey)).save("m.keras")
    step = KerasFileEditor("m.keras").set_input_shape((None, 4, 4, 4), allow="resize", fill=0)
    assert "mixes the new entries with the old ones" in step.reason


def test_a_refusal_says_why_resizing_is_not_enough():
    keras.Sequential([keras.Input((4, 4, 3)), L.Flatten(), L.Dense(2)]).save("m.keras")
    with pytest.raises(KerasFileError, match="Resizing is not enough"):
        KerasFileEditor("m.keras").set_input_shape((None, 2, 8, 4), allow="resize")


def beside_features(x):
    return L.Concatenate()([x, stem(x), x])


def two_flattened(x):
    return L.Concatenate()([L.Flatten()(x), L.Flatten()(stem(x))])


@pytest.mark.parametrize(
    "network",
    [
        lambda x: L.Dense(2)(L.Flatten()(x)),
        lambda x: L.Dense(2)(L.BatchNormalization()(L.Dropout(0.1)(two_flattened(x)))),
        lambda x: L.Dense(2)(L.Flatten()(L.Permute((3, 1, 2))(L.MaxPooling2D()(x)))),
        lambda x: L.Conv2D(2, 3)(beside_features(x)),
        lambda x: L.SeparableConv2D(2, 3, depth_multiplier=2)(beside_features(x)),
        lambda x: stem(L.DepthwiseConv2D(3, depth_multiplier=2)(beside_features(x)), "last"),
        lambda x: keras.Sequential([L.PReLU(), L.Dense(2)])(beside_features(x)),
        lambda x: L.Bidirectional(L.GRU(2))(L.Reshape((16, -1))(beside_features(x))),
        lambda x: L.TimeDistributed(L.Dense(2))(L.Reshape((4, -1))(x)),
    ],
)
def test_a_new_channel_gets_its_zeros_wherever_its_entries_land(network):
    old = of_images(network)
    editor = opened(old)
    assert "add nothing" in editor.set_input_shape((None, 4, 4, 4), allow="resize", fill=0).reason
    with_a_fourth = np.concatenate([IMAGES, 5 + IMAGES[..., :1]], -1)
    np.testing.assert_allclose(result(editor)(with_a_fourth), old(IMAGES), atol=1e-5)


@pytest.mark.beyond_numpy
def test_a_new_feature_in_the_first_of_two_inputs_moves_the_slots_of_the_second():
    inputs = [keras.Input((2,), name="first"), keras.Input((3,), name="second")]
    old = keras.Model(inputs, L.Dense(1)(L.Concatenate()(inputs)))
    old.compile("adam", "mse")
    first, second = IMAGES[0, 0, :, :2], IMAGES[0, 1]
    old.train_on_batch([first, second], np.ones(4))
    editor = opened(old)
    editor.set_input_shape({"first": (None, 3)}, allow="resize", fill=0)
    new, wider = result(editor), np.pad(first, [(0, 0), (0, 1)])
    old.train_on_batch([first, second], np.ones(4))
    new.train_on_batch([wider, second], np.ones(4))
    np.testing.assert_allclose(new([wider, second]), old([first, second]), atol=1e-6)


def of_two_inputs(*names):
    inputs = [keras.Input((1,), name=name) for name in names]
    return keras.Model(inputs, L.Dense(1)(L.concatenate(inputs)))


def test_a_name_that_contradicts_the_order_is_refused_until_the_names_agree():
    first, second = of_two_inputs("user", "item"), of_two_inputs("item", "user_id")
    editor = opened(first)
    with pytest.raises(KerasFileError, match="'item', but not in the same place"):
        editor.ensemble([second])
    with pytest.raises(KerasFileError, match="'item' in another place"):
        editor.average([second])
    editor.rename_layer("user", "user_id")
    editor.ensemble([second])
    x = [np.ones((1, 1)), np.zeros((1, 1))]
    np.testing.assert_allclose(result(editor)(x), (first(x) + second(x[::-1])) / 2, atol=1e-6)


def test_huge_shares_give_the_mean():
    first, second = of_images(stem), of_images(stem, seed=1)
    editor = opened(first)
    editor.average([second], shares=[1e308, 1e308])
    wanted = (first(IMAGES) + second(IMAGES)) / 2
    np.testing.assert_allclose(result(editor)(IMAGES), wanted, atol=1e-5)


@pytest.mark.parametrize("always_drops", [False, True])
def test_a_normalization_folds_past_a_dropout_that_is_off(always_drops):
    def network(x):
        x = L.BatchNormalization()(L.ReLU()(x))
        return L.Dense(2)(L.Dropout(0.5)(x, **({"training": True} if always_drops else {})))

    old = of_images(network)
    editor = opened(old)
    assert ("stays" in editor.fold_batch_norm().reason) == always_drops
    if not always_drops:
        assert_same_outputs(result(editor), old, IMAGES)


def test_new_channels_that_only_kernels_read_are_no_cause_for_alarm():
    both = L.Bidirectional(L.LSTM(3), backward_layer=L.GRU(3, go_backwards=True))
    old, x = keras.Sequential([keras.Input((4, 2)), both]), IMAGES[0]
    editor = opened(old)
    assert "add nothing" in editor.set_input_shape((None, 4, 3), allow="resize", fill=0).reason
    np.testing.assert_allclose(result(editor)(x), old(x[..., :2]), atol=1e-6)


@pytest.mark.parametrize(
    ("first", "is_the_same"), [(lambda x: x / 2, True), (L.UnitNormalization(), False)]
)
def test_a_grey_image_is_promised_the_same_only_if_it_gets_that(first, is_the_same):
    old, grey = of_images(lambda x: stem(first(x))), IMAGES[..., :1]
    editor = opened(old)
    reason = editor.set_input_shape((None, 4, 4, 1), allow="resize").reason
    assert ("a grey image gives" in reason) == is_the_same
    assert np.allclose(result(editor)(grey), old(grey.repeat(3, -1)), atol=1e-5) == is_the_same


@pytest.mark.skipif(not hasattr(L, "RandomHue"), reason="This Keras has no RandomHue.")
def test_an_augmentation_that_needs_three_colours_must_go_first():
    editor = opened(of_images(lambda x: stem(L.RandomHue(0.2, name="hue")(L.RandomFlip()(x)))))
    with pytest.raises(KerasFileError, match="'hue' could not augment"):
        editor.set_input_shape((None, 4, 4, 4), allow="resize", fill=0)
    editor.remove_layer("hue")
    editor.set_input_shape((None, 4, 4, 4), allow="resize", fill=0)
    assert result(editor)(np.ones((1, 4, 4, 4)), training=True).shape == (1, 4, 4, 8)


def test_a_top_k_stays_within_the_classes():
    model = chain((3,), L.Dense(10, name="head"))
    model.compile("sgd", "mse", metrics=[keras.metrics.SparseTopKCategoricalAccuracy(5)])
    editor = opened(model)
    with pytest.warns(KerasFileWarning, match="`k`"):
        editor.delete_channels("head", range(3, 10))
    assert result(editor).get_compile_config()["metrics"][0]["config"]["k"] == 3


def test_a_layer_that_only_its_model_held_still_is_named_in_a_join():
    model = chain((3,), L.Dense(3, name="top"))
    model.trainable = False
    model.get_layer("top").trainable = True
    with pytest.warns(KerasFileWarning, match="'top' now trains"):
        opened(model).append(chain((3,), L.Dense(2)))


def test_folding_keeps_the_predictions_after_a_dropout_that_always_acts():
    old = of_images(lambda x: L.BatchNormalization()(stem(L.Dropout(1e-9)(x, training=True))))
    editor = opened(old)
    editor.fold_batch_norm()
    got, wanted = (model.predict_on_batch(IMAGES) for model in (result(editor), old))
    np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_a_dropout_that_folding_wakes_is_named():
    old = of_images(
        lambda x: L.Dropout(0.5, name="drop")(L.BatchNormalization()(stem(x), training=False))
    )
    was_asleep = np.array(old(IMAGES, training=True)).all()
    with warnings.catch_warnings(action="ignore"):
        assert ("'drop' ran with" in opened(old).fold_batch_norm().reason) == was_asleep


@pytest.mark.beyond_numpy
def test_a_moving_average_does_not_undo_a_fill():
    model = chain((2,), L.Dense(1, use_bias=False))
    model.compile(keras.optimizers.SGD(0.0, use_ema=True), "mse", run_eagerly=True)
    model.train_on_batch(np.ones((1, 2)), np.ones((1, 1)))
    editor = opened(model)
    editor.set_input_shape((None, 3), allow="resize", fill=0.5)
    new = result(editor)
    new.optimizer.finalize_variable_values(new.trainable_variables)  # As `fit` does in the end.
    assert new.get_weights()[0][2, 0] == 0.5


def test_an_ensemble_of_logits_and_probabilities_is_named():
    with pytest.warns(KerasFileWarning, match="ends in a softmax"):
        opened(chain((3,), L.Dense(2))).ensemble([chain((3,), L.Dense(2), L.Softmax())])


def test_an_ensemble_names_the_mask_and_the_logits_that_its_loss_loses():
    def tagger(masks):
        ids = keras.Input((3,), dtype="int32")
        return keras.Model(ids, L.Dense(2, "softmax")(L.Embedding(5, 2, mask_zero=masks)(ids)))

    model = tagger(masks=True)
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    with pytest.warns(KerasFileWarning):
        reason = opened(model).ensemble([tagger(masks=False)]).reason
    assert "has no mask" in reason and "`from_logits=False`" in reason


def test_a_normalization_along_another_axis_mixes_the_channels_or_stops_them():
    def with_normalization(layer):
        return opened(chain((4, 3), L.Dense(6, name="a"), layer, L.Dense(2)))

    editor = with_normalization(L.BatchNormalization(axis=1))
    assert "mixes its channels" in editor.delete_channels("a", [0]).reason
    with pytest.raises(KerasFileError, match="on another axis"):
        with_normalization(L.GroupNormalization(-1, axis=1)).delete_channels("a", [0])


def test_a_rescaling_has_one_value_for_each_channel():
    old = of_images(lambda x: stem(L.Rescaling([1.0, 2.0, 3.0], name="scale")(x)))
    editor = opened(old)
    with pytest.raises(KerasFileError, match="4 values as its `scale`"):
        editor.update_layer("scale", {"scale": [1.0, 2.0, 3.0, 4.0]})
    editor.set_input_shape((None, 4, 4, 4), allow="resize", fill=0)
    wider = np.concatenate([IMAGES, IMAGES[..., :1]], -1)
    np.testing.assert_allclose(result(editor)(wider), old(IMAGES), atol=1e-5)


def attending(attention):
    def network(x):
        sequence = steps(stem(x))
        return L.Dense(2)(attention(sequence, sequence))

    return of_images(network)


@pytest.mark.parametrize("output_shape", [None, (5,)])
def test_attention_keeps_its_outputs_when_its_inputs_lose_channels(output_shape):
    old = attending(L.MultiHeadAttention(2, 2, output_shape=output_shape, name="looking"))
    kernel = old.get_layer("stem").kernel
    kernel.assign(kernel * np.float32([1, 0, 0, 1, 1, 1, 1, 1]))
    editor = opened(old)
    editor.delete_channels("stem", [1, 2])
    np.testing.assert_allclose(result(editor)(IMAGES), old(IMAGES), atol=1e-5)
    editor.delete_channels("looking", [0])
    assert result(editor).layers[-1].kernel.shape[0] == (output_shape or (8,))[0] - 1


def test_attention_that_must_lose_its_outputs_too_is_named():
    editor = opened(attending(L.GroupQueryAttention(2, 2, 1, name="looking")))
    assert "deleted from 'stem', 'looking'" in editor.delete_channels("stem", [1]).reason
    assert result(editor)(IMAGES).shape == (2, 16, 2)


@pytest.mark.beyond_numpy
def test_a_join_says_whose_optimizer_state_it_keeps():
    model = chain((4,), L.Dense(4))
    model.compile("adam", "mse")
    model.train_on_batch(np.ones((2, 4)), np.ones((2, 4)))
    assert "starts afresh" in opened(model).prepend(chain((2,), L.Dense(4))).reason
    assert "other model is left out" in opened(chain((4,), L.Dense(4))).append(model).reason


def test_folding_into_a_frozen_layer_is_named():
    model = chain((4,), L.Dense(3, trainable=False), L.BatchNormalization(name="norm"))
    assert "'norm' went into a frozen kernel" in opened(model).fold_batch_norm().reason


@pytest.mark.parametrize("policy", ["mixed_float16", "float16"])
def test_a_normalization_stays_if_its_kernel_would_overflow(policy):
    dense = L.Dense(2, kernel_initializer=keras.initializers.Constant(1000), dtype=policy)
    model = keras.Sequential([keras.Input((1,)), dense, L.BatchNormalization(dtype=policy)])
    model.layers[1].gamma.assign([3, 3])
    model.layers[1].moving_variance.assign([1e-3, 1e-3])
    editor, x = opened(model), np.float32([[1e-3]])
    assert "too large for float16" in editor.fold_batch_norm().reason
    np.testing.assert_allclose(result(editor)(x), model(x))


def test_folding_a_frozen_normalization_into_a_kernel_that_trains_is_named():
    model = chain((4,), L.Dense(3), L.BatchNormalization(name="norm", trainable=False))
    assert "frozen 'norm' now train" in opened(model).fold_batch_norm().reason


def test_an_ensemble_says_that_ids_now_pass_through_floats():
    of_ids = keras.Sequential([keras.Input((4,), dtype="int32"), L.Dense(2)])
    with pytest.warns(KerasFileWarning, match="rounds large whole numbers"):
        opened(chain((4,), L.Dense(2))).ensemble([of_ids])


def test_a_larger_image_is_not_said_to_mix_anything():
    editor = opened(of_images(lambda x: L.Conv2D(2, 3)(x)))
    assert "mixes" not in editor.set_input_shape((None, 8, 8, 3)).reason


def test_an_edited_old_model_is_saved_without_a_call_of_repair():
    editor = KerasFileEditor(DATA / "k2.2_sequential.h5")
    editor.set_dtype_policy("float32")
    recorded = np.load(DATA / "k2.2_sequential.io.npz")
    np.testing.assert_allclose(
        result(editor).predict_on_batch(recorded["x"]), recorded["y"], atol=1e-5
    )
    editor.undo()
    assert editor.diff(DATA / "k2.2_sequential.h5").identical


def test_what_the_repair_of_the_other_model_leaves_out_is_told():
    tied = L.Dense(4, name="tied")
    keras.Model(x := keras.Input((4,)), tied(chain((4,), tied)(x))).save("other.keras")
    with pytest.warns(KerasFileWarning, match="other.keras: It was repaired first.*'tied'"):
        opened(chain((4,), L.Dense(4))).append("other.keras")


def test_picking_an_old_channel_does_not_read_the_new_ones():
    editor = opened(of_images(lambda x: L.Conv2D(2, 1)(x) * x[:, :1, :1, 0][..., None]))
    assert "add nothing" in editor.set_input_shape((None, 4, 4, 4), fill=0, allow="resize").reason


def test_widths_that_change_behind_a_concatenation_of_the_same_width_are_named():
    inputs = [keras.Input((3,), name=name) for name in "ab"]
    editor = opened(keras.Model(inputs, L.Dense(2)(L.Concatenate(name="both")(inputs))))
    with pytest.warns(KerasFileWarning, match="'both' keeps its shape"):
        assert "may change" in editor.set_input_shape({"a": (None, 4), "b": (None, 2)}).reason


def test_new_channels_in_the_place_of_a_broadcast_change_the_predictions():
    x = keras.Input((4, 1))
    editor = opened(keras.Model(x, L.Dense(2)(L.Add(name="sum")([x, L.Dense(3)(x)]))))
    with pytest.warns(KerasFileWarning):
        step = editor.set_input_shape((None, 4, 3), allow="resize", fill=0)
    assert "the predictions change" in step.reason and "'sum' reads" in step.reason


def test_a_replaced_layer_of_a_frozen_backbone_stays_frozen():
    backbone = keras.Sequential([keras.Input((4,)), L.Dense(3, name="stem")], name="backbone")
    backbone.trainable = False
    editor = opened(chain((4,), backbone, L.Dense(2)))
    editor.replace_layer("backbone/stem", L.Dense(3, "relu"))
    assert len(result(editor).trainable_weights) == 2


@pytest.mark.beyond_numpy
def test_the_loss_follows_a_replaced_softmax():
    model = chain((4,), L.Dense(3), L.Softmax(name="last"))
    model.compile("sgd", "sparse_categorical_crossentropy")
    editor, batch = opened(model), (np.ones((3, 4)), np.arange(3))
    with pytest.warns(KerasFileWarning, match="gives logits now"):
        editor.replace_layer("last", L.Activation("linear"))
    assert result(editor).test_on_batch(*batch) == pytest.approx(model.test_on_batch(*batch), 1e-4)


def test_channels_are_followed_through_the_normalize_operation():
    model = of_images(lambda x: L.Dense(2)(ops.normalize(L.Dense(5, name="wide")(x))))
    kernel, bias = model.get_layer("wide").get_weights()
    kernel[:, 1], bias[1] = 0, 0
    model.get_layer("wide").set_weights([kernel, bias])
    editor = opened(model)
    editor.delete_channels("wide", [1])
    np.testing.assert_allclose(result(editor)(IMAGES), model(IMAGES), atol=1e-5)

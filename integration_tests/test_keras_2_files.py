"""Single cases for which Keras 2 has to write the file, and says what is right."""

import gc
import operator

import keras
import numpy as np
import pytest

from keras_file_editor import KerasFileEditor, RepairError

tf = pytest.importorskip("tensorflow")
old_keras = pytest.importorskip("tf_keras")
K, OLD = old_keras.backend, old_keras.layers
pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5 file")

PADDED = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("float32")
PADDED[1, 1:] = 0
WHOLE = np.array([[0, 5, 6, 3], [0, 0, 0, 0]], "int32")


def assert_repaired(old, x, name="old.h5"):
    old.save(name)
    editor = KerasFileEditor(name)
    editor.repair()
    editor.save("new.keras")
    got, wanted = np.asarray(keras.saving.load_model("new.keras")(x)), old(x).numpy()
    assert got.dtype.kind == wanted.dtype.kind
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def sequence(x, *layers):
    return old_keras.Sequential([OLD.InputLayer(x.shape[1:], dtype=x.dtype.name), *layers])


def masked_sum(x, mask=None):
    return K.sum(x * K.expand_dims(K.cast(mask, "float32")), axis=1)


def test_a_lambda_gets_the_mask_of_its_input():
    layers = OLD.Masking(), OLD.Dense(2, bias_initializer="ones"), OLD.Lambda(masked_sum)
    assert_repaired(sequence(PADDED, *layers, OLD.Dense(2)), PADDED)


def test_a_lambda_that_reads_a_mask_inside_a_nested_model_is_refused():
    inner = old_keras.Sequential([OLD.Masking(), OLD.Lambda(masked_sum)])
    with pytest.raises(RepairError, match="reads the mask of its input"):
        assert_repaired(sequence(PADDED, inner), PADDED)


@pytest.mark.parametrize(
    "function",
    [lambda x: x & 3, lambda x: x | 8, lambda x: ~x, lambda x: K.any(x, axis=1, keepdims=True)],
)
def test_whole_numbers_in_a_lambda(function):
    assert_repaired(sequence(WHOLE, OLD.Lambda(function)), WHOLE)


def test_an_adapted_normalization_gives_the_inputs_width():
    x, layer = PADDED[0], OLD.Normalization()
    layer.adapt(x)
    old = old_keras.Sequential([layer, OLD.Dense(2)])
    assert_repaired(old, x, "saved_model")


def blocks(library):
    """The blocks are listed in another order than they were made in, as in keras-tcn."""

    class Block(library.layers.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.steps = [library.layers.Conv1D(4, 1, name=f"conv1D_{i}") for i in range(2)]

        def call(self, x):
            return self.steps[1](self.steps[0](x) ** 2)

    class Stack(library.layers.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            made = [Block(name=f"block_{i}") for i in range(2)]
            self.blocks, self.order = (
                (made, (0, 1)) if library is old_keras else (made[::-1], (1, 0))
            )

        def call(self, x):
            return self.blocks[self.order[1]](self.blocks[self.order[0]](x))

    x = library.Input((3, 4))
    return library.Model(x, Stack(name="stack")(x))


def test_stored_names_settle_the_layers_inside_a_custom_one():
    old, new = blocks(old_keras), blocks(keras)
    old.save_weights("old.h5")
    editor = KerasFileEditor("old.h5")
    editor.repair(new)
    editor.load_into(new)
    np.testing.assert_allclose(new(PADDED), old(PADDED), rtol=1e-3, atol=1e-4)


def test_a_hinted_square_kernel_from_tflite_gets_a_note():
    old = sequence(PADDED[0], OLD.Dense(4, use_bias=False))
    editor = converted(old)
    (kernel,) = (path for path, tensor in editor.weights.items() if tensor.shape == (4, 4))
    new = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, use_bias=False, name="d")])
    assert "transposed" in str(editor.plan_repair(new, hints={kernel: "d/kernel"}).notes)


def gated(module, padding, added=3.0, has_bias=True):
    """A squeeze-and-excite block as MobileNetV3 has it, on pixels from 0 to 255.

    The converter folds the 3 into a bias. Without padding, it folds the Rescaling away too.
    """
    layers, images = module.layers, module.Input((8, 8, 3))
    x = layers.Rescaling(1 / 127.5, offset=-1)(images)
    x = layers.Conv2D(4, 3, padding=padding, use_bias=has_bias)(x)
    x = layers.Activation("tanh")(x if has_bias else layers.BatchNormalization()(x))
    gate = layers.Conv2D(4, 1)(layers.GlobalAveragePooling2D(keepdims=True)(x))
    x = layers.Multiply()([x, layers.ReLU(6.0)(gate + added) * (1 / 6)])
    return module.Model(images, layers.Conv2D(2, 1)(x))


def converted(model):
    with open("m.tflite", "wb") as file:
        file.write(tf.lite.TFLiteConverter.from_keras_model(model).convert())
    return KerasFileEditor("m.tflite")


@pytest.mark.parametrize("padding, has_bias", [("same", True), ("valid", True), ("valid", False)])
def test_a_number_that_the_converter_put_into_a_bias_is_taken_out_again(padding, has_bias):
    old_keras.utils.set_random_seed(0)
    old, new = (gated(module, padding, has_bias=has_bias) for module in (old_keras, keras))
    editor = converted(old)
    editor.repair(new)
    editor.load_into(new)
    images = np.random.default_rng(0).uniform(0, 255, (4, 8, 8, 3)).astype("float32")
    np.testing.assert_allclose(new(images), old(images), atol=1e-4)


def test_a_wrong_gate_is_not_taken_for_a_folded_factor():
    old_keras.utils.set_random_seed(0)
    editor = converted(gated(old_keras, "same"))
    # As an array, the 3 is not taken out of the bias. On small inputs the gate then hardly varies.
    with pytest.raises(RepairError, match="does not fit this model"):
        editor.repair(gated(keras, "same", added=np.float32([3, 3, 3, 3])))


def shout(text):
    return tf.strings.upper(text)


def text_model(module, **options):
    layers = module.layers
    words = layers.TextVectorization(standardize=shout, output_sequence_length=3, **options)
    head = [layers.Embedding(6, 2), layers.Flatten(), layers.Dense(1)]
    return module.Sequential([module.Input((1,), dtype="string"), words, *head])


@pytest.mark.parametrize("optimizer", ["Adam", "legacy.Adam"])
def test_a_saved_model_s_adam_reaches_a_model(optimizer):
    old = sequence(PADDED, OLD.Dense(4), OLD.Dense(4))
    old.compile(operator.attrgetter(optimizer)(old_keras.optimizers)(0.1), "mse")
    old.fit(PADDED, PADDED, epochs=2, verbose=0)
    old.save("old", save_traces=False)
    editor = KerasFileEditor("old")
    editor.repair(keras.Sequential([keras.Input((3, 4)), *map(keras.layers.Dense, (4, 4))]))
    editor.save("new.keras")
    new = keras.saving.load_model("new.keras")
    for model in old, new:
        model.train_on_batch(PADDED, PADDED)
    np.testing.assert_allclose(new(PADDED), old(PADDED), atol=1e-4)


def test_a_saved_model_s_vocabulary_and_function_come_along():
    old = text_model(old_keras)
    old.layers[0].adapt(["a b", "b c"])
    old.save("old", save_traces=False)
    with pytest.raises(RepairError, match=r"custom_objects=\{'shout'"):
        KerasFileEditor("old").repair()
    KerasFileEditor("old", custom_objects={"shout": shout}).repair()
    editor = KerasFileEditor("old")
    editor.replace_layer(old.layers[-1].name, keras.layers.Dense(1))
    if keras.backend.backend() == "tensorflow":
        editor.repair(new := text_model(keras))
        editor.load_into(new)
        assert new.layers[0].get_vocabulary() == old.layers[0].get_vocabulary()


def small_u_net(module):
    layers, image = module.layers, module.Input((8, 8, 3))
    skip = layers.Conv2D(4, 3, padding="same", activation="relu")(image)
    x = layers.SeparableConv2D(4, 3, padding="same", use_bias=False)(layers.MaxPooling2D()(skip))
    x = layers.UpSampling2D()(layers.ReLU()(layers.BatchNormalization()(x)))
    x = layers.SeparableConv2D(4, 3, padding="same", depth_multiplier=2)(
        layers.concatenate([x, skip])
    )
    return module.Model(image, layers.Conv2D(1, 1, activation="sigmoid")(x))


def test_an_export_fills_a_u_net_with_separable_convolutions():
    old, new = small_u_net(old_keras), small_u_net(keras)
    random = np.random.default_rng(0)
    old.set_weights(
        [random.uniform(0.1 if w.shape.rank == 1 else -0.5, 0.5, w.shape) for w in old.weights]
    )
    editor = converted(old)
    editor.repair(new)
    editor.load_into(new)
    x = random.normal(size=(2, 8, 8, 3)).astype("float32")
    np.testing.assert_allclose(new(x), old(x), atol=1e-5)


@pytest.mark.parametrize("path", ["old", "old.h5"])
@pytest.mark.parametrize("both_are_nested", [False, True])
def test_a_layer_that_two_models_share_is_named(path, both_are_nested):
    tied, inputs = OLD.Dense(4, name="tied"), old_keras.Input((4,))
    first, second = (old_keras.Sequential([old_keras.Input((4,)), tied]) for _ in range(2))
    old_keras.Model(inputs, (second if both_are_nested else tied)(first(inputs))).save(path)
    assert str(KerasFileEditor(path).repair()).count("each gets a copy of 'tied'") == 1


class Root(OLD.Layer):
    def call(self, x):
        return K.sqrt(x)


@pytest.mark.beyond_numpy
@pytest.mark.parametrize(
    "path, root",
    [
        ("old.h5", OLD.Lambda(lambda x: K.sqrt(x))),
        ("old.h5", OLD.Lambda(lambda x: tf.sqrt(tf.maximum(x, 0.0)))),
        ("old.h5", OLD.Lambda(lambda x: tf.math.xlogy(tf.maximum(x, 0.0), tf.maximum(x, 0.0)))),
        ("old.h5", K.sqrt),
        ("old", K.sqrt),
        ("old", Root()),
    ],
)
def test_a_function_that_is_clamped_at_zero_trains_without_nan(path, root):
    inputs = old_keras.Input((2,))
    old_keras.Model(inputs, root(OLD.Dense(1)(inputs))).save(path)
    editor = KerasFileEditor(path)
    editor.repair()
    editor.save("new.keras")
    new = keras.saving.load_model("new.keras")
    new.compile("sgd", "mse")
    new.train_on_batch(np.float32([[1, 2], [-1, -2]]), np.ones(2))
    assert all(np.isfinite(weight).all() for weight in new.get_weights())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: K.dropout(x, level=0.25),
        lambda x: tf.nn.dropout(x, 0.25),
        lambda x: tf.compat.v1.nn.dropout(x, 0.75),
    ],
)
def test_dropout_in_a_lambda_still_acts_in_predictions(function):
    ones = np.ones((50, 40), "float32")
    old = sequence(ones, OLD.Lambda(function), OLD.Dropout(0.9))
    old.save("old.h5")
    editor = KerasFileEditor("old.h5")
    editor.repair()
    editor.save("new.keras")
    got, wanted = keras.saving.load_model("new.keras").predict_on_batch(ones), old(ones).numpy()
    np.testing.assert_allclose(np.unique(got), np.unique(wanted), rtol=1e-5)
    assert np.mean(got == 0) == pytest.approx(0.25, abs=0.05)


def test_noise_inside_a_nested_model_does_not_turn_on_the_dropout_after_it():
    ones = np.ones((50, 40), "float32")
    inner = old_keras.Input((40,))
    noisy = old_keras.Model(inner, OLD.Dropout(0.9)(OLD.GaussianNoise(1e-6)(inner, training=True)))
    x = old_keras.Input((40,))
    old = old_keras.Model(x, OLD.Dropout(0.9)(noisy(OLD.BatchNormalization()(x, training=False))))
    old.save("old.h5")
    editor = KerasFileEditor("old.h5")
    editor.repair()
    editor.save("new.keras")
    got = keras.saving.load_model("new.keras").predict_on_batch(ones)
    np.testing.assert_allclose(got, old(ones), atol=1e-4)


def test_a_nested_model_ahead_of_an_op_layer_gets_another_channel():
    x, inputs = np.ones((2, 6, 4), "float32"), old_keras.Input((6, 3))
    backbone = old_keras.Sequential([OLD.Conv1D(4, 3, input_shape=(6, 3))])
    old = old_keras.Model(inputs, backbone(inputs) * 2.0)
    old.save("old.h5")
    editor = KerasFileEditor("old.h5")
    editor.set_input_shape((None, 6, 4), fill=0, allow="resize")
    editor.save("new.keras")
    np.testing.assert_allclose(keras.saving.load_model("new.keras")(x), old(x[..., :3]), atol=1e-5)


def test_a_constraint_that_keras_3_lacks_is_left_out():
    x = np.ones((2, 4, 4, 1), "float32")
    old = sequence(x, OLD.Conv2D(1, 3, kernel_constraint=old_keras.constraints.RadialConstraint()))
    old.save("old.h5")
    editor = KerasFileEditor("old.h5")
    assert "'RadialConstraint' is not here" in str(editor.repair())
    editor.save("new.keras")
    np.testing.assert_allclose(keras.saving.load_model("new.keras")(x), old(x), atol=1e-5)


def test_the_parts_of_top_k_go_by_their_names():
    x = np.float32([[3, 1, 4, 1.5], [9, 2, 6, 5]])
    assert_repaired(sequence(x, OLD.Lambda(lambda x: tf.math.top_k(x, 2).values)), x)
    inputs = old_keras.Input((4,))
    assert_repaired(old_keras.Model(inputs, tf.math.top_k(inputs, 2).values), x)
    both = OLD.Lambda(lambda x: tf.math.top_k(x, 2))(inputs)
    assert_repaired(old_keras.Model(inputs, OLD.Dense(1)(both[0])), x)


@keras.saving.register_keras_serializable()
def old_hard_sigmoid(x):
    return keras.ops.hard_sigmoid(1.2 * x)


def test_the_advice_on_training_with_the_old_hard_sigmoid_works():
    def network(framework, activation):
        recurrent = framework.layers.LSTM(2, recurrent_activation=activation)
        bidirectional = framework.layers.Bidirectional(recurrent)
        return framework.Sequential([framework.Input((3, 2)), bidirectional])

    old, x = network(old_keras, "hard_sigmoid"), np.ones((2, 3, 2), "float32")
    old.compile("sgd", "mse")
    old.save("old.h5")
    assert "register_keras_serializable" in str(KerasFileEditor("old.h5").plan_repair())
    new = network(keras, old_hard_sigmoid)
    plan = KerasFileEditor("old.h5").repair(new, inputs=x, expected=old(x).numpy())
    assert plan.proof == "run" and "may differ" not in str(plan)


@pytest.mark.parametrize("path", ["old.h5", "old"])
def test_several_bidirectional_layers_load_every_time(path):
    x = np.ones((2, 3, 2), "float32")
    layers = [OLD.Bidirectional(OLD.SimpleRNN(1, return_sequences=True)) for _ in range(5)]
    old = sequence(x, *layers, *([Root()] if path == "old" else []))
    old.save(path)
    editor = KerasFileEditor(path)
    editor.repair()
    editor.save("new.keras")
    gc.set_threshold(20, 1, 1000)  # Addresses are then soon used again.
    try:
        loaded = [keras.saving.load_model("new.keras") for _ in range(12)]
    finally:
        gc.set_threshold(700, 10, 10)
    for new in loaded:
        np.testing.assert_equal(new.get_weights(), old.get_weights())

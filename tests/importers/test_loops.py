"""Loops and branches, in each source's spelling. The library that wrote the graph is the oracle."""

import collections
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

from keras_file_editor import KerasFileEditor, KerasFileError, KerasFileWarning

tf = pytest.importorskip("tensorflow")
K2 = pytest.importorskip("tf_keras")
L = K2.layers


def drawn(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype("float32")


def padded(batch, length):
    """With padding at the end of the last sample, and in front and in the middle of the first."""
    x = drawn(batch, length, 3)
    x[-1, -2:] = x[0, 0] = x[0, 2] = 0
    return x


def model_of(layers, batch=None, length=None):
    x = first = K2.Input((length, 3), batch)
    for layer in layers:
        x = layer(x)
    model = K2.Model(first, x)
    random = np.random.default_rng(0)  # No two kernels are equal, or TFLite would store them once.
    model.set_weights([random.normal(0, 0.5, weight.shape) for weight in model.weights])
    return model


def concrete(model):
    return tf.function(model).get_concrete_function(tf.TensorSpec(model.input_shape, name="x"))


def serving(model):
    module = tf.Module()
    module.held = model.weights
    tf.saved_model.save(module, "saved", concrete(model))
    return "saved"


def frozen(model):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    graph = convert_variables_to_constants_v2(concrete(model)).graph.as_graph_def()
    Path("m.pb").write_bytes(graph.SerializeToString())
    return "m.pb"


def tflite(model):
    pytest.importorskip("ai_edge_litert")
    module = tf.Module()  # Given the model itself, the converter would trace each of its layers.
    module.held = model.weights
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete(model)], module)
    if model.input_shape[0] is None:
        converter.target_spec.supported_ops = [
            tf.lite.OpsSet.TFLITE_BUILTINS,
            tf.lite.OpsSet.SELECT_TF_OPS,
        ]
        converter._experimental_lower_tensor_list_ops = False
    Path("m.tflite").write_bytes(converter.convert())
    return "m.tflite"


def rebuilt(path):
    editor = path if isinstance(path, KerasFileEditor) else KerasFileEditor(path)
    assert editor.repair().proof == "run"
    editor.save("m.keras")
    return keras.saving.load_model("m.keras")


def classes_in(model):
    return collections.Counter(type(each).__name__ for each in model._flatten_layers())


def assert_agrees(new, old, x):
    got, wanted = keras.tree.flatten(new.predict_on_batch(x)), tf.nest.flatten(old(x))
    assert len(got) == len(wanted)
    for each in wanted:  # A file does not keep the order of its outputs.
        assert any(y.shape == each.shape and np.allclose(y, each, atol=1e-4) for y in got)


SEQUENCES = {"return_sequences": True}
CASES = {
    "stacked": (lambda: [L.LSTM(4, **SEQUENCES), L.GRU(2)], {"LSTM": 1, "GRU": 1}),
    "old defaults": (
        lambda: [
            L.LSTM(4, recurrent_activation="hard_sigmoid", implementation=1, **SEQUENCES),
            L.GRU(2, "relu", reset_after=False, use_bias=False, go_backwards=True),
        ],
        {"LSTM": 1, "GRU": 1},
    ),
    "both ways": (
        lambda: [L.Bidirectional(L.GRU(2, **SEQUENCES)), L.Bidirectional(L.SimpleRNN(2), "sum")],
        {"Bidirectional": 2},
    ),
    "masked": (
        lambda: [
            L.Masking(),
            L.Bidirectional(L.LSTM(2, **SEQUENCES)),
            L.GRU(2, go_backwards=True, **SEQUENCES),
        ],
        {"Bidirectional": 1, "GRU": 1},
    ),
    "states": (
        lambda: [
            L.Masking(),
            lambda x: L.LSTM(2, **SEQUENCES)(x, L.LSTM(2, return_state=True)(x)[1:]),
        ],
        {"LSTM": 2},
    ),
    "cells in one loop": (
        lambda: [L.Masking(), L.RNN([L.LSTMCell(4), L.GRUCell(2)])],
        {"LSTM": 1, "GRU": 1},
    ),
}
FORMS = {
    "serving": (serving, None, None),
    "frozen": (frozen, None, None),
    "tflite": (tflite, None, 5),
    "tflite for one sample": (tflite, 1, 5),
}
USUAL = {
    ("stacked", "tflite for one sample"),
    ("masked", "frozen"),
    ("states", "serving"),
    ("old defaults", "tflite"),
}


@pytest.mark.parametrize(
    ("case", "form"),
    [
        pytest.param(case, form, marks=() if (case, form) in USUAL else pytest.mark.sweep)
        for case in CASES
        for form in FORMS
        if form in ("serving", "tflite") or (case, form) in USUAL
    ],
)
def test_a_recurrent_layer_comes_back(case, form):
    (make, wanted), (export, batch, length) = CASES[case], FORMS[form]
    old = model_of(make(), batch, length)
    new = rebuilt(export(old))
    assert classes_in(new) >= collections.Counter(wanted)
    assert new.count_params() == old.count_params()
    assert_agrees(new, old, padded(batch or 3, length or 7))


class LeakyCell(L.Layer):
    state_size = 3

    def build(self, shape):
        self.loop = self.add_weight("loop", (3, 3))

    def call(self, x, states):
        state = 0.4 * states[0] + 0.6 * tf.tanh(x + states[0] @ self.loop)
        return state, [state]


def test_an_own_cell_is_unrolled_with_one_weight_if_its_length_is_fixed():
    old = model_of([L.RNN(LeakyCell(), **SEQUENCES)], length=4)
    new = rebuilt(serving(old))
    assert new.count_params() == 9
    assert_agrees(new, old, drawn(2, 4, 3))
    with pytest.raises(KerasFileError, match="fixed length"):
        rebuilt(serving(model_of([L.RNN(LeakyCell())])))


def with_function(function, **sizes):
    return model_of([L.Dense(3), L.Lambda(function)], **sizes)


def test_a_loop_without_a_state_is_done_at_once():
    old = with_function(lambda x: tf.map_fn(lambda row: tf.nn.softmax(row * 2, 0), x))
    assert_agrees(rebuilt(serving(old)), old, drawn(4, 2, 3))


@pytest.mark.parametrize(
    ("test", "words"),
    [
        (lambda x: tf.reduce_sum(x) < 9, "depends on the data"),
        (lambda x: tf.constant(True), "limit"),
    ],
)
def test_a_loop_that_may_never_end_is_refused_before_it_runs(test, words):
    old = with_function(lambda x: tf.while_loop(test, lambda x: [x - 1], [x])[0])
    with pytest.raises(KerasFileError, match=f"While.*{words}"):
        rebuilt(serving(old))


@pytest.mark.parametrize("export", [serving, frozen])
def test_a_branch_gives_no_nan_from_the_side_that_is_not_taken(export):
    old = with_function(
        lambda x: tf.cond(tf.reduce_min(x) > 0, lambda: tf.sqrt(x), lambda: x * 2), length=2
    )
    new, x = rebuilt(export(old)), drawn(2, 2, 3)
    assert_agrees(new, old, x)
    new.compile("sgd", "mse")
    new.train_on_batch(x, x)
    assert all(np.isfinite(weight).all() for weight in new.get_weights())


def test_a_plan_does_not_fit_another_constant_in_a_loop():
    def saved(step):
        return serving(
            with_function(
                lambda x: tf.while_loop(
                    lambda x: True, lambda x: [tf.sin(x + step)], [x], maximum_iterations=2
                )[0]
            )
        )

    plan = KerasFileEditor(saved(1.0)).repair()
    with pytest.raises(KerasFileError, match="does not fit"):
        KerasFileEditor(saved(2.0)).apply(plan)


def test_a_spectrogram_and_its_inverse():
    def through_frequencies(x):
        spectrum = tf.signal.stft(x[..., 0], 8, 4)
        turned = tf.complex(tf.abs(spectrum) * 2, tf.cos(tf.math.angle(spectrum)))
        return tf.signal.irfft(turned * spectrum)

    old = with_function(through_frequencies, length=16)
    assert_agrees(rebuilt(serving(old)), old, drawn(2, 16, 3))


def exported_function(function, *specs, held=()):
    module = tf.Module()
    module.held = list(held)
    tf.saved_model.save(module, "saved", tf.function(function).get_concrete_function(*specs))
    return "saved"


STEPS = tf.TensorSpec((None, None, 3), name="x")
GUARDED = {
    "from the end": lambda x: (tf.shape(x)[1] > 1, lambda: x[:, -1] - x[:, -2]),
    "from the start": lambda x: (tf.shape(x)[1] > 8, lambda: x[:, 8]),
    "an index": lambda x: (
        (place := tf.cast(x[0, 0, 0], "int32")) < 2,
        lambda: x[:, 0] + tf.gather([1.0, 2.0], tf.abs(place) % 9 * tf.cast(place > 0, "int32")),
    ),
    "a divisor": lambda x: (
        (count := tf.shape(x)[1] - tf.cast(x[0, 0, 0] > 0, "int32")) > 0,
        lambda: x[:, 0] * tf.cast(12 // count, "float32"),
    ),
}


@pytest.mark.parametrize("kind", GUARDED)
def test_a_branch_still_guards_what_would_fail(kind):
    def function(x):
        return tf.cond(*GUARDED[kind](x), lambda: x[:, 0])

    new = rebuilt(exported_function(function, STEPS))
    for x in np.full((1, 1, 3), 7, "float32"), drawn(2, 4, 3), drawn(2, 10, 3):
        np.testing.assert_allclose(new(x), function(x), atol=1e-5)


def test_a_cell_with_dropout_is_recognised():
    old = model_of([L.LSTM(2, dropout=0.2, recurrent_dropout=0.2)])
    assert_agrees(rebuilt(serving(old)), old, drawn(2, 5, 3))


def test_what_a_cell_changes_about_training_is_said():
    kernel, frozen_one = tf.Variable(drawn(3, 3)), tf.Variable(drawn(3, 3).T, trainable=False)

    def reservoir(x):
        steps = tf.transpose(x, (1, 0, 2))
        return tf.scan(lambda h, x: tf.tanh(x @ kernel / 2 + h @ frozen_one), steps, 0 * x[:, 0])

    plan = KerasFileEditor(exported_function(reservoir, STEPS, held=[kernel, frozen_one])).repair()
    assert "`cell.recurrent_kernel.trainable = False`" in str(plan)
    assert "A constant factor" in str(plan)


def test_a_vectorized_map_over_the_steps():
    def function(x):
        steps = tf.transpose(x, (1, 0, 2))
        return tf.vectorized_map(lambda n: tf.sin(steps[n]), tf.range(tf.shape(x)[1]))

    new = rebuilt(exported_function(function, STEPS))
    for x in drawn(2, 1, 3), drawn(2, 4, 3):
        np.testing.assert_allclose(new(x), function(x), atol=1e-5)


@pytest.mark.parametrize(("shape", "pad_end"), [((None,), False), ((None, None), True)])
def test_the_frames_of_a_waveform_of_any_length(shape, pad_end):
    def function(x):
        return tf.signal.frame(x, 40, 16, pad_end=pad_end)

    new = rebuilt(exported_function(function, tf.TensorSpec(shape, name="x")))
    for length in 40, 48, 101:
        x = drawn(*[2, length][-len(shape) :])
        np.testing.assert_array_equal(new(x), function(x))


def test_one_cell_for_both_directions_stays_one():
    layer = L.SimpleRNN(2)
    old = model_of([lambda x: layer(x) + layer(x[:, ::-1])])
    new = rebuilt(serving(old))
    assert_agrees(new, old, drawn(2, 5, 3))
    assert new.count_params() == old.count_params()


def test_padding_or_cropping_to_one_length():
    def function(x):
        missing = 6 - tf.shape(x)[1]
        return tf.cond(
            missing < 0, lambda: x[:, :6], lambda: tf.pad(x, [[0, 0], [0, missing], [0, 0]])
        )

    new = rebuilt(exported_function(function, STEPS))
    for length in 1, 6, 9:
        np.testing.assert_array_equal(new(drawn(2, length, 3)), function(drawn(2, length, 3)))


def test_the_first_tensorflow_s_resize_of_any_image():
    def function(x):
        return tf.compat.v1.image.resize_images(x, (3, 4))

    new = rebuilt(exported_function(function, tf.TensorSpec((None, None, None, 2), name="x")))
    np.testing.assert_allclose(new(drawn(2, 7, 5, 2)), function(drawn(2, 7, 5, 2)), atol=1e-5)


def trained_gradients(model, x):
    model.compile(keras.optimizers.SGD(1.0), lambda _, y: keras.ops.sum(y))
    before = model.get_weights()
    model.train_on_batch(x, np.zeros(len(x)))
    return [old - new for old, new in zip(before, model.get_weights())]


@pytest.mark.parametrize(
    "side",
    [
        lambda x, w: tf.pow(x[:, 0] @ w, 0.3),
        lambda x, w: tf.reduce_mean(x[:, 1:] - x[:, :-1], 1) @ w,
    ],
    ids=["power", "mean of nothing"],
)
def test_a_weight_of_the_side_that_is_not_taken_stays_as_it_is(side):
    w, u = tf.Variable(-np.ones((3, 3), "float32")), tf.Variable(drawn(3, 3))

    def function(x):
        is_taken = (tf.shape(x)[1] > 1) & (tf.reduce_min(x[:, 0] @ w) > 0)
        return tf.cond(is_taken, lambda: side(x, w), lambda: x[:, 0] @ u)

    new = rebuilt(exported_function(function, tf.TensorSpec((None, None, 3)), held=[w, u]))
    x = np.abs(drawn(2, 1, 3))
    moved = sorted(np.abs(step).sum() for step in trained_gradients(new, x))
    np.testing.assert_allclose(moved, [0, 3 * x.sum()], rtol=1e-4)


@pytest.mark.parametrize(
    ("is_tied", "words"), [(True, "hold a copy for each place"), (False, "was frozen")]
)
def test_a_recurrent_kernel_that_is_tied_or_constant_is_named(is_tied, words):
    w = tf.Variable(drawn(3, 3) / 2)
    u = w if is_tied else drawn(3, 3).T / 2

    def function(x):
        start = tf.zeros([tf.shape(x)[0], 3])
        return tf.scan(lambda h, v: tf.tanh(v @ w + h @ u), tf.transpose(x, [1, 0, 2]), start)[-1]

    path = exported_function(function, tf.TensorSpec((None, None, 3)), held=[w])
    assert words in " ".join(str(KerasFileEditor(path).repair()).split())


def test_a_rebuilt_bidirectional_is_saved_with_both_its_layers():
    old = model_of([L.Bidirectional(L.LSTM(2))])
    editor = KerasFileEditor(serving(old))
    editor.repair()
    editor.save("both.keras")
    with zipfile.ZipFile("both.keras") as archive:
        assert b'"backward_layer"' in archive.read("config.json")
    assert_agrees(keras.saving.load_model("both.keras"), old, drawn(2, 4, 3))


def test_a_branch_that_guards_against_nan_keeps_it_from_the_weights():
    w = tf.Variable(drawn(3, 3))

    def function(x):
        is_finite = tf.math.is_finite(x)
        return tf.cond(
            tf.reduce_all(is_finite), lambda: x @ w, lambda: tf.where(is_finite, x, 0.0) @ w
        )

    new = rebuilt(exported_function(function, tf.TensorSpec((None, 3)), held=[w]))
    (step,) = trained_gradients(new, np.float32([[1, np.nan, 2]]))
    np.testing.assert_allclose(step, np.float32([[1] * 3, [0] * 3, [2] * 3]), atol=1e-5)


def test_a_scan_that_goes_backwards_and_whose_kernel_is_used_again():
    w, u = tf.Variable(drawn(3, 2)), tf.Variable(drawn(2, 2) / 2)

    def function(x):
        steps, start = tf.transpose(x, [1, 0, 2]), tf.zeros([tf.shape(x)[0], 2])
        states = tf.scan(lambda h, v: tf.tanh(v @ w + h @ u), steps, start, reverse=True)
        return tf.transpose(states, [1, 0, 2]) + (x[:, 0] @ w)[:, None]

    editor = KerasFileEditor(exported_function(function, STEPS, held=[w, u]))
    assert "hold a copy for each place" in str(editor.plan_repair())
    new = rebuilt(editor)
    assert classes_in(new)["SimpleRNN"] == 1
    for x in drawn(2, 6, 3), drawn(1, 1, 3):
        np.testing.assert_allclose(new(x), function(x), atol=1e-5)


def test_a_flag_for_training_leaves_the_dropout_inside_its_branch():
    w = tf.Variable(drawn(3, 3))

    def function(x, training):
        return tf.cond(training, lambda: tf.nn.dropout(x @ w, 0.5) @ w, lambda: x @ w @ w)

    specs = tf.TensorSpec((None, 3), name="x"), tf.TensorSpec((), "bool", "training")
    editor = KerasFileEditor(exported_function(function, *specs, held=[w]))
    editor.bind_input("training", False)
    new, x = rebuilt(editor), drawn(2, 3)
    assert [layer.rate for layer in new.layers if isinstance(layer, keras.layers.Dropout)] == [0.5]
    np.testing.assert_allclose(new(x), function(x, tf.constant(False)), atol=1e-5)


def test_another_flag_stays_an_input():
    def function(x, is_left):
        return tf.cond(is_left, lambda: tf.sin(x), lambda: tf.cos(x))

    specs = tf.TensorSpec((None, 3), name="x"), tf.TensorSpec((), "bool", "is_left")
    new, x = rebuilt(exported_function(function, *specs)), drawn(2, 3)
    for is_left, wanted in (True, np.sin(x)), (False, np.cos(x)):
        np.testing.assert_allclose(new({"x": x, "is_left": np.array(is_left)}), wanted, atol=1e-5)


def test_a_frozen_switch_among_three_sides():
    def function(x):
        sides = [lambda: tf.sin(x), lambda: x * 2, lambda: x + 5]
        return tf.switch_case(tf.cast(x[0, 0, 0], "int32"), sides)

    old = model_of([L.Lambda(function)])
    new = rebuilt(frozen(old))
    for index in -1, 0, 1, 2, 7:
        assert_agrees(new, old, np.full((1, 2, 3), index, "float32"))


def test_a_branch_for_an_empty_sequence_is_named():
    def function(x):
        return tf.cond(
            tf.shape(x)[1] > 0, lambda: tf.reduce_mean(x, 1), lambda: tf.reduce_sum(x, 1)
        )

    assert "a length of 0" in str(KerasFileEditor(exported_function(function, STEPS)).repair())


def test_a_branch_that_changes_a_variable_is_refused():
    peak = tf.Variable(1.0, trainable=False)

    def function(x):
        if tf.reduce_max(x) > 1000:
            peak.assign(tf.reduce_max(x))
        return x / peak

    with pytest.raises(KerasFileError, match="changes its variable"):
        rebuilt(exported_function(function, STEPS, held=[peak]))


def test_a_number_that_becomes_a_bias_is_named():
    w, u = tf.Variable(drawn(3, 2)), tf.Variable(drawn(2, 2) / 2)

    def function(x):
        steps, start = tf.transpose(x, [1, 0, 2]), tf.zeros([tf.shape(x)[0], 2])
        return tf.scan(lambda h, v: tf.tanh(v @ w + h @ u + 1.0), steps, start)[-1]

    plan = KerasFileEditor(exported_function(function, STEPS, held=[w, u])).plan_repair()
    assert "a bias that trains" in str(plan)


def test_cells_with_a_leaky_or_a_clipped_activation_come_back():
    activations = (
        tf.nn.leaky_relu,
        lambda x: tf.clip_by_value(x, 0, 6),
        lambda x: tf.minimum(tf.nn.relu(x), 2),
        lambda x: tf.nn.leaky_relu(x, 0.1),
    )
    old = model_of([L.SimpleRNN(3, each, **SEQUENCES) for each in activations])
    new = rebuilt(serving(old))
    assert classes_in(new)["SimpleRNN"] == 4
    assert_agrees(new, old, 5 * drawn(2, 7, 3))


def own_lstm(*in_front):
    return keras.Sequential([keras.Input((None, 3)), *in_front, keras.layers.LSTM(2)])


@pytest.mark.parametrize(("exported", "own"), [([-1.0], []), ([], [0.0]), ([-1.0], [0.0])])
def test_a_model_that_masks_other_steps_than_its_export_is_not_filled(exported, own):
    path = frozen(model_of([*map(L.Masking, exported), L.LSTM(2)]))
    with pytest.raises(KerasFileError, match="does not fit this model"):
        KerasFileEditor(path).repair(own_lstm(*map(keras.layers.Masking, own)))


def test_a_model_is_filled_from_a_module_that_only_lists_its_variables():
    old = model_of([L.Masking(), L.LSTM(2, recurrent_activation="hard_sigmoid")])
    editor = KerasFileEditor(serving(old))
    layers = keras.layers.Masking(), keras.layers.LSTM(2, recurrent_activation="hard_sigmoid")
    plan = editor.repair(keras.Sequential([keras.Input((None, 3)), *layers]))
    assert "A constant factor went into the weights" in str(plan)
    editor.save("m.keras")
    assert_agrees(keras.saving.load_model("m.keras"), old, padded(2, 6))


def test_a_gradient_of_its_own_inside_a_loop_is_named():
    reverse = tf.custom_gradient(lambda x: (tf.identity(x), lambda upstream: -upstream))
    kernel, spec = tf.Variable(drawn(3, 2)), tf.TensorSpec((None, 4, 3))
    path = exported_function(
        lambda x: tf.map_fn(lambda sample: reverse(sample @ kernel), x), spec, held=[kernel]
    )
    assert "had a gradient of its own" in str(KerasFileEditor(path).repair())


def test_a_loop_without_a_gradient_stays_so():
    kernel, spec = tf.Variable(drawn(3, 2)), tf.TensorSpec((None, 4, 3))
    path = exported_function(
        lambda x: tf.map_fn(lambda sample: sample @ kernel, x, back_prop=False), spec, held=[kernel]
    )
    assert not np.any(trained_gradients(rebuilt(path), drawn(2, 4, 3)))


def test_layers_that_run_for_each_step_are_filled():
    def layers(module):
        wrapped = module.TimeDistributed(module.Dense(3, "tanh"))
        return [wrapped, module.Bidirectional(module.GRU(2, **SEQUENCES)), module.LSTM(2)]

    old = model_of(layers(L))
    editor = KerasFileEditor(frozen(old))
    editor.repair(keras.Sequential([keras.Input((None, 3)), *layers(keras.layers)]))
    editor.save("m.keras")
    assert_agrees(keras.saving.load_model("m.keras"), old, drawn(2, 6, 3))


def test_a_branch_that_guards_a_greatest_length_is_refused():
    table = tf.Variable(drawn(128, 3))

    def function(x):
        length = tf.shape(x)[1]
        return tf.cond(length <= 128, lambda: x + table[:length], lambda: x)

    with pytest.raises(KerasFileError, match="may work only at some sizes"):
        KerasFileEditor(exported_function(function, STEPS, held=[table])).repair()


def test_a_loop_that_has_no_step_for_one_input_is_named():
    kernel, recurrent = tf.Variable(drawn(3, 2)), tf.Variable(drawn(2, 2))

    def function(x):
        state = tf.zeros((tf.shape(x)[0], 2))
        earlier = tf.transpose(x[:, :-1], (1, 0, 2))
        return tf.foldl(lambda h, step: tf.tanh(step @ kernel + h @ recurrent), earlier, state)

    editor = KerasFileEditor(exported_function(function, STEPS, held=[kernel, recurrent]))
    is_named = "the model needs a larger input" in str(editor.repair())
    editor.save("m.keras")
    if not is_named:
        assert_agrees(keras.saving.load_model("m.keras"), function, drawn(2, 1, 3))


def test_a_kernel_that_two_sides_share_in_tflite_is_not_untied_without_a_word():
    pytest.importorskip("ai_edge_litert")
    module = tf.Module()
    module.kernel = tf.Variable(drawn(16, 16))

    @tf.function(input_signature=[tf.TensorSpec((None, 16))])
    def function(x):
        sides = (lambda f=f: f(x @ module.kernel) for f in (tf.tanh, tf.sigmoid))
        return tf.cond(tf.reduce_max(x) > 1, *sides)

    functions = [function.get_concrete_function()]
    converter = tf.lite.TFLiteConverter.from_concrete_functions(functions, module)
    Path("m.tflite").write_bytes(converter.convert())
    plan = KerasFileEditor("m.tflite").repair()
    assert plan.kept == 256 or "moves those copies apart" in str(plan)


@pytest.mark.parametrize(
    "in_front",
    [lambda x: x[:, :60], lambda x: tf.cond(tf.reduce_max(x) > 200, lambda: x / 255, lambda: x)],
    ids=["a greatest length", "a branch for large values"],
)
def test_a_model_without_what_the_export_does_to_unusual_inputs_is_named(in_front):
    kernel = tf.Variable(drawn(3, 2))
    path = exported_function(lambda x: in_front(x) @ kernel, STEPS, held=[kernel])
    own = keras.Sequential([keras.Input((None, 3)), keras.layers.Dense(2, use_bias=False)])
    with pytest.warns(KerasFileWarning, match="Run against the file's graph, an output differs"):
        assert KerasFileEditor(path).repair(own).proof == "none"


def test_a_branch_that_keeps_short_inputs_from_a_pooling_is_refused():
    def function(x):
        def pooled():
            return tf.reduce_mean(tf.nn.max_pool1d(x, 2, 2, "VALID"), 1)

        return tf.cond(tf.shape(x)[1] >= 2, pooled, lambda: x[:, 0]) @ kernel

    kernel = tf.Variable(drawn(3, 2))
    with pytest.raises(KerasFileError, match="needs a least length"):
        KerasFileEditor(exported_function(function, STEPS, held=[kernel])).repair()


def test_a_module_with_a_plain_list_of_variables_fills_a_model_by_its_graph():
    def network(framework):
        layers = framework.layers
        ids = framework.Input((None,), dtype="int32")
        return framework.Sequential([ids, layers.Embedding(9, 3), layers.GRU(4), layers.Dense(2)])

    old, new, module = network(K2), network(keras), tf.Module()
    module.listed = list(old.variables)
    function = tf.function(lambda x: old(x)).get_concrete_function(
        tf.TensorSpec([None, None], "int32")
    )
    tf.saved_model.save(module, "saved", signatures=function)
    editor = KerasFileEditor("saved")
    editor.repair(new)
    editor.load_into(new)
    ids = np.int32([[1, 2, 3], [4, 5, 0]])
    np.testing.assert_allclose(new.predict_on_batch(ids), old(ids), atol=1e-5)


def test_a_counter_is_held_in_a_layer_that_every_backend_can_build():
    module = tf.Module()
    module.step = tf.Variable(7, dtype="int64", trainable=False)
    scaled = tf.function(lambda x: x * tf.cast(module.step // 2, "float32"))
    signature = scaled.get_concrete_function(tf.TensorSpec([None, 3]))
    tf.saved_model.save(module, "saved", signatures=signature)
    editor = KerasFileEditor("saved")
    editor.repair()
    editor.save("m.keras")
    model = keras.saving.load_model("m.keras")
    assert [weight.dtype for weight in model.weights] == ["float32"]
    np.testing.assert_allclose(keras.tree.flatten(model(np.ones((2, 3))))[0], 3)

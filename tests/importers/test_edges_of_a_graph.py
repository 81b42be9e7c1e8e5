"""TensorFlow's graphs at their edges: values, sizes, signatures and outputs."""

import inspect

import keras
import numpy as np
import pytest

from keras_file_editor import KerasFileEditor, KerasFileError, Plan
from keras_file_editor.model import elementwise

tf = pytest.importorskip("tensorflow")
FLOATS = np.float32([[-7.5, -2, -1, -0.5, -1e-9, 0, 0.3, 0.5, 1, 1.5, 2.5, 7, 1e6]])


def saved(function, *specs):
    module = tf.Module()
    module.function = tf.function(function, input_signature=specs, autograph=False)
    tf.saved_model.save(module, "saved", module.function)


def rebuilt(path="saved", **options):
    editor = KerasFileEditor(path)
    editor.repair(**options)
    editor.save("m.keras")
    return keras.saving.load_model("m.keras")


def test_each_record_computes_what_tensorflow_does():
    """One model has every operation that takes floats, so a new record is tested by itself."""

    def results(x):
        found = {}
        for record in (
            each for each in elementwise.BY_NAME.values() if hasattr(tf.raw_ops, each.tensorflow)
        ):
            operation = getattr(tf.raw_ops, record.tensorflow)
            operands = [x] if record in elementwise.UNARY else [x, tf.reverse(x, [1]) + 0.25]
            names = inspect.signature(operation).parameters
            if "logical" not in record.name and "bitwise" not in record.name:
                found[record.name] = operation(**dict(zip(names, operands)))
        return found

    saved(results, tf.TensorSpec((None, 13)))
    editor = KerasFileEditor("saved")
    with pytest.warns(match="not checked"):
        editor.apply(editor.plan_repair())  # Some give NaN for most inputs, which proves nothing.
    editor.save("m.keras")
    got, wanted = keras.saving.load_model("m.keras").predict_on_batch(FLOATS), results(FLOATS)
    assert len(wanted) > 50
    for name in wanted:
        np.testing.assert_allclose(got[name], wanted[name], 1e-4, 1e-6, err_msg=name)


CASES = {
    "floor division": (lambda x: x // 3, np.int32([[-7, -3, 0, 7, 2**24 + 1, 2**31 - 1]])),
    "division towards zero": (lambda x: tf.truncatediv(x, 3), np.int32([[-7, -3, 0, 2**24 + 4]])),
    "buckets": (lambda x: tf.raw_ops.Bucketize(input=x, boundaries=[-1, 0.5, 7]), FLOATS),
    "a slice past the end": (lambda x: x[:, 1:20] * 2, FLOATS[:, :4]),
    "a reversed slice": (lambda x: x[:, -2::-2], FLOATS),
    "a size below zero": (lambda x: x + tf.cast(tf.shape(x)[1] - 5, x.dtype), FLOATS[:, :2]),
    "half a size below zero": (
        lambda x: (
            x + tf.cast(tf.cast(tf.cast(tf.shape(x)[1] - 10, x.dtype) * 0.5, "int32"), x.dtype)
        ),
        FLOATS[:, :5],
    ),
    "an eye of a free size": (lambda x: x[:, None] + tf.eye(tf.shape(x)[1]), FLOATS[:, :3]),
}


@pytest.mark.parametrize("name", CASES)
def test_an_edge_is_as_in_tensorflow(name):
    function, x = CASES[name]
    saved(function, tf.TensorSpec((None, None), x.dtype))
    np.testing.assert_array_equal(rebuilt().predict_on_batch(x), function(tf.constant(x)))


@pytest.mark.parametrize("path", ["saved", "m.tflite"])
def test_a_signature_is_chosen_and_the_others_are_named(path):
    module, spec = tf.Module(), [tf.TensorSpec((None, 13))]
    module.first = tf.function(lambda x: x * 2, input_signature=spec, autograph=False)
    module.second = tf.function(lambda x: x - 1, input_signature=spec, autograph=False)
    tf.saved_model.save(module, "saved", {"serving_default": module.first, "less": module.second})
    if path == "m.tflite":
        pytest.importorskip("ai_edge_litert")
        with open(path, "wb") as file:
            file.write(tf.lite.TFLiteConverter.from_saved_model("saved").convert())
    assert "['less'] are left out" in str(KerasFileEditor(path).repair())
    np.testing.assert_array_equal(
        rebuilt(path, signature="less").predict_on_batch(FLOATS), FLOATS - 1
    )
    KerasFileEditor(path).repair(signature="less").save("plan.json")
    KerasFileEditor(path).apply(Plan.load("plan.json"))
    with pytest.raises(KerasFileError, match=r"no signature 'other'.*less"):
        KerasFileEditor(path).repair(signature="other")


def test_a_normalization_whose_gradient_stops_at_the_mean_stays_written_out():
    def normalized(x):
        mean, variance = map(tf.stop_gradient, tf.nn.moments(x, [1], keepdims=True))
        return (x - mean) / tf.sqrt(variance + 1e-3)

    saved(normalized, tf.TensorSpec((None, 13)))
    model = rebuilt()
    np.testing.assert_allclose(model.predict_on_batch(FLOATS), normalized(FLOATS), atol=1e-5)
    assert not any(isinstance(each, keras.layers.LayerNormalization) for each in model.layers)


def frozen(function):
    with tf.Graph().as_default() as graph:
        function(tf.compat.v1.placeholder("float32", (None, 13), "x"))
    tf.io.write_graph(graph.as_graph_def(), ".", "m.pb", as_text=False)


def test_a_frozen_graph_keeps_every_output_of_its_last_operation():
    frozen(lambda x: tf.math.top_k(x @ np.eye(13, 40, dtype="float32"), 2, name="best"))
    got = rebuilt("m.pb").predict_on_batch(FLOATS)
    assert (got["best"].tolist(), got["best_1"].tolist()) == ([[1e6, 7]], [[12, 11]])


def test_a_huge_tensor_in_a_frozen_graph_is_refused():
    frozen(lambda x: x + tf.reduce_sum(tf.tile(x, [1, 2**29])))
    with pytest.raises(KerasFileError, match="over the limit"):
        KerasFileEditor("m.pb").repair()


@pytest.mark.parametrize("method", ["bicubic", "area", "lanczos3"])
def test_each_way_to_resize(method):
    x = np.random.default_rng(0).normal(size=(2, 5, 6, 2)).astype("float32")
    saved(lambda x: tf.image.resize(x, (7, 4), method), tf.TensorSpec((None, 5, 6, 2)))
    np.testing.assert_allclose(
        rebuilt().predict_on_batch(x), tf.image.resize(x, (7, 4), method), atol=1e-5
    )


def test_pixels_that_move_into_the_batch_and_back():
    def moved(x):
        spread = tf.space_to_batch(x, (2, 3), [(1, 0), (0, 1)])
        return tf.batch_to_space(tf.cumsum(spread, 1), (2, 3), [(0, 1), (1, 0)])

    x = np.random.default_rng(0).normal(size=(2, 5, 5, 2)).astype("float32")
    saved(moved, tf.TensorSpec((None, 5, 5, 2)))
    np.testing.assert_allclose(rebuilt().predict_on_batch(x), moved(x), atol=1e-5)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Only it takes text.")
@pytest.mark.parametrize(
    "settings", [{"output_sequence_length": 4}, {"output_mode": "count", "ngrams": 2}]
)
def test_texts_are_vectorized_and_classes_named(settings):
    layer = pytest.importorskip("tf_keras").layers.TextVectorization(**settings)
    layer.adapt(["the cat sat", "the dog"])

    def named(texts):
        return tf.gather(["even", "odd", "even"], tf.cast(layer(texts), "int32") % 3)

    module = tf.Module()
    module.table = layer._lookup_layer.lookup_table
    function = tf.function(named).get_concrete_function(tf.TensorSpec((None, 1), "string"))
    tf.saved_model.save(module, "saved", function)
    texts = tf.constant([["The cat, the bird!"], ["dog"]])
    np.testing.assert_array_equal(rebuilt()(texts), named(texts))


def test_fake_quantization_with_constant_limits():
    def quantized(x):
        return tf.quantization.fake_quant_with_min_max_args(x, -1.0, 2.0)

    saved(quantized, tf.TensorSpec((None, 13)))
    x = FLOATS + 0.002  # 0.3 lies exactly between two levels.
    np.testing.assert_allclose(rebuilt()(x), quantized(x), atol=1e-5)

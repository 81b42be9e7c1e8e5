"""Op layers and other rewrites, without Keras 2. The random models have that as their oracle."""

import keras
import numpy as np
import pytest
from old_configs import X, built, graph, layer, run, upgraded

from keras_file_editor.analysis.dataflow_builder import DataflowBuilder
from keras_file_editor.model.checkpoint import Checkpoint, Node
from keras_file_editor.model.graph import Value, built_in
from keras_file_editor.model.provenance import parse_version
from keras_file_editor.runtime import symbolic
from keras_file_editor.runtime.trial_run import why_not_callable

MATRIX = [[1.0, 2.0], [0.0, -1.0], [3.0, 0.5], [1.0, 1.0]]


def op(function, name="it", on="x", **keywords):
    return layer("TFOpLambda", name, [[on, 0, 0, keywords]], function=function)


@pytest.mark.parametrize(
    ("old", "expected"),
    [
        (op("math.cumsum", axis=1, exclusive=True), X.cumsum(1) - X),
        (op("math.cumsum", axis=-1, reverse=True), X[..., ::-1].cumsum(-1)[..., ::-1]),
        (op("math.cumprod", axis=1), X.cumprod(1)),
        (op("math.atan2", x=2.0), np.arctan2(X, 2)),
        (op("math.asinh"), np.arcsinh(X)),
        (op("nn.crelu"), np.maximum(np.concatenate([X, -X], -1), 0)),
        (op("tensordot", b=MATRIX, axes=1), X @ MATRIX),
        (op("tensordot", b=MATRIX, axes=[[2], [0]]), X @ MATRIX),
        (op("sort", axis=1, direction="DESCENDING"), -np.sort(-X, 1)),
        (op("slice", begin=[0, 1, 1], size=[-1, 2, -1]), X[:, 1:3, 1:]),
        (op("roll", shift=[1, 2], axis=[1, 2]), np.roll(X, (1, 2), (1, 2))),
        (op("compat.v1.gather", indices=[2, 0], axis=1, batch_dims=0), X[:, [2, 0]]),
    ],
)
def test_op_layers(old, expected):
    np.testing.assert_allclose(run(built(graph(old)), X), expected, rtol=1e-5, atol=1e-5)


def reshaped_by_the_batch_size(first):
    batch = layer(
        "SlicingOpLambda",
        "batch",
        [["shape", 0, 0, {"slice_spec": 0}]],
        function="__operators__.getitem",
    )
    last = op("reshape", on="first", shape=[["batch", 0, 0], -1, 2])
    return graph(op("compat.v1.shape", "shape"), batch, first, last, shape=(None, 4))


def test_a_reshape_may_keep_the_batch_and_another_free_size():
    config = reshaped_by_the_batch_size(op("math.abs", "first"))
    np.testing.assert_allclose(run(built(config), X), abs(X).reshape(2, -1, 2))


def test_the_batch_size_is_not_taken_for_an_axis_that_steps_were_folded_into():
    config = reshaped_by_the_batch_size(op("reshape", "first", shape=[-1, 4]))
    (refused,) = [change for change in upgraded(config).changes if change.effect == "refused"]
    assert "only a run will tell" in refused.message


def test_random_crop_is_replaced_only_where_it_resized_as_resizing_does():
    config = graph(layer("RandomCrop", height=2, width=2), shape=(3, 4, 1))
    for version in "2.6.0", "3.6.0":
        assert "refused" in [change.effect for change in upgraded(config, version).changes]
    assert "crop the images at random" in upgraded(config, "2.7.0").left_out[0]


def test_what_restates_a_bag_of_words_is_no_change_of_the_graph():
    words = layer("TextVectorization", output_mode="count", vocabulary=["a", "b"])
    saved = graph(words, shape=(1,))
    migrated = upgraded(saved).model
    assert [each.class_name for each in migrated.layers[2:]] == ["Rescaling", "Flatten"]
    flow = DataflowBuilder(Checkpoint(Node()), migrated, {}).build(migrated)
    assert [op.kind for op in flow.ops] == ["Input", "TextVectorization"]


def refusals(config):
    return [change.message for change in upgraded(config).changes if change.effect == "refused"]


def test_a_free_axis_is_not_broadcast():
    (why,) = refusals(graph(op("broadcast_to", shape=[2, 3, 4]), shape=(None, 4)))
    assert "only known when the model runs" in why


def test_a_huge_axis_is_not_unstacked():
    (why,) = refusals(graph(op("unstack", axis=1), shape=(10**8,)))
    assert "over 10,000 parts" in why


def test_a_layer_that_feeds_itself_is_no_endless_loop():
    loop = layer("Dropout", "loop", [[["loop", 0, 0, {}]]], rate=0.1)
    resized = layer("Resizing", nodes=[[["loop", 0, 0, {}]]], height=2, width=2)
    assert not refusals(graph(loop, resized))


@pytest.mark.skipif(parse_version(keras.__version__) < (3, 10), reason="It attends as Keras 2 did.")
def test_masked_attention_over_a_grid_is_refused():
    keywords = {"value": ["x", 0, 0], "attention_mask": [[False] * 3] * 3}
    attention = layer("MultiHeadAttention", nodes=[[["x", 0, 0, keywords]]], num_heads=1, key_dim=2)
    (why,) = refusals(graph(attention, shape=(2, 3, 4)))
    assert "a query that may attend to nothing" in why


def test_the_check_that_a_model_runs_takes_one_step_of_a_time_distributed():
    calls = []

    class Counted(keras.layers.Identity):
        def call(self, x):
            calls.append(x)
            return x

    x = keras.Input((None, 2))
    model = keras.Model(x, keras.layers.TimeDistributed(Counted())(x))
    calls.clear()
    assert why_not_callable(model) is None
    assert len(calls) < 10  # The free axis is tried with 256 steps.
    np.testing.assert_array_equal(run(model, X[..., :2]), X[..., :2])


def test_an_unrolled_bidirectional_with_a_mask_needs_tensorflow():
    inner = layer("SimpleRNN", units=2, unroll=True, return_sequences=True)
    both = layer("Bidirectional", nodes=[[["masked", 0, 0, {}]]], layer=inner)
    found = refusals(graph(layer("Masking", "masked"), both))
    assert len(found) == (keras.backend.backend() != "tensorflow")


def test_a_formula_of_a_thousand_operations_is_recorded():
    x = result = symbolic.placeholder((None, 2), "float32")
    for _ in range(1000):
        result = result + 1
    recorder = symbolic.Recorder()
    recorder.know(x, Value(built_in("InputLayer")))
    _, made = recorder.record(result)
    assert [each.class_name for each in made] == ["Add"] * 1000


def sliced_up_to(function, number):
    """`x[:, :function(steps, number)]`, for an `x` with a free number of steps."""
    getitem = {"function": "__operators__.getitem"}
    steps = layer("SlicingOpLambda", "steps", [["shape", 0, 0, {"slice_spec": 1}]], **getitem)
    whole = {"start": None, "stop": None, "step": None}
    index = {"slice_spec": [whole, whole | {"stop": ["stop", 0, 0]}]}
    last = layer("SlicingOpLambda", "it", [["x", 0, 0, index]], **getitem)
    stop = op(function, "stop", on="steps", y=number)
    return graph(op("compat.v1.shape", "shape"), steps, stop, last, shape=(None, 4))


@pytest.mark.parametrize(
    ("function", "number", "expected"),
    [("__operators__.add", 2, X), ("math.multiply", 2, X), ("math.subtract", 1, X[:, :-1])],
)
def test_a_slice_ends_where_its_free_axis_does(function, number, expected):
    np.testing.assert_array_equal(run(built(sliced_up_to(function, number)), X), expected)

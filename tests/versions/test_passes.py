"""Each rule on a config that needs it: Keras must build the result, with the same meaning."""

import keras
import numpy as np
import pytest
from old_configs import X, built, graph, layer, run, upgraded


def test_sequential_input_and_sequential_build():
    bare = {
        "class_name": "Sequential",
        "config": [layer("Dense", units=2, batch_input_shape=[None, 4])],
    }
    assert built(bare, "2.1.0").count_params() == 10


def test_keras1_names():
    old = layer(
        "Convolution1D", nb_filter=2, filter_length=3, border_mode="same", bias=False, init="one"
    )
    assert built(graph(old), "1.2.0").layers[1].kernel.shape == (3, 4, 2)


def test_keras1_ordering():
    padding = layer("ZeroPadding2D", "pad", padding=[1, 1])
    pooling = layer("MaxPooling2D", nodes=[[["pad", 0, 0]]], pool_size=[1, 1], dim_ordering="th")
    assert built(graph(padding, pooling, shape=(3, 4, 4)), "1.2.0").output_shape == (None, 3, 6, 6)
    (refused,) = (c for c in upgraded(graph(padding), "1.2.0").changes if c.effect == "refused")
    assert "where the channels are" in refused.message


def test_bilinear_grid_is_left_alone_for_the_keras_inside_tensorflow():
    old = graph(layer("UpSampling2D", size=[3, 3], interpolation="bilinear"), shape=(2, 2, 1))
    assert built(old, "2.2.4-tf").layers[1].interpolation == "bilinear"
    assert [c.rule for c in upgraded(old, "2.2.4").changes if c.effect == "refused"] == [
        "bilinear_grid"
    ]


def test_theano_padding_refuses_pooling():
    old = graph(layer("MaxPooling1D", pool_size=[2], strides=[2], padding="same"))
    changes = upgraded(old, "2.2.4", backend="theano").changes
    assert [c.rule for c in changes if c.effect == "refused"] == ["theano_padding"]


def test_stale_build_config_and_list_form_nodes():
    nodes = [[["x", 0, 0, {"value": ["x", 0, 0]}]]]
    attention = layer(
        "MultiHeadAttention", nodes=nodes, num_heads=1, key_dim=2, query_shape=[None, 3, 4]
    )
    assert (
        len(built(graph({**attention, "build_config": {"input_shape": [None, 3, 4]}})).weights) == 8
    )


def test_slash_in_name():
    model = built(graph(layer("ReLU", "a_b"), layer("ReLU", "a/b", [[["a_b", 0, 0, {}]]])))
    assert [each.name for each in model.layers] == ["x", "a_b", "a_b_"]


def test_nested_model_index_and_single_output():
    inner = graph(layer("Rescaling", scale=2.0, offset=0.0), name="inner")
    inner["inbound_nodes"].append([["inner", 1, 0, {}]])
    np.testing.assert_allclose(run(built(graph(inner, output=2)), X), 4 * X)


def graph_op(op, constants, **attributes):
    return layer("TensorFlowOpLayer", node_def={"op": op, "attr": attributes}, constants=constants)


@pytest.mark.parametrize(
    ("old", "expected"),
    [
        (
            layer(
                "TFOpLambda",
                nodes=[["_CONSTANT_VALUE", -1, 2, {"y": ["x", 0, 0]}]],
                function="math.subtract",
            ),
            2 - X,
        ),
        (
            layer("TFOpLambda", nodes=[["x", 0, 0, {"axis": [1]}]], function="math.reduce_max"),
            X.max(1),
        ),
        (graph_op("RealDiv", {"1": 4.0}), X / 4),
        (graph_op("Mean", {"1": [2]}, keep_dims={"b": True}), X.mean(2, keepdims=True)),
        (
            graph_op(
                "StridedSlice",
                {"1": [0, 1], "2": [0, 2], "3": [1, 1]},
                begin_mask={"i": "1"},
                end_mask={"i": "1"},
                shrink_axis_mask={"i": "2"},
            ),
            X[:, 1],
        ),
    ],
)
def test_tf_op_layers(old, expected):
    np.testing.assert_allclose(run(built(graph(old)), X), expected, atol=1e-6)


def test_removed_class():
    np.testing.assert_array_equal(
        run(built(graph(layer("ThresholdedReLU", theta=1.5))), X), X * (X > 1.5)
    )


def test_renamed_class():
    initializer = {
        "class_name": "OrthogonalInitializer",
        "module": "keras.initializers",
        "config": {},
    }
    model = built(graph(layer("Dense", units=4, kernel_initializer=initializer)))
    assert isinstance(model.layers[1].kernel_initializer, keras.initializers.Orthogonal)


def test_application_layer():
    old = layer("LayerScale", "convnext_tiny_layer_scale", init_values=0.5, projection_dim=4)
    np.testing.assert_allclose(run(built(graph(old)), X), X / 2)


def test_dtype_policy():
    policy = {"class_name": "Policy", "config": {"name": "mixed_float16"}}
    assert built(graph(layer("Dense", units=1, dtype=policy))).layers[1].compute_dtype == "float16"


def test_renamed_argument():
    np.testing.assert_allclose(
        run(built(graph(layer("LeakyReLU", alpha=0.5))), X), np.maximum(X, X / 2)
    )


def test_changed_default():
    gru = built(graph(layer("GRU", units=2)), "2.0.0").layers[1]
    assert (gru.reset_after, gru.recurrent_activation.__name__) == (False, "hard_sigmoid")


def test_axis_list():
    assert built(graph(layer("BatchNormalization", axis=[1]))).weights[0].shape == (3,)


def test_hard_sigmoid():
    model = built(graph(layer("Activation", activation="hard_sigmoid")))
    np.testing.assert_allclose(run(model, X), np.clip(0.2 * X + 0.5, 0, 1), atol=1e-6)


def test_optimizer_arguments():
    optimizer = {"class_name": "Adam", "config": {"lr": 0.1, "decay": 0.5}}
    model = built(graph(layer("Dense", units=1)), optimizer_config=optimizer, loss="mse")
    model.optimizer.iterations.assign(2)
    assert float(model.optimizer.learning_rate) == pytest.approx(0.05)


def test_loss_arguments():
    loss = {"class_name": "Huber", "config": {"reduction": "auto", "delta": 3.0, "fn": "huber"}}
    model = built(graph(layer("Dense", units=1)), optimizer_config="adam", loss=loss)
    assert model.loss.reduction == "sum_over_batch_size"


def test_removed_argument_and_call_arguments():
    old = layer(
        "DepthwiseConv1D", nodes=[[["x", 0, 0, {"training": False}]]], kernel_size=3, groups=1
    )
    assert built(graph(old)).output_shape == (None, 1, 4)


@pytest.mark.parametrize(
    ("rule", "old"),
    [
        ("functions", layer("Lambda", function=["4wEAAA==", None, None])),
        ("removed_argument", layer("LSTM", units=2, time_major=True)),
        ("removed_class", layer("LocallyConnected1D", filters=2)),
        ("axis_list", layer("BatchNormalization", axis=[1, 2])),
        ("hard_sigmoid", layer("LSTM", units=2, activation="hard_sigmoid")),
        ("functions", layer("TFOpLambda", nodes=[["x", 0, 0, {}]], function="signal.fft")),
        (
            "functions",
            layer("TFOpLambda", nodes=[["x", 0, 0, {"on_value": 2}]], function="one_hot"),
        ),
        ("functions", layer("TFOpLambda", nodes=[["x", 0, 0, {}]], function="__operators__.eq")),
    ],
)
def test_what_has_no_exact_counterpart_is_refused(rule, old):
    (refused,) = [change for change in upgraded(graph(old)).changes if change.effect == "refused"]
    assert refused.rule == rule and "replace_layer" in refused.message

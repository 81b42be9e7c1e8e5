"""TensorFlow 1's graphs, those for TensorFlow.js and Hub's modules. Their own session is the
oracle.
"""

import contextlib
import json
import re
import shlex
from pathlib import Path

import keras
import numpy as np
import pytest

from keras_file_editor import KerasFileEditor, KerasFileError, cli

tf = pytest.importorskip("tensorflow")
pytest.importorskip("tf_keras")
v1 = tf.compat.v1
X = np.random.default_rng(0).normal(size=(3, 5, 4)).astype("float32")


@contextlib.contextmanager
def old_graph():
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            yield session
    finally:
        v1.enable_control_flow_v2()


def variable(*shape):
    return v1.Variable(
        np.random.default_rng(sum(shape)).normal(0, 0.5, shape), dtype="float32", use_resource=False
    )


def saved(session):
    session.run(v1.global_variables_initializer())
    return v1.train.Saver().save(session, "./model.ckpt") + ".meta"


def result(editor):
    assert editor.repair().proof == "run"
    editor.save("m.keras")
    return keras.saving.load_model("m.keras")


def layers_of(model, kind):
    return [each for each in model._flatten_layers() if isinstance(each, kind)]


def follow_the_advice(path, capsys):
    assert cli.run(["repair", path, "-o", "never.keras"]) != 0
    printed = "".join(capsys.readouterr())
    assert len(printed.splitlines()) < 6
    words = shlex.split(re.search(r"`keras-file-editor (.*?)`", printed)[1])
    assert cli.run(words) == 0
    return keras.saving.load_model(words[-1])


def test_the_command_for_a_training_graph_works(capsys):
    with old_graph() as session:
        x, keep = v1.placeholder("float32", (None, 4), "x"), v1.placeholder("float32", name="keep")
        hidden = tf.nn.relu(x @ variable(4, 6) + variable(6))
        hidden = hidden / keep * tf.floor(keep + v1.random_uniform(tf.shape(hidden)))
        y = tf.nn.softmax(hidden @ variable(6, 2) + variable(2))
        labels = v1.placeholder("float32", (None, 2))
        v1.train.AdamOptimizer().minimize(-tf.reduce_sum(labels * v1.log(y)))
        path, wanted = saved(session), session.run(y, {x: X[0], keep: 1})
    new = follow_the_advice(path, capsys)
    np.testing.assert_allclose(new(X[0]), wanted, atol=1e-5)
    assert [layer.rate for layer in layers_of(new, keras.layers.Dropout)] == [0]
    assert "Placeholder 3" in str(KerasFileEditor(path)._view.export.facts)


def test_a_switch_for_training_leaves_its_dropout():
    with old_graph() as session:
        x, training = (
            v1.placeholder("float32", (None, 4), "x"),
            v1.placeholder("bool", (), "training"),
        )
        hidden = x @ variable(4, 6)
        y = tf.tanh(tf.cond(training, lambda: tf.nn.dropout(hidden, 0.25), lambda: hidden))
        path, wanted = saved(session), session.run(y, {x: X[0], training: False})
    editor = KerasFileEditor(path)
    with pytest.raises(KerasFileError, match=r"bind_input\('training', False\)"):
        editor.repair()
    with pytest.raises(KerasFileError, match="no tensor 'trainin'"):
        editor.bind_input("trainin", False)
    editor.bind_input("training", False)
    new = result(editor)
    np.testing.assert_allclose(new(X[0]), wanted, atol=1e-5)
    assert [layer.rate for layer in layers_of(new, keras.layers.Dropout)] == [0.25]


@pytest.mark.parametrize("has_lengths", [False, True])
def test_a_dynamic_rnn_of_two_cells(has_lengths):
    from tf_keras.src.layers.rnn import legacy_cells as cells

    with old_graph() as session:
        x = v1.placeholder("float32", (None, None, 4), "x")
        lengths = v1.placeholder("int32", (None,), "lengths") if has_lengths else None
        cell = cells.MultiRNNCell([cells.BasicLSTMCell(3), cells.GRUCell(2)])
        y = tf.identity(v1.nn.dynamic_rnn(cell, x, lengths, dtype="float32")[0], "y")
        feed = {"x": X, "lengths": np.int32([4, 1, 2])} if has_lengths else {"x": X}
        path, wanted = (
            saved(session),
            session.run(y, {f"{key}:0": each for key, each in feed.items()}),
        )
    editor = KerasFileEditor(path)
    editor.extract(outputs="y")
    new = result(editor)
    assert [type(each).__name__ for each in layers_of(new, keras.layers.RNN)] in (
        ["LSTM", "GRU"],
        ["GRU", "LSTM"],
    )
    np.testing.assert_allclose(new.predict_on_batch(feed if has_lengths else X), wanted, atol=1e-5)


@pytest.mark.parametrize("has_lengths", [False, True])
def test_cells_in_wrappers_keep_their_dropout_and_their_shortcut(has_lengths):
    from tf_keras.src.layers.rnn import legacy_cell_wrappers as wrappers
    from tf_keras.src.layers.rnn import legacy_cells as cells

    with old_graph() as session:
        x, keep = (
            v1.placeholder("float32", (None, None, 4), "x"),
            v1.placeholder("float32", (), "keep"),
        )
        lengths = v1.placeholder("int32", (None,), "lengths") if has_lengths else None
        first = wrappers.DropoutWrapper(cells.BasicLSTMCell(3), keep, keep)
        second = wrappers.ResidualWrapper(cells.GRUCell(3))
        cell = cells.MultiRNNCell([first, wrappers.DropoutWrapper(second, output_keep_prob=keep)])
        y = tf.identity(v1.nn.dynamic_rnn(cell, x, lengths, dtype="float32")[0], "y")
        feed = {"x": X, "lengths": np.int32([4, 1, 2])} if has_lengths else {"x": X}
        path = saved(session)
        wanted = session.run(y, {keep: 1} | {f"{key}:0": each for key, each in feed.items()})
    editor = KerasFileEditor(path)
    editor.bind_input("keep", 1.0)
    editor.extract(outputs="y")
    new = result(editor)
    assert len(layers_of(new, keras.layers.RNN)) == 2
    assert [layer.rate for layer in layers_of(new, keras.layers.Dropout)] == [0, 0, 0]
    np.testing.assert_allclose(new.predict_on_batch(feed if has_lengths else X), wanted, atol=1e-5)


def test_the_cut_that_is_printed_leaves_out_both_ends(capsys):
    with old_graph() as session:
        audio = tf.audio.decode_wav(v1.placeholder("string", ()), 1, desired_samples=4).audio
        samples = tf.reshape(audio, (1, 4))
        scores = tf.tanh(samples @ tf.constant(X[0].T))
        tf.unique(scores[0])
        Path("m.pb").write_bytes(session.graph_def.SerializeToString())
        wanted = session.run(scores, {audio: X[0, 0, :, None]})
    got = follow_the_advice("m.pb", capsys).predict_on_batch(X[0, 0, :, None])
    np.testing.assert_allclose(got, wanted[0], atol=1e-5)


def test_a_module_that_was_traced_for_both_modes():
    module = tf.Module()
    module.kernel = tf.Variable(X[0].T)
    module.__call__ = tf.function(
        lambda x, training=False: x @ module.kernel * (2 if training else 1)
    )
    for training in True, False:
        module.__call__.get_concrete_function(tf.TensorSpec((None, 4)), training)
    tf.saved_model.save(module, "hub", signatures={})
    np.testing.assert_allclose(result(KerasFileEditor("hub"))(X[1]), X[1] @ X[0].T, atol=1e-5)


def test_a_graph_model_for_javascript():
    floats = {"dtype": {"type": "DT_FLOAT"}}
    weights = {"kernel": X[0].T.astype("float16"), "bias": X[1, :, 0], "alpha": X[2, :, 0]}
    shape = {"shape": {"dim": [{"size": "-1"}, {"size": "4"}]}}
    fused = {"fused_ops": {"list": {"s": ["Qmlhc0FkZA==", "UHJlbHU="]}}}  # BiasAdd and Prelu.
    nodes = [
        {"name": "x", "op": "Placeholder", "attr": {**floats, "shape": shape}},
        *({"name": name, "op": "Const", "attr": floats} for name in weights),
        {"name": "y", "op": "_FusedMatMul", "input": ["x", *weights], "attr": fused},
    ]
    listed = [{"name": name, "shape": w.shape, "dtype": "float32"} for name, w in weights.items()]
    listed[0]["quantization"] = {"dtype": "float16"}
    manifest = [{"paths": ["w.bin"], "weights": listed}]
    Path("model.json").write_text(
        json.dumps({"modelTopology": {"node": nodes}, "weightsManifest": manifest})
    )
    Path("w.bin").write_bytes(b"".join(each.tobytes() for each in weights.values()))
    y = X[1] @ weights["kernel"].astype("float32") + weights["bias"]
    wanted = np.where(y > 0, y, y * weights["alpha"])
    np.testing.assert_allclose(result(KerasFileEditor("model.json"))(X[1]), wanted, atol=1e-5)


def test_a_normalization_keeps_the_momentum_of_its_updates():
    from tf_keras.src.legacy_tf_layers import normalization

    with old_graph() as session:
        x = v1.placeholder("float32", (None, 4), "x")
        training = v1.placeholder("bool", (), "training")
        tf.identity(normalization.batch_normalization(x, momentum=0.8, training=training), "y")
        editor = KerasFileEditor(saved(session))
    editor.bind_input("training", False)
    editor.extract(outputs="y")
    (layer,) = layers_of(result(editor), keras.layers.BatchNormalization)
    assert layer.momentum == 0.8


def test_the_command_takes_a_whole_normalization_and_the_flag_behind_a_keep_prob(capsys):
    with old_graph() as session:
        x = v1.placeholder("float32", (None, 4), "x")
        training = v1.placeholder("bool", (), "is_training")
        hidden = v1.nn.dropout(x @ variable(4, 3), tf.cond(training, lambda: 0.6, lambda: 1.0))
        mean, variance = tf.nn.moments(hidden, [1], keepdims=True)
        y = tf.nn.batch_normalization(hidden, mean, variance, variable(3), variable(3), 1e-3)
        labels = v1.placeholder("float32", (None, 3))
        v1.train.AdamOptimizer().minimize(tf.reduce_mean(tf.square(labels - y)))
        path, wanted = saved(session), session.run(y, {x: X[0], training: False})
    np.testing.assert_allclose(follow_the_advice(path, capsys)(X[0]), wanted, atol=1e-4)


def test_a_spatial_dropout_stays_and_a_loop_without_a_gradient_is_named():
    with old_graph() as session:
        x = v1.placeholder("float32", (None, None, 4), "x")
        training, kernel = v1.placeholder("bool", (), "training"), variable(4, 3)
        hidden = v1.map_fn(lambda steps: tf.tanh(steps @ kernel), x, back_prop=False)

        def dropped():
            return tf.nn.dropout(hidden, 0.3, noise_shape=[tf.shape(hidden)[0], 1, 3])

        y = tf.identity(tf.cond(training, dropped, lambda: hidden), "y")
        editor = KerasFileEditor(saved(session))
        wanted = session.run(y, {x: X, training: False})
    editor.bind_input("training", False)
    editor.extract(outputs="y")
    assert "No gradient passed" in str(editor.plan_repair())
    new = result(editor)
    (layer,) = layers_of(new, keras.layers.Dropout)
    assert (layer.rate, list(layer.noise_shape)) == (0.3, [None, 1, None])
    np.testing.assert_allclose(new(X), wanted, atol=1e-5)


def test_a_loss_is_no_output_even_without_an_optimizer(capsys):
    with old_graph() as session:
        x, targets = v1.placeholder("float32", (None, 4), "x"), v1.placeholder("float32", (None, 2))
        y = tf.tanh(x @ variable(4, 2) + variable(2))
        tf.reduce_mean(tf.square(y - targets))
        path, wanted = saved(session), session.run(y, {x: X[0]})
    np.testing.assert_allclose(follow_the_advice(path, capsys)(X[0]), wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("in_training", "words"),
    [
        (lambda x, flag: v1.nn.dropout(x, tf.where(flag, 0.6, 1.0)), "has the rate 0"),
        (
            lambda x, flag: tf.cond(flag, lambda: x + tf.random.normal(tf.shape(x)), lambda: x),
            "dropout or noise",
        ),
    ],
)
def test_what_a_flag_only_switches_on_in_training_is_named(in_training, words):
    with old_graph() as session:
        x, flag = v1.placeholder("float32", (None, 4), "x"), v1.placeholder("bool", (), "flag")
        tf.identity(in_training(x @ variable(4, 2), flag), "y")
        editor = KerasFileEditor(saved(session))
    editor.bind_input("flag", False)
    editor.extract(["y"])
    assert words in str(editor.repair())

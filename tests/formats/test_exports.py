"""Exported models, against what their makers' libraries and Keras give."""

import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import keras
import numpy as np
import pytest
from models import DATA, mixed, opened, stack, with_slots

from keras_file_editor import KerasFileEditor, KerasFileError
from keras_file_editor.cli import run

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


@pytest.fixture
def tf():
    return pytest.importorskip("tensorflow")


@pytest.mark.parametrize("layout", ["lut_metadata", "lut_decode_op", "lut_decode_op_aug"])
def test_lut_tensors_read_as_their_values_and_list_their_tables(layout, capsys):
    pytest.importorskip("ai_edge_litert")
    editor, expected = (
        KerasFileEditor(DATA / f"{layout}.tflite"),
        np.load(DATA / "lut_expected.npz"),
    )
    for name, key in (
        ("fc/MatMul", "tensor_5"),
        ("dw/depthwise", "tensor_7"),
        ("conv/convolution", "tensor_9"),
    ):
        np.testing.assert_array_equal(
            editor.weights[f"sequential/{name}"], expected[key], strict=True
        )
    editor.ls(full=True)
    text = capsys.readouterr().out
    assert '_opcode_name: "CONV_2D"' in text and "tables:" in text and "..." not in text


def test_an_export_is_read_only_but_can_be_copied_from():
    pytest.importorskip("ai_edge_litert")
    source, editor = KerasFileEditor(DATA / "lut_metadata.tflite"), opened(stack("a"))
    for attempt in source.strip_optimizer, lambda: source.save("out.keras"):
        with pytest.raises(KerasFileError, match="read-only"):
            attempt()
    editor.copy_object("sequential/fc/MatMul", "imported", source=source)
    np.testing.assert_array_equal(
        editor.weights["imported/0"], source.weights["sequential/fc/MatMul"]
    )


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    with pytest.raises(KerasFileError, match=r"\[tflite\]"):
        KerasFileEditor(DATA / "lut_metadata.tflite")


@needs_dot
def test_a_tensorflow_checkpoint_opens_by_any_of_its_names_and_draws_its_slots(tf):
    weight, optimizer = tf.Variable([1.0, 2.0], name="w"), tf.compat.v1.train.AdamOptimizer()
    optimizer.apply_gradients([(tf.ones(2), weight)])
    tf.train.Checkpoint(weight=weight, optimizer=optimizer).write("saved/ckpt")
    for name in "saved/ckpt", "saved/ckpt.index", "saved":
        np.testing.assert_array_equal(KerasFileEditor(name).weights["weight"], weight.numpy())
    source = KerasFileEditor("saved").to_dot("graph.svg")
    assert (source.count("class=slot"), source.count("class=optimizer")) == (2, 1)
    assert "w (2,) float32" in Path("graph.svg").read_text()
    tf.compat.v1.train.Saver({"w": weight}).save(None, "old/ckpt")
    with pytest.raises(KerasFileError, match="no object graph"):
        KerasFileEditor("old/ckpt").to_dot()


@needs_dot
def test_a_keras_file_draws_with_names_as_text():
    name = '"]; x [label=<b> \\N &lt;'
    source = opened(with_slots(stack(name))).to_dot("graph.svg")
    assert source.count("style=dotted") == 8
    assert name in ElementTree.parse("graph.svg").getroot().itertext()


@pytest.fixture(params=["g.pb", "g.pbtxt"])
def graph_file(tf, request):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder("float32", (None, 2), "x")
        tf.nn.relu(tf.matmul(x, tf.constant([[1.0], [-2.0]], name="w"), name="product"), "out")
        tf.strings.length(tf.io.read_file("secret"), name="peek")
        tf.identity(tf.numpy_function(np.exp, [x], "float32"), "python")
        tf.identity(tf.function(lambda: tf.io.read_file("secret"))(), "hidden")
    tf.io.write_graph(graph, ".", request.param, as_text=request.param.endswith("txt"))
    return request.param


def test_snap_writes_a_node_s_tensors(graph_file, capsys):
    idx2numpy = pytest.importorskip("idx2numpy")
    editor = KerasFileEditor(graph_file)
    written = editor.snap("product", {"x": [[1, 1]]}, "out")
    values = {
        name: idx2numpy.convert_from_file(str(path)).tolist() for name, path in written.items()
    }
    assert values == {"x:0": [[1, 1]], "w:0": [[1], [-2]], "product:0": [[-1]]}
    np.save("x.npy", [[5, 1]])
    assert (
        run(["snap", graph_file, "out:0", "--feed", "x=x.npy", "-o", "one", "--format", "npy"]) == 0
    )
    assert np.load(capsys.readouterr().out.strip()).tolist() == [[3]]
    editor.ls("product")
    assert 'consumers: ["out"]' in capsys.readouterr().out


def test_snap_names_a_missing_feed_and_refuses_to_reach_outside(graph_file):
    editor = KerasFileEditor(graph_file)
    with pytest.raises(KerasFileError, match="needs a feed for 'x'"):
        editor.snap("out", {}, "out")
    for node in "peek", "python", "hidden":
        with pytest.raises(KerasFileError, match="refused"):
            editor.snap(node, {"x": [[1, 1]]}, "out")


def test_a_keras_layer_is_listed_and_snapped(capsys):
    editor, x = opened(model := mixed()), np.ones((2, 3, 4), "float32")
    written = editor.snap("head", x, "out", format="npy")
    np.testing.assert_allclose(
        np.load(written["head/output_0"]), keras.ops.convert_to_numpy(model(x)), rtol=1e-5
    )
    assert np.load(written["head/input_0"]).shape == (2, 3, 5)
    assert run(["ls", "m.keras", "mixer"]) == 0
    assert 'consumers: ["backbone"]' in capsys.readouterr().out


def test_core_ml_weights_are_decoded_and_counted_once(capsys):
    pytest.importorskip("coremltools")
    full, small = (KerasFileEditor(DATA / f"{name}.mlmodel") for name in ("nn_fp32", "nn_linear4"))
    assert full.diff(small, atol=0.21).identical and not full.diff(small, atol=0.1).identical
    small.ls()
    assert "4-bit linear" in capsys.readouterr().out
    package = KerasFileEditor(DATA / "palettized4_ios18.mlpackage")
    assert sum(t.size for t in package.weights.values()) == sum(
        t.size for t in full.weights.values()
    )
    assert (
        np.asarray(package.weights["conv_weight_0_to_fp16_palettized"], "float64").sum()
        == -10.7421875
    )
    package.ls("conv_weight_0_to_fp16_palettized")
    assert "indices: [[[[" in capsys.readouterr().out

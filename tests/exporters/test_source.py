"""The source is run here, and its model is compared with the one that Keras loads."""

import ast
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

from keras_file_editor import KerasFileEditor, KerasFileError, cli
from keras_file_editor.exporters.source import loops


def drawn(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype("float32")


def source_of(old, x):
    """The code, once it is known to build an equal model."""
    old.set_weights([np.abs(drawn(*weight.shape)) / 4 for weight in old.weights])
    old.save("m.keras")
    code = KerasFileEditor("m.keras").to_python("net.py")
    new = runpy.run_path("net.py")["build"]()
    new.load_weights("m.keras")
    assert [each.name for each in new.layers] == [each.name for each in old.layers]
    np.testing.assert_allclose(new(x), old(x), rtol=1e-5)
    return code


def defined_in(code):
    return [each.name for each in ast.parse(code).body if hasattr(each, "name")]


def residual_network(name_of):
    x = image = keras.Input((8, 8, 4))
    for number, width in enumerate([4, 4, 4, 8, 8, 8, 8]):
        if x.shape[-1] != width:
            x = L.Conv2D(width, 1, strides=2, name="down")(x)
        y = L.Conv2D(2 * width, 3, padding="same", name=name_of(number, "wide"))(x)
        y = L.ReLU(name=name_of(number, "relu"))(
            L.BatchNormalization(name=name_of(number, "bn"))(y)
        )
        x = L.Add(name=name_of(number, "add"))(
            [x, L.Conv2D(width, 1, name=name_of(number, "out"))(y)]
        )
    return keras.Model(image, x)


NAMES = {
    "chosen": lambda number, part: f"block_{number}_{part}",
    "automatic": lambda number, part: None,
    "hostile": lambda number, part: f"{{'\"\\\n<GAP>_{number}_}}{part}",
}


@pytest.mark.parametrize("naming", NAMES)
def test_equal_blocks_become_a_function_and_loops(naming):
    keras.backend.clear_session()
    if naming == "hostile" and keras.backend.backend() == "tensorflow":
        pytest.skip("TensorFlow takes no such name.")
    code = source_of(residual_network(NAMES[naming]), drawn(2, 8, 8, 4))
    assert "residual_block" in defined_in(code)
    assert code.count("layers.BatchNormalization(") == 1
    assert code.count("for number in range(") == 2
    assert "2 * filters" in code
    pytest.importorskip("ruff")
    assert (
        subprocess.run([sys.executable, "-m", "ruff", "check", "--isolated", "net.py"]).returncode
        == 0
    )


def test_a_mask_that_all_blocks_read_is_made_before_them():
    ids = keras.Input((None,), dtype="int32")
    x, mask = L.Embedding(9, 4)(ids), ops.not_equal(ids, 0)[:, None, :]
    for number in range(3):
        y = L.LayerNormalization(name=f"norm_{number}")(x)
        x = x + L.MultiHeadAttention(2, 2, name=f"attention_{number}")(y, y, attention_mask=mask)
        x = x + L.Dense(4, name=f"dense_{number}")(x)
    code = source_of(keras.Model(ids, x), np.array([[3, 4, 0]]))
    assert code.count("MultiHeadAttention") == 1


def test_an_unrolled_loop_is_a_loop_again():
    steps, cell = keras.Input((5, 3)), L.Dense(3, "tanh", name="cell")
    states = [steps[:, 0]]
    for step in range(1, 5):
        states.append(cell(ops.sin(states[-1]) * 0.5 + steps[:, step]))
    code = source_of(keras.Model(steps, ops.stack(states, axis=1)), drawn(2, 5, 3))
    assert ".append(" in code and code.count("ops.sin") == 1


def test_expressions_keep_their_brackets():
    x = keras.Input((3,))
    y = (2.0 - (x - ops.cos(x))) / (x * x + 1.0) ** -2.0 - (-3.0) ** ops.ones_like(x) * (x + 1.0)[
        :, :1
    ]
    assert "(2.0 - (" in source_of(keras.Model(x, L.Dense(2)(y)), drawn(2, 3))


def test_equal_nested_models_are_defined_once():
    def tower(width, name):
        return keras.Sequential([keras.Input((4,)), L.Dense(width, "relu"), L.Dense(4)], name=name)

    x = keras.Input((4,))
    model = keras.Model(x, tower(5, "tower_1")(tower(6, "tower")(x)))
    code = source_of(model, drawn(2, 4))
    assert defined_in(code).count("build_tower") == 1


def test_equal_models_in_a_row_become_a_loop_over_their_names():
    y = x = keras.Input((4,))
    for name in "late", "early", "late_2":
        y = keras.Sequential([keras.Input((4,), name="x"), L.Dense(4, name="only")], name=name)(y)
    code = source_of(keras.Model(x, L.Dense(2)(y)), drawn(2, 4))
    assert 'for name in ("late", "early", "late_2"):' in code


@pytest.mark.parametrize(
    "name", ["class", "1 + 1", "a\"); raise SystemExit('ran') #", "keras", "x", "\n"]
)
def test_a_name_stays_text_and_hides_nothing(name):
    x = keras.Input((4,))
    kept = L.Dense(4, name=name)(x)
    keras.Model(x, kept * L.Dense(4)(L.Dense(4)(kept))).save("m.keras")
    exec(KerasFileEditor("m.keras").to_python(), scope := {})
    assert scope["build"]().layers[1].name == name


def test_a_wrong_folding_is_not_written(monkeypatch):
    monkeypatch.setattr(loops.tree, "linear", lambda base, factor, offset=0: base)
    residual_network(NAMES["chosen"]).save("m.keras")
    with pytest.raises(KerasFileError, match="would not build the same model"):
        KerasFileEditor("m.keras").to_python("net.py")
    assert not Path("net.py").exists()


@pytest.fixture
def with_custom_layers():
    old_keras, tf = pytest.importorskip("tf_keras"), pytest.importorskip("tensorflow")

    class Positions(old_keras.layers.Layer):
        def build(self, shape):
            self.fixed = self.add_weight("fixed", (4,), trainable=False)
            self.table = self.add_weight("table", (9, 4), regularizer="l2")

        def call(self, x):
            return x * self.fixed + self.table[: tf.shape(x)[1]]

    class Block(old_keras.layers.Layer):
        def __init__(self, width):
            super().__init__()
            self.up, self.down = old_keras.layers.Dense(width), old_keras.layers.Dense(4)
            self.dropout = old_keras.layers.Dropout(0.2)

        def call(self, x, training=None):
            return x + self.dropout(self.down(tf.sin(self.up(x))), training=training)

    class Stack(old_keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.blocks = [Block(5), Block(6), Block(5)]

        def call(self, x):
            for block in self.blocks:
                x = block(x)
            return tf.tanh(x)

    x = old_keras.Input((None, 4))
    old = old_keras.Model(x, Stack()(Positions()(x)))
    old.save("saved")
    editor = KerasFileEditor("saved")
    editor.repair()
    editor.save("m.keras")
    return old


def test_custom_layers_are_classes_again(with_custom_layers, own_registry):
    old, command = with_custom_layers, ["source", "m.keras", "--classes", "-o", "net.py"]
    assert cli.run(command) == cli.run(command) == 0
    code = Path("net.py").read_text()
    assert sorted(defined_in(code)) == ["Block", "Positions", "Stack", "build"]
    assert (
        "for block in self.blocks" in code and "Embedding(1," not in code and "cumsum" not in code
    )
    assert "self.up = " in code and "dropout_rate=0.2" in code
    new = runpy.run_path("net.py")["build"]()
    new.load_weights("net.weights.h5")
    new.save("again.keras")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*does not have a `build")
        again = keras.saving.load_model("again.keras")
    for x in drawn(1, 1, 4), drawn(2, 7, 4):
        np.testing.assert_allclose(again(x), old(x), atol=1e-5)
    assert len(again.trainable_weights) == len(old.trainable_weights)
    np.testing.assert_allclose(sum(again.losses), sum(old.losses), rtol=1e-5)
    assert not np.allclose(again(x, training=True), again(x))

    new.set_weights([weight + 1 for weight in new.get_weights()])
    new.save_weights("net.weights.h5")
    with pytest.raises(KerasFileError, match="has other weights"):
        KerasFileEditor("m.keras").to_python("net.py", classes=True)


def test_without_classes_each_workaround_stands_once(with_custom_layers):
    code = source_of(keras.saving.load_model("m.keras"), drawn(2, 7, 4))
    assert code.count("zeros_like") == 1 and "weight" in defined_in(code)


def test_a_class_with_a_short_table_of_positions_builds_on_any_backend(own_registry):
    old_keras, tf = pytest.importorskip("tf_keras"), pytest.importorskip("tensorflow")

    class Tokens(old_keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.words = old_keras.layers.Embedding(9, 4)
            self.places = old_keras.layers.Embedding(5, 4)
            self.norm = old_keras.layers.LayerNormalization()

        def call(self, ids):
            return self.norm(self.words(ids) + self.places(tf.range(tf.shape(ids)[1])))

    old = old_keras.Sequential([old_keras.Input((None,), dtype="int32"), Tokens()])
    old.save("saved")
    code = KerasFileEditor("saved").to_python("net.py", classes=True)
    assert "max_length=5" in code and "def compute_output_shape" in code
    new, ids = runpy.run_path("net.py")["build"](), np.array([[1, 2, 3]])
    new.load_weights("net.weights.h5")
    np.testing.assert_allclose(new(ids), old(ids), atol=1e-4)
    assert runpy.run_path("net.py")["build"](hidden_size=6).output_shape == (None, None, 6)

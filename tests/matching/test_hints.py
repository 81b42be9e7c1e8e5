"""Hints with stars, and hints that split, fuse and reshape."""

import shlex

import keras
import numpy as np
import pytest
from keras import layers as L
from models import (
    assert_same_outputs,
    assert_same_weights,
    chain,
    changes_the_model,
    opened,
    stack,
    with_slots,
)

from keras_file_editor import KerasFileEditor, KerasFileError, RepairError
from keras_file_editor.cli import run

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("float32")
PARTS = tuple(f"layers/*/{name}" for name in "qkv")


class Block(L.Layer):
    def __init__(self, is_fused, **settings):
        super().__init__(**settings)
        self.is_fused = is_fused
        for name in ["qkv"] if is_fused else "qkv":
            setattr(self, name, L.Dense(12 if is_fused else 4))
        self.out = L.Dense(4)

    def call(self, x):
        q, k, v = (
            keras.ops.split(self.qkv(x), 3, -1)
            if self.is_fused
            else (self.q(x), self.k(x), self.v(x))
        )
        return self.out(keras.ops.tanh(q) * k + v) / 20


class OwnAttention(L.Layer):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = L.Dense(12), L.Dense(4)

    def call(self, x):
        parts = keras.ops.split(keras.ops.reshape(self.qkv(x), (-1, 3, 6, 2)), 3, 2)
        return self.out(keras.ops.reshape(keras.ops.dot_product_attention(*parts), (-1, 3, 4)))


def blocks(is_fused, seed=0, kind=Block):
    return chain((3, 4), *(kind(is_fused) for _ in range(3)), seed=seed)


def assert_loads_as(editor, new, old):
    editor.save("new.weights.h5")
    new.load_weights("new.weights.h5")
    assert_same_outputs(new, old, X)


@pytest.mark.parametrize("is_fused", [True, False])
def test_the_suggested_hint_splits_or_fuses_every_block_and_replays(is_fused):
    old, new = blocks(is_fused), blocks(not is_fused, 1)
    editor = opened(old, "old.weights.h5")
    hints = {"layers/*/qkv": PARTS} if is_fused else {PARTS: "layers/*/qkv"}
    with pytest.raises(RepairError) as refusal:
        editor.repair(new)
    assert f"hints={hints!r}" in str(refusal.value)
    plan = editor.repair(new, hints=hints)
    assert (plan.losses, plan.kept) == ((), new.count_params())
    plan.save("plan.json")
    later = blocks(is_fused, 2)
    editor = opened(later, "later.weights.h5")
    editor.apply("plan.json")
    assert_loads_as(editor, new, later)


def test_stars_go_in_step_when_the_class_is_renamed():
    old, new = blocks(True), blocks(False, 1, type("Split", (Block,), {}))
    editor = opened(old, "old.weights.h5")
    editor.repair(new, hints={"layers/*/qkv": ",".join(PARTS)})
    assert_loads_as(editor, new, old)


def test_an_own_block_becomes_the_built_in_one():
    old, inputs = chain((3, 4), OwnAttention()), keras.Input((3, 4))
    new = keras.Model(inputs, L.MultiHeadAttention(2, 2)(inputs, inputs))
    home = "layers/multi_head_attention"
    hints = {
        "qkv": tuple(f"{home}/{name}_dense" for name in ("query", "key", "value")),
        "out": f"{home}/output_dense",
    }
    editor = opened(old, "old.weights.h5")
    assert not editor.repair(new, hints=hints).losses
    assert_loads_as(editor, new, old)


def fused_graph(is_fused, seed=0):
    x = keras.Input((3, 4))
    if is_fused:
        gate, up = keras.ops.split(L.Dense(10, name="mlp_gate_up")(x), 2, -1)
    else:
        up, gate = L.Dense(5, name="mlp_up")(x), L.Dense(5, name="mlp_gate")(x)
    model = keras.Model(x, L.Dense(2, name="head")(keras.ops.tanh(gate) * up))
    return with_slots(model)


@changes_the_model
def test_the_printed_flags_split_a_layer_of_a_graph(capsys):
    old = fused_graph(True)
    old.save("old.keras")
    fused_graph(False).save("model.keras")
    words = ["repair", "old.keras", "--model", "model.keras", "-o", "new.keras"]
    assert run(words) == 1
    flags = next(line for line in capsys.readouterr().err.splitlines() if "--hint" in line)
    assert run([*words, *shlex.split(flags[flags.index("--hint") :])]) == 0
    assert_same_outputs(keras.saving.load_model("new.keras"), old, X)


@changes_the_model
def test_a_hinted_pair_is_reshaped_only_where_axes_split_or_merge():
    old, new = chain((3, 4), L.Conv1D(2, 1, name="a")), chain((3, 4), L.Dense(2, name="b"), seed=1)
    editor = opened(old)
    assert not editor.repair(new, hints={"a": "b"}).losses
    assert_loads_as(editor, new, old)
    turned = chain((3, 2), L.Dense(4, name="b"))
    assert "resize" in opened(new).plan_repair(turned, hints={"b": "b"}).losses


@changes_the_model
@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
@pytest.mark.parametrize("is_nested", [True, False])
@pytest.mark.parametrize("gone", [0, 2, 4])
def test_one_hint_removes_a_block(name, is_nested, gone):
    def make(count, seed):
        x = inputs = keras.Input((3, 4))
        for _ in range(count):
            inner = [L.LayerNormalization(), L.Dense(8, "tanh"), L.Dense(4)]
            y = x
            for layer in [keras.Sequential(inner)] if is_nested else inner:
                y = layer(y)
            x = x + y
        return chain((3, 4), *[keras.Model(inputs, x)], seed=seed).layers[1]

    old, new = make(5, 0), make(4, 1)
    suffix = f"_{gone}" if gone else ""
    key = "sequential" if is_nested else "layer_normalization"
    hints = {f"layers/{key}{suffix}": None}
    if not is_nested:
        hints |= {f"layers/dense_{n}".removesuffix("_0"): None for n in (2 * gone, 2 * gone + 1)}
    editor = opened(old, name)
    editor.repair(new, hints=hints, allow="drop")
    editor.load_into(new)
    kept = [w for i, w in enumerate(old.get_weights()) if i // 6 != gone]
    for got, wanted in zip(new.get_weights(), kept, strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("kind", ["npz", "tensorflow"])
def test_each_weight_of_a_plain_list_takes_a_hint(kind):
    old, new = stack("a", "b"), stack("a", "b", seed=1)
    if kind == "npz":
        np.savez("list.npz", *old.get_weights())
        editor, sources = KerasFileEditor("list.npz"), [f"arr_{i}" for i in range(4)]
    else:
        tf = pytest.importorskip("tensorflow")
        tf.train.Checkpoint(weights=[*map(tf.Variable, old.get_weights())]).write("list")
        editor, sources = KerasFileEditor("list.index"), [f"weights/{i}" for i in range(4)]
    hints = dict(zip(sources, ["a/kernel", "a/bias", "b/kernel", "b/bias"]))
    assert not editor.repair(new, hints=hints).losses
    editor.save("new.keras")
    assert_same_weights(keras.saving.load_model("new.keras"), old)


@changes_the_model
def test_fill_keeps_a_new_input_from_mattering():
    old = chain((4,), L.Dense(2, name="head"))
    old.save("old.keras")
    chain((6,), L.Dense(2, name="head"), seed=1).save("model.keras")
    assert (
        run("repair old.keras --model model.keras --allow resize --fill 0 -o n.keras".split()) == 0
    )
    wide = np.pad(X[0], [(0, 0), (0, 2)], constant_values=7)
    assert_same_outputs(lambda x: keras.saving.load_model("n.keras")(wide), old, X[0])


@pytest.mark.parametrize(
    "hints, message",
    [
        ({"layers/*/qkv": PARTS[:2]}, "do not make"),
        ({"layers/*/qvk": PARTS}, "nothing matches"),
        ({"layers/*/qkv": "layers/block/q"}, "same number of"),
        ({"layers/*/qkv": 3}, "tuple of paths"),
        ({"layers/block": ("layers/block", "layers/block_1")}, "no one output axis"),
    ],
)
def test_a_hint_that_cannot_hold_is_refused(hints, message):
    with pytest.raises(KerasFileError, match=message):
        opened(blocks(True), "m.weights.h5").plan_repair(blocks(False), hints=hints)


def test_a_star_passes_over_a_block_that_is_gone_and_is_suggested():
    old, new = blocks(True), chain((3, 4), Block(False), Block(False), seed=1)
    editor = opened(old, "old.weights.h5")
    with pytest.raises(RepairError) as refusal:
        editor.repair(new, hints={"layers/block": None}, allow="drop")
    assert refusal.value.hints == ({"layers/block": None, "layers/*/qkv": PARTS},)
    editor.repair(new, hints=refusal.value.hints[0], allow="drop")
    assert_loads_as(editor, new, keras.Sequential(old.layers[2:]))


def test_a_star_follows_named_blocks_and_contradicts_no_other_hint():
    old = chain((3, 4), Block(True, name="a"), Block(True, name="b"))
    new = chain((3, 4), Block(False, name="b"), Block(False, name="a"), seed=1)
    editor = opened(old, "old.weights.h5")
    with pytest.raises(KerasFileError, match="another hint sends"):
        editor.repair(new, hints={"layers/*/qkv": PARTS, "a": "b"})
    editor.repair(new, hints={"layers/*/qkv": PARTS})
    assert_loads_as(editor, new, keras.Sequential(old.layers[:0:-1]))


@changes_the_model
def test_a_reshaped_layer_trains_on():
    old = with_slots(chain((3, 4), L.Conv1D(2, 1, name="a")))
    new = with_slots(chain((3, 4), L.Dense(2, name="b"), seed=1))
    editor = opened(old)
    editor.repair(new, hints={"a/kernel": "b/kernel", "a/bias": "b/bias"})
    assert_loads_as(editor, new, old)

import json

import numpy as np
import pytest
from keras import layers as L
from models import chain, mixed, opened, stack, with_slots, write_weights

from keras_file_editor import KerasFileEditor
from keras_file_editor.cli import run


def diff(first, second, **tolerances):
    editor = KerasFileEditor(write_weights("a.weights.h5", first))
    return editor.diff(write_weights("b.weights.h5", second), **tolerances)


def kinds(result):
    return [(found.kind, found.path) for found in result.differences]


def test_one_model_is_identical_across_formats_editors_and_memory():
    editor = opened(model := with_slots(mixed()))
    editor.save("s.weights.json", max_shard_size=3e-7)
    for other in "s.weights.json", KerasFileEditor("m.keras"), model, with_slots(mixed()):
        assert editor.diff(other).identical


def test_value_figures_match_numpy_across_blocks():
    a = np.random.default_rng(0).normal(size=300_000)
    b = a + (np.arange(a.size) > 200_000) * 0.5
    (found,) = diff({"x/0": a}, {"x/0": b}).differences
    wanted = 0.5, np.linalg.norm(a - b) / np.linalg.norm(b), np.mean(a != b)
    assert (found.max_difference, found.relative_difference, found.share) == pytest.approx(wanted)
    assert diff({"x/0": a}, {"x/0": b}, atol=0.51).identical


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ([np.nan, np.inf, 0.0], [-np.nan, np.inf, -0.0], []),
        ([np.nan], [1.0], ["values"]),
        ([1.0], [np.inf], ["values"]),
        ([2**60], [2**60 + 1], ["values"]),
        (np.ones((2, 1)), np.ones((1, 2)), ["shape"]),
        (np.ones(2, "f2"), np.ones(2, "f4"), ["dtype"]),
        (["a", "b"], ["a", "c"], ["values"]),
    ],
)
def test_edge_values(a, b, expected):
    assert [kind for kind, _ in kinds(diff({"x/0": a}, {"x/0": b}))] == expected


def test_a_shifted_layer_is_a_move():
    old = {"a/0": [1.0, 2.0], "a/1": [0.0], "gone/0": [0.0]}
    new = {"a/0": [5.0, 6.0], "a/1": [7.0], "b/0": [1.0, 2.0], "b/1": [0.0]}
    moves = [("moved", "a/0"), ("only_second", "a/0"), ("moved", "a/1"), ("only_second", "a/1")]
    assert kinds(diff(old, new)) == [*moves, ("only_first", "gone/0")]


def test_config_differences_come_by_layer_and_set_the_exit_code(capsys):
    chain((4,), L.Dense(4, "relu")).save("a.keras")
    stack(None).save("b.keras")
    assert run(["diff", "a.keras", "b.keras", "--json"]) == 1
    (found,) = json.loads(capsys.readouterr().out)["differences"]
    assert [found[key] for key in ("path", "setting", "first")] == [
        "layers/dense",
        "activation",
        "relu",
    ]
    assert run(["diff", "a.keras", "a.keras"]) == 0


def test_a_new_layer_does_not_change_the_settings_of_those_after_it():
    chain((4,), L.Dense(2, "softmax", name="head")).save("a.keras")
    chain((4,), L.Dense(4, name="more"), L.Dense(2, "softmax", name="head")).save("b.keras")
    found = KerasFileEditor("a.keras").diff("b.keras").differences
    of_layers = [(d.setting, d.second) for d in found if d.kind == "config" and d.path]
    assert of_layers == [("class", "Dense")]

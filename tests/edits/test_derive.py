import json
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers as L
from models import assert_same_outputs, chain, opened, stack, write_weights

from keras_file_editor import Derived, KerasFileEditor, KerasFileError, KerasFileWarning, Plan
from keras_file_editor.tensors import surgery


def with_arrays(name, seed):
    random = np.random.default_rng(seed)
    arrays = {"a/0": random.normal(size=(6, 4, 10)), "a/1": random.uniform(1, 2, 10)}
    arrays = {path: value.astype("float32") for path, value in arrays.items()}
    return KerasFileEditor(write_weights(name, arrays)), *arrays.values()


# Each takes (a, b, split, concatenate), from NumPy or from us.
FORMULAS = [
    lambda a, b, split, join: a.transpose(),
    lambda a, b, split, join: a.transpose(2, 0, 1).reshape(-1, 4),
    lambda a, b, split, join: split(a, 3, 0)[1],
    lambda a, b, split, join: split(a, [3, 4], -1)[2].transpose((0, -1, 1)),
    lambda a, b, split, join: join([a, a * 2], 0),
    lambda a, b, split, join: join(split(a, 2, 1)[::-1], 1),
    lambda a, b, split, join: (1 - a) / (b + 1e-3) ** 0.5 - -b,
    lambda a, b, split, join: 2 / b * b.reshape(10, 1),
    lambda a, b, split, join: split(b, 10, 0)[3].reshape(()) + np.float32(1),
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_a_saved_plan_computes_what_numpy_does_on_each_file(formula, monkeypatch):
    monkeypatch.setattr(surgery, "_BAND_BYTES", 300)
    editor, _, _ = with_arrays("first.weights.h5", 0)
    made = formula(editor.derive("a/0"), editor.derive("a/1"), Derived.split, Derived.concatenate)
    editor.add_object("made", {"0": made})
    editor.history.save("plan.json")
    assert json.loads(Path("plan.json").read_text())["format_version"] == 4
    other, a, b = with_arrays("second.weights.h5", 1)
    other.apply("plan.json")
    other.save("out.weights.h5")
    wanted = formula(a, b, np.split, np.concatenate)
    np.testing.assert_allclose(KerasFileEditor("out.weights.h5").weights["made/0"], wanted, 1e-5)
    blocks = other.weights["made/0"]._blocks(28)
    np.testing.assert_allclose(np.concatenate([*blocks]), np.ravel(wanted), 1e-5)


def test_a_value_stays_what_it_was_when_it_was_taken():
    editor, _, _ = with_arrays("first.weights.h5", 0)
    before = editor.derive("a/1")
    editor.replace_weight("a", "1", before * 2)
    editor.resize_weight("a", "1", (12,), fill=5)
    after = editor.derive("a/1")
    editor.delete_object("a")
    editor.add_object("made", {"0": before, "1": after + 1})
    second, _, _ = with_arrays("second.weights.h5", 1)
    second.apply(editor.history)
    third, _, b = with_arrays("third.weights.h5", 2)
    third.apply(second.history)
    np.testing.assert_array_equal(third.weights["made/0"], b)
    np.testing.assert_allclose(third.weights["made/1"], [*(b * 2 + 1), 6, 6])


def test_averaging_streams_and_its_plan_says_that_it_carries_values():
    (editor, a, _), (other, b, _) = with_arrays("a.weights.h5", 0), with_arrays("b.weights.h5", 1)
    editor.replace_weight("a", "0", (editor.derive("a/0") + other.derive("a/0")) / 2)
    np.testing.assert_allclose(editor.weights["a/0"], (a + b) / 2)
    editor.history.save("plan.json")
    assert "carries values" in str(Plan.load("plan.json"))
    third, c, _ = with_arrays("c.weights.h5", 2)
    with pytest.warns(KerasFileWarning, match="carries values, for 'a'"):
        third.apply("plan.json")
    np.testing.assert_allclose(third.weights["a/0"], (c + b) / 2)


def test_a_folded_batch_normalization_predicts_the_same():
    old = chain((5, 3), L.Conv1D(4, 2, name="conv"), L.BatchNormalization(name="norm"))
    editor = opened(old)
    gamma, beta, mean, variance = (editor.derive(f"norm/{key}") for key in range(4))
    scale = gamma / (variance + 1e-3) ** 0.5
    editor.replace_weight("conv", "kernel", editor.derive("conv/kernel") * scale)
    editor.replace_weight("conv", "bias", (editor.derive("conv/bias") - mean) * scale + beta)
    editor.delete_object("norm")
    editor.save("new.keras", reference_model=chain((5, 3), L.Conv1D(4, 2, name="conv")))
    x = np.random.default_rng(0).normal(size=(2, 5, 3))
    assert_same_outputs(keras.saving.load_model("new.keras"), old, x)


def test_half_precision_does_not_overflow_on_the_way():
    editor = KerasFileEditor(write_weights("m.weights.h5", {"a/0": np.full(2, 6e4, "float16")}))
    editor.replace_weight("a", "0", (editor.derive("a/0") + editor.derive("a/0")) / 2)
    assert editor.weights["a/0"].dtype == "float16"
    assert editor.weights["a/0"][0] == 6e4


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda d: d.reshape(3, -1), "sizes differ"),
        (lambda d: d.transpose(0, 0), "each axis"),
        (lambda d: d.split(3), "no 3 equal parts"),
        (lambda d: d.split(2, axis=2), "no axis 2"),
        (lambda d: d.split([3, 1]), "no range"),
        (lambda d: d + d.reshape(2, 8), "shapes"),
        (lambda d: d * "two", "numbers"),
        (lambda d: Derived.concatenate([d, d.reshape(2, 8)]), "other axes differ"),
    ],
)
def test_a_mistake_is_named_at_once(mistake, message):
    with pytest.raises(KerasFileError, match=message):
        mistake(opened(stack("head")).derive("head/kernel"))


def test_a_running_average_of_any_length_replays():
    editor, _, _ = with_arrays("first.weights.h5", 0)
    average, scale = editor.derive("a/0"), 1.0
    for factor in np.linspace(0.5, 1.5, 1500).tolist():
        step = (editor.derive("a/0") * factor - average).transpose().transpose()
        average, scale = average + 0.1 * step, scale + 0.1 * (factor - scale)
    editor.replace_weight("a", "0", average)
    editor.history.save("plan.json")
    plan = json.loads(Path("plan.json").read_text())
    assert plan["format_version"] == 4
    assert len(plan["edits"][0]["value"]["steps"]) == 1 + 7 * 1500
    other, a, _ = with_arrays("second.weights.h5", 1)
    other.apply("plan.json")
    np.testing.assert_allclose(other.weights["a/0"], a * scale, 1e-4)


def test_a_mean_of_many_files_and_a_long_run_of_edits():
    opened_files = [with_arrays(f"{seed}.weights.h5", seed) for seed in range(200)]
    editor = opened_files[0][0]
    editor.replace_weight("a", "0", sum(each.derive("a/0") for each, _, _ in opened_files) / 200)
    for _ in range(400):
        editor.replace_weight("a", "0", editor.derive("a/0") * -1)
    editor.save("mean.weights.h5")
    wanted = np.mean([a for _, a, _ in opened_files], 0)
    np.testing.assert_allclose(KerasFileEditor("mean.weights.h5").weights["a/0"], wanted, atol=1e-6)

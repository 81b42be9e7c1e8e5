import random
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers as L
from models import chain, load_quietly, mixed, opened, stack, subclassed, with_slots

from keras_file_editor import KerasFileEditor, KerasFileError


class Custom(L.Dense):
    pass


def kinds(findings):
    return [finding.kind for finding in findings]


def test_a_finding_says_where_what_and_how_to_fix_it(capsys):
    result = opened(stack("head")).compare(chain((5,), L.Dense(4, name="head")))
    assert result == {"status": "error", "error_count": 1, "match_count": 1}
    (found,) = result.errors
    assert (found.path, found.layer, found.weight) == ("layers/dense/0", "head", "kernel")
    assert (found.saved_shape, found.model_shape) == ((4, 4), (5, 4))
    assert found.fix == "repair(model, allow='resize')" and found.fix in capsys.readouterr().out


def test_an_object_counts_once_however_much_it_holds():
    editor = opened(model := mixed())
    editor.move_object("reader", "layers/elsewhere")
    assert kinds(editor.compare(model).errors) == ["missing_object", "surplus_object"]


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
def test_swapped_names_are_misplaced_and_a_rename_is_not(name):
    editor = opened(stack("gate", "value"), name)
    result = editor.compare(stack("value", "gate"))
    assert (result["status"], result.ok, len(result.misplaced)) == ("success", False, 2)
    assert editor.compare(stack("gate", "other")).ok


def test_automatic_names_prove_nothing():
    assert opened(stack("dense_1", "dense_2")).compare(stack("dense_2", "dense_1")).ok


def test_beta_into_gamma_is_an_error():
    editor = opened(chain((4,), L.BatchNormalization(scale=False)))
    assert kinds(editor.compare(chain((4,), L.BatchNormalization(center=False))).errors) == ["role"]


def test_quantized_values_into_a_float_weight_are_an_error():
    editor = opened(stack("a"))
    editor.add_weights("a", {"0": np.ones((4, 4), "int8")})
    assert kinds(editor.compare(stack("a")).errors) == ["quantized"]


def test_casts_and_skipped_state_warn_unless_strict():
    editor = opened(with_slots(stack("a")))
    editor.cast("float16", "layers/dense/0")
    assert kinds(editor.compare(stack("a")).warnings) == ["dtype", "state_skipped"]
    assert editor.compare(stack("a"), strict=True)["error_count"] == 2


def test_older_paths_that_keras_still_loads_are_accepted():
    def grid():
        layers = [L.Dense(4), L.Dense(4)]
        return subclassed(layers, body=layers[0], grid=[[layers[1]]])

    editor = opened(grid(), "m.weights.h5")
    editor.move_object("body", "layers/dense")
    editor.save("old.weights.h5")
    load_quietly(grid(), "old.weights.h5")
    assert editor.compare(grid()).ok


def test_the_own_model_is_built_without_allocating_or_leaving_a_trace():
    editor = opened(with_slots(stack("a")))
    assert editor.compare(strict=True).ok
    editor.config["config"]["layers"][1]["config"]["units"] = 10**11
    counter = int(L.Dense(1, name=None).name.partition("_")[2] or 0)
    assert editor.compare().errors[0].model_shape == (4, 10**11)
    assert L.Dense(1).name == f"dense_{counter + 1}"
    with keras.StatelessScope():  # Would allocate whatever had been left deferred.
        pass


@pytest.mark.parametrize("optimizer", ["nadam", "adafactor", "sgd", "loss scale"])
def test_each_optimizer_s_own_state_fits(optimizer):
    scaled = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam())
    model = with_slots(stack("a"), scaled if optimizer == "loss scale" else optimizer)
    assert opened(model).compare(strict=True).ok


def test_an_unbuilt_model_and_an_unknown_class_say_what_to_do():
    editor = opened(chain((4,), Custom(2)))
    with pytest.raises(KerasFileError, match=r"not built.*build"):
        editor.compare(keras.Sequential([L.Dense(2)]))
    with pytest.raises(KerasFileError, match=r"custom_objects=.'Custom'"):
        editor.compare()
    assert KerasFileEditor("m.keras", custom_objects={"Custom": Custom}).compare().ok


@pytest.mark.parametrize(
    "function",
    [
        {"class_name": "__lambda__", "config": {"value": ["", None, None]}},
        {"class_name": "function", "module": "planted", "config": "run", "registered_name": "run"},
        {"class_name": "function", "module": "keras.utils", "config": "get_file"},
    ],
)
def test_nothing_in_a_config_is_run(function, monkeypatch):
    Path("planted.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend(Path.cwd())
    editor = opened(stack("a"))
    editor.config["config"]["layers"][1]["config"]["activation"] = function
    with pytest.raises(KerasFileError, match="reference model"):
        editor.compare().raise_for_errors()
    assert not Path("ran").exists()


def test_a_graph_with_a_cycle_is_an_error_and_not_a_hang():
    editor = opened(stack("a", "b"))
    node = editor.config["config"]["layers"][1]["inbound_nodes"][0]
    node["args"][0]["config"]["keras_history"][0] = "b"
    assert kinds(editor.compare().errors) == ["config"]


def draw_model(seed):
    draw = random.Random(seed)
    makers = [
        lambda: L.Dense(4, use_bias=draw.random() < 0.8),
        lambda: L.Dense(4),
        lambda: L.LayerNormalization(),
        lambda: L.BatchNormalization(),
        lambda: L.Dropout(0.1),
        lambda: keras.Sequential([draw.choice(makers[:5])() for _ in range(2)]),
    ]
    layers = [L.Dense(4), *(draw.choice(makers)() for _ in range(draw.randint(1, 4)))]
    if seed % 2:
        return chain((4,), *layers, *layers[: draw.randint(0, 1)], seed=seed)
    first, *rest = layers
    held = draw.choice([rest, [rest], dict(enumerate(rest)), [[layer] for layer in rest]])
    return subclassed(layers, seed, **{draw.choice("az"): first, draw.choice("by"): held})


def edit_at_random(editor, draw):
    path, key = draw.choice(list(editor.weights)).rsplit("/", 1)
    tensor, place = editor.weights[f"{path}/{key}"], f"/{path}"
    fresh = np.full(tensor.shape, draw.uniform(2, 9), "float32")
    other = f"{draw.choice(['layers', 'b'])}/{draw.choice(['dense', 'dense_1', 'dense_2'])}"
    draw.choice(
        [
            lambda: editor.move_object(place, other),
            lambda: editor.move_object(place, other),
            lambda: editor.delete_object(place),
            lambda: editor.delete_weight(place, key),
            lambda: editor.add_weights(place, {draw.choice("0124"): fresh}),
            lambda: editor.replace_weight(place, key, fresh),
            lambda: editor.resize_weight(place, key, [5] * tensor.ndim),
            lambda: editor.rename_weight(place, key, "7"),
        ]
    )()


@pytest.mark.parametrize("seed", range(60))
def test_the_verdict_is_keras_own(seed):
    draw = random.Random(seed)
    editor = opened(draw_model(seed), "m.weights.h5")
    for _ in range(draw.randint(0, 2)):
        try:
            edit_at_random(editor, draw)
        except (KerasFileError, IndexError):
            break
    editor.save("edited.weights.h5")
    model = draw_model(seed if draw.random() < 0.7 else seed + 2)
    for weight in model.weights:
        weight.assign(np.full(weight.shape, -1.0))
    result = editor.compare(model)
    try:
        load_quietly(model, "edited.weights.h5")
    except ValueError:
        keras_is_right = False
    else:  # Every value is distinct, so equal sets mean that none is unloaded or left over.
        saved = sorted(np.asarray(tensor).tobytes() for tensor in editor.weights.values())
        keras_is_right = saved == sorted(value.tobytes() for value in model.get_weights())
    assert keras_is_right == (set(kinds(result.errors)) <= {"class", "role"})

import keras
import numpy as np
import pytest
from keras import layers as L
from models import (
    assert_same_weights,
    chain,
    changes_the_model,
    mixed,
    opened,
    randomize,
    slots_of,
    stack,
    subclassed,
    train_step,
    with_slots,
    write_weights,
)

from keras_file_editor import KerasFileEditor, KerasFileError, RepairError


def repaired(editor, model, **options):
    plan = editor.repair(model, **options)
    editor.save("fixed.weights.h5")
    model.load_weights("fixed.weights.h5")
    return plan


def test_a_file_that_fits_needs_no_steps():
    editor = opened(with_slots(mixed()))
    assert editor.repair(with_slots(mixed(seed=1))).steps == ()
    assert editor.history == []


def test_a_loss_needs_leave_and_the_refusal_names_it(capsys):
    editor, new = opened(old := stack("a", "b")), stack("a", "extra", "b", seed=1)
    editor.compare(new)
    assert "\nrepair(model, allow='initialize') can fix this.\n" in capsys.readouterr().out
    with pytest.raises(RepairError, match="pass allow='initialize'"):
        editor.repair(new, allow="drop")
    with pytest.raises(KerasFileError, match="among"):
        editor.repair(new, allow="everything")
    assert editor.history == []
    plan = editor.repair(new, allow="initialize")
    assert (plan.kept, plan.dropped, plan.initialized) == (40, 0, 20)
    assert [(step.action, step.loss) for step in plan.steps] == [
        ("move", None),
        ("initialize", "initialize"),
    ]
    extra = new.get_layer("extra").get_weights()
    randomize(new, 9)  # The values are those at the time of the repair.
    editor.save("fixed.keras")
    loaded = keras.saving.load_model("fixed.keras")
    assert_same_weights(loaded.get_layer("b"), old.get_layer("b"))
    np.testing.assert_array_equal(loaded.get_layer("extra").kernel, extra[0])


def test_a_tie_is_refused_with_hints_that_settle_it():
    old, new = stack(None, None), stack(None, None, None, seed=1)
    with pytest.raises(RepairError, match=r"Answer 2(.|\n)*hints=") as refusal:
        opened(old).repair(new, allow="initialize")
    assert len(refusal.value.hints) == 2
    repaired(opened(old), new, allow="initialize", hints=refusal.value.hints[1])
    assert_same_weights(new.layers[3], old.layers[2])


def nested(hidden, name=None):
    return keras.Sequential([L.Dense(hidden), L.Dense(4)], name=name)


def refused_and_settled(editor, new):
    with pytest.raises(RepairError, match="ambiguous") as refusal:
        editor.plan_repair(new)
    assert len({str(editor.plan_repair(new, hints=hints)) for hints in refusal.value.hints}) == 2


def test_a_named_model_is_not_emptied_into_a_neighbour_that_fits_better():
    editor = opened(chain((4,), nested(3, "encoder")))
    plan = editor.plan_repair(chain((4,), nested(5, "encoder"), nested(3)))
    assert {s.target.split("/")[1] for s in plan.steps if s.action == "resize"} == {"sequential"}
    assert [s.target for s in plan.steps if s.action == "initialize"] == ["layers/sequential_1"]


def test_an_attribute_is_not_emptied_into_a_neighbour_that_fits_better():
    old, wider, extra = nested(3), nested(5), nested(3)
    editor = opened(subclassed([old], encoder=old), "m.weights.h5")
    refused_and_settled(editor, subclassed([wider, extra], encoder=wider, extra=extra))


def test_a_named_model_that_passed_a_twin_does_not_trade_layers_with_it():
    editor = opened(chain((4,), nested(3), nested(3, "encoder"), nested(3)))
    refused_and_settled(editor, chain((4,), nested(3), nested(3), nested(3, "encoder")))


def test_a_named_layer_is_not_taken_for_an_unnamed_one_that_may_have_moved_in():
    old = chain((4,), keras.Sequential([L.Dense(4, name="a"), L.Dense(4, name="b")]), L.Dense(4))
    new = chain((4,), keras.Sequential([L.Dense(4, name="a"), L.Dense(4)]))
    refused_and_settled(opened(old), new)


def test_a_list_may_stand_for_the_outer_model_as_well_as_the_nested_one():
    old, kept = chain((4,), L.Dense(4), keras.Sequential([L.Dense(4)])), L.Dense(4)
    refused_and_settled(opened(old, "m.weights.h5"), subclassed([kept], body=[kept]))


def test_parted_look_alikes_get_the_hint_that_pairs_them():
    old, new = stack("a", "b"), stack("extra", "a", "c", seed=1)
    assert "hints={'layers/dense_1': 'layers/dense" in str(opened(old).plan_repair(new))
    repaired(opened(old), new, allow="initialize", hints={"b": "c"})
    assert_same_weights(new.get_layer("c"), old.get_layer("b"))


def test_without_a_config_gamma_and_beta_need_a_hint():
    old, new = (
        chain((4,), L.BatchNormalization(scale=False)),
        chain((4,), L.BatchNormalization(), seed=1),
    )
    editor = opened(old, "m.weights.h5")
    with pytest.raises(RepairError, match="ambiguous"):
        editor.repair(new, allow="initialize")
    layer = "layers/batch_normalization"
    repaired(editor, new, allow="initialize", hints={f"{layer}/0": f"{layer}/beta"})
    np.testing.assert_array_equal(new.layers[1].beta, old.layers[1].beta)


def towers(deeper, seed):
    inputs = keras.Input((4,))
    layers = [L.Dense(4), L.Dense(4)]
    ends = [layers[0](inputs), layers[1](inputs)]
    ends[1] = L.Dropout(0.1)(ends[1]) if deeper else ends[1]
    return randomize(keras.Model(inputs, L.Concatenate()(ends)), seed)


def test_the_graph_finds_towers_that_a_dropout_has_swapped():
    old, new, x = towers(False, 0), towers(True, 1), np.ones((1, 4))
    editor = opened(old)
    new.load_weights("m.keras")
    assert not np.allclose(new.predict_on_batch(x), old.predict_on_batch(x))
    assert len(editor.compare(new).misplaced) == 2
    repaired(editor, new)
    np.testing.assert_array_equal(new.predict_on_batch(x), old.predict_on_batch(x))


def test_attributes_renamed_and_gathered():
    layers = [L.Dense(5), L.Dense(6), L.Dense(2)]
    old = subclassed(layers, a=layers[2], b=layers[1], c=layers[0])
    others = [L.Dense(5), L.Dense(6), L.Dense(2)]
    repaired(
        opened(old), subclassed(others, 1, blocks={"x": others[0], "y": others[1]}, top=others[2])
    )
    for got, wanted in zip(others, layers):
        assert_same_weights(got, wanted)


@changes_the_model
def test_lists_inside_lists_load_under_any_keras():
    def grid(seed):
        layers = [L.Dense(4), L.Dense(4), L.Dense(4)]
        return subclassed(layers, seed, stem=layers[0], grid=[[layers[1]], [layers[2]]])

    old, paths = grid(0), ["layers/dense", "grid/container/dense", "grid/container_1/dense"]
    tensors = {f"{paths[i // 2]}/{i % 2}": value for i, value in enumerate(old.get_weights())}
    repaired(KerasFileEditor(write_weights("m.weights.h5", tensors)), new := grid(1))
    assert_same_weights(new, old)


def test_a_wrapper_and_a_cell_pair_but_another_class_does_not():
    old = chain((3, 4), L.Dense(4), L.LSTM(3))
    new = chain((3, 4), L.TimeDistributed(L.Dense(4)), L.RNN(L.LSTMCell(3)), seed=1)
    repaired(opened(old), new)
    assert_same_weights(new, old)
    assert opened(old).plan_repair(chain((3, 4), L.Dense(4), L.GRU(4))).losses == (
        "drop",
        "initialize",
    )


def test_an_lstm_grows_gate_by_gate():
    old, new = chain((3, 4), L.LSTM(2)), chain((3, 4), L.LSTM(3), seed=1)
    repaired(opened(old, "m.weights.h5"), new, allow="resize")
    for got, saved in zip(new.get_weights()[:2], old.get_weights()):
        gates = got.reshape(len(got), 4, 3)[: len(saved), :, :2]
        np.testing.assert_array_equal(gates.reshape(saved.shape), saved)


def test_a_kernel_behind_a_changed_flatten_is_not_resized():
    old, new = (chain((3, n), L.Flatten(), L.Dropout(0.1), L.Dense(2)) for n in (4, 5))
    for name in "m.keras", "m.weights.h5":
        assert opened(old, name).plan_repair(new).losses == ("drop", "initialize")


def quantizable(seed):
    attention = L.MultiHeadAttention(2, 3)
    return chain((4,), L.Embedding(4, 4), lambda x: attention(x, x), L.Dense(4), seed=seed)


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
def test_int8_is_dequantized_into_a_float_model(name):
    (old := quantizable(0)).quantize("int8")
    new = quantizable(1)
    assert repaired(opened(old, name), new, allow="cast").losses == ("cast",)
    for got, wanted in zip(new.get_weights(), quantizable(0).get_weights(), strict=True):
        np.testing.assert_allclose(got, wanted, atol=0.9 / 200)
    with pytest.raises(RepairError, match="quantize"):
        opened(new).repair(old, allow=["cast", "initialize"])


def test_widening_is_exact_and_narrowing_is_a_cast():
    half, full = chain((4,), L.Dense(4, dtype="bfloat16")), stack(None)
    assert opened(half).plan_repair(full).losses == ()
    assert opened(full).plan_repair(half).losses == ("cast",)


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
@pytest.mark.parametrize("optimizer", ["adam", "rmsprop"])
@pytest.mark.beyond_numpy
def test_the_next_training_step_is_the_old_model_s(name, optimizer):
    def layers():
        return [L.Dense(5), L.BatchNormalization(), L.Dense(3, trainable=False), L.Dense(2)]

    old = train_step(chain((4,), *layers()), optimizer)
    *body, head = layers()
    new = train_step(chain((4,), keras.Sequential(body), head, seed=1), optimizer)
    train_step(old)
    repaired(opened(old, name), new)
    for got, wanted in zip(train_step(new).get_weights(), train_step(old).get_weights()):
        np.testing.assert_allclose(got, wanted, rtol=1e-6)


@changes_the_model
def test_an_uncompiled_model_keeps_the_file_s_training_state():
    old = with_slots(stack("a", "b"))
    editor = opened(old)
    editor.repair(stack("b", "extra", "a"), allow="initialize")
    editor.save("fixed.keras")
    loaded = keras.saving.load_model("fixed.keras")
    assert slots_of(loaded, loaded.get_layer("a")) == slots_of(old, old.get_layer("a"))
    assert slots_of(loaded, loaded.get_layer("extra")) == [0, 0]


def test_state_without_evidence_is_left_out_and_the_plan_says_so():
    def net(**names):
        layers = {key: L.Dense(4, name=name) for key, name in names.items()}
        return with_slots(subclassed(list(layers.values()), **layers))

    editor = opened(net(a="x", b="y"), "m.weights.h5")
    assert "optimizer state is left out" in str(editor.repair(net(c="y", d="x")))
    assert "optimizer/0" not in editor.weights


@changes_the_model
def test_a_new_tf_idf_layer_keeps_its_own_weights():
    pytest.importorskip("tensorflow")
    lookup = L.IntegerLookup(vocabulary=[5, 6], idf_weights=[0.5, 2.0], output_mode="tf_idf")
    editor = opened(old := chain((3,), L.Dense(2, name="head")))
    model = keras.Sequential([keras.Input((3,), dtype="int32"), lookup, L.Dense(2, name="head")])
    assert [finding.kind for finding in editor.compare(model).errors] == ["missing_object"]
    assert editor.repair(model, allow="initialize").losses == ("initialize",)
    editor.save("new.weights.h5")
    model.load_weights("new.weights.h5")
    assert lookup.idf_weights_const.numpy()[1:].tolist() == [0.5, 2.0]
    assert_same_weights(model.layers[1], old)

"""A verdict is a claim about predictions."""

import locale
import zipfile

import h5py
import keras
import ml_dtypes
import numpy as np
import pytest
from keras import layers as L
from keras import ops
from models import (
    DATA,
    assert_same_weights,
    chain,
    changes_the_model,
    opened,
    randomize,
    stack,
    subclassed,
    write_weights,
)

from keras_file_editor import KerasFileEditor, KerasFileWarning, Plan, RepairError


def kinds(findings):
    return [finding.kind for finding in findings]


def predict(model, x=None):
    x = np.random.default_rng(0).normal(size=(2, *model.input_shape[1:])) if x is None else x
    return ops.convert_to_numpy(model(x.astype("float32")))


def two(merge, after=lambda x: L.Dense(2)(x), shape=(4,), make=L.Dense, seed=0):
    x = keras.Input(shape)
    return randomize(keras.Model(x, after(merge(make(3)(x), make(5)(x)))), seed)


SETTINGS = {
    "activation": lambda on: L.Dense(2, "relu" if on else None),
    "scale": lambda on: L.Rescaling(0.5 if on else 1.0),
    "epsilon": lambda on: L.BatchNormalization(epsilon=0.1 if on else 0.2),
    "strides": lambda on: L.Conv1D(2, 1, 1 + on),
    "dtype": lambda on: L.Dense(2, dtype="mixed_float16" if on else None),
    "go_backwards": lambda on: L.RNN(L.LSTMCell(2), go_backwards=on),
    "recurrent_activation": lambda on: L.Bidirectional(
        L.GRU(2, recurrent_activation="tanh" if on else "sigmoid")
    ),
    "use_causal_mask": lambda on: lambda x: L.MultiHeadAttention(1, 2)(x, x, use_causal_mask=on),
    "argument 1": lambda on: lambda x: x + (2 + on),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_changed_setting_is_a_warning_and_a_note(setting):
    old, new = (chain((4, 4), L.Dense(4), SETTINGS[setting](on)) for on in (False, True))
    editor = opened(old)
    # Older Keras also records a Cast operation in front of a layer with another dtype.
    (warning,) = (each for each in editor.compare(new).warnings if "Cast" not in each.message)
    assert warning.kind == "setting" and setting in warning.message
    assert not editor.compare(new, strict=True).ok
    (note,) = (each for each in editor.plan_repair(new).notes if "Cast" not in each)
    assert warning.message in note
    with pytest.warns(KerasFileWarning) as caught:
        editor.load_into(new)
    assert any(setting in str(each.message) for each in caught)


SAME = {
    "training only": (
        lambda: [
            L.Dense(4, kernel_regularizer="l2", kernel_initializer="ones", trainable=False),
            L.Dropout(0.1),
        ],
        lambda: [L.GaussianNoise(1.0), L.Dense(4)],
    ),
    "activation": (lambda: [L.Dense(4, "relu")], lambda: [L.Dense(4), L.ReLU()]),
    "operation": (lambda: [L.Dense(4, "swish")], lambda: [L.Dense(4), ops.silu]),
    "wrapper": (
        lambda: [L.Dense(4), L.GRU(2)],
        lambda: [L.TimeDistributed(L.Dense(4)), L.RNN(L.GRUCell(2))],
    ),
    "reshape": (lambda: [L.Flatten(), L.Dense(2)], lambda: [L.Reshape((-1,)), L.Dense(2)]),
    "axis": (lambda: [L.LayerNormalization(axis=2)], lambda: [L.LayerNormalization()]),
    "mask": (
        lambda: [L.Masking(), L.LSTM(2)],
        lambda: [keras.Sequential([L.Masking(), L.LSTM(2)])],
    ),
}


@pytest.mark.parametrize("kind", SAME)
def test_another_way_to_write_the_same_is_not_reported(kind):
    old, new = (chain((3, 4), *make(), seed=seed) for seed, make in enumerate(SAME[kind]))
    editor = opened(old)
    assert editor.repair(new).notes == ()
    editor.load_into(new)
    np.testing.assert_allclose(predict(new), predict(old), rtol=1e-5)


WIRING = {
    "Rescaling": lambda x, y: L.Rescaling(2.0)(y),
    "comes from": lambda x, y: x + y,
    "outputs": lambda x, y: [y, x],
    "Dropout": lambda x, y: L.Dropout(0.5)(y, training=True),
}


@pytest.mark.parametrize("word", WIRING)
def test_changed_wiring_is_a_warning(word):
    x = keras.Input((4,))
    new = keras.Model(x, WIRING[word](x, L.Dense(4)(x)))
    (warning,) = opened(stack(None)).compare(new).warnings
    assert warning.kind == "graph" and word in warning.message


def test_load_into_warns_after_a_repair_too():
    editor, new = opened(stack("a", "b")), stack("b", "a")
    for step in editor.repair, editor.load_into:
        with pytest.warns(KerasFileWarning, match="comes from"):
            step(new)


def test_a_mask_that_an_operation_drops_is_a_change():
    def make(add):
        x = keras.Input((3, 4))
        masked = L.Masking()(x)
        return keras.Model(x, L.LSTM(2)(add([masked, masked])))

    assert opened(make(L.Add())).compare(make(lambda both: ops.add(*both))).warnings


AFTER_CONCATENATE = {
    "dense": lambda: [L.Dense(2)],
    "normalized": lambda: [L.BatchNormalization(), L.ReLU(), L.MaxPooling1D(), L.Conv1D(2, 2)],
    "flattened": lambda: [L.LayerNormalization(), L.Flatten(), L.Dense(2)],
    "recurrent": lambda: [L.DepthwiseConv1D(2), L.Bidirectional(L.LSTM(2))],
    "separable": lambda: [L.PReLU(), L.SeparableConv1D(2, 2), L.Conv1DTranspose(2, 2)],
}


@pytest.mark.parametrize("kind", AFTER_CONCATENATE)
def test_a_reordered_concatenate_is_undone_by_moving_rows(kind):
    def make(step, seed):
        after = keras.Sequential(AFTER_CONCATENATE[kind]())
        return two(lambda *both: L.Concatenate()([*both[::step]]), after, (4, 4), seed=seed)

    old, new = make(1, 0), make(-1, 1)
    editor = opened(old)
    assert "concatenated in another order" in editor.compare(new).cause
    editor.plan_repair(new).save("plan.json")
    editor.apply(Plan.load("plan.json"))
    editor.save("fixed.keras")
    np.testing.assert_allclose(
        predict(keras.saving.load_model("fixed.keras")), predict(old), rtol=1e-4
    )


def test_a_reordered_concatenate_that_no_kernel_takes_is_a_warning():
    old, new = (two(lambda *both, s=s: L.Concatenate()([*both[::s]]), L.ReLU()) for s in (1, -1))
    (note,) = opened(old).plan_repair(new).notes
    assert "another order" in note


@changes_the_model
def test_channels_first_weights_go_into_a_channels_last_model():
    def make(order, shape, axis):
        layers = [L.Conv2D(3, 2, data_format=order), L.BatchNormalization(axis), L.ReLU()]
        return chain(
            shape,
            *layers,
            L.MaxPooling2D(data_format=order),
            L.Flatten(),
            L.Dense(2),
            seed=axis + 1,
        )

    old, new = make("channels_first", (2, 5, 7), 1), make("channels_last", (5, 7, 2), -1)
    editor, x = opened(old), np.random.default_rng(0).normal(size=(2, 2, 5, 7))
    assert kinds(editor.compare(new).errors) == ["changed_meaning"]
    assert "this input has the shape" in editor.repair(new).notes[0]
    editor.load_into(new)
    if keras.backend.backend() != "tensorflow":  # Its CPU kernels take channels last only.
        np.testing.assert_allclose(
            predict(new, x.transpose(0, 2, 3, 1)), predict(old, x), rtol=1e-4
        )


def test_settings_say_which_look_alike_is_new():
    old, new = chain((4,), L.Dense(4, "silu")), chain((4,), L.Dense(4), L.Dense(4, "silu"), seed=1)
    editor = opened(old)
    editor.repair(new, allow="initialize")
    editor.load_into(new)
    assert_same_weights(new.layers[2], old)


def test_layers_that_traded_places_or_settings_are_a_tie():
    old, new = (
        chain((4,), L.Dense(4, a), L.Dense(4, b)) for a, b in (("relu", None), (None, "relu"))
    )
    with pytest.raises(RepairError, match="ambiguous"):
        opened(old).repair(new)


def twins(*attributes, seed=0):
    layers = [L.Dense(4) for _ in attributes]
    return subclassed(layers, seed, **dict(zip(attributes, layers))), layers


def test_creation_order_pairs_renamed_attributes():
    (old, saved), (new, wanted) = twins("first", "second"), twins("z", "a", seed=1)
    editor = opened(old, "m.weights.h5")
    editor.repair(new)
    editor.load_into(new)
    assert_same_weights(wanted[0], saved[0])


def test_creation_order_against_equal_attribute_names_is_a_tie():
    editor, (new, _) = opened(twins("a", "b")[0], "m.weights.h5"), twins("b", "a")
    assert kinds(editor.compare(new).warnings) == ["order"]
    with pytest.raises(RepairError, match="ambiguous"):
        editor.repair(new)


def test_a_file_without_names_says_that_it_holds_no_evidence():
    values = dict(
        zip(("dense/0", "dense/1", "dense_1/0", "dense_1/1"), stack(None, None).get_weights())
    )
    editor = KerasFileEditor(
        write_weights("m.weights.h5", {f"layers/{k}": v for k, v in values.items()})
    )
    (note,) = editor.plan_repair(stack(None, None)).notes
    assert "before Keras 3.6" in note


def test_following_the_advice_keeps_what_repair_would(capsys):
    old, new = stack("encoder", "head"), stack("encoder", "adapter", "head", seed=1)
    editor = opened(old)
    result = editor.compare(new)
    verdict, cause = capsys.readouterr().out.splitlines()[2:4]
    assert verdict.startswith("It does not fit") and cause == "Cause: layer 'adapter' was inserted."
    (fix,) = {finding.fix for finding in [*result.errors, *result.misplaced]}
    eval(f"editor.{fix}", {"editor": editor, "model": new})
    editor.load_into(new)
    assert_same_weights(new.get_layer("head"), old.get_layer("head"))


def test_a_plan_that_keeps_nothing_is_not_advised():
    editor, other = opened(stack("a")), chain((4, 4), L.Conv1D(2, 2))
    assert "allow" not in editor.compare(other).outlook
    with pytest.raises(RepairError, match="keep none") as refusal:
        editor.repair(other)
    assert refusal.value.allow == ()


class Lazy(L.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.inner = L.Dense(4)

    def build(self, shape):
        pass

    def call(self, x):
        return self.inner(x)

    def compute_output_shape(self, shape):
        return shape


def test_an_unbuilt_sublayer_is_not_taken_for_a_removed_one():
    predict(model := chain((4,), Lazy()))
    editor = opened(model, custom_objects={"Lazy": Lazy})
    assert "is not built" in editor.compare().outlook
    with pytest.raises(RepairError, match="is not built"):
        editor.repair(allow="drop")


def test_a_repaired_theano_file_fits():
    editor = KerasFileEditor(DATA / "k2.2_theano_conv.h5")
    editor.repair()
    editor.save("fixed.keras")
    assert (
        KerasFileEditor("fixed.keras")
        .compare(keras.saving.load_model("fixed.keras"), strict=True)
        .ok
    )


@pytest.mark.parametrize("name", ["k2.2_theano_conv", "k2.2_cudnn_lstm", "k2.15_lstm_hard_sigmoid"])
def test_copying_from_an_old_file_upgrades_the_copy(name):
    old, editor = KerasFileEditor(DATA / f"{name}.h5"), opened(stack("a"))
    layer = next(iter(old.weights)).split("/")[1]
    editor.copy_object(layer, "copy", source=DATA / f"{name}.h5")
    old.repair()
    editor.copy_object(layer, "right", source=old)
    copies = {p.removeprefix("copy"): t for p, t in editor.weights.items() if p.startswith("copy")}
    assert copies
    for path, tensor in copies.items():
        np.testing.assert_array_equal(tensor, editor.weights[f"right{path}"])


def test_bfloat16_without_its_mark_does_not_fit_until_it_is_repaired():
    model = chain((4,), L.Dense(2, use_bias=False, dtype="bfloat16"))
    with h5py.File("m.weights.h5", "w") as file:
        file["layers/dense/vars/0"] = np.ones((4, 2), ml_dtypes.bfloat16)
    editor = KerasFileEditor("m.weights.h5")
    assert kinds(editor.compare(model).errors) == ["unreadable"]
    editor.repair(model)
    editor.save("fixed.weights.h5")
    model.load_weights("fixed.weights.h5")
    assert (
        KerasFileEditor("fixed.weights.h5").compare(model).ok and model.get_weights()[0].sum() == 8
    )


def test_a_wrapped_embedding_fits_itself():
    model = chain((3,), L.SpectralNormalization(L.Embedding(5, 4)))
    assert opened(model).compare(model, strict=True).ok


def reader():
    pytest.importorskip("tensorflow")
    (lookup := L.IntegerLookup()).adapt([5, 6, 6])
    return keras.Sequential([keras.Input((3,), dtype="int32"), lookup, L.Embedding(3, 2)])


@pytest.mark.parametrize(("written", "here"), [("cp1252", "UTF-8"), ("utf-8", "cp1252")])
def test_a_vocabulary_that_the_locale_misreads_does_not_fit(written, here, monkeypatch):
    (model := stack("a")).save("m.keras")
    with zipfile.ZipFile("m.keras", "a") as archive:
        archive.writestr("assets/layers/dense/vocabulary.txt", "café".encode(written))
    monkeypatch.setattr(locale, "getpreferredencoding", lambda *_: here)
    assert kinds(KerasFileEditor("m.keras").compare(model).errors) == ["unreadable"]


def test_a_saved_lookup_layer_gets_the_model_s_vocabulary_or_a_warning():
    editor = opened(model := reader(), "m.weights.h5")
    editor.save("whole.keras", reference_model=model)
    assert keras.saving.load_model("whole.keras").layers[0].get_vocabulary() == [-1, 6, 5]
    editor.config = KerasFileEditor("whole.keras").config
    with pytest.warns(KerasFileWarning, match="no vocabulary"):
        editor.save("bare.keras")

"""Changes that `compare` must report wherever they lie, and spellings that it must not."""

import keras
import pytest
from keras import layers as L
from keras import ops
from models import chain, opened, randomize, train_step

from keras_file_editor import KerasFileEditor


@keras.saving.register_keras_serializable("test_what_counts")
class Own(L.Layer):
    def __init__(self, inner=None, momentum=1.0, **options):
        super().__init__(**options)
        self.inner, self.momentum = inner, momentum

    def call(self, x, causal=True):
        return (self.inner(x) if self.inner else x) * self.momentum + float(causal)

    def get_config(self):
        inner = keras.saving.serialize_keras_object(self.inner)
        return super().get_config() | {"inner": inner, "momentum": self.momentum}

    @classmethod
    def from_config(cls, config):
        return cls(**config | {"inner": keras.saving.deserialize_keras_object(config["inner"])})


def of_input(function, shape=(4, 4), dtype=None):
    x = keras.Input(shape, dtype=dtype)
    return randomize(keras.Model(x, function(x)))


def two_masks(join):
    a, b = (keras.Input((5,), dtype="int32") for _ in "ab")
    x = L.Add()([L.Embedding(9, 4, mask_zero=True)(ids) for ids in (a, b)])
    mask = join(ops.not_equal(a, 0), ops.not_equal(b, 0))
    return keras.Model([a, b], L.LSTM(3)(x, mask=mask))


def looked_up(is_adapted):
    pytest.importorskip("tensorflow")
    lookup = L.IntegerLookup(vocabulary=None if is_adapted else [1, 2, 3])
    if is_adapted:
        lookup.adapt([2, 2, 2, 3, 3, 1])
    return of_input(lambda x: L.Embedding(4, 2)(lookup(x)), (1,), "int64")


def inner_model(on):
    return chain((4,), L.Dense(4), L.Rescaling(2.0 if on else 1.0))


CHANGES = {
    "a model in TimeDistributed": lambda on: chain((2, 4), L.TimeDistributed(inner_model(on))),
    "a model in a custom layer": lambda on: chain((4,), Own(inner_model(on))),
    "a custom layer's momentum": lambda on: chain((4,), Own(momentum=0.5 if on else 1.0)),
    "a custom call's False": lambda on: of_input(
        lambda x: Own()(x, causal=False) if on else Own()(x)
    ),
    "a computed mask": lambda on: two_masks(ops.logical_and if on else ops.logical_or),
    "an adapted vocabulary": lambda on: looked_up(not on),
    "an input's dtype": lambda on: of_input(L.Dense(2), dtype="int32" if on else "float32"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_fails_a_strict_comparison(change):
    editor = opened(CHANGES[change](False))
    assert editor.compare(CHANGES[change](False), strict=True).ok
    assert not editor.compare(CHANGES[change](True), strict=True).ok


def doubling(on):
    if on:
        return chain((4,), L.Lambda(lambda x: x * 2), L.Dense(2))
    return chain((4,), L.Lambda(lambda y: y * 2), L.Dense(2))


def named_heads(on):
    x = keras.Input((4,))
    heads = {name: L.Dense(2) for name in ("ab" if on else "ba")}
    outputs = [L.Activation("relu", name=name)(heads[name](x)) for name in "ab"]
    return randomize(keras.Model(x, outputs))


SPELLINGS = {
    "a Lambda on another line": doubling,
    "an axis after a custom layer": lambda on: chain((4, 4), Own(), L.Softmax(2 if on else -1)),
    "a number first": lambda on: of_input(lambda x: 2 * x if on else x * 2),
    "a wrapped Softmax": lambda on: chain(
        (4, 4), L.TimeDistributed(L.Softmax()) if on else L.Softmax()
    ),
    "a wrapped relu": lambda on: (
        chain((4, 4), L.TimeDistributed(L.Dense(2, "relu")))
        if on
        else chain((4, 4), L.Dense(2), L.ReLU())
    ),
    "heads with named outputs": named_heads,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_another_spelling_draws_no_note(spelling):
    assert opened(SPELLINGS[spelling](False)).plan_repair(SPELLINGS[spelling](True)).notes == ()


@pytest.mark.beyond_numpy
def test_a_file_without_optimizer_state_passes_a_strict_comparison():
    editor = opened(train_step(chain((4,), L.Dense(2)), "rmsprop"))
    editor.strip_optimizer()
    editor.save("out.keras")
    assert KerasFileEditor("out.keras").compare(strict=True).ok


@pytest.mark.skipif(not hasattr(keras.quantizers, "Int8QuantizationConfig"), reason="It is new.")
@pytest.mark.filterwarnings("ignore:`model.quantize")
def test_what_a_quantized_layer_does_to_its_inputs_counts():
    def quantized(**settings):
        model = chain((4,), L.Dense(4))
        model.quantize(config=keras.quantizers.Int8QuantizationConfig(**settings))
        return model

    editor = opened(quantized())
    assert editor.compare(quantized(), strict=True).ok
    assert not editor.compare(quantized(activation_quantizer=None), strict=True).ok


def test_it_counts_which_shared_layer_a_wrapper_holds():
    def network(holds_first):
        first, second, x = L.Dense(4, name="a"), L.Dense(4, name="b"), keras.Input((3, 4))
        return keras.Model(x, L.TimeDistributed(first if holds_first else second)(second(first(x))))

    editor = opened(network(False))
    assert editor.compare(network(False), strict=True).ok
    assert not editor.compare(network(True), strict=True).ok

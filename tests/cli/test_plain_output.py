"""The command says each thing once, and in a shell's words."""

import os
import subprocess
import sys
import warnings

import keras
import numpy as np
import pytest
from keras import layers as L
from models import DATA, stack

from keras_file_editor import KerasFileEditor, KerasFileError, cli

OLD = str(DATA / "k2.15_lstm_hard_sigmoid.h5")


def test_idle_arguments_are_counted_in_one_line(capsys):
    assert cli.run(["repair", OLD, "-o", "new.keras"]) == 0
    printed = capsys.readouterr()
    assert "2 settings, in Keras 3's form" in printed.out and "`Original`" not in printed.out
    assert "no longer takes" not in printed.out and printed.err == "Wrote new.keras.\n"


def test_compare_counts_old_spellings_in_one_line(capsys):
    assert cli.run(["compare", OLD]) == 1
    printed = capsys.readouterr().out
    assert (
        "2 errors, each a setting in an old form" in printed
        and "layer 'lstm': hard_sigmoid" in printed
    )
    assert printed.count("no longer takes") == 1 and "matching weights" not in printed


def test_an_error_advises_a_command(capsys):
    stack("a").save_weights("m.weights.h5")
    assert cli.run(["edit", "m.weights.h5", "--remove-layer", "a", "-o", "new.weights.h5"]) == 2
    assert "`repair --model`" in capsys.readouterr().err


def test_an_old_file_with_a_replaced_layer_is_repaired():
    assert cli.run(["edit", OLD, "--replace-layer", "lstm", "LSTM(3)", "-o", "new.keras"]) == 0
    assert isinstance(keras.saving.load_model("new.keras").get_layer("lstm"), L.LSTM)


@pytest.mark.beyond_numpy
def test_an_optimizer_s_slot_is_never_the_most_changed(capsys):
    model, x = stack(*"abcdefghijkl"), np.ones((2, 4))
    model.compile("adam", "mse", run_eagerly=True)
    for name, target in ("first", 0.01), ("second", 900):
        model.train_on_batch(x, model(x) + target)
        model.save(f"{name}.keras")
    assert cli.run(["diff", "first.keras", "second.keras"]) == 1
    assert "Most changed: layers/" in capsys.readouterr().out


SPELLINGS = {
    "scale": (lambda x: L.Rescaling(1 / 255)(x), lambda x: x / 255, lambda x: x / 256),
    "slope": (L.Activation("leaky_relu"), L.LeakyReLU(0.2), L.LeakyReLU(0.3)),
    "padding": (
        lambda x: L.Conv1D(2, 1, padding="same", name="conv")(x),
        lambda x: L.Conv1D(2, 1, name="conv")(x),
        lambda x: L.Conv1D(2, 1, strides=2, name="conv")(x),
    ),
}


@pytest.mark.parametrize("kind", SPELLINGS)
def test_two_spellings_of_one_computation_are_alike(kind):
    x = keras.Input((4, 2))
    saved, same, other = (keras.Model(x, L.Dense(2, name="head")(f(x))) for f in SPELLINGS[kind])
    saved.save("m.keras")
    assert KerasFileEditor("m.keras").compare(same, strict=True).ok
    assert not KerasFileEditor("m.keras").compare(other, strict=True).ok


def test_a_custom_layer_without_a_name_is_not_called_after_the_input():
    class Nameless(L.Layer):
        def call(self, x):
            return x

        def get_config(self):
            return {}

    keras.Sequential([keras.Input((2,), name="start"), Nameless()]).save("m.keras")
    with pytest.raises(KerasFileError, match="Nameless") as caught:
        KerasFileEditor("m.keras").repair()
    assert "start" not in str(caught.value)


@pytest.mark.beyond_numpy
def test_diff_names_its_weights_and_only_counts_the_slots(capsys):
    model, x = stack("a"), np.ones((2, 4))
    model.compile("adam", "mse")
    for name in "first", "second":
        model.train_on_batch(x, model(x) + 1)
        model.save(f"{name}.keras")
    cli.run(["diff", "first.keras", "second.keras"])
    printed = capsys.readouterr().out
    assert "a/kernel" in printed and "optimizer/" not in printed and "the optimizer and" in printed


def test_an_edit_says_its_note_once_and_under_its_flag(capsys):
    model = stack("a", "b")
    model.compile("adam", "mse")
    model.save("m.keras")
    with warnings.catch_warnings(action="always"):
        assert cli.run(["edit", "m.keras", "--extract-outputs", "a", "-o", "new.keras"]) == 0
    printed = capsys.readouterr()
    assert printed.out.startswith("--extract-outputs: ") and "No loss" in printed.out
    assert printed.err == "Wrote new.keras.\n"


def test_a_lambda_is_named_as_the_cause_with_a_command(capsys):
    keras.Sequential([keras.Input((2,)), L.Lambda(lambda x: x * 2, name="twice")]).save("m.keras")
    assert cli.run(["check", "m.keras"]) == 1
    printed = capsys.readouterr().out
    assert "lambda x: x * 2" in printed
    assert "refuses the Lambda layer 'twice'. `repair` can fix this" in printed


def test_a_folded_layer_is_no_alarm(capsys):
    model = keras.Sequential([keras.Input((3,)), L.Dense(4), L.BatchNormalization(), L.Dense(2)])
    model.layers[1].gamma.assign(np.full(4, 3.0))
    model.save("m.keras")
    assert cli.run(["edit", "m.keras", "--fold-batch-norm", "-o", "folded.keras"]) == 0
    assert cli.run(["verify", "m.keras", "folded.keras"]) == 0
    assert "But the layer" not in capsys.readouterr().out


def test_allow_fits_the_weights_to_a_replaced_layer():
    stack("a").save("m.keras")
    words = ["edit", "m.keras", "--replace-layer", "a", "Dense(5)", "-o", "new.keras"]
    assert cli.run([*words, "--allow", "resize"]) == 0
    assert keras.saving.load_model("new.keras").output_shape == (None, 5)


def test_a_run_against_a_recording_is_reported_once(capsys):
    recording = OLD.replace(".h5", ".io.npz")
    arguments = ["--inputs", recording, "--expected", recording]
    assert cli.run(["repair", OLD, "-o", "new.keras", *arguments]) == 0
    printed = capsys.readouterr().out
    assert "It gives the recorded outputs" in printed and "other side" not in printed


@pytest.mark.beyond_numpy
def test_a_strict_comparison_says_how_to_pass_with_a_trained_file(capsys):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.save("model.keras")
    model.compile("adam", "mse")
    model.train_on_batch(np.ones((2, 2)), np.ones(2))
    model.save("trained.keras")
    assert cli.run(["compare", "trained.keras", "--model", "model.keras", "--strict"]) == 1
    assert "--strip-optimizer" in capsys.readouterr().out
    assert cli.run(["edit", "trained.keras", "--strip-optimizer", "-o", "release.keras"]) == 0
    assert cli.run(["compare", "release.keras", "--model", "model.keras", "--strict"]) == 0


def test_a_diff_lists_layers_in_the_model_s_order(capsys):
    for name in "first", "second":
        layers = L.Dense(2, name="early"), L.Conv1D(2, 1, name="late")
        keras.Sequential([keras.Input((3, 2)), *layers]).save(f"{name}.keras")
    assert cli.run(["diff", "first.keras", "second.keras"]) == 1
    printed = capsys.readouterr().out
    assert printed.index("early/kernel") < printed.index("late/kernel")


@pytest.mark.parametrize("level, expected", [("2", "ours\n"), ("0", "native\nours\n")])
def test_what_native_code_logs_is_hidden_unless_it_is_asked_for(level, expected):
    script = (
        "import os, sys; from keras_file_editor import cli; "
        "cli.run = lambda: os.write(2, b'native\\n') and print('ours', file=sys.stderr); cli.main()"
    )
    environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": level}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.stderr.decode() == expected


def test_the_advice_for_a_fresh_head_works(capsys):
    for classes in 3, 5:
        layers = L.Dense(4, name="body"), L.Dense(classes, name="head")
        keras.Sequential([keras.Input((4,)), *layers]).save(f"{classes}.keras")
    command = ["repair", "3.keras", "--model", "5.keras", "-o", "new.keras"]
    assert cli.run([*command, "--allow", "initialize"]) == 1
    assert cli.run([*command, *capsys.readouterr().err.split("instead, pass ")[1].split()]) == 0
    new, old, fresh = (keras.saving.load_model(f"{n}.keras").get_weights() for n in ("new", 3, 5))
    np.testing.assert_equal(new, [*old[:2], *fresh[2:]])

import json
from pathlib import Path

import keras
import numpy as np
import pytest
from models import assert_same_weights, mixed, opened, stack, with_slots

from keras_file_editor.cli import run


def cli(words):
    return run(words.split())


def test_summary_lists_weights_by_name_and_the_optimizer_apart(capsys):
    (model := with_slots(mixed())).save("m.keras")
    assert cli("summary m.keras") == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "1 recurrent_kernel (2, 8) float32 16 64 B" in text
    assert f"Model weights: {model.count_params()} parameters in 24 tensors" in text
    assert "Optimizer state:" in text
    cli("summary m.keras --json")
    assert json.loads(capsys.readouterr().out)["totals"]["model"]["tensors"] == len(model.weights)


def test_pattern_and_depth_cut_the_summary_down():
    editor, shallow, matched = opened(mixed()), [], []
    editor.summary(depth=1, print_fn=shallow.append)
    editor.summary("mix*", print_fn=matched.append)
    assert "reader" in "".join(shallow) and "cell" not in "".join(shallow)
    assert "query_dense" in "".join(matched) and "reader" not in "".join(matched)


def test_names_are_in_natural_order_and_cannot_steer_the_terminal(capsys):
    opened(stack("\x1b[2J[red]x", *"bcdefghijkl")).summary()
    text = capsys.readouterr().out
    assert text.index("dense_2/") < text.index("dense_10/")
    assert "\\x1b[2J[red]x" in text and "\x1b" not in text


def test_compare_exits_by_its_verdict(capsys):
    stack("a", "b").save("m.keras")
    stack("b", "a").save("other.keras")
    Path("my_net.py").write_text(
        "import models\ndef build(): print('noise'); return models.stack('a')"
    )
    assert cli("compare m.keras") == 0
    assert cli("compare m.keras --model other.keras") == 1
    capsys.readouterr()
    assert cli("compare m.keras --model my_net:build --json") == 1
    assert json.loads(capsys.readouterr().out)["errors"][0]["kind"] == "surplus_object"


def test_edit_applies_its_options_in_order():
    (old := stack("a", "b")).save("m.keras")
    np.save("bias.npy", np.arange(4))
    edits = "--rename a x --move b layers/dense --rename x dense_1 --set layers/dense/1 bias.npy"
    assert cli(f"edit m.keras {edits} --strip-optimizer -o out.keras") == 0
    loaded = keras.saving.load_model("out.keras")
    assert_same_weights(loaded.layers[2], old.layers[1])
    assert loaded.get_weights()[1].tolist() == [0, 1, 2, 3]


def test_convert_writes_a_folder():
    (model := stack("a")).save("m.keras")
    assert cli("convert m.keras -o out --folder") == 0
    assert cli("edit out --rename-layer a b -o out --max-shard-size 1") == 0
    assert_same_weights(keras.saving.load_model("out").get_layer("b"), model)


@pytest.mark.parametrize(
    "words",
    [
        "summary absent.keras",
        "compare m.keras --model absent:build",
        "convert m.keras -o out.txt",
        "edit m.keras --delete absent -o out.keras",
        "edit m.keras --set a/0 m.keras -o out.keras",
        "edit m.keras --resize a/0 big -o out.keras",
        "frobnicate",
    ],
)
def test_a_mistake_exits_with_2_and_a_message(words, capsys):
    stack("a").save("m.keras")
    assert cli(words) == 2
    printed = capsys.readouterr()
    assert not printed.out and "rror: " in printed.err

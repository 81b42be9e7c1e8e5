import json
import shutil
from pathlib import Path

import keras
import pytest
from models import assert_same_weights, opened, stack

from keras_file_editor.cli import run
from keras_file_editor.verbs import references


def test_compare_builds_the_model_once_and_reports_every_file(capsys, monkeypatch):
    stack("a").save("good.keras")
    stack("a", "b").save("other.keras")
    shutil.copy("good.keras", "model.keras")
    built, original = [], references.of_file
    monkeypatch.setattr(references, "of_file", lambda *a: built.append(a) or original(*a))
    words = "compare gone.keras other.keras good.keras --model model.keras --json".split()
    assert run(words) == 2
    gone, other, good = json.loads(capsys.readouterr().out)["files"]
    assert "No such file" in gone["error"]
    assert (other["exit_code"], other["cause"]) == (1, "layer 'b' was removed")
    assert (good["file"], good["ok"], len(built)) == ("good.keras", True, 1)


def test_apply_keeps_the_folders_of_files_with_one_name():
    for seed in range(2):
        Path(f"runs/{seed}/best").mkdir(parents=True)
        editor = opened(stack("a", seed=seed), f"runs/{seed}/best/m.keras")
    editor.rename_layer("a", "b")
    editor.history.save("plan.json")
    assert run(["apply", "plan.json", "runs/*/best/m.keras", "-o", "out"]) == 0
    for seed in range(2):
        model = keras.saving.load_model(f"out/{seed}/best/m.keras")
        assert_same_weights(model.get_layer("b"), stack("a", seed=seed))


@pytest.mark.parametrize(
    "words, code",
    [
        ("summary junk.keras", 2),
        ("summary m.keras --heatmaps sheet.txt", 2),
        ("summary m.keras --depth x", 2),
        ("diff m.keras gone.keras", 2),
        ("repair m.keras --model other.keras", 1),
        ("repair m.keras -o no/where.keras", 2),
    ],
)
def test_with_json_a_failure_is_json(words, code, capsys):
    Path("junk.keras").write_text("junk")
    stack("a").save("m.keras")
    stack("a", "b").save("other.keras")
    assert run([*words.split(), "--json"]) == code
    failure = json.loads(capsys.readouterr().out)
    assert failure["ok"] is False and failure["error"]


@pytest.mark.parametrize("command", ["repair {} -o out", "apply plan.json {}/m.keras -o out"])
def test_a_file_of_the_same_name_in_another_folder_is_another_source(command):
    for seed, folder in enumerate(["cats", "dogs"]):
        Path(folder).mkdir()
        stack("a", seed=seed).save(f"{folder}/other.keras")
        editor = opened(stack("a", seed=seed), f"{folder}/m.keras")
    editor.rename_layer("a", "b")
    editor.history.save("plan.json")
    assert run(command.format("cats").split()) == 0
    assert run(command.format("dogs").split()) == 1
    assert_same_weights(keras.saving.load_model("out/m.keras"), stack("a", seed=0))
    stack("a", seed=2).save("cats/m.keras")
    assert run(command.format("cats").split()) == 0
    assert_same_weights(keras.saving.load_model("out/m.keras"), stack("a", seed=2))

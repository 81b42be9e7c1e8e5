"""`repair` and `compare` on a tree of models."""

import csv
import json
import pickle
import shutil
import zlib
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from models import DATA, assert_predicts, assert_same_weights, opened, stack

from keras_file_editor import KerasFileEditor
from keras_file_editor.cli import run
from keras_file_editor.verbs import save as saving


def put(source, place):
    Path(place).parent.mkdir(parents=True, exist_ok=True)
    (shutil.copytree if (DATA / source).is_dir() else shutil.copy)(DATA / source, place)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def table(path="status.csv"):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return {row["file"]: row for row in csv.DictReader(file)}


@pytest.fixture
def old():
    put("k2.2_sequential.h5", "old/a/model.h5")
    put("tf2.8_rnn.tfjs", "old/web")
    put("tf2.3_cnn.json", "old/pair/cnn.json")
    put("tf2.3_cnn_weights.h5", "old/pair/cnn_weights.h5")
    stack("a").save("old/fine.keras")
    Path("old/history.json").write_text('{"loss": [1, 2]}')
    with h5py.File("old/train.h5", "w") as data:
        data["images"] = np.zeros((2, 2))
    shutil.make_archive("old/photos", "zip", DATA, "tf2.3_cnn.io.npz")


def test_each_model_is_repaired_once(old, capsys):
    assert run("repair old -o new/ --verify --table status.csv".split()) == 0
    written = ["a/model.keras", "fine.keras", "pair/cnn_weights.keras", "web.keras"]
    assert sorted(contents("new")) == written
    assert_predicts(keras.saving.load_model("new/a/model.keras"), "k2.2_sequential")
    assert_predicts(keras.saving.load_model("new/pair/cnn_weights.keras"), "tf2.3_cnn")
    assert_predicts(keras.saving.load_model("new/web.keras"), "tf2.8_rnn")
    printed = capsys.readouterr()
    assert "4 models: 1 fine, 3 repaired." in printed.out and "[4/4]" in printed.err
    # Nothing here has a graph or an original, so no run could have refuted a result.
    assert {row["verified"] for row in table().values()} == {"False"}


def test_compare_is_a_gate_and_writes_nothing(old):
    before = contents(".")
    assert run(["compare", "old"]) == 1
    assert contents(".") == before
    assert run("repair old -o new".split()) == run("compare new --strict".split()) == 0


def test_shards_count_once(capsys):
    Path("old").mkdir()
    opened(stack("a", "b")).save("old/m.weights.json", max_shard_size=8e-8)
    stack("a", "b").save("old/other.keras")
    assert run("compare old --model m.keras --json".split()) == 0
    found = [each["file"] for each in json.loads(capsys.readouterr().out)["files"]]
    assert found == ["old/m.weights.json", "old/other.keras"]


def test_bad_files_do_not_stop_the_rest(monkeypatch):
    for name in "huge", "z":
        put("k2.2_sequential.h5", f"old/{name}.h5")
    Path("old/cut.h5").write_bytes(Path("old/z.h5").read_bytes()[:3000])
    put("k2.15_quantization_aware.h5", "old/lossy.h5")
    repair = KerasFileEditor.repair

    def out_of_memory(editor, *arguments, **keywords):
        if "huge" in editor.filepath:
            raise MemoryError
        return repair(editor, *arguments, **keywords)

    monkeypatch.setattr(KerasFileEditor, "repair", out_of_memory)
    assert run("repair old -o new --table status.csv".split()) == 2
    statuses = [row["status"] for row in table().values()]
    assert statuses == ["unreadable", "refused", "refused", "repaired"]
    assert "--allow drop" in table()["old/lossy.h5"]["reason"]
    assert list(contents("new")) == ["z.keras"]


def test_an_interruption_keeps_what_is_done(monkeypatch):
    for name in "abc":
        put("k2.2_sequential.h5", f"old/{name}.h5")
    save = saving.save

    def interrupted(editor, target, **keywords):
        if target.name == "b.keras":
            raise KeyboardInterrupt
        save(editor, target, **keywords)

    monkeypatch.setattr(saving, "save", interrupted)
    assert run("repair old -o new --table status.csv".split()) == 130
    assert list(contents("new")) == ["a.keras"] and list(table()) == ["old/a.h5"]


@pytest.mark.parametrize("output", ["old", "old/sub", "."])
def test_no_source_is_written_over_and_a_second_run_adds_nothing(output):
    put("k2.2_sequential.h5", "old/m.h5")
    put("k2.13_nested.keras", "old/m.keras")
    put("k2.13_nested.keras", "old/old/m.keras")
    Path("old/sub").mkdir()
    stack("a").save("old/sub/m.keras")
    before = contents("old")
    assert run(["repair", "old", "-o", output]) == 0
    assert before.items() <= contents("old").items()
    if output == "old/sub":
        after = contents("old")
        assert run(["repair", "old", "-o", output]) == 0
        assert contents("old").keys() == after.keys() and before.items() <= contents("old").items()


def test_no_two_sources_share_an_output():
    Path("old").mkdir()
    names = ["m.01-0.93.keras", "m.02-0.88.keras", "M.02-0.88.h5"]
    for seed, name in enumerate(names):
        stack("a", seed=seed).save(f"old/{name}")
    assert run("repair old -o new".split()) == 0
    for seed, name in enumerate([*names[:2], "M.02-0.88_h5.keras"]):
        assert_same_weights(keras.saving.load_model(f"new/{name}"), stack("a", seed=seed))


def test_file_names_stay_text_in_the_table():
    for name in "=1+1.keras", "@x.keras":
        stack("a").save(name)
    assert run(["compare", ".", "--table", "status.csv"]) == 0
    assert list(table()) == ["'=1+1.keras", "'@x.keras"]


@pytest.mark.parametrize(
    "words", ["-o new --plan p.json", "--expected y.npy", "-o m.keras --table t.csv", "--table t"]
)
def test_flags_for_one_model_are_errors(old, words):
    before = contents(".")
    assert run(["repair", "old", *words.split()]) == 2
    assert contents(".") == before


def test_a_folder_with_one_model_is_mirrored_or_gives_the_named_file():
    put("k2.2_sequential.h5", "old/deep/m.h5")
    assert run("repair old -o new/".split()) == run("repair old -o m.keras".split()) == 0
    assert KerasFileEditor("m.keras").diff("new/deep/m.keras").identical


def test_a_file_beside_the_named_sources_is_not_written_over():
    for name in "m", "n":
        put("k2.2_sequential.h5", f"d/{name}.h5")
    stack("other").save("d/m.keras")
    before = contents("d")
    assert run("repair d/m.h5 d/n.h5 -o d/".split()) == 0
    assert before.items() < contents("d").items() and "m_h5.keras" in contents("d")


def test_nothing_that_may_be_a_model_is_passed_over_in_silence():
    Path("old").mkdir()
    opened(stack("a")).save("old/run", zipped=False)
    put("k2.2_sequential.h5", "old/run/checkpoints/best.h5")
    Path("old/lfs.pkl").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("old/packed.joblib").write_bytes(zlib.compress(pickle.dumps(stack("a")), 3))
    Path("old/data.joblib").write_bytes(zlib.compress(pickle.dumps([1, 2]), 3))
    assert run("compare old --table status.csv".split()) == 2
    found = ["old/lfs.pkl", "old/packed.joblib", "old/run", "old/run/checkpoints/best.h5"]
    assert list(table()) == found


def test_a_second_run_renews_its_own_results_and_no_other_file():
    put("k2.2_sequential.h5", "old/a.h5")
    put("k2.2_sequential.h5", "old/b.h5")
    assert run("repair old -o new".split()) == 0
    put("k2.15_attention.h5", "old/a.h5")
    put("k3.16_cnn.keras", "new/b.keras")
    Path("new/b.keras").chmod(0o444)
    assert run("repair old -o new".split()) == 1
    assert_predicts(keras.saving.load_model("new/a.keras"), "k2.15_attention")
    assert_predicts(keras.saving.load_model("new/b.keras"), "k3.16_cnn")
    assert run("repair old -o new --overwrite".split()) == 0
    assert_predicts(keras.saving.load_model("new/b.keras"), "k2.2_sequential")
    assert sorted(contents("new")) == ["a.keras", "b.keras"]


def test_apply_replaces_no_unrelated_model():
    put("k2.2_sequential.h5", "old/a.h5")
    put("k3.16_cnn.keras", "new/a.keras")
    KerasFileEditor("old/a.h5").repair().save("plan.json")
    assert run("apply plan.json old/a.h5 -o new/".split()) == 1
    assert_predicts(keras.saving.load_model("new/a.keras"), "k3.16_cnn")


def test_what_is_passed_over_is_named_and_linked_folders_are_searched(capsys):
    put("k2.2_sequential.h5", "old/a.H5")
    put("k2.2_sequential.h5", "old/.hidden/b.h5")
    put("k2.2_sequential.h5", "elsewhere/c.h5")
    Path("old/linked").symlink_to(Path("elsewhere").absolute())
    assert run("repair old -o new".split()) == 0
    assert sorted(contents("new")) == ["a.keras", "linked/c.keras"]
    assert ".hidden" in capsys.readouterr().out

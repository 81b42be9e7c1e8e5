"""Ordinary use loses no file and no edit."""

import copy
import json
import os
import pickle
import shutil
import stat
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from models import DATA, assert_same_weights, opened, stack, write_weights

from keras_file_editor import KerasFileEditor, KerasFileError, KerasFileWarning
from keras_file_editor.cli import run
from keras_file_editor.model.checkpoint import Node
from keras_file_editor.tensors.tensor import BLOCK_BYTES, ComputedTensor

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files and processes")
LATIN_1 = os.fsdecode(b"caf\xe9")
TARGETS = {
    "t.keras": {},
    "t.weights.h5": {},
    "t.weights.json": {"max_shard_size": 8e-8},
    "t": {"zipped": False},
}


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def python(script, *arguments, **options):
    options = options or {"capture_output": True, "text": True}
    return subprocess.run([sys.executable, "-c", script, *arguments], **options)


@pytest.mark.parametrize(
    "target",
    [
        *("m.keras", "t.weights.json", "t_00000.weights.h5", "t/config.json", "old/ckpt.index"),
        *("renamed.npz", "renamed.svg", "link.svg"),
    ],
)
def test_no_other_output_replaces_a_checkpoint(target):
    editor = opened(stack("a"))
    for name, options in TARGETS.items():
        editor.save(name, **options)
    shutil.copytree(DATA / "k2.15_frozen.tfckpt", "old")
    shutil.copy("m.keras", "renamed.npz")
    shutil.copy("t.weights.h5", "renamed.svg")
    os.symlink("m.keras", "link.svg")
    before = everything()
    for words in ("report", "graph", "plot", "export"):
        assert run([words, "m.keras", "-o", target]) == 2
    with pytest.raises(KerasFileError, match="is a saved model"):
        editor.history.save(target)
    assert everything() == before


def test_an_output_replaces_an_earlier_one():
    editor = opened(stack("a"))
    editor.export("x.npz")
    editor.history.save("plan.json")
    editor.delete_weight("a", "bias")
    editor.export("x.npz")
    editor.history.save("plan.json")
    assert len(np.load("x.npz")) == len(json.loads(Path("plan.json").read_text())["edits"]) == 1


@posix
@pytest.mark.parametrize("name", [*TARGETS, "t.html"])
def test_a_pipe_is_not_replaced(name):
    editor = opened(stack("a"))
    os.mkfifo(name)
    with pytest.raises(KerasFileError):
        editor.save(name, **TARGETS[name]) if name in TARGETS else editor.to_html(name)
    assert Path(name).is_fifo()


@pytest.mark.parametrize("name", TARGETS)
def test_a_read_only_target_is_refused(name):
    editor = opened(stack("a"))
    editor.save(name, **TARGETS[name])
    Path("t/model.weights.h5" if name == "t" else name).chmod(0o444)
    with pytest.raises(KerasFileError, match="read-only"):
        editor.save(name, **TARGETS[name])


def test_a_second_file_has_a_life_of_its_own():
    editor, other = opened(stack("a")), stack("b", seed=1)
    other.save("other.keras")
    Path("junk.keras").write_text("junk")
    for use in editor.diff, editor.compare, lambda p: editor.copy_object("b", "c", source=p):
        with pytest.raises(KerasFileError):
            use("junk.keras")
        use("other.keras")
    stack("z", seed=2).save("other.keras")
    editor.move_object("c", "layers/dense_1")
    os.remove("other.keras")
    with pytest.warns(match="keeps a config"):
        editor.save("out.keras")
    (loaded := stack("a", "b", seed=3)).load_weights("out.keras")
    assert_same_weights(loaded.get_layer("b"), other)


def test_a_large_copied_object_outlives_its_file():
    values = {f"a/{i}": np.arange(400_000, dtype="float32") + i for i in range(2)}
    editor = KerasFileEditor(write_weights("m.weights.h5", {"b/0": 1}))
    editor.copy_object("a", "a", source=write_weights("other.weights.h5", values))
    os.truncate("other.weights.h5", 0)
    np.testing.assert_array_equal(editor.weights["a/1"], values["a/1"])


@pytest.mark.skipif(sys.platform != "linux", reason="counts the entries of /proc")
def test_a_diff_keeps_no_descriptor_and_still_plots():
    editor = opened(stack("a"))
    stack("a", seed=1).save("other.keras")
    before = len(os.listdir("/proc/self/fd"))
    found = [editor.diff("other.keras") for _ in range(5)]
    assert len(os.listdir("/proc/self/fd")) <= before
    assert found[0].plot("a").axes


@posix
def test_many_shards_need_few_descriptors():
    editor = KerasFileEditor(write_weights("m.h5", {f"a/{i}": np.full(2, i) for i in range(200)}))
    for name in "ab":
        editor.save(f"{name}.weights.json", max_shard_size=1e-9)
    script = """if True:
        import resource
        from keras_file_editor import KerasFileEditor
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        editor = KerasFileEditor("a.weights.json")
        assert editor.diff("b.weights.json").identical
        editor.save("a.weights.json")
        print([int(tensor[0]) for tensor in editor.weights.values()] == [*range(200)])
    """
    assert python(script).stdout.endswith("True\n")


def test_a_folder_keeps_what_others_changed_added_and_removed():
    stack("a").save("f", zipped=False)
    Path("f/assets/layers/dense").mkdir(parents=True)
    for name in "README.md", "gone.txt", "assets/layers/dense/vocabulary.txt":
        Path("f", name).write_text("old")
    editor = KerasFileEditor("f")
    os.remove("f/gone.txt")
    new = ["README.md", "added.txt", "assets/added.txt", ".DS_Store", "assets/Thumbs.db"]
    for name in new:
        Path("f", name).write_text("new")
    for key in "dense_1", "dense_2":
        editor.rename_object("a", key)
        with pytest.warns(match="keeps a config"):
            editor.save("f", zipped=False)
    assert [Path("f", name).read_text() for name in new] == ["new"] * 5
    assert not Path("f/gone.txt").exists()
    assert [*Path("f").rglob("vocabulary.txt")] == [Path("f/assets/layers/dense_2/vocabulary.txt")]


@pytest.mark.parametrize("name", ["metadata.json", "assets/words.txt"])
def test_a_folder_whose_model_changed_is_refused(name):
    stack("a").save("f", zipped=False)
    Path("f/assets").mkdir(exist_ok=True)
    Path("f/assets/words.txt").write_text("old")
    editor = KerasFileEditor("f")
    Path("f", name).write_text("{}")
    with pytest.raises(KerasFileError, match="changed on disk"):
        editor.save("f", zipped=False)
    assert Path("f", name).read_text() == "{}"


def test_desktop_files_do_not_make_a_folder_someone_elses():
    Path("out").mkdir()
    Path("out/.DS_Store").write_text("icons")
    opened(stack("a")).save("out", zipped=False)
    assert Path("out/.DS_Store").read_text() == "icons"


@posix
@pytest.mark.parametrize("name", TARGETS)
def test_private_files_stay_private(name):
    os.mkdir("out")
    opened(stack("a", "b")).save(f"out/{name}", **TARGETS[name])
    for path in Path("out").rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    KerasFileEditor(f"out/{name}").save(f"out/{name}", **TARGETS[name])
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in Path("out").rglob("*")} == {0}


@posix
def test_a_linked_index_stays_a_link():
    os.mkdir("run")
    opened(stack("a")).save("run/m.weights.json")
    for name in os.listdir("run"):
        os.symlink(f"run/{name}", name)
    os.symlink("run/m.weights.json", "latest.weights.json")
    for seed, link in enumerate(["m.weights.json", "latest.weights.json"], 1):
        (editor := opened(stack("a", seed=seed))).save(link)
        assert Path(link).is_symlink()
        assert editor.diff(link).identical and editor.diff("run/m.weights.json").identical


@pytest.mark.parametrize("call", ["mkdir", "fsync", "unlink"])
@pytest.mark.parametrize("name", TARGETS)
def test_ctrl_c_leaves_no_temporary_files(name, call, monkeypatch):
    editor, real = opened(stack("a", "b")), getattr(os, call)
    editor.save(name, **TARGETS[name])

    def interrupted(*arguments, **options):
        nonlocal left
        real(*arguments, **options)
        if (left := left - 1) == 0:
            raise KeyboardInterrupt

    for count in range(1, 7):
        left = count
        with monkeypatch.context() as patch:
            patch.setattr(os, call, interrupted)
            try:
                editor.save(name, **TARGETS[name])
            except KeyboardInterrupt:
                assert left <= 0
        assert not [*Path().glob(".*")]
        assert editor.diff(name).identical


@posix
def test_saving_the_working_folder_keeps_it(monkeypatch):
    stack("a").save("f", zipped=False)
    monkeypatch.chdir("f")
    assert run(["edit", ".", "--rename-layer", "a", "b", "-o", "."]) == 0
    assert os.listdir("..") == ["f"]
    assert keras.saving.load_model(os.getcwd()).layers[1].name == "b"
    assert '"b"' in Path("config.json").read_text()


RACE = """
import numpy as np, sys
from keras_file_editor import KerasFileEditor
editor = KerasFileEditor("m.weights.h5")
editor.add_object("a", {i: np.full(9, int(sys.argv[1])) for i in range(6)})
for _ in sys.stdin:
    editor.save("set.weights.json", max_shard_size=1e-9)
    print(flush=True)
"""


@posix
def test_two_writers_never_mix_a_shard_set():
    write_weights("m.weights.h5", {"b/0": 1})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with (
        subprocess.Popen([sys.executable, "-c", RACE, "1"], **pipes) as first,
        subprocess.Popen([sys.executable, "-c", RACE, "2"], **pipes) as second,
    ):
        for _ in range(40):
            assert first.stdin.write(b"\n") and second.stdin.write(b"\n")
            assert first.stdout.readline() and second.stdout.readline()
            with KerasFileEditor("set.weights.json") as editor:
                assert len({int(editor.weights[f"a/{i}"][0]) for i in range(6)}) == 1
    assert len([*Path().glob("set_*")]) == 8  # Seven shards and Keras's empty first one.


def test_a_zipped_run_folder_keeps_both_configs():
    (model := stack("a")).save("f", zipped=False)
    with zipfile.ZipFile("run.zip", "w") as archive:
        for path in Path("f").glob("*.*"):
            archive.write(path, f"model/{path.name}")
        archive.writestr("config.json", '{"rate": 0.1}')
    KerasFileEditor("run.zip").save("out.keras")
    assert_same_weights(keras.saving.load_model("out.keras"), model)
    assert zipfile.ZipFile("out.keras").read("outside/config.json") == b'{"rate": 0.1}'


def test_a_tar_is_not_replaced_by_the_file_inside():
    Path("labels.txt").write_text("cat")
    with tarfile.open("download.weights.h5", "w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(write_weights("m.weights.h5", {"a/0": 1}))
        archive.add("labels.txt")
    editor = KerasFileEditor("download.weights.h5")
    with pytest.raises(KerasFileError, match="its other files would be lost"):
        editor.save("download.weights.h5")
    with tarfile.open("download.weights.h5") as archive:
        assert archive.getnames() == ["m.weights.h5", "labels.txt"]
    editor.save("other.weights.h5")
    assert KerasFileEditor("other.weights.h5").diff("m.weights.h5").identical


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid these names")
@pytest.mark.parametrize("stem", ["run-12:30:00", "c:x", "a\\b", LATIN_1])
def test_whatever_is_written_is_read(stem):
    editor = opened(stack("a", "b"))
    for name, options in TARGETS.items():
        editor.save(stem + name[1:], **options)
        assert editor.diff(stem + name[1:]).identical


def test_what_lies_beside_a_model_is_not_packed_with_it():
    stack("a").save("f", zipped=False)
    Path("f/.env").write_text("TOKEN=secret")
    with pytest.warns(KerasFileWarning, match=".env"):
        KerasFileEditor("f").save("m.keras")
    assert b"secret" not in Path("m.keras").read_bytes()
    assert keras.saving.load_model("m.keras").get_layer("a")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid this name")
def test_a_tensorflow_checkpoint_under_a_latin_1_name_is_not_called_damaged():
    pytest.importorskip("tensorflow")
    shutil.copytree(DATA / "k2.15_frozen.tfckpt", LATIN_1)
    with pytest.raises(KerasFileError, match="not UTF-8"):
        KerasFileEditor(LATIN_1)


def test_what_could_not_be_read_again_is_not_written():
    editor = opened(stack("a"), "m.weights.h5")
    editor.move_object("a", "a/" * 120 + "a")
    with pytest.raises(KerasFileError, match="over the limit"):
        editor.save("m.weights.h5")


def test_a_config_may_hold_an_embedding_matrix():
    stack("a").save("f", zipped=False)
    row = ", ".join(["0.12345678901234567"] * 300)
    Path("f/config.json").write_text(f'{{"value": [{", ".join([f"[{row}]"] * 12_000)}]}}')
    assert Path("f/config.json").stat().st_size > 70 << 20
    assert KerasFileEditor("f").weights


def test_without_a_backend_repair_names_the_extra_once():
    script = """if True:
        import os, sys
        os.environ.pop("KERAS_BACKEND")
        os.environ["KERAS_HOME"] = "."
        sys.modules.update(jax=None, tensorflow=None, torch=None)
        from keras_file_editor.cli import main
        main()
    """
    done = python(script, "repair", DATA / "k2.15_adam.h5")
    assert done.returncode == 2 and "damaged" not in done.stderr
    assert done.stderr.count("pip install") == 1


@posix
@pytest.mark.parametrize("words", ["diff m.keras m.keras", "summary m.keras", "--help"])
def test_a_closed_pipe_is_no_mismatch(words):
    stack("a").save("m.keras")
    reader, writer = os.pipe()
    os.close(reader)
    script = "from keras_file_editor.cli import main; main()"
    done = python(script, *words.split(), stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_an_editor_says_why_it_cannot_be_copied(duplicate):
    with pytest.raises(KerasFileError, match="Open the file again"):
        duplicate(opened(stack("a")))


def test_tensors_can_be_deep_copied():
    with opened(model := stack("a")) as editor:
        held = copy.deepcopy(editor.weights_dict)
    np.testing.assert_array_equal(held["layers"]["dense"]["0"], model.get_weights()[0])


def test_an_edit_does_not_walk_the_tree(monkeypatch):
    tensors = {f"layers/dense_{i}/0": np.full(2, i, "float32") for i in range(200)}
    editor, walks, walk = KerasFileEditor(write_weights("m.weights.h5", tensors)), [], Node.walk
    monkeypatch.setattr(Node, "walk", lambda *given: walks.append(1) or walk(*given))
    for path in tensors:
        editor.replace_weight(path.split("/")[1], "0", editor.weights[path] * 2)
    assert len(walks) == 1
    assert [tensor[0] for tensor in editor.weights.values()] == [*range(0, 400, 2)]
    editor.undo()
    assert editor.weights["layers/dense_199/0"][0] == 199


def test_a_diff_computes_each_tensor_once():
    editor, calls = opened(stack("a")), []

    def computed():
        size = BLOCK_BYTES * 5
        return ComputedTensor((size,), np.dtype("f"), lambda: calls.append(1) or np.ones(size, "f"))

    other = KerasFileEditor("m.keras")
    editor.add_object("large", {"0": computed()})
    other.add_object("large", {"0": computed()})
    assert editor.diff(other).identical and len(calls) == 2


@pytest.mark.parametrize("chunks", [(600, 1000), (600, 7), (250, 1000), (1, 10)])
def test_each_compressed_chunk_is_decoded_once(chunks, monkeypatch):
    values = np.arange(600_000, dtype="float32").reshape(600, 1000)
    with h5py.File("m.weights.h5", "w") as file:
        file.create_dataset("a/vars/0", data=values, chunks=chunks, compression="gzip")
    editor, rows, read = KerasFileEditor("m.weights.h5"), [], h5py.Dataset.__getitem__
    with monkeypatch.context() as patch:
        patch.setattr(
            h5py.Dataset, "__getitem__", lambda d, key: rows.extend(range(600)[key]) or read(d, key)
        )
        editor.save("out.weights.h5")
    assert rows == [*range(600)]
    np.testing.assert_array_equal(KerasFileEditor("out.weights.h5").weights["a/0"], values)
    np.testing.assert_array_equal(editor.weights["a/0"][249:503, 3], values[249:503, 3])


def sharded(name, value):
    tensors = {f"layers/dense/{number}": np.full(100, value, "float32") for number in range(3)}
    KerasFileEditor(write_weights("source.weights.h5", tensors)).save(name, max_shard_size=3e-7)


def test_a_copy_of_an_index_keeps_its_shards():
    sharded("m.weights.json", 1)
    shutil.copy("m.weights.json", "best.weights.json")
    sharded("m.weights.json", 2)
    for name, value in ("best.weights.json", 1), ("m.weights.json", 2):
        assert {float(tensor[0]) for tensor in KerasFileEditor(name).weights.values()} == {value}


def test_a_save_onto_a_shard_is_refused():
    sharded("m.weights.json", 1)
    with pytest.raises(KerasFileError, match=r"one of the shards that m.weights.json lists"):
        KerasFileEditor("m.weights.json").save("m_00001.weights.h5")
    assert len(KerasFileEditor("m.weights.json").weights) == 3


def test_a_file_that_the_user_put_among_a_folders_assets_is_not_replaced():
    editor = opened(stack("a"))
    editor.save("folder", zipped=False)
    Path("folder/assets").mkdir(exist_ok=True)
    Path("folder/assets/labels.txt").write_text("cat")
    with pytest.raises(KerasFileError, match=r"unrelated files, such as 'assets/labels\.txt'"):
        editor.save("folder", zipped=False)
    assert Path("folder/assets/labels.txt").read_text() == "cat"


def test_a_file_for_keras_2_names_the_users_files_that_it_lacks():
    stack("a").save("m.keras")
    with zipfile.ZipFile("m.keras", "a") as archive:
        archive.writestr("labels.txt", "cat")
    with pytest.warns(KerasFileWarning, match=r"beside its model: 'labels\.txt'"):
        KerasFileEditor("m.keras").save("old.h5", keras_version="2.15")

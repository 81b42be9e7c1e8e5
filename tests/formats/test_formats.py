import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import keras
import ml_dtypes
import numpy as np
import pytest
from models import assert_same_weights, contents, mixed, opened, stack, with_slots, write_weights

from keras_file_editor import KerasFileEditor, KerasFileError, KerasFileWarning

TARGETS = {
    "a.keras": {},
    "a.weights.h5": {},
    "a.weights.json": {"max_shard_size": 2e-7},
    "folder": {"zipped": False},
}


@pytest.fixture(scope="module")
def model():
    return with_slots(mixed())


@pytest.mark.parametrize("name", TARGETS)
def test_every_format_converts_to_keras_and_back(model, name):
    opened(model).save(name, **TARGETS[name])
    KerasFileEditor(name).save("back.keras", reference_model=model)
    before, after = contents("m.keras"), contents("back.keras")
    assert {k for k in before | after if before.get(k) != after.get(k)} <= {
        "metadata.json",
        "config.json",
    }
    assert_same_weights(keras.saving.load_model("back.keras"), model)


@pytest.mark.parametrize("name", TARGETS)
def test_keras_reads_what_we_write_twice_over(model, name):
    if name.endswith(".json") and not hasattr(keras.src.saving.saving_lib, "ShardedH5IOStore"):
        pytest.skip("This Keras has no sharding.")
    opened(mixed(seed=5), "other.keras").save(name, **TARGETS[name])
    opened(model).save(name, **TARGETS[name])
    if name == "folder":
        loaded = keras.saving.load_model(name)
    else:
        (loaded := mixed(seed=1)).load_weights(name)
    assert_same_weights(loaded, model)


def test_replacing_shards_leaves_only_the_new_set(model):
    editor = opened(model)
    for _ in range(3):
        editor.save("s.weights.json", max_shard_size=4e-7)
    listed = json.loads(Path("s.weights.json").read_text())["weight_map"].values()
    expected = {name for names in listed for name in names} | {"s_00000.weights.h5"}
    assert {path.name for path in Path().glob("s_*")} == expected


def test_odd_tensors_and_attributes_survive():
    with h5py.File("odd.weights.h5", "w") as file:
        file.attrs["note"] = np.bytes_(b"fixed")
        group = file.create_group("odd/vars")
        group.attrs.update(
            name="näme", numbers=np.arange(3, dtype="int16"), nothing=h5py.Empty("f")
        )
        group["scalar"], group["empty"], group["flags"] = 1.5, np.zeros((0, 3)), [True, False]
        group["text"], group["big"] = ["a", "é"], np.arange(4, dtype=">i4")
        group["half"] = np.ones(2, ml_dtypes.bfloat16)
        group["half"].attrs["dtype"] = "bfloat16"
        group["inner/part"] = np.bytes_(b"abc")
        group.create_dataset("packed", data=np.eye(9), compression="gzip")
        file["odd/unknown"] = [1, 2]
        file.create_group("hollow")
    editor = KerasFileEditor("odd.weights.h5")
    assert editor.weights["odd/half"].dtype == ml_dtypes.bfloat16
    editor.save("out.weights.h5")
    assert contents("out.weights.h5") == contents("odd.weights.h5")


def test_float8_keeps_its_type():
    editor = KerasFileEditor(write_weights("m.weights.h5", {"a/0": 1}))
    editor.add_object("small", {"0": np.array([1.5, 2], ml_dtypes.float8_e4m3fn)})
    editor.save("m.weights.h5")
    assert np.asarray(KerasFileEditor("m.weights.h5").weights["small/0"]).tolist() == [1.5, 2]


def test_assets_follow_their_object_and_other_members_stay():
    stack("a", "b").save("m.keras")
    with zipfile.ZipFile("m.keras", "a") as archive:
        archive.writestr("assets/layers/dense/vocabulary.txt", "cat")
        archive.writestr("notes/README", "hello")
    editor = KerasFileEditor("m.keras")
    for old, new in ("dense", "spare"), ("dense_1", "dense"), ("spare", "dense_1"):
        editor.rename_object(f"layers/{old}", new)
    editor.save("out", zipped=False)
    assert Path("out/assets/layers/dense_1/vocabulary.txt").read_text() == "cat"
    assert Path("out/notes/README").read_text() == "hello"
    with pytest.warns(KerasFileWarning, match="vocabulary.txt"):
        editor.save("out.weights.h5")


def test_a_folder_with_unrelated_files_is_refused_and_its_own_is_not():
    editor = opened(stack("a"))
    editor.save("out", zipped=False)
    Path("out/thesis.tex").write_text("mine")
    Path("out/.git").mkdir()
    Path("out/.git/HEAD").write_text("main")
    with pytest.raises(KerasFileError, match=r"thesis\.tex"):
        editor.save("out", zipped=False)
    inside = KerasFileEditor("out")
    inside.save("out", zipped=False)
    inside.save("out", zipped=False)
    assert Path("out/thesis.tex").read_text() + Path("out/.git/HEAD").read_text() == "minemain"
    assert sorted(os.listdir()) == ["m.keras", "out"]


def test_opening_editing_and_saving_import_no_heavy_library():
    stack("a", "b").save("m.keras")
    script = """if True:
        import sys
        from keras_file_editor import KerasFileEditor
        editor = KerasFileEditor("m.keras")
        editor.rename_layer("a", "c")
        editor.save("out.keras")
        editor.summary(print_fn=len)
        heavy = "keras jax tensorflow matplotlib coremltools ai_edge_litert anywidget"
        print(set(heavy.split()) & set(sys.modules))
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"PK", "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (b"\x80\x04pickle", "pickle"),
        (b'\x10\0\0\0\0\0\0\0{"a":{"dtype"', "truncated inside its header"),
        (b"plain words", "not a format we read"),
        (b'{"weight_map": {"/vars": "gone.h5"}}', "'gone.h5' is missing"),
        (b'{"weight_map": {"/vars": "../up.h5"}}', "outside"),
    ],
)
def test_bad_input_names_the_file_and_the_cause(data, cause):
    Path("bad.keras").write_bytes(data)
    with pytest.raises(KerasFileError, match=f"bad.keras: .*{cause}"):
        KerasFileEditor("bad.keras")


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
def test_a_truncated_file_says_so(name):
    opened(stack("a"), name).close()
    os.truncate(name, os.path.getsize(name) // 2)
    with pytest.raises(KerasFileError, match="truncated"):
        KerasFileEditor(name)


def test_a_missing_file_is_not_found():
    with pytest.raises(FileNotFoundError):
        KerasFileEditor("absent.keras")


@pytest.mark.parametrize(
    "kind", ["soft link", "external link", "virtual", "external storage", "second link"]
)
def test_hdf5_that_points_elsewhere_is_refused(kind):
    write_weights("other.h5", {"a/0": np.ones(2)})
    with h5py.File(write_weights("m.weights.h5", {"a/0": np.ones(2)}), "a") as file:
        if kind == "virtual":
            layout = h5py.VirtualLayout((2,), "f8")
            layout[:] = h5py.VirtualSource("other.h5", "a/vars/0", (2,))
            file.create_virtual_dataset("b/vars/0", layout)
        elif kind == "external storage":
            file.create_dataset("b/vars/0", (2,), "u1", external=[("other.h5", 0, 2)])
        else:
            links = {
                "soft link": h5py.SoftLink("/a"),
                "external link": h5py.ExternalLink("other.h5", "a"),
            }
            file["a/b"] = links.get(kind, file["a"])
    with pytest.raises(KerasFileError, match=kind):
        KerasFileEditor("m.weights.h5")


@pytest.mark.parametrize(
    "member", ["../up", "/root", "assets/../../up", "C:\\up", "assets\\..\\..\\up"]
)
def test_a_member_outside_the_archive_is_refused(member):
    stack("a").save("m.keras")
    with zipfile.ZipFile("m.keras", "a") as archive:
        archive.writestr(member, "x")
    with pytest.raises(KerasFileError, match="outside the archive"):
        KerasFileEditor("m.keras")


def test_a_repacked_archive_opens_and_saves_as_keras_wants_it():
    (model := stack("a")).save("m.keras")
    with (
        zipfile.ZipFile("m.keras") as source,
        zipfile.ZipFile("m.zip", "w", zipfile.ZIP_DEFLATED) as out,
    ):
        for name in source.namelist():
            out.writestr(f"m/{name}", source.read(name))
    editor = KerasFileEditor("m.zip")
    assert editor.compare(model).ok
    assert {finding.kind for finding in editor.compare().errors} == {"packaging"}
    editor.save("out.keras")
    assert_same_weights(keras.saving.load_model("out.keras"), model)


def test_an_error_carries_its_file_and_path():
    with pytest.raises(KerasFileError) as error:
        opened(stack("a")).delete_weight("a", "gamma")
    assert (error.value.file, error.value.path) == ("m.keras", "layers/dense")
    assert str(error.value) == f"m.keras: {error.value.reason}"

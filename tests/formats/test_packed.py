"""Models inside archives, folders and pickles, and files that came only in part."""

import bz2
import gc
import gzip
import io
import json
import lzma
import pickle
import shutil
import tarfile
import tempfile
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from models import DATA, assert_predicts, opened, stack

from keras_file_editor import KerasFileEditor, KerasFileError, KerasFileWarning
from keras_file_editor.base import limits

SAVED_MODEL = DATA / "tf2.8_trained.savedmodel"


def assert_repairs(path, name, model=None):
    with KerasFileEditor(path) as editor:
        editor.repair(model)
        editor.save("out.keras")
    assert_predicts(keras.saving.load_model("out.keras"), name)


@pytest.fixture
def scratch(monkeypatch):
    folder = Path("scratch").absolute()
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.mark.parametrize("kind", ["zip", "gztar", "tar", "xztar"])
@pytest.mark.beyond_numpy
def test_an_archive_opens_as_the_model_in_it(kind, scratch):
    shutil.copytree(DATA / "tf2.8_rnn.tfjs", "download/web")
    Path("download/labels.txt").write_text("0 cat")
    assert_repairs(shutil.make_archive("export", kind, "download"), "tf2.8_rnn")
    assert not any(scratch.iterdir())


def test_a_packed_saved_model_stays_readable_for_as_long_as_its_tensors(scratch):
    pytest.importorskip("tensorflow")
    shutil.copytree(SAVED_MODEL, "download/model")
    archive = shutil.make_archive("export", "gztar", "download")
    assert_repairs(archive, "tf2.8_trained")
    path, tensor = next(iter(KerasFileEditor(archive).weights.items()))
    gc.collect()
    np.testing.assert_array_equal(tensor, KerasFileEditor(SAVED_MODEL).weights[path])
    del tensor
    gc.collect()
    assert not any(scratch.glob("keras-file-editor*"))


def test_an_archive_of_weights_and_their_architecture():
    with zipfile.ZipFile("both.zip", "w") as archive:
        archive.write(DATA / "tf2.3_cnn.json", "model.json")
        archive.write(DATA / "tf2.3_cnn_weights.h5", "model.h5")
    assert_repairs("both.zip", "tf2.3_cnn")


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_a_compressed_file(module):
    Path("m.h5.z").write_bytes(module.compress((DATA / "k2.2_sequential.h5").read_bytes()))
    assert_repairs("m.h5.z", "k2.2_sequential")
    Path("cut").write_bytes(Path("m.h5.z").read_bytes()[:-9])
    with pytest.raises(KerasFileError, match="truncated"):
        KerasFileEditor("cut")


@pytest.mark.parametrize(
    "name, kind",
    [
        ("../m.h5", tarfile.REGTYPE),
        ("/m.h5", tarfile.REGTYPE),
        ("m.h5", tarfile.SYMTYPE),
        ("m.h5", tarfile.LNKTYPE),
        ("m.h5", tarfile.CHRTYPE),
    ],
)
def test_links_devices_and_ways_out_are_refused(name, kind, scratch):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, "elsewhere"
    with tarfile.open("bad.tar.gz", "w:gz") as archive:
        archive.addfile(member, io.BytesIO())
    with pytest.raises(KerasFileError, match="is refused"):
        KerasFileEditor("bad.tar.gz")
    assert not any(scratch.iterdir())


def test_expansion_is_counted_as_it_comes(monkeypatch):
    monkeypatch.setattr(limits, "EXPANSION_FLOOR", 1 << 20)
    Path("bomb.gz").write_bytes(gzip.compress(bytes(8 << 20)))
    with pytest.raises(KerasFileError, match="over the limit"):
        KerasFileEditor("bomb.gz")
    nested = b"x"
    for _ in range(limits.ARCHIVE_DEPTH + 1):
        nested = gzip.compress(nested)
    Path("nested.gz").write_bytes(nested)
    with pytest.raises(KerasFileError, match="nesting"):
        KerasFileEditor("nested.gz")


@pytest.mark.parametrize("place", ["mlflow/data/model", "run[1]/model", "any*/1"])
def test_the_one_model_in_a_folder(place):
    pytest.importorskip("tensorflow")
    shutil.copytree(SAVED_MODEL, place)
    assert_repairs(place.partition("/")[0], "tf2.8_trained")


def test_the_latest_version_is_taken_and_other_choices_are_left_to_the_user():
    for version in 2, 10:
        Path("serving").mkdir(exist_ok=True)
        opened(stack("a", seed=version)).save(f"serving/{version}", zipped=False)
    with pytest.warns(KerasFileWarning, match="The latest, 10,"):
        assert KerasFileEditor("serving").diff("serving/10").identical
    Path("serving/2").rename("serving/best")
    with pytest.raises(KerasFileError, match="several models"):
        KerasFileEditor("serving")


def test_an_architecture_that_was_dumped_twice():
    Path("model.json").write_text(json.dumps((DATA / "tf2.3_cnn.json").read_text()))
    assert_repairs(DATA / "tf2.3_cnn_weights.h5", "tf2.3_cnn", "model.json")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickles_of_each_protocol(protocol):
    model = stack("a")
    model.save("m.keras")
    Path("m.pkl").write_bytes(pickle.dumps(model, protocol))
    assert KerasFileEditor("m.pkl").diff("m.keras").identical
    Path("two.pkl").write_bytes(Path("m.pkl").read_bytes() * 2)
    with pytest.raises(KerasFileError, match="2 models"):
        KerasFileEditor("two.pkl")


def test_joblib_with_arrays_around_the_model():
    joblib = pytest.importorskip("joblib")
    model = stack("a")
    model.save("m.keras")
    joblib.dump({"mean": np.arange(300.0), "model": model, "classes": np.arange(3)}, "m.joblib")
    with pytest.warns(KerasFileWarning, match="Only the model is read"):
        assert KerasFileEditor("m.joblib").diff("m.keras").identical


def test_joblib_of_a_model_from_before_keras_2_13():
    """That Keras hands the pickler an array, whose bytes are a tar of a SavedModel."""
    joblib, _ = pytest.importorskip("joblib"), pytest.importorskip("tensorflow")
    tar = Path(shutil.make_archive("m", "tar", SAVED_MODEL)).read_bytes()
    joblib.dump([np.frombuffer(tar, "uint8"), np.arange(3)], "m.joblib")
    with pytest.warns(KerasFileWarning, match="Only the model is read"):
        assert_repairs("m.joblib", "tf2.8_trained")


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("keras_metadata.pb", 100, "keras_metadata.pb is truncated"),
        ("keras_metadata.pb", 0, "keras_metadata.pb is truncated"),
        ("keras_metadata.pb", "pointer", "keras_metadata.pb is a Git LFS pointer"),
        ("variables/variables.index", "pointer", "variables.index is a Git LFS pointer"),
        ("variables", None, "without its variables/"),
    ],
)
def test_what_a_saved_model_lacks_is_named(name, content, message):
    pytest.importorskip("tensorflow")
    path = Path(shutil.copytree(SAVED_MODEL, "saved"), name)
    if content is None:
        shutil.rmtree(path)
    elif content == "pointer":
        path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    else:
        path.write_bytes(path.read_bytes()[:content])
    with pytest.raises(KerasFileError, match=message):
        KerasFileEditor("saved").repair()


def test_newer_dtypes_do_not_refuse_a_safetensors_file():
    kinds = {"scale": ("F8_E8M0", 2), "packed": ("F4", 4), "future": ("F3_NEW", 5)}
    header = {
        name: {"dtype": dtype, "shape": [size], "data_offsets": [2 * number, 2 * number + 2]}
        for number, (name, (dtype, size)) in enumerate(kinds.items())
    }
    encoded = json.dumps(header).encode()
    data = bytes([127, 129, 0x21, 0xF7, 1, 2])
    Path("m.safetensors").write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)
    with pytest.warns(KerasFileWarning, match="F3_NEW"):
        editor = KerasFileEditor("m.safetensors")
    values = {name: np.asarray(t).astype(float).tolist() for name, t in editor.weights.items()}
    assert values == {"scale": [1, 4], "packed": [0.5, 1, 6, -6], "future": [1, 2]}
    editor.summary(stats=True)


def test_a_keras_that_is_not_recorded_is_named():
    with pytest.warns(KerasFileWarning, match="no record of what Keras 3.99"):
        opened(stack("a")).save("out.keras", keras_version="3.99")

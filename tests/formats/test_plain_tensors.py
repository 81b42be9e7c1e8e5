"""safetensors and .npz, against the libraries that own them."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from models import opened, stack

from keras_file_editor import KerasFileEditor, KerasFileError

ARRAYS = {
    "fc.weight": np.arange(12, dtype="float32").reshape(3, 4),
    "steps": np.array(7, "int64"),
    "block/mask": np.array([True, False, True]),
    "empty": np.zeros((0, 2), "float16"),
}


@pytest.fixture
def library():
    return pytest.importorskip("safetensors.numpy")


def assert_holds(path, arrays):
    weights = KerasFileEditor(path).weights
    assert weights.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(np.asarray(weights[name]), array, strict=True)


def write_shards(library):
    Path("set").mkdir()
    places = {name: f"part{i % 2}.safetensors" for i, name in enumerate(ARRAYS)}
    for shard in set(places.values()):
        library.save_file({k: v for k, v in ARRAYS.items() if places[k] == shard}, f"set/{shard}")
    Path("set/model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def test_safetensors_open_alone_sharded_and_by_folder(library):
    library.save_file(ARRAYS, "one.safetensors", {"format": "pt"})
    write_shards(library)
    for path in "one.safetensors", "set/model.safetensors.index.json", "set":
        assert_holds(path, ARRAYS)


def test_shards_of_different_saves_are_refused(library):
    write_shards(library)
    library.save_file({"other": np.ones(1)}, "set/part1.safetensors")
    with pytest.raises(KerasFileError, match="different saves"):
        KerasFileEditor("set")


def test_an_export_keeps_bfloat16(library):
    editor = opened(stack("a"))
    editor.cast("bfloat16", "*/0")
    for _ in range(2):  # An export may replace an earlier one.
        editor.export("m.safetensors")
    loaded = library.load_file("m.safetensors")
    assert loaded["layers/dense/0"].dtype == ml_dtypes.bfloat16
    assert_holds("m.safetensors", loaded)
    assert editor.diff("m.safetensors").identical


def test_an_export_replaces_neither_its_source_nor_a_model(library):
    library.save_file(ARRAYS, "model.safetensors")
    np.savez("a.npz", **ARRAYS)
    for target in "a.npz", "model.safetensors":
        with pytest.raises(KerasFileError, match="Choose another name"):
            KerasFileEditor("a.npz").export(target, "steps")
        assert_holds(target, ARRAYS)


def test_every_cut_of_a_file_is_an_error(library):
    data = library.save(ARRAYS)
    for size in range(0, len(data), 7):
        Path("cut.safetensors").write_bytes(data[:size])
        with pytest.raises(KerasFileError):
            KerasFileEditor("cut.safetensors")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_opens_in_any_order_of_elements(save):
    arrays = {**ARRAYS, "turned": ARRAYS["fc.weight"].T, "big_endian": np.arange(3, dtype=">f4")}
    save("a.npz", **arrays)
    assert_holds("a.npz", arrays)


def test_a_pickle_in_an_npz_is_not_run():
    np.savez("a.npz", weights=np.array([np.ones(2), np.ones(3)], object))
    with pytest.raises(KerasFileError, match="never run"):
        KerasFileEditor("a.npz")

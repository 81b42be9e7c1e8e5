"""Models in other containers, with Lambdas and with masks, against their writers' predictions."""

import base64
import json
import pickle
import random
import shlex
import shutil
import warnings
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from keras import layers as L
from models import DATA, assert_same_weights, chain

from keras_file_editor import KerasFileEditor, KerasFileError, KerasFileWarning
from keras_file_editor.analysis.bytecode.expression import function_of
from keras_file_editor.analysis.bytecode.unmarshal import read_code
from keras_file_editor.cli import run

BYTECODE = json.loads((DATA / "lambdas/bytecode.json").read_text())


def repaired(path, model=None):
    editor = KerasFileEditor(path)
    editor.repair(model)
    editor.save("new.keras")
    return keras.saving.load_model("new.keras")


def assert_as_written(model, name):
    held = np.load(DATA / f"{name}.io.npz")
    inputs, (wanted,) = ([held[key] for key in sorted(held) if key[0] == side] for side in "xy")
    got = model(inputs if inputs[1:] else inputs[0], training=False)
    np.testing.assert_allclose(keras.tree.flatten(got)[0], wanted, atol=1e-4)


def test_a_saved_model_keeps_its_optimizer():
    pytest.importorskip("tensorflow")
    saved = KerasFileEditor(DATA / "tf2.8_trained.savedmodel").weights
    model = repaired(DATA / "tf2.8_trained.savedmodel")
    assert_as_written(model, "tf2.8_trained")
    assert int(model.optimizer.iterations.numpy()) == np.asarray(saved["optimizer/iter"]) > 0
    for slot, index in ("m", -4), ("v", -3):
        path = f"layer_with_weights-2/kernel/.OPTIMIZER_SLOT/optimizer/{slot}"
        np.testing.assert_array_equal(model.optimizer.variables[index], saved[path])


def test_a_saved_model_keeps_its_vocabulary():
    tf = pytest.importorskip("tensorflow")
    model, held = repaired(DATA / "tf2.8_text.savedmodel"), np.load(DATA / "tf2.8_text.io.npz")
    values, wanted = (held[key] for key in sorted(held))
    values = tf.constant(values.tolist())
    for layer in model.layers[1:]:  # Only TensorFlow's backend takes strings into a whole model.
        values = layer(values)
    np.testing.assert_allclose(values, wanted, atol=1e-4)


@pytest.mark.parametrize("suffix", ["json", "yaml"])
def test_an_architecture_is_a_model_for_its_weights(suffix):
    model = repaired(DATA / "tf2.3_cnn_weights.h5", DATA / f"tf2.3_cnn.{suffix}")
    assert_as_written(model, "tf2.3_cnn")


@pytest.mark.parametrize("opened", ["tf2.3_cnn.json", "tf2.3_cnn_weights.h5"])
def test_either_half_gives_a_command_that_joins_them(opened):
    for name in "tf2.3_cnn.json", "tf2.3_cnn_weights.h5":
        shutil.copy(DATA / name, name)
    with pytest.raises(KerasFileError) as raised:
        KerasFileEditor(opened).repair()
    assert run(shlex.split(str(raised.value).split("`")[-2])[1:]) == 0
    assert_as_written(keras.saving.load_model("tf2.3_cnn_weights.keras"), "tf2.3_cnn")


def test_yaml_runs_no_code():
    Path("m.yaml").write_text("class_name: Model\nconfig: !!python/object/apply:os.mkdir [ran]\n")
    with pytest.raises(KerasFileError, match="running code"):
        repaired(DATA / "tf2.3_cnn_weights.h5", "m.yaml")
    assert not Path("ran").exists()


@pytest.mark.beyond_numpy
def test_tfjs_and_a_shard_that_is_cut_short():
    folder = shutil.copytree(DATA / "tf2.8_rnn.tfjs", Path("web"))
    assert_as_written(repaired(folder / "model.json"), "tf2.8_rnn")
    (folder / "group1-shard2of3.bin").write_bytes(b"1234")
    with pytest.raises(KerasFileError, match="truncated"):
        KerasFileEditor(folder / "model.json")


def test_tfjs_quantized():
    config = json.loads(chain((2,), L.Dense(2, use_bias=False, name="d")).to_json())
    quantization = {"dtype": "uint8", "scale": 0.5, "min": -1}
    entry = {"name": "d/kernel", "shape": [2, 2], "dtype": "float32", "quantization": quantization}
    manifest = [{"paths": ["w.bin"], "weights": [entry]}]
    Path("w.bin").write_bytes(bytes([0, 1, 2, 255]))
    Path("m.json").write_text(json.dumps({"modelTopology": config, "weightsManifest": manifest}))
    kernel = KerasFileEditor("m.json").weights["layers/d/0"]
    np.testing.assert_array_equal(kernel, [[-1, -0.5], [0, 126.5]])


def test_pickles():
    assert_as_written(repaired(DATA / "k2.15.0_pickled.pkl"), "k2.15.0_pickled")
    model = chain((4,), L.Dense(3))
    Path("m.pkl").write_bytes(pickle.dumps(model))
    assert_same_weights(repaired("m.pkl"), model)
    Path("pipeline.pkl").write_bytes(pickle.dumps({"scale": 2, "model": model}))
    with pytest.warns(KerasFileWarning, match="Only the model is read"):
        KerasFileEditor("pipeline.pkl")


@pytest.mark.parametrize("name", ["distance", "dueling"])
@pytest.mark.parametrize("python", BYTECODE)
def test_a_lambda_from_each_python(python, name):
    shutil.copy(DATA / f"lambdas/{name}.h5", "old.h5")
    with h5py.File("old.h5", "r+") as file:
        config = json.loads(file.attrs["model_config"])
        (layer,) = (each for each in config["config"]["layers"] if each["class_name"] == "Lambda")
        function = layer["config"]["function"]
        (function["items"] if isinstance(function, dict) else function)[0] = BYTECODE[python][name]
        file.attrs["model_config"] = json.dumps(config)
    assert_as_written(repaired("old.h5"), f"lambdas/{name}")


def test_damaged_bytecode_raises_only_our_errors():
    rng, refused = random.Random(0), 0
    for _ in range(3000):
        data = bytearray(base64.b64decode(rng.choice([*BYTECODE.values()])["dueling"]))
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            function_of(read_code(base64.b64encode(data).decode()))
        except KerasFileError:
            refused += 1
    assert refused > 1000


@pytest.mark.parametrize("path", sorted(DATA.glob("masks/*[5s]")), ids=lambda path: path.stem)
@pytest.mark.beyond_numpy
def test_masks_keep_their_meaning(path):
    assert_as_written(repaired(path), f"masks/{path.stem}")


def test_whole_numbers_that_an_early_keras_3_resized_get_a_warning():
    editor = KerasFileEditor(DATA / "k3.3_resized.keras")
    assert [finding.kind for finding in editor.compare().warnings] == ["unchecked"]
    with pytest.warns(KerasFileWarning, match="each pixel may differ"):
        editor.repair()


@pytest.mark.parametrize("path", sorted(DATA.glob("keras3/*.keras")), ids=lambda path: path.stem)
@pytest.mark.beyond_numpy
def test_what_another_keras_3_meant_is_kept(path):
    """`compare` objects exactly if stock Keras gets it wrong."""
    name = f"keras3/{path.stem}"
    try:
        assert_as_written(keras.saving.load_model(path), name)
        is_right = True
    except (AssertionError, ValueError, TypeError):
        is_right = False
    assert KerasFileEditor(path).compare().ok == is_right
    assert_as_written(repaired(path), name)


@pytest.mark.parametrize("name", ["tf2.8_rnn.tfjs/model.json", "k2.15.0_pickled.pkl"])
def test_a_damaged_container_raises_only_our_errors(name):
    shutil.copytree(DATA / "tf2.8_rnn.tfjs", "here")
    whole, path = (DATA / name).read_bytes(), Path("here", Path(name).name)
    assert_only_our_errors(whole, path, lambda: KerasFileEditor(path).close())


@pytest.mark.parametrize("suffix", ["json", "yaml"])
def test_a_damaged_architecture_raises_only_our_errors(suffix):
    whole, path = (DATA / f"tf2.3_cnn.{suffix}").read_bytes(), Path(f"m.{suffix}")
    editor = KerasFileEditor(DATA / "tf2.3_cnn_weights.h5")
    assert_only_our_errors(whole, path, lambda: editor.plan_repair(path), count=80)


@pytest.mark.parametrize("name", ["saved_model.pb", "keras_metadata.pb"])
def test_a_damaged_saved_model_raises_only_our_errors(name):
    pytest.importorskip("tensorflow")
    path = shutil.copytree(DATA / "tf2.8_trained.savedmodel", Path("here")) / name
    assert_only_our_errors(
        path.read_bytes(), path, lambda: KerasFileEditor("here").plan_repair(), 40
    )


def assert_only_our_errors(whole, path, action, count=300):
    rng, refused = random.Random(0), 0
    for _ in range(count):
        data, start = bytearray(whole), rng.randrange(len(whole))
        data[start : start + rng.choice([1, 1, 5, len(data)])] = rng.choice(
            [b"", b"7", b"[", b"\xff"]
        )
        path.write_bytes(data)
        try:
            with warnings.catch_warnings(action="ignore"):
                action()
        except KerasFileError:
            refused += 1
    assert refused > count // 10


def test_an_operation_in_a_keras_3_h5_file():
    x = keras.Input((4,))
    model = keras.Model(x, L.Dense(2)(x / 127.5 - 1))
    model.save("m.h5")
    np.testing.assert_allclose(repaired("m.h5")(np.ones((1, 4))), model(np.ones((1, 4))), atol=1e-6)


def with_layer_changed(model, index, change):
    """A legacy file of the model that says Keras 2 wrote it, with one layer's entry changed."""
    model.save("old.h5")
    with h5py.File("old.h5", "r+") as file:
        config = json.loads(file.attrs["model_config"])
        change(config["config"]["layers"][index])
        file.attrs["model_config"] = json.dumps(config)
        file.attrs["keras_version"] = file["model_weights"].attrs["keras_version"] = "2.9.0"
    return "old.h5"


def test_instance_normalization_from_addons():
    def change(entry):
        entry["class_name"] = "Addons>InstanceNormalization"
        del entry["config"]["groups"]

    model, x = chain((3, 4), L.GroupNormalization(-1)), np.arange(12.0).reshape(1, 3, 4) ** 2
    np.testing.assert_allclose(
        repaired(with_layer_changed(model, 1, change))(x), model(x), atol=1e-5
    )


def test_the_advice_for_a_well_known_class_works():
    model, x = chain((4,), L.Dropout(0.5), L.Dense(2)), np.ones((1, 4))
    with pytest.raises(KerasFileError) as raised:
        repaired(
            with_layer_changed(model, 1, lambda entry: entry.update(class_name="FixedDropout"))
        )
    command = next(part for part in str(raised.value).split("`") if "--rename-class" in part)
    assert run(shlex.split(command)[1:]) == 0
    np.testing.assert_allclose(repaired("renamed_old.h5")(x), model(x), atol=1e-6)


def test_a_layer_is_replaced_from_the_command_line():
    model, x = chain((4,), L.Lambda(lambda x: x / 2, name="half"), L.Dense(2)), np.ones((1, 4))
    model.save("m.keras")
    assert (
        run(["edit", "m.keras", "--replace-layer", "half", "Rescaling(1 / 2)", "-o", "e.keras"])
        == 0
    )
    np.testing.assert_allclose(repaired("e.keras")(x), model(x), atol=1e-6)
    np.testing.assert_allclose(repaired("m.keras")(x), model(x), atol=1e-6)


def test_a_model_with_a_random_crop_is_warned_that_it_no_longer_resizes():
    model = chain((4, 4, 3), L.RandomCrop(2, 3))
    notes = KerasFileEditor(DATA / "keras3/3.3_cropped.keras").plan_repair(model).notes
    assert any("RandomCrop changed its input" in note for note in notes)


def test_a_keyword_that_is_off_still_reaches_a_keras_operation():
    model = chain((4,), L.Lambda(lambda x: keras.ops.softmax(x, axis=None), output_shape=(4,)))
    model.save("m.keras")
    x = np.arange(8, dtype="float32").reshape(2, 4)
    np.testing.assert_allclose(repaired("m.keras")(x), model(x), rtol=1e-5)


def test_an_old_random_crop_does_not_pass_as_fitting():
    comparison = KerasFileEditor(DATA / "keras3/3.3_cropped.keras").compare()
    assert not comparison.ok and "RandomCrop no longer resizes" in str(comparison.errors[0])


def test_the_extra_assets_of_a_saved_model_come_along():
    pytest.importorskip("tensorflow")
    shutil.copytree(DATA / "tf2.8_trained.savedmodel", "old")
    Path("old/assets.extra").mkdir()
    Path("old/assets.extra/labels.txt").write_text("cat")
    assert run(["repair", "old", "-o", "new.keras"]) == 0
    assert zipfile.ZipFile("new.keras").read("assets.extra/labels.txt") == b"cat"
    assert_as_written(keras.saving.load_model("new.keras"), "tf2.8_trained")

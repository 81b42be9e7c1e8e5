"""The code in these files would only make a folder called `marker`, which must never appear."""

import io
import json
import os
import pickle
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import yaml
from models import DATA, stack

from keras_file_editor import cli

ROOT = Path(__file__).parents[2]


class MakesMarker:
    def __reduce__(self):
        return os.mkdir, ("marker",)


@pytest.fixture
def checked(capsys):
    def run(path, kinds="code"):
        capsys.readouterr()
        code = cli.run(["check", str(path), "--json", "--fail-on", kinds])
        findings = json.loads(capsys.readouterr().out)["findings"]
        assert code == bool(findings) and not Path("marker").exists()
        return " ".join(f"{each['path']}: {each['message']}" for each in findings)

    return run


def with_member(name, data, source="m.keras"):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile("changed.keras", "w") as new:
        for each in {*old.namelist(), name}:
            new.writestr(each, data if each == name else old.read(each))
    return "changed.keras"


def with_activation(entry):
    stack("a").save("m.keras")
    config = json.loads(zipfile.ZipFile("m.keras").read("config.json"))
    config["config"]["layers"][1]["config"]["activation"] = entry
    return with_member("config.json", json.dumps(config))


def test_ordinary_models_have_no_findings(checked):
    stack("a").save("m.keras")
    assert not checked("m.keras", "code,not_finite,does_not_load")
    for protocol in 2, 4, 5:
        Path("m.pkl").write_bytes(pickle.dumps(stack("a"), protocol))
        assert not checked("m.pkl")
    assert not checked(DATA / "pytorch/generator.pt")


def test_bytecode_is_shown_as_source_even_inside_a_pickle(checked):
    model = keras.Sequential(
        [keras.Input((2,)), keras.layers.Lambda(lambda x: x * 37, name="bend")]
    )
    Path("m.pkl").write_bytes(pickle.dumps(model))
    assert re.search(r"bend: Python bytecode: lambda .* 37", checked("m.pkl"))


@pytest.mark.parametrize(
    ("module", "name"), [("os", "mkdir"), ("builtins", "eval"), ("keras.utils", "get_file")]
)
def test_a_foreign_function_in_a_config(module, name, checked):
    assert name in checked(
        with_activation({"module": module, "class_name": "function", "config": name})
    )


def test_an_op_layer_may_name_any_function_of_tensorflow(checked):
    def layer(function):
        return {"class_name": "TFOpLambda", "config": {"name": "op", "function": function}}

    assert "write_file" in checked(with_activation(layer("io.write_file")))
    assert not checked(with_activation(layer("math.reduce_mean")))


def in_an_array():
    np.savez("m.npz", w=np.array([MakesMarker()]))
    return "m.npz"


def beside_a_model_in_a_tar():
    stack("a").save("m.keras")
    Path("extra.bin").write_bytes(pickle.dumps(MakesMarker()))
    with tarfile.open("m.tar.gz", "w:gz") as tar:
        tar.add("m.keras")
        tar.add("extra.bin")
    return "m.tar.gz"


def as_an_asset():
    stack("a").save("m.keras")
    return with_member("assets/table.pkl", pickle.dumps(MakesMarker(), 0))


def after_a_harmless_one():
    Path("m.pkl").write_bytes(pickle.dumps([1]) + pickle.dumps(MakesMarker()))
    return "m.pkl"


def in_a_folder():
    Path("models").mkdir()
    stack("a").save("models/m.keras")
    Path("models/scaler.pkl").write_bytes(pickle.dumps(MakesMarker()))
    return "models"


@pytest.mark.parametrize(
    "write", [in_an_array, beside_a_model_in_a_tar, as_an_asset, after_a_harmless_one, in_a_folder]
)
def test_a_pickle_is_found_in_any_container(write, checked):
    assert "mkdir" in checked(write())


def test_a_name_that_a_pickle_computes_is_a_finding(checked):
    texts = b"".join(
        b"\x8c" + bytes([len(each)]) + each for each in (b"os", b"mkdir", b"torch", b"Size")
    )
    Path("m.pkl").write_bytes(b"\x80\x04" + texts + pickle.POP * 2 + pickle.STACK_GLOBAL + b".")
    assert "computes" in checked("m.pkl")


def test_an_external_link(checked):
    stack("a").save_weights("m.weights.h5")
    with h5py.File("m.weights.h5", "a") as file:
        file["layers/other"] = h5py.ExternalLink("elsewhere.h5", "/")
    assert "layers/other: It is an external link" in checked("m.weights.h5")


def test_only_a_saved_model_s_own_saver_may_write(checked):
    tf = pytest.importorskip("tensorflow")
    module = tf.Module()
    module.scale = tf.Variable(2.0)
    tf.saved_model.save(module, "plain")
    assert not checked("plain")

    def spare():
        tf.raw_ops.SaveV2(prefix="marker", tensor_names=["a"], shape_and_slices=[""], tensors=[1.0])
        return 0

    module.spare = tf.function(spare, input_signature=[])
    tf.saved_model.save(module, "writing")
    assert "SaveV2" in checked("writing")


def test_nan_and_a_file_that_does_not_load(checked):
    model = stack("a", "head")
    model.get_layer("head").bias.assign([0, np.nan, 0, 0])
    model.save("m.keras")
    assert "head/bias: It has 1 NaN" in checked("m.keras", "not_finite")
    for activation in "unheard_of", {"module": "mine", "class_name": "function", "config": "f"}:
        assert checked(with_activation(activation), "does_not_load")


def test_what_cannot_be_read_never_passes():
    stack("a").save("m.keras")
    Path("cut.keras").write_bytes(Path("m.keras").read_bytes()[:900])
    assert cli.run(["check", ".", "--fail-on", "code"]) == 2


def test_the_hook_needs_no_keras():
    (hook,) = yaml.safe_load(io.StringIO((ROOT / ".pre-commit-hooks.yaml").read_text()))
    stack("a").save("m.keras")
    assert re.search(hook["files"], "m.keras")
    arguments = [*shlex.split(hook["entry"])[1:], "m.keras"]
    code = f"import sys; from keras_file_editor import cli; assert cli.run({arguments}) == 0; "
    subprocess.run([sys.executable, "-c", code + "assert 'keras' not in sys.modules"], check=True)


@pytest.mark.skipif(not shutil.which("git"), reason="It needs git.")
def test_the_recipe_for_git():
    def shell(line):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        return subprocess.check_output(
            line, shell=True, text=True, env={**os.environ, "PATH": path}
        )

    recipe = re.search(r"```console\n(echo .*?)```", (ROOT / "docs/ci.md").read_text(), re.DOTALL)[
        1
    ]
    model = stack("body", "head")
    model.save("m.keras")
    shell(f"git init -q\n{recipe}git add .")
    assert "The file is new" in shell("git diff --cached m.keras")
    model.get_layer("head").bias.assign([5, 5, 5, 5])
    model.save("m.keras")
    changed = shell("git diff m.keras")
    assert "head" in changed and "body" not in changed and "a/m.keras" in changed

import os
import re
import subprocess
import sys
from pathlib import Path

import hand_written_models
import keras
import numpy as np
import pytest
from models import assert_same_weights, opened

from keras_file_editor import KerasFileEditor

ROOT = Path(__file__).parents[1]


@pytest.mark.beyond_numpy
def test_the_example_runs():
    printed = subprocess.check_output(
        [sys.executable, ROOT / "examples/fix_checkpoint.py"], text=True
    )
    assert "could not be loaded" in printed and printed.endswith(
        "predictions equal the original's.\n"
    )
    shown = "".join(re.findall(r"```text\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
    assert [line for line in shown.splitlines() if line[0] != ">" and line not in printed] == []


@pytest.mark.sweep
def test_resnet50_with_a_layer_inserted_is_fixed_by_hand_and_reported():
    old, fresh = (keras.applications.ResNet50(weights=None) for _ in range(2))
    neck = keras.layers.Dense(2048, name="neck")
    head = keras.layers.Dense(1000, name="predictions")
    new = keras.Model(fresh.input, head(neck(fresh.layers[-2].output)))
    editor = opened(old)
    assert not editor.compare(new).ok
    editor.to_html("report.html")
    assert os.path.getsize("report.html") < 5e6
    editor.rename_object("predictions", "dense_1")
    editor.add_object("layers/dense", dict(enumerate(neck.get_weights())))
    editor.save("fixed.keras")
    new.load_weights("fixed.keras")
    for layer in old.layers[1:]:
        assert_same_weights(new.get_layer(layer.name), layer)
    assert_same_weights(keras.saving.load_model("fixed.keras"), new)


def test_a_litert_export_opens():
    pytest.importorskip("tensorflow")
    pytest.importorskip("ai_edge_litert")
    script = """if True:
        import keras
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
        model.save("m.keras")
        model.export("m.tflite", format="litert")
    """
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"KERAS_BACKEND": "tensorflow"}
    )
    kernel = np.asarray(KerasFileEditor("m.keras").weights["layers/dense/0"])
    assert any(
        np.array_equal(kernel.T, tensor) for tensor in KerasFileEditor("m.tflite").weights.values()
    )


def require_the_hub(name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "config.json", force_download=True)
    except Exception as error:
        pytest.skip(f"The Hugging Face Hub cannot be reached: {error}")


@pytest.mark.sweep
def test_resnet18_from_pytorch_predicts_what_pytorch_does():
    """The logits are those of timm's own model on the same seeded images."""
    require_the_hub("timm/resnet18.a1_in1k")
    editor = KerasFileEditor("hf://timm/resnet18.a1_in1k/model.safetensors")
    editor.repair(hand_written_models.resnet18())
    editor.save("resnet18.keras")
    images = np.random.default_rng(0).normal(size=(2, 224, 224, 3)).astype("float32")
    logits = ROOT / "tests/data/resnet18_pytorch_logits.npy"
    assert KerasFileEditor("resnet18.keras").verify(inputs=images, expected=logits, rtol=1e-4).ok


@pytest.mark.sweep
def test_minilm_from_pytorch_predicts_what_pytorch_does():
    """The outputs are those of Transformers' own model, for ids of which some are padding."""
    require_the_hub("sentence-transformers/all-MiniLM-L6-v2")
    editor = KerasFileEditor("hf://sentence-transformers/all-MiniLM-L6-v2/model.safetensors")
    with pytest.warns(match="epsilon"):
        editor.repair(hand_written_models.bert())
    editor.save("minilm.keras")
    recorded = ROOT / "tests/data/minilm_pytorch.io.npz"
    assert KerasFileEditor("minilm.keras").verify(inputs=recorded, expected=recorded, atol=2e-5).ok


@pytest.mark.sweep
def test_minilm_from_onnx_predicts_what_pytorch_does():
    pytest.importorskip("onnxruntime")
    require_the_hub("Xenova/all-MiniLM-L6-v2")
    subprocess.run([sys.executable, ROOT / "examples/minilm_from_pytorch.py"], check=True)
    recorded = np.load(ROOT / "tests/data/minilm_pytorch.io.npz")
    ids = recorded["x"]
    model = keras.saving.load_model("minilm.keras")
    got = model.predict_on_batch([ids, (ids != 0).astype("int32"), np.zeros_like(ids)])
    np.testing.assert_allclose(got, recorded["y0"], atol=1e-4)
    assert sum(isinstance(each, keras.layers.MultiHeadAttention) for each in model.layers) == 6

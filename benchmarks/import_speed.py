"""The time and the memory of an ONNX import, and the speed of its result, each as a ratio.

    python benchmarks/import_speed.py    # Needs torch, torchvision, huggingface_hub and JAX.

Each figure comes from a process of its own, and counts from after the imports.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

START = """
import os, time
import keras, numpy as np, onnx, onnxruntime
from keras_file_editor import KerasFileEditor as E
from keras_file_editor.verbs import repair
keras.ops.ones(1)
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
before, start = peak(), time.process_time()
"""
END = "\nprint(time.process_time() - start, peak() - before)"
EXPORT = """
import torch, torchvision
for name in "resnet50", "resnet18":
    net, free = torchvision.models.get_model(name).eval(), {"x": {0: "batch"}}
    x = torch.randn(1, 3, 224, 224)
    torch.onnx.export(net, x, f"{name}.onnx", dynamo=False, input_names=["x"], dynamic_axes=free)
for count in 30, 300:
    layers = [each for _ in range(count) for each in (torch.nn.Linear(16, 16), torch.nn.Tanh())]
    net = torch.nn.Sequential(*layers)
    torch.onnx.export(net, torch.ones(1, 16), f"{count}.onnx", dynamo=False)
from huggingface_hub import hf_hub_download
os.symlink(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), "minilm.onnx")
"""
INPUTS = {
    "resnet50": "np.ones((1, 3, 224, 224), 'float32')",
    "minilm": "[np.ones((1, 32), 'int32')] * 3",
}
PREDICT = """
import hand_written_models
def fastest(model, x):
    times = []
    for _ in range(12):
        start = time.perf_counter()
        model.predict_on_batch(x)
        times.append(time.perf_counter() - start)
    return min(times)
editor = E("resnet18.onnx"); editor.repair(); editor.to_channels_last(); editor.save("r.keras")
images, ids = np.ones((4, 224, 224, 3), "float32"), np.ones((8, 64), "int32")
load = keras.saving.load_model
print(
    fastest(load("r.keras"), images) / fastest(hand_written_models.resnet18(), images),
    fastest(load("minilm.keras"), [ids] * 3) / fastest(hand_written_models.bert(), ids),
)
"""
PEER = """
from onnx2keras import onnx_to_keras
start = time.process_time()
onnx_to_keras(onnx.load("resnet50.onnx"), ["x"], name_policy="renumerate", verbose=False)
"""


def numbers_from(code, backend="jax"):
    folders = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"KERAS_BACKEND": backend, "PYTHONPATH": os.pathsep.join(folders)}
    command = [sys.executable, "-W", "ignore", "-c", START + code]
    printed = subprocess.check_output(command, env=os.environ | settings, text=True)
    return [*map(float, printed.splitlines()[-1].split())]


def importing(name):
    return numbers_from(f"e = E('{name}.onnx'); e.repair(); e.save('{name}.keras')" + END)


def main():
    numbers_from(EXPORT + END)
    for name, inputs in INPUTS.items():
        seconds, memory = importing(name)
        floor, _ = numbers_from(
            f"keras.saving.load_model('{name}.keras').predict_on_batch({inputs})" + END
        )
        print(f"{name}: {seconds:.1f} s, {seconds / floor:.1f} x loading and one prediction")
        print(f"{name}: {memory / os.path.getsize(f'{name}.onnx'):.1f} x its weights in memory")
    if importlib.util.find_spec("onnx2keras"):  # It needs TensorFlow, and proves nothing.
        seconds, _ = numbers_from(PEER + END, "tensorflow")
        print(f"onnx2keras on resnet50: {seconds:.1f} s")
    print(f"ten times the layers: {importing(300)[0] / importing(30)[0]:.1f} x the time")
    print("predicting: ResNet-18 {:.2f} x, MiniLM {:.2f} x by hand".format(*numbers_from(PREDICT)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()

"""Bring the sentence encoder all-MiniLM-L6-v2 into Keras, from the ONNX export of its module.

pip install ".[jax,onnx]" huggingface_hub
python examples/minilm_from_pytorch.py
"""

from huggingface_hub import hf_hub_download

from keras_file_editor import KerasFileEditor

path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")

with KerasFileEditor(path) as editor:
    print(editor.repair())
    editor.save("minilm.keras")
print("Wrote minilm.keras.")

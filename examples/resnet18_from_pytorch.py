"""Bring timm's pretrained ResNet-18 into Keras, with no code for its architecture.

pip install ".[jax,torch]" timm
python examples/resnet18_from_pytorch.py
"""

import timm
import torch

from keras_file_editor import KerasFileEditor

net = timm.create_model("resnet18.a1_in1k", pretrained=True)
example = torch.randn(2, 3, 224, 224)

with KerasFileEditor.from_torch(net, example, shapes=(None, 3, None, None)) as editor:
    print(editor.repair())
    print(editor.to_channels_last().reason)
    editor.save("resnet18.keras")
print("Wrote resnet18.keras.")

"""Bring timm's pretrained ResNet-18 from PyTorch into Keras. PyTorch itself is not needed.

pip install ".[jax,remote]" huggingface_hub
python examples/resnet18_from_pytorch.py
"""

import os

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras
from keras import layers

from keras_file_editor import KerasFileEditor

SOURCE = "hf://timm/resnet18.a1_in1k/model.safetensors"


def convolution(x, filters, size, stride, name, norm_name):
    # PyTorch pads both sides alike. With a stride, Keras's "same" does not.
    x = layers.ZeroPadding2D(size // 2)(x)
    x = layers.Conv2D(filters, size, stride, use_bias=False, name=name)(x)
    return layers.BatchNormalization(epsilon=1e-5, name=norm_name)(x)


def block(x, filters, stride, name):
    y = layers.ReLU()(convolution(x, filters, 3, stride, f"{name}.conv1", f"{name}.bn1"))
    y = convolution(y, filters, 3, 1, f"{name}.conv2", f"{name}.bn2")
    if stride > 1:
        x = convolution(x, filters, 1, stride, f"{name}.downsample.0", f"{name}.downsample.1")
    return layers.ReLU()(x + y)


def resnet18():
    """Each layer with weights has the name of its module in PyTorch."""
    images = keras.Input((224, 224, 3))
    x = layers.ReLU()(convolution(images, 64, 7, 2, "conv1", "bn1"))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for stage, filters in enumerate((64, 128, 256, 512), 1):
        x = block(x, filters, 1 if stage == 1 else 2, f"layer{stage}.0")
        x = block(x, filters, 1, f"layer{stage}.1")
    return keras.Model(images, layers.Dense(1000, name="fc")(layers.GlobalAveragePooling2D()(x)))


if __name__ == "__main__":
    with KerasFileEditor(SOURCE) as editor:
        print(editor.repair(resnet18()))
        editor.save("resnet18.keras")
    print("Wrote resnet18.keras.")

"""One model of each `keras.applications` family, and what the installed Keras predicts with it.

    python benchmarks/application_models.py FOLDER

`check_random_models.py` then takes the models to another Keras.
"""

import sys
from pathlib import Path

import keras
import numpy as np

FAMILIES = """ConvNeXtTiny DenseNet121 EfficientNetB0 EfficientNetV2B0 InceptionResNetV2 InceptionV3
MobileNet MobileNetV2 MobileNetV3Small NASNetMobile ResNet50 ResNet50V2 VGG16 Xception""".split()


def write(folder, name):
    random = np.random.default_rng(0)
    images = random.uniform(0, 255, (16, 96, 96, 3)).astype("float32")
    family = getattr(keras.applications, name)
    model = family(weights=None, include_top=False, input_shape=images.shape[1:], pooling="avg")
    for weight in model.weights:
        if len(weight.shape) == 1 and weight.trainable:  # Else LayerScale hides whole blocks.
            weight.assign(random.uniform(0.2, 0.6, weight.shape))
    for layer in model.layers:  # True batch statistics keep the output dependent on the input.
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(images, training=True)
    x = images[:2]
    y = keras.ops.convert_to_numpy(model(x, training=False))
    assert np.abs(y[0] - y[1]).max() > 1e-2 * np.abs(y).max(), f"{name} ignores its input"
    model.save(folder / f"{name}.keras")
    np.savez(folder / f"{name}.npz", name=f"{name}.keras", x=x, y=y, tolerance=2e-3)


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir(parents=True, exist_ok=True)
    for each in FAMILIES:
        write(target, each)
        keras.backend.clear_session()

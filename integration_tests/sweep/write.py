"""Save one model for each built-in layer, op and application, with Keras 2.15.

python write.py FOLDER [WORD ...]    # in an environment with tensorflow-cpu 2.15
"""

import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L
from tf_ops import OPS

SHAPES = {0: (6,), 1: (6, 4), 2: (6, 6, 4), 3: (4, 4, 4, 2)}
WORDS = np.array([["a cat"], ["the dog sat"], ["a dog"], ["cat"]])
NUMBERS = np.array([[1, 2, 3], [3, 0, 1], [4, 4, 2], [0, 1, 0]], "int32")
APPLICATIONS = [
    "ConvNeXtTiny",
    "DenseNet121",
    "EfficientNetB0",
    "EfficientNetV2B0",
    "InceptionResNetV2",
    "InceptionV3",
    "MobileNet",
    "MobileNetV2",
    "MobileNetV3Small",
    "NASNetMobile",
    "RegNetX002",
    "RegNetY002",
    "ResNet50",
    "ResNet50V2",
    "ResNetRS50",
    "VGG16",
    "Xception",
]


def adapted(layer, data):
    layer.adapt(data)
    return layer


def twice(layer, **keywords):
    return lambda x: layer([x, L.Dense(x.shape[-1])(x)], **keywords)


def encoder_decoder(x):
    _, *state = L.LSTM(3, return_state=True)(x)
    return L.LSTM(3)(x, initial_state=state)


def nested_twice(x):
    inner = keras.Sequential([keras.Input((6,)), L.Dense(6), L.BatchNormalization()])
    return inner(inner(x))


def layer_cases():
    """{name: (input rank or data, a function that makes the layer)}"""
    cases = {}

    def add(source, name, *arguments, tag="", **keywords):
        cases[name + tag] = source, lambda: getattr(L, name)(*arguments, **keywords)

    for rank in 1, 2, 3:
        add(rank, f"Conv{rank}D", 3, 2, padding="same")
        add(rank, f"Conv{rank}DTranspose", 3, 3, strides=2, padding="same")
        for name in "AveragePooling", "MaxPooling":
            add(rank, f"{name}{rank}D", 3, 2, padding="same")
            add(rank, f"Global{name}{rank}D")
        for name, value in (
            ("Cropping", 1),
            ("ZeroPadding", 1),
            ("UpSampling", 2),
            ("SpatialDropout", 0.1),
        ):
            add(rank, f"{name}{rank}D", value)
        add((3, *SHAPES[rank]), f"ConvLSTM{rank}D", 2, 2)
    for rank in 1, 2:
        add(rank, f"DepthwiseConv{rank}D", 2, depth_multiplier=2)
        add(rank, f"SeparableConv{rank}D", 3, 2, activation="hard_sigmoid")
        add(rank, f"LocallyConnected{rank}D", 2, 2)
    for name in [
        "ActivityRegularization",
        "BatchNormalization",
        "ELU",
        "Flatten",
        "Identity",
        "LayerNormalization",
        "LeakyReLU",
        "Masking",
        "PReLU",
        "ReLU",
        "Softmax",
        "ThresholdedReLU",
        "UnitNormalization",
        "Normalization",
    ]:
        add(1, name)
    for name in "AlphaDropout", "Dropout", "GaussianDropout", "GaussianNoise", "Rescaling":
        add(1, name, 0.3)
    for name in "Brightness", "Contrast", "Height", "Rotation", "Width", "Zoom":
        add(2, f"Random{name}", 0.2)
    for name in [
        "elu",
        "exponential",
        "gelu",
        "hard_sigmoid",
        "leaky_relu",
        "mish",
        "relu6",
        "selu",
        "sigmoid",
        "softmax",
        "softplus",
        "softsign",
        "swish",
        "tanh",
    ]:
        add(1, "Activation", name, tag=f"-{name}")
    for name in "LSTM", "GRU", "SimpleRNN":
        add(1, name, 3, go_backwards=True)
        cases[f"{name}Cell"] = 1, lambda name=name: L.RNN(getattr(L, f"{name}Cell")(3))
    for name in [
        "Add",
        "Average",
        "Concatenate",
        "Maximum",
        "Minimum",
        "Multiply",
        "Subtract",
        "Attention",
        "AdditiveAttention",
    ]:
        cases[name] = 1, lambda name=name: twice(getattr(L, name)())
    add(1, "GRU", 3, recurrent_activation="hard_sigmoid", reset_after=False, tag="-old")
    add(1, "Dense", 3, activation="hard_sigmoid")
    add(1, "EinsumDense", "abc,cd->abd", (6, 3), bias_axes="d")
    add(1, "GroupNormalization", 2)
    add(2, "LayerNormalization", [1, 2, 3], tag="-axes")
    add(1, "Permute", (2, 1))
    add(1, "Reshape", (3, -1))
    add(0, "RepeatVector", 2)
    add(0, "Discretization", [0.0, 0.5])
    add(2, "RandomFlip")
    add(2, "RandomTranslation", 0.1, 0.1)
    add(2, "UpSampling2D", 2, interpolation="bilinear", tag="-bilinear")
    add(2, "Conv2D", 4, 2, groups=2, dilation_rate=2, tag="-grouped")
    for name in "CenterCrop", "RandomCrop", "Resizing":
        add(2, name, 4, 3)
    add(NUMBERS, "Embedding", 5, 3, input_length=3)
    add(NUMBERS, "CategoryEncoding", 5)
    add(NUMBERS, "Hashing", 7)
    add(NUMBERS, "IntegerLookup", vocabulary=[4, 2, 1])
    return cases | {
        "Attention-scaled": (1, lambda: twice(L.Attention(use_scale=True), use_causal_mask=True)),
        "Bidirectional": (
            1,
            lambda: L.Bidirectional(L.LSTM(3, recurrent_activation="hard_sigmoid")),
        ),
        "Dot": (0, lambda: twice(L.Dot(1, normalize=True))),
        "HashedCrossing": (NUMBERS[:, :1], lambda: lambda x: L.HashedCrossing(5)((x, x))),
        "Lambda": (0, lambda: L.Lambda(lambda x: x * 2)),
        "MultiHeadAttention": (
            1,
            lambda: lambda x: L.MultiHeadAttention(2, 3)(x, x, key=L.Dense(4)(x)),
        ),
        "SpectralNormalization": (1, lambda: L.SpectralNormalization(L.Dense(3))),
        "StackedRNNCells": (1, lambda: L.RNN([L.LSTMCell(3), L.GRUCell(2)])),
        "StringLookup": (WORDS, lambda: adapted(L.StringLookup(output_mode="one_hot"), WORDS)),
        "TextVectorization": (
            WORDS,
            lambda: adapted(L.TextVectorization(output_mode="tf_idf"), WORDS),
        ),
        "TimeDistributed": (2, lambda: L.TimeDistributed(L.Conv1D(2, 2))),
        "encoder-decoder": (1, lambda: encoder_decoder),
        "nested-twice": (0, lambda: nested_twice),
    }


def enliven(model, x):
    """Random weights, with batch statistics taken from the input so that no layer saturates."""
    random = np.random.default_rng(0)
    for weight in model.weights:
        if (
            isinstance(weight, tf.Variable)
            and weight.dtype.is_floating
            and weight.shape.rank in (0, 1)
            and weight.shape.is_fully_defined()
        ):
            weight.assign(random.uniform(0.3, 0.7, weight.shape).astype("float32"))
    for layer in model.layers:
        if isinstance(layer, L.Normalization):
            layer.finalize_state()
    norms = [layer for layer in model.submodules if isinstance(layer, L.BatchNormalization)]
    for layer in norms:
        layer.momentum = 0.0
    if norms:
        model(x, training=True)


def save(folder, name, model, x):
    enliven(model, x)
    y = np.asarray(model(x, training=False))
    assert np.ptp(y.astype("float64"), axis=0).max() > 1e-4, f"{name}'s output ignores its input"
    np.savez(folder / f"{name}.npz", x=x, y=y)
    targets = {f"{name}{suffix}": model.save for suffix in (".h5", ".keras")}
    if any(isinstance(weight, tf.Variable) for weight in model.weights):
        targets |= dict.fromkeys((f"{name}.hdf5", f"{name}.weights.h5", name), model.save_weights)
    for target, write in targets.items():
        try:
            write(str(folder / target))
        except (NotImplementedError, TypeError, ValueError) as error:
            (folder / target).unlink(missing_ok=True)
            print(f"Keras 2 cannot save {target}: {str(error)[:60]}")


def main(folder, words):
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    cases = layer_cases() | {f"op-{name}": (1, lambda op=op: op) for name, op in OPS.items()}
    covered = {getattr(L, name.partition("-")[0], None) for name in cases}
    classes = {c for c in vars(L).values() if isinstance(c, type) and issubclass(c, L.Layer)}
    print("Not covered:", sorted(kind.__name__ for kind in classes - covered))
    for name in [*cases, *(f"app-{name}" for name in APPLICATIONS)]:
        if not all(word in name for word in words):
            continue
        keras.backend.clear_session()
        keras.utils.set_random_seed(0)
        if name in cases:
            source, make = cases[name]
            shape = None if isinstance(source, np.ndarray) else SHAPES.get(source, source)
            x = source if shape is None else random.normal(size=(4, *shape)).astype("float32")
            inputs = keras.Input(x.shape[1:], dtype="string" if x.dtype.kind == "U" else x.dtype)
            model = keras.Model(inputs, make()(inputs))
        else:
            x = random.uniform(0, 255, (4, 96, 96, 3)).astype("float32")
            x *= random.uniform(0.2, 1, (4, 1, 1, 3)).astype("float32")
            options = {"include_top": False, "pooling": "avg", "input_shape": x.shape[1:]}
            model = getattr(keras.applications, name.removeprefix("app-"))(weights=None, **options)
        save(folder, name, model, x)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tf.get_logger().setLevel("ERROR")
    main(Path(sys.argv[1]), sys.argv[2:])

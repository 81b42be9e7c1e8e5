"""Random models, and what the Keras that made them predicts.

    python benchmarks/random_models.py FOLDER COUNT [FIRST_SEED]

It runs under Keras 2 (TensorFlow 2.15, or `tf_keras` with TF_USE_LEGACY_KERAS=1) and under any
Keras 3. `check_random_models.py` then takes the models to another Keras.
"""

import os
import random
import sys
import warnings
from pathlib import Path

import numpy as np

if os.environ.get("TF_USE_LEGACY_KERAS"):
    import tf_keras as keras
else:
    import keras

L, IS_KERAS_2 = keras.layers, keras.__version__.startswith("2")
if IS_KERAS_2:
    import tensorflow as tf

    K = keras.backend
else:
    ops = keras.ops

STEPS, WIDTH = 6, 4
ACTIVATIONS = [None, "tanh", "relu", "sigmoid", "hard_sigmoid", "gelu", "selu", "elu", "softplus"]
ACTIVATIONS += ["softsign", "swish", "softmax", "relu6", "mish"]


def tensorflow_operations():
    return [
        lambda x: tf.tanh(x) * 2.0 - 1,
        lambda x: x - tf.reduce_mean(x, axis=1, keepdims=True),
        lambda x: x / (tf.math.reduce_std(x, axis=-1, keepdims=True) + 1),
        lambda x: x[:, ::-1],
        lambda x: x[..., :3],
        lambda x: tf.where(x > 0.1, x, x * 0.3),
        lambda x: tf.cast(tf.cast(x * 3, "int32") // 2, "float32"),
        lambda x: tf.clip_by_value(x, -0.5, 0.7),
        lambda x: tf.concat([x, tf.square(x)], -1),
        lambda x: tf.stack(tf.split(tf.tile(x, [1] * (x.shape.rank - 1) + [2]), 2, -1))[1],
        lambda x: tf.reshape(x, [tf.shape(x)[0], -1, x.shape[-1]]),
        lambda x: tf.transpose(x, [0, *range(x.shape.rank - 1, 0, -1)]),
        lambda x: tf.nn.bias_add(x, [0.5] * x.shape[-1]),
        lambda x: tf.nn.leaky_relu(x, 0.1) + tf.nn.softmax(x),
        lambda x: tf.math.l2_normalize(x + 1, -1) ** 2,
        lambda x: tf.pad(x, [[0, 0], *[[1, 0]] * (x.shape.rank - 1)]),
        lambda x: tf.cumsum(tf.maximum(x, 0.1), 1),
        lambda x: tf.squeeze(tf.expand_dims(tf.sqrt(tf.abs(x) + 1), 1), 1),
        lambda x: L.Lambda(lambda x: x * 0.5 + 1)(x),
        lambda x: L.Lambda(lambda x: K.l2_normalize(x + 1, axis=-1))(x),
        lambda x: L.Lambda(lambda x, n: K.max(x, 1, True) - x / n, arguments={"n": 3})(x),
    ]


def keras_operations():
    return [
        lambda x: x / 127.5 - 1,
        lambda x: 1 - x * np.linspace(0.5, 1, x.shape[-1], dtype="float32"),
        lambda x: ops.tanh(x) * 2.0 - ops.relu6(x),
        lambda x: x - ops.mean(x, axis=1, keepdims=True),
        lambda x: x / (ops.std(x, axis=-1, keepdims=True) + 1),
        lambda x: x[:, ::-1],
        lambda x: x[..., :3],
        lambda x: ops.where(x > 0.1, x, x * 0.3),
        lambda x: ops.cast(ops.cast(x * 3, "int32") // 2, "float32"),
        lambda x: ops.clip(x, -0.5, 0.7),
        lambda x: ops.concatenate([x, ops.square(x)], -1),
        lambda x: ops.stack(ops.split(ops.tile(x, [1] * (x.ndim - 1) + [2]), 2, -1), 1)[:, 1],
        lambda x: ops.reshape(x, (-1, int(np.prod(x.shape[1:-1])), x.shape[-1])),
        lambda x: ops.transpose(x, [0, *range(x.ndim - 1, 0, -1)]),
        lambda x: ops.leaky_relu(x, 0.1) + ops.softmax(x),
        lambda x: ops.hard_sigmoid(x) + ops.gelu(x) * ops.hard_silu(x),
        lambda x: ops.pad(x, [[0, 0], *[[1, 0]] * (x.ndim - 1)]),
        lambda x: ops.cumsum(ops.maximum(x, 0.1), 1) ** 2,
        lambda x: ops.squeeze(ops.expand_dims(ops.sqrt(ops.abs(x) + 1), 1), 1),
        lambda x: L.Activation("hard_silu")(x),
        lambda x: L.Lambda(lambda x: x * 0.5 + 1)(x),
    ]


class Maker:
    """Each choice goes by the seed. One that Keras rejects for its input is drawn again."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.operations = tensorflow_operations() if IS_KERAS_2 else keras_operations()
        self.tolerance = 1e-3

    def pick(self, *choices):
        return self.random.choice(choices)

    def made(self, *makers):
        return self.random.choice(makers)()

    def often(self, share):
        return self.random.random() < share

    def named(self, stems, suffix=""):
        return getattr(L, self.pick(*stems.split()) + suffix)

    def affine(self):
        return {"activation": self.pick(*ACTIVATIONS), "use_bias": self.often(0.8)}

    def with_another_dtype(self):
        dtype = self.pick("float64", "mixed_float16")
        if dtype == "mixed_float16":
            self.tolerance = 3e-2
        return lambda x: L.Dense(WIDTH)(L.Dense(WIDTH, "tanh", dtype=dtype)(x))

    def recurrent(self, sequences):
        kind = self.pick("LSTM", "GRU", "SimpleRNN")
        shared, own = {"go_backwards": self.often(0.2), "return_sequences": sequences}, {}
        if kind != "SimpleRNN" and self.often(0.3):
            own["recurrent_activation"] = "hard_sigmoid"
        if kind == "GRU":
            own["reset_after"] = self.often(0.5)
        if self.often(0.1):
            cells = [getattr(L, f"{kind}Cell")(WIDTH, **own) for _ in range(self.pick(1, 2))]
            return L.RNN(cells if cells[1:] else cells[0], **shared)
        layer = getattr(L, kind)(WIDTH, **shared, **own)
        if self.often(0.3):
            return L.Bidirectional(layer, self.pick("sum", "ave", "mul", "concat"))
        return layer

    def for_any_shape(self, x):
        dropouts = "Dropout GaussianNoise GaussianDropout AlphaDropout ActivityRegularization"
        parts = {"center": self.often(0.8), "scale": self.often(0.8)}
        boundaries = [-0.33, 0.11, 0.57]
        return self.made(
            lambda: L.Dense(self.pick(2, WIDTH, WIDTH), **self.affine()),
            lambda: L.Dense(WIDTH, kernel_regularizer="l2", kernel_constraint="max_norm"),
            lambda: L.Activation(self.pick(*ACTIVATIONS[1:])),
            lambda: self.named("ReLU LeakyReLU ELU PReLU ThresholdedReLU Softmax Identity")(),
            lambda: self.pick(L.ReLU(1.0, 0.1, 0.2), L.LeakyReLU(0.1), L.PReLU(shared_axes=[1])),
            lambda: L.BatchNormalization(self.pick(-1, -1, 1), **parts),
            lambda: L.LayerNormalization(self.pick(-1, -1, 1, [*range(1, len(x.shape))]), **parts),
            lambda: self.pick(L.GroupNormalization(2, **parts), L.UnitNormalization()),
            lambda: self.named(dropouts)(0.3),
            lambda: self.pick(L.Rescaling(0.3, 0.1), L.Normalization(mean=0.2, variance=2.0)),
            lambda: self.made(
                lambda: L.EinsumDense("...a,ab->...b", WIDTH, bias_axes="b"),
                lambda: L.SpectralNormalization(L.Dense(WIDTH)),
                lambda: lambda x: L.Embedding(4, WIDTH)(L.Discretization(boundaries)(x)),
                self.with_another_dtype,
            ),
            lambda: self.pick(*self.operations),
            lambda: self.pick(*self.operations),
        )

    def for_a_grid(self, x):
        rank = len(x.shape) - 2
        suffix, padding = f"{rank}D", self.pick("same", "same", "valid")
        step = self.pick({}, {}, {"strides": 2}, {"dilation_rate": 2})
        window = {"kernel_size": self.pick(1, 2, 3), "padding": padding, **step, **self.affine()}
        sides = (1, 0) if rank == 1 else ((1, 0),) * rank
        return self.made(
            lambda: self.named("Conv", suffix)(WIDTH, groups=self.pick(1, 1, 1, 2), **window),
            lambda: self.named("Conv SeparableConv", suffix)(WIDTH, **window),
            lambda: self.named("Conv", f"{suffix}Transpose")(WIDTH, **window),
            lambda: self.named("DepthwiseConv", suffix)(depth_multiplier=self.pick(1, 2), **window),
            lambda: self.named("MaxPooling AveragePooling", suffix)(2, self.pick(1, 2), padding),
            lambda: self.named("ZeroPadding Cropping", suffix)(self.pick(1, sides)),
            lambda: self.named("UpSampling", suffix)(2),
            lambda: self.named("SpatialDropout", suffix)(0.3),
            lambda: self.named("GlobalMaxPooling GlobalAveragePooling", suffix)(keepdims=True),
            lambda: L.Permute(self.random.sample(range(1, rank + 2), rank + 1)),
            lambda: self.named("ConvLSTM", f"{rank - 1}D")(2, 2, padding="same"),
        )

    def for_a_sequence(self, x):
        return self.made(
            *[lambda: self.recurrent(True)] * 4,
            lambda: L.TimeDistributed(L.Dense(WIDTH, **self.affine())),
            lambda: self.named("Conv1D SeparableConv1D")(WIDTH, 2, padding="causal"),
            lambda: self.pick(L.Reshape(x.shape[1:]), L.Masking()),
            lambda: self.for_a_grid(x),
            lambda: self.for_a_grid(x),
        )

    def for_an_image(self, x):
        method = self.pick("bilinear", "nearest")
        return self.made(
            *[lambda: self.for_a_grid(x)] * 7,
            lambda: self.pick(L.Resizing(5, 9, method), L.UpSampling2D(2, interpolation=method)),
            lambda: self.pick(L.CenterCrop(3, 4), L.RandomFlip(), L.RandomTranslation(0.1, 0.1)),
            lambda: self.named("RandomBrightness RandomContrast RandomRotation RandomZoom")(0.2),
            lambda: L.TimeDistributed(self.pick(L.Conv1D(WIDTH, 2), L.Flatten(), L.GRU(WIDTH))),
        )

    def layer(self, x, depth):
        if depth < 2 and self.often(0.12):
            return self.made(lambda: self.sequential(x, depth + 1), lambda: self.nested(x, depth))
        by_rank = {3: self.for_a_sequence, 4: self.for_an_image, 5: self.for_a_grid}
        if len(x.shape) == 2 and self.often(0.1):
            return L.RepeatVector(STEPS)
        if len(x.shape) in by_rank and self.often(0.55):
            return by_rank[len(x.shape)](x)
        return self.for_any_shape(x)

    def sequential(self, x, depth, count=2):
        layers = []
        while len(layers) < count:
            if isinstance(layer := self.layer(x, depth), L.Layer):
                layers.append(layer)
        return keras.Sequential(layers)

    def nested(self, x, depth):
        source = keras.Input(x.shape[1:])
        return keras.Model(source, self.grow([source], 2, depth + 1))

    def joined(self, a, b):
        merge = self.named("Add Subtract Multiply Average Maximum Minimum")
        if len(a.shape) == len(b.shape) == 3 and self.often(0.5):
            causal = {"use_causal_mask": True} if self.often(0.2) else {}
            return self.made(
                lambda: L.MultiHeadAttention(2, 2, dropout=self.pick(0.0, 0.1))(a, b, **causal),
                lambda: self.named("Attention AdditiveAttention")()([a, b]),
                lambda: L.GRU(WIDTH, return_sequences=True)(a, self.recurrent(False)(b)),
                lambda: L.Dot(2)([a, b]),
            )
        if a.shape != b.shape:
            raise ValueError("Keras would broadcast them, which few models do.")
        return self.made(
            *[lambda: merge()([a, b])] * 3,
            lambda: L.Concatenate(self.pick(-1, -1, -1, 1))([a, b]),
            lambda: self.pick(a + b, a * b),
        )

    def grow(self, tensors, count, depth):
        used, wanted = [], len(tensors) + count
        while len(tensors) < wanted:
            last = tensors[-1]
            try:
                if self.often(0.3):
                    made = self.joined(last, self.pick(*tensors))
                else:
                    layer = self.pick(*used) if used and self.often(0.12) else None
                    used.append(layer or self.layer(last, depth))
                    made = used[-1](last)
            except (ValueError, TypeError, AttributeError):
                continue
            if 0 < np.prod([size or 0 for size in made.shape[1:]]) < 3000:
                tensors.append(made)
        return tensors[-1]

    def start(self, numbers):
        """(an input, the layer that makes floats of it, its values)"""
        is_real = np.arange(STEPS) < numbers.integers(2, STEPS, (3, 1))
        tokens = (numbers.integers(1, 9, is_real.shape) * is_real).astype("int32")
        steps = (numbers.normal(size=(3, STEPS, WIDTH)) * is_real[..., None]).astype("float32")
        pixels = numbers.integers(0, 255, (3, 6, 7, 3)).astype("uint8")
        embedding = L.Embedding(9, WIDTH, mask_zero=self.often(0.85))
        data, layers = self.made(
            *[lambda: (tokens, [embedding])] * 6,
            *[lambda: (steps, [L.Masking()])] * 2,
            *[lambda: (pixels, [L.Rescaling(1 / 128, -1)])] * 2,
            *[lambda: (numbers.normal(size=(3, 6, 7, WIDTH)).astype("float32"), [])] * 3,
            *[lambda: (numbers.normal(size=(3, 4, 5, 4, 2)).astype("float32"), [])] * 2,
            *[lambda: (steps[:, 0], [])] * 2,
            lambda: (steps, []),
            lambda: self.made(
                lambda: (tokens, [L.CategoryEncoding(9, self.pick("count", "multi_hot"))]),
                lambda: (tokens, [L.Hashing(9), embedding]),
                lambda: (tokens, [L.IntegerLookup(vocabulary=[5, 3, 7]), embedding]),
            ),
        )
        return keras.Input(data.shape[1:], dtype=data.dtype.name), layers, data

    def head(self, x):
        rank = len(x.shape) - 2
        if rank == 1 and self.often(0.5):
            return self.recurrent(False)
        if rank in (1, 2, 3) and self.often(0.7):
            return self.named("GlobalAveragePooling " * 2 + "GlobalMaxPooling", f"{rank}D")()
        return L.Flatten()

    def model(self, numbers):
        source, layers, data = self.start(numbers)
        x = source
        for layer in layers:
            x = layer(x)
        if self.often(0.2):
            model = keras.Sequential([source, *layers, *self.sequential(x, 1, 3).layers])
            model.add(self.head(model.outputs[0]))
        else:
            last = self.grow([x], self.random.randint(1, 5), 0)
            model = keras.Model(source, self.head(last)(last))
        for weight in model.weights:
            values = numbers.normal(0, 0.5, weight.shape)
            weight.assign(abs(values) + 0.5 if "variance" in weight.name else values)
        return model, data


def write(folder, seed):
    """Keep a model only if its own Keras loads it back and predicts the same."""
    keras.backend.clear_session()
    path = folder / f"{seed}{'.h5' if IS_KERAS_2 and seed % 3 else '.keras'}"
    try:
        maker = Maker(seed)
        model, data = maker.model(np.random.default_rng(seed))
        model.save(path)
        loaded = keras.models.load_model(path, compile=False, safe_mode=False)
        wanted = np.asarray(loaded(data, training=False))
        np.testing.assert_allclose(wanted, model(data, training=False), atol=1e-5, equal_nan=False)
    except Exception as error:
        print(f"{seed}: its own Keras rejects it ({type(error).__name__})", flush=True)
        path.unlink(missing_ok=True)
        return False
    np.savez(folder / f"{seed}.npz", x=data, y=wanted, tolerance=maker.tolerance)
    return True


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder, missing = Path(sys.argv[1]), int(sys.argv[2])
    seed = int(sys.argv[3]) if sys.argv[3:] else 0
    folder.mkdir(parents=True, exist_ok=True)
    while missing:
        missing, seed = missing - write(folder, seed), seed + 1

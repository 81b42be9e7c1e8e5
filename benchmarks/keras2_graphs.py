"""Random Keras 2 models, and what real Keras 2 predicts with them.

    python benchmarks/keras2_graphs.py FOLDER COUNT [FIRST_SEED]

Run it with TensorFlow 2.15, or with `tf_keras` beside a later one. `keras2_check.py` repairs them.
"""

import random
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

try:
    import tf_keras as keras
except ImportError:
    import keras

L, K = keras.layers, keras.backend
STEPS, WIDTH = 6, 4


def recurrent(rng, sequences):
    kind = rng.choice([L.LSTM, L.GRU, L.SimpleRNN])
    options = {"go_backwards": rng.random() < 0.2, "return_sequences": sequences}
    if kind is not L.SimpleRNN and rng.random() < 0.3:
        options["recurrent_activation"] = "hard_sigmoid"
    if rng.random() < 0.3:
        return L.Bidirectional(kind(WIDTH, **options), rng.choice(["sum", "ave", "mul"]))
    return kind(WIDTH, **options)


def step_layer(rng, depth=0):
    """A layer that keeps the shape (batch, STEPS, WIDTH)."""
    makers = [
        lambda: L.Dense(WIDTH, rng.choice(["tanh", "relu", "hard_sigmoid", "gelu", "selu"])),
        lambda: L.Activation(rng.choice(["tanh", "softplus", "swish", "hard_sigmoid", "softmax"])),
        lambda: rng.choice([L.ReLU, L.LeakyReLU, L.ELU, L.PReLU, L.ThresholdedReLU, L.Softmax])(),
        lambda: rng.choice([L.BatchNormalization, L.LayerNormalization, L.UnitNormalization])(),
        lambda: rng.choice([L.Dropout, L.SpatialDropout1D, L.GaussianNoise, L.Rescaling])(0.3),
        lambda: rng.choice([L.Conv1D, L.SeparableConv1D])(WIDTH, 3, padding="same"),
        lambda: rng.choice([L.MaxPooling1D, L.AveragePooling1D])(2, 1, "same"),
        lambda: L.TimeDistributed(L.Dense(WIDTH)),
        lambda: L.Reshape((STEPS, WIDTH)),
        lambda: L.Masking(),
        lambda: recurrent(rng, True),
        lambda: recurrent(rng, True),
        lambda: L.Lambda(lambda x: x * 0.5 + 1),
        lambda: L.Lambda(lambda x: K.l2_normalize(x + 1, axis=-1)),
    ]
    if depth < 2:
        makers.append(lambda: keras.Sequential([step_layer(rng, depth + 1) for _ in range(2)]))
        makers.append(lambda: nested(rng, depth + 1))
    return rng.choice(makers)()


def nested(rng, depth):
    x = keras.Input((STEPS, WIDTH))
    return keras.Model(x, step_layer(rng, depth)(grow(rng, [x], 2, depth)))


def joined(rng, a, b):
    return rng.choice(
        [
            lambda: rng.choice([L.Add, L.Subtract, L.Multiply, L.Average, L.Maximum])()([a, b]),
            lambda: L.Dense(WIDTH)(L.Concatenate()([a, b])),
            lambda: L.MultiHeadAttention(2, 2)(a, b),
            lambda: rng.choice([L.Attention, L.AdditiveAttention])()([a, b]),
            lambda: L.GRU(WIDTH, return_sequences=True)(a, initial_state=recurrent(rng, False)(b)),
            lambda: a + b,
            lambda: tf.tanh(a) * 2.0 - b[:, ::-1],
            lambda: a - tf.reduce_mean(b, axis=1, keepdims=True),
        ]
    )()


def grow(rng, tensors, count, depth):
    used = []
    for _ in range(count):
        if rng.random() < 0.3:
            tensors.append(joined(rng, tensors[-1], rng.choice(tensors)))
            continue
        used.append(rng.choice(used) if used and rng.random() < 0.15 else step_layer(rng, depth))
        tensors.append(used[-1](tensors[-1]))
    return tensors[-1]


def model_and_input(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    is_real = np.arange(STEPS) < numbers.integers(2, STEPS, (3, 1))
    if rng.random() < 0.6:
        source = keras.Input((STEPS,), dtype="int32")
        first = L.Embedding(9, WIDTH, mask_zero=rng.random() < 0.85)(source)
        data = (numbers.integers(1, 9, is_real.shape) * is_real).astype("int32")
    else:
        source = keras.Input((STEPS, WIDTH))
        first = L.Masking()(source) if rng.random() < 0.7 else source
        data = (numbers.normal(size=(3, STEPS, WIDTH)) * is_real[..., None]).astype("float32")
    head = rng.choice([L.GlobalAveragePooling1D, L.GlobalMaxPooling1D, L.Flatten, None, None])
    last = grow(rng, [first], rng.randint(1, 5), 0)
    model = keras.Model(source, (head() if head else recurrent(rng, False))(last))
    for weight in model.weights:
        values = numbers.normal(0, 0.5, weight.shape)
        weight.assign(abs(values) + 0.5 if "variance" in weight.name else values)
    return model, data


def write(folder, seed):
    """Keep a model only if Keras 2 itself loads it back."""
    keras.backend.clear_session()
    path = folder / f"{seed}{'.keras' if seed % 3 == 0 else '.h5'}"
    try:
        model, data = model_and_input(seed)
        model.save(path)
        loaded = keras.models.load_model(path, compile=False, safe_mode=False)
        wanted = loaded(data, training=False).numpy()
        np.testing.assert_allclose(wanted, model(data, training=False), atol=1e-5, equal_nan=False)
    except Exception as error:
        print(f"{seed}: Keras 2 rejects it ({type(error).__name__})")
        path.unlink(missing_ok=True)
        return
    np.savez(folder / f"{seed}.npz", x=data, y=wanted)


if __name__ == "__main__":
    folder, count = Path(sys.argv[1]), int(sys.argv[2])
    start = int(sys.argv[3]) if sys.argv[3:] else 0
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(start, start + count):
        write(folder, seed)

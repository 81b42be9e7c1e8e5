"""What Keras 3 models compute with `keras.ops`."""

import numpy as np
from keras import layers as L
from keras import ops

FUNCTIONS = [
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


def function(choose, x):
    return choose.pick(*FUNCTIONS)


def of_two(choose):
    return choose.pick(
        lambda pair: pair[0] - pair[1] * 0.5,
        lambda pair: ops.where(pair[0] > pair[1], pair[0], -pair[1]),
    )

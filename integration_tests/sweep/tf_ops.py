"""TensorFlow calls on a (6, 4) tensor, which Keras 2 saves as op layers."""

import numpy as np
import tensorflow as tf

OPS = {
    "arithmetic": lambda x: (2 - x) * x / 3 + tf.abs(x) ** 1.5 - tf.maximum(x, 0.1) + -x,
    "constants": lambda x: x * tf.constant([1.0, 2.0, 3.0, 4.0]) + np.ones(4, "float32"),
    "functions": lambda x: tf.exp(tf.sin(x)) + tf.math.rsqrt(tf.square(x) + 1) + tf.math.erf(x),
    "activations": lambda x: (
        tf.nn.softmax(x, 1) + tf.nn.leaky_relu(x) + tf.nn.gelu(x) + tf.nn.swish(x)
    ),
    "reductions": lambda x: (
        tf.reduce_sum(x, [1]) + tf.reduce_max(x, 1) + tf.math.reduce_std(x, axis=1)
    ),
    "reshape": lambda x: tf.transpose(tf.reshape(x, (-1, 3, 8)), (0, 2, 1)),
    "dynamic-reshape": lambda x: (
        tf.reshape(x, [tf.shape(x)[0], 24]) + tf.reshape(x, [tf.shape(x)[0], -1])
    ),
    "slices": lambda x: x[:, ::-1, 1:3][..., 0, tf.newaxis],
    "split": lambda x: tf.concat(tf.split(x, [1, 3], -1)[::-1] + tf.split(x, 2, axis=2), 2),
    "stack": lambda x: tf.stack(tf.unstack(tf.squeeze(tf.expand_dims(x, 1), [1]), axis=2), 1),
    "casts": lambda x: tf.cast(tf.cast(x * 3, tf.int32), "float32") + tf.cast(x > 0, tf.float32),
    "pad": lambda x: tf.tile(
        tf.pad(tf.clip_by_value(x, 0, 1), [[0, 0], [1, 2], [0, 0]]), [1, 1, 2]
    ),
    "matmul": lambda x: tf.matmul(x, x, transpose_b=True),
}

"""What Keras 2 models compute with TensorFlow's functions, as op layers or inside a Lambda.

Each list is drawn up for one input. A function keeps its batch axis, and gives floats.
"""

import numpy as np
import tensorflow as tf

from .choices import L, keras

K = keras.backend

UNARY = """abs exp expm1 square sign sin cos tanh sinh cosh floor ceil round negative erf sigmoid
softplus softsign log_sigmoid atan asinh erfc""".split()
OF_POSITIVES = "log log1p sqrt rsqrt reciprocal acosh".split()
OF_FRACTIONS = "tan asin acos atanh".split()
BINARY = "add subtract multiply maximum minimum squared_difference divide_no_nan".split()
BY_POSITIVES = "divide truediv floordiv floormod atan2".split()
COMPARISONS = "greater less greater_equal less_equal equal not_equal".split()
REDUCTIONS = "mean sum max min prod std variance logsumexp euclidean_norm".split()
NEURAL = "relu relu6 elu selu silu gelu leaky_relu softmax log_softmax crelu".split()
ACTIVATIONS = "relu hard_sigmoid swish gelu softmax exponential mish selu".split()


def by_name(choose, axis, keeps):
    """Functions that only an op layer can hold, since a Lambda would have to save a function."""

    def of(module, names):
        return getattr(module, choose.pick(*names))

    number = choose.pick(0.0, 0.3, 2.0)
    family = choose.pick("resnet50", "mobilenet_v2", "densenet", "vgg16")
    return [
        *[lambda x: of(tf.math, UNARY)(x)] * 3,
        lambda x: of(tf.math, OF_POSITIVES)(tf.abs(x) + 1.5),
        lambda x: of(tf.math, OF_FRACTIONS)(tf.tanh(x) * 0.9),
        lambda x: of(tf.math, BINARY)(x, number),
        lambda x: of(tf.math, BINARY)(number, x),
        lambda x: of(tf.math, BINARY)(x, np.linspace(-1, 1, x.shape[-1], dtype="float32")),
        lambda x: of(tf.math, BY_POSITIVES)(x, tf.square(x) + 0.7),
        lambda x: tf.cast(of(tf.math, COMPARISONS)(x, number), "float32") + x,
        *[lambda x: of(tf, [f"reduce_{n}" for n in REDUCTIONS[:5]])(x, axis, keeps)] * 2,
        lambda x: of(tf.math, [f"reduce_{n}" for n in REDUCTIONS])(x, [axis], True) + x,
        *[lambda x: of(tf.nn, NEURAL)(x)] * 2,
        lambda x: of(keras.activations, ACTIVATIONS)(x),
        lambda x: of(K, "mean sum max min std var".split())(x, axis, keeps),
        lambda x: getattr(keras.applications, family).preprocess_input(x[..., :3] * 100) / 100,
    ]


def arithmetic(axis):
    return [
        lambda x: tf.tanh(x) * 2.0 - 1,
        lambda x: 1 - (-x) ** 2 / 3 + abs(x) % 0.7,
        lambda x: x - tf.reduce_mean(x, axis=axis, keepdims=True),
        lambda x: x / (tf.math.reduce_std(x, axis=axis, keepdims=True) + 1),
        lambda x: tf.where(x > 0.1, x, x * 0.3),
        lambda x: tf.where((x > 0.1) & ~(x >= 0.9) | (x < -1), 1.0, x),
        lambda x: tf.where(tf.math.is_nan(x), tf.zeros_like(x), x + tf.ones_like(x)),
        lambda x: tf.cast(tf.cast(x * 3, "int32") // 2, "float32"),
        lambda x: tf.cast(tf.cast(x * 3, tf.int32) / 2, tf.float32),
        lambda x: tf.cast(tf.reduce_mean(tf.cast(x * 5, "int32"), axis, True), "float32") + x,
        lambda x: x * tf.cast(tf.reduce_any(x > 0.2, axis, True), x.dtype),
        lambda x: tf.clip_by_value(x, -0.5, 0.7),
        lambda x: tf.nn.bias_add(x, [0.5] * x.shape[-1]),
        lambda x: tf.nn.leaky_relu(x, 0.1) + tf.nn.softmax(x, axis),
        lambda x: tf.nn.gelu(x, approximate=True) + tf.stop_gradient(tf.identity(x)),
        lambda x: tf.math.l2_normalize(x + 1, axis) ** 2,
        lambda x: x / (tf.norm(x, axis=axis, keepdims=True) + 1),
        lambda x: tf.cumsum(tf.maximum(x, 0.1), axis),
        lambda x: tf.cumsum(x, axis, exclusive=True, reverse=True),
        lambda x: tf.math.cumprod(tf.tanh(x), axis),
        lambda x: tf.add_n([x, x * x, tf.pow(tf.abs(x) + 1, 0.5)]),
        lambda x: tf.one_hot(tf.argmax(x, -1), 3),
        lambda x: tf.cast(tf.argmin(x, axis)[..., None], "float32"),
        lambda x: tf.matmul(x, tf.constant([[0.5, -1.0]] * x.shape[-1])),
        lambda x: tf.matmul(x[..., None], x[..., None], transpose_a=True)[..., 0],
        lambda x: tf.einsum("...a,...b->...ab", x, x[..., :2]),
        lambda x: tf.tensordot(x, np.ones((x.shape[-1], 2), "float32"), 1),
        lambda x: x - tf.nn.moments(x, [axis], keepdims=True)[1],
        lambda x: tf.sort(x, axis) + tf.math.top_k(x, 1)[0],
        lambda x: x / tf.sqrt(tf.cast(tf.shape(x)[-1], "float32")),
        lambda x: tf.reduce_sum(x, axis, True) / tf.cast(tf.shape(x)[axis], x.dtype),
    ]


def rearrangements(axis, rank):
    reversed_axes, twice = [0, *range(rank - 1, 0, -1)], [1] * (rank - 1) + [2]
    widths, zeros, rest = [[0, 0], *[[1, 0]] * (rank - 1)], [0] * (rank - 1), [-1] * (rank - 1)
    return [
        lambda x: x[:, ::-1],
        lambda x: x[..., :3],
        lambda x: x[:, -1, None],
        lambda x: x[:, 1::2, ..., tf.newaxis],
        lambda x: tf.slice(x, zeros + [1], rest + [1]),
        lambda x: tf.concat([x, tf.square(x)], axis),
        lambda x: tf.stack(tf.split(tf.tile(x, twice), 2, -1))[1],
        lambda x: tf.split(x, [1, -1], axis)[1],
        lambda x: tf.stack(tf.unstack(x, axis=-1)[:2], axis),
        lambda x: tf.reshape(x, [tf.shape(x)[0], -1, x.shape[-1]]),
        lambda x: tf.reshape(tf.reshape(x, [-1, x.shape[-1]]) * 2, tf.shape(x)),
        lambda x: tf.transpose(x, reversed_axes),
        lambda x: tf.pad(x, widths, constant_values=0.5),
        lambda x: tf.pad(x, widths, "REFLECT") + tf.pad(x, widths, "SYMMETRIC"),
        lambda x: tf.squeeze(tf.expand_dims(tf.sqrt(tf.abs(x) + 1), axis), axis),
        lambda x: tf.repeat(x, 2, axis),
        lambda x: tf.reverse(x, [axis]) + tf.roll(x, 1, axis),
        lambda x: tf.gather(x, [1, 0, 1], axis=axis),
        lambda x: tf.broadcast_to(x[:, :1], tf.shape(x)) + x,
        lambda x: tf.concat([tf.ones([tf.shape(x)[0], 1]), x], 1),
    ]


def of_images(method):
    return [
        lambda x: tf.image.resize(x, (5, 9), method),
        lambda x: tf.image.resize(x, (x.shape[1] * 2, x.shape[2] * 2), method),
        lambda x: tf.image.resize(x[:, ::2, ::2], tf.shape(x)[1:3]),
        lambda x: tf.compat.v1.image.resize_bilinear(x, (4, 9), align_corners=True),
        lambda x: tf.compat.v1.image.resize_nearest_neighbor(x, (9, 4)),
        lambda x: tf.nn.depth_to_space(tf.tile(x, [1, 1, 1, 4]), 2),
        lambda x: tf.nn.space_to_depth(x[:, :2, :4], 2),
        lambda x: tf.nn.local_response_normalization(x, 1, 2.0, 0.3, 0.75),
        lambda x: tf.image.rgb_to_grayscale(x[..., :3]),
        lambda x: tf.image.grayscale_to_rgb(x[..., :1]),
        lambda x: tf.image.flip_left_right(x),
        lambda x: tf.image.per_image_standardization(x),
        lambda x: tf.nn.max_pool(x, 2, 2, "SAME") + tf.nn.avg_pool(x, 3, 2, "SAME"),
    ]


def of_the_backend(axis):
    return [
        lambda x: K.l2_normalize(x + 1, axis=axis),
        lambda x: K.max(x, axis, True) - x / 3,
        lambda x: K.sqrt(K.sum(K.square(x), axis=axis, keepdims=True) + K.epsilon()),
        lambda x: K.relu(x, 0.1, 1.0, 0.2) + K.elu(x, 0.5) + K.hard_sigmoid(x),
        lambda x: K.clip(K.pow(x, 2), 0.1, 2) * K.softmax(x, axis),
        lambda x: K.concatenate([x, K.exp(-K.abs(x))], axis),
        lambda x: K.repeat_elements(K.expand_dims(x), 2, -1),
        lambda x: K.batch_flatten(K.reverse(x, axis)),
        lambda x: K.batch_dot(x, x, axes=-1),
        lambda x: K.dot(x, K.constant([[0.5, -1.0]] * K.int_shape(x)[-1])),
        lambda x: K.cast(K.greater(x, 0.2), K.floatx()) * K.cumsum(x, axis),
        lambda x: K.one_hot(K.argmax(x), 3),
        lambda x: K.reshape(x, (K.shape(x)[0], -1)),
        lambda x: K.switch(x > 0, x, x * 0.5),
        lambda x: K.resize_images(x, 2, 2, "channels_last"),
        lambda x: K.spatial_2d_padding(x),
        lambda x: K.temporal_padding(x, (1, 0)),
    ]


def function(choose, x):
    rank = len(x.shape)
    axis, method = choose.pick(-1, -1, 1, rank - 1), choose.pick("bilinear", "nearest")
    if choose.often(0.2):
        return choose.pick(*by_name(choose, axis, rank == 2 or choose.often(0.6)))
    choices = arithmetic(axis) + rearrangements(axis, rank) + of_the_backend(axis)
    chosen = choose.pick(*choices, *(of_images(method) * 3 if rank == 4 else ()))
    return choose.made(
        *[lambda: chosen] * 10,
        *[lambda: L.Lambda(chosen)] * 9,
        lambda: L.Lambda(lambda x, n, m=0.5: x / n + m, arguments={"n": 3}),
    )


def of_two(choose):
    chosen = choose.pick(
        lambda pair: pair[0] - pair[1] * 0.5,
        lambda pair: K.abs(pair[0] - pair[1]),
        lambda pair: tf.concat([pair[1], pair[0]], -1),
        lambda pair: tf.where(pair[0] > pair[1], pair[0], -pair[1]),
        lambda pair: K.sum(pair[0] * K.softmax(pair[1]), -1, keepdims=True),
    )
    return L.Lambda(chosen) if choose.often(0.5) else chosen

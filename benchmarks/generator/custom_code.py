"""Random Keras 2 models in which some parts are custom layers or subclassed models."""

import random

import tensorflow as tf

from .choices import L, keras
from .graphs import Graphs


def scaled(own, x):
    return x * own.scale + own.shift


def gated(own, x):
    return x * tf.sigmoid(tf.tensordot(x, own.matrix, 1) + own.shift)


def mixed(own, x):
    kernel = tf.nn.l2_normalize(own.matrix, 0) * own.scale
    return x + tf.einsum("...i,ij->...j", x, kernel) * own.shift


def normalized(own, x):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 0.1) * own.scale


def flattened_and_back(own, x):
    rows = tf.reshape(x, [-1, x.shape[-1]])
    return tf.reshape(tf.tanh(rows @ own.matrix), tf.shape(x))


def with_positions(own, x):
    places = tf.cast(tf.range(tf.shape(x)[1]), x.dtype) / tf.cast(tf.shape(x)[1], x.dtype)
    return x + tf.reshape(tf.sin(places), [-1, *[1] * (x.shape.rank - 2)]) * own.scale


def with_a_token(own, x):
    """A learnt step is put in front, and the last one is dropped."""
    shape = tf.concat([tf.shape(x)[:1], [1], tf.shape(x)[2:]], 0)
    token = tf.broadcast_to(own.shift if x.shape.rank > 2 else own.shift[:1], shape)
    return tf.concat([token, x], 1)[:, :-1]


def attended(own, x):
    if x.shape.rank != 3:
        return gated(own, x)
    steps = tf.shape(x)[1]
    scores = tf.matmul(x @ own.matrix, x, transpose_b=True)
    scores -= 1e9 * (1 - tf.linalg.band_part(tf.ones((steps, steps)), -1, 0))
    return tf.nn.softmax(scores) @ x


FORMULAS = (
    *(scaled, gated, mixed, normalized, flattened_and_back, with_positions, with_a_token, attended),
    lambda own, x: x,
)


class WithOwnWeights:
    """Applies a layer or a function, and then a formula with weights of its own."""

    def __init__(self, inner, formula, passes_masks):
        super().__init__()
        self.inner, self.formula, self.supports_masking = inner, formula, passes_masks
        self.has_a_free_width = False

    def build(self, shape):
        self.built = True

    def call(self, x):
        y = self.inner(x)
        # A real batch has every size, so without this a call would do more than the saved graph.
        self.has_a_free_width |= y.shape[-1] is None
        if not y.dtype.is_floating or self.has_a_free_width or y.shape.rank < 2:
            return y
        if not hasattr(self, "scale"):
            width = y.shape[-1]
            with tf.init_scope():
                self.scale = self.add_weight("scale", (width,))
                self.shift = self.add_weight("shift", (width,))
                self.matrix = self.add_weight("matrix", (width, width))
        return self.formula(self, y)

    def get_config(self):
        return {"name": self.name}


class CustomLayer(WithOwnWeights, L.Layer):
    pass


class CustomModel(WithOwnWeights, keras.Model):
    pass


class Subclassed(keras.Model):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, inputs):
        return self.inner(inputs)


class GraphsWithCustomCode(Graphs):
    def always_the_same(self, function):
        """The generator's functions make their choices when they are called."""
        seed = self.random.random()

        def call(x):
            own, self.random = self.random, random.Random(seed)
            try:
                return function(x)
            finally:
                self.random = own

        return call

    def layer(self, x, depth):
        inner = super().layer(x, depth)
        if self.often(0.55):
            return inner
        if not isinstance(inner, L.Layer):
            inner = self.always_the_same(inner)
        kind = self.pick(CustomLayer, CustomLayer, CustomModel)
        return kind(inner, self.pick(*FORMULAS), self.often(0.5))

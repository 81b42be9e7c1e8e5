"""Keras's built-in layers with random settings. Each method gives something to call on `x`."""

import numpy as np

from .choices import IS_KERAS_2, STEPS, WIDTH, Choices, L

if IS_KERAS_2:
    from . import tensorflow_functions as functions
else:
    from . import keras_functions as functions

ACTIVATIONS = """tanh relu sigmoid hard_sigmoid gelu selu elu softplus softsign swish softmax relu6
mish leaky_relu log_softmax""".split()
DROPOUTS = "Dropout GaussianNoise GaussianDropout AlphaDropout ActivityRegularization"
CHANNELS_FIRST = {"data_format": "channels_first"}


class Layers(Choices):
    has_fixed_batch = False

    def activation(self):
        if self.often(0.04):
            return self.pick(L.LeakyReLU(0.1), L.ReLU(1.0))
        if IS_KERAS_2 and self.often(0.06):
            return getattr(functions.tf.nn, self.pick(*functions.NEURAL[:-1]))
        return self.pick(None, None, *ACTIVATIONS)

    def affine(self):
        frozen = self.some(trainable=False)
        return {"activation": self.activation(), "use_bias": self.often(0.8), **frozen}

    def with_another_dtype(self):
        dtype = self.pick("float64", "mixed_float16")
        if dtype == "mixed_float16":
            self.tolerance = 3e-2
        return lambda x: L.Dense(WIDTH)(L.Dense(WIDTH, "tanh", dtype=dtype)(x))

    def recurrent(self, sequences, **shared):
        kind = self.pick("LSTM", "GRU", "SimpleRNN")
        shared |= {"go_backwards": self.often(0.2), "return_sequences": sequences}
        shared |= self.some(0.06, unroll=True, zero_output_for_mask=True)
        own = self.some(activation=self.pick("relu", "softsign", "sigmoid"), use_bias=False)
        own |= self.some(0.08, dropout=0.2, recurrent_dropout=0.2, trainable=False)
        if IS_KERAS_2 and sequences:
            shared |= self.some(0.01, time_major=True)
        if self.has_fixed_batch:
            shared |= self.some(0.6, stateful=True)
        if kind != "SimpleRNN":
            own |= self.some(0.3, recurrent_activation="hard_sigmoid") | self.some(implementation=1)
        if kind == "GRU":
            own["reset_after"] = self.often(0.5)
        if self.often(0.1):
            cells = [getattr(L, f"{kind}Cell")(WIDTH, **own) for _ in range(self.pick(1, 2))]
            layer = L.RNN(cells if cells[1:] else cells[0], **shared)
        else:
            layer = getattr(L, kind)(WIDTH, **shared, **own)
        if self.often(0.7):
            return layer
        backward = L.GRU(WIDTH, **shared | {"go_backwards": not shared["go_backwards"]})
        mode = self.pick("sum", "ave", "mul", "concat", "concat")
        return L.Bidirectional(layer, mode, **self.some(backward_layer=backward))

    def encoder_and_decoder(self, a, b):
        kind = self.named("LSTM GRU SimpleRNN")
        encoder, decoder = kind(WIDTH, return_state=True), kind(WIDTH, return_sequences=True)
        if self.often(0.3):
            encoder, decoder = L.Bidirectional(encoder), L.Bidirectional(decoder)
        return decoder(a, initial_state=encoder(b)[1:])

    def normalization(self, x):
        parts = {"center": self.often(0.8), "scale": self.often(0.8), **self.some(epsilon=0.1)}
        axes, width = [*range(1, len(x.shape))], x.shape[-1]
        means, variances = [*np.linspace(-1, 1, width)], [*np.linspace(0.5, 2, width)]
        adapted = L.Normalization(**self.some(0.3, invert=True))
        return self.made(
            lambda: L.BatchNormalization(self.pick(-1, -1, 1), **parts),
            lambda: L.BatchNormalization(**self.some(0.3, trainable=False, renorm=True)),
            lambda: lambda x: L.BatchNormalization()(x, training=False),
            lambda: L.LayerNormalization(self.pick(-1, -1, 1, axes), **parts),
            lambda: L.GroupNormalization(self.pick(1, 2, -1), self.pick(-1, -1, 1), **parts),
            lambda: L.UnitNormalization(self.pick(-1, 1, axes)),
            lambda: self.pick(L.Rescaling(0.3, 0.1), L.Rescaling(variances, means)),
            lambda: self.made(
                lambda: L.Normalization(mean=0.2, variance=2.0),
                lambda: L.Normalization(mean=means, variance=variances, invert=self.often(0.3)),
                lambda: adapted,  # Its weights are drawn with all the others.
            ),
        )

    def buckets(self):
        boundaries = [-0.33, 0.11, 0.57]
        layer = L.Discretization(boundaries)
        if self.often(0.3):
            layer = L.Discretization(num_bins=4)
            layer.adapt(np.linspace(-1.01, 1.2, 50))
        return lambda x: L.Embedding(4, WIDTH)(layer(x))

    def for_any_shape(self, x):
        return self.made(
            *[lambda: L.Dense(self.pick(2, WIDTH, WIDTH), **self.affine())] * 2,
            lambda: L.Dense(WIDTH, kernel_regularizer="l2", kernel_constraint="max_norm"),
            lambda: L.Activation(self.activation() or "linear"),
            lambda: self.named("ReLU LeakyReLU ELU PReLU ThresholdedReLU Softmax Identity")(),
            lambda: self.made(
                lambda: self.pick(L.ReLU(1.0, 0.1, 0.2), L.LeakyReLU(0.1), L.ELU(0.5)),
                lambda: L.Softmax(self.pick(1, [*range(1, len(x.shape))])),
                lambda: L.PReLU(shared_axes=[1]),
            ),
            *[lambda: self.normalization(x)] * 4,
            lambda: self.named(DROPOUTS)(0.3),
            lambda: self.made(
                lambda: L.EinsumDense("...a,ab->...b", WIDTH, bias_axes="b"),
                lambda: L.EinsumDense("abc,cde->abde", (None, 2, 3), "tanh", "de"),
                lambda: L.SpectralNormalization(L.Dense(WIDTH)),
                lambda: L.Flatten(**self.some(0.5, **CHANNELS_FIRST)),
                lambda: L.Reshape((-1, 2)),
                self.buckets,
                self.with_another_dtype,
            ),
            *[lambda: functions.function(self, x)] * (7 if IS_KERAS_2 else 2),
        )

    def for_a_grid(self, x):
        rank = len(x.shape) - 2
        suffix, padding = f"{rank}D", self.pick("same", "same", "valid")
        order = self.some(0.08, **CHANNELS_FIRST)
        step = self.pick({}, {}, {"strides": self.pick(2, 2, 3)}, {"dilation_rate": 2})
        size = self.pick(1, 2, 3, (3, 1, 2)[:rank])
        window = {"kernel_size": size, "padding": padding, **step, **self.affine(), **order}
        sides = (1, 0) if rank == 1 else ((1, 0),) * rank
        depth = {"depth_multiplier": self.pick(1, 2)}
        extra = self.some(0.4, output_padding=self.pick(0, 1)) if "strides" in step else {}
        gates = {"return_sequences": self.often(0.5), **self.some(0.3, go_backwards=True)}
        pool = self.pick(2, 2, 3), self.pick(None, 1, 2), padding
        return self.made(
            lambda: self.named("Conv", suffix)(WIDTH, groups=self.pick(1, 1, 1, 2), **window),
            lambda: self.named("Conv", suffix)(WIDTH, **window),
            lambda: self.named("SeparableConv", suffix)(WIDTH, **depth, **window),
            lambda: self.named("Conv", f"{suffix}Transpose")(WIDTH, **extra, **window),
            lambda: self.named("DepthwiseConv", suffix)(**depth, **window),
            *[lambda: self.named("MaxPooling AveragePooling", suffix)(*pool, **order)] * 2,
            lambda: self.named("ZeroPadding Cropping", suffix)(self.pick(1, sides), **order),
            lambda: self.named("UpSampling", suffix)(self.pick(2, 2, 3), **order),
            lambda: self.named("GlobalMaxPooling GlobalAveragePooling", suffix)(
                keepdims=True, **order
            ),
            lambda: L.Permute(self.random.sample(range(1, rank + 2), rank + 1)),
            lambda: self.named("ConvLSTM", f"{rank - 1}D")(2, 2, padding=padding, **gates),
            lambda: self.made(
                *[lambda: self.named("SpatialDropout", suffix)(0.3)] * 2,
                lambda: self.named("LocallyConnected", suffix)(
                    2, size, self.pick(1, 2), **self.affine(), **order
                ),
            ),
        )

    def for_a_sequence(self, x):
        causal = {"padding": "causal", "dilation_rate": self.pick(1, 2), **self.affine()}
        return self.made(
            *[lambda: self.recurrent(True)] * 5,
            lambda: L.TimeDistributed(L.Dense(WIDTH, **self.affine())),
            lambda: self.named("Conv1D SeparableConv1D")(WIDTH, 2, **causal),
            lambda: self.made(
                lambda: self.pick(L.Reshape(x.shape[1:]), L.Masking(), L.Masking(0.5)),
                lambda: lambda x: L.Add()(L.Bidirectional(L.GRU(2, "tanh"), None)(x)),
                lambda: lambda x: L.Add()(L.LSTM(WIDTH, return_state=True)(x)[1:]),
            ),
            *[lambda: self.for_a_grid(x)] * 2,
        )

    def for_an_image(self, x):
        method = self.pick(*["bilinear", "nearest"] * 4, "bicubic", "lanczos3", "lanczos5", "area")
        size = self.pick((5, 9), (3, 4), (8, 8))
        augmentations = "Brightness Contrast Rotation Zoom Height Width"
        return self.made(
            *[lambda: self.for_a_grid(x)] * 7,
            lambda: L.Resizing(*size, method, self.often(0.3)),
            lambda: L.UpSampling2D(self.pick(2, (1, 3)), interpolation=method),
            lambda: self.named("CenterCrop CenterCrop RandomCrop")(*size),
            lambda: self.made(
                lambda: self.pick(L.RandomFlip(), L.RandomTranslation(0.1, 0.1)),
                *[lambda: getattr(L, f"Random{self.pick(*augmentations.split())}")(0.2)] * 3,
            ),
            lambda: L.TimeDistributed(self.pick(L.Conv1D(WIDTH, 2), L.Flatten(), L.GRU(WIDTH))),
        )

    def built_in(self, x):
        by_rank = {3: self.for_a_sequence, 4: self.for_an_image, 5: self.for_a_grid}
        if len(x.shape) == 2 and self.often(0.1):
            return L.RepeatVector(STEPS)
        if len(x.shape) == 6 and self.often(0.5):
            return L.ConvLSTM3D(2, 2, padding="same")
        if len(x.shape) in by_rank and self.often(0.55):
            return by_rank[len(x.shape)](x)
        return self.for_any_shape(x)

    def attention(self, a, b):
        causal, scores = self.some(0.2, use_causal_mask=True), {"return_attention_scores": True}
        sizes = self.some(0.2, value_dim=3, output_shape=(3,), use_bias=False, dropout=0.1)
        headed = L.MultiHeadAttention(2, 2, **sizes)
        plain = self.pick(
            L.Attention(self.often(0.5), self.pick("dot", "dot", "concat")),
            L.AdditiveAttention(self.often(0.5)),
        )
        return self.made(
            *[lambda: headed(a, b, **causal)] * 3,
            lambda: headed(query=a, value=b, key=L.Dense(WIDTH)(b), **causal),
            lambda: headed(a, b, **scores)[self.pick(0, 1)],
            lambda: headed(a, b, attention_mask=L.Dot(2)([a, b]) > 0.01),
            *[lambda: plain([a, b], **causal)] * 2,
            lambda: plain([a, b, L.Dense(a.shape[-1])(b)], **scores)[self.pick(0, 1)],
        )

    def joined(self, a, b):
        """A tensor that is made of two."""
        merge = self.named("Add Subtract Multiply Average Maximum Minimum")()
        if len(a.shape) == len(b.shape) == 3 and self.often(0.5):
            return self.made(
                *[lambda: self.attention(a, b)] * 4,
                lambda: self.encoder_and_decoder(a, b),
                lambda: L.GRU(WIDTH, return_sequences=True)(a, self.recurrent(False)(b)),
                lambda: L.Dot(self.pick(2, 1, (2, 2)), self.often(0.3))([a, b]),
            )
        if len(a.shape) == len(b.shape) == 4 and self.often(0.1):
            return L.MultiHeadAttention(2, 2, attention_axes=self.pick(None, (1, 2), (2,)))(a, b)
        if a.shape != b.shape and self.often(0.7):  # Few models leave it to Keras to broadcast.
            raise ValueError("The shapes differ.")
        return self.made(
            *[lambda: merge([a, b])] * 4,
            lambda: merge([a, b, L.Dense(a.shape[-1])(a)]),
            *[lambda: L.Concatenate(self.pick(-1, -1, -1, 1))([a, b])] * 2,
            lambda: self.pick(a + b, a * b),
            lambda: functions.of_two(self)([a, b]),
        )

"""Definitions that generated code may need. Each is written only if it is used."""

HELPERS = {
    "numbered": '''def numbered(stem, number):
    """The names that Keras gives: `dense`, then `dense_1`."""
    return f"{stem}_{number}" if number else stem''',
    "frozen": """def frozen(model):
    model.trainable = False
    return model""",
    "ones_along": '''def ones_along(x, axis):
    """As many ones as that axis is long. A Functional model cannot ask for a free size."""
    index = tuple(slice(None) if each == axis else 0 for each in range(len(x.shape)))
    return ops.ones_like(x[index], dtype="int32")''',
    "positions_along": '''def positions_along(x, axis):
    """0, 1, 2 and so on, as many as that axis is long."""
    return ops.cumsum(ones_along(x, axis), axis=0) - 1''',
    "size_along": """def size_along(x, axis):
    return ops.sum(ones_along(x, axis))""",
    "weight": '''def weight(shape, beside, **options):
    """A weight of its own. In a Functional model that is the one row of an Embedding,
    and it needs some tensor `beside` it that connects it to the inputs.
    """
    first = (slice(1),) + (0,) * (len(beside.shape) - 1)
    size = int(np.prod(shape))
    table = layers.Embedding(1, size, embeddings_initializer="zeros", **options)
    return ops.reshape(table(ops.zeros_like(beside[first], dtype="int32")), shape)''',
}

# `keras.applications` keeps these classes private, so the code brings classes of its own.
PRIVATE_CLASSES = {
    "LayerScale": '''class LayerScale(layers.Layer):
    """Multiplies each channel by a factor that it learns."""

    def __init__(self, init_values, projection_dim, **options):
        super().__init__(**options)
        start = keras.initializers.Constant(init_values)
        self.factors = self.add_weight(shape=(projection_dim,), initializer=start)

    def call(self, features):
        return features * self.factors''',
    "StochasticDepth": '''class StochasticDepth(layers.Dropout):
    """In training, drops a whole sample of images at a time."""

    def __init__(self, drop_path_rate, **options):
        super().__init__(drop_path_rate, noise_shape=(None, 1, 1, 1), **options)''',
    "CustomScaleLayer": '''class CustomScaleLayer(layers.Layer):
    """Adds a scaled residual to its shortcut."""

    def __init__(self, scale, **options):
        super().__init__(**options)
        self.scale = scale

    def call(self, pair):
        shortcut, residual = pair
        return shortcut + self.scale * residual''',
}

"""ResNet-18 and all-MiniLM-L6-v2, as a person writes them in Keras."""

import keras
from keras import layers, ops

WIDTH = 384


def convolution(x, filters, size, stride, name, norm_name):
    # PyTorch pads both sides alike. With a stride, Keras's "same" does not.
    x = layers.ZeroPadding2D(size // 2)(x)
    x = layers.Conv2D(filters, size, stride, use_bias=False, name=name)(x)
    return layers.BatchNormalization(epsilon=1e-5, name=norm_name)(x)


def block(x, filters, stride, name):
    y = layers.ReLU()(convolution(x, filters, 3, stride, f"{name}.conv1", f"{name}.bn1"))
    y = convolution(y, filters, 3, 1, f"{name}.conv2", f"{name}.bn2")
    if stride > 1:
        x = convolution(x, filters, 1, stride, f"{name}.downsample.0", f"{name}.downsample.1")
    return layers.ReLU()(x + y)


def resnet18():
    """Each layer with weights has the name of its module in PyTorch."""
    images = keras.Input((224, 224, 3))
    x = layers.ReLU()(convolution(images, 64, 7, 2, "conv1", "bn1"))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for stage, filters in enumerate((64, 128, 256, 512), 1):
        x = block(x, filters, 1 if stage == 1 else 2, f"layer{stage}.0")
        x = block(x, filters, 1, f"layer{stage}.1")
    return keras.Model(images, layers.Dense(1000, name="fc")(layers.GlobalAveragePooling2D()(x)))


def encoder_block(x, mask):
    attended = layers.MultiHeadAttention(12, WIDTH // 12)(x, x, attention_mask=mask)
    x = layers.LayerNormalization(epsilon=1e-12)(x + attended)
    wide = layers.Dense(4 * WIDTH, "gelu")(x)
    return layers.LayerNormalization(epsilon=1e-12)(x + layers.Dense(WIDTH)(wide))


def bert():
    """It takes token ids, with 0 for padding, and gives each token's vector and a pooled one."""
    ids = keras.Input((None,), dtype="int32")
    x = layers.Embedding(30522, WIDTH)(ids)
    x += layers.Embedding(512, WIDTH)(ops.cumsum(ops.ones_like(ids), axis=1) - 1)
    x += layers.Embedding(2, WIDTH)(ops.zeros_like(ids))
    x = layers.LayerNormalization(epsilon=1e-12)(x)
    mask = ops.expand_dims(ops.not_equal(ids, 0), 1)
    for _ in range(6):
        x = encoder_block(x, mask)
    return keras.Model(ids, [x, layers.Dense(WIDTH, "tanh")(x[:, 0])])

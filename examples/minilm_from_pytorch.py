"""Bring the sentence encoder all-MiniLM-L6-v2 from PyTorch into a BERT of built-in Keras layers.

pip install ".[jax,remote]" huggingface_hub
python examples/minilm_from_pytorch.py
"""

import os

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras
from keras import layers, ops

from keras_file_editor import KerasFileEditor

SOURCE = "hf://sentence-transformers/all-MiniLM-L6-v2/model.safetensors"
WIDTH = 384


def block(x, mask):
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
        x = block(x, mask)
    return keras.Model(ids, [x, layers.Dense(WIDTH, "tanh")(x[:, 0])])


if __name__ == "__main__":
    with KerasFileEditor(SOURCE) as editor:
        print(editor.repair(bert()))
        editor.save("minilm.keras")
    print("Wrote minilm.keras.")

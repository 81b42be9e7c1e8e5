"""A model's inputs, and the layers that make floats of them."""

import numpy as np

from .choices import BATCH, STEPS, WIDTH, L, keras

WORDS = ["the", "cat", "sat", "on", "Mat,", "naïve", "a-b"]


def _adapted(layer, data):
    layer.adapt(data)
    return layer


def _of_text(choose, numbers, embedding):
    words = numbers.choice(WORDS, (BATCH, STEPS))
    texts = np.array([[" ".join(row[: 2 + place])] for place, row in enumerate(words)])
    mode = choose.pick("multi_hot", "count", "tf_idf")
    settings = choose.some(0.25, standardize=choose.pick(None, "lower"), split="character")
    sequences = L.TextVectorization(9, output_sequence_length=STEPS, **settings)
    bags = L.TextVectorization(9, output_mode=mode, **settings, **choose.some(0.3, ngrams=2))
    lookup = choose.some(0.3, num_oov_indices=2, mask_token="the")
    return choose.made(
        lambda: (texts, [_adapted(sequences, texts[1:]), embedding]),
        lambda: (texts, [_adapted(bags, texts[1:])]),
        lambda: (words, [L.StringLookup(vocabulary=WORDS[1:5], **lookup), embedding]),
        lambda: (words, [_adapted(L.StringLookup(output_mode=mode), words[1:])]),
        lambda: (words, [L.Hashing(9, **choose.some(0.3, salt=7, mask_value="the")), embedding]),
    )


def _of_categories(choose, tokens, embedding):
    mode = choose.pick("count", "multi_hot", "one_hot")
    ids = tokens[:, :1] if mode == "one_hot" else tokens
    lookup = choose.some(0.3, num_oov_indices=2, mask_token=0)
    return choose.made(
        lambda: (ids, [L.CategoryEncoding(9, mode)]),
        lambda: (tokens, [L.Hashing(9), embedding]),
        lambda: (ids, [L.Hashing(9, output_mode=mode)]),
        lambda: (tokens, [L.IntegerLookup(vocabulary=[5, 3, 7], **lookup), embedding]),
        lambda: (ids, [_adapted(L.IntegerLookup(output_mode=mode), tokens[1:])]),
        lambda: (tokens[:, :1], [lambda x: L.HashedCrossing(9)((x, x)), embedding]),
    )


def start(choose, numbers):
    """(an input, the layers that make floats of it, its values)"""

    def floats(*shape):
        return numbers.normal(size=(BATCH, *shape)).astype("float32")

    is_real = np.arange(STEPS) < numbers.integers(2, STEPS, (BATCH, 1))
    if choose.often(0.25):  # `pad_sequences` pads at the start.
        is_real = is_real[:, ::-1]
    tokens = numbers.integers(1, 9, is_real.shape) * is_real
    tokens = tokens.astype(choose.pick("int32", "int32", "int64"))
    steps = floats(STEPS, WIDTH) * is_real[..., None]
    pixels = numbers.integers(0, 255, (BATCH, 6, 7, 3)).astype("uint8")
    embedding = L.Embedding(9, WIDTH, mask_zero=choose.often(0.85))
    data, layers = choose.made(
        *[lambda: (tokens, [embedding])] * 5,
        lambda: (tokens.astype("float32"), [embedding]),
        *[lambda: (steps, [L.Masking()])] * 2,
        lambda: (pixels, [L.Rescaling(1 / 128, -1)]),
        lambda: (pixels, [choose.named("Resizing CenterCrop")(5, 4), L.Rescaling(1 / 128)]),
        *[lambda: (floats(6, 7, WIDTH), [])] * 4,
        lambda: (floats(4, 5, 4, 2), []),
        lambda: (floats(*choose.pick((4, 5, 4, 2), (2, 3, 3, 3, 2))), []),
        *[lambda: (floats(WIDTH), [])] * 2,
        lambda: (steps, []),
        lambda: _of_categories(choose, tokens, embedding),
        lambda: _of_text(choose, numbers, embedding),
    )
    shape = [*data.shape[1:]]
    if choose.often(0.2):  # Any length, or any height and width.
        count = len(shape) - 1 or (layers == [embedding])
        shape[:count] = [None] * count
    dtype = "string" if data.dtype.kind == "U" else data.dtype.name
    batch = BATCH if choose.has_fixed_batch else None
    return keras.Input(tuple(shape), batch, dtype=dtype), layers, data
